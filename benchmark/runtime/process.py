"""A run as a process: what it prints, the signals that stop it, and the children that it leaves."""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import TextIO

import psutil
from tqdm import tqdm

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
GUARDED_VARIABLE = "JITRL_GUARDED"  # set by a driver, which kills a run that does not stop


class StopRequest:
    """Whether the run has been asked to save and stop, and by which signal."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    @property
    def is_made(self) -> bool:
        return self.signal_number is not None

    @property
    def exit_status(self) -> int:
        return 0 if self.signal_number is None else 128 + self.signal_number

    def make(self, signal_number: int, _frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number

    def withdraw(self) -> None:
        self.signal_number = None


STOP_REQUEST = StopRequest()


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        tqdm.write(text, stream)
        stream.flush()
    except OSError:  # A reader who has gone, as with `| head`, stops the run as a signal does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        STOP_REQUEST.make(signal.SIGPIPE)


@functools.cache
def warn_once(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


@contextlib.contextmanager
def surviving(what: str) -> Iterator[None]:
    """For work that a run can do without."""
    try:
        yield
    except Exception as error:
        warn_once(f"{what} failed ({error!r}). The run goes on without that.")


def count_cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def end_processes(processes: Iterable[BaseProcess | psutil.Process]) -> None:
    """Kill each, and all that it has started."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
            process.kill()
        if isinstance(process, BaseProcess):
            process.join()


@contextlib.contextmanager
def leaving_no_workers() -> Iterator[None]:
    """A start that fails can leave some."""
    earlier = set(multiprocessing.active_children())
    try:
        yield
    finally:
        end_processes(set(multiprocessing.active_children()) - earlier)


@contextlib.contextmanager
def hiding_signals() -> Iterator[None]:
    """Ctrl-C reaches a whole process group. Workers that start meanwhile leave it to the run."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_at_second_signal(pipe: int) -> None:
    """Runs on a thread of its own, since the main one may be stuck in a simulator.

    Under a driver, a second signal is no impatience: a scheduler's and the driver's both arrive.
    """
    is_guarded = GUARDED_VARIABLE in os.environ
    first = math.inf
    while number := int.from_bytes(os.read(pipe, 1)):
        is_second = time.monotonic() > first + 0.05  # `timeout` sends one twice within a moment.
        if is_second and number in (signal.SIGINT, signal.SIGTERM) and not is_guarded:
            end_processes(multiprocessing.active_children())
            os._exit(128 + number)
        if number in STOPPING_SIGNALS:
            first = min(first, time.monotonic())
    os.close(pipe)


@functools.cache
def keep_signals_from_forks() -> None:
    """A process that an environment forks must end at its SIGTERM, and not pass that on to us."""

    def forget_handlers() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=forget_handlers)


@contextlib.contextmanager
def catching_signals() -> Iterator[None]:
    """The first signal asks the run to save and stop. A second ends it at once."""
    STOP_REQUEST.withdraw()
    keep_signals_from_forks()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=exit_at_second_signal, args=[reader], daemon=True).start()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in STOPPING_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                previous = signal.signal(number, STOP_REQUEST.make)
                stack.callback(signal.signal, number, previous)
        yield
