"""One run as a process on this machine."""

import contextlib
import dataclasses
import fcntl
import math
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Protocol

from ..errors import UsageError
from ..run_folder import Settings
from ..script.check_flags import resolve_settings
from ..script.module import home_of
from .hardware import Share, divide, usable_cores, usable_gpus


@dataclasses.dataclass(frozen=True)
class Job:
    """All that it takes to start a run, or to continue it."""

    script: Path
    arguments: list[str]
    folder: Path
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    hang_timeout: float = math.inf

    @property
    def log(self) -> Path:
        """Beside the run's folder, which must be empty when a run starts."""
        return self.folder.with_name(self.folder.name + ".log")

    @property
    def logs(self) -> list[Path]:
        """Of all the runs that this job trains. The output goes to the first."""
        return [self.log]

    def arguments_with_folder(self) -> list[str]:
        arguments = list(self.arguments)
        if not (self.folder / "config.json").exists():
            return [*arguments, "--run-dir", str(self.folder)]
        if "--init-from" in arguments:  # The run has stored it.
            index = arguments.index("--init-from")
            del arguments[index : index + 2]
        return [*arguments, "--resume", str(self.folder)]

    def command(self) -> list[str]:
        """With -P, nothing that lies beside a grid's copy of the script can be imported."""
        return [sys.executable, "-P", str(self.script), *self.arguments_with_folder()]


class Running(Protocol):
    def poll(self) -> str | None:
        """How the job ended, in words, or None while it lives."""

    def stop(self) -> None:
        """Ask it to save and exit. `poll` says when it has."""


class Machines(Protocol):
    """Where runs go: this machine, or a cluster."""

    capacity: int
    cores_for_each: int

    def resolve_settings(
        self, commands: list[list[str]], tries_tasks: bool = False
    ) -> list[Settings]: ...

    def prepare(self, name: str, settings: Settings) -> None: ...

    def take_over(self, job: Job) -> None:
        """Deal with whatever an earlier driver has left at work on it."""

    def start(self, job: Job, slot: int) -> Running: ...


def wait_for_earlier_process(job: Job) -> None:
    """A run whose driver was killed holds the lock on its log until it has saved itself."""
    with contextlib.suppress(FileNotFoundError), job.log.open("r+b") as log:  # NFS needs the "+".
        fcntl.flock(log, fcntl.LOCK_EX)


def call_preparation(name: str, settings: Settings) -> None:
    try:
        prepare = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"The suite's prepare = {name!r} cannot be imported: {error}") from error
    prepare(settings)


def for_a_child(text: str) -> str:
    """Under an ASCII locale, pass a name with an accent as UTF-8, which the child then reads."""
    if sys.getfilesystemencoding() != "ascii":
        return text
    return os.fsdecode(text.encode(errors="surrogateescape"))


def start_guard(job: Job, share: Share) -> subprocess.Popen:
    search_path = [str(home_of(job.script)), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    if sys.getfilesystemencoding() == "ascii":
        variables["PYTHONUTF8"] = "1"
    variables |= share.variables() | job.variables
    guard = [sys.executable, "-I", str(Path(__file__).with_name("guard.py"))]
    cores = ",".join(map(str, share.cores))
    job.log.parent.mkdir(parents=True, exist_ok=True)
    for other in job.logs[1:]:
        with other.open("a") as note:
            print(f"This run shares its process, whose output is in {job.log}", file=note)
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(path.open("ab")) for path in job.logs]
        for log in logs:
            fcntl.flock(log, fcntl.LOCK_EX)  # The guard inherits these locks.
        return subprocess.Popen(
            [*guard, cores, *map(for_a_child, job.command())],
            stdin=subprocess.PIPE,
            stdout=logs[0],
            stderr=subprocess.STDOUT,
            env=os.environ | {name: for_a_child(text) for name, text in variables.items()},
            start_new_session=True,
            pass_fds=[log.fileno() for log in logs[1:]],
        )


class Process:
    def __init__(self, job: Job, share: Share) -> None:
        self.job = job
        self.has_hung = False
        self.output_size = 0
        self.last_sign_of_life = time.monotonic()
        self.guard = start_guard(job, share)

    def stop(self) -> None:
        """Ask the run to save and exit. `poll` says when it has."""
        if self.guard.stdin:
            self.guard.stdin.close()

    def poll(self) -> str | None:
        """How the process ended, in words, or None while it lives."""
        if (status := self.guard.poll()) is None:
            self.watch_for_hang()
            return None
        self.stop()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.guard.pid, signal.SIGKILL)  # whatever a crash left behind
        if self.has_hung:
            return f"hung: no output for {self.job.hang_timeout:g} s"
        return f"exit status {status}"

    def watch_for_hang(self) -> None:
        outputs = (self.job.log, self.job.folder / "metrics.jsonl")
        size = sum(path.stat().st_size for path in outputs if path.exists())
        if size != self.output_size:
            self.output_size = size
            self.last_sign_of_life = time.monotonic()
        elif time.monotonic() - self.last_sign_of_life > self.job.hang_timeout:
            self.has_hung = True
            self.stop()


class LocalMachine:
    """Starts jobs here, each on a share of the cores and GPUs."""

    def __init__(self, jobs: int) -> None:
        self.shares = divide(jobs, usable_cores(), usable_gpus())
        self.capacity = jobs
        self.cores_for_each = len(self.shares[0].cores)

    def resolve_settings(
        self, commands: list[list[str]], tries_tasks: bool = False
    ) -> list[Settings]:
        return resolve_settings(commands, tries_tasks)

    def prepare(self, name: str, settings: Settings) -> None:
        call_preparation(name, settings)

    def take_over(self, job: Job) -> None:
        wait_for_earlier_process(job)

    def start(self, job: Job, slot: int) -> Process:
        return Process(job, self.shares[slot])
