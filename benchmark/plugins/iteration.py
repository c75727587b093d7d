"""Several iterations on a JAX environment as one compiled call, on any number of devices."""

from __future__ import annotations

import time
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from .collectives import from_all_devices, own_key
from .devices import ON_EVERY_DEVICE, Layout

LONGEST_CALL = 32  # iterations
SECONDS_IN_A_CALL = 0.25  # Signals and budgets are honoured between calls.
RECENT_EPISODES = 100  # in a training return
# XLA ends a process whose cores have waited 40 s for each other, as they do after a Ctrl-Z.
PATIENT_CORES = {
    "xla_cpu_collective_call_terminate_timeout_seconds": 2_000_000,
    "xla_cpu_collective_call_warn_stuck_seconds": 2_000_000,
    "xla_cpu_collective_timeout_seconds": 2_000_000,
}


def split_replay(learner: Any) -> tuple[Any, Any]:
    """Separate a learner from its replay buffer, which is None if it has none."""
    if "replay" not in learner._fields:
        return learner, None
    return learner._replace(replay=None), learner.replay


def join_replay(learner: Any, replay: Any) -> Any:
    return learner if replay is None else learner._replace(replay=replay)


def last_episodes(game_over: Array, report: dict[str, Array]) -> dict[str, Array]:
    """Keep the reports of a rollout's last episodes, in order. Unused places have a length of 0."""
    later_endings = game_over.sum() - game_over.cumsum().reshape(game_over.shape)
    is_kept = game_over & (later_endings < RECENT_EPISODES)
    places = jnp.where(is_kept, RECENT_EPISODES - 1 - later_endings, RECENT_EPISODES)
    blank = jnp.zeros(RECENT_EPISODES)
    return {key: blank.at[places].set(values, mode="drop") for key, values in report.items()}


def plan_call(run: Any, one_at_a_time: bool = False) -> list[float]:
    """List the progress of each iteration in the next call. It ends where the host has work."""
    counters = run.counters
    plan = [run.fraction_at(counters.step, counters.seconds)]
    if one_at_a_time or not run.update_metrics:  # A warm-up's pace says nothing of the later one.
        return plan
    steps = int(run.summary.steps)
    every = run.flags.eval_every_steps
    until_save = run.last_save + run.flags.checkpoint_every_seconds - time.monotonic()
    for index in range(1, LONGEST_CALL):
        step = counters.step + index * steps
        progress = run.fraction_at(step, counters.seconds + index * run.pace)
        is_evaluation_due = every > 0 and step % every < steps
        is_too_long = index * run.pace > min(SECONDS_IN_A_CALL, until_save)
        if progress >= 1 or is_evaluation_due or is_too_long:
            break
        plan.append(progress)
    return plan


def padded_plan(plan: list[float]) -> np.ndarray:
    return np.array(plan + [1.0] * (LONGEST_CALL - len(plan)), "float32")


def unpack_summaries(summaries: Any, observations: Any, count: int) -> list[Any]:
    """Split a call's summaries, on the host, into one for each of its iterations."""
    leaves, structure = jax.tree.flatten(summaries)
    unpacked = []
    for index in range(count):
        summary = jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])
        game_over = summary.report["length"] > 0
        unpacked.append(summary._replace(game_over=game_over, observations=observations))
    return unpacked


class Program:
    """A file's `iterate` in a loop, on one device."""

    def __init__(self, algorithm: ModuleType, env: Any) -> None:
        self.algorithm = algorithm
        self.env = env

    def iterate(self, learner: Any, state: Any, progress: Array) -> tuple:
        return self.algorithm.iterate(self.env.flags, self.env, learner, state, progress)

    def merge(self, summary: Any) -> Any:
        """Merge the summaries of all devices."""
        return summary

    def iteration(self, learner: Any, state: Any, progress: Array) -> tuple:
        learner, next_state, steps, metrics = self.iterate(learner, state, progress)
        summary = self.algorithm.summarise(self.env, learner, state.last, steps, metrics)
        observations = summary.observations
        summary = self.merge(summary._replace(observations=None))
        report = last_episodes(summary.game_over, summary.report)
        return learner, next_state, observations, summary._replace(game_over=None, report=report)

    def advance(self, learner: Any, replay: Any, state: Any, plan: Array, count: Array) -> tuple:
        """Run `count` iterations, each with its progress from `plan`, (LONGEST_CALL,)."""
        iteration = jax.jit(self.iteration)  # so that it is traced only once
        learner = join_replay(learner, replay)

        def one_more(index: Array, carry: tuple) -> tuple:
            learner, state, _, summaries = carry
            learner, state, observations, summary = iteration(learner, state, plan[index])
            summaries = jax.tree.map(lambda rows, row: rows.at[index].set(row), summaries, summary)
            return learner, state, observations, summaries

        def empty_rows(like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((LONGEST_CALL, *like.shape), like.dtype)

        _, _, observations, summary = jax.eval_shape(iteration, learner, state, plan[0])
        blank = jax.tree.map(jnp.zeros_like, observations)
        start = (learner, state, blank, jax.tree.map(empty_rows, summary))
        learner, *outputs = jax.lax.fori_loop(0, count, one_more, start)
        return *split_replay(learner), *outputs

    def jitted(self, state: Any) -> Any:
        return self.algorithm.jit_update(self.advance, self.env, donate_argnums=1)

    def place(self, learner: Any, replay: Any, state: Any) -> tuple:
        """Put the inputs where `advance` wants them."""
        return learner, replay, state


class ShardedProgram(Program):
    """The same over several devices."""

    def __init__(self, algorithm: ModuleType, layout: Layout) -> None:
        super().__init__(algorithm, layout.share_env)
        self.layout = layout

    def iterate(self, learner: Any, state: Any, progress: Array) -> tuple:
        """Give each device a key of its own. The one that is saved is the same on all."""
        next_key, key = jax.random.split(learner.key)
        learner = learner._replace(key=own_key(key))
        flags = self.layout.share_flags
        learner, *others = self.algorithm.iterate(flags, self.env, learner, state, progress)
        return learner._replace(key=next_key), *others

    def merge(self, summary: Any) -> Any:
        each = from_all_devices(summary._replace(steps=None))
        return summary._replace(
            steps=summary.steps * self.layout.count,
            game_over=jnp.hstack(each.game_over),
            report=jax.tree.map(jnp.hstack, each.report),
            findings=each.findings,
            mean_reward=each.mean_reward.mean(),
            metrics=jax.tree.map(jnp.mean, each.metrics),
            is_finite=each.is_finite.all(),
        )

    def advance(self, *inputs: Any) -> tuple:
        """Also find whether the devices have come to different agents."""
        learner, *outputs, summaries = super().advance(*inputs)
        numbers = ravel_pytree(learner.agent)[0]
        disagree = (abs(from_all_devices(numbers) - numbers) > 1e-6 + 1e-5 * abs(numbers)).any()
        findings = summaries.findings | {"devices_disagree": jnp.full(LONGEST_CALL, disagree)}
        return learner, *outputs, summaries._replace(findings=findings)

    def axes(self, state: Any) -> tuple:
        """List the axes of what `advance` takes, which are those of what it gives too."""
        learner, replay = split_replay(self.layout.learner_axes)
        if self.env.flags.dataset:
            replay = replay._replace(logged=ON_EVERY_DEVICE)
        return learner, replay, self.layout.state_axes(state), ON_EVERY_DEVICE, ON_EVERY_DEVICE

    def jitted(self, state: Any) -> Any:
        axes = self.axes(state)
        advance = jax.shard_map(
            self.advance, mesh=self.layout.mesh, in_specs=axes, out_specs=axes, check_vma=False
        )
        shardings = self.layout.shardings(axes)
        return self.algorithm.jit_update(
            advance,
            self.env,
            donate_argnums=1,
            out_shardings=shardings,
            compiler_options=PATIENT_CORES,
        )

    def place(self, learner: Any, replay: Any, state: Any) -> tuple:
        if isinstance(state.last.valid, Array):  # It comes from the last call, and not a reset.
            return learner, replay, state
        learner, state = jax.device_get((learner, state))  # Splitting on a device would compile.
        return jax.device_put((learner, replay, state), self.layout.shardings(self.axes(state)[:3]))
