"""`jitrl throughput`, `jitrl gpu` and `jitrl speed`."""

import argparse
import math
import time
from pathlib import Path

from ..arguments import count, duration
from ..driver.batches import MOST_SEEDS
from ..driver.command import flags_for_every_run
from ..driver.flag_values import from_arguments
from ..driver.suite import make_plan
from ..errors import require
from .timing import Timing

QUICK_SECONDS = 450  # which leaves time to stop the last measurement within eight minutes
SPEED_PARTS = ["training", "policy", "commands"]


def add_timing_flags(parser: argparse.ArgumentParser, seconds: int) -> None:
    add = parser.add_argument
    add(
        "--num-envs",
        nargs="+",
        type=count,
        metavar="N",
        help="sizes to time (default: those that suit the backend)",
    )
    add(
        "--repeats",
        type=count,
        default=3,
        metavar="N",
        help="repeats to take the median of (default: 3)",
    )
    add("--duration", type=duration, default=seconds, metavar="TIME", help=f"of each ({seconds}s)")


def timing_of(options: argparse.Namespace) -> Timing:
    return Timing(sizes=options.num_envs, repeats=options.repeats, seconds=options.duration)


def add_throughput_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help="time a suite's algorithms with its settings; flags override it")
    add(
        "--algorithms",
        nargs="+",
        metavar="NAME",
        help="algorithms to time (default: ppo, dppo and sac)",
    )
    add("--env-id", metavar="ID", help="by default BipedalWalker-v3")
    add("--out", type=Path, metavar="DIR", help="by default a new folder under runs/")
    add_timing_flags(parser, seconds=5)


def throughput(options: argparse.Namespace, other_flags: list[str]) -> int:
    from .measuring import measure_throughput

    overrides = from_arguments(other_flags)
    require(
        not {"time_budget", "total_timesteps"} & overrides.keys(),
        "Throughput takes no budget. --duration sets the length of a measurement.",
    )
    axes = {"algorithms": options.algorithms, "env_ids": options.env_id and [options.env_id]}
    if not options.suite:
        axes["algorithms"] = axes["algorithms"] or ["ppo", "dppo", "sac"]
        axes["env_ids"] = axes["env_ids"] or ["BipedalWalker-v3"]
    plan = make_plan(options.suite, axes, overrides)
    return measure_throughput(plan.experiments, timing_of(options), options.out, plan.prepare)


def add_gpu_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", help="train and sweep this in place of the suite gpu, and time nothing else")
    add("--quick", action="store_true", help="one short seed and no sweep, within eight minutes")
    add("--seeds-together", type=count, default=MOST_SEEDS, metavar="N", help="to time (256)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu gives a table to compare with")
    add("--out", type=Path, metavar="DIR", help="by default runs/gpu, or runs/gpu-quick")
    add_timing_flags(parser, seconds=3)


def gpu(options: argparse.Namespace, other_flags: list[str]) -> int:
    deadline = time.monotonic() + (QUICK_SECONDS if options.quick else math.inf)
    require(not (options.quick and options.suite), "--quick has a suite of its own.")
    require(options.seeds_together <= MOST_SEEDS, f"--seeds-together is at most {MOST_SEEDS}.")
    from .card import Scope, measure_card

    ending = "-quick" if options.quick else ""
    flags = flags_for_every_run(options, other_flags) | {"device": options.device}
    plan = make_plan(options.suite or f"gpu{ending}", {}, flags)
    scope = Scope(
        sweeps=not options.quick,
        seeds_together=0 if options.suite else options.seeds_together,
        deadline=deadline,
    )
    out = options.out or Path("runs", options.device + ending)
    return measure_card(plan, timing_of(options), scope, out)


def add_speed_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=SPEED_PARTS, default=SPEED_PARTS, help="by default all")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="WORD",
        help="time only these training cases, such as: sac jax",
    )
    add(
        "--duration",
        type=duration,
        default=2,
        metavar="TIME",
        help="length of a timing window (default: 2s)",
    )
    add("--out", type=Path, default=Path("runs/speed.md"), metavar="FILE", help="(runs/speed.md)")


def speed(options: argparse.Namespace, _: list[str]) -> int:
    from .overview import measure_speed

    return measure_speed(options.parts, options.only, options.duration, options.out)
