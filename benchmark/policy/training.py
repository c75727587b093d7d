"""`jitrl.train`: a run from Python."""

import contextlib
import dataclasses
import io
import os
import re
import secrets
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, TextIO

from ..errors import RunError, UsageError, require
from ..run_folder import read_json, read_metrics
from ..suite import file_name, to_arguments
from ..suites.spelling import tidy_flags
from .stored import load_file


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    folder: Path
    result: dict[str, Any]  # result.json
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)  # the rows of metrics.jsonl


class Recorder(io.StringIO):
    """Keeps what is written, and passes it on."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(text)
        return super().write(text)

    def flush(self) -> None:
        self.stream.flush()

    def isatty(self) -> bool:
        return self.stream.isatty()


def last_sentence(errors: str) -> str:
    """A script's own last message, or the words in the box that its flag parser draws."""
    if "╭" in errors:
        return " ".join(
            re.sub("[\u2500-\u257f]|\x1b\\[[0-9;]*m", " ", errors.split("╭")[-1]).split()
        )
    return re.split(r"(?:^|[\r\n])(?:error|failed): ", errors)[-1].strip()


def plain(value: Any) -> Any:
    """NumPy's numbers and arrays, tuples and paths, as a suite would have them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def train(algorithm: str | os.PathLike[str], /, **flags: Any) -> TrainedRun:
    """Train "ppo", "dppo", "sac" or the file at a path, in this process, with its flags by name.

    A mistake raises UsageError, and a run that fails RunError. An interrupt saves the run and then
    raises KeyboardInterrupt: `train(algorithm, resume=folder)` goes on from there.
    """
    launch_time, flags = time.monotonic(), tidy_flags(plain(flags), "The call")
    require(not {"watch", "print_config", "help"} & flags.keys(), "train only trains.")
    is_main = threading.current_thread() is threading.main_thread()
    require(is_main, "Call train on the main thread, which alone hears an interrupt.")
    module = load_file(algorithm)
    if not (flags.get("resume") or flags.get("run_dir")):
        words = [flags.get("env_id", module.Flags.env_id), flags.get("exp_name", module.ALGORITHM)]
        words += [flags.get("seed", 1), time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(3)]
        flags["run_dir"] = f"runs/{'__'.join(file_name(str(word)) for word in words)}"
    folder = Path(flags.get("resume") or flags["run_dir"]).absolute()
    with contextlib.redirect_stderr(errors := Recorder(sys.stderr)):
        try:
            status = module.main(to_arguments(flags), launch_time)
        except SystemExit as ending:
            status = ending.code
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"The run is saved. Go on with resume={str(folder)!r}.")
    if status > 128:  # The signal was meant to end this program too.
        raise SystemExit(status)
    if status:
        raise (UsageError if status == 2 else RunError)(last_sentence(errors.getvalue()))
    return TrainedRun(folder, read_json(folder / "result.json"), read_metrics(folder))
