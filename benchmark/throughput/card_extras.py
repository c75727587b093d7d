"""What `jitrl gpu` times after its suite: CUDA graphs, a robot and many seeds, beside the peers."""

import dataclasses
import importlib.util
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ..driver.batches import SharedJob
from ..driver.experiment import Experiment
from ..driver.flag_values import Flags
from ..driver.process import Job
from ..driver.suite import make_plan
from ..errors import UsageError
from ..run_folder import Record, read_json, write_json
from ..script.check_flags import resolve_settings
from .timing import HANG_TIMEOUT, UNCACHED, MeasurementError, last_line, time_job

WALKER = "BipedalWalker-v3"
ROBOT = "playground/Go1JoystickFlatTerrain"
ENDLESS = {"total_timesteps": 10**15, "checkpoint_every_seconds": 1e9, "env_backend": "jax"}
SMALL_RUN = {"num_envs": 128, "num_steps": 32, "num_minibatches": 8, "log_every_steps": 65_536}
# A peer is given the sizes that our run has, so that a step is the same work for both.
SIZES = ("num_envs", "num_steps", "num_minibatches", "update_epochs", "hidden_sizes")
# These undo a file's CUDA_GRAPHS.
DEFAULT_GRAPHS = "--xla_gpu_enable_command_buffer=-WHILE --xla_gpu_graph_min_graph_size=5"
NO_TIME = "no time was left: repeat the command to go on"
PEER_EXTRAS = {"rejax_ppo": "rejax", "brax_ppo": "brax"}  # the module that each needs


class Case(NamedTuple):
    title: str
    algorithm: str
    env_id: str
    seeds: int = 1
    xla_flags: str = ""


def list_cases(seeds: int, is_on_a_gpu: bool) -> list[Case]:
    """Those that say most come first, since a quick measurement may not reach the last."""
    cases = [
        Case("walker", "ppo", WALKER),
        Case("walker", "rejax_ppo", WALKER),
        Case(f"{seeds} walkers' seeds together", "ppo", WALKER, seeds),
        Case(f"{seeds} walkers' seeds together", "rejax_ppo", WALKER, seeds),
        Case("Go1", "ppo", ROBOT),
        Case("Go1", "brax_ppo", ROBOT),
    ]
    if is_on_a_gpu:
        for title, env_id in {"walker": WALKER, "Go1": ROBOT}.items():
            title += ", with XLA's default CUDA graphs"
            cases.append(Case(title, "ppo", env_id, xla_flags=DEFAULT_GRAPHS))
    return cases


def experiment_for(case: Case, device: str) -> Experiment:
    def plan(algorithm: str, flags: Flags) -> Experiment:
        axes = {"algorithms": [algorithm], "env_ids": [case.env_id]}
        return make_plan(None, axes, ENDLESS | {"device": device} | flags).experiments[0]

    ours = plan("ppo", SMALL_RUN if case.seeds > 1 else {})
    if case.algorithm == "ppo":
        return dataclasses.replace(ours, flags=ours.flags | {"eval_episodes": 0})
    (settings,) = resolve_settings([ours.command()])
    flags = {name: settings[name] for name in (*SIZES, "log_every_steps")}
    flags |= {"rollouts": 1} if case.algorithm == "brax_ppo" else {"copies": case.seeds}
    return plan(case.algorithm, flags | {"eval_episodes": 1})


def job_for(case: Case, experiment: Experiment, home: Path) -> Job:
    variables = UNCACHED | {"XLA_FLAGS": f"{os.getenv('XLA_FLAGS', '')} {case.xla_flags}".strip()}
    jobs = [
        Job(
            experiment.script, experiment.arguments(seed), home / str(seed), variables, HANG_TIMEOUT
        )
        for seed in range(1, case.seeds + 1)
    ]
    if case.seeds == 1 or case.algorithm != "ppo":
        return jobs[0]
    return SharedJob(**vars(jobs[0]), members=tuple(jobs))


def measure_case(case: Case, device: str, seconds: float, deadline: float) -> Record:
    needed = [
        PEER_EXTRAS.get(case.algorithm),
        "mujoco_playground" if case.env_id == ROBOT else None,
    ]
    for module in filter(None, needed):
        if not importlib.util.find_spec(module):
            return {"remark": f"{module} is not installed"}
    if time.monotonic() > deadline:
        return {"remark": NO_TIME}
    print(f"{case.algorithm}: {case.title}", flush=True)
    with tempfile.TemporaryDirectory() as home:
        try:
            job = job_for(case, experiment_for(case, device), Path(home))
            return time_job(job, seconds, deadline)
        except (MeasurementError, UsageError) as error:
            is_late = time.monotonic() > deadline
            return {"remark": NO_TIME if is_late else f"failed, {last_line(str(error))}"}


def measure_extras(
    device: str, seeds: int, seconds: float, deadline: float, record: Path
) -> list[dict[str, str]]:
    """A table's rows. What `record` holds already is not measured again."""
    known = read_json(record)
    rows = []
    for case in list_cases(seeds, is_on_a_gpu=device == "gpu"):
        key = f"{case.algorithm}: {case.title}"
        sample = known.get(key) or measure_case(case, device, seconds, deadline)
        row = {"Case": case.title, "Algorithm": case.algorithm, "Steps/s": "", "First row at": ""}
        if "remark" not in sample:
            row["Steps/s"] = f"{case.seeds * sample['training_steps_per_second']:,.0f}"
            row["First row at"] = f"{sample['first_row_seconds']:.0f} s"
            known[key] = sample
            write_json(record, known)
        rows.append(row | {"Remark": sample.get("remark", "")})
    return rows
