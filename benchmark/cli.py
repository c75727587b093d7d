"""The `jitrl` command. A subcommand imports its libraries only when it is chosen."""

import argparse
import importlib.util
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import UsageError, require
from .suite import SHIPPED_SUITES, from_arguments, make_plan

PASSED_ON = "Any other flag, such as --learning-rate 3e-4, is passed on to every run."


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def duration(text: str) -> float:
    unit = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    seconds = float(text[:-1]) * unit if unit else float(text)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time like 90s or 10m, not {text!r}")
    return seconds


def target(text: str) -> tuple[str, float]:
    env_id, _, value = text.rpartition("=")
    return env_id, float(value)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help=f"a TOML file, or one of {', '.join(SHIPPED_SUITES)}; flags override it")
    add("--algorithms", nargs="+", metavar="NAME", help="ppo, dppo, sac, a peer or a script's path")
    add("--env-ids", nargs="+", metavar="ID", help="environments")
    add("--seeds", nargs="+", type=int, metavar="N", help="by default, 1")
    add("--time-budget", metavar="TIME", help="for each run, such as 90s, 10m or 2h")
    add("--total-timesteps", metavar="N", help="for each run")
    add("--out", type=Path, metavar="DIR", help="by default runs/SUITE, or runs/grid")
    add("--jobs", type=count, metavar="N", help="runs at a time: 1, or on Ray as many as fit")
    add("--dry-run", action="store_true", help="check everything, list the runs and stop")
    add("--hang-timeout", type=duration, default="10m", metavar="TIME", help="of silence (10m)")
    add("--track", action="store_true", help="log to W&B, grouped and tagged")
    add("--ray-address", metavar="ADDRESS", help="run on this existing Ray cluster")
    add("--cores-per-run", type=count, metavar="N", help="on Ray (2)")
    add("--gpus-per-run", type=float, metavar="X", help="on Ray: 1, or a fraction (0)")


def run(options: argparse.Namespace, other_flags: list[str]) -> int:
    from .grid import Machines, Options, run_grid
    from .process import LocalMachine

    given = {name: getattr(options, name) for name in ("time_budget", "total_timesteps", "track")}
    overrides = {name: value for name, value in given.items() if value}
    axes = {name: getattr(options, name) for name in ("algorithms", "env_ids", "seeds")}
    plan = make_plan(options.suite, axes, overrides | from_arguments(other_flags))

    machines: Machines
    if options.ray_address:
        require(importlib.util.find_spec("ray"), 'Ray is missing. Run: pip install ".[ray]"')
        from .cluster import Cluster

        cores, gpus = options.cores_per_run or 2, options.gpus_per_run or 0
        require(gpus >= 0, "--gpus-per-run must be from 0 to 1.")
        machines = Cluster(options.ray_address, options.jobs, cores, gpus)
    else:
        for_ray = options.cores_per_run or options.gpus_per_run
        require(not for_ray, "Without --ray-address, --jobs divides the cores and the GPUs.")
        machines = LocalMachine(options.jobs or 1)
    out = options.out or Path("runs", plan.name)
    return run_grid(plan, machines, Options(out, options.dry_run, options.hang_timeout))


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--out", type=Path, metavar="DIR", help="by default report/ in the first folder")
    add("--target-return", nargs="+", type=target, default=[], metavar="[ID=]X", help="to time")


def report(options: argparse.Namespace, _: list[str]) -> int:
    from .report import write_report

    out = options.out or options.folders[0] / "report"
    write_report(options.folders, out, dict(options.target_return))
    return 0


def add_throughput_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help="time a suite's algorithms with its settings; flags override it")
    add("--algorithms", nargs="+", metavar="NAME", help="by default ppo, dppo and sac")
    add("--env-id", metavar="ID", help="by default BipedalWalker-v3")
    add("--num-envs", nargs="+", type=count, metavar="N", help="by default, to suit the backend")
    add("--repeats", type=count, default=3, metavar="N", help="to take the median of (3)")
    add("--duration", type=duration, default="5s", metavar="TIME", help="of one measurement (5s)")
    add("--out", type=Path, metavar="DIR", help="by default a new folder under runs/")


def throughput(options: argparse.Namespace, other_flags: list[str]) -> int:
    from .throughput import measure_throughput

    overrides = from_arguments(other_flags)
    timed = {"time_budget", "total_timesteps"} & overrides.keys()
    require(not timed, "Throughput takes no budget. --duration sets the length of a measurement.")
    algorithms, env_id = options.algorithms, options.env_id
    if not options.suite:
        algorithms, env_id = algorithms or ["ppo", "dppo", "sac"], env_id or "BipedalWalker-v3"
    axes = dict(algorithms=algorithms, env_ids=env_id and [env_id])
    plan = make_plan(options.suite, axes, overrides)
    return measure_throughput(
        plan.experiments,
        options.num_envs,
        options.repeats,
        options.duration,
        options.out,
        plan.prepare,
    )


def add_scenarios_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--count", type=count, default=64, metavar="N", help="how many the folder should hold (64)")
    add("--out", type=Path, metavar="DIR", help="by default the cache that the driving suite reads")


def scenarios(options: argparse.Namespace, _: list[str]) -> int:
    from .envs.scenarios import cache_folder, generate

    folder = options.out or cache_folder()
    generate(folder, options.count)
    print(f"{options.count} scenarios are ready in {folder}")
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jitrl", description="Benchmark the jitrl algorithm files.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for action, add_flags, purpose, epilog in [
        (run, add_run_flags, "train a grid of algorithms, environments and seeds", PASSED_ON),
        (report, add_report_flags, "compare runs in tables, figures and a page", None),
        (throughput, add_throughput_flags, "time the simulator and the learners", PASSED_ON),
        (scenarios, add_scenarios_flags, "generate procedural driving scenarios", None),
    ]:
        command = commands.add_parser(
            action.__name__, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False
        )
        command.set_defaults(action=action, takes_other_flags=epilog is not None)
        add_flags(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options, other_flags = parser.parse_known_args(arguments)
    if other_flags and not options.takes_other_flags:
        parser.error(f"unrecognized arguments: {' '.join(other_flags)}")
    try:
        return options.action(options, other_flags)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
