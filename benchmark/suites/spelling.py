"""Flags and values as people type them, in a suite or on the command line."""

import datetime
import json
import re
from decimal import Decimal
from typing import Any

from ..errors import UsageError, require

DEEPEST = 32  # levels of lists and tables, as in an algorithm file's JSON flags
TIME_FLAGS = ("time_budget", "checkpoint_every_seconds")
STEP_FLAGS = re.compile(r"total_timesteps|\w+_every_steps|buffer_size|learning_starts")
SWITCHES = re.compile(r"(anneal|normalise)_\w+|autotune|async_envs|track|render|capture_video")
TRUTHS = {"true": True, "false": False}
SWITCH_TRUTHS = TRUTHS | {"yes": True, "no": False, "on": True, "off": False, "1": True, "0": False}
TIME_PART = r"(\d+\.?\d*|\.\d+)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"
SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "million": 10**6, "b": 10**9, "g": 10**9}


def read_seconds(text: str) -> float:
    """From 90, 90s, 10 min, 1h30m or 01:30:00. Anything else raises ValueError."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(f"(?:{TIME_PART})+", text):
        parts = re.findall(r"([\d.]+)\s*([a-z])", text)
        return sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
    return float(text)


def tidy_time(name: str, value: Any) -> Any:
    if not isinstance(value, str | datetime.time) or value == "None":
        return value
    try:
        seconds = read_seconds(str(value))
    except ValueError as error:
        raise UsageError(f'{name} takes a time like "90s" or "1h30m", not {value!r}.') from error
    is_plain = name == "time_budget" and re.fullmatch(r"[\d.]+[smh]?", str(value))
    return value if is_plain else f"{seconds:.12g}"


def tidy_steps(name: str, value: Any) -> Any:
    """From 1M, 500k or 1,000,000. A point before three digits may mean thousands, or a fraction."""
    if not isinstance(value, str) or re.fullmatch(r"[\d_]+|[\d.]+[eE]\+?\d+|None", value):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d{1,3}([,\s']\d{3})+|\d{1,3}(\.\d{3}){2,}", text):
        text = re.sub(r"\D", "", text)
    found = re.fullmatch(r"(\d+(?:\.\d{1,2})?)\s*(k|million|m|b|g|)", text)
    steps = Decimal(found[1]) * MULTIPLES[found[2]] if found else Decimal("0.5")
    require(steps == int(steps), f'{name} takes a number like 1_000_000 or "1M", not {value!r}.')
    return int(steps)


def require_shallow(name: str, value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST + 2):
        tables = [list(each.values()) for each in level if isinstance(each, dict)]
        level = [part for each in level + tables if isinstance(each, list) for part in each]
    require(not level, f"{name} is nested more than {DEEPEST} deep.")


def read_json(name: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise UsageError(f"{name} is nested more than {DEEPEST} deep.") from error
    except ValueError as error:
        raise UsageError(f'{name} takes JSON, like {{"a": 1}}: {error}.') from error
    require_shallow(name, value)
    return value


def tidy_value(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [tidy_value(name, part) for part in value]
    if name.endswith("env_kwargs") and isinstance(value, str):
        return read_json(name, value)
    if name in TIME_FLAGS:
        return tidy_time(name, value)
    if STEP_FLAGS.fullmatch(name):
        return tidy_steps(name, value)
    word = str(value).strip().lower()
    if SWITCHES.fullmatch(name):
        require(word in SWITCH_TRUTHS, f"{name} takes true or false, not {value!r}.")
        return SWITCH_TRUTHS[word]
    return TRUTHS.get(word, value.strip()) if isinstance(value, str) else value


def tidy_flags(table: Any, where: str) -> dict[str, Any]:
    """Names with underscores, and values as the algorithm files spell them."""
    require(isinstance(table, dict), f"{where} must be a table of flags.")
    flags, spellings = {}, dict[str, str]()
    for key, value in table.items():
        name = key.strip().lstrip("-").replace("-", "_")
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        twice = f"{where} has both {spellings.get(name)} and {key}, which are one flag. Remove one."
        require(name not in spellings, twice)
        spellings[name], flags[name] = key, tidy_value(name, value)
    return flags
