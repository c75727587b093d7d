"""Runs as Slurm jobs, through submitit, on a disk that the nodes share with the driver."""

import contextlib
import getpass
import hashlib
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from ..errors import RunError, UsageError, nearest_names, require
from ..run_folder import Settings, is_finished, read_json
from ..script.check_flags import resolve_settings
from .process import Job, call_preparation
from .slurm_task import RunInJob, ending_path, resolve_in_job, slurm_folder

ATTEMPTS = 4  # for a job that is cancelled or lost. A requeue is no new attempt.
MOST_REQUEUES = 10_000
MOST_JOBS = 100  # in the queue at a time, unless --jobs says
SECONDS_TO_SAVE = 90  # before the time limit
SECONDS_BETWEEN_LOOKS = 5.0  # at the queue, whose controller serves a whole cluster
MINUTES_TO_CHECK_FLAGS = 10
# What a site or its user sets, and no flag of ours does.
SITE_VARIABLES = (
    "SLURM_CONF",
    "SBATCH_ACCOUNT",
    "SBATCH_CONSTRAINT",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "SBATCH_WCKEY",
)


class Request(NamedTuple):
    """What each job asks for."""

    partition: str
    cores: int
    gpus: int
    gigabytes: float
    seconds: float


def ask_slurm(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextlib.contextmanager
def outside_any_job() -> Iterator[None]:
    """The driver may be a job itself, whose variables a new one must not inherit."""
    site = {name: os.environ[name] for name in os.environ if name.startswith(SITE_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(site)
        yield


def job_name(job: Job) -> str:
    """The same for each driver, so that a later one finds the job of an earlier."""
    place = hashlib.sha256(os.fsencode(job.folder.resolve())).hexdigest()[:10]
    title = re.sub(r"[^\w.-]", "_", job.folder.parent.name, flags=re.ASCII)[:40]
    return f"{title}-{job.folder.name}-{place}"


class Queue:
    """The names of this user's jobs that are waiting or running. It needs no accounting."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.next_look = 0.0

    def look(self) -> None:
        listing = ask_slurm("squeue", "--all", "--noheader", "--me", "--format=%j")
        self.names = set(listing.split())

    def has(self, name: str) -> bool:
        if time.monotonic() >= self.next_look:
            self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            with contextlib.suppress(subprocess.CalledProcessError):  # No job is lost by that.
                self.look()
        return name in self.names


def cancel(name: str) -> bool:
    command = ["scancel", "--user", getpass.getuser(), "--name", name]
    return subprocess.run(command, capture_output=True).returncode == 0


class SlurmJob:
    def __init__(self, slurm: "Slurm", job: Job) -> None:
        self.slurm = slurm
        self.job = job
        self.name = job_name(job)
        self.attempts = 0
        self.is_stopping = False
        self.is_cancelled = False
        self.refusal = None if slurm.queue.has(self.name) else self.submit()

    def note(self, line: str) -> None:
        with self.job.log.open("a") as log:
            print(line, file=log)

    def submit(self) -> str | None:
        """Why Slurm has refused it, if it has."""
        self.attempts += 1
        folder = slurm_folder(self.job)
        folder.mkdir(parents=True, exist_ok=True)
        ending_path(self.job).unlink(missing_ok=True)
        task = RunInJob(self.job, self.slurm.request.cores, self.slurm.request.gpus > 0)
        try:
            submitted = self.slurm.submit(self.name, folder, self.slurm.request, task)
        except UsageError as error:
            self.note(str(error))
            return str(error).rstrip(".")
        self.note(f"Slurm job {submitted.job_id}, whose own output is in {folder}")
        return None

    def stop(self) -> None:
        self.is_stopping = True
        self.is_cancelled = self.is_cancelled or cancel(self.name)

    def poll(self) -> str | None:
        if self.refusal or self.slurm.queue.has(self.name):
            return self.refusal
        if ending := read_json(ending_path(self.job)).get("ending"):
            return ending
        if self.is_stopping or self.attempts == ATTEMPTS or is_finished(self.job.folder):
            return "Slurm ended its job"
        self.note("Its job was cancelled, killed or lost, and is submitted again.")
        return self.submit()


class Slurm:
    """Starts jobs on a partition."""

    def __init__(self, request: Request, jobs: int | None) -> None:
        require(shutil.which("sbatch"), "--slurm-partition needs Slurm, and there is no sbatch.")
        self.request = request
        self.capacity = jobs or MOST_JOBS
        self.cores_for_each = request.cores
        self.queue = Queue()
        try:
            known = ask_slurm("sinfo", "--all", "--noheader", "--format=%R").split()
            self.queue.look()
        except subprocess.CalledProcessError as error:
            raise UsageError(f"Cannot reach Slurm: {error.stderr.strip()}") from error
        for name in request.partition.split(","):
            require(name in known, f"No partition {name}. Nearest: {nearest_names(name, known)}.")

    def submit(
        self, name: str, folder: Path, request: Request, work: Callable, *inputs: Any
    ) -> submitit.Job:
        require("%" not in str(folder.resolve()), f"Slurm would misread the % in {folder}.")
        minutes = math.ceil(request.seconds / 60)
        executor = submitit.SlurmExecutor(folder, max_num_timeout=MOST_REQUEUES)
        executor.update_parameters(
            job_name=name,
            partition=request.partition,
            cpus_per_task=request.cores,
            gres=f"gpu:{request.gpus}" if request.gpus else None,
            mem=f"{math.ceil(1024 * request.gigabytes)}M",
            time=minutes,
            signal_delay_s=min(SECONDS_TO_SAVE, 20 * minutes),
            wckey=None,
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={request.cores}"],
            additional_parameters={"requeue": True},
        )
        try:
            with outside_any_job():
                submitted = executor.submit(work, *inputs)
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the job: {' '.join(str(error).split())}.") from error
        self.queue.names.add(name)
        return submitted

    def resolve_settings(
        self, commands: list[list[str]], tries_tasks: bool = False
    ) -> list[Settings]:
        """For runs on a GPU, in a job, since presets and --device depend on the hardware."""
        if not self.request.gpus:
            with submitit.core.utils.environment_variables(CUDA_VISIBLE_DEVICES=""):
                return resolve_settings(commands, tries_tasks)
        print("Waiting for a short job, which checks the flags on a GPU.", flush=True)
        seconds = min(self.request.seconds, 60 * MINUTES_TO_CHECK_FLAGS)
        request = self.request._replace(seconds=seconds)
        with tempfile.TemporaryDirectory(prefix="jitrl-check-", dir=".") as home:
            name = Path(home).name
            check = self.submit(name, Path(home), request, resolve_in_job, commands, tries_tasks)
            try:
                while self.queue.has(name) and not check.paths.result_pickle.exists():
                    time.sleep(0.2)
            finally:
                cancel(name)
            if not check.paths.result_pickle.exists():
                raise RunError(f"Slurm ended the job that checks the flags. {check.stdout() or ''}")
            answer = check.result()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def prepare(self, name: str, settings: Settings) -> None:
        call_preparation(name, settings)

    def take_over(self, job: Job) -> None:
        """A job outlives a driver that was killed, and `start` finds it by its name."""

    def start(self, job: Job, slot: int) -> SlurmJob:
        return SlurmJob(self, job)
