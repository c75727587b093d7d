"""The work of `jitrl evaluate`: play each run under each condition, and store what it scored."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..driver.experiment import require_few_enough
from ..driver.flag_values import Flags, choices, to_arguments
from ..errors import RunError, UsageError, nearest_names, require, warn
from ..plugins.games import describe_opponent
from ..plugins.trust import require_trusted
from ..run_folder import EVALUATIONS, Record, read_json
from ..script.answering import type_of_hint
from ..script.check_flags import FlagType
from ..script.module import as_our_errors, load_file
from ..secrets import shareable
from .recording import Recorded
from .stored import file_for, read_agent
from .worker import serve, write_whole

WHICH_EPISODES = ("seed", "eval_episodes", "eval_num_envs", "eval_max_episode_steps")
HOW_SHOWN = (
    "log_info",
    "log_info_sum",
    "device",
    "async_envs",
    "render",
    "capture_video",
    "video_format",
    "render_fps",
)
CHANGES = (
    "eval_env_id",
    "eval_env_kwargs",
    "eval_env_backend",
    "env_wrappers",
    "eval_sample",
    "action_repeat",
    "checkpoint",
    "opponent",
)
SEED = 1_000_003  # which no run is likely to have had, so that these episodes chose no checkpoint


class OpenedRun(NamedTuple):
    folder: Path
    module: ModuleType
    stored: Any  # its flags

    @property
    def changeable(self) -> set[str]:
        own = vars(self.module.Settings())
        return {*WHICH_EPISODES, *HOW_SHOWN, *CHANGES, *own} - set(self.stored.tied_to_weights())


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run under one condition."""

    module: ModuleType
    folder: Path
    flags: Any
    changes: Record

    @property
    def episodes(self) -> dict[str, int]:
        return {name: getattr(self.flags, name) for name in WHICH_EPISODES}

    @property
    def path(self) -> Path:
        name = json.dumps([self.changes, self.episodes], sort_keys=True).encode()
        return self.folder / EVALUATIONS / f"{hashlib.sha256(name).hexdigest()[:12]}.json"


def has_trained(module: ModuleType, config: Record) -> bool:
    return hashlib.sha256(module.SCRIPT).hexdigest() == config.get("script_sha256")


def choose_file(folder: Path, scripts: list[str]) -> ModuleType:
    """Of those named, the one that trained the run, or else one of its algorithm, or else ours."""
    config = read_json(folder / "config.json")
    named = [load_file(script) for script in scripts]
    alike = [module for module in named if config.get("algorithm") == module.ALGORITHM]
    if not alike:
        return file_for(folder, None)
    candidates = list(alike)
    with contextlib.suppress(UsageError):
        candidates.append(file_for(folder, None))
    return next((module for module in candidates if has_trained(module, config)), alike[0])


def list_conditions(runs: list[OpenedRun], flags: Flags) -> list[Flags]:
    """One for each combination of the flags' values."""
    hints: Record = {}
    for module in {run.module for run in runs}:
        hints |= typing.get_type_hints(module.seams().Flags)
    changeable = set().union(*(run.changeable for run in runs))
    for name in flags.keys() - changeable:
        hint = f"Nearest: {nearest_names(name, changeable)}."
        if name == "risk_level":
            hint = "That needs DPPO trained with --risk-range."
        raise UsageError(f"None of these runs can be played with another {name}. {hint}")

    def type_of(name: str) -> FlagType:
        return FlagType(*type_of_hint(hints[name]))

    sweeps = {name: choices(name, value, type_of) for name, value in flags.items()}
    require_few_enough(len(runs) * math.prod(map(len, sweeps.values())))
    return [
        dict(zip(sweeps, values, strict=True)) for values in itertools.product(*sweeps.values())
    ]


def laid_over(stored: Any, given: Flags) -> Flags:
    """Arguments and wrappers are added to the run's own. Its episodes are like its own, too."""
    flags = {"seed": SEED} | given
    if "eval_env_kwargs" in given:
        arguments = given["eval_env_kwargs"]
        require(isinstance(arguments, dict), '--env-kwargs takes JSON like {"a": 1}.')
        own_arguments = {} if "eval_env_id" in given else stored.eval_env_kwargs
        flags["eval_env_kwargs"] = own_arguments | arguments
    if added := given.get("env_wrappers"):
        own_wrappers = [name for name in stored.env_wrappers if name not in added]
        flags["env_wrappers"] = own_wrappers + added
        flags["eval_env_backend"] = "gymnasium"
    return flags


def make_trial(run: OpenedRun, condition: Flags) -> Trial:
    """A run that cannot take a setting, as PPO cannot take a risk level, is played without it."""
    given = {name: value for name, value in condition.items() if name in run.changeable}
    if isinstance(given.get("env_wrappers"), str):
        given["env_wrappers"] = [given["env_wrappers"]]
    require_trusted(run.folder, vars(run.stored), given)
    arguments = to_arguments({"watch": str(run.folder)} | laid_over(run.stored, given))
    flags = run.module.seams().resolve_flags(arguments)
    changes: Record = {}
    for name, value in given.items():
        if name == "eval_env_kwargs":
            changes |= value
        elif name == "env_wrappers":
            changes[name] = value
        elif name == "opponent":
            changes[name] = describe_opponent(run.module, value)
        elif name not in WHICH_EPISODES + HOW_SHOWN:
            changes[name.removeprefix("eval_")] = getattr(flags, name)
    had = run.stored.env_sources
    if any(had.get(module, digest) != digest for module, digest in flags.env_sources.items()):
        changes["task_code"] = hashlib.sha256(str(flags.env_sources).encode()).hexdigest()[:8]
    return Trial(run.module, run.folder, flags, changes)


def play(trial: Trial, dataset: str | None) -> None:
    module = trial.module
    trial.path.parent.mkdir(exist_ok=True)
    envs = module.seams().evaluation_envs  # It keeps a JAX one, compiled, for the next seed.
    video = trial.path.with_suffix(f".{trial.flags.video_format}")
    with contextlib.closing(envs.open(trial.flags, video)) as env:
        agent, step = read_agent(module, trial.folder, trial.flags, env)
        print(f"{trial.folder} with {json.dumps(shareable(trial.changes))}, ", end="")
        is_for_one = env.players == 1 and not getattr(env, "team", None)
        require(is_for_one or not dataset, "--record is for a task with one agent.")
        played = Recorded(env) if dataset else env
        returns, metrics = module.evaluate(trial.flags, agent, played, step)
        if dataset:
            played.write(Path(dataset), module.longest_episode(trial.flags, env))
    record = {
        "changes": trial.changes,
        "episodes": trial.episodes,
        "step": step,
        "trained_steps": read_json(trial.folder / "result.json").get("env_steps"),
        "metrics": metrics,
        "eval_returns": returns,
    }
    write_whole(trial.path, json.dumps(record, indent=2, allow_nan=False).encode())


@contextlib.contextmanager
def noting_faults(faults: dict[str, Exception]) -> Iterator[None]:
    try:
        yield
    except (UsageError, RunError) as error:
        faults[str(error)] = error


def evaluate_all(
    folders: list[str], flags: Flags, scripts: list[str], record: str | None = None
) -> int:
    """One run's fault does not stop the others. It is named, and sets the exit status."""
    faults: dict[str, Exception] = {}
    runs = []
    for folder in map(Path, folders):
        with noting_faults(faults), as_our_errors(module := choose_file(folder, scripts)):
            runs.append(OpenedRun(folder, module, module.read_flags(folder)))
    trials = {}
    for condition, run in itertools.product(list_conditions(runs, flags) if runs else [], runs):
        with noting_faults(faults), as_our_errors(run.module):
            trial = make_trial(run, condition)
            trials[trial.path] = trial
    is_one = len(trials) <= 1 or not record
    require(is_one, f"--record takes one run under one condition, and these make {len(trials)}.")
    for trial in trials.values():
        with noting_faults(faults), as_our_errors(trial.module):
            play(trial, record)
    if not faults:
        return 0
    *others, last = faults.values()
    for fault in others:
        warn(str(fault))
    raise last


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # envpool's float64 bounds
    serve(evaluate_all)
