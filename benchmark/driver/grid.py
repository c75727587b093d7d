"""Take every run of a plan to its end, however often that is interrupted."""

import contextlib
import dataclasses
import fcntl
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError, warn
from ..run_folder import Settings, differences, edited_modules, is_finished, read_json, record_path
from ..secrets import shareable
from .batches import in_batches, require_shareable
from .experiment import Experiment, Plan
from .planned_run import PlannedRun, make_runs
from .process import Machines
from .progress import format_seconds, surviving_the_reader
from .scheduling import Scheduler
from .upgrade import flags_to_go_on, under_its_stored_name
from .versions import Version, choose_versions, keep

# A run that is resumed keeps its own.
WITHOUT_FLAGS = ("legacy_spaces", "cells_as_categories", "spaces_version")


@dataclasses.dataclass(frozen=True)
class Options:
    out: Path
    dry_run: bool = False
    hang_timeout: float = 600
    seeds_per_process: int = 1


@dataclasses.dataclass(frozen=True)
class Settled:
    """An experiment, with the version of its script and the settings that it will run with."""

    experiment: Experiment
    version: Version
    settings: Settings


@contextlib.contextmanager
def claim(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".driver.lock").open("a")
    except OSError as error:
        raise UsageError(f"Cannot write to {out} ({error}). Give another --out.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(
                f"Another jitrl command is running in {out}. Stop it first."
            ) from error
        yield


def settle(plan: Plan, machines: Machines, out: Path, tries_tasks: bool) -> list[Settled]:
    experiments = [under_its_stored_name(out, each) for each in plan.experiments]
    versions = choose_versions(out, experiments)
    commands = [experiment.command(plan.seeds[0]) for experiment in experiments]
    todays_settings = machines.resolve_settings(commands, tries_tasks)
    settled = []
    for experiment, version, settings in zip(experiments, versions, todays_settings, strict=True):
        if version.is_upgrade and (earlier_flags := flags_to_go_on(out, experiment, settings)):
            version = dataclasses.replace(version, earlier_flags=earlier_flags)
            experiment = dataclasses.replace(experiment, flags=earlier_flags | experiment.flags)
            (settings,) = machines.resolve_settings([experiment.command(plan.seeds[0])])
        settled.append(Settled(experiment, version, settings))
    return settled


def require_same_settings(run: Path, stored: Settings, settings: Settings) -> None:
    changed = [name for name in differences(stored, settings) if name not in WITHOUT_FLAGS]
    if changed == ["env_sources"]:
        edited = ", ".join(edited_modules(stored["env_sources"], settings["env_sources"]))
        raise UsageError(
            f"{run} was run with another version of your module {edited}. Put that back, or "
            "give another --out."
        )
    if changed:
        had = shareable(stored)
        wanted = shareable(settings)
        listing = ", ".join(f"{name} {had[name]}, not {wanted[name]}" for name in changed)
        raise UsageError(
            f"{run} was run with {listing}. Give the same settings again, or another --out."
        )


def compare_with_earlier_runs(out: Path, settled: Settled, cores: int) -> None:
    """Refuse to add to runs that had other settings, and say if they had other cores."""
    experiment = settled.experiment
    other_cores = set()
    for path in sorted((out / experiment.folder).glob("*/config.json")):
        require_same_settings(path.parent, read_json(path).get("settings", {}), settled.settings)
        other_cores.add(read_json(record_path(path.parent)).get("cores", cores))
    if settled.settings.get("time_budget"):
        for earlier in sorted(other_cores - {cores}):
            warn(
                f"earlier runs of {experiment.name} on {experiment.env_id} had {earlier} cores "
                f"each, not {cores}. A report keeps them apart."
            )


def describe_plan(runs: list[PlannedRun], capacity: int, seeds_per_process: int) -> None:
    for run in runs:
        command = shlex.join([run.job.script.name, *run.job.arguments])
        print(f"{run.status:9}{run.job.folder}\n         {command}")
    waiting = [run for run in runs if run.status == "waiting"]
    slots = [0.0] * capacity  # the seconds that each is busy for
    for first, *_ in in_batches(waiting, seeds_per_process):
        slots[slots.index(min(slots))] += first.settings.get("time_budget") or 0
    summary = f"{len(waiting)} of {len(runs)} runs to do, {capacity * seeds_per_process} at a time."
    if any(slots):
        summary += f" Time budgets come to {format_seconds(max(slots))}, plus final evaluations."
    if untimed := sum(not run.settings.get("time_budget") for run in waiting):
        summary += f" {untimed} have only a step budget, so their time is not known."
    print(summary)


def plan_runs(plan: Plan, settled: list[Settled], options: Options) -> list[PlannedRun]:
    """Each starts from the grid's copy of its script."""
    experiments = []
    hashes = {}
    for each in settled:
        copy = each.version.path_in(options.out)
        experiments.append(dataclasses.replace(each.experiment, script=copy))
        hashes[copy] = each.version.sha256
    plan = dataclasses.replace(plan, experiments=experiments)
    runs = make_runs(plan, [each.settings for each in settled], options.out, options.hang_timeout)
    for run in runs:
        run.script_sha256 = hashes[run.job.script]
    return runs


def get_ready(run: PlannedRun, plan: Plan, machines: Machines) -> None:
    machines.take_over(run.job)
    if is_finished(run.job.folder):
        run.status = "finished"
        return
    run.mend()
    if plan.prepare:
        machines.prepare(plan.prepare, run.settings)


def conclude(runs: list[PlannedRun], out: Path) -> int:
    for run in runs:
        if run.status == "failed":
            print(f"failed: {run.title}, {run.ending}. Its log is {run.job.log}", file=sys.stderr)
    finished = sum(run.status == "finished" for run in runs)
    advice = "Repeat the command to continue."
    if finished == len(runs):
        advice = "Next: " + shlex.join(["jitrl", "report", str(out)])
    with surviving_the_reader():
        print(f"{finished} of {len(runs)} runs finished. {advice}", flush=True)
    return int(finished < len(runs))


def run_grid(plan: Plan, machines: Machines, options: Options) -> int:
    """Returns the exit status."""
    out = options.out
    settled = settle(plan, machines, out, tries_tasks=options.dry_run and not plan.prepare)
    if options.seeds_per_process > 1:
        for each in settled:
            require_shareable(each.experiment, each.settings)
    with contextlib.nullcontext() if options.dry_run else claim(out):
        for each in settled:
            compare_with_earlier_runs(out, each, machines.cores_for_each)
        runs = plan_runs(plan, settled, options)
        if options.dry_run:
            describe_plan(runs, machines.capacity, options.seeds_per_process)
            return 0
        for each in settled:
            keep(out, each.experiment, each.version)
        for run in runs:
            get_ready(run, plan, machines)
        stopped_by = Scheduler(runs, machines, options.seeds_per_process).work()
    status = conclude(runs, out)
    return 128 + stopped_by if stopped_by else status
