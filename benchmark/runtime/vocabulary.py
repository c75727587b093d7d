"""What an algorithm is handed. This module alone is joined in above the algorithm."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .streams import empty_moments, merge_batch, steady_deviation


class TimeStep(NamedTuple):
    """What followed an action. Every array begins with (envs,), or in a rollout (time, envs).

    An episode's last step carries its true final observation. The step after that ignores its
    action and carries the next episode's first observation: it is not `valid`.
    """

    observation: Any
    reward: Array
    terminated: Array  # nothing more can be earned
    truncated: Array  # cut short, as by a time limit
    valid: Array
    game_over: Array  # done, but not when Atari only takes a life
    report: dict[str, Array]  # "return", "length" and info values, to be logged at game_over
    action_mask: Array | None = None  # (envs, actions, choices): which are legal next

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class EnvState(NamedTuple):
    simulator: Any
    last: TimeStep


class Senses(NamedTuple):
    """An observation that has images inside a Dict or a Tuple. Any other is a single array."""

    vector: Any
    images: tuple[Any, ...]


class Spaces(Protocol):
    observation_shape: tuple[int, ...]  # of a float32 vector, or (height, width, channels) of uint8
    has_images: bool  # whether the whole observation is one image
    image_shapes: list[tuple[int, ...]]  # of that, or of those beside the vector
    actor_inputs: np.ndarray | slice  # the parts of a vector that the actor may see
    actor_images: list[int]  # and which of the images
    layout: dict[Any, slice]  # where each key of a Dict lies in the vector
    frames: int  # of --frame-stack. They lie along the last axis, the oldest first.
    action_size: int  # An action is a vector of indices, or of numbers whose bounds are -1 and 1.
    action_choices: np.ndarray | None  # how many, for each index
    bounded: np.ndarray  # which of the numbers have bounds
    action_space: Any  # the environment's own
    has_goals: bool  # whether `judge` can give the reward for another goal
    devices: int  # Each runs `iterate` on its share of the environments, which is its `num_envs`.

    def split(self, observation: Any) -> Senses: ...  # any observation; either part may be empty
    def zeros(self, batch: tuple[int, ...]) -> Any: ...  # blank observations
    def newest_frame(self, observation: Any) -> Any: ...


class Simulator(Spaces, Protocol):
    def step(self, state: EnvState, action: Array) -> EnvState: ...  # action: (envs, action_size)
    def mean_over_devices(self, tree: Any, weight: Any = 1.0) -> Any: ...
    def max_over_devices(self, value: Array) -> Array: ...
    def judge(self, achieved: Array, goal: Array) -> tuple[Array, Array]: ...  # reward, is reached


def masked_mean(values: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)


def select(mask: Array, chosen: Any, otherwise: Any) -> Any:
    """jnp.where over the leading axis of two pytrees."""
    return jax.tree.map(partial(jax.vmap(jnp.where), mask), chosen, otherwise)


class Moments(NamedTuple):
    """The running mean and variance of a stream."""

    mean: Array
    variance: Array
    samples: Array
    rounded_off: Any = None  # what float32 has lost of each of those three
    resolution: Any = None  # a deviation below this share of the mean is only rounding

    @staticmethod
    def empty(shape: tuple[int, ...]) -> Moments:
        return Moments(**empty_moments(shape))

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance + 1e-36)  # Any higher floor would hide a small unit.

    def standardise(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) / steady_deviation(self), -10, 10)

    def update(self, values: Array, valid: Array) -> Moments:
        return merge_batch(self, values, valid)  # (*valid.shape, *mean.shape), on all devices


Metrics = dict[str, Any]  # numbers to log, by name
Weights = Any  # a pytree of a network's arrays

# Types for settings. A flag that is not what its type says is refused.
Whole = Annotated[int, "a whole number from 0"]
Count = Annotated[int, "a whole number from 1"]
Number = Annotated[float, "a finite number"]
Positive = Annotated[float, "a number above 0"]
NonNegative = Annotated[float, "0 or more"]
Fraction = Annotated[float, "a number from 0 to 1"]
Seconds = Annotated[float, "a time like 90s or 1h30m"]
Json = Annotated[dict, 'JSON like {"a": 1}, at most 32 deep']
