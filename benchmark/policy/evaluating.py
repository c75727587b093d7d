"""The work of `jitrl evaluate`: play each run under each condition, and store what it scored."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import RunError, UsageError, nearest, require, warn
from ..run_folder import EVALUATIONS, INCIDENTAL, read_json, write_atomically
from ..script.quick_flags import QuickFlags
from ..suite import Flags, to_arguments
from .stored import as_our_errors, file_for, load_file, read_agent
from .worker import serve

EPISODES = ("seed", "eval_episodes", "eval_num_envs", "eval_max_episode_steps")  # which are played
SHOWN = (
    "log_info",
    "log_info_sum",
    "device",
    "async_envs",
    "render",
    "capture_video",
    "render_fps",
)
CHANGES = ("eval_env_id", "eval_env_kwargs", "eval_env_backend", "env_wrappers", "eval_sample")
CHANGES += ("action_repeat", "checkpoint")  # type: ignore[assignment]
SEED = 1_000_003  # which no run is likely to have had, so that these episodes chose no checkpoint

quick_flags = functools.cache(QuickFlags)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run under one condition."""

    module: ModuleType
    folder: Path
    flags: Any
    changes: dict[str, Any]

    @property
    def episodes(self) -> dict[str, int]:
        return {name: getattr(self.flags, name) for name in EPISODES}

    @property
    def path(self) -> Path:
        name = json.dumps([self.changes, self.episodes], sort_keys=True).encode()
        return self.folder / EVALUATIONS / f"{hashlib.sha256(name).hexdigest()[:12]}.json"


def choose_file(folder: Path, scripts: list[str]) -> ModuleType:
    """Of those named, the one that trained the run, or else one of its algorithm, or else ours."""
    config = read_json(folder / "config.json")
    named = {hashlib.sha256(load_file(script).SCRIPT).hexdigest(): script for script in scripts}
    script = named.get(config.get("script_sha256", ""))
    alike = [each for each in scripts if config.get("algorithm") == load_file(each).ALGORITHM]
    if not script and alike:
        with contextlib.suppress(UsageError):
            ours = file_for(folder, None)
            if hashlib.sha256(ours.SCRIPT).hexdigest() == config.get("script_sha256"):
                return ours
    return file_for(folder, script or next(iter(alike), None))


def make_trial(module: ModuleType, folder: Path, stored: Any, given: Flags) -> Trial:
    """Arguments and wrappers are laid over the run's own."""
    flags, changes = dict(given), dict[str, Any]()
    if "eval_env_kwargs" in given:
        require(
            isinstance(given["eval_env_kwargs"], dict), '--env-kwargs takes JSON like {"a": 1}.'
        )
        kept = {} if "eval_env_id" in given else stored.eval_env_kwargs
        flags["eval_env_kwargs"] = kept | given["eval_env_kwargs"]
    if added := given.get("env_wrappers"):
        own = [name for name in stored.env_wrappers if name not in added]
        flags |= dict(env_wrappers=own + added, eval_env_backend="gymnasium")
    arguments = to_arguments({"watch": str(folder)} | flags)
    try:
        resolved = quick_flags(module).resolve(arguments)
    except (ValueError, KeyError):  # The file's own parser words it.
        resolved = module.resolve_flags(arguments)
    for name in (name for name in given if name not in EPISODES + SHOWN):
        value = (
            given[name] if name in ("eval_env_kwargs", "env_wrappers") else getattr(resolved, name)
        )
        changes |= value if name == "eval_env_kwargs" else {name.removeprefix("eval_"): value}
    return Trial(module, folder, resolved, changes)


def plan_trials(runs: dict[Path, tuple[ModuleType, Any]], conditions: list[Flags]) -> list[Trial]:
    """A run that cannot take a setting, as PPO cannot take a risk level, is played without it."""
    _, largest = max(runs.values(), key=lambda run: run[1].eval_episodes)
    shared = {name: getattr(largest, name) for name in EPISODES} | {"seed": SEED}
    shared["eval_episodes"] = shared["eval_episodes"] or 10
    takes = {
        folder: {*EPISODES, *SHOWN, *CHANGES, *vars(module.Settings())}
        - {*stored.tied_to_weights()}
        for folder, (module, stored) in runs.items()
    }
    taken = set().union(*takes.values())
    for name in conditions[0].keys() - taken:
        hint = f"Nearest: {nearest(name, taken)}."
        hint = "That needs DPPO trained with --risk-range." if name == "risk_level" else hint
        raise UsageError(f"None of these runs can be played with another {name}. {hint}")
    trials = {}
    for condition in conditions:
        for folder, (module, stored) in runs.items():
            given = {name: value for name, value in condition.items() if name in takes[folder]}
            with as_our_errors(module):
                trial = make_trial(module, folder, stored, shared | given)
            trials[trial.path] = trial
    return list(trials.values())


class Player:
    """Keeps the last JAX environment, and so its compiled steps, for the next seed's policy."""

    def __init__(self) -> None:
        self.kept: dict[str, Any] = {}

    def environment(self, trial: Trial) -> Any:
        settings = {k: v for k, v in vars(trial.flags).items() if k not in INCIDENTAL}
        key = repr([trial.module, settings, trial.flags.observation_origin])
        env = self.kept.get(key) or trial.module.make_evaluation_env(trial.flags)
        self.kept = {key: env} if env.flags.env_backend == "jax" else {}
        return env

    def play(self, trial: Trial) -> None:
        module, env = trial.module, self.environment(trial)
        with contextlib.ExitStack() as unless_it_is_played:
            unless_it_is_played.callback(env.close)
            agent, step = read_agent(module, trial.folder, trial.flags, env)
            unless_it_is_played.pop_all()
        trial.path.parent.mkdir(exist_ok=True)
        episodes = module.evaluate(trial.flags, agent, trial.path.with_suffix(".mp4"), env)
        print(f"{trial.folder} with {json.dumps(trial.changes)}, ", end="")
        record = {
            "changes": trial.changes,
            "episodes": trial.episodes,
            "step": step,
            "trained_steps": read_json(trial.folder / "result.json").get("env_steps"),
            "metrics": module.announce_evaluation(episodes, step, set()),
            "eval_returns": [episode["return"] for episode in episodes],
        }
        write_atomically(trial.path, json.dumps(record, indent=2, allow_nan=False).encode())


def evaluate_all(folders: list[str], conditions: list[Flags], scripts: list[str]) -> int:
    """One run's fault does not stop the others. It is named, and sets the exit status."""
    runs, faults, player = {}, dict[str, Exception](), Player()
    for folder in map(Path, folders):
        try:
            with as_our_errors(module := choose_file(folder, scripts)):
                runs[folder] = module, module.RunFolder(folder).read_flags()
        except UsageError as error:
            faults[str(error)] = error
    for trial in plan_trials(runs, conditions) if runs else []:
        try:
            with as_our_errors(trial.module):
                player.play(trial)
        except (UsageError, RunError) as error:
            faults[str(error)] = error
    for message in list(faults)[:-1]:
        warn(message)
    if faults:
        raise list(faults.values())[-1]
    return 0


if __name__ == "__main__":
    serve(evaluate_all)
