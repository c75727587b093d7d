"""The settings to search, from a TOML file or from flags."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from ..driver.experiment import DRIVER_FLAGS
from ..driver.flag_values import AskType, as_name, tidy_value
from ..driver.reading import read_toml
from ..errors import UsageError, require
from ..spelling import parse_switch, parse_whole

FIRST_TRIAL_SEED = 1000  # Each trial has a seed of its own, so that no seed's luck is tuned for.
FORMS = "{low = 1e-4, high = 1e-2, log = true}, {low = 1, high = 8} or a list of choices"
BUDGETS = ("time_budget", "total_timesteps")


@dataclasses.dataclass(frozen=True)
class Range:
    """Of whole numbers if its ends are such."""

    low: float
    high: float
    log: bool = False


Space = dict[str, Range | list[Any]]


def read_range(name: str, table: dict[str, Any], ask_type: AskType) -> Range:
    """It follows its setting: gamma from 0 to 1 is no choice between two whole numbers."""
    is_whole = ask_type(name).name == "int"
    parse = parse_whole if is_whole else float
    try:
        low = parse(str(table["low"]))
        high = parse(str(table["high"]))
        log = parse_switch(str(table.get("log", False)))
    except ValueError as error:
        kind = "whole numbers" if is_whole else "numbers"
        raise UsageError(f"The range of {name} takes {kind}, and log true or false.") from error
    require(-math.inf < low < high < math.inf, f"{name} needs a low below its high: {low}, {high}.")
    require(low > 0 or not log, f"A log range must lie above 0, and {name} starts at {low}.")
    return Range(low, high, log)


def read_choices(name: str, values: list[Any], ask_type: AskType) -> list[Any]:
    choices = tidy_value(name, values, ask_type)
    require(len(set(map(repr, choices))) == len(choices) > 1, f"{name} needs different choices.")
    if ask_type(name).takes_list:
        return [each if isinstance(each, list) else [each] for each in choices]
    return choices


def read_dimension(name: str, value: Any, ask_type: AskType) -> Range | list[Any]:
    require(name not in DRIVER_FLAGS + BUDGETS, f"{name} cannot be searched: the study sets it.")
    if isinstance(value, dict) and list(value) == ["choices"]:
        value = value["choices"]
    if isinstance(value, list):
        return read_choices(name, value, ask_type)
    is_range = isinstance(value, dict) and {"low", "high"} <= value.keys() <= {"low", "high", "log"}
    require(is_range, f"To search {name}, give it {FORMS}, not {value!r}.")
    return read_range(name, value, ask_type)


def from_word(word: str, ask_type: AskType) -> tuple[str, Any]:
    """NAME=LOW:HIGH, NAME=LOW:HIGH:log, or NAME=A,B,C, where a list is written as in 64x64."""
    name, _, text = word.partition("=")
    if "," in text:
        are_numbers = ask_type(as_name(name)) in [(True, "int"), (True, "float")]
        return name, [each.split("x") if are_numbers else each for each in text.split(",")]
    ends = text.removesuffix(":log").split(":")
    forms = "NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C"
    require(len(ends) == 2 and all(ends), f"--search takes {forms}, not {word!r}.")
    low, high = ends
    return name, {"low": low, "high": high, "log": text.endswith(":log")}


def read_space(path: Path | None, words: list[str], ask_type: AskType) -> Space:
    """Flags beat the file."""
    table = read_toml(path) if path else {}
    if list(table) == ["space"]:
        table = table["space"]
    space: Space = {}
    for entries in (list(table.items()), [from_word(word, ask_type) for word in words]):
        named = {as_name(key): value for key, value in entries}
        require(len(named) == len(entries), "The search space has a setting twice.")
        space |= {name: read_dimension(name, value, ask_type) for name, value in named.items()}
    require(space, "Give a --space file, or --search, such as learning_rate=1e-4:1e-2:log.")
    return space


def extremes(dimension: Range | list[Any]) -> list[Any]:
    return [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
