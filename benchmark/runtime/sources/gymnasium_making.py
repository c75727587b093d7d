"""From an id and some wrappers to a vector of Gymnasium environments."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ..files import Record
from ..flags import Flags
from ..process import hiding_signals
from ..user_code import import_name, is_from_python, read_wrapper
from .gymnasium_copy import TidyCopy


def is_environment_maker(env_id: str) -> bool:
    """Whether module:Name is a class, or was given from Python, and so is in no registry."""
    if is_from_python(env_id):
        return callable(import_name(env_id))
    module, _, name = env_id.rpartition(":")
    found: Any = getattr(import_name(module), name, None) if module else None
    is_class = inspect.isclass(found) and issubclass(found, gymnasium.Env)
    return is_class and name not in gymnasium.registry


def find_spec(env_id: str) -> EnvSpec:
    if is_environment_maker(env_id):
        return EnvSpec("Unregistered", entry_point=import_name(env_id))
    return gymnasium.spec(env_id.rpartition(":")[2])


def wrap(wrapper: Callable, arguments: list[Any], options: Record, env: Any) -> Any:
    return wrapper(env, *arguments, **options)


def makers_of_copies(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> list[Callable]:
    wrappers: list[Callable] = [
        partial(wrap, import_name(call.path), call.arguments, call.options)
        for call in map(read_wrapper, flags.env_wrappers)
    ]
    return [
        partial(TidyCopy, spec, wrappers, flags, options, seed + index, os.getpid())
        for index in range(flags.num_envs)
    ]


def make_copies(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> Any:
    makers = makers_of_copies(spec, flags, seed, options)
    if not flags.async_envs:
        return gymnasium.vector.SyncVectorEnv(makers, copy=False)
    with hiding_signals():  # They are spawned, since a fork would copy the locks of JAX's threads.
        return gymnasium.vector.AsyncVectorEnv(makers, context="spawn", daemon=False)


def make_native_vector(spec: EnvSpec, flags: Flags, options: Record) -> Any:
    if "ale_py" in str(spec.vector_entry_point):  # Its vector would clip the game's score.
        options = {"reward_clipping": False} | options
    with hiding_signals():
        return gymnasium.make_vec(spec, flags.num_envs, **options)
