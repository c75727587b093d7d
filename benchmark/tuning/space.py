"""The settings to search, from a TOML file or from flags."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from ..errors import UsageError, require
from ..suite import DRIVER_FLAGS, LIST_FLAGS
from ..suites.reading import read_toml
from ..suites.spelling import tidy_value

FORMS = "{low = 1e-4, high = 1e-2, log = true}, {low = 1, high = 8} or a list of choices"
BUDGETS = ("time_budget", "total_timesteps")


@dataclasses.dataclass(frozen=True)
class Range:
    """Of whole numbers if both ends are written as such, and the setting is one."""

    low: float
    high: float
    log: bool = False


Space = dict[str, Range | list[Any]]


def read_dimension(name: str, value: Any) -> Range | list[Any]:
    require(name not in DRIVER_FLAGS + BUDGETS, f"{name} cannot be searched: the study sets it.")
    value = value["choices"] if isinstance(value, dict) and [*value] == ["choices"] else value
    if isinstance(value, list):
        choices = tidy_value(name, value)
        require(
            len(set(map(repr, choices))) == len(choices) > 1, f"{name} needs different choices."
        )
        is_list = name in LIST_FLAGS
        return [[each] if is_list and not isinstance(each, list) else each for each in choices]
    is_range = isinstance(value, dict) and {"low", "high"} <= value.keys() <= {"low", "high", "log"}
    require(is_range, f"To search {name}, give it {FORMS}, not {value!r}.")
    low, high = (read_number(name, value[end]) for end in ("low", "high"))
    log = tidy_value(name, value.get("log", False))
    require(isinstance(log, bool), f"The log of {name} is true or false, not {log!r}.")
    require(-math.inf < low < high < math.inf, f"{name} needs a low below its high: {low}, {high}.")
    require(
        low > 0 or not log, f"A log range must lie above 0, and that of {name} starts at {low}."
    )
    return Range(low, high, log)


def read_number(name: str, value: Any) -> float:
    text = str(tidy_value(name, value))
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError as error:
        raise UsageError(f"The range of {name} takes numbers, not {value!r}.") from error


def from_word(word: str) -> tuple[str, Any]:
    """NAME=LOW:HIGH, NAME=LOW:HIGH:log, or NAME=A,B,C, where a list is written as in 64x64."""
    name, _, text = word.partition("=")
    if "," in text:
        is_list = name.replace("-", "_") in LIST_FLAGS
        return name, [each.split("x") if is_list else each for each in text.split(",")]
    low, high, *rest = [*text.split(":"), ""][: max(text.count(":") + 1, 2)]
    forms = "NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C"
    require(high and rest in ([], ["log"]), f"--search takes {forms}, not {word!r}.")
    return name, dict(low=low, high=high, log=bool(rest))


def read_space(path: Path | None, words: list[str]) -> Space:
    table = read_toml(path) if path else {}
    table = table["space"] if [*table] == ["space"] else table
    space: Space = {}
    for entries in (table.items(), map(from_word, words)):  # Flags beat the file.
        spelled = [(key.strip().lstrip("-").replace("-", "_"), value) for key, value in entries]
        require(len(dict(spelled)) == len(spelled), "The search space has a setting twice.")
        space |= {name: read_dimension(name, value) for name, value in spelled}
    require(space, "Give a --space file, or --search, such as learning_rate=1e-4:1e-2:log.")
    return space


def fit_to(space: Space, defaults: dict[str, Any]) -> Space:
    """A range follows its setting: gamma from 0 to 1 is no choice between two whole numbers."""
    fitted = dict(space)
    for name, each in space.items():
        if isinstance(each, Range) and type(defaults.get(name)) is int:
            are_whole = each.low == int(each.low) and each.high == int(each.high)
            fitted[name] = Range(int(each.low), int(each.high), each.log) if are_whole else each
        elif isinstance(each, Range):
            fitted[name] = Range(float(each.low), float(each.high), each.log)
    return fitted


def extremes(each: Range | list[Any]) -> list[Any]:
    return [each.low, each.high] if isinstance(each, Range) else each
