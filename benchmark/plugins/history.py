"""Complete a run's config.json: the plug-ins' part, and what the run was before each resume."""

from __future__ import annotations

import hashlib
import os
from types import ModuleType
from typing import Any

from ..errors import warn
from ..files import Record, read_json
from ..run_folder import edited_modules, share_of_budget
from .environment import Environment
from .flags import VIEWING_SETTINGS, Flags, changed_plugin_flags
from .versions import task_libraries

SCORING_SETTINGS = (
    "eval_env_backend",
    "eval_env_id",
    "eval_env_kwargs",
    "eval_episodes",
    "eval_max_episode_steps",
    "eval_sample",
)


def tracking_account(run_id: str) -> str:
    """Hash the W&B key at hand, to tell later whether it is the one that a run began with."""
    from requests.utils import get_netrc_auth  # Only a tracked run pays for this import.

    _, stored_key = get_netrc_auth(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")) or (
        "",
        "",
    )
    key = os.environ.get("WANDB_API_KEY") or stored_key
    return hashlib.sha256(f"{run_id} {key}".encode()).hexdigest()[:16]


def remember(config: Record, key: str, earlier: object) -> None:
    config[key] = [*config.get(key, []), earlier]


def record_spent_budget(run: Any, stored: Flags) -> None:
    """Record the budget that a run really had, if the given one was spent before this start."""
    step = run.counters.step
    seconds = run.launch_time - run.time_zero
    if run.fraction_at(step, seconds) < 1:
        return
    warn("The budget is already spent. Raise --total-timesteps or --time-budget.")
    had_ended = share_of_budget({"step": step, "time": seconds}, dict(vars(stored))) >= 1
    run.config["settings"] = run.config["settings"] | {
        "total_timesteps": stored.total_timesteps if had_ended else step,
        "time_budget": stored.time_budget,
    }


def record_scoring(run: Any, stored: Flags) -> None:
    """Keep a final score beyond its result.json, and choose no best policy across conditions."""
    had = {name: getattr(stored, name) for name in SCORING_SETTINGS}
    result = read_json(run.folder / "result.json")
    if result.get("eval_returns"):
        kept = {key: result.get(key) for key in ("env_steps", "eval_return_mean", "eval_returns")}
        remember(run.config, "earlier_results", kept | had)

    has_changed = any(getattr(run.flags, name) != value for name, value in had.items())
    if has_changed and run.flags.eval_episodes:
        run.config["scored_anew_after_step"] = run.counters.step
        for best in run.folder.glob("checkpoints/best.npz"):
            best.replace(best.with_stem(f"best_until_step_{run.counters.step}"))


def complete_config(algorithm: ModuleType, run: Any, devices: int, seeds: int) -> None:
    """Add to a run's config before it is written. It is one of so many `seeds` in its process."""
    config = run.config
    flags = run.flags
    is_plain = not isinstance(run.env, Environment)
    changed = changed_plugin_flags(flags) - VIEWING_SETTINGS - {"render_fps", "env_sources"}
    config["needs_jitrl"] = bool(changed) or not is_plain
    config["eval_env_backend"] = flags.eval_env_backend or flags.env_backend
    config["devices"] = devices
    if getattr(run.env, "team", None) and run.env.players == 1:
        config["return_over_agents"] = "mean"
    libraries = task_libraries(flags, run.env)
    config["versions"] = config["versions"] | libraries
    config["task_libraries"] = sorted(libraries)
    if seeds > 1:
        config["seeds_in_process"] = max(seeds, config.get("seeds_in_process", 1))
    if flags.track:
        config["tracking_account"] = tracking_account(config["run_id"])
    if not flags.resume:
        return

    stored = algorithm.read_flags(run.folder)
    record_scoring(run, stored)
    if run.saved_step is not None:
        record_spent_budget(run, stored)
        stored_settings = read_json(run.folder / "config.json")["settings"]
        if edited_modules(stored_settings.get("env_sources", {}), flags.env_sources):
            remember(config, "earlier_env_sources", stored.env_sources)
