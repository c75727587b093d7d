"""The one exception that the command turns into a sentence and exit status 2, and warnings."""

import difflib
import sys
from collections.abc import Iterable


class UsageError(Exception):
    """A mistake in the call."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, list(known), n=3, cutoff=0))
