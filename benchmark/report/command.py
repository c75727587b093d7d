"""The flags of `jitrl report`."""

import argparse
from pathlib import Path

from .options import BANDS, ReportOptions


def target(text: str) -> tuple[str, float]:
    env_id, _, value = text.rpartition("=")
    return env_id, float(value)


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--out", type=Path, metavar="DIR", help="by default report/ in the first folder")
    add("--target-return", nargs="+", type=target, default=[], metavar="[ID=]X", help="to time")
    add("--baseline", metavar="NAME", help="the row that others are compared with; the first")
    add("--reference", type=Path, metavar="FILE", help="TOML with lines like ID = [low, high]")
    add("--metrics", nargs="+", default=[], metavar="KEY", help="also plot these logged metrics")
    add("--labels", nargs="+", default=[], metavar="NAME=TEXT", help="show a variant as this text")
    add("--band", choices=BANDS, default=BANDS[0], help="what is drawn around each curve")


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
