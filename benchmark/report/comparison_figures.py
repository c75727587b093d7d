"""The figures across environments, and those of a sweep over conditions."""

import collections
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from ..files import file_name
from .aggregate import TITLES, Comparison
from .conditions import MEASURES, Condition, describe, show_change
from .estimates import Estimate
from .style import Look, Pictures, colour, draw_curve, look, name_axis, panel_figure, wrap

CURVES = {  # by file: the title, the horizontal axis and the vertical one
    "profiles": ("Performance profiles", "score", "fraction of runs above"),
    "curves": ("Learning across environments", "step", "interquartile mean score"),
    "curves-by-time": ("Learning across environments", "time", "interquartile mean score"),
}
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)))


def draw_intervals(comparison: Comparison, axes: Axes, statistic: str) -> None:
    """Draw a bar for each variant."""
    variants = comparison.complete
    for place, variant in enumerate(variants):
        if estimate := variant.estimates.get(statistic):
            ends = [estimate.low, estimate.high]
            axes.plot(ends, [place, place], color=colour(variant.style), lw=4, alpha=0.4)
            axes.plot(estimate.centre, place, **look(variant.style))
    axes.set(yticks=[], ylim=(len(variants) - 0.4, -0.6), xlabel=TITLES[statistic])
    if comparison.baseline and statistic == list(TITLES)[-1]:
        axes.axvline(0.5, color="grey", linestyle=":")
        axes.set_xlabel(wrap(f"Probability of improvement over {comparison.baseline.label}", 50))


def draw_curves(comparison: Comparison, axes: Axes, axis: str, y_name: str) -> None:
    styles = {variant.label: variant.style for variant in comparison.complete}
    for curve in comparison.curves:
        if curve.axis == axis:
            draw_curve(axes, curve, styles[curve.label])
    name_axis(axes, axis)
    axes.set_ylabel(y_name)


def draw_comparison(comparison: Comparison, out: Path) -> Pictures:
    variants = comparison.complete
    if not variants:
        return {}
    legend = {variant.label: look(variant.style) for variant in variants}
    count = len(comparison.scales)
    title = f"Normalised scores on {count} environment{'s' if count > 1 else ''}"
    height = 0.6 + 0.09 * min(len(variants), 40)
    pictures: Pictures = {}
    for statistic, heading in TITLES.items():
        if any(statistic in variant.estimates for variant in variants):
            suffix = f"-{statistic}" if pictures else ""
            pictures[heading] = out / f"aggregate-scores{suffix}.png"
            with panel_figure(pictures[heading], title, legend, height) as axes:
                draw_intervals(comparison, axes, statistic)

    for name, (heading, axis, y_name) in CURVES.items():
        path = pictures[f"{heading}, by {axis}"] = out / f"aggregate-{name}.png"
        with panel_figure(path, heading, legend) as axes:
            draw_curves(comparison, axes, axis, y_name)
    return pictures


class Line(NamedTuple):
    """One variant under a sweep, with whatever else was changed held still."""

    label: str
    other_changes: str


def group_into_lines(conditions: list[Condition], swept: str) -> dict[Line, list[Condition]]:
    lines = collections.defaultdict(list)
    for each in conditions:
        others = {key: value for key, value in each.changes.items() if key != swept}
        lines[Line(each.group.label, describe(others))].append(each)
    return lines


def choose_looks(lines: dict[Line, list[Condition]]) -> dict[Line, Look]:
    """A variant keeps its colour, and the other changes choose the dashes."""
    other_changes = dict.fromkeys(line.other_changes for line in lines)
    dashes = dict(zip(other_changes, itertools.cycle(DASHES)))
    return {
        line: look(members[0].group.style) | {"linestyle": dashes[line.other_changes]}
        for line, members in lines.items()
    }


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def name_on_axis(value: Any) -> str:
    return wrap(str(value) if is_number(value) else show_change(value), 14)


def draw_line(axes: Axes, places: list[Any], estimates: list[Estimate], line_look: Look) -> None:
    centres = [estimate.centre for estimate in estimates]
    lows = [estimate.low for estimate in estimates]
    highs = [estimate.high for estimate in estimates]
    axes.plot(places, centres, **line_look)
    axes.fill_between(places, lows, highs, color=line_look["color"], alpha=0.1, lw=0)


def draw_sweep(conditions: list[Condition], swept: str, out: Path) -> Pictures:
    """Draw a panel for each of the first four measures, against the change that was swept."""
    lines = group_into_lines(conditions, swept)
    looks = choose_looks(lines)
    legend = {" ".join(line).strip(): line_look for line, line_look in looks.items()}
    measured = dict.fromkeys(key for each in conditions for key in each.measures)
    measures = sorted(measured, key=lambda key: [*MEASURES, key].index(key))[:4]
    is_numeric = all(is_number(each.changes[swept]) for each in conditions)
    env_id = conditions[0].group.env_id

    pictures: Pictures = {}
    for measure in measures:
        name = MEASURES.get(measure, measure.removeprefix("eval/")).lower()
        subject = f"{env_id} {swept} {name}" if pictures else f"{env_id} {swept}"
        path = pictures[f"{env_id}: {name} by {swept}"] = out / f"sweep-{file_name(subject)}.png"
        with panel_figure(path, env_id, legend) as axes:
            for line, members in lines.items():
                points = [each for each in members if measure in each.measures]
                values = [each.changes[swept] for each in points]
                places = values if is_numeric else [name_on_axis(value) for value in values]
                draw_line(axes, places, [each.estimates()[measure] for each in points], looks[line])
            axes.set(xlabel=swept, ylabel=wrap(name, 20))
    return pictures


def draw_sweeps(conditions: list[Condition], out: Path) -> Pictures:
    """Draw each change that took several values on an environment."""
    sweeps = collections.defaultdict(list)
    pictures: Pictures = {}
    for each in conditions:
        for key in each.changes:
            sweeps[each.group.env_id, key].append(each)
    for (_, key), members in sweeps.items():
        if len({str(each.changes[key]) for each in members}) > 1:
            pictures |= draw_sweep(members, key, out)
    return pictures
