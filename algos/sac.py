# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "envpool>=1.2.5", "flax>=0.12.8", "gymnasium>=1.3", "imageio[ffmpeg]", "jax>=0.10.2",
#     "numpy>=2", "optax>=0.2.9", "psutil", "pygame-ce", "tensorboardX", "tqdm", "tyro>=1.0",
#     "wandb>=0.32",
# ]
# ///
"""SAC: Soft Actor-Critic with a learned temperature.

Haarnoja et al., 2018 (arXiv 1812.05905), whose equation numbers are used below. Departures from the
paper: targets sum n rewards, the actor is updated less often than the critics, the critics' layers
and the observations are normalised, learning rates anneal, and steps and updates come in bursts.

    python sac.py --env-id CartpoleSwingup-v1
    python sac.py --env-id WalkerWalk-v1 --action-repeat 2 --time-budget 10m --run-dir runs/walker
    python sac.py --watch runs/walker --capture-video
"""

from __future__ import annotations

import time

LAUNCH_TIME = time.monotonic()  # Time budgets include the imports.

import contextlib
import ctypes
import dataclasses
import difflib
import fcntl
import hashlib
import importlib.metadata
import inspect
import json
import math
import multiprocessing.resource_tracker
import operator
import os
import pkgutil
import resource
import secrets
import signal
import sys
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import tyro
from gymnasium import spaces
from gymnasium.vector.async_vector_env import AsyncState
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

# ==================================================================================================
# Settings
# ==================================================================================================

ALGORITHM = "sac"


@dataclasses.dataclass(frozen=True)
class Settings:
    num_envs: Count = 16
    """environments stepped together"""
    num_steps: Count = 8
    """steps of each environment between bursts of updates"""
    updates_per_step: Positive = 0.125
    """critic updates for each environment step, whatever --num-envs is"""
    batch_size: Count = 256
    """transitions in an update"""
    buffer_size: Count = 1_000_000
    """steps that the replay buffer holds"""
    learning_starts: Whole = 5000
    """steps of uniformly random actions before the first update"""
    learning_rate: Positive = 1e-3
    """Adam's step size at the start"""
    policy_lr: Positive | None = None
    """the actor's step size, if not --learning-rate"""
    q_lr: Positive | None = None
    """the critics' and the temperature's step size, if not --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rates to zero as the budget is spent"""
    gamma: Fraction = 0.99
    """discount factor"""
    n_step: Count = 3
    """rewards summed before a target bootstraps"""
    tau: Fraction = 0.01
    """how far the target critics move to the critics at each update"""
    policy_frequency: Count = 2
    """policy delay: critic updates for each actor update"""
    alpha: Positive = 0.05
    """the temperature, or its starting value when it is learned"""
    autotune: bool = True
    """learn the temperature"""
    target_entropy_scale: Number = 1.0
    """the learned temperature aims at an entropy of minus this for each action dimension"""
    hidden_sizes: tuple[Count, ...] = (128, 128)
    """layer widths of the actor, and of each critic"""
    normalise_observations: bool = True
    """standardise observations by their running mean and deviation"""
    reward_clip: Positive | None = None
    """clip training rewards to plus or minus this; logged returns are never clipped"""

    def check(self) -> None:
        rows = max(math.ceil(self.learning_starts / self.num_envs), self.num_steps + self.n_step)
        require(
            self.buffer_size >= rows * self.num_envs,
            f"--buffer-size must be at least {rows * self.num_envs}, to hold the warm-up "
            "(--learning-starts) and one burst of steps from every environment.",
        )

    def tied_to_weights(self) -> list[str]:
        """The settings without which trained weights would mean something else."""
        return ["hidden_sizes", "normalise_observations"]


# A preset applies when each word of its name is the run's environment id, envpool family, backend
# or device. Later presets beat earlier ones, and flags beat them all.
PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": dict(total_timesteps=60_000),
    "CartpoleSwingup-v1": dict(
        total_timesteps=200_000,
        action_repeat=4,
        num_steps=16,
        updates_per_step=0.25,
        batch_size=128,
        hidden_sizes=(64, 64),
        learning_rate=2e-3,
        gamma=0.97,
        n_step=2,
        tau=0.02,
        alpha=1.0,  # A cold start can settle for a slow swing.
    ),
    "CheetahRun-v1": dict(
        total_timesteps=900_000,
        action_repeat=4,
        num_steps=16,
        updates_per_step=0.25,
        batch_size=128,
        learning_rate=2e-3,
        gamma=0.97,
        n_step=1,
        tau=0.02,
    ),
    "BipedalWalker-v3": dict(
        total_timesteps=650_000,
        num_steps=16,
        batch_size=128,
        hidden_sizes=(64, 64),
        learning_rate=2e-3,
        gamma=0.98,
        tau=0.02,
        alpha=0.02,
        autotune=False,  # A learned temperature falls before the walker has found a gait.
        reward_clip=1.0,
        eval_episodes=100,
        eval_num_envs=50,
    ),
}

# ==================================================================================================
# Algorithm
# ==================================================================================================


class SquashedGaussian(NamedTuple):
    """tanh of a normal variable. mean and log_std: (batch, actions)."""

    mean: Array
    log_std: Array

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """An action and its log-probability (appendix C), from standard normal noise."""
        unsquashed = self.mean + jnp.exp(self.log_std) * noise
        log_density = -0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
        return jnp.tanh(unsquashed), jnp.sum(log_density - log_slope, axis=-1)


def scaled(gain: float) -> nn.initializers.Initializer:
    """Weights as long as orthogonal ones of this gain, without a QR decomposition to compile."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")


class Actor(nn.Module):
    settings: Settings
    action_size: int

    @nn.compact
    def __call__(self, features: Array) -> SquashedGaussian:
        for size in self.settings.hidden_sizes:
            features = nn.relu(nn.Dense(size, kernel_init=scaled(1.0))(features))
        outputs = nn.Dense(2 * self.action_size, kernel_init=scaled(0.1))(features)
        mean, spread = jnp.split(outputs, 2, axis=-1)
        return SquashedGaussian(mean, log_std=-1.5 + 3.5 * jnp.tanh(spread))  # from -5 to 2


class TwinCritics(nn.Module):
    """(batch, features) and (batch, actions) -> two independent Q-values, (2, batch)."""

    settings: Settings

    @nn.compact
    def __call__(self, observation: Array, action: Array) -> Array:
        values = []
        for _ in range(2):
            features = jnp.concatenate([observation, action], axis=-1)
            for size in self.settings.hidden_sizes:
                features = nn.Dense(size, kernel_init=scaled(1.0))(features)
                features = nn.relu(nn.RMSNorm(use_scale=False)(features))
            values.append(nn.Dense(1, kernel_init=scaled(1.0))(features)[:, 0])
        return jnp.stack(values)


class Agent(NamedTuple):
    """What training produces: enough to act, or to start another run from."""

    actor: Any
    critics: Any
    target_critics: Any
    log_temperature: Array
    observation_moments: Moments


class Row(NamedTuple):
    """An observation, how it came about, and the action then taken. Each is stored only once."""

    observation: Array
    reward: Array
    terminated: Array
    valid: Array  # False for an episode's first observation, which no action led to
    action: Array


class Batch(NamedTuple):
    observation: Array
    action: Array
    reward: Array  # the discounted sum over the window
    discount: Array  # of the value at the window's end
    next_observation: Array
    valid: Array  # False where the environment ignored the action and reset


class Replay(NamedTuple):
    """A ring of rows, (capacity, envs, ...), in the order of time."""

    rows: Row
    position: Array  # where the next row goes
    filled: Array

    def add(self, new: Row) -> Replay:
        capacity, count = len(self.rows.valid), len(new.valid)
        places = (self.position + jnp.arange(count)) % capacity
        rows = jax.tree.map(lambda ring, part: ring.at[places].set(part), self.rows, new)
        filled = jnp.minimum(self.filled + count, capacity)
        return Replay(rows, (self.position + count) % capacity, filled)

    def windows(self, starts: Array, envs: Array, n_step: int, gamma: float) -> Batch:
        """n-step transitions that begin `starts` rows after the oldest and stay in one episode."""
        rows, capacity = self.rows, len(self.rows.valid)
        first = (self.position - self.filled + starts) % capacity
        following = (first + 1 + jnp.arange(n_step)[:, None]) % capacity
        in_episode = jnp.cumsum(~rows.valid[following, envs], axis=0) == 0
        length = in_episode.sum(axis=0)
        last = (first + length) % capacity
        discounted = gamma ** jnp.arange(n_step)[:, None] * rows.reward[following, envs]
        return Batch(
            observation=rows.observation[first, envs],
            action=rows.action[first, envs],
            reward=jnp.sum(discounted, axis=0, where=in_episode),
            discount=jnp.where(rows.terminated[last, envs], 0, gamma**length),
            next_observation=rows.observation[last, envs],
            valid=length > 0,
        )

    def sample(self, settings: Settings, size: int, key: Array) -> Batch:
        """The newest rows are left out until their windows are complete."""
        choices = (self.filled - settings.n_step) * settings.num_envs
        starts, envs = jnp.divmod(jax.random.randint(key, (size,), 0, choices), settings.num_envs)
        return self.windows(starts, envs, settings.n_step, settings.gamma)


class Learner(NamedTuple):
    agent: Agent
    actor_optimiser: optax.OptState
    critic_optimiser: optax.OptState
    temperature_optimiser: optax.OptState
    updates_owed: Array  # what the last burst left over, so that any ratio holds on average
    replay: Replay
    key: Array


def td_target(batch: Batch, next_q: Array, next_log_probability: Array, alpha: Array) -> Array:
    """y = r + gamma^n (min Q'(s', a') - alpha log pi(a'|s')). next_q: (2, batch)."""
    return batch.reward + batch.discount * (next_q.min(axis=0) - alpha * next_log_probability)


def critic_loss(q: Array, target: Array, valid: Array) -> Array:
    """Equation 5, summed over both critics. q: (2, batch)."""
    return 0.5 * masked_mean(jnp.sum((q - target) ** 2, axis=0), valid)


def actor_loss(q: Array, log_probability: Array, alpha: Array, valid: Array) -> Array:
    """Equation 9, at actions drawn from the policy. q: (2, batch)."""
    return masked_mean(alpha * log_probability - q.min(axis=0), valid)


def temperature_loss(log_temperature: Array, entropy: Array, target_entropy: float) -> Array:
    """Equation 18, in log alpha: the temperature rises while the entropy is below its target."""
    return log_temperature * (entropy - target_entropy)


def target_entropy(settings: Settings, env: Environment) -> float:
    return -settings.target_entropy_scale * env.action_size


def learning_rates(settings: Settings, spent: Array) -> tuple[Array, Array]:
    """The actor's and the critics', given the share of the budget spent."""
    share = 1 - spent if settings.anneal_lr else jnp.ones_like(spent)
    default = settings.learning_rate
    return share * (settings.policy_lr or default), share * (settings.q_lr or default)


ADAM = optax.scale_by_adam()


def descend(weights: Any, gradients: Any, state: optax.OptState, rate: Array) -> tuple[Any, Any]:
    direction, state = ADAM.update(gradients, state)
    return optax.tree.add_scale(weights, -rate, direction), state


def init_agent(settings: Settings, env: Environment, key: Array) -> Agent:
    require(
        env.action_choices is None and env.bounded.all(),
        f"SAC squashes actions with tanh, so it needs a bounded Box, not {env.action_space}. "
        "Use ppo.py.",
    )
    require(not env.has_images, "SAC has no image encoder, and stores float32. Use ppo.py.")
    observation, action = jnp.zeros((1, *env.observation_shape)), jnp.zeros((1, env.action_size))
    actor_key, critic_key = jax.random.split(key)
    critics = TwinCritics(settings).init(critic_key, observation, action)
    return Agent(
        actor=Actor(settings, env.action_size).init(actor_key, observation),
        critics=critics,
        target_critics=critics,
        log_temperature=jnp.float32(math.log(settings.alpha)),
        observation_moments=Moments.empty(env.observation_shape),
    )


def free_memory() -> int:
    """Bytes that are free on the GPU, or else on the machine or in its container."""
    if stats := jax.devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def init_replay(settings: Settings, env: Environment) -> Replay:
    size = settings.buffer_size * (4 * (env.observation_shape[0] + env.action_size + 1) + 2)
    require(
        size < 0.8 * free_memory(),
        f"A replay buffer of {settings.buffer_size:,} steps takes {size / 1e9:,.1f} GB, and the "
        f"device has {free_memory() / 1e9:.1f} GB free. Lower --buffer-size.",
    )
    shape = (settings.buffer_size // settings.num_envs, settings.num_envs)
    rows = Row(
        observation=jnp.zeros((*shape, *env.observation_shape)),
        reward=jnp.zeros(shape),
        terminated=jnp.zeros(shape, bool),
        valid=jnp.zeros(shape, bool),
        action=jnp.zeros((*shape, env.action_size)),
    )
    return Replay(rows, position=jnp.int32(0), filled=jnp.int32(0))


def init_learner(settings: Settings, env: Environment, agent: Agent, key: Array) -> Learner:
    if not settings.autotune:
        agent = agent._replace(log_temperature=jnp.float32(math.log(settings.alpha)))
    return Learner(
        agent=agent,
        actor_optimiser=ADAM.init(agent.actor),
        critic_optimiser=ADAM.init(agent.critics),
        temperature_optimiser=ADAM.init(agent.log_temperature),
        updates_owed=jnp.float32(0),
        replay=init_replay(settings, env),
        key=key,
    )


def normalise(settings: Settings, agent: Agent, observation: Array) -> Array:
    if not settings.normalise_observations:
        return observation
    return agent.observation_moments.standardise(observation)


def policy(settings: Settings, env: Environment, weights: Any, features: Array) -> Any:
    return Actor(settings, env.action_size).apply(weights, features)


def q_values(settings: Settings, weights: Any, features: Array, action: Array) -> Any:
    return TwinCritics(settings).apply(weights, features, action)


def act(settings: Settings, env: Environment, agent: Agent, observation: Array) -> Array:
    """The deterministic action, for evaluation."""
    features = normalise(settings, agent, observation)
    return jnp.tanh(policy(settings, env, agent.actor, features).mean)


def is_warm(settings: Settings, replay: Replay) -> Array:
    has_a_window = replay.filled > settings.n_step
    return has_a_window & (replay.filled * settings.num_envs >= settings.learning_starts)


def collect(
    settings: Settings, env: Environment, learner: Learner, state: EnvState, key: Array
) -> tuple[Learner, EnvState, TimeStep]:
    """Take a burst of steps into the replay buffer and the observation statistics."""
    agent, warm = learner.agent, is_warm(settings, learner.replay)

    def step(state: EnvState, noise: Array) -> tuple[EnvState, Any]:
        last = state.last
        features = normalise(settings, agent, last.observation)
        action, _ = policy(settings, env, agent.actor, features).sample(noise)
        uniform = jax.lax.erf(noise / math.sqrt(2))  # from -1 to 1
        action = jnp.where(warm, action, uniform)
        limit = settings.reward_clip or math.inf
        reward = jnp.clip(last.reward, -limit, limit)
        row = Row(last.observation, reward, last.terminated, last.valid, action)
        state = env.step(state, action)
        return state, (row, state.last)

    noises = jax.random.normal(key, (settings.num_steps, settings.num_envs, env.action_size))
    state, (rows, steps) = jax.lax.scan(step, state, noises)
    moments = agent.observation_moments.update(rows.observation, steps.valid)
    agent = agent._replace(observation_moments=moments)
    return learner._replace(agent=agent, replay=learner.replay.add(rows)), state, steps


def update_critics(
    settings: Settings, env: Environment, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent
    next_policy = policy(settings, env, agent.actor, batch.next_observation)
    next_action, next_log_probability = next_policy.sample(noise)
    next_q = q_values(settings, agent.target_critics, batch.next_observation, next_action)
    target = td_target(batch, next_q, next_log_probability, jnp.exp(agent.log_temperature))

    def loss(critics: Any) -> tuple[Array, Array]:
        q = q_values(settings, critics, batch.observation, batch.action)
        return critic_loss(q, target, batch.valid), masked_mean(q.mean(axis=0), batch.valid)

    (value, mean_q), gradients = jax.value_and_grad(loss, has_aux=True)(agent.critics)
    critics, optimiser = descend(agent.critics, gradients, learner.critic_optimiser, rate)
    targets = optax.incremental_update(critics, agent.target_critics, settings.tau)
    agent = agent._replace(critics=critics, target_critics=targets)
    metrics = {"loss/critic": value, "loss/mean_q": mean_q}
    return learner._replace(agent=agent, critic_optimiser=optimiser), metrics


def update_actor(
    settings: Settings, env: Environment, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent

    def loss(actor: Any) -> tuple[Array, Array]:
        action, log_probability = policy(settings, env, actor, batch.observation).sample(noise)
        q = q_values(settings, agent.critics, batch.observation, action)
        value = actor_loss(q, log_probability, jnp.exp(agent.log_temperature), batch.valid)
        return value, -masked_mean(log_probability, batch.valid)

    (value, entropy), gradients = jax.value_and_grad(loss, has_aux=True)(agent.actor)
    actor, optimiser = descend(agent.actor, gradients, learner.actor_optimiser, rate)
    learner = learner._replace(agent=agent._replace(actor=actor), actor_optimiser=optimiser)
    return learner, {"loss/actor": value, "loss/entropy": entropy}


def update_temperature(
    settings: Settings, env: Environment, rate: Array, learner: Learner, entropy: Array
) -> tuple[Learner, Metrics]:
    log_temperature, optimiser = learner.agent.log_temperature, learner.temperature_optimiser
    loss = jax.value_and_grad(temperature_loss)
    value, gradient = loss(log_temperature, entropy, target_entropy(settings, env))
    if settings.autotune:
        log_temperature, optimiser = descend(log_temperature, gradient, optimiser, rate)
    agent = learner.agent._replace(log_temperature=log_temperature)
    metrics = {"loss/temperature": value, "train/temperature": jnp.exp(log_temperature)}
    return learner._replace(agent=agent, temperature_optimiser=optimiser), metrics


def update(
    settings: Settings, env: Environment, learner: Learner, spent: Array
) -> tuple[Learner, Metrics]:
    """One round: --policy-frequency critic updates, then one of the actor and the temperature."""
    key, batch_key, noise_key = jax.random.split(learner.key, 3)
    delay, (policy_lr, q_lr) = settings.policy_frequency, learning_rates(settings, spent)
    samples = learner.replay.sample(settings, delay * settings.batch_size, batch_key)
    samples = samples._replace(
        observation=normalise(settings, learner.agent, samples.observation),
        next_observation=normalise(settings, learner.agent, samples.next_observation),
    )
    noises = jax.random.normal(noise_key, (delay + 1, settings.batch_size, env.action_size))

    for index in range(delay):
        batch = jax.tree.map(operator.itemgetter(slice(index, None, delay)), samples)
        learner, metrics = update_critics(settings, env, q_lr, learner, batch, noises[index])
    learner, actor_metrics = update_actor(settings, env, policy_lr, learner, batch, noises[-1])
    entropy = actor_metrics["loss/entropy"]
    learner, temperature_metrics = update_temperature(settings, env, q_lr, learner, entropy)
    rates = {"train/policy_lr": policy_lr, "train/q_lr": q_lr}
    return learner._replace(key=key), metrics | actor_metrics | temperature_metrics | rates


def iterate(
    settings: Settings, env: Environment, learner: Learner, state: EnvState, spent: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """One iteration, compiled as a whole. `spent` is the share of the budget used so far."""
    key, action_key = jax.random.split(learner.key)
    earned = is_warm(settings, learner.replay) * settings.updates_per_step
    learner, state, steps = collect(settings, env, learner._replace(key=key), state, action_key)
    owed = learner.updates_owed + earned * steps.reward.size
    rounds, owed = jnp.divmod(owed, settings.policy_frequency)

    def one_round(_: int, carry: tuple[Learner, Metrics]) -> tuple[Learner, Metrics]:
        return update(settings, env, carry[0], spent)

    no_metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(one_round, 0, (learner, {}))[1])
    learner, metrics = jax.lax.fori_loop(0, rounds.astype(int), one_round, (learner, no_metrics))
    metrics["train/updates"] = optax.tree.get(learner.critic_optimiser, "count")
    return learner._replace(updates_owed=owed), state, steps, metrics | {"updated": rounds > 0}


# ==================================================================================================
# Runtime: the same text in every algorithm file, and no part of the algorithm. You may stop here.
# From above it uses ALGORITHM, Settings, PRESETS, init_agent, init_learner, iterate and act.
# ==================================================================================================

FORMAT = 1  # of the run folder and its checkpoints
Metrics = dict[str, Any]


class UsageError(Exception):
    """A mistake in the call: exit status 2."""


class RunError(Exception):
    """A run that cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


# ---- Flags ---------------------------------------------------------------------------------------


def flag_type(name: str, parse: Callable, meaning: str, accept: Callable = math.isfinite) -> Any:
    """Teach tyro to read one kind of value, and to say what it expected."""

    def read(words: list[str]) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if accept(value := parse(words[0])):
                return value
        raise ValueError(f"expected {meaning}, not {words[0]!r}")

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=name,
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int | float | dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def parse_whole(text: str) -> int:
    return int(float(text)) if float(text).is_integer() and not text.isdigit() else int(text)


def parse_seconds(text: str) -> float:
    unit = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)


def parse_json(text: str) -> Any:
    return json.loads(json.dumps(json.loads(text), allow_nan=False))


def is_positive(number: float) -> bool:
    return 0 < number < math.inf


Whole = Annotated[int, flag_type("N", parse_whole, "a whole number from 0", lambda n: n >= 0)]
Count = Annotated[int, flag_type("N", parse_whole, "a whole number from 1", is_positive)]
Number = Annotated[float, flag_type("X", float, "a finite number")]
Positive = Annotated[float, flag_type("X", float, "a number above 0", is_positive)]
NonNegative = Annotated[float, flag_type("X", float, "0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, flag_type("X", float, "a number from 0 to 1", lambda x: 0 <= x <= 1)]
Seconds = Annotated[float, flag_type("TIME", parse_seconds, "a time like 90s or 2h", is_positive)]
Json = Annotated[
    dict, flag_type("JSON", parse_json, 'JSON like {"a": 1}', lambda x: type(x) is dict)
]


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    env_id: str = "BipedalWalker-v3"
    """an envpool or Gymnasium id, module:Id-v0, or a JAX environment"""
    env_backend: Literal["auto", "envpool", "gymnasium", "jax"] = "auto"
    """auto takes envpool where it knows the id, and otherwise Gymnasium"""
    env_kwargs: Json = dataclasses.field(default_factory=dict)
    """arguments for the environment"""
    action_repeat: Count = 1
    """repeat each action and sum the rewards, never across an episode's end"""
    async_envs: bool = False
    """give each Gymnasium environment a process of its own"""
    seed: Whole = 1
    """seed of the learner and of all environments"""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """where the learner runs"""
    total_timesteps: Whole | None = None
    """step budget, rounded up to whole iterations; the preset's, or 1e6"""
    time_budget: Seconds | None = None
    """wall-clock budget from launch, such as 600, 90s or 2h; alone, it lifts the step budget"""
    eval_every_steps: Whole = 0
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: Count = 10
    """episodes in an evaluation"""
    eval_num_envs: Count = 10
    """environments that share those episodes"""
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)
    """laid over --env-kwargs for evaluation"""
    eval_env_backend: Literal["envpool", "gymnasium", "jax"] | None = None
    """evaluate on another source than the one trained on"""
    eval_max_episode_steps: Count = 100_000
    """give up on an evaluation episode that never ends"""
    log_every_steps: Count = 4000
    """steps between rows of metrics"""
    log_info: tuple[str, ...] = ()
    """also log these info values at episode ends"""
    checkpoint_every_seconds: NonNegative = 60.0
    """time between checkpoints"""
    keep_checkpoints: Count = 3
    """how many to keep, besides the best by evaluation"""
    exp_name: str = ALGORITHM
    """a name for the run"""
    run_dir: str | None = None
    """the run's folder; by default a new one under runs/"""
    resume: str | None = None
    """continue the run in this folder, with its stored settings"""
    init_from: str | None = None
    """start a new run from the weights and normaliser in this folder"""
    watch: str | None = None
    """do not train: evaluate the run in this folder"""
    checkpoint: Literal["last", "best"] = "last"
    """which checkpoint --watch and --init-from load"""
    render: bool = False
    """show the first evaluation environment in a window"""
    capture_video: bool = False
    """write the first evaluation environment's episodes as MP4"""
    render_fps: Positive | None = None
    """environment steps a second in windows and videos, if not the environment's own"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "jitrl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B user or team"""
    print_config: bool = False
    """check the flags, print the resolved settings as JSON, and exit"""


MAY_CHANGE_ON_RESUME = (
    *("total_timesteps", "time_budget", "device", "async_envs", "resume", "print_config"),
    *("eval_", "log_", "checkpoint_", "keep_", "render", "capture_", "track", "wandb_"),
)


def resolve_flags(arguments: Sequence[str]) -> Flags:
    """Parse twice: to learn which presets or stored run supply the defaults, then over those."""
    parse = partial(tyro.cli, Flags, args=arguments, description=__doc__)
    given = parse()
    folders = [path for path in (given.resume, given.watch, given.init_from) if path is not None]
    require(len(folders) <= 1, "Give only one of --resume, --watch and --init-from.")
    stored = read_stored_flags(Path(folders[0])) if folders else Flags()

    if given.resume:
        defaults = stored
        fixed = [name for name in vars(stored) if not name.startswith(MAY_CHANGE_ON_RESUME)]
    elif given.watch:
        quiet: Metrics = dict(device="auto", render=False, capture_video=False, checkpoint="last")
        defaults, fixed = dataclasses.replace(stored, **quiet), stored.tied_to_weights()
    else:
        defaults, fixed = Flags(env_id=stored.env_id), []
    flags = parse(default=defaults)
    for name in fixed:
        require(
            getattr(flags, name) == getattr(stored, name),
            f"--{name.replace('_', '-')} cannot change: this run has {getattr(stored, name)}. "
            "Leave the flag out, or start a new run with --init-from.",
        )

    select_device(flags.device)
    backend = find_backend(flags.env_id, flags.env_backend)
    find_backend(flags.env_id, flags.eval_env_backend or backend)
    family = envpool_family(flags.env_id) if backend == "envpool" else None
    preset: Metrics = {"total_timesteps": 1_000_000}
    for name, values in PRESETS.items():
        if set(name.split()) <= {flags.env_id, family, backend, jax.default_backend()}:
            preset |= values
    if not (given.resume or given.watch):
        inherited = stored.tied_to_weights() if given.init_from else []
        preset |= {name: getattr(stored, name) for name in inherited}
        init_from = given.init_from and os.path.abspath(given.init_from)
        flags = parse(default=dataclasses.replace(defaults, **preset))
        flags = dataclasses.replace(flags, init_from=init_from)
    only_time_given = given.time_budget and given.total_timesteps is None
    if only_time_given and flags.total_timesteps == preset["total_timesteps"]:
        flags = dataclasses.replace(flags, total_timesteps=None)
    flags.check()
    return dataclasses.replace(flags, env_backend=backend)


def select_device(device: str) -> None:
    # Left alone, JAX takes most of a GPU at once and a second run finds none.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    require(
        device != "gpu" or jax.default_backend() == "gpu",
        "JAX sees no GPU. Install jax[cuda12], or leave out --device gpu.",
    )


def derive_seed(seed: int, *purpose: int) -> int:
    """Environment i gets seed + i, so neighbouring seeds would share most of their streams."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0]) % 2_000_000_000


# ---- Running statistics --------------------------------------------------------------------------


def masked_mean(values: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)


def select(mask: Array, chosen: Any, otherwise: Any) -> Any:
    """jnp.where over the leading axis of two pytrees."""
    return jax.tree.map(partial(jax.vmap(jnp.where), mask), chosen, otherwise)


class Moments(NamedTuple):
    """Mean and variance of a stream, merged as in Chan et al., 1979, which is safe in float32."""

    mean: Array
    variance: Array
    samples: Array

    @staticmethod
    def empty(shape: tuple[int, ...]) -> Moments:
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)

    def standardise(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) / self.deviation, -10, 10)

    def update(self, values: Array, valid: Array) -> Moments:
        """values: (*valid.shape, *mean.shape)."""
        weights = valid / jnp.maximum(valid.sum(), 1)
        average = partial(jnp.tensordot, weights, axes=valid.ndim, precision="highest")
        mean = average(values)
        variance = average((values - mean) ** 2)
        samples = self.samples + valid.sum()
        share, shift = valid.sum() / jnp.maximum(samples, 1), mean - self.mean
        variance = (1 - share) * self.variance + share * (variance + (1 - share) * shift**2)
        return Moments(self.mean + share * shift, variance, samples)


# ---- Environments --------------------------------------------------------------------------------


class Outcome(NamedTuple):
    """What a source returns from a step. Every array begins with (envs,)."""

    observation: Any
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Array]
    score: Array  # the reward before any clipping by Atari
    game_over: Array  # the end of an episode, but not when Atari only takes a life


class TimeStep(NamedTuple):
    """What followed an action. Every array begins with (envs,).

    An episode's last step carries its true final observation. The step after that ignores its
    action and carries the next episode's first observation: it is not `valid`.
    """

    observation: Array
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    game_over: Array
    report: dict[str, Array]  # "return", "length" and info values, to be logged at game_over

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class EnvState(NamedTuple):
    simulator: Any
    last: TimeStep


def make_outcome(result: Sequence[Any], keys: Sequence[str]) -> Outcome:
    """From Gymnasium's five values. An info value that is missing becomes NaN."""
    observation, reward, terminated, truncated, info = result
    reward, missing = reward.astype("float32"), np.full(len(reward), np.nan, "float32")
    values = {key: info.get(key, missing).astype("float32").reshape(len(reward)) for key in keys}
    terminated, truncated = terminated.astype(bool), truncated.astype(bool)
    done = terminated | truncated
    return Outcome(observation, reward, terminated, truncated, values, reward, done)


def to_32_bits(tree: Any) -> Any:
    narrower = {"float64": "float32", "int64": "int32"}
    return jax.tree.map(
        lambda array: array.astype(narrower.get(array.dtype.name, array.dtype)), tree
    )


def call_host(function: Callable, like: Any, argument: Array) -> Any:
    """Call Python from compiled code, for a result that is shaped `like` this one, in 32 bits."""
    like = to_32_bits(like)
    if jax.default_backend() != "cpu":
        return io_callback(lambda argument: to_32_bits(function(argument)), like, argument)

    # A CPU can lend its buffers to Python. io_callback's transfers would outlast many simulators.
    def fill(_: Any, buffers: Any, argument: Any) -> None:
        values = jax.tree.leaves(function(np.asarray(argument)))
        for buffer, value in zip(jax.tree.leaves(buffers), values, strict=True):
            np.asarray(buffer)[...] = value

    return buffer_callback(fill, like, has_side_effect=True)(argument)


def load(name: str, remedy: str) -> Any:
    """Import a module, or module:attribute, at the moment that it is needed."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


def load_envpool() -> Any:
    with contextlib.suppress(OSError):  # Without this, envpool 1.2.5 exits when MuJoCo renders.
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    remedy = "Install it and its system libraries (on Debian, libegl1 and libopengl0)"
    return load("envpool", f"{remedy}, or choose another --env-backend.")


def envpool_family(env_id: str) -> str:
    """Such as atari, box2d or dmc."""
    return load_envpool().registration.registry.specs[env_id][0].rpartition(".")[2]


def find_jax_class(env_id: str) -> Any:
    offered = importlib.metadata.entry_points(group="jitrl.jax_envs")
    if env_id in offered.names or ":" in env_id:
        path = offered[env_id].value if env_id in offered.names else env_id
        return load(path, "A JAX environment is module:Class, installed or in this folder.")
    gymnax = load("gymnax", f"Install it, or give module:Class or one of {sorted(offered.names)}.")
    require_known(env_id, "jax", [*gymnax.registered_envs, *offered.names])
    return type(gymnax.make(env_id)[0])


def find_backend(env_id: str, backend: str) -> Any:
    """The source that will serve this id."""
    if backend == "jax":
        find_jax_class(env_id)
        return backend
    module, _, name = env_id.rpartition(":")
    known: dict[str, str] = {}
    if backend != "envpool":
        if module:
            load(module, "It must be installed, or lie in the current folder.")
        known |= dict.fromkeys(gymnasium.registry, "gymnasium")
    if backend == "envpool" or (backend == "auto" and not module):
        known |= dict.fromkeys(load_envpool().list_all_envs(), "envpool")
    require_known(name, backend, list(known))
    return known[name]


def require_known(env_id: str, backend: str, known: list[str]) -> None:
    if env_id not in known:
        spellings = {name.lower(): name for name in known}
        nearest = [spellings[n] for n in difflib.get_close_matches(env_id.lower(), spellings, 3, 0)]
        where = "" if backend == "auto" else f" for {backend}"
        raise UsageError(f"Unknown environment {env_id!r}{where}. Nearest: {', '.join(nearest)}.")


class EnvpoolSource:
    """C++ simulators on CPU threads, called from compiled code. The state is only a token."""

    def __init__(self, flags: Flags, keys: list[str], seed: int, pictures: bool) -> None:
        options = flags.env_kwargs | ({"render_mode": "rgb_array"} if pictures else {})
        if hasattr(os, "sched_getaffinity"):  # envpool would count cores that are not ours.
            options.setdefault("num_threads", min(len(os.sched_getaffinity(0)), flags.num_envs))
        make = load_envpool().make_gymnasium
        self.envs = make(flags.env_id, num_envs=flags.num_envs, seed=seed, **options)
        self.observation_space = self.envs.observation_space
        self.action_space = self.envs.action_space
        self.keys, self.family = keys, envpool_family(flags.env_id)
        self.frame_rate = {"atari": 15, "box2d": 50, "dmc": 50}.get(self.family, 30)
        # envpool copies float64 into whatever buffer it is handed, so XLA must expect float64.
        with jax.enable_x64(True):
            self.handle, _, _, self.xla_step = self.envs.xla()

    def reset(self) -> tuple[Any, Any]:
        return self.handle, to_32_bits(self.envs.reset()[0])

    def step(self, handle: Array, action: Array, active: Array | None) -> tuple[Array, Outcome]:
        dtype = self.action_space.dtype if isinstance(self.action_space, spaces.Box) else "int32"

        def step_all(handle: Array, action: Array) -> Any:
            with jax.enable_x64(True):
                return to_32_bits(self.xla_step(handle, action.astype(dtype)))

        def step_active(handle: Array, action: Array, active: Array) -> Any:
            result = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes[1])
            if (ids := np.flatnonzero(np.asarray(active)).astype("int32")).size:
                rows = self.envs.step(np.asarray(action, dtype)[ids], ids)
                for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(rows), strict=True):
                    whole[ids] = part
            return handle, result

        if active is None:
            handle, result = step_all(handle, action)
        else:
            # XLA cannot leave an environment out, so around episode ends Python does the stepping.
            shapes = jax.eval_shape(step_all, handle, action)
            step_some = partial(io_callback, step_active, shapes, active=active)
            handle, result = jax.lax.cond(active.all(), step_all, step_some, handle, action)
        outcome, info = make_outcome(result, self.keys), result[-1]
        if self.family == "atari":
            game_over = (info["terminated"] > 0) | outcome.truncated
            outcome = outcome._replace(score=info["reward"], game_over=game_over)
        return handle, outcome

    def render(self) -> np.ndarray:
        return self.envs.render(env_ids=[0])[0]

    def close(self) -> None:
        self.envs.close()


LOST_WORKER = (EOFError, BrokenPipeError, ConnectionResetError)  # what its pipe raises


@contextlib.contextmanager
def naming_lost_workers(when: str) -> Iterator[None]:
    try:
        yield
    except LOST_WORKER as error:
        raise RunError(f"An environment's worker process died {when}.") from error


class GymnasiumSource:
    """A Gymnasium vector environment, called back from compiled code. It keeps its own state."""

    def __init__(self, flags: Flags, keys: list[str], seed: int, pictures: bool) -> None:
        options: Any = flags.env_kwargs | ({"render_mode": "rgb_array"} if pictures else {})
        if flags.action_repeat > 1:
            repeat = partial(gymnasium.wrappers.RepeatAction, num_repeats=flags.action_repeat)
            options |= {"vectorization_mode": "sync", "wrappers": [repeat]}
        if flags.async_envs:  # A fork would copy the locks of JAX's threads.
            options |= {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
        with signals_hidden_from_children():
            self.envs: Any = gymnasium.make_vec(flags.env_id, flags.num_envs, **options)
        mode = self.envs.metadata.get("autoreset_mode", "NextStep")
        if gymnasium.vector.AutoresetMode(mode) != gymnasium.vector.AutoresetMode.NEXT_STEP:
            raise ValueError("it must reset in the next step (AutoresetMode.NEXT_STEP)")
        self.observation_space = self.envs.single_observation_space
        self.action_space = self.envs.single_action_space
        self.keys, self.seed = keys, seed
        self.frame_rate = self.envs.metadata.get("render_fps") or 30
        self.error: Exception | None = None
        self.skip_when_stopping = False

    def reset(self) -> tuple[Any, Any]:
        with naming_lost_workers("during a reset"):
            observation, zeros = self.envs.reset(seed=self.seed)[0], np.zeros(self.envs.num_envs)
        self.last = make_outcome((observation, zeros, zeros, zeros, {}), self.keys)
        return None, to_32_bits(observation)

    def step(self, _: None, action: Array, active: None) -> tuple[None, Outcome]:
        return None, call_host(self.step_on_host, self.last, action)

    def step_on_host(self, action: Array) -> Outcome:
        """Compiled code cannot be left midway: after a fault it is fed the last outcome."""
        if self.error is None and not (self.skip_when_stopping and STOP_SIGNALS):
            try:
                *result, info = self.envs.step(np.array(action, self.action_space.dtype))
                given = [key for key in self.keys if key in info]
                info = {
                    key: np.where(info.get(f"_{key}", True), info[key], np.nan) for key in given
                }
                self.last = make_outcome((*result, info), self.keys)
            except Exception as error:
                self.error = error
        return self.last

    def render(self) -> np.ndarray:
        return self.envs.render()[0]

    def close(self) -> None:
        """After losing a worker, Gymnasium's close would raise, or wait for an answer for ever."""
        vector = self.envs.unwrapped
        has_workers = isinstance(vector, gymnasium.vector.AsyncVectorEnv)
        if not has_workers or vector._state == AsyncState.DEFAULT:  # No call is under way.
            with contextlib.suppress(*LOST_WORKER):
                self.envs.close()
        if has_workers:
            for worker in vector.processes:
                worker.kill()
                worker.join()
            vector.closed = True  # or its finaliser would try again


class JaxSource:
    """An environment with gymnax's interface, vectorised on the device."""

    envs, frame_rate = None, 30

    def __init__(self, flags: Flags, keys: list[str], seed: int, pictures: bool) -> None:
        require(not pictures, "JAX environments draw no pictures. Add --eval-env-backend envpool.")
        env_class, options = find_jax_class(flags.env_id), dict(flags.env_kwargs)
        arguments = options.keys() & inspect.signature(env_class).parameters
        self.env = env_class(**{name: options.pop(name) for name in arguments})
        self.params = self.env.default_params
        if options:
            self.params = dataclasses.replace(self.params, **options)
        self.observation_space = to_gymnasium_space(self.env.observation_space(self.params))
        self.action_space = to_gymnasium_space(self.env.action_space(self.params))
        self.keys, self.seed, self.num_envs = keys, seed, flags.num_envs

    def reset(self) -> tuple[Any, Any]:
        def start(key: Array) -> tuple[Any, Any]:
            keys = jax.random.split(key, self.num_envs + 1)
            observation, state = jax.vmap(self.env.reset, (0, None))(keys[1:], self.params)
            return (keys[0], state, observation, jnp.zeros(self.num_envs, bool)), observation

        return jax.jit(start)(jax.random.PRNGKey(self.seed))

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, Outcome]:
        """gymnax resets at once. Holding the new episode for a step gives envpool's convention."""
        key, state, held, ended = simulator
        keys = jax.random.split(key, self.num_envs + 1)
        step = jax.vmap(self.env.step, (0, 0, 0, None))
        observation, next_state, *result, info = step(keys[1:], state, action, self.params)
        shown = select(ended, held, info["final_observation"])
        outcome = make_outcome((shown, *result, info), self.keys)
        paused = jnp.zeros_like(ended) if active is None else ~active
        state, held = select(ended | paused, (state, held), (next_state, observation))
        ended = jnp.where(paused, ended, outcome.game_over & ~ended)
        return (keys[0], state, held, ended), outcome

    def close(self) -> None:
        """It holds only arrays."""


def to_gymnasium_space(space: Any) -> Any:
    match None if isinstance(space, spaces.Space) else type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "Box":
            low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
            return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)
        case "Dict":
            return spaces.Dict({k: to_gymnasium_space(part) for k, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(to_gymnasium_space, space.spaces))
    return space


def is_image(space: Any) -> bool:
    """Bytes with two or three axes, and large enough for the convolutions."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return is_bytes and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 36


def flatten(space: Any, observation: Any) -> Array:
    """One observation as a float32 vector: keys in sorted order, categories one-hot."""
    require(not is_image(space), "Images inside Dict or Tuple observations are not supported.")
    match space:
        case spaces.Dict():
            parts = [flatten(space[key], observation[key]) for key in sorted(space.keys())]
        case spaces.Tuple():
            parts = [flatten(*pair) for pair in zip(space.spaces, observation, strict=True)]
        case spaces.Discrete():
            parts = [jax.nn.one_hot(observation - int(space.start), int(space.n)).ravel()]
        case spaces.MultiDiscrete():
            indices = (observation - space.start).ravel()
            parts = [jax.nn.one_hot(indices[i], n) for i, n in enumerate(space.nvec.flat)]
        case spaces.Box() | spaces.MultiBinary():
            parts = [jnp.ravel(observation)]
        case _:
            raise UsageError(f"{type(space).__name__} observations are not supported. Use a Box.")
    return jnp.concatenate(parts).astype(jnp.float32)


class Environment:
    """Any source, as the algorithms see it.

    Observations are float32 vectors, or uint8 images as (height, width, channels). An action is a
    vector of `action_size`: indices below `action_choices`, or else numbers, with -1 and 1 standing
    for the bounds of the space.
    """

    source: Any

    def __init__(self, flags: Flags, seed: int, pictures: bool = False) -> None:
        sources = {"envpool": EnvpoolSource, "gymnasium": GymnasiumSource, "jax": JaxSource}
        self.info_keys = sorted({"is_success", *flags.log_info})
        try:
            self.source = sources[flags.env_backend](flags, self.info_keys, seed, pictures)
        except Exception as error:
            message = f"Cannot make {flags.env_id} on {flags.env_backend}"
            arguments = f" with {json.dumps(flags.env_kwargs)}" if flags.env_kwargs else ""
            raise UsageError(f"{message}{arguments}: {error}") from error
        self.num_envs = flags.num_envs
        self.repeats = 1 if flags.env_backend == "gymnasium" else flags.action_repeat

        space = self.action_space = self.source.action_space
        self.action_choices: Any = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.action_choices = np.ravel(space.n if hasattr(space, "n") else space.nvec)
        elif not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            supported = "Use a Box of floats, Discrete or MultiDiscrete."
            raise UsageError(f"The action space {space} is not supported. {supported}")
        self.action_size = math.prod(space.shape)
        self.has_images = is_image(self.source.observation_space)
        example = jax.tree.map(np.zeros_like, self.source.observation_space.sample())
        self.observation_shape: tuple[int, ...] = jax.eval_shape(lambda: self.encode(example)).shape

    @property
    def bounded(self) -> np.ndarray:
        """Which parts of a Box action have two real bounds. Some tasks write infinity as 3e38."""
        return (self.action_space.low > -1e30) & (self.action_space.high < 1e30)

    def encode(self, observation: Any) -> Array:
        if not self.has_images:
            return flatten(self.source.observation_space, observation)
        image = jnp.atleast_3d(observation)
        return jnp.moveaxis(image, 0, -1) if image.shape[0] < image.shape[-1] else image

    def decode(self, action: Array) -> Array:
        space = self.action_space
        action = action.reshape(-1, *space.shape)
        if self.action_choices is not None:
            return action + space.start
        low, high = np.where(self.bounded, space.low, -1), np.where(self.bounded, space.high, 1)
        # A NaN can all but hang a simulator. It still stops the run, by way of the losses.
        action = (high + low) / 2 + (high - low) / 2 * jnp.nan_to_num(action)
        return jnp.clip(action, space.low, space.high)

    def reset(self) -> EnvState:
        simulator, observation = self.source.reset()
        zeros: Any = np.zeros(self.num_envs, "float32")
        no, report = zeros > 0, dict.fromkeys(["return", "length", *self.info_keys], zeros)
        observation = jax.jit(jax.vmap(self.encode))(observation)
        return EnvState(simulator, TimeStep(observation, zeros, no, no, no, no, report))

    def step(self, state: EnvState, action: Array) -> EnvState:
        action, last, valid = self.decode(action), state.last, ~state.last.done

        def repeat(_: int, carry: tuple[Any, Outcome]) -> tuple[Any, Outcome]:
            simulator, before = carry
            active = valid & ~(before.terminated | before.truncated)
            simulator, now = self.source.step(simulator, action, active)
            now = now._replace(reward=before.reward + now.reward, score=before.score + now.score)
            return simulator, select(active, now, before)

        simulator, outcome = self.source.step(state.simulator, action, None)
        if self.repeats > 1:
            simulator, outcome = jax.lax.fori_loop(1, self.repeats, repeat, (simulator, outcome))

        # Some simulators repeat the last reward on a reset step.
        reward, score = jnp.where(valid, outcome.reward, 0), jnp.where(valid, outcome.score, 0)
        totals = {
            "return": jnp.where(last.game_over, 0, last.report["return"]) + score,
            "length": jnp.where(last.game_over, 0, last.report["length"]) + valid,
        }
        step = TimeStep(
            observation=jax.vmap(self.encode)(outcome.observation),
            reward=reward,
            terminated=outcome.terminated & valid,
            truncated=outcome.truncated & valid,
            valid=valid,
            game_over=outcome.game_over & valid,
            report=outcome.info | totals,
        )
        return EnvState(simulator, step)

    def check(self, steps: TimeStep, when: str) -> None:
        """Stop at a fault in these steps, as `for_host` left them, and name its source."""
        if error := getattr(self.source, "error", None):
            if isinstance(error, LOST_WORKER):
                raise RunError(f"An environment's worker process died {when}.")
            traceback.print_exception(error)
            raise RunError(f"The environment raised {error!r} {when}.")
        for name, values in [("observation", steps.observation), ("reward", steps.reward)]:
            if (faults := np.argwhere(~np.isfinite(values))).size:
                raise RunError(f"Environment {faults[0, -1]} gave a non-finite {name} {when}.")

    def close(self) -> None:
        self.source.close()


def for_host(steps: TimeStep) -> TimeStep:
    """Observations stay on the device: one number each is enough to notice a NaN."""
    axes = tuple(range(steps.reward.ndim, steps.observation.ndim))
    return steps._replace(observation=jnp.sum(steps.observation, axis=axes))


# ---- Evaluation ----------------------------------------------------------------------------------


def make_evaluation_env(flags: Flags) -> Environment:
    """Always new and seeded alike, so that no evaluation depends on an earlier one."""
    changes: Metrics = dict(
        env_backend=flags.eval_env_backend or flags.env_backend,
        env_kwargs=flags.env_kwargs | flags.eval_env_kwargs,
        num_envs=min(flags.eval_num_envs, flags.eval_episodes),
    )
    pictures = flags.render or flags.capture_video
    return Environment(dataclasses.replace(flags, **changes), derive_seed(flags.seed, 0), pictures)


class Screen(contextlib.ExitStack):
    """Takes the first environment's pictures to a window, a video file, both or neither."""

    def __init__(self, flags: Flags, env: Environment, video: Path | None) -> None:
        super().__init__()
        self.env, self.pygame, self.writer = env, None, None
        self.rate = (flags.render_fps or env.source.frame_rate) / flags.action_repeat
        if flags.render:
            os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
            self.pygame = load("pygame", "Install pygame-ce.")
            with contextlib.suppress(self.pygame.error):
                self.pygame.display.init()
            driver = self.pygame.display.get_init() and self.pygame.display.get_driver()
            visible = driver not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
            require(driver and visible, "--render needs a display. Use --capture-video instead.")
            self.clock = self.pygame.time.Clock()
            self.callback(self.pygame.display.quit)
        if flags.capture_video and video:
            video.parent.mkdir(exist_ok=True)
            get_writer = load("imageio.v2:get_writer", "Install imageio[ffmpeg].")
            options = dict(fps=self.rate, macro_block_size=2, ffmpeg_log_level="error")
            self.writer = self.enter_context(get_writer(video, **options))

    def picture(self) -> np.ndarray:
        try:
            return np.array(self.env.source.render(), np.uint8)
        except Exception as error:
            remedy = "Leave out --render and --capture-video. MuJoCo needs an EGL driver."
            raise UsageError(f"The environment cannot be drawn ({error}). {remedy}") from error

    def show(self) -> None:
        if not (self.pygame or self.writer):
            return
        picture = self.picture()
        if self.writer:
            with signals_hidden_from_children():
                self.writer.append_data(picture)
        if pygame := self.pygame:
            surface = pygame.surfarray.make_surface(picture.swapaxes(0, 1))
            window = pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())
            window.blit(surface, (0, 0))
            pygame.display.flip()
            self.clock.tick(self.rate)
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                pygame.display.quit()
                self.pygame = None


def evaluate(flags: Flags, agent: Any, video: Path) -> list[Metrics]:
    """The reports of --eval-episodes episodes, or none if a signal came."""
    env = make_evaluation_env(flags)

    @jax.jit
    def step(agent: Any, state: EnvState) -> tuple[EnvState, TimeStep]:
        state = env.step(state, act(flags, env, agent, state.last.observation))
        return state, for_host(state.last)

    # A fixed quota each: taking the first episodes to end would favour short ones.
    quota = np.bincount(np.arange(flags.eval_episodes) % env.num_envs)
    episodes = []
    with contextlib.closing(env), Screen(flags, env, video) as screen:
        state = env.reset()
        while quota.any() and not STOP_SIGNALS:
            state, last = step(agent, state)
            last = jax.tree.map(np.asarray, last)
            env.check(last, "during evaluation")
            if quota[0]:
                screen.show()
            endless = last.report["length"] >= flags.eval_max_episode_steps
            for index in np.flatnonzero((last.game_over | endless) & (quota > 0)):
                episodes.append({key: float(value[index]) for key, value in last.report.items()})
                quota[index] -= 1
                if not last.game_over[index]:
                    warn("An episode was cut at --eval-max-episode-steps; its environment stops.")
                    quota[index] = 0
    return [] if quota.any() else episodes


def average_reports(episodes: Sequence[Metrics], prefix: str, total: str = "") -> Metrics:
    """Each value's mean over the episodes that have it."""
    names = {"return": f"{total}return", "length": f"{total}length", "is_success": "success_rate"}
    means = {}
    for key in episodes[0] if episodes else ():
        if values := [e[key] for e in episodes if math.isfinite(e.get(key, math.nan))]:
            means[prefix + names.get(key, key)] = float(np.mean(values))
    return means


def evaluation_metrics(flags: Flags, episodes: list[Metrics]) -> Metrics:
    returns = np.sort([episode["return"] for episode in episodes])
    metrics = average_reports(episodes, "eval/")
    for key in flags.log_info:
        if key != "is_success" and f"eval/{key}" not in metrics:
            warn(f"--log-info {key}: no episode ended with that key in its info.")
    worst_tenth = returns[: math.ceil(len(returns) / 10)].mean()
    return metrics | {"eval/return_std": returns.std(), "eval/return_worst_tenth": worst_tenth}


# ---- The run folder ------------------------------------------------------------------------------


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """The path holds its old content or all of the new, whenever the process dies."""
    partial_path = path.with_name(path.name + ".partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_json(path: Path, content: Metrics) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_config(folder: Path) -> Metrics:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        algorithm, version, _ = config["algorithm"], config["format"], config["settings"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        message = f"{folder} holds no run: it has no readable config.json. Name a run's own folder."
        raise UsageError(message) from error
    require(algorithm == ALGORITHM, f"{folder} holds a run of {algorithm}. Use {algorithm}.py.")
    require(version == FORMAT, f"{folder} has format {version}, not {FORMAT}. Upgrade this file.")
    return config


def read_stored_flags(folder: Path) -> Flags:
    stored = read_config(folder)["settings"] | {"resume": None}
    unknown = sorted(stored.keys() - vars(Flags()))
    require(not unknown, f"{folder} has the settings {unknown}. Use the file that trained it.")
    settings: Metrics = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return Flags(**settings)


def write_config(folder: Path, flags: Flags) -> Metrics:
    versions = {"python": sys.version.split()[0]}
    for library in ("jax", "flax", "optax", "numpy", "envpool", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "run_id": read_config(folder)["run_id"] if flags.resume else secrets.token_hex(8),
        "settings": dataclasses.asdict(flags),
        "env_backend": flags.env_backend,
        "eval_env_backend": flags.eval_env_backend or flags.env_backend,
        "device": jax.devices()[0].device_kind,
        "versions": versions,
        "script_sha256": hashlib.sha256(Path(__file__).read_bytes()).hexdigest(),
    }
    write_json(folder / "config.json", config)
    return config


@contextlib.contextmanager
def claim_folder(flags: Flags) -> Iterator[Path]:
    """Make or reopen the run's folder, and lock it for as long as this process lives."""
    words = [flags.env_id, flags.exp_name, str(flags.seed), time.strftime("%Y%m%d-%H%M%S")]
    name = "__".join([*words, secrets.token_hex(3)]).replace("/", "-").replace(":", "-")
    folder = Path(flags.resume or flags.run_dir or Path("runs", name))
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another process is training in {folder}. Stop it first.") from error
        except OSError as error:
            raise UsageError(f"Cannot use {folder} ({error}). Give another --run-dir.") from error
        require(
            flags.resume or all(path.suffix == ".partial" for path in folder.iterdir()),
            f"{folder} is not empty. Continue it with --resume, or give another --run-dir.",
        )
        yield folder


@dataclasses.dataclass
class Progress:
    """The host's part of a checkpoint. Python's integers do not overflow."""

    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None
    env_state: Any = None


def write_checkpoint(path: Path, parts: Metrics, progress: Progress) -> None:
    """A NumPy archive: each array under its path in the pytree, and the progress as JSON."""

    def tag_array(array: np.ndarray) -> Any:
        return {"__array__": array.tolist(), "dtype": array.dtype.str}

    arrays: Metrics = {"progress": json.dumps(vars(progress), default=tag_array)}
    for keys, array in jax.tree.leaves_with_path(parts):
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        arrays[name] = np.asarray(array)
        if not name.startswith("replay") and not np.isfinite(arrays[name]).all():
            raise RunError(f"{name} is not finite at step {progress.step}, and was not saved.")
    path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as file:
        np.savez(file, **arrays)


DAMAGE = (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile)


def read_checkpoint(path: Path, template: Metrics) -> tuple[Metrics, Progress]:
    """Read the parts that the template names. The archive's checksums reveal any damage."""

    def read_array(keys: Any, like: Any) -> Array:
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        array = archive.get(name)
        require(
            array is not None and array.shape == like.shape,
            f"{path} does not fit: it has no {name} of shape {like.shape}. "
            "The network's sizes and the environment's spaces must be those it was trained with.",
        )
        return jax.device_put(array)

    def untag_array(entry: Metrics) -> Any:
        return np.array(entry["__array__"], entry["dtype"]) if "__array__" in entry else entry

    with path.open("rb") as file, np.load(file) as archive:
        if archive.zip.testzip():
            raise ValueError("wrong checksum")
        progress = Progress(**json.loads(str(archive["progress"]), object_hook=untag_array))
        return jax.tree.map_with_path(read_array, template), progress


def list_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoints/step_*.npz"), reverse=True)


def read_newest(paths: list[Path], template: Metrics) -> tuple[Metrics, Progress]:
    for path in paths:
        try:
            return read_checkpoint(path, template)
        except DAMAGE as error:
            warn(f"{path} is damaged ({error}).")
    remedy = "Restore it from a copy, or delete it to do without it."
    raise UsageError(f"{paths[0]} is damaged, and no older checkpoint can serve. {remedy}")


def load_agent(folder: Path, flags: Flags, env: Environment) -> tuple[Any, Progress]:
    best = list(folder.glob("checkpoints/best.npz"))
    paths = best if flags.checkpoint == "best" else list_checkpoints(folder)
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Train on with --resume.")
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    parts, progress = read_newest(paths, {"agent": template})
    return parts["agent"], progress


def without_replay(learner: Any) -> Metrics:
    return {name: part for name, part in learner._asdict().items() if name != "replay"}


def save(folder: Path, flags: Flags, learner: Any, progress: Progress) -> None:
    """A replay buffer is large, so it has one file that each checkpoint replaces."""
    checkpoints = folder / "checkpoints"
    if hasattr(learner, "replay"):
        write_checkpoint(checkpoints / "replay.npz", {"replay": learner.replay}, progress)
    path = checkpoints / f"step_{progress.step:015d}.npz"
    write_checkpoint(path, without_replay(learner), progress)
    for old in list_checkpoints(folder)[flags.keep_checkpoints :]:
        old.unlink()


def start_learner(flags: Flags, env: Environment) -> tuple[Any, Progress]:
    """A new learner, one with another run's agent, or the one that --resume names."""

    def init(seed: Array, agent: Any) -> Any:
        agent_key, key = jax.random.split(jax.random.PRNGKey(seed))
        return init_learner(flags, env, agent or init_agent(flags, env, agent_key), key)

    paths = list_checkpoints(Path(flags.resume)) if flags.resume else []
    agent = None
    if flags.init_from and not paths:
        agent, _ = load_agent(Path(flags.init_from), flags, env)
    # This runs once, so optimising it would take longer than running it.
    quickly = {"xla_backend_optimization_level": 0}
    learner = jax.jit(init, compiler_options=quickly)(derive_seed(flags.seed, 1), agent)
    if not paths:
        return learner, Progress()

    parts, progress = read_newest(paths, without_replay(learner))
    if hasattr(learner, "replay"):
        if (path := paths[0].with_name("replay.npz")).exists():
            parts |= read_newest([path], {"replay": learner.replay})[0]
        else:
            warn(f"{path} is missing, so the replay buffer starts empty.")
    return learner._replace(**parts), progress


class Logger(contextlib.ExitStack):
    """Rows of metrics, to metrics.jsonl, TensorBoard and W&B."""

    def __init__(self, folder: Path, flags: Flags, config: Metrics, step: int) -> None:
        super().__init__()
        self.file = self.enter_context((folder / "metrics.jsonl").open("a+b", buffering=0))
        self.last_row: Metrics = {}
        self.last_row_start = end = 0
        # Rows after the checkpoint belong to steps that will be taken again.
        with (folder / "metrics.jsonl").open("rb") as lines, contextlib.suppress(ValueError):
            for line in lines:
                if not line.endswith(b"\n") or (row := json.loads(line))["step"] > step:
                    break
                self.last_row, self.last_row_start, end = row, end, end + len(line)
        self.file.truncate(end)
        self.events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self.callback(self.events.close)
        self.events.write_event(Event(step=step + 1, session_log={"status": SessionLog.START}))
        self.wandb: Any = None
        if flags.track:
            self.start_wandb(folder, flags, config)

    def start_wandb(self, folder: Path, flags: Flags, config: Metrics) -> None:
        wandb = load("wandb", "Install it, or leave out --track.")
        for mode in (None, "offline"):
            try:
                wandb.init(
                    project=flags.wandb_project_name,
                    entity=flags.wandb_entity,
                    group=os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}"),
                    name=f"{flags.exp_name}-{flags.env_id}-{flags.seed}",
                    id=config["run_id"],
                    resume="allow",
                    config=config["settings"] | {"algorithm": ALGORITHM},
                    dir=folder,
                    mode=mode,
                    settings=wandb.Settings(init_timeout=10, finish_timeout=10, console="off"),
                ).define_metric("*", step_metric="step")
            except Exception as error:
                warn(f"W&B did not start ({error}). Training goes on, logging offline if it can.")
                with contextlib.suppress(Exception):
                    wandb.teardown()
            else:
                self.wandb = wandb
                self.callback(self.tell_wandb, wandb.finish)
                return

    def tell_wandb(self, action: Callable) -> None:
        try:
            if self.wandb:
                action()
        except Exception as error:
            warn(f"W&B failed ({error}). Training goes on without it.")
            self.wandb = None

    def log(self, progress: Progress, metrics: Metrics, video: Path | None = None) -> None:
        metrics = {key: float(value) for key, value in metrics.items()}
        row = {"step": progress.step, "time": round(progress.seconds, 3)} | metrics
        if self.last_row.get("step") == progress.step:  # A step has one row.
            row = self.last_row | metrics
            self.file.truncate(self.last_row_start)
        self.last_row, self.last_row_start = row, self.file.seek(0, os.SEEK_END)
        self.file.write(json.dumps(row, allow_nan=False).encode() + b"\n")

        summary = {"value": [{"tag": key, "simple_value": value} for key, value in metrics.items()]}
        self.events.write_event(Event(wall_time=time.time(), step=progress.step, summary=summary))
        self.events.flush()
        clips = [video] if video and video.exists() else []
        wrap_clips = ({"eval/video": self.wandb.Video(str(c), format="mp4")} for c in clips)
        self.tell_wandb(lambda: self.wandb.log(row | next(wrap_clips, {})))


# ---- The budget loop -----------------------------------------------------------------------------

SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOP_SIGNALS: list[int] = []  # those received so far


@contextlib.contextmanager
def signals_hidden_from_children() -> Iterator[None]:
    """Ctrl-C reaches a whole process group. Workers started in here leave it to the run."""
    multiprocessing.resource_tracker.ensure_running()  # It would unblock them as it starts.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class ProgressLine(contextlib.ExitStack):
    """A bar in a terminal, and a plain line every ten seconds elsewhere."""

    def __init__(self, spent: float) -> None:
        super().__init__()
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = self.enter_context(tqdm(total=1, bar_format=layout, disable=None))
        self.first_spent, self.started, self.shown = spent, time.monotonic(), -math.inf

    def show(self, spent: float, step: int, metrics: Callable[[], Metrics]) -> None:
        now = time.monotonic()
        if now - self.shown < (10 if self.bar.disable else 0.2) and spent < 1:
            return
        self.shown, latest = now, metrics()
        left = (now - self.started) * (1 - spent) / max(spent - self.first_spent, 1e-9)
        text = (
            f"step {step:,}  return {latest.get('train/episode_return', math.nan):.1f}  "
            f"{latest['train/steps_per_second']:,.0f} steps/s  {tqdm.format_interval(left)} left"
        ).replace("return nan", "no episode yet")
        if self.bar.disable:
            print(f"{spent:4.0%}  {text}", flush=True)
        else:
            self.bar.n = spent
            self.bar.set_description_str(text)


@dataclasses.dataclass
class Training:
    """The host's side of a run: it checks budgets, logs, evaluates and saves."""

    flags: Flags
    env: Environment
    learner: Any
    progress: Progress
    folder: Path
    logger: Logger
    time_zero: float  # the launch, moved back by the time spent before a resume

    def spent(self) -> float:
        """Bring the clock up to date, and return the larger share spent of the two budgets."""
        flags, progress = self.flags, self.progress
        progress.seconds = time.monotonic() - self.time_zero
        budgets = [(progress.step, flags.total_timesteps), (progress.seconds, flags.time_budget)]
        shares = [
            used / limit if used < limit else 1 for used, limit in budgets if limit is not None
        ]
        return max(shares, default=0)

    def save(self) -> None:
        self.spent()
        if hasattr(self.env.source.envs, "state_dict") and not self.env.source.error:
            with naming_lost_workers("during a save"):
                self.progress.env_state = self.env.source.envs.state_dict()
        save(self.folder, self.flags, self.learner, self.progress)

    def evaluate(self) -> list[float]:
        started, best = time.monotonic(), self.folder / "checkpoints" / "best.npz"
        video = self.folder / "videos" / f"step_{self.progress.step}.mp4"
        episodes = evaluate(self.flags, self.learner.agent, video)
        self.progress.eval_seconds += time.monotonic() - started
        if episodes:
            metrics = evaluation_metrics(self.flags, episodes)
            self.logger.log(self.progress, metrics, video)
            tqdm.write(f"step {self.progress.step:,}: {describe_returns(episodes)}")
            record: Any = None
            with contextlib.suppress(*DAMAGE):
                record = read_checkpoint(best, {})[1].eval_return
            if record is None or metrics["eval/return"] > record:
                progress = dataclasses.replace(self.progress, eval_return=metrics["eval/return"])
                write_checkpoint(best, without_replay(self.learner), progress)
        return [episode["return"] for episode in episodes]

    def compile(self, state: EnvState) -> Callable:
        def iteration(learner: Any, state: EnvState, spent: Array) -> Any:
            learner, state, steps, metrics = iterate(self.flags, self.env, learner, state, spent)
            return learner, state, (for_host(steps), metrics)

        # A replay buffer is updated in place. Any other learner outlives its iteration, so a
        # signal need not wait for slow environments: the iteration is cut short and dropped.
        in_place, started = hasattr(self.learner, "replay"), time.monotonic()
        if isinstance(self.env.source, GymnasiumSource):
            self.env.source.skip_when_stopping = not in_place
        jitted = jax.jit(iteration, donate_argnums=0 if in_place else ())
        compiled = jitted.lower(self.learner, state, np.float32(0)).compile()
        self.progress.compile_seconds += time.monotonic() - started
        return compiled

    def spend_budget(self) -> None:
        flags, env, progress = self.flags, self.env, self.progress
        state = env.reset()
        iteration = self.compile(state)
        episodes: deque[Metrics] = deque(maxlen=100)
        losses: Metrics = {}
        saved_at = time.monotonic()
        logged_at, logged_step = saved_at - progress.eval_seconds, progress.step

        def metrics() -> Metrics:
            seconds = time.monotonic() - progress.eval_seconds - logged_at
            rates = {
                "train/steps_per_second": (progress.step - logged_step) / seconds,
                "train/mean_reward": steps.reward.sum() / max(steps.valid.sum(), 1),
            }
            return losses | rates | average_reports(episodes, "train/", total="episode_")

        def passed(interval: int) -> bool:
            return interval > 0 and progress.step % interval < steps.reward.size

        with ProgressLine(spent := self.spent()) as line:
            while spent < 1 and not STOP_SIGNALS:
                learner, state, results = iteration(self.learner, state, np.float32(spent))
                steps, latest = jax.device_get(results)
                if STOP_SIGNALS and getattr(env.source, "skip_when_stopping", False):
                    return
                when = f"between steps {progress.step} and {progress.step + steps.reward.size}"
                env.check(steps, when)
                if latest.pop("updated", True):
                    losses = latest
                if faults := [name for name, value in losses.items() if not math.isfinite(value)]:
                    raise RunError(f"{faults[0]} diverged {when}. Try a lower --learning-rate.")
                self.learner = learner
                progress.step += steps.reward.size
                for place in np.flatnonzero(steps.game_over)[-100:]:
                    episodes.append({k: values.item(place) for k, values in steps.report.items()})

                line.show(spent := self.spent(), progress.step, metrics)
                if passed(flags.log_every_steps) or spent >= 1 or STOP_SIGNALS:
                    self.logger.log(progress, metrics())
                    logged_at, logged_step = time.monotonic() - progress.eval_seconds, progress.step
                if passed(flags.eval_every_steps) and spent < 1:
                    self.evaluate()
                    spent = self.spent()
                if time.monotonic() - saved_at >= flags.checkpoint_every_seconds:
                    self.save()
                    saved_at = time.monotonic()

    def run(self) -> None:
        status, returns, device = "failed", [], jax.devices()[0]
        try:
            if self.spent() < 1:
                self.spend_budget()
            else:
                warn("The budget is already spent. Raise --total-timesteps or --time-budget.")
            self.save()
            returns = [] if STOP_SIGNALS else self.evaluate()
            status = "finished" if returns else "interrupted"
        finally:
            result = {
                "status": status,
                "env_steps": self.progress.step,
                "wall_seconds": time.monotonic() - self.time_zero,
                "compile_seconds": self.progress.compile_seconds,
                "eval_seconds": self.progress.eval_seconds,
                "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
                "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
                "eval_return_mean": float(np.mean(returns)) if returns else None,
                "eval_returns": returns,
            }
            write_json(self.folder / "result.json", result)
        if status == "finished":
            STOP_SIGNALS.clear()
        else:
            print(f"Saved at step {self.progress.step:,}. Continue with --resume {self.folder}")


def describe_returns(episodes: list[Metrics]) -> str:
    returns = [episode["return"] for episode in episodes]
    return f"return {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} episodes"


def check_evaluation(flags: Flags, env: Environment) -> None:
    """Find what is wrong with the evaluation flags now, and not at the end of a long run."""
    other = make_evaluation_env(flags)
    with contextlib.closing(other), Screen(flags, other, None) as screen:
        sizes = {(each.observation_shape, each.action_size) for each in (env, other)}
        require(len(sizes) == 1, "Evaluation has other spaces. Check the --eval-env flags.")
        if flags.render or flags.capture_video:
            other.reset()
            screen.picture()


def train(flags: Flags, launch_time: float) -> None:
    # A resumed run must not play its first episodes again.
    checkpoints = list_checkpoints(Path(flags.resume)) if flags.resume else []
    seed = derive_seed(flags.seed, 2, *(int(path.stem[5:]) for path in checkpoints[:1]))
    with contextlib.closing(Environment(flags, seed)) as env:
        differs = (
            flags.eval_env_kwargs or flags.eval_env_backend or flags.env_backend == "gymnasium"
        )
        if differs or flags.render or flags.capture_video:
            check_evaluation(flags, env)
        learner, progress = start_learner(flags, env)
        if progress.env_state is not None:
            env.source.envs.load_state_dict(progress.env_state)
        with claim_folder(flags) as folder:
            config = write_config(folder, flags)
            (folder / "result.json").unlink(missing_ok=True)
            for path in checkpoints:
                if int(path.stem[5:]) > progress.step:
                    path.rename(path.with_suffix(".damaged"))
            where = f"{flags.num_envs} {flags.env_backend} environments and {config['device']}"
            print(f"{ALGORITHM} on {flags.env_id}, with {where}. Writing to {folder}", flush=True)
            with Logger(folder, flags, config, progress.step) as logger:
                time_zero = launch_time - progress.seconds
                Training(flags, env, learner, progress, folder, logger, time_zero).run()


def watch(flags: Flags, folder: Path) -> None:
    with contextlib.closing(make_evaluation_env(flags)) as env:
        agent, progress = load_agent(folder, flags, env)
    backend = flags.eval_env_backend or flags.env_backend
    print(f"{ALGORITHM} at step {progress.step:,} on {flags.env_id} ({backend})", flush=True)
    video = folder / "videos" / f"watch_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(3)}.mp4"
    if episodes := evaluate(flags, agent, video):
        print(describe_returns(episodes) + (f", video in {video}" if flags.capture_video else ""))
        metrics = evaluation_metrics(flags, episodes)
        returns = [episode["return"] for episode in episodes]
        result = {"eval_return_mean": metrics["eval/return"], "eval_returns": returns}
        print(json.dumps({"step": progress.step, "env_backend": backend} | result | metrics))


def main(arguments: Sequence[str], launch_time: float | None = None) -> int:
    launch_time = launch_time or time.monotonic()
    # Both are harmless here: envpool's float64 bounds, and the fork that at once becomes ffmpeg.
    warnings.filterwarnings("ignore", r".*precision lowered by casting|os\.fork\(\) was called")
    STOP_SIGNALS.clear()
    handlers = {n: signal.signal(n, lambda number, _: STOP_SIGNALS.append(number)) for n in SIGNALS}
    try:
        flags = resolve_flags(arguments)
        if flags.env_backend == "jax" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            # Programs that call envpool hold a pointer, and would never be found again.
            cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jitrl", "jax")
            jax.config.update("jax_compilation_cache_dir", str(cache))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if flags.print_config:
            print(json.dumps(dataclasses.asdict(flags) | {"print_config": False}, indent=2))
        elif flags.watch:
            watch(flags, Path(flags.watch))
        else:
            train(flags, launch_time)
        return 128 + STOP_SIGNALS[0] if STOP_SIGNALS else 0
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (RunError, OSError) as error:
        print(f"failed: {error}\nEarlier checkpoints are whole, for --resume.", file=sys.stderr)
        return 1
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for worker in multiprocessing.active_children():  # those of a vector that failed to start
            worker.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
