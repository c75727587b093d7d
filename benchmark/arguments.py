"""What the flags of several subcommands have in common."""

import argparse
import importlib.util
import math
import re

from .errors import require
from .spelling import parse_seconds, parse_whole

LARGEST_COUNT = 2**20


def count(text: str) -> int:
    number = parse_whole(text)
    if not 1 <= number <= LARGEST_COUNT:
        wanted = f"a whole number from 1 to {LARGEST_COUNT:,}"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r:.50}")
    return number


def duration(text: str) -> float:
    seconds = parse_seconds(text)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time like 90s or 10m, not {text!r}")
    return seconds


def gigabytes(text: str) -> float:
    """A bare number could be Slurm's megabytes, or gigabytes."""
    size = re.fullmatch(r"(\d+\.?\d*)\s*([mgt])(i?b)?", text.strip().lower())
    if not size or not float(size[1]):
        raise argparse.ArgumentTypeError(f"expected a size like 500M or 16G, not {text!r}")
    return float(size[1]) * 1024.0 ** ("mgt".index(size[2]) - 1)


def require_extra(module: str, extra: str) -> None:
    missing = f'This needs the {extra} extra, for {module}. Run: pip install ".[{extra}]"'
    require(importlib.util.find_spec(module), missing)
