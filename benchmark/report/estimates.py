"""A centre and a 95% interval over the seeds of one experiment."""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats

ENOUGH_SEEDS = 10  # With fewer, an outcome of one seed in four can go unseen one time in twenty.

Series = tuple[np.ndarray, np.ndarray]  # x and y


class Estimate(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def trimmed_estimate(values: np.ndarray, cut: int) -> Estimate:
    """The mean over the last axis without `cut` values at each end, and the t interval of Tukey and
    McLaughlin, 1963, from the winsorised variance. With no cut, that is Student's. With one, it
    covers a point or two too little in small samples, so it is taken at 96%."""
    count, ordered = values.shape[-1], np.sort(values, axis=-1)
    middle = ordered[..., cut : count - cut]
    centre, kept = middle.mean(axis=-1), count - 2 * cut
    if kept < 2:
        return Estimate(centre, centre * np.nan, centre * np.nan)
    winsorised = np.clip(ordered, middle[..., :1], middle[..., -1:])
    error = np.sqrt(count * winsorised.var(axis=-1) / (kept * (kept - 1)))
    reach = scipy.stats.t.ppf(0.98 if cut else 0.975, kept - 1) * error
    return Estimate(centre, centre - reach, centre + reach)


def estimate(values: np.ndarray, resamples: int = 0) -> Estimate:
    """The interquartile mean over the last axis. `resamples` is accepted, and has no effect."""
    return trimmed_estimate(values, cut=values.shape[-1] // 4)


def estimate_mean(values: np.ndarray) -> Estimate:
    return trimmed_estimate(values, cut=0)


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
    last = sorted((x[-1] for x, _ in curves), reverse=True)[(len(curves) - 1) // 2]
    grid = np.linspace(first, max(first, last), points)
    return grid, np.stack([np.interp(grid, x, y) for x, y in curves], axis=-1)


def estimate_curve(curves: list[Series], points: int = 120) -> tuple[np.ndarray, Estimate]:
    grid, values = on_one_axis(curves, points)
    return grid, estimate(values)
