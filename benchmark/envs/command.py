"""`jitrl scenarios`."""

import argparse
from pathlib import Path

from ..arguments import count
from ..errors import require


def add_scenarios_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--count", type=count, default=64, metavar="N", help="number of scenarios (default: 64)")
    add("--out", type=Path, metavar="DIR", help="by default the cache that the driving suite reads")


def scenarios(options: argparse.Namespace, _: list[str]) -> int:
    require(options.count <= 100_000, "--count is at most 100,000.")
    from .scenarios import generate, scenario_cache

    folder = options.out or scenario_cache()
    generate(folder, options.count)
    print(f"{options.count} scenarios are ready in {folder}")
    return 0
