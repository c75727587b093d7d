"""Find the file that can play a stored run, and open the run with it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import RunError, UsageError, require
from ..run_folder import read_json
from ..script.module import import_script
from ..suite import PEERS, find_script, shipped_scripts

PathLike = str | os.PathLike[str]


@functools.cache
def import_version(script: Path, content: bytes) -> ModuleType:
    return import_script(script)


def load_file(name: PathLike) -> ModuleType:
    """One of ours by its name, or else a path. A file that has been edited is loaded again."""
    script = find_script(os.fspath(name), Path())
    content = script.read_bytes()
    require(b"\ndef resolve_flags(" in content, f"{name} is no algorithm file: it has no runtime.")
    return import_version(script, content)


def script_for(folder: Path, script: PathLike | None) -> PathLike:
    """The one that the user named, or ours. A folder's own script.py is never run unasked."""
    require(folder.is_dir(), f"{folder} is not a folder.")
    algorithm = read_json(folder / "config.json").get("algorithm")
    require(isinstance(algorithm, str), f"{folder} holds no run: it has no sound config.json.")
    require(algorithm not in PEERS, f"{folder} is a run of {algorithm}, which keeps no policy.")
    is_ours = algorithm in shipped_scripts()
    require(script or is_ours, f"{folder} was trained by {algorithm}, which is not ours. {NAME_IT}")
    return script or str(algorithm)


NAME_IT = "Name its file with --script, or script= in Python: the run's script.py, if you trust it."


@contextlib.contextmanager
def as_our_errors(module: ModuleType) -> Iterator[None]:
    """Each file has exception classes of its own."""
    try:
        yield
    except module.UsageError as error:
        hint = f" {NAME_IT}" if "the file that trained it" in str(error) else ""
        raise UsageError(f"{error}{hint}") from None
    except module.RunError as error:
        raise RunError(str(error)) from None


def file_for(folder: Path, script: PathLike | None) -> ModuleType:
    module = load_file(script_for(folder, script))
    remedy = "Copy your algorithm into a current file, and name that."
    require(hasattr(module, "Program"), f"{script} has an earlier release's runtime. {remedy}")
    return module


def read_agent(module: ModuleType, folder: Path, flags: Any, spaces: Any) -> tuple[Any, int]:
    """The agent and its step. An older checkpoint never stands in for a finished run's last."""
    agent, progress = module.load_agent(folder, flags, spaces)
    result = read_json(folder / "result.json")
    if flags.checkpoint == "last" and result.get("status") == "finished":
        lost = f"The last checkpoint of {folder} is damaged or missing"
        remedy = "Restore it, or train the rest again with --resume."
        require(progress.step == result.get("env_steps"), f"{lost}. {remedy}")
    return agent, progress.step
