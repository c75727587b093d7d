"""How a command ends: an exception as a sentence and an exit status. And warnings."""

import sys
from collections.abc import Callable

from .runtime.errors import RunError, UsageError, as_flag, nearest_names, require

__all__ = [
    "RunError",
    "UsageError",
    "as_flag",
    "exit_status_of",
    "nearest_names",
    "require",
    "warn",
]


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
