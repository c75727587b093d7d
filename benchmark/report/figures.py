"""One figure for each environment."""

import concurrent.futures
import itertools
import multiprocessing
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ..hardware import usable_cores
from ..suite import file_name
from .curves import AXES, curve_of, panels_of
from .loading import Group
from .style import PANEL_HEIGHT, Look, colour, column_figure, draw_curve, look, name_axis, wrap
from .summary import final_estimate


def draw_curves(axes: Axes, groups: list[Group], keys: tuple[str, str], along: int) -> None:
    """`keys` names the training metric, drawn solid, and the evaluation one, drawn dashed."""
    for group, key in itertools.product(groups, keys):
        if curve := curve_of(group, key, along):
            draw_curve(axes, curve, group.style, "-" if key == keys[0] else "--")
    name_axis(axes, AXES[along])


def draw_final_returns(axes: Axes, groups: list[Group]) -> None:
    for index, group in enumerate(groups):
        if final := final_estimate(group):
            returns, shade = group.final_returns, colour(group.style)
            axes.plot([index, index], [final.low, final.high], color=shade, lw=6, alpha=0.3)
            axes.plot(np.full(len(returns), index), returns, linestyle="", **look(group.style))
            axes.plot(index, final.centre, "_", color="black", markersize=11)
    axes.set(xticks=[], xlim=(-0.7, len(groups) - 0.3), ylabel="final return")
    axes.set_xlabel("each seed, their interquartile mean and its interval")


def draw_environment(groups: list[Group], out: Path) -> Path:
    """Writes a PNG and a PDF, and returns the path of the PNG."""
    path, panels = out / f"{file_name(groups[0].env_id)}.png", panels_of(groups)
    legend: dict[str, Look] = {group.label: look(group.style) for group in groups}
    if any(curve_of(group, "eval/return", 0) for group in groups):
        legend["(training)"], legend["(evaluation)"] = (dict(c="grey", ls=s) for s in ("-", "--"))
    heights = [PANEL_HEIGHT] * len(panels) + [0.75 * PANEL_HEIGHT]
    with column_figure(path, groups[0].env_id, heights, legend) as (*curves, final):
        for axes, (name, keys, along) in zip(curves, panels, strict=True):
            axes.set_ylabel(wrap(name.replace("_", " "), 22))
            draw_curves(axes, groups, keys, along)
        draw_final_returns(final, groups)
    return path


def draw_all(groups: list[Group], out: Path) -> dict[str, Path]:
    """The PNG of each environment. Drawing is most of a report's time, so many share the cores."""
    by_env = {key: list(part) for key, part in itertools.groupby(groups, lambda g: g.env_id)}
    if len(by_env) < 20 or len(usable_cores()) == 1:
        return {env_id: draw_environment(part, out) for env_id, part in by_env.items()}
    workers, context = min(len(usable_cores()), 8), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        paths = pool.map(draw_environment, by_env.values(), itertools.repeat(out))
        return dict(zip(by_env, paths, strict=True))
