"""Train with the jitrl algorithm files from Python, use their policies, and benchmark them."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import RunError, UsageError

if TYPE_CHECKING:
    from .policy.api import load_policy
    from .policy.playing import Policy
    from .policy.training import TrainedRun, train

__version__ = "0.2.0"
__all__ = ["Policy", "RunError", "TrainedRun", "UsageError", "load_policy", "train"]

HOMES = {
    "Policy": "playing",
    "load_policy": "api",
    "TrainedRun": "training",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    """These are imported at their first use, so that `import jitrl` loads no library."""
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".policy.{HOMES[name]}", __name__), name)
