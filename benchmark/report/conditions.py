"""The rows for what `jitrl evaluate` has stored beside the runs."""

import collections
import dataclasses
import json
from typing import Any

import numpy as np

from ..errors import warn
from ..run_folder import EVALUATIONS, read_json
from ..tables import Rows
from .estimates import Estimate, caveat, estimate, estimate_mean
from .loading import Group
from .summary import finite, show_return

MEASURES = {"eval/return": "Mean return", "eval/return_worst_tenth": "Worst tenth"}
MEASURES["eval/success_rate"] = "Success rate"
LEFT_OUT = ("eval/return_std", "eval/length")


@dataclasses.dataclass
class Condition:
    """One group's policies under one set of changes, on the same episodes."""

    group: Group
    changes: dict[str, Any]
    measures: dict[str, np.ndarray]  # a value for each seed

    @property
    def name(self) -> str:
        return describe(self.changes) or "as trained"

    def estimates(self) -> dict[str, Estimate]:
        """Means over seeds. The interval of a rate stays within 0 and 1."""
        found = {key: estimate_mean(values) for key, values in self.measures.items()}
        for key, values in self.measures.items():
            if (
                "return" not in key
                and not key.endswith("_sum")
                and 0 <= min(values) <= max(values) <= 1
            ):
                found[key] = Estimate(*np.clip(found[key], 0, 1))
        return found


def describe(changes: dict[str, Any]) -> str:
    words = {key: " ".join(map(str, v)) if isinstance(v, list) else v for key, v in changes.items()}
    return " ".join(f"{key}={value}" for key, value in words.items())


def read_evaluations(group: Group) -> list[dict[str, Any]]:
    records = []
    for run in group.finished:
        for path in sorted((run.folder / EVALUATIONS).glob("*.json")):
            if not {"changes", "episodes", "metrics"} <= (record := read_json(path)).keys():
                warn(f"{path} is damaged, and is left out. Run jitrl evaluate again.")
            elif record.get("trained_steps") != run.result.get("env_steps"):
                warn(f"{path} is left out: the run has trained on since. Run jitrl evaluate again.")
            else:
                records.append(record)
    return records


def order(condition: Condition) -> list[tuple[str, float, str]]:
    items = condition.changes.items()
    return [(k, v, "") if isinstance(v, int | float) else (k, 0, str(v)) for k, v in items]


def conditions_of(group: Group) -> list[Condition]:
    records, alike = read_evaluations(group), collections.defaultdict(list)
    # How the episodes were drawn is named only where that tells two rows apart.
    names = records[0]["episodes"] if records else {}
    varying = [name for name in names if len({each["episodes"].get(name) for each in records}) > 1]
    for record in records:
        changes = record["changes"] | {name: record["episodes"].get(name) for name in varying}
        alike[json.dumps(changes, sort_keys=True)].append(record["metrics"])
    conditions = []
    for changes, seeds in alike.items():
        keys = [
            key for key in dict.fromkeys(k for each in seeds for k in each) if key not in LEFT_OUT
        ]
        measures = {key: np.array([each[key] for each in seeds if key in each]) for key in keys}
        if rate := measures.get(
            "eval/success_rate", np.empty(0)
        ).tolist():  # Others had no success.
            measures["eval/success_rate"] = np.array(rate + [0] * (len(seeds) - len(rate)))
        conditions.append(Condition(group, json.loads(changes), measures))
    return sorted(conditions, key=order)


def condition_summary(condition: Condition) -> dict[str, Any]:
    """A row of summary.csv, after those of the training."""
    returns = condition.measures["eval/return"]
    centre, low, high = map(finite, estimate(returns))
    row = {
        "env_id": condition.group.env_id,
        "algorithm": f"{condition.group.label} [{condition.name}]",
        "seeds": len(condition.group.runs),
        "finished": len(returns),
        "final_return_iqm": centre,
        "final_return_low": low,
        "final_return_high": high,
        "caveat": caveat(len(returns), low, high),
        "condition": condition.name,
    }
    for key, values in condition.estimates().items():
        row |= zip((key, f"{key}_low", f"{key}_high"), map(finite, values), strict=True)
    return row


def condition_table(conditions: list[Condition]) -> Rows:
    keys = dict.fromkeys(key for each in conditions for key in each.measures)
    titles = {key: title for key, title in MEASURES.items() if key in keys}
    titles |= {key: key.removeprefix("eval/") for key in keys if key not in titles}
    table = []
    for each in conditions:
        estimates, seeds = each.estimates(), len(each.measures["eval/return"])
        row = {"Environment": each.group.env_id, "Algorithm": each.group.label}
        row |= {"Condition": each.name, "Seeds": str(seeds)}
        for key, title in titles.items():
            values = map(finite, estimates.get(key, [np.nan] * 3))
            row[title] = show_return(*values, least_decimals=1 if "return" in key else 2)
        table.append(row | {"Note": caveat(seeds, *map(finite, estimates["eval/return"][1:]))})
    return table
