"""`jitrl gpu`: train the GPU presets, sweep the throughput, and write both as one page."""

import collections
import contextlib
import hashlib
import json
import subprocess
from pathlib import Path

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
from .measuring import measure_throughput
from .timing import Timing

TRAINING_HEADING = (
    "## Training\n\nEach seed's figures, from launch to the end of the final evaluation."
)
RESULT_COLUMNS = {
    "Steps": "env_steps",
    "Seconds": "wall_seconds",
    "Compiling": "compile_seconds",
    "Return": "eval_return_mean",
}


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


def measure_card(plan: Plan, timing: Timing, out: Path) -> int:
    """Returns the exit status. A repeated command goes on where it stopped."""
    page = out / "results.md"
    is_ours = not page.exists() or TRAINING_HEADING in page.read_text(encoding="utf-8")
    require(is_ours, f"{page} is not one that this command wrote. Give another --out.")
    status = run_grid(plan, LocalMachine(1), Options(out / "training"))
    if status > 128:
        return status
    sections = describe_training(out / "training")

    by_task = collections.defaultdict(list)
    for experiment in plan.experiments:
        by_task[experiment.env_id, str(experiment.flags.get("env_backend"))].append(experiment)
    for experiments in by_task.values():
        folder = folder_for_sweep(experiments, timing, out)
        if not (folder / "throughput.md").exists():
            (folder / "throughput.json").unlink(missing_ok=True)
            status |= measure_throughput(experiments, timing, folder)
        sections += ["## Throughput", (folder / "throughput.md").read_text(encoding="utf-8")]
    page.write_text("\n\n".join(map(str.strip, sections)) + "\n", encoding="utf-8")
    print(f"The tables are in {page}")
    return status
