"""Find the file that can play a stored run, and open the run with it."""

from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import require
from ..run_folder import read_json
from ..script.module import NAME_IT, PEERS, PathLike, load_file, shipped_scripts


def script_for(folder: Path, script: PathLike | None) -> PathLike:
    """The one that the user named, or ours. A folder's own script.py is never run unasked."""
    require(folder.is_dir(), f"{folder} is not a folder.")
    algorithm = read_json(folder / "config.json").get("algorithm")
    require(isinstance(algorithm, str), f"{folder} holds no run: it has no sound config.json.")
    require(algorithm not in PEERS, f"{folder} is a run of {algorithm}, which keeps no policy.")
    is_ours = algorithm in shipped_scripts()
    require(script or is_ours, f"{folder} was trained by {algorithm}, which is not ours. {NAME_IT}")
    return script or str(algorithm)


def file_for(folder: Path, script: PathLike | None) -> ModuleType:
    return load_file(script_for(folder, script))


def read_agent(module: ModuleType, folder: Path, flags: Any, spaces: Any) -> tuple[Any, int]:
    """The agent and its step. An older checkpoint never stands in for a finished run's last."""
    agent, progress = module.load_agent(folder, flags, spaces)
    result = read_json(folder / "result.json")
    if flags.checkpoint == "last" and result.get("status") == "finished":
        require(
            progress.step == result.get("env_steps"),
            f"The last checkpoint of {folder} is damaged or missing. Restore it, or train the rest "
            "again with --resume.",
        )
    return agent, progress.step
