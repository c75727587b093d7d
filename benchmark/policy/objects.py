"""Environments and wrappers that are given as Python objects, as the names that a run stores."""

import contextlib
import functools
import inspect
import pickle
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from ..errors import UsageError, require
from ..literals import is_literal
from ..plugins.identity import FROM_PYTHON, GivenObject, hash_object
from ..plugins.independence import copy_environment
from ..plugins.pettingzoo_instance import is_pettingzoo
from ..run_folder import Record

PLAIN_TYPES = bool | int | float | str | bytes
GIVE_A_FUNCTION = "Give env= a function that makes one."


def importable_name(kind: Any) -> str | None:
    """module:Class, if another process could find this class there."""
    if not inspect.isclass(kind) or kind.__module__ == "__main__":
        return None
    name = f"{kind.__module__}:{kind.__name__}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(name) is kind:
            return name
    return None


def title_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return title_of(value.func)
    if isinstance(value, gymnasium.Env):
        value = value.unwrapped
    return re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))


def backend_of(env: Any) -> str:
    """Of an environment, or of its class."""
    kind = env if inspect.isclass(env) else type(env)
    if is_pettingzoo(env):
        return "pettingzoo"
    if issubclass(kind, gymnasium.Env):
        return "gymnasium"
    require(
        not hasattr(env, "num_envs"),
        f"{kind.__name__} is a vector. Give env= a single environment, or a function that makes "
        "one, and the run makes num_envs of them.",
    )
    require(
        hasattr(env, "reset") and hasattr(env, "step"),
        f"env= needs a Gymnasium, PettingZoo or JAX environment, and {kind.__name__} is none.",
    )
    return "jax"


def require_faithful_copies(env: gymnasium.Env) -> None:
    """Many simulators copy themselves from their constructor's arguments, and lose later edits."""
    try:
        twin = copy_environment(env)
    except Exception as error:
        raise UsageError(f"{env} cannot be copied ({error!r}). {GIVE_A_FUNCTION}") from error
    with contextlib.closing(twin):
        if not isinstance(env.unwrapped, gymnasium.utils.EzPickle):
            return
        copied = vars(twin.unwrapped)
        for name, value in vars(env.unwrapped).items():
            is_setting = isinstance(value, PLAIN_TYPES | np.ndarray | tuple) or name == "model"
            if is_setting and copied.get(name) is not None:
                is_same = pickle.dumps(value) == pickle.dumps(copied[name])
                require(is_same, f"A copy of {env} would have another {name}. {GIVE_A_FUNCTION}")


def drawing_on_request(make: Callable) -> Callable:
    """A video asks for a render_mode, which a user's function need not take."""
    if "render_mode" in inspect.signature(make).parameters:
        return make

    def make_drawable(render_mode: str | None = None, **options: Any) -> gymnasium.Env:
        env = make(**options)
        if render_mode:
            env.unwrapped.render_mode = render_mode
        return env

    return make_drawable


def maker_of(env: Any, arguments: Record) -> tuple[Callable, str]:
    """What makes one more of a class, a function or an instance, and its backend."""
    if inspect.isclass(env):
        return env, backend_of(env)
    if callable(env) and not hasattr(env, "step"):
        made = env(**arguments)
        if backend_of(made) == "jax":
            return env, "jax"
        is_shared = made is (other := env(**arguments))
        require(not is_shared, f"{title_of(env)} must make a new environment at each call.")
        made.close()
        other.close()
        return drawing_on_request(env), backend_of(made)
    require(not arguments, f"env_kwargs cannot change an instance. {GIVE_A_FUNCTION}")
    if backend_of(env) == "jax":
        return lambda: env, "jax"
    require(not is_pettingzoo(env), f"{title_of(env)} has several agents. {GIVE_A_FUNCTION}")
    require_faithful_copies(env)
    return drawing_on_request(lambda: copy_environment(env)), "gymnasium"


class GivenObjects(dict[str, GivenObject]):
    """Those of one call that a run can name, but not store."""

    def add(self, given: Any, maker: Callable) -> str:
        name = f"{FROM_PYTHON}:{title_of(given)}"
        if name in self:
            name += f"_{len(self) + 1}"
        self[name] = GivenObject(maker, hash_object(given))
        return name

    def name_environment(self, env: Any, arguments: Record) -> Record:
        """The flags that stand for it."""
        if isinstance(env, str):
            return {"env_id": env}
        maker, backend = maker_of(env, arguments)
        name = importable_name(env)
        if not name or env.__name__ in gymnasium.registry:
            name = self.add(env, maker)
        return {"env_id": name, "env_backend": backend}

    def name_wrapper(self, wrapper: Any) -> str:
        if isinstance(wrapper, str):
            return wrapper
        require(callable(wrapper), f"A wrapper is a class or a function, not {wrapper!r:.80}.")
        call = functools.partial(wrapper)  # which looks through one that is a partial already
        kind: Any = call.func
        name = importable_name(kind)
        is_storable = name and issubclass(kind, gymnasium.Env) and not call.args
        if not (is_storable and all(map(is_literal, call.keywords.values()))):
            return self.add(wrapper, wrapper)
        options = ", ".join(f"{key}={value!r}" for key, value in call.keywords.items())
        return f"{name}({options})" if options else str(name)
