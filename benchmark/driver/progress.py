"""What the driver shows while it works: a live table, or plain lines without a terminal."""

import collections
import contextlib
import datetime
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..run_folder import read_json, read_metrics, share_of_budget
from .planned_run import PlannedRun


class RunStatus(NamedTuple):
    """How far a run has come, as the cells of a table."""

    spent: str = ""
    steps: str = ""
    time: str = ""
    rate: str = ""
    score: str = ""


def format_seconds(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_progress(run: PlannedRun) -> RunStatus:
    latest: dict[str, Any] = {}
    for row in read_metrics(run.job.folder, last_bytes=8000):
        latest |= row
    if not latest:
        return RunStatus()
    final = read_json(run.job.folder / "result.json").get("eval_return_mean")
    score = latest.get("train/episode_return") if final is None else final
    shown = "" if score is None else f"{score:.5g}"
    if shown and final is None and (limit := latest.get("train/max_episode_steps")):
        shown += f" in {limit:.0f} steps"
    return RunStatus(
        spent=f"{min(share_of_budget(latest, run.settings), 1):.0%}",
        steps=f"{latest['step']:,}",
        time=format_seconds(latest["time"]),
        rate=f"{latest.get('train/steps_per_second', 0):,.0f}",
        score=shown,
    )


def describe_in_a_line(run: PlannedRun) -> str:
    standing = describe_progress(run)
    line = f"{run.status:12}{run.title}"
    if standing.steps:
        line += f": {standing.spent} of the budget, step {standing.steps} at {standing.time}"
    if standing.score:
        line += f", return {standing.score}"
    return line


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
        self.runs = runs
        self.console = Console()
        self.shown = time.monotonic()
        self.reader_gone = threading.Event()
        self.live = None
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
        room = max(self.console.height - 4, 1)
        runs = self.runs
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
