"""A subcommand's own process, which ends with the command and leaves no half-written file."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from ..driver.scheduling import caught_signals
from ..errors import exit_status_of
from ..run_folder import Record, write_atomically

WRITING = threading.Lock()


def in_a_process(module: str, request: Record) -> int:
    """Have a module of this package `serve` the request. Returns the exit status."""
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}"]
    with caught_signals() as signals, subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
        assert worker.stdin is not None
        worker.stdin.write(json.dumps(request, default=os.fspath).encode() + b"\n")
        worker.stdin.flush()
        while worker.poll() is None and not signals:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(0.1)
    if signals:
        return 128 + signals[0]
    return worker.returncode if worker.returncode >= 0 else 128 - worker.returncode


def write_whole(path: Path, content: bytes) -> None:
    """The process does not end in the middle of this."""
    with WRITING:
        write_atomically(path, content)


def leave(status: int) -> None:
    with WRITING:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(status)


def leave_with_the_command() -> None:
    os.read(0, 1)  # The pipe closes when the command ends, in whatever way.
    leave(128 + signal.SIGTERM)


def serve(work: Callable[..., int]) -> None:
    """The first line of the input has the work's arguments, as JSON."""

    def on_signal(number: int, _frame: object) -> None:
        threading.Thread(target=leave, args=[128 + number]).start()

    request = json.loads(sys.stdin.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    threading.Thread(target=leave_with_the_command, daemon=True).start()
    sys.exit(exit_status_of(lambda: work(**request)))
