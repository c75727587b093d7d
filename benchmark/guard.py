"""Stands between the driver and one run, so that the run cannot outlive the driver.

    python guard.py CORES COMMAND...

Standard input is a pipe from the driver. When that closes, by choice or by kill -9, the run is
asked to save and stop, and then its whole process group is killed.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

SECONDS_TO_SAVE = 20
PR_SET_PDEATHSIG = 1


def die_with_the_guard() -> None:
    """The guard itself can be killed, as it is when Ray clears up after a lost worker."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def stop_when_abandoned(run: subprocess.Popen, abandoned: threading.Event) -> None:
    os.read(0, 1)
    abandoned.set()
    run.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(SECONDS_TO_SAVE)
    os.killpg(0, signal.SIGKILL)


def main(cores: str, *command: str) -> int:
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores.split(",")))
    run = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_the_guard)
    abandoned = threading.Event()
    watcher = threading.Thread(target=stop_when_abandoned, args=(run, abandoned), daemon=True)
    watcher.start()
    status = run.wait()
    if abandoned.is_set():
        watcher.join()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
