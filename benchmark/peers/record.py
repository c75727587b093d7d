"""The budget, metrics and result of a peer that trains on a JAX environment."""

import json
import resource
import signal
import time
from pathlib import Path

from ..run_folder import write_atomically
from .settings import Shared


class Record:
    def __init__(self, flags: Shared, folder: Path, launch_time: float) -> None:
        self.flags, self.folder, self.launch_time = flags, folder, launch_time
        self.step, self.signals = 0, list[int]()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self.signals.append(number))
        (folder / "metrics.jsonl").write_text("")

    def seconds(self) -> float:
        return time.monotonic() - self.launch_time

    def is_over(self) -> bool:
        budgets = [(self.step, self.flags.steps), (self.seconds(), self.flags.seconds)]
        return bool(self.signals) or any(used >= most for used, most in budgets if most is not None)

    def log(self, metrics: dict[str, float]) -> None:
        row = {"step": self.step, "time": round(self.seconds(), 3)}
        row |= {key: float(value) for key, value in metrics.items()}
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    def finish(self, mean_return: float) -> int:
        """Returns the exit status."""
        result = {
            "status": "interrupted" if self.signals else "finished",
            "env_steps": self.step,
            "wall_seconds": self.seconds(),
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "eval_return_mean": float(mean_return),
        }
        write_atomically(self.folder / "result.json", json.dumps(result, indent=2).encode())
        return 128 + self.signals[0] if self.signals else 0
