"""What all figures share: a paper's column width, and one colour and marker for each variant."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from .curves import Curve

STYLE = {
    "text.parse_math": False,  # A name with $ in it is still a name.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "lines.solid_capstyle": "butt",  # An interval ends where it does.
    "legend.handlelength": 3.5,
}
# In inches:
WIDTH = 3.4
PANEL_HEIGHT = 1.9
LEGEND_LINE = 0.14
# Petroff's ten for colour-blind readers (arXiv 2107.02270), and two of Okabe and Ito's.
COLOURS = ["#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"]
COLOURS += ["#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd", "#000000", "#cc79a7"]
MARKERS = "os^DvP<X>*h"  # Eleven, so that a colour that comes again has another.
AXIS_NAMES = {
    "step": "environment steps",
    "time": "seconds from launch",
    "score": "normalised score",
}
MOST_IN_LEGEND = 40
WIDEST_BAND = 1.5  # times the height of all that is drawn before it

Look = dict[str, Any]
Pictures = dict[str, Path]  # the PNG of each panel, by what it shows


def colour(index: int) -> tuple[float, float, float, float]:
    return matplotlib.colors.to_rgba(COLOURS[index % len(COLOURS)])


def look(index: int) -> Look:
    return dict(color=colour(index), marker=MARKERS[index % len(MARKERS)])


def draw_curve(axes: Axes, curve: Curve, style: int, line: str = "-") -> None:
    shade = colour(style)
    if len(curve.x) == 1:  # such as a run's only evaluation
        axes.plot(curve.x, curve.y.centre, fillstyle="none", markersize=6, **look(style))
        return
    if curve.seeds is not None:
        axes.plot(curve.x, curve.seeds, linestyle=line, color=shade, linewidth=0.5, alpha=0.4)
    first_mark = len(curve.x) * (style % 5) // 25  # so that the variants' marks do not coincide
    marks = (first_mark, max(len(curve.x) // 5, 1))
    axes.plot(curve.x, curve.y.centre, linestyle=line, markevery=marks, **look(style))
    # A few seeds' interval can be far wider than the curves, and then does not set the scale.
    shown = axes.dataLim.frozen()
    axes.fill_between(curve.x, curve.y.low, curve.y.high, color=shade, alpha=0.15, linewidth=0)
    if axes.dataLim.height > WIDEST_BAND * shown.height:
        axes.dataLim.set(shown)


def name_axis(axes: Axes, axis: str) -> None:
    axes.set_xlabel(AXIS_NAMES[axis])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.margins(y=0.15)
    if axis != "score":
        axes.set_xlim(left=0)
    if axis == "step":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder=" ...")


@contextlib.contextmanager
def panel_figure(
    path: Path, title: str, legend: dict[str, Look], height: float = PANEL_HEIGHT
) -> Iterator[Axes]:
    """Make a figure of one panel, with the legend below. It is saved as PNG and as PDF."""
    labels = [f" {wrap(label, 48)}" for label in legend][:MOST_IN_LEGEND]
    lines = [Line2D([], [], **each) for each in legend.values()][:MOST_IN_LEGEND]
    columns = 2 if max(map(len, labels), default=0) <= 20 else 1
    legend_lines = (sum(label.count("\n") + 1 for label in labels) + columns - 1) // columns
    height += LEGEND_LINE * legend_lines + 0.35
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the whole name.
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        figure.suptitle(wrap(title, 44))
        yield figure.subplots()
        if labels:
            figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
        ConstrainedLayoutEngine().execute(figure)  # once, and not again for each file
        figure.set_layout_engine(None)
        figure.savefig(path, dpi=200)
        figure.savefig(path.with_suffix(".pdf"))
