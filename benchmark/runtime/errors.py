"""What ends a command with a sentence, and with which exit status."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A mistake in the call, shown as one sentence: exit status 2."""


class RunError(Exception):
    """Work that cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_most(settings: object, **limits: float) -> None:
    """Refuse a setting that is above its limit, or that has a value above it among several."""
    for name, limit in limits.items():
        value = getattr(settings, name)
        values = value if isinstance(value, tuple | list) else [value]
        require(len(values) <= 16, f"{as_flag(name)} takes at most 16 values.")
        require(
            max(filter(None, values), default=0) <= limit, f"{as_flag(name)} is at most {limit:,}."
        )


def nearest_names(name: str, known: Iterable[str]) -> str:
    """The three that are most like a misspelt one, whatever its case."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0)
    return ", ".join(spellings[match] for match in matches)
