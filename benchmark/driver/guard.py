"""Stands between the driver and one run, so that the run cannot outlive the driver.

    python guard.py CORES COMMAND...

Standard input is a pipe from the driver. When that closes, by choice or by kill -9, or when a
signal comes, the run is asked to save and stop, and then its whole process group is killed.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

SECONDS_TO_SAVE = 60
PR_SET_PDEATHSIG = 1
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def die_with_the_guard() -> None:
    """The guard itself can be killed, as it is when Ray clears up after a lost worker."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def wait_for_the_driver(is_over: threading.Event) -> None:
    os.read(0, 1)
    is_over.set()


def wait_for_the_run(run: subprocess.Popen, is_over: threading.Event) -> None:
    run.wait()
    is_over.set()


def main(cores: str, *command: str) -> int:
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores.split(",")))
    is_over = threading.Event()
    for number in SIGNALS:  # A scheduler signals every process, and the run needs time to save.
        signal.signal(number, lambda *_: threading.Thread(target=is_over.set).start())
    run = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env=os.environ | {"JITRL_GUARDED": "1"},  # Then a second signal does not end it unsaved.
        preexec_fn=die_with_the_guard,
    )
    threading.Thread(target=wait_for_the_driver, args=[is_over], daemon=True).start()
    threading.Thread(target=wait_for_the_run, args=[run, is_over], daemon=True).start()
    is_over.wait()
    if run.returncode is None:
        run.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(SECONDS_TO_SAVE)
        os.killpg(0, signal.SIGKILL)
    return run.returncode if run.returncode >= 0 else 128 - run.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
