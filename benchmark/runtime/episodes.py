"""From the reports of episodes to metrics."""

import math

import numpy as np

from .files import Record
from .process import say, warn_once
from .steps import BROKEN_NOTE
from .vocabulary import Metrics

CUT_NOTE = "was cut short"  # a key of an evaluation's report
COUNTED_NOTES = {CUT_NOTE: "cut_episodes", BROKEN_NOTE: "non_finite_endings"}
TRAINING_NAMES = {"return": "episode_return", "length": "episode_length"}
# What the runtime logs under train/ or eval/, and so neither an info value nor an algorithm may.
RUNTIME_METRICS = {
    "return",
    "length",
    "episode_return",
    "episode_length",
    "return_std",
    "return_worst_tenth",
    "success_rate",
    "window",
    "steps_per_second",
    "mean_reward",
    "budget_spent",
    *COUNTED_NOTES.values(),
}


def average_reports(reports: Record, side: str, counted: set[str]) -> Metrics:
    """Each value's mean over the episodes, for the side "train" or "eval".

    An episode that lacks a sum, a success, or a flag that is only ever true counts as 0 there.
    `counted` remembers which keys have shown themselves to be such.
    """
    episodes = np.sum(reports["length"] > 0)
    if not episodes:
        return {}
    names = {"is_success": "success_rate"} | (TRAINING_NAMES if side == "train" else {})
    means = {}
    for key, values in reports.items():
        known = values[np.isfinite(values)].astype(float)
        if known.size and (key.endswith(("_sum", "is_success")) or (known == 1).all()):
            counted.add(key)
        count = episodes if key in counted else known.size
        if count:
            means[f"{side}/{names.get(key, key)}"] = known.sum() / count
    return means


def announce_evaluation(episodes: list[Metrics], step: int, counted: set[str]) -> Metrics:
    """Print the mean return of these episodes, and give all their metrics."""
    reports = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    counts = {name: int(np.sum(reports.pop(note, 0))) for note, name in COUNTED_NOTES.items()}
    metrics = average_reports(reports, "eval", counted)
    for key, values in reports.items():
        if key not in {"is_success", *counted} and np.isnan(values).any():
            warn_once(f"Some episodes have no info for {key}, and its mean leaves them out.")

    returns = np.sort(reports["return"])
    metrics["eval/return_std"] = returns.std()
    metrics["eval/return_worst_tenth"] = returns[: math.ceil(len(returns) / 10)].mean()
    metrics |= {f"eval/{name}": count for name, count in counts.items() if count}

    line = f"step {step:,}: return {returns.mean():.1f} ± {returns.std():.1f}"
    line += " in one episode" if len(returns) == 1 else f" over {len(returns)} episodes"
    if counts["cut_episodes"]:
        line += f", {counts['cut_episodes']} of them cut at --eval-max-episode-steps"
    say(line)
    return metrics
