"""One seed of an experiment, as the driver keeps track of it."""

import dataclasses
import shutil
import zipfile
from pathlib import Path

from ..errors import warn
from ..run_folder import Settings, is_finished, read_json, record_path, write_json
from .experiment import Plan
from .process import Job


@dataclasses.dataclass
class PlannedRun:
    name: str
    env_id: str
    seed: int
    settings: Settings
    job: Job
    status: str  # waiting, running, finished, failed or interrupted
    ending: str = ""
    script_sha256: str | None = None

    @property
    def title(self) -> str:
        return f"{self.name} on {self.env_id}, seed {self.seed}"

    def set_status(self, status: str, cores: int, ending: str = "") -> None:
        self.status = status
        self.ending = ending
        record = {
            "name": self.name,
            "env_id": self.env_id,
            "seed": self.seed,
            "status": status,
            "ending": ending,
            "cores": cores,
            "settings": self.settings,
            "script_sha256": self.script_sha256,
        }
        write_json(record_path(self.job.folder), record, is_durable=False)

    def status_after(self, ending: str, was_stopped: bool) -> str:
        stated = read_json(self.job.folder / "result.json").get("status")
        if stated == "finished":
            return stated
        was_signalled = stated == "interrupted" and not ending.startswith("hung")
        return "interrupted" if was_stopped or was_signalled else "failed"

    def mend(self) -> bool:
        """If it has failed on a damaged file, put the best that there is in that file's place.

        Returns whether there was anything to do.
        """
        folder = self.job.folder
        if read_json(record_path(folder)).get("status") != "failed":
            return False
        config = folder / "config.json"
        backup = folder / "config.backup"
        has_lost_config = bool(read_json(backup)) and not read_json(config)
        if has_lost_config:
            warn(f"{config} is damaged, and is restored from its backup.")
            shutil.copy(backup, config)
        checkpoints = list(folder.glob("checkpoints/step_*.npz"))
        has_lost_checkpoints = bool(checkpoints) and not any(map(is_sound_archive, checkpoints))
        if has_lost_checkpoints:
            warn(f"Every checkpoint of {folder} is damaged, so it starts again.")
            for path in checkpoints:
                path.rename(path.with_suffix(".damaged"))
        return has_lost_config or has_lost_checkpoints


def is_sound_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged archive raises errors of many kinds.
        return False


def make_runs(
    plan: Plan, settings: list[Settings], out: Path, hang_timeout: float
) -> list[PlannedRun]:
    """Seed by seed, so that an unfinished grid already compares everything."""
    runs = []
    for seed in plan.seeds:
        for experiment, resolved in zip(plan.experiments, settings, strict=True):
            # W&B allows 128 characters in a group's name, and 64 in a tag.
            tags = [plan.name, experiment.script.stem, experiment.env_id]
            variables = {
                "WANDB_RUN_GROUP": f"{plan.name} {experiment.name} {experiment.env_id}"[:128],
                "WANDB_TAGS": ",".join(tag.replace(",", " ")[:64] for tag in tags),
            }
            if plan.has_cold_cache:
                variables["JAX_ENABLE_COMPILATION_CACHE"] = "false"
            folder = out / experiment.folder / f"seed_{seed}"
            job = Job(
                experiment.script, experiment.arguments(seed), folder, variables, hang_timeout
            )
            status = "finished" if is_finished(folder) else "waiting"
            runs.append(PlannedRun(experiment.name, experiment.env_id, seed, resolved, job, status))
    return runs
