"""Find the action mask of a Gymnasium instance: the one that its outermost wrapper offers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from ..files import Record
from .actions import MASK_METHOD, mask_key_in

# These never touch a mask, so they need no watching.
PLAIN_WRAPPERS = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing)


class Mask(NamedTuple):
    source: str  # in words, such as info['action_mask']
    value: Any


class Returned(NamedTuple):
    """The masks in what one layer's last reset or step returned."""

    in_info: Mask | None = None
    in_observation: Mask | None = None


def layers_of(env: gymnasium.Env) -> list[gymnasium.Env]:
    """List a task and its wrappers, the innermost first."""
    return [*layers_of(env.env), env] if isinstance(env, gymnasium.Wrapper) else [env]


def observation_mask_key(layer: gymnasium.Env) -> str | None:
    space = layer.observation_space
    return mask_key_in(space.keys()) if isinstance(space, spaces.Dict) else None


def has_mask_method(layer: gymnasium.Env) -> bool:
    """Look at this layer alone, even if it passes on the attributes that it lacks."""
    return MASK_METHOD in dir(layer)


def may_offer_mask(layer: gymnasium.Env) -> bool:
    return type(layer) not in PLAIN_WRAPPERS or has_mask_method(layer)


def snapshot(mask: Any) -> Any:
    """Copy a mask, which a wrapper may change in place, as arrays in any dicts and tuples."""
    if isinstance(mask, dict):
        return {key: snapshot(part) for key, part in mask.items()}
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return tuple(map(snapshot, mask))
    return None if mask is None else np.array(mask)


def is_passed_on(inner: Any, outer: Any) -> bool:
    """Tell whether a wrapper left a mask as it was, or only stacked it on earlier ones."""
    if isinstance(inner, dict) and isinstance(outer, dict):
        return all(is_passed_on(inner.get(key), outer.get(key)) for key in inner | outer)
    if isinstance(inner, tuple) and isinstance(outer, tuple):
        return len(inner) == len(outer) and all(map(is_passed_on, inner, outer))
    if isinstance(inner, np.ndarray) and isinstance(outer, np.ndarray):
        newest = outer[-1] if outer.ndim == inner.ndim + 1 else outer
        return inner.shape == newest.shape and bool((inner == newest).all())
    return inner is outer is None


class MaskFinder:
    """Watches what each layer returns, to see which was the last to add a mask or change one."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.layers = [layer for layer in layers_of(env) if may_offer_mask(layer)]
        self.keys = [observation_mask_key(layer) for layer in self.layers]
        self.has_methods = [has_mask_method(layer) for layer in self.layers]
        self.returned = [Returned()] * len(self.layers)
        for index, layer in enumerate(self.layers[:-1]):
            for name in ("reset", "step"):
                setattr(layer, name, functools.partial(self.watch, index, getattr(layer, name)))

    def masks_in(self, index: int, observation: Any, info: Record) -> Returned:
        in_info = in_observation = None
        if (key := mask_key_in(info)) and info[key] is not None:
            in_info = Mask(f"info[{key!r}]", snapshot(info[key]))
        if key := self.keys[index]:
            in_observation = Mask(f"observation[{key!r}]", snapshot(observation[key]))
        return Returned(in_info, in_observation)

    def watch(self, index: int, method: Callable, *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        if type(result) is tuple and isinstance(result[-1], dict):  # Anything else is refused.
            self.returned[index] = self.masks_in(index, result[0], result[-1])
        return result

    def find(self, observation: Any, info: Record) -> Mask | None:
        """Of those that one layer offers, the observation's beats the method's, and that info's."""
        self.returned[-1] = self.masks_in(-1, observation, info)
        found = None
        inner: Record = {}  # the last mask from each source
        for index, layer in enumerate(self.layers):
            in_info, in_observation = self.returned[index]
            by_method = None
            if self.has_methods[index]:
                by_method = Mask(f"{MASK_METHOD}()", snapshot(getattr(layer, MASK_METHOD)()))
            for mask in filter(None, [in_info, by_method, in_observation]):
                if not is_passed_on(inner.get(mask.source), mask.value):
                    found = mask
                inner[mask.source] = mask.value
        return found
