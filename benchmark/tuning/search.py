"""Run a study's trials on the driver's machines, until its budget is spent."""

import dataclasses
import time
from collections.abc import Callable

from ..grid import Machines, Running, caught_signals, set_status, start_batch
from ..process import wait_for_earlier_process
from ..progress import PlannedRun, surviving_the_reader
from ..run_folder import is_finished, read_json, read_metrics
from ..suite import to_arguments
from .study import MILESTONES, Study, Trial


@dataclasses.dataclass(frozen=True)
class Budget:
    trials: int | None
    seconds: float | None  # after which no trial begins

    def allows_another(self, study: Study) -> bool:
        has_trials = self.trials is None or len(study.trials) < self.trials
        return has_trials and (self.seconds is None or study.seconds < self.seconds)


def milestones_of(run: PlannedRun) -> list[float]:
    """The training return at each milestone that the run has passed."""
    budgets = [("step", "total_timesteps"), ("time", "time_budget")]
    budgets = [(used, key) for used, key in budgets if run.settings.get(key)]
    reached: list[float] = []
    for row in (row for row in read_metrics(run.job.folder) if "train/episode_return" in row):
        share = max((row[used] / run.settings[key] for used, key in budgets), default=0)
        passed = sum(share >= milestone for milestone in MILESTONES)
        reached += [row["train/episode_return"]] * (passed - len(reached))
    return reached


class Search:
    def __init__(
        self, study: Study, machines: Machines, runs_of: Callable[[Trial], list[PlannedRun]]
    ) -> None:
        self.study, self.machines, self.runs_of = study, machines, runs_of
        self.active: dict[int, tuple[Trial, PlannedRun, Running]] = {}
        self.waiting: list[tuple[Trial, PlannedRun]] = []
        for trial in (trial for trial in study.trials if trial.status == "running"):
            self.enqueue(trial)

    def enqueue(self, trial: Trial) -> None:
        for run in self.runs_of(trial):
            wait_for_earlier_process(run.job)
            if is_finished(run.job.folder):
                self.conclude(trial, run, "exit status 0")
            else:
                self.waiting.append((trial, run))

    def end(self, trial: Trial, status: str, detail: str) -> None:
        trial.status = status
        self.study.save()
        flags = " ".join(to_arguments(self.study.flags(trial)))
        with surviving_the_reader():
            print(f"trial {trial.number} {status}, {detail}: {flags}", flush=True)

    def conclude(self, trial: Trial, run: PlannedRun, ending: str, stopping: bool = False) -> None:
        score = read_json(run.job.folder / "result.json").get("eval_return_mean")
        was_stopped = stopping or trial.status != "running"
        status = (
            "finished"
            if is_finished(run.job.folder)
            else "interrupted"
            if was_stopped
            else "failed"
        )
        set_status(run, status, self.machines.cores_for_each, ending)
        if trial.status == "running" and status == "failed":
            self.end(trial, "failed", f"{ending}, see {run.job.log}")
        elif trial.status == "running" and status == "finished":
            trial.returns[run.env_id], trial.milestones[run.env_id] = score, milestones_of(run)  # type: ignore[assignment]
            if len(trial.returns) == len(self.study.env_ids):
                returns = (f"{trial.returns[key]:.4g} on {key}" for key in self.study.env_ids)
                self.end(trial, "finished", ", ".join(returns))

    def watch(self, trial: Trial, run: PlannedRun) -> None:
        reached = milestones_of(run)
        if trial.status == "running" and len(reached) > len(trial.milestones.get(run.env_id, [])):
            trial.milestones[run.env_id] = reached
            if self.study.is_poor(trial, run.env_id):
                share = MILESTONES[len(reached) - 1]
                self.end(trial, "pruned", f"{reached[-1]:.4g} on {run.env_id} after {share:.0%}")

    def fill(self, budget: Budget) -> None:
        for slot in sorted(set(range(self.machines.capacity)) - self.active.keys()):
            self.waiting = [each for each in self.waiting if each[0].status == "running"]
            if not self.waiting and budget.allows_another(self.study):
                self.enqueue(self.study.ask())
            if self.waiting:
                trial, run = self.waiting.pop(0)
                self.active[slot] = trial, run, start_batch([run], self.machines, slot)

    def spend(self, budget: Budget) -> int | None:
        """Returns the signal that stopped the search, if one did."""
        time_zero, watched = time.monotonic() - self.study.seconds, 0.0
        with caught_signals() as signals:
            self.fill(budget)
            while self.active:
                time.sleep(0.1)
                self.study.seconds = time.monotonic() - time_zero
                if is_due := self.study.seconds > watched + 0.5:
                    watched = self.study.seconds
                    self.study.save()
                for slot, (trial, run, running) in list(self.active.items()):
                    if signals or trial.status != "running":
                        running.stop()
                    if (ending := running.poll()) is not None:
                        self.conclude(trial, run, ending, bool(signals))
                        del self.active[slot]
                    elif is_due:
                        self.watch(trial, run)
                if not signals:
                    self.fill(budget)
        self.study.save()
        return signals[0] if signals else None
