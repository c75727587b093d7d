"""The leaves of a space: which there are, what they hold, and which are images."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import require

CATEGORY_SPACES = spaces.Discrete | spaces.MultiDiscrete
SMALLEST_IMAGE_SIDE = 36  # from which the convolutions leave a pixel
SMALLEST_GRID_SIDE = 5
LARGEST_PART = 10**7  # numbers in one part of an observation, or in an action


class SpacePart(NamedTuple):
    name: str  # such as observation['arm'][0]
    space: Any
    value: Any


def parts(space: Any, value: Any, name: str = "observation") -> list[SpacePart]:
    """Pair the leaves of a space with those of a value. A Dict's come in the order of its keys."""
    if space.shape is not None or not isinstance(space, spaces.Dict | spaces.Tuple):
        return [SpacePart(name, space, value)]
    keys: Any = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
    found = []
    for key in keys:
        found += parts(space[key], value[key], f"{name}[{key!r}]")
    return found


def paths_in(space: Any) -> list[tuple]:
    """List the keys that lead to each leaf, in the order of `parts`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [()]
    keys: Any = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
    return [(key, *rest) for key in keys for rest in paths_in(space[key])]


def named_leaves(space: Any, value: Any, name: str) -> dict[str, Any]:
    """Name the leaves of a value as files and graphs do, such as actions/arm/0."""
    names = ["/".join([name, *map(str, path)]) for path in paths_in(space)]
    return dict(zip(names, (part.value for part in parts(space, value)), strict=True))


def from_leaves(space: Any, leaves: Iterable[Any]) -> Any:
    """Put leaves, in the order of `parts`, into the containers of a space."""
    remaining = iter(leaves)
    if isinstance(space, spaces.Dict):
        return {key: from_leaves(space[key], remaining) for key in sorted(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(from_leaves(member, remaining) for member in space)
    return next(remaining)


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Find the least and the greatest value of each number in a leaf."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        return np.zeros(size, int), np.ones(size, int)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.ravel(space.start).astype(int)
    return low, low + np.ravel(sizes).astype(int) - 1


def is_image(space: Any, most_axes: int) -> bool:
    if not 2 <= len(space.shape or ()) <= most_axes or space.dtype != np.uint8:
        return False
    return sorted(space.shape)[-2] >= SMALLEST_IMAGE_SIDE


def is_grid(space: Any) -> bool:
    """Recognise planes of cells from 0 to 1, as (height, width, planes), that are no image."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) != 3:
        return False
    low, high = bounds(space)
    has_sides = all(SMALLEST_GRID_SIDE <= side < SMALLEST_IMAGE_SIDE for side in space.shape[:2])
    return has_sides and low.min() >= 0 and high.max() <= 1


def require_supported(name: str, space: Any) -> None:
    is_known = isinstance(space, CATEGORY_SPACES | spaces.Box | spaces.MultiBinary)
    kinds = "a Box, Discrete, MultiDiscrete or MultiBinary"
    remedy = f"its {name} is {space!r:.80}. Change that, or add --env-wrappers, to make it"
    require(is_known, f"{remedy} {kinds}")
    require(0 < spaces.flatdim(space) <= LARGEST_PART, f"{remedy} 1 to {LARGEST_PART:,} numbers")


def as_image(space: Any, value: Any, batch: tuple[int, ...]) -> Any:
    """Make the two longest axes an image's sides, and all others its channels."""
    numpy = value.__array_namespace__()
    first = len(batch)
    sides = np.sort(np.argsort(space.shape, kind="stable")[-2:]) + first
    image = numpy.moveaxis(value, tuple(sides), (first, first + 1))
    return image.reshape(*image.shape[: first + 2], -1).astype(np.uint8)


def has_own_range(space: Any) -> bool:
    return isinstance(space, spaces.Box) and bool(space.low.any() or space.high.min() < 255)


def stretch_pixels(space: Any, value: Any) -> Any:
    """Map an image from its space's bounds to 0 and 255, which is what the networks expect."""
    low = space.low.astype("float32")
    factor = 255 / np.maximum(space.high - low, 1)
    return numpy_of(value).clip((value - low) * factor + 0.5, 0, 255)


def as_one_hots(space: Any, indices: Any) -> Any:
    """indices: (..., categories). Their one-hots come one after another."""
    low, high = bounds(space)
    sizes = high - low + 1
    values = np.arange(sizes.sum()) + np.repeat(high + 1 - np.cumsum(sizes), sizes)
    if len(sizes) > 1:
        indices = indices[..., np.repeat(np.arange(len(sizes)), sizes)]
    return indices == values


def numpy_of(array: Any) -> Any:
    """Choose between NumPy and jax.numpy for an array."""
    return jnp if type(array) is not np.ndarray and isinstance(array, Array) else np


def narrow_type(dtype: np.dtype) -> str:
    """Name the 32-bit type that stands for this one in JAX."""
    return dtype.name.replace("64", "32")
