"""A study from its checks to its report: the search, then the best beside the defaults."""

import dataclasses
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import RunError, UsageError, require
from ..grid import Machines, Options, claim, make_runs, run_grid
from ..progress import PlannedRun
from ..report import write_report
from ..run_folder import Settings, write_atomically
from ..script.versions import choose_versions, identify, keep
from ..suite import Experiment, Flags, Plan
from ..tables import to_csv
from .search import Budget, Search
from .space import Space, extremes, fit_to
from .study import Study, Trial

FIRST_TRIAL_SEED = 1000  # Each trial has a seed of its own, so that no seed's luck is tuned for.


def varied(experiment: Experiment, name: str, flags: Flags) -> Experiment:
    return dataclasses.replace(experiment, name=name, flags=experiment.flags | flags)


def resolve(machines: Machines, experiments: list[Experiment], tries: bool) -> list[Settings]:
    return machines.resolve_settings([[str(e.script), *e.arguments(1)] for e in experiments], tries)


def check_space(machines: Machines, first: Experiment, space: Space) -> None:
    """A value that its flag never takes is a mistake. One that only clashes with another setting
    makes a trial that fails."""
    for name, each in space.items():
        require(name not in first.flags, f"{name} is both searched and fixed. Leave one out.")
        try:
            resolve(machines, [varied(first, "check", {name: v}) for v in extremes(each)], False)
        except UsageError as error:
            if "\nerror: " not in str(error):  # which is how a file's own checks begin
                raise


def as_suite(plan: Plan, flags: Flags) -> str:
    """The best settings alone. A list is wrapped, or it would be read as a sweep."""
    first = plan.experiments[0]
    table = {
        name: [value] if isinstance(value, list) else value
        for name, value in (first.flags | flags).items()
    }
    suite: dict[str, Any] = dict(algorithms=["tuned"], seeds=plan.seeds)
    suite["env_ids"] = [each.env_id for each in plan.experiments]
    return tomli_w.dumps(
        suite | {"algorithm": {"tuned": {"script": identify(first.script)} | table}}
    )


def tune(plan: Plan, space: Space, budget: Budget, machines: Machines, options: Options) -> int:
    """`plan` has the defaults on each environment, and the fresh seeds. Returns the exit status."""
    out, env_ids = options.out, [each.env_id for each in plan.experiments]
    settings = resolve(machines, plan.experiments, True)
    require(all(each.get("eval_episodes", 1) for each in settings), "A trial needs its evaluation.")
    space, first = fit_to(space, settings[0]), plan.experiments[0]
    check_space(machines, first, space)
    with claim(out):
        terms = dict(script=identify(first.script), flags=first.flags)
        study = Study(out / "study.json", space, env_ids, terms)
        trials = dataclasses.replace(options, out=out / "trials")
        # Every trial runs the version of the script that the first one had.
        (version,) = choose_versions(trials.out, [varied(first, "trial_0", {})])

        def runs_of(trial: Trial) -> list[PlannedRun]:
            flags, script = study.flags(trial), version.path_in(trials.out)
            experiments = [varied(e, f"trial_{trial.number}", flags) for e in plan.experiments]
            for experiment in experiments:
                keep(trials.out, experiment, version)
            experiments = [dataclasses.replace(each, script=script) for each in experiments]
            own = Plan(plan.name, experiments, [FIRST_TRIAL_SEED + trial.number], None)
            return make_runs(own, [each | flags for each in settings], trials)

        if stopped_by := Search(study, machines, runs_of).spend(budget):
            print("The study is saved. Repeat the command to continue.")
            return 128 + stopped_by
        scores = study.scores()
        rows = [
            dict(trial=each.number, status=each.status, score=scores.get(each.number))
            | study.flags(each)
            | each.returns
            for each in study.trials
        ]
        write_atomically(out / "trials.csv", to_csv(rows).encode())
        if not (best := study.best()):
            raise RunError(f"No trial finished. Their logs are in {trials.out}.")
        write_atomically(out / "best.toml", as_suite(plan, study.flags(best)).encode())
        print(f"Trial {best.number} is the best. It now meets the defaults on seeds {plan.seeds}.")
        script = first.script if first.script.read_bytes() == version.content else None
        return compare(
            plan,
            study.flags(best),
            script or version.path_in(trials.out),
            machines,
            options,
            best.number,
        )


def compare(
    plan: Plan, best: Flags, script: Path, machines: Machines, options: Options, number: int
) -> int:
    """The best trial's own score is flattered by its luck. Fresh seeds say what was gained."""
    folder = options.out / f"final_{number}"  # A study that is extended may find another best.
    experiments = [
        dataclasses.replace(varied(each, name, flags), script=script)
        for each in plan.experiments
        for name, flags in [("defaults", {}), ("tuned", best)]
    ]
    final = dataclasses.replace(plan, experiments=experiments)
    status = run_grid(final, machines, dataclasses.replace(options, out=folder))
    if status < 128:
        write_report([folder], options.out / "report", {})
        print(f"The best settings are a suite: jitrl run --suite {options.out / 'best.toml'}")
    return status
