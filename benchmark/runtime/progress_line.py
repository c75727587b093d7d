"""What a run shows while it trains: a bar in a terminal, or else a line now and then."""

import time

from tqdm import tqdm

from .episodes import average_reports
from .process import say
from .run import TrainingRun

SECONDS_BETWEEN_BARS = 0.2
SECONDS_BETWEEN_LINES = 10


def describe_progress(run: TrainingRun) -> str:
    clock = run.clock
    means = average_reports(run.summary.recent, "train", set()) if run.summary else {}
    score = means.get("train/episode_return")
    pieces = [
        f"step {run.progress.step:,}",
        f"{clock.stride / clock.pace:,.0f} steps/s",
        "no episode yet" if score is None else f"return {score:.1f}",
        f"{tqdm.format_interval(clock.seconds_left())} left",
    ]
    return "  ".join(pieces)


class ProgressLine:
    def __init__(self) -> None:
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None)
        self.next_time = 0.0

    def show(self, run: TrainingRun) -> None:
        spent = run.clock.spent()
        if spent < 1 and time.monotonic() < self.next_time:
            return
        if self.bar.disable:
            say(f"{spent:4.0%}  {describe_progress(run)}")
            self.next_time = time.monotonic() + SECONDS_BETWEEN_LINES
        else:
            self.bar.n = spent
            self.bar.set_description_str(describe_progress(run))
            self.next_time = time.monotonic() + SECONDS_BETWEEN_BARS

    def close(self) -> None:
        self.bar.close()
