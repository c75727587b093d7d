"""Find runs, and put together those that differ only in their seed."""

import collections
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require
from ..run_folder import INCIDENTAL, read_json, read_metrics, record_path

FORMAT = 1


@dataclasses.dataclass
class Run:
    folder: Path
    name: str
    settings: dict[str, Any]
    status: str
    ending: str  # how the driver saw its process end
    result: dict[str, Any]
    series: dict[str, np.ndarray]  # by metric: rows of step, time and value

    @property
    def backends(self) -> tuple[str, str]:
        """The sources of training and of evaluation."""
        training = self.settings.get("env_backend", "")
        return training, self.settings.get("eval_env_backend") or training

    @property
    def info_keys(self) -> list[str]:
        keys = ["success_rate", *self.settings.get("log_info", [])]
        return [key for key in keys if {f"train/{key}", f"eval/{key}"} & self.series.keys()]


@dataclasses.dataclass
class Group:
    env_id: str
    label: str
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]


def read_series(folder: Path, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    names = ["episode_return", "return", "steps_per_second", "success_rate"]
    names += settings.get("log_info", [])
    rows, series = read_metrics(folder), {}
    for key in (f"{side}/{name}" for side in ("train", "eval") for name in names):
        if points := [(row["step"], row["time"], row[key]) for row in rows if key in row]:
            series[key] = np.array(points, float)
    return series


def load_run(folder: Path) -> Run | None:
    config, record = read_json(folder / "config.json"), read_json(record_path(folder))
    settings = config.get("settings") or record.get("settings")
    if not isinstance(settings, dict) or "env_id" not in settings:
        print(f"warning: {folder} is left out: its config.json is not a run's.", file=sys.stderr)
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
    return Run(folder, name, settings, status, ending, result, read_series(folder, settings))


def find_runs(roots: list[Path]) -> list[Run]:
    folders: dict[Path, Path] = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder.")
        found = [path.parent for path in root.rglob("config.json")]
        for record in root.rglob("*.job.json"):
            found.append(record.with_name(record.name.removesuffix(".job.json")))
        folders |= {folder.resolve(): folder for folder in found}
    runs = [run for folder in sorted(folders.values()) if (run := load_run(folder))]
    require(runs, f"There is no run in {', '.join(map(str, roots))}.")
    return runs


def label_with_source(run: Run) -> str:
    """A result from a JAX simulator is never shown as if it came from the original."""
    training, evaluation = run.backends
    if training != evaluation:
        return f"{run.name} (trained on {training}, scored on {evaluation})"
    return f"{run.name} (JAX simulator)" if training == "jax" else run.name


def split_by_settings(env_id: str, label: str, runs: list[Run]) -> list[Group]:
    """Runs of one name but different settings get groups of their own, named by the difference."""
    values = collections.defaultdict(set)
    for run in runs:
        for key, value in run.settings.items():
            values[key].add(json.dumps(value, sort_keys=True))
    varying = [key for key in values if len(values[key]) > 1 and key not in INCIDENTAL]
    groups = collections.defaultdict(list)
    for run in runs:
        details = [f"{key}={run.settings.get(key)}" for key in varying]
        groups[" ".join([label, *details])].append(run)
    return [Group(env_id, name, members) for name, members in sorted(groups.items())]


def group_runs(runs: list[Run]) -> list[Group]:
    named = collections.defaultdict(list)
    for run in runs:
        named[run.settings["env_id"], label_with_source(run)].append(run)
    return [group for key in sorted(named) for group in split_by_settings(*key, named[key])]
