"""A study from its checks to its report: the search, then the best beside the defaults."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

import tomli_w

from ..driver.batches import require_shareable
from ..driver.experiment import Experiment, Plan
from ..driver.flag_values import Flags
from ..driver.grid import Options, claim, run_grid
from ..driver.planned_run import PlannedRun, make_runs
from ..driver.process import Machines
from ..driver.versions import Version, choose_versions, keep
from ..errors import RunError, UsageError, require
from ..report.options import ReportOptions
from ..report.tables import to_csv
from ..report.writing import write_report
from ..run_folder import Settings, write_atomically
from ..script.module import identify
from ..secrets import shareable
from .search import Budget, Search
from .space import FIRST_TRIAL_SEED, Space, extremes
from .study import Study, Trial


def varied(experiment: Experiment, name: str, flags: Flags) -> Experiment:
    flags = experiment.flags | flags
    return dataclasses.replace(experiment, name=name, stored_name=name, flags=flags)


def check_space(machines: Machines, first: Experiment, space: Space) -> None:
    """A value that its flag never takes is a mistake. One that only clashes with another setting
    makes a trial that fails."""
    for name, dimension in space.items():
        require(name not in first.flags, f"{name} is both searched and fixed. Leave one out.")
        commands = [varied(first, "check", {name: each}).command() for each in extremes(dimension)]
        try:
            machines.resolve_settings(commands)
        except UsageError as error:
            _, _, message = str(error).partition("\nerror: ")  # as a file's own checks begin
            if not message or ": expected " in message or message.startswith("There is no flag"):
                raise


def as_toml_value(value: Any) -> Any:
    """A list is wrapped, or it would be read as a sweep. TOML has no null, and JSON does."""
    if isinstance(value, dict):
        return json.dumps(value)
    return [value] if isinstance(value, list) else value


def as_suite(plan: Plan, flags: Flags) -> str:
    """The best settings alone."""
    first = plan.experiments[0]
    table = {name: as_toml_value(value) for name, value in (first.flags | flags).items()}
    suite = {
        "algorithms": ["tuned"],
        "seeds": plan.seeds,
        "env_ids": [each.env_id for each in plan.experiments],
        "algorithm": {"tuned": {"script": identify(first.script)} | table},
    }
    return tomli_w.dumps(suite)


def trials_csv(study: Study) -> str:
    scores = study.scores()
    rows = []
    for trial in study.trials:
        row = {"trial": trial.number, "status": trial.status, "score": scores.get(trial.number)}
        rows.append(row | shareable(study.flags(trial)) | trial.returns)
    return to_csv(rows)


@dataclasses.dataclass(frozen=True)
class TrialPlanner:
    """Every trial runs the version of the script that the command began with."""

    plan: Plan
    settings: list[Settings]  # the defaults, on each environment
    study: Study
    version: Version
    options: Options

    def runs_of(self, trial: Trial) -> list[PlannedRun]:
        out = self.options.out / "trials"
        flags = self.study.flags(trial)
        experiments = []
        for defaults in self.plan.experiments:
            experiment = varied(defaults, f"trial_{trial.number}", flags)
            keep(out, experiment, self.version)
            experiments.append(dataclasses.replace(experiment, script=self.version.path_in(out)))
        plan = Plan(self.plan.name, experiments, [FIRST_TRIAL_SEED + trial.number], None)
        settings = [each | flags for each in self.settings]
        return make_runs(plan, settings, out, self.options.hang_timeout)


def compare(
    plan: Plan, study: Study, best: Trial, script: Path, machines: Machines, options: Options
) -> int:
    """The best trial's own score is flattered by its luck. Fresh seeds say what was gained."""
    folder = options.out / f"final_{best.number}"  # A study that is extended may find another best.
    experiments = [
        dataclasses.replace(varied(each, name, flags), script=script)
        for each in plan.experiments
        for name, flags in [("defaults", {}), ("tuned", study.flags(best))]
    ]
    final = dataclasses.replace(plan, experiments=experiments)
    status = run_grid(final, machines, dataclasses.replace(options, out=folder))
    if status < 128:
        write_report([folder], options.out / "report", ReportOptions())
        command = shlex.join(["jitrl", "run", "--suite", str(options.out / "best.toml")])
        print(f"The best settings are a suite: {command}")
    return status


def tune(plan: Plan, space: Space, budget: Budget, machines: Machines, options: Options) -> int:
    """`plan` has the defaults on each environment, and the fresh seeds. Returns the exit status."""
    out = options.out
    first = plan.experiments[0]
    settings = machines.resolve_settings([each.command() for each in plan.experiments], True)
    require(all(each.get("eval_episodes", 1) for each in settings), "A trial needs its evaluation.")
    if options.seeds_per_process > 1:
        for experiment, resolved in zip(plan.experiments, settings, strict=True):
            require_shareable(experiment, resolved)
    check_space(machines, first, space)
    with claim(out):
        terms = {
            "script": identify(first.script),
            "flags": first.flags,
            "environment's code": [each.get("env_sources") for each in settings],
        }
        study = Study(out / "study.json", space, [each.env_id for each in plan.experiments], terms)
        (version,) = choose_versions(out / "trials", [varied(first, "trial_0", {})])
        planner = TrialPlanner(plan, settings, study, version, options)
        if stopped_by := Search(study, machines, planner.runs_of).spend(budget):
            print("The study is saved. Repeat the command to continue.")
            return 128 + stopped_by

        write_atomically(out / "trials.csv", trials_csv(study).encode())
        best = study.best()
        if not best:
            raise RunError(f"No trial finished. Their logs are in {out / 'trials'}.")
        write_atomically(out / "best.toml", as_suite(plan, study.flags(best)).encode())
        print(
            f"Trial {best.number} is the best. Running it and the defaults on seeds {plan.seeds}."
        )
        is_unedited = first.script.read_bytes() == version.content
        script = first.script if is_unedited else version.path_in(out / "trials")
        return compare(plan, study, best, script, machines, options)
