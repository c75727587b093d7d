"""config.json: what a run is, and what it has been before each resume."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import os
import platform

import jax

from .algorithm import ALGORITHM, SCRIPT, Settings
from .clock import Progress, share_spent
from .files import FORMAT, Record, write_atomically
from .flags import Flags
from .process import count_cores
from .resolving import SCORED_TASK_SETTINGS
from .run_folder import RunFolder
from .tracking import tracking_account

RECORDED_LIBRARIES = ("jax", "flax", "optax", "numpy", "envpool", "gymnasium")
SCORING_SETTINGS = (*SCORED_TASK_SETTINGS, "eval_episodes", "eval_max_episode_steps", "eval_sample")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def new_config(flags: Flags) -> Record:
    config: Record = {"format": FORMAT, "algorithm": ALGORITHM, "run_id": os.urandom(8).hex()}
    if flags.init_from:  # Its folder may move, and a report must still know what it was.
        parent = RunFolder(flags.init_from).read_config()
        config["parent"] = {key: parent.get(key) for key in ("run_id", "algorithm", "settings")}
    return config


def with_budgets_it_had(flags: Flags, folder: RunFolder, progress: Progress) -> Flags:
    """A budget that is spent already ends the run where it stands, and the record must say so."""
    had = folder.read_flags()
    had_ended = share_spent(had, progress.step, progress.seconds) >= 1
    return dataclasses.replace(
        flags,
        total_timesteps=had.total_timesteps if had_ended else progress.step,
        time_budget=had.time_budget,
    )


def remember(config: Record, key: str, earlier: object) -> None:
    config[key] = [*config.get(key, []), earlier]


def record_trainer(folder: RunFolder, config: Record, flags: Flags, devices: int) -> None:
    """Note who trains from here on. Whatever trained before, and was different, stays on record."""
    now = {
        "script_sha256": hashlib.sha256(SCRIPT).hexdigest(),
        "own_settings": list(vars(Settings())),
        "versions": library_versions(),
        "device": jax.devices()[0].device_kind,
        "cores": count_cores(),
        "devices": devices,
    }
    if folder.checkpoints():
        earlier_script = config["script_sha256"]
        if earlier_script != now["script_sha256"]:
            remember(config, "earlier_scripts", earlier_script)
            script = folder.path / "script.py"
            if script.exists():
                script.replace(script.with_name(f"script_{earlier_script[:8]}.py"))
        earlier_sources = config["settings"].get("env_sources", flags.env_sources)
        if earlier_sources != flags.env_sources:
            remember(config, "earlier_env_sources", earlier_sources)
        earlier_machine = {
            key: config.get(key, now[key]) for key in ("versions", "device", "cores", "devices")
        }
        if not earlier_machine.items() <= now.items():
            remember(config, "earlier_machines", earlier_machine)
    config |= now


def record_scoring(folder: RunFolder, config: Record, flags: Flags, step: int) -> None:
    """A final score outlasts its result.json, and no best policy is chosen across conditions."""
    stored = folder.read_flags()
    had = {name: getattr(stored, name) for name in sorted(SCORING_SETTINGS)}
    result = folder.read_result()
    if result.get("eval_returns"):
        kept = {key: result.get(key) for key in ("env_steps", "eval_return_mean", "eval_returns")}
        remember(config, "earlier_results", kept | had)
    has_changed = any(getattr(flags, name) != value for name, value in had.items())
    if has_changed and flags.eval_episodes:
        config["scored_anew_after_step"] = step
        best = folder.checkpoint_path("best")
        if best.exists():
            best.replace(folder.checkpoint_path(f"best_until_step_{step}"))


def write_config(
    folder: RunFolder, flags: Flags, step: int, trains: bool, seeds: int, devices: int
) -> Record:
    """For a run that starts or goes on at this step, as one of so many `seeds` in its process."""
    config = folder.read_config() if flags.resume else new_config(flags)
    if flags.resume:
        record_scoring(folder, config, flags, step)
    if trains:
        record_trainer(folder, config, flags, devices)
    if seeds > 1:
        config["seeds_in_process"] = max(seeds, config.get("seeds_in_process", 1))
    if flags.track:
        config["tracking_account"] = tracking_account(config["run_id"])
    config["settings"] = vars(flags)
    config["env_backend"] = flags.env_backend
    config["eval_env_backend"] = flags.eval_env_backend or flags.env_backend
    folder.write_config(config)
    if trains:
        write_atomically(folder.path / "script.py", SCRIPT)
    return config
