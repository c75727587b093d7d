"""One instance of a PettingZoo environment, as a Gymnasium one that observes all of its agents."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Hashable
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from ..errors import UsageError, require, warn_on_error
from ..files import Record
from .actions import LATE_MASK_CLAUSE, mask_key_in
from .env_errors import FAULT_KEY, describe_fault
from .flags import Flags
from .gymnasium_instance import REWARD_SPACE, become_worker, tidy_array, tidy_observation
from .processes import end_processes
from .spaces import SpaceMap
from .steps import MISSING, info_keys, read_info, step_keys
from .teams import AgentSpaces, TeamSpaces, vector_space

MAKER_NAMES = ("parallel_env", "env", "raw_env")  # by PettingZoo's convention
NOT_PETTINGZOO_CLAUSE = "which is not PettingZoo's. Name any other environment by its class or id"
VANISHED_CLAUSE = "left its agents without being terminated or truncated"


def is_pettingzoo(env: Any) -> bool:
    """Recognise an environment or its class. It need not inherit from PettingZoo's."""
    kind = env if inspect.isclass(env) else type(env)
    is_heir = any(base.__module__.startswith("pettingzoo.") for base in kind.__mro__)
    return is_heir or (hasattr(env, "possible_agents") and not issubclass(kind, gymnasium.Env))


def is_pettingzoo_maker(name: str, found: Any) -> bool:
    """Tell whether an attribute of a module makes PettingZoo's environments."""
    if inspect.isclass(found):
        return is_pettingzoo(found)
    return callable(found) and name in MAKER_NAMES


def find_state_space(env: Any) -> Any:
    """Find the space of a reset environment's global state, unless it has none or an image."""
    space = getattr(env, "state_space", None)
    # Without that space, it may lack the method, or have an attribute of its own by that name.
    absent = [NotImplementedError] + ([AttributeError, TypeError] if space is None else [])
    with contextlib.suppress(*absent):
        state = env.state()
        if space is None and state is not None:
            space = spaces.Box(-np.inf, np.inf, np.shape(state))
        if space is not None and not SpaceMap(space, vector_space(1)).image_shapes:
            return space
    return None


def read_team_spaces(env: Any, seed: int, with_state: bool) -> TeamSpaces:
    """Reset an environment, to find its agents' masks and its state as well as their spaces."""
    require(is_pettingzoo(env), f"it makes a {type(env).__name__}, {NOT_PETTINGZOO_CLAUSE}")
    takes_turns = hasattr(env, "agent_iter")
    first = env.reset(seed=seed)
    if takes_turns:
        infos = {env.agent_selection: env.last()[-1]}
    else:
        require(type(first) is tuple, "its reset must return observations and infos")
        infos = {agent: first[1].get(agent, {}) for agent in env.agents}
    keys = {agent: mask_key_in(info) for agent, info in infos.items()}
    usual_key = next(filter(None, keys.values()), None)  # for those that have yet to act

    agents = {}
    for agent in env.possible_agents:
        seen = env.observation_space(agent)
        key = keys.get(agent, usual_key)
        is_observed = isinstance(seen, spaces.Dict) and mask_key_in(seen.keys())
        mask_source = f"info[{key!r}]" if key and not is_observed else None
        agents[agent] = AgentSpaces(seen, env.action_space(agent), mask_source)
    require(len(agents) > takes_turns, "it has too few possible_agents. Make it a gymnasium.Env")
    return TeamSpaces(agents, find_state_space(env) if with_state else None, takes_turns)


class TeamInstance(gymnasium.Env):
    """Its action has one for each seat, and its observation is `record`, with a row for each.

    An agent that is not in the game keeps its last observation, and its action is ignored.
    """

    def __init__(self, env: Any, flags: Flags, seed: int, is_worker: bool) -> None:
        self.env = env
        self.is_worker = is_worker
        self.declared = read_team_spaces(self.env, seed, flags.global_state)
        self.render_fps = getattr(self.env, "metadata", {}).get("render_fps")
        self.seats = {agent: seat for seat, agent in enumerate(self.declared.agents)}
        self.members = [
            SpaceMap(agent.observation, agent.action, flags, agent.mask_source)
            for agent in self.declared.agents.values()
        ]
        self.state = None
        if self.declared.state is not None:
            self.state = SpaceMap(self.declared.state, vector_space(1), flags)
        self.keys = info_keys(flags)
        self.step_keys = step_keys(flags)
        self.limit = flags.train_max_episode_steps

        def space_of(array: np.ndarray) -> spaces.Box:
            return spaces.Box(0, 1, array.shape, array.dtype)  # Only its shape and type count.

        self.record = self.blank_record()
        self.action_space = spaces.Tuple(member.action_space for member in self.members)
        self.observation_space = spaces.Dict(
            observations=spaces.Tuple(member.observation_space for member in self.members),
            state=self.declared.state if self.state else vector_space(1),
            masks=spaces.Tuple(map(space_of, self.record["masks"])),
        )
        for key in sorted(self.record.keys() - self.observation_space.keys()):
            self.observation_space[key] = space_of(self.record[key])

    def blank_record(self) -> Record:
        count = len(self.members)
        mask_shapes = [each.possible.shape if each.mask_source else (1,) for each in self.members]
        return {
            "observations": [member.blank for member in self.members],
            "state": self.state.blank if self.state else np.zeros(1, "float32"),
            "masks": [np.ones(shape, "float32") for shape in mask_shapes],
            "has_acted": np.zeros(count, bool),  # in this step
            "is_to_act": np.zeros(count, bool),  # in the next
            "rewards": np.zeros(count),
            "terminated": np.zeros(count, bool),
            "truncated": np.zeros(count, bool),
            "values": np.full((len(self.keys), count), MISSING),  # from its info, for the report
            "returns": np.full(count, MISSING),  # of the agents that have taken part so far
            "length": np.zeros(()),
            "mover": np.zeros((), int),  # the seat to move next, in a turn-based game
        }

    def seat_of(self, agent: Hashable) -> int:
        require(agent in self.seats, f"its agent {agent!r} is not one of its possible_agents")
        return self.seats[agent]

    def note_observation(self, seat: int, observation: Any, info: Record) -> None:
        member = self.members[seat]
        tidy = tidy_observation(member, observation)
        self.record["observations"][seat] = copy.deepcopy(tidy) if tidy is observation else tidy
        if member.mask_source:
            self.record["masks"][seat] = member.find_mask(tidy, info, ()).astype("float32")
        elif member.may_have_mask:
            require(not mask_key_in(info), LATE_MASK_CLAUSE)

    def note_reward(self, seat: int, reward: Any, info: Record) -> None:
        record = self.record
        reward = tidy_array("reward", REWARD_SPACE, reward)
        record["rewards"][seat] += reward
        earlier = record["returns"][seat]
        record["returns"][seat] = reward + (0 if earlier == MISSING else earlier)
        for values, (name, key) in zip(record["values"], self.keys.items(), strict=True):
            value = read_info(info, key) if info else MISSING
            if value != MISSING:
                is_sum = name != key and values[seat] != MISSING
                values[seat] = value + (values[seat] if is_sum else 0)

    def note_state(self) -> None:
        if self.state:
            self.record["state"] = copy.deepcopy(tidy_observation(self.state, self.env.state()))

    def start(self, seed: int | None) -> None:
        """Reset the environment, and note the first observations."""
        raise NotImplementedError

    def play(self, actions: Record) -> None:
        """Step the environment with the actions of those who are to act, and note the result."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Record, Record]:
        self.record = self.blank_record()
        try:
            self.start(seed)
            require(self.record["is_to_act"].any(), "it has no agents after a reset")
        except BaseException as error:
            return self.blank_record(), {FAULT_KEY: tuple(describe_fault(error))}
        return self.record, {}

    def step(self, actions: tuple) -> tuple:
        record = self.record
        record["has_acted"] = record["is_to_act"].copy()
        record["rewards"] = np.zeros(len(self.seats))
        record["length"] = record["length"] + 1
        for values, name in zip(record["values"], self.keys, strict=True):
            if name in self.step_keys:
                values[:] = MISSING
        seats = self.seats.items()
        chosen: dict = {agent: actions[seat] for agent, seat in seats if record["has_acted"][seat]}
        try:
            self.play(copy.deepcopy(chosen))
        except BaseException as error:
            return self.blank_record(), 0.0, False, False, {FAULT_KEY: tuple(describe_fault(error))}
        if self.limit and record["length"] >= self.limit:
            record["truncated"] |= ~record["terminated"]
            record["is_to_act"][:] = False
        return record, 0.0, not record["is_to_act"].any(), False, {}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        with warn_on_error("Closing the environment"):
            getattr(self.env, "close", list)()
        if self.is_worker:
            end_processes(psutil.Process().children())


class ParallelInstance(TeamInstance):
    """All agents act at once. They may join after the start, and leave before the end."""

    def start(self, seed: int | None) -> None:
        observations, infos = self.env.reset(seed=seed)
        for agent in self.env.agents:
            self.admit(agent, observations, infos)
        self.note_state()

    def admit(self, agent: Any, observations: Record, infos: Record) -> None:
        seat = self.seat_of(agent)
        require(agent in observations, f"it gave no observation for its agent {agent!r}")
        self.note_observation(seat, observations[agent], infos.get(agent, {}))
        self.record["is_to_act"][seat] = True

    def play(self, actions: Record) -> None:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        record = self.record
        present = set(self.env.agents)
        for agent in present:
            self.seat_of(agent)
        for agent, seat in self.seats.items():
            info = infos.get(agent, {})
            is_terminated = bool(terminations.get(agent, False))
            is_truncated = bool(truncations.get(agent, False))
            has_acted = agent in actions
            record["terminated"][seat] = has_acted and is_terminated
            record["truncated"][seat] = has_acted and is_truncated
            record["is_to_act"][seat] = False
            if has_acted or rewards.get(agent):
                self.note_reward(seat, rewards.get(agent, 0), info)
            if not (is_terminated or is_truncated):
                has_vanished = has_acted and agent not in present
                require(not has_vanished, f"its agent {agent!r} {VANISHED_CLAUSE}")
                if agent in present:
                    self.admit(agent, observations, infos)
            elif has_acted and not is_terminated:  # The value of this observation is bootstrapped.
                require(agent in observations, f"it truncated {agent!r} with no last observation")
                self.note_observation(seat, observations[agent], info)
        self.note_state()


class TurnBasedInstance(TeamInstance):
    """One agent acts at a time, by PettingZoo's AEC interface."""

    def start(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.record["returns"][:] = 0
        self.find_next_mover()
        self.first_rewards = self.record["rewards"]  # The first step hands them on.

    def play(self, actions: Record) -> None:
        self.record["rewards"] += self.first_rewards
        self.first_rewards = 0
        (action,) = actions.values()
        self.env.step(action)
        self.find_next_mover()

    def find_next_mover(self) -> None:
        """Take the steps of agents that are done, on which they are given their last rewards."""
        record = self.record
        record["is_to_act"][:] = False
        self.note_state()
        seats: list[int] = []
        for _ in range(len(self.seats) + 1):
            if not self.env.agents:  # At a time limit, the first is taken for the one to move.
                cut = [seat for seat in seats if record["truncated"][seat]]
                record["mover"] = np.array(cut[0] if cut else 0)
                record["terminated"] |= ~record["truncated"]
                return
            seat = self.seat_of(self.env.agent_selection)
            seats.append(seat)
            observation, reward, is_terminated, is_truncated, info = self.env.last()
            self.note_reward(seat, reward, info)
            record["terminated"][seat] = is_terminated
            record["truncated"][seat] = is_truncated and not is_terminated
            if not is_terminated:
                self.note_observation(seat, observation, info)
            if not (is_terminated or is_truncated):
                record["mover"] = np.array(seat)
                record["is_to_act"][seat] = True
                return
            self.env.step(None)
        raise UsageError("an agent that is done stays in its agents after the action None")


def make_instance(make: Callable, flags: Flags, seed: int, parent: int) -> TeamInstance:
    is_worker = os.getpid() != parent
    if is_worker:
        become_worker(seed)
    env = make()
    kind = TurnBasedInstance if hasattr(env, "agent_iter") else ParallelInstance
    return kind(env, flags, seed, is_worker)
