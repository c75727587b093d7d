"""The returns that count as 0 and as 1 on each environment."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..driver.reading import read_toml
from ..errors import nearest_names, require, warn
from .grouping import Group
from .loading import StoredRun
from .published import comparable_scores

OWN = "your reference values"
PUBLISHED = "0 and the best published score"
UNTRAINED = "an untrained policy's return and the best final return"
SIZE = "the size of the final returns, as no untrained policy is known to be worse"


class Scale(NamedTuple):
    low: float
    high: float
    source: str

    def normalise(self, returns: np.ndarray) -> np.ndarray:
        """Where every run has the same return, each is the best."""
        return 1 + (returns - self.high) / (self.high - self.low or 1)


def read_references(path: Path, env_ids: list[str]) -> dict[str, Scale]:
    scales = {}
    for env_id, value in read_toml(path).items():
        pair: Any = [value.get("low"), value.get("high")] if isinstance(value, dict) else value
        is_pair = isinstance(pair, list) and len(pair) == 2
        is_sound = is_pair and all(type(each) in (int, float) for each in pair)
        example = f'In {path}, write a low and a higher return: "{env_id}" = [0, 1000].'
        require(is_sound and -math.inf < pair[0] < pair[1] < math.inf, example)
        scales[env_id] = Scale(pair[0], pair[1], OWN)
    if not scales.keys() & env_ids:
        known = nearest_names(next(iter(scales), ""), env_ids)
        warn(f"{path} names none of these environments, so it is not used. Nearest: {known}.")
    return scales


def has_improved(run: StoredRun) -> bool:
    final = run.result.get("eval_return_mean")
    return final is not None and run.untrained_return is not None and run.untrained_return < final


def choose_scale(groups: list[Group]) -> Scale:
    """For the groups of one environment, where the user gave none."""
    published = [comparable_scores(group) for group in groups]
    if all(published):
        return Scale(0, max(each.score for each in published[0]), PUBLISHED)
    returns = np.concatenate([group.final_returns for group in groups])
    best = float(returns.max())
    runs = [run for group in groups for run in group.finished]
    untrained = [run.untrained_return for run in runs if has_improved(run)]
    if untrained:
        return Scale(float(np.median(np.array(untrained))), best, UNTRAINED)
    worst = float(returns.min())
    return Scale(worst - abs(worst), best, SIZE)
