"""The exceptions that a command turns into a sentence and an exit status, and warnings."""

import difflib
import sys
from collections.abc import Callable, Iterable


class UsageError(Exception):
    """A mistake in the call."""


class RunError(Exception):
    """Work that could not go on."""


def exit_status_of(work: Callable[[], int]) -> int:
    try:
        return work()
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (RunError, OSError) as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, list(known), n=3, cutoff=0))
