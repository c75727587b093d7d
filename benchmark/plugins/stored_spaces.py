"""Spaces as JSON, and whether a policy means the same on two of them."""

from __future__ import annotations

import ast
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import require
from ..files import Record, read_json, write_atomically
from .actions import ActionMap
from .flags import Flags
from .space_parts import CATEGORY_SPACES, bounds, parts
from .spaces import SpaceMap
from .teams import AgentSpaces, Team, TeamSpaces

SPACE_ATTRIBUTES = ("dtype", "low", "high", "bounded_below", "bounded_above", "n", "nvec", "start")
LONGEST_LIST = 1000  # of equal bounds. A larger Box has one number, and its shape.


def plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def describe_space(part: Any) -> Any:
    """Serve as the `default` of json.dumps. Numbers become text, since JSON has no infinity."""
    if not isinstance(part, spaces.Space):
        return np.array(part, str).tolist()
    if isinstance(part, spaces.Dict):  # JSON's own keys are all text, and a Dict's need not be.
        members = {str(key): member for key, member in part.items()}
        return {"spaces": members, "keys": [repr(plain(key)) for key in part]}
    if isinstance(part, spaces.Tuple):
        return {"spaces": part.spaces}
    described = {name: getattr(part, name) for name in SPACE_ATTRIBUTES if hasattr(part, name)}
    if isinstance(part, spaces.Box) and part.low.size > LONGEST_LIST:
        for name in described.keys() - {"dtype"}:
            if (described[name] == described[name].flat[0]).all():
                described[name] = described[name].flat[0]
        described["shape"] = part.shape
    return described


def read_dict_keys(stored: Record) -> list[Any]:
    if "keys" in stored:
        return [ast.literal_eval(key) for key in stored["keys"]]
    keys = list(stored["spaces"])
    if all(key.lstrip("-").isdigit() for key in keys) and sorted(keys) != sorted(keys, key=int):
        raise ValueError("it does not say whether its keys are numbers or text")
    return keys


def read_box(stored: Record, dtype: np.dtype) -> spaces.Box:
    def read(name: str, dtype: np.dtype) -> np.ndarray:
        texts = np.array(stored[name])
        values = texts == "True" if dtype.kind == "b" else texts.astype(dtype)
        return np.full(stored.get("shape", texts.shape), values)

    box = spaces.Box(read("low", dtype), read("high", dtype), dtype=dtype.type)
    for side in {"bounded_below", "bounded_above"} & stored.keys():
        setattr(box, side, read(side, np.dtype(bool)))
    return box


def read_space(stored: Record) -> spaces.Space:
    """Reverse `describe_space`."""
    members = stored.get("spaces")
    if isinstance(members, dict):
        pairs = zip(read_dict_keys(stored), map(read_space, members.values()), strict=True)
        return spaces.Dict(list(pairs))
    if members is not None:
        return spaces.Tuple(map(read_space, members))
    dtype = np.dtype(stored["dtype"])
    if "low" in stored:
        return read_box(stored, dtype)
    sizes = np.array(stored.get("nvec", stored.get("n"))).astype(int)
    if "start" not in stored:
        return spaces.MultiBinary(sizes.tolist())
    start = np.array(stored["start"]).astype(int)
    if "nvec" in stored:
        return spaces.MultiDiscrete(sizes, dtype.type, start=start)
    return spaces.Discrete(int(sizes), start=int(start), dtype=dtype.type)


def have_same_actions(first: ActionMap, second: ActionMap) -> bool:
    """Tell whether each output of a network stands for the same action in both."""
    if first.members or second.members:
        has_same_keys = list(map(str, first.members)) == list(map(str, second.members))
        members = (first.members.values(), second.members.values())
        return has_same_keys and all(map(have_same_actions, *members))
    if first.continuous_size != second.continuous_size:
        return False
    if first.action_size != second.action_size or not np.array_equal(first.bounded, second.bounded):
        return False
    pairs = [(first.scale.centre, second.scale.centre), (first.scale.reach, second.scale.reach)]
    slack = 1e-5 * np.abs(first.scale.reach)  # One may have its bounds in 64 bits.
    are_close = all(np.all(np.abs(one - other) <= slack) for one, other in pairs)
    return are_close and (first.action_choices is None or np.array_equal(first.high, second.high))


def layout_of(space: Any) -> list[tuple[str, int, list[int]]]:
    """List each part's name and size, and the values at which its categories start."""
    layout = []
    for name, leaf, _ in parts(space, space):
        starts = bounds(leaf)[0].tolist() if isinstance(leaf, CATEGORY_SPACES) else []
        layout.append((name.replace("'", ""), spaces.flatdim(leaf), starts))
    return layout


def pixel_ranges(mapping: SpaceMap) -> list[bytes]:
    leaves = parts(mapping.observation_space, mapping.observation_space)
    stretched = [space for name, space, _ in leaves if name in mapping.stretched_images]
    return [np.array(bounds(space)).tobytes() for space in stretched]


def have_same_observations(first: SpaceMap, second: SpaceMap) -> bool:
    """A plain vector may stand for a space with parts, as one simulator's does for another's."""
    if first.observation_shape != second.observation_shape:
        return False
    if first.image_shapes != second.image_shapes or pixel_ranges(first) != pixel_ranges(second):
        return False
    both = [first.observation_space, second.observation_space]
    if any(isinstance(space, spaces.Box) for space in both):
        return True
    return layout_of(both[0]) == layout_of(both[1])


def one_line(space: Any, width: int = 100) -> str:
    return " ".join(str(space).split())[:width]


def require_same_meaning(trained: SpaceMap, played: SpaceMap, whose: str) -> None:
    """A policy that is stretched to other bounds, or fed other keys, is another policy."""
    if trained.team and played.team:
        names = trained.team.names
        has_same_agents = names == played.team.names
        require(has_same_agents, f"{whose} does not fit this task: its agents are {names}.")
        for pair in zip(trained.team.members, played.team.members, strict=True):
            require_same_meaning(*pair, whose)
    require(
        have_same_observations(trained, played),
        f"{whose} does not fit this task: it learned on {one_line(trained.observation_space, 300)}"
        f", and would see {one_line(played.observation_space, 300)}.",
    )
    require(
        have_same_actions(trained, played),
        f"{whose} does not fit this task: it learned to act in {one_line(trained.action_space)}, "
        f"and its actions would mean something else in {one_line(played.action_space)}. A wrapper "
        "can give the task the actions that it had.",
    )


def require_same_masks(trained: SpaceMap, played: SpaceMap, whose: str) -> None:
    """A policy that was never allowed an illegal action has not learned to avoid one."""
    require(
        played.mask_source or not (trained.mask_source and played.flags.action_masks),
        f"{whose} has a mask from {trained.mask_source}, and {played.flags.env_id} on "
        f"{played.flags.env_backend} has none. Give it one, or give --no-action-masks.",
    )


def spaces_as_json(mapping: SpaceMap) -> str:
    stored: Record = {
        "observation": mapping.observation_space,
        "action": mapping.action_space,
        "action_mask": mapping.mask_source,
    }
    if mapping.players > 1:
        stored["players"] = mapping.players
    if mapping.team:
        agents, stored["state"], _ = mapping.team.declared
        stored["agents"] = {repr(plain(name)): each._asdict() for name, each in agents.items()}
    return json.dumps(stored, default=describe_space)


def spaces_from_json(algorithm: ModuleType, stored: Record, flags: Flags) -> SpaceMap:
    players = stored.get("players", 1)
    if "agents" in stored:
        agents = {}
        for name, each in stored["agents"].items():
            both = read_space(each["observation"]), read_space(each["action"])
            agents[ast.literal_eval(name)] = AgentSpaces(*both, each["mask_source"])
        state = stored["state"] and read_space(stored["state"])
        return Team(TeamSpaces(agents, state, players > 1), flags, algorithm.Senses).shared
    observations = read_space(stored["observation"])
    actions = read_space(stored["action"])
    mapping = SpaceMap(observations, actions, flags, stored.get("action_mask"), algorithm.Senses)
    mapping.players = players
    return mapping


def write_spaces(folder: Path, mapping: SpaceMap) -> None:
    write_atomically(folder / "spaces.json", spaces_as_json(mapping).encode())


def read_spaces(algorithm: ModuleType, folder: Path, flags: Flags) -> SpaceMap | None:
    """Read the spaces that a run was trained on, if its spaces.json is there and is sound."""
    try:
        return spaces_from_json(algorithm, read_json(folder / "spaces.json"), flags)
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError):
        return None
