"""Every line that a figure shows, computed once for the figure and for curves.csv."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import nearest_names, require
from .estimates import Estimate, on_one_axis, with_band
from .grouping import Group
from .loading import SHORTENED_RETURN, STEP, TIME, VALUE, StoredRun
from .tables import Rows

AXES = {STEP: "step", TIME: "time"}
FEWEST_FOR_A_BAND = 4  # seeds
POINTS = 120  # of a curve


class Curve(NamedTuple):
    env_id: str  # empty for a curve across environments
    label: str
    metric: str
    axis: str
    x: np.ndarray
    y: Estimate
    runs: int
    seeds: np.ndarray | None = None  # (points, runs), where each is drawn


class Panel(NamedTuple):
    name: str
    keys: tuple[str, ...]  # the metric that is drawn solid, and any that is drawn dashed
    along: int = STEP


def band_of(group: Group, band: str | None) -> str:
    """Choose the default band. The interval of very few seeds would fill the axes."""
    return band or ("seeds" if len(group.runs) < FEWEST_FOR_A_BAND else "interval")


def curve_of(group: Group, key: str, along: int, band: str | None) -> Curve | None:
    band = band_of(group, band)
    if (key, along) not in group.curves:
        group.curves[key, along] = None
        series = [run.series[key] for run in group.runs if key in run.series]
        if series:
            is_a_point = all(len(points) == 1 for points in series)
            pairs = [(points[:, along], points[:, VALUE]) for points in series]
            x, values = on_one_axis(pairs, 1 if is_a_point else POINTS)
            group.curves[key, along] = Curve(
                env_id=group.env_id,
                label=group.label,
                metric=key,
                axis=AXES[along],
                x=x,
                y=with_band(values, band),
                runs=len(series),
                seeds=values if band == "seeds" else None,
            )
    return group.curves[key, along]


def require_logged(runs: list[StoredRun], metrics: Sequence[str]) -> None:
    logged = set().union(*(run.logged_keys for run in runs))
    for key in metrics:
        is_logged = {key, f"train/{key}", f"eval/{key}"} & logged
        require(is_logged, f"No run has logged {key}. Nearest: {nearest_names(key, logged)}.")


def panels_of(groups: list[Group], metrics: Sequence[str]) -> list[Panel]:
    """For one environment. A metric's name may leave out train/ and eval/, and then means both."""
    runs = [run for group in groups for run in group.runs]
    present = set().union(*(run.series for run in runs))
    panels = [Panel("return", ("train/episode_return", "eval/return"), along) for along in AXES]
    if SHORTENED_RETURN in present:
        panels.append(Panel("return in shortened training episodes", (SHORTENED_RETURN,)))
    for name in dict.fromkeys([*(key for run in runs for key in run.info_keys), *metrics]):
        keys = (name,) if name in present else (f"train/{name}", f"eval/{name}")
        if present.intersection(keys):
            panels.append(Panel(name, keys))
    return panels


def curves_of(groups: list[Group], metrics: Sequence[str], band: str | None) -> list[Curve]:
    """Those in one environment's figure."""
    panels = panels_of(groups, metrics)
    wanted = dict.fromkeys((key, panel.along) for panel in panels for key in panel.keys)
    curves = (curve_of(group, key, along, band) for group in groups for key, along in wanted)
    return [curve for curve in curves if curve]


def curve_rows(curves: list[Curve]) -> Rows:
    rows = []
    for curve in curves:
        names = {
            "env_id": curve.env_id,
            "algorithm": curve.label,
            "metric": curve.metric,
            "axis": curve.axis,
        }
        for x, y, low, high in np.column_stack([curve.x, *curve.y]).tolist():
            band = {"low": None, "high": None} if math.isnan(low) else {"low": low, "high": high}
            rows.append(names | {"x": x, "y": y, **band, "runs": curve.runs})
    return rows
