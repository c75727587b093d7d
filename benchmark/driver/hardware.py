"""What this machine has, and each run's share of it. Nothing here starts JAX."""

import contextlib
import dataclasses
import fcntl
import math
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from ..errors import require

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# Two names for one variable. JAX refuses to be given both.
MEMORY_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
GPU_REQUIRED = {"JAX_PLATFORMS": "cuda"}  # A run that finds no GPU then says so, and stops.


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=30).split()
    return []


def describe_processor() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
    count = len(usable_cores())
    return f"{count} {'core' if count == 1 else 'cores'} of {name}"


@dataclasses.dataclass(frozen=True)
class Share:
    cores: list[int]
    gpu: str | None = None  # one or several, as CUDA_VISIBLE_DEVICES names them
    gpu_fraction: float = 1.0
    needs_gpu: bool = False  # The user asked for one, so the run must not fall back to the CPU.

    def variables(self) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(len(self.cores))} if self.cores else {}
        if self.needs_gpu:
            variables |= GPU_REQUIRED
        if self.gpu is not None:
            variables |= {
                "CUDA_VISIBLE_DEVICES": self.gpu,
                PREALLOCATE: os.getenv(PREALLOCATE, "false"),
            }
            if self.gpu_fraction < 1 and not any(map(os.getenv, MEMORY_FRACTIONS)):
                # The rest is for each process's own CUDA context.
                variables[MEMORY_FRACTIONS[0]] = f"{0.85 * self.gpu_fraction:.3f}"
        return variables


def divide(jobs: int, cores: list[int], gpus: list[str]) -> list[Share]:
    """Equal shares, so that a time budget buys the same in each."""
    too_many = f"--jobs {jobs} would leave a run without a core of its own: there are {len(cores)}."
    require(jobs <= len(cores), too_many)
    width = len(cores) // jobs
    runs_on_a_gpu = math.ceil(jobs / max(len(gpus), 1))
    gpus_for_each = max(len(gpus) // jobs, 1)

    def gpus_of(job: int) -> str:
        first = job * gpus_for_each % len(gpus)
        return ",".join(gpus[first : first + gpus_for_each])

    return [
        Share(
            cores=cores[job * width : (job + 1) * width],
            gpu=gpus_of(job) if gpus else None,
            gpu_fraction=1 / runs_on_a_gpu,
        )
        for job in range(jobs)
    ]


def claim_cores(count: int, holder: contextlib.ExitStack) -> list[int]:
    """A scheduler may count cores and not assign them, so a node's runs lock a file for each."""
    cores: list[int] = []
    for core in usable_cores():
        path = Path(tempfile.gettempdir(), f"jitrl-core-{os.getuid()}-{core}.lock")
        with contextlib.suppress(OSError):
            fcntl.flock(holder.enter_context(path.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            cores.append(core)
        if len(cores) == count:
            return cores
    return []  # The node was declared with more cores than it has.
