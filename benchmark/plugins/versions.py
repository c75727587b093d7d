"""The installed libraries behind a task, whose versions decide what a score on it means."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import gymnasium

from .backends import find_source
from .flags import Flags, evaluation_flags
from .identity import imported_by, own_modules
from .masks import layers_of
from .trust import modules_named

# Their versions change no task. Gymnasium's counts only where it is the backend.
GENERAL_LIBRARIES = {
    "chex",
    "flax",
    "gymnasium",
    "imageio",
    "jax",
    "matplotlib",
    "ml_collections",
    "numpy",
    "optax",
    "packaging",
    "psutil",
    "pygame",
    "pytest",
    "scipy",
    "typing_extensions",
}


def task_modules(flags: Flags) -> list[str]:
    """List the modules that a run's settings name, and those that its ids stand for."""
    modules = [module for _, _, module in modules_named(dict(vars(flags)))]
    for task in (flags, evaluation_flags(flags)):
        modules += find_source(task.env_id, task.env_backend).modules_behind(task.env_id)
    return modules


def class_modules(env: Any) -> set[str]:
    """Find the modules of an opened task's classes, with their bases and any wrappers."""
    source = getattr(env, "source", None)
    instances = getattr(getattr(source, "envs", None), "envs", [])
    tasks: list[Any] = [getattr(source, "env", None)]  # on JAX
    if instances and isinstance(instances[0], gymnasium.Wrapper):
        tasks = layers_of(instances[0].env)
    return {kind.__module__ for task in tasks for kind in type(task).__mro__}


@functools.cache
def distributions_by_package() -> Any:
    return importlib.metadata.packages_distributions()


def task_libraries(flags: Flags, env: Any) -> dict[str, str]:
    """Find the versions of the libraries that a task's modules belong to, or import themselves."""
    modules = {*task_modules(flags), *class_modules(env)}
    modules |= own_modules(modules).keys()
    packages = {module.partition(".")[0] for module in modules}
    names = {flags.env_backend, evaluation_flags(flags).env_backend, *packages & {"jitrl"}} - {
        "jax"
    }
    for module in modules:
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        if file.suffix == ".py" and file.is_file():
            packages |= {name.partition(".")[0] for name in imported_by(module, file)}
    packages -= {*GENERAL_LIBRARIES, *sys.stdlib_module_names, *own_modules(packages), "jitrl"}

    for package in packages & sys.modules.keys():
        names.update(distributions_by_package().get(package, []))
    return {name.lower(): importlib.metadata.version(name) for name in names}
