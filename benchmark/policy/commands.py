"""`jitrl export` and `jitrl evaluate`. Their work needs JAX, so it gets a process of its own."""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..arguments import require_extra
from ..errors import require, warn
from ..run_folder import is_finished, record_path
from ..suite import choices, from_arguments, require_few_enough
from .stored import script_for

CONDITIONS = (
    "Any other flag is a condition, such as --env-kwargs JSON, --env-wrappers, --env-id or "
    "--risk-level, or says how to evaluate, such as --eval-episodes. Several values make a sweep."
)
SYNONYMS = {"env_id": "eval_env_id", "env_ids": "eval_env_id", "env_kwargs": "eval_env_kwargs"}
SYNONYMS |= {"env_backend": "eval_env_backend", "episodes": "eval_episodes"}
SCRIPT_HELP = "the file that plays the run, if it is not ours, such as the run's own script.py"


def in_a_process(module: str, request: dict[str, Any]) -> int:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(request, file, default=str)
        file.flush()
        status = subprocess.call([sys.executable, "-P", "-m", f"{__package__}.{module}", file.name])
    return status if status >= 0 else 128 - status


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's folder")
    add("--out", type=Path, default=Path("policy.onnx"), metavar="FILE", help="(policy.onnx)")
    add("--checkpoint", choices=["last", "best"], help="by default the last, of a finished run")
    add("--risk-level", type=float, metavar="X", help="for DPPO trained with --risk-range")
    add("--script", metavar="FILE", help=SCRIPT_HELP)


def export(options: argparse.Namespace, _: list[str]) -> int:
    script_for(folder := options.folder, options.script)
    remedy = "Finish it with --resume, or take it as it stands with --checkpoint last."
    require(options.checkpoint or is_finished(folder), f"{folder} is unfinished. {remedy}")
    require(not options.out.is_dir(), f"{options.out} is a folder. Give --out a file's name.")
    for module in ("jax2onnx", "onnxruntime"):
        require_extra(module, "export")
    settings = {} if options.risk_level is None else {"risk_level": options.risk_level}
    settings |= dict(script=options.script, checkpoint=options.checkpoint or "last")
    return in_a_process("exporting", dict(folder=folder, out=options.out, settings=settings))


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--script", nargs="+", default=[], metavar="FILE", help=SCRIPT_HELP)


def finished_runs(roots: list[Path]) -> list[Path]:
    found = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder.")
        for path in sorted([*root.rglob("config.json"), *root.rglob("checkpoints/")]):
            found[path.parent.resolve()] = path.parent
    require(found, f"There is no run in {', '.join(map(str, roots))}.")
    finished = [folder for folder in found.values() if is_finished(folder)]
    for folder in (folder for folder in found.values() if folder not in finished):
        remedy = "repeat its grid's command" if record_path(folder).exists() else "use --resume"
        require(finished, f"{folder} is unfinished, as is every run here. To finish it, {remedy}.")
        warn(f"{folder} is unfinished, and is left out. To finish it, {remedy}.")
    return finished


def evaluate(options: argparse.Namespace, other_flags: list[str]) -> int:
    flags = {SYNONYMS.get(name, name): value for name, value in from_arguments(other_flags).items()}
    sweeps = {name: choices(name, value) for name, value in flags.items()}
    folders = finished_runs(options.folders)
    require_few_enough(len(folders) * math.prod(map(len, sweeps.values())))
    conditions = [
        dict(zip(sweeps, each, strict=True)) for each in itertools.product(*sweeps.values())
    ]
    request = dict(folders=folders, conditions=conditions, scripts=options.script)
    if not (status := in_a_process("evaluating", request)):
        print(f"Next: jitrl report {' '.join(map(str, options.folders))}")
    return status
