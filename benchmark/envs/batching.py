"""What makes a simulation of many small environments fast under XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata


def total(terms: Any) -> Array:
    """Sum over a short leading axis. Unlike a reduction, this fuses with its neighbours."""
    first, *rest = jnp.unstack(terms)
    return sum(rest, first)


def stored(values: Any) -> Any:
    """The same values, computed once. XLA would otherwise work them out anew for each reader."""

    def behind_a_call(values: Any) -> Any:  # The CPU compiler ignores a plain barrier.
        with set_xla_metadata(inlineable="false"):
            return jax.jit(jax.lax.optimization_barrier)(values)

    barrier = jax.lax.optimization_barrier
    return jax.lax.platform_dependent(values, cpu=behind_a_call, default=barrier)


def for_one_environment(batched: Any) -> Any:
    """Offer a function of environments-last arrays to `vmap`, which would put them first."""

    @jax.custom_batching.custom_vmap
    def single(*inputs: Any) -> Any:
        outputs = batched(*jax.tree.map(lambda array: array[..., None], inputs))
        return jax.tree.map(lambda array: array[..., 0], outputs)

    @single.def_vmap
    def many(size: int, is_batched: Any, *inputs: Any) -> Any:
        def to_last(array: Array, has_batch: bool) -> Array:
            array = array if has_batch else jnp.broadcast_to(array, (size, *array.shape))
            return jnp.moveaxis(array, 0, -1)

        outputs = stored(batched(*stored(jax.tree.map(to_last, inputs, tuple(is_batched)))))
        outputs = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return single


def short_loop(turns: int, body: Callable, start: Any) -> Any:
    """A loop on a CPU. On a GPU, where each turn would launch kernels, it is unrolled."""
    if jax.default_backend() == "cpu":
        return jax.lax.fori_loop(0, turns, body, start)
    return functools.reduce(lambda value, index: body(index, value), range(turns), start)
