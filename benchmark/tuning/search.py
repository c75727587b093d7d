"""Run a study's trials on the driver's machines, until its budget is spent."""

import contextlib
import dataclasses
import re
import shutil
import time
from collections.abc import Callable
from typing import NamedTuple

from ..driver.flag_values import to_arguments
from ..driver.planned_run import PlannedRun
from ..driver.process import Machines, Running
from ..driver.progress import surviving_the_reader
from ..driver.scheduling import SECONDS_BETWEEN_POLLS, caught_signals, start_batch
from ..errors import RunError
from ..run_folder import is_finished, read_json, read_metrics, share_of_budget
from .study import MILESTONES, Study, Trial

SECONDS_BETWEEN_LOOKS = 0.5
MOST_STARTS = 3  # of a run that signals from elsewhere keep ending
FULL_DISK = re.compile(rb"No space left on device|Disk quota exceeded|File too large")
SIGNALLED = re.compile(r"exit status (129|130|137|138|140|143)")  # HUP, INT, KILL, USR and TERM


@dataclasses.dataclass(frozen=True)
class Budget:
    trials: int | None
    seconds: float | None  # the time after which no new trial starts

    def allows_another(self, study: Study) -> bool:
        has_trials = self.trials is None or len(study.trials) < self.trials
        return has_trials and (self.seconds is None or study.seconds < self.seconds)


class TrialRun(NamedTuple):
    trial: Trial
    run: PlannedRun
    starts: int = 0  # before this one


def milestones_of(run: PlannedRun) -> list[float]:
    """The training return at each milestone that the run has passed."""
    reached: list[float] = []
    for row in read_metrics(run.job.folder):
        if "train/episode_return" in row:
            share = share_of_budget(row, run.settings)
            passed = sum(share >= milestone for milestone in MILESTONES)
            reached += [row["train/episode_return"]] * (passed - len(reached))
    return reached


def log_size(run: PlannedRun) -> int:
    return run.job.log.stat().st_size if run.job.log.exists() else 0


def has_met_full_disk(run: PlannedRun, log_start: int) -> bool:
    """That says nothing of its settings. With no room at all, it could not even say so."""
    with contextlib.suppress(OSError):
        has_no_room = shutil.disk_usage(run.job.log.parent).free < 2**20
        return has_no_room or bool(FULL_DISK.search(run.job.log.read_bytes()[log_start:]))
    return False


class Search:
    def __init__(
        self, study: Study, machines: Machines, runs_of: Callable[[Trial], list[PlannedRun]]
    ) -> None:
        self.study = study
        self.machines = machines
        self.runs_of = runs_of
        self.active: dict[int, tuple[TrialRun, Running, int]] = {}  # with where its log begins
        self.waiting: list[TrialRun] = []
        self.is_disk_full = False
        for trial in study.with_status("running"):
            self.enqueue(trial)

    def enqueue(self, trial: Trial) -> None:
        for run in self.runs_of(trial):
            self.machines.take_over(run.job)
            if is_finished(run.job.folder):
                self.note_finished(trial, run)
            else:
                self.waiting.append(TrialRun(trial, run))

    def end(self, trial: Trial, status: str, detail: str) -> None:
        trial.status = status
        self.study.save()
        flags = " ".join(to_arguments(self.study.flags(trial)))
        with surviving_the_reader():
            print(f"trial {trial.number} {status}, {detail}: {flags}", flush=True)

    def note_finished(self, trial: Trial, run: PlannedRun) -> None:
        trial.returns[run.env_id] = read_json(run.job.folder / "result.json")["eval_return_mean"]
        trial.milestones[run.env_id] = milestones_of(run)
        if len(trial.returns) == len(self.study.env_ids):
            returns = (f"{trial.returns[env_id]:.4g} on {env_id}" for env_id in self.study.env_ids)
            self.end(trial, "finished", ", ".join(returns))

    def conclude(self, ended: TrialRun, ending: str, log_start: int, is_stopping: bool) -> None:
        """A trial is lost only to what its settings may have caused."""
        trial, run, starts = ended
        status = run.status_after(ending, is_stopping or trial.status != "running")
        run.set_status(status, self.machines.cores_for_each, ending)
        if trial.status != "running" or (is_stopping and status != "finished"):
            return
        if status == "finished":
            self.note_finished(trial, run)
        elif has_met_full_disk(run, log_start):
            self.is_disk_full = True
        elif (run.mend() or SIGNALLED.fullmatch(ending)) and starts + 1 < MOST_STARTS:
            self.waiting.append(TrialRun(trial, run, starts + 1))
        else:
            self.end(trial, "failed", f"{ending}, see {run.job.log}")

    def watch(self, trial: Trial, run: PlannedRun) -> None:
        reached = milestones_of(run)
        if trial.status == "running" and len(reached) > len(trial.milestones.get(run.env_id, [])):
            trial.milestones[run.env_id] = reached
            if self.study.is_poor(trial, run.env_id):
                share = MILESTONES[len(reached) - 1]
                self.end(trial, "pruned", f"{reached[-1]:.4g} on {run.env_id} after {share:.0%}")

    def fill_slots(self, budget: Budget) -> None:
        for slot in sorted(set(range(self.machines.capacity)) - self.active.keys()):
            self.waiting = [each for each in self.waiting if each.trial.status == "running"]
            if not self.waiting and budget.allows_another(self.study):
                self.enqueue(self.study.ask())
            if self.waiting:
                begun = self.waiting.pop(0)
                log_start = log_size(begun.run)
                self.active[slot] = begun, start_batch([begun.run], self.machines, slot), log_start

    def poll(self, is_stopping: bool, is_look_due: bool) -> None:
        for slot, (each, process, log_start) in list(self.active.items()):
            if is_stopping or each.trial.status != "running":
                process.stop()
            if (ending := process.poll()) is not None:
                del self.active[slot]
                self.conclude(each, ending, log_start, is_stopping)
            elif is_look_due:
                self.watch(each.trial, each.run)

    def spend(self, budget: Budget) -> int | None:
        """Returns the signal that stopped the search, if one did."""
        time_zero = time.monotonic() - self.study.seconds
        next_look = 0.0
        with caught_signals() as signals:
            self.fill_slots(budget)
            while self.active:
                time.sleep(SECONDS_BETWEEN_POLLS)
                self.study.seconds = time.monotonic() - time_zero
                is_look_due = self.study.seconds > next_look
                if is_look_due:
                    next_look = self.study.seconds + SECONDS_BETWEEN_LOOKS
                    self.study.save()
                self.poll(bool(signals) or self.is_disk_full, is_look_due)
                if not signals and not self.is_disk_full:
                    self.fill_slots(budget)
        self.study.save()
        if self.is_disk_full:
            raise RunError("The disk is full. Make room, and repeat the command: no trial is lost.")
        return signals[0] if signals else None
