"""PPO: Proximal Policy Optimization with a clipped objective.

Schulman et al., 2017 (arXiv 1707.06347), with generalised advantage estimation (arXiv 1506.02438).
Departures from the paper: observations, rewards and advantages are normalised, gradients are
clipped, and a time limit is bootstrapped. Options add a KL target for the learning rate, a clip on
rewards and a penalty on large actions.

    python ppo.py --env-id BipedalWalker-v3
    python ppo.py --env-id HalfCheetah-v5 --time-budget 10m --run-dir runs/cheetah
    python ppo.py --watch runs/cheetah --capture-video
"""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

LAUNCH_TIME = time.monotonic()  # Time budgets include the imports.
SCRIPT = Path(__file__).read_bytes()  # A run keeps this file as it was at the launch.
if __name__ == "__main__":  # Some imports would swallow a Ctrl-C.
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))

import dataclasses
import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax import Array

ALGORITHM = "ppo"


@dataclasses.dataclass(frozen=True)
class Settings:
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 128  # steps of each environment in one rollout
    num_minibatches: Count = 8  # minibatches that a rollout is cut into
    update_epochs: Count = 10  # passes over each rollout
    learning_rate: Positive = 5e-4  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate to zero as the budget is spent
    desired_kl: Positive | None = None  # in place of annealing, adapt the rate to this KL
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # how far advantages trust sampled rewards (1) over the critic (0)
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    action_penalty: NonNegative = 0.0  # weight of the squared mean action, against drifting off
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this norm
    hidden_sizes: tuple[Count, ...] = (64, 64)  # layer widths of the actor, and of the critic
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # of the hidden layers
    initial_log_std: Number = -0.5  # of continuous actions, whose range is -1 to 1
    normalise_observations: bool = True  # by their running mean and deviation
    normalise_returns: bool = True  # divide rewards by the running deviation of the return
    reward_clip: Positive | None = None  # train on rewards within plus or minus this
    final_reward_clip: Positive | None = None  # that clip moves geometrically to this at the end
    scaled_reward_clip: Positive | None = None  # a clip on rewards after they are normalised

    def check(self) -> None:
        require(
            self.reward_clip or not self.final_reward_clip,
            "--final-reward-clip needs a --reward-clip. Give both, or set it to None.",
        )
        batch_size = self.num_envs * self.num_steps
        require(
            batch_size % self.num_minibatches == 0,
            f"A rollout of {batch_size} steps (--num-envs times --num-steps) does not divide into "
            f"{self.num_minibatches} minibatches. Choose a --num-minibatches that divides it.",
        )

    def tied_to_weights(self) -> list[str]:
        """The settings without which trained weights would mean something else."""
        return ["hidden_sizes", "activation", "normalise_observations"]


# ==== Vocabulary: what an algorithm is handed. It is the same text in every algorithm file ========

Metrics = dict[str, Any]  # numbers to log, by name
Weights = Any  # a pytree of a network's arrays


class TimeStep(NamedTuple):
    """What followed an action. Every array begins with (envs,), or in a rollout (time, envs).

    An episode's last step carries its true final observation. The step after that ignores its
    action and carries the next episode's first observation: it is not `valid`.
    """

    observation: Array
    reward: Array
    terminated: Array  # nothing more can be earned
    truncated: Array  # cut short, as by a time limit
    valid: Array
    game_over: Array  # done, but not when Atari only takes a life
    report: dict[str, Array]  # "return", "length" and info values, to be logged at game_over

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class EnvState(NamedTuple):
    simulator: Any
    last: TimeStep


class Spaces(Protocol):
    """Observations are float32 vectors, or uint8 images as (height, width, channels). An action
    is a vector: of indices if there are choices, or else of numbers whose bounds are -1 and 1."""

    observation_shape: tuple[int, ...]
    has_images: bool
    action_size: int
    action_choices: np.ndarray | None  # how many, for each index
    bounded: np.ndarray  # which of the numbers have bounds
    action_space: Any  # the environment's own


class Simulator(Spaces, Protocol):
    def step(self, state: EnvState, action: Array) -> EnvState:
        """Advance every environment, inside compiled code. action: (envs, action_size)."""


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
        return jnp.sqrt(self.variance + 1e-36)  # Any higher floor would hide a small unit.

    def standardise(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) / self.deviation, -10, 10)

    def update(self, values: Array, valid: Array) -> Moments:
        """values: (*valid.shape, *mean.shape)."""
        weights = valid / jnp.maximum(valid.sum(), 1)
        average = partial(jnp.tensordot, weights, axes=valid.ndim, precision="highest")
        first = values[(0,) * valid.ndim]  # Measured from this, a constant has no rounding error.
        mean = first + average(values - first)
        variance = average((values - mean) ** 2)
        samples = self.samples + valid.sum()
        share, shift = valid.sum() / jnp.maximum(samples, 1), mean - self.mean
        variance = (1 - share) * self.variance + share * (variance + (1 - share) * shift**2)
        return Moments(self.mean + share * shift, variance, samples)


class UsageError(Exception):
    """A mistake in the call, shown as one sentence: exit status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def flag_type(name: str, parse: Callable, meaning: str, accept: Callable = math.isfinite) -> Any:
    """A kind of setting: how its flag is read, and what is said when the value does not fit."""

    def read(words: list[str]) -> Any:
        with suppress(ValueError, OverflowError):
            if accept(value := parse(words[0])):
                return value
        raise ValueError(f"expected {meaning}, not {words[0]!r}")

    return tyro.constructors.PrimitiveConstructorSpec(
        1, name, read, lambda value: isinstance(value, int | float | dict), lambda x: [str(x)]
    )


def parse_whole(text: str) -> int:
    return int(float(text)) if float(text).is_integer() and not text.isdigit() else int(text)


def parse_seconds(text: str) -> float:
    unit = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)


def is_positive(number: float) -> bool:
    return 0 < number < math.inf


def is_object(value: object) -> bool:
    return isinstance(value, dict) and bool(json.dumps(value, allow_nan=False))


Whole = Annotated[int, flag_type("N", parse_whole, "a whole number from 0", lambda n: n >= 0)]
Count = Annotated[int, flag_type("N", parse_whole, "a whole number from 1", is_positive)]
Number = Annotated[float, flag_type("X", float, "a finite number")]
Positive = Annotated[float, flag_type("X", float, "a number above 0", is_positive)]
NonNegative = Annotated[float, flag_type("X", float, "0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, flag_type("X", float, "a number from 0 to 1", lambda x: 0 <= x <= 1)]
Seconds = Annotated[float, flag_type("TIME", parse_seconds, "a time like 90s or 2h", is_positive)]
Json = Annotated[dict, flag_type("JSON", json.loads, 'JSON like {"a": 1}', is_object)]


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
        return jnp.sum(-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> Array:
        log_std = jnp.broadcast_to(self.log_std, self.mean.shape)
        return jnp.sum(log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)


class Categorical(NamedTuple):
    """Independent discrete actions. log_probabilities: (..., actions, choices)."""

    log_probabilities: Array

    def sample(self, noise: Array) -> Array:
        return jnp.argmax(self.log_probabilities + noise, axis=-1)

    def mode(self) -> Array:
        return jnp.argmax(self.log_probabilities, axis=-1)

    def log_probability(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.log_probabilities.shape[-1])
        return jnp.sum(chosen * self.log_probabilities, axis=(-2, -1))

    def entropy(self) -> Array:
        return -jnp.sum(jnp.exp(self.log_probabilities) * self.log_probabilities, axis=(-2, -1))


def scaled(gain: float) -> nn.initializers.Initializer:
    """Weights as long as orthogonal ones of this gain, without a QR decomposition to compile."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")


class Perceptron(nn.Module):
    settings: Settings
    outputs: int
    output_gain: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        activation = getattr(nn, self.settings.activation)
        for size in self.settings.hidden_sizes:
            features = activation(nn.Dense(size, kernel_init=scaled(2**0.5))(features))
        return nn.Dense(self.outputs, kernel_init=scaled(self.output_gain))(features)


class ImageEncoder(nn.Module):
    """The network of Mnih et al., 2015. (batch, height, width, channels) uint8 -> (batch, 512)."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        features = images / 255.0
        method = convolve if jax.default_backend() == "cpu" else None
        layer = partial(nn.Conv, kernel_init=scaled(2**0.5), conv_general_dilated=method)
        for channels, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            features = nn.relu(layer(channels, (size, size), stride, "VALID")(features))
        features = features.reshape(len(images), -1)
        return nn.relu(nn.Dense(512, kernel_init=scaled(2**0.5))(features))


class ActorCritic(nn.Module):
    """Observations (batch, ...) -> the policy, and values (batch,). Only the encoder is shared."""

    settings: Settings
    env: Spaces

    @nn.compact
    def __call__(self, observation: Array) -> tuple[Gaussian | Categorical, Array]:
        features = ImageEncoder()(observation) if self.env.has_images else observation
        value = Perceptron(self.settings, 1, 1.0, name="critic")(features)[:, 0]

        actions, choices = self.env.action_size, self.env.action_choices
        if choices is None:
            mean = Perceptron(self.settings, actions, 0.01, name="actor")(features)
            initial = nn.initializers.constant(self.settings.initial_log_std)
            log_std = self.param("log_std", initial, (actions,), jnp.float32)
            return Gaussian(mean, log_std), value

        # Actions with fewer choices than the largest are padded with impossible ones.
        possible = np.arange(choices.max()) < choices[:, None]
        logits = Perceptron(self.settings, possible.size, 0.01, name="actor")(features)
        logits = jnp.where(possible, logits.reshape(-1, *possible.shape), -1e9)
        return Categorical(nn.log_softmax(logits)), value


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


class Batch(NamedTuple):
    observation: Array
    action: Array
    log_probability: Array
    advantage: Array
    value_target: Array
    valid: Array  # False where the environment ignored the action and reset


def generalised_advantages(steps: TimeStep, values: Array, gamma: float, lambda_: float) -> Array:
    """A_t = delta_t + gamma lambda A_t+1, within an episode.

    steps: (time, envs), what followed each action. values: (time + 1, envs). An episode's last
    step returns its true final observation, so a time limit bootstraps from the next value.
    """
    deltas = steps.reward + gamma * jnp.where(steps.terminated, 0, values[1:]) - values[:-1]

    def step_back(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, done = step
        advantage = delta + gamma * lambda_ * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(values[0]), (deltas, steps.done), reverse=True)[1]


def ppo_loss(
    settings: Settings, policy: Gaussian | Categorical, value: Array, batch: Batch
) -> tuple[Array, Metrics]:
    """Equation 9 of the paper, negated, over the valid steps of a minibatch. value: (batch,)."""
    mean = partial(masked_mean, mask=batch.valid)
    advantage = batch.advantage - mean(batch.advantage)
    advantage = advantage / (jnp.sqrt(mean(advantage**2)) + 1e-8)

    log_ratio = policy.log_probability(batch.action) - batch.log_probability
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - settings.clip_coef, 1 + settings.clip_coef)
    policy_loss = -mean(jnp.minimum(ratio * advantage, clipped_ratio * advantage))
    value_loss = 0.5 * mean((value - batch.value_target) ** 2)
    entropy = mean(policy.entropy())

    loss = policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy
    if isinstance(policy, Gaussian):
        loss += settings.action_penalty * mean(jnp.sum(policy.mean**2, axis=-1))
    return loss, {
        "loss/policy": policy_loss,
        "loss/value": value_loss,
        "loss/entropy": entropy,
        "loss/approx_kl": mean(ratio - 1 - log_ratio),
        "loss/clip_fraction": mean(ratio != clipped_ratio),
    }


def next_learning_rate(settings: Settings, rate: Array, kl: Array, spent: Array) -> Array:
    """The rate for a minibatch, given its KL divergence and the share of the budget spent."""
    if settings.desired_kl is not None:
        rate = jnp.where(kl > 2 * settings.desired_kl, rate / 1.5, rate)
        # The first minibatch of a rollout has not moved, which says nothing about the rate.
        rate = jnp.where((kl > 1e-7) & (kl < settings.desired_kl / 2), rate * 1.5, rate)
        return jnp.clip(rate, 1e-6, 1e-2)
    return settings.learning_rate * (1 - spent) if settings.anneal_lr else rate


def make_optimiser(settings: Settings) -> optax.GradientTransformation:
    """Adam without its learning rate, on all weights as one vector, which compiles sooner."""
    clip = optax.clip_by_global_norm(settings.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


def init_agent(settings: Settings, env: Spaces, key: Array) -> Agent:
    observation = jnp.zeros((1, *env.observation_shape))
    weights = ActorCritic(settings, env).init(key, observation)
    return Agent(weights, Moments.empty(env.observation_shape[-1:]), Moments.empty(()))


def init_learner(settings: Settings, env: Spaces, agent: Agent, key: Array) -> Learner:
    return Learner(
        agent=agent,
        optimiser_state=make_optimiser(settings).init(agent.weights),
        learning_rate=jnp.float32(settings.learning_rate),
        discounted_return=jnp.zeros(settings.num_envs),
        key=key,
    )


def predict(settings: Settings, env: Spaces, agent: Agent, observation: Array) -> Any:
    """The policy and the value, for observations as the environment gives them."""
    if settings.normalise_observations and not env.has_images:
        observation = agent.observation_moments.standardise(observation)
    return ActorCritic(settings, env).apply(agent.weights, observation)


def act(settings: Settings, env: Spaces, agent: Agent, observation: Array) -> Array:
    """The deterministic action, for evaluation."""
    policy, _ = predict(settings, env, agent, observation)
    return policy.mode()


def collect(
    settings: Settings, env: Simulator, agent: Agent, state: EnvState, key: Array
) -> tuple[EnvState, tuple[Array, TimeStep]]:
    """Roll the policy out. Returns the actions and what followed them, as (time, envs, ...)."""
    shape = (settings.num_steps, settings.num_envs, env.action_size)
    if env.action_choices is None:
        noises = jax.random.normal(key, shape)
    else:
        noises = jax.random.gumbel(key, (*shape, env.action_choices.max()))

    def step(state: EnvState, noise: Array) -> tuple[EnvState, tuple[Array, TimeStep]]:
        policy, _ = predict(settings, env, agent, state.last.observation)
        action = policy.sample(noise)
        state = env.step(state, action)
        return state, (action, state.last)

    return jax.lax.scan(step, state, noises)


def scale_rewards(
    settings: Settings, learner: Learner, previous: TimeStep, steps: TimeStep, spent: Array
) -> tuple[Learner, Array]:
    """The rewards to train on, and the learner with its return statistics brought up to date."""
    rewards = steps.reward
    if settings.reward_clip is not None:
        first, final = settings.reward_clip, settings.final_reward_clip or settings.reward_clip
        limit = first * (final / first) ** spent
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
    excess = moments.mean - jnp.clip(moments.mean, -5 * moments.deviation, 5 * moments.deviation)
    rewards -= excess * jnp.where(steps.terminated, 1, 1 - settings.gamma)
    limit = settings.scaled_reward_clip or math.inf
    rewards = jnp.clip(rewards / moments.deviation, -limit, limit)
    return learner._replace(agent=agent, discounted_return=total), rewards


def make_batch(
    settings: Settings,
    env: Spaces,
    agent: Agent,
    first: Array,
    actions: Array,
    steps: TimeStep,
) -> Batch:
    """Score a rollout that began at the observations `first`, in one pass through the network."""
    observations = jnp.concatenate([first[None], steps.observation])
    policies, values = jax.vmap(partial(predict, settings, env, agent))(observations)
    policies = jax.tree.map(lambda array: array[:-1], policies)
    advantages = generalised_advantages(steps, values, settings.gamma, settings.gae_lambda)
    batch = Batch(
        observation=observations[:-1],
        action=actions,
        log_probability=jax.vmap(type(policies).log_probability)(policies, actions),
        advantage=advantages,
        value_target=advantages + values[:-1],
        valid=steps.valid,
    )
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batch)


def deal_minibatches(settings: Settings, batch_size: int, key: Array) -> Array:
    """Indices, (epochs * minibatches, minibatch size). Each epoch holds every step once.

    Like cards, each round of steps is dealt out from a random minibatch on. A full shuffle sorts,
    which on a CPU would take a quarter of the update's time.
    """
    hands, rounds = settings.num_minibatches, batch_size // settings.num_minibatches
    starts = jax.random.randint(key, (settings.update_epochs, 1, rounds), 0, hands)
    indices = hands * jnp.arange(rounds) + (starts + jnp.arange(hands)[:, None]) % hands
    return indices.reshape(-1, rounds)


def update(
    settings: Settings, env: Spaces, learner: Learner, batch: Batch, spent: Array, key: Array
) -> tuple[Learner, Metrics]:
    """Take a gradient step on every minibatch of every epoch."""

    def loss(weights: Weights, agent: Agent, minibatch: Batch) -> tuple[Array, Metrics]:
        agent = agent._replace(weights=weights)
        policy, value = predict(settings, env, agent, minibatch.observation)
        return ppo_loss(settings, policy, value, minibatch)

    def descend(learner: Learner, indices: Array) -> tuple[Learner, Metrics]:
        agent, minibatch = learner.agent, jax.tree.map(lambda array: array[indices], batch)
        gradients, metrics = jax.grad(loss, has_aux=True)(agent.weights, agent, minibatch)
        direction, state = make_optimiser(settings).update(gradients, learner.optimiser_state)
        rate = next_learning_rate(settings, learner.learning_rate, metrics["loss/approx_kl"], spent)
        agent = agent._replace(weights=optax.tree.add_scale(agent.weights, -rate, direction))
        return learner._replace(agent=agent, optimiser_state=state, learning_rate=rate), metrics

    minibatches = deal_minibatches(settings, len(batch.valid), key)
    learner, metrics = jax.lax.scan(descend, learner, minibatches)
    return learner, jax.tree.map(jnp.mean, metrics) | {"train/learning_rate": learner.learning_rate}


def iterate(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, spent: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """One iteration, compiled as a whole. `spent` is the share of the budget used so far."""
    key, action_key, shuffle_key = jax.random.split(learner.key, 3)
    previous = state.last
    state, (actions, steps) = collect(settings, env, learner.agent, state, action_key)
    learner, rewards = scale_rewards(settings, learner, previous, steps, spent)
    scaled_steps = steps._replace(reward=rewards)
    batch = make_batch(settings, env, learner.agent, previous.observation, actions, scaled_steps)
    learner, metrics = update(settings, env, learner, batch, spent, shuffle_key)

    # The statistics move last, so that the update saw the same inputs as the rollout.
    agent = learner.agent
    if not env.has_images:
        moments = agent.observation_moments.update(batch.observation, batch.valid)
        agent = agent._replace(observation_moments=moments)
    return learner._replace(agent=agent, key=key), state, steps, metrics


# ---- Not part of the paper -----------------------------------------------------------------------
def convolve(images: Array, kernel: Array, strides: tuple[int, ...], *_: Any, **__: Any) -> Array:
    """An unpadded convolution as one matrix product. Inside a loop, XLA's own crawls on a CPU."""
    size, stride = len(kernel), strides[0]
    height, width = (length - size + 1 for length in images.shape[1:3])
    rows = jnp.stack([images[:, y : y + height : stride] for y in range(size)], axis=3)
    patches = jnp.stack([rows[:, :, x : x + width : stride] for x in range(size)], axis=4)
    return jnp.tensordot(patches, kernel, axes=3)


# ==== Presets =====================================================================================

# A preset applies when each word of its name is the run's environment id, envpool family, backend
# or device. Later presets beat earlier ones, and flags beat them all.
PRESETS: dict[str, dict[str, Any]] = {
    "CartPole-v1": dict(total_timesteps=200_000, num_steps=64, learning_rate=1e-3),
    "Pendulum-v1": dict(total_timesteps=300_000, gamma=0.95, learning_rate=1e-3),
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
    # A fall costs 100. Felt at once, that teaches a walker to kneel; never felt, to be careless.
    "BipedalWalker-v3": dict(
        total_timesteps=2_100_000,
        num_envs=64,
        num_steps=64,
        update_epochs=5,
        learning_rate=1e-3,
        gae_lambda=0.9,
        initial_log_std=-0.3,
        action_penalty=0.01,
        reward_clip=3.0,
        final_reward_clip=1000.0,
        eval_episodes=100,
        eval_num_envs=50,
    ),
    "BipedalWalker-v3 jax": dict(
        total_timesteps=8_000_000,
        num_envs=128,
        num_steps=32,
        num_minibatches=4,
        update_epochs=2,
        ent_coef=0.01,  # A noisy policy learns a gait that holds up on Box2D too.
        log_every_steps=50_000,
    ),
    "BipedalWalker-v3 jax gpu": dict(
        total_timesteps=100_000_000,
        num_envs=4096,
        num_steps=16,
        num_minibatches=8,
        log_every_steps=500_000,
    ),
}

# A stored run that lacks one of these settings behaved as it does with this value.
LEGACY: dict[str, Any] = dict(scaled_reward_clip=10.0)

# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "envpool>=1.2.5", "flax>=0.12.8", "gymnasium>=1.3", "imageio[ffmpeg]", "jax>=0.10.2",
#     "numpy>=2", "optax>=0.2.9", "psutil", "pygame-ce", "tensorboardX", "tqdm", "tyro>=1.0",
#     "wandb>=0.32",
# ]
# ///

# ==================================================================================================
# The contract. With the header and the vocabulary, the runtime needs only these from above:
#   ALGORITHM    a name. A file opens only the runs that have it.
#   Settings     a frozen dataclass with defaults and `num_envs`, whose fields become flags. check()
#                may refuse them. tied_to_weights() names those that --watch and --init-from keep,
#                though --init-from may change any that an optional free_to_retrain() names.
#   PRESETS, LEGACY    as described where they stand. Either may be empty.
#   init_agent(settings, env: Spaces, key) -> agent: a pytree of arrays, and all that act needs.
#   init_learner(settings, env: Spaces, agent, key) -> learner: a NamedTuple of such pytrees, one of
#                them `agent`. All is saved and must stay finite. A field with a default may be
#                missing from a checkpoint. A field named `replay` is updated in place, and has one
#                file that each save replaces.
#   iterate(settings, env: Simulator, learner, state, spent) -> learner, state, steps, metrics
#                `spent` is the budget's share used so far. `steps` is a TimeStep of (time, envs)
#                with every step taken, as it came. `metrics` has single numbers by name: one that
#                is not finite is left out, and all are while an optional "updated" is false.
#   act(settings, env: Spaces, agent, observations) -> deterministic actions, (batch, action_size).
# All four functions are compiled, so they are pure, and iterate keeps the learner's shapes.
#
# Runtime: the same text in every algorithm file, and no part of the algorithm. You may stop here.
# ==================================================================================================

import ctypes
import difflib
import fcntl
import hashlib
import importlib.metadata
import inspect
import multiprocessing.resource_tracker
import pkgutil
import resource
import secrets
import sys
import threading
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import gymnasium
from gymnasium import spaces
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

FORMAT = 1  # of the run folder and its checkpoints
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_SIGNALS: list[int] = []  # those received so far
LOST_WORKER = (EOFError, BrokenPipeError, ConnectionResetError)  # what its pipe raises
DAMAGE = (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile)  # to a file
JAX_ENVS = importlib.metadata.entry_points(group="jitrl.jax_envs")  # offered by packages
Record = dict[str, Any]  # values by name


class RunError(Exception):
    """A run that cannot go on: exit status 1."""


def say(text: str, stream: Any = None) -> None:
    """A reader who has gone, as with `| head`, stops the run as a signal does."""
    try:
        tqdm.write(text, stream := stream or sys.stdout)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        STOP_SIGNALS.append(signal.SIGPIPE)


def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


# ---- Flags ---------------------------------------------------------------------------------------
@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    env_id: str = "BipedalWalker-v3"  # an envpool, Gymnasium or JAX id, or module:Id-v0
    env_backend: Literal["auto", "envpool", "gymnasium", "jax"] = "auto"  # auto prefers envpool
    env_kwargs: Json = dataclasses.field(default_factory=dict)  # arguments for the environment
    action_repeat: Count = 1  # repeat each action and sum the rewards, within an episode
    async_envs: bool = False  # give each Gymnasium environment a process of its own
    seed: Whole = 1  # seed of the learner and of all environments
    device: Literal["auto", "cpu", "gpu"] = "auto"  # where the learner runs
    total_timesteps: Whole | None = None  # step budget, in whole iterations; the preset's, or 1e6
    time_budget: Seconds | None = None  # from launch, such as 90s or 2h; lifts the preset's steps
    eval_every_steps: Whole = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Count = 10  # episodes in an evaluation
    eval_num_envs: Count = 10  # environments that share those episodes
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)  # laid over --env-kwargs
    eval_env_backend: Literal["envpool", "gymnasium", "jax"] | None = None  # if not the training's
    eval_max_episode_steps: Count = 100_000  # give up on an evaluation episode that never ends
    log_every_steps: Count = 4000  # steps between rows of metrics
    log_info: tuple[str, ...] = ()  # also log these info values at episode ends
    checkpoint_every_seconds: NonNegative = 60.0  # time between checkpoints
    keep_checkpoints: Count = 3  # how many to keep, besides the best by evaluation
    exp_name: str = ALGORITHM  # a name for the run
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: str | None = None  # continue the run in this folder, with its stored settings
    init_from: str | None = None  # start a new run from the agent and the task in this folder
    watch: str | None = None  # do not train: evaluate the run in this folder
    checkpoint: Literal["last", "best"] = "last"  # which one --watch and --init-from load
    render: bool = False  # show the first evaluation environment in a window
    capture_video: bool = False  # write the first evaluation environment's episodes as MP4
    render_fps: Positive | None = None  # steps a second in windows and videos, if not its own
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "jitrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team
    print_config: bool = False  # check the flags, print the resolved settings as JSON, and exit
    steps_given: tyro.conf.Suppress[bool | None] = None  # notes that the user chose the step budget


def inherit(folder: str, given: Record) -> Record:
    """What a stored run passes on to --resume, --watch or --init-from. Refuses what must stay."""
    stored = RunFolder(folder).read_flags(whole=bool(given.get("resume")))
    passed, fixed = set(vars(stored)), set(stored.tied_to_weights())
    task = {"env_id", "env_backend", "env_kwargs", "action_repeat"}
    if given.get("resume"):
        fixed = {*vars(Settings()), *task, "seed", "exp_name", "run_dir", "init_from", "checkpoint"}
    elif given.get("watch"):
        passed -= {"device", "render", "capture_video", "checkpoint"}
    else:
        task |= {"async_envs", "eval_env_backend", "eval_env_kwargs"}
        same_task = given.get("env_id", stored.env_id) == stored.env_id
        passed = fixed | (task if same_task else {"action_repeat"})
        fixed -= set(getattr(stored, "free_to_retrain", list)())
    for name in fixed & given.keys():
        refusal = f"--{name.replace('_', '-')} cannot change: {folder} has {getattr(stored, name)}."
        require(given[name] == getattr(stored, name), f"{refusal} Leave it out, or start anew.")
    return {name: getattr(stored, name) for name in passed}


def resolve_flags(arguments: Sequence[str]) -> Flags:
    """A given flag beats a stored run's, which beats a preset, which beats the default."""
    parsed = tyro.cli(Flags, args=arguments, description=__doc__)
    named = {word[2:].split("=")[0].replace("-", "_") for word in arguments if word[:2] == "--"}
    given = {name: value for name, value in vars(parsed).items() if {name, f"no_{name}"} & named}
    if parsed.init_from:
        given["init_from"] = os.path.abspath(parsed.init_from)
    if parsed.resume and parsed.env_backend == "auto":
        given.pop("env_backend", None)
    folder = parsed.resume or parsed.init_from
    require(not (folder and parsed.watch), "Give only one of --resume, --watch and --init-from.")
    stored = inherit(folder, given) if (folder := folder or parsed.watch) else {}

    flags = Flags(**stored | given)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # Or JAX takes most of a GPU at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if flags.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    missing = flags.device == "gpu" and jax.default_backend() != "gpu"
    require(not missing, "JAX sees no GPU. Install jax[cuda12], or leave out --device gpu.")
    backend = given["env_backend"] = find_backend(flags.env_id, flags.env_backend)
    find_backend(flags.env_id, flags.eval_env_backend or backend)
    family = envpool_family(flags.env_id) if backend == "envpool" else None
    preset: Record = {"total_timesteps": 1_000_000}
    for name, values in PRESETS.items():
        if set(name.split()) <= {flags.env_id, family, backend, jax.default_backend()}:
            preset |= values

    chosen = "total_timesteps" in given or flags.steps_given
    if parsed.resume and chosen is None:  # Earlier releases did not note it, but the budgets tell.
        chosen = stored["time_budget"] or stored["total_timesteps"] != preset["total_timesteps"]
    if parsed.time_budget and not chosen:
        given["total_timesteps"] = None
    flags = dataclasses.replace(Flags(**preset | stored | given), steps_given=bool(chosen))
    flags.check()
    return flags


def derive_seed(seed: int, *purpose: int) -> int:
    """Environment i gets seed + i, so neighbouring seeds would share most of their streams."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0]) % 2_000_000_000


# ---- Sources of steps ----------------------------------------------------------------------------
def import_name(name: str, remedy: str = "Install it, or put it in this folder.") -> Any:
    """Import a module, or module:attribute, at the moment that it is needed."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


def import_envpool() -> Any:
    with suppress(OSError):  # Without this, envpool 1.2.5 exits when MuJoCo renders.
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return import_name("envpool", "Install it, libegl1 and libopengl0, or change --env-backend.")


def envpool_family(env_id: str) -> str:
    return import_envpool().registration.registry.specs[env_id][0].rpartition(".")[2]


def find_backend(env_id: str, backend: str) -> Any:
    """The source that will serve this id."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_name(env_id if backend == "jax" else module)
    known = {} if backend == "envpool" else dict.fromkeys(gymnasium.registry, "gymnasium")
    if backend == "jax":
        if name not in (known := dict.fromkeys([name] if module else JAX_ENVS.names, "jax")):
            remedy = f"Install it, or give module:Class or one of {[*known]}."
            known |= dict.fromkeys(import_name("gymnax", remedy).registered_envs, "jax")
    elif backend == "envpool" or (backend == "auto" and not module):
        known |= dict.fromkeys(import_envpool().list_all_envs(), "envpool")
    if name not in known:
        spellings = {each.lower(): each for each in known}
        nearest = [spellings[n] for n in difflib.get_close_matches(name.lower(), spellings, 3, 0)]
        where = "" if backend == "auto" else f" for {backend}"
        raise UsageError(f"Unknown environment {name!r}{where}. Nearest: {', '.join(nearest)}.")
    return known[name]


@contextmanager
def blaming_the_environment(when: str, refusal: str = "") -> Iterator[None]:
    """Its fault ends the run, or with a `refusal` counts as a mistake in the call."""
    try:
        yield
    except LOST_WORKER as error:
        raise RunError(f"An environment's worker process died {when}.") from error
    except Exception as error:
        require(not refusal, f"{refusal}: {error}")
        traceback.print_exception(error)
        raise RunError(f"The environment raised {error!r} {when}.") from error


def make_step(result: Sequence[Any], keys: Sequence[str]) -> TimeStep:
    """From Gymnasium's five values, with the raw observation. A missing info value becomes NaN."""
    observation, reward, terminated, truncated, info = result
    reward, missing = reward.astype("float32"), np.full(len(reward), np.nan, "float32")
    report = {key: info.get(key, missing).astype("float32").reshape(len(reward)) for key in keys}
    terminated, truncated = terminated.astype(bool), truncated.astype(bool)
    done, report["return"] = terminated | truncated, reward
    return TimeStep(observation, reward, terminated, truncated, done | True, done, report)


def to_32_bits(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(array.dtype.name.replace("64", "32")), tree)


class EnvpoolSource:
    """C++ simulators on CPU threads, called from compiled code. The state is only a token."""

    def __init__(self, flags: Flags, keys: list[str], seed: int, options: Record) -> None:
        if hasattr(os, "sched_getaffinity"):  # envpool would count cores that are not ours.
            options.setdefault("num_threads", min(len(os.sched_getaffinity(0)), flags.num_envs))
        make = import_envpool().make_gymnasium
        self.envs = make(flags.env_id, num_envs=flags.num_envs, seed=seed, **options)
        self.spaces = self.envs.observation_space, self.envs.action_space
        self.keys, self.family = keys, envpool_family(flags.env_id)
        self.frame_rate = {"atari": 15, "box2d": 50, "dmc": 50}.get(self.family, 30)
        self.render, self.close = partial(self.envs.render, env_ids=[0]), self.envs.close
        with jax.enable_x64(True):  # envpool copies float64 into whatever buffer it is handed.
            self.handle, _, _, self.xla_step = self.envs.xla()

    def reset(self) -> tuple[Any, Any]:
        return self.handle, to_32_bits(self.envs.reset()[0])

    def step(self, handle: Array, action: Array, active: Array | None) -> tuple[Array, TimeStep]:
        dtype = self.spaces[1].dtype if isinstance(self.spaces[1], spaces.Box) else "int32"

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
        else:  # XLA cannot leave an environment out, so around episode ends Python steps them.
            shapes = jax.eval_shape(step_all, handle, action)
            step_some = partial(io_callback, step_active, shapes, active=active)
            handle, result = jax.lax.cond(active.all(), step_all, step_some, handle, action)
        step, info = make_step(result, self.keys), result[-1]
        if self.family == "atari":  # Whole games are reported, and their scores are not clipped.
            step.report["return"] = info["reward"]
            step = step._replace(game_over=(info["terminated"] > 0) | step.truncated)
        return handle, step


class GymnasiumSource:
    """A Gymnasium vector environment, called back from compiled code. It keeps its own state."""

    def __init__(self, flags: Flags, keys: list[str], seed: int, options: Record) -> None:
        if flags.action_repeat > 1:
            repeat = partial(gymnasium.wrappers.RepeatAction, num_repeats=flags.action_repeat)
            options |= {"vectorization_mode": "sync", "wrappers": [repeat]}
        if flags.async_envs:  # A fork would copy the locks of JAX's threads.
            options |= {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
        with signals_hidden_from_children():
            self.envs: Any = gymnasium.make_vec(flags.env_id, flags.num_envs, **options)
        mode = gymnasium.vector.AutoresetMode(self.envs.metadata.get("autoreset_mode", "NextStep"))
        require(mode.name == "NEXT_STEP", "it must reset by AutoresetMode.NEXT_STEP")
        self.spaces = self.envs.single_observation_space, self.envs.single_action_space
        self.keys, self.seed, self.skip_when_stopping = keys, seed, False
        self.render, self.frame_rate = self.envs.render, self.envs.metadata.get("render_fps") or 30
        self.error: Exception | None = None

    def reset(self) -> tuple[Any, Any]:
        observation, zeros = self.envs.reset(seed=self.seed)[0], np.zeros(self.envs.num_envs)
        self.last = make_step((observation, zeros, zeros, zeros, {}), self.keys)
        return None, to_32_bits(observation)

    def step(self, _: None, action: Array, active: None) -> tuple[None, TimeStep]:
        def fill(_: Any, buffers: TimeStep, action: Array) -> None:
            values = jax.tree.leaves(self.step_on_host(action))
            for buffer, value in zip(jax.tree.leaves(buffers), values, strict=True):
                np.asarray(buffer)[...] = value

        like = to_32_bits(self.last)
        if jax.default_backend() == "cpu":  # It lends its buffers. Copies would outlast many steps.
            return None, buffer_callback(fill, like, has_side_effect=True)(action)
        return None, io_callback(lambda action: to_32_bits(self.step_on_host(action)), like, action)

    def step_on_host(self, action: Array) -> TimeStep:
        """Compiled code cannot be left midway: after a fault it is fed the last step again."""
        if self.error is None and not (self.skip_when_stopping and STOP_SIGNALS):
            try:
                *result, info = self.envs.step(np.asarray(action).astype(self.spaces[1].dtype))
                given = [key for key in self.keys if key in info]
                info = {k: np.where(info.get(f"_{k}", True), info[k], np.nan) for k in given}
                self.last = make_step((*result, info), self.keys)
            except Exception as error:
                self.error = error
        return self.last

    def close(self) -> None:
        """After losing a worker, Gymnasium's close would raise, or wait for an answer for ever."""
        vector = self.envs.unwrapped
        workers = vector.processes if isinstance(vector, gymnasium.vector.AsyncVectorEnv) else []
        if not workers or vector._state.name == "DEFAULT":  # No call is under way.
            with suppress(*LOST_WORKER):
                self.envs.close()
        end_workers(workers)
        vector.closed = True  # or its finaliser would try again


class JaxSource:
    """An environment with gymnax's interface, vectorised on the device."""

    def __init__(self, flags: Flags, keys: list[str], seed: int, options: Record) -> None:
        require("render_mode" not in options, "it has no pictures. Add --eval-env-backend envpool")
        path = JAX_ENVS[flags.env_id].value if flags.env_id in JAX_ENVS.names else flags.env_id
        env_class = import_name(path) if ":" in path else type(import_name("gymnax").make(path)[0])
        arguments = options.keys() & inspect.signature(env_class).parameters
        self.env = env = env_class(**{name: options.pop(name) for name in arguments})
        params = env.default_params
        params = dataclasses.replace(params, **options) if options else params
        self.spaces = [env.observation_space(params), env.action_space(params)]
        for index, space in enumerate(self.spaces):
            if not isinstance(space, spaces.Space):
                convert = import_name("gymnax.environments.spaces:gymnax_space_to_gym_space")
                self.spaces[index] = convert(space)
        self.params, self.keys, self.seed, self.num_envs = params, keys, seed, flags.num_envs
        self.envs, self.frame_rate, self.close = None, 30, lambda: None  # It holds only arrays.

    def reset(self) -> tuple[Any, Any]:
        keys = jax.random.split(jax.random.PRNGKey(self.seed), self.num_envs + 1)
        observation, state = jax.jit(jax.vmap(lambda k: self.env.reset(k, self.params)))(keys[1:])
        return (keys[0], state, observation, np.zeros(self.num_envs, bool)), observation

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, TimeStep]:
        """gymnax resets at once. Holding the new episode for a step gives envpool's convention."""
        key, state, held, ended = simulator
        keys = jax.random.split(key, self.num_envs + 1)
        step_all = jax.vmap(self.env.step, (0, 0, 0, None))
        observation, next_state, *result, info = step_all(keys[1:], state, action, self.params)
        step = make_step((select(ended, held, info["final_observation"]), *result, info), self.keys)
        paused = jnp.zeros_like(ended) if active is None else ~active
        state, held = select(ended | paused, (state, held), (next_state, observation))
        return (keys[0], state, held, jnp.where(paused, ended, step.done & ~ended)), step


# ---- The environment -----------------------------------------------------------------------------
def is_image(space: Any) -> bool:  # bytes with two or three axes, enough for the convolutions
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


class SpaceMap:
    """The vocabulary's Spaces, with the mappings to and from them. It needs no simulator."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.action_choices: np.ndarray | None = None
        self.bounded = np.ones(action_space.shape or (), bool)
        if isinstance(space := action_space, spaces.Discrete | spaces.MultiDiscrete):
            self.action_choices = np.ravel(space.n if hasattr(space, "n") else space.nvec)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.bounded = (space.low > -1e30) & (space.high < 1e30)  # Some write infinity as 3e38.
        else:
            raise UsageError(f"Actions must be a Box of floats or (Multi)Discrete, not {space}.")
        self.action_size, self.has_images = self.bounded.size, is_image(observation_space)
        example = jax.tree.map(np.zeros_like, observation_space.sample())
        self.observation_shape: tuple[int, ...] = jax.eval_shape(lambda: self.encode(example)).shape

    def encode(self, observation: Any) -> Array:
        if not self.has_images:
            return flatten(self.observation_space, observation)
        image = jnp.atleast_3d(observation)
        return jnp.moveaxis(image, 0, -1) if image.shape[0] < image.shape[-1] else image

    def decode(self, action: Array) -> Array:
        space, action = self.action_space, action.reshape(-1, *self.action_space.shape)
        if self.action_choices is not None:
            return action + space.start
        low, high = np.where(self.bounded, space.low, -1), np.where(self.bounded, space.high, 1)
        # A NaN can all but hang a simulator. It still stops the run, by way of the learner.
        action = (high + low) / 2 + (high - low) / 2 * jnp.nan_to_num(action)
        return jnp.clip(action, space.low, space.high)


class Environment(SpaceMap):
    """Any source as the vocabulary's Simulator."""

    def __init__(self, flags: Flags, seed: int, pictures: bool = False) -> None:
        sources: Record = dict(envpool=EnvpoolSource, gymnasium=GymnasiumSource, jax=JaxSource)
        self.info_keys, self.num_envs = sorted({"is_success", *flags.log_info}), flags.num_envs
        self.repeats = 1 if flags.env_backend == "gymnasium" else flags.action_repeat
        options = flags.env_kwargs | ({"render_mode": "rgb_array"} if pictures else {})
        refusal = f"Cannot make {flags.env_id} on {flags.env_backend} with {json.dumps(options)}"
        with blaming_the_environment("as it started", refusal):
            self.source = sources[flags.env_backend](flags, self.info_keys, seed, options)
        self.close = self.source.close
        super().__init__(*self.source.spaces)

    def reset(self) -> EnvState:
        with blaming_the_environment("during a reset"):
            simulator, observation = self.source.reset()
        zeros: Any = np.zeros(self.num_envs, "float32")
        no, report = zeros > 0, dict.fromkeys(["return", "length", *self.info_keys], zeros)
        observation = jax.jit(jax.vmap(self.encode))(observation)
        return EnvState(simulator, TimeStep(observation, zeros, no, no, no, no, report))

    def step(self, state: EnvState, action: Array) -> EnvState:
        action, last, valid = self.decode(action), state.last, ~state.last.done

        def repeat(_: int, so_far: EnvState) -> EnvState:
            before, active = so_far.last, valid & ~so_far.last.done
            simulator, now = self.source.step(so_far.simulator, action, active)
            now = now._replace(reward=before.reward + now.reward)
            now.report["return"] += before.report["return"]
            return EnvState(simulator, select(active, now, before))

        simulator, raw = state = EnvState(*self.source.step(state.simulator, action, None))
        if self.repeats > 1:
            simulator, raw = jax.lax.fori_loop(1, self.repeats, repeat, state)
        # Some simulators repeat the last reward on a reset step.
        reward, score = jnp.where(valid, raw.reward, 0), jnp.where(valid, raw.report["return"], 0)
        for total, gain in [("return", score), ("length", valid)]:
            raw.report[total] = jnp.where(last.game_over, 0, last.report[total]) + gain
        observation, game_over = jax.vmap(self.encode)(raw.observation), raw.game_over & valid
        terminated, truncated = raw.terminated & valid, raw.truncated & valid
        step = TimeStep(observation, reward, terminated, truncated, valid, game_over, raw.report)
        return EnvState(simulator, step)

    def draw(self) -> np.ndarray:
        refusal = "The environment cannot be drawn for a window or a video (MuJoCo needs EGL)"
        with blaming_the_environment("while a frame was drawn", refusal):
            return np.array(self.source.render()[0], np.uint8)

    def check(self, steps: TimeStep, when: str) -> None:
        """Stop at a fault in these steps, as `for_host` left them, and name its source."""
        if error := getattr(self.source, "error", None):
            with blaming_the_environment(when):
                raise error
        for name, values in [("observation", steps.observation), ("reward", steps.reward)]:
            if (faults := np.argwhere(~np.isfinite(values))).size:
                raise RunError(f"Environment {faults[0, -1]} gave a non-finite {name} {when}.")


def for_host(steps: TimeStep) -> TimeStep:
    """Observations stay on the device: one number each is enough to notice a NaN."""
    return steps._replace(observation=steps.observation.reshape(*steps.valid.shape, -1).sum(-1))


# ---- Evaluation ----------------------------------------------------------------------------------
def make_evaluation_env(flags: Flags) -> Environment:
    """Always new and seeded alike, so that no evaluation depends on an earlier one."""
    backend = flags.eval_env_backend or flags.env_backend
    options = flags.env_kwargs | flags.eval_env_kwargs
    size = min(flags.eval_num_envs, flags.eval_episodes)
    flags = dataclasses.replace(flags, env_backend=backend, env_kwargs=options, num_envs=size)
    return Environment(flags, derive_seed(flags.seed, 0), flags.render or flags.capture_video)


class Screen:
    """Takes the first environment's pictures to a window, a video file or both."""

    def __init__(self, flags: Flags, env: Environment, video: Path | None) -> None:
        self.pygame, self.writer, self.resources = None, None, ExitStack()
        self.close = self.resources.close
        self.rate = (flags.render_fps or env.source.frame_rate) / flags.action_repeat
        if flags.render:
            os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
            self.pygame = pygame = import_name("pygame", "Install pygame-ce.")
            driver, self.clock = None, pygame.time.Clock()
            with suppress(pygame.error):
                pygame.display.init()
                self.resources.callback(pygame.display.quit)
                driver = pygame.display.get_driver()
            visible = driver not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
            require(driver and visible, "--render needs a display. Use --capture-video instead.")
        if flags.capture_video and video:
            video.parent.mkdir(exist_ok=True)
            get_writer = import_name("imageio.v2:get_writer", "Install imageio[ffmpeg].")
            options = dict(fps=self.rate, macro_block_size=2, ffmpeg_log_level="error")
            self.writer = self.resources.enter_context(get_writer(video.resolve(), **options))

    def show(self, picture: np.ndarray) -> None:
        if self.writer:
            with signals_hidden_from_children():
                self.writer.append_data(picture)
        if (pygame := self.pygame) and pygame.display.get_init():
            surface = pygame.surfarray.make_surface(picture.swapaxes(0, 1))
            window = pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())
            window.blit(surface, (0, 0))
            pygame.display.flip()
            self.clock.tick(self.rate)
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                pygame.display.quit()


def evaluate(flags: Flags, agent: Any, video: Path | None = None) -> list[Metrics]:
    """The reports of --eval-episodes episodes, or none if a signal came."""

    @jax.jit
    def step(agent: Any, state: EnvState) -> tuple[EnvState, TimeStep]:
        state = env.step(state, act(flags, env, agent, state.last.observation))
        return state, for_host(state.last)

    with closing(make_evaluation_env(flags)) as env, closing(Screen(flags, env, video)) as screen:
        # A fixed quota each: taking the first episodes to end would favour short ones.
        quota = np.bincount(np.arange(flags.eval_episodes) % env.num_envs)
        state, episodes = env.reset(), []
        while quota.any() and not STOP_SIGNALS:
            state, last = step(agent, state)
            env.check(last := jax.tree.map(np.asarray, last), "during evaluation")
            if quota[0] and (flags.render or flags.capture_video):
                screen.show(env.draw())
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
        if values := [episode[key] for episode in episodes if math.isfinite(episode[key])]:
            means[prefix + names.get(key, key)] = float(np.mean(values))
    return means


def announce_evaluation(flags: Flags, episodes: list[Metrics], step: int) -> Metrics:
    returns = np.sort([episode["return"] for episode in episodes])
    mean, deviation, worst = returns.mean(), returns.std(), returns[: math.ceil(len(returns) / 10)]
    say(f"step {step:,}: return {mean:.1f} ± {deviation:.1f} over {len(returns)} episodes")
    metrics = average_reports(episodes, "eval/")
    for key in flags.log_info:
        if key != "is_success" and f"eval/{key}" not in metrics:
            warn(f"--log-info {key}: no episode ended with that key in its info.")
    return metrics | {"eval/return_std": deviation, "eval/return_worst_tenth": worst.mean()}


# ---- The run folder ------------------------------------------------------------------------------
@contextmanager
def atomic_file(path: Path) -> Iterator[Any]:
    """The path holds its old content or all of the new, whenever the process dies."""
    path.parent.mkdir(exist_ok=True)
    try:
        with (draft := Path(f"{path}.partial")).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclasses.dataclass
class Progress:
    """The host's part of a checkpoint. Python's integers do not overflow."""

    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None
    env_state: Any = None

    def share_of_budget(self, flags: Flags) -> float:
        budgets = [(self.step, flags.total_timesteps), (self.seconds, flags.time_budget)]
        shares = [1 if used >= most else used / most for used, most in budgets if most is not None]
        return max(shares, default=0)


def arrays_by_path(parts: Record) -> Record:
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name(keys): array for keys, array in jax.tree.leaves_with_path(parts)}


def exact_policy(flags: Flags, env: Spaces) -> Callable:  # without a GPU's short cuts in products
    return jax.default_matmul_precision("highest")(jax.jit(partial(act, flags, env)))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path, self.name, self.locks = Path(path), str(path), ExitStack()
        self.close, script = self.locks.close, self.path / "script.py"
        self.remedy = f"Use the file that trained it{f', {script}' if script.exists() else ''}."

    def claim(self, resume: bool) -> None:
        """Make or reopen the folder, and lock it. From now on `path` follows it if it is moved."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            used = any(p.suffix != ".partial" and p.name != ".lock" for p in self.path.iterdir())
            require(resume or not used, f"{self.name} is not empty. Give --resume or a new folder.")
            self.locks.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Earlier releases lock this.
            lock = self.locks.enter_context((self.path / ".lock").open("w"))  # NFS needs the "w".
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(f"Another process is training in {self.name}. Stop it.") from error
        except OSError as error:
            raise UsageError(f"Cannot use {self.name} ({error}). Change --run-dir.") from error
        self.path = Path(f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else self.path)

    def write_json(self, name: str, content: Record) -> None:
        with atomic_file(self.path / name) as file:
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")

    def read_config(self) -> Record:
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            name, version, _ = config["algorithm"], config["format"], config["settings"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{self.name} holds no run: it has no sound config.json.") from error
        require(name == ALGORITHM, f"Use {name}.py, or a copy, for {self.name}. {self.remedy}")
        require(version == FORMAT, f"{self.name} has format {version}. Upgrade this file.")
        return config

    def read_flags(self, whole: bool = False) -> Flags:
        """Unless they are needed whole, another copy's own settings are left to the probe."""
        config, known = self.read_config(), vars(Flags()).keys()
        stored = LEGACY | config["settings"] | {"resume": None}
        unknown = stored.keys() - known - set([] if whole else config.get("own_settings", []))
        require(not unknown, f"{self.name} has the settings {sorted(unknown)}. {self.remedy}")
        stored = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return Flags(**{name: stored[name] for name in known & stored.keys()})

    def write_config(self, flags: Flags, trains: bool = True) -> Record:
        """An earlier version of the script that trained this run stays beside it, on the record."""
        new: Record = {"format": FORMAT, "algorithm": ALGORITHM, "run_id": secrets.token_hex(8)}
        config = self.read_config() if flags.resume else new
        version, script = hashlib.sha256(SCRIPT).hexdigest(), self.path / "script.py"
        if trains and self.checkpoints() and (earlier := config["script_sha256"]) != version:
            config["earlier_scripts"] = [*config.get("earlier_scripts", []), earlier]
            with suppress(FileNotFoundError):
                script.replace(self.path / f"script_{earlier[:8]}.py")
        libraries = ("jax", "flax", "optax", "numpy", "envpool", "gymnasium")
        found = {n: d.version for n in libraries for d in importlib.metadata.distributions(name=n)}
        config |= {
            "settings": dataclasses.asdict(flags),
            "env_backend": flags.env_backend,
            "eval_env_backend": flags.eval_env_backend or flags.env_backend,
            "device": jax.devices()[0].device_kind,
            "versions": {"python": sys.version.split()[0]} | found,
        }
        config |= {"script_sha256": version, "own_settings": [*vars(Settings())]} if trains else {}
        self.write_json("config.json", config)
        if trains:
            with atomic_file(script) as file:
                file.write(SCRIPT)
        return config

    def checkpoints(self, pattern: str = "step_" + "[0-9]" * 15) -> list[Path]:
        return sorted(self.path.glob(f"checkpoints/{pattern}.npz"), reverse=True)

    def save(self, name: str, parts: Record, progress: Progress) -> None:
        """A NumPy archive: each array under its path in the pytree, and the progress as JSON."""
        encoder = json.JSONEncoder(default=lambda a: dict(__array__=a.tolist(), dtype=a.dtype.str))
        with atomic_file(self.path / "checkpoints" / f"{name}.npz") as file:
            np.savez(file, progress=encoder.encode(vars(progress)), **arrays_by_path(parts))

    def read_newest(self, paths: list[Path]) -> tuple[Record, Progress]:
        def untag_array(entry: Record) -> Any:
            return np.array(entry["__array__"], entry["dtype"]) if "__array__" in entry else entry

        for path in paths:
            try:
                with path.open("rb") as file, np.load(file) as archive:  # It tests the checksums.
                    counters = json.loads(str(archive["progress"]), object_hook=untag_array)
                    arrays = dict(archive)
                if "probe/actions" not in arrays:  # Files from before it added this at each use.
                    arrays |= {k: v + 1e-8 for k, v in arrays.items() if k.endswith("/variance")}
                return arrays, Progress(**counters)
            except DAMAGE as error:
                warn(f"{path} is damaged ({error}).")
        raise UsageError(f"{self.name} has no older checkpoint. Restore the damaged, or delete it.")

    def restore(self, arrays: Record, template: Record, env: Spaces) -> Record:
        """The parts that the template names, unless this file would play the agent differently."""
        for name, like in arrays_by_path(template).items():
            misfit = f"{self.name} does not fit this network on these spaces: it has no {name}"
            fits = name in arrays and arrays[name].shape == like.shape
            require(fits, f"{misfit} of shape {like.shape}. {self.remedy}")
        leaves = [jax.device_put(arrays[name]) for name in arrays_by_path(template)]
        parts = jax.tree.unflatten(jax.tree.structure(template), leaves)
        if (stored := arrays.get("probe/actions")) is not None:
            policy = exact_policy(self.read_flags(), env)
            errors = abs(policy(parts["agent"], arrays["probe/observations"]) - stored)
            # Rounding moves a number a little, and can tip a rare choice that is all but level.
            slack = 2e-4 + 0.005 * abs(stored).max() if env.action_choices is None else 0
            refusal = f"This file acts differently from the run in {self.name}. {self.remedy}"
            require(np.mean(errors <= slack) > 0.99, refusal)
        return parts


def load_agent(folder: Path, flags: Flags, env: Spaces) -> tuple[Any, Progress]:
    run = RunFolder(folder)
    paths = run.checkpoints("best") if flags.checkpoint == "best" else run.checkpoints()
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Train on with --resume.")
    arrays, progress = run.read_newest(paths)
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    return run.restore(arrays, {"agent": template}, env)["agent"], progress


def split_replay(learner: Any) -> tuple[Record, Record]:
    fields = learner._asdict()  # They come apart from its replay buffer, if it has one.
    return fields, {"replay": fields.pop("replay")} if "replay" in fields else {}


def start_learner(flags: Flags, env: Spaces) -> tuple[Any, Progress]:
    """A new learner, one with another run's agent, or the one that --resume names."""

    def init(seed: Array, agent: Any) -> Any:
        agent_key, key = jax.random.split(jax.random.PRNGKey(seed))
        agent = init_agent(flags, env, agent_key) if agent is None else agent
        return init_learner(flags, env, agent, key)

    agent, paths = None, (run := RunFolder(flags.resume)).checkpoints() if flags.resume else []
    if flags.init_from and not paths:
        agent, _ = load_agent(Path(flags.init_from), flags, env)
    quickly = {"xla_backend_optimization_level": 0}  # It runs once, so optimising would not pay.
    learner = jax.jit(init, compiler_options=quickly)(derive_seed(flags.seed, 1), agent)
    if not paths:
        return learner, Progress()

    (fields, replay), (arrays, progress) = split_replay(learner), run.read_newest(paths)
    optional = arrays_by_path({name: fields.get(name) for name in learner._field_defaults})
    if replay and (paths := run.checkpoints("replay")):
        buffer, saved = run.read_newest(paths)
        fields, arrays = fields | replay, buffer | arrays
        if saved.step != progress.step:
            warn(f"replay.npz is from step {saved.step}, the checkpoint from {progress.step}.")
    elif replay:
        warn("replay.npz is missing, so the replay buffer starts empty.")
    return learner._replace(**run.restore(optional | arrays, fields, env)), progress


class Logger:
    """Rows of metrics, to metrics.jsonl, TensorBoard and W&B. A step has one row."""

    def __init__(self, folder: Path, step: int) -> None:
        self.last_row: Metrics = {}
        self.wandb: Any = None
        (path := folder / "metrics.jsonl").touch()
        with atomic_file(path) as kept:
            for number, line in enumerate(path.read_bytes().splitlines(), 1):
                try:
                    if (row := json.loads(line))["step"] <= step:  # Later steps are taken again.
                        kept.write(json.dumps(row).encode() + b"\n")
                        self.last_row = row
                except (ValueError, LookupError, TypeError):
                    warn(f"Line {number} of metrics.jsonl is damaged, and is left out.")
        self.file = path.open("ab", buffering=0)
        self.events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self.events.write_event(Event(step=step + 1, session_log={"status": SessionLog.START}))

    def track(self, flags: Flags, folder: Path, run_id: str) -> None:
        wandb = import_name("wandb", "Install it, or leave out --track.")
        for mode in (None, "offline"):
            self.wandb = wandb
            with self.surviving_wandb():
                wandb.init(
                    project=flags.wandb_project_name,
                    entity=flags.wandb_entity,
                    group=os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}"),
                    name=f"{flags.exp_name}-{flags.env_id}-{flags.seed}",
                    id=run_id,
                    resume="allow",
                    config=dataclasses.asdict(flags) | {"algorithm": ALGORITHM},
                    dir=folder.resolve(),
                    mode=mode,
                    settings=wandb.Settings(init_timeout=10, finish_timeout=300, console="off"),
                ).define_metric("*", step_metric="step")
                return
            with suppress(Exception):
                wandb.teardown()

    @contextmanager
    def surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed ({error}). Training goes on without its server.")
            self.wandb = None

    def log(self, progress: Progress, metrics: Metrics, video: Path | None = None) -> None:
        metrics = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        row = {"step": progress.step, "time": round(progress.seconds, 3)} | metrics
        if self.last_row.get("step") == progress.step:
            self.file.truncate(self.file.seek(-len(json.dumps(self.last_row)) - 1, os.SEEK_END))
            row = self.last_row | metrics
        self.file.write(json.dumps(row).encode() + b"\n")
        self.last_row = row
        summary = {"value": [{"tag": key, "simple_value": value} for key, value in metrics.items()]}
        self.events.write_event(Event(wall_time=time.time(), step=progress.step, summary=summary))
        self.events.flush()
        if wandb := self.wandb:
            with self.surviving_wandb():
                clip = video and video.exists() and wandb.Video(str(video.resolve()), format="mp4")
                wandb.log(row | ({"eval/video": clip} if clip else {}))

    def close(self, status: int) -> None:
        self.file.close()
        self.events.close()
        if self.wandb:
            with self.surviving_wandb():
                self.wandb.finish(exit_code=status)


# ---- The budget loop -----------------------------------------------------------------------------
class ProgressLine:
    """A bar in a terminal, and a plain line every ten seconds elsewhere."""

    def __init__(self) -> None:
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None)
        self.close, self.shown, self.first = self.bar.close, -math.inf, (0.0, 0.0)

    def show(self, spent: float, step: int, metrics: Callable[[], Metrics]) -> None:
        if (now := time.monotonic()) - self.shown < (10 if self.bar.disable else 0.2) and spent < 1:
            return
        started, first_spent = self.first = self.first if self.shown > -math.inf else (now, spent)
        self.shown, self.bar.n, latest = now, spent, metrics()
        score = latest.get("train/episode_return")
        text = f"step {step:,}  {'no episode yet' if score is None else f'return {score:.1f}'}"
        text += f"  {latest['train/steps_per_second']:,.0f} steps/s"
        if spent > first_spent:
            left = (now - started) * (1 - spent) / (spent - first_spent)
            text += f"  {tqdm.format_interval(left)} left"
        self.bar.set_description_str(text)
        if self.bar.disable:
            say(f"{spent:4.0%}  {text}")


class Training:
    """The host's side of a run: it checks budgets, logs, evaluates and saves."""

    def __init__(self, flags: Flags, env: Environment, folder: RunFolder, launch: float) -> None:
        self.learner, self.progress = start_learner(flags, env)
        if self.progress.env_state is not None:
            with blaming_the_environment("while its state was restored"):
                env.source.envs.load_state_dict(self.progress.env_state)
        folder.claim(resume=bool(flags.resume))
        if idle := bool(folder.checkpoints()) and self.progress.share_of_budget(flags) >= 1:
            had = folder.read_flags()  # The record keeps the budgets that the run really had.
            ended = self.progress.share_of_budget(had) >= 1
            steps = had.total_timesteps if ended else self.progress.step
            flags = dataclasses.replace(flags, total_timesteps=steps, time_budget=had.time_budget)
        config = folder.write_config(flags, trains=not idle)
        (folder.path / "result.json").unlink(missing_ok=True)
        for path in folder.checkpoints():
            if int(path.stem[5:]) > self.progress.step:
                path.rename(path.with_suffix(".damaged"))
        where = f"{flags.num_envs} {flags.env_backend} environments and {config['device']}"
        say(f"{ALGORITHM} on {flags.env_id}, with {where}. Writing to {folder.name}")
        self.flags, self.env, self.folder, self.logged_at = flags, env, folder, launch
        self.time_zero, self.policy = launch - self.progress.seconds, exact_policy(flags, env)
        self.seen = np.random.default_rng(0).standard_normal((16, *env.observation_shape), "f")
        self.logger = Logger(folder.path, self.progress.step)
        if flags.track:
            self.logger.track(flags, folder.path, config["run_id"])

    def spent(self) -> float:
        self.progress.seconds = time.monotonic() - self.time_zero
        return self.progress.share_of_budget(self.flags)

    def parts(self) -> Record:
        """A checkpoint's arrays. By the probe, another file is known to play the same policy."""
        probe = {"observations": self.seen, "actions": self.policy(self.learner.agent, self.seen)}
        return split_replay(self.learner)[0] | {"probe": probe}

    def save(self) -> None:
        self.spent()
        if hasattr(self.env.source.envs, "state_dict"):
            with blaming_the_environment("during a save"):
                self.progress.env_state = self.env.source.envs.state_dict()
        if replay := split_replay(self.learner)[1]:
            self.folder.save("replay", replay, self.progress)
        self.folder.save(f"step_{self.progress.step:015d}", self.parts(), self.progress)
        for old in self.folder.checkpoints()[self.flags.keep_checkpoints :]:
            old.unlink()

    def evaluate(self) -> list[float]:
        started, progress, folder = time.monotonic(), self.progress, self.folder
        video = folder.path / "videos" / f"step_{progress.step}.mp4"
        episodes = evaluate(self.flags, self.learner.agent, video)
        progress.eval_seconds += (seconds := time.monotonic() - started)
        self.logged_at += seconds  # The rate of training leaves it out.
        if episodes:
            metrics, record = announce_evaluation(self.flags, episodes, progress.step), None
            self.logger.log(progress, metrics, video)
            with suppress(UsageError):
                record = folder.read_newest(folder.checkpoints("best"))[1].eval_return
            if record is None or metrics["eval/return"] > record:
                progress = dataclasses.replace(progress, eval_return=metrics["eval/return"])
                folder.save("best", self.parts(), progress)
        return [episode["return"] for episode in episodes]

    def iteration(self, fields: Record, replay: Record, state: EnvState, spent: Array) -> Any:
        """`iterate`, and what the host needs of it. The replay buffer comes apart to be donated."""
        learner = type(self.learner)(**fields, **replay)
        learner, state, steps, metrics = iterate(self.flags, self.env, learner, state, spent)
        for name, value in metrics.items():
            require(name not in ("step", "time"), f"Each row has a {name}. Rename that metric.")
            is_number = np.shape(value) == () and not isinstance(value, dict)
            require(is_number, f"The metric {name} is no single number. Log a mean, or each part.")
        finite = [jnp.isfinite(array).all() for array in jax.tree.leaves(split_replay(learner)[0])]
        seen = steps.observation.reshape(-1, *self.env.observation_shape)
        seen = seen[:: math.ceil(len(seen) / (16 if self.env.has_images else 256))]
        return learner, state, seen, (for_host(steps), metrics, jnp.stack(finite))

    def compile(self, state: EnvState) -> Any:
        started, inputs = time.monotonic(), (*split_replay(self.learner), state, np.float32(0))
        compiled = jax.jit(self.iteration, donate_argnums=1).lower(*inputs).compile()
        self.progress.compile_seconds += time.monotonic() - started
        return compiled

    def iterations(self) -> Iterator[tuple[TimeStep, Metrics]]:
        env, progress, compiled = self.env, self.progress, self.compile(state := self.env.reset())
        self.logged_at, self.logged_step = time.monotonic(), progress.step
        # Without a buffer the learner outlives an iteration, so a signal can cut that short.
        is_slow = isinstance(env.source, GymnasiumSource)
        env.source.skip_when_stopping = is_slow and not hasattr(self.learner, "replay")
        while (spent := self.spent()) < 1 and not STOP_SIGNALS:
            inputs = *split_replay(self.learner), state, np.float32(spent)
            learner, state, seen, results = compiled(*inputs)
            steps, metrics, finite = jax.device_get(results)
            if STOP_SIGNALS and env.source.skip_when_stopping:
                return
            when = f"between steps {progress.step} and {progress.step + steps.reward.size}"
            env.check(steps, when)
            if not finite.all():
                name = [*arrays_by_path(split_replay(learner)[0])][finite.argmin()]
                raise RunError(f"{name} diverged {when}. Try a lower --learning-rate.")
            self.learner, self.seen = learner, seen
            progress.step += steps.reward.size
            yield steps, metrics

    def spend_budget(self, line: ProgressLine) -> None:
        flags, progress, saved_at = self.flags, self.progress, time.monotonic()
        episodes: deque[Metrics] = deque(maxlen=100)
        learning: Metrics = {}

        def metrics() -> Metrics:
            seconds = time.monotonic() - self.logged_at
            rates = {"train/steps_per_second": (progress.step - self.logged_step) / seconds}
            rates["train/mean_reward"] = float(steps.reward.sum()) / max(int(steps.valid.sum()), 1)
            return learning | rates | average_reports(episodes, "train/", total="episode_")

        def passed(interval: int) -> bool:
            return interval > 0 and progress.step % interval < steps.reward.size

        for steps, latest in self.iterations():
            for place in np.flatnonzero(steps.game_over)[-100:]:
                episodes.append({key: values.item(place) for key, values in steps.report.items()})
            line.show(spent := self.spent(), progress.step, metrics)
            if latest.pop("updated", True):
                learning = latest | {"train/budget_spent": spent}
            if passed(flags.log_every_steps) or spent >= 1 or STOP_SIGNALS:
                self.logger.log(progress, metrics())
                self.logged_at, self.logged_step = time.monotonic(), progress.step
            if passed(flags.eval_every_steps) and spent < 1:
                self.evaluate()
            if time.monotonic() - saved_at >= flags.checkpoint_every_seconds:
                self.save()
                saved_at = time.monotonic()

    def run(self) -> None:
        status, returns, device = "failed", [], jax.devices()[0]
        progress, first_step = self.progress, self.progress.step
        try:
            if self.spent() < 1:
                with closing(ProgressLine()) as line:
                    self.spend_budget(line)
            else:
                warn("The budget is already spent. Raise --total-timesteps or --time-budget.")
            if progress.step > first_step or not self.folder.checkpoints():
                self.save()
            returns = [] if STOP_SIGNALS else self.evaluate()
            status = "finished" if returns else "interrupted"
            if returns:
                STOP_SIGNALS.clear()
            else:
                say(f"Saved at step {progress.step:,}. Continue with --resume {self.folder.name}")
        finally:
            result = {
                "status": status,
                "env_steps": progress.step,
                "wall_seconds": time.monotonic() - self.time_zero,
                "compile_seconds": progress.compile_seconds,
                "eval_seconds": progress.eval_seconds,
                "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
                "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
                "eval_return_mean": float(np.mean(returns)) if returns else None,
                "eval_returns": returns,
            }
            self.folder.write_json("result.json", result)
            self.logger.close(exit_status(sys.exception()))


def train(flags: Flags, launch_time: float) -> None:
    words = [flags.env_id, flags.exp_name, str(flags.seed), time.strftime("%Y%m%d-%H%M%S")]
    name = "__".join([*words, secrets.token_hex(3)]).replace("/", "-").replace(":", "-")
    folder = RunFolder(flags.resume or flags.run_dir or f"runs/{name}")
    # A resumed run must not play its first episodes again.
    seed = derive_seed(flags.seed, 2, *(int(path.stem[5:]) for path in folder.checkpoints()[:1]))
    with closing(folder), closing(Environment(flags, seed)) as env:
        # What is wrong with the evaluation flags is found now, and not at the end of a long run.
        draws, is_gymnasium = flags.render or flags.capture_video, flags.env_backend == "gymnasium"
        if draws or is_gymnasium or flags.eval_env_kwargs or flags.eval_env_backend:
            with closing(make_evaluation_env(flags)) as other:
                sizes = {(each.observation_shape, each.action_size) for each in (env, other)}
                require(len(sizes) == 1, "Evaluation has other spaces. Check the --eval-env flags.")
                if draws:
                    Screen(flags, other, None).close()
                    other.reset()
                    other.draw()
        if not STOP_SIGNALS:
            Training(flags, env, folder, launch_time).run()


def watch(flags: Flags, folder: Path) -> None:
    with closing(make_evaluation_env(flags)) as env:
        agent, progress = load_agent(folder, flags, env)
    backend = flags.eval_env_backend or flags.env_backend
    video = folder / "videos" / f"watch_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(3)}.mp4"
    say(f"{ALGORITHM} on {flags.env_id} ({backend})" + f", video in {video}" * flags.capture_video)
    if episodes := evaluate(flags, agent, video):
        metrics = announce_evaluation(flags, episodes, progress.step)
        returns = [episode["return"] for episode in episodes]
        result = {"eval_return_mean": metrics["eval/return"], "eval_returns": returns}
        say(json.dumps({"step": progress.step, "env_backend": backend} | result | metrics))


# ---- Signals and main ----------------------------------------------------------------------------
@contextmanager
def signals_hidden_from_children() -> Iterator[None]:
    """Ctrl-C reaches a whole process group. Workers started in here leave it to the run."""
    multiprocessing.resource_tracker.ensure_running()  # It would unblock them as it starts.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def end_workers(workers: Sequence[Any]) -> None:
    for worker in workers:
        worker.kill()
        worker.join()


def catch_signals(stack: ExitStack) -> None:
    """The first asks the run to save and stop. A second ends it at once."""

    def listen() -> None:  # on a thread of its own, since the main one may be stuck in a simulator
        first = math.inf
        while number := int.from_bytes(os.read(reader, 1)):
            # `timeout` delivers one signal twice within a moment, and a closed terminal too.
            if number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() > first + 0.05:
                end_workers(multiprocessing.active_children())
                os._exit(128 + number)
            first = min(first, time.monotonic()) if number in SIGNALS else first
        os.close(reader)

    STOP_SIGNALS.clear()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    stack.callback(os.close, writer)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
    threading.Thread(target=listen, daemon=True).start()
    for number in SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # under nohup
            previous = signal.signal(number, lambda number, _: STOP_SIGNALS.append(number))
            stack.callback(signal.signal, number, previous)


def exit_status(error: BaseException | None = None) -> int:
    if error:
        return 2 if isinstance(error, UsageError) else 1
    return 128 + STOP_SIGNALS[0] if STOP_SIGNALS else 0


def main(arguments: Sequence[str], launch_time: float | None = None) -> int:
    # Both are harmless here: envpool's float64 bounds, and the fork that at once becomes ffmpeg.
    warnings.filterwarnings("ignore", r".*precision lowered by casting|os\.fork\(\) was called")
    with ExitStack() as stack:
        catch_signals(stack)
        stack.callback(lambda: end_workers(multiprocessing.active_children()))  # of a failed start
        try:
            flags = resolve_flags(arguments)
            if flags.env_backend == "jax" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
                # Programs that call envpool hold a pointer, and would never be found again.
                cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jitrl/jax")
                jax.config.update("jax_compilation_cache_dir", str(cache))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
            if flags.print_config:
                say(json.dumps(dataclasses.asdict(flags) | {"print_config": False}, indent=2))
            elif flags.watch:
                watch(flags, Path(flags.watch))
            else:
                train(flags, launch_time or time.monotonic())
            return exit_status()
        except (UsageError, RunError, OSError) as error:
            failure = f"failed: {error}\nEarlier checkpoints are whole, for --resume."
            say(f"error: {error}" if isinstance(error, UsageError) else failure, sys.stderr)
            return exit_status(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
