"""Scores that others have published, to set beside ours."""

import functools
import re
import statistics
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from .grouping import Group
from .tables import Rows


class PublishedScore(NamedTuple):
    method: str
    score: float
    steps: int
    task_version: str
    source: str


@functools.cache
def read_studies() -> list[dict[str, Any]]:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return tomllib.loads(text)["study"]


def scores_for(env_id: str) -> list[PublishedScore]:
    """On any version of the task: each score says which it had."""
    task = re.sub(r"-v\d+$", "", env_id)
    return [
        PublishedScore(
            method=each["method"],
            score=each["returns"][task],
            steps=each["steps"],
            task_version=each["task_version"],
            source=each["source"],
        )
        for each in read_studies()
        if task in each["returns"]
    ]


def comparable_scores(group: Group) -> list[PublishedScore]:
    """None for runs that were scored on an altered task, or on a JAX simulator."""
    run = group.runs[0]
    _, scored_on = run.backends
    return scores_for(group.env_id) if run.is_stock_task and scored_on != "jax" else []


def simulator_steps(group: Group) -> int | None:
    steps = [
        run.result["env_steps"] * run.settings.get("action_repeat", 1)
        for run in group.finished
        if "env_steps" in run.result
    ]
    return round(statistics.median(steps)) if steps else None


def in_brief(group: Group) -> str:
    """Where sources give two scores for one method, the higher."""
    best: dict[str, float] = {}
    for each in comparable_scores(group):
        best[each.method] = max(each.score, best.get(each.method, each.score))
    return ", ".join(f"{method} {score:g}" for method, score in best.items())


def published_rows(groups: list[Group], summaries: Rows) -> Rows:
    """A row for each of our results and each published score on its task."""
    rows = []
    for group, summary in zip(groups, summaries, strict=True):
        if not (scores := comparable_scores(group)):
            continue
        final = summary["final_return_iqm"]
        ours = {
            "env_id": group.env_id,
            "algorithm": group.label,
            "final_return": None if final is None else round(final, 1),
            "simulator_steps": simulator_steps(group),
        }
        for each in scores:
            rows.append(ours | {f"published_{key}": value for key, value in each._asdict().items()})
    return rows
