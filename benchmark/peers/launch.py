"""What the peer scripts share: read the flags, make the run's folder, and train."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import secrets
import sys
import time
from pathlib import Path

import psutil
import tyro

from ..errors import UsageError, nearest, require
from ..policy.stored import as_our_errors, load_file
from ..run_folder import read_json, write_atomically
from .record import Record
from .settings import Shared

LIBRARIES = {
    "stable_baselines3": "stable-baselines3",
    "sbx": "sbx-rl",
    "rejax": "rejax",
    "brax": "brax",
}
EXTRAS = {"rejax": "rejax", "brax": "playground"}  # The others come with "peers".


def make_folder(flags: Shared, name: str, library: str) -> Path:
    default = Path("runs", f"{flags.env_id}__{name}__{flags.seed}__{secrets.token_hex(3)}")
    folder = Path(flags.resume or flags.run_dir or default)
    if flags.resume:
        ours = read_json(folder / "config.json").get("algorithm") == name
        finished = read_json(folder / "result.json").get("status") == "finished"
        require(ours and not finished, f"{folder} holds no unfinished run of {name}.")
    else:
        used = any(path.suffix != ".partial" for path in folder.glob("*"))
        require(not used, f"{folder} is not empty. Give another --run-dir.")
    libraries = ("envpool", "jax", "torch", LIBRARIES[library])
    config = {
        "format": 1,
        "algorithm": name,
        "run_id": read_json(folder / "config.json").get("run_id") or secrets.token_hex(8),
        "settings": flags.resolved() | {"exp_name": flags.exp_name or name},
        "env_backend": flags.env_backend,
        "eval_env_backend": flags.env_backend,
        "device": flags.device,
        "versions": {
            n: d.version for n in libraries for d in importlib.metadata.distributions(name=n)
        },
        "script_sha256": hashlib.sha256(Path(sys.argv[0]).read_bytes()).hexdigest(),
    }
    write_atomically(folder / "config.json", json.dumps(config, indent=2).encode())
    (folder / "result.json").unlink(missing_ok=True)
    return folder


def require_known(flags: Shared) -> None:
    if flags.env_backend == "envpool":
        known = importlib.import_module("envpool").list_all_envs()
        unknown = f"envpool has no {flags.env_id}. Nearest: {nearest(flags.env_id, known)}."
        require(flags.env_id in known, unknown)
    elif flags.print_config:  # A run is not charged for loading our file.
        with as_our_errors(ppo := load_file("ppo")):
            ppo.find_backend(flags.env_id, "jax")


def main(name: str, model: str, flag_class: type[Shared]) -> int:
    """`model` is library:Class."""
    launch_time = time.monotonic() - (time.time() - psutil.Process().create_time())
    flags, library = tyro.cli(flag_class), model.partition(":")[0]
    try:
        missing = f'{library} is missing: pip install ".[{EXTRAS.get(library, "peers")}]"'
        require(importlib.util.find_spec(library), missing)
        require_known(flags)
        settings, _ = flags.resolved(), flags.model_arguments()
        if flags.print_config:
            print(json.dumps(settings, indent=2))
            return 0
        folder = make_folder(flags, name, library)
    except (UsageError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    if library in EXTRAS:
        if flags.device == "cpu":
            os.environ["JAX_PLATFORMS"] = "cpu"
        train = importlib.import_module(f".{library}_training", __package__).train
        return train(flags, Record(flags, folder, launch_time))
    from .training import Training

    return Training(flags, model, folder, launch_time).run()
