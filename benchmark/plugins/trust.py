"""A run folder is data. What its settings name is checked before it is imported or called."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from ..errors import as_flag, require
from ..files import Record, read_json
from ..literals import from_stored
from .identity import import_name, is_from_python, locate_module, read_wrapper
from .pettingzoo_instance import is_pettingzoo_maker

PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)


def classes_named(settings: Record) -> Iterator[tuple[str, str]]:
    """Yield each setting that names something to be called, with that name."""
    for setting in ("env_id", "eval_env_id"):
        for text in texts_in(settings.get(setting)):
            yield setting, text
    for text in texts_in(settings.get("env_wrappers")):
        yield "env_wrappers", read_wrapper(text).path


def arguments_in(settings: Record) -> Iterator[tuple[str, str]]:
    """Yield each text that an environment or a wrapper is handed, with its setting."""
    for setting in ("env_kwargs", "eval_env_kwargs"):
        for text in texts_in(from_stored(settings.get(setting))):
            yield setting, text
    for call in map(read_wrapper, texts_in(settings.get("env_wrappers"))):
        for text in texts_in([call.arguments, call.options]):
            yield "env_wrappers", text


def modules_named(settings: Record) -> Iterator[tuple[str, str, str]]:
    """Yield each setting that has a module:name in it, with that text and its module."""
    arguments = arguments_in(settings)
    handed = [(name, text) for name, text in arguments if re.fullmatch(r"[\w.]+:[\w.]+", text)]
    for setting, path in [*classes_named(settings), *handed]:
        if ":" in path and not is_from_python(path):
            yield setting, path, path.partition(":")[0]


def is_run_or_grid(folder: Path) -> bool:
    is_run = {"algorithm", "settings"} <= read_json(folder / "config.json").keys()
    return is_run or (folder / ".scripts").is_dir() or (folder / ".driver.lock").exists()


def lies_in_stored_folder(path: Path) -> bool:
    return any(map(is_run_or_grid, [path, *path.parents]))


def came_with_run(module: str, run: Path) -> bool:
    """Tell whether a module lies in a stored folder, or in a package that also holds the run."""
    places = locate_module(module)
    if any(lies_in_stored_folder(place) for place in places):
        return True
    packages = [place.parent if place.name == "__init__.py" else place for place in places]
    return any(run.resolve().is_relative_to(package.resolve()) for package in packages)


def is_environment_class(found: Any) -> bool:
    return inspect.isclass(found) and hasattr(found, "reset") and hasattr(found, "step")


def is_of_its_kind(setting: str, path: str, is_argument: bool) -> bool:
    """A Gymnasium id is no attribute of its module, and is made by the registry."""
    if setting == "env_wrappers" and not is_argument:
        found = import_name(path)
        return inspect.isclass(found) and issubclass(found, gymnasium.Env)
    module, _, name = path.rpartition(":")
    if is_argument or not hasattr(import_name(module), name.partition(".")[0]):
        return True
    if name in gymnasium.registry or is_environment_class(import_name(path)):
        return True
    return "pettingzoo" in sys.modules and is_pettingzoo_maker(name, import_name(path))


def require_harmless_path(run: Path, setting: str, text: str) -> None:
    """A simulator may unpickle the files that it is pointed to, which can run any code."""
    path = os.path.expanduser(text)
    if not os.path.exists(path):
        return
    remedy = f"If you trust it, give it yourself with {as_flag(setting)}."
    is_stored = lies_in_stored_folder(Path(path).absolute())
    require(not is_stored, f"{run} names {text}, which came with it. {remedy}")
    has_pickles = any(each.suffix in PICKLES for each in [Path(path), *Path(path).glob("*")])
    require(not has_pickles, f"{run} names {text}, whose pickles can run any code. {remedy}")


def require_trusted(run: Path, stored: Record, given: Record) -> None:
    """Refuse the code that stored settings would bring in, unless the user has named it too."""
    named = {module for _, _, module in modules_named(given)}
    called = list(classes_named(stored))
    for setting, path, module in modules_named(stored):
        if module in named:
            continue
        opening = f"{run} names {path}"
        remedy = f"If you trust it, give it yourself with {as_flag(setting)}."
        is_program = module.partition(".")[0] in sys.stdlib_module_names or "__main__" in module
        require(not is_program, f"{opening}, which is not an environment's module. {remedy}")
        require(not came_with_run(module, run), f"{opening}, which came with it. {remedy}")
        is_right = is_of_its_kind(setting, path, is_argument=(setting, path) not in called)
        require(is_right, f"{opening}, which is not a class of that kind. {remedy}")
    for setting, text in arguments_in(stored):
        if text not in [*texts_in(given), *(each for _, each in arguments_in(given))]:
            require_harmless_path(run, setting, text)
