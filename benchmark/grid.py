"""`jitrl run`: take every run of a plan to its end, however often that is interrupted."""

import contextlib
import dataclasses
import fcntl
import json
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from .errors import UsageError, warn
from .process import Job, wait_for_earlier_process
from .progress import Display, PlannedRun, format_seconds, surviving_the_reader
from .run_folder import Settings, differences, is_finished, read_json, record_path, write_atomically
from .script.upgrade import flags_to_go_on
from .script.versions import Version, choose_versions, keep
from .seeds.batches import in_batches, job_for, require_shareable
from .suite import Experiment, Plan


class Running(Protocol):
    def poll(self) -> str | None: ...
    def stop(self) -> None: ...


class Machines(Protocol):
    """Where runs go: this machine, or a Ray cluster."""

    capacity: int
    cores_for_each: int

    def resolve_settings(
        self, commands: list[list[str]], tries_tasks: bool = False
    ) -> list[Settings]: ...
    def prepare(self, name: str, settings: Settings) -> None: ...
    def start(self, job: Job, slot: int) -> Running: ...


@dataclasses.dataclass(frozen=True)
class Options:
    out: Path
    dry_run: bool
    hang_timeout: float
    seeds_per_process: int = 1


@contextlib.contextmanager
def claim(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".driver.lock").open("w")
    except OSError as error:
        raise UsageError(f"Cannot write to {out} ({error}). Give another --out.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another driver is at work in {out}. Stop it first.") from error
        yield


def compare_with_earlier_runs(
    out: Path, experiment: Experiment, settings: Settings, cores: int
) -> None:
    """Refuse to add to runs that had other settings, and say what else has changed."""
    changes = set()
    for path in sorted((out / experiment.folder).glob("*/config.json")):
        stored = read_json(path).get("settings", {})
        if changed := differences(stored, settings):
            listing = ", ".join(f"{key} {stored[key]}, not {settings[key]}" for key in changed)
            remedy = "Give the same settings again, or another --out."
            raise UsageError(f"{path.parent} was run with {listing}. {remedy}")
        earlier_cores = read_json(record_path(path.parent)).get("cores", cores)
        if settings.get("time_budget") and earlier_cores != cores:
            changes.add(f"{earlier_cores} cores each, not {cores}")
    for change in sorted(changes):
        warn(f"earlier runs of {experiment.name} on {experiment.env_id} had {change}.")


def make_runs(plan: Plan, settings: list[Settings], options: Options) -> list[PlannedRun]:
    """Seed by seed, so that an unfinished grid already compares everything."""
    runs = []
    for seed in plan.seeds:
        for experiment, resolved in zip(plan.experiments, settings, strict=True):
            # W&B allows 128 characters in a group's name, and 64 in a tag.
            tags = [plan.name, experiment.script.stem, experiment.env_id]
            variables = {
                "WANDB_RUN_GROUP": f"{plan.name} {experiment.name} {experiment.env_id}"[:128],
                "WANDB_TAGS": ",".join(tag.replace(",", " ")[:64] for tag in tags),
            }
            folder = options.out / experiment.folder / f"seed_{seed}"
            arguments = experiment.arguments(seed)
            job = Job(experiment.script, arguments, folder, variables, options.hang_timeout)
            status = "finished" if is_finished(folder) else "waiting"
            runs.append(PlannedRun(experiment.name, experiment.env_id, seed, resolved, job, status))
    return runs


def describe_plan(runs: list[PlannedRun], capacity: int, seeds_per_process: int = 1) -> None:
    for run in runs:
        command = shlex.join([run.job.script.name, *run.job.arguments])
        print(f"{run.status:9}{run.job.folder}\n         {command}")
    waiting = [run for run in runs if run.status == "waiting"]
    leaders = [batch[0] for batch in in_batches(waiting, seeds_per_process)]
    budgets = [run.settings["time_budget"] for run in leaders if run.settings.get("time_budget")]
    slots = [0.0] * capacity
    for budget in budgets:
        slots[slots.index(min(slots))] += budget
    summary = f"{len(waiting)} of {len(runs)} runs to do, {capacity * seeds_per_process} at a time."
    if budgets:
        summary += f" Time budgets come to {format_seconds(max(slots))}, plus final evaluations."
    if untimed := sum(not run.settings.get("time_budget") for run in waiting):
        summary += f" {untimed} have only a step budget, so their time is not known."
    print(summary)


def set_status(run: PlannedRun, status: str, cores: int, ending: str = "") -> None:
    run.status, run.ending = status, ending
    record = dict(name=run.name, env_id=run.env_id, seed=run.seed, status=status, ending=ending)
    record |= dict(cores=cores, settings=run.settings, script_sha256=run.script_sha256)
    write_atomically(record_path(run.job.folder), json.dumps(record, indent=2).encode())


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    handlers = [signal.signal(n, lambda number, _: caught.append(number)) for n in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)


def start_batch(batch: list[PlannedRun], machines: Machines, slot: int) -> Running:
    for run in batch:
        (run.job.folder / "result.json").unlink(missing_ok=True)
        set_status(run, "running", machines.cores_for_each)
    return machines.start(job_for(batch), slot)


def work_through(
    runs: list[PlannedRun], machines: Machines, seeds_per_process: int = 1
) -> int | None:
    """Returns the signal that stopped the work, if one did."""
    unfinished, cores = [run for run in runs if run.status == "waiting"], machines.cores_for_each
    for run in unfinished:
        set_status(run, "waiting", cores)
    waiting = in_batches(unfinished, seeds_per_process)
    active: dict[int, tuple[list[PlannedRun], Running]] = {}
    with caught_signals() as signals, Display(runs) as display:
        while active or (waiting and not signals):
            for slot in range(machines.capacity):
                if slot not in active and waiting and not signals:
                    active[slot] = (batch := waiting.pop(0)), start_batch(batch, machines, slot)
                    for run in batch:
                        display.announce(run)
            time.sleep(0.1)
            if display.reader_gone.is_set() and not signals:
                signals.append(signal.SIGPIPE)
            for slot, (_, running) in list(active.items()):
                if signals:
                    running.stop()
                if (ending := running.poll()) is not None:
                    for run in active.pop(slot)[0]:
                        otherwise = "interrupted" if signals else "failed"
                        status = "finished" if is_finished(run.job.folder) else otherwise
                        set_status(run, status, cores, ending)
                        display.announce(run)
            display.refresh()
    return signals[0] if signals else None


def in_version(experiment: Experiment, version: Version, script: Path) -> Experiment:
    flags = version.earlier_flags | experiment.flags
    return dataclasses.replace(experiment, script=script, flags=flags)


def settle(
    plan: Plan, machines: Machines, out: Path, tries_tasks: bool = False
) -> tuple[list[Version], list[Settings]]:
    """The version of the script, and the settings, that each experiment will run with."""

    def resolve(versions: list[Version]) -> list[Settings]:
        commands = []
        for experiment, version in zip(plan.experiments, versions, strict=True):
            script = kept if (kept := version.path_in(out)).exists() else experiment.script
            arguments = in_version(experiment, version, script).arguments(plan.seeds[0])
            commands.append([str(script), *arguments])
        return machines.resolve_settings(commands, tries_tasks)

    versions = choose_versions(out, plan.experiments)
    settings = resolve(versions)
    upgraded = [
        dataclasses.replace(version, earlier_flags=flags)
        if (flags := flags_to_go_on(out, experiment, resolved))
        else version
        for experiment, version, resolved in zip(plan.experiments, versions, settings, strict=True)
    ]
    return upgraded, settings if upgraded == versions else resolve(upgraded)


def run_grid(plan: Plan, machines: Machines, options: Options) -> int:
    """Returns the exit status."""
    out = options.out
    versions, settings = settle(plan, machines, out, options.dry_run and not plan.prepare)
    if options.seeds_per_process > 1:
        for experiment, resolved, version in zip(plan.experiments, settings, versions, strict=True):
            require_shareable(experiment, resolved, version.content)
    with contextlib.nullcontext() if options.dry_run else claim(out):
        for experiment, resolved in zip(plan.experiments, settings, strict=True):
            compare_with_earlier_runs(out, experiment, resolved, machines.cores_for_each)
        pairs = list(zip(plan.experiments, versions, strict=True))
        experiments = [in_version(each, version, version.path_in(out)) for each, version in pairs]
        runs = make_runs(dataclasses.replace(plan, experiments=experiments), settings, options)
        if options.dry_run:
            describe_plan(runs, machines.capacity, options.seeds_per_process)
            return 0
        for experiment, version in pairs:
            keep(out, experiment, version)
        hashes = {version.path_in(out): version.sha256 for version in versions}
        for run in runs:
            run.script_sha256 = hashes[run.job.script]
            wait_for_earlier_process(run.job)
            if is_finished(run.job.folder):
                run.status = "finished"
            elif plan.prepare:
                machines.prepare(plan.prepare, run.settings)
        stopped_by = work_through(runs, machines, options.seeds_per_process)

    failed = [run for run in runs if run.status == "failed"]
    for run in failed:
        print(f"failed: {run.title}, {run.ending}. Its log is {run.job.log}", file=sys.stderr)
    finished = sum(run.status == "finished" for run in runs)
    advice = "Repeat the command to continue." if finished < len(runs) else ""
    report = shlex.join(["jitrl", "report", str(out)])
    with surviving_the_reader():
        print(f"{finished} of {len(runs)} runs finished. {advice or f'Next: {report}'}", flush=True)
    return 128 + stopped_by if stopped_by else int(bool(failed))
