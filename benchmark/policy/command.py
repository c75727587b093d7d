"""`jitrl export` and `jitrl evaluate`. Their work needs JAX, so it gets a process of its own."""

import argparse
import shlex
from pathlib import Path

from ..arguments import count, require_extra
from ..driver.flag_values import from_arguments
from ..errors import require, warn
from ..run_folder import is_finished, record_path
from .stored import script_for
from .worker import in_a_process

CONDITIONS = (
    "Any other flag is a condition, such as --env-kwargs JSON, --env-wrappers, --env-id, "
    "--risk-level or a game's --opponent RUN, or says how to evaluate, such as --eval-episodes. "
    "Several values make a sweep."
)
SYNONYMS = {
    "env_id": "eval_env_id",
    "env_ids": "eval_env_id",
    "env_kwargs": "eval_env_kwargs",
    "env_backend": "eval_env_backend",
    "episodes": "eval_episodes",
}
SCRIPT_HELP = "the algorithm file to use, if not a built-in one, such as the run's script.py"
DEFAULT_OPSET = 17


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's folder")
    add(
        "--out", type=Path, default=Path("policy.onnx"), metavar="FILE", help="default: policy.onnx"
    )
    add(
        "--checkpoint",
        choices=["last", "best"],
        help="the checkpoint to export (default: the last, of a finished run)",
    )
    add("--risk-level", type=float, metavar="X", help="for DPPO trained with --risk-range")
    add("--agent", metavar="NAME", help="of several agents, export only this one")
    add("--opset", type=count, default=DEFAULT_OPSET, metavar="N", help="ONNX opset (default: 17)")
    add("--script", metavar="FILE", help=SCRIPT_HELP)


def export(options: argparse.Namespace, _: list[str]) -> int:
    folder = options.folder
    script_for(folder, options.script)
    require(
        options.checkpoint or is_finished(folder),
        f"{folder} is unfinished. Finish it with --resume, or export it as it is with "
        "--checkpoint last.",
    )
    require(not options.out.is_dir(), f"{options.out} is a folder. Give --out a file's name.")
    for module in ("jax2onnx", "onnxruntime"):
        require_extra(module, "export")
    settings = {"script": options.script, "checkpoint": options.checkpoint or "last"}
    if options.risk_level is not None:
        settings["risk_level"] = options.risk_level
    request = {"folder": folder, "out": options.out, "settings": settings, "opset": options.opset}
    return in_a_process("export", request | {"agent": options.agent})


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="folders to search for runs, at any depth",
    )
    add("--script", nargs="+", default=[], metavar="FILE", help=SCRIPT_HELP)
    add("--record", type=Path, metavar="FILE", help="write the steps as an .npz, for --dataset")


def finished_runs(roots: list[Path]) -> list[Path]:
    found = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder.")
        for path in sorted([*root.rglob("config.json"), *root.rglob("checkpoints/")]):
            found[path.parent.resolve()] = path.parent
    require(found, f"There is no run in {', '.join(map(str, roots))}.")
    finished = [folder for folder in found.values() if is_finished(folder)]
    for folder in found.values():
        if not is_finished(folder):
            how = "repeat its grid's command" if record_path(folder).exists() else "use --resume"
            require(finished, f"{folder} is unfinished, as is every run here. To finish it, {how}.")
            warn(f"{folder} is unfinished, and is left out. To finish it, {how}.")
    return finished


def evaluate(options: argparse.Namespace, other_flags: list[str]) -> int:
    flags = {SYNONYMS.get(name, name): value for name, value in from_arguments(other_flags).items()}
    request = {"folders": finished_runs(options.folders), "flags": flags, "scripts": options.script}
    if record := options.record:
        require(record.suffix == ".npz", f"--record needs a name that ends in .npz, not {record}.")
        require(not record.exists(), f"{record} exists. Move it away, or give another --record.")
        request["record"] = record.absolute()
    status = in_a_process("evaluate", request)
    if not status:
        print("Next:", shlex.join(["jitrl", "report", *map(str, options.folders)]))
    return status
