"""The worker processes that a run starts, and the second signal that ends them all at once."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess

import psutil

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
GUARDED_VARIABLE = "JITRL_GUARDED"  # set by a driver, which kills a run that does not stop


def end_processes(processes: Iterable[BaseProcess | psutil.Process]) -> None:
    """Kill each process, and all that it has started."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
            process.kill()
        if isinstance(process, BaseProcess):
            process.join()


@contextlib.contextmanager
def leaving_no_workers() -> Iterator[None]:
    """End the workers that are still there on leaving, as after a start that failed."""
    earlier = set(multiprocessing.active_children())
    try:
        yield
    finally:
        end_processes(set(multiprocessing.active_children()) - earlier)


@contextlib.contextmanager
def hiding_signals() -> Iterator[None]:
    """Keep signals from the workers that start meanwhile. Ctrl-C reaches a whole process group."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_at_second_signal(pipe: int) -> None:
    """Watch for signals on a thread, since the main one may be stuck in a simulator.

    Under a driver, a second signal is ignored: a scheduler's and the driver's may both arrive.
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
def exiting_at_second_signal() -> Iterator[None]:
    keep_signals_from_forks()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=exit_at_second_signal, args=[reader], daemon=True).start()
    earlier = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(writer)
