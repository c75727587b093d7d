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
from .style import PANEL_HEIGHT, Look, colour, column_figure, draw_curve, look, name_axis, wrap

PROFILES = "Performance profiles"
LEARNING = "Learning across environments"
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)))


def draw_intervals(comparison: Comparison, path: Path, legend: dict[str, Look]) -> None:
    """A panel for each statistic, with a bar for each variant."""
    variants = comparison.complete
    names = [name for name in TITLES if any(name in each.estimates for each in variants)]
    height = 0.45 + 0.09 * min(len(variants), 40)
    count = len(comparison.scales)
    title = f"Normalised scores on {count} environment{'s' if count > 1 else ''}"

    with column_figure(path, title, [height] * len(names), legend) as panels:
        for axes, name in zip(panels, names, strict=True):
            for place, variant in enumerate(variants):
                if estimate := variant.estimates.get(name):
                    ends = [estimate.low, estimate.high]
                    axes.plot(ends, [place, place], color=colour(variant.style), lw=4, alpha=0.4)
                    axes.plot(estimate.centre, place, **look(variant.style))
            axes.set(yticks=[], ylim=(len(variants) - 0.4, -0.6))
            axes.set_title(TITLES[name], loc="left")
        if comparison.baseline and len(variants) > 1:
            panels[-1].axvline(0.5, color="grey", linestyle=":")
            heading = f"Probability of improvement over {comparison.baseline.label}"
            panels[-1].set_title(wrap(heading, 50), loc="left")


def draw_curves(comparison: Comparison, axes: Axes, axis: str, y_name: str) -> None:
    styles = {variant.label: variant.style for variant in comparison.complete}
    for curve in comparison.curves:
        if curve.axis == axis:
            draw_curve(axes, curve, styles[curve.label])
    name_axis(axes, axis)
    axes.set_ylabel(y_name)


def draw_comparison(comparison: Comparison, out: Path) -> dict[str, Path]:
    """The PNG of each figure, by what it shows."""
    if not comparison.complete:
        return {}
    legend = {variant.label: look(variant.style) for variant in comparison.complete}

    scores = out / "aggregate-scores.png"
    draw_intervals(comparison, scores, legend)

    profiles = out / "aggregate-profiles.png"
    with column_figure(profiles, PROFILES, [PANEL_HEIGHT], legend) as panels:
        draw_curves(comparison, panels[0], "score", "share of runs above")

    curves = out / "aggregate-curves.png"
    with column_figure(curves, LEARNING, [PANEL_HEIGHT] * 2, legend) as panels:
        draw_curves(comparison, panels[0], "step", "interquartile mean score")
        draw_curves(comparison, panels[1], "time", "interquartile mean score")

    return {"Scores across environments": scores, PROFILES: profiles, LEARNING: curves}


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


def draw_sweep(conditions: list[Condition], swept: str, path: Path) -> None:
    """A panel for each of the first four measures, against the change that was swept."""
    lines = group_into_lines(conditions, swept)
    looks = choose_looks(lines)
    legend = {" ".join(line).strip(): line_look for line, line_look in looks.items()}
    measured = dict.fromkeys(key for each in conditions for key in each.measures)
    measures = sorted(measured, key=lambda key: [*MEASURES, key].index(key))[:4]
    is_numeric = all(is_number(each.changes[swept]) for each in conditions)
    heights = [0.85 * PANEL_HEIGHT] * len(measures)

    with column_figure(path, conditions[0].group.env_id, heights, legend) as panels:
        for axes, measure in zip(panels, measures, strict=True):
            for line, members in lines.items():
                points = [each for each in members if measure in each.measures]
                values = [each.changes[swept] for each in points]
                places = values if is_numeric else [name_on_axis(value) for value in values]
                draw_line(axes, places, [each.estimates()[measure] for each in points], looks[line])
            name = MEASURES.get(measure, measure.removeprefix("eval/")).lower()
            axes.set(xlabel=swept, ylabel=wrap(name, 20))


def draw_sweeps(conditions: list[Condition], out: Path) -> dict[str, Path]:
    """One for each environment and each change that took several values there."""
    sweeps = collections.defaultdict(list)
    pictures = {}
    for each in conditions:
        for key in each.changes:
            sweeps[each.group.env_id, key].append(each)
    for (env_id, key), members in sweeps.items():
        if len({str(each.changes[key]) for each in members}) > 1:
            path = out / f"sweep-{file_name(f'{env_id} {key}')}.png"
            draw_sweep(members, key, path)
            pictures[f"{env_id} against {key}"] = path
    return pictures
