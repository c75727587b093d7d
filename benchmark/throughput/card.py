"""`jitrl gpu`: train the GPU presets, sweep the throughput, and write both as one page."""

import collections
import contextlib
import functools
import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..driver.experiment import Experiment, Plan
from ..driver.grid import Options, run_grid
from ..driver.hardware import describe_processor
from ..driver.process import LocalMachine
from ..errors import require
from ..report.grouping import Group, group_runs
from ..report.loading import find_runs
from ..report.summary import steps_per_second
from ..report.tables import to_markdown
from ..run_folder import read_json
from ..script.module import shipped_scripts
from .card_extras import measure_extras
from .measuring import measure_throughput
from .timing import Timing

TRAINING_HEADING = (
    "## Training\n\nEach seed's figures, from launch to the end of the final evaluation."
)
EXTRAS_HEADING = (
    "## Options, a robot and many seeds\n\nOne measurement each, of all seeds' steps, with no "
    "compilation cache. A peer has our sizes. Brax's rate includes an evaluation for each row."
)
RESULT_COLUMNS = {
    "Steps": "env_steps",
    "Seconds": "wall_seconds",
    "Compiling": "compile_seconds",
    "Return": "eval_return_mean",
}


class Scope(NamedTuple):
    """What is measured after the suite has been trained."""

    sweeps: bool
    seeds_together: int  # 0 leaves out the cases of card_extras.py
    deadline: float  # of time.monotonic, for those cases


def describe_card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        first, *_ = subprocess.check_output(query, text=True, timeout=30).split("\n")
        name, memory, driver = first.split(", ")
        return f"{name} with {memory} and driver {driver}"
    return ""


def training_row(group: Group) -> dict[str, str]:
    def listing(values: list[float | None]) -> str:
        return ", ".join("none" if value is None else f"{value:,.0f}" for value in values)

    row = {
        "Environment": group.env_id,
        "Algorithm": group.label,
        "Seeds": f"{len(group.finished)} of {len(group.runs)}",
        "Steps/s": listing([steps_per_second(run) for run in group.finished]),
    }
    for title, key in RESULT_COLUMNS.items():
        row[title] = listing([run.result.get(key) for run in group.finished])
    return row


def describe_training(folder: Path) -> list[str]:
    configs = [read_json(path) for path in sorted(folder.glob("*/*/*/config.json"))]
    about = configs[0] if configs else {}
    versions = ", ".join(f"{name} {version}" for name, version in about.get("versions", {}).items())
    device = about.get("device", "no device")
    return [
        f"# {device if device == 'cpu' else describe_card() or device}",
        f"{describe_processor()}. {versions}.",
        TRAINING_HEADING,
        to_markdown([training_row(group) for group in group_runs(find_runs([folder]))]),
    ]


def folder_for_sweep(experiments: list[Experiment], timing: Timing, out: Path) -> Path:
    """Named after all that decides its figures, so that no others are taken for them."""
    scripts = [hashlib.sha256(each.script.read_bytes()).hexdigest() for each in experiments]
    commands = [each.arguments(seed=1) for each in experiments]
    terms = json.dumps([scripts, commands, timing, describe_processor(), describe_card()])
    return out / f"throughput-{hashlib.sha256(terms.encode()).hexdigest()[:8]}"


def sweep_throughput(plan: Plan, timing: Timing, out: Path) -> tuple[list[str], int]:
    """The page's sections, and an exit status."""
    by_task = collections.defaultdict(list)
    for experiment in plan.experiments:
        by_task[experiment.env_id, str(experiment.flags.get("env_backend"))].append(experiment)
    sections = []
    status = 0
    for experiments in by_task.values():
        folder = folder_for_sweep(experiments, timing, out)
        if not (folder / "throughput.md").exists():
            (folder / "throughput.json").unlink(missing_ok=True)
            status |= measure_throughput(experiments, timing, folder)
        sections += ["## Throughput", (folder / "throughput.md").read_text(encoding="utf-8")]
    return sections, status


def time_extras(plan: Plan, timing: Timing, scope: Scope, out: Path) -> tuple[list[str], int]:
    terms = [shipped_scripts()["ppo"].read_text(), os.getenv("XLA_FLAGS"), scope.seeds_together]
    digest = hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:8]
    record = folder_for_sweep([], timing, out) / f"extras-{digest}.json"
    device = str(plan.experiments[0].flags["device"])
    rows = measure_extras(device, scope.seeds_together, timing.seconds, scope.deadline, record)
    has_failed = any(row["Remark"].startswith("failed") for row in rows)
    return [EXTRAS_HEADING, to_markdown(rows)], int(has_failed)


def measure_card(plan: Plan, timing: Timing, scope: Scope, out: Path) -> int:
    """Returns the exit status. A repeated command goes on where it stopped."""
    page = out / "results.md"
    is_ours = not page.exists() or TRAINING_HEADING in page.read_text(encoding="utf-8")
    require(is_ours, f"{page} is not one that this command wrote. Give another --out.")
    status = run_grid(plan, LocalMachine(1), Options(out / "training"))
    if status > 128:
        return status
    sections = describe_training(out / "training")
    parts = [functools.partial(sweep_throughput, plan, timing, out)] if scope.sweeps else []
    if scope.seeds_together:
        parts.append(functools.partial(time_extras, plan, timing, scope, out))
    for measure in parts:
        more_sections, its_status = measure()
        sections += more_sections
        status |= its_status
    page.write_text("\n\n".join(map(str.strip, sections)) + "\n", encoding="utf-8")
    print(f"The tables are in {page}")
    return status
