"""A grid runs one version of each script, from its first seed to its last.

Its runs start from a copy, so that the original can be edited meanwhile. That copy is always
written anew from the file that the user named: what lies in a stored grid is run only if named.
"""

import dataclasses
import functools
import hashlib
import shlex
from pathlib import Path

from ..errors import UsageError
from ..run_folder import read_json, record_path, write_atomically, write_json
from ..script.module import KEPT, ORIGIN, home_of, identify
from ..script.sections import own_identity
from .experiment import Experiment
from .flag_values import Flags

NOTE = "experiment.json"  # in an experiment's folder


@dataclasses.dataclass(frozen=True)
class Version:
    source: Path  # the file that the user named
    content: bytes
    is_upgrade: bool = False  # one of ours, where the experiment began with another release's
    earlier_flags: Flags = dataclasses.field(default_factory=dict)  # hold it to its settings then

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def path_in(self, out: Path) -> Path:
        return kept_path(out, self.source.name, self.sha256)


def kept_path(out: Path, name: str, sha256: str) -> Path:
    return out.absolute() / KEPT / f"{Path(name).stem}-{sha256[:12]}" / Path(name).name


def runs_with_results(folder: Path) -> list[Path]:
    """A run that failed before its first checkpoint holds nobody to the script that failed."""
    runs = [path.parent for path in sorted(folder.glob("*/config.json"))]
    return [
        run
        for run in runs
        if read_json(record_path(run)).get("status") != "failed" or any(run.glob("checkpoints/*"))
    ]


def earlier_script(folder: Path) -> dict[str, str]:
    """What an experiment's runs have had, in the form of its note. The first release wrote none."""
    runs = runs_with_results(folder)
    if not runs:
        return {}
    note = read_json(folder / NOTE)
    if {"script", "file", "script_sha256"} <= note.keys():
        return note
    config = read_json(runs[0] / "config.json")
    if "script_sha256" not in config:
        return {}
    algorithm = str(config.get("algorithm"))
    return {"script": algorithm, "file": algorithm, "script_sha256": config["script_sha256"]}


def choose_version(out: Path, experiment: Experiment, current: Version) -> Version:
    """The named file, if it is the one that the experiment began with, or has only a newer core.

    One of ours may have changed in other ways too, with a release.
    """
    folder = out / experiment.folder
    earlier = earlier_script(folder)
    has_earlier_flags = bool(read_json(folder / NOTE).get("earlier_flags"))
    is_ours = identify(current.source) == current.source.stem
    if not earlier or earlier["script_sha256"] == current.sha256:
        has_no_note = any(folder.glob("*.job.json")) and not (folder / NOTE).exists()
        return dataclasses.replace(
            current, is_upgrade=is_ours and (has_no_note or has_earlier_flags)
        )
    if is_ours and earlier["script"] == current.source.stem:
        return dataclasses.replace(current, is_upgrade=True)

    kept = kept_path(out, earlier["file"], earlier["script_sha256"])
    refusal = f"{folder} was run with a different version of {current.source}."
    if not kept.is_file():
        raise UsageError(f"{refusal} Give another --out.")
    identity = own_identity(current.content)
    if identity is None or identity != own_identity(kept.read_bytes()):
        raise UsageError(
            f"{refusal} Give another --out, or continue with the earlier version by naming it: "
            f"{shlex.quote(str(kept))}"
        )
    return current


def choose_versions(out: Path, experiments: list[Experiment]) -> list[Version]:
    scripts = {experiment.script for experiment in experiments}
    current = {script: Version(script, script.read_bytes()) for script in scripts}
    return [choose_version(out, each, current[each.script]) for each in experiments]


def keep(out: Path, experiment: Experiment, version: Version) -> None:
    """Write the copy that the runs start from, and note which that is."""
    path = version.path_in(out)
    origin = home_of(version.source) / version.source.name
    for file, content in [(path.with_name(ORIGIN), bytes(origin)), (path, version.content)]:
        if not file.exists() or file.read_bytes() != content:
            write_atomically(file, content)
    note = {
        "script": identify(version.source),
        "file": version.source.name,
        "script_sha256": version.sha256,
        "earlier_flags": version.earlier_flags,
    }
    write_json(out / experiment.folder / NOTE, note, is_durable=False)
