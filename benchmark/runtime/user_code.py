"""The modules that settings name: importing them, finding their files, and hashing them."""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .errors import UsageError


def search_working_folder() -> None:
    """Last, so that nothing in it stands in for a library."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_name(name: str, remedy: str = "Install it, or put it in this folder.") -> Any:
    """A module, or module:attribute."""
    search_working_folder()
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


def wrapper_path(wrapper: str) -> str:
    """module:Class, which may also be written module.Class."""
    return wrapper if ":" in wrapper else ":".join(wrapper.rsplit(".", 1))


def locate_module(module: str) -> list[Path]:
    """The file or folder of each package on the way to a module, and then its own. Nothing is run.

    The list ends early if one of them is not found.
    """
    search_working_folder()
    top, *inner = module.split(".")
    spec = None
    with contextlib.suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(top)
    places = []
    while spec:
        folders = list(spec.submodule_search_locations or [])
        places += [spec.origin] if spec.has_location and spec.origin else folders[:1]
        if not inner:
            break
        spec = importlib.machinery.PathFinder.find_spec(inner.pop(0), folders)
    return [Path(place).absolute() for place in places]


def imported_by(module: str, file: Path) -> list[str]:
    """The names in a file's import statements, any of which may be a module."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = []
    with contextlib.suppress(SyntaxError, ImportError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def is_library(module: str, file: Path) -> bool:
    top = module.partition(".")[0]
    is_installed = bool({"site-packages", "dist-packages"} & set(file.parts))
    return is_installed or top == "jitrl" or top in sys.stdlib_module_names


def hash_own_modules(modules: Iterable[str]) -> dict[str, str]:
    """By name, for those that are the user's own, and for their own that they import in turn."""
    hashes = {}
    seen = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        places = locate_module(module)
        is_found = len(places) == module.count(".") + 1 and places[-1].suffix == ".py"
        if is_found and not is_library(module, places[-1]):
            hashes[module] = hashlib.sha256(places[-1].read_bytes()).hexdigest()[:12]
            waiting += imported_by(module, places[-1])
    return dict(sorted(hashes.items()))
