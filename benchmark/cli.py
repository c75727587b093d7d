"""The `jitrl` command. A subcommand imports its libraries only when it is chosen."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .arguments import PASSED_ON, add_machine_flags, choose_machines, count, duration, given_flags
from .errors import exit_status_of, require
from .gpu.command import add_gpu_flags, gpu
from .policy.commands import CONDITIONS, add_evaluate_flags, add_export_flags, evaluate, export
from .suite import SHIPPED_SUITES, from_arguments, make_plan
from .tuning.command import add_tune_flags, tune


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
    add("--dry-run", action="store_true", help="check everything, list the runs and stop")
    add("--track", action="store_true", help="log to W&B, grouped and tagged")
    add("--seeds-per-process", type=count, default=1, metavar="N", help="as one program, on JAX")
    add_machine_flags(parser)


def run(options: argparse.Namespace, other_flags: list[str]) -> int:
    from .grid import Options, run_grid
    from .seeds.batches import MOST_SEEDS

    axes = {name: getattr(options, name) for name in ("algorithms", "env_ids", "seeds")}
    plan = make_plan(options.suite, axes, given_flags(options, other_flags))
    together = options.seeds_per_process
    require(together <= MOST_SEEDS, f"--seeds-per-process is at most {MOST_SEEDS}.")
    require(together == 1 or not options.ray_address, "Ray takes one seed for each process.")
    out = options.out or Path("runs", plan.name)
    how = Options(out, options.dry_run, options.hang_timeout, together)
    return run_grid(plan, choose_machines(options), how)


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--out", type=Path, metavar="DIR", help="by default report/ in the first folder")
    add("--target-return", nargs="+", type=target, default=[], metavar="[ID=]X", help="to time")
    add("--baseline", metavar="NAME", help="the row that others are compared with; the first")
    add("--reference", type=Path, metavar="FILE", help="TOML with lines like ID = [low, high]")


def report(options: argparse.Namespace, _: list[str]) -> int:
    from .report import write_report

    out = options.out or options.folders[0] / "report"
    write_report(
        options.folders, out, dict(options.target_return), options.baseline, options.reference
    )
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
    require(options.count <= 100_000, "--count is at most 100,000.")
    from .envs.scenarios import cache_folder, generate

    folder = options.out or cache_folder()
    generate(folder, options.count)
    print(f"{options.count} scenarios are ready in {folder}")
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jitrl", description="Benchmark, tune and use the algorithm files."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for action, add_flags, purpose, epilog in [
        (run, add_run_flags, "train a grid of algorithms, environments and seeds", PASSED_ON),
        (report, add_report_flags, "compare runs in tables, figures and a page", None),
        (tune, add_tune_flags, "search for better settings with Optuna", PASSED_ON),
        (evaluate, add_evaluate_flags, "score finished runs under other conditions", CONDITIONS),
        (export, add_export_flags, "write a run's policy as an ONNX file", None),
        (gpu, add_gpu_flags, "measure a GPU from end to end, into a table", PASSED_ON),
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
    return exit_status_of(lambda: options.action(options, other_flags))
