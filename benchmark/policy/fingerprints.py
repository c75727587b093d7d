"""A hash of a Python object's code and plain values, which tells it from another of its name."""

import functools
import hashlib
import inspect
import types
from typing import Any

PLAIN_TYPES = bool | int | float | str | bytes
DEEPEST = 8  # levels of objects within objects


def parts_of_function(function: types.FunctionType) -> list[Any]:
    """With the variables that it reads, which in a notebook are often its settings."""
    variables = inspect.getclosurevars(function)
    return [function.__code__, function.__defaults__, variables.nonlocals, variables.globals]


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    kind = value if isinstance(value, type | types.FunctionType) else type(value)
    is_users = kind.__module__ == "__main__" or "<" in kind.__qualname__
    if kind is not value:
        return [kind, {} if inspect.ismodule(value) else getattr(value, "__dict__", {})]
    return own_parts_of(kind) if is_users else [kind.__module__, kind.__qualname__]


def own_parts_of(kind: Any) -> list[Any]:
    if isinstance(kind, types.FunctionType):
        return parts_of_function(kind)
    members = vars(kind).items()
    return [each for name, each in members if name == "__init__" or not name.startswith("__")]


def outline(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if value is None or isinstance(value, PLAIN_TYPES):
        return value
    if hasattr(value, "tobytes") and not inspect.isclass(value):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if not depth or id(value) in seen:
        return None
    seen[id(value)] = value
    return [outline(part, depth - 1, seen) for part in parts_of(value)]


def fingerprint(value: Any) -> str:
    return hashlib.sha256(repr(outline(value, DEEPEST, {})).encode()).hexdigest()[:12]
