"""A file's policy behind one function, whichever optional parts of the contract it has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from .algorithm import NAMES_ABOVE
from .errors import require
from .flags import Flags
from .spaces import SpaceMap

SUPPORTED = frozenset(NAMES_ABOVE.get("SUPPORTS", ()))
HAS_MEMORY = "act_with_memory" in NAMES_ABOVE


def require_support(part: str, need: str, remedy: str) -> None:
    require(part in SUPPORTED, f'{need}, and this file\'s SUPPORTS has no "{part}". {remedy}')


def require_playable(env: SpaceMap) -> None:
    name = env.flags.env_id
    if env.mask_source:
        need = f"{name} has an action mask, in {env.mask_source}"
        require_support("masks", need, "Use ppo.py, or give --no-action-masks.")
    if env.has_cameras:
        need = f"{name} has an image inside its observation"
        require_support("cameras", need, "Use ppo.py, or --env-wrappers to keep only the image.")


def can_sample() -> bool:
    return HAS_MEMORY or len(inspect.signature(NAMES_ABOVE["act"]).parameters) > 4


def fresh_memory(flags: Flags, env: SpaceMap, size: int) -> Any:
    """For so many episodes that are about to begin. None, for a file that has none."""
    return NAMES_ABOVE["init_memory"](flags, env, size) if HAS_MEMORY else None


def choose_actions(
    flags: Flags,
    env: SpaceMap,
    agent: Any,
    memory: Any,
    observation: Any,
    action_mask: Array | None = None,
    key: Array | None = None,
) -> tuple[Array, Any]:
    """The actions, and the memory after these observations."""
    keys = [] if key is None else [key]
    masks = {} if action_mask is None else {"action_mask": action_mask}
    if HAS_MEMORY:
        act_with_memory = NAMES_ABOVE["act_with_memory"]
        return act_with_memory(flags, env, agent, memory, observation, *keys, **masks)
    return NAMES_ABOVE["act"](flags, env, agent, observation, *keys, **masks), None


def probe_actions(flags: Flags, env: SpaceMap, agent: Any, observations: Any) -> Array:
    """With no mask. A policy with memory sees the observations in turn, as one episode."""
    if not HAS_MEMORY:
        return choose_actions(flags, env, agent, None, observations)[0]

    def step(memory: Any, observation: Any) -> tuple[Any, Array]:
        batch = jax.tree.map(lambda array: array[None], observation)
        actions, memory = choose_actions(flags, env, agent, memory, batch)
        return memory, actions[0]

    return jax.lax.scan(step, fresh_memory(flags, env, 1), observations)[1]


def exact_policy(flags: Flags, env: SpaceMap) -> Callable:
    """`probe_actions`, compiled without a GPU's short cuts in products."""
    return jax.default_matmul_precision("highest")(jax.jit(partial(probe_actions, flags, env)))
