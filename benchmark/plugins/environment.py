"""Any backend as a file's `Simulator`, with masks, cameras, frames, goals and info values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import warn
from ..files import Record
from .actions import is_legal
from .env_errors import closing_on_error, wrap_env_errors
from .goals import Judge, check_goals, describe_hindsight, goal_obstacle, inspect_goals
from .source import Source
from .spaces import SpaceMap
from .steps import (
    BROKEN_NOTE,
    MISSING,
    RawStep,
    Step,
    check_steps,
    inspect_steps,
    logged_keys,
    make_step,
    step_keys,
)
from .stored_spaces import one_line


class SimulatorState(NamedTuple):
    source: Any
    remainders: dict[str, Array]  # what float32 has rounded off each of the episodes' totals
    waits: Any = None  # with --staggered-starts, the steps until each environment starts


def zero_if_missing(values: Array) -> Array:
    return jnp.where(values == MISSING, 0, values)


def average_reports(reports: dict[str, np.ndarray], counted_keys: set[str]) -> Record:
    """Average each value over the episodes that have it.

    An episode that lacks a sum, a success, or a flag that is only ever true counts as 0 there.
    `counted_keys` remembers which keys have shown themselves to be such.
    """
    means = {}
    for key, values in reports.items():
        known = values[np.isfinite(values)].astype(float)
        if known.size and (key.endswith(("_sum", "is_success")) or (known == 1).all()):
            counted_keys.add(key)
        if count := len(values) if key in counted_keys else known.size:
            means["success_rate" if key == "is_success" else key] = known.sum() / count
    return means


def warn_of_missing_values(reports: dict[str, np.ndarray], keys: set[str]) -> None:
    for key in sorted(keys - {"is_success"}):
        if (reports[key] == MISSING).any():
            warn(f"Some episodes have no info for {key}, and its mean leaves them out.")


class Environment(SpaceMap):
    """`num_envs` instances of a task, stepped together inside compiled code."""

    def __init__(self, algorithm: ModuleType, source: Source) -> None:
        mapping = source.mapping
        flags = mapping.flags
        self.algorithm = algorithm
        self.source = source
        self.env_id = flags.env_id
        self.num_envs = flags.num_envs
        self.seed = source.seed
        self.episode_limit = source.episode_limit
        self.keys = logged_keys(flags)
        self.step_keys = step_keys(flags)
        self.totals = ["return", "length", *(f"{key}_sum" for key in flags.log_info_sum)]
        self.episode_keys = ("return", "length", *self.keys)
        self.counted_keys: set[str] = set()  # for `average_reports`
        self.steps_per_call = 1 if source.steps_in_python else 20  # in an evaluation
        self.compiled_evaluation: Callable | None = None

        with closing_on_error(self), self.wrap_errors("during a reset"):
            if mapping.may_have_mask:
                mapping = source.mapping = mapping.with_mask(source.find_mask_source(self.seed))
        super().__init__(
            mapping.observation_space,
            mapping.action_space,
            flags,
            mapping.mask_source,
            mapping.senses,
        )

    @functools.cached_property
    def goal_judge(self) -> Judge | None:
        """Find the reward as a function of two goals. That may open one more instance."""
        if goal_obstacle(self):
            return None
        with self.wrap_errors("as its compute_reward was looked for"):
            return self.source.find_judge()

    @property
    def has_goals(self) -> bool:
        return self.goal_judge is not None

    def describe(self) -> str:
        shape = " x ".join(map(str, self.observation_shape))
        seen = f"an image of {shape} through the CNN" if self.has_images else f"a vector of {shape}"
        if self.grid_shape and getattr(self.flags, "grid_channels", 0):
            seen = f"a grid of {' x '.join(map(str, self.grid_shape))} through a convolution"
        if isinstance(self.actor_inputs, np.ndarray):
            seen += f" ({len(self.actor_inputs)} for the actor)"
        for index, image in enumerate(self.image_shapes if self.has_cameras else []):
            seen += f", an image of {' x '.join(map(str, image))}"
            seen += "" if index in self.actor_images else " (not for the actor)"
        if self.frames > 1:
            seen += f" over {self.frames} frames"
        mask = f" masked by {self.mask_source}" if self.mask_source else ""
        limit = self.episode_limit
        ending = f"an episode limit of {limit}" if limit else "no episode limit"
        actions = f"actions in {one_line(self.action_space)}{mask}"
        return ", ".join([seen, actions, ending, *describe_hindsight(self)])

    def wrap_errors(
        self, when: str, refusal: str | None = None
    ) -> contextlib.AbstractContextManager:
        return wrap_env_errors(self.env_id, when, refusal)

    def close(self) -> None:
        self.source.close()
        if self.source.resources:
            self.source.resources.close()

    def inspect(self, steps: Any, before: Any = None) -> dict[str, Any]:
        """Reduce a rollout, on the device, to what `check` needs. Only training gives `before`."""
        findings = inspect_steps(steps)
        if before is not None and BROKEN_NOTE in steps.report:
            findings[BROKEN_NOTE] = steps.report[BROKEN_NOTE].sum()
        if before is not None and getattr(self.flags, "relabels_goals", False) and self.has_goals:
            findings["goals"] = inspect_goals(self, before, steps)
        return findings

    def check(self, findings: dict[str, Any], when: str) -> None:
        """Stop at a fault in the steps of a call that has returned."""
        with self.wrap_errors(when):
            self.source.raise_fault()
            check_steps(findings, self.observation_space)
            if "goals" in findings:
                check_goals(findings["goals"])

    def average_episodes(self, reports: dict[str, np.ndarray]) -> Record:
        means = average_reports({key: reports[key] for key in self.episode_keys}, self.counted_keys)
        if "is_cut" in reports:  # These are an evaluation's.
            warn_of_missing_values(reports, self.keys.keys() - self.counted_keys)
            if endings := int(np.sum(reports.get(BROKEN_NOTE, 0))):
                means["non_finite_endings"] = endings
        return means

    def compile_evaluation(self, play: Callable) -> Callable:
        """Compile once, however often this environment is evaluated on."""
        self.compiled_evaluation = self.compiled_evaluation or self.algorithm.jit(play)
        return partial(self.source.call, self.compiled_evaluation)

    def take_over(self, earlier: Environment) -> None:
        """Use the evaluation that was compiled for a closed twin, whose steps are in Python."""
        self.compiled_evaluation = earlier.compiled_evaluation
        earlier.source.successor = self.source  # type: ignore[attr-defined]

    def judge(self, achieved: Array, goal: Array) -> tuple[Array, Array]:
        """Compute the reward, and whether the goal is reached. (..., goal size) -> (...)."""
        assert self.goal_judge is not None
        shape = (-1, *self.observation_space["achieved_goal"].shape)
        with self.wrap_errors("as its reward was compiled"):
            reward, reached = self.goal_judge.compiled(achieved.reshape(shape), goal.reshape(shape))
        return reward.reshape(goal.shape[:-1]), reached.reshape(goal.shape[:-1])

    def first_step(self) -> RawStep:
        """Reset, and return the result as the environment itself gives it."""
        with self.wrap_errors("during a reset"):
            return self.source.reset(self.seed)[1]

    def reset(self, seed: int | None = None) -> Any:
        with self.wrap_errors("during a reset"):
            source, raw = self.source.reset(self.seed if seed is None else seed)
            step = make_step(self, jax.device_get(raw), self.keys)
            check_steps(inspect_steps(step), self.observation_space)
        zeros: Any = np.zeros(self.num_envs, "float32")
        valid = zeros.astype(bool)
        first = self.algorithm.TimeStep(*step)._replace(
            observation=self.add_frame(self.zeros(valid.shape), step.observation, valid),
            valid=valid,
            report=step.report | {"length": zeros},
            info=dict.fromkeys(self.step_keys.values(), zeros),
        )
        remainders = dict.fromkeys(self.totals, zeros)
        return self.algorithm.EnvState(SimulatorState(source, remainders, self.waits()), first)

    def waits(self) -> np.ndarray | None:
        """Spread the starts over an episode, so that a short rollout has all of its phases.

        After arXiv 2511.21011. A wait takes at most a tenth of an environment's step budget.
        """
        flags = self.flags
        if not (flags.staggered_starts and self.episode_limit):
            return None
        longest = self.episode_limit / flags.action_repeat
        if flags.total_timesteps:
            longest = min(longest, flags.total_timesteps / self.num_envs / 10)
        return np.linspace(0, longest, self.num_envs, endpoint=False).astype("int32")

    def add_repeat(self, before: Record, now: Record) -> Record:
        """Merge one more repeat into an action's report."""
        merged = {}
        for name, value in now.items():
            if name in self.totals or name in self.step_keys:
                value = value + zero_if_missing(before[name])
            merged[name] = jnp.where(value == MISSING, before[name], value)
        return merged

    def repeat_action(self, state: Any, action: Array) -> tuple[Any, Step]:
        """Take --action-repeat steps as one, until the episode ends or the action is illegal."""
        (source, _, waits), last = state

        def repeat(index: int, so_far: tuple[Any, Step]) -> tuple[Any, Step]:
            source, before = so_far
            continues = ~last.done & ~before.done
            if self.mask_source:
                continues &= is_legal(action, before.action_mask)
            active = (index == 0) | continues
            if waits is not None:  # Until then it keeps its first step, which is not valid.
                active &= waits == 0
            source, now = self.source.step(source, action, active)
            now = now._replace(
                reward=before.reward + now.reward,
                report=self.add_repeat(before.report, now.report),
            )
            return source, self.algorithm.select(active, now, before)

        unknown = jnp.full_like(last.reward, MISSING)
        nothing_yet = Step(*last)._replace(
            observation=self.newest_frame(last.observation),
            reward=jnp.zeros_like(last.reward),
            report=dict.fromkeys({*last.report, *self.step_keys} - {"length"}, unknown),
            info=None,
        )
        source, step = jax.lax.fori_loop(0, self.flags.action_repeat, repeat, (source, nothing_yet))
        return self.source.finish_repeats(source, step)

    def extend_reports(self, state: Any, raw: Step, valid: Array) -> tuple[Record, Record]:
        """Add a step to each episode's report. Return the reports and their Kahan remainders."""
        last = state.last
        news = {name: jnp.where(valid, raw.report[name], MISSING) for name in self.keys}
        news["return"] = jnp.where(valid, raw.report["return"], 0)
        news["length"] = valid.astype(float)
        report = dict(raw.report)
        remainders = {}
        for name, value in news.items():
            before = jnp.where(last.game_over, MISSING, last.report[name])
            is_missing = value == MISSING
            if name in self.totals:
                remainder = jnp.where(last.game_over, 0, state.simulator.remainders[name])
                value, remainders[name] = self.algorithm.kahan_add(
                    zero_if_missing(before), remainder, zero_if_missing(value)
                )
            report[name] = jnp.where(is_missing, before, value)
        if BROKEN_NOTE in report:
            report[BROKEN_NOTE] = report[BROKEN_NOTE] * valid
        return report, remainders

    def step(self, state: Any, action: Array) -> Any:
        # A NaN can all but hang a simulator. It still stops the run, by way of the learner.
        action = jnp.nan_to_num(action)
        source, _, waits = state.simulator
        is_single = self.flags.action_repeat == 1 and waits is None
        with self.wrap_errors("as it was compiled"):
            if is_single or self.source.steps_in_python:
                source, raw = self.source.step(source, action, None)
            else:
                source, raw = self.repeat_action(state, action)

        # Some simulators repeat the last reward and info on the step that resets.
        valid = ~state.last.done & raw.valid
        report, remainders = self.extend_reports(state, raw, valid)
        info = {}
        for name, key in self.step_keys.items():
            value = report.pop(name)
            info[key] = jnp.where(valid, zero_if_missing(value), 0)
        step = self.algorithm.TimeStep(
            observation=self.add_frame(state.last.observation, raw.observation, valid),
            reward=jnp.where(valid, raw.reward, 0),
            terminated=raw.terminated & valid,
            truncated=raw.truncated & valid,
            valid=valid,
            game_over=raw.game_over & valid,
            report=report,
            action_mask=raw.action_mask,
            info=info,
        )
        waits = None if waits is None else jnp.maximum(waits - 1, 0)
        return self.algorithm.EnvState(SimulatorState(source, remainders, waits), step)
