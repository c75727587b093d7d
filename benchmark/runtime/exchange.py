"""What the devices of one run tell each other. On a single device, none of it does anything."""

from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
from jax import Array

DEVICE_AXIS = "devices"


def is_on_several_devices() -> bool:
    """Whether the code that is being traced is one device's share of a run."""
    return DEVICE_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def own_key(key: Array) -> Array:
    """One for each device, from a key that they share."""
    return jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))


def from_all_devices(tree: Any) -> Any:
    """With a leading axis of devices. On a CPU each exchange is dear, so all goes in one."""
    flat, restore = jax.flatten_util.ravel_pytree(tree)
    return jax.vmap(restore)(jax.lax.all_gather(flat, DEVICE_AXIS))


def mean_over_devices(tree: Any, weight: Any = 1.0) -> Any:
    """Of means, each of which was taken over `weight` values."""
    if not is_on_several_devices():
        return tree
    flat, restore = jax.flatten_util.ravel_pytree(tree)
    totals = jax.lax.psum(weight * jnp.append(flat, 1.0), DEVICE_AXIS)
    return restore(totals[:-1] / jnp.where(totals[-1] > 0, totals[-1], 1))


def max_over_devices(value: Array) -> Array:
    return jax.lax.pmax(value, DEVICE_AXIS) if is_on_several_devices() else value
