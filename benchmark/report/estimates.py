"""A centre and a 95% interval over the seeds of one experiment."""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats

FEWEST_TO_TRIM = 6  # Below, too few values are left, and the interval grows far past Student's.
ENOUGH_SEEDS = 10  # With fewer, an outcome of one seed in four can go unseen one time in twenty.

Series = tuple[np.ndarray, np.ndarray]  # x and y


class Estimate(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def trimmed_estimate(values: np.ndarray, cut: int) -> Estimate:
    """The mean over the last axis without `cut` values at each end, and the t interval of Tukey and
    McLaughlin, 1963, from the winsorised variance. With no cut, that is Student's. With one, it
    covers about a point too little in small samples, so it is taken at 95.6%."""
    count = values.shape[-1]
    kept = count - 2 * cut
    ordered = np.sort(values, axis=-1)
    middle = ordered[..., cut : count - cut]
    centre = middle.mean(axis=-1)
    if kept < 2:
        return Estimate(centre, centre * np.nan, centre * np.nan)
    winsorised = np.clip(ordered, middle[..., :1], middle[..., -1:])
    error = np.sqrt(count * winsorised.var(axis=-1) / (kept * (kept - 1)))
    reach = scipy.stats.t.ppf(0.978 if cut else 0.975, kept - 1) * error
    return Estimate(centre, centre - reach, centre + reach)


def estimate_mean(values: np.ndarray) -> Estimate:
    return trimmed_estimate(values, cut=0)


def estimate_metric(name: str, values: np.ndarray) -> Estimate:
    """Estimate a logged value's mean over seeds. The interval of a rate stays within 0 and 1."""
    is_total = "return" in name or name.endswith("_sum")
    is_rate = not is_total and values.min() >= 0 and values.max() <= 1
    mean = estimate_mean(values)
    return Estimate(*np.clip(mean, 0, 1)) if is_rate else mean


def estimate(values: np.ndarray) -> Estimate:
    """Over the last axis: the interquartile mean, or the mean of too few seeds to trim."""
    seeds = values.shape[-1]
    return trimmed_estimate(values, cut=seeds // 4 if seeds >= FEWEST_TO_TRIM else 0)


def statistic_name(seeds: int) -> str:
    return "interquartile mean" if seeds >= FEWEST_TO_TRIM else "mean"


def caveat(seeds: int, low: float | None, high: float | None) -> str:
    """What stands beside an interval that cannot promise its 95%."""
    if low is None or high is None or math.isnan(low):
        return ""
    if low == high:
        return "no spread seen"
    return "few seeds: approximate" if seeds < ENOUGH_SEEDS else ""


def on_one_axis(curves: list[Series], points: int) -> Series:
    """From where all have begun to where half have ended, as x and (points, curves). One that has
    ended keeps its last value: if it dropped out, the others would seem to jump."""
    first = max(x[0] for x, _ in curves)
    ends = sorted((x[-1] for x, _ in curves), reverse=True)
    last = ends[(len(curves) - 1) // 2]
    grid = np.linspace(first, max(first, last), points)
    return grid, np.stack([np.interp(grid, x, y) for x, y in curves], axis=-1)


def with_band(values: np.ndarray, band: str) -> Estimate:
    """The centre over the last axis, between the edges of this kind of band."""
    interval = estimate(values)
    centre = interval.centre
    if band == "interval" or values.shape[-1] < 2:
        return interval
    if band == "deviation":
        deviation = values.std(axis=-1, ddof=1)
        return Estimate(centre, centre - deviation, centre + deviation)
    if band == "range":
        return Estimate(centre, values.min(axis=-1), values.max(axis=-1))
    return Estimate(centre, centre * np.nan, centre * np.nan)  # The seeds are drawn instead.
