"""Any source as the vocabulary's Simulator: one convention for episodes, repeats and reports."""

from __future__ import annotations

import contextlib
import json
import random as python_random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .actions import is_legal
from .exchange import max_over_devices, mean_over_devices
from .faults import blaming
from .files import Record
from .flags import Flags
from .goals import has_goal_keys
from .sharing import shareable
from .sources.finding import SOURCES
from .sources.gymnasium_copy import seed_global_streams
from .sources.protocol import environment_options
from .spaces import SpaceMap
from .steps import BROKEN_NOTE, Magnitudes, RawStep, info_keys, make_step
from .stored_spaces import one_line
from .streams import add_with_remainder
from .vocabulary import EnvState, TimeStep, select


class SimulatorState(NamedTuple):
    source: Any
    remainders: dict[str, Array]  # what float32 has rounded off each of the episodes' totals


class Environment(SpaceMap):
    """`num_envs` copies of a task, stepped together inside compiled code."""

    mean_over_devices = staticmethod(mean_over_devices)
    max_over_devices = staticmethod(max_over_devices)

    def __init__(self, flags: Flags, seed: int, pictures: bool = False) -> None:
        self.env_id = flags.env_id
        self.num_envs = flags.num_envs
        self.seed = seed
        self.keys = info_keys(flags)
        self.totals = ["return", "length", *(f"{key}_sum" for key in flags.log_info_sum)]
        self.global_streams = (python_random.getstate(), np.random.get_state())
        seed_global_streams(seed)

        shown = json.dumps(shareable(flags.env_kwargs))
        refusal = f"Cannot make {flags.env_id} on {flags.env_backend} with {shown}"
        with self.blaming("as it started", refusal):
            options = environment_options(flags)
            if pictures:
                options["render_mode"] = "rgb_array"
            self.source = SOURCES[flags.env_backend](flags, seed, options)
        mapping = self.source.mapping
        with contextlib.ExitStack() as unless_opened, self.blaming("during a reset"):
            unless_opened.callback(self.close)
            if mapping.may_have_mask and not mapping.mask_source:
                mapping.mask_source = self.source.find_mask_source(seed)
            # A repeat's reward is a sum, which no two goals explain.
            may_judge = has_goal_keys(mapping.observation_space) and flags.action_repeat == 1
            self.goal_judge = self.source.find_judge() if may_judge else None
            unless_opened.pop_all()
        self.has_goals = self.goal_judge is not None
        super().__init__(
            mapping.observation_space, mapping.action_space, flags, mapping.mask_source
        )

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.observation_shape))
        seen = f"an image of {shape} through the CNN" if self.has_images else f"a vector of {shape}"
        if isinstance(self.actor_inputs, np.ndarray):
            seen += f" ({len(self.actor_inputs)} for the actor)"
        for index, image in enumerate(self.image_shapes if self.has_cameras else []):
            seen += f", an image of {' x '.join(map(str, image))}"
            seen += "" if index in self.actor_images else " (not for the actor)"
        if self.frames > 1:
            seen += f" over {self.frames} frames"
        mask = f" masked by {self.mask_source}" if self.mask_source else ""
        limit = self.source.episode_limit
        ending = f"an episode limit of {limit}" if limit else "no episode limit"
        return f"{seen}, actions in {one_line(self.action_space)}{mask}, {ending}"

    def blaming(self, when: str, refusal: str | None = None) -> contextlib.AbstractContextManager:
        return blaming(self.env_id, when, refusal)

    def close(self) -> None:
        """The global random streams go on as if it had never been."""
        self.source.close()
        python_state, numpy_state = self.global_streams
        python_random.setstate(python_state)
        np.random.set_state(numpy_state)

    def check(self, magnitudes: Magnitudes, when: str) -> None:
        """Stop at a fault in the steps of a call that has returned."""
        with self.blaming(when):
            self.source.raise_fault()
            magnitudes.check(self.observation_space)

    def judge(self, achieved: Array, goal: Array) -> tuple[Array, Array]:
        """The reward, and whether the goal is reached. (..., goal size), twice -> (...), twice."""
        assert self.goal_judge is not None
        shape = (-1, *self.observation_space["achieved_goal"].shape)
        with self.blaming("as its reward was compiled"):
            reward, reached = self.goal_judge(achieved.reshape(shape), goal.reshape(shape))
        return reward.reshape(goal.shape[:-1]), reached.reshape(goal.shape[:-1])

    def first_step(self) -> RawStep:
        """Of a reset, as the environment itself gives it."""
        with self.blaming("during a reset"):
            return self.source.reset(self.seed)[1]

    def reset(self, seed: int | None = None) -> EnvState:
        with self.blaming("during a reset"):
            source, raw = self.source.reset(self.seed if seed is None else seed)
            step = make_step(self, jax.device_get(raw), self.keys)
            Magnitudes.of(step).check(self.observation_space)
        zeros: Any = np.zeros(self.num_envs, "float32")
        valid = zeros.astype(bool)
        first = step._replace(
            observation=self.add_frame(self.zeros(valid.shape), step.observation, valid),
            valid=valid,
            report=step.report | {"length": zeros},
        )
        return EnvState(SimulatorState(source, dict.fromkeys(self.totals, zeros)), first)

    def add_repeat(self, before: Record, now: Record) -> Record:
        """The report of one action after another of its repeats. NaN stands for no value."""
        merged = {}
        for name, value in now.items():
            if name in self.totals:
                value = value + jnp.nan_to_num(before[name])
            merged[name] = jnp.where(jnp.isnan(value), before[name], value)
        return merged

    def repeat_action(self, source: Any, last: TimeStep, action: Array) -> tuple[Any, TimeStep]:
        """--action-repeat steps as one. An environment waits once its episode has ended, or
        once the action is no longer legal."""

        def repeat(index: int, so_far: tuple[Any, TimeStep]) -> tuple[Any, TimeStep]:
            source, before = so_far
            goes_on = ~last.done & ~before.done
            if self.mask_source:
                goes_on &= is_legal(action, before.action_mask)
            active = (index == 0) | goes_on
            source, now = self.source.step(source, action, active)
            now = now._replace(
                reward=before.reward + now.reward,
                report=self.add_repeat(before.report, now.report),
            )
            return source, select(active, now, before)

        unknown = jnp.full_like(last.reward, jnp.nan)
        nothing_yet = last._replace(
            observation=self.newest_frame(last.observation),
            reward=jnp.zeros_like(last.reward),
            report={name: unknown for name in last.report if name != "length"},
        )
        source, step = jax.lax.fori_loop(0, self.flags.action_repeat, repeat, (source, nothing_yet))
        return self.source.finish_repeats(source, step)

    def extend_reports(self, state: EnvState, raw: TimeStep, valid: Array) -> tuple[Record, Record]:
        """Each episode's report with this step in it, and the remainders of its totals."""
        last = state.last
        news = {name: jnp.where(valid, raw.report[name], jnp.nan) for name in self.keys}
        news["return"] = jnp.where(valid, raw.report["return"], 0)
        news["length"] = valid.astype(float)
        report = dict(raw.report)
        remainders = {}
        for name, value in news.items():
            before = jnp.where(last.game_over, jnp.nan, last.report[name])
            is_missing = jnp.isnan(value)
            if name in self.totals:
                remainder = jnp.where(last.game_over, 0, state.simulator.remainders[name])
                value, remainders[name] = add_with_remainder(
                    jnp.nan_to_num(before), remainder, jnp.where(is_missing, 0, value)
                )
            report[name] = jnp.where(is_missing, before, value)
        if BROKEN_NOTE in report:
            report[BROKEN_NOTE] = report[BROKEN_NOTE] * valid
        return report, remainders

    def step(self, state: EnvState, action: Array) -> EnvState:
        # A NaN can all but hang a simulator. It still stops the run, by way of the learner.
        action = jnp.nan_to_num(action)
        source = state.simulator.source
        with self.blaming("as it was compiled"):
            if self.flags.action_repeat == 1 or self.source.steps_in_python:
                source, raw = self.source.step(source, action, None)
            else:
                source, raw = self.repeat_action(source, state.last, action)

        # Some simulators repeat the last reward and info on the step that resets.
        valid = ~state.last.done & raw.valid
        report, remainders = self.extend_reports(state, raw, valid)
        step = TimeStep(
            observation=self.add_frame(state.last.observation, raw.observation, valid),
            reward=jnp.where(valid, raw.reward, 0),
            terminated=raw.terminated & valid,
            truncated=raw.truncated & valid,
            valid=valid,
            game_over=raw.game_over & valid,
            report=report,
            action_mask=raw.action_mask,
        )
        return EnvState(SimulatorState(source, remainders), step)
