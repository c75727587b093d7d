"""Keep the machines busy with waiting runs, until all have ended or a signal comes."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from .batches import in_batches, job_for
from .planned_run import PlannedRun
from .process import Machines, Running
from .progress import Display

SECONDS_BETWEEN_POLLS = 0.1


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            previous = signal.signal(number, lambda number, _: caught.append(number))
            stack.callback(signal.signal, number, previous)
        yield caught


class ActiveBatch(NamedTuple):
    runs: list[PlannedRun]
    process: Running


def start_batch(batch: list[PlannedRun], machines: Machines, slot: int) -> Running:
    for run in batch:
        (run.job.folder / "result.json").unlink(missing_ok=True)
        run.set_status("running", machines.cores_for_each)
    return machines.start(job_for(batch), slot)


class Scheduler:
    def __init__(self, runs: list[PlannedRun], machines: Machines, seeds_per_process: int) -> None:
        self.runs = runs
        self.machines = machines
        unfinished = [run for run in runs if run.status == "waiting"]
        for run in unfinished:
            run.set_status("waiting", machines.cores_for_each)
        self.waiting = in_batches(unfinished, seeds_per_process)
        self.active: dict[int, ActiveBatch] = {}  # by slot

    def fill_slots(self, display: Display) -> None:
        for slot in range(self.machines.capacity):
            if self.waiting and slot not in self.active:
                batch = self.waiting.pop(0)
                self.active[slot] = ActiveBatch(batch, start_batch(batch, self.machines, slot))
                for run in batch:
                    display.announce(run)

    def poll(self, display: Display, is_stopping: bool) -> None:
        for slot, batch in list(self.active.items()):
            if is_stopping:
                batch.process.stop()
            if (ending := batch.process.poll()) is not None:
                del self.active[slot]
                for run in batch.runs:
                    status = run.status_after(ending, is_stopping)
                    run.set_status(status, self.machines.cores_for_each, ending)
                    display.announce(run)

    def work(self) -> int | None:
        """Returns the signal that stopped the work, if one did."""
        with caught_signals() as signals, Display(self.runs) as display:
            while self.active or (self.waiting and not signals):
                if not signals:
                    self.fill_slots(display)
                time.sleep(SECONDS_BETWEEN_POLLS)
                if display.reader_gone.is_set() and not signals:
                    signals.append(signal.SIGPIPE)
                self.poll(display, is_stopping=bool(signals))
                display.refresh()
        return signals[0] if signals else None
