"""A grid that kept no copy of our script goes on with today's, under its stored settings."""

import json
import tempfile
from pathlib import Path

from ..check_flags import resolve_settings
from ..errors import warn
from ..run_folder import Settings, differences, read_json
from ..suite import PEERS, Experiment, Flags, shipped_scripts
from .versions import NOTE


def stored_settings(out: Path, experiment: Experiment) -> Settings:
    """Empty unless a release that kept no scripts planned this experiment with one of ours."""
    folder, script = out / experiment.folder, experiment.script
    if (folder / NOTE).exists() or script not in shipped_scripts().values() or script.stem in PEERS:
        return {}
    records = [read_json(path) for path in sorted(folder.glob("*.job.json"))]
    return records[0].get("settings", {}) if records else {}


def flags_to_go_on(out: Path, experiment: Experiment, today: Settings) -> Flags:
    """The flags that undo what has changed since in the defaults and the presets."""
    if not (stored := stored_settings(out, experiment)):
        return {}
    # Asked to resume such a run, the script adds the values of the settings that it lacks.
    with tempfile.TemporaryDirectory() as folder:
        config = dict(format=1, algorithm=experiment.script.stem, settings=stored)
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [str(experiment.script), "--resume", folder, "--device", "auto"]
        (whole,) = resolve_settings([command])
    whole["device"] = stored["device"]
    flags = {
        name: whole[name] for name in differences(whole, today) if name not in experiment.flags
    }
    warn(
        f"an earlier release began {experiment.name} on {experiment.env_id}. It goes on with its "
        "stored settings and today's script, and a report keeps the two scripts' runs apart."
    )
    return flags
