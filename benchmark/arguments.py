"""Flags that several subcommands share."""

import argparse
import importlib.util
import math

from .errors import require
from .grid import Machines
from .process import LocalMachine
from .suite import Flags, from_arguments
from .suites.spelling import read_seconds, tidy_flags

PASSED_ON = "Any other flag, such as --learning-rate 3e-4, is passed on to every run."
LARGEST_COUNT = 2**20


def count(text: str) -> int:
    if not text.isdigit() or not 1 <= float(text) <= LARGEST_COUNT:
        wanted = f"a whole number from 1 to {LARGEST_COUNT:,}"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r:.50}")
    return int(text)


def duration(text: str) -> float:
    if not 0 < (seconds := read_seconds(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time like 90s or 10m, not {text!r}")
    return seconds


def given_flags(options: argparse.Namespace, other_flags: list[str]) -> Flags:
    """For every run: the budgets, and the flags that the subcommand does not know."""
    given = {name: vars(options).get(name) for name in ("time_budget", "total_timesteps", "track")}
    budgets = tidy_flags({name: value for name, value in given.items() if value}, "the command")
    return budgets | from_arguments(other_flags)


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=count, metavar="N", help="processes at a time: 1, or on Ray as many as fit")
    add("--hang-timeout", type=duration, default="10m", metavar="TIME", help="of silence (10m)")
    add("--ray-address", metavar="ADDRESS", help="run on this existing Ray cluster")
    add("--cores-per-run", type=count, metavar="N", help="on Ray (2)")
    add("--gpus-per-run", type=float, metavar="X", help="on Ray: 1, or a fraction (0)")


def require_extra(module: str, extra: str) -> None:
    missing = f'This needs the {extra} extra, for {module}. Run: pip install ".[{extra}]"'
    require(importlib.util.find_spec(module), missing)


def choose_machines(options: argparse.Namespace) -> Machines:
    if not options.ray_address:
        for_ray = options.cores_per_run or options.gpus_per_run
        require(not for_ray, "Without --ray-address, --jobs divides the cores and the GPUs.")
        return LocalMachine(options.jobs or 1)
    require(importlib.util.find_spec("ray"), 'Ray is missing. Run: pip install ".[ray]"')
    from .cluster import Cluster

    cores, gpus = options.cores_per_run or 2, options.gpus_per_run or 0
    require(gpus >= 0, "--gpus-per-run must be from 0 to 1.")
    return Cluster(options.ray_address, options.jobs, cores, gpus)
