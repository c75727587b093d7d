"""How many devices a run uses, and how its arrays are laid out over them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import require
from .backends import SOURCES
from .collectives import DEVICE_AXIS
from .flags import Flags

ON_EVERY_DEVICE = PartitionSpec()
BY_ENVIRONMENT = PartitionSpec(DEVICE_AXIS)


def require_support(algorithm: ModuleType, part: str, need: str, remedy: str) -> None:
    is_supported = part in getattr(algorithm, "SUPPORTS", ())
    require(is_supported, f'{need}, and this file\'s SUPPORTS has no "{part}". {remedy}')


def offer_cores(algorithm: ModuleType, wanted: int | None) -> None:
    """Make each core a device, unless their number has been chosen, or JAX has started."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in xla_flags
    if not is_chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(algorithm.count_cores(), wanted or 1))


def add_spare_threads(algorithm: ModuleType, flags: Flags) -> None:
    """Give XLA more CPU threads than cores for MuJoCo Playground, before JAX starts.

    With one thread for each core, a robot that is split over the cores deadlocks at once. Other
    tasks get none, since spare threads cost a small simulator a third of its rate.
    """
    devices = max(algorithm.count_cores(), flags.devices or 1)
    if flags.env_id.startswith("playground/") and devices > 1:
        os.environ.setdefault("PJRT_NPROC", str(3 * devices))


def could_deadlock() -> bool:
    """Tell whether MJX is in use without spare threads, as with a user's own MJX task."""
    return "mujoco.mjx" in sys.modules and "PJRT_NPROC" not in os.environ


def can_split(flags: Flags, devices: int) -> bool:
    """Tell whether the environments divide, and the file's optional `splits_over` agrees."""
    splits_over = getattr(flags, "splits_over", lambda _: True)
    return flags.num_envs % devices == 0 and splits_over(devices)


def check_devices(algorithm: ModuleType, flags: Flags) -> None:
    if flags.devices is None or flags.devices == 1:
        return
    asked = f"--devices {flags.devices}"
    require(
        SOURCES[flags.env_backend].is_pure,
        f"{asked} splits a JAX environment, and {flags.env_id} runs on {flags.env_backend}. Leave "
        "it out, or give --env-backend jax.",
    )
    require_support(
        algorithm,
        "devices",
        f"{asked} needs gradients that are averaged over devices",
        "Give --devices 1.",
    )
    require(
        can_split(flags, flags.devices),
        f"{asked} cannot give each device an equal share of --num-envs {flags.num_envs}, and of "
        "each batch. Choose numbers that divide.",
    )
    is_cpu = jax.default_backend() == "cpu"
    remedy = "set JAX_NUM_CPU_DEVICES before JAX starts" if is_cpu else "use a larger machine"
    require(
        flags.devices <= jax.device_count(),
        f"{asked} is more than the {jax.device_count()} that JAX has. Give fewer, or {remedy}.",
    )


def count_devices(algorithm: ModuleType, flags: Flags) -> int:
    """Count the devices to use: by default one GPU, or the cores that `useful_cores` asks for."""
    if algorithm.is_debugging():
        return 1
    if flags.devices:
        return flags.devices
    may_split = SOURCES[flags.env_backend].is_pure and "devices" in getattr(
        algorithm, "SUPPORTS", ()
    )
    if not (may_split and hasattr(flags, "useful_cores") and jax.default_backend() == "cpu"):
        return 1
    if could_deadlock():
        return 1
    limit = min(algorithm.count_cores(), jax.device_count(), flags.useful_cores())
    return max((count for count in range(2, limit + 1) if can_split(flags, count)), default=1)


def axis_of_environments(devices: int, whole: Any, share: Any) -> PartitionSpec:
    """Split an array along the axis that shrinks with `num_envs`, if it has one."""
    pairs = list(zip(whole.shape, share.shape, strict=True))
    shrinking = [(size, part) for size, part in pairs if size != part]
    require(
        len(shrinking) <= 1 and all(size == devices * part for size, part in shrinking),
        f"An array of the learner is {whole.shape}, and for one of {devices} devices "
        f"{share.shape}, which is not an equal share along one axis. Give --devices 1.",
    )
    if not shrinking:
        return ON_EVERY_DEVICE
    return PartitionSpec(*(None if size == part else DEVICE_AXIS for size, part in pairs))


class Layout:
    """One run over several devices. Each runs `iterate` on an equal share of the environments."""

    def __init__(self, algorithm: ModuleType, env: Any, devices: Sequence[Any]) -> None:
        self.count = len(devices)
        self.mesh = Mesh(np.array(devices), DEVICE_AXIS)
        flags = env.flags
        self.share_flags = dataclasses.replace(flags, num_envs=flags.num_envs // self.count)
        self.share_env = copy.copy(env)
        self.share_env.devices = self.count

        def learner_shapes(flags: Flags, env: Any) -> Any:
            return jax.eval_shape(partial(algorithm.init_training, flags, env), 0)

        whole = learner_shapes(flags, env)
        require("key" in whole._fields, "For --devices, the learner's key must be named key.")
        share = learner_shapes(self.share_flags, self.share_env)
        self.learner_axes = jax.tree.map(partial(axis_of_environments, self.count), whole, share)

    def state_axes(self, state: Any) -> Any:
        axes = jax.tree.map(lambda _: BY_ENVIRONMENT, state)
        source = axes.simulator.source._replace(key=ON_EVERY_DEVICE)
        return axes._replace(simulator=axes.simulator._replace(source=source))

    def shardings(self, axes: Any) -> Any:
        return jax.tree.map(partial(NamedSharding, self.mesh), axes)
