"""The driver's side: which runs share a process, and the job that starts it."""

import dataclasses
import json
import sys
from pathlib import Path

from ..errors import require
from ..process import Job
from ..progress import PlannedRun
from ..run_folder import Settings
from ..suite import Experiment

MOST_SEEDS = 256  # in one process, which keeps four files open for each


@dataclasses.dataclass(frozen=True)
class SharedJob(Job):
    """The first member's job, which trains the others too."""

    members: tuple[Job, ...] = ()

    @property
    def logs(self) -> list[Path]:
        return [member.log for member in self.members]

    def command(self) -> list[str]:
        runs = [json.dumps(member.command()[2:]) for member in self.members]
        return [sys.executable, "-P", "-m", "jitrl.seeds.training", str(self.script), *runs]


def require_shareable(experiment: Experiment, settings: Settings, script: bytes) -> None:
    source = settings.get("env_backend") or "a source of its own"
    require(
        source == "jax",
        f"--seeds-per-process needs a JAX environment, and {experiment.env_id} is on {source}, "
        "which steps outside compiled code. Give --env-backend jax, or use --jobs.",
    )
    require(
        b"\nclass Program" in script,
        f"--seeds-per-process needs a file with today's runtime, which {experiment.name} lacks. "
        "Copy your algorithm into a current file, or use --jobs.",
    )


def in_batches(runs: list[PlannedRun], size: int) -> list[list[PlannedRun]]:
    """Seeds of one experiment, `size` at a time, in the order of each batch's first run."""
    batches, filling = [], dict[Path, list[PlannedRun]]()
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
