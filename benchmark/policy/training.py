"""`jitrl.train`: a run from Python."""

import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..driver.flag_values import ARGUMENT_FLAGS, to_arguments, with_plain_names
from ..errors import require
from ..files import default_run_dir
from ..literals import from_stored, to_stored
from ..plugins.identity import GIVEN_OBJECTS
from ..run_folder import Record, read_json, read_metrics
from ..script.module import PathLike, as_our_errors, load_file
from .objects import GivenObjects

JSON_SCALARS = (str, int, float, bool, type(None))

Callback = Callable[[Record], object]


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    folder: Path
    result: Record  # result.json
    metrics: list[Record] = dataclasses.field(repr=False)  # the rows of metrics.jsonl


def as_flag_value(value: Any, name: str) -> Any:
    """As a suite would have it. No object is ever turned into text."""
    if name in ARGUMENT_FLAGS or isinstance(value, dict):
        return to_stored(value, name)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [as_flag_value(part, name) for part in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    require(isinstance(value, JSON_SCALARS), f"{name} cannot be {value!r:.80}.")
    return value


def name_objects(env: Any, flags: Record, objects: GivenObjects) -> Record:
    """The flags, with names for an environment and for wrappers that were given as objects."""
    flags = dict(flags)
    if env is not None:
        require("env_id" not in flags, "Give env or env_id, and not both.")
        arguments = flags.get("env_kwargs")
        if arguments is None and (folder := flags.get("resume")):
            stored = read_json(Path(folder, "config.json")).get("settings", {})
            arguments = from_stored(stored.get("env_kwargs"))
        flags = objects.name_environment(env, arguments or {}) | flags
    if wrappers := flags.get("env_wrappers"):
        wrappers = wrappers if isinstance(wrappers, list | tuple) else [wrappers]
        flags["env_wrappers"] = [objects.name_wrapper(each) for each in wrappers]
    return flags


def run_with(
    module: ModuleType, flags: Record, launch_time: float, callback: Callback | None
) -> int:
    """An exception in the callback is raised once the run is saved."""
    raised: list[BaseException] = []

    def call_back(row: Record) -> object:
        try:
            return None if raised or callback is None else callback(row)
        except BaseException as error:
            raised.append(error)
            module.STOP.request(signal.SIGINT)
            return None

    module.seams().callback = None if callback is None else call_back
    try:
        with as_our_errors(module):
            status = module.run_command(to_arguments(flags), launch_time)
    finally:
        module.seams().callback = None
    if raised:
        raise raised[0]
    return status


def train(
    algorithm: PathLike, /, env: Any = None, callback: Callback | None = None, **flags: Any
) -> TrainedRun:
    """Train one of ours by its name, or the file at a path, in this process, with its flags.

    `env` is a class, a function that makes an environment, or an instance, which is copied.
    `callback` gets each row of metrics, and ends the run, saved and scored, by returning False.

    A mistake raises UsageError, and a run that fails RunError. An interrupt saves the run and then
    raises KeyboardInterrupt: `train(algorithm, resume=folder)` goes on from there.
    """
    launch_time = time.monotonic()
    require(callback is None or callable(callback), "callback must be a function of one row.")
    objects = GivenObjects()
    flags = name_objects(env, flags, objects)
    flags = {name: as_flag_value(value, name) for name, value in flags.items()}
    flags = with_plain_names(flags, "The call")
    require(not {"watch", "print_config", "help"} & flags.keys(), "train only trains.")
    is_main = threading.current_thread() is threading.main_thread()
    require(is_main, "Call train on the main thread, because only it receives interrupts.")
    module = load_file(algorithm)
    if not (flags.get("resume") or flags.get("run_dir") or flags.get("resume_if_present")):
        named = vars(module.Flags()) | flags
        flags["run_dir"] = default_run_dir(str(named["env_id"]), named["exp_name"], named["seed"])
    folder = Path(flags.get("resume") or flags.get("run_dir") or "").absolute()
    GIVEN_OBJECTS.update(objects)
    try:
        status = run_with(module, flags, launch_time, callback)
    finally:
        GIVEN_OBJECTS.clear()
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"The run is saved. Continue with resume={str(folder)!r}.")
    if status:  # The signal was meant to end this program too.
        raise SystemExit(status)
    return TrainedRun(folder, read_json(folder / "result.json"), read_metrics(folder))
