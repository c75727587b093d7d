"""The host's side of one seed: it checks each call's results, logs, evaluates and saves."""

from __future__ import annotations

import contextlib
import operator
import resource
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .checkpoints import Checkpointer, arrays_by_path
from .clock import Clock, share_spent
from .episodes import announce_evaluation, average_reports
from .errors import RunError, UsageError, require
from .evaluation import evaluate
from .faults import EnvironmentFailed, EnvironmentMisused
from .files import Record
from .flags import is_scored_elsewhere
from .logger import MetricsLogger
from .process import STOP_REQUEST, say
from .program import CallResult, IterationSummary, Program
from .run_folder import RunFolder
from .vocabulary import Metrics

RowCallback = Callable[[Record], object]  # It gets each row of metrics, and False ends the run.


class Diverged(RunError):
    """The learner has stopped being finite, and must not be saved."""


class NothingLearned(RunError):
    """The time was up before the first update."""


class StartingPoint(NamedTuple):
    learner: Any
    replay: Any
    env_seed: int


def random_like(array: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    if array.dtype == np.uint8:
        return random.integers(256, size=array.shape, dtype=np.uint8)
    return random.standard_normal(array.shape, "float32")


def exit_status_for(error: BaseException | None) -> int:
    if error is None:
        return STOP_REQUEST.exit_status
    return 2 if isinstance(error, UsageError) else 1


class TrainingRun:
    def __init__(
        self,
        program: Program,
        folder: RunFolder,
        clock: Clock,
        logger: MetricsLogger,
        start: StartingPoint,
    ) -> None:
        self.program = program
        self.env = program.env
        self.folder = folder
        self.clock = clock
        self.flags = clock.flags
        self.progress = clock.progress
        self.logger = logger
        self.checkpointer = Checkpointer(folder, self.flags.keep_checkpoints)

        self.learner = program.on_one_device(start.learner)
        self.env_seed = start.env_seed
        replay = start.replay
        self.fetch_replay: Callable[[], Any] = lambda: replay  # Whoever holds it next sets this.
        self.observations = jax.tree.map(random_like, self.env.zeros((16,)))

        self.first_step = self.progress.step
        self.saved_step = self.progress.step if folder.checkpoints() else None
        self.logged_step = self.progress.step
        self.unlogged_seconds = 0.0
        self.summary: IterationSummary | None = None  # of the last iteration
        self.learning: Metrics = {}  # of the last iteration that updated the learner
        self.counted: set[str] = set()  # for `average_reports`
        # What training's task reports says nothing of another's, which may have no successes.
        self.counted_in_evaluation = set() if is_scored_elsewhere(self.flags) else self.counted
        self.broken_endings = int(logger.last_row.get("train/non_finite_endings", 0))
        self.final_episodes: list[Metrics] = []
        self.final_metrics: Metrics = {}
        self.status = "failed"
        self.error: Exception | None = None
        self.callback: RowCallback | None = None
        self.called_back_step = self.progress.step
        self.is_ended_by_callback = False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure in here is this seed's alone. It is kept in `error`."""
        try:
            try:
                yield
            except (EnvironmentFailed, EnvironmentMisused):
                self.save_after_fault()
                raise
        except (UsageError, RunError, OSError) as error:
            self.error = error

    def plan(self, ahead: int) -> list[float]:
        if STOP_REQUEST.is_made:
            return []
        is_warming_up = not self.learning  # Its pace says nothing of the pace to come.
        needs_host = self.env.source.steps_in_python or self.callback is not None
        return self.clock.plan(ahead, one_at_a_time=is_warming_up or needs_host)

    def check(self, summary: IterationSummary, learner: Any, step: int) -> None:
        when = f"between steps {step} and {step + self.clock.stride}"
        self.env.check(summary.magnitudes, when)
        if not summary.is_finite:
            arrays = arrays_by_path(learner._asdict())
            names = (name for name, array in arrays.items() if not np.isfinite(array).all())
            raise Diverged(f"{next(names, 'It')} diverged {when}. Try a lower --learning-rate.")
        if summary.goal_mismatch:
            with self.env.blaming(when):
                summary.goal_mismatch.check()
        require(
            not summary.devices_disagree,
            f"The devices came to different agents {when}. All that changes the agent must go "
            "through env.mean_over_devices. Mend that, or give --devices 1.",
        )

    def take(self, result: CallResult, count: int) -> None:
        """Accept a call's iterations, if all of them were sound."""
        fetched = jax.device_get(result.summaries)
        summaries = [jax.tree.map(operator.itemgetter(index), fetched) for index in range(count)]
        for index, summary in enumerate(summaries):
            self.check(summary, result.learner, self.progress.step + index * self.clock.stride)
        self.learner = result.learner
        self.observations = result.observations

        self.clock.time_call(count)
        for summary in summaries:
            self.clock.tick()
            self.unlogged_seconds += self.clock.pace
            self.summary = summary
            self.broken_endings += int(summary.broken_endings)
            if summary.metrics.pop("updated", True):
                spent = share_spent(self.flags, self.progress.step, self.progress.seconds)
                self.learning = summary.metrics | {"train/budget_spent": spent}
            if self.clock.has_just_passed(self.flags.log_every_steps):
                self.log()

    def log(self) -> None:
        """A row for the steps since the last one, if there were any."""
        steps = self.progress.step - self.logged_step
        if not steps or self.summary is None:
            return
        row = average_reports(self.summary.recent, "train", self.counted)
        row["train/steps_per_second"] = steps / self.unlogged_seconds
        row["train/mean_reward"] = self.summary.mean_reward
        row["train/window"] = np.sum(self.summary.recent["length"] > 0)
        if self.broken_endings:
            row["train/non_finite_endings"] = self.broken_endings
        self.logger.log(self.progress, self.learning | row)
        self.logged_step = self.progress.step
        self.unlogged_seconds = 0.0

    def call_back(self) -> None:
        """Once for each row, when any evaluation is in it."""
        row = self.logger.last_row
        if self.callback and row.get("step", 0) > self.called_back_step:
            self.called_back_step = row["step"]
            answer = self.callback(dict(row))
            self.is_ended_by_callback = answer is False or answer is np.False_

    def checkpoint_tree(self) -> Record:
        """By the probe, another file is known to play the same policy."""
        actions = self.program.policy(self.learner.agent, self.observations)
        probe = {"observations": self.observations, "actions": actions}
        return self.learner._asdict() | {"probe": probe}

    def save(self) -> None:
        if self.saved_step != self.progress.step:
            with self.env.blaming("during a save"):
                self.progress.env_state = self.env.source.save_state()
            self.checkpointer.save(self.checkpoint_tree(), self.fetch_replay(), self.progress)
            self.saved_step = self.progress.step
        self.clock.note_save()

    def save_after_fault(self) -> None:
        """The buffer has the faulty steps in it, unless the source could mark them as not valid."""
        if self.progress.step > (self.saved_step or 0):
            replay = self.fetch_replay() if self.env.source.steps_in_python else None
            self.checkpointer.save(self.checkpoint_tree(), replay, self.progress)
            self.saved_step = self.progress.step

    def evaluate(self) -> tuple[list[Metrics], Metrics]:
        """The episodes and their metrics, or nothing if a signal came."""
        started = time.monotonic()
        step = self.progress.step
        video = self.folder.path.resolve() / "videos" / f"step_{step}.mp4"
        env = self.program.evaluation_env(self.flags)
        episodes = evaluate(self.flags, self.learner.agent, video, env)
        metrics = {}
        if episodes:
            metrics = announce_evaluation(episodes, step, self.counted_in_evaluation)
            self.logger.log(self.progress, metrics, video if self.flags.capture_video else None)
            score = metrics["eval/return"]
            self.checkpointer.save_if_best(self.checkpoint_tree(), self.progress, score)
        self.progress.eval_seconds += time.monotonic() - started
        return episodes, metrics

    def is_evaluation_due(self) -> bool:
        is_wanted = self.flags.eval_episodes > 0
        return is_wanted and self.clock.has_just_passed(self.flags.eval_every_steps)

    def require_learning(self) -> None:
        """An untrained policy's score is no result of a time budget."""
        is_out_of_time = self.clock.spent() >= 1 > share_spent(self.flags, self.progress.step, 0)
        if is_out_of_time and self.first_step == 0 and not self.learning:
            raise NothingLearned(
                f"The --time-budget of {self.flags.time_budget:g} s was over before the first "
                f"update: starting took {self.clock.start_up or self.clock.elapsed():.0f} s, and "
                f"{self.progress.step:,} steps were taken. Give it more time."
            )

    def stop_training(self) -> None:
        self.log()
        self.require_learning()
        self.save()

    def finish(self) -> None:
        """After the last step: save, and score the final policy unless a signal has come."""
        self.stop_training()
        self.checkpointer.wait()
        if self.flags.eval_episodes and not STOP_REQUEST.is_made:
            self.final_episodes, self.final_metrics = self.evaluate()
        if self.final_episodes or not STOP_REQUEST.is_made:
            self.status = "finished"
            if not self.is_ended_by_callback:
                self.call_back()
        else:
            self.status = "interrupted"
            folder = shlex.quote(self.folder.name)
            say(f"Saved at step {self.progress.step:,}. Continue with --resume {folder}")

    def result(self) -> Record:
        returns = [episode["return"] for episode in self.final_episodes]
        failure = type(self.error).__name__ if self.error else None
        device_memory = jax.devices()[0].memory_stats() or {}
        return {
            "status": self.status,
            "failure": failure,
            "ended_by_callback": self.is_ended_by_callback and self.clock.spent() < 1,
            "env_steps": self.progress.step,
            "wall_seconds": self.clock.elapsed(),
            "compile_seconds": self.progress.compile_seconds,
            "eval_seconds": self.progress.eval_seconds,
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "peak_device_bytes": device_memory.get("peak_bytes_in_use"),
            "non_finite_endings": self.broken_endings,
            "eval_cut_episodes": self.final_metrics.get("eval/cut_episodes", 0),
            "eval_returns": returns,
            "eval_return_mean": float(np.mean(returns)) if returns else None,
        }

    def close(self) -> None:
        """However the run ended, its result says how."""
        self.checkpointer.close()
        with self.guarded():
            self.folder.write_json("result.json", self.result())
        statuses = {"finished": 0, "interrupted": STOP_REQUEST.exit_status}
        self.logger.close(statuses.get(self.status, exit_status_for(self.error) or 1))
