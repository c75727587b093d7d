"""Playing an agent for a fixed set of episodes, on environments of their own."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .acting import choose_actions, fresh_memory, require_playable
from .compiling import options_for_loops
from .environment import Environment
from .episodes import CUT_NOTE
from .flags import Flags, evaluation_flags, evaluation_seed, wants_pictures
from .process import STOP_REQUEST, say
from .screen import Screen
from .steps import MASK_NOTE, STRAY_NOTE, Magnitudes
from .vocabulary import EnvState, Metrics, TimeStep, select

STEPS_IN_PURE_CALL = 20  # Where steps are cheap, the host looks at them so many at a time.
SECONDS_BETWEEN_NEWS = 10


def make_evaluation_env(flags: Flags) -> Environment:
    """The environment that a run is scored on."""
    return Environment(evaluation_flags(flags), evaluation_seed(flags), wants_pictures(flags))


class Playing(NamedTuple):
    state: EnvState
    memory: Any  # of a policy that has any


def start_playing(env: Environment, seed: int | None = None) -> Playing:
    require_playable(env)
    return Playing(env.reset(seed), fresh_memory(env.flags, env, env.num_envs))


class PlayedSteps(NamedTuple):
    """What the host is told of a call. Arrays are (time, envs)."""

    game_over: Array
    report: dict[str, Array]
    magnitudes: Magnitudes


def play_steps(
    env: Environment, agent: Any, playing: Playing, seeds: Array
) -> tuple[Playing, PlayedSteps]:
    """A step for each seed, which is for sampled actions."""
    flags = env.flags

    def step(playing: Playing, seed: Array) -> tuple[Playing, TimeStep]:
        last = playing.state.last
        key = jax.random.PRNGKey(seed) if flags.eval_sample else None
        memory = select(last.valid, playing.memory, fresh_memory(flags, env, env.num_envs))
        action, memory = choose_actions(
            flags, env, agent, memory, last.observation, last.action_mask, key
        )
        state = env.step(playing.state, action)
        return Playing(state, memory), state.last

    playing, steps = jax.lax.scan(step, playing, seeds)
    return playing, PlayedSteps(steps.game_over, steps.report, Magnitudes.of(steps))


COMPILED_PLAYS: weakref.WeakKeyDictionary[Environment, Callable] = weakref.WeakKeyDictionary()


def compiled_play(env: Environment) -> Callable:
    """`play_steps`, which is compiled once for as long as the environment is kept."""
    if env not in COMPILED_PLAYS:
        play = partial(play_steps, weakref.proxy(env))
        COMPILED_PLAYS[env] = jax.jit(play, compiler_options=options_for_loops())
    return COMPILED_PLAYS[env]


def steps_in_a_call(env: Environment) -> int:
    return STEPS_IN_PURE_CALL if env.source.is_pure and not wants_pictures(env.flags) else 1


def warmed_up_env(flags: Flags, agent: Any) -> Environment:
    """A pure environment, with all compiled that an evaluation will call."""
    env = make_evaluation_env(flags)
    seeds = np.zeros(steps_in_a_call(env), int)
    compiled_play(env)(jax.device_put(agent), start_playing(env), seeds)
    return env


class EpisodeTally:
    """Each environment plays a fixed share of the episodes, or short ones would be favoured."""

    def __init__(self, episodes: int, num_envs: int, longest: int) -> None:
        self.owed = np.bincount(np.arange(episodes) % num_envs)
        self.is_playing = np.zeros(num_envs, bool)
        self.longest = longest
        self.reports: list[Metrics] = []

    def restart(self) -> None:
        self.is_playing = self.owed > 0

    def count(self, played: PlayedSteps) -> None:
        """An environment whose episode is cut waits for the next restart."""
        is_too_long = played.report["length"] >= self.longest
        for now, index in np.argwhere(played.game_over | is_too_long):
            if not self.is_playing[index]:
                continue
            has_ended = played.game_over[now, index]
            report = {key: float(values[now, index]) for key, values in played.report.items()}
            report.pop(STRAY_NOTE, None)
            report.pop(MASK_NOTE, None)
            self.reports.append(report | {CUT_NOTE: float(not has_ended)})
            self.owed[index] -= 1
            self.is_playing[index] = has_ended and self.owed[index] > 0


def evaluate(
    flags: Flags, agent: Any, video: Path | None = None, env: Environment | None = None
) -> list[Metrics]:
    """The reports of --eval-episodes episodes, seeded alike each time, or none if a signal came."""
    env = env or make_evaluation_env(flags)
    agent = jax.device_put(agent)
    play = compiled_play(env)
    length = steps_in_a_call(env)
    tally = EpisodeTally(flags.eval_episodes, env.num_envs, flags.eval_max_episode_steps)
    noise = np.random.default_rng(flags.seed)
    next_news = time.monotonic() + SECONDS_BETWEEN_NEWS

    with contextlib.closing(env), contextlib.closing(Screen(flags, env, video)) as screen:
        while tally.owed.any():
            if STOP_REQUEST.is_made:
                return []
            if not tally.is_playing.any():
                playing = start_playing(env, evaluation_seed(flags) + len(tally.reports))
                tally.restart()
            seeds = noise.integers(2**31, size=length)
            playing, played = env.source.call(play, agent, playing, seeds)
            played = jax.tree.map(np.asarray, played)
            env.check(played.magnitudes, "during evaluation")
            if wants_pictures(flags) and tally.is_playing[0]:
                screen.show(playing.state)
            tally.count(played)
            if time.monotonic() > next_news:
                next_news = time.monotonic() + SECONDS_BETWEEN_NEWS
                say(
                    f"evaluating: {len(tally.reports)} of {flags.eval_episodes} episodes, "
                    f"{played.report['length'].max():,.0f} steps into one"
                )
    return tally.reports
