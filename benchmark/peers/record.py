"""A peer's budget, metrics and result."""

import gc
import json
import math
import resource
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..run_folder import write_json
from .settings import Shared


def moving_clip(first: float | None, final: float | None, spent: float) -> float:
    """The limit on rewards at this share of the budget, as our PPO moves it."""
    return math.inf if first is None else first * ((final or first) / first) ** spent


class PeerRecord:
    def __init__(self, flags: Shared, folder: Path, launch_time: float) -> None:
        self.flags = flags
        self.folder = folder
        self.launch_time = launch_time
        self.step = 0
        self.start_up = 0.0  # seconds until the first step, where schedules begin
        self.eval_seconds = 0.0  # so far, which a time to a score leaves out
        self.has_reached_target = False
        self.signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self.signals.append(number))
        (folder / "metrics.jsonl").write_text("")

    def seconds(self) -> float:
        return time.monotonic() - self.launch_time

    def begin(self) -> None:
        gc.freeze()
        gc.set_threshold(700)
        self.start_up = self.seconds()

    def spent(self) -> float:
        """The share of the steps, or of the time since the first, whichever is further spent."""
        shares = [0.0]
        if self.flags.total_timesteps is not None:
            shares.append(np.interp(self.step, (0, self.flags.total_timesteps), (0, 1)))
        if self.flags.time_budget is not None:
            shares.append(
                np.interp(self.seconds(), (self.start_up, self.flags.time_budget), (0, 1))
            )
        return float(max(shares))

    def is_over(self) -> bool:
        return bool(self.signals) or self.has_reached_target or self.spent() >= 1

    def log(self, metrics: dict[str, float]) -> None:
        target = self.flags.target_return
        is_reached = target is not None and metrics.get("eval/return", -math.inf) >= target
        if is_reached and not self.is_over():
            self.has_reached_target = True
            metrics = metrics | {"eval/return_at_target": metrics["eval/return"]}
        row = {"step": self.step, "time": round(self.seconds(), 3)}
        row |= {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    def timed_evaluation(self, evaluate: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
        """Evaluate. Also return the metric that says how long all earlier evaluations took."""
        earlier = {"train/eval_seconds": self.eval_seconds}
        started = time.monotonic()
        returns = evaluate()
        self.eval_seconds += time.monotonic() - started
        return returns, earlier

    def finish(self, mean_return: float | None, returns: list[float] | None = None) -> int:
        """Returns the exit status."""
        has_no_time = not self.step and self.flags.total_timesteps != 0
        status = "failed" if has_no_time or mean_return is None else "finished"
        result = {
            "status": "interrupted" if self.signals else status,
            "failure": "NothingLearned" if has_no_time and not self.signals else None,
            "env_steps": self.step,
            "reached_target": self.flags.target_return if self.has_reached_target else None,
            "wall_seconds": self.seconds(),
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "eval_return_mean": mean_return,
            "eval_returns": returns or [],
        }
        write_json(self.folder / "result.json", result)
        return 128 + self.signals[0] if self.signals else int(status == "failed")
