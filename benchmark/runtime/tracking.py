"""Weights & Biases, which gets a run's settings and metrics and nothing else."""

import contextlib
import hashlib
import netrc
import os
from pathlib import Path
from typing import Any

from .algorithm import ALGORITHM
from .files import Record
from .flags import Flags
from .process import surviving
from .sharing import shareable
from .user_code import import_name

LOCAL_SETTINGS = ("run_dir", "resume", "watch", "init_from")  # paths on this machine
WANDB_OPTIONS = {
    "init_timeout": 10,
    "finish_timeout": 300,
    # Left to itself, it sends the command line, the output, paths, the host and the git remote.
    "console": "off",
    "host": "",
    "program": ALGORITHM,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def tracking_account(run_id: str) -> str:
    """Tells whether the same W&B key is at hand as when a run began, and does not reveal it."""
    key = os.environ.get("WANDB_API_KEY", "")
    if not key:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            logins = netrc.netrc(os.environ.get("NETRC")).hosts
            key = "".join(password for host, (_, _, password) in logins.items() if "wandb" in host)
    return hashlib.sha256(f"{run_id} {key}".encode()).hexdigest()[:16]


class Tracker:
    """A run goes on whatever happens to its tracking."""

    def __init__(self, flags: Flags, folder: Path, run_id: str) -> None:
        self.wandb = import_name("wandb", "Install it, or leave out --track.")
        self.run: Any = None
        settings = {
            name: value for name, value in vars(flags).items() if name not in LOCAL_SETTINGS
        }
        options = {
            "project": flags.wandb_project_name,
            "entity": flags.wandb_entity,
            "group": os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}"),
            "name": shareable(f"{flags.exp_name}-{flags.env_id}-{flags.seed}"),
            "id": run_id,
            "config": shareable(settings) | {"algorithm": ALGORITHM},
            "dir": folder.resolve(),
        }
        self.connect(options, mode=None)
        if self.run is None:
            with contextlib.suppress(Exception):
                self.wandb.teardown()
            self.connect(options, mode="offline")

    def connect(self, options: Record, mode: str | None) -> None:
        with surviving("W&B"):
            self.run = self.wandb.init(
                mode=mode,
                resume="allow",
                reinit="create_new",
                settings=self.wandb.Settings(**WANDB_OPTIONS),
                **options,
            )
            self.run.define_metric("*", step_metric="step")

    def log(self, row: Record, video: Path | None) -> None:
        if self.run is None:
            return
        with surviving("W&B"):
            if video:
                row = row | {"eval/video": self.wandb.Video(str(video), format="mp4")}
            self.run.log(row)

    def close(self, exit_status: int) -> None:
        if self.run is not None:
            with surviving("W&B"):
                self.run.finish(exit_code=exit_status)
