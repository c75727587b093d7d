"""What the devices of one run exchange. On a single device, none of it does anything."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

DEVICE_AXIS = "devices"  # A file's `Moments` knows this name too.


def is_on_several_devices() -> bool:
    """Tell whether the code that is being traced is one device's share of a run."""
    return DEVICE_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def own_key(key: Array) -> Array:
    """Derive a key for this device from one that all share."""
    return jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))


def from_all_devices(tree: Any) -> Any:
    """Gather a tree along a new leading axis, in one exchange: on a CPU each is expensive."""
    flat, restore = ravel_pytree(tree)
    return jax.vmap(restore)(jax.lax.all_gather(flat, DEVICE_AXIS))


def mean_over_devices(tree: Any, weight: Any = 1.0) -> Any:
    """Average the devices' means, each of which was taken over `weight` values."""
    if not is_on_several_devices():
        return tree
    flat, restore = ravel_pytree(tree)
    totals = jax.lax.psum(weight * jnp.append(flat, 1.0), DEVICE_AXIS)
    return restore(totals[:-1] / jnp.where(totals[-1] > 0, totals[-1], 1))


def max_over_devices(value: Array) -> Array:
    return jax.lax.pmax(value, DEVICE_AXIS) if is_on_several_devices() else value
