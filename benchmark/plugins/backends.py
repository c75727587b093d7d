"""Find the backend that serves an id, and open it."""

from __future__ import annotations

import contextlib
import json
from types import ModuleType

from ..errors import UsageError, nearest_names
from ..secrets import shareable
from .env_errors import EnvironmentMisused, wrap_env_errors
from .envpool_envs import EnvpoolSource
from .flags import Flags
from .gymnasium_envs import GymnasiumSource
from .identity import is_from_python
from .independence import seeded_global_streams
from .jax_envs import JaxSource, offered_jax_tasks
from .pettingzoo_envs import PettingZooSource
from .source import Source

SOURCES: dict[str, type[Source]] = {
    EnvpoolSource.name: EnvpoolSource,
    GymnasiumSource.name: GymnasiumSource,
    JaxSource.name: JaxSource,
    PettingZooSource.name: PettingZooSource,
}


def candidate_sources(env_id: str, backend: str, has_wrappers: bool) -> list[type[Source]]:
    """List the backends in the order in which they are asked."""
    if backend != "auto":
        return [SOURCES[backend]]
    if offered_jax_tasks(env_id) or env_id.endswith("-MinAtar"):  # as gymnax names them
        return [JaxSource]
    if not is_from_python(env_id) and env_id in PettingZooSource.ids_like(env_id):
        return [PettingZooSource]
    if has_wrappers or ":" in env_id:
        return [GymnasiumSource, PettingZooSource]  # The second adds to the nearest names.
    return [EnvpoolSource, GymnasiumSource]


def find_source(env_id: str, backend: str, has_wrappers: bool = False) -> type[Source]:
    known: list[str] = []
    for source in candidate_sources(env_id, backend, has_wrappers):
        ids = source.ids_like(env_id)
        if env_id in ids:
            return source
        known += ids
    name = env_id.rpartition(":")[2]
    nearest = nearest_names(name, (each.rpartition(":")[2] for each in known))
    where = "" if backend == "auto" else f" for {backend}"
    raise UsageError(f"Unknown environment {name!r}{where}. Nearest: {nearest}.")


def open_source(algorithm: ModuleType, flags: Flags, seed: int) -> Source:
    shown = json.dumps(shareable(flags.env_kwargs))
    refusal = f"Cannot make {flags.env_id} on {flags.env_backend} with {shown}"
    with contextlib.ExitStack() as resources:
        resources.enter_context(seeded_global_streams(seed))
        with wrap_env_errors(flags.env_id, "as it started", refusal):
            try:
                source = SOURCES[flags.env_backend](algorithm, flags, seed)
            except algorithm.UsageError as error:
                raise EnvironmentMisused(str(error)) from error
        if source.steps_in_python:  # It goes on drawing from the global streams until it closes.
            source.resources = resources.pop_all()
    return source
