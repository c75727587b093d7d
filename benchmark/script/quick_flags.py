"""Resolve thousands of commands for one file, reading each flag's value on its own."""

import dataclasses
import functools
import inspect
import typing
from types import ModuleType
from typing import Any

import tyro


def find_reader(hint: Any) -> Any:
    """The function by which a type of the vocabulary, or an optional one, reads its flag."""
    options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    specs = [spec for each in options for spec in getattr(each, "__metadata__", ())]
    return next((spec.instance_from_str for spec in specs if hasattr(spec, "nargs")), None)


class QuickFlags:
    """A whole parse takes a quarter of a second. This takes a few milliseconds."""

    def __init__(self, module: ModuleType) -> None:
        self.module, self.read = module, functools.cache(self.read_anew)
        self.hints = typing.get_type_hints(module.Flags, include_extras=True)
        self.is_offered = "parsed" in inspect.signature(module.resolve_flags).parameters

    def read_anew(self, flag: str, *words: str) -> tuple[str, Any]:
        name = flag[2:].replace("-", "_")
        name = name if name in self.hints else name.removeprefix("no_")
        hint = self.hints[name]
        if len(words) == 1 and words[0] != "None":
            if hint is str:
                return name, words[0]
            if reader := find_reader(hint):
                return name, reader(words)
        default = dataclasses.field(default_factory=lambda: getattr(self.module.Flags(), name))
        alone = dataclasses.make_dataclass("Flag", [(name, hint, default)])
        return name, getattr(tyro.cli(alone, args=[flag, *words]), name)

    def resolve(self, arguments: list[str]) -> Any:
        starts = [index for index, word in enumerate(arguments) if word.startswith("--")]
        flags = [arguments[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        parsed = self.module.Flags(**dict(self.read(*flag) for flag in flags))
        return self.module.resolve_flags(arguments, parsed)
