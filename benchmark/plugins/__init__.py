"""All that an installed jitrl adds to an algorithm file. `seams.py` is the way in."""

from types import ModuleType
from typing import Any

from ..errors import warn
from ..script.module import CORE_VERSION


def attach(algorithm: ModuleType) -> Any:
    """Make the plug-ins for an algorithm file, or return None if its core has other seams."""
    if algorithm.CORE_VERSION != CORE_VERSION:
        warn(f"This file runs without jitrl's plug-ins. Run: jitrl bundle {algorithm.__file__}")
        return None
    from .seams import Plugins  # That imports JAX, which a report must not.

    return Plugins(algorithm)
