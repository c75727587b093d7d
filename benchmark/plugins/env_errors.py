"""Turn what an environment did wrong into an error that names it."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ..errors import RunError, UsageError

LOST_WORKER_ERRORS = (EOFError, BrokenPipeError, ConnectionResetError)  # what its pipe raises
FAULT_KEY = "fault in an instance"  # of an info
SEVERAL_AGENTS = "has several agents, which needs PettingZoo's interface and its backend"
OLD_GYM_SIGNS = r"expected 5, got 4|(reset|lambda>)\(\).* argument '(seed|options)'"
OLD_GYM_CLAUSE = (
    "it has the old Gym interface. Give it Gymnasium's: reset(seed, options) returns observation, "
    "info, and step returns observation, reward, terminated, truncated, info"
)


class EnvironmentFailed(RunError):
    """It raised, died or gave what cannot be learned from. What was learned before is sound."""


class EnvironmentMisused(UsageError):
    """It does not keep its interface, or cannot be made as asked."""


class EnvironmentFault(NamedTuple):
    """An exception as data, which can leave a worker process."""

    clause: str  # what the environment did
    trace: str | None  # None if it broke its interface, where a traceback would not help


class FaultFound(Exception):
    """Carries a fault to the place that knows which environment had it, and when."""

    def __init__(self, clause: str, trace: str | None = "") -> None:
        super().__init__(clause)
        self.fault = EnvironmentFault(clause, trace)


def describe_fault(error: BaseException) -> EnvironmentFault:
    if isinstance(error, FaultFound):
        return error.fault
    if re.search(OLD_GYM_SIGNS, str(error)):
        return EnvironmentFault(OLD_GYM_CLAUSE, trace=None)
    if isinstance(error, UsageError):
        return EnvironmentFault(str(error), trace=None)
    if isinstance(error, jax.errors.JAXTypeError):
        clause = f"it needs jax.numpy and jnp.where, for NumPy and `if` ({error!s:.150})"
        return EnvironmentFault(clause, trace=None)
    return EnvironmentFault(f"raised {error!r}", "".join(traceback.format_exception(error)))


@contextlib.contextmanager
def wrap_env_errors(env_id: str, when: str, refusal: str | None = None) -> Iterator[None]:
    """Attribute any exception to the environment. With a `refusal`, it is a UsageError."""
    try:
        yield
    except (EnvironmentFailed, EnvironmentMisused):
        raise
    except LOST_WORKER_ERRORS as error:
        message = f"{env_id}: a worker process died {when}. It left {error!r}."
        raise EnvironmentFailed(message) from error
    except (Exception, SystemExit) as error:
        clause, trace = describe_fault(error)
        if refusal or trace is None:
            opening = refusal or f"Cannot use {env_id}"
            raise EnvironmentMisused(f"{opening}: {clause}.") from error
        raise EnvironmentFailed(f"{trace}The environment {env_id} {clause} {when}.") from error


@contextlib.contextmanager
def closing_on_error(env: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        env.close()
        raise
