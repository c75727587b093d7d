"""Every line that a figure shows, computed once for the figure and for curves.csv."""

import math
from typing import NamedTuple

import numpy as np

from ..tables import Rows
from .estimates import Estimate, estimate_curve
from .loading import Group

STEP, TIME = 0, 1  # columns of a run's series
AXES = ("step", "time")


class Curve(NamedTuple):
    env_id: str  # empty for a curve across environments
    label: str
    metric: str
    axis: str
    x: np.ndarray
    y: Estimate
    runs: int


def curve_of(group: Group, key: str, along: int) -> Curve | None:
    if (key, along) not in group.curves:
        series = [run.series[key] for run in group.runs if len(run.series.get(key, [])) > 1]
        group.curves[key, along] = None
        if series:
            x, y = estimate_curve([(points[:, along], points[:, 2]) for points in series])
            group.curves[key, along] = Curve(
                group.env_id, group.label, key, AXES[along], x, y, len(series)
            )
    return group.curves[key, along]


def panels_of(groups: list[Group]) -> list[tuple[str, tuple[str, str], int]]:
    """For one environment: each panel's name, its training and evaluation metric, and its axis."""
    extras = dict.fromkeys(key for group in groups for run in group.runs for key in run.info_keys)
    returns = [("return", ("train/episode_return", "eval/return"), along) for along in (STEP, TIME)]
    return returns + [(key, (f"train/{key}", f"eval/{key}"), STEP) for key in extras]


def curves_of(groups: list[Group]) -> list[Curve]:
    """Those in one environment's figure."""
    wanted = [(key, along) for _, keys, along in panels_of(groups) for key in keys]
    return [curve for group in groups for each in wanted if (curve := curve_of(group, *each))]


def curve_rows(curves: list[Curve]) -> Rows:
    return [
        dict(env_id=curve.env_id, algorithm=curve.label, metric=curve.metric, axis=curve.axis)
        | dict(x=x, y=y, low=None if math.isnan(low) else low)
        | dict(high=None if math.isnan(high) else high, runs=curve.runs)
        for curve in curves
        for x, y, low, high in np.column_stack([curve.x, *curve.y]).tolist()
    ]
