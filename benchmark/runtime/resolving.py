"""From a command line to a run's settings."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from .acting import can_sample
from .algorithm import NAMES_ABOVE, Settings
from .devices import check_devices, select_device
from .episodes import RUNTIME_METRICS
from .errors import UsageError, as_flag, require, require_at_most
from .files import Record
from .flags import CommandFlags, Flags, evaluation_flags, wants_pictures
from .parsing import given_flags
from .presets import preset_for
from .process import warn_once
from .run_folder import RunFolder
from .sharing import shareable
from .sources.finding import SOURCES, find_source
from .tracking import tracking_account
from .trust import classes_named, modules_named, require_trusted
from .user_code import GIVEN_OBJECTS, hash_own_modules, import_name, is_from_python

TASK_SETTINGS = {"env_id", "env_backend", "env_kwargs", "env_wrappers"}
SCORED_TASK_SETTINGS = {"eval_env_id", "eval_env_backend", "eval_env_kwargs"}
INPUT_SETTINGS = {
    "actor_keys",
    "frame_stack",
    "legacy_spaces",
    "cells_as_categories",
    "observation_origin",
}
ORIGIN_SETTINGS = {"seed", "exp_name", "run_dir", "init_from", "checkpoint"}
VIEWING_SETTINGS = {"device", "devices", "render", "capture_video", "checkpoint"}


def require_own_names() -> None:
    """The two halves of a file share one namespace, in which the runtime has the last word."""
    taken = [name for name, value in NAMES_ABOVE.items() if globals().get(name, value) is not value]
    require(
        not taken,
        f"This file defines {', '.join(taken)} above its banner, and the runtime below needs that "
        "name for itself. Rename yours.",
    )


def names_on_resume(stored: Flags) -> tuple[set[str], set[str]]:
    """Which settings are inherited, and which cannot change."""
    fixed = {*vars(Settings()), *TASK_SETTINGS, *INPUT_SETTINGS, *ORIGIN_SETTINGS}
    return set(vars(stored)), fixed | {"action_repeat", "action_masks"}


def names_on_watch(stored: Flags) -> tuple[set[str], set[str]]:
    inherited = set(vars(stored)) - VIEWING_SETTINGS
    if not stored.eval_episodes:
        inherited.remove("eval_episodes")
    return inherited, {*stored.tied_to_weights(), *INPUT_SETTINGS}


def names_on_warm_start(stored: Flags, env_id: str) -> tuple[set[str], set[str]]:
    fixed = {*stored.tied_to_weights(), *INPUT_SETTINGS}
    inherited = {*fixed, "action_repeat"}
    if env_id == stored.env_id:
        inherited |= {*TASK_SETTINGS, *SCORED_TASK_SETTINGS, "async_envs", "action_masks"}
    if hasattr(stored, "free_to_retrain"):
        fixed -= set(stored.free_to_retrain())
    return inherited, fixed


def inherited_flags(given: Record) -> Record:
    """What the run that is resumed, watched or started from hands on."""
    opened = given.get("resume") or given.get("init_from")
    watched = given.get("watch")
    require(not (opened and watched), "Give only one of --resume, --watch and --init-from.")
    if not (opened or watched):
        return {}
    folder = RunFolder(str(opened or watched))
    stored = folder.read_flags(whole=bool(given.get("resume")))
    if given.get("resume"):
        names, fixed = names_on_resume(stored)
    elif watched:
        names, fixed = names_on_watch(stored)
    else:
        names, fixed = names_on_warm_start(stored, given.get("env_id", stored.env_id))

    for name in sorted(fixed & given.keys()):
        had = getattr(stored, name)
        value = tuple(given[name]) if isinstance(given[name], list) else given[name]
        require(
            value == had,
            f"{as_flag(name)} cannot change: {folder.name} has {shareable(had)}. Leave it out, or "
            "start anew.",
        )
    inherited = {name: getattr(stored, name) for name in names - given.keys()}
    require_trusted(folder.path, inherited, given)
    if given.get("resume") and inherited.get("track"):
        config = folder.read_config()
        if config.get("tracking_account") != tracking_account(config.get("run_id", "")):
            warn_once("This run is not known to be your W&B account's. To log it, give --track.")
            inherited["track"] = False
    return inherited


def backends_for(flags: Flags, given: Record) -> Record:
    """The sources of training, and of an evaluation on another id."""
    backend = find_source(flags.env_id, flags.env_backend, bool(flags.env_wrappers)).name
    other_id = given.get("eval_env_id")
    if not other_id or given.get("eval_env_backend"):
        return {"env_backend": backend}
    try:
        other = find_source(other_id, backend)
    except UsageError:
        other = find_source(other_id, "auto")
    return {"env_backend": backend, "eval_env_backend": other.name}


def step_budget_for(given: Record, inherited: Record, preset: Record) -> Record:
    """A time budget lifts a step budget, unless the user chose that one."""
    is_chosen = "total_timesteps" in given or inherited.get("steps_given")
    if given.get("resume") and is_chosen is None:  # The first release did not note it.
        is_preset = inherited["total_timesteps"] == preset["total_timesteps"]
        is_chosen = inherited.get("time_budget") or not is_preset
    if given.get("time_budget") and not is_chosen:
        return {"steps_given": False, "total_timesteps": None}
    return {"steps_given": bool(is_chosen)}


def hash_task(flags: Flags) -> dict[str, str]:
    modules = [module for _, _, module in modules_named(vars(flags))]
    for task in (flags, evaluation_flags(flags)):
        modules += find_source(task.env_id, task.env_backend).modules_behind(task.env_id)
    hashes = hash_own_modules(modules)
    for _, name in classes_named(vars(flags)):
        if is_from_python(name):
            import_name(name)  # which asks for it, if it has not been given
            hashes[name] = GIVEN_OBJECTS[name].digest
    return hashes


def check_flags(flags: Flags, given: Record) -> None:
    scored = evaluation_flags(flags)
    training = SOURCES[flags.env_backend]
    scoring = SOURCES[scored.env_backend]
    require_at_most(
        flags,
        num_envs=training.most_envs(flags),
        eval_num_envs=scoring.most_envs(flags),
        eval_episodes=10**6,
        action_repeat=10**4,
    )
    can_wrap = scoring.takes_wrappers and (training.takes_wrappers or flags.watch)
    require(can_wrap or not flags.env_wrappers, "--env-wrappers need the gymnasium backend.")
    is_shown = flags.watch or wants_pictures(flags)
    require(flags.eval_episodes or not is_shown, "There is nothing to show in --eval-episodes 0.")
    require(
        can_sample() or not flags.eval_sample, "This file's act takes no key, so cannot sample."
    )

    sums = {f"{key}_sum" for key in flags.log_info_sum}
    for key in given.get("log_info", ()):
        is_taken = key in RUNTIME_METRICS or key in sums
        require(
            not is_taken, f"--log-info {key} would hide a metric. Rename it in the environment."
        )
    Settings.check(flags)
    check_devices(flags)


def check_new_task(flags: Flags) -> None:
    for task in (flags, evaluation_flags(flags)):
        SOURCES[task.env_backend].check_new_run(task)


def read_command(arguments: Sequence[str]) -> Record:
    """The flags that were given, in the form in which a run stores them."""
    given = given_flags(CommandFlags, arguments, __doc__)
    if given.pop("resume_if_present", False):
        require(given.get("run_dir"), "--resume-if-present needs a --run-dir.")
        if Path(given["run_dir"], "config.json").exists():
            given["resume"] = given.pop("run_dir")
    if given.get("resume") and given.get("env_backend") == "auto":
        del given["env_backend"]
    if given.get("init_from"):
        given["init_from"] = os.path.abspath(given["init_from"])
    return given


def resolve_flags(arguments: Sequence[str]) -> Flags:
    """A given flag beats a stored run's, which beats a preset, which beats the default."""
    require_own_names()
    given = read_command(arguments)
    inherited = inherited_flags(given)
    chosen = Flags(**inherited | given)
    require_at_most(chosen, devices=1024, frame_stack=256)
    select_device(chosen)
    backends = backends_for(chosen, given)
    preset = preset_for(dataclasses.replace(chosen, **backends))
    step_budget = step_budget_for(given, inherited, preset)

    flags = Flags(**preset | inherited | given | backends | step_budget)
    check_flags(flags, given)
    flags = dataclasses.replace(flags, env_sources=hash_task(flags))
    if not (flags.resume or flags.watch):
        check_new_task(flags)
    return flags
