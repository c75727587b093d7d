"""The user's code behind a task: importing its modules, finding their files, and hashing them."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import io
import json
import os
import pkgutil
import random
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ..errors import UsageError, require
from ..literals import evaluate_literal

FROM_PYTHON = "from-python"  # in place of a module, for an object that a run can name but not store
# import_module("name"), and "name:Class" as an entry point has it
IMPORT_BY_TEXT = re.compile(rb"""import(?:_module|__)\(\s*["']([\w.]+)|["']([\w.]+):\w+["']""")


class GivenObject(NamedTuple):
    value: Any
    digest: str  # which tells it from another of its name


GIVEN_OBJECTS: dict[str, GivenObject] = {}  # by from-python:name, while `jitrl.train` runs


def is_from_python(name: str) -> bool:
    return name.startswith(f"{FROM_PYTHON}:")


def search_working_folder() -> None:
    """Add the working folder last, so that nothing in it stands in for a library."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_name(name: str, remedy: str = "Install it, or put it in this folder.") -> Any:
    """Import a module, or module:attribute."""
    if is_from_python(name):
        require(
            name in GIVEN_OBJECTS,
            f"{name.partition(':')[2]} was given from Python, and a run cannot store it. Give it "
            "to jitrl.train again, as env= or in env_wrappers=.",
        )
        return GIVEN_OBJECTS[name].value
    search_working_folder()
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


class WrapperCall(NamedTuple):
    path: str  # module:Class
    arguments: list[Any]
    options: dict[str, Any]


def read_wrapper(text: str) -> WrapperCall:
    """Parse module:Class or module.Class, and any literals in brackets. Nothing is evaluated."""
    name, bracket, rest = text.strip().partition("(")
    path = name.strip() if ":" in name else ":".join(name.strip().rsplit(".", 1))
    try:
        call: Any = ast.parse(f"wrapper({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call.func, ast.Name) or not all(each.arg for each in call.keywords):
            raise ValueError("it is not a single call")
        arguments = [evaluate_literal(each) for each in call.args]
        options = {each.arg: evaluate_literal(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"The arguments of the wrapper {path} must be Python literals, as in "
            "'module:Class(size=4, mode=\"zero\")', with quotes around the whole."
        ) from error
    return WrapperCall(path, arguments, options)


def locate_module(module: str) -> list[Path]:
    """Find the file or folder of each package on the way to a module, and its own, running none.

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


@functools.lru_cache(1024)
def imports_in(source: bytes, package: str) -> list[str]:
    """List what a file imports, by statements or as text. Any of the names may be a module."""
    names = []
    with contextlib.suppress(SyntaxError, ImportError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names + [b"".join(found).decode() for found in IMPORT_BY_TEXT.findall(source)]


def imported_by(module: str, file: Path) -> list[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return imports_in(file.read_bytes(), package)


def source_file(module: str) -> Path | None:
    places = locate_module(module)
    is_found = len(places) == module.count(".") + 1 and places[-1].suffix == ".py"
    return places[-1] if is_found else None


def is_library(module: str, file: Path) -> bool:
    top = module.partition(".")[0]
    is_installed = bool({"site-packages", "dist-packages"} & set(file.parts))
    return is_installed or top == "jitrl" or top in sys.stdlib_module_names


def hash_module(name: str, file: Path) -> str:
    """Hash a module's file. One that is loaded keeps its hash until it is loaded again."""
    digest = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return vars(spec).setdefault("jitrl_source_hash", digest) if spec else digest


def own_modules(modules: Iterable[str]) -> dict[str, Path]:
    """Find those modules that are the user's own, and all of the user's that they import."""
    files = {}
    seen = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        top = module.partition(".")[0]
        if module in seen or top in {*sys.stdlib_module_names, "jitrl", "__main__", ""}:
            continue
        seen.add(module)
        file = source_file(module)
        if file and not is_library(module, file):
            files[module] = file
            waiting += [*imported_by(module, file), module.rpartition(".")[0]]
    return dict(sorted(files.items()))


def hash_own_modules(modules: Iterable[str]) -> dict[str, str]:
    return {name: hash_module(name, file) for name, file in own_modules(modules).items()}


class SourcePickler(cloudpickle.Pickler):
    """Pickles an object with its values, and notes the modules that its code comes from."""

    def __init__(self) -> None:
        self.pickled = io.BytesIO()
        super().__init__(self.pickled)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return "generator"  # Each instance's is seeded anew.
        if type(value) in (set, frozenset) and all(type(each) is str for each in value):
            return repr(sorted(value))  # Its order changes with the process.
        if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)):
            return None
        module = inspect.getmodule(value)
        if not module or not getattr(module, "__file__", None):
            return None
        self.modules.add(module.__name__)
        # A class is its name and its file. By value, it would get a new id in each process.
        is_named = inspect.isclass(value) and "<locals>" not in value.__qualname__
        return f"{module.__name__}:{value.__qualname__}" if is_named else None


def hash_object(value: Any) -> str:
    """Hash an object that was given from Python. One that cannot be pickled equals no other."""
    pickler = SourcePickler()
    try:
        pickler.dump(value)
    except Exception:  # Pickling runs the object's own code.
        return os.urandom(6).hex()
    digest = hashlib.sha256(pickler.pickled.getvalue())
    modules = pickler.modules - {"__main__"}
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if "__main__" in pickler.modules and script.is_file():
        digest.update(script.read_bytes())
        modules.update(imported_by("__main__", script))
    digest.update(json.dumps(hash_own_modules(modules)).encode())
    return digest.hexdigest()[:12]
