"""Statistics over seeds, after Agarwal et al., 2021 (arXiv 2108.13264)."""

from typing import NamedTuple

import numpy as np
import scipy.stats


class Estimate(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def estimate(values: np.ndarray, resamples: int = 2000) -> Estimate:
    """The interquartile mean over the last axis, and its 95% percentile bootstrap interval."""
    centre = interquartile_mean(values)
    if values.shape[-1] < 2:
        return Estimate(centre, centre * np.nan, centre * np.nan)
    interval = scipy.stats.bootstrap(
        (values,), interquartile_mean, n_resamples=resamples, axis=-1, method="percentile", rng=0
    ).confidence_interval
    return Estimate(centre, interval.low, interval.high)


def estimate_curve(
    curves: list[tuple[np.ndarray, np.ndarray]], points: int = 120
) -> tuple[np.ndarray, Estimate]:
    """Each seed's (x, y) on a shared axis, over the stretch that at least half of them cover."""
    half = (len(curves) - 1) // 2
    first = sorted(x[0] for x, _ in curves)[half]
    last = sorted((x[-1] for x, _ in curves), reverse=True)[half]
    # Seeds under one budget end a little apart. Dropping them one by one would bend the last point.
    last = min(x[-1] for x, _ in curves if x[-1] >= 0.95 * last)
    grid = np.linspace(first, max(first, last), points)
    values = np.stack([np.interp(grid, x, y, np.nan, np.nan) for x, y in curves], axis=-1)
    covered, result = ~np.isnan(values), np.full((3, points), np.nan)
    for seeds in np.unique(covered, axis=0):
        if seeds.any():
            rows = (covered == seeds).all(axis=1)
            result[:, rows] = estimate(values[rows][:, seeds], resamples=300)
    return grid, Estimate(*result)
