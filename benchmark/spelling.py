"""Single values as people type them. Each reader raises ValueError at anything else."""

import decimal
import re
from typing import Any

DEEPEST_NESTING = 32  # of lists and tables
SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
TIME_PART = r"(\d+\.?\d*|\.\d+)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"
MULTIPLES = {"k": 10**3, "m": 10**6, "million": 10**6, "b": 10**9, "g": 10**9}
YES_WORDS = ("true", "yes", "on", "1")
NO_WORDS = ("false", "no", "off", "0")


def parse_seconds(text: str) -> float:
    """From 90, 90s, 10 min, 1h30m or 01:30:00."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(f"(?:{TIME_PART})+", text):
        pieces = re.findall(r"([\d.]+)\s*([a-z])", text)
        return sum(float(number) * SECONDS_IN[unit] for number, unit in pieces)
    if scientific := re.fullmatch(r"([\d.]+e[-+]?\d+)([dhms])", text):
        return float(scientific[1]) * SECONDS_IN[scientific[2]]
    return float(text)


def parse_whole(text: str) -> int:
    """From 2500, 2_500, 2,500, 2.5e3 or 2.5k. 2.500 may mean thousands or a fraction."""
    text = text.strip().lower()
    if re.fullmatch(r"\d{1,3}([,\s']\d{3})+|\d{1,3}(\.\d{3}){2,}", text):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"[-+]?[\d_]+", text):
        return int(text)
    number: decimal.Decimal | float
    if abbreviated := re.fullmatch(r"(\d+(?:\.\d{1,2})?)\s*(k|million|m|b|g)", text):
        number = decimal.Decimal(abbreviated[1]) * MULTIPLES[abbreviated[2]]
    else:
        number = float(text)
    if not float(number).is_integer() or re.fullmatch(r"\d+\.\d{3}", text):
        raise ValueError(f"{text} is not a whole number")
    return int(number)


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in YES_WORDS + NO_WORDS:
        raise ValueError(f"{text} is neither true nor false")
    return word in YES_WORDS


def nesting_of(value: Any) -> int:
    """How many lists and tables lie one inside the other."""
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
