"""The device's side of a run, which runs that differ only in their seeds can share."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .acting import exact_policy, require_playable
from .algorithm import init_agent, init_learner, iterate
from .clock import LONGEST_CALL
from .compiling import RUN_ONCE, options_for_loops
from .environment import Environment
from .episodes import RUNTIME_METRICS
from .errors import require
from .evaluation import make_evaluation_env, warmed_up_env
from .flags import Flags, evaluation_flags, wants_pictures
from .goals import GoalMismatch
from .sources.finding import SOURCES
from .steps import BROKEN_NOTE, MASK_NOTE, STRAY_NOTE, Magnitudes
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
    goal_mismatch: GoalMismatch | None
    recent: dict[str, Array]
    devices_disagree: Array | bool = False


class Endings(NamedTuple):
    """Of a rollout's episodes. Arrays are (time, envs)."""

    game_over: Array
    report: dict[str, Array]


class CallResult(NamedTuple):
    learner: Any
    observations: Any  # some of the last iteration's, for the probe in a checkpoint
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


def add_episodes(recent: dict[str, Array], steps: Endings) -> dict[str, Array]:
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
    """On one device."""

    devices = 1

    def __init__(self, flags: Flags, env: Environment) -> None:
        require_playable(env)
        self.flags = flags
        self.env = env
        self.policy = exact_policy(flags, env)
        self.iterate = jax.jit(partial(iterate, flags, env))  # so that it is traced only once
        self.init = jax.jit(self.new_learner, compiler_options=RUN_ONCE)
        self.checks_goals = getattr(flags, "relabels_goals", False) and env.has_goals
        self.kept_evaluation_env: Environment | None = None
        self.prepared_evaluation: Future[Environment] | None = None

    def new_learner(self, seed: Array, agent: Any = None) -> tuple[Any, Any]:
        agent_key, learner_key = jax.random.split(jax.random.PRNGKey(seed))
        if agent is None:
            agent = init_agent(self.flags, self.env, agent_key)
        return split_replay(init_learner(self.flags, self.env, agent, learner_key))

    def first_carry(self, learner: Any, env_seed: int) -> TrainingCarry:
        state = self.env.reset(env_seed)
        names = sorted(state.last.report.keys() - {STRAY_NOTE, BROKEN_NOTE, MASK_NOTE})
        no_episodes: Any = np.full(RECENT_EPISODES, np.nan, "float32")
        return TrainingCarry(learner, state, dict.fromkeys(names, no_episodes))

    def steps_taken(self, carry: TrainingCarry, replay: Any, spent: Array) -> Array:
        learner = join_replay(carry.learner, replay)
        _, _, steps, _ = self.iterate(learner, carry.state, spent)
        return steps.valid

    def stride(self, carry: TrainingCarry, replay: Any) -> int:
        """How many steps an iteration takes."""
        return jax.eval_shape(self.steps_taken, carry, replay, np.float32(0)).size

    def sample_observations(self, steps: TimeStep) -> Any:
        most = PROBE_IMAGES if self.env.image_shapes else PROBE_VECTORS
        gap = math.ceil(steps.valid.size / most)

        def sample(array: Array) -> Array:
            return array.reshape(steps.valid.size, *array.shape[2:])[::gap]

        return jax.tree.map(sample, steps.observation)

    def merge(
        self, summary: IterationSummary, endings: Endings
    ) -> tuple[IterationSummary, Endings]:
        """Those of all devices, as one."""
        return summary, endings

    def iteration(
        self, carry: TrainingCarry, replay: Any, spent: Array
    ) -> tuple[TrainingCarry, Any, Array, IterationSummary]:
        learner = join_replay(carry.learner, replay)
        learner, state, steps, metrics = self.iterate(learner, carry.state, spent)
        check_metrics(self.flags, metrics)
        learner, replay = split_replay(learner)
        previous = carry.state.last
        summary = IterationSummary(
            magnitudes=Magnitudes.of(steps),
            is_finite=is_all_finite(learner),
            metrics=metrics,
            mean_reward=masked_mean(steps.reward, steps.valid),
            broken_endings=jnp.sum(steps.report.get(BROKEN_NOTE, 0)),
            goal_mismatch=GoalMismatch.of(self.env, previous, steps) if self.checks_goals else None,
            recent={},
        )
        summary, endings = self.merge(summary, Endings(steps.game_over, steps.report))
        recent = add_episodes(carry.recent, endings)
        carry = TrainingCarry(learner, state, recent)
        return carry, replay, self.sample_observations(steps), summary._replace(recent=recent)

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
        blank = jax.tree.map(jnp.zeros_like, observations)
        start = (carry, replay, blank, jax.tree.map(empty_rows, summary))
        return jax.lax.fori_loop(0, count, one_more, start)

    def jitted(self, carry: TrainingCarry) -> Any:
        return jax.jit(self.advance, donate_argnums=1, compiler_options=options_for_loops())

    def compile(self, carry: TrainingCarry, replay: Any) -> Callable:
        shares = np.zeros(LONGEST_CALL, "float32")
        return self.jitted(carry).lower(carry, replay, shares, 0).compile()

    def prepare_evaluation(self, agent: Any) -> None:
        """A pure one is compiled on a thread of its own, while the training runs."""
        scoring = SOURCES[evaluation_flags(self.flags).env_backend]
        is_pure = scoring.is_pure and self.env.source.is_pure
        if is_pure and self.flags.eval_episodes and not wants_pictures(self.flags):
            helper = ThreadPoolExecutor(1)
            self.prepared_evaluation = helper.submit(warmed_up_env, self.flags, agent)
            helper.shutdown(wait=False)

    def place(self, carry: TrainingCarry, replay: Any) -> tuple[TrainingCarry, Any]:
        """Where `advance` wants them."""
        return carry, replay

    def on_one_device(self, tree: Any) -> Any:
        return tree

    def evaluation_env(self, flags: Flags) -> Environment:
        """A pure one is kept, and so compiled once. Any other must start anew to repeat itself."""
        if self.prepared_evaluation:
            return self.prepared_evaluation.result()
        env = self.kept_evaluation_env or make_evaluation_env(flags)
        if env.source.is_pure:
            self.kept_evaluation_env = env
        return env
