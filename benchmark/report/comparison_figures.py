"""The figures across environments, and those of a sweep over conditions."""

import collections
from pathlib import Path
from typing import Any

from ..runtime.files import file_name
from .aggregate import TITLES, Comparison
from .conditions import MEASURES, Condition, describe, show_change
from .style import PANEL_HEIGHT, Look, colour, column_figure, draw_curve, look, name_axis, wrap

LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)))


def draw_intervals(comparison: Comparison, path: Path, legend: dict[str, Look]) -> None:
    variants = comparison.complete
    names = [name for name in TITLES if any(name in each.estimates for each in variants)]
    heights = [0.45 + 0.09 * min(len(variants), 40)] * len(names)
    count = len(comparison.scales)
    title = f"Normalised scores on {count} environment{'s' if count > 1 else ''}"
    with column_figure(path, title, heights, legend) as panels:
        for axes, name in zip(panels, names, strict=True):
            for place, variant in enumerate(variants):
                if each := variant.estimates.get(name):
                    shade = colour(variant.style)
                    axes.plot([each.low, each.high], [place, place], color=shade, lw=4, alpha=0.4)
                    axes.plot(each.centre, place, **look(variant.style))
            axes.set(yticks=[], ylim=(len(variants) - 0.4, -0.6))
            axes.set_title(TITLES[name], loc="left")
        if comparison.baseline and len(variants) > 1:
            panels[-1].axvline(0.5, color="grey", linestyle=":")
            over = f"Probability of improvement over {comparison.baseline.label}"
            panels[-1].set_title(wrap(over, 50), loc="left")


def draw_comparison(comparison: Comparison, out: Path) -> dict[str, Path]:
    """The PNG of each figure, by what it shows."""
    if not comparison.complete:
        return {}
    styles = {variant.label: variant.style for variant in comparison.complete}
    legend = {label: look(style) for label, style in styles.items()}
    pictures = {"Scores across environments": out / "aggregate-scores.png"}
    draw_intervals(comparison, pictures["Scores across environments"], legend)
    for name, title, axes_shown, y_name in [
        ("profiles", "Performance profiles", ["score"], "share of runs above"),
        ("curves", "Learning across environments", ["step", "time"], "interquartile mean score"),
    ]:
        pictures[title] = out / f"aggregate-{name}.png"
        heights = [PANEL_HEIGHT] * len(axes_shown)
        with column_figure(pictures[title], title, heights, legend) as panels:
            for axes, axis in zip(panels, axes_shown, strict=True):
                for curve in (each for each in comparison.curves if each.axis == axis):
                    draw_curve(axes, curve, styles[curve.label])
                name_axis(axes, axis)
                axes.set_ylabel(y_name)
    return pictures


def place_on_axis(value: Any) -> Any:
    return value if type(value) in (int, float) else show_change(value)


def draw_sweep(conditions: list[Condition], swept: str, path: Path) -> None:
    """A line for each variant and each value of whatever else was changed."""
    lines = collections.defaultdict(list)
    for each in conditions:
        rest = describe({key: value for key, value in each.changes.items() if key != swept})
        lines[each.group.label, rest].append(each)
    rests = list(dict.fromkeys(rest for _, rest in lines))
    looks: dict[Any, Look] = {
        key: look(line[0].group.style) | {"linestyle": LINES[rests.index(key[1]) % len(LINES)]}
        for key, line in lines.items()
    }
    measured = dict.fromkeys(key for each in conditions for key in each.measures)
    measures = sorted(measured, key=lambda key: [*MEASURES, key].index(key))[:4]
    is_numeric = all(type(each.changes[swept]) in (int, float) for each in conditions)
    legend = {" ".join(key).strip(): each for key, each in looks.items()}
    heights = [0.85 * PANEL_HEIGHT] * len(measures)
    with column_figure(path, conditions[0].group.env_id, heights, legend) as panels:
        for axes, measure in zip(panels, measures, strict=True):
            for key, line in lines.items():
                points = [each for each in line if measure in each.measures]
                x = [place_on_axis(each.changes[swept]) for each in points]
                x = x if is_numeric else [wrap(str(value), 14) for value in x]
                y = [each.estimates()[measure] for each in points]
                axes.plot(x, [each.centre for each in y], **looks[key])
                low = [each.low for each in y]
                high = [each.high for each in y]
                axes.fill_between(x, low, high, color=looks[key]["color"], alpha=0.1, lw=0)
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
