"""The arithmetic of running statistics and totals, which must stay right in float32."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from .exchange import from_all_devices, is_on_several_devices

RESOLUTION = 2e-6  # of a value's size: 17 to 34 times the gap between two float32s
SMALL_SHARE = 1e-3  # of a stream, below which rounding could swallow what a batch changes
STATISTICS = ("mean", "variance", "samples")


def add_with_remainder(total: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """The new total, and what has been rounded off it so far (Kahan, 1965)."""
    owed = amount + remainder
    new_total = total + owed
    return new_total, owed - (new_total - total)


def empty_moments(shape: tuple[int, ...]) -> dict[str, Any]:
    """The fields of `Moments` before the first value."""
    zeros = {"mean": jnp.zeros(shape), "variance": jnp.zeros(shape), "samples": jnp.zeros(())}
    return zeros | {
        "variance": jnp.ones(shape),
        "rounded_off": zeros,
        "resolution": jnp.float32(RESOLUTION),
    }


def steady_deviation(moments: Any) -> Array:
    """What to divide a value by, so that a change in its last digits stays a small change.

    A value that has never varied has taught a network nothing, and comes out as 0 whatever it is.
    Runs of the first two releases have a resolution of 0, which leaves their deviation as it was.
    """
    if moments.resolution is None:
        return moments.deviation
    variance = jnp.maximum(moments.variance, (moments.resolution * moments.mean) ** 2)
    is_constant = (moments.variance == 0) & (moments.resolution > 0)
    return jnp.sqrt(jnp.where(is_constant, 1e36, variance) + 1e-36)


def summarise(values: Array, counts: Array, variances: Array | None = None) -> tuple[Array, ...]:
    """The count, mean and variance of values, or of groups with these means and variances."""
    count = counts.sum()
    weights = counts / jnp.maximum(count, 1)
    average = partial(jnp.tensordot, weights, axes=counts.ndim, precision="highest")
    first = values[(0,) * counts.ndim]  # Measured from this, a constant has no rounding error.
    mean = first + average(values - first)
    squares = (values - mean) ** 2
    return count, mean, average(squares if variances is None else squares + variances)


def merge_batch(moments: Any, values: Array, valid: Array) -> Any:
    """`Moments` with the valid ones of these values counted in, as in Chan et al., 1979."""
    count, batch_mean, batch_variance = summarise(values, valid)
    if is_on_several_devices():
        counts, means, variances = from_all_devices((count, batch_mean, batch_variance))
        count, batch_mean, batch_variance = summarise(means, counts, variances)

    samples = moments.samples + count
    share = count / jnp.maximum(samples, 1)
    shift = batch_mean - moments.mean
    spread = batch_variance + (1 - share) * shift**2
    merged = moments._replace(
        mean=moments.mean + share * shift,
        variance=(1 - share) * moments.variance + share * spread,
        samples=samples,
    )
    if moments.rounded_off is None:
        return merged

    changes = {
        "mean": share * shift,
        "variance": share * (spread - moments.variance),
        "samples": count,
    }
    is_small = share < SMALL_SHARE
    totals = {}
    rounded_off = {}
    for name in STATISTICS:
        before = getattr(moments, name)
        total, remainder = add_with_remainder(before, moments.rounded_off[name], changes[name])
        totals[name] = jnp.where(is_small, total, getattr(merged, name))
        rounded_off[name] = jnp.where(is_small, remainder, 0)
    return moments._replace(**totals, rounded_off=rounded_off)
