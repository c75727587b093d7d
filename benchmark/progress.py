"""What the driver shows while it works: a live table, or plain lines without a terminal."""

import collections
import contextlib
import dataclasses
import datetime
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .process import Job
from .run_folder import Settings, read_json, read_metrics


@dataclasses.dataclass
class PlannedRun:
    name: str
    env_id: str
    seed: int
    settings: Settings
    job: Job
    status: str  # waiting, running, finished, failed or interrupted
    ending: str = ""
    script_sha256: str | None = None

    @property
    def title(self) -> str:
        return f"{self.name} on {self.env_id}, seed {self.seed}"


Run = PlannedRun  # its released name


def format_seconds(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_progress(run: PlannedRun) -> list[str]:
    """The share of the budget spent, steps, time, steps a second and return."""
    latest: dict[str, Any] = {}
    for row in read_metrics(run.job.folder, last_bytes=8000):
        latest |= row
    if not latest:
        return [""] * 5
    budgets = [("step", "total_timesteps"), ("time", "time_budget")]
    shares = [latest[used] / run.settings[key] for used, key in budgets if run.settings.get(key)]
    final = read_json(run.job.folder / "result.json").get("eval_return_mean")
    score = latest.get("train/episode_return") if final is None else final
    return [
        f"{min(max(shares, default=0), 1):.0%}",
        f"{latest['step']:,}",
        format_seconds(latest["time"]),
        f"{latest.get('train/steps_per_second', 0):,.0f}",
        "" if score is None else f"{score:.1f}",
    ]


def describe_in_a_line(run: PlannedRun) -> str:
    spent, steps, clock, _, score = describe_progress(run)
    details = f": {spent} of the budget, step {steps} at {clock}" if steps else ""
    return f"{run.status:12}{run.title}{details}{f', return {score}' if score else ''}"


@contextlib.contextmanager
def surviving_the_reader(gone: threading.Event | None = None) -> Iterator[None]:
    """After `| head` or a closed terminal, the runs must still be stopped in good order."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if gone:
            gone.set()


class Display:
    def __init__(self, runs: list[PlannedRun]) -> None:
        self.runs, self.console, self.shown = runs, Console(), time.monotonic()
        self.live, self.reader_gone = None, threading.Event()
        if self.console.is_terminal:
            self.live = Live(self.table(), console=self.console, auto_refresh=False)
            self.live.start(refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.live:
            self.draw()
            with self.writing():
                self.live.stop()

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return surviving_the_reader(self.reader_gone)

    def table(self) -> Table:
        counts = collections.Counter(run.status for run in self.runs)
        caption = ", ".join(f"{count} {status}" for status, count in counts.items())
        table = Table("Algorithm", "Environment", "Seed", "Status", caption=caption, box=None)
        for heading in ("Spent", "Steps", "Time", "Steps/s", "Return"):
            table.add_column(heading, justify="right", no_wrap=True)
        room, runs = max(self.console.height - 4, 1), self.runs
        if len(runs) > room:
            runs = sorted(runs, key=lambda run: (run.status != "running", run.status != "failed"))
        for run in runs[:room]:
            cells = [run.name, run.env_id, str(run.seed), run.status, *describe_progress(run)]
            table.add_row(*map(Text, cells), style="red" if run.status == "failed" else None)
        return table

    def draw(self) -> None:
        if self.live:
            with self.writing():
                self.live.update(self.table(), refresh=True)
        else:
            for run in self.runs:
                if run.status == "running":
                    self.announce(run)

    def announce(self, run: PlannedRun) -> None:
        if not self.live:
            line = describe_in_a_line(run)
            with self.writing():
                print(line, flush=True)

    def refresh(self) -> None:
        if time.monotonic() - self.shown >= (1 if self.live else 30):
            self.shown = time.monotonic()
            self.draw()
