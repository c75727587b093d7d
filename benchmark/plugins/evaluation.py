"""The environment that a run is scored on: another task, with pictures, or kept once compiled."""

from __future__ import annotations

import contextlib
import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ..errors import require
from ..run_folder import INCIDENTAL
from .backends import SOURCES
from .env_errors import closing_on_error
from .flags import Flags, evaluation_flags, wants_pictures
from .games import load_opponent
from .pettingzoo_envs import TeamEnvironment, TeamEvaluation
from .spaces import space_map_of
from .stored_spaces import have_same_actions, have_same_observations, require_same_masks
from .video import Filmed


def key_of(flags: Flags) -> str:
    """Describe all that decides an evaluation's compiled program."""
    settings = {name: value for name, value in vars(flags).items() if name not in INCIDENTAL}
    return repr([settings, flags.observation_origin])


class EvaluationEnvs:
    """Opens evaluation environments. The last JAX one is kept, with its compiled steps."""

    def __init__(self, algorithm: ModuleType) -> None:
        self.algorithm = algorithm
        self.kept: dict[str, Any] = {}
        self.in_python: dict[str, Any] = {}  # a closed environment, for its compiled evaluation
        self.compiling: Future | None = None

    def open_new(self, flags: Flags) -> Any:
        scored = evaluation_flags(flags)
        if wants_pictures(flags):
            options = scored.env_kwargs | {"render_mode": "rgb_array"}
            scored = dataclasses.replace(scored, env_kwargs=options)
        env = self.algorithm.make_env(scored, self.algorithm.derive_seed(flags.seed, 0))
        if SOURCES[scored.env_backend].steps_in_python:
            self.reuse_compilation(env, key_of(scored))
        if env.players > 1:
            with closing_on_error(env):
                opponent = load_opponent(self.algorithm, env) if flags.opponent else None
            return self.algorithm.Match(env, opponent)
        return TeamEvaluation(env) if isinstance(env, TeamEnvironment) else env

    def reuse_compilation(self, env: Any, key: str) -> None:
        earlier = self.in_python.get(key)
        if earlier and earlier.compiled_evaluation:
            env.take_over(earlier)
        else:
            self.in_python = {key: env}

    def can_keep(self, flags: Flags) -> bool:
        """Tell whether it is pure. Any other must be made anew to play the same episodes again."""
        return SOURCES[evaluation_flags(flags).env_backend].is_pure and not wants_pictures(flags)

    def open(self, flags: Flags, video: Path | None = None, on_written: Any = None) -> Any:
        if wants_pictures(flags):
            env = self.open_new(flags)
            with closing_on_error(env):
                return Filmed(env, video, on_written, self.algorithm.longest_episode(flags, env))
        if not self.can_keep(flags):
            return self.open_new(flags)
        if self.compiling:
            self.compiling.result()
        key = key_of(flags)
        self.kept = {key: self.kept.get(key) or self.open_new(flags)}
        return self.kept[key]

    def prepare(self, flags: Flags, agent: Any) -> None:
        """Compile a JAX evaluation on a thread of its own, while the training runs."""
        if self.algorithm.is_debugging() or not (flags.eval_episodes and self.can_keep(flags)):
            return
        env = self.open(flags)
        agent = jax.device_put(jax.device_get(agent))

        def play_once() -> None:
            play = env.compile_evaluation(partial(self.algorithm.play_steps, env))
            memory = self.algorithm.fresh_memory(env.flags, env, env.num_envs)
            play(agent, env.reset(), memory, np.zeros(env.steps_per_call, int))

        helper = ThreadPoolExecutor(1)
        self.compiling = helper.submit(play_once)
        helper.shutdown(wait=False)

    def try_out(self, flags: Flags, env: Any) -> None:
        """Find now what would go wrong only when a run on `env` is evaluated."""
        whole_episodes = dataclasses.replace(flags, train_max_episode_steps=None)
        scored = dataclasses.replace(evaluation_flags(flags), num_envs=flags.num_envs)
        is_in_python = SOURCES[flags.env_backend].steps_in_python  # It may refuse a second client.
        may_fail = scored != whole_episodes or is_in_python or wants_pictures(flags)
        if not (flags.eval_episodes and may_fail):
            return
        with contextlib.closing(self.open(flags)) as scored_env:
            first = space_map_of(env)
            second = space_map_of(scored_env)
            require(
                have_same_observations(first, second) and have_same_actions(first, second),
                f"Evaluation has {scored_env.describe()}, but training {env.describe()}.",
            )
            require_same_masks(first, second, "The training")
            if wants_pictures(flags):
                scored_env.draw(scored_env.reset())
