"""The numbers in the report's tables."""

import collections
import math
from typing import Any

import numpy as np

from ..tables import Rows
from .estimates import Estimate, estimate
from .loading import Group, StoredRun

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


def seconds_to_target(run: StoredRun, target: float) -> float:
    """When an evaluation, or the mean of recent training episodes, first reached the target."""
    training, evaluation = run.backends
    keys = ["eval/return", *(["train/episode_return"] if training == evaluation else [])]
    times = [
        run.series[key][run.series[key][:, 2] >= target, 1] for key in keys if key in run.series
    ]
    return float(min((each[0] for each in times if each.size), default=math.inf))


def steps_per_second(run: StoredRun) -> float | None:
    rates = run.series.get("train/steps_per_second")
    return None if rates is None else float(np.median(rates[:, 2]))


def final_estimate(group: Group) -> Estimate | None:
    returns = [run.result.get("eval_return_mean") for run in group.finished]
    returns = [value for value in returns if value is not None]
    return estimate(np.array(returns)) if returns else None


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
    } | {key: float(np.mean(values)) for key, values in info.items()}


def readable_row(summary: dict[str, Any]) -> dict[str, str]:
    def show(layout: str, key: str) -> str:
        return "" if summary[key] is None else layout.format_map(summary)

    failed = f", {summary['failed']} failed" if summary["failed"] else ""
    interval = show(" ({final_return_low:.1f} to {final_return_high:.1f})", "final_return_low")
    seconds = show("{seconds_to_target:.0f} s; ", "seconds_to_target")
    reached = show("{reached_target} of {finished} reached {target_return:g}", "reached_target")
    return {
        "Environment": summary["env_id"],
        "Algorithm": summary["algorithm"],
        "Seeds": f"{summary['finished']} of {summary['seeds']}{failed}",
        "Final return": show("{final_return_iqm:.1f}", "final_return_iqm") + interval,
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
