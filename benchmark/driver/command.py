"""`jitrl run`, and the flags that choose its machines, which `jitrl tune` shares."""

import argparse
from pathlib import Path

from ..arguments import count, duration, require_extra
from ..errors import require
from .batches import MOST_SEEDS
from .grid import Options, run_grid
from .process import LocalMachine, Machines
from .spelling import Flags, from_arguments
from .suite import SHIPPED_SUITES, make_plan


def flags_for_every_run(options: argparse.Namespace, other_flags: list[str]) -> Flags:
    """The budgets, and the flags that the subcommand does not know."""
    own = {name: vars(options).get(name) for name in ("time_budget", "total_timesteps", "track")}
    return {name: value for name, value in own.items() if value} | from_arguments(other_flags)


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=count, metavar="N", help="processes at a time: 1, or on Ray as many as fit")
    add("--seeds-per-process", type=count, default=1, metavar="N", help="as one program, on JAX")
    add("--hang-timeout", type=duration, default="10m", metavar="TIME", help="of silence (10m)")
    add("--ray-address", metavar="ADDRESS", help="run on this existing Ray cluster")
    add("--cores-per-run", type=count, metavar="N", help="on Ray (2)")
    add("--gpus-per-run", type=float, metavar="X", help="on Ray: 1, or a fraction (0)")


def choose_machines(options: argparse.Namespace) -> Machines:
    together = options.seeds_per_process
    require(together <= MOST_SEEDS, f"--seeds-per-process is at most {MOST_SEEDS}.")
    if not options.ray_address:
        is_for_ray = options.cores_per_run or options.gpus_per_run
        require(not is_for_ray, "Without --ray-address, --jobs divides the cores and the GPUs.")
        return LocalMachine(options.jobs or 1)

    require(together == 1, "Ray takes one seed for each process.")
    gpus = options.gpus_per_run or 0
    require(gpus >= 0, "--gpus-per-run must be from 0 to 1.")
    require_extra("ray", "ray")
    from .cluster import Cluster

    return Cluster(options.ray_address, options.jobs, options.cores_per_run or 2, gpus)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help=f"a TOML file, or one of {', '.join(SHIPPED_SUITES)}; flags override it")
    add("--algorithms", nargs="+", metavar="NAME", help="one of ours, a peer or a script's path")
    add("--env-ids", nargs="+", metavar="ID", help="environments")
    add("--seeds", nargs="+", type=int, metavar="N", help="by default, 1")
    add("--time-budget", metavar="TIME", help="for each run, such as 90s, 10m or 2h")
    add("--total-timesteps", metavar="N", help="for each run")
    add("--out", type=Path, metavar="DIR", help="by default runs/SUITE, or runs/grid")
    add("--dry-run", action="store_true", help="check everything, list the runs and stop")
    add("--track", action="store_true", help="log to W&B, grouped and tagged")
    add_machine_flags(parser)


def run(options: argparse.Namespace, other_flags: list[str]) -> int:
    axes = {"algorithms": options.algorithms, "env_ids": options.env_ids, "seeds": options.seeds}
    plan = make_plan(options.suite, axes, flags_for_every_run(options, other_flags))
    how = Options(
        out=options.out or Path("runs", plan.name),
        dry_run=options.dry_run,
        hang_timeout=options.hang_timeout,
        seeds_per_process=options.seeds_per_process,
    )
    return run_grid(plan, choose_machines(options), how)
