"""From a command line to a run's settings, with the plug-ins' flags and backends."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax

from ..errors import RunError, UsageError, as_flag, require, warn
from ..files import Record, read_json
from ..flag_types import raising_tyro_errors
from ..literals import parse_arguments
from ..spelling import DEEPEST_NESTING, nesting_of
from .backends import SOURCES, candidate_sources, find_source, open_source
from .datasets import dataset_settings
from .devices import add_spare_threads, check_devices, offer_cores
from .environment import Environment
from .envpool_envs import EnvpoolSource, share_egl
from .flags import (
    HIDES_A_METRIC,
    VIEWING_SETTINGS,
    Flags,
    PluginFlags,
    evaluation_flags,
    wants_pictures,
)
from .games import require_fit_for_games
from .goals import hindsight_obstacle
from .history import tracking_account
from .identity import GIVEN_OBJECTS, hash_own_modules, import_name, imports_in, is_from_python
from .trust import classes_named, require_trusted
from .versions import task_modules

INPUT_SETTINGS = {  # which are tied to the weights
    "actor_keys",
    "frame_stack",
    "agent_indicator",
    "global_state",
    "legacy_spaces",
    "cells_as_categories",
    "spaces_version",
    "observation_origin",
}
TASK_SETTINGS = {"env_wrappers", "action_masks"}
WARM_START_SETTINGS = {"eval_env_id", "eval_env_backend", "eval_env_kwargs", "async_envs"}
TRAIT_WORDS = {"images", "goals", "hindsight", "long", "coarse", "no-images", "no-goals"}
LONG_EPISODE = 100  # steps, past which an episode limit is long
COARSE_RATE = 20  # steps in a real second, or fewer
LOGGED_NAMES = {  # under train/ or eval/, which an info value therefore cannot have
    "return",
    "length",
    "is_cut",
    "episode_return",
    "episode_length",
    "max_episode_steps",
    "return_std",
    "return_worst_tenth",
    "success_rate",
    "window",
    "steps_per_second",
    "mean_reward",
    "budget_spent",
    "eval_seconds",
    "cut_episodes",
    "cut_at_length",
    "non_finite_endings",
    "return_at_target",
}


def with_stored_arguments(arguments: Sequence[str]) -> list[str]:
    """Rewrite --env-kwargs as a run stores them, which keeps tuples and infinity."""
    words: list[str] = []
    for word in arguments:
        words += (
            word.split("=", 1) if word.replace("_", "-").startswith("--env-kwargs=") else [word]
        )
    for index, flag in enumerate(words[:-1]):
        if flag.replace("_", "-") == "--env-kwargs":
            with contextlib.suppress(
                ValueError, RecursionError, UsageError
            ):  # The flag refuses it.
                words[index + 1] = json.dumps(parse_arguments(words[index + 1]))
    return words


def read_command(algorithm: ModuleType, arguments: Sequence[str]) -> Record:
    """Parse the flags that were given, into the form in which a run stores them."""
    with raising_tyro_errors():
        given = algorithm.parse_arguments(with_stored_arguments(arguments), plugin=PluginFlags)
    for name, value in given.items():
        is_shallow = nesting_of(value) <= DEEPEST_NESTING
        require(is_shallow, f"{as_flag(name)} is nested more than {DEEPEST_NESTING} deep.")
    if given.pop("resume_if_present", False):
        require(given.get("run_dir"), "--resume-if-present needs a --run-dir.")
        if Path(given["run_dir"], "config.json").exists():
            given["resume"] = given.pop("run_dir")
    if given.get("resume") and given.get("env_backend") == "auto":
        del given["env_backend"]
    if given.get("opponent"):  # Two policies that never sample would repeat one game.
        given.setdefault("eval_sample", True)
    if given.get("init_from"):
        given["init_from"] = os.path.abspath(given["init_from"])
    return given


def inherited_plugin_settings(stored: Flags, given: Record, folder: Path) -> Record:
    inherited = set(vars(PluginFlags()))
    fixed = INPUT_SETTINGS
    if given.get("resume"):
        fixed = INPUT_SETTINGS | TASK_SETTINGS
        keeps_dataset = bool(given.get("dataset", stored.dataset)) == bool(stored.dataset)
        require(keeps_dataset, "A resumed run cannot gain or lose a --dataset. Use --init-from.")
    elif given.get("watch"):
        inherited -= VIEWING_SETTINGS
    elif given.get("env_id", stored.env_id) == stored.env_id:
        inherited = INPUT_SETTINGS | TASK_SETTINGS | WARM_START_SETTINGS
    else:
        inherited = INPUT_SETTINGS
    for name in sorted(fixed & given.keys()):
        is_same = given[name] == getattr(stored, name)
        require(is_same, f"{as_flag(name)} cannot change from its value in {folder}/config.json.")
    return {name: getattr(stored, name) for name in inherited}


def with_stored_settings(algorithm: ModuleType, given: Record) -> Record:
    """Add what a stored run hands on, once the code that it names is seen to be trusted."""
    chosen = algorithm.with_stored_settings(given)
    path = given.get("resume") or given.get("init_from") or given.get("watch")
    if not path:
        return chosen
    folder = Path(path)
    stored = algorithm.read_flags(folder, any_algorithm=True)  # The file has checked that.
    chosen = inherited_plugin_settings(stored, given, folder) | chosen
    require_trusted(folder, {name: chosen[name] for name in chosen.keys() - given.keys()}, given)

    if given.get("resume") and stored.track and "track" not in given:
        config = read_json(folder / "config.json")
        account = tracking_account(config.get("run_id", ""))
        chosen["track"] = config.get("tracking_account") == account
        if not chosen["track"]:
            warn("This run is not known to be your W&B account's. To log it, give --track.")
    return chosen


def backends_for(flags: Flags, given: Record) -> Record:
    """Find the backends of training, and of an evaluation on another id."""
    backend = find_source(flags.env_id, flags.env_backend, bool(flags.env_wrappers)).name
    other_id = given.get("eval_env_id")
    if not other_id or given.get("eval_env_backend"):
        return {"env_backend": backend}
    try:
        other = find_source(other_id, backend)
    except UsageError:
        other = find_source(other_id, "auto")
    return {"env_backend": backend, "eval_env_backend": other.name}


def traits_of(algorithm: ModuleType, flags: Flags, known_words: set[str]) -> set[str]:
    """Ask the environment what only it can tell. It is opened only if a preset depends on it."""
    open_questions = [set(name.split()) - known_words for name in algorithm.PRESETS]
    is_asked = any(words and words <= TRAIT_WORDS for words in open_questions)
    if not is_asked or flags.resume or flags.watch:
        return set()
    one_instance = dataclasses.replace(flags, num_envs=1, async_envs=False, frame_stack=1)
    try:
        with contextlib.chdir(Path.cwd()):  # An environment may change the working folder.
            env = Environment(algorithm, open_source(algorithm, one_instance, seed=0))
            with contextlib.closing(env):
                traits = {
                    "images": bool(env.image_shapes),
                    "goals": env.has_goals,
                    "hindsight": not hindsight_obstacle(env),
                    "long": (env.episode_limit or 0) > LONG_EPISODE,
                    "coarse": env.source.frame_rate <= COARSE_RATE,
                }
    except (UsageError, RunError):  # The run will open it too, and say what is wrong.
        return set()
    return {word for word, is_there in traits.items() if is_there}


def hash_sources(algorithm: ModuleType, flags: Flags) -> dict[str, str]:
    """Hash the user's code behind the task, and the modules that the algorithm file imports."""
    helpers = imports_in(algorithm.SCRIPT.partition(b"\n# ==== Core")[0], package="")
    hashes = hash_own_modules([*task_modules(flags), *helpers])
    for _, name in classes_named(dict(vars(flags))):
        if is_from_python(name):
            import_name(name)  # which asks for it, if it has not been given
            hashes[name] = GIVEN_OBJECTS[name].digest
    return hashes


def can_sample(algorithm: ModuleType) -> bool:
    has_memory = hasattr(algorithm, "act_with_memory")
    return has_memory or len(inspect.signature(algorithm.act).parameters) > 4


def check_flags(algorithm: ModuleType, flags: Flags, given: Record) -> None:
    scored = evaluation_flags(flags)
    training = SOURCES[flags.env_backend]
    scoring = SOURCES[scored.env_backend]
    can_wrap = scoring.takes_wrappers and (training.takes_wrappers or flags.watch)
    require(can_wrap or not flags.env_wrappers, "--env-wrappers need the gymnasium backend.")
    can_wait = not (flags.staggered_starts and training.steps_in_python)
    require(can_wait, "--staggered-starts needs the envpool or the jax backend.")
    is_shown = wants_pictures(flags)
    require(flags.eval_episodes or not is_shown, "There is nothing to show in --eval-episodes 0.")
    is_playable = can_sample(algorithm) or not flags.eval_sample
    require(is_playable, "This file's act takes no key, so it cannot sample.")
    taken = LOGGED_NAMES | {f"{key}_sum" for key in flags.log_info_sum}
    for key in given.get("log_info", ()):
        require(key not in taken, f"--log-info {key} {HIDES_A_METRIC}")
    is_game = hasattr(algorithm, "Games")
    if is_game:
        require_fit_for_games(flags)
    require(is_game or not flags.opponent, "--opponent needs a run of ppo_selfplay.py.")
    require(flags.watch or not flags.opponent, "--opponent is for --watch and jitrl evaluate.")
    check_devices(algorithm, flags)
    for task in (flags, scored):
        if task.env_backend == "envpool":
            algorithm.require_faithful_task(task)


def resolve_flags(algorithm: ModuleType, arguments: Sequence[str]) -> Flags:
    """Let a given flag beat a stored run's, which beats a preset, which beats the default."""
    given = read_command(algorithm, arguments)
    chosen = with_stored_settings(algorithm, given)
    task = algorithm.seams().Flags(**chosen)
    limits = dict(devices=1024, frame_stack=256, eval_episodes=10**6, action_repeat=10**4)
    algorithm.require_at_most(task, **limits)
    offer_cores(algorithm, task.devices)
    add_spare_threads(algorithm, task)
    algorithm.select_device(task)

    if EnvpoolSource in candidate_sources(task.env_id, task.env_backend, bool(task.env_wrappers)):
        share_egl()
        with contextlib.suppress(algorithm.UsageError):  # The backend will say that it is missing.
            algorithm.import_envpool(task.env_id)  # in less time than the backend would take
    backends = backends_for(task, given)
    task = dataclasses.replace(task, **backends)
    training = SOURCES[task.env_backend]
    scoring = SOURCES[evaluation_flags(task).env_backend]
    algorithm.require_at_most(
        task, num_envs=training.most_envs(task), eval_num_envs=scoring.most_envs(task)
    )
    words = {task.env_id, *training.family_of(task.env_id), training.name}
    words |= traits_of(algorithm, task, {*words, jax.default_backend()})
    defaults = training.defaults_of(task.env_id)
    if task.dataset and not task.watch:
        words.add("dataset")
        chosen |= dataset_settings(algorithm, task.dataset, chosen)
    flags = algorithm.apply_presets(given, chosen | backends, words, defaults)
    if "num_envs" not in chosen:
        flags = training.fit_presets(algorithm, flags)
    check_flags(algorithm, flags, given)
    return dataclasses.replace(flags, env_sources=hash_sources(algorithm, flags))
