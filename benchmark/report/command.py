"""The flags of `jitrl report`."""

import argparse
from pathlib import Path

from .options import BANDS, ReportOptions


def target(text: str) -> tuple[str, float]:
    env_id, _, value = text.rpartition("=")
    return env_id, float(value)


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="folders to search for runs, at any depth",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="output folder (default: report/ in the first folder)",
    )
    add(
        "--target-return",
        nargs="+",
        type=target,
        default=[],
        metavar="[ID=]X",
        help="the return to report the time to",
    )
    add(
        "--baseline", metavar="NAME", help="the row to compare the others with (default: the first)"
    )
    add("--reference", type=Path, metavar="FILE", help="TOML with lines like ID = [low, high]")
    add("--metrics", nargs="+", default=[], metavar="KEY", help="also plot these logged metrics")
    add("--labels", nargs="+", default=[], metavar="NAME=TEXT", help="show a variant as this text")
    add("--band", choices=BANDS, help="drawn around curves (default: seeds; from four, interval)")


def report(options: argparse.Namespace, _: list[str]) -> int:
    from .writing import write_report

    report_options = ReportOptions(
        targets=dict(options.target_return),
        baseline=options.baseline,
        reference=options.reference,
        metrics=tuple(options.metrics),
        labels=tuple(options.labels),
        band=options.band,
    )
    write_report(options.folders, options.out or options.folders[0] / "report", report_options)
    return 0
