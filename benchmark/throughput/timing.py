"""One measurement, of a bare simulator or of training, each in a process of its own."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..driver.experiment import Experiment
from ..driver.hardware import Share
from ..driver.process import Job, Process
from ..run_folder import Record, read_json, read_metrics

HANG_TIMEOUT = 600
SECONDS_TO_STOP = 10  # for a run that is past its deadline, and may be compiling
UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
# Training is timed until two windows in a row agree within this share, or for so many.
STEADY = 0.03
MOST_WINDOWS = 6
# What a row can hold before the learner has been updated, besides the --log-info keys.
ROLLOUT_METRICS = (
    "steps_per_second",
    "mean_reward",
    "episode_return",
    "episode_length",
    "success_rate",
    "window",
    "max_episode_steps",
    "non_finite_endings",
)


class Timing(NamedTuple):
    sizes: list[int] | None  # numbers of environments
    repeats: int
    seconds: float  # of one measurement


class MeasurementError(Exception):
    """One size failed, for example for lack of memory. The others go on."""


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no output"])[-1]


def time_simulator(settings: str, seconds: float, script: Path) -> float:
    program = [sys.executable, "-P", "-m", "jitrl.throughput.simulator_rate"]
    command = [*program, settings, str(seconds), str(script)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise MeasurementError(f"the simulator failed: {last_line(process.stderr)}")
    return json.loads(last_line(process.stdout))["steps_per_second"]


def after_warm_up(rows: list[Record], info_keys: Sequence[str] = ()) -> list[Record]:
    """From the first row that shows an update: the time until then is compilation and filling."""
    before = {"step", "time", *(f"train/{name}" for name in [*ROLLOUT_METRICS, *info_keys])}
    is_updated = [row["step"] > 0 and bool(row.keys() - before) for row in rows]
    return rows[is_updated.index(True) :] if any(is_updated) else []


def steady_rate(rows: list[Record], seconds: float) -> float | None:
    """The last window's rate, once it has settled. An early policy's falls can slow a simulator."""
    rates = []
    start = 0
    for index, row in enumerate(rows):
        elapsed = row["time"] - rows[start]["time"]
        if index >= start + 2 and elapsed >= seconds:
            rates.append((row["step"] - rows[start]["step"]) / elapsed)
            start = index
    has_settled = len(rates) >= 2 and abs(rates[-1] / rates[-2] - 1) <= STEADY
    return rates[-1] if has_settled or len(rates) >= MOST_WINDOWS else None


def rows_of_training(folder: Path) -> list[Record]:
    settings = read_json(folder / "config.json").get("settings", {})
    sums = [f"{key}_sum" for key in settings.get("log_info_sum", ())]
    return after_warm_up(read_metrics(folder), settings.get("log_info", []) + sums)


def wait_for_rate(process: Process, seconds: float, deadline: float) -> float:
    hang_time = time.monotonic() + HANG_TIMEOUT
    while True:
        rows = rows_of_training(process.job.folder)
        if rate := steady_rate(rows, seconds):
            return rate
        if ending := process.poll():
            raise MeasurementError(f"{ending}: {last_line(process.job.log.read_text())}")
        if time.monotonic() > deadline:
            raise MeasurementError("no time was left")
        if not rows and time.monotonic() > hang_time:
            raise MeasurementError(f"it logged no update in {HANG_TIMEOUT} s")
        time.sleep(0.5)


def time_job(job: Job, seconds: float, deadline: float = math.inf) -> Record:
    """Of a run that would not end by itself. The deadline is a time of `time.monotonic`."""
    process = Process(job, Share(cores=[]))
    try:
        rate = wait_for_rate(process, seconds, deadline)
    finally:
        process.stop()
        while process.poll() is None:
            if time.monotonic() > deadline + SECONDS_TO_STOP:
                process.guard.kill()
            time.sleep(0.1)
    result = read_json(job.folder / "result.json")
    return {
        "training_steps_per_second": rate,
        "device": read_json(job.folder / "config.json").get("device", "unknown"),
        "first_row_seconds": rows_of_training(job.folder)[0]["time"],
        "compile_seconds": result.get("compile_seconds"),
        "peak_memory_bytes": result.get("peak_memory_bytes"),
        "peak_device_bytes": result.get("peak_device_bytes"),
    }


def time_training(experiment: Experiment, seconds: float) -> Record:
    with tempfile.TemporaryDirectory() as home:
        arguments = experiment.arguments(seed=1)
        job = Job(experiment.script, arguments, Path(home, "run"), UNCACHED, HANG_TIMEOUT)
        return time_job(job, seconds)
