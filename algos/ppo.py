"""PPO: Proximal Policy Optimization with a clipped objective.

Schulman et al., 2017 (arXiv 1707.06347), with generalised advantage estimation (arXiv 1506.02438).
Departures from the paper:
- Observations and each minibatch's advantages are standardised, and gradients are clipped.
- Rewards are divided by the deviation of the return, and returns far from 0 are re-centred.
- A time limit is bootstrapped, and the step that resets an environment is left out of the loss.
- Minibatches are drawn by random rotation, and not by a full shuffle.
- The learning rate anneals on every task, and the clip range on none.
- Weights start uniform, scaled by their number of inputs. The CNN is that of Mnih et al., 2015.
- The noise of continuous actions has a floor. Illegal actions are masked (arXiv 2006.14171).
- Options, which some presets use: action noise that is correlated in time (arXiv 2312.11091), a
  penalty on large actions, a moving clip on rewards, a KL target for the learning rate, and
  rollouts that overlap with updates, with the decoupled objective of arXiv 2110.00641.

    python ppo.py --env-id BipedalWalker-v3
    python ppo.py --env-id HalfCheetah-v5 --time-budget 10m --run-dir runs/cheetah
    python ppo.py --watch runs/cheetah

The file has settings, types, the algorithm, presets, and last the core, which starts with the
training loop. Alone, it trains on plain envpool tasks. An installed jitrl adds the rest.
"""

from __future__ import annotations

import gc
import os
import signal
import time
from pathlib import Path

LAUNCH_TIME = time.monotonic()  # Time budgets include the imports.
SCRIPT = Path(__file__).read_bytes()  # A run keeps this file as it was at the launch.
if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # Some imports would swallow a Ctrl-C.
    gc.set_threshold(200_000)  # Imports and tracing make many objects, and little garbage.

import ast
import contextlib
import dataclasses
import decimal
import difflib
import fcntl
import functools
import hashlib
import importlib.metadata
import inspect
import json
import math
import operator
import platform
import re
import shlex
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, Protocol, TextIO

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from gymnasium import spaces
from jax import Array
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

ALGORITHM = "ppo"
SUPPORTS = ("masks", "cameras", "devices", "mixed_actions")
INFO_KEYS: tuple[str, ...] = ()  # keys of the environment's `info` to put in `TimeStep.info`


# ==== Settings ====================================================================================


@dataclasses.dataclass(frozen=True)
class Settings:
    """The algorithm's hyperparameters."""

    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 128  # steps of each environment in one rollout
    num_minibatches: Count = 8  # minibatches that a rollout is cut into
    update_epochs: Count = 10  # passes over each rollout
    overlap: bool = False  # collect the next rollout during the update, with the weights before it
    learning_rate: Positive = 5e-4  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate to zero as the budget is spent
    desired_kl: Positive | None = None  # in place of annealing, adapt the rate to this KL
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # GAE's lambda: 1 relies on sampled rewards, 0 on the critic
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    action_penalty: NonNegative = 0.0  # weight of a penalty on the squared mean action
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this norm
    hidden_sizes: tuple[Count, ...] = (64, 64)  # layer widths of the actor, and of the critic
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # of the hidden layers
    input_gain: Positive = 2**0.5  # of the first layer's initial weights; less starts smoother
    grid_channels: Whole = 16  # filters of the convolution over a small grid; 0 flattens the grid
    pad_images: bool = True  # so that strided convolutions see an image's last rows and columns
    initial_log_std: Number = -0.5  # of continuous actions, whose range is -1 to 1
    noise_correlation: Fraction = 0.0  # of the noise of continuous actions, from step to step
    noise_floor: Fraction = 0.3  # keep this fraction of the initial noise
    normalise_observations: bool = True  # by their running mean and standard deviation
    normalise_returns: bool = True  # divide rewards by the running deviation of the return
    reward_clip: Positive | None = None  # train on rewards within plus or minus this
    final_reward_clip: Positive | None = None  # that clip moves geometrically to this at the end
    scaled_reward_clip: Positive | None = None  # a clip on rewards after they are normalised

    def check(self) -> None:
        require_at_most(self, num_steps=10**6, update_epochs=1000, hidden_sizes=8192)
        require_at_most(self, grid_channels=1024)
        require(
            self.reward_clip or not self.final_reward_clip,
            "--final-reward-clip needs a --reward-clip. Give both, or set it to None.",
        )
        batch_size = self.num_envs * self.num_steps
        require(batch_size <= 2**24, "--num-envs times --num-steps is at most 16,777,216.")
        require(
            batch_size % self.num_minibatches == 0,
            f"A rollout of {batch_size} steps (--num-envs times --num-steps) does not divide into "
            f"{self.num_minibatches} minibatches. Choose a --num-minibatches that divides it.",
        )

    def splits_over(self, devices: int) -> bool:
        return self.num_envs * self.num_steps % (self.num_minibatches * devices) == 0

    def useful_cores(self) -> int:
        """Count the cores that a minibatch keeps busy. More would only wait for each other."""
        minibatch_size = self.num_envs * self.num_steps // self.num_minibatches
        return min(self.num_envs // 32, minibatch_size // 256)

    def tied_to_weights(self) -> list[str]:
        """List the settings without which trained weights would mean something else."""
        return [
            "hidden_sizes",
            "activation",
            "normalise_observations",
            "grid_channels",
            "pad_images",
        ]


# ==== Types: what an algorithm is handed ==========================================================


class TimeStep(NamedTuple):
    """What followed an action. Every array begins with (envs,), or in a rollout (time, envs).

    An episode's last step carries its true final observation. The step after that ignores its
    action and carries the next episode's first observation: it is not `valid`.
    """

    observation: Any
    reward: Array
    terminated: Array  # no more reward can follow
    truncated: Array  # cut short, as by a time limit
    valid: Array
    game_over: Array  # done, but not when Atari only takes a life
    report: dict[str, Array]  # the episode's "return" and "length" so far, logged at game_over
    action_mask: Array | None = None  # (envs, actions, choices): which are legal next
    info: Any = None  # a dict with this step's value for each of INFO_KEYS, or 0 where it has none

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class EnvState(NamedTuple):
    simulator: Any
    last: TimeStep


class Senses(NamedTuple):
    """An observation as a vector and images. Either may be empty."""

    vector: Any
    images: tuple[Any, ...]


class Spaces(Protocol):
    """The observations and actions of a task, as the networks have them."""

    observation_shape: tuple[int, ...]  # of a float32 vector, or (height, width, channels) of uint8
    has_images: bool  # whether the whole observation is one image
    image_shapes: list[tuple[int, ...]]  # of that image, or of those beside the vector
    actor_inputs: np.ndarray | slice  # the parts of the vector that the actor may see
    actor_images: list[int]  # the images that the actor may see
    layout: dict[Any, slice]  # where each key of a Dict lies in the vector
    frames: int  # stacked along the last axis, the oldest first
    grid_shape: tuple[int, ...] | None  # of one frame, if the vector is a small grid of cells
    action_size: int  # An action is a vector: numbers whose bounds are -1 and 1, then indices.
    continuous_size: int  # how many numbers
    action_choices: np.ndarray | None  # how many choices each index has, if there are any indices
    bounded: np.ndarray  # which of the numbers have bounds
    action_space: Any  # the environment's own
    mask_source: str | None  # where `TimeStep.action_mask` comes from, if there is one
    has_goals: bool  # whether `judge` can give the reward for another goal
    players: int  # who take turns. It is 1 except in a turn-based game.
    devices: int  # Each runs `iterate` on its share of the environments, which is its `num_envs`.

    def split(self, observation: Any) -> Senses: ...
    def zeros(self, batch: tuple[int, ...]) -> Any: ...  # blank observations
    def newest_frame(self, observation: Any) -> Any: ...


class Simulator(Spaces, Protocol):
    """A vector of environments that compiled code can step."""

    def step(self, state: EnvState, action: Array) -> EnvState: ...  # action: (envs, action_size)
    def mean_over_devices(self, tree: Any, weight: Any = 1.0) -> Any: ...
    def max_over_devices(self, value: Array) -> Array: ...
    def judge(self, achieved: Array, goal: Array) -> tuple[Array, Array]: ...  # reward, is reached


def masked_mean(values: Array, mask: Array) -> Array:
    total = jnp.sum(jnp.where(mask, values, 0))
    return total / jnp.maximum(jnp.sum(mask), 1)


def select(mask: Array, chosen: Any, otherwise: Any) -> Any:
    """Apply jnp.where along the leading axis of two pytrees."""
    where = partial(jax.vmap(jnp.where), mask)
    return jax.tree.map(where, chosen, otherwise)


def kahan_add(total: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """Return the new total, and what float32 has rounded off it so far (Kahan, 1965)."""
    corrected = amount + remainder
    new_total = total + corrected
    return new_total, corrected - (new_total - total)


def batch_moments(values: Array, counts: Array, variances: Array | None = None) -> tuple:
    """Compute the count, mean and variance of values, or of groups with these means."""
    count = counts.sum()
    weights = counts / jnp.maximum(count, 1)
    average = partial(jnp.tensordot, weights, axes=counts.ndim, precision="highest")
    first = values[(0,) * counts.ndim]  # Measured from this, a constant has no rounding error.
    mean = first + average(values - first)
    squares = (values - mean) ** 2
    return count, mean, average(squares if variances is None else squares + variances)


class Moments(NamedTuple):
    """A running mean and variance, which stay accurate in float32 over billions of samples."""

    mean: Array
    variance: Array
    samples: Array
    rounded_off: Any = None  # the Kahan remainder of each of those three
    resolution: Any = None  # a deviation below this fraction of the mean is only rounding

    @staticmethod
    def empty(shape: tuple[int, ...]) -> Moments:
        zeros = jnp.zeros(shape)
        return Moments(
            mean=zeros,
            variance=jnp.ones(shape),
            samples=jnp.zeros(()),
            rounded_off={"mean": zeros, "variance": zeros, "samples": jnp.zeros(())},
            resolution=jnp.float32(2e-6),
        )

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance + 1e-36)  # Any higher floor would hide a small unit.

    def standardise(self, values: Array) -> Array:
        """Centre and scale values. An input that has never varied comes out as 0."""
        resolution = 0 if self.resolution is None else self.resolution
        variance = jnp.maximum(self.variance, (resolution * self.mean) ** 2)
        is_constant = (self.variance == 0) & (resolution > 0)
        deviation = jnp.sqrt(jnp.where(is_constant, 1e36, variance) + 1e-36)
        return jnp.clip((values - self.mean) / deviation, -10, 10)

    def update(self, values: Array, valid: Array) -> Moments:
        """Merge in the valid values (Chan et al., 1979). values: (*valid.shape, *mean.shape)."""
        count, mean, variance = batch_moments(values, valid)
        if "devices" in jax.sharding.get_abstract_mesh().manual_axes:  # The run is on several.
            flat, restore = ravel_pytree((count, mean, variance))
            gathered = jax.lax.all_gather(flat, "devices")
            counts, means, variances = jax.vmap(restore)(gathered)
            count, mean, variance = batch_moments(means, counts, variances)

        weight = count / jnp.maximum(self.samples + count, 1)
        weight = jnp.where(self.samples == 0, count > 0, weight)  # On a GPU, a / a may not be 1.
        shift = mean - self.mean
        spread = variance + (1 - weight) * shift**2
        merged = {
            "mean": self.mean + weight * shift,
            "variance": (1 - weight) * self.variance + weight * spread,
            "samples": self.samples + count,
        }
        if self.rounded_off is None:
            return self._replace(**merged)

        is_small = weight < 1e-3  # Rounding could then swallow what the batch changes.
        changes = {
            "mean": weight * shift,
            "variance": weight * (spread - self.variance),
            "samples": count,
        }
        rounded_off = {}
        for name, change in changes.items():
            total, remainder = kahan_add(getattr(self, name), self.rounded_off[name], change)
            merged[name] = jnp.where(is_small, total, merged[name])
            rounded_off[name] = jnp.where(is_small, remainder, 0)
        return self._replace(**merged, rounded_off=rounded_off)


Metrics = dict[str, Any]  # numbers to log, by name
Weights = Any  # a pytree of a network's arrays


# ==== Algorithm ===================================================================================


class Gaussian(NamedTuple):
    """Independent normal actions. mean: (..., actions), log_std: the same, or (actions,)."""

    mean: Array
    log_std: Array

    def sample(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Array:
        return self.mean

    def log_probability(self, action: Array) -> Array:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        log_densities = -0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.sum(log_densities, axis=-1)

    def entropy(self) -> Array:
        log_std = jnp.broadcast_to(self.log_std, self.mean.shape)
        entropies = log_std + 0.5 * math.log(2 * math.pi * math.e)
        return jnp.sum(entropies, axis=-1)


class Categorical(NamedTuple):
    """Independent discrete actions. log_probabilities: (..., actions, choices)."""

    log_probabilities: Array

    def sample(self, noise: Array) -> Array:
        return jnp.argmax(self.log_probabilities + noise, axis=-1)

    def mode(self) -> Array:
        return jnp.argmax(self.log_probabilities, axis=-1)

    def log_probability(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(action.astype(int), self.log_probabilities.shape[-1])
        return jnp.sum(chosen * self.log_probabilities, axis=(-2, -1))

    def entropy(self) -> Array:
        probabilities = jnp.exp(self.log_probabilities)
        return -jnp.sum(probabilities * self.log_probabilities, axis=(-2, -1))


class Mixed(NamedTuple):
    """An action with independent continuous and discrete parts, in that order."""

    continuous: Gaussian
    discrete: Categorical

    def sample(self, noise: tuple[Array, Array]) -> Array:
        normal, gumbel = noise
        return jnp.concatenate([self.continuous.sample(normal), self.discrete.sample(gumbel)], -1)

    def mode(self) -> Array:
        return jnp.concatenate([self.continuous.mode(), self.discrete.mode()], axis=-1)

    def log_probability(self, action: Array) -> Array:
        numbers, indices = jnp.split(action, [self.continuous.mean.shape[-1]], axis=-1)
        return self.continuous.log_probability(numbers) + self.discrete.log_probability(indices)

    def entropy(self) -> Array:
        return self.continuous.entropy() + self.discrete.entropy()


Policy = Gaussian | Categorical | Mixed


def scaled_uniform(gain: float) -> nn.initializers.Initializer:
    """Draw weights of variance gain^2 / inputs. Orthogonal ones take longer to compile."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")


class MLP(nn.Module):
    settings: Settings
    outputs: int
    output_gain: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        activation = getattr(nn, self.settings.activation)
        gain = self.settings.input_gain
        for size in self.settings.hidden_sizes:
            features = nn.Dense(size, kernel_init=scaled_uniform(gain))(features)
            features = activation(features)
            gain = 2**0.5
        return nn.Dense(self.outputs, kernel_init=scaled_uniform(self.output_gain))(features)


def convolution(channels: int, size: int, stride: int) -> nn.Conv:
    method = convolve if jax.default_backend() == "cpu" else None
    options: Any = dict(kernel_init=scaled_uniform(2**0.5), conv_general_dilated=method)
    return nn.Conv(channels, (size, size), stride, "VALID", **options)


def pad_images(images: Array) -> Array:
    """Pad each side to 4 more than a multiple of 8, so that the strides pass over no pixel."""
    for axis in (1, 2):
        if margin := (4 - images.shape[axis]) % 8:  # jnp.pad would not export to ONNX.
            zeros = 0 * jax.lax.slice_in_dim(images, 0, margin, axis=axis)
            images = jnp.concatenate([images, zeros], axis)
    return images


class ImageEncoder(nn.Module):
    """The network of Mnih et al., 2015. (batch, height, width, channels) uint8 -> (batch, 512)."""

    pads: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        features = (pad_images(images) if self.pads else images) / 255.0
        features = nn.relu(convolution(32, size=8, stride=4)(features))
        features = nn.relu(convolution(64, size=4, stride=2)(features))
        features = nn.relu(convolution(64, size=3, stride=1)(features))
        features = features.reshape(len(images), -1)
        features = nn.Dense(512, kernel_init=scaled_uniform(2**0.5))(features)
        return nn.relu(features)


class CameraEncoder(nn.Module):
    """For an image among other senses: where things are (Levine et al., 2016), and what is seen.

    (batch, height, width, channels) uint8 -> (batch, 64), which is too few to drown a vector.
    """

    pads: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        pixels = (pad_images(images) if self.pads else images) / 255.0
        maps = nn.relu(convolution(16, size=4, stride=4)(pixels))
        batch, height, width, channels = maps.shape

        coordinates = np.indices((height, width)).reshape(2, -1).T
        places = 4 * coordinates / (height - 1, width - 1) - 2  # from -2 to 2
        attention = nn.softmax(16 * maps.reshape(batch, -1, channels), axis=1)
        where = jnp.einsum("bpc,px->bcx", attention, places).reshape(batch, -1)

        what = nn.relu(convolution(16, size=3, stride=2)(maps))
        what = what.reshape(batch, -1)
        what = nn.Dense(32, kernel_init=scaled_uniform(1.0))(what)
        return jnp.hstack([where, jnp.tanh(what)])


class GridEncoder(nn.Module):
    """For small grids, as in MinAtar (arXiv 1903.03176). Flattened frames -> flattened maps."""

    channels: int
    shape: tuple[int, ...]  # (height, width, planes) of one frame

    @nn.compact
    def __call__(self, vector: Array) -> Array:
        frames = jnp.split(vector, vector.shape[-1] // math.prod(self.shape), axis=-1)
        grid = jnp.concatenate([frame.reshape(-1, *self.shape) for frame in frames], axis=-1)
        maps = nn.relu(convolution(self.channels, size=3, stride=1)(grid))
        return maps.reshape(*vector.shape[:-1], -1)


class ActorCritic(nn.Module):
    """Observations (batch, ...) -> the policy, and values (batch,). Only encoders are shared."""

    settings: Settings
    env: Spaces

    @nn.compact
    def __call__(self, senses: Senses, mask: Array | None) -> tuple[Policy, Array]:
        if self.env.grid_shape and self.settings.grid_channels:
            maps = GridEncoder(self.settings.grid_channels, self.env.grid_shape)(senses.vector)
            senses = Senses(maps, images=())
        encoder = ImageEncoder if self.env.has_images else CameraEncoder
        encoded = [encoder(self.settings.pad_images)(image) for image in senses.images]
        features = jnp.concatenate([senses.vector, *encoded], axis=-1)
        value = MLP(self.settings, 1, 1.0, name="critic")(features)[:, 0]

        visible = [encoded[index] for index in self.env.actor_images]
        vector = senses.vector[:, self.env.actor_inputs]
        features = jnp.concatenate([vector, *visible], axis=-1)
        return self.actor(features, mask), value

    @nn.nowrap
    def actor(self, features: Array, mask: Array | None) -> Policy:
        """Compute the means of the continuous actions, and the logits of the discrete ones."""
        actions = self.env.continuous_size
        choices = self.env.action_choices
        logit_count = 0 if choices is None else len(choices) * choices.max()
        outputs = MLP(self.settings, actions + logit_count, 0.01, name="actor")(features)
        parts: list[Any] = []
        if actions:
            initial = nn.initializers.constant(self.settings.initial_log_std)
            log_std = self.param("log_std", initial, (actions,), jnp.float32)
            parts.append(Gaussian(outputs[..., :actions], log_std))
        if choices is not None:
            # Actions with fewer choices than the largest are padded with impossible ones.
            possible = np.arange(choices.max()) < choices[:, None]
            logits = outputs[..., actions:].reshape(*outputs.shape[:-1], *possible.shape)
            logits = jnp.where(possible if mask is None else mask, logits, -1e9)
            parts.append(Categorical(nn.log_softmax(logits)))
        return Mixed(*parts) if len(parts) == 2 else parts[0]


class Agent(NamedTuple):
    """What training produces: enough to act, or to start another run from."""

    weights: Weights
    observation_moments: Moments
    return_moments: Moments


class Learner(NamedTuple):
    agent: Agent
    optimiser_state: optax.OptState
    learning_rate: Array
    discounted_return: Array  # of each environment's episode so far, for return_moments
    key: Array
    noise: Array | None = None  # of the last action, if noise is correlated
    earlier_agent: Agent | None = None  # with --overlap, the one before the last update, which acts


class Rollout(NamedTuple):
    """What `collect` hands to `learn`. Actions and steps begin with (time, envs)."""

    previous: TimeStep  # the step before the first action
    actions: Array
    steps: TimeStep  # what followed each action
    minibatch_key: Array


class Batch(NamedTuple):
    observation: Any
    action_mask: Array | None  # as it was in the rollout
    action: Array
    log_probability: Array
    advantage: Array
    value_target: Array
    valid: Array  # False where the environment ignored the action and reset
    importance: Array | None = None  # with --overlap, corrects for the policy that acted


def generalised_advantages(steps: TimeStep, values: Array, gamma: float, lambda_: float) -> Array:
    """A_t = delta_t + gamma lambda A_t+1, within an episode.

    steps: (time, envs), what followed each action. values: (time + 1, envs). An episode's last
    step returns its true final observation, so a time limit bootstraps from the next value.
    """
    next_values = jnp.where(steps.terminated, 0, values[1:])
    deltas = steps.reward + gamma * next_values - values[:-1]

    def step_back(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, done = step
        advantage = delta + gamma * lambda_ * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    after_the_end = jnp.zeros_like(values[0])
    _, advantages = jax.lax.scan(step_back, after_the_end, (deltas, steps.done), reverse=True)
    return advantages


def standardise_advantages(env: Simulator, advantages: Array, valid: Array) -> Array:
    """Standardise the advantages of one minibatch, of which each device has a part."""

    def mean(values: Array) -> Array:
        return env.mean_over_devices(masked_mean(values, valid), valid.sum())

    centred = advantages - mean(advantages)
    return centred / (jnp.sqrt(mean(centred**2)) + 1e-8)


def ppo_loss(
    settings: Settings, policy: Policy, value: Array, batch: Batch
) -> tuple[Array, Metrics]:
    """Equation 9 of the paper, negated, over the valid steps of a minibatch. value: (batch,)."""
    mean = partial(masked_mean, mask=batch.valid)
    log_ratio = policy.log_probability(batch.action) - batch.log_probability
    overflow = jax.lax.stop_gradient(nn.relu(log_ratio - 20))
    log_ratio -= overflow  # An infinite ratio would make the gradient NaN.
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - settings.clip_coef, 1 + settings.clip_coef)
    objective = jnp.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage)
    policy_loss = -mean(objective)
    value_loss = 0.5 * mean((value - batch.value_target) ** 2)
    entropy = mean(policy.entropy())

    loss = policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy
    metrics = {}
    gaussian = policy.continuous if isinstance(policy, Mixed) else policy
    if isinstance(gaussian, Gaussian):
        squared_action = jnp.sum(gaussian.mean**2, axis=-1)
        loss += settings.action_penalty * mean(squared_action)
        lowest_log_std = settings.initial_log_std + jnp.log(settings.noise_floor)
        shortfall = nn.relu(lowest_log_std - gaussian.log_std)
        loss += mean(jnp.sum(shortfall**2, axis=-1))
        metrics["train/action_std"] = jnp.exp(gaussian.log_std).mean()
    return loss, metrics | {
        "loss/policy": policy_loss,
        "loss/value": value_loss,
        "loss/entropy": entropy,
        "loss/approx_kl": mean(ratio - 1 - log_ratio),
        "loss/clip_fraction": mean(ratio != clipped_ratio),
    }


def next_learning_rate(settings: Settings, rate: Array, kl: Array, progress: Array) -> Array:
    """Choose the rate for a minibatch, from its KL divergence or the run's progress."""
    if settings.desired_kl is not None:
        rate = jnp.where(kl > 2 * settings.desired_kl, rate / 1.5, rate)
        is_too_small = (kl > 0) & (kl < settings.desired_kl / 2)
        rate = jnp.where(is_too_small, rate * 1.5, rate)
        return jnp.clip(rate, 1e-6, 1e-2)
    return settings.learning_rate * (1 - progress) if settings.anneal_lr else rate


def make_optimiser(settings: Settings) -> optax.GradientTransformation:
    """Make Adam without its learning rate, on one flat vector, which compiles faster."""
    clip = optax.clip_by_global_norm(settings.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


def init_agent(settings: Settings, env: Spaces, key: Array) -> Agent:
    senses = env.split(env.zeros((1,)))
    weights = ActorCritic(settings, env).init(key, senses, mask=None)
    return Agent(
        weights=weights,
        observation_moments=Moments.empty(env.observation_shape[-1:]),
        return_moments=Moments.empty(()),
    )


def init_learner(settings: Settings, env: Spaces, agent: Agent, key: Array) -> Learner:
    is_correlated = settings.noise_correlation > 0 and env.action_choices is None
    return Learner(
        agent=agent,
        optimiser_state=make_optimiser(settings).init(agent.weights),
        learning_rate=jnp.float32(settings.learning_rate),
        discounted_return=jnp.zeros(settings.num_envs),
        key=key,
        noise=jnp.zeros((settings.num_envs, env.action_size)) if is_correlated else None,
        earlier_agent=agent if settings.overlap else None,
    )


def predict(
    settings: Settings, env: Spaces, agent: Agent, observation: Any, mask: Array | None = None
) -> Any:
    """Compute the policy and the value, for observations as the environment gives them."""
    vector, images = env.split(observation)
    is_picture = env.has_images or (env.grid_shape and settings.grid_channels)
    if settings.normalise_observations and not is_picture:
        vector = agent.observation_moments.standardise(vector)
    return ActorCritic(settings, env).apply(agent.weights, Senses(vector, images), mask)


def draw_noise(env: Spaces, shape: tuple[int, ...], key: Array) -> Any:
    """Draw what the policy's `sample` turns into actions."""
    if env.action_choices is None:
        return jax.random.normal(key, (*shape, env.action_size))
    gumbel = jax.random.gumbel(key, (*shape, len(env.action_choices), env.action_choices.max()))
    if not env.continuous_size:
        return gumbel
    normal = jax.random.normal(jax.random.fold_in(key, 1), (*shape, env.continuous_size))
    return normal, gumbel


def correlate_noise(previous: Array, noises: Array, correlation: float) -> Array:
    """Filter white noise, (time, ...), into an AR(1) process that keeps its unit variance."""

    def mix(last: Array, fresh: Array) -> tuple[Array, Array]:
        noise = correlation * last + math.sqrt(1 - correlation**2) * fresh
        return noise, noise

    _, correlated = jax.lax.scan(mix, previous, noises)
    return correlated


def act(
    settings: Settings,
    env: Spaces,
    agent: Agent,
    observation: Any,
    key: Array | None = None,
    action_mask: Array | None = None,
) -> Array:
    """Choose the most likely action, or with a key a sampled one. Evaluation calls this."""
    policy, _ = predict(settings, env, agent, observation, action_mask)
    if key is None:
        return policy.mode()
    batch_shape = policy.mode().shape[:1]
    return policy.sample(draw_noise(env, batch_shape, key))


def collect(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState
) -> tuple[Learner, EnvState, Rollout]:
    """Roll the policy out for --num-steps in every environment."""
    key, action_key, minibatch_key = jax.random.split(learner.key, 3)
    agent = learner.earlier_agent or learner.agent
    noises = draw_noise(env, (settings.num_steps, settings.num_envs), action_key)
    if learner.noise is not None:
        noises = correlate_noise(learner.noise, noises, settings.noise_correlation)
        learner = learner._replace(noise=noises[-1])

    def step(state: EnvState, noise: Array) -> tuple[EnvState, Any]:
        last = state.last
        policy, _ = predict(settings, env, agent, last.observation, last.action_mask)
        action = policy.sample(noise)
        state = env.step(state, action)
        return state, (action, state.last)

    next_state, (actions, steps) = jax.lax.scan(step, state, noises)
    rollout = Rollout(state.last, actions, steps, minibatch_key)
    return learner._replace(key=key), next_state, rollout


def scale_rewards(
    settings: Settings, learner: Learner, previous: TimeStep, steps: TimeStep, progress: Array
) -> tuple[Learner, Array]:
    """Clip and normalise the rewards to train on, and update the statistics of the return."""
    rewards = steps.reward
    if settings.reward_clip is not None:
        first = settings.reward_clip
        final = settings.final_reward_clip or first
        limit = first * (final / first) ** progress
        rewards = jnp.clip(rewards, -limit, limit)
    if not settings.normalise_returns:
        return learner, rewards

    def accumulate(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, valid = step
        total = jnp.where(valid, settings.gamma * total + reward, 0)
        return total, total

    total = jnp.where(previous.valid, learner.discounted_return, 0)
    total, returns = jax.lax.scan(accumulate, total, (rewards, steps.valid))
    moments = learner.agent.return_moments.update(returns, steps.valid)
    agent = learner.agent._replace(return_moments=moments)
    # Returns far from 0, such as 1000 ± 1, are out of a critic's reach. Taking a constant off every
    # state's value brings them near, and changes no action's advantage.
    reach = 5 * moments.deviation
    excess = moments.mean - jnp.clip(moments.mean, -reach, reach)
    rewards -= excess * jnp.where(steps.terminated, 1, 1 - settings.gamma)
    bound = settings.scaled_reward_clip or math.inf
    rewards = jnp.clip(rewards / moments.deviation, -bound, bound)
    return learner._replace(agent=agent, discounted_return=total), rewards


def make_batch(
    settings: Settings,
    env: Spaces,
    agent: Agent,
    previous: TimeStep,
    actions: Array,
    steps: TimeStep,
) -> Batch:
    """Score a rollout that followed the step `previous`, in one pass through the network."""

    def prepend(first: Array, rest: Array) -> Array:
        return jnp.concatenate([first[None], rest])

    seen = jax.tree.map(prepend, previous, steps)
    predict_all = over_time(env, partial(predict, settings, env, agent))
    policies, values = predict_all(seen.observation, seen.action_mask)
    policies, acted_on = jax.tree.map(lambda array: array[:-1], (policies, seen))
    advantages = generalised_advantages(steps, values, settings.gamma, settings.gae_lambda)
    batch = Batch(
        observation=acted_on.observation,
        action_mask=acted_on.action_mask,
        action=actions,
        log_probability=jax.vmap(type(policies).log_probability)(policies, actions),
        advantage=advantages,
        value_target=advantages + values[:-1],
        valid=steps.valid,
    )
    size = steps.valid.size
    return jax.tree.map(lambda array: array.reshape(size, *array.shape[2:]), batch)


def weigh_by_importance(settings: Settings, env: Spaces, actor: Agent, batch: Batch) -> Batch:
    """Correct for an older policy's actions, and clip around the current one (arXiv 2110.00641)."""
    policy, _ = predict(settings, env, actor, batch.observation, batch.action_mask)
    log_ratio = batch.log_probability - policy.log_probability(batch.action)
    return batch._replace(importance=jnp.exp(jnp.minimum(log_ratio, math.log(2))))


def minibatch_indices(settings: Settings, batch_size: int, key: Array) -> Array:
    """Draw indices, (epochs * minibatches, minibatch size). Each epoch holds every step once.

    Each group of consecutive steps is spread over the minibatches, rotated by a random offset.
    A full shuffle sorts, which on a CPU would take a quarter of the update's time.
    """
    count = settings.num_minibatches
    size = batch_size // count
    offsets = jax.random.randint(key, (settings.update_epochs, 1, size), 0, count)
    group_starts = count * jnp.arange(size)
    minibatches = jnp.arange(count)[:, None]
    indices = group_starts + (offsets + minibatches) % count
    return indices.reshape(-1, size)


def update(
    settings: Settings, env: Simulator, learner: Learner, batch: Batch, progress: Array, key: Array
) -> tuple[Learner, Metrics]:
    """Take a gradient step on every minibatch of every epoch."""

    def loss(weights: Weights, agent: Agent, minibatch: Batch) -> tuple[Array, Metrics]:
        agent = agent._replace(weights=weights)
        policy, value = predict(settings, env, agent, minibatch.observation, minibatch.action_mask)
        return ppo_loss(settings, policy, value, minibatch)

    def gradient_step(learner: Learner, index: Array) -> tuple[Learner, Metrics]:
        agent = learner.agent
        minibatch = jax.tree.map(lambda array: array[indices[index]], batch)
        minibatch = minibatch._replace(advantage=advantages[index])
        gradients, metrics = jax.grad(loss, has_aux=True)(agent.weights, agent, minibatch)
        gradients, metrics = env.mean_over_devices((gradients, metrics), minibatch.valid.sum())
        metrics["loss/grad_norm"] = jnp.linalg.norm(ravel_pytree(gradients)[0])
        direction, state = make_optimiser(settings).update(gradients, learner.optimiser_state)
        kl = jnp.where(index > 0, metrics["loss/approx_kl"], 0)  # The first is only rounding.
        rate = next_learning_rate(settings, learner.learning_rate, kl, progress)
        weights = optax.tree.add_scale(agent.weights, -rate, direction)
        agent = agent._replace(weights=weights)
        learner = learner._replace(agent=agent, optimiser_state=state, learning_rate=rate)
        return learner, metrics

    indices = minibatch_indices(settings, len(batch.valid), key)
    standardise = jax.vmap(partial(standardise_advantages, env))
    advantages = standardise(batch.advantage[indices], batch.valid[indices])
    if batch.importance is not None:
        advantages *= batch.importance[indices]
    learner, metrics = jax.lax.scan(gradient_step, learner, jnp.arange(len(indices)))
    metrics = jax.tree.map(jnp.mean, metrics)
    return learner, metrics | {"train/learning_rate": learner.learning_rate}


def learn(
    settings: Settings, env: Simulator, learner: Learner, rollout: Rollout, progress: Array
) -> tuple[Learner, Metrics]:
    """Update the agent on a rollout."""
    given_agent = learner.agent
    learner, rewards = scale_rewards(settings, learner, rollout.previous, rollout.steps, progress)
    steps = rollout.steps._replace(reward=rewards)
    batch = make_batch(settings, env, learner.agent, rollout.previous, rollout.actions, steps)
    if learner.earlier_agent:
        batch = weigh_by_importance(settings, env, learner.earlier_agent, batch)
        learner = learner._replace(earlier_agent=given_agent)
    learner, metrics = update(settings, env, learner, batch, progress, rollout.minibatch_key)
    metrics |= diagnostics(env, batch)

    # The statistics move last, so that the update saw the same inputs as the rollout.
    agent = learner.agent
    if not env.has_images:
        vectors = env.split(batch.observation).vector
        moments = agent.observation_moments.update(vectors, batch.valid)
        agent = agent._replace(observation_moments=moments)
    return learner._replace(agent=agent), metrics


def iterate(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, progress: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """Run one iteration. `progress` goes from 0 to 1 over the training."""
    learner, state, rollout = collect(settings, env, learner, state)
    learner, metrics = learn(settings, env, learner, rollout, progress)
    return learner, state, rollout.steps, metrics


# ---- Not part of the paper -----------------------------------------------------------------------
def diagnostics(env: Spaces, batch: Batch) -> Metrics:
    """Measure how well the critic predicted a rollout, and how many actions were at a bound."""
    mean = partial(masked_mean, mask=batch.valid)
    error_variance = mean((batch.advantage - mean(batch.advantage)) ** 2)
    target_variance = mean((batch.value_target - mean(batch.value_target)) ** 2)
    metrics = {"loss/explained_variance": 1 - error_variance / (target_variance + 1e-12)}
    if size := env.continuous_size:
        is_saturated = (abs(batch.action[..., :size]) >= 1) & env.bounded[:size]
        metrics["train/saturated_actions"] = mean(is_saturated.mean(axis=-1))
    return metrics


def diagnose(settings: Settings, medians: Metrics) -> str | None:
    """Name what is far out of range in a run that has ended, and say what to try."""
    kl = medians.get("loss/approx_kl", 0)
    rate = medians.get("train/learning_rate", 0)
    if kl > 0.2 or rate > 0.012:
        return (
            f"The learning rate looks too high: it was typically {rate:.2g}, with a KL divergence "
            f"of {kl:.2g} per update. Try a tenth of this --learning-rate, or less."
        )
    if medians.get("train/action_std", 0) > 5 * math.exp(max(settings.initial_log_std, 0)):
        return "The action noise grew far past the action bounds. Try a lower --ent-coef."
    if medians.get("train/saturated_actions", 0) > 0.99:
        return "Nearly all actions were at their bounds. Try a higher --action-penalty."
    return None


def over_time(env: Spaces, function: Callable) -> Callable:
    """Vectorise over a leading axis. On a CPU, images take turns, so that they fit the cache."""
    if not env.image_shapes or jax.default_backend() != "cpu":
        return jax.vmap(function)
    return lambda *arrays: jax.lax.map(lambda each: function(*each), arrays)


def space_to_depth(images: Array, size: int) -> Array:
    """Move each square of pixels into the channels of one."""
    batch, height, width, _ = images.shape
    rows = height // size
    columns = width // size
    covered = images[:, : rows * size, : columns * size]
    squares = covered.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
    return squares.reshape(batch, rows, columns, -1)


def convolve(images: Array, kernel: Array, strides: tuple[int, ...], *_: Any, **__: Any) -> Array:
    """Convolve without padding as one matrix product. In a loop, XLA's own is slow on a CPU."""
    stride = strides[0]
    block = math.gcd(len(kernel), stride)  # Fewer and longer slices are copied much faster.
    size = len(kernel) // block
    step = stride // block
    filters = space_to_depth(jnp.moveaxis(kernel, 3, 0), block)
    blocks = space_to_depth(images, block)
    if block > 1 and len(images) > 1:  # XLA would otherwise compute them again for each slice.
        with set_xla_metadata(inlineable="false"):
            blocks = jax.jit(jax.lax.optimization_barrier)(blocks)
    height, width = (length - size + 1 for length in blocks.shape[1:3])
    corners = np.ndindex(size, size)
    shifted = [blocks[:, y : y + height : step, x : x + width : step] for y, x in corners]
    return jnp.concatenate(shifted, axis=-1) @ filters.reshape(len(filters), -1).T


# ==== Presets =====================================================================================

# A preset applies when each word of its name is the run's environment id, family, backend or
# device, or "no-images" where it has none, or "coarse" where a second has at most 20 steps. Later
# presets beat earlier ones, and flags beat them all.
PRESETS: dict[str, dict[str, Any]] = {
    "envpool gpu no-images": dict(num_envs=64, num_steps=32, overlap=True),
    # Without these two, a long run's mean action drifts past its bounds in states seldom seen.
    "classic_control": dict(ent_coef=0.01, action_penalty=0.01, initial_log_std=0.0),
    "box2d": dict(gamma=0.997, gae_lambda=0.97, ent_coef=0.005, action_penalty=0.01),
    "toy_text": dict(ent_coef=0.03, update_epochs=4, learning_rate=1e-3, gamma=0.98),
    "mujoco": dict(action_penalty=0.01),
    # The simulator is the cost, so rollouts are short and each is learned from thoroughly.
    "gym": dict(
        num_envs=16,
        num_steps=64,
        num_minibatches=4,
        update_epochs=8,
        hidden_sizes=(128, 128),
        activation="silu",
        gamma=0.995,  # With a shorter horizon, a hopper only dives.
        gae_lambda=0.93,
        clip_coef=0.28,
        max_grad_norm=1.0,
        ent_coef=0.003,
        noise_correlation=0.5,
        action_penalty=0.02,
    ),
    # A long step feels all of its noise, and a horizon needs few of them.
    "gym coarse": dict(
        num_envs=32,
        num_steps=32,
        overlap=True,
        learning_rate=6e-4,
        gamma=0.98,
        gae_lambda=0.85,
        ent_coef=0.002,
        initial_log_std=-1.0,
        noise_correlation=0.3,
        action_penalty=0.01,
    ),
    # With hundreds of observations and 17 actions, updates as large as those above never settle.
    "gym Humanoid": dict(
        num_steps=128,
        num_minibatches=8,
        update_epochs=5,
        activation="tanh",
        input_gain=0.5,
        learning_rate=3e-4,
        gamma=0.98,
        gae_lambda=0.9,
        clip_coef=0.2,
        max_grad_norm=0.5,
        ent_coef=0.0,
        noise_correlation=0.0,
        action_penalty=0.01,
    ),
    "dmc envpool": dict(
        total_timesteps=500_000,
        action_repeat=4,
        num_envs=16,
        num_steps=32,
        num_minibatches=2,
        update_epochs=8,
        overlap=True,
        hidden_sizes=(128, 128),
        activation="silu",
        learning_rate=7e-4,
        gamma=0.97,
        gae_lambda=0.85,
        clip_coef=0.28,
        max_grad_norm=1.0,
        ent_coef=0.0005,
        noise_correlation=0.3,
        noise_floor=0.0,  # No episode here ends in a fall.
    ),
    # With a choice for each item or cell, one wide layer learns more than two narrow ones.
    "jumanji": dict(
        num_envs=64,
        num_steps=32,
        num_minibatches=4,
        update_epochs=3,
        learning_rate=3e-3,
        gae_lambda=0.8,
        ent_coef=0.005,
        hidden_sizes=(256,),
    ),
    # PettingZoo's particles. A team's reward is noisy, and a network easily fits the noise.
    "mpe": dict(
        num_envs=48,
        num_minibatches=16,
        hidden_sizes=(128, 128),
        activation="relu",
        input_gain=0.4,
        learning_rate=1.5e-3,
        gamma=0.85,
        gae_lambda=0.5,
        ent_coef=0.04,
        eval_episodes=100,
    ),
    "simple_spread": dict(global_state=False),  # Its state only repeats all agents' observations.
    "jax gpu no-images": dict(
        total_timesteps=20_000_000,
        num_envs=1024,
        num_steps=32,
        num_minibatches=16,
        update_epochs=4,
        staggered_starts=True,  # Otherwise a rollout sees one phase of episodes of a fixed length.
        log_every_steps=100_000,
    ),
    "dmc jax": dict(
        total_timesteps=3_500_000,
        num_envs=128,
        num_steps=32,
        num_minibatches=8,
        update_epochs=4,
        ent_coef=0.001,
        action_penalty=0.01,
        action_repeat=4,
        noise_floor=0.0,  # No episode here ends in a fall.
    ),
    "robot": dict(
        total_timesteps=20_000_000,
        num_envs=256,
        num_steps=20,
        num_minibatches=4,
        update_epochs=4,
        gamma=0.97,
        ent_coef=0.02,  # With a quarter of this, Go1 only learns to stand.
        max_grad_norm=1.0,
        hidden_sizes=(128, 128),
        activation="silu",
        initial_log_std=-0.8,
        log_every_steps=50_000,
    ),
    "minatar": dict(
        total_timesteps=5_000_000,
        num_envs=128,
        num_steps=32,
        num_minibatches=8,
        update_epochs=2,
        learning_rate=3e-3,
        gae_lambda=0.8,
        ent_coef=0.05,  # With 0.01, Breakout's policy stops exploring at a return of 6.
        hidden_sizes=(128,),
        activation="relu",
    ),
    "atari": dict(
        total_timesteps=10_000_000,
        num_envs=8,
        num_minibatches=4,
        update_epochs=4,
        learning_rate=2.5e-4,
        clip_coef=0.1,
        ent_coef=0.01,
        hidden_sizes=(),
        normalise_returns=False,
        reward_clip=1.0,
    ),
    # Short episodes have more of the hard starts. A fall costs 100: felt at once, that teaches a
    # walker to kneel, and never felt, to be careless.
    "BipedalWalker-v3": dict(
        total_timesteps=450_000,
        train_max_episode_steps=600,
        num_envs=32,
        num_steps=16,
        num_minibatches=4,
        update_epochs=6,
        overlap=False,
        hidden_sizes=(128, 128),
        activation="silu",
        learning_rate=1e-3,
        gamma=0.986,
        gae_lambda=0.8,
        clip_coef=0.28,
        max_grad_norm=1.5,
        ent_coef=0.03,  # A gait that is learned under much noise seldom falls without it.
        initial_log_std=-0.15,
        noise_correlation=0.3,
        noise_floor=0.0,
        action_penalty=0.07,  # With less, the gait is faster and falls more often.
        reward_clip=1.3,
        final_reward_clip=2000.0,
        eval_episodes=100,
        eval_num_envs=50,
    ),
    # The obstacles need a longer horizon, and many more steps in which to see each of them.
    "BipedalWalkerHardcore-v3": dict(
        total_timesteps=12_000_000,
        action_repeat=2,
        num_envs=128,
        num_steps=32,
        num_minibatches=4,
        update_epochs=4,
        overlap=False,
        hidden_sizes=(256, 128),
        activation="silu",
        learning_rate=7e-4,
        gamma=0.99,
        gae_lambda=0.85,
        clip_coef=0.28,
        max_grad_norm=1.5,
        ent_coef=0.015,
        initial_log_std=-0.15,
        noise_correlation=0.3,
        noise_floor=0.0,
        action_penalty=0.05,
        reward_clip=3.0,
        final_reward_clip=100.0,
        eval_episodes=100,
        eval_num_envs=50,
        log_every_steps=50_000,
    ),
    # Here steps are cheap, and updates are the cost.
    "BipedalWalker-v3 jax": dict(
        total_timesteps=600_000,
        num_envs=64,
        update_epochs=3,
        hidden_sizes=(64, 64),
        learning_rate=2.5e-3,
        noise_floor=0.5,  # In millions of steps, a gait under less noise trades falls for speed.
        log_every_steps=20_000,
    ),
    "BipedalWalker-v3 jax gpu": dict(
        total_timesteps=20_000_000,
        num_envs=4096,
        num_minibatches=8,
        gamma=0.997,  # In so many steps, a short horizon also trades falls for speed.
        gae_lambda=0.9,
        staggered_starts=False,
        log_every_steps=500_000,
    ),
    "dmc jax gpu": dict(total_timesteps=50_000_000, num_envs=2048, log_every_steps=500_000),
    # Playground's own settings for Go1, for G1, and for PandaPickCube.
    "robot gpu": dict(
        total_timesteps=200_000_000,
        num_envs=8192,
        num_minibatches=32,
        learning_rate=3e-4,
        clip_coef=0.3,
        ent_coef=0.01,
        hidden_sizes=(512, 256, 128),
        log_every_steps=1_000_000,
    ),
    "humanoid gpu": dict(clip_coef=0.2, ent_coef=0.005),
    "arm gpu": dict(
        total_timesteps=20_000_000,
        num_envs=2048,
        num_steps=80,
        update_epochs=8,
        learning_rate=1e-3,
        ent_coef=0.02,
        hidden_sizes=(256, 256, 256),
    ),
}
PRESETS["gym HumanoidStandup"] = PRESETS["gym Humanoid"]

# A stored run that lacks one of these settings behaved as it does with this value.
LEGACY: dict[str, Any] = dict(
    scaled_reward_clip=10.0,
    noise_floor=0.0,
    noise_correlation=0.0,
    pad_images=False,
    grid_channels=0,
)

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "envpool>=1.2.5", "flax>=0.12.8", "gymnasium>=1.3", "jax>=0.10.2", "numpy>=2",
#     "optax>=0.2.9", "psutil", "tensorboardX", "tqdm", "tyro>=1.0", "wandb>=0.32",
# ]
# ///

# ==== Core: the same in every algorithm file ======================================================
# In order: the training loop, messages, flags, envpool, evaluation, checkpoints, logs, plug-ins.
# You may edit all of it. `jitrl bundle FILE` replaces it, and the types, with the installed ones.

CORE_VERSION = 4  # of the seams between this file and jitrl's plug-ins
LEARNING_VERSION = 2  # rises when the same algorithm would learn something else on this core

# ---- The training loop ---------------------------------------------------------------------------


def train(flags: Flags, launch_time: float) -> None:
    """Train until the budget is spent or a signal arrives, then save and evaluate the agent."""
    with Run(flags, launch_time) as run:
        env = seams().make_training_env(flags, training_seed(flags))
        run.callback(env.close)
        learner = run.load_or_init_learner(env)
        if run.is_finished():
            return
        run.announce()
        state = env.reset()
        iteration = seams().compile_iteration(flags, env, learner, state)
        run.start()
        while not STOP.requested and (progress := run.fraction_used()) < 1:
            learner, state, summary = iteration(learner, state, np.float32(progress))
            run.record(learner, summary)
            if run.is_evaluation_due():
                run.evaluate(learner)
            if run.is_checkpoint_due():
                run.save(learner)
        run.finish(learner)


class Summary(NamedTuple):
    """What the host is told of one iteration."""

    steps: Any
    game_over: Any  # where `report` describes a whole episode
    report: dict[str, Any]
    findings: dict[str, Any]  # for `env.check`
    mean_reward: Any
    metrics: Metrics
    is_finite: Any  # of the learner
    observations: Any  # a sample, for the probe in a checkpoint


def summarise(env: Any, learner: Any, before: TimeStep, steps: TimeStep, metrics: Metrics) -> Any:
    for name, value in metrics.items():
        is_number = np.shape(value) == () and not isinstance(value, dict)
        require(is_number, f"The metric {name} is not a single number. Log a mean, or each part.")
    flatten = partial(jax.lax.collapse, start_dimension=0, stop_dimension=2)
    observations = jax.tree.map(flatten, steps.observation)
    sample_size = 16 if env.image_shapes else 256
    gap = math.ceil(steps.valid.size / sample_size)
    learner_values, _ = ravel_pytree(without_replay(learner))
    return Summary(
        steps=steps.valid.size,
        game_over=steps.game_over,
        report={key: steps.report[key] for key in env.episode_keys},
        findings=env.inspect(steps, before),
        mean_reward=masked_mean(steps.reward, steps.valid),
        metrics=metrics,
        is_finite=jnp.isfinite(learner_values).all(),
        observations=jax.tree.map(lambda array: array[::gap], observations),
    )


def jit(function: Callable, runs_once: bool = False, **options: Any) -> Any:
    """On a CPU, level 1 gives code as fast as the default's, and compiles a quarter faster."""
    option = "xla_backend_optimization_level"
    is_ours = jax.default_backend() == "cpu" and option not in os.environ.get("XLA_FLAGS", "")
    compiler_options = {option: 1} if is_ours else {}
    if runs_once:
        compiler_options[option] = 0
        if jax.__version__.startswith("0.10."):  # Its older code generator takes half the time.
            compiler_options["xla_cpu_use_fusion_emitters"] = False
    compiler_options |= options.pop("compiler_options", {})
    return jax.jit(function, compiler_options=compiler_options, **options)


def jit_update(function: Callable, env: Any, **options: Any) -> Any:
    """Jit an update, with each elementwise loop on one thread unless the task has images.

    Flattening the gradients takes 25 times as long when XLA shares that loop among a CPU's threads.
    Matrix products use every thread in either case.
    """
    if not env.image_shapes:
        unshared = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        options["compiler_options"] = unshared | options.get("compiler_options", {})
    return jit(function, **options)


def is_debugging() -> bool:
    return jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]


def debuggable(function: Callable) -> Callable:
    """Honour JAX's debugging switches. After a NaN, repeat the call eagerly to find its line."""
    compiled = jit(function)

    def call(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except FloatingPointError as error:
            first_error = error
        with jax.disable_jit():
            function(*inputs)
        raise first_error

    return call


def use_compilation_cache(most_bytes: int = 2**30) -> None:
    """Keep compiled programs on disk, unless JAX has a folder already. Drop the least used."""
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jitrl", "jax")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    with contextlib.suppress(OSError):  # JAX's own limit needs a lock, and fails after a kill.
        for path in sorted(folder.iterdir(), key=os.path.getatime, reverse=True):
            most_bytes -= path.stat().st_size
            if most_bytes < 0:
                path.unlink()


def compile_iteration(flags: Flags, env: Any, learner: Any, state: EnvState) -> Callable:
    """Compile `collect` and `learn` apart and at once. The learner is updated in place."""

    def plain(settings: Any, env: Any, learner: Any, state: Any, progress: Any) -> tuple:
        learner, state, rollout = collect(settings, env, learner, state)
        learner, metrics = learn(settings, env, learner, rollout, progress)
        return learner, state, rollout.steps, metrics

    def whole(learner: Any, state: EnvState, progress: Array) -> tuple:
        learner, next_state, steps, metrics = iterate(flags, env, learner, state, progress)
        return learner, next_state, summarise(env, learner, state.last, steps, metrics)

    if is_debugging():
        return debuggable(whole)

    # An `iterate` that does more than `plain` is compiled as a whole, so that no edit is ignored.
    bytecode = operator.attrgetter("__code__.co_code", "__code__.co_names")
    if not inspect.isfunction(iterate) or bytecode(iterate) != bytecode(plain):
        lowered = jit_update(whole, env, donate_argnums=0).lower(learner, state, np.float32(0))
        return lowered.compile()

    if getattr(learner, "earlier_agent", None) is not None:
        return OverlappedIteration(flags, env, learner, state)

    with ThreadPoolExecutor(1) as helper:
        lowered = jit(partial(collect, flags, env), donate_argnums=0).lower(learner, state)
        first = helper.submit(lowered.compile)
        second, _ = compile_learn(flags, env, learner, state.last, lowered.out_info[-1])

    def iteration(learner: Any, state: EnvState, progress: Array) -> tuple:
        learner, next_state, rollout = first.result()(learner, state)
        learner, summary = second(learner, state.last, rollout, progress)
        return learner, next_state, summary

    return iteration


def compile_learn(flags: Flags, env: Any, *inputs: Any) -> tuple[Callable, set[str]]:
    """Compile `learn` with its summary. Also name the fields of the learner that it changes."""
    names: set[str] = set()

    def second_half(learner: Any, before: TimeStep, rollout: Any, progress: Array) -> tuple:
        learned, metrics = learn(flags, env, learner, rollout, progress)
        names.update(changed_fields(learner, learned))
        return learned, summarise(env, learned, before, rollout.steps, metrics)

    lowered = jit_update(second_half, env, donate_argnums=0).lower(*inputs, np.float32(0))
    return lowered.compile(), names


def changed_fields(before: Any, after: Any) -> dict[str, Any]:
    """Pick the fields of a learner that traced code has replaced."""
    changed = {}
    for name, old, new in zip(before._fields, before, after, strict=True):
        if list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new))):
            changed[name] = new
    return changed


class OverlappedIteration:
    """Collects the next rollout on the CPU while `learn` runs (Huang et al., arXiv 2310.00036).

    `collect` acts with the learner's `earlier_agent`, which `learn` sets to the agent that it was
    given. So the next rollout is known to need no result of this update, and a run has the same
    numbers as if the two took turns. They do, if both change one field of the learner.
    """

    def __init__(self, flags: Flags, env: Any, learner: Any, state: EnvState) -> None:
        def first_half(learner: Any, state: EnvState) -> tuple:
            acted, state, rollout = collect(flags, env, learner, state)
            return changed_fields(learner, acted), state, rollout

        self.cpu = jax.devices("cpu")[0]
        self.helper = ThreadPoolExecutor(1)
        self.ahead: tuple | None = None  # what `collect` has returned for the next iteration
        with jax.default_device(self.cpu):
            lowered = jit(first_half).lower(self.snapshot(learner), jax.device_get(state))
        compiling = self.helper.submit(lowered.compile)
        changes, _, rollout = jax.eval_shape(lambda *same: same, *lowered.out_info)
        self.learn, learned_fields = compile_learn(flags, env, learner, state.last, rollout)
        self.compiled_collect = compiling.result()
        self.takes_turns = bool(learned_fields & changes.keys())
        self.progress_of_one = rollout.steps.valid.size / (flags.total_timesteps or math.inf)

    def snapshot(self, learner: Any) -> Any:
        """Copy a learner to the host, without the rows of a replay buffer."""
        if "replay" in learner._fields:
            counts = jax.tree.map(lambda array: None if array.ndim else array, learner.replay)
            learner = learner._replace(replay=counts)
        return jax.tree.map(np.array, learner)

    def collect(self, snapshot: Any, state: EnvState) -> tuple:
        return jax.device_get(self.compiled_collect(snapshot, jax.device_get(state)))

    def __call__(self, learner: Any, state: EnvState, progress: Array) -> tuple:
        changes, next_state, rollout = self.ahead or self.collect(self.snapshot(learner), state)
        learner = learner._replace(**changes)
        collecting = None
        is_last = progress + self.progress_of_one > 1 - 1e-7
        if not (is_last or self.takes_turns):
            snapshot = self.snapshot(learner._replace(earlier_agent=None))
            snapshot = snapshot._replace(earlier_agent=snapshot.agent)
            collecting = self.helper.submit(self.collect, snapshot, next_state)
        learner, summary = self.learn(learner, state.last, rollout, progress)
        self.ahead = collecting.result() if collecting else None
        return learner, next_state, summary


# ---- Errors, messages and signals ----------------------------------------------------------------

INSTALL_JITRL = "Install jitrl for more than plain envpool tasks."
OTHER_FILE = "Use the file that trained it"


class UsageError(Exception):
    """A mistake in the command: exit status 2."""


class RunError(Exception):
    """The run cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_most(settings: object, **limits: float) -> None:
    for name, limit in limits.items():
        values = np.ravel(getattr(settings, name) or 0)
        require(len(values) <= 16, f"{as_flag(name)} takes at most 16 values.")
        require(max(values) <= limit, f"{as_flag(name)} is at most {limit:,}.")


def log(text: str, stream: TextIO | None = None) -> None:
    """Print a line above the progress bar. A closed pipe stops the run, as a signal does."""
    stream = stream or sys.stdout
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()
    except OSError:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        STOP.request(signal.SIGPIPE)


class StopRequest:
    """A first signal asks the run to save and stop. A second Ctrl-C ends it at once."""

    requested = False
    exit_status = 0
    exits_on_repeat = True

    def request(self, number: int, _frame: object = None) -> None:
        if self.requested and self.exits_on_repeat and number == signal.SIGINT:
            os._exit(128 + number)
        self.requested = True
        self.exit_status = self.exit_status or 128 + number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.requested = False
        self.exit_status = 0
        with contextlib.ExitStack() as stack:
            for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
                number = signal.Signals[name]
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as with nohup
                    earlier_handler = signal.signal(number, self.request)
                    stack.callback(signal.signal, number, earlier_handler)
            yield


STOP = StopRequest()

# ---- Flags ---------------------------------------------------------------------------------------


def parse_whole(text: str) -> int:
    """Read 2500, 2_500, 2,500, 2.5e3 or 2.5k. 2.500 is refused, since it has two meanings."""
    text = text.strip().lower()
    if re.fullmatch(r"\d{1,3}([,\s']\d{3})+|\d{1,3}(\.\d{3}){2,}", text):
        return int(re.sub(r"\D", "", text))
    for suffix, exponent in {"k": 3, "million|m": 6, "b|g": 9}.items():
        text = re.sub(rf"^(\d+(\.\d\d?)?)\s*({suffix})$", rf"\1e{exponent}", text)
    if not float(text).is_integer() or re.fullmatch(r"\d+\.\d{3}", text):
        raise ValueError(text)
    return int(decimal.Decimal(text))


def parse_time(text: str) -> float:
    """Read 90, 90s, 10 min, 1h30m or 01:30:00, as seconds."""
    text = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", text.strip().lower())
    part = r"([\d.]+(?:e[-+]?\d+)?)\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        return float(text)
    seconds = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
    parts = re.findall(part, text)
    return sum(float(number) * seconds[unit[0]] for number, unit in parts)


def parse_json(text: str) -> Any:
    """Read JSON or a Python literal. NaN is refused, since a run cannot store it."""
    try:
        return json.loads(text, parse_constant=int)
    except json.JSONDecodeError:
        return parse_json(json.dumps(ast.literal_eval(text)))


def flag_type(meaning: str, parse: Callable, accepts: Callable) -> Any:
    """Tell tyro how to read a value. A bad one becomes its error, to be raised with its flag."""

    def read(words: list[str]) -> Any:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if accepts(value := parse(words[0])):
                return value
        return ValueError(f"expected {meaning}, not {words[0]!r:.200}")

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=parse.__name__.removeprefix("parse_").upper(),
        instance_from_str=read,
        is_instance=lambda value: value is not None,
        str_from_instance=lambda value: [str(value)],
    )


Whole = Annotated[int, flag_type("a whole number from 0", parse_whole, lambda n: n >= 0)]
Count = Annotated[int, flag_type("a whole number from 1", parse_whole, lambda n: n >= 1)]
Number = Annotated[float, flag_type("a finite number", float, math.isfinite)]
Positive = Annotated[float, flag_type("a number above 0", float, lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, flag_type("0 or more", float, lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, flag_type("a number from 0 to 1", float, lambda x: 0 <= x <= 1)]
Seconds = Annotated[float, flag_type("a time like 90s", parse_time, lambda x: 0 < x < math.inf)]
Delay = Annotated[float, flag_type("a time like 90s", parse_time, lambda x: 0 <= x < math.inf)]
Json = Annotated[dict, flag_type('JSON like {"a": 1}', parse_json, lambda x: type(x) is dict)]
Backend = Literal["auto", "envpool", "gymnasium", "jax", "pettingzoo"]


@dataclasses.dataclass(frozen=True)
class RunFlags:
    """The task, the budget, evaluation, checkpoints and logs."""

    env_id: str = "BipedalWalker-v3"  # an envpool id; with jitrl, a Gymnasium or JAX one too
    env_backend: Backend = "auto"  # auto prefers envpool
    env_kwargs: Json = dataclasses.field(default_factory=dict)  # arguments for the environment
    train_max_episode_steps: Count | None = None  # a time limit for training, but not evaluation
    action_repeat: Count = 1  # repeat each action and sum the rewards, within an episode
    seed: Whole = 1  # seed of the learner and of all environments
    device: Literal["auto", "cpu", "gpu"] = "auto"  # where the learner runs
    total_timesteps: Whole | None = None  # step budget; by default the preset's, or 1e6
    time_budget: Seconds | None = None  # such as 90s or 2h from launch; replaces the preset's steps
    target_return: Number | None = None  # stop when an evaluation reaches this return
    steps_given: tyro.conf.Suppress[bool] = False  # whether the user chose the step budget
    exp_name: str = ALGORITHM  # a name for the run
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    print_config: bool = False  # check the flags, print the resolved settings as JSON, and exit
    eval_every_steps: Whole = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Whole = 10  # episodes in an evaluation; 0 never evaluates
    eval_num_envs: Count = 10  # environments that share those episodes
    eval_max_episode_steps: Count | None = None  # cut longer episodes; by default 100,000 at most
    eval_sample: bool = False  # evaluate with sampled actions, not the most likely ones
    checkpoint_every_seconds: Delay = 60.0  # time between checkpoints
    keep_checkpoints: Count = 3  # how many to keep, besides the best by evaluation
    resume: str | None = None  # continue the run in this folder, with its stored settings
    init_from: str | None = None  # start a new run from the agent and the task in this folder
    watch: str | None = None  # do not train: evaluate the run in this folder
    checkpoint: Literal["last", "best"] = "last"  # which one --watch and --init-from load
    log_every_steps: Count = 4000  # steps between rows of metrics
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "jitrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team


@dataclasses.dataclass(frozen=True)
class Flags(RunFlags, Settings):
    """The algorithm's settings and the run's flags, together."""


def parse_arguments(arguments: Sequence[str], **groups: type) -> dict[str, Any]:
    """Parse a command line with tyro, and return the values of only the flags that it names."""
    groups = {"algorithm": Settings, "run": RunFlags} | groups
    command = dataclasses.make_dataclass("Command", groups.items())
    config = [tyro.conf.OmitArgPrefixes]
    parsed: Any = tyro.cli(command, args=arguments, description=__doc__, config=config)
    words = {word.partition("=")[0].replace("_", "-") for word in arguments}
    values: dict[str, Any] = {}
    for group in vars(parsed).values():
        values |= vars(group)
    given = {}
    for name, value in values.items():
        parts = value if isinstance(value, tuple | list) else [value]
        for part in parts:
            require(not isinstance(part, ValueError), f"{as_flag(name)}: {part}.")
        if words & {as_flag(name), as_flag(f"no_{name}")}:
            given[name] = value
    return given


def with_stored_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Add the settings of the run that is resumed, watched or started from."""
    path = given.get("resume") or given.get("init_from")
    require(not (path and given.get("watch")), "Give only one of --resume, --watch, --init-from.")
    path = path or given.get("watch")
    if not path:
        return given
    is_resumed = bool(given.get("resume"))
    stored = read_flags(
        Path(path), is_resumed, any_algorithm=not is_resumed and "init_from" in given
    )
    task = {"env_id", "env_backend", "env_kwargs"}
    inherited = set(vars(Flags())) - {"track"}  # The run may be someone else's.
    fixed = set(stored.tied_to_weights())
    if is_resumed:
        fixed |= {*vars(Settings()), *task, "action_repeat", "train_max_episode_steps"}
        fixed |= {"seed", "exp_name", "run_dir", "init_from", "checkpoint"}
        fixed -= {name for name in getattr(stored, "may_turn_off", list)() if not given.get(name)}
    elif given.get("watch"):
        inherited -= {"device", "checkpoint"}
        if not stored.eval_episodes:
            inherited.remove("eval_episodes")
    else:
        inherited = {*fixed, "action_repeat"}
        if given.get("env_id", stored.env_id) == stored.env_id:
            inherited |= task
        fixed -= set(getattr(stored, "free_to_retrain", list)())
    for name in sorted(fixed & given.keys()):
        is_same = as_stored(given[name]) == getattr(stored, name)
        require(is_same, f"{as_flag(name)} cannot change from its value in {path}/config.json.")
    return {name: getattr(stored, name) for name in inherited} | given


def as_stored(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


# A GPU waits for each small kernel to be launched, unless they and their loops are in CUDA graphs.
CUDA_GRAPHS = "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=1"


def select_device(flags: Flags) -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of it
    platforms = "cpu" if flags.device == "cpu" else os.environ.get("JAX_PLATFORMS")
    if platforms:
        jax.config.update("jax_platforms", platforms if "cpu" in platforms else f"{platforms},cpu")
    if flags.device == "gpu" or platforms == "cuda" or (not platforms and has_cuda_plugin()):
        own_options = os.environ.get("XLA_FLAGS", "").removeprefix(CUDA_GRAPHS).strip()
        os.environ["XLA_FLAGS"] = f"{CUDA_GRAPHS} {own_options}"  # The later ones win.
        has_gpu = False
        with contextlib.suppress(RuntimeError):
            has_gpu = jax.default_backend() == "gpu"
        remedy = f'pip install "jax[cuda12]=={jax.__version__}"'
        require(has_gpu, f"JAX sees no GPU that it can use. Run {remedy}, or give --device cpu.")


def has_cuda_plugin() -> bool:
    """Look for a CUDA plug-in that either has a card to use, or is for another version of JAX."""
    versions = set()
    for name in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
        versions |= {each.version for each in importlib.metadata.distributions(name=name)}
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_mismatched = importlib.metadata.version("jaxlib") not in versions
    return bool(versions) and not is_hidden and (is_mismatched or Path("/dev/nvidiactl").exists())


def merge_presets(words: set[str], defaults: dict) -> Flags:
    """Apply each preset whose every word is among these. "no-images" is there if "images" isn't."""
    words = words | {f"no-{word}" for word in {"images", "goals"} - words}
    # A preset may leave out an id's version. Families are in lower case, so "robot-v0" is not one.
    words |= {re.sub(r"-v\d+$", "", word) for word in words if word[:1].isupper()}
    settings = {"total_timesteps": 1_000_000} | defaults
    for name, values in PRESETS.items():
        if set(name.split()) <= words:
            settings |= values
    return seams().Flags(**settings)


def preset_flags(words: set[str], defaults: dict, steps: int | None) -> Flags:
    """Fit the presets to a step budget: a GPU's environments shrink with it, down to a CPU's."""
    preset = merge_presets(words | {jax.default_backend()}, defaults)
    for_cpu = merge_presets(words | {"cpu"}, defaults)
    if not steps:
        return preset
    num_envs = preset.num_envs
    steps_of_each = (preset.total_timesteps or steps) / preset.num_envs
    while num_envs > for_cpu.num_envs and steps / num_envs <= steps_of_each / 2:
        num_envs //= 2
    if num_envs <= for_cpu.num_envs < preset.num_envs:
        preset = for_cpu
        num_envs = for_cpu.num_envs
    changes = preset.fit_budget(steps, num_envs) if hasattr(preset, "fit_budget") else {}
    return dataclasses.replace(preset, num_envs=num_envs, **changes)


def apply_presets(given: dict, chosen: dict, words: set[str], defaults: dict) -> Flags:
    """Lay the chosen settings over the presets that these words select, and check the result."""
    settings = dict(vars(preset_flags(words, defaults, chosen.get("total_timesteps"))))
    if "max_episode_steps" in chosen.get("env_kwargs", {}):  # The user's limit beats a preset's.
        settings["train_max_episode_steps"] = None
    settings |= chosen
    settings["steps_given"] = "total_timesteps" in given or chosen.get("steps_given", False)
    if settings["target_return"] is not None and not settings["eval_every_steps"]:
        settings["eval_every_steps"] = max((settings["total_timesteps"] or 10**6) // 20, 1)
    if given.get("time_budget") and not settings["steps_given"]:
        settings["total_timesteps"] = None
    flags = seams().Flags(**settings)
    require(flags.eval_episodes or not flags.watch, "There is nothing to show in 0 episodes.")
    can_stop = flags.eval_episodes or flags.target_return is None
    require(can_stop, "--target-return needs evaluations. Give --eval-episodes 1 or more.")
    flags.check()
    return flags


def resolve_flags(arguments: Sequence[str]) -> Flags:
    """Let a given flag beat a stored run's, which beats a preset, which beats the default."""
    try:
        given = parse_arguments(arguments)
    except SystemExit:
        log("Installing jitrl adds flags for video, wrappers, stacked frames and more.", sys.stderr)
        raise
    chosen = with_stored_settings(given)
    task = dataclasses.replace(Flags(**chosen), num_envs=1)
    require(task.env_backend in ("auto", "envpool"), INSTALL_JITRL)
    select_device(task)
    with contextlib.closing(make_source(task, seed=0)) as env:
        words = {task.env_id, "envpool", *env.family}
    if env.has_images:
        words.add("images")
    if re.match(COARSE_TASKS, f"{env.family[-1]} {task.env_id}"):
        words.add("coarse")
    require_faithful_task(task)
    return apply_presets(given, chosen | {"env_backend": "envpool"}, words, defaults={})


def derive_seed(seed: int, *purpose: int) -> int:
    """Mix a seed. Environments are seeded in a row, so n and n + 1 would share most streams."""
    sequence = np.random.SeedSequence(seed, spawn_key=purpose)
    return int(sequence.generate_state(1)[0]) % 2_000_000_000


def training_seed(flags: Flags) -> int:
    """Seed the environments so that a resumed run does not replay its first episodes."""
    newest = list_checkpoints(Path(flags.resume))[:1] if flags.resume else []
    return derive_seed(flags.seed, 2, *map(step_of, newest))


# ---- envpool, called from compiled code ----------------------------------------------------------

PLAIN_FAMILIES = {"atari", "box2d", "classic_control", "gfootball", "highway", "toy_text"}
PLAIN_FAMILIES |= {"dmc", "gym", "metaworld", "myosuite", "playground", "robotics"}  # on MuJoCo
# Those where a real second has at most 20 steps, by family and id.
COARSE_TASKS = r"atari|gym (?!Hop|Walk|Hum|InvertedP|Swim|Reach)|classic_control (Pend|Acro)"
# Before envpool 1.2.7, these have the wrong contacts (Finger), or the same episode at every reset.
UNFAITHFUL_TASKS = (
    r"Finger|(Jumanji/)?(BinPack|CVRP|Connector|FlatPack|JobShop|LevelBased|MMST|MultiCVRP|PacMan"
    r"|RobotWarehouse|SearchAndRescue|Sokoban|Tetris)\w*-v[0-2]$"
    r"|(?i:exit|intersection|lane-?keeping|racetrack|roundabout|two-?way|u-?turn)"
    r"|(MyoSuite/)?(myo|motor).*(Random|Elbow|Reorient|Rough"
    r"|Challenge(?!BaodingP1|SoccerP1|TableTennisP0))"
)


@contextlib.contextmanager
def without_module(name: str, stand_in: Any) -> Iterator[None]:
    """Keep an import from loading a slow module that it does not need, if the process is ours."""
    is_hidden = __name__ == "__main__" and sys.modules.setdefault(name, stand_in) is stand_in
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[name]


def import_envpool(env_id: str) -> Any:
    jumanji = "envpool.jumanji.registration"  # It imports all of Matplotlib.
    try:
        with without_module(jumanji, ModuleType(jumanji)):
            envpool = importlib.import_module("envpool")
    except ImportError as error:
        raise UsageError(f"{error}. Install envpool, libegl1 and libopengl0.") from error
    if env_id not in envpool.registration.registry.specs:
        importlib.import_module(jumanji)
    return envpool


def require_faithful_task(flags: Flags) -> None:
    installed = importlib.metadata.version("envpool")
    version = [int(part) for part in re.findall(r"\d+", installed)]
    is_other_task = not re.match(UNFAITHFUL_TASKS, flags.env_id)
    is_finger = flags.env_id.startswith("Finger")
    fault = "its contacts are 64 times softer" if is_finger else "it ignores its seed"
    require(
        version >= [1, 2, 7] or flags.resume or flags.watch or is_other_task,
        f"{flags.env_id} in envpool {installed} is not the original task: {fault}. "
        "envpool 1.2.7 has the real one, and needs Python 3.12 or later.",
    )


def require_players(env_id: str, players: int) -> None:
    """Refuse a turn-based game unless this file defines `Games`, and any other task if it does."""
    if "Games" in globals():
        require(players > 1, f"{env_id} is not a turn-based game, as TicTacToe-v1 is. Use ppo.py.")
    else:
        require(players == 1, f"{env_id} is a game for {players} players. Use ppo_selfplay.py.")


class EnvPool:
    """envpool's C++ simulators, which run on CPU threads, as a `Simulator`."""

    frames = devices = 1
    has_goals = False
    grid_shape = mask_source = None
    actor_inputs = slice(None)
    episode_keys = ("return", "length")  # what is logged of a report
    steps_per_call = 20  # in an evaluation

    def __init__(self, flags: Flags, seed: int) -> None:
        self.flags = flags
        envpool = import_envpool(flags.env_id)
        specs = envpool.registration.registry.specs
        if flags.env_id not in specs:
            nearest = ", ".join(difflib.get_close_matches(flags.env_id, specs, cutoff=0))
            raise UsageError(f"envpool has no {flags.env_id}. Nearest: {nearest}. {INSTALL_JITRL}")
        self.family = specs[flags.env_id][0].split(".")[1:]  # such as ["mujoco", "dmc"]

        threads = min(count_cores(), flags.num_envs)
        options = dict(num_envs=flags.num_envs, seed=seed, num_threads=threads)
        options |= flags.env_kwargs
        if flags.train_max_episode_steps:
            options["max_episode_steps"] = flags.train_max_episode_steps
        try:
            is_settable = not {"num_envs", "seed", "batch_size"} & flags.env_kwargs.keys()
            require(is_settable, "Leave batch_size, num_envs and seed out of --env-kwargs")
            require("AutoReset" not in flags.env_id, "Drop -AutoReset from the id")
            self.envs = envpool.make_gymnasium(flags.env_id, **options)
            self.players = self.envs.config["max_num_players"]
            takes_turns = self.family == ["pgx"]
            require(self.players == 1 or takes_turns, "Its several agents act at the same time")
        except Exception as error:
            raise UsageError(f"Cannot make {flags.env_id} on envpool. {error}.") from error
        require_players(flags.env_id, self.players)
        if self.players == 1:  # envpool offers its games only to Python.
            with jax.enable_x64(True):  # envpool copies float64 into whatever buffer it is handed.
                self.handle, _, _, self.xla_step = self.envs.xla()
        self.compiled_evaluation: Callable | None = None
        self.action_space = self.envs.action_space
        limit = self.envs.config["max_episode_steps"]
        self.episode_limit = None if limit == 2**31 - 1 else limit
        if not self.missing_feature():
            self.read_spaces()

    def read_spaces(self) -> None:
        self.observation_space = seen = self.envs.observation_space
        self.has_images = seen.dtype == np.uint8 and len(seen.shape) == 3
        self.observation_shape: Any = (spaces.flatdim(seen),)
        if self.has_images:
            self.channel_axis = int(np.argmin(seen.shape))
            self.observation_shape = np.moveaxis(seen.low, self.channel_axis, -1).shape
        self.image_shapes = [self.observation_shape] if self.has_images else []
        self.actor_images = [0] if self.has_images else []
        self.layout = {}
        start = 0
        for key, part in sorted(getattr(seen, "spaces", {}).items()):
            end = start + spaces.flatdim(part)
            self.layout[key] = slice(start, end)
            start = end

        actions = self.action_space
        self.action_size = math.prod(actions.shape)
        self.action_choices = np.array([actions.n]) if hasattr(actions, "n") else None
        self.continuous_size = self.action_size if self.action_choices is None else 0
        self.bounded = np.ones(self.action_size, bool)

    def missing_feature(self) -> str | None:
        """Name what this task has that only a plug-in gets right, if there is anything."""
        names = " ".join(self.envs.spec.state_array_spec)
        features = {
            "an action mask": "action_mask" in names,
            "goals": "desired_goal" in names or "is_success" in names,
            "info values to read": globals().get("INFO_KEYS"),
            "a camera": self.envs.config.get("from_pixels"),
            "irregular spaces or episodes": self.family[-1] not in PLAIN_FAMILIES,
        }
        return next((feature for feature, is_there in features.items() if is_there), None)

    def describe(self) -> str:
        seen = " x ".join(map(str, self.observation_shape))
        seen = f"an image of {seen} through the CNN" if self.has_images else f"a vector of {seen}"
        limit = self.episode_limit
        ending = f"an episode limit of {limit}" if limit else "no episode limit"
        actions = " ".join(str(self.action_space).split())
        return f"{seen}, actions in {actions:.100}, {ending}"

    def encode(self, observation: Any) -> Any:
        """Turn a batch of envpool's observations into the networks' inputs."""
        if self.has_images:
            return jnp.moveaxis(observation, 1 + self.channel_axis, -1)
        if isinstance(self.observation_space, spaces.Discrete):
            return jax.nn.one_hot(observation.ravel(), self.observation_shape[0])
        parts = jax.tree.leaves(observation)  # A Dict's come in the order of its sorted keys.
        vectors = [part.reshape(len(part), -1) for part in parts]
        return jnp.hstack(vectors, dtype="float32")

    def decode(self, action: Array) -> Array:
        """Turn indices, or numbers from -1 to 1, into a batch of envpool's actions."""
        if self.action_choices is not None:
            return jnp.clip(action[:, 0], 0, self.action_choices[0] - 1)
        low = self.action_space.low
        high = self.action_space.high
        centre = (high + low) / 2
        radius = (high - low) / 2
        return jnp.clip(centre + radius * action, low, high)

    def split(self, observation: Any) -> Senses:
        if isinstance(observation, Senses):
            return observation
        if not self.has_images:
            return Senses(observation, images=())
        no_vector = np.zeros((*observation.shape[:-3], 0), "float32")
        return Senses(no_vector, images=(observation,))

    def zeros(self, batch: tuple[int, ...]) -> np.ndarray:
        dtype = "uint8" if self.has_images else "float32"
        return np.zeros(batch + self.observation_shape, dtype)

    def newest_frame(self, observation: Any) -> Any:
        return observation

    def mean_over_devices(self, tree: Any, weight: Any = 1.0) -> Any:
        return tree

    def max_over_devices(self, value: Array) -> Array:
        return value

    def reset(self, seed: int | None = None) -> EnvState:
        """Start new episodes. envpool took its seed when it was made."""
        observation, _ = self.envs.reset()
        observation = jax.jit(self.encode)(observation)
        zeros: Any = np.zeros(self.flags.num_envs, "float32")
        never = zeros.astype(bool)
        report = {"return": zeros, "length": zeros}
        first = TimeStep(observation, zeros, never, never, never, never, report, info={})
        return EnvState((self.handle, zeros), first)

    def step_active(self, handle: Array, action: Array, active: Array | None) -> tuple:
        """Step all environments, or only some. XLA cannot leave one out, so then Python does."""
        dtype = self.action_space.dtype if self.action_space.dtype.kind == "f" else "int32"

        def to_32_bits(array: Array) -> Array:
            return array.astype(array.dtype.name.replace("64", "32"))

        def step_all() -> tuple:
            with jax.enable_x64(True):
                result = self.xla_step(handle, action.astype(dtype))
                return jax.tree.map(to_32_bits, result)

        def on_host(handle: Array, action: Array, active: Array) -> tuple:
            result = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes[1])
            ids = np.flatnonzero(active).astype("int32")
            if ids.size:
                rows = self.envs.step(np.asarray(action, dtype)[ids], ids)
                arrays = jax.tree.leaves(result)
                for array, part in zip(arrays, jax.tree.leaves(rows), strict=True):
                    array[ids] = part
            return handle, result

        if active is None:
            return step_all()
        shapes = jax.eval_shape(step_all)
        step_some = partial(io_callback, on_host, shapes, handle, action, active)
        return jax.lax.cond(active.all(), step_all, step_some)

    def step_once(self, handle: Array, action: Array, active: Array | None) -> tuple[Any, TimeStep]:
        handle, result = self.step_active(handle, self.decode(action), active)
        observation, reward, terminated, truncated, info = result
        is_atari = self.family == ["atari"]  # It reports whole games, with unclipped scores.
        return handle, TimeStep(
            observation=self.encode(observation),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            valid=jnp.ones_like(terminated),
            game_over=truncated | (info["terminated"] > 0 if is_atari else terminated),
            report={"return": info["reward"] if is_atari else reward},
            info={},
        )

    def step(self, state: EnvState, action: Array) -> EnvState:
        (handle, remainder), last = state
        action = jnp.nan_to_num(action)  # A NaN can hang a simulator. The learner still shows it.
        valid = ~last.done  # envpool spends the step after an episode's end on its reset.

        def repeat(_: int, carry: tuple[Array, TimeStep]) -> tuple[Array, TimeStep]:
            handle, before = carry
            active = valid & ~before.done
            handle, step = self.step_once(handle, action, active)
            report = {"return": before.report["return"] + step.report["return"]}
            step = step._replace(reward=before.reward + step.reward, report=report)
            return handle, select(active, step, before)

        handle, step = self.step_once(handle, action, None)
        if self.flags.action_repeat > 1:
            handle, step = jax.lax.fori_loop(1, self.flags.action_repeat, repeat, (handle, step))

        total = jnp.where(last.game_over, 0, last.report["return"])
        length = jnp.where(last.game_over, 0, last.report["length"])
        remainder = jnp.where(last.game_over, 0, remainder)
        gain = jnp.where(valid, step.report["return"], 0)
        total, remainder = kahan_add(total, remainder, gain)
        step = step._replace(
            reward=jnp.where(valid, step.reward, 0),
            terminated=step.terminated & valid,
            truncated=step.truncated & valid,
            valid=valid,
            game_over=step.game_over & valid,
            report={"return": total, "length": length + valid},
        )
        return EnvState((handle, remainder), step)

    def inspect(self, steps: TimeStep, before: TimeStep | None = None) -> dict[str, Array]:
        """Reduce a rollout, on the device, to the few numbers that `check` needs."""
        return {
            "observation": abs(self.split(steps.observation).vector).sum(),
            "reward": abs(steps.reward).sum(),
        }

    def check(self, findings: dict[str, Any], when: str) -> None:
        for name, size in findings.items():
            if not size < 1e19:  # float32 cannot square more.
                raise RunError(f"{self.flags.env_id} gave a huge or non-finite {name} {when}.")

    def average_episodes(self, reports: dict[str, np.ndarray]) -> Metrics:
        return {key: reports[key].mean() for key in self.episode_keys}

    def compile_evaluation(self, play: Callable) -> Callable:
        self.compiled_evaluation = self.compiled_evaluation or jit(play)
        return self.compiled_evaluation

    def close(self) -> None:
        self.envs.close()


def count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def make_source(flags: Flags, seed: int) -> Any:
    require(not flags.env_kwargs.get("from_pixels"), f"The task has a camera. {INSTALL_JITRL}")
    env = EnvPool(flags, seed)
    if env.players > 1:
        return globals()["Games"](env)
    feature = env.missing_feature()
    require(not feature, f"{flags.env_id} has {feature}. {INSTALL_JITRL}")
    return env


def make_env(flags: Flags, seed: int) -> Any:
    source = seams().make_source(flags, seed)
    return seams().wrap_env(source)


# ---- Evaluation ----------------------------------------------------------------------------------


def make_evaluation_env(flags: Flags, run: Run | None = None) -> Any:
    num_envs = min(flags.eval_num_envs, flags.eval_episodes)
    flags = dataclasses.replace(flags, num_envs=num_envs, train_max_episode_steps=None)
    env = make_env(flags, derive_seed(flags.seed, 0))
    return globals()["Match"](env) if env.players > 1 else env


def longest_episode(flags: Flags, env: Any, seconds_per_step: float = 0.0) -> int:
    """Bound an evaluation episode: to one of training's, if it has no limit and is slow to play."""
    rounds = math.ceil(flags.eval_episodes / env.flags.num_envs)
    is_quick = rounds * 100_000 * seconds_per_step < 120
    if flags.eval_max_episode_steps or env.episode_limit or is_quick:
        return flags.eval_max_episode_steps or 100_000
    steps = flags.total_timesteps or 1000 * (flags.time_budget or 0)
    return int(np.clip(steps // flags.num_envs, 2000, 100_000))


def fresh_memory(flags: Flags, env: Any, size: int) -> Any:
    if "act_with_memory" not in globals():
        return None
    return globals()["init_memory"](flags, env, size)


def policy_step(flags: Flags, env: Any, agent: Any, memory: Any, *inputs: Any, **mask: Any) -> Any:
    """Call the file's policy on an observation and any key. Return actions and the next memory."""
    if memory is None:
        return globals()["act"](flags, env, agent, *inputs, **mask), None
    return globals()["act_with_memory"](flags, env, agent, memory, *inputs, **mask)


def play_steps(env: Any, agent: Any, state: EnvState, memory: Any, seeds: Array) -> tuple:
    """Take one step for each seed, which serves only sampled actions."""
    flags = env.flags

    def step(carry: tuple[EnvState, Any], seed: Array) -> tuple[Any, TimeStep]:
        state, memory = carry
        last = state.last
        fresh = fresh_memory(flags, env, flags.num_envs)
        memory = select(last.valid, memory, fresh)
        key = [jax.random.PRNGKey(seed)] if flags.eval_sample else []
        mask = {} if last.action_mask is None else {"action_mask": last.action_mask}
        action, memory = policy_step(flags, env, agent, memory, last.observation, *key, **mask)
        state = env.step(state, action)
        return (state, memory), state.last

    (state, memory), steps = jax.lax.scan(step, (state, memory), seeds)
    return state, memory, (steps.game_over, steps.report, env.inspect(steps))


def play_episodes(flags: Flags, agent: Any, env: Any) -> list[Metrics]:
    """Play an evaluation, and return each episode's report, or none if a signal arrives."""
    agent = jax.device_put(jax.device_get(agent))  # onto one device
    play = env.compile_evaluation(partial(play_steps, env))
    # Each environment plays a fixed share of the episodes, or short ones would be favoured.
    players = np.arange(flags.eval_episodes) % env.flags.num_envs
    remaining = np.bincount(players)
    is_playing = np.zeros(len(remaining), bool)
    random = np.random.default_rng(flags.seed)
    episodes: list[Metrics] = []
    longest = longest_episode(flags, env)
    times: list[float] = []  # of the calls that take the first 1,000 steps
    next_message = time.monotonic() + 10
    while remaining.any():
        if STOP.requested:
            return []
        if not is_playing.any():  # An environment whose episode was cut waits for this reset.
            state = env.reset(derive_seed(flags.seed, 0) + len(episodes))
            memory = fresh_memory(env.flags, env, len(remaining))
            is_playing = remaining > 0
        seeds = random.integers(2**31, size=env.steps_per_call)
        state, memory, played = play(agent, state, memory, seeds)
        game_over, report, findings = jax.device_get(played)
        env.check(findings, "during evaluation")
        if len(times) * env.steps_per_call < 1000:
            times.append(time.monotonic())
            longest = longest_episode(flags, env, (times[-1] - times[0]) / 1000)
        is_too_long = report["length"] >= longest
        for now, index in np.argwhere(game_over | is_too_long):
            if is_playing[index]:
                episode = {key: float(values[now, index]) for key, values in report.items()}
                episodes.append(episode | {"is_cut": not game_over[now, index]})
                remaining[index] -= 1
                is_playing[index] = game_over[now, index] and remaining[index] > 0
        if time.monotonic() > next_message:
            next_message = time.monotonic() + 10
            bound = f"each of at most {longest:,} steps (--eval-max-episode-steps)"
            log(f"evaluating: {len(episodes)} of {flags.eval_episodes} episodes, {bound}")
    return episodes


def evaluate(flags: Flags, agent: Any, env: Any, step: int = 0) -> tuple[list[float], Metrics]:
    """Return each episode's return, and the metrics. Both are empty if a signal arrives."""
    episodes = play_episodes(flags, agent, env)
    returns = [episode["return"] for episode in episodes]
    return returns, score_episodes(env, episodes, step) if episodes else {}


def untrained_returns(flags: Flags, agent: Any, env: Any, trained_length: float) -> list[float]:
    """Play one episode in each environment. An untrained policy may never end it, so cut it."""
    longest = min(longest_episode(flags, env), max(2000, round(2 * trained_length)))
    count = env.flags.num_envs
    flags = dataclasses.replace(flags, eval_episodes=count, eval_max_episode_steps=longest)
    episodes = play_episodes(flags, agent, env)
    return [episode["return"] for episode in episodes]


def is_clearly_better(returns: list[float], others: list[float]) -> bool:
    """Tell whether one mean is above another by over two standard errors."""
    variance = np.var(returns) / len(returns) + np.var(others) / len(others)
    return bool(np.mean(returns) - np.mean(others) > 2 * math.sqrt(variance))


def score_episodes(env: Any, episodes: list[Metrics], step: int) -> Metrics:
    """Print the mean return of an evaluation's episodes, and compute all their metrics."""
    reports = {}
    for key in episodes[0]:
        reports[key] = np.array([episode[key] for episode in episodes])
    returns = reports["return"]
    metrics = env.average_episodes(reports)
    metrics["return_std"] = returns.std()
    tenth = math.ceil(len(returns) / 10)
    metrics["return_worst_tenth"] = np.sort(returns)[:tenth].mean()
    line = f"return {returns.mean():.1f} ± {returns.std():.1f} over {len(returns)} episodes"
    cut = int(reports["is_cut"].sum())
    if cut:
        metrics["cut_episodes"] = cut
        metrics["cut_at_length"] = longest = int(reports["length"].max())
        line += f", {cut} of them cut at --eval-max-episode-steps {longest}"
    log(f"step {step:,}: {line}")
    return {f"eval/{name}": value for name, value in metrics.items()}


def watch(flags: Flags) -> None:
    """Evaluate a stored run, and print the result as JSON."""
    folder = Path(str(flags.watch)).absolute()  # An environment may change the working folder.
    with contextlib.closing(seams().make_evaluation_env(flags)) as env:
        agent, counters = load_agent(folder, flags, env)
        log(f"{ALGORITHM} on {env.flags.env_id} ({env.flags.env_backend}): {env.describe()}")
        returns, metrics = evaluate(flags, agent, env, counters.step)
    if returns:
        result = {"step": counters.step, "env_backend": env.flags.env_backend}
        scores = {"eval_return_mean": metrics["eval/return"], "eval_returns": returns}
        log(json.dumps(result | scores | metrics))


# ---- Stored settings and checkpoints -------------------------------------------------------------

FORMAT = 1  # of the run folder


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that it has its old content or all of the new, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(content, allow_nan=False, indent=2).encode())


def read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}


def read_flags(folder: Path, is_resumed: bool = False, any_algorithm: bool = False) -> Flags:
    """Read a run's settings. Unless it is resumed, those that only its own file has are dropped."""
    config = read_json(folder / "config.json")
    has_settings = isinstance(config.get("settings"), dict)
    is_sound = has_settings and {"algorithm", "format"} <= config.keys()
    require(is_sound, f"{folder} holds no run: its config.json is missing or damaged.")
    is_ours = any_algorithm or config["algorithm"] == ALGORITHM
    require(is_ours, f"Use {config['algorithm']}.py for {folder}.")
    require(config["format"] == FORMAT, f"{folder} has a newer format. Upgrade this file.")
    stored = LEGACY | seams().read_settings(folder, config) | {"resume": None}
    known = vars(seams().Flags()).keys() & stored.keys()
    needed = config.get("own_settings", []) if is_resumed else []
    unknown = sorted(set(needed) - known)
    require(not unknown, f"{folder} has the settings {unknown}. {OTHER_FILE}, {folder}/script.py.")
    settings = {name: as_stored(stored[name]) for name in known}
    return seams().Flags(**settings)


@dataclasses.dataclass
class Counters:
    """The host's part of a checkpoint. Python's integers do not overflow."""

    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None  # only in the best checkpoint
    has_updated: bool = True  # False from the start of a run to its first update
    env_state: Any = None  # JSON that a plug-in saves of the environment


def without_replay(learner: Any) -> dict[str, Any]:
    fields = learner._asdict()
    fields.pop("replay", None)
    return fields


def arrays_by_path(tree: dict[str, Any]) -> dict[str, Any]:
    name_of = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name_of(path): array for path, array in jax.tree.leaves_with_path(tree)}


def list_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"checkpoints/step_{'[0-9]' * 15}.npz"), reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step_"))


def write_checkpoint(path: Path, tree: dict[str, Any], counters: Counters) -> None:
    progress = json.dumps(vars(counters))
    with atomic_file(path) as file:
        np.savez(file, progress=progress, **arrays_by_path(tree))


def read_checkpoint(path: Path) -> tuple[dict[str, Any], Counters] | None:
    """Read all arrays but a replay buffer's, and the counters. Return None if it is damaged."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            require(not archive.zip.testzip(), "a checksum differs")
            names = [name for name in archive if name.split("/")[0] != "replay"]
            arrays = {name: archive[name] for name in names}
        progress = json.loads(str(arrays.pop("progress")))
        return arrays, Counters(**progress)
    except Exception as error:  # A damaged archive raises errors of many kinds.
        log(f"warning: {path.resolve()} is damaged or missing ({error}).", sys.stderr)
        return None


def probe_actions(flags: Flags, env: Any, agent: Any, observations: Any) -> Array:
    """Act on a checkpoint's sample. A policy with memory sees it in order, as one episode."""

    def step(memory: Any, observation: Any) -> tuple[Any, Array]:
        batch = jax.tree.map(lambda array: array[None], observation)
        actions, memory = policy_step(flags, env, agent, memory, batch)
        return memory, actions[0]

    with jax.default_matmul_precision("highest"):
        memory = fresh_memory(flags, env, 1)
        if memory is not None:
            return jax.lax.scan(step, memory, observations)[1]
        return policy_step(flags, env, agent, None, observations)[0]


def read_first_sound(folder: Path, paths: list[Path], env: Any) -> tuple[dict[str, Any], Counters]:
    checkpoints = map(read_checkpoint, paths)
    checkpoint: Any = next(filter(None, checkpoints), None)
    require(checkpoint, f"{folder} has no intact checkpoint. Restore one, or delete the run.")
    arrays, counters = checkpoint
    return seams().on_load(folder, arrays, counters, env), counters


def fill_tree(template: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    leaves = [jnp.array(arrays[name]) for name in arrays_by_path(template)]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def acts_as_in_training(folder: Path, arrays: dict[str, Any], env: Any, agent: Any) -> bool:
    """Repeat a checkpoint's probe. Rounding moves a number a little, and can tip a rare choice."""
    expected = arrays.get("probe/actions")
    if expected is None:
        return True
    (observations,) = fill_tree({"probe/observations": env.zeros(())}, arrays).values()
    flags = read_flags(folder, any_algorithm=True)
    probe = jit(partial(probe_actions, flags, env), runs_once=True)
    errors = abs(np.asarray(probe(agent, observations)) - expected)
    tolerance = 2e-4 + 0.005 * abs(expected).max() if env.continuous_size else 0
    return np.mean(errors <= tolerance) > 0.99


def restore(folder: Path, paths: list[Path], env: Any, template: dict, optional: dict) -> Any:
    """Load the first sound checkpoint as a tree like `template`, if it acts as in training."""
    arrays, counters = read_first_sound(folder, paths, env)
    arrays = arrays_by_path(optional) | arrays
    advice = f"{OTHER_FILE}, {folder}/script.py."
    for name, like in arrays_by_path(template).items():
        fits = name in arrays and arrays[name].shape == like.shape
        require(fits, f"{folder} does not fit this network: no {name} of {like.shape}. {advice}")
    restored = fill_tree(template, arrays)
    is_same = acts_as_in_training(folder, arrays, env, restored["agent"])
    require(is_same, f"This file acts differently from the run in {folder}. {advice}")
    return restored, counters


def chosen_checkpoints(folder: Path, flags: Flags) -> list[Path]:
    best = list(folder.glob("checkpoints/best.npz"))
    paths = best if flags.checkpoint == "best" else list_checkpoints(folder)
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Use --resume to train.")
    return paths


def load_agent(folder: Path, flags: Flags, env: Any) -> tuple[Any, Counters]:
    paths = chosen_checkpoints(folder, flags)
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    restored, counters = restore(folder, paths, env, {"agent": template}, optional={})
    return restored["agent"], counters


def load_matching_parts(folder: Path, flags: Flags, env: Any, untrained: Any) -> Any:
    """Load the arrays of a run's agent that have the same name and shape here. Name the rest."""
    arrays, _ = read_first_sound(folder, chosen_checkpoints(folder, flags), env)
    own = arrays_by_path({"agent": untrained})
    stored = {name: arrays[name] for name in arrays if name.split("/")[0] == "agent"}
    matching = [name for name in own if name in stored and stored[name].shape == own[name].shape]
    loaded = {name: stored[name] for name in matching}
    advice = f"{OTHER_FILE}, {folder}/script.py."
    is_most = 2 * optax.tree.size(loaded) > optax.tree.size(stored)
    require(is_most, f"{folder} does not fit this network: most of its weights differ. {advice}")

    agent = fill_tree({"agent": untrained}, own | loaded)["agent"]
    new = ", ".join(sorted(own.keys() - loaded.keys()))
    unused = ", ".join(sorted(stored.keys() - loaded.keys()))
    is_same = acts_as_in_training(folder, arrays, env, agent)
    require(is_same or new, f"This file acts differently from the run in {folder}. {advice}")
    if new:
        effect = "acts as that run did" if is_same else "acts differently from that run"
        log(f"Not loaded from {folder}, and so untrained: {new}. The policy {effect}.")
    if unused:
        log(f"Not loaded from {folder}, since this file has no place for it: {unused}.")
    return agent


def write_rows(file: Any, buffer: Any) -> None:
    """Write an array as .npy without its last rows of zeros, fetching 16 MB of it at a time."""
    if not isinstance(buffer, Array) or buffer.devices() == {jax.devices("cpu")[0]}:
        buffer = np.asarray(buffer)  # That makes no copy, and spares compiling the slices.
    if not buffer.ndim:
        np.save(file, buffer)
        return
    is_filled = buffer.any(axis=tuple(range(1, buffer.ndim)))
    count = int(np.flatnonzero(is_filled).max(initial=0)) + 1
    header = dict(descr=buffer.dtype.str, fortran_order=False, shape=(count, *buffer.shape[1:]))
    np.lib.format.write_array_header_1_0(file, header)
    rows = max(2**24 * len(buffer) // max(buffer.nbytes, 1), 1)
    for start in range(0, count, rows):
        piece = np.asarray(buffer[start : start + rows])
        file.write(piece[: count - start].tobytes())


def write_replay(path: Path, replay: Any, counters: Counters) -> None:
    if hasattr(replay, "logged"):  # A dataset is read from its own file again.
        replay = replay._replace(logged=None)
    arrays = arrays_by_path({"progress": np.array(json.dumps(vars(counters))), "replay": replay})
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, buffer in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_rows(member, buffer)


def load_replay(folder: Path, empty: Any, step: int) -> Any:
    """Refill an empty buffer piece by piece, without a second copy. Return None if it is lost."""
    path = folder / "checkpoints/replay.npz"
    stored = read_checkpoint(path)
    if stored is None:
        log("warning: the replay buffer starts empty.", sys.stderr)
        return None
    _, counters = stored
    if counters.step != step:
        mismatch = f"replay.npz is from step {counters.step}, the checkpoint from {step}"
        log(f"warning: {mismatch}.", sys.stderr)

    @partial(jax.jit, donate_argnums=0)
    def put_rows(buffer: Array, rows: Array, start: int) -> Array:
        whole = jax.lax.dynamic_update_slice_in_dim(jnp.atleast_1d(buffer), rows, start, axis=0)
        return whole.reshape(buffer.shape)

    def refill(name: str, buffer: Array) -> Array:
        if name.startswith("replay/logged/"):
            return buffer
        with np.load(path) as archive, archive.zip.open(f"{name}.npy") as file:
            np.lib.format.read_magic(file)
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
            start = 0
            row_bytes = math.prod(shape[1:]) * buffer.itemsize
            while piece := file.read(256 * row_bytes):
                rows = np.frombuffer(piece, buffer.dtype).reshape(-1, *shape[1:])
                buffer = put_rows(buffer, rows, start).block_until_ready()
                start += len(rows)
        return buffer

    by_name = arrays_by_path({"replay": empty})
    buffers = [refill(name, buffer) for name, buffer in by_name.items()]
    return jax.tree.unflatten(jax.tree.structure(empty), buffers)


def init_training(flags: Flags, env: Any, seed: Array, agent: Any = None) -> Any:
    """Make a learner, around a new agent or a given one."""
    agent_key, learner_key = jax.random.split(jax.random.PRNGKey(seed))
    agent = init_agent(flags, env, agent_key) if agent is None else agent
    return init_learner(flags, env, agent, learner_key)


def compile_init(flags: Flags, env: Any, **options: Any) -> Callable:
    return jit(partial(init_training, flags, env), runs_once=True, **options)


# ---- A run: its logs, its budget and its folder --------------------------------------------------


class Logger:
    """Writes one row of metrics for a step to metrics.jsonl, TensorBoard and W&B."""

    def __init__(self, folder: Path, step: int) -> None:
        """Drop damaged rows, and those of the steps that a resumed run will take again."""
        self.path = folder / "metrics.jsonl"
        self.last_row: Metrics = {}
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        with atomic_file(self.path) as file:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line)
                    if row["step"] <= step:
                        self.last_row = row
                        file.write(f"{json.dumps(row)}\n".encode())
                except (ValueError, LookupError, TypeError, RecursionError):
                    log(f"warning: line {number} of metrics.jsonl is damaged.", sys.stderr)
        self.wandb: Any = None
        with without_module("torch", None):
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import RecordWriter
        self.make_event = Event
        self.events = RecordWriter(str(folder / f"events.out.tfevents.{time.time_ns()}"))
        self.write_event(file_version="brain.Event:2")
        self.write_event(step=step + 1, session_log={"status": "START"})  # hides any later steps

    def start_wandb(self, flags: Flags, run_id: str) -> None:
        """Log online, or else offline. Send no command line, path, host or git remote."""
        import wandb  # This takes a second, so only --track pays for it.

        private: dict[str, Any] = {
            "console": "off",
            "host": "",
            "program": ALGORITHM,
            "disable_git": True,
            "disable_code": True,
            "disable_job_creation": True,
            "x_disable_meta": True,
            "x_disable_stats": True,
            "x_disable_machine_info": True,
            "x_save_requirements": False,
        }
        for mode in (None, "offline"):
            with warn_on_error("W&B"):
                self.wandb = wandb.init(
                    project=flags.wandb_project_name,
                    entity=flags.wandb_entity,
                    group=os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}"),
                    name=f"{Path(flags.exp_name).name}-{flags.env_id}-{flags.seed}",
                    id=run_id,
                    config=seams().shareable(flags) | {"algorithm": ALGORITHM},
                    dir=self.path.parent.resolve(),
                    mode=mode,
                    resume="allow",
                    reinit="create_new",
                    settings=wandb.Settings(init_timeout=10, finish_timeout=300, **private),
                )
                self.wandb.define_metric("*", step_metric="step")
                return

    def write_event(self, **fields: Any) -> None:
        event = self.make_event(wall_time=time.time(), **fields)
        self.events.write(event.SerializeToString())
        self.events._writer.flush()  # The public `flush` would sync the disk at every row.

    def write(self, counters: Counters, metrics: Metrics) -> None:
        """Log the finite metrics. If the step has a row already, they are added to it."""
        finite = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
        row = {"step": counters.step, "time": round(counters.seconds, 3)} | finite
        with self.path.open("ab") as file:
            if self.last_row.get("step") == counters.step:
                last_line = f"{json.dumps(self.last_row)}\n"
                file.truncate(file.tell() - len(last_line))
                row = self.last_row | finite
            file.write(f"{json.dumps(row)}\n".encode())
        self.last_row = row
        values = [{"tag": name, "simple_value": value} for name, value in finite.items()]
        self.write_event(step=counters.step, summary={"value": values})
        if self.wandb:
            with warn_on_error("W&B"):
                self.wandb.log(row)
        seams().on_row(dict(row))

    def medians(self) -> Metrics:
        """Compute each metric's median over the run."""
        columns: dict[str, list[float]] = {}
        for line in self.path.read_bytes().splitlines():
            for name, value in json.loads(line).items():
                columns.setdefault(name, []).append(value)
        return {name: float(np.median(values)) for name, values in columns.items()}

    def close(self, exit_status: int) -> None:
        self.events.close()
        if self.wandb:
            with warn_on_error("W&B"):
                self.wandb.finish(exit_code=exit_status)


@contextlib.contextmanager
def warn_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log(f"warning: {what} failed ({error!r}). The run continues without it.", sys.stderr)


def hash_loaded_modules() -> dict[str, str]:
    """Hash the user's own modules that this program has imported, if it is the main one."""
    hashes = {}
    for name, module in list(sys.modules.items()) if __name__ == "__main__" else []:
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_library = name.partition(".")[0] in {*sys.stdlib_module_names, "jitrl"}
        is_library |= "-packages/" in file or name.startswith("_") or name == "sitecustomize"
        if file.endswith(".py") and not is_library and Path(file).is_file():
            hashes[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12]
    return hashes


def describe_run(flags: Flags, env: Any) -> dict[str, Any]:
    """Make config.json, with all that a report needs to tell two runs apart."""
    versions = {"python": platform.python_version()}
    for name in ("jax", "flax", "optax", "numpy", "envpool", "gymnasium"):
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "settings": vars(flags),
        "own_settings": list(vars(Settings())),
        "env_backend": flags.env_backend,
        "eval_env_backend": flags.env_backend,
        "spaces": f"{env.observation_space} {env.action_space}",
        "needs_jitrl": False,
        "script_sha256": hashlib.sha256(SCRIPT).hexdigest(),
        "sources": hash_loaded_modules(),
        "versions": versions,
        "device": jax.devices()[0].device_kind,
        "cores": count_cores(),
        "devices": 1,
    }
    if flags.init_from and not flags.resume:
        parent = read_json(Path(flags.init_from, "config.json"))
        keys = ("run_id", "algorithm", "settings")
        config["parent"] = {key: parent.get(key) for key in keys}
    return config


class Run(contextlib.ExitStack):
    """The host's side of training: it keeps the budget, checks and logs, evaluates and saves."""

    def __init__(self, flags: Flags, launch_time: float) -> None:
        super().__init__()
        self.flags = flags
        self.launch_time = launch_time
        title = f"{flags.env_id:.80}__{flags.exp_name:.80}__{flags.seed}"
        title = re.sub(r"[^\w.-]", "_", title)
        stamp = time.strftime("%Y%m%d-%H%M%S__") + os.urandom(3).hex()
        self.name = flags.resume or flags.run_dir or f"runs/{title}__{stamp}"
        self.folder = Path(self.name).absolute()
        self.counters = Counters(has_updated=False)
        self.remarks: list[str] = []  # on what makes its score mean less, for a report
        self.start_up = 0.0  # seconds from the launch to the first step, where schedules begin
        self.ended_early = False
        self.has_reached_target = False
        self.evaluation_return: float | None = None  # the latest
        self.summary: Any = None  # of the last iteration
        self.update_metrics: Metrics = {}  # of the last iteration that updated the learner
        self.result: Metrics = {"status": "failed", "failure": None, "eval_returns": []}
        self.result |= dict.fromkeys(["untrained_return", "diagnosis", "reached_target"])

    def lock(self) -> None:
        names = {path.name for path in self.folder.glob("*") if path.suffix != ".partial"}
        is_usable = self.flags.resume or names <= {".lock"}
        require(is_usable, f"{self.name} is not empty. Give --resume or a new folder.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self.enter_context((self.folder / ".lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another process is using {self.name}.") from error
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UsageError(f"Cannot use {self.name} ({error}). Change --run-dir.") from error
        if sys.platform == "linux":  # From now on, the run follows its folder if that is moved.
            descriptor = os.open(self.folder, os.O_RDONLY)
            self.callback(os.close, descriptor)
            self.folder = Path(f"/proc/self/fd/{descriptor}")

    def load_or_init_learner(self, env: Any) -> Any:
        flags = self.flags
        folder = self.folder
        self.env = env
        self.episodes = dict.fromkeys(env.episode_keys, np.zeros(0))  # the last 100
        self.probe = jit(partial(probe_actions, flags, env), runs_once=True)
        seed = derive_seed(flags.seed, 1)
        untrained = agent = None
        if flags.init_from and not list_checkpoints(folder):
            init = jit(partial(init_agent, flags, env), runs_once=True)
            untrained = init(jax.random.PRNGKey(seed))
            agent = load_matching_parts(Path(flags.init_from), flags, env, untrained)
        learner = seams().compile_init(flags, env)(seed, agent)
        self.untrained_agent = jax.tree.map(np.array, learner.agent if agent is None else untrained)
        self.lock()
        paths = list_checkpoints(folder)
        if paths:
            optional = {name: getattr(learner, name) for name in learner._field_defaults}
            fields, self.counters = restore(folder, paths, env, without_replay(learner), optional)
            if "replay" in learner._fields:
                replay = load_replay(folder, learner.replay, self.counters.step)
                fields["replay"] = learner.replay if replay is None else replay
                self.remarks += ["lost its replay buffer"] if replay is None else []
            learner = learner._replace(**fields)
        result = read_json(folder / "result.json")
        has_trained = result.get("status") != "failed" and result.get("env_steps")
        require(paths or not has_trained, f"{folder} has trained, but its checkpoints are gone.")
        self.time_zero = self.launch_time - self.counters.seconds  # Budgets add up over resumes.
        self.first_step = self.counters.step
        self.logged_step = self.counters.step
        self.saved_step = self.counters.step if paths else None
        self.last_tick = time.monotonic()
        return learner

    def fraction_at(self, step: int, seconds: float) -> float:
        """Measure the step budget and the time budget, and return whichever is further spent."""
        fractions = [float(self.ended_early or self.has_reached_target)]
        if self.flags.total_timesteps is not None:
            span = (0, self.flags.total_timesteps)
            fractions.append(np.interp(step, span, (0, 1)))
        if self.flags.time_budget is not None:
            period = (self.start_up, self.flags.time_budget)
            fractions.append(np.interp(seconds, period, (0, 1)))
        return float(max(fractions))

    def fraction_used(self) -> float:
        self.counters.seconds = time.monotonic() - self.time_zero
        return self.fraction_at(self.counters.step, self.counters.seconds)

    def is_finished(self) -> bool:
        result = read_json(self.folder / "result.json")
        ending = (result.get("status"), result.get("env_steps"))
        is_scored = result.get("eval_returns") or not self.flags.eval_episodes
        if not is_scored or ending != ("finished", self.first_step):
            return False
        if self.fraction_used() >= 1:
            log(f"{self.name} is finished. To continue, raise --total-timesteps or --time-budget.")
            return True
        target = self.flags.target_return
        reached = result.get("reached_target")
        if target is not None and reached is not None and target <= reached:
            log(f"{self.name} is finished. To continue, raise --target-return or set it to None.")
            return True
        return False

    def announce(self) -> None:
        flags = self.flags
        log(
            f"{ALGORITHM} on {flags.env_id}, with {flags.num_envs} {flags.env_backend} environments"
            f" and {jax.devices()[0].device_kind}: {self.env.describe()}. Writing to {self.name}"
        )
        if flags.train_max_episode_steps:
            log("Training episodes are shortened, so their returns are not comparable with scores.")
        for notice in getattr(flags, "notices", list)():
            log(notice)

    def write_config(self) -> None:
        """Record what the run is, and what has trained it before."""
        now = describe_run(self.flags, self.env)
        stored = read_json(self.folder / "config.json")
        earlier: dict[str, Any] = now | {"run_id": os.urandom(8).hex()} | stored
        self.config = config = earlier | now
        seams().on_open(self)
        script = earlier["script_sha256"]
        if self.first_step and script != now["script_sha256"]:
            config["earlier_scripts"] = [*config.get("earlier_scripts", []), script]
            for path in self.folder.glob("script.py"):
                path.replace(path.with_name(f"script_{script[:8]}.py"))
        machine = {key: earlier[key] for key in ("versions", "device", "cores", "devices")}
        if self.first_step and not machine.items() <= config.items():
            config["earlier_machines"] = [*config.get("earlier_machines", []), machine]
        is_edited = earlier["sources"] | now["sources"] != now["sources"] | earlier["sources"]
        if self.first_step and is_edited:
            config["earlier_sources"] = [*config.get("earlier_sources", []), earlier["sources"]]
        for name in getattr(self.flags, "may_turn_off", list)():
            if self.first_step and earlier["settings"].get(name) and not getattr(self.flags, name):
                self.remarks.append(f"had {as_flag(name)} turned off on a resume")
        config["remarks"] = sorted({*config.get("remarks", []), *self.remarks})
        write_json(self.folder / "config.json", config)
        write_json(self.folder / "config.backup", config)  # Without it, no checkpoint opens.
        with atomic_file(self.folder / "script.py") as file:
            file.write(SCRIPT)

    def start(self) -> None:
        """Open the logs, once all is compiled and the first step is next."""
        flags = self.flags
        self.counters.compile_seconds += time.monotonic() - self.last_tick
        self.write_config()
        (self.folder / "result.json").unlink(missing_ok=True)
        for path in list_checkpoints(self.folder):
            if step_of(path) > self.counters.step:
                path.rename(path.with_suffix(".damaged"))
        self.logger = Logger(self.folder, self.counters.step)
        self.push(self.write_result)
        if flags.track:
            self.logger.start_wandb(flags, self.config["run_id"])
        if __name__ == "__main__":
            gc.freeze()
            gc.set_threshold(700)  # Python's own, so that an environment's garbage is collected
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None)
        self.last_tick = time.monotonic()
        self.last_row_time = self.last_tick
        self.last_save = self.last_tick
        self.next_message = self.last_tick
        self.start_up = self.last_tick - self.launch_time

    def check(self, learner: Any, summary: Summary, step: int) -> None:
        when = f"between steps {step} and {step + int(summary.steps)}"
        self.env.check(summary.findings, when)
        if not summary.is_finite:
            self.result["failure"] = "Diverged"
            arrays = arrays_by_path(without_replay(learner))
            names = (name for name, array in arrays.items() if not np.isfinite(array).all())
            has_rate = hasattr(self.flags, "learning_rate")
            advice = " In a new run, try a lower --learning-rate." if has_rate else ""
            raise RunError(f"{next(names, 'It')} diverged {when}.{advice}")

    def record(self, learner: Any, summary: Summary) -> None:
        summary = jax.device_get(summary)
        self.check(learner, summary, self.counters.step)
        self.count(summary, end_time=time.monotonic())

    def count(self, summary: Summary, end_time: float) -> None:
        """Count a sound iteration, and log it if a row is due."""
        counters = self.counters
        self.summary = summary
        self.pace = end_time - self.last_tick
        self.last_tick += self.pace
        counters.step += int(summary.steps)
        counters.seconds = self.last_tick - self.time_zero
        for key, values in self.episodes.items():
            ended = summary.report[key][summary.game_over]
            self.episodes[key] = np.append(values, ended)[-100:]
        progress = self.fraction_at(counters.step, counters.seconds)
        if summary.metrics.pop("updated", True):
            self.update_metrics = summary.metrics | {"train/budget_spent": progress}
            counters.has_updated = True
        if self.has_just_passed(self.flags.log_every_steps):
            self.log_training()
        if progress >= 1 or self.last_tick > self.next_message:
            self.show_progress(progress)

    def has_just_passed(self, interval: int) -> bool:
        return interval > 0 and self.counters.step % interval < int(self.summary.steps)

    def log_training(self) -> None:
        steps = self.counters.step - self.logged_step
        row: Metrics = {"window": len(self.episodes["return"])}
        if row["window"]:
            row |= self.env.average_episodes(self.episodes)
            row |= {f"episode_{key}": row.pop(key) for key in ("return", "length")}
        row["steps_per_second"] = steps / (self.last_tick - self.last_row_time)
        row["mean_reward"] = self.summary.mean_reward
        if self.flags.train_max_episode_steps:
            row["max_episode_steps"] = self.flags.train_max_episode_steps
        row = {f"train/{name}": value for name, value in row.items()}
        for name in self.update_metrics:
            is_taken = name in {*row, "step", "time"} or name.startswith("eval/return")
            require(not is_taken, f"Two metrics are named {name}. Rename one.")
        self.logged_step = self.counters.step
        self.last_row_time = self.last_tick
        self.logger.write(self.counters, self.update_metrics | row)

    def show_progress(self, progress: float) -> None:
        """Update the bar in a terminal, or else print a line now and then."""
        self.next_message = time.monotonic() + (10 if self.bar.disable else 0.2)
        step = self.counters.step
        steps = int(self.summary.steps)
        gain = self.fraction_at(step + steps, self.counters.seconds + self.pace) - progress
        iterations_left = (1 - progress) / (gain or 1)
        left = tqdm.format_interval(self.pace * iterations_left)
        returns = self.episodes["return"][-max(self.flags.num_envs, 10) :]
        score = f"return {returns.mean():.1f}" if returns.size else "no episode yet"
        if returns.size and self.flags.train_max_episode_steps:
            score += f" in episodes cut at {self.flags.train_max_episode_steps} steps"
        if self.evaluation_return is not None:
            score += f"  evaluation {self.evaluation_return:.1f}"
        text = f"step {step:,}  {steps / self.pace:,.0f} steps/s  {score}  {left} left"
        if self.bar.disable:
            log(f"{progress:4.0%}  {text}")
        else:
            self.bar.n = progress
            self.bar.set_description_str(text)

    def is_evaluation_due(self) -> bool:
        is_due = self.flags.eval_episodes > 0 and self.has_just_passed(self.flags.eval_every_steps)
        return is_due and not STOP.requested and self.fraction_used() < 1

    def best_checkpoint(self) -> Counters | None:
        stored = map(read_checkpoint, self.folder.glob("checkpoints/best.npz"))
        return next((counters for _, counters in filter(None, stored)), None)

    def record_evaluation(self, learner: Any, metrics: Metrics) -> None:
        """Log a score, and keep a checkpoint if it is the best so far."""
        self.evaluation_return = score = metrics["eval/return"]
        if not self.has_reached_target:  # Otherwise the row has this from the last evaluation.
            metrics = metrics | {"train/eval_seconds": self.counters.eval_seconds}
        self.logger.write(self.counters, metrics)
        best = self.best_checkpoint()
        if not best or best.eval_return is None or score > best.eval_return:
            self.write_learner("best", learner, score)

    @contextlib.contextmanager
    def evaluating(self, flags: Flags) -> Iterator[Any]:
        """Open the evaluation environment, and count the time until it is closed."""
        started = time.monotonic()
        with contextlib.closing(seams().make_evaluation_env(flags, self)) as env:
            yield env
        self.counters.eval_seconds += time.monotonic() - started
        self.leave_out(time.monotonic() - started)

    def evaluate(self, learner: Any) -> None:
        """Score the agent during training, and end that if it has reached --target-return."""
        target = self.flags.target_return
        with self.evaluating(self.flags) as env:
            returns, metrics = evaluate(self.flags, learner.agent, env, self.counters.step)
            is_reached = bool(returns) and target is not None and metrics["eval/return"] >= target
            if is_reached:
                metrics["eval/return_at_target"] = metrics["eval/return"]
                log(f"That reaches the target of {target:g}. The final score uses new episodes.")
            if returns:
                self.record_evaluation(learner, metrics)
            self.has_reached_target = is_reached

    def score(self, learner: Any) -> None:
        """Score the final agent, and compare it with the untrained one."""
        flags = self.flags
        if self.has_reached_target:  # The episodes that stopped the run may have been lucky.
            flags = dataclasses.replace(flags, seed=derive_seed(flags.seed, 3))
            self.result["reached_target"] = flags.target_return
        untrained: list[float] = []
        with self.evaluating(flags) as env:
            returns, metrics = evaluate(flags, learner.agent, env, self.counters.step)
            self.result["eval_returns"] = returns
            self.result["eval_cut_episodes"] = metrics.get("eval/cut_episodes", 0)
            self.result["eval_cut_at_length"] = metrics.get("eval/cut_at_length")
            if returns:
                self.record_evaluation(learner, metrics)
                with warn_on_error("Scoring the untrained policy"):
                    length = metrics["eval/length"]
                    untrained = untrained_returns(flags, self.untrained_agent, env, length)
        if untrained and (best := self.best_checkpoint()):
            self.result["untrained_return"] = before = float(np.mean(untrained))
            log(
                f"The untrained policy scored {before:.1f}. The best checkpoint scored "
                f"{best.eval_return:.1f}, at step {best.step:,}."
            )
            if self.counters.step >= 1000:  # Less is a smoke test.
                self.diagnose(has_improved=is_clearly_better(returns, untrained))

    def diagnose(self, has_improved: bool) -> None:
        """Say in one line what seems to have gone wrong, if anything has, and what to try."""
        cause = seams().find_task_fault(self, has_improved)
        if not cause and "diagnose" in globals():
            cause = globals()["diagnose"](self.flags, self.logger.medians())
        if not has_improved:
            cause = cause or "Train for longer, and check that good actions earn more reward."
            cause = f"The final policy is not clearly better than the untrained one. {cause}"
        if cause:
            self.result["diagnosis"] = cause
            log(cause)

    def leave_out(self, seconds: float) -> None:
        """Keep time that no iteration took out of the rate of steps. It stays in the budget."""
        self.last_tick += seconds
        self.last_row_time += seconds

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() >= self.last_save + self.flags.checkpoint_every_seconds

    def write_learner(self, name: str, learner: Any, score: float | None = None) -> None:
        """Write a checkpoint with a probe, which shows whether a file plays the same policy."""
        tree = jax.device_get(without_replay(learner))
        ones = jax.tree.map(np.ones_like, self.env.zeros((1,)))
        seen = self.summary.observations if self.summary else ones
        actions = self.probe(tree["agent"], seen)
        tree["probe"] = {"observations": seen, "actions": actions}
        counters = dataclasses.replace(self.counters, eval_return=score)
        write_checkpoint(self.folder / f"checkpoints/{name}.npz", tree, counters)

    def save(self, learner: Any) -> None:
        if self.counters.step != self.saved_step:
            seams().on_save(self)
            self.write_learner(f"step_{self.counters.step:015d}", learner)
            if getattr(learner, "replay", None) is not None:
                write_replay(self.folder / "checkpoints/replay.npz", learner.replay, self.counters)
            for path in list_checkpoints(self.folder)[self.flags.keep_checkpoints :]:
                path.unlink()
        self.saved_step = self.counters.step
        self.last_save = time.monotonic()

    def finish(self, learner: Any) -> None:
        """Save after the last step, and score the final agent unless a signal has arrived."""
        self.bar.close()
        step = self.counters.step
        if step > self.logged_step:
            self.log_training()
        has_stopped_early = self.ended_early or self.has_reached_target
        is_spent = self.fraction_used() >= 1 and not has_stopped_early
        was_to_train = self.flags.total_timesteps != 0
        is_untrained = is_spent and was_to_train and not self.counters.has_updated
        if step or not is_untrained:
            self.save(learner)
        if is_untrained:
            self.result["failure"] = "NothingLearned"
            budget = "--total-timesteps" if self.fraction_at(step, -1) >= 1 else "--time-budget"
            raise RunError(f"The budget was over before the first update. Raise {budget}.")
        if self.flags.eval_episodes and not STOP.requested:
            self.score(learner)
        if self.result["eval_returns"] or not STOP.requested:
            self.result["status"] = "finished"
            STOP.exit_status = 0  # A signal that came this late has stopped nothing.
        else:
            self.result["status"] = "interrupted"
            log(f"Saved at step {step:,}. Continue with --resume {shlex.quote(self.name)}")

    def write_result(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        """Say how the run has ended, whichever way that was."""
        self.bar.close()
        seams().on_close(self, error)
        returns = self.result["eval_returns"]
        best = self.best_checkpoint()
        result = self.result | {
            "best_step": best and best.step,
            "best_return": best and best.eval_return,
            "failure": self.result["failure"] or (type(error).__name__ if error else None),
            "eval_return_mean": float(np.mean(returns)) if returns else None,
            "env_steps": self.counters.step,
            "wall_seconds": time.monotonic() - self.time_zero,
            "compile_seconds": self.counters.compile_seconds,
            "eval_seconds": self.counters.eval_seconds,
        }
        write_json(self.folder / "result.json", result)
        self.logger.close(1 if error else STOP.exit_status)


# ---- Plug-ins, and the command -------------------------------------------------------------------


class Seams:
    """The places where jitrl plugs in, as this file fills them when it is alone."""

    Flags = Flags
    resolve_flags = staticmethod(resolve_flags)
    make_source = staticmethod(make_source)
    make_training_env = staticmethod(make_env)
    make_evaluation_env = staticmethod(make_evaluation_env)
    compile_init = staticmethod(compile_init)
    compile_iteration = staticmethod(compile_iteration)
    running = contextlib.nullcontext

    def wrap_env(self, env: Any) -> Any:
        return env

    def read_settings(self, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
        require(config.get("needs_jitrl") is False, f"Install jitrl to open {folder}.")
        return config["settings"]

    def on_load(self, folder: Path, arrays: dict, counters: Counters, env: Any) -> dict:
        trained_on = read_json(folder / "config.json")["spaces"]
        is_same = trained_on == f"{env.observation_space} {env.action_space}"
        require(is_same, f"{folder} does not fit this task: it learned on {trained_on}.")
        return arrays

    def shareable(self, flags: Any) -> dict[str, Any]:
        """Choose the settings that W&B gets. Any text but the id may hold a path or a secret."""
        shared = {"env_id": flags.env_id}
        for name, value in vars(flags).items():
            if np.array(value).dtype.kind in "bif":  # Booleans, integers and floats
                shared[name] = value
        return shared

    def find_task_fault(self, run: Run, has_improved: bool) -> str | None: ...
    def on_open(self, run: Run) -> None: ...
    def on_row(self, row: Metrics) -> None: ...
    def on_save(self, run: Run) -> None: ...
    def on_close(self, run: Run, error: BaseException | None) -> None: ...


@functools.cache
def seams() -> Any:
    """Hand this file to jitrl's plug-ins, if jitrl is installed."""
    try:
        from jitrl.plugins import attach
    except ImportError:
        return Seams()
    return attach(sys.modules[__name__]) or Seams()


def run_command(arguments: Sequence[str], launch_time: float) -> int:
    """Do what the flags ask, and return the exit status."""
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # envpool's float64 bounds
    with STOP.listening(), seams().running():
        use_compilation_cache()
        flags = seams().resolve_flags(arguments)
        if flags.print_config:
            log(json.dumps(vars(flags) | {"print_config": False}, indent=2))
        elif flags.watch:
            watch(flags)
        elif not STOP.requested:
            train(flags, launch_time)
    return STOP.exit_status


def main(arguments: Sequence[str], launch_time: float | None = None) -> int:
    try:
        return run_command(arguments, launch_time or time.monotonic())
    except UsageError as error:
        log(f"error: {error}", sys.stderr)
        return 2
    except (RunError, OSError) as error:
        log(f"failed: {error}", sys.stderr)
        return 1


def print_traceback(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Begin a traceback at its first line in the algorithm, if it has one."""
    start = trace
    while start and os.environ.get("JAX_TRACEBACK_FILTERING") != "off":
        is_here = start.tb_frame.f_code.co_filename == __file__
        if is_here and start.tb_lineno < train.__code__.co_firstlineno:
            trace = start
            break
        start = start.tb_next
    sys.__excepthook__(kind, error.with_traceback(trace), trace)


if __name__ == "__main__":
    sys.excepthook = print_traceback
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
