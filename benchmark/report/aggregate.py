"""Compare variants across all environments: tables and curves from their normalised scores."""

import dataclasses
import itertools

import numpy as np

from ..errors import nearest_names, require
from .bootstrap import Resamples, probability_of_improvement
from .curves import AXES, Curve
from .estimates import FEWEST_TO_TRIM, Estimate, caveat, on_one_axis
from .grouping import Group
from .loading import STEP, TIME, VALUE, StoredRun
from .scales import Scale, choose_scale
from .summary import finite
from .tables import Rows, without_empty_columns

TITLES = {
    "iqm": "Interquartile mean",
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
    "probability_of_improvement": "Probability of improvement",
}
CURVE_POINTS = 50
CURVE_RESAMPLES = 200


@dataclasses.dataclass
class Variant:
    label: str
    style: int
    groups: dict[str, Group]  # by environment, where it has a final return
    missing: list[str]
    scores: list[np.ndarray]  # normalised, by environment
    estimates: dict[str, Estimate] = dataclasses.field(default_factory=dict)

    @property
    def fewest_seeds(self) -> int:
        return min(map(len, self.scores), default=0)

    def notes(self) -> list[str]:
        if self.missing:
            return [f"not compared: no result on {', '.join(self.missing)}"]
        _, low, high = map(finite, self.estimates.get("iqm", [np.nan] * 3))
        notes = [caveat(self.fewest_seeds, low, high)]
        if 4 <= sum(map(len, self.scores)) < FEWEST_TO_TRIM:
            notes.append("too few runs to trim")
        if any(run.cut_episodes for group in self.groups.values() for run in group.finished):
            notes.append("some evaluation episodes cut short")
        runs = [run for group in self.groups.values() for run in group.finished]
        notes += sorted({f"a run {remark}" for run in runs for remark in run.remarks})
        return list(filter(None, notes))


def learning_series(run: StoredRun) -> np.ndarray | None:
    """Returns on the simulator that the run is scored on."""
    key = "train/episode_return" if run.is_scored_as_trained else "eval/return"
    return run.series.get(key)


class Comparison:
    def __init__(self, groups: list[Group], own: dict[str, Scale], baseline: str | None) -> None:
        scored = [group for group in groups if group.final_returns.size]
        self.scales = {
            env_id: own.get(env_id) or choose_scale(list(part))
            for env_id, part in itertools.groupby(scored, lambda group: group.env_id)
        }
        ordered = sorted(groups, key=lambda group: group.style)
        by_style = itertools.groupby(ordered, lambda group: group.style)
        self.variants = [self.make_variant(list(part)) for _, part in by_style]
        self.complete = [each for each in self.variants if each.scores and not each.missing]
        self.baseline = self.find_baseline(baseline)
        self.curves: list[Curve] = []
        every_score = np.concatenate([[0, 1], *(s for each in self.complete for s in each.scores)])
        self.thresholds = np.linspace(every_score.min(), every_score.max(), 101)
        for variant in self.complete:
            self.score(variant)
            self.curves += filter(None, (self.learning_curve(variant, x) for x in (STEP, TIME)))

    def make_variant(self, groups: list[Group]) -> Variant:
        scored = {group.env_id: group for group in groups if group.final_returns.size}
        missing = [env_id for env_id in self.scales if env_id not in scored]
        scores = [self.scales[key].normalise(group.final_returns) for key, group in scored.items()]
        return Variant(groups[0].variant, groups[0].style, scored, missing, scores)

    def find_baseline(self, name: str | None) -> Variant | None:
        if name is None:
            return next(iter(self.complete), None)
        labels = {each.label: each for each in self.variants}
        named = [each for label, each in labels.items() if label.startswith(f"{name} (")]
        baseline = labels.get(name) or (named[0] if len(named) == 1 else None)
        require(baseline, f"No variant is called {name}. Nearest: {nearest_names(name, labels)}.")
        lacking = ", ".join(baseline.missing if baseline else [])
        require(not lacking, f"{name} cannot be the baseline: it has no result on {lacking}.")
        return baseline

    def score(self, variant: Variant) -> None:
        scores = np.concatenate(variant.scores)
        resamples = Resamples([len(each) for each in variant.scores])
        variant.estimates = {
            "iqm": resamples.interquartile_mean(scores),
            "median": resamples.median(scores),
            "mean": resamples.mean(scores),
            "optimality_gap": resamples.optimality_gap(scores),
        }
        if self.baseline and variant is not self.baseline:
            improvement = probability_of_improvement(variant.scores, self.baseline.scores)
            variant.estimates["probability_of_improvement"] = improvement
        profile = resamples.profile(scores, self.thresholds)
        self.curves.append(
            Curve("", variant.label, "profile", "score", self.thresholds, profile, len(scores))
        )

    def learning_curve(self, variant: Variant, along: int) -> Curve | None:
        curves = []
        sizes = []
        for env_id, group in variant.groups.items():
            series = [each for each in map(learning_series, group.finished) if each is not None]
            normalise = self.scales[env_id].normalise
            curves += [(points[:, along], normalise(points[:, VALUE])) for points in series]
            sizes.append(len(series))
        if not all(sizes):
            return None
        x, scores = on_one_axis(curves, CURVE_POINTS)
        resamples = Resamples(sizes, CURVE_RESAMPLES)
        y = Estimate(*np.transpose([resamples.interquartile_mean(row) for row in scores]))
        return Curve("", variant.label, "iqm", AXES[along], x, y, sum(sizes))

    def rows(self) -> Rows:
        """For aggregate.csv. A variant that lacks an environment has a row without numbers."""
        sources = sorted({scale.source for scale in self.scales.values()})
        rows = []
        for variant in self.variants:
            row = {
                "algorithm": variant.label,
                "environments": len(variant.scores),
                "runs": sum(map(len, variant.scores)),
            }
            for name in TITLES:
                values = variant.estimates.get(name, [np.nan] * 3)
                row |= zip((name, f"{name}_low", f"{name}_high"), map(finite, values), strict=True)
            row["baseline"] = self.baseline and self.baseline.label
            row["normalised_by"] = "; ".join(sources)
            row["missing"] = " ".join(variant.missing)
            row["caveat"] = "" if variant.missing else ", ".join(variant.notes())
            rows.append(row)
        return rows

    def table(self) -> Rows:
        def show(estimate: Estimate | None) -> str:
            if estimate is None:
                return ""
            centre, low, high = estimate
            return f"{centre:.2f}" + ("" if np.isnan(low) else f" ({low:.2f} to {high:.2f})")

        table = []
        for variant in self.variants:
            cells = {title: show(variant.estimates.get(name)) for name, title in TITLES.items()}
            table.append({"Algorithm": variant.label, **cells, "Note": ", ".join(variant.notes())})
        return without_empty_columns(table)

    def scale_rows(self) -> Rows:
        return [
            {
                "Environment": env_id,
                "0 is": f"{low:g}",
                "1 is": f"{high:g}",
                "Normalised by": source,
            }
            for env_id, (low, high, source) in self.scales.items()
        ]
