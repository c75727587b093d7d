"""Reading what a run has written, whether it has finished, is running or died midway."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from .files import Record, read_json, write_atomically

Settings = dict[str, Any]  # as a script resolved them, by name
EVALUATIONS = "evaluations"  # in a run's folder, where `jitrl evaluate` writes

# Settings that say where a run is kept or how it is shown, and cannot change its result.
INCIDENTAL = {
    "seed",
    "exp_name",
    "run_dir",
    "resume",
    "resume_if_present",
    "watch",
    "print_config",
    "render",
    "render_fps",
    "capture_video",
    "video_format",
    "dataset",  # That is where it lies. `dataset_hash` is what it holds.
    "track",
    "wandb_project_name",
    "wandb_entity",
    "log_every_steps",
    "checkpoint_every_seconds",
    "keep_checkpoints",
    "steps_given",
    "observation_origin",
    "devices",  # What a time budget buys on them is told by the run's record of its machines.
}


def write_json(path: Path, content: Record, is_durable: bool = True) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode(), is_durable)


def parse_lines(lines: list[bytes]) -> list[Any]:
    """Those that are whole. Many at once are parsed twice as fast, so only damage is split off."""
    try:
        return json.loads(b"[" + b",".join(lines) + b"]")
    except (ValueError, RecursionError):
        half = len(lines) // 2
        return parse_lines(lines[:half]) + parse_lines(lines[half:]) if half else []


def read_metrics(folder: Path, last_bytes: int | None = None) -> list[Record]:
    """The whole rows of metrics.jsonl, or of its end."""
    lines = []
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        if last_bytes:
            file.seek(max(os.fstat(file.fileno()).st_size - last_bytes, 0))
        lines = file.readlines()
    rows = parse_lines(lines[:-1]) + parse_lines(lines[-1:])  # The last may be half written.
    return [row for row in rows if isinstance(row, dict) and "step" in row and "time" in row]


def is_finished(folder: Path) -> bool:
    return read_json(folder / "result.json").get("status") == "finished"


def record_path(folder: Path) -> Path:
    """The driver's note on a run, which exists even if the run never made its folder."""
    return folder.with_name(folder.name + ".job.json")


def differences(first: Settings, second: Settings) -> list[str]:
    """The settings that both have, that matter, and that differ."""
    shared = [name for name in first if name in second and name not in INCIDENTAL]
    changed = [name for name in shared if first[name] != second[name]]
    if "env_sources" in changed and not edited_modules(first["env_sources"], second["env_sources"]):
        changed.remove("env_sources")
    return changed


def share_of_budget(row: Record, settings: Settings) -> float:
    """How far a run had come at a row of its metrics."""
    budgets = {"step": settings.get("total_timesteps"), "time": settings.get("time_budget")}
    return max((row[used] / budget for used, budget in budgets.items() if budget), default=0)


def edited_modules(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """List the modules whose hash has changed. To import another, one of them must change too."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
