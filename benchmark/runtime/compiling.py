"""How much work the compiler puts into a program."""

import os

import jax

from .files import Record

EFFORT = "xla_backend_optimization_level"
RUN_ONCE = {EFFORT: 0}  # To optimise such a program would not pay.


def options_for_loops() -> Record:
    """On a CPU, the first level gives code as fast as the default's, a quarter sooner."""
    is_chosen = EFFORT in os.environ.get("XLA_FLAGS", "")
    return {EFFORT: 1} if jax.default_backend() == "cpu" and not is_chosen else {}
