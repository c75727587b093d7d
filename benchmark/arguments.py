"""What the flags of several subcommands have in common."""

import argparse
import importlib.util
import math

from .errors import require
from .runtime.spelling import parse_seconds, parse_whole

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


def require_extra(module: str, extra: str) -> None:
    missing = f'This needs the {extra} extra, for {module}. Run: pip install ".[{extra}]"'
    require(importlib.util.find_spec(module), missing)
