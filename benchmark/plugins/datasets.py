"""--dataset: read logged transitions, check them against a task, and lay them out as a rollout."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, require
from ..files import Record
from .actions import is_legal, is_sound_mask, mask_key_in
from .devices import require_support
from .identity import import_name
from .space_parts import bounds, from_leaves, named_leaves
from .spaces import SpaceMap
from .steps import LARGEST_VALUE

REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)
FLAG = spaces.Discrete(2)
ACTION_SLACK = 1e-4  # of its range, by which rounding may have taken an action past a bound


class Dataset(NamedTuple):
    """Transitions as the environment has them. Every array begins with (transitions,)."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None  # as the networks have them
    next_action_masks: np.ndarray | None


def is_file_name(name: str) -> bool:
    return name.lower().endswith(".npz") or Path(name).is_file()


@contextlib.contextmanager
def open_file(name: str) -> Iterator[Mapping]:
    try:
        with open(name, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            yield archive
    except UsageError:
        raise
    except Exception as error:  # A damaged archive raises errors of many kinds.
        raise UsageError(f"Cannot read --dataset {name} as an .npz file: {error}") from error


def open_minari(name: str) -> Any:
    minari = import_name("minari", f"If {name} is a Minari id, install jitrl's minari extra.")
    try:
        return minari.load_dataset(name, download=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--dataset {name} is neither a file nor a Minari dataset on this machine. If it is "
            f"on Minari's server, run: minari download {name}"
        ) from error


def hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def dataset_settings(algorithm: ModuleType, name: str, chosen: Record) -> Record:
    """Find the settings that a dataset fixes: where it is, what it holds, and the action repeat."""
    require_support(
        algorithm, "datasets", "--dataset needs a replay buffer", "Use sac.py or dqn.py."
    )
    name = os.path.expanduser(name)
    repeat = 1
    if is_file_name(name):
        name = os.path.abspath(name)
        require(Path(name).is_file(), f"There is no file {name}. Give its path with --dataset.")
        with open_file(name) as arrays:
            repeat = int(arrays.get("action_repeat", 1))
        digest = hash_files([Path(name)])
    else:
        folder = Path(open_minari(name).storage.data_path)
        digest = hash_files(sorted(path for path in folder.rglob("*") if path.is_file()))
    require(
        chosen.get("dataset_hash", digest) == digest,
        f"{name} is not the dataset that this run began with. Give that one with --dataset, or "
        "start a new run with --init-from.",
    )
    require(
        chosen.get("action_repeat", repeat) == repeat,
        f"Each action in {name} lasted {repeat} steps. Give --action-repeat {repeat}.",
    )
    return {"dataset": name, "dataset_hash": digest, "action_repeat": repeat}


def minari_arrays(name: str) -> dict[str, np.ndarray]:
    """Join the episodes of a Minari dataset into the arrays that a file would have."""
    dataset = open_minari(name)
    pieces: dict[str, list] = {}
    for episode in dataset.iterate_episodes():
        arrays = named_leaves(dataset.action_space, episode.actions, "actions")
        arrays["rewards"] = episode.rewards
        arrays["terminations"] = episode.terminations
        arrays["truncations"] = np.append(episode.truncations[:-1], not episode.terminations[-1])
        states = named_leaves(dataset.observation_space, episode.observations, "observations")
        if key := mask_key_in(episode.infos or {}):
            states["action_masks"] = episode.infos[key]
        for key, values in states.items():
            arrays[key] = values[:-1]
            arrays[f"next_{key}"] = values[1:]
        for key, values in arrays.items():
            pieces.setdefault(key, []).append(values)
    return {key: np.concatenate(values) for key, values in pieces.items()}


class ArrayReader:
    """Reads a dataset's arrays, and refuses any that does not fit its space."""

    def __init__(self, name: str, arrays: Mapping) -> None:
        self.name = name
        self.arrays = arrays
        self.size = len(np.atleast_1d(self.array("rewards")))
        require(self.size, f"{name} has no transitions.")

    def array(self, key: str) -> np.ndarray:
        found = ", ".join(self.arrays) or "none"
        require(key in self.arrays, f"{self.name} has no array {key}. Its arrays are: {found}.")
        return self.arrays[key]

    def require_rows(self, is_sound: np.ndarray, key: str, fault: str) -> None:
        if not is_sound.all():
            row = np.argmin(is_sound.reshape(self.size, -1).all(axis=1))
            raise UsageError(f"In {self.name}, row {row} of {key} {fault}.")

    def leaf(self, key: str, space: Any) -> np.ndarray:
        values = self.array(key)
        shape = (self.size, *space.shape)
        fits = values.squeeze().shape == tuple(size for size in shape if size != 1)
        require(
            fits and values.dtype.kind in "biuf",
            f"In {self.name}, {key} is {values.dtype} of shape {values.shape}. This task needs "
            f"numbers of shape {shape}.",
        )
        rows = values.reshape(self.size, -1)
        if rows.dtype.kind == "f":
            is_sound = abs(rows) < np.float64(LARGEST_VALUE)
            self.require_rows(is_sound, key, "has a NaN, or an infinite or huge value")
        low, high = bounds(space)
        if space.dtype.kind != "f":
            is_inside = (rows >= low) & (rows <= high) & (rows == rows.astype(space.dtype))
            self.require_rows(is_inside, key, f"is outside {space}")
        elif key.startswith("actions"):  # Many tasks' observations pass their own bounds.
            slack = ACTION_SLACK * np.minimum(high.astype(float) - low, LARGEST_VALUE)
            is_inside = (rows >= low - slack) & (rows <= high + slack)
            self.require_rows(is_inside, key, f"is outside {space}. Clip it, as the task did")
        return values.reshape(shape).astype(space.dtype, copy=False)

    def value(self, key: str, space: Any) -> Any:
        leaves = named_leaves(space, space, key)
        return from_leaves(space, [self.leaf(name, leaf) for name, leaf in leaves.items()])

    def mask(self, key: str, mapping: SpaceMap, observations: Any, is_used: Any) -> Any:
        if not mapping.mask_source:
            return None
        if mapping.mask_key:
            mask = mapping.mask_in(observations, (self.size,))
        else:
            rows = self.leaf(key, spaces.MultiBinary(int(mapping.possible.sum())))
            mask = mapping.encode_mask(rows, (self.size,))
        is_sound = is_sound_mask(mask)
        self.require_rows(is_sound | ~is_used, key, "allows no action")
        return (mask != 0) | ~is_sound[:, None, None]


def check_arrays(name: str, arrays: Mapping, mapping: SpaceMap) -> Dataset:
    read = ArrayReader(name, arrays)
    observations = read.value("observations", mapping.observation_space)
    next_observations = read.value("next_observations", mapping.observation_space)
    terminations = read.leaf("terminations", FLAG).astype(bool)
    truncations = read.leaf("truncations", FLAG).astype(bool)
    continues = ~(terminations | truncations)
    dataset = Dataset(
        observations=observations,
        actions=read.value("actions", mapping.action_space),
        rewards=read.leaf("rewards", REWARD),
        next_observations=next_observations,
        terminations=terminations,
        truncations=truncations,
        action_masks=read.mask("action_masks", mapping, observations, np.True_),
        next_action_masks=read.mask("next_action_masks", mapping, next_observations, continues),
    )
    if dataset.action_masks is not None:
        actions = mapping.encode_actions(dataset.actions, read.size)
        read.require_rows(is_legal(actions, dataset.action_masks), "actions", "is masked out")
    return dataset


def read_dataset(name: str, mapping: SpaceMap) -> Dataset:
    if not is_file_name(name):
        return check_arrays(name, minari_arrays(name), mapping)
    with open_file(name) as arrays:
        return check_arrays(name, arrays, mapping)


def find_episode_ends(dataset: Dataset) -> np.ndarray:
    """Mark each transition that the next row does not continue, as in a log with gaps."""
    ends = dataset.terminations | dataset.truncations
    ends[-1] = True
    pairs = zip(
        *map(jax.tree.leaves, (dataset.observations, dataset.next_observations)), strict=True
    )
    for before, after in pairs:
        ends[:-1] |= (after[:-1] != before[1:]).any(axis=tuple(range(1, before.ndim)))
    return ends


def as_rollout(algorithm: ModuleType, mapping: SpaceMap, dataset: Dataset) -> Any:
    """Lay transitions out as one environment's rollout, with a step for each episode's reset."""
    size = len(dataset.rewards)
    ends = find_episode_ends(dataset)
    # Sampling looks back over the frames and ahead over n steps, so both ends get idle steps.
    places = mapping.frames - 1 + np.arange(size) + np.cumsum(ends) - ends
    length = places[-1] + 2 + getattr(mapping.flags, "n_step", 1)

    def spread(values: np.ndarray, offset: int) -> np.ndarray:
        rows = np.zeros((length, *values.shape[1:]), values.dtype)
        rows[places + offset] = values
        return rows

    def spread_states(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        rows = spread(after, 1)
        rows[places] = before
        return rows

    valid = spread(np.ones(size, bool), 1)
    encoded = [mapping.encode(dataset.observations, (size,))]
    encoded.append(mapping.encode(dataset.next_observations, (size,)))
    frames = jax.tree.map(spread_states, *encoded)
    stack = [np.arange(length)]
    for _ in range(mapping.frames - 1):
        stack.insert(0, stack[0] - valid[stack[0]])
    before = algorithm.TimeStep(
        observation=jax.tree.map(lambda rows: np.concatenate([rows[i] for i in stack], -1), frames),
        reward=spread(dataset.rewards, 1),
        terminated=spread(dataset.terminations, 1),
        truncated=spread(ends & ~dataset.terminations, 1),
        valid=valid,
        game_over=spread(ends, 1),
        report={},
        action_mask=jax.tree.map(spread_states, dataset.action_masks, dataset.next_action_masks),
        info=dict.fromkeys(mapping.flags.info_keys, np.zeros(length, "float32")),
    )
    steps = jax.tree.map(lambda rows: np.roll(rows, -1, axis=0), before)
    actions = spread(mapping.encode_actions(dataset.actions, size), 0)
    return jax.tree.map(lambda rows: rows[:, None], algorithm.Rollout(before, actions, steps))
