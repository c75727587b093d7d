"""Every conversion between an environment's values and the networks'."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from .errors import UsageError, require
from .flags import Flags

CATEGORY_SPACES = spaces.Discrete | spaces.MultiDiscrete
SMALLEST_IMAGE_SIDE = 36  # from which the convolutions leave a pixel
LARGEST_PART = 10**7  # numbers in one part of an observation, or in an action


class SpacePart(NamedTuple):
    name: str  # such as observation['arm'][0]
    space: Any
    value: Any


def parts(space: Any, value: Any, name: str = "observation") -> list[SpacePart]:
    """The leaves of a space with those of a value. A Dict's come in the order of its keys."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [SpacePart(name, space, value)]
    keys: Any = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
    found = []
    for key in keys:
        found += parts(space[key], value[key], f"{name}[{key!r}]")
    return found


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each number in a leaf."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        return np.zeros(size, int), np.ones(size, int)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.ravel(space.start).astype(int)
    return low, low + np.ravel(sizes).astype(int) - 1


def is_image(space: Any, most_axes: int) -> bool:
    if space.dtype != np.uint8 or not 2 <= len(space.shape) <= most_axes:
        return False
    return sorted(space.shape)[-2] >= SMALLEST_IMAGE_SIDE


def require_supported(name: str, space: Any) -> None:
    is_known = isinstance(space, CATEGORY_SPACES | spaces.Box | spaces.MultiBinary)
    require(
        is_known and 0 < spaces.flatdim(space) <= LARGEST_PART,
        f"its {name} is {space!r:.80}. Change that, or add --env-wrappers, to make it 1 to "
        f"{LARGEST_PART:,} numbers",
    )


def as_image(space: Any, value: Any, batch: tuple[int, ...]) -> Any:
    """The two longest axes become its sides, and all others its channels."""
    numpy = value.__array_namespace__()
    first = len(batch)
    sides = np.sort(np.argsort(space.shape, kind="stable")[-2:]) + first
    image = numpy.moveaxis(value, tuple(sides), (first, first + 1))
    return image.reshape(*image.shape[: first + 2], -1).astype(np.uint8)


def as_one_hots(space: Any, indices: Any) -> list[Any]:
    """indices: (..., categories). Each gets an array of its own."""
    ranges = zip(*bounds(space), strict=True)
    return [
        indices[..., [place]] == np.arange(low, high + 1)
        for place, (low, high) in enumerate(ranges)
    ]


def find_actor_inputs(space: Any, actor_keys: tuple[str, ...]) -> np.ndarray | slice:
    if not actor_keys:
        return slice(None)
    require(isinstance(space, spaces.Dict), "its observation is no Dict. Change --actor-keys")
    keys = sorted(space)
    names = [str(key) for key in keys]
    require(
        set(actor_keys) <= set(names),
        f"its observation has the keys {keys}. Change --actor-keys",
    )
    sizes = [spaces.flatdim(space[key]) for key in keys]
    return np.flatnonzero(np.repeat(np.isin(names, actor_keys), sizes))


class ActionScale(NamedTuple):
    """A network's action x stands for centre + reach * x."""

    centre: np.ndarray
    reach: np.ndarray | int
    bounded: np.ndarray


def find_action_scale(space: Any, starts_at_zero: bool) -> ActionScale:
    """A number without two bounds starts at 0, or else at the bound that is nearest to 0."""
    low, high = bounds(space)
    if not isinstance(space, spaces.Box):
        return ActionScale(centre=low, reach=1, bounded=np.ones(low.size, bool))
    low, high = np.array([low, high], np.result_type(low, np.float32))
    bounded = (space.bounded_below & space.bounded_above).ravel()
    bounded &= np.maximum(-low, high) < np.float32(1e18)  # Some write infinity as 3e38.
    start = 0 if starts_at_zero else np.clip(0, low, high)
    low = np.where(bounded, low, -1)
    high = np.where(bounded, high, 1)
    is_whole = space.dtype.kind != "f"  # Then each integer gets equal room, those at the ends too.
    return ActionScale(
        centre=np.where(bounded, (high + low) / 2, start),
        reach=(high - low + is_whole) / 2,
        bounded=bounded,
    )


def narrow_type(dtype: np.dtype) -> str:
    """The type that stands for this one in JAX."""
    return dtype.name.replace("64", "32")


class SpaceMap:
    """The vocabulary's Spaces, without a simulator. On NumPy's arrays it keeps their 64 bits."""

    def __init__(
        self, observation_space: Any, action_space: Any, flags: Flags | None = None
    ) -> None:
        self.flags = flags or Flags()
        self.observation_space = observation_space
        self.action_space = action_space

        require_supported("action", action_space)
        self.low, self.high = bounds(action_space)
        self.scale = find_action_scale(action_space, self.flags.legacy_spaces)
        self.bounded = self.scale.bounded
        self.action_size = self.low.size
        is_continuous = isinstance(action_space, spaces.Box)
        self.action_choices = None if is_continuous else self.high - self.low + 1

        self.has_images = self.find_images()
        self.actor_inputs = find_actor_inputs(observation_space, self.flags.actor_keys)
        batch_of_one = gymnasium.vector.utils.create_empty_array(observation_space)
        self.blank = jax.tree.map(lambda array: array[0], batch_of_one)  # an observation of zeros
        self.observation_shape: tuple[int, ...] = self.encode(self.blank).shape

    def find_images(self) -> bool:
        whole = self.observation_space
        most_axes = 3 if self.flags.legacy_spaces else 4
        for name, space, _ in parts(whole, whole):
            require_supported(name, space)
            require(
                space is whole or not is_image(space, most_axes),
                f"its {name} is an image. Add --env-wrappers to make it the whole observation",
            )
        return is_image(whole, most_axes)

    def encode(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:
        """One observation, or a batch of this shape, as the networks see it."""
        leaves = parts(self.observation_space, observation)
        for name, space, value in leaves:
            if value.size != math.prod(batch + space.shape):
                raise UsageError(f"its {name} has the shape {value.shape}, not {space.shape}")
        if self.has_images:
            return as_image(self.observation_space, observation, batch)

        vectors = []
        for name, space, value in leaves:
            numbers = value.reshape(*batch, -1)
            if isinstance(space, CATEGORY_SPACES):
                vectors += as_one_hots(space, numbers)
            elif name in self.flags.observation_origin:
                vectors.append(numbers - np.array(self.flags.observation_origin[name]))
            else:
                vectors.append(numbers)
        numpy = leaves[0].value.__array_namespace__()
        return numpy.concatenate(vectors, axis=-1, dtype=np.float32)

    def decode(self, action: Any) -> Any:
        """From the networks' (batch, action_size) to actions inside the environment's space."""
        numpy = action.__array_namespace__()
        space = self.action_space
        action = self.scale.centre + self.scale.reach * action
        action = numpy.minimum(numpy.maximum(action, self.low), self.high)
        if space.dtype.kind != "f":
            action = action.round()
        dtype = space.dtype if numpy is np else narrow_type(space.dtype)
        return action.reshape(-1, *space.shape).astype(dtype)
