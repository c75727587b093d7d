"""How much of its budgets a run has spent, and how many iterations its next call may take."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .flags import Flags

LONGEST_CALL = 32  # iterations in one call of compiled code
# Signals and budgets are honoured between calls.
SECONDS_IN_A_CALL = 0.25
SECONDS_PLANNED_AHEAD = 0.6


@dataclasses.dataclass
class Progress:
    """The host's part of a checkpoint, since Python's integers do not overflow."""

    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None
    env_state: Any = None


def share_spent(flags: Flags, step: int, seconds: float, start: float = 0.0) -> float:
    """Of the step budget or of the time after `start`, whichever is further spent."""
    share = 0.0
    if flags.total_timesteps is not None:
        share = float(np.interp(step, (0, flags.total_timesteps), (0, 1)))
    if flags.time_budget is not None:
        share = max(share, float(np.interp(seconds, (start, flags.time_budget), (0, 1))))
    return share


class Clock:
    """Keeps a run's progress, and knows what is due."""

    def __init__(
        self,
        flags: Flags,
        progress: Progress,
        launch_time: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.flags = flags
        self.progress = progress
        self.now = now
        self.launch_time = launch_time
        self.time_zero = launch_time - progress.seconds  # Budgets add up over resumes.
        self.stride = 1  # steps in an iteration
        self.pace = 0.0  # seconds that the last iterations took, each
        self.start_up = 0.0  # seconds from the launch to the first step, where schedules begin
        self.last_tick = now()
        self.next_save = math.inf

    def begin(self, stride: int, compile_seconds: float) -> None:
        """The first call is about to be made."""
        self.stride = stride
        self.progress.compile_seconds += compile_seconds
        self.last_tick = self.now()
        self.start_up = self.last_tick - self.launch_time
        self.note_save()

    def elapsed(self) -> float:
        return self.now() - self.time_zero

    def spent(self) -> float:
        """The share of the budget that is spent now, to which the progress is brought up."""
        self.progress.seconds = self.elapsed()
        return share_spent(self.flags, self.progress.step, self.progress.seconds)

    def seconds_left(self) -> float:
        spent = self.spent()
        step = self.progress.step + self.stride
        after_one_more = share_spent(self.flags, step, self.progress.seconds + self.pace)
        return self.pace * (1 - spent) / (after_one_more - spent or 1)

    def has_just_passed(self, interval: int, step: int | None = None) -> bool:
        """Whether the iteration that ends at this step passed a multiple of the interval."""
        step = self.progress.step if step is None else step
        return interval > 0 and step % interval < self.stride

    def is_save_due(self) -> bool:
        return self.now() >= self.next_save

    def note_save(self) -> None:
        self.next_save = self.now() + self.flags.checkpoint_every_seconds

    def plan(self, ahead: int, one_at_a_time: bool) -> list[float]:
        """The `spent` of each iteration in the next call, while `ahead` are still under way.

        It ends where the host has something to do, and is empty if that is next.
        """
        now = self.now()
        shares: list[float] = []
        for index in range(ahead, ahead + LONGEST_CALL):
            step = self.progress.step + index * self.stride
            wait = index * self.pace
            share = share_spent(self.flags, step, now + wait - self.time_zero, self.start_up)
            must_pause = (
                one_at_a_time
                or self.has_just_passed(self.flags.eval_every_steps, step)
                or now + wait >= self.next_save
                or len(shares) * self.pace > SECONDS_IN_A_CALL
                or wait > SECONDS_PLANNED_AHEAD
            )
            if share >= 1 or (index > 0 and must_pause):
                break
            shares.append(share)
        return shares

    def time_call(self, iterations: int) -> None:
        """A call has returned. Its iterations are taken to have been equally long."""
        self.pace = (self.now() - self.last_tick) / iterations

    def tick(self) -> None:
        """Count one of them."""
        self.last_tick += self.pace
        self.progress.step += self.stride
        self.progress.seconds = self.last_tick - self.time_zero

    def leave_out(self, seconds: float) -> None:
        """Time that is the budget's, but that no iteration took."""
        self.last_tick += seconds
