"""A run's folder: its lock, its settings, its spaces, and the paths of its checkpoints."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sys
from pathlib import Path

from .algorithm import ALGORITHM, LEGACY
from .errors import UsageError, require
from .files import FORMAT, Record, read_json, write_atomically
from .flags import RUNTIME_LEGACY, Flags
from .spaces import SpaceMap
from .stored_spaces import describe_space, read_space

STEP_DIGITS = 15  # in a checkpoint's name


class WrongFile(UsageError):
    """This file cannot play the run. The one that trained it can."""


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step_"))


class RunFolder:
    def __init__(self, path: str | Path, home: str = "") -> None:
        """A relative path starts at `home`, since an environment may change the working folder."""
        self.name = str(path)
        self.path = Path(home, path)
        self.resources = contextlib.ExitStack()

    def claim(self, is_resumed: bool) -> None:
        """Lock it until `close`. From now on, `path` follows the folder if that is moved."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [path.name for path in self.path.iterdir() if path.suffix != ".partial"]
            require(
                is_resumed or set(names) <= {".lock"},
                f"{self.name} is not empty. Give --resume or a new folder.",
            )
            lock = self.resources.enter_context(
                (self.path / ".lock").open("a")
            )  # writable, for NFS
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            descriptor = os.open(self.path, os.O_RDONLY)
        except BlockingIOError as error:
            raise UsageError(f"Another process has {self.name}.") from error
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UsageError(f"Cannot use {self.name} ({error}). Change --run-dir.") from error
        self.resources.callback(os.close, descriptor)
        if sys.platform == "linux":
            self.path = Path(f"/proc/self/fd/{descriptor}")

    def close(self) -> None:
        self.resources.close()

    def wrong_file(self, reason: str) -> WrongFile:
        has_script = (self.path / "script.py").exists()
        which = f", {Path(self.name, 'script.py')}" if has_script else ""
        return WrongFile(f"{reason} Use the file that trained it{which}.")

    def write_json(self, name: str, content: Record) -> None:
        text = json.dumps(content, allow_nan=False, indent=2)
        write_atomically(self.path / name, text.encode())

    def write_config(self, config: Record) -> None:
        """Twice, since without it no checkpoint can be opened."""
        self.write_json("config.json", config)
        self.write_json("config.backup", config)

    def read_config(self) -> Record:
        config = read_json(self.path / "config.json")
        is_sound = {"algorithm", "format"} <= config.keys()
        has_backup = (self.path / "config.backup").exists()
        require(
            is_sound and isinstance(config.get("settings"), dict),
            f"{self.name} holds no run: it has no sound config.json."
            + (" Copy its config.backup to that name." if has_backup else ""),
        )
        if config["algorithm"] != ALGORITHM:
            raise self.wrong_file(f"Use {config['algorithm']}.py, or a copy, for {self.name}.")
        require(
            config["format"] == FORMAT,
            f"{self.name} has format {config['format']}. Upgrade this file.",
        )
        return config

    def read_flags(self, whole: bool = False) -> Flags:
        """Unless they are wanted `whole`, another file's own settings are passed over: the probe
        in a checkpoint then shows whether this one acts the same without them."""
        config = self.read_config()
        stored = LEGACY | RUNTIME_LEGACY | config["settings"] | {"resume": None}
        known = vars(Flags()).keys()
        unknown = stored.keys() - known
        if not whole:
            unknown -= set(config.get("own_settings", []))
        if unknown:
            raise self.wrong_file(f"{self.name} has the settings {sorted(unknown)}.")
        values: Record = {}
        for name in known & stored.keys():
            values[name] = tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        return Flags(**values)

    def read_result(self) -> Record:
        return read_json(self.path / "result.json")

    def write_spaces(self, mapping: SpaceMap) -> None:
        both = {"observation": mapping.observation_space, "action": mapping.action_space}
        text = json.dumps(both | {"action_mask": mapping.mask_source}, default=describe_space)
        write_atomically(self.path / "spaces.json", text.encode())

    def read_spaces(self, flags: Flags) -> SpaceMap | None:
        """Those that it was trained on, if spaces.json is there and says which."""
        stored = read_json(self.path / "spaces.json")
        try:
            observations = read_space(stored["observation"])
            actions = read_space(stored["action"])
            return SpaceMap(observations, actions, flags, stored.get("action_mask"))
        except (LookupError, TypeError, ValueError, AttributeError, SyntaxError):
            return None

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.npz"

    def checkpoints(self) -> list[Path]:
        """Those of single steps, the newest first."""
        pattern = "checkpoints/step_" + "[0-9]" * STEP_DIGITS + ".npz"
        return sorted(self.path.glob(pattern), reverse=True)
