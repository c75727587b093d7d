"""The rows for what `jitrl evaluate` has stored beside the runs."""

import collections
import dataclasses
import json
from typing import Any

import numpy as np

from ..errors import warn
from ..run_folder import EVALUATIONS, Record, read_json
from ..secrets import shareable
from .estimates import Estimate, caveat, estimate, estimate_metric, statistic_name
from .grouping import Group
from .summary import finite, remarks_on_runs, show_return
from .tables import Rows, plain_text

MEASURES = {
    "eval/return": "Mean return",
    "eval/return_worst_tenth": "Worst tenth",
    "eval/success_rate": "Success rate",
}
LEFT_OUT = (
    "eval/return_std",
    "eval/length",
    "eval/cut_episodes",
    "eval/cut_at_length",
    "eval/non_finite_endings",
)


@dataclasses.dataclass
class Condition:
    """One group's policies under one set of changes, on the same episodes."""

    group: Group
    changes: Record  # as they may be shown
    measures: dict[str, np.ndarray]  # a value for each seed
    remarks: list[str]

    @property
    def name(self) -> str:
        return describe(self.changes) or "as trained"

    @property
    def seeds(self) -> int:
        return len(self.measures["eval/return"])

    def estimates(self) -> dict[str, Estimate]:
        return {key: estimate_metric(key, values) for key, values in self.measures.items()}

    def notes(self) -> list[str]:
        _, low, high = map(finite, self.estimates()["eval/return"])
        return list(filter(None, [caveat(self.seeds, low, high), *self.remarks]))


def show_change(value: Any) -> str:
    return plain_text(" ".join(map(str, value)) if isinstance(value, list) else str(value))


def describe(changes: Record) -> str:
    return " ".join(f"{key}={show_change(value)}" for key, value in changes.items())


def read_evaluations(group: Group) -> list[Record]:
    records = []
    for run in group.finished:
        for path in sorted((run.folder / EVALUATIONS).glob("*.json")):
            record = read_json(path)
            if not {"changes", "episodes", "metrics"} <= record.keys():
                warn(f"{path} is damaged, and is left out. Run jitrl evaluate again.")
            elif record.get("trained_steps") != run.result.get("env_steps"):
                warn(f"{path} is left out: the run has trained further. Run jitrl evaluate again.")
            else:
                records.append(record)
    return records


def order(condition: Condition) -> list[tuple[str, float, str]]:
    return [
        (key, value, "") if isinstance(value, int | float) else (key, 0, str(value))
        for key, value in condition.changes.items()
    ]


def measures_of(records: list[Record]) -> dict[str, np.ndarray]:
    """A seed that never reported a success has a rate of 0, and not none."""
    seeds = [record["metrics"] for record in records]
    keys = dict.fromkeys(key for metrics in seeds for key in metrics if key not in LEFT_OUT)
    measures = {key: np.array([each[key] for each in seeds if key in each]) for key in keys}
    if "eval/success_rate" in measures:
        rates = [each.get("eval/success_rate", 0) for each in seeds]
        measures["eval/success_rate"] = np.array(rates)
    return measures


def remarks_on(records: list[Record]) -> list[str]:
    episodes = sum(len(record.get("eval_returns", [])) for record in records)
    counted = {
        "eval/cut_episodes": "cut short",
        "eval/non_finite_endings": "ended on a value that was not finite",
    }
    remarks = []
    for key, what in counted.items():
        if count := sum(record["metrics"].get(key, 0) for record in records):
            remarks.append(f"{count:g} of {episodes} episodes {what}")
    return remarks


def conditions_of(group: Group) -> list[Condition]:
    records = read_evaluations(group)
    # How the episodes were drawn is named only where that tells two rows apart.
    names = dict.fromkeys(name for record in records for name in record["episodes"])
    varying = [name for name in names if len({each["episodes"].get(name) for each in records}) > 1]
    alike = collections.defaultdict(list)
    for record in records:
        changes = record["changes"] | {name: record["episodes"].get(name) for name in varying}
        alike[json.dumps(changes, sort_keys=True)].append(record)
    conditions = [
        Condition(
            group,
            shareable(json.loads(changes)),
            measures_of(same),
            remarks_on_runs(group) + remarks_on(same),
        )
        for changes, same in alike.items()
    ]
    return sorted(conditions, key=order)


def condition_summary(condition: Condition) -> Record:
    """A row of summary.csv, after those of the training."""
    centre, low, high = map(finite, estimate(condition.measures["eval/return"]))
    row = {
        "env_id": condition.group.env_id,
        "algorithm": f"{condition.group.label} [{condition.name}]",
        "seeds": len(condition.group.runs),
        "finished": condition.seeds,
        "final_return_iqm": centre,
        "final_return_low": low,
        "final_return_high": high,
        "caveat": ", ".join(filter(None, [caveat(condition.seeds, low, high), *condition.remarks])),
        "statistic": statistic_name(condition.seeds),
        "condition": condition.name,
    }
    for key, values in condition.estimates().items():
        row |= zip((key, f"{key}_low", f"{key}_high"), map(finite, values), strict=True)
    return row


def measure_titles(conditions: list[Condition]) -> dict[str, str]:
    keys = dict.fromkeys(key for condition in conditions for key in condition.measures)
    known = {key: title for key, title in MEASURES.items() if key in keys}
    return known | {key: key.removeprefix("eval/") for key in keys if key not in known}


def condition_table(conditions: list[Condition]) -> Rows:
    titles = measure_titles(conditions)
    table = []
    for condition in conditions:
        row = {
            "Environment": condition.group.env_id,
            "Algorithm": condition.group.label,
            "Condition": condition.name,
            "Seeds": str(condition.seeds),
        }
        estimates = condition.estimates()
        for key, title in titles.items():
            centre, low, high = map(finite, estimates.get(key, [np.nan] * 3))
            row[title] = show_return(centre, low, high, least=1 if "return" in key else 2)
        table.append(row | {"Note": ", ".join(condition.notes())})
    return table
