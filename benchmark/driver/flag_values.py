"""Flags and values as people type them, in a suite or on the command line."""

import contextlib
import datetime
import json
import re
from collections.abc import Callable
from typing import Any

from ..errors import UsageError, require
from ..literals import parse_arguments
from ..script.check_flags import FlagType
from ..spelling import (
    DEEPEST_NESTING,
    nesting_of,
    parse_seconds,
    parse_switch,
    parse_whole,
)

Flags = dict[str, Any]  # as a suite or the command line gives them, by name
AskType = Callable[[str], FlagType]  # It starts a process, so it is asked only where in doubt.

ARGUMENT_FLAGS = ("env_kwargs", "eval_env_kwargs")  # which the driver merges key by key
PLAIN_NUMBER = re.compile(r"[-+]?([\d_]+|\d*\.\d*)([eE][-+]?\d+)?|None")


def as_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def require_shallow(name: str, value: Any) -> None:
    is_shallow = nesting_of(value) <= DEEPEST_NESTING + 1
    require(is_shallow, f"{name} is nested more than {DEEPEST_NESTING} deep.")


def tidy_arguments(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        arguments = parse_arguments(value)
    except RecursionError as error:
        raise UsageError(f"{name} is nested more than {DEEPEST_NESTING} deep.") from error
    except ValueError as error:
        raise UsageError(
            f'{name} takes JSON or a Python dict, like {{"a": 1}}: {error}.'
        ) from error
    require_shallow(name, arguments)
    return arguments


def tidy_time_budget(value: Any) -> Any:
    """In a form that any script takes."""
    if not isinstance(value, str | datetime.time) or re.fullmatch(r"[\d.]+[smh]?|None", str(value)):
        return value
    try:
        return f"{parse_seconds(str(value)):.12g}"
    except ValueError as error:
        refusal = f'time_budget takes a time like "90s" or "1h30m", not {value!r}.'
        raise UsageError(refusal) from error


def tidy_step_budget(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[\d_]+|[\d.]+[eE]\+?\d+|None", value):
        return value
    try:
        return parse_whole(value)
    except ValueError as error:
        refusal = f'total_timesteps takes a number like 1_000_000 or "1M", not {value!r}.'
        raise UsageError(refusal) from error


def tidy_text(name: str, text: str, ask_type: AskType) -> Any:
    """A word like "no" or "1M" is that value only if the script's flag is of such a type."""
    if PLAIN_NUMBER.fullmatch(text):
        return text
    for type_name, parse in (("bool", parse_switch), ("int", parse_whole)):
        with contextlib.suppress(ValueError, OverflowError):
            value = parse(text)
            if ask_type(name).name == type_name:
                return value
    return text


def tidy_value(name: str, value: Any, ask_type: AskType) -> Any:
    if isinstance(value, list):
        return [tidy_value(name, part, ask_type) for part in value]
    if name in ARGUMENT_FLAGS:
        return tidy_arguments(name, value)
    if name == "time_budget":
        return tidy_time_budget(value)
    if name == "total_timesteps":
        return tidy_step_budget(value)
    return tidy_text(name, value.strip(), ask_type) if isinstance(value, str) else value


def choices(name: str, value: Any, ask_type: AskType) -> list[Any]:
    """The values that a flag sweeps over. A list is a sweep, unless the flag takes a list."""
    value = tidy_value(name, value, ask_type)
    if not isinstance(value, list):
        return [value]
    is_flat = not any(isinstance(part, list | dict) for part in value)
    if is_flat and len(value) != 1 and ask_type(name).takes_list:
        return [value]
    require(value, f"{name} has an empty list of values.")
    return value


def with_plain_names(table: Any, where: str) -> Flags:
    """With underscores, and no `no_`."""
    require(isinstance(table, dict), f"{where} must be a table of flags.")
    flags = {}
    spellings: dict[str, str] = {}
    for key, value in table.items():
        name = as_name(key)
        if name.startswith("no_") and isinstance(value, bool):
            name = name.removeprefix("no_")
            value = not value
        require(
            name not in spellings,
            f"{where} has both {spellings.get(name)} and {key}, which are one flag. Remove one.",
        )
        spellings[name] = key
        flags[name] = value
    return flags


def from_arguments(arguments: list[str]) -> Flags:
    """The words after each flag that the command line passes on. One with none is a switch."""
    words: dict[str, list[str]] = {}
    for word in arguments:
        if word.startswith("--"):
            flag, *value = word.split("=", 1)
            current = words[as_name(flag)] = value
        else:
            require(words, f"{word!r} belongs to no flag.")
            current.append(word)
    return with_plain_names({name: each or True for name, each in words.items()}, "The command")


def to_words(value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for part in value for word in to_words(part)]
    if not isinstance(value, dict):
        return [str(value)]
    try:
        return [json.dumps(value)]
    except TypeError as error:
        raise UsageError(f"An argument is not JSON ({error}). Put it in quotes.") from error


def to_arguments(flags: Flags) -> list[str]:
    arguments = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments += [f"--{flag}", *to_words(value)]
    return arguments
