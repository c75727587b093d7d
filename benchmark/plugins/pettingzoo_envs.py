"""PettingZoo: each agent of a parallel task is an environment, and so is each turn-based game."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import operator
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import require
from ..files import Record
from ..literals import from_stored
from .environment import Environment, SimulatorState, zero_if_missing
from .flags import Flags
from .identity import import_name, is_from_python
from .pettingzoo_instance import MAKER_NAMES, is_pettingzoo_maker, make_instance
from .python_envs import PythonSource, make_vector, raise_fault_in
from .steps import (
    MISSING,
    RawStep,
    Step,
    check_steps,
    info_keys,
    inspect_steps,
    make_step,
    step_keys,
)
from .stored_spaces import one_line
from .teams import Team, vector_size

MOST_LOGGED_AGENTS = 16  # A larger team has no metric for each agent.


def instance_makers(flags: Flags, seed: int) -> list[Callable]:
    make = partial(import_name(flags.env_id), **from_stored(flags.env_kwargs))
    values = SimpleNamespace(**vars(flags), info_keys=flags.info_keys)  # A worker has no algorithm.
    seeds = range(seed, seed + flags.num_envs)
    return [partial(make_instance, make, values, each, os.getpid()) for each in seeds]


def mean_of_given(values: np.ndarray) -> np.ndarray:
    """Average over the last axis, which is that of agents, without those that are MISSING."""
    is_given = values != MISSING
    total = np.sum(values, axis=-1, where=is_given)
    return np.where(is_given.any(axis=-1), total / is_given.sum(axis=-1).clip(1), MISSING)


class PettingZooSource(PythonSource):
    """`--num-envs` counts games. The flags of `mapping` count the learner's environments."""

    name = "pettingzoo"

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None:
        super().__init__(algorithm, flags, seed)
        require(flags.action_repeat == 1, "--action-repeat is for one agent. Wrap it yourself")
        require(not flags.actor_keys, "--actor-keys is for one agent. A critic sees its state()")
        self.envs = make_vector(instance_makers(flags, seed), flags)
        if not flags.async_envs:
            games = {id(instance.env) for instance in self.envs.envs}
            require(len(games) == flags.num_envs, "it must make a new environment at each call")
        declared = self.envs.call("declared")[0]
        self.takes_turns = declared.takes_turns
        self.games = flags.num_envs
        self.rows_per_game = 1 if self.takes_turns else len(declared.agents)
        learner_flags = dataclasses.replace(flags, num_envs=self.games * self.rows_per_game)
        self.team = Team(declared, learner_flags, algorithm.Senses)
        self.mapping = self.team.shared
        self.episode_limit = flags.train_max_episode_steps
        self.frame_rate = self.envs.call("render_fps")[0] or 30
        self.keys = list(info_keys(flags))
        self.step_keys = step_keys(flags)
        names = self.team.names if len(self.team.names) <= MOST_LOGGED_AGENTS else []
        self.agent_keys = [] if self.takes_turns else [f"return_of_{name}" for name in names]

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        module, _, name = env_id.rpartition(":")
        if not module or is_from_python(env_id):
            return [env_id] if module else []
        members = import_name(module)
        if inspect.isfunction(getattr(members, name, None)) and name not in gymnasium.registry:
            return [env_id]
        names = [name, *MAKER_NAMES]
        makers = [each for each in names if is_pettingzoo_maker(each, getattr(members, each, None))]
        return [f"{module}:{each}" for each in makers]

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        particle_task = re.match(r"(?:mpe2|pettingzoo\.mpe)\.(\w+?)(?:_v\d+)?[.:]", env_id)
        return ["mpe", particle_task[1]] if particle_task else []

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        """Particles of one type are interchangeable. Told apart, they learn much more slowly."""
        return {"agent_indicator": "type"} if PettingZooSource.family_of(env_id) else {}

    @staticmethod
    def fit_presets(algorithm: ModuleType, flags: Flags) -> Flags:
        """Play so many games that their agents are about as many as the presets' environments."""
        agents = 1
        (make,) = instance_makers(dataclasses.replace(flags, num_envs=1), seed=0)
        with contextlib.suppress(Exception), make() as instance:  # The run will say what is wrong.
            agents = 1 if instance.declared.takes_turns else len(instance.seats)
        for games in range(math.ceil(flags.num_envs / agents), flags.num_envs):
            with contextlib.suppress(algorithm.UsageError):
                fewer = dataclasses.replace(flags, num_envs=games)
                fewer.check()
                return fewer
        return flags

    def find_mask_source(self, seed: int) -> str | None:
        return self.mapping.mask_source

    def find_judge(self) -> None:
        return None

    def step_of_seat(self, seat: int, record: Record, state: Any) -> Step:
        """Check and encode what one agent has in all games."""
        member = self.team.members[seat]
        raw = RawStep(
            observation=record["observations"][seat],
            reward=record["rewards"][:, seat],
            terminated=record["terminated"][:, seat],
            truncated=~record["is_to_act"][:, seat],  # No action follows, so its mask may be empty.
            info={},
        )
        mask = record["masks"][seat] if member.mask_source else None
        step = make_step(member, raw, keys={}, mask=mask)
        check_steps(inspect_steps(step), member.observation_space)
        return step._replace(
            observation=self.team.share_frame(seat, step.observation, state),
            truncated=record["truncated"][:, seat],
            valid=record["has_acted"][:, seat],
            report={},
            action_mask=self.team.share_mask(seat, step.action_mask, self.games),
        )

    def make_report(self, record: Record) -> Record:
        """Describe each game's episode so far, by means over its agents."""
        returns = record["returns"]
        report = dict(zip(self.keys, mean_of_given(record["values"]).T, strict=True))
        report |= dict(zip(self.agent_keys, returns.T, strict=False))
        report["return"] = returns[:, 0] if self.takes_turns else mean_of_given(returns)
        report["return"] = np.where(report["return"] == MISSING, 0, report["return"])
        report["length"] = record["length"]
        return {name: values.astype("float32") for name, values in report.items()}

    def take(self, record: Record, is_over: np.ndarray) -> Step:
        team = self.team
        state = team.state.encode(record["state"], (self.games,)) if team.state else None
        by_seat = [self.step_of_seat(seat, record, state) for seat in range(len(team.names))]
        steps = jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *by_seat)  # (games, seats)
        steps = steps._replace(report=self.make_report(record))
        arrange = self.as_turns if self.takes_turns else self.as_rows
        step = arrange(steps, record, is_over)
        check_steps(inspect_steps(step), self.mapping.observation_space)
        return step

    def as_rows(self, steps: Step, record: Record, is_over: np.ndarray) -> Step:
        """Give each agent a row. The first of a game's rows reports the end of its episode."""
        seats = self.rows_per_game
        report = {name: np.repeat(values, seats) for name, values in steps.report.items()}
        for name in self.step_keys:  # These are each agent's own.
            report[name] = record["values"][:, self.keys.index(name)].ravel().astype("float32")
        steps = steps._replace(
            reward=steps.reward * steps.valid,
            terminated=steps.terminated & steps.valid,
            truncated=steps.truncated & steps.valid,
            game_over=is_over[:, None] & (np.arange(seats) == 0),
            report={},
        )
        rows = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), steps)
        return rows._replace(report=report)

    def as_turns(self, steps: Step, record: Record, is_over: np.ndarray) -> Step:
        """Give each game a row, with what its next mover sees, and with all seats' rewards."""
        movers = operator.itemgetter((np.arange(self.games), record["mover"]))
        valid = steps.valid.any(axis=1)
        rewards = steps.reward * valid[:, None]
        is_cut = steps.truncated[np.arange(self.games), record["mover"]]
        return Step(
            observation=jax.tree.map(movers, steps.observation),
            reward=rewards[:, 0],
            terminated=is_over & ~is_cut,
            truncated=is_over & is_cut,
            valid=valid,
            game_over=is_over,
            report=steps.report,
            action_mask=jax.tree.map(movers, steps.action_mask),
            info={
                "seat": record["mover"].astype("int32"),
                "rewards": rewards,
                "terminated": steps.terminated,
                "truncated": steps.truncated,
            },
        )

    def reset(self, seed: int) -> tuple[None, Any]:
        """Start new games. Unlike other backends', the step is encoded already."""
        record, info = self.envs.reset(seed=seed)
        raise_fault_in(info)
        self.last = self.take(record, is_over=np.zeros(self.games, bool))
        return None, self.last

    def step_vector(self, action: np.ndarray) -> Step:
        by_game = action.reshape(self.games, self.rows_per_game, -1)
        actions = []
        for seat, member in enumerate(self.team.members):
            shared = by_game[:, 0 if self.takes_turns else seat]
            actions.append(member.decode(self.team.own_action(seat, shared)))
        record, _, is_over, _, info = self.envs.step(tuple(actions))
        raise_fault_in(info)
        return self.take(record, is_over)

    def step_on_host(self, action: np.ndarray) -> Step:
        step = super().step_on_host(action)
        return step if step is self.last else step._replace(game_over=step.valid)  # none was taken


class TeamEnvironment(Environment):
    """A PettingZoo task as a file's `Simulator`. Its source keeps the episodes' reports."""

    source: PettingZooSource

    def __init__(self, algorithm: ModuleType, source: PettingZooSource) -> None:
        players = source.mapping.players
        super().__init__(algorithm, source)
        self.team = source.team
        self.players = players
        self.episode_keys = (*self.episode_keys, *source.agent_keys)

    def describe(self) -> str:
        team = self.team
        count = len(team.names)
        agents = f"{count} agents that share weights, with returns averaged over the agents"
        agents = f"{count} players in turn" if self.players > 1 else agents
        seen = [f"a vector of {team.width}"] if team.width else []
        seen += [f"an image of {' x '.join(map(str, shape))}" for shape in self.image_shapes]
        state = f"a state of {vector_size(team.state)}" if team.state else "no state"
        actions = dict.fromkeys(one_line(member.action_space, 50) for member in team.members)
        masks = {member.mask_source: True for member in team.members if member.mask_source}
        masked = f" masked by {' or '.join(masks)}" if masks else ""
        return (
            f"{agents}, {', '.join(seen)}, {state} for the critic, "
            f"actions in {' or '.join(actions)}{masked}"
        )

    def state_after(self, step: Step, earlier_frames: Any) -> Any:
        report = dict(step.report)
        info = step.info or {}
        for name, key in self.step_keys.items():
            info = info | {key: step.valid * zero_if_missing(report.pop(name))}
        observation = self.add_frame(earlier_frames, step.observation, step.valid)
        step = step._replace(observation=observation, report=report, info=info)
        return self.algorithm.EnvState(SimulatorState(None, {}), self.algorithm.TimeStep(*step))

    def reset(self, seed: int | None = None) -> Any:
        with self.wrap_errors("during a reset"):
            _, step = self.source.reset(self.seed if seed is None else seed)
        return self.state_after(step, self.zeros(step.valid.shape))

    def step(self, state: Any, action: Array) -> Any:
        _, step = self.source.step(None, jnp.nan_to_num(action), None)
        return self.state_after(step, state.last.observation)


class TeamEvaluation:
    """Shows an evaluation one environment for each game, so that it counts episodes of games."""

    def __init__(self, env: TeamEnvironment) -> None:
        self.env = env
        self.flags = dataclasses.replace(env.flags, num_envs=env.source.games)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def compile_evaluation(self, _play: Callable) -> Callable:
        env = self.env
        play_agents = env.compile_evaluation(partial(env.algorithm.play_steps, env))
        first_rows = operator.itemgetter(np.s_[:, :: env.source.rows_per_game])

        def play_games(agent: Any, state: Any, memory: Any, seeds: Array) -> tuple:
            if any(len(leaf) != env.num_envs for leaf in jax.tree.leaves(memory)):  # at the start
                memory = env.algorithm.fresh_memory(env.flags, env, env.num_envs)
            state, memory, played = play_agents(agent, state, memory, seeds)
            game_over, report, findings = jax.device_get(played)
            return state, memory, (*jax.tree.map(first_rows, (game_over, report)), findings)

        return play_games
