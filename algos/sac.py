"""SAC: Soft Actor-Critic with a learned temperature.

Haarnoja et al., 2018 (arXiv 1812.05905), whose equation numbers are used below. Departures from it:
- Targets sum n rewards (D4PG, arXiv 1804.08617), and the actor lags the critics (TD3, 1802.09477).
- Observations and the critics' layers are normalised, and weights decay (Simba, 2410.09754).
- Rewards are scaled by the returns seen so far, and learning rates anneal (SimbaV2, 2502.15280).
- Exploration noise is held for a random number of steps (ez-greedy, 2006.01782; FlashSAC).
- DeepMind Control, where no episode ends in a fall, has one critic and not two (Simba).
- Steps and updates come in bursts, so that each burst is one call of compiled code.

    python sac.py --env-id CartpoleSwingup-v1 --time-budget 1m
    python sac.py --env-id WalkerWalk-v1 --time-budget 10m --run-dir runs/walker
    python sac.py --watch runs/walker --capture-video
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
import operator
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import tyro
from jax import Array

ALGORITHM = "sac"


@dataclasses.dataclass(frozen=True)
class Settings:
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 16  # steps of each environment between bursts of updates
    updates_per_step: Positive = 0.5  # critic updates for each step of an environment
    batch_size: Count = 128  # transitions in an update
    buffer_size: Count = 1_000_000  # steps that the replay buffer holds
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
    target_entropy_scale: Number = 0.5  # aim at an entropy of minus this for each action
    hidden_sizes: tuple[Count, ...] = (128, 128)  # layer widths of the actor, and of each critic
    normalise_observations: bool = True  # by their running mean and deviation
    reward_clip: Positive | None = None  # train on rewards within plus or minus this
    normalise_returns: bool = True  # scale rewards so that values lie within plus or minus 5
    noise_hold: Count = 64  # the most steps for which one draw of exploration noise is kept
    num_critics: Count = 2  # the least of their values counts
    weight_decay: NonNegative = 0.1  # as in AdamW

    def check(self) -> None:
        require_at_most(self, num_steps=10**5, batch_size=2**17, n_step=1000, hidden_sizes=8192)
        require_at_most(self, updates_per_step=1000, policy_frequency=16, num_critics=20)
        rows = max(math.ceil(self.learning_starts / self.num_envs), self.num_steps + self.n_step)
        require(
            self.buffer_size >= rows * self.num_envs,
            f"--buffer-size must be at least {rows * self.num_envs}, to hold the warm-up "
            "(--learning-starts) and one burst of steps from every environment.",
        )

    def tied_to_weights(self) -> list[str]:
        """The settings without which trained weights would mean something else."""
        return ["hidden_sizes", "normalise_observations", "normalise_returns", "num_critics"]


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
    actor_inputs: Any  # an index into a vector: the parts that the actor may see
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


class RunError(Exception):
    """A run that cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_at_most(settings: Any, **limits: float) -> None:
    for name, limit in limits.items():
        values, flag = np.ravel(getattr(settings, name)), f"--{name.replace('_', '-')}"
        require(len(values) <= 16, f"{flag} takes at most 16 values.")
        require((values <= limit).all(), f"{flag} is at most {limit:,}.")


def flag_type(name: str, parse: Callable, meaning: str, accept: Callable = math.isfinite) -> Any:
    """A kind of setting: how its flag is read, and what is said when the value does not fit."""

    def read(words: list[str]) -> Any:
        with suppress(ValueError, OverflowError, RecursionError):
            if accept(value := parse(words[0])):
                return value
        raise ValueError(f"expected {meaning}, not {words[0]!r:.200}")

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


def is_object(value: object) -> bool:  # with no NaN, and nested at most 32 deep
    text = json.dumps(value, allow_nan=False, indent="\t")
    return isinstance(value, dict) and 33 * "\t" not in text


Whole = Annotated[int, flag_type("N", parse_whole, "a whole number from 0", lambda n: n >= 0)]
Count = Annotated[int, flag_type("N", parse_whole, "a whole number from 1", is_positive)]
Number = Annotated[float, flag_type("X", float, "a finite number")]
Positive = Annotated[float, flag_type("X", float, "a number above 0", is_positive)]
NonNegative = Annotated[float, flag_type("X", float, "0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, flag_type("X", float, "a number from 0 to 1", lambda x: 0 <= x <= 1)]
Seconds = Annotated[float, flag_type("TIME", parse_seconds, "a time like 90s or 2h", is_positive)]
Json = Annotated[dict, flag_type("JSON", json.loads, 'JSON like {"a": 1}, 32 deep', is_object)]


# ==== Algorithm ===================================================================================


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
    """(batch, features) and (batch, actions) -> independent Q-values, (critics, batch)."""

    settings: Settings

    @nn.compact
    def __call__(self, observation: Array, action: Array) -> Array:
        # With no bias, the normalisation would leave only the input's direction, and not its size.
        layer = partial(nn.Dense, kernel_init=scaled(1.0), bias_init=nn.initializers.normal(0.5))
        values = []
        for _ in range(self.settings.num_critics):
            features = jnp.concatenate([observation, action], axis=-1)
            for size in self.settings.hidden_sizes:
                features = nn.relu(nn.RMSNorm(use_scale=False)(layer(size)(features)))
            values.append(nn.Dense(1, kernel_init=scaled(0.1))(features)[:, 0])
        return jnp.stack(values)


class RewardScale(NamedTuple):
    """Statistics of the discounted return, from an episode's start up to each step."""

    moments: Moments
    largest: Array

    def update(self, returns: Array, valid: Array) -> RewardScale:
        largest = jnp.maximum(self.largest, abs(returns).max())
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
        return select(self.steps_left > 1, Noise(self.value, self.steps_left - 1), fresh)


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
    has_policy: Array | bool = False  # until it has, the warm-up acts at random
    noise: Noise | None = None
    discounted_return: Array | float = 0.0  # of each environment's episode so far


def td_target(batch: Batch, next_q: Array, next_log_probability: Array, alpha: Array) -> Array:
    """y = r + gamma^n (min Q'(s', a') - alpha log pi(a'|s')). next_q: (critics, batch)."""
    return batch.reward + batch.discount * (next_q.min(axis=0) - alpha * next_log_probability)


def critic_loss(q: Array, target: Array, valid: Array) -> Array:
    """Equation 5, summed over the critics. q: (critics, batch)."""
    return 0.5 * masked_mean(jnp.sum((q - target) ** 2, axis=0), valid)


def actor_loss(q: Array, log_probability: Array, alpha: Array, valid: Array) -> Array:
    """Equation 9, at actions drawn from the policy. q: (critics, batch)."""
    return masked_mean(alpha * log_probability - q.min(axis=0), valid)


def temperature_loss(log_temperature: Array, entropy: Array, target_entropy: float) -> Array:
    """Equation 18, in log alpha: the temperature rises while the entropy is below its target."""
    return log_temperature * (entropy - target_entropy)


def target_entropy(settings: Settings, env: Spaces) -> float:
    return -settings.target_entropy_scale * env.action_size


def learning_rates(settings: Settings, spent: Array) -> tuple[Array, Array]:
    """The actor's and the critics', given the share of the budget spent."""
    share = 1 - spent if settings.anneal_lr else jnp.ones_like(spent)
    default = settings.learning_rate
    return share * (settings.policy_lr or default), share * (settings.q_lr or default)


ADAM = optax.scale_by_adam()


def descend(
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
    require(not env.has_images, "SAC has no image encoder, and stores float32. Use ppo.py.")
    observation, action = jnp.zeros((1, *env.observation_shape)), jnp.zeros((1, env.action_size))
    actor_key, critic_key = jax.random.split(key)
    critics = TwinCritics(settings).init(critic_key, observation, action)
    reward_scale = RewardScale(Moments.empty(()), largest=jnp.zeros(()))
    return Agent(
        actor=Actor(settings, env.action_size).init(actor_key, observation[:, env.actor_inputs]),
        critics=critics,
        target_critics=critics,
        log_temperature=jnp.float32(math.log(settings.alpha)),
        observation_moments=Moments.empty(env.observation_shape),
        reward_scale=reward_scale if settings.normalise_returns else None,
    )


def init_replay(settings: Settings, env: Spaces) -> Replay:
    require_memory(settings, env)
    shape = (settings.buffer_size // settings.num_envs, settings.num_envs)
    rows = Row(
        observation=jnp.zeros((*shape, *env.observation_shape)),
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
    return Learner(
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
    )


def normalise(settings: Settings, agent: Agent, observation: Array) -> Array:
    if not settings.normalise_observations:
        return observation
    return agent.observation_moments.standardise(observation)


def policy(settings: Settings, env: Spaces, weights: Weights, features: Array) -> Any:
    return Actor(settings, env.action_size).apply(weights, features[..., env.actor_inputs])


def q_values(settings: Settings, weights: Weights, features: Array, action: Array) -> Any:
    return TwinCritics(settings).apply(weights, features, action)


def act(settings: Settings, env: Spaces, agent: Agent, observation: Array, key: Any = None) -> Any:
    """For evaluation: the action at the mean, or with a key a sampled one."""
    actions = policy(settings, env, agent.actor, normalise(settings, agent, observation))
    if key is None:
        return jnp.tanh(actions.mean)
    return actions.sample(jax.random.normal(key, actions.mean.shape))[0]


def is_warm(settings: Settings, replay: Replay) -> Array:
    has_a_window = replay.filled > settings.n_step
    return has_a_window & (replay.filled * settings.num_envs >= settings.learning_starts)


def draw_noise(settings: Settings, env: Spaces, key: Array) -> Noise:
    """A fresh draw for each step of a burst. One in k is to be held for k steps or more."""
    shape = (settings.num_steps, settings.num_envs)
    steps = jnp.floor(jax.random.pareto(jax.random.fold_in(key, 1), 1.0, shape))
    value = jax.random.normal(key, (*shape, env.action_size))
    return Noise(value, jnp.minimum(steps, settings.noise_hold))


def update_statistics(settings: Settings, learner: Learner, rows: Row, acted: Array) -> Learner:
    """rows: (time, envs, ...). `acted` is false where the environment ignored a row's action."""

    def accumulate(total: Array, row: Row) -> tuple[Array, Array]:
        total = jnp.where(row.valid, settings.gamma * total + row.reward, 0)
        return total, total

    total, returns = jax.lax.scan(accumulate, jnp.asarray(learner.discounted_return), rows)
    agent = learner.agent
    agent = agent._replace(
        observation_moments=agent.observation_moments.update(rows.observation, acted),
        reward_scale=agent.reward_scale and agent.reward_scale.update(returns, rows.valid),
    )
    return learner._replace(agent=agent, discounted_return=total)


def collect(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, key: Array
) -> tuple[Learner, EnvState, TimeStep]:
    """Take a burst of steps into the replay buffer and the statistics."""
    agent, has_policy = learner.agent, learner.has_policy | is_warm(settings, learner.replay)
    limit = settings.reward_clip or math.inf

    def step(carry: tuple[EnvState, Any], fresh: Noise) -> tuple[Any, tuple[Row, TimeStep]]:
        state, noise = carry
        last, noise = state.last, noise.advance(fresh)
        features = normalise(settings, agent, last.observation)
        action, _ = policy(settings, env, agent.actor, features).sample(noise.value)
        uniform = jax.lax.erf(noise.value / math.sqrt(2))  # from -1 to 1
        action = jnp.where(has_policy, action, uniform)
        reward = jnp.clip(last.reward, -limit, limit)
        row = Row(last.observation, reward, last.terminated, last.valid, action)
        state = env.step(state, action)
        return (state, noise), (row, state.last)

    fresh = draw_noise(settings, env, key)
    (state, noise), (rows, steps) = jax.lax.scan(step, (state, learner.noise), fresh)
    learner = learner._replace(replay=learner.replay.add(rows), has_policy=has_policy, noise=noise)
    return update_statistics(settings, learner, rows, steps.valid), state, steps


def update_critics(
    settings: Settings, env: Spaces, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent
    next_policy = policy(settings, env, agent.actor, batch.next_observation)
    next_action, next_log_probability = next_policy.sample(noise)
    next_q = q_values(settings, agent.target_critics, batch.next_observation, next_action)
    target = td_target(batch, next_q, next_log_probability, jnp.exp(agent.log_temperature))

    def loss(critics: Weights) -> tuple[Array, Array]:
        q = q_values(settings, critics, batch.observation, batch.action)
        return critic_loss(q, target, batch.valid), masked_mean(q.mean(axis=0), batch.valid)

    (value, mean_q), gradients = jax.value_and_grad(loss, has_aux=True)(agent.critics)
    optimiser, decay = learner.critic_optimiser, settings.weight_decay
    critics, optimiser = descend(agent.critics, gradients, optimiser, rate, decay)
    targets = optax.incremental_update(critics, agent.target_critics, settings.tau)
    agent = agent._replace(critics=critics, target_critics=targets)
    metrics = {"loss/critic": value, "loss/mean_q": mean_q}
    return learner._replace(agent=agent, critic_optimiser=optimiser), metrics


def update_actor(
    settings: Settings, env: Spaces, rate: Array, learner: Learner, batch: Batch, noise: Array
) -> tuple[Learner, Metrics]:
    agent = learner.agent

    def loss(actor: Weights) -> tuple[Array, Array]:
        action, log_probability = policy(settings, env, actor, batch.observation).sample(noise)
        q = q_values(settings, agent.critics, batch.observation, action)
        value = actor_loss(q, log_probability, jnp.exp(agent.log_temperature), batch.valid)
        return value, -masked_mean(log_probability, batch.valid)

    (value, entropy), gradients = jax.value_and_grad(loss, has_aux=True)(agent.actor)
    optimiser, decay = learner.actor_optimiser, settings.weight_decay
    actor, optimiser = descend(agent.actor, gradients, optimiser, rate, decay)
    learner = learner._replace(agent=agent._replace(actor=actor), actor_optimiser=optimiser)
    return learner, {"loss/actor": value, "loss/entropy": entropy}


def update_temperature(
    settings: Settings, env: Spaces, rate: Array, learner: Learner, entropy: Array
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
    settings: Settings, env: Spaces, learner: Learner, spent: Array
) -> tuple[Learner, Metrics]:
    """One round: --policy-frequency critic updates, then one of the actor and the temperature."""
    key, batch_key, noise_key = jax.random.split(learner.key, 3)
    delay, (policy_lr, q_lr) = settings.policy_frequency, learning_rates(settings, spent)
    samples = learner.replay.sample(settings, delay * settings.batch_size, batch_key)
    scale = learner.agent.reward_scale
    samples = samples._replace(
        reward=scale.apply(samples.reward) if scale else samples.reward,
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
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, spent: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """One iteration, compiled as a whole. `spent` goes from 0 to 1 over the training."""
    key, action_key = jax.random.split(learner.key)
    earned = is_warm(settings, learner.replay) * settings.updates_per_step
    learner, state, steps = collect(settings, env, learner._replace(key=key), state, action_key)
    owed = learner.updates_owed + earned * steps.reward.size
    rounds = math.ceil(settings.updates_per_step * steps.reward.size / settings.policy_frequency)
    is_due = owed >= rounds * settings.policy_frequency  # A burst is whole, or is left out.
    learner, metrics = repeat_if(
        is_due, rounds, partial(update, settings, env, spent=spent), learner
    )
    learner = learner._replace(updates_owed=owed - is_due * rounds * settings.policy_frequency)
    metrics["train/updates"] = optax.tree.get(learner.critic_optimiser, "count")
    return learner, state, steps, metrics | {"updated": is_due}


# ---- Not part of the paper -----------------------------------------------------------------------
def repeat_if(is_due: Array, times: int, step: Callable, learner: Any) -> tuple[Learner, Metrics]:
    """Apply `step` so many times, or never, and return its last metrics.

    A loop of fixed length spares a GPU from asking the host whether to go on. The replay buffer,
    which `step` only reads, stays outside the loop and the condition, where it could be copied.
    """
    replay, learner = learner.replay, learner._replace(replay=None)

    @jax.jit
    def once(learner: Any, _: None) -> tuple[Learner, Metrics]:
        learner, metrics = step(learner._replace(replay=replay))
        return learner._replace(replay=None), metrics

    def repeat(learner: Learner) -> tuple[Learner, Metrics]:
        learner, metrics = jax.lax.scan(once, learner, length=times)
        return learner, jax.tree.map(lambda values: values[-1], metrics)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, learner, None)[1])
    learner, metrics = jax.lax.cond(is_due, repeat, lambda learner: (learner, nothing), learner)
    return learner._replace(replay=replay), metrics


def free_memory() -> int:
    """Bytes that are free on the GPU, or else on the machine or in its container."""
    if stats := jax.devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = psutil.virtual_memory().available
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, cap - psutil.Process().memory_info().vms)
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require_memory(settings: Settings, env: Spaces) -> None:
    size = settings.buffer_size * (4 * (env.observation_shape[0] + env.action_size + 1) + 2)
    require(
        size < 0.8 * free_memory(),
        f"A replay buffer of {settings.buffer_size:,} steps takes {size / 1e9:,.1f} GB, and the "
        f"device has {free_memory() / 1e9:.1f} GB free. Lower --buffer-size.",
    )


# ==== Presets =====================================================================================

# A preset applies when each word of its name is the run's environment id, family, backend
# or device. Later presets beat earlier ones, and flags beat them all.
PRESETS: dict[str, dict[str, Any]] = {
    "classic_control": dict(total_timesteps=60_000),
    "mujoco": dict(buffer_size=500_000),  # With a million rows, Humanoid would take over 2 GB.
    # Held noise teaches a cheetah to run on its back, and a short horizon a hopper to dive.
    "gym": dict(noise_hold=1, alpha=0.1, n_step=2, gamma=0.993),
    "dmc": dict(total_timesteps=250_000, action_repeat=2, num_critics=1, gamma=0.98),
    "BipedalWalker-v3": dict(
        total_timesteps=650_000,
        updates_per_step=0.125,
        hidden_sizes=(64, 64),
        gamma=0.98,
        reward_clip=1.0,  # A fall costs 100. Felt in full, that teaches a walker to kneel.
        eval_episodes=100,
        eval_num_envs=50,
    ),
    # After FlashSAC, and not yet measured: few large updates, which a GPU makes almost for free.
    "gpu": dict(batch_size=1024, hidden_sizes=(256, 256), learning_rate=1e-3),
    "envpool gpu": dict(num_envs=64),
    "jax gpu": dict(
        total_timesteps=20_000_000,
        num_envs=1024,
        updates_per_step=2 / 1024,
        batch_size=2048,
        buffer_size=10_000_000,
        learning_starts=50_000,
        log_every_steps=100_000,
    ),
}

# A stored run that lacks one of these settings behaved as it does with this value.
LEGACY: dict[str, Any] = dict(normalise_returns=False, noise_hold=1, weight_decay=0.0)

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
#                `spent` goes from 0 to 1 over the training. `steps` is a TimeStep of (time, envs)
#                with every step taken, as it came. `metrics` has single numbers by name: one that
#                is not finite is left out, and all are while an optional "updated" is false.
#   act(settings, env: Spaces, agent, observations, key=None) -> actions, (batch, action_size):
#                from env.actor_inputs alone. They are deterministic unless a key is given.
# All four functions are compiled, so they are pure, and iterate keeps the learner's shapes.
#
# Runtime: the same text in every algorithm file, and no part of the algorithm. You may stop here.
# ==================================================================================================

import ctypes
import difflib
import fcntl
import functools
import hashlib
import importlib.metadata
import inspect
import multiprocessing.resource_tracker
import operator
import pkgutil
import random
import re
import resource
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from queue import SimpleQueue
from typing import cast

import gymnasium
import psutil
from gymnasium import spaces
from jax.experimental import io_callback
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

Record = dict[str, Any]  # values by name
FORMAT = 1  # of the run folder and its checkpoints
PLAIN = {float, int, np.float64, np.float32}  # rewards that need no tidying
LONGEST_CALL = 32  # iterations in one call of compiled code
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_SIGNALS: list[int] = []  # those received so far
LOST_WORKER = (EOFError, BrokenPipeError, ConnectionResetError)  # what its pipe raises
JAX_ENVS = importlib.metadata.entry_points(group="jitrl.jax_envs")  # offered by packages
CATEGORIES, REWARD = spaces.Discrete | spaces.MultiDiscrete, spaces.Box(0, 1, (), np.float64)
FAULT, STRAY = "fault in a copy", "value outside its space"  # keys of an info, and of a report
OLD_GYM = "it has the old Gym interface. Give it Gymnasium's: reset(seed, options) returns "
OLD_GYM += "observation, info, and step returns observation, reward, terminated, truncated, info"
PROTOCOL = "step must return observation, state, reward, terminated, truncated, info, reset at an "
PROTOCOL += "episode's end, and keep info['final_observation']. jitrl.envs.episodes does all that"
FRAME_RATES = [  # envpool's steps in a real second, by family and id. The first match counts.
    *[(100, "dmc (Acrobot|Cartpole|Cheetah|Manip|Stacker)"), (40, "dmc (Humanoid[RSW]|Walker)")],
    *[(125, "gym (Hopper|Walker)"), (66.7, "dmc Dog|gym Humanoid"), (33.3, "dmc (Lqr|Swimmer)")],
    *[(25, "dmc Fish|gym (InvertedPendulum|Swimmer)"), (50, "dmc|box2d|gym Reacher|.* CartPole")],
    *[(20, "gym |.* Pendulum"), (15, "atari"), (5, ".* Acrobot"), (30, "")],
]


def say(text: str, stream: Any = None) -> None:
    try:
        tqdm.write(text, stream := stream or sys.stdout)
        stream.flush()
    except OSError:  # A reader who has gone, as with `| head`, stops the run as a signal does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        STOP_SIGNALS.append(signal.SIGPIPE)


@functools.cache  # Each is given once.
def warn(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


@contextmanager
def surviving(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{what} failed ({error!r}). The run goes on without that.")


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
    eval_episodes: Whole = 10  # episodes in an evaluation; 0 never evaluates
    eval_num_envs: Count = 10  # environments that share those episodes
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)  # laid over --env-kwargs
    eval_env_backend: Literal["envpool", "gymnasium", "jax"] | None = None  # if not the training's
    eval_max_episode_steps: Count = 100_000  # give up on an evaluation episode that never ends
    log_every_steps: Count = 4000  # steps between rows of metrics
    log_info: tuple[str, ...] = ()  # also log these info values at episode ends; a/b is nested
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
    env_wrappers: tuple[str, ...] = ()  # Gymnasium wrappers as module:Class, innermost first
    actor_keys: tuple[str, ...] = ()  # the actor sees only these keys of a Dict; critics see all
    eval_env_id: str | None = None  # evaluate and draw on this id, such as a Gymnasium twin
    eval_sample: bool = False  # evaluate with sampled actions, not the most likely ones
    log_info_sum: tuple[str, ...] = ()  # also log each episode's sum of these info values
    legacy_spaces: bool = False  # as in old runs: flatten stacked images, start Box(5, inf) at 0
    observation_origin: tyro.conf.Suppress[dict] = dataclasses.field(default_factory=dict)
    steps_given: tyro.conf.Suppress[bool | None] = None  # notes that the user chose the step budget

    def check(self) -> None:
        source, other = self.env_backend, self.eval_env_backend or self.env_backend
        most = dict(jax=2**20, envpool=2**14, gymnasium=2**10 if self.async_envs else 2**14)
        require_at_most(self, num_envs=most[source], eval_num_envs=most[other])
        require_at_most(self, eval_episodes=10**6, action_repeat=10**4)
        is_wrappable = other == "gymnasium" and (source == other or self.watch)
        require(is_wrappable or not self.env_wrappers, "--env-wrappers need the gymnasium backend.")
        shows = self.watch or self.render or self.capture_video
        require(self.eval_episodes or not shows, "There is nothing to show in --eval-episodes 0.")
        require(act.__code__.co_argcount > 4 or not self.eval_sample, "This act takes no key.")
        taken = {"return", "length", *(f"{k}_sum" for k in self.log_info_sum)} & {*self.log_info}
        require(not taken, f"--log-info {taken} would hide a metric. Rename it in the environment.")
        super().check()


def inherit(folder: str, given: Record) -> Record:  # from a stored run, refusing what must stay
    stored = RunFolder(folder).read_flags(whole=bool(given.get("resume")))
    fixed = {*stored.tied_to_weights(), "actor_keys", "legacy_spaces", "observation_origin"}
    task, passed = {"env_id", "env_backend", "env_kwargs", "env_wrappers"}, set(vars(stored))
    if given.get("resume"):
        fixed |= {*vars(Settings()), *task, "action_repeat", "seed", "exp_name", "run_dir"}
        fixed |= {"init_from", "checkpoint"}
    elif given.get("watch"):
        passed -= {"device", "render", "capture_video", "checkpoint"}
        passed -= set() if stored.eval_episodes else {"eval_episodes"}
    else:
        task |= {"async_envs", "eval_env_id", "eval_env_backend", "eval_env_kwargs"}
        same_task = given.get("env_id", stored.env_id) == stored.env_id
        passed = {*fixed, "action_repeat", *(task if same_task else ())}
        fixed -= set(getattr(stored, "free_to_retrain", list)())
    for name in fixed & given.keys():
        refusal = f"--{name.replace('_', '-')} cannot change: {folder} has {getattr(stored, name)}."
        require(given[name] == getattr(stored, name), f"{refusal} Leave it out, or start anew.")
    return {name: getattr(stored, name) for name in passed}


def resolve_flags(arguments: Sequence[str], parsed: Flags | None = None) -> Flags:
    """A given flag beats a stored run's, which beats a preset, which beats the default."""
    parsed = parsed or tyro.cli(Flags, args=arguments, description=__doc__)
    named = {word[2:].split("=")[0].replace("-", "_") for word in arguments if word[:2] == "--"}
    named -= {"env_backend"} if parsed.resume and parsed.env_backend == "auto" else set()
    given = {name: value for name, value in vars(parsed).items() if {name, f"no_{name}"} & named}
    given |= {"init_from": os.path.abspath(parsed.init_from)} if parsed.init_from else {}
    folder = parsed.resume or parsed.init_from
    require(not (folder and parsed.watch), "Give only one of --resume, --watch and --init-from.")
    stored = inherit(folder, given) if (folder := folder or parsed.watch) else {}
    flags, platforms = Flags(**stored | given), os.environ.get("JAX_PLATFORMS")
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of it
    if platforms := "cpu" if flags.device == "cpu" else platforms:  # Callbacks need the CPU too.
        jax.config.update("jax_platforms", platforms + ("" if "cpu" in platforms else ",cpu"))
    missing = (flags.device == "gpu" or platforms == "cuda") and jax.default_backend() != "gpu"
    require(not missing, "JAX sees no GPU. Install jax[cuda12], or give --device cpu.")
    backend = flags.env_backend.replace("auto", "gymnasium" if flags.env_wrappers else "auto")
    backend = given["env_backend"] = find_backend(flags.env_id, backend)
    for each in ("auto", backend) if parsed.eval_env_id and not parsed.eval_env_backend else ():
        with suppress(UsageError):  # The training's source serves that id too, if it knows it.
            given["eval_env_backend"] = find_backend(str(parsed.eval_env_id), each)
    preset: Record = {"total_timesteps": 1_000_000}
    words = {flags.env_id, *find_family(flags.env_id, backend), backend, jax.default_backend()}
    for name, values in PRESETS.items():
        preset |= values if set(name.split()) <= words else {}
    chosen = "total_timesteps" in given or flags.steps_given
    if parsed.resume and chosen is None:  # Earlier releases did not note it, but the budgets tell.
        chosen = stored["time_budget"] or stored["total_timesteps"] != preset["total_timesteps"]
    given |= {"total_timesteps": None} if parsed.time_budget and not chosen else {}
    given["steps_given"] = bool(chosen)
    (flags := Flags(**preset | stored | given)).check()
    find_backend(flags.eval_env_id or flags.env_id, flags.eval_env_backend or backend)
    return flags


def derive_seed(seed: int, *purpose: int) -> int:  # Seeds n and n + 1 would share most streams.
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0]) % 2_000_000_000


# ---- Spaces: every conversion between an environment's values and the networks' ------------------
def parts(space: Any, value: Any, name: str = "observation") -> list[tuple[str, Any, Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):  # A leaf has a name, a space and a value.
        return [(name, space, value)]
    keys: Any = sorted(space) if isinstance(space, spaces.Dict) else range(len(space))
    return [part for key in keys for part in parts(space[key], value[key], f"{name}[{key!r}]")]


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    start = np.ravel(getattr(space, "start", np.zeros(space.shape))).astype(int)
    sizes = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
    return start, start + np.ravel(sizes).astype(int) - 1


class SpaceMap:
    """The vocabulary's Spaces, without a simulator. On NumPy's arrays it keeps their 64 bits."""

    def __init__(self, observation_space: Any, action_space: Any, flags: Any = None) -> None:
        self.observation_space, self.action_space = seen, space = observation_space, action_space
        self.flags = flags = flags or Flags()
        self.keys = {key: key for key in ["is_success", *flags.log_info]}  # by the name in reports
        self.keys |= {f"{key}_sum": key for key in flags.log_info_sum}
        for name, part, _ in [("action", space, space), *parts(seen, seen)]:
            refusal = f"its {name} is {part!r:.80}. Change that, or add --env-wrappers, to make it"
            fits = isinstance(part, CATEGORIES | spaces.Box | spaces.MultiBinary)
            require(fits and 0 < spaces.flatdim(part) <= 1e7, f"{refusal} 1 to 10,000,000 numbers")
            is_large = 1 < len(part.shape) < 5 - flags.legacy_spaces and sorted(part.shape)[-2] > 35
            self.has_images = is_large and part.dtype == np.uint8  # enough for the convolutions
            require(part is seen or not self.has_images, f"{refusal} the whole observation")
        self.blank = jax.tree.map(lambda a: a[0], gymnasium.vector.utils.create_empty_array(seen))
        self.observation_shape: tuple[int, ...] = self.encode(self.blank).shape
        keys = sorted(seen.keys()) if isinstance(seen, spaces.Dict) else []
        known = f"its observation has the keys {keys}" if keys else "its observation is no Dict"
        require({*flags.actor_keys} <= {*keys}, f"{known}. Change --actor-keys")
        shown = [key in flags.actor_keys for key in keys for _ in range(spaces.flatdim(seen[key]))]
        self.actor_inputs: Any = np.flatnonzero(shown) if flags.actor_keys else slice(None)
        low, high = self.low, self.high = bounds(space)
        self.action_size, self.bounded = low.size, np.ones(low.size, bool)
        self.action_choices = None if isinstance(space, spaces.Box) else high - low + 1
        self.centre, self.reach = low, 1
        if isinstance(space, spaces.Box):
            low, high = np.array([low, high], np.result_type(low, np.float32))
            self.bounded = np.maximum(-low, high) < np.float32(1e18)  # Some write inf as 3e38.
            self.bounded &= (space.bounded_below & space.bounded_above).ravel()
            nearest = 0 if flags.legacy_spaces else np.clip(0, low, high)
            low, high = np.where(self.bounded, low, -1), np.where(self.bounded, high, 1)
            self.centre = np.where(self.bounded, (high + low) / 2, nearest)
            self.reach = (high - low + (space.dtype.kind != "f")) / 2  # equal room for each integer

    def encode(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:  # to what networks see
        vectors, leaves = [], parts(self.observation_space, observation)
        xp, origins = leaves[0][2].__array_namespace__(), self.flags.observation_origin
        for name, space, value in leaves:
            if value.size != math.prod(batch + space.shape):
                raise UsageError(f"its {name} has the shape {value.shape}, not {space.shape}")
            if self.has_images:  # The two longest axes are its sides, and all others its channels.
                sides = np.sort(np.argsort(space.shape, kind="stable")[-2:]) + len(batch)
                image = xp.moveaxis(value, tuple(sides), (len(batch), len(batch) + 1))
                return image.reshape(*image.shape[: len(batch) + 2], -1).astype(np.uint8)
            value = value.reshape(*batch, -1)
            if isinstance(space, CATEGORIES):
                ranges = enumerate(zip(*bounds(space), strict=True))
                vectors += [value[..., [i]] == np.arange(low, top + 1) for i, (low, top) in ranges]
            else:
                vectors.append(value - np.array(origins[name]) if name in origins else value)
        return xp.concatenate(vectors, axis=-1, dtype=np.float32)

    def decode(self, action: Any) -> Any:  # from (batch, action_size) to actions inside the space
        xp, space = action.__array_namespace__(), self.action_space
        action = xp.minimum(xp.maximum(self.centre + self.reach * action, self.low), self.high)
        action = (action if space.dtype.kind == "f" else action.round()).reshape(-1, *space.shape)
        return action.astype(space.dtype if xp is np else space.dtype.name.replace("64", "32"))

    def read_info(self, info: Any, key: str, batch: tuple[int, ...] = ()) -> Any:  # NaN if missing
        for part in [key] if key in info else key.split("/"):
            if not isinstance(info, dict) or info.get(part) is None:
                return math.nan
            info, given = info[part], info.get(f"_{part}", True)
        if isinstance(info, dict | str) or np.size(info) != math.prod(batch):
            found = [f"{key}/{part}" for part in info] if isinstance(info, dict) else info
            raise UsageError(f"its info {key} is no single number but {found!r:.200}. Log one part")
        xp = jnp if isinstance(info, Array) else np
        return xp.where(given, xp.asarray(info, np.float32).reshape(batch), np.nan)

    def make_step(self, observation: Any, *result: Any) -> TimeStep:  # from Gymnasium's five values
        (reward, *ends, info), xp = result, result[0].__array_namespace__()
        require((reward.size,) == (batch := reward.shape[:1]), "its reward is no single number")
        reward, ends = reward.ravel().astype("f"), [each.ravel().astype(bool) for each in ends]
        if "action_mask" in info:
            warn("The environment's action_mask is ignored: any action may be chosen.")
        zeros, encoded = xp.zeros(batch, "f"), self.encode(observation, batch)
        report = {name: zeros + self.read_info(info, key, batch) for name, key in self.keys.items()}
        for _, space, value in parts(self.observation_space, observation):
            if isinstance(space, CATEGORIES):
                (low, high), value = bounds(space), value.reshape(*batch, -1)
                stray = xp.where((value < low) | (value > high), value, -np.inf).max(axis=1)
                report[STRAY] = xp.fmax(stray, report.get(STRAY, -np.inf)).astype("float32")
        done, report["return"] = ends[0] | ends[1], reward
        return TimeStep(encoded, reward, ends[0], ends[1], done | ~done, done, report)

    def check_values(self, observation: Any, reward: Any, stray: Any) -> None:
        for name, size in [("observation", float(observation)), ("reward", float(reward))]:
            if not size < 1e19:  # float32 cannot square more
                raise RunError(f"gave a {'huge' if size < math.inf else 'non-finite'} {name}", "")
        if stray > -math.inf:
            raise RunError(f"gave the observation {stray:g}, outside {self.observation_space},", "")


def for_host(steps: TimeStep) -> tuple[Any, Any, Any]:  # all that `check_values` needs of them
    stray = steps.report[STRAY].max() if STRAY in steps.report else -np.inf
    return abs(steps.observation).sum(), abs(steps.reward).sum(), stray


# ---- Sources of steps ----------------------------------------------------------------------------
def import_name(name: str, remedy: str = "Install it, or put it in this folder.") -> Any:
    sys.path += {os.getcwd()} - set(sys.path)
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


def import_envpool() -> Any:
    with suppress(OSError):  # Without this, envpool 1.2.5 exits when MuJoCo renders.
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return import_name("envpool", "Install it, libegl1 and libopengl0, or change --env-backend.")


def find_jax_class(env_id: str) -> Any:
    """A package offers one class under an id, or a mapping of many under the start of a/b."""
    offer, _, task = env_id.partition("/")
    path = JAX_ENVS[offer].value if offer in JAX_ENVS.names else env_id
    found = import_name(path) if ":" in path else type(import_name("gymnax").make(path)[0])
    return found[task] if task else found


def find_family(env_id: str, backend: str) -> list[str]:  # such as ["box2d"] or ["mujoco", "dmc"]
    if backend == "envpool":
        return import_envpool().registration.registry.specs[env_id][0].split(".")[1:]
    return [getattr(find_jax_class(env_id), "family", "")] if backend == "jax" else []


def find_backend(env_id: str, backend: str) -> Any:  # the source that will serve this id
    (module, _, name), offer = env_id.rpartition(":"), env_id.partition("/")[0]
    if module:
        import_name(env_id if backend == "jax" else module)
    known = {} if backend == "envpool" else dict.fromkeys(gymnasium.registry, "gymnasium")
    if offer in JAX_ENVS.names and isinstance(tasks := find_jax_class(offer), dict):
        known = dict.fromkeys((f"{offer}/{task}" for task in tasks), "jax")
    elif backend == "jax":
        if name not in (known := dict.fromkeys([name] if module else JAX_ENVS.names, "jax")):
            remedy = f"Install it, or give module:Class or one of {[*known]}."
            known |= dict.fromkeys(import_name("gymnax", remedy).registered_envs, "jax")
    elif backend == "envpool" or (backend == "auto" and not module):
        known |= dict.fromkeys(import_envpool().list_all_envs(), "envpool")
    if name not in known:
        spellings, where = {n.lower(): n for n in known}, f" for {backend}" * (backend != "auto")
        nearest = [spellings[n] for n in difflib.get_close_matches(name.lower(), spellings, 3, 0)]
        raise UsageError(f"Unknown environment {name!r}{where}. Nearest: {', '.join(nearest)}.")
    return known[name]


def describe_fault(error: BaseException) -> Any:  # a sentence, and a traceback or None for a misuse
    if re.search(r"expected 5, got 4|(reset|lambda>)\(\).* argument '(seed|options)'", str(error)):
        return OLD_GYM, None
    if isinstance(error, RunError | UsageError):
        return (*error.args, None)[:2]
    if isinstance(error, jax.errors.JAXTypeError):
        return f"it needs jax.numpy and jnp.where, for NumPy and `if` ({error!s:.150})", None
    return f"raised {error!r}", "".join(traceback.format_exception(error))


@contextmanager
def blaming(env_id: str, when: str, refusal: str = "") -> Iterator[None]:
    try:  # An environment's fault ends the run, or with a `refusal` is a mistake in the call.
        yield
    except LOST_WORKER as error:
        raise RunError(f"{env_id}: a worker process died {when}. It left {error!r}.") from error
    except (Exception, SystemExit) as error:
        text, trace = describe_fault(error)
        require(trace is not None and not refusal, f"{refusal or f'Cannot use {env_id}'}: {text}.")
        raise RunError(f"{trace}The environment {env_id} {text} {when}.") from error


class EnvpoolSource(SpaceMap):  # C++ simulators on CPU threads, called from compiled code
    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        require(not options.get("batch_size"), "all must step together. Leave batch_size out")
        require("AutoReset" not in flags.env_id, "it resets too soon. Drop -AutoReset from the id")
        if hasattr(os, "sched_getaffinity"):  # envpool would count cores that are not ours.
            options.setdefault("num_threads", min(len(os.sched_getaffinity(0)), flags.num_envs))
        make = import_envpool().make_gymnasium
        self.envs = make(flags.env_id, num_envs=flags.num_envs, seed=seed, **options)
        super().__init__(self.envs.observation_space, self.envs.action_space, flags)
        self.name, self.seed = f"{find_family(flags.env_id, 'envpool')[-1]} {flags.env_id}", seed
        self.limit = self.envs.config["max_episode_steps"] % (2**31 - 1)  # which stands for none
        self.frame_rate = next(rate for rate, ids in FRAME_RATES if re.match(ids, self.name))
        self.render, self.close = lambda _: self.envs.render(env_ids=[0])[0], self.envs.close
        with jax.enable_x64(True):  # envpool copies float64 into whatever buffer it is handed.
            self.handle, _, _, self.xla_step = self.envs.xla()

    def reset(self) -> tuple[Any, Any]:
        return self.handle, self.envs.reset()[0]

    def step(self, handle: Array, action: Array, active: Array | None) -> tuple[Array, TimeStep]:
        dtype = self.action_space.dtype if self.action_choices is None else "int32"

        def step_all(handle: Array, action: Array) -> Any:
            with jax.enable_x64(True):
                result = self.xla_step(handle, action.astype(dtype))
                return jax.tree.map(lambda a: a.astype(a.dtype.name.replace("64", "32")), result)

        def step_active(handle: Array, action: Array, active: Array) -> Any:
            result = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes[1])
            if (ids := np.flatnonzero(np.asarray(active)).astype("int32")).size:
                rows = self.envs.step(np.asarray(action, dtype)[ids], ids)
                for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(rows), strict=True):
                    whole[ids] = part
            return handle, result

        if active is None:
            handle, result = step_all(handle, self.decode(action))
        else:  # XLA cannot leave an environment out, so around episode ends Python steps them.
            shapes = jax.eval_shape(step_all, handle, action := self.decode(action))
            step_some = partial(io_callback, step_active, shapes, active=active)
            handle, result = jax.lax.cond(active.all(), step_all, step_some, handle, action)
        step, info = self.make_step(*result), result[-1]
        if self.name.startswith("atari"):  # Whole games are reported, with scores not clipped.
            step.report["return"] = info["reward"]
            step = step._replace(game_over=(info["terminated"] > 0) | step.truncated)
        return handle, step


class Copy(gymnasium.Wrapper):
    """Gives only what its space declares and the info to log, and hands on a fault as data."""

    def __init__(self, spec: Any, flags: Flags, options: Record, seed: int, parent: int) -> None:
        if is_worker := os.getpid() != parent:  # SIGTERM is for the run and this one's children.
            random.seed(seed), np.random.seed(seed)
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        spec = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)  # for speed
        env = gymnasium.make(spec, **options)
        for name in flags.env_wrappers:
            env = import_name(name if ":" in name else ":".join(name.rsplit(".", 1)))(env)
        super().__init__(env)
        self.is_worker, self.limit = is_worker, env.spec and env.spec.max_episode_steps
        self.map = SpaceMap(env.observation_space, env.action_space, flags)
        self.form = env.observation_space.shape, env.observation_space.dtype

    def tidy(self, name: str, space: Any, value: Any) -> np.ndarray:  # or refuse to damage it
        array, shape = np.array(value), tuple(size for size in space.shape if size != 1)
        fits = array.dtype.kind in "biuf" and array.squeeze().shape == shape
        if fits and (space.dtype.kind == "f" or (array.astype(space.dtype) == array).all()):
            return array.astype(space.dtype).reshape(space.shape)
        raise UsageError(f"its {name} was {value!r:.80}. Give {space.dtype}, shape {space.shape}")

    def observe(self, seen: Any) -> Any:
        if type(seen) is np.ndarray and (seen.shape, seen.dtype) == self.form:
            return seen
        leaves = [self.tidy(*part) for part in parts(self.map.observation_space, seen)]
        return jax.tree.unflatten(jax.tree.structure(self.map.blank), leaves)

    def reset(self, **arguments: Any) -> Any:
        try:
            result = self.env.reset(**arguments)
            require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM)
            return self.observe(result[0]), {}
        except BaseException as error:
            return self.map.blank, {FAULT: describe_fault(error)}

    def step(self, action: Any) -> Any:
        total, numbers = 0.0, cast(Record, {})
        try:
            for _ in range(self.map.flags.action_repeat):
                observation, pay, terminated, truncated, info = self.env.step(action.copy())
                total += float(pay if type(pay) in PLAIN else self.tidy("reward", REWARD, pay))
                for name, key in self.map.keys.items() if info else ():
                    if not math.isnan(value := float(self.map.read_info(info, key))):
                        numbers[name] = value + (numbers.get(name, 0) if name != key else 0)
                if terminated or truncated:
                    break
            numbers = numbers | {"action_mask": 1} if info and "action_mask" in info else numbers
            return self.observe(observation), total, bool(terminated), bool(truncated), numbers
        except BaseException as error:
            return self.map.blank, 0.0, False, False, {FAULT: describe_fault(error)}

    def close(self) -> None:
        with surviving("Closing the environment"):
            self.env.close()
        end_processes(psutil.Process().children() if self.is_worker else [])


class GymnasiumSource(SpaceMap):  # a vector environment, called back from compiled code
    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        spec, size = gymnasium.spec(flags.env_id.split(":")[-1]), flags.num_envs
        copies = [partial(Copy, spec, flags, options, seed + n, os.getpid()) for n in range(size)]
        needs_copies = flags.action_repeat > 1 or flags.async_envs or flags.env_wrappers
        self.has_copies = bool(needs_copies or not spec.vector_entry_point)
        make: Any = partial(gymnasium.vector.SyncVectorEnv, copies, copy=False)
        if flags.async_envs:  # A fork would copy the locks of JAX's threads.
            make = partial(gymnasium.vector.AsyncVectorEnv, copies, context="spawn", daemon=False)
        elif not self.has_copies:  # Atari's own vector would clip the game's score.
            unclipped: Record = {"reward_clipping": False} if "ale_py" in f"{spec}" else {}
            make = partial(gymnasium.make_vec, spec, size, **unclipped | options)
        multiprocessing.resource_tracker.ensure_running()  # It would unblock signals as it starts.
        hidden = SIGNALS if flags.async_envs or not self.has_copies else ()
        with ExitStack() as stack:  # Ctrl-C reaches a process group. Workers leave it to the run.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, hidden)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self.envs: Any = make()
        mode = gymnasium.vector.AutoresetMode(self.envs.metadata.get("autoreset_mode", "NextStep"))
        require(mode.name == "NEXT_STEP", "it must reset by AutoresetMode.NEXT_STEP")
        super().__init__(self.envs.single_observation_space, self.envs.single_action_space, flags)
        self.limit = options.get("max_episode_steps", spec.max_episode_steps)
        if self.has_copies:
            self.keys, self.limit = {name: name for name in self.keys}, self.envs.call("limit")[0]
        is_stock = str(spec.entry_point).startswith("gymnasium.") and "render_mode" not in options
        self.takes_any_thread = flags.async_envs or (is_stock and not flags.env_wrappers)
        self.render, self.seed = lambda _: self.envs.render()[0], seed
        self.frame_rate, self.is_serving = self.envs.metadata.get("render_fps") or 30, False
        self.actions, self.steps = SimpleQueue[Any](), SimpleQueue[TimeStep]()
        self.error: BaseException | None = None

    def make_step(self, observation: Any, *result: Any) -> TimeStep:
        if FAULT in result[-1]:
            raise RunError(*next(filter(None, result[-1][FAULT])))
        self.check_values(*for_host(step := super().make_step(observation, *result)))
        return step

    def reset(self) -> tuple[Any, Any]:
        (observation, info), zeros = self.envs.reset(seed=self.seed), np.zeros(self.envs.num_envs)
        self.last = self.make_step(observation, zeros, zeros, zeros, info)
        return None, observation

    def serve(self, compiled: Callable, *inputs: Any) -> Any:
        """Many simulators work only on the thread that made them, so a helper runs the program."""
        with ThreadPoolExecutor(1) as helper:
            self.is_serving = True
            future = helper.submit(lambda: jax.block_until_ready(compiled(*inputs)))
            future.add_done_callback(lambda _: self.actions.put(None))
            while (action := self.actions.get()) is not None:
                self.steps.put(self.step_on_host(action))
            self.is_serving = False
        return future.result()

    def step(self, _: None, action: Array, active: None) -> tuple[None, TimeStep]:
        def ask(action: Array) -> TimeStep:
            if self.takes_any_thread or not self.is_serving:  # It saves two changes of thread.
                return self.step_on_host(np.asarray(action))
            self.actions.put(np.asarray(action))
            return self.steps.get()

        def fill(_: Any, buffers: TimeStep, action: Array) -> None:
            for buffer, value in zip(*map(jax.tree.leaves, (buffers, ask(action))), strict=True):
                np.asarray(buffer)[...] = value

        with suppress(UsageError):  # A CPU can lend its buffers. Copies would outlast many steps.
            lend = import_name("jax.experimental.buffer_callback:buffer_callback")
            if jax.default_backend() == "cpu":
                return None, lend(fill, self.last, has_side_effect=True)(action)
        return None, io_callback(ask, self.last, action)

    def step_on_host(self, action: np.ndarray) -> TimeStep:
        try:  # Compiled code cannot be left midway: after a fault it gets steps that are not valid.
            if self.error is None and not (self.is_serving and STOP_SIGNALS):
                self.last = self.make_step(*self.envs.step(self.decode(action)))
                return self.last
        except BaseException as error:
            self.error = error
        return self.last._replace(valid=~self.last.valid)

    def close(self) -> None:  # After losing a worker, Gymnasium's own would raise or wait for ever.
        vector = self.envs.unwrapped
        workers = vector.processes if isinstance(vector, gymnasium.vector.AsyncVectorEnv) else []
        if not workers or vector._state.name == "DEFAULT":  # No call is under way.
            with surviving("Closing the environment"), suppress(*LOST_WORKER):
                self.envs.close()
        end_processes([worker for worker in workers if worker.is_alive()])
        vector.closed = True  # or its finaliser would try again


class JaxSource(SpaceMap):  # an environment with gymnax's interface, vectorised on the device
    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        make, draws = find_jax_class(flags.env_id), options.pop("render_mode", None)
        twin = "backend envpool" if flags.env_id in JAX_ENVS.names else "id with a Gymnasium twin"
        require(hasattr(make, "draw") or not draws, f"it has no pictures. Add --eval-env-{twin}")
        takes = {"overrides", *options} & inspect.signature(make).parameters.keys()
        self.env = env = make(**{n: options.pop(n) for n in [*options] if {n, "overrides"} & takes})
        params: Any = getattr(env, "default_params", None)
        require(dataclasses.is_dataclass(params) or not options, f"it takes no {[*options]}")
        params = dataclasses.replace(params, **options) if options else params
        both = [s(params) if callable(s) else s for s in (env.observation_space, env.action_space)]
        convert = partial(import_name, "gymnax.environments.spaces:gymnax_space_to_gym_space")
        seen, acted = (each if isinstance(each, spaces.Space) else convert()(each) for each in both)
        super().__init__(seen, acted, flags)
        self.params, self.seed = params, seed
        limit = getattr(params, "max_episode_steps", getattr(params, "max_steps_in_episode", None))
        self.render = lambda state: env.draw(jax.tree.map(lambda array: array[0], state[1]), params)
        self.reset_all, self.limit = jax.jit(jax.vmap(lambda key: env.reset(key, params))), limit
        self.envs, self.close, self.frame_rate = None, lambda: None, getattr(env, "frame_rate", 30)

    def reset(self) -> tuple[Any, Any]:
        keys = jax.random.split(jax.random.PRNGKey(self.seed), self.flags.num_envs + 1)
        result, ended = self.reset_all(keys[1:]), np.zeros(self.flags.num_envs, bool)
        require(type(result) is tuple and len(result) == 2, "reset must return observation, state")
        return (keys[0], result[1], result[0], ended), result[0]

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, TimeStep]:
        (_, state, held, ended), keys = simulator, jax.random.split(simulator[0], len(action) + 1)
        step_all = jax.vmap(self.env.step, (0, 0, 0, None))
        *result, info = step_all(keys[1:], state, self.decode(action), self.params)
        require(len(result) == 5, f"its step returns {len(result) + 1} values. {PROTOCOL}")
        require("final_observation" in (info or ()), f"it gives no final_observation. {PROTOCOL}")
        old, new = (jax.tree.leaves(each) for each in ([held, state], result[:2]))
        kept = [(b.shape, jnp.result_type(a, b)) for a, b in zip(old, new, strict=False)]
        require(kept == [(a.shape, a.dtype) for a in old], "its shapes or types change in a step")
        seen = select(jnp.logical_or(*result[3:]).ravel(), info["final_observation"], result[0])
        step = self.make_step(select(ended, held, seen), *result[2:], info)  # A reset waits a step.
        paused = jnp.zeros_like(ended) if active is None else ~active
        state, held = select(ended | paused, (state, held), (result[1], result[0]))
        return (keys[0], state, held, jnp.where(paused, ended, step.done & ~ended)), step


class Environment(SpaceMap):  # any source as the vocabulary's Simulator
    def __init__(self, flags: Flags, seed: int, pictures: bool = False) -> None:
        sources: Record = dict(envpool=EnvpoolSource, gymnasium=GymnasiumSource, jax=JaxSource)
        self.num_envs, self.blaming = flags.num_envs, partial(blaming, flags.env_id)
        self.streams = random.getstate(), np.random.get_state()  # Some environments draw on these.
        random.seed(seed), np.random.seed(seed)
        options = flags.env_kwargs | ({"render_mode": "rgb_array"} if pictures else {})
        refusal = f"Cannot make {flags.env_id} on {flags.env_backend} with {json.dumps(options)}"
        with self.blaming("as it started", refusal):
            self.source = source = sources[flags.env_backend](flags, seed, options)
        self.call, self.play = getattr(source, "serve", operator.call), jax.jit(self.play_agent)
        super().__init__(source.observation_space, source.action_space, flags)

    def close(self) -> None:
        self.source.close(), random.setstate(self.streams[0]), np.random.set_state(self.streams[1])

    def __str__(self) -> str:
        shape, limit = " x ".join(map(str, self.observation_shape)), self.source.limit
        seen = f"an image of {shape} through the CNN" if self.has_images else f"a vector of {shape}"
        seen += f" ({len(self.actor_inputs)} for the actor)" if self.flags.actor_keys else ""
        ending = f"an episode limit of {limit}" if limit else "no episode limit"
        return f"{seen}, actions in {' '.join(str(self.action_space).split()):.100}, {ending}"

    def reset(self) -> EnvState:
        with self.blaming("during a reset"):
            (simulator, observation), zeros = self.source.reset(), np.zeros(self.num_envs)
            step = self.make_step(jax.device_get(observation), zeros, zeros, zeros, {})
            self.check_values(*for_host(step))
        report = step.report | {"length": step.reward}
        return EnvState(simulator, step._replace(valid=step.done, report=report))

    def merge(self, before: Record, now: Record) -> Record:  # Totals add up. The rest is replaced.
        totals = now.keys() - {"is_success", STRAY, *self.flags.log_info}
        now = now | {name: now[name] + jnp.nan_to_num(before[name]) for name in sorted(totals)}
        return {name: jnp.where(jnp.isnan(now[name]), before[name], now[name]) for name in now}

    def step(self, state: EnvState, action: Array) -> EnvState:
        def repeat(index: int, so_far: EnvState) -> EnvState:
            before, active = so_far.last, (index == 0) | valid & ~so_far.last.done
            simulator, now = self.source.step(so_far.simulator, action, active)
            report = self.merge(before.report, now.report)
            now = now._replace(reward=before.reward + now.reward, report=report)
            return EnvState(simulator, select(active, now, before))

        # A NaN can all but hang a simulator. It still stops the run, by way of the learner.
        action, last, valid = jnp.nan_to_num(action), state.last, ~state.last.done
        with self.blaming("as it was compiled"):
            if (repeats := self.flags.action_repeat) == 1 or self.flags.env_backend == "gymnasium":
                simulator, raw = self.source.step(state.simulator, action, None)
            else:
                unknown = {key: np.nan * last.reward for key in last.report if key != "length"}
                start = state._replace(last=last._replace(reward=0 * last.reward, report=unknown))
                simulator, raw = jax.lax.fori_loop(0, repeats, repeat, start)
        valid &= raw.valid  # Some simulators repeat the last reward and info on a reset step.
        now = {name: jnp.where(valid, raw.report[name], jnp.nan) for name in self.keys}
        now |= {"return": jnp.where(valid, raw.report["return"], 0), "length": valid * 1.0}
        before = {name: jnp.where(last.game_over, jnp.nan, last.report[name]) for name in now}
        reward, report = jnp.where(valid, raw.reward, 0), raw.report | self.merge(before, now)
        ends = raw.terminated & valid, raw.truncated & valid, valid, raw.game_over & valid
        return EnvState(simulator, TimeStep(raw.observation, reward, *ends, report))

    def play_agent(self, agent: Any, state: EnvState, seeds: Array) -> Any:  # a step for each seed
        def step(state: EnvState, seed: Array) -> tuple[EnvState, TimeStep]:
            keys = [jax.random.PRNGKey(seed)] if self.flags.eval_sample else []
            state = self.step(state, act(self.flags, self, agent, state.last.observation, *keys))
            return state, state.last

        state, steps = jax.lax.scan(step, state, seeds)
        return state, (steps.game_over, steps.report, for_host(steps))

    def check(self, sizes: Any, when: str) -> None:  # Stops at a fault, and names its source.
        with self.blaming(when):
            if error := getattr(self.source, "error", None):
                raise error
            self.check_values(*sizes)


# ---- Evaluation ----------------------------------------------------------------------------------
def make_evaluation_env(flags: Flags) -> Environment:
    options = ({} if flags.eval_env_id else flags.env_kwargs) | flags.eval_env_kwargs
    name, backend = flags.eval_env_id or flags.env_id, flags.eval_env_backend or flags.env_backend
    size, draws = min(flags.eval_num_envs, flags.eval_episodes), flags.render or flags.capture_video
    task: Record = dict(env_id=name, env_backend=backend, env_kwargs=options, num_envs=size)
    return Environment(dataclasses.replace(flags, **task), derive_seed(flags.seed, 0), draws)


class Screen:  # takes the first environment's pictures to a window, a video file or both
    def __init__(self, flags: Flags, env: Environment, video: Path | None) -> None:
        self.env, self.rate = env, (flags.render_fps or env.source.frame_rate) / flags.action_repeat
        self.pygame, self.writer, driver = None, None, None
        if flags.render:
            os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
            self.pygame = pygame = import_name("pygame", "Install pygame-ce.")
            with suppress(pygame.error):
                pygame.display.init()
                driver, self.clock = pygame.display.get_driver(), pygame.time.Clock()
            visible = driver not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
            require(driver and visible, "--render needs a display. Use --capture-video instead.")
        if flags.capture_video and video:
            video.parent.mkdir(exist_ok=True)
            start = import_name("imageio.v2:get_writer", "Install imageio[ffmpeg].")
            self.writer = start(video, fps=self.rate, macro_block_size=2, ffmpeg_log_level="error")

    def show(self, state: EnvState) -> None:
        refusal = "The environment cannot be drawn for a window or a video (MuJoCo needs EGL)"
        with self.env.blaming("while a frame was drawn", refusal):
            picture = np.array(self.env.source.render(state.simulator), np.uint8)
        if self.writer:
            self.writer.append_data(picture)
        if (pygame := self.pygame) and pygame.display.get_init():
            window = pygame.display.get_surface() or pygame.display.set_mode(picture.shape[1::-1])
            window.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
            pygame.display.flip(), self.clock.tick(self.rate)
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                pygame.display.quit()

    def close(self) -> None:
        self.writer and self.writer.close(), self.pygame and self.pygame.display.quit()


def evaluate(flags: Flags, agent: Any, video: Path | None = None, env: Any = None) -> list[Metrics]:
    """The reports of --eval-episodes episodes, seeded alike each time, or none if a signal came."""
    env, draws = env or make_evaluation_env(flags), flags.render or flags.capture_video
    length = 20 if env.flags.env_backend == "jax" and not draws else 1  # steps in one call
    quota = np.bincount(np.arange(flags.eval_episodes) % env.num_envs)  # or short ones would win
    playing, episodes, shown = quota < 0, list[Metrics](), time.monotonic()
    seed, noise = derive_seed(flags.seed, 0), np.random.default_rng(flags.seed)
    with closing(env), closing(Screen(flags, env, video)) as screen:
        while quota.any() and not STOP_SIGNALS:
            if not playing.any():  # at first, and again for those whose episodes were cut
                env.source.seed = seed + len(episodes)
                state, playing = env.reset(), quota > 0
            state, results = env.call(env.play, agent, state, noise.integers(2**31, size=length))
            over, report, sizes = jax.tree.map(np.asarray, results)
            env.check(sizes, "during evaluation")
            if playing[0] and draws:
                screen.show(state)
            cut = report["length"] >= flags.eval_max_episode_steps
            for now, index in np.argwhere(over | cut):
                if playing[index]:
                    episodes.append({key: float(each[now, index]) for key, each in report.items()})
                    quota[index] -= 1
                    playing[index] = quota[index] and over[now, index]
                    over[now, index] or warn("An episode was cut at --eval-max-episode-steps.")
            if time.monotonic() > shown + 10:
                shown, longest = time.monotonic(), f"{report['length'].max():,.0f} steps into one"
                say(f"evaluating: {len(episodes)} of {flags.eval_episodes} episodes, {longest}")
    return [] if quota.any() else episodes


def average_reports(reports: Record, prefix: str, counted: set[str]) -> Metrics:
    """Each value's mean. In a sum or a flag, which `counted` remembers, a missing one is 0."""
    total, means = "episode_" if prefix == "train/" else "", {}
    names = {"return": f"{total}return", "length": f"{total}length", "is_success": "success_rate"}
    for key, values in reports.items() if (episodes := np.sum(reports["length"] > 0)) else ():
        values = values[np.isfinite(values)].astype(float)
        if values.size and (key.endswith(("_sum", "is_success")) or (values == 1).all()):
            counted.add(key)
        if count := episodes if key in counted else values.size:
            means[prefix + names.get(key, key)] = values.sum() / count
    return means


def announce_evaluation(episodes: list[Metrics], step: int, counted: set[str]) -> Metrics:
    reports = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    returns, metrics = np.sort(reports["return"]), average_reports(reports, "eval/", counted)
    mean, deviation, worst = returns.mean(), returns.std(), returns[: math.ceil(len(returns) / 10)]
    say(f"step {step:,}: return {mean:.1f} ± {deviation:.1f} over {len(returns)} episodes")
    for key in [k for k in reports.keys() - {"is_success", *counted} if np.isnan(reports[k]).any()]:
        warn(f"Some episodes have no info for {key}, and its mean leaves them out.")
    return metrics | {"eval/return_std": deviation, "eval/return_worst_tenth": worst.mean()}


# ---- The run folder ------------------------------------------------------------------------------
@contextmanager
def atomic_file(path: Path) -> Iterator[Any]:  # It has its old content or all of the new, always.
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
class Progress:  # the host's part of a checkpoint, since Python's integers do not overflow
    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None
    env_state: Any = None

    def share_spent(self, flags: Flags, start: float = 0.0) -> float:  # of the time after `start`
        spans: Any = (self.step, 0, flags.total_timesteps), (self.seconds, start, flags.time_budget)
        return max([0] + [np.interp(now, span, (0, 1)) for now, *span in spans if None not in span])


def arrays_by_path(parts: Record) -> Record:
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name(keys): array for keys, array in jax.tree.leaves_with_path(parts)}


def exact_policy(flags: Flags, env: Spaces) -> Callable:  # without a GPU's short cuts in products
    return jax.default_matmul_precision("highest")(jax.jit(partial(act, flags, env)))


class RunFolder:
    def __init__(self, path: str | Path, home: str = "") -> None:
        self.path, self.name, self.locks = Path(home, path), str(path), ExitStack()
        self.close, script = self.locks.close, self.path / "script.py"
        self.remedy = f"Use the file that trained it{f', {script}' if script.exists() else ''}."

    def claim(self, resume: bool) -> None:  # From now on, `path` follows the folder if it is moved.
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            used = any(p.suffix != ".partial" and p.name != ".lock" for p in self.path.iterdir())
            require(resume or not used, f"{self.name} is not empty. Give --resume or a new folder.")
            self.locks.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Earlier releases lock this.
            lock = self.locks.enter_context((self.path / ".lock").open("w"))  # NFS needs the "w".
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            require(not isinstance(error, BlockingIOError), f"Another process has {self.name}.")
            raise UsageError(f"Cannot use {self.name} ({error}). Change --run-dir.") from error
        self.path = Path(f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else self.path)

    def write_json(self, name: str, content: Record, **options: Any) -> None:
        with atomic_file(self.path / name) as file:
            file.write(json.dumps(content, allow_nan=False, **options or {"indent": 2}).encode())

    def read_config(self) -> Record:
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            name, version, _ = config["algorithm"], config["format"], config["settings"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(f"{self.name} holds no run: it has no sound config.json.") from error
        require(name == ALGORITHM, f"Use {name}.py, or a copy, for {self.name}. {self.remedy}")
        require(version == FORMAT, f"{self.name} has format {version}. Upgrade this file.")
        return config

    def read_flags(self, whole: bool = False) -> Flags:
        config, known = self.read_config(), vars(Flags()).keys()  # The probe judges a copy's own.
        stored = LEGACY | {"legacy_spaces": True} | config["settings"] | {"resume": None}
        unknown = stored.keys() - known - set([] if whole else config.get("own_settings", []))
        require(not unknown, f"{self.name} has the settings {sorted(unknown)}. {self.remedy}")
        stored = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return Flags(**{name: stored[name] for name in known & stored.keys()})

    def write_config(self, flags: Flags, trains: bool = True) -> Record:
        new: Record = {"format": FORMAT, "algorithm": ALGORITHM, "run_id": os.urandom(8).hex()}
        config, script = self.read_config() if flags.resume else new, self.path / "script.py"
        if trains:  # An earlier version of the script stays beside this one, on the record.
            version = hashlib.sha256(SCRIPT).hexdigest()
            if self.checkpoints() and (earlier := config["script_sha256"]) != version:
                config["earlier_scripts"] = [*config.get("earlier_scripts", []), earlier]
                script.exists() and script.replace(self.path / f"script_{earlier[:8]}.py")
            config |= {"script_sha256": version, "own_settings": [*vars(Settings())]}
        libraries = ("jax", "flax", "optax", "numpy", "envpool", "gymnasium")
        found = {n: d.version for n in libraries for d in importlib.metadata.distributions(name=n)}
        config |= dict(settings=vars(flags), versions={"python": sys.version.split()[0]} | found)
        config |= dict(env_backend=flags.env_backend, device=jax.devices()[0].device_kind)
        config["eval_env_backend"] = flags.eval_env_backend or flags.env_backend
        self.write_json("config.json", config)
        if trains:
            with atomic_file(script) as file:
                file.write(SCRIPT)
        return config

    def checkpoints(self, pattern: str = "step_" + "[0-9]" * 15) -> list[Path]:
        return sorted(self.path.glob(f"checkpoints/{pattern}.npz"), reverse=True)

    def fresh_seed(self, flags: Flags) -> int:  # A resumed run must not replay its first episodes.
        return derive_seed(flags.seed, 2, *(int(path.stem[5:]) for path in self.checkpoints()[:1]))

    def save(self, name: str, parts: Record, progress: Progress) -> None:
        encoder = json.JSONEncoder(default=lambda a: dict(__array__=a.tolist(), dtype=a.dtype.str))
        with atomic_file(self.path / "checkpoints" / f"{name}.npz") as file:
            np.savez(file, progress=encoder.encode(vars(progress)), **arrays_by_path(parts))

    def read_newest(self, paths: list[Path]) -> tuple[Record, Progress]:
        def untag_array(entry: Record) -> Any:
            return np.array(entry["__array__"], entry["dtype"]) if "__array__" in entry else entry

        for path in paths:
            try:
                with path.open("rb") as file, np.load(file) as archive:
                    require(not archive.zip.testzip(), "a checksum differs")
                    counters = json.loads(str(archive["progress"]), object_hook=untag_array)
                    arrays = {k: archive[k] for k in archive if k.split("/")[0] != "replay"}
                if "probe/actions" not in arrays:  # Files from before it added this at each use.
                    arrays |= {k: v + 1e-8 for k, v in arrays.items() if k.endswith("/variance")}
                return arrays, Progress(**counters)
            except Exception as error:
                warn(f"{path} is damaged ({error}).")
        raise UsageError(f"{self.name} has no older checkpoint. Restore the damaged, or delete it.")

    def refill(self, name: str, buffer: Array) -> Array:  # in pieces, so that memory holds only one
        def put(buffer: Array, rows: Array, start: int) -> Array:
            whole = jax.lax.dynamic_update_slice_in_dim(jnp.atleast_1d(buffer), rows, start, 0)
            return whole.reshape(buffer.shape)

        put, shape, start = jax.jit(put, donate_argnums=0), buffer.shape[1:], 0
        with np.load(self.checkpoints("replay")[0]) as saved, saved.zip.open(f"{name}.npy") as file:
            file.readline()  # NumPy's header
            while piece := file.read(256 * math.prod(shape) * buffer.itemsize):
                rows = np.frombuffer(piece, buffer.dtype).reshape(-1, *shape)
                buffer, start = put(buffer, rows, start).block_until_ready(), start + len(rows)
        return buffer

    def restore(self, arrays: Record, template: Record, env: Spaces) -> Record:  # and test by probe
        for name, like in arrays_by_path(template).items():
            misfit = f"{self.name} does not fit this network on these spaces: it has no {name}"
            fits = name in arrays and arrays[name].shape == like.shape
            require(fits, f"{misfit} of shape {like.shape}. {self.remedy}")
        leaves = [jax.device_put(arrays[name]) for name in arrays_by_path(template)]
        parts = jax.tree.unflatten(jax.tree.structure(template), leaves)
        if (stored := arrays.get("probe/actions")) is not None:
            now = exact_policy(self.read_flags(), env)(parts["agent"], arrays["probe/observations"])
            # Rounding moves a number a little, and can tip a rare choice that is all but level.
            slack = 2e-4 + 0.005 * abs(stored).max() if env.action_choices is None else 0
            refusal = f"This file acts differently from the run in {self.name}. {self.remedy}"
            require(np.mean(abs(now - stored) <= slack) > 0.99, refusal)
        return parts


def load_agent(folder: Path, flags: Flags, env: Spaces) -> tuple[Any, Progress]:
    run = RunFolder(folder)
    paths = run.checkpoints("best") if flags.checkpoint == "best" else run.checkpoints()
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Train on with --resume.")
    arrays, progress = run.read_newest(paths)
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    return run.restore(arrays, {"agent": template}, env)["agent"], progress


class Logger:  # rows of metrics, one for a step, to metrics.jsonl, TensorBoard and W&B
    def __init__(self, folder: Path, step: int) -> None:
        self.last_row, self.wandb = Metrics(), cast(Any, None)
        (path := folder / "metrics.jsonl").touch()
        with atomic_file(path) as kept:
            for number, line in enumerate(path.read_bytes().splitlines(), 1):
                try:
                    if (row := json.loads(line))["step"] <= step:  # Later steps are taken again.
                        self.last_row, _ = row, kept.write(json.dumps(row).encode() + b"\n")
                except (ValueError, LookupError, TypeError, RecursionError):
                    warn(f"Line {number} of metrics.jsonl is damaged, and is left out.")
        self.file = path.open("ab", buffering=0)
        self.events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self.events.write_event(Event(step=step + 1, session_log={"status": SessionLog.START}))

    def track(self, flags: Flags, folder: Path, run_id: str) -> None:
        wandb = import_name("wandb", "Install it, or leave out --track.")
        options: Record = dict(project=flags.wandb_project_name, entity=flags.wandb_entity)
        options["group"] = os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}")
        options |= dict(name=f"{flags.exp_name}-{flags.env_id}-{flags.seed}", dir=folder.resolve())
        options |= dict(id=run_id, resume="allow", config=vars(flags) | {"algorithm": ALGORITHM})
        for mode in (None, "offline"):
            with surviving("W&B"):
                limits = wandb.Settings(init_timeout=10, finish_timeout=300, console="off")
                self.wandb = wandb.init(mode=mode, reinit="create_new", settings=limits, **options)
                return self.wandb.define_metric("*", step_metric="step")
            with suppress(Exception):
                wandb.teardown()

    def log(self, progress: Progress, metrics: Metrics, video: Path | None = None) -> None:
        metrics = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        row = {"step": progress.step, "time": round(progress.seconds, 3)} | metrics
        if self.last_row.get("step") == progress.step:
            self.file.truncate(self.file.seek(-len(json.dumps(self.last_row)) - 1, os.SEEK_END))
            row = self.last_row | metrics
        self.file.write(json.dumps(row).encode() + b"\n")
        summary = {"value": [{"tag": key, "simple_value": value} for key, value in metrics.items()]}
        self.events.write_event(Event(wall_time=time.time(), step=progress.step, summary=summary))
        self.last_row, _ = row, self.events.flush()
        with surviving("W&B"):
            clip = self.wandb and video and import_name("wandb:Video")(str(video), format="mp4")
            self.wandb and self.wandb.log(row | ({"eval/video": clip} if clip else {}))

    def close(self, status: int) -> None:
        self.file.close()
        self.events.close()
        with surviving("W&B"):
            self.wandb and self.wandb.finish(exit_code=status)


# ---- The budget loop -----------------------------------------------------------------------------
class Program:  # the device's side of a run, which runs that differ only in their seeds can share
    def __init__(self, flags: Flags, env: Environment) -> None:
        self.flags, self.env, self.policy = flags, env, exact_policy(flags, env)
        quickly = {"xla_backend_optimization_level": 0}  # It runs once: optimising would not pay.
        self.init, self.stride = jax.jit(self.new_learner, compiler_options=quickly), 1
        self.evaluation_env: Any = None

    def new_learner(self, seed: Array, agent: Any) -> tuple[Record, Record]:
        agent_key, key = jax.random.split(jax.random.PRNGKey(seed))
        agent = init_agent(self.flags, self.env, agent_key) if agent is None else agent
        self.kind = type(learner := init_learner(self.flags, self.env, agent, key))
        return self.split(learner)

    def split(self, learner: Any) -> tuple[Record, Record]:  # The buffer comes apart to be donated.
        fields = learner._asdict()
        return fields, {"replay": fields.pop("replay")} if "replay" in fields else {}

    def iteration(self, carry: Any, spent: Array) -> Any:
        learner, env = self.kind(**carry[0], **carry[1]), self.env
        learner, state, steps, metrics = iterate(self.flags, env, learner, carry[2], spent)
        for name, value in metrics.items():
            require(name not in ("step", "time"), f"Each row has a {name}. Rename that metric.")
            is_number = np.shape(value) == () and not isinstance(value, dict)
            require(is_number, f"The metric {name} is no single number. Log a mean, or each part.")
        (fields, replay), over, self.stride = self.split(learner), steps.game_over, steps.valid.size
        places = jnp.where(over, over.sum() - over.cumsum().reshape(over.shape), 100)  # 0 is newest
        recent = jax.tree.map(lambda old: jnp.roll(old, over.sum()), carry[3])
        recent = {name: recent[name].at[places].set(steps.report[name]) for name in recent}
        finite = jnp.isfinite(jnp.hstack([jnp.ravel(a) for a in jax.tree.leaves(fields)])).all()
        seen = steps.observation.reshape(-1, *env.observation_shape)
        seen = seen[:: math.ceil(len(seen) / (16 if env.has_images else 256))]
        summary = for_host(steps), finite, metrics, masked_mean(steps.reward, steps.valid), recent
        return (fields, replay, state, recent), seen, summary

    def advance(self, fields: Record, replay: Record, *inputs: Any) -> Any:  # `count` iterations
        def one(index: Array, so_far: Any) -> Any:
            carry, seen, summary = iteration(so_far[0], shares[index])
            return carry, seen, jax.tree.map(lambda a, b: a.at[index].set(b), so_far[2], summary)

        carry, (shares, count) = (fields, replay, *inputs[:2]), inputs[2:]
        _, seen, summary = jax.eval_shape(iteration := jax.jit(self.iteration), carry, shares[0])
        summaries = jax.tree.map(lambda a: jnp.zeros((LONGEST_CALL, *a.shape), a.dtype), summary)
        return jax.lax.fori_loop(0, count, one, (carry, jnp.zeros_like(seen), summaries))


class Training:  # the host's side of a run: it plans calls, checks them, logs, evaluates and saves
    def __init__(self, program: Program, flags: Flags, folder: RunFolder, launch: float) -> None:
        self.program, self.env, self.folder, self.launch = program, program.env, folder, launch
        self.progress, agent, paths = Progress(), None, folder.checkpoints() if flags.resume else []
        if flags.init_from and not paths:
            agent, _ = load_agent(Path(flags.init_from), flags, self.env)
        self.fields, self.replay = program.init(derive_seed(flags.seed, 1), agent)
        if paths:
            self.restore(*folder.read_newest(paths))
        folder.claim(resume=bool(flags.resume))
        if idle := bool(paths) and self.progress.share_spent(flags) >= 1:
            had = folder.read_flags()  # The record keeps the budgets that the run really had.
            ended = self.progress.share_spent(had) >= 1
            steps = had.total_timesteps if ended else self.progress.step
            flags = dataclasses.replace(flags, total_timesteps=steps, time_budget=had.time_budget)
        self.flags, config, env = flags, folder.write_config(flags, trains=not idle), self.env
        both = {"observation": env.observation_space, "action": env.action_space}
        folder.write_json("spaces.json", both, default=describe_space)
        (folder.path / "result.json").unlink(missing_ok=True)
        for path in [p for p in folder.checkpoints() if int(p.stem[5:]) > self.progress.step]:
            path.rename(path.with_suffix(".damaged"))
        where = f"{flags.num_envs} {flags.env_backend} environments and {config['device']}"
        say(f"{ALGORITHM} on {flags.env_id}, with {where}: {env}. Writing to {folder.name}")
        self.time_zero, self.counted = launch - self.progress.seconds, set[str]()
        self.saved_step = self.logged_step = self.progress.step
        self.pace = self.busy = self.ticked = self.next_line = self.start = 0.0  # all in seconds
        self.seen: Any = np.random.default_rng(0).standard_normal((16, *env.observation_shape), "f")
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None)
        self.logger, self.writer = Logger(folder.path, self.progress.step), ThreadPoolExecutor(1)
        self.writing, self.learning = self.writer.submit(lambda: None), Metrics()
        self.next_save = time.monotonic() + flags.checkpoint_every_seconds
        if flags.track:
            self.logger.track(flags, folder.path, config["run_id"])

    def restore(self, arrays: Record, progress: Progress) -> None:
        run, defaults, self.progress = self.folder, self.program.kind._field_defaults, progress
        optional = arrays_by_path({name: self.fields.get(name) for name in defaults})
        self.fields = run.restore(optional | arrays, self.fields, self.env)
        if self.replay and (paths := run.checkpoints("replay")):
            if (step := run.read_newest(paths)[1].step) != progress.step:
                warn(f"replay.npz is from step {step}, the checkpoint from {progress.step}.")
            leaves = [run.refill(*named) for named in arrays_by_path(self.replay).items()]
            self.replay = jax.tree.unflatten(jax.tree.structure(self.replay), leaves)
        elif self.replay:
            warn("replay.npz is missing, so the replay buffer starts empty.")
        if progress.env_state is not None:
            with self.env.blaming("while its state was restored"):
                self.env.source.envs.load_state_dict(progress.env_state)

    def spent(self) -> float:
        self.progress.seconds = time.monotonic() - self.time_zero
        return self.progress.share_spent(self.flags)

    def passed(self, interval: int, step: int) -> bool:
        return interval > 0 and step % interval < self.program.stride

    def plan(self, ahead: int) -> list[float]:  # the next call's `spent`s, with `ahead` under way
        flags, shares, now = self.flags, list[float](), time.monotonic()
        for index in range(ahead, ahead + LONGEST_CALL):
            step, wait = self.progress.step + index * self.program.stride, index * self.pace
            share = Progress(step, now + wait - self.time_zero).share_spent(flags, self.start)
            pause = self.passed(flags.eval_every_steps, step) or now + wait >= self.next_save
            pause |= flags.env_backend == "gymnasium" or not self.learning  # A warm-up has no pace.
            pause |= len(shares) * self.pace > 0.25 or wait > 0.6  # seconds, so signals are heard
            if share >= 1 or STOP_SIGNALS or (index and pause):
                break
            shares.append(share)
        return shares

    def take(self, fields: Record, seen: Array, summaries: Any, count: int) -> None:
        fetched, progress, stride = jax.device_get(summaries), self.progress, self.program.stride
        each = [jax.tree.map(operator.itemgetter(index), fetched) for index in range(count)]
        for index, (sizes, finite, *_) in enumerate(each):
            when = f"between steps {(step := progress.step + index * stride)} and {step + stride}"
            self.env.check(sizes, when)
            if not finite:
                names = (n for n, a in arrays_by_path(fields).items() if not np.isfinite(a).all())
                raise RunError(f"{next(names, 'It')} diverged {when}. Try a lower --learning-rate.")
        self.fields, self.seen, self.pace = fields, seen, (time.monotonic() - self.ticked) / count
        for *_, metrics, self.reward, self.recent in each:
            self.ticked, self.busy = self.ticked + self.pace, self.busy + self.pace
            progress.step, progress.seconds = progress.step + stride, self.ticked - self.time_zero
            if metrics.pop("updated", True):
                self.learning = metrics | {"train/budget_spent": progress.share_spent(self.flags)}
            if self.passed(self.flags.log_every_steps, progress.step):
                self.log()
        if (spent := self.spent()) >= 1 or self.ticked > self.next_line:
            score = average_reports(self.recent, "", set()).get("return")
            text = f"step {progress.step:,}  {stride / self.pace:,.0f} steps/s  "
            text += "no episode yet" if score is None else f"return {score:.1f}"
            then = Progress(progress.step + stride, progress.seconds + self.pace)
            left = self.pace * (1 - spent) / (then.share_spent(self.flags) - spent or 1)
            text += f"  {tqdm.format_interval(left)} left"
            self.next_line, self.bar.n = self.ticked + (10 if self.bar.disable else 0.2), spent
            say(f"{spent:4.0%}  {text}") if self.bar.disable else self.bar.set_description_str(text)

    def log(self) -> None:
        progress, row = self.progress, average_reports(self.recent, "train/", self.counted)
        row["train/steps_per_second"] = (progress.step - self.logged_step) / self.busy
        row |= {"train/mean_reward": self.reward, "train/window": sum(self.recent["length"] > 0)}
        self.logger.log(progress, self.learning | row)
        self.busy, self.logged_step = 0.0, progress.step

    def parts(self) -> Record:  # By the probe, another file is known to play the same policy.
        actions = self.program.policy(self.fields["agent"], self.seen)
        return self.fields | {"probe": {"observations": self.seen, "actions": actions}}

    def write(self, parts: Record, replay: Record, progress: Progress) -> None:
        for name, rows in (replay := arrays_by_path(replay)).items():  # Only filled ones are saved.
            filled = np.flatnonzero(rows.any(axis=tuple(range(1, rows.ndim))))
            replay[name] = rows[: filled.max(initial=0) + 1] if rows.ndim else rows
        if replay:
            self.folder.save("replay", replay, progress)
        self.folder.save(f"step_{progress.step:015d}", parts, progress)
        for old in self.folder.checkpoints()[self.flags.keep_checkpoints :]:
            old.unlink()

    def save(self, after_fault: bool = False) -> None:  # A thread writes while training goes on.
        self.writing.result()
        if hasattr(self.env.source.envs, "state_dict") and not after_fault:
            with self.env.blaming("during a save"):
                self.progress.env_state = self.env.source.envs.state_dict()
        is_sound = not after_fault or self.flags.env_backend == "gymnasium"  # which masks bad steps
        replay, progress = jax.device_get(self.replay if is_sound else {}), self.progress
        self.writing = self.writer.submit(self.write, self.parts(), replay, deepcopy(progress))
        if replay and jax.default_backend() == "cpu":  # There, the buffer was not copied.
            self.writing.result()
        self.saved_step = progress.step
        self.next_save = time.monotonic() + self.flags.checkpoint_every_seconds

    def evaluate(self) -> list[float]:
        started, flags, progress, folder = time.monotonic(), self.flags, self.progress, self.folder
        env, record = self.program.evaluation_env or make_evaluation_env(flags), -math.inf
        self.program.evaluation_env = env if env.flags.env_backend == "jax" else None
        video = folder.path.resolve() / "videos" / f"step_{progress.step}.mp4"
        if episodes := evaluate(flags, self.fields["agent"], video, env):
            metrics = announce_evaluation(episodes, progress.step, self.counted)
            self.logger.log(progress, metrics, video if flags.capture_video else None)
            with suppress(UsageError):
                record = cast(float, folder.read_newest(folder.checkpoints("best"))[1].eval_return)
            if (score := metrics["eval/return"]) > record:
                folder.save("best", self.parts(), dataclasses.replace(progress, eval_return=score))
        progress.eval_seconds += time.monotonic() - started
        self.ticked += time.monotonic() - started  # The rate of training leaves it out.
        return [episode["return"] for episode in episodes]

    def evaluate_if_due(self) -> None:
        is_due = self.passed(self.flags.eval_every_steps, self.progress.step) and self.spent() < 1
        if is_due and self.flags.eval_episodes:
            self.evaluate()

    def first_carry(self) -> tuple[Any, ...]:  # for `Program.advance`
        state, no_episodes = self.env.reset(), np.full(100, np.nan, "float32")
        return self.fields, self.replay, state, dict.fromkeys(state.last.report, no_episodes)

    def spend_budget(self) -> None:  # Each call is sent off before the last one's results are read.
        carry, pending, started = self.first_carry(), cast(Any, None), time.monotonic()
        advance = jax.jit(self.program.advance, donate_argnums=1)
        compiled = advance.lower(*carry, np.zeros(LONGEST_CALL, "float32"), 0).compile()
        self.ticked = time.monotonic()
        self.progress.compile_seconds += self.ticked - started
        self.start = self.ticked - self.launch  # Schedules begin now, however long that took.
        while (shares := self.plan(ahead=pending[-1] if pending else 0)) or pending:
            earlier, pending, padded = pending, None, np.resize(shares, LONGEST_CALL).astype("f")
            if shares:
                carry, *results = self.env.call(compiled, *carry, padded, len(shares))
                self.replay, pending = carry[1], (carry[0], *results, len(shares))
            if STOP_SIGNALS and self.flags.env_backend == "gymnasium" and shares:
                return  # It has skipped the remaining steps.
            if earlier:
                self.take(*earlier)
            if not pending:
                self.evaluate_if_due()
            if not pending and time.monotonic() >= self.next_save:
                self.save()

    @contextmanager
    def concluding(self) -> Iterator[None]:  # Saves, evaluates, and in any case writes the result.
        status, returns, progress = "failed", list[float](), self.progress
        try:
            with self.bar:
                yield
            if progress.step > self.logged_step:
                self.log()
            if progress.step > self.saved_step or not self.folder.checkpoints():
                self.save()
            self.writing.result()
            returns = self.evaluate() if self.flags.eval_episodes and not STOP_SIGNALS else []
            if returns:  # A signal that came this late has stopped nothing.
                STOP_SIGNALS.clear()
            if (status := "interrupted" if STOP_SIGNALS else "finished") == "interrupted":
                say(f"Saved at step {progress.step:,}. Continue with --resume {self.folder.name}")
        except (RunError, UsageError) as error:
            if error.__context__ and progress.step > self.saved_step:  # The environment failed.
                self.save(after_fault=True)
            raise
        finally:
            self.writer.shutdown()
            memory, now = jax.devices()[0].memory_stats() or {}, time.monotonic() - self.time_zero
            result: Record = dict(status=status, env_steps=progress.step, wall_seconds=now)
            result |= {key: vars(progress)[key] for key in ("compile_seconds", "eval_seconds")}
            result["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            result |= dict(peak_device_bytes=memory.get("peak_bytes_in_use"), eval_returns=returns)
            result["eval_return_mean"] = float(np.mean(returns)) if returns else None
            self.folder.write_json("result.json", result)
            self.logger.close(exit_status(sys.exception()))


def describe_space(part: Any) -> Any:  # for JSON, whose numbers cannot be infinite
    names = filter(re.compile("spaces|dtype|low|high|bounded_.*|n|nvec|start").fullmatch, dir(part))
    fields = {name: getattr(part, name) for name in names}
    return fields if isinstance(part, spaces.Space) else np.array(part, str).tolist()


def try_out(flags: Flags, env: Any) -> None:  # Finds now what would go wrong late in the run.
    draws, is_new = flags.render or flags.capture_video, not (flags.resume or flags.init_from)
    if flags.env_backend == "jax" and ":" in flags.env_id and is_new:
        one: Any = Environment(dataclasses.replace(flags, num_envs=1), 0)  # It is played at random.
        noise, choices = np.random.rand(2100, 1, one.action_size), one.action_choices
        start, actions = one.reset(), 2 * noise - 1 if choices is None else noise * choices // 1
        _, steps = jax.lax.scan(lambda s, act: (s := one.step(s, act), s.last), start, actions)
        seen, ends = np.array(steps.observation), np.flatnonzero(steps.done[:-1])
        stuck = (seen[ends] == seen[ends + 1]).all() and (seen[ends] != start[1].observation).any()
        stuck = (stuck or (len(ends) > 10 and np.diff(ends).max() == 2)) and ends[0] > 0
        require(not stuck, f"Cannot use {flags.env_id}: it does not reset itself. Its {PROTOCOL}.")
    if flags.env_backend == "gymnasium" and env.source.has_copies and is_new:
        with env.blaming("at its first step"):
            for name, space, value in parts(env.observation_space, env.source.reset()[1]):
                value = value.reshape(flags.num_envs, -1).astype(float)
                if isinstance(space, spaces.Box) and (far := abs(value).min(axis=0) > 1e4).any():
                    flags.observation_origin[name] = (far * value[0]).tolist()  # or float32 blurs
            action = env.decode(np.zeros((flags.num_envs, env.action_size), "int8"))
            env.source.make_step(*env.source.envs.step(action))
    differs = flags.eval_env_kwargs or flags.eval_env_backend or flags.env_backend == "gymnasium"
    if flags.eval_episodes and (draws or differs):
        with closing(make_evaluation_env(flags)) as other:
            both = [(e.observation_shape, e.action_size, e.action_choices) for e in (env, other)]
            require(str(both[0]) == str(both[1]), f"Evaluation has {other}, but training {env}.")
            if draws:
                (screen := Screen(flags, other, None)).close()
                screen.show(other.reset())


def train(flags: Flags, launch_time: float, home: str) -> None:
    words = [flags.env_id, flags.exp_name, str(flags.seed), time.strftime("%Y%m%d-%H%M%S")]
    name = re.sub("[/:]", "-", "__".join([*words, os.urandom(3).hex()]))
    folder = RunFolder(flags.resume or flags.run_dir or f"runs/{name}", home)
    with closing(folder), closing(Environment(flags, folder.fresh_seed(flags))) as env:
        try_out(flags, env)
        if not STOP_SIGNALS:
            with (run := Training(Program(flags, env), flags, folder, launch_time)).concluding():
                if run.spent() < 1:
                    return run.spend_budget()
                warn("The budget is already spent. Raise --total-timesteps or --time-budget.")


def watch(flags: Flags, folder: Path) -> None:
    video = folder / "videos" / f"watch_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}.mp4"
    with closing(make_evaluation_env(flags)) as env:
        (agent, progress), backend = load_agent(folder, flags, env), env.flags.env_backend
    film = f", video in {video}" if flags.capture_video else ""
    say(f"{ALGORITHM} on {env.flags.env_id} ({backend}): {env}{film}")
    if episodes := evaluate(flags, agent, video):
        metrics = announce_evaluation(episodes, progress.step, set())
        scores = [episode["return"] for episode in episodes]
        result = dict(eval_return_mean=metrics["eval/return"], eval_returns=scores, **metrics)
        say(json.dumps({"step": progress.step, "env_backend": backend} | result))


# ---- Signals and main ----------------------------------------------------------------------------
def end_processes(processes: Iterable[Any]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
        if not isinstance(process, psutil.Process):
            process.join()


def catch_signals(stack: ExitStack) -> None:  # The first saves and stops. A second ends it at once.
    def listen() -> None:  # on a thread of its own, since the main one may be stuck in a simulator
        first = math.inf
        while number := int.from_bytes(os.read(reader, 1)):
            # `timeout` delivers one signal twice within a moment, and a closed terminal too.
            if number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() > first + 0.05:
                end_processes(multiprocessing.active_children())
                os._exit(128 + number)
            first = min(first, time.monotonic()) if number in SIGNALS else first
        os.close(reader)

    STOP_SIGNALS.clear()
    warn.cache_clear()
    # A process that an environment forks must end at its SIGTERM, and not pass that on to us.
    os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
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
    if error:  # A run that is too large for the memory is a mistake in the call.
        return 2 if isinstance(error, UsageError | MemoryError) or "of memory" in str(error) else 1
    return 128 + STOP_SIGNALS[0] if STOP_SIGNALS else 0


def main(arguments: Sequence[str], launch_time: float | None = None, work: Any = train) -> int:
    # Both are harmless here: envpool's float64 bounds, and the fork that at once becomes ffmpeg.
    warnings.filterwarnings("ignore", r".*precision lowered by casting|os\.fork\(\) was called")
    with ExitStack() as stack:
        catch_signals(stack)
        others = set(multiprocessing.active_children())  # A start that fails can leave workers.
        stack.callback(lambda: end_processes(set(multiprocessing.active_children()) - others))
        try:
            home, flags = os.getcwd(), resolve_flags(arguments)  # An environment may change folder.
            if flags.env_backend == "jax" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
                # Programs that call envpool hold a pointer, and would never be found again.
                cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jitrl/jax")
                jax.config.update("jax_compilation_cache_dir", str(cache))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
            if flags.print_config:
                say(json.dumps(dataclasses.asdict(flags) | {"print_config": False}, indent=2))
            elif flags.watch:
                watch(flags, Path(home, flags.watch))
            else:
                work(flags, launch_time or time.monotonic(), home)
            return exit_status()
        except (UsageError, RunError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
            failure = f"failed: {error}\nEarlier checkpoints are whole, for --resume."
            say(f"error: {error}" if exit_status(error) == 2 else failure, sys.stderr)
            return exit_status(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
