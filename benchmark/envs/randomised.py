"""Any JAX environment, with some of its parameters drawn once for each copy."""

import dataclasses
import pkgutil
from typing import Any

import jax
from jax import Array

from ..errors import nearest_names, require


class Randomised:
    """`env` is module:Class, and `ranges` has the least and greatest value of each parameter."""

    def __init__(self, env: str, ranges: dict[str, list[float]]) -> None:
        kind = pkgutil.resolve_name(env) if ":" in env else None
        is_environment = isinstance(kind, type) and hasattr(kind, "reset") and hasattr(kind, "step")
        require(is_environment, f"its env must be a JAX environment's module:Class, not {env}")
        assert kind is not None
        self.env = kind()
        self.ranges = ranges
        self.default_params = self.env.default_params
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space
        for name in ("action_masks", "compute_reward", "compute_terminated"):
            if hasattr(self.env, name):
                setattr(self, name, getattr(self.env, name))
        known = [field.name for field in dataclasses.fields(self.default_params)]
        for name, ends in ranges.items():
            require(
                name in known, f"it has no parameter {name}. Nearest: {nearest_names(name, known)}"
            )
            is_range = isinstance(ends, list) and len(ends) == 2 and ends[0] <= ends[1]
            require(is_range, f"the range of {name} must be like [0.8, 1.2]")

    def own_state(self, state: Any) -> Any:
        inner, _ = state
        return self.env.own_state(inner) if hasattr(self.env, "own_state") else inner

    def reset(self, key: Array, params: Any) -> tuple[Any, Any]:
        key, *keys = jax.random.split(key, len(self.ranges) + 1)
        drawn = {
            name: jax.random.uniform(own_key, (), float, *self.ranges[name])
            for name, own_key in zip(sorted(self.ranges), keys, strict=True)
        }
        observation, state = self.env.reset(key, dataclasses.replace(params, **drawn))
        return observation, (state, drawn)

    def step(self, key: Array, state: Any, action: Array, params: Any) -> Any:
        own = dataclasses.replace(params, **(drawn := state[1]))
        observation, following, *result, info = self.env.step(key, state[0], action, own)
        return observation, (following, drawn), *result, info | drawn
