"""SAC: Soft Actor-Critic with a learned temperature.

Haarnoja et al., 2018 (arXiv 1812.05905), whose equation numbers are used below.
Departures from the paper:
- Targets sum n rewards (D4PG, arXiv 1804.08617), and the actor lags the critics (TD3, 1802.09477).
- Observations and the critics' layers are normalised, and weights decay (Simba, 2410.09754).
- Rewards are scaled by the returns seen so far, and learning rates anneal (SimbaV2, 2502.15280).
- Exploration noise is held for a random number of steps (ez-greedy, 2006.01782; FlashSAC).
- The temperature is learned as its logarithm, and the default target entropy is half the paper's.
- The log standard deviation is squashed into -5 to 2, and a time limit is bootstrapped.
- Steps and updates come in bursts, with one update for two steps by default.
- DeepMind Control, where no episode ends in a fall, has one critic and not two (Simba). Its target
  entropy falls as the budget is spent, and new steps are replayed more than old (2605.10236).
- With --overlap, the next steps are taken during the updates, with the weights before them.
- With --restarts, as on Ant, several agents are trained briefly, and the best one goes on.
- Tasks with goals add hindsight replay, those with cameras DrQ, and --dataset RLPD. These three
  and the restarts are sections that you can skip.

    python sac.py --env-id CartpoleSwingup-v1 --time-budget 1m
    python sac.py --env-id WalkerWalk-v1 --time-budget 10m --run-dir runs/walker
    python sac.py --watch runs/walker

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
import resource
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
import psutil
import tyro
from gymnasium import spaces
from jax import Array
from jax.experimental import io_callback
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

ALGORITHM = "sac"
SUPPORTS = ("cameras", "devices", "datasets")
INFO_KEYS: tuple[str, ...] = ()  # keys of the environment's `info` to put in `TimeStep.info`


# ==== Settings ====================================================================================


@dataclasses.dataclass(frozen=True)
class Settings:
    """The algorithm's hyperparameters."""

    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 16  # steps of each environment between bursts of updates
    overlap: bool = False  # take the next steps during the updates, with the weights before them
    updates_per_step: Positive = 0.5  # critic updates for each step of an environment
    batch_size: Count = 128  # transitions in an update
    buffer_size: Count = 1_000_000  # steps that the replay buffer holds
    recency_bias: Count = 1  # how much more often the newest step is sampled than the oldest
    learning_starts: Whole = 5000  # steps before the first update; a new agent acts at random
    learning_rate: Positive = 2e-3  # Adam's step size at the start
    policy_lr: Positive | None = None  # the actor's step size, if not --learning-rate
    q_lr: Positive | None = None  # the critics' and the temperature's, if not --learning-rate
    anneal_lr: bool = True  # lower the learning rates to zero as the budget is spent
    gamma: Fraction = 0.99  # discount factor
    n_step: Count = 3  # rewards summed before a target bootstraps
    tau: Fraction = 0.02  # how far the target critics move to the critics at each update
    policy_frequency: Count = 2  # policy delay: critic updates for each actor update
    alpha: Positive = 0.01  # the temperature, or its starting value when it is learned
    autotune: bool = True  # learn the temperature
    target_entropy_scale: Number = 0.5  # the target entropy is minus this per action dimension
    initial_entropy_scale: Number | None = None  # if given, that scale starts at this value
    hidden_sizes: tuple[Count, ...] = (128, 128)  # layer widths of the actor, and of each critic
    normalise_observations: bool = True  # by their running mean and standard deviation
    reward_clip: Positive | None = None  # train on rewards within plus or minus this
    normalise_returns: bool = True  # scale rewards so that values lie within plus or minus 5
    noise_hold: Count = 64  # the most steps for which one draw of exploration noise is kept
    num_critics: Count = 2  # critics; targets use the minimum of their values
    weight_decay: NonNegative = 0.1  # as in AdamW
    restarts: Whole = 0  # times to start again with new networks, before the best ones go on
    trial_steps: Count = 60_000  # steps for which each start is trained, after its warm-up
    her_goals: Whole = 0  # relabelled goals for each real one; 4 where a task has goals
    image_shift: Whole = 4  # pixels by which an image may be moved before it is learned from
    pad_images: bool = True  # so that strided convolutions see an image's last rows and columns

    def check(self) -> None:
        require_at_most(
            self,
            num_steps=10**5,
            updates_per_step=1000,
            batch_size=2**17,
            recency_bias=10**9,
            n_step=1000,
            policy_frequency=16,
            hidden_sizes=8192,
            num_critics=20,
            image_shift=64,
        )
        warm_up_rows = math.ceil(self.learning_starts / self.num_envs)
        rows = max(warm_up_rows, self.num_steps + self.n_step)
        require(
            self.buffer_size >= rows * self.num_envs,
            f"--buffer-size must be at least {rows * self.num_envs}, to hold the warm-up "
            "(--learning-starts) and one burst of steps from every environment.",
        )

    @property
    def relabels_goals(self) -> bool:
        return self.her_goals > 0

    def splits_over(self, devices: int) -> bool:
        return self.batch_size % devices == 0

    def tied_to_weights(self) -> list[str]:
        """List the settings without which trained weights would mean something else."""
        sizes = ["hidden_sizes", "num_critics", "pad_images"]
        return [*sizes, "normalise_observations", "normalise_returns"]

    def may_turn_off(self) -> list[str]:
        """List the settings that a resumed run may set to 0."""
        return ["her_goals"]

    def notices(self) -> list[str]:
        """List what a user should know at the start, to make sense of the run's returns."""
        restarts = (
            f"A new agent gets up to {1 + self.restarts} trials of {self.trial_steps:,} steps, and "
            "the best goes on. Returns drop at the start of each."
        )
        return [restarts] if self.restarts else []

    def fit_budget(self, steps: int, num_envs: int) -> dict[str, Any]:
        """Adapt a preset to the user's step budget, and to fewer environments than it has."""
        return dict(
            learning_starts=min(self.learning_starts, steps // 4),
            updates_per_step=self.updates_per_step * self.num_envs / num_envs,
        )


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


class SquashedGaussian(NamedTuple):
    """tanh of a normal variable. mean and log_std: (batch, actions)."""

    mean: Array
    log_std: Array

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """Turn standard normal noise into an action and its log-probability (appendix C)."""
        unsquashed = self.mean + jnp.exp(self.log_std) * noise
        log_density = -0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
        return jnp.tanh(unsquashed), jnp.sum(log_density - log_slope, axis=-1)


def scaled_uniform(gain: float) -> nn.initializers.Initializer:
    """Draw weights of variance gain^2 / inputs. Orthogonal ones take longer to compile."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")


class Actor(nn.Module):
    settings: Settings
    action_size: int

    @nn.compact
    def __call__(self, features: Array) -> SquashedGaussian:
        for size in self.settings.hidden_sizes:
            features = nn.relu(nn.Dense(size, kernel_init=scaled_uniform(1.0))(features))
        outputs = nn.Dense(2 * self.action_size, kernel_init=scaled_uniform(0.1))(features)
        mean, spread = jnp.split(outputs, 2, axis=-1)
        return SquashedGaussian(mean, log_std=-1.5 + 3.5 * jnp.tanh(spread))  # from -5 to 2


class TwinCritics(nn.Module):
    """Encoded observations and (batch, actions) -> independent Q-values, (critics, batch)."""

    settings: Settings

    @nn.compact
    def __call__(self, seen: Senses, action: Array) -> Array:
        # With no bias, the normalisation would leave only the input's direction, and not its size.
        layer = partial(
            nn.Dense, kernel_init=scaled_uniform(1.0), bias_init=nn.initializers.normal(0.5)
        )
        values = []
        for _ in range(self.settings.num_critics):
            features = jnp.concatenate([seen.vector, *seen.images, action], axis=-1)
            for size in self.settings.hidden_sizes:
                features = layer(size)(features)
                features = nn.RMSNorm(use_scale=False)(features)
                features = nn.relu(features)
            value = nn.Dense(1, kernel_init=scaled_uniform(0.1))(features)
            values.append(value[:, 0])
        return jnp.stack(values)


class RewardScale(NamedTuple):
    """Statistics of the discounted return, from an episode's start up to each step."""

    moments: Moments
    largest: Array

    def update(self, env: Simulator, returns: Array, valid: Array) -> RewardScale:
        largest_now = env.max_over_devices(abs(returns).max())
        largest = jnp.maximum(self.largest, largest_now)
        return RewardScale(self.moments.update(returns, valid), largest)

    def apply(self, rewards: Array) -> Array:
        return rewards / jnp.maximum(self.moments.deviation, self.largest / 5)


class Agent(NamedTuple):
    """What training produces: enough to act, or to start another run from."""

    actor: Weights
    critics: Weights
    target_critics: Weights
    log_temperature: Array
    observation_moments: Moments
    reward_scale: RewardScale | None = None


class Noise(NamedTuple):
    """Standard normal noise for each environment, and for how many steps it is to be used."""

    value: Array
    steps_left: Array

    def advance(self, fresh: Noise) -> Noise:
        held = Noise(self.value, self.steps_left - 1)
        return select(self.steps_left > 1, held, fresh)


class Row(NamedTuple):
    """An observation, how it came about, and the action then taken. Each is stored only once."""

    observation: Any  # its newest frame
    reward: Array
    terminated: Array
    valid: Array  # False for an episode's first observation, which no action led to
    action: Array
    age: Array | None = None  # only for hindsight replay: steps since that first observation


class Rollout(NamedTuple):
    """What `collect` hands to `learn`. Every array begins with (time, envs)."""

    before: TimeStep  # the step before each action
    actions: Array
    steps: TimeStep  # what followed each action


class Windows(NamedTuple):
    """Stretches of the replay buffer, which may run past the end of an episode."""

    places: Array  # (1 + n_step, batch)
    envs: Array  # (batch,)
    reward: Array  # (n_step, batch), of the rows after the first
    terminated: Array  # the same


class Batch(NamedTuple):
    observation: Any
    action: Array
    reward: Array  # the discounted sum over the window
    discount: Array  # of the value at the window's end
    next_observation: Any
    valid: Array  # False where the environment ignored the action and reset


def draw_indices(count: Array, bias: int, size: int, key: Array) -> Array:
    """Draw indices below `count`, with chances that grow geometrically by `bias` in all."""
    if bias == 1:
        return jax.random.randint(key, (size,), 0, count)
    uniform = jax.random.uniform(key, (size,))
    fraction = jnp.log1p((bias - 1) * uniform) / math.log(bias)
    return jnp.minimum((fraction * count).astype(int), count - 1)


class Replay(NamedTuple):
    """A ring of rows, (capacity, envs, ...), in the order of time."""

    rows: Row
    position: Array  # where the next row goes
    filled: Array
    logged: Replay | None = None  # --dataset's steps, as a full ring of one environment

    @property
    def capacity(self) -> int:
        return len(self.rows.valid)

    def add(self, new: Row) -> Replay:
        count = len(new.valid)
        places = (self.position + jnp.arange(count)) % self.capacity
        rows = jax.tree.map(lambda ring, part: ring.at[places].set(part), self.rows, new)
        filled = jnp.minimum(self.filled + count, self.capacity)
        position = (self.position + count) % self.capacity
        return self._replace(rows=rows, position=position, filled=filled)

    def draw(self, settings: Settings, frames: int, size: int, key: Array) -> Windows:
        """Draw windows at random, from those that are complete and have all their frames."""
        num_envs = self.rows.valid.shape[1]
        choices = jnp.maximum(self.filled - settings.n_step - (frames - 1), 1) * num_envs
        indices = draw_indices(choices, settings.recency_bias, size, key)
        starts, envs = jnp.divmod(indices, num_envs)
        first = self.position - self.filled + (frames - 1) + starts
        offsets = jnp.arange(1 + settings.n_step)[:, None]
        places = (first + offsets) % self.capacity
        following = (places[1:], envs)
        rewards = self.rows.reward[following]
        terminated = self.rows.terminated[following]
        return Windows(places, envs, rewards, terminated)

    def observations(self, places: Array, envs: Array, frames: int = 1) -> Any:
        """Gather observations with their earlier frames, which stay within the episode."""
        stack = [places]
        for _ in range(frames - 1):
            oldest = stack[0]
            has_earlier_frame = self.rows.valid[oldest, envs]
            stack.insert(0, (oldest - has_earlier_frame) % self.capacity)
        return jax.tree.map(
            lambda ring: jnp.concatenate([ring[each, envs] for each in stack], axis=-1),
            self.rows.observation,
        )

    def transitions(self, windows: Windows, gamma: float, frames: int) -> Batch:
        """Make transitions of up to n steps: a window is cut short where its episode ends."""
        places, envs, reward, terminated = windows
        has_ended = jnp.cumsum(terminated, axis=0) > terminated  # before this step
        is_reset = ~self.rows.valid[places[1:], envs]
        resets_so_far = jnp.cumsum(is_reset, axis=0)
        in_episode = (resets_so_far == 0) & ~has_ended
        length = in_episode.sum(axis=0)
        discounts = gamma ** jnp.arange(len(reward))[:, None]
        discounted = discounts * reward
        is_terminal = jnp.any(terminated & in_episode, axis=0)
        end = (places[0] + length) % self.capacity
        return Batch(
            observation=self.observations(places[0], envs, frames),
            action=self.rows.action[places[0], envs],
            reward=jnp.sum(discounted, axis=0, where=in_episode),
            discount=jnp.where(is_terminal, 0, gamma**length),
            next_observation=self.observations(end, envs, frames),
            valid=length > 0,
        )


class Learner(NamedTuple):
    agent: Agent
    actor_optimiser: optax.OptState
    critic_optimiser: optax.OptState
    temperature_optimiser: optax.OptState
    updates_owed: Array  # update credit that is left over, so that any ratio holds on average
    replay: Replay
    key: Array
    has_policy: Array | bool = False  # until it has, the warm-up acts at random
    noise: Noise | None = None
    discounted_return: Array | float = 0.0  # of each environment's episode so far
    ends_at_goal: Array | None = None  # only for hindsight replay, which explains it
    earlier_agent: Agent | None = None  # with --overlap, the one before the last burst, which acts
    trials: Trials | None = None  # only with --restarts


def td_target(batch: Batch, next_q: Array, next_log_probability: Array, alpha: Array) -> Array:
    """y = r + gamma^n (min Q'(s', a') - alpha log pi(a'|s')). next_q: (critics, batch)."""
    next_value = next_q.min(axis=0) - alpha * next_log_probability
    return batch.reward + batch.discount * next_value


def critic_loss(q: Array, target: Array, valid: Array) -> Array:
    """Equation 5, summed over the critics. q: (critics, batch)."""
    squared_errors = jnp.sum((q - target) ** 2, axis=0)
    return 0.5 * masked_mean(squared_errors, valid)


def actor_loss(q: Array, log_probability: Array, alpha: Array, valid: Array) -> Array:
    """Equation 9, at actions drawn from the policy. q: (critics, batch)."""
    return masked_mean(alpha * log_probability - q.min(axis=0), valid)


def temperature_loss(log_temperature: Array, entropy: Array, target: Array | float) -> Array:
    """Equation 18, in log alpha: the temperature rises while the entropy is below its target."""
    return log_temperature * (entropy - target)


def target_entropy(settings: Settings, env: Spaces, progress: Array) -> Array | float:
    first = settings.initial_entropy_scale
    final = settings.target_entropy_scale
    scale = final if first is None else first + progress * (final - first)
    return -scale * env.action_size


def learning_rates(settings: Settings, progress: Array) -> tuple[Array, Array]:
    """Return the actor's learning rate and the critics'."""
    factor = 1 - progress if settings.anneal_lr else jnp.ones_like(progress)
    policy_lr = settings.policy_lr or settings.learning_rate
    q_lr = settings.q_lr or settings.learning_rate
    return factor * policy_lr, factor * q_lr


ADAM = optax.scale_by_adam()


def gradient_step(
    weights: Weights, gradients: Weights, state: optax.OptState, rate: Array, decay: float = 0.0
) -> tuple[Any, Any]:
    direction, state = ADAM.update(gradients, state)
    direction = optax.tree.add_scale(direction, decay, weights)
    return optax.tree.add_scale(weights, -rate, direction), state


def init_agent(settings: Settings, env: Spaces, key: Array) -> Agent:
    require(
        env.action_choices is None and env.bounded.all(),
        f"SAC squashes actions with tanh, so it needs a bounded Box, not {env.action_space}. "
        "Use ppo.py.",
    )
    actor_key, critic_key = jax.random.split(key)
    features, encoders = init_encoders(settings, env, key)  # With no camera, the observations.
    action = jnp.zeros((1, env.action_size))
    critics = dict(TwinCritics(settings).init(critic_key, features, action))
    critics["encoders"] = encoders  # They learn with the critics, and have a target as those do.
    reward_scale = RewardScale(Moments.empty(()), largest=jnp.zeros(()))
    return Agent(
        actor=Actor(settings, env.action_size).init(actor_key, actor_features(env, features)),
        critics=critics,
        target_critics=critics,
        log_temperature=jnp.float32(math.log(settings.alpha)),
        observation_moments=Moments.empty(features.vector.shape[1:]),
        reward_scale=reward_scale if settings.normalise_returns else None,
    )


def init_replay(settings: Settings, env: Spaces) -> Replay:
    capacity = settings.buffer_size // (settings.num_envs * env.devices)
    shape = (capacity, settings.num_envs)
    frame = env.newest_frame(env.zeros(()))
    require_room(settings, env, frame, capacity)
    rows = Row(
        observation=jax.tree.map(lambda part: jnp.zeros(shape + part.shape, part.dtype), frame),
        reward=jnp.zeros(shape),
        terminated=jnp.zeros(shape, bool),
        valid=jnp.zeros(shape, bool),
        action=jnp.zeros((*shape, env.action_size)),
    )
    return Replay(rows, position=jnp.int32(0), filled=jnp.int32(0))


def init_learner(settings: Settings, env: Spaces, agent: Agent, key: Array) -> Learner:
    if not settings.autotune:
        agent = agent._replace(log_temperature=jnp.float32(math.log(settings.alpha)))
    zeros = jnp.zeros(settings.num_envs)
    learner = Learner(
        agent=agent,
        actor_optimiser=ADAM.init(agent.actor),
        critic_optimiser=ADAM.init(agent.critics),
        temperature_optimiser=ADAM.init(agent.log_temperature),
        updates_owed=jnp.float32(0),
        replay=init_replay(settings, env),
        key=key,
        has_policy=agent.observation_moments.samples > 0,
        noise=Noise(jnp.zeros((settings.num_envs, env.action_size)), steps_left=zeros),
        discounted_return=zeros,
        earlier_agent=agent if settings.overlap else None,
    )
    if settings.restarts:
        learner = init_trials(settings, learner)
    return init_hindsight(env, learner) if settings.her_goals else learner


def normalise(settings: Settings, env: Spaces, agent: Agent, observation: Any) -> Senses:
    vector, images = env.split(observation)
    if settings.normalise_observations:
        vector = agent.observation_moments.standardise(vector)
    return Senses(vector, padded(settings, images))


def actor_features(env: Spaces, features: Senses) -> Array:
    visible = [features.images[index] for index in env.actor_images]
    vector = features.vector[..., env.actor_inputs]
    return jnp.concatenate([vector, *visible], axis=-1)


def policy(settings: Settings, env: Spaces, weights: Weights, features: Senses) -> Any:
    return Actor(settings, env.action_size).apply(weights, actor_features(env, features))


def encode(critics: Weights, senses: Senses) -> Senses:
    """Make the networks' features. A vector stays as it is, and DrQ encodes any images."""
    return Senses(senses.vector, encode_images(critics, senses.images))


def q_values(settings: Settings, weights: Weights, features: Senses, action: Array) -> Any:
    return TwinCritics(settings).apply(weights, features, action)


def act(settings: Settings, env: Spaces, agent: Agent, observation: Any, key: Any = None) -> Any:
    """Choose the action at the mean, or with a key a sampled one. Evaluation calls this."""
    features = encode(agent.critics, normalise(settings, env, agent, observation))
    actions = policy(settings, env, agent.actor, features)
    if key is None:
        return jnp.tanh(actions.mean)
    noise = jax.random.normal(key, actions.mean.shape)
    action, _ = actions.sample(noise)
    return action


def is_warm(settings: Settings, env: Spaces, replay: Replay) -> Array:
    has_a_window = replay.filled >= settings.n_step + env.frames
    steps = replay.filled * settings.num_envs * env.devices
    return has_a_window & (steps >= settings.learning_starts)


def draw_noise(settings: Settings, env: Spaces, key: Array) -> Noise:
    """Draw noise for each step of a burst. One draw in k is to be held for k steps or more."""
    shape = (settings.num_steps, settings.num_envs)
    duration_key = jax.random.fold_in(key, 1)
    steps = jnp.floor(jax.random.pareto(duration_key, 1.0, shape))
    value = jax.random.normal(key, (*shape, env.action_size))
    return Noise(value, jnp.minimum(steps, settings.noise_hold))


def clip_reward(settings: Settings, reward: Array) -> Array:
    limit = settings.reward_clip or math.inf
    return jnp.clip(reward, -limit, limit)


def update_statistics(
    settings: Settings, env: Simulator, learner: Learner, rows: Row, acted: Array
) -> Learner:
    """rows: (time, envs, ...). `acted` is false where the environment ignored a row's action."""

    def accumulate(total: Array, row: Row) -> tuple[Array, Array]:
        total = jnp.where(row.valid, settings.gamma * total + row.reward, 0)
        return total, total

    total, returns = jax.lax.scan(accumulate, jnp.asarray(learner.discounted_return), rows)
    agent = learner.agent
    vectors = env.split(rows.observation).vector
    agent = agent._replace(
        observation_moments=agent.observation_moments.update(vectors, acted),
        reward_scale=agent.reward_scale and agent.reward_scale.update(env, returns, rows.valid),
    )
    return learner._replace(agent=agent, discounted_return=total)


def collect(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState
) -> tuple[Learner, EnvState, Rollout]:
    """Take a burst of steps."""
    key, noise_key = jax.random.split(learner.key)
    agent = learner.earlier_agent or learner.agent
    has_policy = learner.has_policy | is_warm(settings, env, learner.replay)

    def step(carry: tuple[EnvState, Any], fresh: Noise) -> tuple[Any, Any]:
        state, noise = carry
        last = state.last
        noise = noise.advance(fresh)
        features = encode(agent.critics, normalise(settings, env, agent, last.observation))
        action, _ = policy(settings, env, agent.actor, features).sample(noise.value)
        uniform = jax.lax.erf(noise.value / math.sqrt(2))  # from -1 to 1
        action = jnp.where(has_policy, action, uniform)
        state = env.step(state, action)
        return (state, noise), Rollout(last, action, state.last)

    fresh = draw_noise(settings, env, noise_key)
    (state, noise), rollout = jax.lax.scan(step, (state, learner.noise), fresh)
    return learner._replace(key=key, has_policy=has_policy, noise=noise), state, rollout


def store(settings: Settings, env: Simulator, learner: Learner, rollout: Rollout) -> Learner:
    """Add a burst to the replay buffer and to the statistics."""
    before, actions, steps = rollout
    rewards = clip_reward(settings, before.reward)
    rows = Row(before.observation, rewards, before.terminated, before.valid, actions)
    learner = update_statistics(settings, env, learner, rows, steps.valid)
    if settings.her_goals:
        learner, rows = record_goals(env, learner, rows, before, steps)
    frames = env.newest_frame(rows.observation)
    return learner._replace(replay=learner.replay.add(rows._replace(observation=frames)))


def sample(settings: Settings, env: Simulator, learner: Learner, size: int, key: Array) -> Batch:
    """Draw transitions from the replay buffer, as the networks are to see them."""
    agent = learner.agent
    windows = learner.replay.draw(settings, env.frames, size, key)
    batch = learner.replay.transitions(windows, settings.gamma, env.frames)
    goal_key, *shift_keys = jax.random.split(jax.random.fold_in(key, 1), 3)
    if settings.her_goals:
        batch = relabel(settings, env, learner, windows, batch, goal_key)
    batch = batch._replace(
        observation=normalise(settings, env, agent, batch.observation),
        reward=agent.reward_scale.apply(batch.reward) if agent.reward_scale else batch.reward,
        next_observation=normalise(settings, env, agent, batch.next_observation),
    )
    return augment(settings, batch, shift_keys) if env.image_shapes else batch


def update_critics(
    settings: Settings, env: Simulator, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent
    next_features = encode(agent.target_critics, batch.next_observation)
    next_policy = policy(settings, env, agent.actor, next_features)
    next_action, next_log_probability = next_policy.sample(noise)
    next_q = q_values(settings, agent.target_critics, next_features, next_action)
    target = td_target(batch, next_q, next_log_probability, jnp.exp(agent.log_temperature))

    def loss(critics: Weights) -> tuple[Array, Array]:
        q = q_values(settings, critics, encode(critics, batch.observation), batch.action)
        mean_q = masked_mean(q.mean(axis=0), batch.valid)
        return critic_loss(q, target, batch.valid), mean_q

    local = jax.value_and_grad(loss, has_aux=True)(agent.critics)
    (value, mean_q), gradients = env.mean_over_devices(local, batch.valid.sum())
    critics, optimiser = gradient_step(
        agent.critics, gradients, learner.critic_optimiser, rate, settings.weight_decay
    )
    targets = optax.incremental_update(critics, agent.target_critics, settings.tau)
    agent = agent._replace(critics=critics, target_critics=targets)
    norm = optax.tree.norm(gradients)
    metrics = {"loss/critic": value, "loss/mean_q": mean_q, "loss/grad_norm": norm}
    return learner._replace(agent=agent, critic_optimiser=optimiser), metrics


def update_actor(
    settings: Settings, env: Simulator, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent
    features = encode(agent.critics, batch.observation)

    def loss(actor: Weights) -> tuple[Array, Array]:
        action, log_probability = policy(settings, env, actor, features).sample(noise)
        q = q_values(settings, agent.critics, features, action)
        value = actor_loss(q, log_probability, jnp.exp(agent.log_temperature), batch.valid)
        return value, -masked_mean(log_probability, batch.valid)

    local = jax.value_and_grad(loss, has_aux=True)(agent.actor)
    (value, entropy), gradients = env.mean_over_devices(local, batch.valid.sum())
    actor, optimiser = gradient_step(
        agent.actor, gradients, learner.actor_optimiser, rate, settings.weight_decay
    )
    agent = agent._replace(actor=actor)
    learner = learner._replace(agent=agent, actor_optimiser=optimiser)
    return learner, {"loss/actor": value, "loss/entropy": entropy}


def update_temperature(
    settings: Settings, rate: Array, learner: Learner, entropy: Array, target: Array | float
) -> tuple[Learner, Metrics]:
    log_temperature = learner.agent.log_temperature
    optimiser = learner.temperature_optimiser
    loss = jax.value_and_grad(temperature_loss)
    value, gradient = loss(log_temperature, entropy, target)
    if settings.autotune:
        log_temperature, optimiser = gradient_step(log_temperature, gradient, optimiser, rate)
    agent = learner.agent._replace(log_temperature=log_temperature)
    metrics = {"loss/temperature": value, "train/temperature": jnp.exp(log_temperature)}
    return learner._replace(agent=agent, temperature_optimiser=optimiser), metrics


def update(
    settings: Settings, env: Simulator, learner: Learner, progress: Array
) -> tuple[Learner, Metrics]:
    """Update the critics --policy-frequency times, then the actor and the temperature once."""
    key, batch_key, noise_key = jax.random.split(learner.key, 3)
    delay = settings.policy_frequency
    policy_lr, q_lr = learning_rates(settings, progress)
    size = settings.batch_size // env.devices
    draw = sample if learner.replay.logged is None else sample_with_dataset
    samples = draw(settings, env, learner, delay * size, batch_key)
    noises = jax.random.normal(noise_key, (delay + 1, size, env.action_size))

    for index in range(delay):
        share = slice(index, None, delay)
        batch = jax.tree.map(operator.itemgetter(share), samples)
        learner, metrics = update_critics(settings, env, q_lr, learner, batch, noises[index])
    learner, actor_metrics = update_actor(settings, env, policy_lr, learner, batch, noises[-1])
    entropy = actor_metrics["loss/entropy"]
    target = target_entropy(settings, env, progress)
    learner, temperature_metrics = update_temperature(settings, q_lr, learner, entropy, target)
    rates = {"train/policy_lr": policy_lr, "train/q_lr": q_lr}
    return learner._replace(key=key), metrics | actor_metrics | temperature_metrics | rates


def learn(
    settings: Settings, env: Simulator, learner: Learner, rollout: Rollout, progress: Array
) -> tuple[Learner, Metrics]:
    """Store a burst of steps, and make the updates that they have earned: all of them, or none."""
    given = learner
    was_warm = is_warm(settings, env, learner.replay)  # Steps of the warm-up earn no updates.
    learner = store(settings, env, learner, rollout)
    if settings.overlap:  # The key is then `collect`'s, and the updates have one of their own.
        learner = learner._replace(key=jax.random.fold_in(given.key, 3))

    num_steps = rollout.steps.reward.size * env.devices
    rounds = math.ceil(settings.updates_per_step * num_steps / settings.policy_frequency)
    update_credit = learner.updates_owed + was_warm * settings.updates_per_step * num_steps
    should_update = update_credit >= rounds * settings.policy_frequency
    one_round = partial(update, settings, env, progress=progress)
    learner, metrics = repeat_if(should_update, rounds, one_round, learner)
    update_credit -= should_update * rounds * settings.policy_frequency
    metrics["train/updates"] = optax.tree.get(learner.critic_optimiser, "count")
    metrics |= diagnostics(settings, env, learner, rollout)
    if settings.restarts:
        learner = advance_trials(settings, env, learner, rollout.steps, progress)
    if settings.overlap:  # The fields that `collect` changes stay as they were given.
        learner = learner._replace(key=given.key, noise=given.noise, has_policy=given.has_policy)
        learner = learner._replace(earlier_agent=given.agent)
    return learner._replace(updates_owed=update_credit), metrics | {"updated": should_update}


def iterate(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, progress: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """Run one iteration. `progress` goes from 0 to 1 over the training."""
    learner, state, rollout = collect(settings, env, learner, state)
    learner, metrics = learn(settings, env, learner, rollout, progress)
    return learner, state, rollout.steps, metrics


# ---- Hindsight Experience Replay (Andrychowicz et al., 2017, arXiv 1707.01495) -------------------
# Only for tasks with goals. SAC calls init_hindsight, record_goals and relabel, if --her-goals > 0.


def init_hindsight(env: Spaces, learner: Learner) -> Learner:
    """Give each row an age, and start counting whether reaching a goal ends an episode."""
    require(
        env.has_goals,
        "--her-goals needs a Dict with the vectors achieved_goal and desired_goal, a "
        "compute_reward, and no --action-repeat. Give the task those, or give --her-goals 0.",
    )
    rows = learner.replay.rows
    rows = rows._replace(age=jnp.zeros_like(rows.reward))
    replay = learner.replay._replace(rows=rows)
    return learner._replace(replay=replay, ends_at_goal=jnp.float32(0))


def goals_in(env: Spaces, observation: Any) -> tuple[Array, Array]:
    """Return the achieved goal and the desired goal of observations."""
    vector = env.split(observation).vector
    achieved = vector[..., env.layout["achieved_goal"]]
    desired = vector[..., env.layout["desired_goal"]]
    return achieved, desired


def with_goal(env: Spaces, observation: Any, goal: Array) -> Senses:
    """Replace the desired goal in each frame of these observations."""
    vector, images = env.split(observation)
    frames = vector.reshape(*goal.shape[:-1], env.frames, -1)
    desired = env.layout["desired_goal"]
    frames = frames.at[..., desired].set(goal[..., None, :])
    return Senses(frames.reshape(vector.shape), images)


def steps_left(replay: Replay, places: Array, envs: Array) -> Array:
    """Count the later rows that are stored of each row's episode, by bisection."""
    ages = jnp.asarray(replay.rows.age)
    stored = (replay.position - 1 - places) % replay.capacity

    def refine(bit: int, found: Array) -> Array:
        ahead = found + (1 << (bits - 1 - bit))
        later_age = ages[(places + ahead) % replay.capacity, envs]
        is_same_episode = (ahead <= stored) & (later_age == ages[places, envs] + ahead)
        return jnp.where(is_same_episode, ahead, found)

    bits = replay.capacity.bit_length()
    return jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(places))


def relabel(
    settings: Settings, env: Simulator, learner: Learner, windows: Windows, real: Batch, key: Array
) -> Batch:
    """Give most windows a goal that their episode achieved later on: the strategy "future"."""
    replay = learner.replay
    places = windows.places
    envs = windows.envs
    future_key, choice_key = jax.random.split(key)
    horizon = steps_left(replay, places[0], envs)
    ahead = jax.random.randint(future_key, envs.shape, 1, horizon + 1)
    future = (places[0] + ahead) % replay.capacity
    goal, _ = goals_in(env, replay.observations(future, envs))
    achieved, desired = goals_in(env, replay.observations(places, envs))

    goal_at_each_step = jnp.broadcast_to(goal, achieved[1:].shape)
    reward, is_reached = env.judge(achieved[1:], goal_at_each_step)
    _, was_reached = env.judge(achieved[1:], desired[:-1])
    has_failed = windows.terminated & ~was_reached  # as by a fall, which no goal would change
    ends_at_goal = jnp.asarray(learner.ends_at_goal) > 0  # Only real steps can show that.
    terminated = jnp.where(ends_at_goal, is_reached | has_failed, windows.terminated)
    relabelled = windows._replace(reward=clip_reward(settings, reward), terminated=terminated)
    batch = replay.transitions(relabelled, settings.gamma, env.frames)
    batch = batch._replace(
        observation=with_goal(env, batch.observation, goal),
        next_observation=with_goal(env, batch.next_observation, goal),
    )

    real = real._replace(
        observation=env.split(real.observation), next_observation=env.split(real.next_observation)
    )
    fraction = settings.her_goals / (settings.her_goals + 1)
    is_relabelled = jax.random.bernoulli(choice_key, fraction, envs.shape)
    return select(is_relabelled, batch, real)


def record_goals(
    env: Simulator, learner: Learner, rows: Row, before: TimeStep, steps: TimeStep
) -> tuple[Learner, Row]:
    """Note the rows' ages, see whether a goal ends an episode, and widen the statistics.

    `ends_at_goal` counts the real steps at a goal that terminated, less those that did not.
    """
    seen = before.observation
    achieved, _ = goals_in(env, steps.observation)
    _, desired = goals_in(env, seen)
    _, is_reached = env.judge(achieved, desired)
    votes = jnp.where(steps.terminated, 1.0, -1.0)
    votes = jnp.sum(votes, where=is_reached & steps.valid)

    agent = learner.agent
    scale = agent.reward_scale
    vectors = with_goal(env, seen, achieved).vector
    agent = agent._replace(
        observation_moments=agent.observation_moments.update(vectors, steps.valid)
    )
    if scale:  # The real rewards may all have been 0 so far.
        reward_at_goal, _ = env.judge(achieved[0], achieved[0])
        prize = env.max_over_devices(abs(reward_at_goal).max())
        agent = agent._replace(
            reward_scale=scale._replace(largest=jnp.maximum(scale.largest, 5 * prize))
        )
    ends_at_goal = learner.ends_at_goal + env.mean_over_devices(votes)
    learner = learner._replace(agent=agent, ends_at_goal=ends_at_goal)
    return learner, rows._replace(age=before.report["length"])


# ---- DrQ (Kostrikov et al., 2020, arXiv 2004.13649), with an encoder that a CPU can afford -------
# Only for tasks with cameras. SAC calls init_encoders, padded, encode_images and augment.


class Encoders(nn.Module):
    """Each camera's (batch, height, width, channels) of uint8 -> its own (batch, 50)."""

    @nn.compact
    def __call__(self, images: tuple[Array, ...]) -> tuple[Array, ...]:
        encodings = []
        for features in images:
            features = tiles(features, size=4) / 255.0 - 0.5
            features = nn.Dense(16, kernel_init=scaled_uniform(2**0.5))(features)
            features = nn.relu(features)
            for stride in (2, 1):
                features = patches(features, size=3, stride=stride)
                features = nn.Dense(32, kernel_init=scaled_uniform(2**0.5))(features)
                features = nn.relu(features)
            features = features.reshape(len(features), -1)
            features = nn.Dense(50, kernel_init=scaled_uniform(1.0))(features)
            encodings.append(jnp.tanh(nn.LayerNorm()(features)))
        return tuple(encodings)


def padded(settings: Settings, images: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(map(pad_images, images)) if settings.pad_images else images


def init_encoders(settings: Settings, env: Spaces, key: Array) -> tuple[Senses, Weights]:
    """Return the features of a blank observation, and the encoders' weights."""
    vector, images = env.split(env.zeros((1,)))
    images = padded(settings, images)
    encodings, weights = Encoders().init_with_output(jax.random.fold_in(key, 1), images)
    return Senses(vector, encodings), weights


def encode_images(critics: Weights, images: tuple[Array, ...]) -> Any:
    """Apply the encoders, which only the critics' loss trains."""
    return Encoders().apply(critics["encoders"], images)


def augment(settings: Settings, batch: Batch, keys: list[Array]) -> Batch:
    """Shift the images at both ends of each transition."""

    def shift(senses: Senses, key: Array) -> Senses:
        images = shift_at_random(senses.images, settings.image_shift, key)
        return Senses(senses.vector, images)

    return batch._replace(
        observation=shift(batch.observation, keys[0]),
        next_observation=shift(batch.next_observation, keys[1]),
    )


def shift_at_random(images: tuple[Array, ...], limit: int, key: Array) -> tuple[Array, ...]:
    """Move each image by up to `limit` pixels each way. Its edge fills the gap."""

    def shift(image: Array, key: Array) -> Array:
        down, right = jax.random.randint(key, (2,), -limit, limit + 1)
        rows = jnp.arange(image.shape[0]) + down
        columns = jnp.arange(image.shape[1]) + right
        image = image.take(rows, axis=0, mode="clip")
        return image.take(columns, axis=1, mode="clip")

    shifted = []
    for camera, batch in enumerate(images):
        camera_key = jax.random.fold_in(key, camera)
        keys = jax.random.split(camera_key, len(batch))
        shifted.append(jax.vmap(shift)(batch, keys))
    return tuple(shifted)


def pad_images(images: Array) -> Array:
    """Pad each side to 4 more than a multiple of 8, so that the strides pass over no pixel."""
    for axis in (1, 2):
        if margin := (4 - images.shape[axis]) % 8:  # jnp.pad would not export to ONNX.
            zeros = 0 * jax.lax.slice_in_dim(images, 0, margin, axis=axis)
            images = jnp.concatenate([images, zeros], axis)
    return images


def tiles(images: Array, size: int) -> Array:
    """Cut patches that do not overlap, which takes half the time of `patches`."""
    batch, height, width, _ = images.shape
    rows = height // size
    columns = width // size
    covered = images[:, : rows * size, : columns * size]
    squares = covered.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
    return squares.reshape(batch, rows, columns, -1)


def patches(images: Array, size: int, stride: int) -> Array:
    """Cut patches, on which a Dense layer is a convolution. In a loop, XLA's is slow on a CPU."""
    height, width = (length - size + 1 for length in images.shape[1:3])
    shifted = [images[:, y : y + height : stride] for y in range(size)]
    rows = jnp.stack(shifted, axis=3)
    shifted = [rows[:, :, x : x + width : stride] for x in range(size)]
    squares = jnp.stack(shifted, axis=4)
    return squares.reshape(*squares.shape[:3], -1)


# ---- Learning from logged data as well (RLPD: Ball et al., 2023, arXiv 2302.02948) ---------------
# Only with --dataset. jitrl calls add_dataset, and SAC calls sample_with_dataset.


def add_dataset(settings: Settings, env: Simulator, learner: Learner, logged: Rollout) -> Learner:
    """Keep logged steps, (time, 1), beside the replay buffer, and add them to the statistics."""
    before, actions, steps = logged
    rewards = clip_reward(settings, before.reward)
    rows = Row(before.observation, rewards, before.terminated, before.valid, actions)
    alone = learner._replace(discounted_return=jnp.zeros(1))
    agent = update_statistics(settings, env, alone, rows, steps.valid).agent
    rows = rows._replace(observation=env.newest_frame(rows.observation))
    ring = Replay(rows, position=jnp.int32(0), filled=jnp.int32(len(actions)))
    return learner._replace(agent=agent, replay=learner.replay._replace(logged=ring))


def sample_with_dataset(
    settings: Settings, env: Simulator, learner: Learner, size: int, key: Array
) -> Batch:
    """Draw half of the transitions from the replay buffer, and half evenly from the dataset."""
    new_key, logged_key = jax.random.split(key)
    new = sample(settings, env, learner, size - size // 2, new_key)
    plain = dataclasses.replace(settings, recency_bias=1, her_goals=0)
    dataset: Any = learner.replay.logged
    logged = sample(plain, env, learner._replace(replay=dataset), size // 2, logged_key)
    return jax.tree.map(lambda *halves: jnp.concatenate(halves), new, logged)


# ---- Random restarts (multi-start search: Martí, 2003, Handbook of Metaheuristics) ---------------
# Only with --restarts. SAC calls init_trials and advance_trials. Where chance soon settles on a
# gait, and more training does not change it, a few short trials find a good one.

LAST_RESTART = 0.3  # No trial starts after this fraction of the budget.
NO_SCORE = np.finfo(np.float32).min  # An infinity in the learner would be taken for divergence.


class Trials(NamedTuple):
    left: Array  # how many trials have not ended, including the current one
    best_agent: Agent
    best_score: Array
    key: Array  # for new networks, and so the same on every device
    steps: Any = np.int32(0)  # of the current trial
    total_return: Any = np.float32(0)  # of the episodes that have ended in its last quarter
    episodes: Any = np.float32(0)


def init_trials(settings: Settings, learner: Learner) -> Learner:
    """Plan the trials. An agent that has been trained before goes on without any."""
    trials = Trials(
        left=jnp.where(learner.has_policy, 0, 1 + settings.restarts),
        best_agent=learner.agent,
        best_score=jnp.float32(NO_SCORE),
        key=jax.random.fold_in(learner.key, 4),
    )
    return learner._replace(trials=trials)


def record_trial(settings: Settings, env: Simulator, learner: Any, steps: TimeStep) -> Trials:
    """Count the trial's steps after its warm-up, and add up the returns of its late episodes."""
    trials = learner.trials
    new_steps = is_warm(settings, env, learner.replay) * steps.valid.size * env.devices
    has_ended = steps.game_over & (trials.steps >= 0.75 * settings.trial_steps)
    local = (jnp.sum(steps.report["return"], where=has_ended), jnp.sum(has_ended, dtype=float))
    total_return, episodes = env.mean_over_devices(local)
    return trials._replace(
        steps=trials.steps + new_steps,
        total_return=trials.total_return + total_return,
        episodes=trials.episodes + episodes,
    )


def end_trial(
    settings: Settings, env: Spaces, progress: Array, agent: Agent, trials: Trials
) -> tuple[Agent, Trials, Array]:
    """Choose new networks, or at last the best agent. Also tell whether that is another agent."""
    score = jnp.where(trials.episodes > 0, trials.total_return / trials.episodes, NO_SCORE)
    is_best = score >= trials.best_score
    best_agent = jax.lax.cond(is_best, lambda: agent, lambda: trials.best_agent)

    key, agent_key = jax.random.split(trials.key)
    new_agent = init_agent(settings, env, agent_key)._replace(
        observation_moments=agent.observation_moments, reward_scale=agent.reward_scale
    )
    is_last = (trials.left == 1) | (progress > LAST_RESTART)
    next_agent = jax.lax.cond(is_last, lambda: best_agent, lambda: new_agent)
    trials = Trials(
        left=jnp.where(is_last, 0, trials.left - 1),
        best_agent=best_agent,
        best_score=jnp.maximum(score, trials.best_score),
        key=key,
    )
    keeps_agent = is_last & is_best
    return next_agent, trials, ~keeps_agent


def advance_trials(
    settings: Settings, env: Simulator, learner: Learner, steps: TimeStep, progress: Array
) -> Learner:
    """Score the current trial, and end it if it is due. Another agent gets an empty buffer."""
    trials = record_trial(settings, env, learner, steps)
    agent, trials, is_replaced = jax.lax.cond(
        (trials.left > 0) & (trials.steps >= settings.trial_steps),
        lambda: end_trial(settings, env, progress, learner.agent, trials),
        lambda: (learner.agent, trials, False),
    )
    replay = learner.replay._replace(
        position=jnp.where(is_replaced, 0, learner.replay.position),
        filled=jnp.where(is_replaced, 0, learner.replay.filled),
    )
    return learner._replace(agent=agent, trials=trials, replay=replay)


# ---- Not part of the paper -----------------------------------------------------------------------
def diagnostics(settings: Settings, env: Simulator, learner: Learner, rollout: Rollout) -> Metrics:
    """Compare the values of recent steps with the returns that followed, in the task's units."""
    agent = learner.agent
    horizon = min(math.ceil(3 / (1.003 - settings.gamma)), learner.replay.capacity - env.frames)
    recent = dataclasses.replace(settings, n_step=horizon, recency_bias=10**6, her_goals=0)
    batch = sample(recent, env, learner, 32, learner.key)
    first = encode(agent.critics, batch.observation)
    last = encode(agent.critics, batch.next_observation)
    last_policy = policy(settings, env, agent.actor, last)
    values = q_values(settings, agent.critics, first, batch.action).min(axis=0)
    tails = q_values(settings, agent.critics, last, jnp.tanh(last_policy.mean)).min(axis=0)
    returns = batch.reward + batch.discount * tails

    mean = partial(masked_mean, mask=batch.valid)
    errors = values - returns
    error_variance = mean((errors - mean(errors)) ** 2)
    return_variance = mean((returns - mean(returns)) ** 2)
    scale = agent.reward_scale.apply(jnp.ones(())) if agent.reward_scale else 1
    return {
        "loss/explained_variance": 1 - error_variance / (return_variance + 1e-12),
        "train/value_error": mean(errors) / scale,
        "train/discounted_return": mean(returns) / scale,
        "train/action_std": jnp.exp(last_policy.log_std).mean(),
        "train/saturated_actions": jnp.mean(abs(rollout.actions) > 0.99),
    }


def diagnose(settings: Settings, medians: Metrics) -> str | None:
    """Name what is far out of range in a run that has ended, and say what to try."""
    rate = max(medians.get("train/policy_lr", 0), medians.get("train/q_lr", 0))
    if rate > 0.02:
        return (
            f"The learning rate looks too high: it was typically {rate:.2g}. Try a tenth of this "
            "--learning-rate, or less."
        )
    if settings.normalise_returns and abs(medians.get("loss/mean_q", 0)) > 100:
        return "The values were far beyond any real return. Try a lower --learning-rate or --gamma."
    if medians.get("train/saturated_actions", 0) > 0.99:
        return "Nearly all actions were at their bounds. Try a lower --target-entropy-scale."
    return None


def repeat_if(
    condition: Array, times: int, step: Callable, learner: Any
) -> tuple[Learner, Metrics]:
    """Apply `step` so many times, or never, and return its last metrics.

    A loop of fixed length spares a GPU from asking the host whether to go on. The replay buffer,
    which `step` only reads, stays outside the loop and the condition, where it could be copied.
    """
    if jax.config.values["jax_disable_jit"] and not condition:
        return learner, {}
    replay = learner.replay
    learner = learner._replace(replay=None)

    @jax.jit
    def once(learner: Any, _: None) -> tuple[Learner, Metrics]:
        learner, metrics = step(learner._replace(replay=replay))
        return learner._replace(replay=None), metrics

    def repeat(learner: Learner) -> tuple[Learner, Metrics]:
        learner, metrics = jax.lax.scan(once, learner, length=times)
        return learner, jax.tree.map(lambda values: values[-1], metrics)

    def skip(learner: Learner) -> tuple[Learner, Metrics]:
        _, metric_shapes = jax.eval_shape(once, learner, None)
        return learner, jax.tree.map(jnp.zeros_like, metric_shapes)

    learner, metrics = jax.lax.cond(condition, repeat, skip, learner)
    return learner._replace(replay=replay), metrics


def free_memory(gpus: int) -> int:
    """Count the bytes that are free on so many GPUs, or else on the machine or in its cgroup."""
    if stats := jax.devices()[0].memory_stats():
        return gpus * (stats["bytes_limit"] - stats["bytes_in_use"])
    free = psutil.virtual_memory().available
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    if cap != resource.RLIM_INFINITY:
        free = min(free, cap - psutil.Process().memory_info().vms)
    return min([free, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's container or Slurm job, and of those above it."""
    for listing in root.glob("proc/self/cgroup"):
        for group in re.findall(r":(?:memory)?:/(.*)", listing.read_text()):
            for folder in (Path(group), *Path(group).parents):
                for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        yield int((root / "sys/fs/cgroup" / name).read_text())


def require_room(settings: Settings, env: Spaces, frame: Any, capacity: int) -> None:
    require(
        capacity >= settings.n_step + env.frames,
        "--buffer-size is too small for the frames and --n-step steps of each environment.",
    )
    frame_bytes = sum(part.nbytes for part in jax.tree.leaves(frame))
    numbers = env.action_size + 1 + settings.relabels_goals
    size = settings.buffer_size * (frame_bytes + 4 * numbers + 2)
    free = free_memory(getattr(settings, "devices", None) or 1)
    require(
        size < 0.8 * free,
        f"A replay buffer of {settings.buffer_size:,} steps takes {size / 1e9:,.1f} GB, and the "
        f"device has {free / 1e9:.1f} GB free. Lower --buffer-size.",
    )


# ==== Presets =====================================================================================

# A preset applies when each word of its name is the run's environment id, family, backend or
# device, or "goals" or "images" where it has those and "no-goals" or "no-images" where not, or
# "hindsight" where its goals can safely be relabelled, or "long" where an episode may pass 100
# steps, or "coarse" where a second has at most 20, or "dataset" with --dataset. Later presets beat
# earlier ones, and flags beat them all.
PRESETS: dict[str, dict[str, Any]] = {
    "classic_control": dict(total_timesteps=60_000),
    "mujoco": dict(buffer_size=500_000),  # With a million rows, Humanoid would take over 2 GB.
    # Held noise teaches a cheetah to run on its back, and a short horizon a hopper to dive.
    "gym": dict(
        noise_hold=1,
        n_step=2,
        gamma=0.993,
        tau=0.05,
        learning_rate=1e-3,
        target_entropy_scale=1.0,
    ),
    # That horizon is a second of a hopper's time. As many steps of an ant's would take seven.
    "gym coarse": dict(gamma=0.97, weight_decay=0.01),
    # In long episodes, a cheetah that tips over fills the buffer with steps on its back.
    "gym HalfCheetah": dict(
        train_max_episode_steps=70,
        recency_bias=10,
        gamma=0.98,
        n_step=1,
        target_entropy_scale=0.7,
    ),
    # An ant first learns to stand still. Recent steps and frequent resets get it walking sooner.
    "gym Ant": dict(
        train_max_episode_steps=200,
        recency_bias=30,
        learning_rate=5e-4,
        gamma=0.98,
        restarts=3,  # One start in three settles on a slow gait, and keeps it.
    ),
    # A gait that is learned under much noise seldom falls without it.
    "gym Hopper": dict(target_entropy_scale=0.2),
    "gym Walker2d": dict(target_entropy_scale=0.2, recency_bias=30, learning_rate=5e-4),
    # A quadruped needs much noise to find its feet, and a runner little to find its speed.
    "dmc": dict(
        total_timesteps=250_000,
        action_repeat=3,
        num_critics=1,
        recency_bias=150,
        gamma=0.975,
        weight_decay=0.03,  # With 0.1, a finger or a fish does not learn to aim.
        initial_entropy_scale=0.0,
        target_entropy_scale=1.0,
    ),
    # Only an upright hopper is rewarded. In long episodes it mostly lies on the ground.
    "dmc HopperHop no-images": dict(train_max_episode_steps=100),
    "dmc HopperStand no-images": dict(train_max_episode_steps=150),
    "BipedalWalker-v3": dict(
        total_timesteps=650_000,
        updates_per_step=0.125,
        hidden_sizes=(64, 64),
        gamma=0.98,
        reward_clip=1.0,  # A fall costs 100. Felt in full, that teaches a walker to kneel.
        eval_episodes=100,
        eval_num_envs=50,
    ),
    "hindsight": dict(her_goals=4),
    "goals": dict(
        gamma=0.95,
        noise_hold=4,
        learning_rate=1e-3,
        updates_per_step=0.75,
        batch_size=256,
    ),
    "goals long": dict(gamma=0.99),  # The way through a maze is longer than 20 steps.
    "images": dict(
        total_timesteps=25_000,
        num_envs=4,
        buffer_size=100_000,
        learning_starts=1000,
        learning_rate=1e-3,
        batch_size=128,
        hidden_sizes=(256, 256),
        log_every_steps=500,
    ),
    "dmc images": dict(
        frame_stack=3,
        action_repeat=4,
        updates_per_step=1.5,  # Pictures are expensive to draw, so each is learned from more often.
        batch_size=64,
        recency_bias=1,
        gamma=0.97,
        noise_hold=4,
        weight_decay=0.1,
        initial_entropy_scale=None,
        target_entropy_scale=0.5,
    ),
    "dataset": dict(updates_per_step=2.0, learning_starts=1000, restarts=0),  # for few new steps
    # After FlashSAC: few large updates, which a GPU makes almost for free.
    "gpu no-images no-goals": dict(batch_size=1024, hidden_sizes=(256, 256), learning_rate=1e-3),
    "envpool gpu no-images no-goals": dict(num_envs=64, overlap=True),
    "jax gpu no-images no-goals": dict(
        total_timesteps=20_000_000,
        num_envs=1024,
        updates_per_step=2 / 1024,
        batch_size=2048,
        buffer_size=4_000_000,
        learning_starts=50_000,
        log_every_steps=100_000,
    ),
}

# A stored run that lacks one of these settings behaved as it does with this value.
LEGACY: dict[str, Any] = dict(
    normalise_returns=False, noise_hold=1, weight_decay=0.0, her_goals=0, pad_images=False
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
