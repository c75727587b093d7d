"""The types of the flags that the package adds to a script, and parsing them with tyro.

An algorithm file defines the same types, since it must run without the package.
"""

import contextlib
import io
import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import tyro

from .errors import UsageError, as_flag, require
from .literals import parse_arguments
from .spelling import parse_seconds, parse_whole


def flag_type(metavar: str, meaning: str, parse: Callable, accepts: Callable) -> Any:
    """Tell tyro how to read a value. A bad one becomes its error, to be raised with its flag."""

    def read(words: list[str]) -> Any:
        with contextlib.suppress(ValueError, OverflowError, RecursionError, UsageError):
            if accepts(value := parse(words[0])):
                return value
        return ValueError(f"expected {meaning}, not {words[0]!r:.200}")

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=read,
        is_instance=lambda value: value is not None,
        str_from_instance=lambda value: [str(value)],
    )


def is_positive(number: float) -> bool:
    return 0 < number < math.inf


def is_non_negative(number: float) -> bool:
    return 0 <= number < math.inf


def is_dict(value: Any) -> bool:
    return isinstance(value, dict)


Whole = Annotated[int, flag_type("WHOLE", "a whole number from 0", parse_whole, is_non_negative)]
Count = Annotated[int, flag_type("WHOLE", "a whole number from 1", parse_whole, is_positive)]
Number = Annotated[float, flag_type("FLOAT", "a finite number", float, math.isfinite)]
Positive = Annotated[float, flag_type("FLOAT", "a number above 0", float, is_positive)]
Seconds = Annotated[float, flag_type("TIME", "a time like 90s", parse_seconds, is_positive)]
Delay = Annotated[float, flag_type("TIME", "a time like 90s", parse_seconds, is_non_negative)]
Json = Annotated[dict, flag_type("JSON", 'JSON like {"a": 1}', parse_arguments, is_dict)]


@contextlib.contextmanager
def raising_tyro_errors() -> Iterator[None]:
    """Turn the box that tyro prints before it exits into a UsageError, for callers in Python."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            yield
    except SystemExit as ending:
        if not ending.code:  # after --help
            raise
        words = re.sub(r"[\u2500-\u257f]|\x1b\[[\d;]*m", " ", errors.getvalue()).split()
        raise UsageError(" ".join(words).partition(" For full helptext")[0]) from None


def parse_flags(kind: type, description: str) -> Any:
    """Fill a dataclass from the command line."""
    with raising_tyro_errors():
        flags: Any = tyro.cli(kind, description=description)
    for name, value in vars(flags).items():
        for part in value if isinstance(value, tuple) else [value]:
            require(not isinstance(part, ValueError), f"{as_flag(name)}: {part}.")
    return flags
