"""One run over several devices. Each runs `iterate` on an equal share of the environments."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .algorithm import iterate
from .compiling import RUN_ONCE, options_for_loops
from .devices import count_devices
from .environment import Environment
from .errors import require
from .exchange import DEVICE_AXIS, from_all_devices, own_key
from .flags import Flags
from .program import Endings, IterationSummary, Program, TrainingCarry
from .vocabulary import EnvState

ON_EVERY_DEVICE = PartitionSpec()
BY_ENVIRONMENT = PartitionSpec(DEVICE_AXIS)
# XLA ends a process whose cores have waited 40 s for each other, as they do after a Ctrl-Z.
PATIENT_CORES = {
    "xla_cpu_collective_call_terminate_timeout_seconds": 2_000_000,
    "xla_cpu_collective_call_warn_stuck_seconds": 2_000_000,
    "xla_cpu_collective_timeout_seconds": 2_000_000,
}


def axis_of_environments(devices: int, whole: Any, share: Any) -> PartitionSpec:
    """An array is split along the axis that shrinks with `num_envs`, if it has one."""
    pairs = list(zip(whole.shape, share.shape, strict=True))
    shrinking = [(size, part) for size, part in pairs if size != part]
    require(
        len(shrinking) <= 1 and all(size == devices * part for size, part in shrinking),
        f"An array of the learner is {whole.shape}, and for one of {devices} devices "
        f"{share.shape}, which is no equal share along one axis. Give --devices 1.",
    )
    if not shrinking:
        return ON_EVERY_DEVICE
    return PartitionSpec(*(None if size == part else DEVICE_AXIS for size, part in pairs))


def iterate_share(
    flags: Flags, env: Environment, learner: Any, state: EnvState, spent: Array
) -> Any:
    """Each device draws from a key of its own. The one that is saved is the same on all."""
    next_key, key = jax.random.split(learner.key)
    learner, *others = iterate(flags, env, learner._replace(key=own_key(key)), state, spent)
    return learner._replace(key=next_key), *others


def differs_between_devices(tree: Any) -> Array:
    numbers = jax.flatten_util.ravel_pytree(tree)[0]
    everyones = from_all_devices(numbers)
    return (abs(everyones - numbers) > 1e-6 + 1e-5 * abs(numbers)).any()


class ShardedProgram(Program):
    def __init__(self, flags: Flags, env: Environment, devices: Sequence[Any]) -> None:
        super().__init__(flags, env)
        self.devices = len(devices)
        self.mesh = Mesh(np.array(devices), DEVICE_AXIS)
        share_flags = dataclasses.replace(flags, num_envs=flags.num_envs // self.devices)
        share_env = copy.copy(env)
        share_env.devices = self.devices
        self.iterate = jax.jit(partial(iterate_share, share_flags, share_env))

        whole = self.init.eval_shape(0)
        require("key" in whole[0]._fields, "For --devices, the learner's key must be named key.")
        share = jax.eval_shape(Program(share_flags, share_env).new_learner, 0)
        axes = jax.tree.map(partial(axis_of_environments, self.devices), whole, share)
        self.learner_axes, self.replay_axes = axes
        if self.replay_axes is not None:  # No device ever holds the whole buffer.
            places = self.places(axes)
            self.init = jax.jit(self.new_learner, out_shardings=places, compiler_options=RUN_ONCE)

    def places(self, axes: Any) -> Any:
        return jax.tree.map(partial(NamedSharding, self.mesh), axes)

    def axes_of(self, carry: TrainingCarry) -> tuple[TrainingCarry, Any]:
        """Those of a carry, and of a replay buffer."""
        state = jax.tree.map(lambda _: BY_ENVIRONMENT, carry.state)
        source = state.simulator.source._replace(key=ON_EVERY_DEVICE)
        state = state._replace(simulator=state.simulator._replace(source=source))
        recent: Any = dict.fromkeys(carry.recent, ON_EVERY_DEVICE)
        return TrainingCarry(self.learner_axes, state, recent), self.replay_axes

    def on_each_device(self, function: Any, inputs: tuple, outputs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def stride(self, carry: TrainingCarry, replay: Any) -> int:
        axes = (*self.axes_of(carry), ON_EVERY_DEVICE)
        steps_taken = self.on_each_device(self.steps_taken, axes, BY_ENVIRONMENT)
        return jax.eval_shape(steps_taken, carry, replay, np.float32(0)).size

    def merge(
        self, summary: IterationSummary, endings: Endings
    ) -> tuple[IterationSummary, Endings]:
        each, endings = from_all_devices((summary, endings))
        mismatch = each.goal_mismatch
        if mismatch:
            worst = jax.tree.map(operator.itemgetter(mismatch.excess.argmax()), mismatch)
            mismatch = worst._replace(unexplained_successes=mismatch.unexplained_successes.sum())
        summary = IterationSummary(
            magnitudes=jax.tree.map(jnp.max, each.magnitudes),
            is_finite=each.is_finite.all(),
            metrics=jax.tree.map(jnp.mean, each.metrics),
            mean_reward=each.mean_reward.mean(),
            broken_endings=each.broken_endings.sum(),
            goal_mismatch=mismatch,
            recent={},
        )
        return summary, jax.tree.map(jnp.hstack, endings)

    def advance_and_compare(self, *inputs: Any) -> tuple[TrainingCarry, Any, Any, IterationSummary]:
        carry, replay, observations, summaries = self.advance(*inputs)
        disagree = jnp.full_like(summaries.is_finite, differs_between_devices(carry.learner.agent))
        return carry, replay, observations, summaries._replace(devices_disagree=disagree)

    def axes_of_call(self, carry: TrainingCarry) -> tuple:
        """Those of what `advance` takes, and of what it gives too."""
        return (*self.axes_of(carry), ON_EVERY_DEVICE, ON_EVERY_DEVICE)

    def jitted(self, carry: TrainingCarry) -> Any:
        axes = self.axes_of_call(carry)
        advance = self.on_each_device(self.advance_and_compare, axes, axes)
        places = self.places(axes)
        options = options_for_loops() | PATIENT_CORES
        return jax.jit(advance, donate_argnums=1, out_shardings=places, compiler_options=options)

    def place(self, carry: TrainingCarry, replay: Any) -> tuple[TrainingCarry, Any]:
        on_host = jax.device_get(carry)  # To cut it up on a device would compile more programs.
        return jax.device_put((on_host, replay), self.places(self.axes_of(carry)))

    def on_one_device(self, tree: Any) -> Any:
        return jax.device_get(tree)


def make_program(flags: Flags, env: Environment, may_split: bool) -> Program:
    count = count_devices(flags) if may_split else 1
    return Program(flags, env) if count == 1 else ShardedProgram(flags, env, jax.devices()[:count])
