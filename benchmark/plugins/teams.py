"""Agents that share weights, and the one observation and action that stand for all of theirs."""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..errors import require
from .flags import Flags
from .space_parts import numpy_of
from .spaces import SpaceMap


class AgentSpaces(NamedTuple):
    observation: Any
    action: Any
    mask_source: str | None


class TeamSpaces(NamedTuple):
    """All that a task with several agents declares."""

    agents: dict[Hashable, AgentSpaces]  # in the order of their seats
    state: Any  # the space of the global state, or None
    takes_turns: bool


def vector_size(mapping: SpaceMap) -> int:
    return mapping.split(mapping.blank_frame).vector.size


def image_shapes(mapping: SpaceMap) -> list[tuple[int, ...]]:
    return [image.shape for image in mapping.split(mapping.blank_frame).images]


def choices_of(mapping: SpaceMap) -> list[int]:
    return [] if mapping.action_choices is None else mapping.action_choices.tolist()


def vector_space(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,))


def shared_action_space(members: list[SpaceMap]) -> Any:
    """Make room for the most numbers, indices and choices that any agent has."""
    is_bounded = np.ones(max(member.continuous_size for member in members), bool)
    choices = np.zeros(max(len(choices_of(member)) for member in members), int)
    for member in members:
        numbers = slice(member.continuous_size)
        is_bounded[numbers] &= member.bounded[numbers]
        indices = slice(len(choices_of(member)))
        choices[indices] = np.maximum(choices[indices], choices_of(member))
    reach = np.where(is_bounded, 1, np.inf).astype("float32")
    parts: list[Any] = [spaces.Box(-reach, reach)] if reach.size else []
    if choices.size:
        is_single = choices.size == 1
        parts.append(spaces.Discrete(choices[0]) if is_single else spaces.MultiDiscrete(choices))
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)


class Team:
    """Translates between each agent's own encoded values and those of the `shared` spaces.

    A shared observation is the agent's own, padded with zeros, then its seat as a one-hot, and then
    the global state, which only a critic sees. An agent takes the parts of a shared action that
    it has, and a mask rules out the choices that it lacks.
    """

    def __init__(self, declared: TeamSpaces, flags: Flags, senses: Any) -> None:
        self.declared = declared
        self.names = list(declared.agents)
        self.indicators = list(range(len(self.names)))  # the place of each agent's one-hot
        if flags.agent_indicator == "type":
            types = [str(name).rstrip(string.digits) for name in self.names]
            self.indicators = [types.index(each) for each in types]
        self.senses = senses
        self.flags = flags = dataclasses.replace(flags, actor_keys=())  # as the run has them
        self.members = [
            SpaceMap(agent.observation, agent.action, flags, agent.mask_source, senses)
            for agent in declared.agents.values()
        ]
        self.width = max(map(vector_size, self.members))
        self.state = None
        if declared.state is not None:
            self.state = SpaceMap(declared.state, vector_space(1), flags)
            flags = dataclasses.replace(flags, actor_keys=("observation", "seat"))

        choices = {tuple(choices_of(member)) for member in self.members}
        sources = [member.mask_source for member in self.members if member.mask_source]
        mask_source = "each agent's own choices" if sources or len(choices) > 1 else None
        actions = shared_action_space(self.members)
        self.shared = SpaceMap(self.observation_space(), actions, flags, mask_source, senses)
        self.shared.team = self
        self.shared.players = len(self.names) if declared.takes_turns else 1

    def observation_space(self) -> spaces.Dict:
        shapes = image_shapes(self.members[0])
        have_same_images = all(image_shapes(member) == shapes for member in self.members)
        require(have_same_images, "its agents see images of different shapes. Resize them alike")
        own = [vector_space(self.width)] if self.width else []
        own += [spaces.Box(0, 255, shape, np.uint8) for shape in shapes]
        members = {"observation": spaces.Tuple(own), "seat": vector_space(len(self.names))}
        if self.state:
            members["state"] = vector_space(vector_size(self.state))
        return spaces.Dict(members)

    def share_frame(self, seat: int, frame: Any, state: Any = None) -> Any:
        """Extend a batch of an agent's encoded observations. An actor needs no `state`."""
        vector, images = self.members[seat].split(frame)
        numpy = numpy_of(images[0] if images else vector)
        size = len(vector)
        padding = np.zeros((size, self.width - vector.shape[1]), "float32")
        one_hot = np.zeros((size, len(self.names)), "float32")
        one_hot[:, self.indicators[seat]] = 1
        if state is None:
            state = np.zeros((size, vector_size(self.state) if self.state else 0), "float32")
        vector = numpy.concatenate([vector, padding, one_hot, state], axis=1)
        return self.senses(vector, images) if images else vector

    def share_mask(self, seat: int, mask: Any, size: int) -> Any:
        """Pad a batch of an agent's masks, or None. An index that it lacks has one choice."""
        if not self.shared.mask_source:
            return None
        member = self.members[seat]
        allowed = np.zeros(self.shared.possible.shape, bool)
        allowed[:, 0] = True
        for index, choices in enumerate(choices_of(member)):
            allowed[index, :choices] = True
        if mask is None:
            return np.tile(allowed, (size, 1, 1))

        places = np.full(allowed.shape, member.possible.size)  # of a last column, which is true
        indices, choices = member.possible.shape
        places[:indices, :choices] = np.arange(member.possible.size).reshape(indices, choices)
        columns = [mask.reshape(size, -1), np.ones((size, 1), bool)]
        return numpy_of(mask).concatenate(columns, axis=1)[:, places] & allowed

    def own_action(self, seat: int, action: Any) -> Any:
        """Pick an agent's numbers and indices from a batch of shared actions."""
        member = self.members[seat]
        numbers = np.arange(member.continuous_size)
        indices = self.shared.continuous_size + np.arange(len(choices_of(member)))
        return action[:, np.concatenate([numbers, indices])]
