"""`jitrl gpu`: train the GPU presets, sweep the throughput, and write both as one page."""

import argparse
import contextlib
import json
import subprocess
from pathlib import Path
from typing import Any

from ..arguments import count, duration, given_flags
from ..grid import Options, run_grid
from ..hardware import describe_processor
from ..process import LocalMachine
from ..run_folder import read_json
from ..suite import make_plan
from ..tables import Rows, to_markdown


def add_gpu_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", default="gpu", help="what to train, and to time at several sizes (gpu)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu gives a table to compare with")
    add("--num-envs", nargs="+", type=count, metavar="N", help="by default, to suit the backend")
    add("--repeats", type=count, default=3, metavar="N", help="of each throughput measurement (3)")
    add("--duration", type=duration, default="3s", metavar="TIME", help="of one measurement (3s)")
    add("--out", type=Path, metavar="DIR", help="by default runs/gpu, or runs/cpu")


def describe_driver() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=memory.total,driver_version", "--format=csv,noheader"]
        memory, driver = (
            subprocess.check_output(query, text=True, timeout=30).split("\n")[0].split(",")
        )
        return f" with {memory} and driver {driver.strip()}"
    return ""


def training_rows(folder: Path) -> Rows:
    from ..report.loading import find_runs, group_runs
    from ..report.summary import steps_per_second

    def listing(values: list, layout: str) -> str:
        return ", ".join("none" if value is None else layout.format(value) for value in values)

    columns = {"Steps": "env_steps", "Seconds": "wall_seconds", "Compiling": "compile_seconds"}
    columns["Return"] = "eval_return_mean"
    return [
        {"Environment": group.env_id, "Algorithm": group.label}
        | {"Seeds": f"{len(group.finished)} of {len(group.runs)}"}
        | {"Steps/s": listing([steps_per_second(run) for run in group.finished], "{:,.0f}")}
        | {
            title: listing([run.result.get(key) for run in group.finished], "{:,.0f}")
            for title, key in columns.items()
        }
        for group in group_runs(find_runs([folder]))
    ]


def gpu(options: argparse.Namespace, other_flags: list[str]) -> int:
    from ..throughput import measure_throughput

    out = options.out or Path("runs", options.device)
    plan = make_plan(
        options.suite, {}, given_flags(options, other_flags) | {"device": options.device}
    )
    status = run_grid(plan, LocalMachine(1), Options(out / "training", False, 600))
    if status > 128:
        return status
    configs = [read_json(path) for path in sorted((out / "training").glob("*/*/*/config.json"))]
    about = configs[0] if configs else dict[str, Any](device="no device", versions={})
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    parts = [f"# {about['device']}{describe_driver()}", f"{describe_processor()}. {versions}."]
    parts += ["## Training", "Each seed's figures, from launch to the end of the final evaluation."]
    parts.append(to_markdown(training_rows(out / "training")))

    tasks = {json.dumps([e.env_id, e.flags.get("env_backend")]): e for e in plan.experiments}
    for number, task in enumerate(tasks):
        folder = out / f"throughput-{number}"
        alike = [
            e
            for e in plan.experiments
            if json.dumps([e.env_id, e.flags.get("env_backend")]) == task
        ]
        if not (folder / "throughput.md").exists():  # A repeated command goes on where it stopped.
            (folder / "throughput.json").unlink(missing_ok=True)
            status |= measure_throughput(
                alike, options.num_envs, options.repeats, options.duration, folder
            )
        parts += ["## Throughput", (folder / "throughput.md").read_text(encoding="utf-8")]
    (out / "results.md").write_text("\n\n".join(map(str.strip, parts)) + "\n", encoding="utf-8")
    print(f"The tables are in {out / 'results.md'}")
    return status
