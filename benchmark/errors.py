"""Errors, the exit status that each gives a command, and warnings."""

import contextlib
import difflib
import sys
from collections.abc import Callable, Iterable, Iterator


class UsageError(Exception):
    """A mistake in the call: exit status 2."""


class RunError(Exception):
    """Work that cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest_names(name: str, known: Iterable[str]) -> str:
    """List the three known names that are most like a misspelt one, whatever its case."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0)
    return ", ".join(spellings[match] for match in matches)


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


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def warn_on_error(what: str) -> Iterator[None]:
    """Guard work that a run can do without."""
    try:
        yield
    except Exception as error:
        warn(f"{what} failed ({error!r}). The run continues without it.")
