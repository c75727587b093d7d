"""The figures of each environment."""

import concurrent.futures
import functools
import itertools
import multiprocessing
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ..driver.hardware import usable_cores
from ..files import file_name
from .curves import AXES, Panel, band_of, curve_of, panels_of
from .estimates import estimate, statistic_name
from .grouping import Group
from .options import ReportOptions
from .style import Look, Pictures, colour, draw_curve, look, name_axis, panel_figure, wrap

FEWEST_TO_SHARE = 10  # environments, from which their figures are drawn on several cores
BAND_NAMES = {
    "interval": "95% interval",
    "deviation": "standard deviation",
    "range": "range of the seeds",
    "seeds": "each seed",
}


def draw_panel(axes: Axes, groups: list[Group], panel: Panel, band: str | None) -> None:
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


def make_legend(groups: list[Group], panel: Panel, band: str | None) -> dict[str, Look]:
    legend: dict[str, Look] = {group.label: look(group.style) for group in groups}
    runs = [run for group in groups for run in group.runs]
    if any(len(run.series.get(key, [])) > 1 for run in runs for key in panel.keys[1:]):
        legend["(training)"] = {"color": "grey", "linestyle": "-"}
        legend["(evaluation)"] = {"color": "grey", "linestyle": "--"}
    for kind in sorted({band_of(group, band) for group in groups if len(group.runs) > 1}):
        width = 0.5 if kind == "seeds" else 6
        legend[f"({BAND_NAMES[kind]})"] = {"color": "grey", "alpha": 0.3, "linewidth": width}
    return legend


def draw_environment(groups: list[Group], out: Path, options: ReportOptions) -> Pictures:
    """Write a PNG and a PDF of each panel. The first is named after the environment alone."""
    env_id = groups[0].env_id
    pictures: Pictures = {}
    for panel in panels_of(groups, options.metrics):
        subject = f"{panel.name} by {AXES[panel.along]}"
        name = file_name(f"{env_id} {subject}" if pictures else env_id)
        path = pictures[f"{env_id}: {subject}"] = out / f"{name}.png"
        with panel_figure(path, env_id, make_legend(groups, panel, options.band)) as axes:
            draw_panel(axes, groups, panel, options.band)

    path = out / f"{file_name(f'{env_id} final return')}.png"
    with panel_figure(path, env_id, {group.label: look(group.style) for group in groups}) as axes:
        draw_final_returns(axes, groups)
    return pictures | {f"{env_id}: final return": path}


def draw_all(
    by_env: dict[str, list[Group]], out: Path, options: ReportOptions
) -> dict[str, Pictures]:
    """Draw every environment. That is most of a report's time, so many share the cores."""
    draw = functools.partial(draw_environment, out=out, options=options)
    workers = min(len(usable_cores()), 8)
    if len(by_env) < FEWEST_TO_SHARE or workers == 1:
        return {env_id: draw(groups) for env_id, groups in by_env.items()}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        return dict(zip(by_env, pool.map(draw, by_env.values()), strict=True))
