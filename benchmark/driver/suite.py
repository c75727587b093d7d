"""From a suite file and the command line to the plan of a grid."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from ..errors import as_flag, nearest_names, require
from ..script.module import PACKAGE, find_script
from .experiment import Experiment, Plan, expand, require_few_enough
from .flag_values import Flags, with_plain_names
from .reading import read_toml

SHIPPED_SUITES = sorted(path.stem for path in PACKAGE.glob("suites/*.toml"))
TOP_LEVEL_FLAGS = ("time_budget", "total_timesteps", "env_kwargs", "eval_env_kwargs")
KEY_TYPES = {
    "algorithms": list,
    "env_ids": list,
    "seeds": list,
    "prepare": str,
    "cold_cache": bool,
    "flags": dict,
    "algorithm": dict,
    "environment": dict,
}

Suite = dict[str, Any]


def check_suite(suite: Suite, path: Path) -> None:
    known = [*KEY_TYPES, *TOP_LEVEL_FLAGS]
    for key, value in suite.items():
        require(
            key in known,
            f"{path} has the unknown key {key}. Nearest: {nearest_names(key, known)}. A flag of "
            "the runs belongs under [flags].",
        )
        kind = KEY_TYPES.get(key, object)
        require(isinstance(value, kind), f"In {path}, {key} must be a {kind.__name__}.")
    for table, key in [("algorithm", "algorithms"), ("environment", "env_ids")]:
        for entry in suite.get(table, {}):
            is_listed = entry in suite.get(key, [entry])
            require(is_listed, f"{path} has flags for {entry}, which is not among its {key}.")
    for env_id, table in suite.get("environment", {}).items():
        pairs = with_plain_names(table, env_id).get("algorithm", {})
        is_listed = isinstance(pairs, dict) and set(pairs) <= set(suite.get("algorithms", pairs))
        require(is_listed, f"{env_id} has flags for an algorithm that the suite does not list.")


def read_suite(name: str) -> tuple[Suite, Path]:
    """The suite's content, and the folder that its paths start from."""
    path = PACKAGE / "suites" / f"{name}.toml" if name in SHIPPED_SUITES else Path(name)
    require(path.is_file(), f"{name} is neither a file nor one of {', '.join(SHIPPED_SUITES)}.")
    suite = with_plain_names(read_toml(path), str(path))
    check_suite(suite, path)
    return suite, path.parent


def plan_pair(
    suite: Suite, folder: Path, algorithm: str, env_id: str, overrides: Flags
) -> list[Experiment]:
    """The experiments of one algorithm on one environment."""
    for_all = {key: suite[key] for key in TOP_LEVEL_FLAGS if key in suite}
    by_suite = with_plain_names(suite.get("flags", {}), "flags")
    by_algorithm = with_plain_names(suite.get("algorithm", {}).get(algorithm, {}), algorithm)
    by_env = with_plain_names(suite.get("environment", {}).get(env_id, {}), env_id)
    by_both = with_plain_names(by_env.pop("algorithm", {}).get(algorithm, {}), algorithm)
    if str(by_both.pop("skip", False)).lower() == "true":
        return []
    is_variant = "script" in by_algorithm
    name = algorithm if is_variant else Path(algorithm).name.removesuffix(".py")
    script = find_script(str(by_algorithm.pop("script", algorithm)), folder)
    layers = [for_all, by_suite, by_algorithm, by_env, by_both, overrides]
    return expand(name, script, env_id, layers)


def plan_experiments(suite: Suite, folder: Path, overrides: Flags) -> list[Experiment]:
    for key in ("algorithms", "env_ids"):
        require(suite.get(key), f"Give {as_flag(key)}, or a --suite that has {key}.")
        require(all(isinstance(name, str) for name in suite[key]), f"{key} must be names.")
    require_few_enough(len(suite["env_ids"]) * len(suite["algorithms"]))

    experiments: dict[Path, Experiment] = {}
    for env_id, algorithm in itertools.product(suite["env_ids"], suite["algorithms"]):
        for experiment in plan_pair(suite, folder, algorithm, env_id, overrides):
            require(
                experiment.folder not in experiments,
                f"{experiment.name} on {env_id} comes twice. Remove or rename one.",
            )
            experiments[experiment.folder] = experiment
        require_few_enough(len(experiments))
    require(experiments, "The suite skips every one of these algorithms on these environments.")
    return list(experiments.values())


def read_seeds(typed: list[Any]) -> list[int]:
    are_whole = all(re.fullmatch(r"\d+(\.0)?", str(seed)) for seed in typed)
    seeds = [int(str(seed).removesuffix(".0")) for seed in typed] if are_whole else []
    require(
        seeds and len(set(seeds)) == len(seeds),
        f"Seeds must be distinct whole numbers from 0, like [1, 2, 3], not {typed!s:.200}.",
    )
    return seeds


def make_plan(suite_name: str | None, axes: dict[str, Any], overrides: Flags) -> Plan:
    """`axes` holds the algorithms, env_ids and seeds that the command line gave."""
    suite, folder = read_suite(suite_name) if suite_name else ({}, Path())
    suite |= {key: values for key, values in axes.items() if values}
    if given := axes.get("algorithms"):  # These paths start here, and not at the suite.
        variants = suite.get("algorithm", {})
        suite["algorithms"] = [
            os.path.abspath(name) if os.path.isfile(name) and name not in variants else name
            for name in given
        ]
    seeds = read_seeds(suite.get("seeds", [1]))
    experiments = plan_experiments(suite, folder, overrides)
    require_few_enough(len(experiments) * len(seeds))
    return Plan(
        name=Path(suite_name or "grid").stem,
        experiments=experiments,
        seeds=seeds,
        prepare=suite.get("prepare"),
        has_cold_cache=suite.get("cold_cache", False),
    )
