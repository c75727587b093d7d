"""What runs inside a Slurm job: one run, started as the local driver would start it."""

import contextlib
import os
import time
from pathlib import Path

from submitit.helpers import DelayedSubmission

from ..run_folder import Settings, write_json
from ..script.check_flags import resolve_settings
from .hardware import GPU_REQUIRED, Share, claim_cores
from .process import Job, Process, wait_for_earlier_process

MOST_IDLE_TURNS = 3  # time limits in a row that may pass without a new checkpoint


def slurm_folder(job: Job) -> Path:
    """Beside the run's folder, for submitit's files."""
    return job.folder.with_name(job.folder.name + ".slurm")


def ending_path(job: Job) -> Path:
    """Where a job says how its run ended, unless Slurm has ended the job."""
    return slurm_folder(job) / "ending.json"


class RunInJob:
    """submitit calls this, and `checkpoint` shortly before the time limit, to requeue the job."""

    def __init__(self, job: Job, cores: int, needs_gpu: bool, idle_turns: int = 0) -> None:
        self.job = job
        self.cores = cores
        self.needs_gpu = needs_gpu
        self.idle_turns = idle_turns
        self.process: Process | None = None
        self.checkpoints_at_start: set[Path] = set()

    def checkpoints(self) -> set[Path]:
        return set(self.job.folder.glob("checkpoints/step_*.npz"))

    def __call__(self) -> None:
        ending_path(self.job).unlink(missing_ok=True)
        wait_for_earlier_process(self.job)
        self.checkpoints_at_start = self.checkpoints()
        with contextlib.ExitStack() as locks:
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # Slurm names those that it gave.
            share = Share(claim_cores(self.cores, locks), gpus, needs_gpu=self.needs_gpu)
            self.process = Process(self.job, share)
            while (ending := self.process.poll()) is None:
                time.sleep(0.2)
        was_signalled = not self.process.has_hung and self.process.guard.returncode not in (0, 1, 2)
        if not was_signalled:
            write_json(ending_path(self.job), {"ending": ending})

    def checkpoint(self) -> DelayedSubmission | None:
        if self.process:
            self.process.stop()
            wait_for_earlier_process(self.job)
        has_advanced = bool(self.checkpoints() - self.checkpoints_at_start)
        idle_turns = 0 if has_advanced else self.idle_turns + 1
        if idle_turns < MOST_IDLE_TURNS:
            return DelayedSubmission(RunInJob(self.job, self.cores, self.needs_gpu, idle_turns))
        ending = f"it saved nothing new in {idle_turns} jobs, so raise --slurm-time"
        write_json(ending_path(self.job), {"ending": ending})
        return None


def resolve_in_job(commands: list[list[str]], tries_tasks: bool) -> list[Settings] | Exception:
    """An error is handed back as it is, where submitit would bury it in a traceback."""
    os.environ.update(GPU_REQUIRED)
    try:
        return resolve_settings(commands, tries_tasks)
    except Exception as error:
        return error
