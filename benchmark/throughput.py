"""`jitrl throughput`: training speed beside the bare simulator's, by number of environments."""

import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .check_flags import answers, resolve_settings
from .errors import UsageError, require
from .hardware import Share, describe_processor, usable_gpus
from .process import Job, Process, call_preparation
from .run_folder import Settings, differences, read_json, read_metrics
from .suite import Experiment, shipped_scripts
from .tables import Rows, print_table, to_markdown

SIMULATOR_SETTINGS = (
    *("env_id", "env_backend", "env_kwargs", "num_envs"),
    *("action_repeat", "async_envs", "env_wrappers", "device"),
)
# The run is stopped from here, and is kept from spending time on anything but training.
TRAINING_FLAGS = dict(total_timesteps=10**15, log_every_steps=500, checkpoint_every_seconds=1e9)
IGNORED_FLAGS = ("time_budget", "total_timesteps", "eval_every_steps")  # of a suite
HANG_TIMEOUT = 600
MOST_WINDOWS, STEADY = 6, 0.03  # Training is timed until two windows in a row agree this well.
BANNER = b"# Runtime: the same text in every algorithm file"
# What a row can hold before the learner has been updated, besides the --log-info keys.
ROLLOUT_METRICS = ("steps_per_second", "mean_reward", "episode_return", "episode_length", "window")


class MeasurementError(Exception):
    """One size failed, for example for lack of memory. The others go on."""


def resolve(experiments: list[Experiment]) -> list[Settings]:
    return resolve_settings([[str(each.script), *each.arguments(seed=1)] for each in experiments])


def resolve_each(experiments: list[Experiment]) -> list[Settings]:
    """A refused size has only its `error`, unless all are: that is a mistake in the call."""
    found = dict(answers([[str(each.script), *each.arguments(seed=1)] for each in experiments]))
    if all(isinstance(answer, UsageError) for answer in found.values()):
        raise found[0]  # type: ignore[misc]
    return [
        {"error": last_line(str(answer))} if isinstance(answer, UsageError) else answer
        for _, answer in sorted(found.items())
    ]


def default_sizes(experiments: list[Experiment]) -> list[int]:
    """Those that a suite sets, or else some that suit the backend."""
    settings = resolve(experiments)
    if all("num_envs" in each.flags for each in experiments):
        return [resolved["num_envs"] for resolved in settings]
    backend = settings[0]["env_backend"]
    if backend == "jax":
        return [256, 1024, 4096, 16384, *([65536] if usable_gpus() else [])]
    return [16, 64, 256] if backend == "envpool" else [2, 8]


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no output"])[-1]


def with_runtime(script: Path) -> Path:
    """A peer has no runtime of ours to open its simulator with."""
    return script if BANNER in script.read_bytes() else shipped_scripts()["ppo"]


def time_simulator(settings: str, seconds: float, script: Path | None = None) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "jitrl.simulator_rate", settings, str(seconds)]
    command += [str(script)] if script else []
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise MeasurementError(f"the simulator failed: {last_line(process.stderr)}")
    return json.loads(last_line(process.stdout))


def after_warm_up(rows: Rows, info_keys: Sequence[str] = ()) -> Rows:
    """From the first row that shows an update: the time until then is compilation and filling."""
    names = [*ROLLOUT_METRICS, "success_rate", *info_keys]
    before = {"step", "time", *(f"train/{name}" for name in names)}
    updated = [bool(row.keys() - before) for row in rows]
    return rows[updated.index(True) :] if any(updated) else []


def steady_rate(rows: Rows, seconds: float) -> float | None:
    """The last window's rate, once it has settled. An early policy's falls can slow a simulator."""
    rates, start = [], 0
    for index, row in enumerate(rows):
        if index >= start + 2 and (elapsed := row["time"] - rows[start]["time"]) >= seconds:
            rates.append((row["step"] - rows[start]["step"]) / elapsed)
            start = index
    has_settled = len(rates) >= 2 and abs(rates[-1] / rates[-2] - 1) <= STEADY
    return rates[-1] if has_settled or len(rates) >= MOST_WINDOWS else None


def time_training(experiment: Experiment, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:
        variables = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        arguments = experiment.arguments(seed=1)
        job = Job(experiment.script, arguments, Path(home, "run"), variables, HANG_TIMEOUT)
        process = Process(job, Share(cores=[]))
        rows: Rows = []
        deadline = time.monotonic() + HANG_TIMEOUT
        try:
            while not (rate := steady_rate(rows, seconds)):
                if ending := process.poll():
                    raise MeasurementError(f"{ending}: {last_line(job.log.read_text())}")
                time.sleep(0.5)
                settings = read_json(job.folder / "config.json").get("settings", {})
                sums = [f"{key}_sum" for key in settings.get("log_info_sum", ())]
                rows = after_warm_up(read_metrics(job.folder), settings.get("log_info", []) + sums)
                if not rows and time.monotonic() > deadline:
                    raise MeasurementError(f"it logged no update in {HANG_TIMEOUT} s")
        finally:
            process.stop()
            while process.poll() is None:
                time.sleep(0.1)
        result, config = (read_json(job.folder / name) for name in ("result.json", "config.json"))
    costs = ("compile_seconds", "peak_memory_bytes", "peak_device_bytes")
    sample = {"training_steps_per_second": rate, "device": config.get("device", "unknown")}
    return sample | {key: result.get(key) for key in costs}


def time_on_the_cpu(experiment: Experiment, settings: Settings, seconds: float) -> float:
    """At the settings that the GPU had, whatever the CPU's presets are."""
    on_cpu = dataclasses.replace(experiment, flags=experiment.flags | {"device": "cpu"})
    same = {name: settings[name] for name in differences(settings, resolve([on_cpu])[0])}
    on_cpu = dataclasses.replace(on_cpu, flags=on_cpu.flags | same | {"device": "cpu"})
    return time_training(on_cpu, seconds)["training_steps_per_second"]


def take_medians(samples: Rows) -> dict[str, Any]:
    medians: dict[str, Any] = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples if sample[key] is not None]
        medians[key] = statistics.median(values) if values else None
    # The ratio is also the share of training's time that the simulator takes.
    return medians | {"limit": "simulator" if medians["ratio"] >= 0.5 else "learner"}


def measure_size(
    experiments: list[Experiment], settings: list[Settings], repeats: int, seconds: float
) -> Rows:
    """The simulator and the learners take turns, so that a busy moment slows them alike."""
    rows: Rows = [
        dict(algorithm=each.name, num_envs=each.flags["num_envs"], samples=[])
        | ({"error": resolved["error"]} if "error" in resolved else {})
        for each, resolved in zip(experiments, settings, strict=True)
    ]
    for repeat in range(1, repeats + 1):
        simulators: dict[tuple[str, bytes], dict[str, Any]] = {}
        for experiment, resolved, row in zip(experiments, settings, rows, strict=True):
            if "error" in row:
                continue
            print(f"{row['algorithm']}, {row['num_envs']} environments, {repeat} of {repeats}")
            task = json.dumps({key: resolved[key] for key in SIMULATOR_SETTINGS if key in resolved})
            script = with_runtime(experiment.script)
            key = task, script.read_bytes().partition(BANNER)[2]
            try:
                simulators[key] = simulators.get(key) or time_simulator(task, seconds, script)
                sample = time_training(experiment, seconds)
                row["device"] = sample.pop("device")
                if row["device"] not in ("cpu", "auto") and resolved.get("env_backend") != "jax":
                    sample["cpu_steps_per_second"] = time_on_the_cpu(experiment, resolved, seconds)
            except MeasurementError as error:
                row["error"] = str(error)
                continue
            bare = simulators[key]["steps_per_second"]
            ratio = sample["training_steps_per_second"] / bare
            row["samples"].append(sample | {"simulator_steps_per_second": bare, "ratio": ratio})
    return [row if "error" in row else row | take_medians(row["samples"]) for row in rows]


def readable_row(row: dict[str, Any]) -> dict[str, str]:
    def show(key: str, layout: str, unit: float = 1) -> str:
        return "" if row.get(key) is None else layout.format(row[key] / unit)

    on_device = show("peak_device_bytes", ", {:.2f} GB on the device", 1e9)
    advice = ""
    if row.get("cpu_steps_per_second", 0) > row.get("training_steps_per_second", 0):
        advice = show("cpu_steps_per_second", "; the CPU is faster, at {:,.0f} with --device cpu")
    return {
        "Algorithm": row["algorithm"],
        "Envs": f"{row['num_envs']:,}",
        "Simulator steps/s": show("simulator_steps_per_second", "{:,.0f}"),
        "Training steps/s": show("training_steps_per_second", "{:,.0f}"),
        "Ratio": show("ratio", "{:.0%}"),
        "Compile": show("compile_seconds", "{:.1f} s"),
        "Peak memory": show("peak_memory_bytes", "{:.2f} GB", 1e9) + on_device,
        "Limit": f"failed, {row['error']}" if "error" in row else row["limit"] + advice,
    }


def plot(rows: Rows, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="environments", ylabel="steps a second", yscale="log")
    names = list(dict.fromkeys(row["algorithm"] for row in rows))
    for name in names:
        own = [row for row in rows if row["algorithm"] == name]
        sizes = [row["num_envs"] for row in own]
        if name == names[0]:
            bare = [row["simulator_steps_per_second"] for row in own]
            axes.plot(sizes, bare, "o--", color="grey", label="simulator alone")
        rates = [row["training_steps_per_second"] for row in own]
        axes.plot(sizes, rates, "o-", label=" " + name.replace("$", r"\$"))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(title, fontsize=10, parse_math=False, wrap=True)
    axes.grid(alpha=0.25, which="both")
    axes.legend()
    figure.savefig(path, dpi=120)


def for_timing(experiment: Experiment, size: int) -> Experiment:
    flags = {name: value for name, value in experiment.flags.items() if name not in IGNORED_FLAGS}
    return dataclasses.replace(experiment, flags=TRAINING_FLAGS | flags | {"num_envs": size})


def measure_throughput(
    experiments: list[Experiment],
    sizes: list[int] | None,
    repeats: int,
    seconds: float,
    out: Path | None,
    prepare: str | None = None,
) -> int:
    """Returns the exit status."""
    env_ids = sorted({each.env_id for each in experiments})
    require(len(env_ids) == 1, f"Choose one of {', '.join(env_ids)} with --env-id.")
    sizes = sorted(set(sizes or default_sizes(experiments)))
    sized = [for_timing(each, size) for size in sizes for each in experiments]
    settings = resolve_each(sized)
    accepted = [resolved for resolved in settings if "error" not in resolved]
    out = out or Path("runs", time.strftime("throughput-%Y%m%d-%H%M%S"))
    require(not (out / "throughput.json").exists(), f"{out} holds results. Give another --out.")
    if prepare:
        for resolved in accepted:
            call_preparation(prepare, resolved)
    out.mkdir(parents=True, exist_ok=True)

    env_id, backend = experiments[0].env_id, accepted[0]["env_backend"]
    processor = describe_processor()
    about = dict(env_id=env_id, env_backend=backend, processor=processor, duration=seconds)
    rows: Rows = []
    for start in range(0, len(sized), len(experiments)):
        part = slice(start, start + len(experiments))
        rows += measure_size(sized[part], settings[part], repeats, seconds)
        (out / "throughput.json").write_text(json.dumps(about | {"rows": rows}, indent=2))

    measured = [row for row in rows if "error" not in row]
    device = " and ".join(dict.fromkeys(row["device"] for row in measured)) or "unknown"
    title = f"{env_id} on {backend}; {processor}; JAX device: {device}; median of {repeats}"
    table = [readable_row(row) for row in rows]
    (out / "throughput.md").write_text(f"{title}\n\n{to_markdown(table)}", encoding="utf-8")
    if measured:
        plot(measured, title, out / "throughput.png")
    print(f"\n{title}")
    print_table(table)
    print(f"The table, JSON and plot are in {out}")
    return int(len(measured) < len(rows))
