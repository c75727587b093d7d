"""A command line as values for the fields of a dataclass, which say by their types what fits."""

import argparse
import collections.abc
import contextlib
import dataclasses
import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from .errors import UsageError, as_flag, nearest_names
from .files import Record
from .spelling import parse_json_object, parse_seconds, parse_switch, parse_whole

NO_FLAG = "kept with a run, and never given"  # marks such a field, in its Annotated type
SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence)


class WordReader(NamedTuple):
    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda _: True


def is_positive(number: float) -> bool:
    return 0 < number < math.inf


WORD_READERS = {  # by what a type says of itself
    "a whole number": WordReader(parse_whole),
    "a whole number from 0": WordReader(parse_whole, lambda number: number >= 0),
    "a whole number from 1": WordReader(parse_whole, is_positive),
    "a finite number": WordReader(float, math.isfinite),
    "a number above 0": WordReader(float, is_positive),
    "0 or more": WordReader(float, lambda number: 0 <= number < math.inf),
    "a number from 0 to 1": WordReader(float, lambda number: 0 <= number <= 1),
    "a time like 90s or 1h30m": WordReader(parse_seconds, is_positive),
    "a time like 0, 90s or 1h30m": WordReader(parse_seconds, lambda time: 0 <= time < math.inf),
    'JSON like {"a": 1}, at most 32 deep': WordReader(parse_json_object),
    "true or false": WordReader(parse_switch),
    "text": WordReader(str),
}
PLAIN_MEANINGS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    dict: 'JSON like {"a": 1}, at most 32 deep',
    str: "text",
}


def alternatives_of(hint: Any) -> tuple[Any, ...]:
    """The types of a union, with None first, or else the type alone."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return (hint,)
    return tuple(sorted(typing.get_args(hint), key=lambda each: each is not types.NoneType))


def meaning_of(hint: Any) -> str:
    """What a flag of this type takes, in words."""
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is typing.Annotated:
        said = [each for each in arguments if isinstance(each, str) and each in WORD_READERS]
        return said[0] if said else meaning_of(arguments[0])
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(meaning_of, arguments))
    if origin in SEQUENCE_TYPES:
        is_fixed = origin is tuple and arguments and ... not in arguments
        count = len(arguments) if is_fixed else "any number of"
        return f"{count} values, each {meaning_of(arguments[0] if arguments else str)}"
    return "None" if hint is types.NoneType else PLAIN_MEANINGS.get(origin, "text")


def read_word(hint: Any, word: str) -> Any:
    if hint is types.NoneType:
        hint = typing.Literal[None]
    if typing.get_origin(hint) is typing.Literal:
        spellings = [str(choice) for choice in typing.get_args(hint)]
        return typing.get_args(hint)[spellings.index(word)]
    reader = WORD_READERS[meaning_of(hint)]
    value = reader.parse(word)
    if not reader.accepts(value):
        raise ValueError(f"{word} is out of range")
    return value


def read_words(hint: Any, words: list[str]) -> Any:
    """The value of a flag that is followed by these words. Raises ValueError if there is none."""
    for alternative in alternatives_of(hint):
        origin = typing.get_origin(alternative) or alternative
        with contextlib.suppress(ValueError, OverflowError):
            if origin not in SEQUENCE_TYPES:
                (word,) = words
                return read_word(alternative, word)
            hints = typing.get_args(alternative) or (str, ...)
            if origin is not tuple or ... in hints:
                hints = hints[:1] * len(words)
            pairs = zip(hints, words, strict=True)
            values = [read_words(each, [word]) for each, word in pairs]
            return values if origin is list else tuple(values)
    raise ValueError(f"expected {meaning_of(hint)}, not {' '.join(words)!r:.200}")


@functools.cache
def flag_types(kind: type) -> Record:
    """The type of each field that is a flag."""
    hints = typing.get_type_hints(kind, include_extras=True)
    names = [field.name for field in dataclasses.fields(kind)]
    return {name: hints[name] for name in names if NO_FLAG not in typing.get_args(hints[name])}


def field_comments(kind: type) -> dict[str, str]:
    """The comment beside each field of a dataclass, or the docstring below it."""
    pattern = r'^    (\w+): [^#\n]*(?:# (.*)|\n    """((?s:.*?))""")'
    comments = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for name, beside, below in re.findall(pattern, inspect.getsource(ancestor), re.MULTILINE):
            comments[name] = beside or below
    return comments


class FlagParser(argparse.ArgumentParser):
    """Groups the words of a command line by flag, and knows only those flags that were given."""

    def __init__(self, kind: type, description: str | None = None) -> None:
        """Only with a description does it read the source for its lines of help."""
        super().__init__(
            usage="%(prog)s [--FLAG VALUE...]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Its own takes -1e-3 for a flag.
        comments = field_comments(kind) if description else {}
        defaults = kind()
        for name, hint in flag_types(kind).items():
            default = getattr(defaults, name)
            text = f"{comments.get(name, '')} ({meaning_of(hint)}; default {default!r})"
            self.add_argument(as_flag(name), nargs="*", metavar="X", help=text.replace("%", "%%"))
            if hint is bool:
                self.add_argument(
                    as_flag(f"no_{name}"), dest=name, action="store_const", const=["false"]
                )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@functools.cache
def parser_for(kind: type) -> FlagParser:
    return FlagParser(kind)


def with_dashes(word: str) -> str:
    """--learning_rate is --learning-rate."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def given_flags(kind: type, arguments: Sequence[str], description: str | None = None) -> Record:
    """The values of the fields that a command line names."""
    wants_help = "--help" in arguments or "-h" in arguments
    parser = FlagParser(kind, description or "Flags:") if wants_help else parser_for(kind)
    grouped, unknown = parser.parse_known_args([with_dashes(word) for word in arguments])
    hints = flag_types(kind)
    if unknown:
        nearest = nearest_names(unknown[0], map(as_flag, hints))
        raise UsageError(f"There is no flag {unknown[0]:.200}. Nearest: {nearest}.")
    given = {}
    for name, words in vars(grouped).items():
        is_bare_switch = hints[name] is bool and not words
        try:
            given[name] = is_bare_switch or read_words(hints[name], words)
        except ValueError as error:
            raise UsageError(f"{as_flag(name)}: {error}.") from None
    return given
