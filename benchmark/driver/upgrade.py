"""A grid that another release began goes on with today's script, under its stored settings."""

import dataclasses
import tempfile
from pathlib import Path

from ..errors import warn
from ..run_folder import Settings, differences, read_json, write_json
from ..script.check_flags import resolve_settings
from ..script.module import PEERS
from .experiment import Experiment
from .flag_values import Flags

# No release has changed these by a default, and a stored folder must not choose what is imported.
TASK_SETTINGS = ("env_id", "eval_env_id", "env_wrappers", "env_kwargs", "eval_env_kwargs")
NO_FLAGS = ("legacy_spaces", "cells_as_categories", "spaces_version", "env_sources", "init_from")


def under_its_stored_name(out: Path, experiment: Experiment) -> Experiment:
    stored = dataclasses.replace(experiment, name=experiment.stored_name or experiment.name)
    return stored if (out / stored.folder).is_dir() else experiment


def as_resumed(experiment: Experiment, stored: Settings, today: Settings) -> Settings:
    """Asked to resume a run with the stored settings, a script adds those that it lacks."""
    harmless = stored | {name: today[name] for name in TASK_SETTINGS} | {"track": False}
    with tempfile.TemporaryDirectory() as folder:
        config = {"format": 1, "algorithm": experiment.script.stem, "settings": harmless}
        write_json(Path(folder, "config.json"), config, is_durable=False)
        command = [str(experiment.script), "--resume", folder, "--device", "auto"]
        (whole,) = resolve_settings([command])
    return whole | {"device": stored["device"]}


def flags_to_go_on(out: Path, experiment: Experiment, today: Settings) -> Flags:
    """The flags that undo what has changed since in the defaults and the presets."""
    records = [read_json(path) for path in sorted((out / experiment.folder).glob("*.job.json"))]
    stored = next((record["settings"] for record in records if "settings" in record), None)
    if not stored or experiment.script.stem in PEERS:
        return {}
    warn(
        f"{experiment.name} on {experiment.env_id} began with another version of its script. It "
        "continues with its stored settings and the current script. Reports separate the runs of "
        "versions that learn differently."
    )
    whole = as_resumed(experiment, stored, today)
    changed = set(differences(whole, today)) - {*experiment.flags, *NO_FLAGS}
    return {name: whole[name] for name in sorted(changed)}
