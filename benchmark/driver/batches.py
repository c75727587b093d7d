"""Which runs share a process, and the job that starts it."""

import dataclasses
import json
import sys
from pathlib import Path

from ..errors import require
from ..run_folder import Settings, read_json
from ..script.check_flags import describe_script
from ..script.module import require_todays_core
from ..script.sections import require_unedited
from .experiment import Experiment
from .planned_run import PlannedRun
from .process import Job

MOST_SEEDS = 256  # in one process, which keeps three files open for each


@dataclasses.dataclass(frozen=True)
class SharedJob(Job):
    """The first member's job, which trains the others too."""

    members: tuple[Job, ...] = ()

    @property
    def logs(self) -> list[Path]:
        return [member.log for member in self.members]

    def command(self) -> list[str]:
        """Seeds that began among more go on as part of that experiment."""
        configs = [read_json(member.folder / "config.json") for member in self.members]
        sharing = max(len(configs), *(config.get("seeds_in_process", 1) for config in configs))
        runs = [json.dumps(member.arguments_with_folder()) for member in self.members]
        program = [sys.executable, "-P", "-m", "jitrl.plugins.seeds"]
        return [*program, str(self.script), str(sharing), *runs]


def require_shareable(experiment: Experiment, settings: Settings) -> None:
    source = settings.get("env_backend") or "a source of its own"
    require(
        source == "jax",
        f"--seeds-per-process needs a JAX environment, and {experiment.env_id} is on {source}, "
        "which steps outside compiled code. Give --env-backend jax, or use --jobs.",
    )
    require(
        (settings.get("devices") or 1) == 1,
        "--seeds-per-process spreads its seeds over all devices by itself. Leave --devices out.",
    )
    require_todays_core(experiment.script, describe_script(experiment.script).core_version)
    require_unedited(experiment.script.read_bytes(), {"train"}, "--seeds-per-process")


def in_batches(runs: list[PlannedRun], size: int) -> list[list[PlannedRun]]:
    """Seeds of one experiment, `size` at a time, in the order of each batch's first run."""
    batches = []
    filling: dict[Path, list[PlannedRun]] = {}
    for run in runs:
        experiment = run.job.folder.parent
        if experiment not in filling or len(filling[experiment]) == size:
            filling[experiment] = []
            batches.append(filling[experiment])
        filling[experiment].append(run)
    return batches


def job_for(batch: list[PlannedRun]) -> Job:
    if len(batch) == 1:
        return batch[0].job
    return SharedJob(**vars(batch[0].job), members=tuple(run.job for run in batch))
