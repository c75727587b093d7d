"""The numbers in the report's tables."""

import collections
import math
from typing import Any

import numpy as np

from ..tables import Rows
from .estimates import Estimate, caveat, estimate
from .loading import Group, StoredRun

WINDOW = 100  # the episodes in a training return
KNOWN_TARGETS: dict[str, float] = {
    "Acrobot-v1": -100,
    "BipedalWalker-v3": 300,
    "CartPole-v1": 475,
    "CartpoleSwingup-v1": 850,
    "CheetahRun-v1": 750,
    "LunarLander-v3": 200,
    "LunarLanderContinuous-v3": 200,
    "MountainCar-v0": -110,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -200,
}


def has_full_window(run: StoredRun, steps: np.ndarray) -> np.ndarray:
    """Whether the training return at each of these steps is a mean of WINDOW episodes."""
    if (window := run.series.get("train/window")) is not None:
        return np.interp(steps, window[:, 0], window[:, 2]) >= WINDOW
    # Older runs do not say. This many steps hold a window even of their longest episodes.
    lengths = run.series.get("train/episode_length")
    episodes = WINDOW + run.settings.get("num_envs", 0)
    return (steps > steps[0]) & (
        steps >= (0 if lengths is None else episodes * lengths[:, 2].max())
    )


def seconds_to_target(run: StoredRun, target: float) -> float:
    """When an evaluation, or the mean of a full window of training episodes, first reached it."""
    points = run.series.get("eval/return", np.empty((0, 3)))
    training = run.series.get("train/episode_return")
    if training is not None and run.is_scored_as_trained:
        points = np.concatenate([points, training[has_full_window(run, training[:, 0])]])
    return float(points[points[:, 2] >= target, 1].min(initial=math.inf))


def steps_per_second(run: StoredRun) -> float | None:
    rates = run.series.get("train/steps_per_second")
    return None if rates is None else float(np.median(rates[:, 2]))


def final_estimate(group: Group) -> Estimate | None:
    return estimate(group.final_returns) if group.final_returns.size else None


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def last_info_values(run: StoredRun) -> dict[str, float]:
    keys = [f"{side}/{key}" for key in run.info_keys for side in ("train", "eval")]
    return {key: float(run.series[key][-1, 2]) for key in keys if key in run.series}


def summarise(group: Group, target: float | None) -> dict[str, Any]:
    final = final_estimate(group) or (math.nan,) * 3
    rates = [rate for run in group.runs if (rate := steps_per_second(run)) is not None]
    times = [] if target is None else [seconds_to_target(run, target) for run in group.finished]
    info = collections.defaultdict(list)
    for run in group.finished:
        for key, value in last_info_values(run).items():
            info[key].append(value)
    return {
        "env_id": group.env_id,
        "algorithm": group.label,
        "seeds": len(group.runs),
        "finished": len(group.finished),
        "failed": sum(run.status == "failed" for run in group.runs),
        "final_return_iqm": finite(final[0]),
        "final_return_low": finite(final[1]),
        "final_return_high": finite(final[2]),
        "target_return": target,
        "reached_target": sum(map(math.isfinite, times)) if times else None,
        "seconds_to_target": finite(np.median(times)) if times else None,
        "steps_per_second": float(np.median(rates)) if rates else None,
        "caveat": caveat(group.final_returns.size, finite(final[1]), finite(final[2])),
        "seeds_in_process": max(run.seeds_in_process for run in group.runs),
    } | {key: float(np.mean(values)) for key, values in info.items()}


def show_return(*estimate: float | None, least_decimals: int = 1) -> str:
    """A centre with its interval, and with two digits however small the returns' unit is."""
    centre, low, high = estimate
    if centre is None:
        return ""
    size = max(abs(value or 0) for value in estimate) or 100
    decimals = max(least_decimals, 1 - math.floor(math.log10(size)))
    interval = "" if low is None else f" ({low:.{decimals}f} to {high:.{decimals}f})"
    return f"{centre:.{decimals}f}{interval}"


def readable_row(summary: dict[str, Any]) -> dict[str, str]:
    def show(layout: str, key: str) -> str:
        return "" if summary[key] is None else layout.format_map(summary)

    failed = f", {summary['failed']} failed" if summary["failed"] else ""
    together = summary.get("seeds_in_process", 1)
    shared = f", {together} sharing their time" if together > 1 else ""
    final = show_return(*(summary[f"final_return_{key}"] for key in ("iqm", "low", "high")))
    final += f", {summary['caveat']}" if summary.get("caveat") else ""
    seconds = show("{seconds_to_target:.0f} s; ", "seconds_to_target")
    reached = show("{reached_target} of {finished} reached {target_return:g}", "reached_target")
    return {
        "Environment": summary["env_id"],
        "Algorithm": summary["algorithm"],
        "Seeds": f"{summary['finished']} of {summary['seeds']}{failed}{shared}",
        "Final return": final or ("not evaluated" if summary["finished"] else ""),
        "Time to target": seconds + reached,
        "Steps/s": show("{steps_per_second:,.0f}", "steps_per_second"),
    } | {key: f"{value:.2f}" for key, value in summary.items() if "/" in key}


def readable_rows(summaries: Rows) -> Rows:
    return [readable_row(summary) for summary in summaries]


def run_rows(groups: list[Group]) -> Rows:
    return [
        {
            "env_id": group.env_id,
            "algorithm": group.label,
            "seed": run.settings["seed"],
            "status": run.status,
            "ending": run.ending,
            "final_return": run.result.get("eval_return_mean"),
            "env_steps": run.result.get("env_steps"),
            "wall_seconds": run.result.get("wall_seconds"),
            "steps_per_second": steps_per_second(run),
            "folder": str(run.folder),
        }
        | last_info_values(run)
        for group in groups
        for run in group.runs
    ]
