"""Which kind of device a run uses, and how many of them."""

from __future__ import annotations

import contextlib
import os

import jax

from .acting import SUPPORTED, require_support
from .errors import require
from .flags import Flags
from .process import count_cores
from .sources.finding import SOURCES


def offer_cores(wanted: int | None) -> None:
    """Make each core a device, unless their number has been chosen, or JAX has started."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in xla_flags
    if not is_chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(count_cores(), wanted or 1))


def select_device(flags: Flags) -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of it
    offer_cores(flags.devices)
    platforms = "cpu" if flags.device == "cpu" else os.environ.get("JAX_PLATFORMS")
    if platforms:  # Callbacks need the CPU too.
        jax.config.update("jax_platforms", platforms if "cpu" in platforms else f"{platforms},cpu")
    if flags.device == "gpu" or platforms == "cuda":
        has_gpu = jax.default_backend() == "gpu"
        require(has_gpu, "JAX sees no GPU. Install jax[cuda12], or give --device cpu.")


def can_split(flags: Flags, devices: int) -> bool:
    """A file's optional `Settings.splits_over` may ask for more than equal shares of copies."""
    splits_over = getattr(flags, "splits_over", lambda _: True)
    return flags.num_envs % devices == 0 and splits_over(devices)


def check_devices(flags: Flags) -> None:
    if flags.devices is None or flags.devices == 1:
        return
    asked = f"--devices {flags.devices}"
    require(
        SOURCES[flags.env_backend].is_pure,
        f"{asked} splits a JAX environment, and {flags.env_id} runs on {flags.env_backend}. Leave "
        "it out, or give --env-backend jax.",
    )
    require_support("devices", f"{asked} needs gradients that agree", "Give --devices 1.")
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


def count_devices(flags: Flags) -> int:
    """Unless told, one GPU, or as many cores as the file's optional `useful_cores` says."""
    if flags.devices:
        return flags.devices
    may_split = SOURCES[flags.env_backend].is_pure and "devices" in SUPPORTED
    if not (may_split and hasattr(flags, "useful_cores") and jax.default_backend() == "cpu"):
        return 1
    most = min(count_cores(), jax.device_count(), flags.useful_cores())
    return max((count for count in range(2, most + 1) if can_split(flags, count)), default=1)
