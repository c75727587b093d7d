"""The `jitrl` command. A subcommand imports its libraries only when it is chosen."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import __version__
from .driver.command import add_run_flags, run
from .envs.command import add_scenarios_flags, scenarios
from .errors import exit_status_of
from .policy.command import CONDITIONS, add_evaluate_flags, add_export_flags, evaluate, export
from .report.command import add_report_flags, report
from .script.bundle import add_bundle_flags, bundle
from .throughput.command import (
    add_gpu_flags,
    add_speed_flags,
    add_throughput_flags,
    gpu,
    speed,
    throughput,
)
from .tuning.command import add_tune_flags, tune

PASSED_ON = "Any other flag, such as --learning-rate 3e-4, is passed on to every run."


class Command(NamedTuple):
    action: Callable[[argparse.Namespace, list[str]], int]  # which gives it its name
    add_flags: Callable[[argparse.ArgumentParser], None]
    purpose: str
    other_flags: str | None = None  # what becomes of those that it does not know, if it takes any


COMMANDS = [
    Command(run, add_run_flags, "train a grid of algorithms, environments and seeds", PASSED_ON),
    Command(report, add_report_flags, "compare runs in tables, figures and a page"),
    Command(tune, add_tune_flags, "search for better settings with Optuna", PASSED_ON),
    Command(evaluate, add_evaluate_flags, "score finished runs under other conditions", CONDITIONS),
    Command(export, add_export_flags, "write a run's policy as an ONNX file"),
    Command(bundle, add_bundle_flags, "update the core in a copy of an algorithm file"),
    Command(gpu, add_gpu_flags, "benchmark a GPU and write the results as tables", PASSED_ON),
    Command(throughput, add_throughput_flags, "time the simulator and the learners", PASSED_ON),
    Command(speed, add_speed_flags, "time training, policies and commands against peers"),
    Command(scenarios, add_scenarios_flags, "generate procedural driving scenarios"),
]


def make_parser() -> argparse.ArgumentParser:
    description = "Benchmark, tune and use the algorithm files."
    parser = argparse.ArgumentParser("jitrl", description=description)
    parser.add_argument("--version", action="version", version=f"jitrl {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.action.__name__,
            help=command.purpose,
            description=command.purpose,
            epilog=command.other_flags,
            allow_abbrev=False,
        )
        subparser.set_defaults(command=command)
        command.add_flags(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is, for an ASCII terminal
    parser = make_parser()
    options, other_flags = parser.parse_known_args(arguments)
    if other_flags and not options.command.other_flags:
        parser.error(f"unrecognized arguments: {' '.join(other_flags)}")
    return exit_status_of(lambda: options.command.action(options, other_flags))
