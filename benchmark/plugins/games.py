"""Turn-based games: the flags that they refuse, and the opponent that a run is scored against."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax import Array

from ..errors import as_flag, require
from ..files import read_json
from .flags import Flags, changed_plugin_flags


def require_fit_for_games(flags: Flags) -> None:
    """Stacked frames would show a player what the others have seen."""
    refused = {"frame_stack", "action_masks", "actor_keys", "staggered_starts"}
    if flags.env_backend == "envpool":
        refused |= {"log_info", "log_info_sum"}
    changed = ", ".join(map(as_flag, sorted(refused & changed_plugin_flags(flags))))
    require(not changed, f"A turn-based game needs the default of {changed}.")
    require(not flags.info_keys, "A turn-based game offers no INFO_KEYS.")


class Opponent(NamedTuple):
    folder: Path
    checkpoint: Path


def find_opponent(algorithm: ModuleType, name: str) -> Opponent:
    """Read --opponent, which is a run's folder or one of its checkpoints."""
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return Opponent(path.parent.parent, path)
    require(path.is_dir(), f"--opponent {name} is neither a run's folder nor a checkpoint.")
    newest = algorithm.list_checkpoints(path)
    require(newest, f"--opponent {name} has no checkpoint.")
    return Opponent(path, newest[0])


def describe_opponent(algorithm: ModuleType, name: str) -> str:
    """Name the policy itself, since a path holds another one after more training."""
    folder, path = find_opponent(algorithm, name)
    checkpoint = algorithm.read_checkpoint(path)
    require(checkpoint, f"--opponent {name} has no intact checkpoint.")
    run_id = read_json(folder / "config.json").get("run_id", "")
    return f"{folder.resolve().name} ({run_id:.6}) at step {checkpoint[1].step}"


def load_opponent(algorithm: ModuleType, env: Any) -> Callable:
    """Load --opponent as a function for the file's `Match`. It samples if the agent does."""
    folder, path = find_opponent(algorithm, env.flags.opponent)
    flags = algorithm.read_flags(folder)
    sees_the_same = flags.agent_indicator == env.flags.agent_indicator
    require(sees_the_same, f"{folder} does not fit this run: it has another --agent-indicator.")
    template = jax.eval_shape(partial(algorithm.init_agent, flags, env), jax.random.PRNGKey(0))
    restored, _ = algorithm.restore(folder, [path], env, {"agent": template}, optional={})

    def reply(observation: Array, mask: Array | None, key: Array) -> Array:
        sampling = key if env.flags.eval_sample else None
        return algorithm.act(flags, env, restored["agent"], observation, sampling, mask)

    return reply
