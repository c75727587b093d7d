"""The device's side of a run, which runs that differ only in their seeds can share."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .algorithm import init_agent, init_learner, iterate
from .clock import LONGEST_CALL
from .environment import Environment
from .episodes import RUNTIME_METRICS
from .errors import require
from .evaluation import exact_policy, make_evaluation_env
from .flags import Flags
from .steps import BROKEN_NOTE, STRAY_NOTE, Magnitudes
from .vocabulary import EnvState, Metrics, TimeStep, masked_mean

RECENT_EPISODES = 100  # in a training return
PROBE_VECTORS = 256  # observations that a checkpoint keeps
PROBE_IMAGES = 16


class TrainingCarry(NamedTuple):
    """What one call hands to the next, but for a replay buffer, which is donated."""

    learner: Any
    state: EnvState
    recent: dict[str, Array]  # the reports of the last episodes, the newest first


class IterationSummary(NamedTuple):
    """What the host is told of an iteration."""

    magnitudes: Magnitudes
    is_finite: Array  # of the whole learner
    metrics: Metrics
    mean_reward: Array
    broken_endings: Array
    recent: dict[str, Array]


class CallResult(NamedTuple):
    learner: Any
    observations: Array  # some of the last iteration's, for the probe in a checkpoint
    summaries: IterationSummary  # with a leading axis of LONGEST_CALL


def split_replay(learner: Any) -> tuple[Any, Any]:
    """The learner without its replay buffer, and the buffer or None."""
    if "replay" not in learner._fields:
        return learner, None
    return learner._replace(replay=None), learner.replay


def join_replay(learner: Any, replay: Any) -> Any:
    return learner if replay is None else learner._replace(replay=replay)


def check_metrics(flags: Flags, metrics: Metrics) -> None:
    for name, value in metrics.items():
        side, _, rest = name.partition("/")
        is_taken = side in ("train", "eval") and rest in RUNTIME_METRICS
        require(
            not is_taken and name not in ("step", "time"),
            f"The runtime logs a {name} of its own. Rename that metric.",
        )
        require(
            flags.resume or side != "train" or rest not in flags.log_info,
            f"--log-info {rest} would hide a metric. Rename it in the environment.",
        )
        is_number = np.shape(value) == () and not isinstance(value, dict)
        require(is_number, f"The metric {name} is no single number. Log a mean, or each part.")


def add_episodes(recent: dict[str, Array], steps: TimeStep) -> dict[str, Array]:
    """Put the reports of the episodes that ended in these steps before the earlier ones."""
    ended = steps.game_over
    later_endings = ended.sum() - ended.cumsum().reshape(ended.shape)
    places = jnp.where(ended, later_endings, RECENT_EPISODES)  # Those past the end are dropped.
    return {
        name: jnp.roll(values, ended.sum()).at[places].set(steps.report[name])
        for name, values in recent.items()
    }


def is_all_finite(tree: Any) -> Array:
    numbers = jnp.hstack([jnp.ravel(array) for array in jax.tree.leaves(tree)])
    return jnp.isfinite(numbers).all()


class Program:
    def __init__(self, flags: Flags, env: Environment) -> None:
        self.flags = flags
        self.env = env
        self.policy = exact_policy(flags, env)
        self.iterate = jax.jit(partial(iterate, flags, env))  # so that it is traced only once
        unoptimised = {"xla_backend_optimization_level": 0}  # It runs once: that would not pay.
        self.init = jax.jit(self.new_learner, compiler_options=unoptimised)
        self.kept_evaluation_env: Environment | None = None

    def new_learner(self, seed: Array, agent: Any = None) -> tuple[Any, Any]:
        agent_key, learner_key = jax.random.split(jax.random.PRNGKey(seed))
        if agent is None:
            agent = init_agent(self.flags, self.env, agent_key)
        return split_replay(init_learner(self.flags, self.env, agent, learner_key))

    def first_carry(self, learner: Any, env_seed: int) -> TrainingCarry:
        state = self.env.reset(env_seed)
        names = sorted(state.last.report.keys() - {STRAY_NOTE, BROKEN_NOTE})
        no_episodes: Any = np.full(RECENT_EPISODES, np.nan, "float32")
        return TrainingCarry(learner, state, dict.fromkeys(names, no_episodes))

    def stride(self, carry: TrainingCarry, replay: Any) -> int:
        """How many steps an iteration takes."""
        learner = join_replay(carry.learner, replay)
        _, _, steps, _ = jax.eval_shape(self.iterate, learner, carry.state, np.float32(0))
        return steps.valid.size

    def sample_observations(self, steps: TimeStep) -> Array:
        observations = steps.observation.reshape(-1, *self.env.observation_shape)
        most = PROBE_IMAGES if self.env.has_images else PROBE_VECTORS
        return observations[:: math.ceil(len(observations) / most)]

    def iteration(
        self, carry: TrainingCarry, replay: Any, spent: Array
    ) -> tuple[TrainingCarry, Any, Array, IterationSummary]:
        learner = join_replay(carry.learner, replay)
        learner, state, steps, metrics = self.iterate(learner, carry.state, spent)
        check_metrics(self.flags, metrics)
        learner, replay = split_replay(learner)
        recent = add_episodes(carry.recent, steps)
        summary = IterationSummary(
            magnitudes=Magnitudes.of(steps),
            is_finite=is_all_finite(learner),
            metrics=metrics,
            mean_reward=masked_mean(steps.reward, steps.valid),
            broken_endings=jnp.sum(steps.report.get(BROKEN_NOTE, 0)),
            recent=recent,
        )
        carry = TrainingCarry(learner, state, recent)
        return carry, replay, self.sample_observations(steps), summary

    def advance(
        self, carry: TrainingCarry, replay: Any, shares: Array, count: Array
    ) -> tuple[TrainingCarry, Any, Array, IterationSummary]:
        """`count` iterations, each with its share of the budget spent. shares: (LONGEST_CALL,)."""
        iteration = jax.jit(self.iteration)

        def one_more(index: Array, so_far: tuple) -> tuple:
            carry, replay, _, summaries = so_far
            carry, replay, observations, summary = iteration(carry, replay, shares[index])
            summaries = jax.tree.map(lambda rows, row: rows.at[index].set(row), summaries, summary)
            return carry, replay, observations, summaries

        def empty_rows(like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((LONGEST_CALL, *like.shape), like.dtype)

        _, _, observations, summary = jax.eval_shape(iteration, carry, replay, shares[0])
        start = (carry, replay, jnp.zeros_like(observations), jax.tree.map(empty_rows, summary))
        return jax.lax.fori_loop(0, count, one_more, start)

    def evaluation_env(self, flags: Flags) -> Environment:
        """A pure one is kept, and so compiled once. Any other must start anew to repeat itself."""
        env = self.kept_evaluation_env or make_evaluation_env(flags)
        if env.source.is_pure:
            self.kept_evaluation_env = env
        return env
