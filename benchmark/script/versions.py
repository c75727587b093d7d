"""A grid runs one version of each script, from its first seed to its last.

It starts its runs from a copy that it keeps, and notes in each experiment's folder which that is.
"""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path

from ..errors import require, warn
from ..run_folder import read_json, record_path, write_atomically
from ..suite import Experiment, Flags, shipped_scripts
from .module import KEPT, ORIGIN

NOTE = "experiment.json"


@dataclasses.dataclass(frozen=True)
class Version:
    source: Path  # the file that the user named
    content: bytes
    earlier_flags: Flags  # those that hold a grid of an earlier release to its stored settings

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def path_in(self, out: Path) -> Path:
        return kept_path(out, self.source, self.sha256)


def kept_path(out: Path, source: Path, sha256: str) -> Path:
    return out.absolute() / KEPT / f"{source.stem}-{sha256[:12]}" / source.name


def identify(script: Path) -> str:
    """One of ours is the same script wherever jitrl is installed."""
    return script.stem if script in shipped_scripts().values() else str(script)


def runs_with_results(folder: Path) -> list[Path]:
    """A run that failed before its first checkpoint holds nobody to the script that failed."""
    return [
        run
        for run in (path.parent for path in sorted(folder.glob("*/config.json")))
        if read_json(record_path(run)).get("status") != "failed" or any(run.glob("checkpoints/*"))
    ]


def earlier_version(out: Path, experiment: Experiment, current: Version) -> Version | None:
    """The version that this experiment's runs have had, if it is known and they hold it to that."""
    folder, script = out / experiment.folder, experiment.script
    note, runs = read_json(folder / NOTE), runs_with_results(folder)
    refusal = f"{folder} was run with another script than today's {script}. Give another --out."
    if not note:  # An earlier release kept no copy, so only our own files can go on, as upgraded.
        for config in (read_json(run / "config.json") for run in runs):
            same = config.get("script_sha256", current.sha256) == current.sha256
            require(same or config.get("algorithm") == identify(script), refusal)
        return None
    current = dataclasses.replace(current, earlier_flags=note["earlier_flags"])
    if note["script_sha256"] == current.sha256 or not runs:
        return current if runs or current.earlier_flags else None
    kept = kept_path(out, Path(note["file"]), note["script_sha256"])
    require(note["script"] == identify(script) and kept.is_file(), refusal)
    earlier = dataclasses.replace(current, content=kept.read_bytes())
    require(earlier.sha256 == note["script_sha256"], f"{kept} has been edited. Give another --out.")
    return earlier


def choose_versions(out: Path, experiments: list[Experiment]) -> list[Version]:
    """An experiment that has not begun takes its script's version from one that has."""
    scripts = {each.script for each in experiments}
    current = {script: Version(script, script.read_bytes(), {}) for script in scripts}
    earlier = [earlier_version(out, each, current[each.script]) for each in experiments]
    edited = {
        version.source: dataclasses.replace(version, earlier_flags={})
        for version in earlier
        if version and version.content != current[version.source].content
    }
    for script, version in edited.items():
        warn(
            f"{script} has changed since this grid began, and the change is not used: the grid "
            f"goes on with {version.path_in(out)}. To run the new version, give another --out."
        )
    return [
        version or (current | edited)[experiment.script]
        for experiment, version in zip(experiments, earlier, strict=True)
    ]


def keep(out: Path, experiment: Experiment, version: Version) -> None:
    path = version.path_in(out)
    for file, content in [(path.with_name(ORIGIN), bytes(version.source)), (path, version.content)]:
        if not file.exists() or file.read_bytes() != content:
            write_atomically(file, content)
    note = dict(
        script=identify(version.source),
        file=version.source.name,
        script_sha256=version.sha256,
        earlier_flags=version.earlier_flags,
    )
    write_atomically(out / experiment.folder / NOTE, json.dumps(note, indent=2).encode())
