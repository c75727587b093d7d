"""All that must be equal for two runs to be pooled, as far as it is known."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..run_folder import INCIDENTAL, Record, Settings, read_json
from ..script.sections import learning_identity
from ..secrets import MASK, is_secret, shareable, shareable_text
from .tables import plain_text

ARGUMENT_SETTINGS = {"env_kwargs": "", "eval_env_kwargs": "eval_"}  # and how their keys are shown
TOLD_OTHERWISE = {"init_from", "env_sources", *ARGUMENT_SETTINGS}
EARLIER_EPISODE_BOUND = 100_000  # the default of earlier releases, where today's is None
SHORT_HASH = 8  # digits that are shown


class Trait(NamedTuple):
    identity: str  # compared, and never shown
    name: str
    shown: str


Traits = dict[str, Trait]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def plain_trait(name: str, value: Any) -> Trait:
    hidden = shareable({name: value})[name]
    shown = str(hidden)
    if isinstance(hidden, list) and hidden:
        shown = "x".join(map(str, hidden))
    return Trait(identity=json.dumps(value, sort_keys=True), name=name, shown=plain_text(shown))


def secrets_in(value: Any) -> list[str]:
    if isinstance(value, list):
        return [secret for part in value for secret in secrets_in(part)]
    if not isinstance(value, dict):
        return []
    found = []
    for name, part in value.items():
        if is_secret(name, part):
            found += [json.dumps(part), str(part)]
        else:
            found += secrets_in(part)
    return found


def public_name(name: str, settings: Settings) -> str:
    """The first two releases named a sweep's runs after the whole of a flag's value."""
    for secret in secrets_in(settings):
        if secret and "=" in name:
            name = name.replace(secret, MASK)
    return plain_text(shareable_text(name))


identity_of_content = functools.lru_cache(64)(learning_identity)


def script_identity(folder: Path, sha256: str) -> str:
    """The hash of the whole file, unless the run has kept it: then only what it learns by."""
    for name in ("script.py", f"script_{sha256[:8]}.py"):
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            if hashlib.sha256(content).hexdigest() == sha256:
                return identity_of_content(content) or sha256
    return sha256


def in_turn(name: str, stages: list[str], length: int | None = None) -> Trait:
    """For what may have changed at a resume."""
    distinct = list(dict.fromkeys(stages))
    shortened = [stage[:length] for stage in distinct]
    return Trait(identity="+".join(distinct), name=name, shown="+".join(shortened))


def code_traits(folder: Path, config: Record, settings: Settings) -> list[Trait]:
    traits = []
    if "algorithm" in config:
        traits.append(plain_trait("algorithm", config["algorithm"]))
    if script := config.get("script_sha256"):
        scripts = [*config.get("earlier_scripts", []), script]
        identities = [script_identity(folder, each) for each in scripts]
        traits.append(in_turn("script", identities, SHORT_HASH))
    newest = config.get("sources", {}) | (settings.get("env_sources") or {})
    sources = [*config.get("earlier_env_sources", []), *config.get("earlier_sources", []), newest]
    if any(sources):
        traits.append(in_turn("task_code", [digest(each) for each in sources], SHORT_HASH))
    return traits


def machine_traits(config: Record, record: Record, settings: Settings) -> list[Trait]:
    """A simulator's version decides the task, and the hardware what a time budget buys."""
    machines: list[Record] = [
        *config.get("earlier_machines", []),
        {"cores": record.get("cores")} | config,
    ]
    known: dict[str, list[Any]] = {}
    backends = {str(settings.get(name)) for name in ("env_backend", "eval_env_backend")}
    for name in sorted({*config.get("task_libraries", []), *backends & {"envpool", "gymnasium"}}):
        versions = [each.get("versions", {}).get(name) for each in machines]
        known[plain_text(name)] = [plain_text(each) for each in versions if each] or [None]
    if settings.get("time_budget") and config:
        known["cores"] = [each.get("cores") for each in machines]
        known["hardware"] = [each.get("device") for each in machines]
        if any(each.get("device") != "cpu" for each in machines):  # On a CPU, `cores` says it.
            known["devices"] = [each.get("devices", 1) for each in machines]
        elif settings.get("devices"):
            known["devices"] = [settings["devices"]]
        known["seeds_in_process"] = [config.get("seeds_in_process", 1)]

    traits = []
    for name, stages in known.items():
        if all(stages):
            traits.append(in_turn(name, [str(stage) for stage in stages]))
    return traits


def parent_trait(config: Record, settings: Settings) -> Trait:
    """Runs that start from the seeds of one experiment are one experiment too."""
    parent = config.get("parent") or read_json(Path(settings["init_from"], "config.json"))
    stored = parent.get("settings") or {}
    relevant = {name: stored[name] for name in stored.keys() - INCIDENTAL - {"init_from"}}
    name = public_name(str(stored.get("exp_name", "unknown")), stored)
    identity = digest([parent.get("algorithm"), name, relevant])
    return Trait(identity=identity, name="init_from", shown=name)


def traits_of(folder: Path, config: Record, record: Record, settings: Settings) -> Traits:
    of_the_run = code_traits(folder, config, settings)
    of_the_run += machine_traits(config, record, settings)
    traits = {trait.name: trait for trait in of_the_run}
    for name, value in settings.items():
        # A setting that is None equals one that an earlier release did not have.
        if value is not None and name not in INCIDENTAL | TOLD_OTHERWISE:
            traits[f"--{name}"] = plain_trait(name, value)
    if settings.get("env_backend") == "envpool":  # None of its tasks is read otherwise by version.
        traits.pop("--spaces_version", None)
    if settings.get("eval_max_episode_steps") == EARLIER_EPISODE_BOUND:  # A cut is remarked on.
        del traits["--eval_max_episode_steps"]
    for setting, start in ARGUMENT_SETTINGS.items():
        for key, value in (settings.get(setting) or {}).items():
            trait = plain_trait(key, value)
            traits[f"--{setting} {key}"] = trait._replace(name=plain_text(start + key))
    if settings.get("init_from"):
        traits["--init_from"] = parent_trait(config, settings)
    return traits
