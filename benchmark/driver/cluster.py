"""Runs on a Ray cluster, with no shared disk.

Each run gets an actor, which starts it as the local driver would. The driver keeps fetching the
files that changed, so after a lost worker another one continues from the newest checkpoint.
"""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import UsageError, require
from ..run_folder import Settings, write_atomically
from ..script.check_flags import resolve_settings
from .hardware import GPU_REQUIRED, Share, claim_cores
from .process import Job, Process, call_preparation, wait_for_earlier_process

ATTEMPTS = 4
WANDB_ACCOUNT = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")  # sent to nodes
SECONDS_BETWEEN_FETCHES = 2.0
SECONDS_BEFORE_RETRY = 10.0  # Until Ray knows that a node is gone, it sends work there.

Files = dict[str, bytes | None]  # by path from the run folder's parent; None once removed


class Mirror:
    """Notices which of a job's files have changed."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.versions: dict[str, tuple[int, int]] = {}

    def changes(self) -> Files:
        """In the order of their names, so that no checkpoint is ahead of the metrics."""
        files: Files = {}
        gone = set(self.versions)
        for path in [self.job.log, *sorted(self.job.folder.rglob("*"))]:
            name = str(path.relative_to(self.job.folder.parent))
            if path.is_file() and path.suffix != ".partial":
                with contextlib.suppress(FileNotFoundError):  # A checkpoint was rotated away.
                    version = path.stat().st_mtime_ns, path.stat().st_size
                    if self.versions.get(name) != version:
                        files[name] = path.read_bytes()
                        self.versions[name] = version
                    gone.discard(name)
        for name in gone:
            files[name] = None
            del self.versions[name]
        return files


def apply_changes(job: Job, files: Files) -> None:
    """The configuration comes first, since it makes a folder a run that can be resumed."""
    for name in sorted(files, key=lambda name: not name.endswith("/config.json")):
        if (content := files[name]) is None:
            (job.folder.parent / name).unlink(missing_ok=True)
        else:
            write_atomically(job.folder.parent / name, content, is_durable=False)


class Worker:
    """The actor. If it or the driver dies, the run's guard stops the run."""

    def start(self, job: Job, script: bytes, files: Files, cores: int, gpus: float) -> None:
        self.resources = contextlib.ExitStack()
        home = Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="jitrl-")))
        job = dataclasses.replace(job, script=home / job.script.name, folder=home / job.folder.name)
        job.script.write_bytes(script)
        apply_changes(job, files)
        self.mirror = Mirror(job)
        self.mirror.changes()
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES") if gpus else ""
        share = Share(claim_cores(cores, self.resources), gpu, gpus or 1, needs_gpu=gpus > 0)
        self.process = Process(job, share)

    def fetch(self, stop: bool) -> tuple[Files, str | None]:
        if stop:
            self.process.stop()
        ending = self.process.poll()
        files = self.mirror.changes()
        if ending is not None:
            self.resources.close()
        return files, ending


class RemoteProcess:
    def __init__(self, job: Job, cores: int, gpus: float) -> None:
        account = {name: os.environ[name] for name in WANDB_ACCOUNT if name in os.environ}
        self.job = dataclasses.replace(job, variables=account | job.variables)
        self.cores = cores
        self.gpus = gpus
        self.attempts = 0
        self.stopping = False
        self.submit()

    def submit(self) -> None:
        self.attempts += 1
        self.started = False
        self.next_fetch = 0.0
        self.retry_at: float | None = None
        actor: Any = ray.remote(Worker)
        self.worker = actor.options(num_cpus=self.cores, num_gpus=self.gpus).remote()
        script = self.job.script.read_bytes()
        files = Mirror(self.job).changes()
        self.reply = self.worker.start.remote(self.job, script, files, self.cores, self.gpus)

    def stop(self) -> None:
        self.stopping = True

    def poll(self) -> str | None:
        if self.retry_at is not None:
            if self.stopping:
                return "its worker was lost"
            if time.monotonic() >= self.retry_at:
                self.submit()
            return None
        try:
            ending = self.fetch()
        except ray.exceptions.RayError as error:
            ray.kill(self.worker)
            reason = str(error).strip().splitlines()[-1]
            self.job.log.parent.mkdir(parents=True, exist_ok=True)
            with self.job.log.open("a") as log:
                print(f"The worker was lost on attempt {self.attempts}: {reason}", file=log)
            self.retry_at = time.monotonic() + SECONDS_BEFORE_RETRY
            return "its worker was lost" if self.attempts == ATTEMPTS else None
        if ending is not None:
            ray.kill(self.worker)
        return ending

    def fetch(self) -> str | None:
        if self.reply is None and time.monotonic() >= self.next_fetch:
            self.reply = self.worker.fetch.remote(self.stopping)
        if self.reply is None or not ray.wait([self.reply], timeout=0)[0]:
            return "never started" if self.stopping and not self.started else None
        files, ending = ray.get(self.reply) or ({}, None)
        apply_changes(self.job, files)
        self.started = True
        self.reply = None
        self.next_fetch = time.monotonic() + SECONDS_BETWEEN_FETCHES
        return ending


def resolve_on_worker(
    commands: list[list[str]], scripts: dict[str, bytes], gpus: float = 0, tries_tasks: bool = False
) -> list[Settings]:
    if not gpus:  # Ray leaves them in sight, but the runs will not see them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        os.environ.update(GPU_REQUIRED)
    with tempfile.TemporaryDirectory() as home:
        copies = {path: Path(home, str(n), Path(path).name) for n, path in enumerate(scripts)}
        for path, copy in copies.items():
            write_atomically(copy, scripts[path])
        return resolve_settings(
            [[str(copies[path]), *rest] for path, *rest in commands], tries_tasks
        )


def gather(replies: list[Any]) -> list[Any]:
    try:
        return ray.get(replies)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UsageError):
            raise error.cause from None
        advice = "Every node needs jitrl, installed as it is here."
        raise UsageError(f"A Ray worker raised {error.cause!r}. {advice}") from error


class Cluster:
    """Starts jobs on the nodes of an existing cluster."""

    def __init__(self, address: str, jobs: int | None, cores: int, gpus: float) -> None:
        require(address != "local", "--ray-address must name a cluster that is already running.")
        require(gpus <= 1 or gpus % 1 == 0, "--gpus-per-run must be below 1, or a whole number.")
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(f"Cannot reach a Ray cluster at {address}: {error}") from error
        self.cores_for_each = cores
        self.gpus = gpus
        room = {node["NodeID"]: self.room(node["Resources"]) for node in ray.nodes()}
        self.nodes = [node for node, runs in room.items() if runs]
        remedy = "Lower --cores-per-run or --gpus-per-run."
        require(self.nodes, f"No node has {cores} cores and {gpus:g} GPUs. {remedy}")
        self.capacity = jobs or sum(room.values())

    def room(self, resources: dict[str, float]) -> int:
        """How many runs fit on a node."""
        runs = int(resources.get("CPU", 0) // self.cores_for_each)
        if self.gpus:
            cards = int(resources.get("GPU", 0)) // math.ceil(self.gpus)
            runs = min(runs, cards * max(math.floor(1 / self.gpus + 1e-6), 1))
        return runs

    def resolve_settings(
        self, commands: list[list[str]], tries_tasks: bool = False
    ) -> list[Settings]:
        """On a worker, since presets and --device depend on the hardware."""
        scripts = {command[0]: Path(command[0]).read_bytes() for command in commands}
        task: Any = ray.remote(max_calls=1)(resolve_on_worker).options(num_gpus=self.gpus)
        return gather([task.remote(commands, scripts, self.gpus, tries_tasks)])[0]

    def prepare(self, name: str, settings: Settings) -> None:
        task = ray.remote(call_preparation)
        places = [NodeAffinitySchedulingStrategy(node, soft=True) for node in self.nodes]
        gather([task.options(scheduling_strategy=each).remote(name, settings) for each in places])

    def take_over(self, job: Job) -> None:
        wait_for_earlier_process(job)

    def start(self, job: Job, slot: int) -> RemoteProcess:
        return RemoteProcess(job, self.cores_for_each, self.gpus)
