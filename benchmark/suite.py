"""From a suite file and the command line to the runs of a grid."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import nearest, require
from .script.list_flags import ask_for_list_flags
from .suites.reading import read_toml
from .suites.spelling import tidy_flags, tidy_value

PACKAGE = Path(__file__).parent
SHIPPED_SUITES = sorted(path.stem for path in PACKAGE.glob("suites/*.toml"))
PEERS = ("sb3_ppo", "sb3_sac", "sbx_ppo", "sbx_sac", "rejax_ppo", "brax_ppo")
MOST_RUNS = 100_000

# A list makes a sweep, except for a flag that takes several values, which sweeps over lists. These
# are known to, and the script is asked about any other.
LIST_FLAGS = (
    "hidden_sizes",
    "log_info",
    "log_info_sum",
    "risk_range",
    "env_wrappers",
    "actor_keys",
)
TOP_LEVEL_FLAGS = ("time_budget", "total_timesteps", "env_kwargs", "eval_env_kwargs")
DRIVER_FLAGS = ("env_id", "seed", "exp_name", "run_dir", "resume", "watch", "print_config", "help")
KEY_TYPES = {
    "algorithms": list,
    "env_ids": list,
    "seeds": list,
    "prepare": str,
    "flags": dict,
    "algorithm": dict,
    "environment": dict,
}

Flags = dict[str, Any]  # as a suite or the command line gives them, by name


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An algorithm with its flags on one environment. With a seed, it is a run."""

    name: str
    script: Path
    env_id: str
    flags: Flags

    @property
    def folder(self) -> Path:
        return Path(file_name(self.env_id), file_name(self.name))

    def arguments(self, seed: int) -> list[str]:
        return to_arguments(dict(env_id=self.env_id, exp_name=self.name, seed=seed) | self.flags)


def file_name(text: str) -> str:
    """Safe on any file system, and different for different texts."""
    safe = re.sub(r"^[.-]|[^\w.,=+-]", "_", text.replace(" ", ","), flags=re.ASCII)
    if safe == text.replace(" ", ",") and len(safe) <= 100:
        return safe
    return f"{safe[:100]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def to_words(value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for part in value for word in to_words(part)]
    return [json.dumps(value, default=str) if isinstance(value, dict) else str(value)]


def to_arguments(flags: Flags) -> list[str]:
    arguments = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            arguments += [f"--{name}", *to_words(value)]
    return arguments


def from_arguments(arguments: list[str]) -> Flags:
    """Flags that the command line passes on. As in a suite, several values make a sweep."""
    words: dict[str, list[str]] = {}
    for word in arguments:
        if word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            current = words[name.replace("-", "_")] = value
        else:
            require(words, f"{word!r} belongs to no flag.")
            current.append(word)
    flags: Flags = {}
    for name, values in words.items():
        if values or name in LIST_FLAGS or name.endswith("env_kwargs"):
            flags[name] = tidy_value(name, values)
        else:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
    return flags


@functools.cache
def shipped_scripts() -> dict[str, Path]:
    algos = PACKAGE / "algos" if (PACKAGE / "algos").is_dir() else PACKAGE.parent / "algos"
    paths = [*algos.glob("[a-z]*.py"), *(PACKAGE / "peers" / f"{peer}.py" for peer in PEERS)]
    return {path.stem: path.resolve() for path in paths}


def find_script(name: str, folder: Path) -> Path:
    """One of ours by its name, or else a file. A relative path starts at `folder`."""
    known = shipped_scripts()
    script = known.get(name, folder / os.path.expanduser(name))
    require(script.is_file(), f"{name} is neither a file nor one of {', '.join(sorted(known))}.")
    return script.resolve()


def read_suite(name: str) -> tuple[dict[str, Any], Path]:
    """The suite's content, and the folder that its paths start from."""
    path = PACKAGE / "suites" / f"{name}.toml" if name in SHIPPED_SUITES else Path(name)
    require(path.is_file(), f"{name} is neither a file nor one of {', '.join(SHIPPED_SUITES)}.")
    suite, known = with_underscores(read_toml(path), str(path)), [*KEY_TYPES, *TOP_LEVEL_FLAGS]
    for key, value in suite.items():
        remedy = f"Nearest: {nearest(key, known)}. A flag of the runs belongs under [flags]."
        require(key in known, f"{path} has the unknown key {key}. {remedy}")
        kind = KEY_TYPES.get(key, object)
        require(isinstance(value, kind), f"In {path}, {key} must be a {kind.__name__}.")
    for table, key in [("algorithm", "algorithms"), ("environment", "env_ids")]:
        for entry in suite.get(table, {}):
            listed = entry in suite.get(key, [entry])
            require(listed, f"{path} has flags for {entry}, which is not among its {key}.")
    return suite, path.parent


def with_underscores(table: Any, where: str) -> Flags:
    return tidy_flags(table, where)


def choices(name: str, value: Any, list_flags: Callable[[], list[str]] = list) -> list[Any]:
    """The values that a flag sweeps over: usually one. `list_flags` asks the script."""
    if not isinstance(value, list):
        return [value]
    is_flat = not any(isinstance(part, list | dict) for part in value)
    if is_flat and (name in LIST_FLAGS or (len(value) != 1 and name in list_flags())):
        return [value]
    require(value, f"{name} has an empty list of values.")
    return value


def combine(
    layers: list[Flags], list_flags: Callable[[], list[str]] = list
) -> dict[str, list[Any]]:
    """Later layers win. Arguments for the environment are merged key by key."""
    sweeps: dict[str, list[Any]] = {}
    for name, value in itertools.chain.from_iterable(layer.items() for layer in layers):
        require(name not in DRIVER_FLAGS, f"The driver sets --{name.replace('_', '-')} itself.")
        is_misplaced = name in ("algorithms", "env_ids", "seeds", "prepare")
        require(not is_misplaced, f"{name} is no flag. Put it above the suite's first [table].")
        values, earlier = choices(name, value, list_flags), sweeps.get(name, [])
        if earlier and all(isinstance(part, dict) for part in earlier + values):
            values = [old | new for old in earlier for new in values]
        sweeps[name] = values
    return sweeps


def require_few_enough(runs: int) -> None:
    require(runs <= MOST_RUNS, f"A grid has at most {MOST_RUNS:,} runs. Split this one.")


def expand(
    name: str,
    script: Path,
    env_id: str,
    layers: list[Flags],
    ask: Callable[[Path], list[str]] = ask_for_list_flags,
) -> list[Experiment]:
    sweeps, experiments = combine(layers, lambda: ask(script)), []
    require_few_enough(math.prod(map(len, sweeps.values())))
    for values in itertools.product(*sweeps.values()):
        flags = dict(zip(sweeps, values, strict=True))
        swept = [f"{key}={'x'.join(to_words(flags[key]))}" for key in flags if sweeps[key][1:]]
        experiments.append(Experiment(" ".join([name, *swept]), script, env_id, flags))
    return experiments


def plan_experiments(suite: dict[str, Any], folder: Path, overrides: Flags) -> list[Experiment]:
    for key in ("algorithms", "env_ids"):
        require(suite.get(key), f"Give --{key.replace('_', '-')}, or a --suite that has {key}.")
        require(all(isinstance(name, str) for name in suite[key]), f"{key} must be names.")
    shared = [{key: suite[key] for key in TOP_LEVEL_FLAGS if key in suite}]
    shared.append(with_underscores(suite.get("flags", {}), "flags"))

    require_few_enough(len(suite["env_ids"]) * len(suite["algorithms"]))
    experiments, ask = [], functools.cache(ask_for_list_flags)
    for env_id, algorithm in itertools.product(suite["env_ids"], suite["algorithms"]):
        by_algorithm = with_underscores(suite.get("algorithm", {}).get(algorithm, {}), algorithm)
        by_env = with_underscores(suite.get("environment", {}).get(env_id, {}), env_id)
        pairs = by_env.pop("algorithm", {})
        known = isinstance(pairs, dict) and set(pairs) <= set(suite.get("listed", pairs))
        require(known, f"{env_id} has flags for an algorithm that the suite does not list.")
        by_both = with_underscores(pairs.get(algorithm, {}), algorithm)
        if by_both.pop("skip", False):
            continue
        name = algorithm if "script" in by_algorithm else Path(algorithm).name.removesuffix(".py")
        script = find_script(str(by_algorithm.pop("script", algorithm)), folder)
        layers = [*shared, by_algorithm, by_env, by_both, overrides]
        experiments += expand(name, script, env_id, layers, ask)
        require_few_enough(len(experiments))

    require(experiments, "The suite skips every one of these algorithms on these environments.")
    seen = set()
    for experiment in experiments:
        twice = f"{experiment.name} on {experiment.env_id} comes twice. Remove or rename one."
        require(experiment.folder not in seen, twice)
        seen.add(experiment.folder)
    return experiments


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    experiments: list[Experiment]
    seeds: list[int]
    prepare: str | None  # module:function, called with each experiment's settings before it runs


def make_plan(suite_name: str | None, axes: dict[str, list | None], overrides: Flags) -> Plan:
    """`axes` holds the algorithms, env_ids and seeds that the command line gave."""
    suite, folder = read_suite(suite_name) if suite_name else ({}, Path())
    if "algorithms" in suite:
        suite["listed"] = suite["algorithms"]
    suite |= {key: values for key, values in axes.items() if values}
    if given := axes.get("algorithms"):  # These paths start here, and not at the suite.
        tables = suite.get("algorithm", {})
        suite["algorithms"] = [
            os.path.abspath(name) if os.path.isfile(name) and name not in tables else name
            for name in given
        ]
    seeds = [
        int(float(seed)) if re.fullmatch(r"\d{1,15}(\.0)?", str(seed)) else seed
        for seed in suite.get("seeds", [1])
    ]
    whole = seeds and all(type(seed) is int and seed >= 0 for seed in seeds)
    remedy = f"Seeds must be distinct whole numbers from 0, like [1, 2, 3], not {seeds!s:.200}."
    require(whole and len(set(seeds)) == len(seeds), remedy)
    experiments = plan_experiments(suite, folder, overrides)
    require_few_enough(len(experiments) * len(seeds))
    return Plan(Path(suite_name or "grid").stem, experiments, seeds, suite.get("prepare"))
