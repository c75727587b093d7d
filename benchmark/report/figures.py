"""One figure for each environment."""

import concurrent.futures
import itertools
import multiprocessing
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ..hardware import usable_cores
from ..suite import file_name
from .estimates import estimate_curve
from .loading import Group
from .summary import final_estimate

STYLE = {
    "text.parse_math": False,  # A name with $ in it is still a name.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,
}
STEP, TIME = 0, 1
PANEL_HEIGHT, LEGEND_LINE = 3.4, 0.24  # inches


def colour(index: int) -> tuple[float, float, float, float]:
    return matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)


def draw_curves(axes: Axes, groups: list[Group], keys: tuple[str, str], along: int) -> None:
    """`keys` names the training metric, drawn solid, and the evaluation one, drawn dashed."""
    for (index, group), key in itertools.product(enumerate(groups), keys):
        series = [run.series[key] for run in group.runs if len(run.series.get(key, [])) > 1]
        if series:
            x, curve = estimate_curve([(points[:, along], points[:, 2]) for points in series])
            axes.plot(x, curve.centre, "-" if key == keys[0] else "--", color=colour(index))
            axes.fill_between(x, curve.low, curve.high, color=colour(index), alpha=0.15, lw=0)
    axes.set_xlabel("environment steps" if along == STEP else "seconds from launch")
    axes.set_xlim(left=0)
    if along == STEP:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_final_returns(axes: Axes, groups: list[Group]) -> None:
    for index, group in enumerate(groups):
        if final := final_estimate(group):
            returns = np.array([run.result.get("eval_return_mean") for run in group.finished])
            axes.plot([index, index], [final.low, final.high], color=colour(index), lw=7, alpha=0.3)
            axes.plot(np.full(len(returns), index), returns, ".", color=colour(index))
            axes.plot(index, final.centre, "_", color=colour(index), markersize=18, mew=2)
    axes.set(
        xticks=[], xlim=(-0.7, len(groups) - 0.3), ylabel="final return", xlabel="a dot a seed"
    )


def draw_environment(groups: list[Group], out: Path) -> Path:
    """Writes a PNG and a PDF, and returns the path of the PNG."""
    extras = list(dict.fromkeys(key for g in groups for run in g.runs for key in run.info_keys))
    rows = 1 + (len(extras) + 2) // 3
    legend_columns = 3 if max(len(group.label) for group in groups) < 45 else 1
    legend_height = LEGEND_LINE * (1 + (len(groups) + 1) // legend_columns) + 0.1
    height = rows * PANEL_HEIGHT + legend_height
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(12, height))
        margins = dict(left=0.06, right=0.99, bottom=(legend_height + 0.5) / height)
        grid = figure.add_gridspec(
            rows, 3, top=1 - 0.45 / height, wspace=0.25, hspace=0.3, **margins
        )
        figure.suptitle(groups[0].env_id, y=1 - 0.1 / height)
        for along in (STEP, TIME):
            axes = figure.add_subplot(grid[along], ylabel="return")
            draw_curves(axes, groups, ("train/episode_return", "eval/return"), along)
        draw_final_returns(figure.add_subplot(grid[2]), groups)
        for place, key in enumerate(extras, start=3):
            axes = figure.add_subplot(grid[place], ylabel=key.replace("_", " "))
            draw_curves(axes, groups, (f"train/{key}", f"eval/{key}"), STEP)

        lines = [Line2D([], [], color=colour(index), lw=3) for index in range(len(groups))]
        lines += [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--")]
        labels = [*(f" {group.label}" for group in groups), " training", " evaluation"]
        figure.legend(lines, labels, loc="lower center", ncols=legend_columns, frameon=False)
        name = file_name(groups[0].env_id)
        figure.savefig(out / f"{name}.pdf")
        figure.savefig(out / f"{name}.png", dpi=110)
    return out / f"{name}.png"


def draw_all(groups: list[Group], out: Path) -> dict[str, Path]:
    """The PNG of each environment. Drawing is most of a report's time, so many share the cores."""
    by_env = {key: list(part) for key, part in itertools.groupby(groups, lambda g: g.env_id)}
    if len(by_env) < 10:
        return {env_id: draw_environment(part, out) for env_id, part in by_env.items()}
    workers, context = min(len(usable_cores()), 8), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        paths = pool.map(draw_environment, by_env.values(), itertools.repeat(out))
        return dict(zip(by_env, paths, strict=True))
