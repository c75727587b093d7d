"""An algorithm with its flags on one environment, and the experiments that a sweep stands for."""

import dataclasses
import functools
import itertools
import json
import math
from pathlib import Path
from typing import Any

from ..errors import as_flag, require
from ..files import file_name
from ..script.check_flags import flag_type
from ..secrets import shareable
from .flag_values import AskType, Flags, choices, to_arguments, to_words

MOST_RUNS = 100_000
DRIVER_FLAGS = ("env_id", "seed", "exp_name", "run_dir", "resume", "watch", "print_config", "help")
SUITE_KEYS = ("algorithms", "env_ids", "seeds", "prepare")

Sweeps = dict[str, list[Any]]  # the values of each flag: usually one


@dataclasses.dataclass(frozen=True)
class Experiment:
    """With a seed, it is a run."""

    name: str
    script: Path
    env_id: str
    flags: Flags
    stored_name: str = ""  # what the first two releases called it, in grids that they began

    @property
    def folder(self) -> Path:
        return Path(file_name(self.env_id), file_name(self.name))

    def arguments(self, seed: int) -> list[str]:
        own = {"env_id": self.env_id, "exp_name": self.name, "seed": seed}
        return to_arguments(own | self.flags)

    def command(self, seed: int = 1) -> list[str]:
        return [str(self.script), *self.arguments(seed)]


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    experiments: list[Experiment]
    seeds: list[int]
    prepare: str | None  # module:function, called with each experiment's settings before it runs
    has_cold_cache: bool = False  # No run reads what an earlier one has compiled.


def require_few_enough(runs: int) -> None:
    require(runs <= MOST_RUNS, f"A grid has at most {MOST_RUNS:,} runs. Split this one.")


def combine(layers: list[Flags], ask_type: AskType) -> Sweeps:
    """Later layers win. Arguments for the environment are merged key by key."""
    sweeps: Sweeps = {}
    for layer in layers:
        for name, value in layer.items():
            require(name not in DRIVER_FLAGS, f"The driver sets {as_flag(name)} itself.")
            require(
                name not in SUITE_KEYS,
                f"{name} is not a flag. Put it above the suite's first [table].",
            )
            values = choices(name, value, ask_type)
            earlier = sweeps.get(name, [])
            if earlier and all(isinstance(part, dict) for part in earlier + values):
                values = [old | new for old in earlier for new in values]
            sweeps[name] = values
    return sweeps


def shown_value(name: str, value: Any, among: list[Any]) -> str:
    """Values that look alike once their secrets and folders are hidden get a number each."""

    def hidden(each: Any) -> str:
        return "x".join(to_words(shareable({name: each})[name]))

    distinct = list({json.dumps(each, sort_keys=True): each for each in among}.values())
    alike = [each for each in distinct if hidden(each) == hidden(value)]
    return hidden(value) + (f"#{alike.index(value) + 1}" if len(alike) > 1 else "")


def name_choices(name: str, values: list[Any]) -> list[str]:
    """What each of a swept flag's values adds to a name. Of a table, only the keys that differ."""
    if not all(isinstance(value, dict) for value in values):
        if to_words(shareable({name: values})[name]) == to_words(values):
            return [f"{name}={'x'.join(to_words(value))}" for value in values]
        return [f"{name}={shown_value(name, value, values)}" for value in values]
    pieces: list[list[str]] = [[] for _ in values]
    for key in dict.fromkeys(key for value in values for key in value):
        column = [value.get(key) for value in values]
        if any(each != column[0] for each in column):
            label = f"eval_{key}" if name == "eval_env_kwargs" else key
            for own, each in zip(pieces, column, strict=True):
                own.append(f"{label}={shown_value(key, each, column)}")
    return [" ".join(own) for own in pieces]


def expand(name: str, script: Path, env_id: str, layers: list[Flags]) -> list[Experiment]:
    """An experiment for each combination of the swept flags' values."""
    sweeps = combine(layers, functools.partial(flag_type, script))
    require_few_enough(math.prod(map(len, sweeps.values())))
    labels = {flag: name_choices(flag, values) for flag, values in sweeps.items() if values[1:]}
    experiments = []
    for indices in itertools.product(*(range(len(values)) for values in sweeps.values())):
        chosen = dict(zip(sweeps, indices, strict=True))
        flags = {flag: sweeps[flag][index] for flag, index in chosen.items()}
        brief = [labels[flag][chosen[flag]] for flag in labels]
        whole = [f"{flag}={'x'.join(to_words(flags[flag]))}" for flag in labels]
        experiment = Experiment(
            name=" ".join([name, *brief]),
            script=script,
            env_id=env_id,
            flags=flags,
            stored_name=" ".join([name, *whole]),
        )
        experiments.append(experiment)
    return experiments
