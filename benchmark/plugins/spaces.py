"""Any environment's observations, as the networks see them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import UsageError, require
from .actions import ActionMap
from .collectives import max_over_devices, mean_over_devices
from .flags import Flags, PluginFlags
from .space_parts import (
    CATEGORY_SPACES,
    as_image,
    as_one_hots,
    has_own_range,
    is_grid,
    is_image,
    numpy_of,
    parts,
    require_supported,
    stretch_pixels,
)


class Senses(NamedTuple):
    """Stands in for a file's own `Senses` where there is no file, as in a worker process."""

    vector: Any
    images: tuple[Any, ...]


def members_of(space: Any) -> dict[Any, Any]:
    """List the members of a Dict or a Tuple, in the order in which the networks see them."""
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space)}
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


def require_actor_keys(space: Any, actor_keys: tuple[str, ...]) -> None:
    require(isinstance(space, spaces.Dict), "its observation is not a Dict. Change --actor-keys")
    require(
        set(actor_keys) <= set(map(str, space)),
        f"its observation has the keys {sorted(space)}. Change --actor-keys",
    )


class SpaceMap(ActionMap):
    """A file's `Spaces` for any task, without a simulator. It keeps the 64 bits of NumPy arrays."""

    devices = 1
    players = 1  # who take turns
    team: Any = None  # the `Team` whose shared spaces these are, if a task has several agents

    @property
    def has_goals(self) -> bool:
        return False

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        flags: Flags | None = None,
        mask_source: str | None = None,
        senses: Any = Senses,
    ) -> None:
        self.flags: Flags = flags or PluginFlags()
        self.senses = senses  # the algorithm's class, since JAX tells pytrees apart by their types
        super().__init__(observation_space, action_space, self.flags, mask_source)
        self.observation_space = observation_space
        self.stretched_images: set[str] = set()  # by name: those whose bounds are not 0 and 255
        for name, space, _ in parts(observation_space, observation_space):
            require_supported(name, space)
            if self.is_image(space) and self.flags.spaces_version > 1 and has_own_range(space):
                self.stretched_images.add(name)
        self.frames = self.flags.frame_stack
        self.has_images = not members_of(observation_space) and self.is_image(observation_space)
        self.grid_shape = observation_space.shape if is_grid(observation_space) else None

        batch_of_one = gymnasium.vector.utils.create_empty_array(observation_space)
        self.blank = jax.tree.map(lambda array: array[0], batch_of_one)  # an observation of zeros
        self.blank_frame = self.encode(self.blank)
        self.has_cameras = isinstance(self.blank_frame, tuple)
        seen = self.zeros(())
        self.observation_shape: tuple[int, ...] = (seen.vector if self.has_cameras else seen).shape
        self.image_shapes = [image.shape for image in self.split(seen).images]

        self.layout: dict[Any, slice] = {}
        self.actor_inputs: Any = slice(None)
        self.actor_images = list(range(len(self.image_shapes)))
        self.lay_out()

    def with_mask(self, source: str | None) -> SpaceMap:
        return SpaceMap(self.observation_space, self.action_space, self.flags, source, self.senses)

    def is_image(self, space: Any) -> bool:
        return is_image(space, most_axes=3 if self.flags.legacy_spaces else 4)

    def lay_out(self) -> None:
        """Find each member's place in the vector, and what the actor may see."""
        owners: list[str] = []  # the member behind each number of one frame
        cameras: list[str] = []  # and behind each image
        width = self.split(self.blank_frame).vector.size
        # Counted from the end, a slice fits both one frame and the newest of several.
        shift = width if self.frames > 1 else 0
        for key, member in members_of(self.observation_space).items():
            start = len(owners)
            for _, leaf, _ in parts(member, member):
                if self.is_image(leaf):
                    cameras.append(str(key))
                else:
                    owners += [str(key)] * spaces.flatdim(leaf)
            if len(owners) > start:
                self.layout[key] = slice(start - shift, len(owners) - shift or None)
        if seen := self.flags.actor_keys:
            require_actor_keys(self.observation_space, seen)
            self.actor_inputs = np.flatnonzero([owner in seen for owner in owners * self.frames])
            self.actor_images = [index for index, owner in enumerate(cameras) if owner in seen]

    def encode(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:
        """Turn one observation, or a batch of this shape, into a frame for the networks."""
        leaves = parts(self.observation_space, observation)
        vectors = []
        images = []
        for name, space, value in leaves:
            if value.size != math.prod(batch + space.shape):
                raise UsageError(f"its {name} has the shape {value.shape}, not {space.shape}")
            numbers = value.reshape(*batch, -1)
            if name in self.stretched_images:
                images.append(as_image(space, stretch_pixels(space, value), batch))
            elif self.is_image(space):
                images.append(as_image(space, value, batch))
            elif isinstance(space, CATEGORY_SPACES):
                vectors.append(as_one_hots(space, numbers))
            elif name in self.flags.observation_origin:
                vectors.append(numbers - np.array(self.flags.observation_origin[name]))
            else:
                vectors.append(numbers)
        if self.has_images:
            return images[0]
        numpy = numpy_of(leaves[0].value)
        vectors = vectors or [numpy.zeros((*batch, 0), np.float32)]
        vector = numpy.concatenate(vectors, axis=-1, dtype=np.float32)
        return self.senses(vector, tuple(images)) if images else vector

    def split(self, observation: Any) -> Any:
        """Split any observation into a vector and images. Either may be empty."""
        if isinstance(observation, tuple):
            return observation
        if self.has_images:
            return self.senses(np.zeros((*observation.shape[:-3], 0), "float32"), (observation,))
        return self.senses(observation, ())

    def zeros(self, batch: tuple[int, ...]) -> Any:
        """Make blank observations in the form that the networks get."""

        def stacked(frame: np.ndarray) -> np.ndarray:
            *sides, width = frame.shape
            return np.zeros((*batch, *sides, width * self.frames), frame.dtype)

        return jax.tree.map(stacked, self.blank_frame)

    def newest_frame(self, observation: Any) -> Any:
        def newest(stack: Any, frame: np.ndarray) -> Any:
            return stack[..., stack.shape[-1] - frame.shape[-1] :]

        return jax.tree.map(newest, observation, self.blank_frame)

    def add_frame(self, observation: Any, frame: Any, continues: Any) -> Any:
        """Frames lie along the last axis, the oldest first. An episode's first fills them all."""

        def shift_in(stack: Any, new: Any) -> Any:
            numpy = numpy_of(new)
            shifted = numpy.concatenate([stack[..., new.shape[-1] :], new], axis=-1)
            filled = numpy.concatenate([new] * self.frames, axis=-1)
            return numpy.where(continues.reshape(-1, *[1] * (new.ndim - 1)), shifted, filled)

        return frame if self.frames == 1 else jax.tree.map(shift_in, observation, frame)

    def mean_over_devices(self, tree: Any, weight: Any = 1.0) -> Any:
        return mean_over_devices(tree, weight)

    def max_over_devices(self, value: Array) -> Array:
        return max_over_devices(value)


def space_map_of(env: Any) -> SpaceMap:
    """Describe any environment's spaces in full, also those of a file's own EnvPool."""
    if isinstance(env, SpaceMap):
        return env
    mask_source = getattr(env, "mask_source", None)
    mapping = SpaceMap(env.observation_space, env.action_space, env.flags, mask_source)
    mapping.players = env.players
    mapping.team = getattr(env, "team", None)
    return mapping
