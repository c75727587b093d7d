"""The numbers in the report's first table."""

import collections
import math
from typing import Any

import numpy as np

from ..run_folder import Record
from .estimates import caveat, estimate, estimate_metric, statistic_name
from .grouping import Group
from .loading import NO_POINTS, STEP, TIME, VALUE, StoredRun
from .tables import Rows

Interval = tuple[float | None, float | None, float | None]  # a centre, and its lower and upper ends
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


def target_for(group: Group, targets: dict[str, float]) -> float | None:
    """Choose the report's target, or else the runs' own, or else that of an unaltered task."""
    run = group.runs[0]
    known = KNOWN_TARGETS.get(group.env_id) if run.is_stock_task else None
    own = run.settings.get("target_return")
    return targets.get(group.env_id, targets.get("", known if own is None else own))


def seconds_to_target(run: StoredRun, target: float) -> float:
    """Find when an evaluation first reached it, not counting the time of earlier evaluations.

    The rule is the same for every library. Training returns never count: not all log them.
    """
    keys = ("eval/return", "eval/return_at_target")  # The second is what stopped a run.
    points = np.vstack([run.series.get(key, NO_POINTS) for key in keys])
    seconds = points[:, TIME]
    if points.size and (evaluating := run.series.get("train/eval_seconds")) is not None:
        seconds = seconds - np.interp(points[:, STEP], evaluating[:, STEP], evaluating[:, VALUE], 0)
    return float(seconds[points[:, VALUE] >= target].min(initial=math.inf))


def steps_per_second(run: StoredRun) -> float | None:
    rates = run.series.get("train/steps_per_second")
    return None if rates is None else float(np.median(rates[:, VALUE]))


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def last_info_values(run: StoredRun) -> dict[str, float]:
    keys = [f"{side}/{key}" for key in run.info_keys for side in ("train", "eval")]
    return {key: float(run.series[key][-1, VALUE]) for key in keys if key in run.series}


def info_estimates(runs: list[StoredRun]) -> dict[str, Interval]:
    """Estimate each logged value. A seed that never reported a success has a rate of 0."""
    by_key = collections.defaultdict(list)
    for run in runs:
        for key, value in last_info_values(run).items():
            by_key[key].append(value)
    estimates = {}
    for key, values in by_key.items():
        if key.endswith("/success_rate"):
            values += [0.0] * (len(runs) - len(values))
        centre, low, high = map(finite, estimate_metric(key, np.array(values)))
        estimates[key] = (centre, low, high)
    return estimates


def summarise(group: Group, target: float | None) -> Record:
    returns = group.final_returns
    centre, low, high = map(finite, estimate(returns)) if returns.size else (None, None, None)
    rates = [rate for rate in map(steps_per_second, group.runs) if rate is not None]
    times = [] if target is None else [seconds_to_target(run, target) for run in group.finished]
    summary = {
        "env_id": group.env_id,
        "algorithm": group.label,
        "seeds": len(group.runs),
        "finished": len(group.finished),
        "failed": sum(run.status == "failed" for run in group.runs),
        "final_return_iqm": centre,
        "final_return_low": low,
        "final_return_high": high,
        "target_return": target,
        "reached_target": sum(map(math.isfinite, times)) if times else None,
        "seconds_to_target": finite(np.median(times)) if times else None,
        "steps_per_second": float(np.median(rates)) if rates else None,
        "caveat": caveat(returns.size, low, high),
        "seeds_in_process": max(run.seeds_in_process for run in group.runs),
        "statistic": statistic_name(returns.size) if returns.size else None,
        "cut_episodes": sum(run.cut_episodes for run in group.finished),
        "non_finite_endings": sum(run.result.get("non_finite_endings", 0) for run in group.runs),
    }
    summary["remarks"] = ", ".join(remarks_on_score(group, summary))
    for key, interval in info_estimates(group.finished).items():
        summary |= zip((key, f"{key}_low", f"{key}_high"), interval, strict=True)
    return summary


def remarks_on_runs(group: Group) -> list[str]:
    """Count the finished runs that did not train as their settings say, for each reason."""
    counts = collections.Counter(remark for run in group.finished for remark in run.remarks)
    return [f"{count} of {len(group.finished)} {remark}" for remark, count in counts.items()]


def remarks_on_score(group: Group, summary: Record) -> list[str]:
    """List whatever makes a final return less than it looks."""
    remarks = remarks_on_runs(group)
    if cut := summary["cut_episodes"]:
        episodes = sum(len(run.result.get("eval_returns", [])) for run in group.finished)
        lengths = sorted({run.cut_length for run in group.finished if run.cut_episodes})
        where = " or ".join(f"{length:,}" for length in lengths)
        remarks.append(f"{cut} of {episodes} evaluation episodes cut short at {where} steps")
    if endings := summary["non_finite_endings"]:
        remarks.append(f"{endings:,} training episodes ended on a value that was not finite")
    if group.runs[0].settings.get("eval_sample"):
        remarks.append("sampled actions")
    return remarks + sorted({run.ending for run in group.runs if run.made_no_update})


def remarks_on_seeds(summary: Record) -> list[str]:
    remarks = [f"{summary['failed']} failed"] if summary["failed"] else []
    if summary["seeds_in_process"] > 1:
        remarks.append(f"{summary['seeds_in_process']} sharing their time")
    return remarks


def decimals_for(values: list[float | None], least: int = 1) -> int:
    """Enough for two digits of the largest, however small the unit is."""
    size = max(abs(value or 0) for value in values) or 100
    return max(least, 1 - math.floor(math.log10(size)))


def show_return(centre: float | None, low: float | None, high: float | None, least: int = 1) -> str:
    if centre is None:
        return ""
    decimals = decimals_for([centre, low, high], least)
    interval = "" if low is None else f" ({low:.{decimals}f} to {high:.{decimals}f})"
    return f"{centre:.{decimals}f}{interval}"


def final_return_of(summary: Record) -> Interval:
    return summary["final_return_iqm"], summary["final_return_low"], summary["final_return_high"]


def show_time_to_target(summary: Record) -> str:
    if summary["reached_target"] is None:
        return ""
    reached = "{reached_target} of {finished} reached {target_return:g}".format_map(summary)
    seconds = summary["seconds_to_target"]
    return reached if seconds is None else f"{seconds:.0f} s; {reached}"


def readable_row(group: Group, summary: Record) -> dict[str, str]:
    seeds = [f"{summary['finished']} of {summary['seeds']}", *remarks_on_seeds(summary)]
    score = show_return(*final_return_of(summary))
    if summary["finished"] and not score:
        score = "not evaluated"
    final = filter(None, [score, summary["caveat"], *remarks_on_score(group, summary)])
    rate = summary["steps_per_second"]
    row = {
        "Environment": summary["env_id"],
        "Algorithm": summary["algorithm"],
        "Seeds": ", ".join(seeds),
        "Final return": ", ".join(final),
        "Over seeds": summary["statistic"] if group.final_returns.size > 1 else "",
        "Time to target": show_time_to_target(summary),
        "Steps/s": "" if rate is None else f"{rate:,.0f}",
    }
    info = info_estimates(group.finished)
    return row | {key: show_return(*interval, least=2) for key, interval in info.items()}


def run_row(group: Group, run: StoredRun) -> Record:
    row = {
        "env_id": group.env_id,
        "algorithm": group.label,
        "seed": run.settings["seed"],
        "status": run.status,
        "ending": run.ending,
        "final_return": run.result.get("eval_return_mean") if run.status == "finished" else None,
        "env_steps": run.result.get("env_steps"),
        "wall_seconds": run.result.get("wall_seconds"),
        "steps_per_second": steps_per_second(run),
        "folder": run.shown_folder,
        "cut_episodes": run.cut_episodes,
        "remarks": ", ".join(run.remarks),
    }
    return row | last_info_values(run)


def run_rows(groups: list[Group]) -> Rows:
    return [run_row(group, run) for group in groups for run in group.runs]
