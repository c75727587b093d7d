"""The command: train, watch or print the settings, and end with a sentence and an exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax

from .algorithm import ALGORITHM, LAUNCH_TIME
from .checkpoints import load_agent
from .episodes import announce_evaluation
from .errors import RunError, UsageError
from .evaluation import evaluate, make_evaluation_env
from .files import COMPILATION_CACHE_BYTES, cache_folder, trim_cache, unique_stamp
from .flags import Flags
from .process import STOP_REQUEST, catching_signals, leaving_no_workers, say, warn_once
from .resolving import resolve_flags
from .run import exit_status_for
from .sources.finding import SOURCES
from .training import train_run

RUNTIME_VERSION = 2  # of what the runtime offers a tool, which takes no other
LEARNING_VERSION = 2  # rises when the same algorithm would learn something else on this runtime

TrainingWork = Callable[[Flags, float, str], None]  # flags, launch time and working folder


class TooLargeForMemory(UsageError):
    """Sizes that are each allowed can still be too much together."""


def watch_run(flags: Flags, folder: Path) -> None:
    env = make_evaluation_env(flags)
    with contextlib.ExitStack() as unless_loaded:
        unless_loaded.callback(env.close)
        agent, progress = load_agent(folder, flags, env)
        unless_loaded.pop_all()
    video = folder / "videos" / f"watch_{unique_stamp()}.mp4"
    film = f", video in {video}" if flags.capture_video else ""
    say(f"{ALGORITHM} on {env.env_id} ({env.source.name}): {env}{film}")

    if episodes := evaluate(flags, agent, video, env):
        metrics = announce_evaluation(episodes, progress.step, set())
        result = {
            "step": progress.step,
            "env_backend": env.source.name,
            "eval_return_mean": metrics["eval/return"],
            "eval_returns": [episode["return"] for episode in episodes],
        }
        say(json.dumps(result | metrics))


def settings_as_json(flags: Flags) -> str:
    return json.dumps(dataclasses.asdict(flags) | {"print_config": False}, indent=2)


def use_compilation_cache(flags: Flags) -> None:
    """Programs that call a simulator hold a pointer to it, and would never be found again."""
    if SOURCES[flags.env_backend].is_pure and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder("jax")
        trim_cache(folder, COMPILATION_CACHE_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def as_our_own_errors() -> Iterator[None]:
    """What the system and XLA raise, as one of the two errors that end a command."""
    try:
        yield
    except MemoryError as error:
        raise TooLargeForMemory(f"The run does not fit into memory: {error}") from error
    except jax.errors.JaxRuntimeError as error:
        is_too_large = "RESOURCE_EXHAUSTED" in str(error) or "of memory" in str(error)
        raise (TooLargeForMemory if is_too_large else RunError)(str(error)) from error
    except OSError as error:
        raise RunError(str(error)) from error


def run_command(
    arguments: Sequence[str], launch_time: float | None = None, work: TrainingWork = train_run
) -> int:
    """As `main`, but a mistake raises UsageError, and a failure RunError."""
    # Both are harmless here: envpool's float64 bounds, and the fork that at once becomes ffmpeg.
    warnings.filterwarnings("ignore", r".*precision lowered by casting|os\.fork\(\) was called")
    warn_once.cache_clear()
    home = os.getcwd()  # An environment may change the working folder.
    with catching_signals(), leaving_no_workers(), as_our_own_errors():
        flags = resolve_flags(arguments)
        if flags.print_config:
            say(settings_as_json(flags))
            return 0
        use_compilation_cache(flags)
        if flags.watch:
            watch_run(flags, Path(home, flags.watch))
        else:
            work(flags, launch_time or time.monotonic(), home)
    return STOP_REQUEST.exit_status


def main(
    arguments: Sequence[str], launch_time: float | None = None, work: TrainingWork = train_run
) -> int:
    """All that the command does. Returns its exit status."""
    try:
        return run_command(arguments, launch_time, work)
    except UsageError as error:
        say(f"error: {error}", sys.stderr)
        return exit_status_for(error)
    except RunError as error:
        say(f"failed: {error}\nEarlier checkpoints are whole, for --resume.", sys.stderr)
        return exit_status_for(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
