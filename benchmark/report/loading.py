"""Find runs, count each once, and put together those that differ only in their seed."""

import collections
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require, warn
from ..run_folder import INCIDENTAL, Settings, differences, read_json, read_metrics, record_path

FORMAT = 1


@dataclasses.dataclass
class StoredRun:
    folder: Path
    name: str
    settings: Settings
    status: str
    ending: str  # how the driver saw its process end
    result: dict[str, Any]
    series: dict[str, np.ndarray]  # by metric: rows of step, time and value
    run_id: str | None = None
    algorithm: str | None = None
    scripts: tuple[str, ...] = ()  # the hash of each version that trained it, in order
    seeds_in_process: int = 1  # that shared its time

    @functools.cached_property
    def traits(self) -> dict[str, str]:
        """All that must be equal for two runs to be pooled, as far as it is known."""
        traits = {"algorithm": self.algorithm, "script": "+".join(self.scripts)}
        settings = {key: value for key, value in self.settings.items() if key not in INCIDENTAL}
        if self.settings.get("time_budget") and self.seeds_in_process > 1:  # They had less of it.
            traits["seeds_in_process"] = str(self.seeds_in_process)
        return {key: value for key, value in traits.items() if value} | {
            f"--{key}": json.dumps(value, sort_keys=True) for key, value in settings.items()
        }

    @property
    def backends(self) -> tuple[str, str]:
        """The sources of training and of evaluation."""
        training = self.settings.get("env_backend", "")
        return training, self.settings.get("eval_env_backend") or training

    @property
    def is_scored_as_trained(self) -> bool:
        return self.backends[0] == self.backends[1] and not self.settings.get("eval_env_id")

    @property
    def info_keys(self) -> list[str]:
        keys = info_names(self.settings)
        return [key for key in keys if {f"train/{key}", f"eval/{key}"} & self.series.keys()]


Run = StoredRun  # its released name


@dataclasses.dataclass
class Group:
    env_id: str
    label: str
    runs: list[StoredRun]
    variant: str = ""  # its name across environments
    style: int = 0  # the number of that variant, for its colour
    curves: dict[tuple[str, int], Any] = dataclasses.field(default_factory=dict)  # once computed

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def final_returns(self) -> np.ndarray:
        """Of the finished runs that were evaluated."""
        returns = [run.result.get("eval_return_mean") for run in self.finished]
        return np.array([value for value in returns if value is not None], float)


def info_names(settings: Settings) -> list[str]:
    sums = [f"{key}_sum" for key in settings.get("log_info_sum", [])]
    return list(dict.fromkeys(["success_rate", *settings.get("log_info", []), *sums]))


def read_series(folder: Path, settings: Settings) -> dict[str, np.ndarray]:
    names = ["episode_return", "return", "steps_per_second", "episode_length", "window"]
    names += info_names(settings)
    rows, series = read_metrics(folder), {}
    present = set().union(*rows)
    clock = np.array([[row[key] for row in rows] for key in ("step", "time")], float).T
    for key in (f"{side}/{name}" for side in ("train", "eval") for name in names):
        if key in present:
            values = np.array([row.get(key) for row in rows], float)  # A missing one becomes NaN.
            if (is_there := np.isfinite(values)).any():
                series[key] = np.column_stack([clock, values])[is_there]
    return series


def load_run(folder: Path) -> StoredRun | None:
    config, record = read_json(folder / "config.json"), read_json(record_path(folder))
    settings = config.get("settings") or record.get("settings")
    if not isinstance(settings, dict) or "env_id" not in settings:
        warn(f"{folder} is left out: its config.json is not a run's.")
        return None
    newer = f"{folder} has format {config.get('format')}, not {FORMAT}. Upgrade jitrl."
    require(config.get("format", FORMAT) == FORMAT, newer)
    result = read_json(folder / "result.json")
    status = result.get("status", "unfinished")
    if status != "finished" and record.get("status") in ("failed", "waiting"):
        status = record["status"]
    settings = settings | {"seed": record.get("seed", settings.get("seed"))}
    name = str(settings.get("exp_name") or config.get("algorithm"))
    ending = record.get("ending", "")
    script = config.get("script_sha256") or record.get("script_sha256")
    scripts = (*config.get("earlier_scripts", []), script) if script else ()
    origin = config.get("run_id"), config.get("algorithm"), scripts
    shared = config.get("seeds_in_process", 1)
    series = read_series(folder, settings)
    return StoredRun(folder, name, settings, status, ending, result, series, *origin, shared)


def timeline(run: StoredRun) -> np.ndarray:
    """The step and the time of each row, which no other run repeats."""
    return run.series.get("train/steps_per_second", np.empty((0, 3)))[:, :2]


def is_copy(run: StoredRun, other: StoredRun) -> bool:
    """Of `other`, or of what that was earlier. Copies that have gone separate ways are two runs."""
    is_behind = np.array_equal(timeline(run), timeline(other)[: len(timeline(run))])
    if run.run_id:
        return run.run_id == other.run_id and (is_behind or run.traits == other.traits)
    same_result = run.status != "finished" or run.result == other.result
    same_script = not run.scripts or run.scripts == other.scripts
    alike = same_result and same_script and not differences(run.settings, other.settings)
    return is_behind and alike


def without_copies(runs: list[StoredRun]) -> list[StoredRun]:
    """Of a run that is found twice, the folder that has come furthest counts."""

    def advance(run: StoredRun) -> tuple[int, bool, bool]:
        return len(timeline(run)), run.status == "finished", bool(run.run_id)

    kept: dict[tuple[str, ...], list[StoredRun]] = collections.defaultdict(list)
    copies = set()
    for run in sorted(runs, key=advance, reverse=True):
        namesakes = kept[run.settings["env_id"], run.name, str(run.settings["seed"])]
        if any(is_copy(run, other) for other in namesakes):
            copies.add(run.folder)
        else:
            namesakes.append(run)
    if copies:
        warn(f"Copies of other runs are left out: {len(copies)}, such as {min(copies)}.")
    return [run for run in runs if run.folder not in copies]


def find_runs(roots: list[Path]) -> list[StoredRun]:
    folders: dict[Path, Path] = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder.")
        found = [path.parent for path in root.rglob("config.json")]
        for record in root.rglob("*.job.json"):
            found.append(record.with_name(record.name.removesuffix(".job.json")))
        folders |= {folder.resolve(): folder for folder in found}
    runs = [run for folder in sorted(folders.values()) if (run := load_run(folder))]
    require(runs, f"There is no run in {', '.join(map(str, roots))}.")
    return without_copies(runs)


def label_with_source(run: StoredRun) -> str:
    """A result from a JAX simulator is never shown as if it came from the original."""
    training, evaluation = run.backends
    if other := run.settings.get("eval_env_id"):
        return f"{run.name} (scored on {other})"
    if training != evaluation:
        return f"{run.name} (trained on {training}, scored on {evaluation})"
    return f"{run.name} (JAX simulator)" if training == "jax" else run.name


def describe(run: StoredRun, trait: str) -> str:
    if trait == "script":
        return "script=" + ("+".join(version[:8] for version in run.scripts) or "unknown")
    if trait == "seeds_in_process":
        return f"seeds_in_process={run.seeds_in_process}"
    if trait == "algorithm":
        return f"algorithm={run.algorithm}"
    return f"{trait[2:]}={run.settings.get(trait[2:])}"


def first_alike(run: StoredRun, runs: list[StoredRun]) -> StoredRun:
    """A run that has not started goes with the first that agrees with all that is known of it."""
    if run.algorithm or run.status == "finished":
        return run
    started = (other for other in runs if other.algorithm)
    return next((other for other in started if run.traits.items() <= other.traits.items()), run)


def traits_that_differ(runs: list[StoredRun]) -> list[str]:
    """As few as tell these apart: another algorithm implies another script, and other flags."""
    names = list(dict.fromkeys(name for run in runs for name in run.traits))
    shared = [name for name in names if len({r.traits[name] for r in runs if name in r.traits}) > 1]
    brief = [name for name in shared if name != "script" or "algorithm" not in shared]
    every = [name for name in names if len({run.traits.get(name) for run in runs}) > 1]
    for varying in (brief, shared):
        if len({tuple(map(run.traits.get, varying)) for run in runs}) == len(runs):
            return varying
    return every


def split_by_settings(env_id: str, label: str, runs: list[StoredRun]) -> list[Group]:
    """Runs of one name get a group for each algorithm, script and settings, named to say so."""
    members, examples = collections.defaultdict(list), {}
    for run in runs:
        example = first_alike(run, runs)
        key = frozenset(example.traits.items())
        examples[key] = example
        members[key].append(run)
    varying = traits_that_differ(list(examples.values()))
    groups = [
        Group(env_id, " ".join([label, *(describe(run, trait) for trait in varying)]), members[key])
        for key, run in examples.items()
    ]
    for group in groups:
        if len({str(run.settings["seed"]) for run in group.runs}) < len(group.runs):
            warn(f"{group.label} on {env_id} has a seed twice, so its runs are not independent.")
    return sorted(groups, key=lambda group: group.label)


def name_variants(groups: list[Group]) -> None:
    """Across environments, a variant is one name, algorithm and script, with whatever presets."""

    def identity(group: Group) -> tuple[str, str, str]:
        first = group.runs[0]
        return group.label, describe(first, "algorithm"), describe(first, "script")

    identities = sorted({identity(group) for group in groups if group.runs[0].algorithm})
    started = {label for label, _, _ in identities}
    identities += sorted({identity(group) for group in groups if group.label not in started})
    styles = {each: style for style, each in enumerate(identities)}
    namesakes = collections.defaultdict(list)
    for each in identities:
        namesakes[each[0]].append(each)
    for group in groups:
        own = identity(group) if identity(group) in styles else namesakes[group.label][0]
        group.style = styles[own]
        group.variant = " ".join(own) if len(namesakes[group.label]) > 1 else group.label


def group_runs(runs: list[StoredRun]) -> list[Group]:
    named = collections.defaultdict(list)
    for run in runs:
        named[run.settings["env_id"], label_with_source(run)].append(run)
    groups = [group for key in sorted(named) for group in split_by_settings(*key, named[key])]
    name_variants(groups)
    return groups
