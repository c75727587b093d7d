"""What the peer scripts share: read the flags, make the run's folder, and train."""

import dataclasses
import gc
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..driver.hardware import usable_cores, usable_gpus
from ..errors import exit_status_of, nearest_names, require
from ..files import FORMAT, cache_folder, default_run_dir
from ..flag_types import parse_flags
from ..run_folder import is_finished, read_json, write_json
from .record import PeerRecord
from .settings import Shared


class Library(NamedTuple):
    distribution: str
    extra: str  # of ours, which installs it
    trainer: str  # our module that drives it


LIBRARIES = {
    "stable_baselines3": Library("stable-baselines3", "peers", "baselines_training"),
    "sb3_contrib": Library("sb3-contrib", "peers", "baselines_training"),
    "sbx": Library("sbx-rl", "peers", "baselines_training"),
    "rejax": Library("rejax", "rejax", "rejax_training"),
    "brax": Library("brax", "playground", "brax_training"),
}
TASK_LIBRARIES = {  # by backend: those whose versions a report compares, if they are installed
    "envpool": ["envpool"],
    "gymnasium": ["gymnasium", "mujoco", "ale-py", "gymnasium-robotics"],
    "pettingzoo": ["pettingzoo", "mpe2"],
    "jax": ["gymnax", "playground", "mujoco"],
}


def read_flags(name: str, kind: type[Shared]) -> Any:
    flags = parse_flags(kind, f"The flags of {name}.")
    flags = dataclasses.replace(flags, exp_name=flags.exp_name or name)
    if flags.target_return is not None and not flags.eval_every_steps:  # as ours does
        every = max((flags.total_timesteps or 10**6) // 20, 1)
        flags = dataclasses.replace(flags, eval_every_steps=every)
    flags.model_arguments()  # It refuses what does not fit together.
    if flags.total_timesteps is None and flags.time_budget is None:
        return dataclasses.replace(flags, total_timesteps=1_000_000)
    return flags


def require_known(flags: Any) -> None:
    if flags.env_backend == "envpool":
        known = importlib.import_module("envpool").list_all_envs()
        nearest = nearest_names(flags.env_id, known)
        require(flags.env_id in known, f"envpool has no {flags.env_id}. Nearest: {nearest}.")
    else:
        from ..plugins.backends import find_source

        find_source(flags.env_id, flags.env_backend)


def make_folder(flags: Any, name: str, library: Library) -> Path:
    folder = Path(flags.resume or flags.run_dir or default_run_dir(flags.env_id, name, flags.seed))
    earlier = read_json(folder / "config.json")
    if flags.resume:
        is_ours = earlier.get("algorithm") == name
        require(is_ours and not is_finished(folder), f"{folder} holds no unfinished run of {name}.")
    else:
        is_used = any(path.suffix != ".partial" for path in folder.glob("*"))
        require(not is_used, f"{folder} is not empty. Give another --run-dir.")
    versions = {}
    libraries = [library.distribution, *TASK_LIBRARIES[flags.env_backend]]
    for package in ("jax", "torch", *libraries):
        for distribution in importlib.metadata.distributions(name=package):
            versions[package] = distribution.version
    config = {
        "format": FORMAT,
        "algorithm": name,
        "run_id": earlier.get("run_id") or secrets.token_hex(8),
        "settings": vars(flags),
        "env_backend": flags.env_backend,
        "eval_env_backend": flags.env_backend,
        "device": flags.device,
        "cores": len(usable_cores()),
        "versions": versions,
        "task_libraries": [name for name in libraries if name in versions],
        "script_sha256": hashlib.sha256(Path(sys.argv[0]).read_bytes()).hexdigest(),
    }
    write_json(folder / "config.json", config)
    (folder / "result.json").unlink(missing_ok=True)
    return folder


def set_up_jax(flags: Shared) -> None:
    """With the cache, the compiler's options and the use of memory that our own files have."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("jax")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(flags.cpu_devices(len(usable_cores()))))
    if flags.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    if flags.device == "cpu" or not usable_gpus():
        options = "--xla_backend_optimization_level=1"
    else:
        options = "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=1"
    os.environ["XLA_FLAGS"] = f"{options} {os.getenv('XLA_FLAGS', '')}"


def launch(name: str, model: str, kind: type[Shared]) -> int:
    launch_time = time.monotonic() - (time.time() - psutil.Process().create_time())
    gc.set_threshold(200_000)  # while it starts, as ours has
    flags = read_flags(name, kind)
    module = model.partition(":")[0]
    library = LIBRARIES[module]
    missing = f'{module} is missing: pip install ".[{library.extra}]"'
    require(importlib.util.find_spec(module), missing)
    set_up_jax(flags)
    if flags.print_config:
        require_known(flags)
        print(json.dumps(vars(flags) | {"print_config": False}, indent=2))
        return 0
    trainer = importlib.import_module(f".{library.trainer}", __package__)
    record = PeerRecord(flags, make_folder(flags, name, library), launch_time)
    return trainer.train(flags, model, record)


def main(name: str, model: str, kind: type[Shared]) -> int:
    """`model` is library:Class."""
    return exit_status_of(lambda: launch(name, model, kind))
