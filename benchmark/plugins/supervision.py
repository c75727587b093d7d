"""What the plug-ins do around a run's iterations: checks, callbacks, and saving at a fault."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..errors import require, warn_on_error
from ..files import Record
from ..run_folder import read_metrics
from .flags import HIDES_A_METRIC
from .iteration import join_replay, split_replay
from .steps import BROKEN_NOTE, LARGEST_VALUE

RowCallback = Callable[[Record], object]  # It gets each row of metrics, and False ends the run.


def has_sound_values(replay: Any) -> bool:
    return all(
        not rows.is_deleted() and max(-float(rows.min()), float(rows.max())) < LARGEST_VALUE
        for rows in jax.tree.leaves(replay)
        if rows.size
    )


def is_false(answer: object) -> bool:
    """Recognise Python's, NumPy's or JAX's false. A callback that returns None or 0 goes on."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.dtype(bool)
    return is_boolean and not answer


class Supervisor:
    """Accompanies one of a file's `Run` objects, from `on_open` to `on_close`."""

    def __init__(self, run: Any, callback: RowCallback | None) -> None:
        self.run = run
        self.callback = callback
        self.called_back_step = run.counters.step
        self.learners: dict[int, Any] = {}  # before and after the last call, by their steps
        self.replay: Any = None  # after the last call
        self.first_observation: Any = None
        self.observation_has_varied = False
        rows = [row for row in read_metrics(run.folder) if row["step"] <= run.counters.step]
        self.non_finite_endings = int(rows[-1].get("train/non_finite_endings", 0)) if rows else 0

    def before_call(self, learner: Any) -> None:
        """Note the last sound learner, which the caller must keep from being donated."""
        self.learners = {self.run.counters.step: learner}

    def after_call(self, learner: Any, summaries: list[Any], end_time: float | None = None) -> Any:
        """Check all of a call's iterations, and record all but the last, which is returned."""
        run = self.run
        pace = ((end_time or time.monotonic()) - run.last_tick) / len(summaries)
        learner, self.replay = split_replay(learner)
        step = run.counters.step
        for summary in summaries:
            run.check(learner, summary, step)
            step += int(summary.steps)
        require(
            not summaries[-1].findings.get("devices_disagree"),
            f"The devices' agents came to differ before step {step}. All that changes the agent "
            "must go through env.mean_over_devices. Fix that, or give --devices 1.",
        )
        self.learners[step] = learner

        if not self.observation_has_varied:
            self.compare_observations(summaries[-1].observations)
        for summary in summaries:
            self.complete_metrics(summary)
        for summary in summaries[:-1]:
            run.count(summary, end_time=run.last_tick + pace)
        return summaries[-1]

    def compare_observations(self, sample: Any) -> None:
        leaves = jax.tree.leaves(sample)
        self.first_observation = self.first_observation or [leaf[0] for leaf in leaves]
        pairs = zip(leaves, self.first_observation, strict=True)
        self.observation_has_varied = any((leaf != first).any() for leaf, first in pairs)

    def complete_metrics(self, summary: Any) -> None:
        flags = self.run.flags
        for key in flags.log_info:
            if f"train/{key}" in summary.metrics:  # An earlier release let the info value win.
                require(flags.resume, f"--log-info {key} {HIDES_A_METRIC}")
                del summary.metrics[f"train/{key}"]
        if BROKEN_NOTE in summary.findings:
            self.non_finite_endings += int(summary.findings[BROKEN_NOTE].sum())
        if self.non_finite_endings:
            summary.metrics["train/non_finite_endings"] = self.non_finite_endings

    def on_row(self, row: Record) -> None:
        """Call back once for each row, when any evaluation that belongs in it is there."""
        run = self.run
        if not self.callback or run.ended_early or row["step"] <= self.called_back_step:
            return
        if "eval/return" not in row and run.flags.eval_episodes:
            is_last = run.fraction_at(row["step"], run.counters.seconds) >= 1
            if is_last or run.is_evaluation_due():
                return
        self.called_back_step = row["step"]
        run.ended_early = is_false(self.callback(row)) and run.fraction_used() < 1

    def save_after_error(self) -> None:
        """Save the last sound learner. Its replay buffer is saved unless a bad value entered it."""
        run = self.run
        learner = self.learners.get(run.counters.step)
        if learner is not None and run.counters.step > run.first_step:
            replay = self.replay if has_sound_values(self.replay) else None
            with warn_on_error("Saving after the error"):
                run.save(join_replay(learner, replay))

    def on_close(self, error: BaseException | None) -> None:
        run = self.run
        if error and not run.result["failure"] and not isinstance(error, OSError):
            # With a failure on record, `on_save` does not call the environment.
            run.result["failure"] = type(error).__name__
            self.save_after_error()
        device_memory = jax.devices()[0].memory_stats() or {}
        run.result.setdefault("eval_cut_episodes", 0)
        run.result |= {
            "ended_by_callback": run.ended_early,
            "non_finite_endings": self.non_finite_endings,
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "peak_device_bytes": device_memory.get("peak_bytes_in_use"),
        }
