"""Which source serves an id."""

from ..errors import UsageError, nearest_names
from .envpool_source import EnvpoolSource
from .gymnasium_source import GymnasiumSource
from .jax_source import JaxSource, offered_jax_tasks
from .protocol import Source

SOURCES: dict[str, type[Source]] = {
    EnvpoolSource.name: EnvpoolSource,
    GymnasiumSource.name: GymnasiumSource,
    JaxSource.name: JaxSource,
}


def candidate_sources(env_id: str, backend: str, has_wrappers: bool) -> list[type[Source]]:
    """In the order in which they are asked."""
    if backend != "auto":
        return [SOURCES[backend]]
    if offered_jax_tasks(env_id):
        return [JaxSource]
    if has_wrappers or ":" in env_id:
        return [GymnasiumSource]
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
