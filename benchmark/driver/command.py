"""`jitrl run`, and the flags that choose its machines, which `jitrl tune` shares."""

import argparse
from pathlib import Path

from ..arguments import count, duration, gigabytes, require_extra
from ..errors import require
from .batches import MOST_SEEDS
from .flag_values import Flags, from_arguments
from .grid import Options, run_grid
from .process import LocalMachine, Machines
from .suite import SHIPPED_SUITES, make_plan


def flags_for_every_run(options: argparse.Namespace, other_flags: list[str]) -> Flags:
    """The budgets, and the flags that the subcommand does not know."""
    own = {name: vars(options).get(name) for name in ("time_budget", "total_timesteps", "track")}
    return {name: value for name, value in own.items() if value} | from_arguments(other_flags)


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--jobs",
        type=count,
        metavar="N",
        help="runs at a time (default: 1; on Ray all that fit; on Slurm 100)",
    )
    add(
        "--seeds-per-process",
        type=count,
        default=1,
        metavar="N",
        help="seeds to train in one program, on a JAX environment",
    )
    add("--hang-timeout", type=duration, default="10m", metavar="TIME", help="of silence (10m)")
    add("--ray-address", metavar="ADDRESS", help="run on this existing Ray cluster")
    add("--slurm-partition", metavar="NAME", help="run as Slurm jobs, on a shared disk")
    add(
        "--slurm-time",
        type=duration,
        metavar="TIME",
        help="time limit of a job, after which it is requeued (default: 1h)",
    )
    add(
        "--cores-per-run",
        type=count,
        metavar="N",
        help="cores per run on Ray or Slurm (default: 2)",
    )
    add(
        "--gpus-per-run",
        type=float,
        metavar="X",
        help="GPUs per run on Slurm, or a fraction on Ray (default: 0)",
    )
    add(
        "--memory-per-run",
        type=gigabytes,
        metavar="SIZE",
        help="memory per run on Slurm, such as 16G (default: 4G)",
    )


def choose_slurm(options: argparse.Namespace) -> Machines:
    gpus = options.gpus_per_run or 0
    require(not options.ray_address, "Give --ray-address or --slurm-partition, and not both.")
    require(gpus % 1 == 0, "On Slurm, --gpus-per-run must be a whole number.")
    require_extra("submitit", "slurm")
    from .slurm import Request, Slurm

    request = Request(
        partition=options.slurm_partition,
        cores=options.cores_per_run or 2,
        gpus=int(gpus),
        gigabytes=options.memory_per_run or 4,
        seconds=options.slurm_time or 3600,
    )
    return Slurm(request, options.jobs)


def choose_machines(options: argparse.Namespace) -> Machines:
    together = options.seeds_per_process
    gpus = options.gpus_per_run or 0
    require(together <= MOST_SEEDS, f"--seeds-per-process is at most {MOST_SEEDS}.")
    require(gpus >= 0, "--gpus-per-run must be 0 or more.")
    if options.slurm_partition:
        return choose_slurm(options)
    is_for_slurm = options.slurm_time or options.memory_per_run
    require(not is_for_slurm, "--slurm-time and --memory-per-run need a --slurm-partition.")
    if not options.ray_address:
        require(
            not (options.cores_per_run or gpus),
            "Without --ray-address or --slurm-partition, --jobs divides the cores and the GPUs.",
        )
        return LocalMachine(options.jobs or 1)
    require(together == 1, "Ray takes one seed for each process.")
    require_extra("ray", "ray")
    from .cluster import Cluster

    return Cluster(options.ray_address, options.jobs, options.cores_per_run or 2, gpus)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help=f"a TOML file, or one of {', '.join(SHIPPED_SUITES)}; flags override it")
    add(
        "--algorithms",
        nargs="+",
        metavar="NAME",
        help="names of built-in algorithms or peers, or paths of scripts",
    )
    add("--env-ids", nargs="+", metavar="ID", help="environments")
    add("--seeds", nargs="+", type=int, metavar="N", help="by default, 1")
    add("--time-budget", metavar="TIME", help="time limit of each run, such as 90s, 10m or 2h")
    add("--total-timesteps", metavar="N", help="for each run")
    add("--out", type=Path, metavar="DIR", help="output folder (default: runs/SUITE or runs/grid)")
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
