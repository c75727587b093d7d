"""`jitrl.load_policy`: open a stored run's policy, without its simulator."""

import contextlib
import dataclasses
import json
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from ..errors import nearest_names, require
from ..plugins.spaces import space_map_of
from ..plugins.stored_spaces import read_spaces, spaces_as_json, spaces_from_json
from ..plugins.trust import modules_named, require_trusted
from ..run_folder import Record, is_finished
from ..script.module import PathLike, as_our_errors
from ..script.sections import require_unedited
from .playing import Policy
from .stored import file_for, read_agent
from .teams import TeamPolicy


def spaces_of(module: ModuleType, folder: Path, flags: Any) -> Any:
    """Read a run's spaces. Without a sound spaces.json, only its simulator can say them."""
    if mapping := read_spaces(module, folder, flags):
        return mapping
    for _, path, named in modules_named(vars(flags)):
        require(
            named in sys.modules,
            f"{folder} has no readable spaces.json, and loading a policy imports nothing. If you "
            f"trust {path}, import {named} first.",
        )
    require_trusted(folder, vars(flags), {})
    one_instance = dataclasses.replace(flags, num_envs=1, async_envs=False)
    with contextlib.closing(module.make_env(one_instance, 0)) as env:
        stored = json.loads(spaces_as_json(space_map_of(env)))
    return spaces_from_json(module, stored, flags)


def changed_flags(module: ModuleType, folder: Path, checkpoint: str, settings: Record) -> Any:
    require(checkpoint in ("last", "best"), f'checkpoint is "last" or "best", not {checkpoint!r}.')
    stored = module.read_flags(folder)
    own = vars(module.Settings())
    for name, value in settings.items():
        nearest = nearest_names(name, own)
        require(name in own, f"{module.ALGORITHM} has no setting {name}. Nearest: {nearest}.")
        had = getattr(stored, name)
        is_free = name not in stored.tied_to_weights() or value == had
        require(is_free, f"{name} cannot change: {folder} has {had}.")
    flags = dataclasses.replace(stored, checkpoint=checkpoint, **settings)
    flags.check()
    return flags


def load_policy(
    folder: PathLike,
    *,
    script: PathLike | None = None,
    checkpoint: Literal["last", "best"] = "last",
    **settings: Any,
) -> Policy:
    """The policy of the run in a folder. It opens no simulator, and imports nothing.

    `script` names the file to play it with, if that is not ours. `settings` are the algorithm's own
    that trained weights allow to change, such as DPPO's `risk_level`.
    """
    folder = Path(folder).expanduser()
    module = file_for(folder, script)
    with as_our_errors(module):
        flags = changed_flags(module, folder, checkpoint, settings)
        if flags.env_backend == "envpool":
            require_unedited(module.SCRIPT, {"EnvPool.encode", "EnvPool.decode"}, "a loaded policy")
        mapping = spaces_of(module, folder, flags)
        agent, step = read_agent(module, folder, flags, mapping)
    if not is_finished(folder):
        warnings.warn(f"{folder} is unfinished: this is step {step:,}.", stacklevel=2)
    kind = TeamPolicy if mapping.team else Policy
    return kind(module, mapping, agent, step)
