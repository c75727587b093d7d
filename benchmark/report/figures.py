"""One figure for each environment."""

import concurrent.futures
import functools
import itertools
import multiprocessing
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ..driver.hardware import usable_cores
from ..files import file_name
from .curves import AXES, Panel, curve_of, panels_of
from .estimates import estimate, statistic_name
from .grouping import Group
from .options import ReportOptions
from .style import PANEL_HEIGHT, Look, colour, column_figure, draw_curve, look, name_axis, wrap

FEWEST_TO_SHARE = 20  # environments, from which their figures are drawn on several cores
BAND_NAMES = {
    "interval": "95% interval",
    "deviation": "standard deviation",
    "range": "range of the seeds",
    "seeds": "each seed",
}


def draw_panel(axes: Axes, groups: list[Group], panel: Panel, band: str) -> None:
    for group, key in itertools.product(groups, panel.keys):
        if curve := curve_of(group, key, panel.along, band):
            is_first = key == panel.keys[0]
            draw_curve(axes, curve, group.style, "-" if is_first else "--")
    name_axis(axes, AXES[panel.along])
    axes.set_ylabel(wrap(panel.name.replace("_", " "), 22))


def draw_seeds(axes: Axes, group: Group, place: int) -> None:
    """A column: the interval, each seed's final return upon it, and a mark at their centre."""
    returns = group.final_returns
    centre, low, high = estimate(returns)
    axes.plot([place, place], [low, high], color=colour(group.style), linewidth=6, alpha=0.3)
    axes.plot(np.full(returns.size, place), returns, linestyle="", **look(group.style))
    axes.plot(place, centre, "_", color="black", markersize=11)


def draw_final_returns(axes: Axes, groups: list[Group]) -> None:
    for place, group in enumerate(groups):
        if group.final_returns.size:
            draw_seeds(axes, group, place)
    axes.set(xticks=[], xlim=(-0.7, len(groups) - 0.3), ylabel="final return")

    counts = [group.final_returns.size for group in groups]
    if max(counts) > 1:
        statistics = {statistic_name(count) for count in counts if count}
        centre_name = statistics.pop() if len(statistics) == 1 else "centre"
        axes.set_xlabel(f"each seed, their {centre_name} and its interval")


def make_legend(groups: list[Group], band: str) -> dict[str, Look]:
    legend: dict[str, Look] = {group.label: look(group.style) for group in groups}
    runs = [run for group in groups for run in group.runs]
    if any(len(run.series.get("eval/return", [])) > 1 for run in runs):
        legend["(training)"] = {"color": "grey", "linestyle": "-"}
        legend["(evaluation)"] = {"color": "grey", "linestyle": "--"}
    if any(len(group.runs) > 1 for group in groups):
        width = 0.5 if band == "seeds" else 6
        legend[f"({BAND_NAMES[band]})"] = {"color": "grey", "alpha": 0.3, "linewidth": width}
    return legend


def draw_environment(groups: list[Group], out: Path, wishes: ReportOptions) -> Path:
    """Writes a PNG and a PDF, and returns the path of the PNG."""
    env_id = groups[0].env_id
    path = out / f"{file_name(env_id)}.png"
    panels = panels_of(groups, wishes.metrics)
    heights = [PANEL_HEIGHT] * len(panels) + [0.75 * PANEL_HEIGHT]
    legend = make_legend(groups, wishes.band)
    with column_figure(path, env_id, heights, legend) as (*upper, lowest):
        for axes, panel in zip(upper, panels, strict=True):
            draw_panel(axes, groups, panel, wishes.band)
        draw_final_returns(lowest, groups)
    return path


def draw_all(by_env: dict[str, list[Group]], out: Path, wishes: ReportOptions) -> dict[str, Path]:
    """The PNG of each environment. Drawing is most of a report's time, so many share the cores."""
    draw = functools.partial(draw_environment, out=out, wishes=wishes)
    workers = min(len(usable_cores()), 8)
    if len(by_env) < FEWEST_TO_SHARE or workers == 1:
        return {env_id: draw(groups) for env_id, groups in by_env.items()}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        return dict(zip(by_env, pool.map(draw, by_env.values()), strict=True))
