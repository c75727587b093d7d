"""Training speed beside the bare simulator's, by number of environments."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path

from ..driver.experiment import Experiment
from ..driver.hardware import describe_processor, usable_gpus
from ..driver.process import call_preparation
from ..errors import UsageError, require
from ..files import unique_stamp
from ..report.tables import Rows, print_table, to_markdown
from ..run_folder import Record, Settings, differences, write_json
from ..script.check_flags import answers, describe_script, resolve_settings
from ..script.module import require_todays_core, shipped_scripts
from .showing import plot, readable_row
from .timing import MeasurementError, Timing, last_line, time_simulator, time_training

SIMULATOR_SETTINGS = (
    "env_id",
    "env_backend",
    "env_kwargs",
    "env_wrappers",
    "num_envs",
    "action_repeat",
    "action_masks",
    "async_envs",
    "device",
)
# The run is stopped from here, and is kept from spending time on anything but training.
TRAINING_FLAGS = {
    "total_timesteps": 10**15,
    "log_every_steps": 500,
    "checkpoint_every_seconds": 1e9,
}
IGNORED_FLAGS = ("time_budget", "total_timesteps", "eval_every_steps")  # of a suite


def resolve_each(experiments: list[Experiment]) -> list[Settings]:
    """A refused size has only its `error`, unless all are: that is a mistake in the call."""
    found = [answer for _, answer in sorted(answers([each.command() for each in experiments]))]
    refusals = [answer for answer in found if isinstance(answer, UsageError)]
    if len(refusals) == len(found):
        raise refusals[0]
    return [
        {"error": last_line(str(answer))} if isinstance(answer, UsageError) else answer
        for answer in found
    ]


def default_sizes(experiments: list[Experiment]) -> list[int]:
    """Those that a suite sets, or else some that suit the backend."""
    settings = resolve_settings([each.command() for each in experiments])
    if all("num_envs" in each.flags for each in experiments):
        return [resolved["num_envs"] for resolved in settings]
    by_backend = {
        "jax": [256, 1024, 4096, 16384, *([65536] if usable_gpus() else [])],
        "envpool": [16, 64, 256],
    }
    return by_backend.get(settings[0]["env_backend"], [2, 8])


def opener_of_simulator(script: Path) -> Path:
    """A peer has no core of ours to open its simulator with."""
    description = describe_script(script)
    if not description.is_algorithm_file:
        return shipped_scripts()["ppo"]
    require_todays_core(script, description.core_version)
    return script


def time_on_the_cpu(experiment: Experiment, settings: Settings, seconds: float) -> float:
    """At the settings that the GPU had, whatever the CPU's presets are."""
    on_cpu = dataclasses.replace(experiment, flags=experiment.flags | {"device": "cpu"})
    (cpu_settings,) = resolve_settings([on_cpu.command()])
    same = {name: settings[name] for name in differences(settings, cpu_settings)}
    on_cpu = dataclasses.replace(on_cpu, flags=on_cpu.flags | same | {"device": "cpu"})
    return time_training(on_cpu, seconds)["training_steps_per_second"]


def take_sample(
    experiment: Experiment, settings: Settings, seconds: float, bare_rate: Callable[..., float]
) -> Record:
    task = json.dumps({key: settings[key] for key in SIMULATOR_SETTINGS if key in settings})
    bare = bare_rate(task, seconds, opener_of_simulator(experiment.script))
    sample = time_training(experiment, seconds)
    is_on_a_card = sample["device"] not in ("cpu", "auto")
    if is_on_a_card and settings.get("env_backend") != "jax":
        sample["cpu_steps_per_second"] = time_on_the_cpu(experiment, settings, seconds)
    sample["simulator_steps_per_second"] = bare
    sample["ratio"] = sample["training_steps_per_second"] / bare
    return sample


def take_medians(samples: Rows) -> Record:
    medians: Record = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples if sample[key] is not None]
        medians[key] = statistics.median(values) if values else None
    # The ratio is also the share of training's time that the simulator takes.
    return medians | {"limit": "simulator" if medians["ratio"] >= 0.5 else "learner"}


def measure_size(experiments: list[Experiment], settings: list[Settings], timing: Timing) -> Rows:
    """The simulator and the learners take turns, so that a busy moment slows them alike."""
    rows: Rows = []
    for experiment, resolved in zip(experiments, settings, strict=True):
        row = {
            "algorithm": experiment.name,
            "num_envs": experiment.flags["num_envs"],
            "samples": [],
        }
        rows.append(row | ({"error": resolved["error"]} if "error" in resolved else {}))
    for repeat in range(1, timing.repeats + 1):
        bare_rate = functools.cache(time_simulator)
        for experiment, resolved, row in zip(experiments, settings, rows, strict=True):
            if "error" in row:
                continue
            print(
                f"{row['algorithm']}, {row['num_envs']} environments, {repeat} of {timing.repeats}"
            )
            try:
                sample = take_sample(experiment, resolved, timing.seconds, bare_rate)
            except MeasurementError as error:
                row["error"] = str(error)
            else:
                row["device"] = sample.pop("device")
                row["samples"].append(sample)
    return [row if "error" in row else row | take_medians(row["samples"]) for row in rows]


def for_timing(experiment: Experiment, size: int) -> Experiment:
    flags = {name: value for name, value in experiment.flags.items() if name not in IGNORED_FLAGS}
    return dataclasses.replace(experiment, flags=TRAINING_FLAGS | flags | {"num_envs": size})


def write_tables(about: Record, rows: Rows, repeats: int, out: Path) -> None:
    measured = [row for row in rows if "error" not in row]
    device = " and ".join(dict.fromkeys(row["device"] for row in measured)) or "unknown"
    title = (
        f"{about['env_id']} on {about['env_backend']}; {about['processor']}; "
        f"JAX device: {device}; median of {repeats}"
    )
    table = [readable_row(row) for row in rows]
    (out / "throughput.md").write_text(f"{title}\n\n{to_markdown(table)}", encoding="utf-8")
    if measured:
        plot(measured, title, out / "throughput.png")
    print(f"\n{title}")
    print_table(table)
    print(f"The table, JSON and plot are in {out}")


def measure_throughput(
    experiments: list[Experiment], timing: Timing, out: Path | None, prepare: str | None = None
) -> int:
    """Returns the exit status."""
    env_ids = sorted({each.env_id for each in experiments})
    require(len(env_ids) == 1, f"Choose one of {', '.join(env_ids)} with --env-id.")
    out = out or Path("runs", f"throughput-{unique_stamp()}")
    require(not any(out.glob("throughput.*")), f"{out} holds results. Give another --out.")
    sizes = sorted(set(timing.sizes or default_sizes(experiments)))
    sized = [for_timing(each, size) for size in sizes for each in experiments]
    settings = resolve_each(sized)
    accepted = [resolved for resolved in settings if "error" not in resolved]
    for resolved in accepted if prepare else []:
        call_preparation(str(prepare), resolved)

    about = {
        "env_id": env_ids[0],
        "env_backend": accepted[0]["env_backend"],
        "processor": describe_processor(),
        "duration": timing.seconds,
    }
    rows: Rows = []
    for start in range(0, len(sized), len(experiments)):
        one_size = slice(start, start + len(experiments))
        rows += measure_size(sized[one_size], settings[one_size], timing)
        write_json(out / "throughput.json", about | {"rows": rows})
    write_tables(about, rows, timing.repeats, out)
    return int(any("error" in row for row in rows))
