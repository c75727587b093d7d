"""SAC: Soft Actor-Critic with a learned temperature.

Haarnoja et al., 2018 (arXiv 1812.05905), whose equation numbers are used below. Departures from it:
- Targets sum n rewards (D4PG, arXiv 1804.08617), and the actor lags the critics (TD3, 1802.09477).
- Observations and the critics' layers are normalised, and weights decay (Simba, 2410.09754).
- Rewards are scaled by the returns seen so far, and learning rates anneal (SimbaV2, 2502.15280).
- Exploration noise is held for a random number of steps (ez-greedy, 2006.01782; FlashSAC).
- DeepMind Control, where no episode ends in a fall, has one critic and not two (Simba). Its target
  entropy falls as the budget is spent, and new steps are replayed more than old (2605.10236).
- Steps and updates come in bursts, so that each burst is one call of compiled code.
Tasks with goals or cameras add hindsight replay or DrQ. Each has a section, which you may skip.

    python sac.py --env-id CartpoleSwingup-v1 --time-budget 1m
    python sac.py --env-id WalkerWalk-v1 --time-budget 10m --run-dir runs/walker
    python sac.py --watch runs/walker --capture-video

The algorithm ends at the banner "The contract". You may stop there: the rest is generated.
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
import math
import operator
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from jax import Array

ALGORITHM = "sac"
SUPPORTS = ("cameras", "devices")


@dataclasses.dataclass(frozen=True)
class Settings:
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 16  # steps of each environment between bursts of updates
    updates_per_step: Positive = 0.5  # critic updates for each step of an environment
    batch_size: Count = 128  # transitions in an update
    buffer_size: Count = 1_000_000  # steps that the replay buffer holds
    recency_bias: Count = 1  # how many times as often its newest step is drawn as its oldest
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
    initial_entropy_scale: Number | None = None  # if given, the aim moves from this to that one
    hidden_sizes: tuple[Count, ...] = (128, 128)  # layer widths of the actor, and of each critic
    normalise_observations: bool = True  # by their running mean and deviation
    reward_clip: Positive | None = None  # train on rewards within plus or minus this
    normalise_returns: bool = True  # scale rewards so that values lie within plus or minus 5
    noise_hold: Count = 64  # the most steps for which one draw of exploration noise is kept
    num_critics: Count = 2  # the least of their values counts
    weight_decay: NonNegative = 0.1  # as in AdamW
    her_goals: Whole = 0  # relabelled goals for each real one; 4 where a task has goals
    image_shift: Whole = 4  # pixels by which an image may be moved before it is learned from

    def check(self) -> None:
        require_at_most(self, num_steps=10**5, batch_size=2**17, n_step=1000, hidden_sizes=8192)
        require_at_most(self, updates_per_step=1000, policy_frequency=16, num_critics=20)
        require_at_most(self, image_shift=64, recency_bias=10**9)
        rows = max(math.ceil(self.learning_starts / self.num_envs), self.num_steps + self.n_step)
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
        """The settings without which trained weights would mean something else."""
        return ["hidden_sizes", "normalise_observations", "normalise_returns", "num_critics"]


# ==== Vocabulary: what an algorithm is handed. It is generated, like the runtime ==================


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
    """Encoded observations and (batch, actions) -> independent Q-values, (critics, batch)."""

    settings: Settings

    @nn.compact
    def __call__(self, seen: Senses, action: Array) -> Array:
        # With no bias, the normalisation would leave only the input's direction, and not its size.
        layer = partial(nn.Dense, kernel_init=scaled(1.0), bias_init=nn.initializers.normal(0.5))
        values = []
        for _ in range(self.settings.num_critics):
            features = jnp.concatenate([seen.vector, *seen.images, action], axis=-1)
            for size in self.settings.hidden_sizes:
                features = nn.relu(nn.RMSNorm(use_scale=False)(layer(size)(features)))
            values.append(nn.Dense(1, kernel_init=scaled(0.1))(features)[:, 0])
        return jnp.stack(values)


class RewardScale(NamedTuple):
    """Statistics of the discounted return, from an episode's start up to each step."""

    moments: Moments
    largest: Array

    def update(self, env: Simulator, returns: Array, valid: Array) -> RewardScale:
        largest = jnp.maximum(self.largest, env.max_over_devices(abs(returns).max()))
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

    observation: Any  # its newest frame
    reward: Array
    terminated: Array
    valid: Array  # False for an episode's first observation, which no action led to
    action: Array
    age: Array | None = None  # steps since that first one, where hindsight needs them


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
    """From 0 up to `count`, with chances that grow geometrically to `bias` times the first."""
    if bias == 1:
        return jax.random.randint(key, (size,), 0, count)
    share = jnp.log1p((bias - 1) * jax.random.uniform(key, (size,))) / math.log(bias)
    return jnp.minimum((share * count).astype(int), count - 1)


class Replay(NamedTuple):
    """A ring of rows, (capacity, envs, ...), in the order of time."""

    rows: Row
    position: Array  # where the next row goes
    filled: Array

    @property
    def capacity(self) -> int:
        return len(self.rows.valid)

    def add(self, new: Row) -> Replay:
        count = len(new.valid)
        places = (self.position + jnp.arange(count)) % self.capacity
        rows = jax.tree.map(lambda ring, part: ring.at[places].set(part), self.rows, new)
        filled = jnp.minimum(self.filled + count, self.capacity)
        return Replay(rows, (self.position + count) % self.capacity, filled)

    def draw(self, settings: Settings, frames: int, size: int, key: Array) -> Windows:
        """Rows are left out while their windows are not complete, or once they lack a frame."""
        choices = (self.filled - settings.n_step - (frames - 1)) * settings.num_envs
        indices = draw_indices(choices, settings.recency_bias, size, key)
        starts, envs = jnp.divmod(indices, settings.num_envs)
        first = self.position - self.filled + (frames - 1) + starts
        places = (first + jnp.arange(1 + settings.n_step)[:, None]) % self.capacity
        following = (places[1:], envs)
        return Windows(places, envs, self.rows.reward[following], self.rows.terminated[following])

    def observations(self, places: Array, envs: Array, frames: int = 1) -> Any:
        """Each with its earlier frames, which go back no further than its episode."""
        stack = [places]
        for _ in range(frames - 1):
            stack.insert(0, (stack[0] - self.rows.valid[stack[0], envs]) % self.capacity)
        return jax.tree.map(
            lambda ring: jnp.concatenate([ring[each, envs] for each in stack], axis=-1),
            self.rows.observation,
        )

    def transitions(self, windows: Windows, gamma: float, frames: int) -> Batch:
        """Of up to n steps: a window is cut short where its episode ends."""
        places, envs, reward, terminated = windows
        has_ended = jnp.cumsum(terminated, axis=0) > terminated  # before this step
        in_episode = (jnp.cumsum(~self.rows.valid[places[1:], envs], axis=0) == 0) & ~has_ended
        length = in_episode.sum(axis=0)
        discounted = gamma ** jnp.arange(len(reward))[:, None] * reward
        return Batch(
            observation=self.observations(places[0], envs, frames),
            action=self.rows.action[places[0], envs],
            reward=jnp.sum(discounted, axis=0, where=in_episode),
            discount=jnp.where(jnp.any(terminated & in_episode, axis=0), 0, gamma**length),
            next_observation=self.observations((places[0] + length) % self.capacity, envs, frames),
            valid=length > 0,
        )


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
    ends_at_goal: Array | None = None  # votes for that less those against, for hindsight


def td_target(batch: Batch, next_q: Array, next_log_probability: Array, alpha: Array) -> Array:
    """y = r + gamma^n (min Q'(s', a') - alpha log pi(a'|s')). next_q: (critics, batch)."""
    return batch.reward + batch.discount * (next_q.min(axis=0) - alpha * next_log_probability)


def critic_loss(q: Array, target: Array, valid: Array) -> Array:
    """Equation 5, summed over the critics. q: (critics, batch)."""
    return 0.5 * masked_mean(jnp.sum((q - target) ** 2, axis=0), valid)


def actor_loss(q: Array, log_probability: Array, alpha: Array, valid: Array) -> Array:
    """Equation 9, at actions drawn from the policy. q: (critics, batch)."""
    return masked_mean(alpha * log_probability - q.min(axis=0), valid)


def temperature_loss(log_temperature: Array, entropy: Array, target: Array | float) -> Array:
    """Equation 18, in log alpha: the temperature rises while the entropy is below its target."""
    return log_temperature * (entropy - target)


def target_entropy(settings: Settings, env: Spaces, spent: Array) -> Array | float:
    """Given the share of the budget spent."""
    first, final = settings.initial_entropy_scale, settings.target_entropy_scale
    scale = final if first is None else first + spent * (final - first)
    return -scale * env.action_size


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
    actor_key, critic_key = jax.random.split(key)
    vector, images = env.split(env.zeros((1,)))
    encodings, encoders = Encoders().init_with_output(jax.random.fold_in(key, 1), images)
    features = Senses(vector, encodings)
    action = jnp.zeros((1, env.action_size))
    critics = dict(TwinCritics(settings).init(critic_key, features, action))
    critics["encoders"] = encoders  # They learn with the critics, and have a target as those do.
    reward_scale = RewardScale(Moments.empty(()), largest=jnp.zeros(()))
    return Agent(
        actor=Actor(settings, env.action_size).init(actor_key, seen_by_actor(env, features)),
        critics=critics,
        target_critics=critics,
        log_temperature=jnp.float32(math.log(settings.alpha)),
        observation_moments=Moments.empty(vector.shape[1:]),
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
        age=jnp.zeros(shape) if settings.her_goals else None,
    )
    return Replay(rows, position=jnp.int32(0), filled=jnp.int32(0))


def init_learner(settings: Settings, env: Spaces, agent: Agent, key: Array) -> Learner:
    require(env.has_goals or not settings.her_goals, NO_GOALS)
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
        ends_at_goal=jnp.float32(0) if settings.her_goals else None,
    )


def normalise(settings: Settings, env: Spaces, agent: Agent, observation: Any) -> Senses:
    vector, images = env.split(observation)
    if settings.normalise_observations:
        vector = agent.observation_moments.standardise(vector)
    return Senses(vector, images)


def seen_by_actor(env: Spaces, features: Senses) -> Array:
    visible = [features.images[index] for index in env.actor_images]
    return jnp.concatenate([features.vector[..., env.actor_inputs], *visible], axis=-1)


def policy(settings: Settings, env: Spaces, weights: Weights, features: Senses) -> Any:
    return Actor(settings, env.action_size).apply(weights, seen_by_actor(env, features))


def q_values(settings: Settings, weights: Weights, features: Senses, action: Array) -> Any:
    return TwinCritics(settings).apply(weights, features, action)


def act(settings: Settings, env: Spaces, agent: Agent, observation: Any, key: Any = None) -> Any:
    """For evaluation: the action at the mean, or with a key a sampled one."""
    features = encode(agent.critics, normalise(settings, env, agent, observation))
    actions = policy(settings, env, agent.actor, features)
    if key is None:
        return jnp.tanh(actions.mean)
    return actions.sample(jax.random.normal(key, actions.mean.shape))[0]


def is_warm(settings: Settings, env: Spaces, replay: Replay) -> Array:
    has_a_window = replay.filled >= settings.n_step + env.frames
    steps = replay.filled * settings.num_envs * env.devices
    return has_a_window & (steps >= settings.learning_starts)


def draw_noise(settings: Settings, env: Spaces, key: Array) -> Noise:
    """A fresh draw for each step of a burst. One in k is to be held for k steps or more."""
    shape = (settings.num_steps, settings.num_envs)
    steps = jnp.floor(jax.random.pareto(jax.random.fold_in(key, 1), 1.0, shape))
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
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, key: Array
) -> tuple[Learner, EnvState, TimeStep]:
    """Take a burst of steps into the replay buffer and the statistics."""
    agent = learner.agent
    has_policy = learner.has_policy | is_warm(settings, env, learner.replay)

    def step(carry: tuple[EnvState, Any], fresh: Noise) -> tuple[Any, tuple[Row, TimeStep]]:
        state, noise = carry
        last, noise = state.last, noise.advance(fresh)
        features = encode(agent.critics, normalise(settings, env, agent, last.observation))
        action, _ = policy(settings, env, agent.actor, features).sample(noise.value)
        uniform = jax.lax.erf(noise.value / math.sqrt(2))  # from -1 to 1
        action = jnp.where(has_policy, action, uniform)
        reward = clip_reward(settings, last.reward)
        age = last.report["length"] if settings.her_goals else None
        row = Row(last.observation, reward, last.terminated, last.valid, action, age)
        state = env.step(state, action)
        return (state, noise), (row, state.last)

    fresh = draw_noise(settings, env, key)
    (state, noise), (rows, steps) = jax.lax.scan(step, (state, learner.noise), fresh)
    replay = learner.replay.add(rows._replace(observation=env.newest_frame(rows.observation)))
    learner = learner._replace(replay=replay, has_policy=has_policy, noise=noise)
    learner = update_statistics(settings, env, learner, rows, steps.valid)
    if settings.her_goals:
        learner = prepare_hindsight(env, learner, rows.observation, steps)
    return learner, state, steps


def sample(settings: Settings, env: Simulator, learner: Learner, size: int, key: Array) -> Batch:
    """Transitions from the replay buffer, as the networks are to see them."""
    windows = learner.replay.draw(settings, env.frames, size, key)
    goal_key, *shift_keys = jax.random.split(jax.random.fold_in(key, 1), 3)
    if settings.her_goals:
        batch = in_hindsight(settings, env, learner, windows, goal_key)
    else:
        batch = learner.replay.transitions(windows, settings.gamma, env.frames)

    def prepare(observation: Any, key: Array) -> Senses:
        vector, images = normalise(settings, env, learner.agent, observation)
        return Senses(vector, shift_at_random(images, settings.image_shift, key))

    scale = learner.agent.reward_scale
    return batch._replace(
        reward=scale.apply(batch.reward) if scale else batch.reward,
        observation=prepare(batch.observation, shift_keys[0]),
        next_observation=prepare(batch.next_observation, shift_keys[1]),
    )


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
        return critic_loss(q, target, batch.valid), masked_mean(q.mean(axis=0), batch.valid)

    own = jax.value_and_grad(loss, has_aux=True)(agent.critics)
    (value, mean_q), gradients = env.mean_over_devices(own, batch.valid.sum())
    optimiser, decay = learner.critic_optimiser, settings.weight_decay
    critics, optimiser = descend(agent.critics, gradients, optimiser, rate, decay)
    targets = optax.incremental_update(critics, agent.target_critics, settings.tau)
    agent = agent._replace(critics=critics, target_critics=targets)
    metrics = {"loss/critic": value, "loss/mean_q": mean_q}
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

    own = jax.value_and_grad(loss, has_aux=True)(agent.actor)
    (value, entropy), gradients = env.mean_over_devices(own, batch.valid.sum())
    optimiser, decay = learner.actor_optimiser, settings.weight_decay
    actor, optimiser = descend(agent.actor, gradients, optimiser, rate, decay)
    learner = learner._replace(agent=agent._replace(actor=actor), actor_optimiser=optimiser)
    return learner, {"loss/actor": value, "loss/entropy": entropy}


def update_temperature(
    settings: Settings, rate: Array, learner: Learner, entropy: Array, target: Array | float
) -> tuple[Learner, Metrics]:
    log_temperature, optimiser = learner.agent.log_temperature, learner.temperature_optimiser
    loss = jax.value_and_grad(temperature_loss)
    value, gradient = loss(log_temperature, entropy, target)
    if settings.autotune:
        log_temperature, optimiser = descend(log_temperature, gradient, optimiser, rate)
    agent = learner.agent._replace(log_temperature=log_temperature)
    metrics = {"loss/temperature": value, "train/temperature": jnp.exp(log_temperature)}
    return learner._replace(agent=agent, temperature_optimiser=optimiser), metrics


def update(
    settings: Settings, env: Simulator, learner: Learner, spent: Array
) -> tuple[Learner, Metrics]:
    """One round: --policy-frequency critic updates, then one of the actor and the temperature."""
    key, batch_key, noise_key = jax.random.split(learner.key, 3)
    delay, (policy_lr, q_lr) = settings.policy_frequency, learning_rates(settings, spent)
    size = settings.batch_size // env.devices
    samples = sample(settings, env, learner, delay * size, batch_key)
    noises = jax.random.normal(noise_key, (delay + 1, size, env.action_size))

    for index in range(delay):
        batch = jax.tree.map(operator.itemgetter(slice(index, None, delay)), samples)
        learner, metrics = update_critics(settings, env, q_lr, learner, batch, noises[index])
    learner, actor_metrics = update_actor(settings, env, policy_lr, learner, batch, noises[-1])
    entropy = actor_metrics["loss/entropy"]
    target = target_entropy(settings, env, spent)
    learner, temperature_metrics = update_temperature(settings, q_lr, learner, entropy, target)
    rates = {"train/policy_lr": policy_lr, "train/q_lr": q_lr}
    return learner._replace(key=key), metrics | actor_metrics | temperature_metrics | rates


def iterate(
    settings: Settings, env: Simulator, learner: Learner, state: EnvState, spent: Array
) -> tuple[Learner, EnvState, TimeStep, Metrics]:
    """One iteration, compiled as a whole. `spent` goes from 0 to 1 over the training."""
    key, action_key = jax.random.split(learner.key)
    earned = is_warm(settings, env, learner.replay) * settings.updates_per_step
    learner, state, steps = collect(settings, env, learner._replace(key=key), state, action_key)
    taken = steps.reward.size * env.devices
    owed = learner.updates_owed + earned * taken
    rounds = math.ceil(settings.updates_per_step * taken / settings.policy_frequency)
    is_due = owed >= rounds * settings.policy_frequency  # A burst is whole, or is left out.
    learner, metrics = repeat_if(
        is_due, rounds, partial(update, settings, env, spent=spent), learner
    )
    learner = learner._replace(updates_owed=owed - is_due * rounds * settings.policy_frequency)
    metrics["train/updates"] = optax.tree.get(learner.critic_optimiser, "count")
    return learner, state, steps, metrics | {"updated": is_due}


# ---- Hindsight Experience Replay (Andrychowicz et al., 2017, arXiv 1707.01495) -------------------
NO_GOALS = (
    "--her-goals needs a Dict with achieved_goal and desired_goal, a compute_reward, and no "
    "--action-repeat. Give the task those, or give --her-goals 0."
)


def goals_in(env: Spaces, observation: Any) -> tuple[Array, Array]:
    """The one that is achieved, and the one that is desired."""
    vector = env.split(observation).vector
    return vector[..., env.layout["achieved_goal"]], vector[..., env.layout["desired_goal"]]


def with_goal(env: Spaces, observation: Any, goal: Array) -> Senses:
    """The same observations, had this goal been desired in each of their frames."""
    vector, images = env.split(observation)
    frames = vector.reshape(*goal.shape[:-1], env.frames, -1)
    frames = frames.at[..., env.layout["desired_goal"]].set(goal[..., None, :])
    return Senses(frames.reshape(vector.shape), images)


def steps_left(replay: Replay, places: Array, envs: Array) -> Array:
    """How many later rows of each one's episode are stored, found by bisection."""
    ages = jnp.asarray(replay.rows.age)
    stored = (replay.position - 1 - places) % replay.capacity

    def refine(bit: int, found: Array) -> Array:
        ahead = found + (1 << (bits - 1 - bit))
        later_age = ages[(places + ahead) % replay.capacity, envs]
        is_same_episode = (ahead <= stored) & (later_age == ages[places, envs] + ahead)
        return jnp.where(is_same_episode, ahead, found)

    bits = replay.capacity.bit_length()
    return jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(places))


def in_hindsight(
    settings: Settings, env: Simulator, learner: Learner, windows: Windows, key: Array
) -> Batch:
    """The strategy "future": most windows get a goal that their episode achieved later on."""
    replay, places, envs = learner.replay, windows.places, windows.envs
    future_key, choice_key = jax.random.split(key)
    ahead = jax.random.randint(future_key, envs.shape, 1, steps_left(replay, places[0], envs) + 1)
    goal, _ = goals_in(env, replay.observations((places[0] + ahead) % replay.capacity, envs))
    achieved, desired = goals_in(env, replay.observations(places, envs))

    reward, is_reached = env.judge(achieved[1:], jnp.broadcast_to(goal, achieved[1:].shape))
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

    real = replay.transitions(windows, settings.gamma, env.frames)
    real = real._replace(
        observation=env.split(real.observation), next_observation=env.split(real.next_observation)
    )
    share = settings.her_goals / (settings.her_goals + 1)
    return select(jax.random.bernoulli(choice_key, share, envs.shape), batch, real)


def prepare_hindsight(env: Simulator, learner: Learner, seen: Any, steps: TimeStep) -> Learner:
    """Learn whether a goal ends an episode, and make the statistics ready for other goals."""
    achieved, _ = goals_in(env, steps.observation)
    _, is_reached = env.judge(achieved, goals_in(env, seen)[1])
    votes = jnp.sum(jnp.where(steps.terminated, 1.0, -1.0), where=is_reached & steps.valid)

    agent, scale = learner.agent, learner.agent.reward_scale
    vectors = with_goal(env, seen, achieved).vector
    agent = agent._replace(
        observation_moments=agent.observation_moments.update(vectors, steps.valid)
    )
    if scale:  # The real rewards may all have been 0 so far.
        prize = env.max_over_devices(abs(env.judge(achieved[0], achieved[0])[0]).max())
        agent = agent._replace(
            reward_scale=scale._replace(largest=jnp.maximum(scale.largest, 5 * prize))
        )
    ends_at_goal = learner.ends_at_goal + env.mean_over_devices(votes)
    return learner._replace(agent=agent, ends_at_goal=ends_at_goal)


# ---- DrQ (Kostrikov et al., 2020, arXiv 2004.13649), with an encoder that a CPU can afford -------
class Encoders(nn.Module):
    """Each camera's (batch, height, width, channels) of uint8 -> its own (batch, 50)."""

    @nn.compact
    def __call__(self, images: tuple[Array, ...]) -> tuple[Array, ...]:
        encodings = []
        for features in images:
            features = tiles(features, size=4) / 255.0 - 0.5
            features = nn.relu(nn.Dense(16, kernel_init=scaled(2**0.5))(features))
            for stride in (2, 1):
                features = patches(features, size=3, stride=stride)
                features = nn.relu(nn.Dense(32, kernel_init=scaled(2**0.5))(features))
            features = nn.Dense(50, kernel_init=scaled(1.0))(features.reshape(len(features), -1))
            encodings.append(jnp.tanh(nn.LayerNorm()(features)))
        return tuple(encodings)


def encode(critics: Weights, senses: Senses) -> Senses:
    """With features in place of the images. Only the critics' loss trains the encoders."""
    encodings: Any = Encoders().apply(critics["encoders"], senses.images)
    return Senses(senses.vector, encodings)


def shift_at_random(images: tuple[Array, ...], most: int, key: Array) -> tuple[Array, ...]:
    """Each image moves by up to `most` pixels each way, and its edge fills the gap."""

    def shift(image: Array, key: Array) -> Array:
        down, right = jax.random.randint(key, (2,), -most, most + 1)
        image = image.take(jnp.arange(image.shape[0]) + down, axis=0, mode="clip")
        return image.take(jnp.arange(image.shape[1]) + right, axis=1, mode="clip")

    return tuple(
        jax.vmap(shift)(batch, jax.random.split(jax.random.fold_in(key, camera), len(batch)))
        for camera, batch in enumerate(images)
    )


def tiles(images: Array, size: int) -> Array:
    """Patches that do not overlap, which can be cut in half the time."""
    batch, height, width, _ = images.shape
    rows, columns = height // size, width // size
    covered = images[:, : rows * size, : columns * size]
    squares = covered.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
    return squares.reshape(batch, rows, columns, -1)


def patches(images: Array, size: int, stride: int) -> Array:
    """A Dense layer on these is a convolution. Inside a loop, XLA's own crawls on a CPU."""
    height, width = (length - size + 1 for length in images.shape[1:3])
    rows = jnp.stack([images[:, y : y + height : stride] for y in range(size)], axis=3)
    squares = jnp.stack([rows[:, :, x : x + width : stride] for x in range(size)], axis=4)
    return squares.reshape(*squares.shape[:3], -1)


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


def free_memory(gpus: int) -> int:
    """Bytes that are free on so many GPUs, or else on the machine or in its container."""
    if stats := jax.devices()[0].memory_stats():
        return gpus * (stats["bytes_limit"] - stats["bytes_in_use"])
    free = psutil.virtual_memory().available
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, cap - psutil.Process().memory_info().vms)
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require_room(settings: Settings, env: Spaces, frame: Any, capacity: int) -> None:
    require(
        capacity >= settings.n_step + env.frames,
        "--buffer-size is too small to hold --frame-stack and --n-step steps of each environment.",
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
# device, or "goals" or "images" where it has those, or "coarse" where a second has at most 20
# steps. Later presets beat earlier ones, and flags beat them all.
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
    "BipedalWalker-v3": dict(
        total_timesteps=650_000,
        updates_per_step=0.125,
        hidden_sizes=(64, 64),
        gamma=0.98,
        reward_clip=1.0,  # A fall costs 100. Felt in full, that teaches a walker to kneel.
        eval_episodes=100,
        eval_num_envs=50,
    ),
    "goals": dict(
        her_goals=4,
        gamma=0.95,
        noise_hold=4,
        learning_rate=1e-3,
        updates_per_step=0.75,
        batch_size=256,
    ),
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
        updates_per_step=1.5,  # Pictures are dear to draw, so each is learned from more often.
        batch_size=64,
        recency_bias=1,
        gamma=0.97,
        noise_hold=4,
        weight_decay=0.1,
        initial_entropy_scale=None,
        target_entropy_scale=0.5,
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
LEGACY: dict[str, Any] = dict(normalise_returns=False, noise_hold=1, weight_decay=0.0, her_goals=0)

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "envpool>=1.2.5", "flax>=0.12.8", "gymnasium>=1.3", "imageio[ffmpeg]", "jax>=0.10.2",
#     "numpy>=2", "optax>=0.2.9", "psutil", "pygame-ce", "tensorboardX", "tqdm", "wandb>=0.32",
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
# Optional:
#   SUPPORTS     which of these the file can do. A run that needs another is refused.
#                "masks": act takes `action_mask` by keyword, and iterate heeds TimeStep's.
#                "cameras": an observation may be Senses, which env.split gives for any.
#                "devices": the learner has a `key`, and all that changes the agent goes through
#                env.mean_over_devices or Moments.update. Settings may have splits_over(devices),
#                to refuse a number, and useful_cores(), for how many a CPU uses unasked.
#   init_memory(settings, env, size) -> memory: a pytree, for so many episodes at their start.
#   act_with_memory(settings, env, agent, memory, observations, key=None) -> actions, memory:
#                in place of act. The runtime passes the memory on, and resets it.
#   Settings.relabels_goals    if true, env.judge is checked against every real reward.
# All these functions are compiled, so they are pure, and iterate keeps the learner's shapes.
# To refuse a setting or a task, they and check() call require(condition, sentence).
#
# Runtime: the same text in every algorithm file, and no part of the algorithm. You may stop here.
# `jitrl bundle` generates it and the vocabulary from jitrl's benchmark/runtime/. Edit them there.
# Checksums: 0ce66045b8ba 20bf0e435d11 4a6c621e8a5f
# ==================================================================================================

NAMES_ABOVE = dict(globals())  # so that a name which both halves define is noticed

import argparse
import ast
import collections.abc
import contextlib
import copy
import ctypes
import dataclasses
import decimal
import difflib
import fcntl
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import json
import math
import multiprocessing
import multiprocessing.resource_tracker
import netrc
import operator
import os
import pkgutil
import platform
import queue
import random as python_random
import re
import resource
import shlex
import signal
import struct
import sys
import threading
import time
import traceback
import types
import typing
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import (
    Annotated,
    Any,
    BinaryIO,
    ClassVar,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    TextIO,
)

import gymnasium
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import psutil
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tqdm import tqdm

# ---- errors.py -----------------------------------------------------------------------------------
# What ends a command with a sentence, and with which exit status.


class UsageError(Exception):
    """A mistake in the call, shown as one sentence: exit status 2."""


class RunError(Exception):
    """Work that cannot go on: exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_most(settings: object, **limits: float) -> None:
    """Refuse a setting that is above its limit, or that has a value above it among several."""
    for name, limit in limits.items():
        value = getattr(settings, name)
        values = value if isinstance(value, tuple | list) else [value]
        require(len(values) <= 16, f"{as_flag(name)} takes at most 16 values.")
        require(
            max(filter(None, values), default=0) <= limit, f"{as_flag(name)} is at most {limit:,}."
        )


def nearest_names(name: str, known: Iterable[str]) -> str:
    """The three that are most like a misspelt one, whatever its case."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0)
    return ", ".join(spellings[match] for match in matches)


# ---- exchange.py ---------------------------------------------------------------------------------
# What the devices of one run tell each other. On a single device, none of it does anything.

DEVICE_AXIS = "devices"


def is_on_several_devices() -> bool:
    """Whether the code that is being traced is one device's share of a run."""
    return DEVICE_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def own_key(key: Array) -> Array:
    """One for each device, from a key that they share."""
    return jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))


def from_all_devices(tree: Any) -> Any:
    """With a leading axis of devices. On a CPU each exchange is dear, so all goes in one."""
    flat, restore = jax.flatten_util.ravel_pytree(tree)
    return jax.vmap(restore)(jax.lax.all_gather(flat, DEVICE_AXIS))


def mean_over_devices(tree: Any, weight: Any = 1.0) -> Any:
    """Of means, each of which was taken over `weight` values."""
    if not is_on_several_devices():
        return tree
    flat, restore = jax.flatten_util.ravel_pytree(tree)
    totals = jax.lax.psum(weight * jnp.append(flat, 1.0), DEVICE_AXIS)
    return restore(totals[:-1] / jnp.where(totals[-1] > 0, totals[-1], 1))


def max_over_devices(value: Array) -> Array:
    return jax.lax.pmax(value, DEVICE_AXIS) if is_on_several_devices() else value


# ---- streams.py ----------------------------------------------------------------------------------
# The arithmetic of running statistics and totals, which must stay right in float32.

RESOLUTION = 2e-6  # of a value's size: 17 to 34 times the gap between two float32s
SMALL_SHARE = 1e-3  # of a stream, below which rounding could swallow what a batch changes
STATISTICS = ("mean", "variance", "samples")


def add_with_remainder(total: Array, remainder: Array, amount: Array) -> tuple[Array, Array]:
    """The new total, and what has been rounded off it so far (Kahan, 1965)."""
    owed = amount + remainder
    new_total = total + owed
    return new_total, owed - (new_total - total)


def empty_moments(shape: tuple[int, ...]) -> dict[str, Any]:
    """The fields of `Moments` before the first value."""
    zeros = {"mean": jnp.zeros(shape), "variance": jnp.zeros(shape), "samples": jnp.zeros(())}
    return zeros | {
        "variance": jnp.ones(shape),
        "rounded_off": zeros,
        "resolution": jnp.float32(RESOLUTION),
    }


def steady_deviation(moments: Any) -> Array:
    """What to divide a value by, so that a change in its last digits stays a small change.

    A value that has never varied has taught a network nothing, and comes out as 0 whatever it is.
    Runs of the first two releases have a resolution of 0, which leaves their deviation as it was.
    """
    if moments.resolution is None:
        return moments.deviation
    variance = jnp.maximum(moments.variance, (moments.resolution * moments.mean) ** 2)
    is_constant = (moments.variance == 0) & (moments.resolution > 0)
    return jnp.sqrt(jnp.where(is_constant, 1e36, variance) + 1e-36)


def summarise(values: Array, counts: Array, variances: Array | None = None) -> tuple[Array, ...]:
    """The count, mean and variance of values, or of groups with these means and variances."""
    count = counts.sum()
    weights = counts / jnp.maximum(count, 1)
    average = partial(jnp.tensordot, weights, axes=counts.ndim, precision="highest")
    first = values[(0,) * counts.ndim]  # Measured from this, a constant has no rounding error.
    mean = first + average(values - first)
    squares = (values - mean) ** 2
    return count, mean, average(squares if variances is None else squares + variances)


def merge_batch(moments: Any, values: Array, valid: Array) -> Any:
    """`Moments` with the valid ones of these values counted in, as in Chan et al., 1979."""
    count, batch_mean, batch_variance = summarise(values, valid)
    if is_on_several_devices():
        counts, means, variances = from_all_devices((count, batch_mean, batch_variance))
        count, batch_mean, batch_variance = summarise(means, counts, variances)

    samples = moments.samples + count
    share = count / jnp.maximum(samples, 1)
    shift = batch_mean - moments.mean
    spread = batch_variance + (1 - share) * shift**2
    merged = moments._replace(
        mean=moments.mean + share * shift,
        variance=(1 - share) * moments.variance + share * spread,
        samples=samples,
    )
    if moments.rounded_off is None:
        return merged

    changes = {
        "mean": share * shift,
        "variance": share * (spread - moments.variance),
        "samples": count,
    }
    is_small = share < SMALL_SHARE
    totals = {}
    rounded_off = {}
    for name in STATISTICS:
        before = getattr(moments, name)
        total, remainder = add_with_remainder(before, moments.rounded_off[name], changes[name])
        totals[name] = jnp.where(is_small, total, getattr(merged, name))
        rounded_off[name] = jnp.where(is_small, remainder, 0)
    return moments._replace(**totals, rounded_off=rounded_off)


# ---- files.py ------------------------------------------------------------------------------------
# Writing a file whole, naming a run, and the folder for caches.

Record = dict[str, Any]  # values by name
FORMAT = 1  # of the run folder and its checkpoints
COMPILATION_CACHE_BYTES = 2**30


@contextlib.contextmanager
def atomic_file(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """The path has its old content or all of the new, always. If durable, after a power cut too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, is_durable: bool = True) -> None:
    with atomic_file(path, is_durable) as file:
        file.write(content)


def read_json(path: Path) -> Record:
    """Empty if the file is missing or is not a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def file_name(text: str) -> str:
    """Safe on any file system, and different for different texts."""
    joined = text.replace(" ", ",")
    safe = re.sub(r"^[.-]|[^\w.,=+-]", "_", joined, flags=re.ASCII)
    if safe == joined and len(safe) <= 100:
        return safe
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{safe[:100]}-{digest[:6]}"


def unique_stamp() -> str:
    return time.strftime("%Y%m%d-%H%M%S__") + os.urandom(3).hex()


def default_run_dir(env_id: str, name: str, seed: int) -> str:
    return f"runs/{file_name(env_id)}__{file_name(name)}__{seed}__{unique_stamp()}"


def cache_folder(purpose: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "jitrl", purpose)


def trim_cache(folder: Path, most_bytes: int) -> None:
    """Remove the files that were used longest ago. JAX's own limit would need a lock, and stops
    the cache for good once a process has been killed between two of its writes."""
    with contextlib.suppress(OSError):  # Another run may be trimming it too.
        entries = [(path.stat(), path) for path in folder.iterdir()]
        entries.sort(key=lambda entry: entry[0].st_atime, reverse=True)
        total = 0
        for status, path in entries:
            total += status.st_size
            if total > most_bytes:
                path.unlink()


# ---- compiling.py --------------------------------------------------------------------------------
# How much work the compiler puts into a program.

EFFORT = "xla_backend_optimization_level"
RUN_ONCE = {EFFORT: 0}  # To optimise such a program would not pay.


def options_for_loops() -> Record:
    """On a CPU, the first level gives code as fast as the default's, a quarter sooner."""
    is_chosen = EFFORT in os.environ.get("XLA_FLAGS", "")
    return {EFFORT: 1} if jax.default_backend() == "cpu" and not is_chosen else {}


# ---- sharing.py ----------------------------------------------------------------------------------
# Settings as they may be shown to others: with no secret, and no path on this machine.

MASK = "***"
PASSWORD_NAME = re.compile(r"secret|passw(or)?d|passphrase|credential|(?<![a-z])(pwd|pin)(?![a-z])")
KEY_NAME = re.compile(r"key$|tokens?$|api_?keys$|auth(?!or$)|cookie|bearer|key_?id$|(?<![a-z])dsn$")
ADDRESS_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
ADDRESS_SECRET = re.compile(r"(?i)([?&][\w-]*(?:key|token|secret|password|sig\w*)=)[^&\s]+")
TEXT_ARGUMENT = re.compile(r"""(\w+)(["']?\s*[=:]\s*)("[^"]*"|'[^']*')""")  # as a wrapper has them
HOME_FOLDER = re.compile(r"""(?<![\w.:/~])(/root|/(home|Users)/[^/\s"']+)(?![\w.-])""")
FOLDERS_FROM_ROOT = re.compile(r"""(?:(?<=file://)|(?<![\w.:/~]))(/[^/\s"']+)+(?=/)""")


def is_secret(name: object, value: Any) -> bool:
    """By its name. A number or a switch under a name like `has_key` is a setting."""
    spelled = str(name).lower().replace("-", "_")
    if value is None or isinstance(value, bool):
        return False
    if PASSWORD_NAME.search(spelled):
        return True
    return bool(KEY_NAME.search(spelled)) and not isinstance(value, int | float)


def mask_argument(match: re.Match) -> str:
    name, sign, value = match.groups()
    return f"{name}{sign}{MASK!r}" if is_secret(name, value) else match[0]


def shareable_text(text: str) -> str:
    text = TEXT_ARGUMENT.sub(mask_argument, text)
    text = ADDRESS_LOGIN.sub(MASK, text)
    text = ADDRESS_SECRET.sub(rf"\1{MASK}", text)
    if HOME_FOLDER.fullmatch(text.rstrip("/")):
        return "~"
    return FOLDERS_FROM_ROOT.sub("...", HOME_FOLDER.sub("/~", text))


def shareable(value: Any) -> Any:
    """The same, with secrets masked and each absolute path cut down to its last name."""
    if isinstance(value, dict):
        return {
            name: MASK if is_secret(name, part) else shareable(part) for name, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [shareable(part) for part in value]
    return shareable_text(value) if isinstance(value, str) else value


# ---- spelling.py ---------------------------------------------------------------------------------
# Single values as people type them. Each reader raises ValueError at anything else.

DEEPEST_NESTING = 32  # of lists and tables
SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
TIME_PART = r"(\d+\.?\d*|\.\d+)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"
MULTIPLES = {"k": 10**3, "m": 10**6, "million": 10**6, "b": 10**9, "g": 10**9}
YES_WORDS = ("true", "yes", "on", "1")
NO_WORDS = ("false", "no", "off", "0")


def parse_seconds(text: str) -> float:
    """From 90, 90s, 10 min, 1h30m or 01:30:00."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(f"(?:{TIME_PART})+", text):
        pieces = re.findall(r"([\d.]+)\s*([a-z])", text)
        return sum(float(number) * SECONDS_IN[unit] for number, unit in pieces)
    if scientific := re.fullmatch(r"([\d.]+e[-+]?\d+)([dhms])", text):
        return float(scientific[1]) * SECONDS_IN[scientific[2]]
    return float(text)


def parse_whole(text: str) -> int:
    """From 2500, 2_500, 2,500, 2.5e3 or 2.5k. 2.500 may mean thousands or a fraction."""
    text = text.strip().lower()
    if re.fullmatch(r"\d{1,3}([,\s']\d{3})+|\d{1,3}(\.\d{3}){2,}", text):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"[-+]?[\d_]+", text):
        return int(text)
    number: decimal.Decimal | float
    if abbreviated := re.fullmatch(r"(\d+(?:\.\d{1,2})?)\s*(k|million|m|b|g)", text):
        number = decimal.Decimal(abbreviated[1]) * MULTIPLES[abbreviated[2]]
    else:
        number = float(text)
    if not float(number).is_integer() or re.fullmatch(r"\d+\.\d{3}", text):
        raise ValueError(f"{text} is no whole number")
    return int(number)


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in YES_WORDS + NO_WORDS:
        raise ValueError(f"{text} is neither true nor false")
    return word in YES_WORDS


def nesting_of(value: Any) -> int:
    """How many lists and tables lie one inside the other."""
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deep") from error
    if not isinstance(value, dict) or nesting_of(value) > DEEPEST_NESTING:
        raise ValueError("it is no object, or is nested too deep")
    json.dumps(value, allow_nan=False)  # A run's files are strict JSON.
    return value


# ---- parsing.py ----------------------------------------------------------------------------------
# A command line as values for the fields of a dataclass, which say by their types what fits.

NO_FLAG = "kept with a run, and never given"  # marks such a field, in its Annotated type
SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence)


class WordReader(NamedTuple):
    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda _: True


def is_positive(number: float) -> bool:
    return 0 < number < math.inf


WORD_READERS = {  # by what a type says of itself
    "a whole number": WordReader(parse_whole),
    "a whole number from 0": WordReader(parse_whole, lambda number: number >= 0),
    "a whole number from 1": WordReader(parse_whole, is_positive),
    "a finite number": WordReader(float, math.isfinite),
    "a number above 0": WordReader(float, is_positive),
    "0 or more": WordReader(float, lambda number: 0 <= number < math.inf),
    "a number from 0 to 1": WordReader(float, lambda number: 0 <= number <= 1),
    "a time like 90s or 1h30m": WordReader(parse_seconds, is_positive),
    "a time like 0, 90s or 1h30m": WordReader(parse_seconds, lambda time: 0 <= time < math.inf),
    'JSON like {"a": 1}, at most 32 deep': WordReader(parse_json_object),
    "true or false": WordReader(parse_switch),
    "text": WordReader(str),
}
PLAIN_MEANINGS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    dict: 'JSON like {"a": 1}, at most 32 deep',
    str: "text",
}


def alternatives_of(hint: Any) -> tuple[Any, ...]:
    """The types of a union, with None first, or else the type alone."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return (hint,)
    return tuple(sorted(typing.get_args(hint), key=lambda each: each is not types.NoneType))


def meaning_of(hint: Any) -> str:
    """What a flag of this type takes, in words."""
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is typing.Annotated:
        said = [each for each in arguments if isinstance(each, str) and each in WORD_READERS]
        return said[0] if said else meaning_of(arguments[0])
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(meaning_of, arguments))
    if origin in SEQUENCE_TYPES:
        is_fixed = origin is tuple and arguments and ... not in arguments
        count = len(arguments) if is_fixed else "any number of"
        return f"{count} values, each {meaning_of(arguments[0] if arguments else str)}"
    return "None" if hint is types.NoneType else PLAIN_MEANINGS.get(origin, "text")


def read_word(hint: Any, word: str) -> Any:
    if hint is types.NoneType:
        hint = typing.Literal[None]
    if typing.get_origin(hint) is typing.Literal:
        spellings = [str(choice) for choice in typing.get_args(hint)]
        return typing.get_args(hint)[spellings.index(word)]
    reader = WORD_READERS[meaning_of(hint)]
    value = reader.parse(word)
    if not reader.accepts(value):
        raise ValueError(f"{word} is out of range")
    return value


def read_words(hint: Any, words: list[str]) -> Any:
    """The value of a flag that is followed by these words. Raises ValueError if there is none."""
    for alternative in alternatives_of(hint):
        origin = typing.get_origin(alternative) or alternative
        with contextlib.suppress(ValueError, OverflowError):
            if origin not in SEQUENCE_TYPES:
                (word,) = words
                return read_word(alternative, word)
            hints = typing.get_args(alternative) or (str, ...)
            if origin is not tuple or ... in hints:
                hints = hints[:1] * len(words)
            pairs = zip(hints, words, strict=True)
            values = [read_words(each, [word]) for each, word in pairs]
            return values if origin is list else tuple(values)
    raise ValueError(f"expected {meaning_of(hint)}, not {' '.join(words)!r:.200}")


@functools.cache
def flag_types(kind: type) -> Record:
    """The type of each field that is a flag."""
    hints = typing.get_type_hints(kind, include_extras=True)
    names = [field.name for field in dataclasses.fields(kind)]
    return {name: hints[name] for name in names if NO_FLAG not in typing.get_args(hints[name])}


def field_comments(kind: type) -> dict[str, str]:
    """The comment beside each field of a dataclass, or the docstring below it."""
    pattern = r'^    (\w+): [^#\n]*(?:# (.*)|\n    """((?s:.*?))""")'
    comments = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for name, beside, below in re.findall(pattern, inspect.getsource(ancestor), re.MULTILINE):
            comments[name] = beside or below
    return comments


class FlagParser(argparse.ArgumentParser):
    """Groups the words of a command line by flag, and knows only those flags that were given."""

    def __init__(self, kind: type, description: str | None = None) -> None:
        """Only with a description does it read the source for its lines of help."""
        super().__init__(
            usage="%(prog)s [--FLAG VALUE...]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Its own takes -1e-3 for a flag.
        comments = field_comments(kind) if description else {}
        defaults = kind()
        for name, hint in flag_types(kind).items():
            default = getattr(defaults, name)
            text = f"{comments.get(name, '')} ({meaning_of(hint)}; default {default!r})"
            self.add_argument(as_flag(name), nargs="*", metavar="X", help=text.replace("%", "%%"))
            if hint is bool:
                self.add_argument(
                    as_flag(f"no_{name}"), dest=name, action="store_const", const=["false"]
                )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@functools.cache
def parser_for(kind: type) -> FlagParser:
    return FlagParser(kind)


def with_dashes(word: str) -> str:
    """--learning_rate is --learning-rate."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def given_flags(kind: type, arguments: Sequence[str], description: str | None = None) -> Record:
    """The values of the fields that a command line names."""
    wants_help = "--help" in arguments or "-h" in arguments
    parser = FlagParser(kind, description or "Flags:") if wants_help else parser_for(kind)
    grouped, unknown = parser.parse_known_args([with_dashes(word) for word in arguments])
    hints = flag_types(kind)
    if unknown:
        nearest = nearest_names(unknown[0], map(as_flag, hints))
        raise UsageError(f"There is no flag {unknown[0]:.200}. Nearest: {nearest}.")
    given = {}
    for name, words in vars(grouped).items():
        is_bare_switch = hints[name] is bool and not words
        try:
            given[name] = is_bare_switch or read_words(hints[name], words)
        except ValueError as error:
            raise UsageError(f"{as_flag(name)}: {error}.") from None
    return given


# ---- process.py ----------------------------------------------------------------------------------
# A run as a process: what it prints, the signals that stop it, and the children that it leaves.

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
GUARDED_VARIABLE = "JITRL_GUARDED"  # set by a driver, which kills a run that does not stop


class StopRequest:
    """Whether the run has been asked to save and stop, and by which signal."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    @property
    def is_made(self) -> bool:
        return self.signal_number is not None

    @property
    def exit_status(self) -> int:
        return 0 if self.signal_number is None else 128 + self.signal_number

    def make(self, signal_number: int, _frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number

    def withdraw(self) -> None:
        self.signal_number = None


STOP_REQUEST = StopRequest()


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        tqdm.write(text, stream)
        stream.flush()
    except OSError:  # A reader who has gone, as with `| head`, stops the run as a signal does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        STOP_REQUEST.make(signal.SIGPIPE)


@functools.cache
def warn_once(message: str) -> None:
    say(f"warning: {message}", sys.stderr)


@contextlib.contextmanager
def surviving(what: str) -> Iterator[None]:
    """For work that a run can do without."""
    try:
        yield
    except Exception as error:
        warn_once(f"{what} failed ({error!r}). The run goes on without that.")


def count_cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def end_processes(processes: Iterable[BaseProcess | psutil.Process]) -> None:
    """Kill each, and all that it has started."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
            process.kill()
        if isinstance(process, BaseProcess):
            process.join()


@contextlib.contextmanager
def leaving_no_workers() -> Iterator[None]:
    """A start that fails can leave some."""
    earlier = set(multiprocessing.active_children())
    try:
        yield
    finally:
        end_processes(set(multiprocessing.active_children()) - earlier)


@contextlib.contextmanager
def hiding_signals() -> Iterator[None]:
    """Ctrl-C reaches a whole process group. Workers that start meanwhile leave it to the run."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_at_second_signal(pipe: int) -> None:
    """Runs on a thread of its own, since the main one may be stuck in a simulator.

    Under a driver, a second signal is no impatience: a scheduler's and the driver's both arrive.
    """
    is_guarded = GUARDED_VARIABLE in os.environ
    first = math.inf
    while number := int.from_bytes(os.read(pipe, 1)):
        is_second = time.monotonic() > first + 0.05  # `timeout` sends one twice within a moment.
        if is_second and number in (signal.SIGINT, signal.SIGTERM) and not is_guarded:
            end_processes(multiprocessing.active_children())
            os._exit(128 + number)
        if number in STOPPING_SIGNALS:
            first = min(first, time.monotonic())
    os.close(pipe)


@functools.cache
def keep_signals_from_forks() -> None:
    """A process that an environment forks must end at its SIGTERM, and not pass that on to us."""

    def forget_handlers() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=forget_handlers)


@contextlib.contextmanager
def catching_signals() -> Iterator[None]:
    """The first signal asks the run to save and stop. A second ends it at once."""
    STOP_REQUEST.withdraw()
    keep_signals_from_forks()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=exit_at_second_signal, args=[reader], daemon=True).start()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in STOPPING_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                previous = signal.signal(number, STOP_REQUEST.make)
                stack.callback(signal.signal, number, previous)
        yield


# ---- flags.py ------------------------------------------------------------------------------------
# The flags that every algorithm file has, beside its own settings.

Interval = Annotated[float, "a time like 0, 90s or 1h30m"]


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    """The algorithm's settings, and the run's."""

    # The task
    env_id: str = "BipedalWalker-v3"  # an envpool, Gymnasium or JAX id, or module:Id-v0
    env_backend: Literal["auto", "envpool", "gymnasium", "jax"] = "auto"  # auto prefers envpool
    env_kwargs: Json = dataclasses.field(default_factory=dict)  # arguments for the environment
    env_wrappers: tuple[str, ...] = ()  # Gymnasium's module:Class(name=value), innermost first
    action_repeat: Count = 1  # repeat each action and sum the rewards, within an episode
    actor_keys: tuple[str, ...] = ()  # the actor sees only these keys of a Dict; critics see all
    frame_stack: Count = 1  # the networks see so many of the episode's last observations
    action_masks: bool = True  # choose only legal actions, where the environment says which are
    async_envs: bool = False  # give each Gymnasium environment a process of its own

    # The run
    seed: Whole = 1  # seed of the learner and of all environments
    device: Literal["auto", "cpu", "gpu"] = "auto"  # where the learner runs
    devices: Count | None = None  # split a JAX task over so many GPUs or cores; by default, as pays
    total_timesteps: Whole | None = None  # step budget, in whole iterations; the preset's, or 1e6
    time_budget: Seconds | None = None  # from launch, such as 90s or 2h; lifts the preset's steps
    exp_name: str = ALGORITHM  # a name for the run
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    print_config: bool = False  # check the flags, print the resolved settings as JSON, and exit

    # Evaluation
    eval_every_steps: Whole = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Whole = 10  # episodes in an evaluation; 0 never evaluates
    eval_num_envs: Count = 10  # environments that share those episodes
    eval_env_id: str | None = None  # evaluate and draw on this id, such as a Gymnasium twin
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)  # laid over --env-kwargs
    eval_env_backend: Literal["envpool", "gymnasium", "jax"] | None = None  # if not the training's
    eval_max_episode_steps: Count = 100_000  # give up on an evaluation episode that never ends
    eval_sample: bool = False  # evaluate with sampled actions, not the most likely ones

    # Stored runs
    checkpoint_every_seconds: Interval = 60.0  # time between checkpoints
    keep_checkpoints: Count = 3  # how many to keep, besides the best by evaluation
    resume: str | None = None  # continue the run in this folder, with its stored settings
    init_from: str | None = None  # start a new run from the agent and the task in this folder
    watch: str | None = None  # do not train: evaluate the run in this folder
    checkpoint: Literal["last", "best"] = "last"  # which one --watch and --init-from load

    # Logging and showing
    log_every_steps: Count = 4000  # steps between rows of metrics
    log_info: tuple[str, ...] = ()  # also log these info values at episode ends; a/b is nested
    log_info_sum: tuple[str, ...] = ()  # also log each episode's sum of these info values
    render: bool = False  # show the first evaluation environment in a window
    capture_video: bool = False  # write the first evaluation environment's episodes as MP4
    render_fps: Positive | None = None  # steps a second in windows and videos, if not its own
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "jitrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team

    # In runs of the first release, stacked images are flattened and Box(5, inf) starts at 0.
    legacy_spaces: Annotated[bool, NO_FLAG] = False
    # Whether MiniGrid's cells are categories. Runs of the first two releases took them for amounts.
    cells_as_categories: Annotated[bool, NO_FLAG] = True
    # What is taken off each part of an observation in 64 bits, where float32 would blur it.
    observation_origin: Annotated[dict, NO_FLAG] = dataclasses.field(default_factory=dict)
    # Whether the user chose the step budget, which more time then never lifts.
    steps_given: Annotated[bool | None, NO_FLAG] = None
    # The hash of each module of the user's that makes the task.
    env_sources: Annotated[dict, NO_FLAG] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class CommandFlags(Flags):
    """With those that say how to start, and are not stored."""

    resume_if_present: bool = False  # with --run-dir: start, go on, or find the run finished


# As LEGACY is for the algorithm's own settings.
RUNTIME_LEGACY = {"legacy_spaces": True, "action_masks": False, "cells_as_categories": False}


def wants_pictures(flags: Flags) -> bool:
    return flags.render or flags.capture_video


def evaluation_flags(flags: Flags) -> Flags:
    """Those of the environment that a run is scored on."""
    inherited = {} if flags.eval_env_id else flags.env_kwargs
    return dataclasses.replace(
        flags,
        env_id=flags.eval_env_id or flags.env_id,
        env_backend=flags.eval_env_backend or flags.env_backend,
        env_kwargs=inherited | flags.eval_env_kwargs,
        num_envs=min(flags.eval_num_envs, flags.eval_episodes),
    )


def is_scored_elsewhere(flags: Flags) -> bool:
    scoring = evaluation_flags(flags)
    return (scoring.env_id, scoring.env_backend) != (flags.env_id, flags.env_backend)


def derive_seed(seed: int, *purpose: int) -> int:
    """Environments are seeded in a row, so seeds n and n + 1 would share most of their streams."""
    sequence = np.random.SeedSequence(seed, spawn_key=purpose)
    return int(sequence.generate_state(1)[0]) % 2_000_000_000


def evaluation_seed(flags: Flags) -> int:
    return derive_seed(flags.seed, 0)


def learner_seed(flags: Flags) -> int:
    return derive_seed(flags.seed, 1)


def environment_seed(flags: Flags, resumed_at: int | None = None) -> int:
    """A resumed run must not replay its first episodes."""
    if resumed_at is None:
        return derive_seed(flags.seed, 2)
    return derive_seed(flags.seed, 2, resumed_at)


# ---- space_parts.py ------------------------------------------------------------------------------
# The leaves of a space: which there are, what they hold, and which are images.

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


def as_one_hots(space: Any, indices: Any) -> Any:
    """indices: (..., categories). Their one-hots come one after another."""
    low, high = bounds(space)
    sizes = high - low + 1
    values = np.arange(sizes.sum()) + np.repeat(high + 1 - np.cumsum(sizes), sizes)
    if len(sizes) > 1:
        indices = indices[..., np.repeat(np.arange(len(sizes)), sizes)]
    return indices == values


def numpy_of(array: Any) -> Any:
    """The library that can work on it."""
    return jnp if isinstance(array, Array) else np


def narrow_type(dtype: np.dtype) -> str:
    """The type that stands for this one in JAX."""
    return dtype.name.replace("64", "32")


# ---- actions.py ----------------------------------------------------------------------------------
# An environment's actions and their masks, as the networks have them.

MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "legal_action_mask")  # of a Dict or an info
MASK_METHOD = "action_masks"
IGNORE_MASKS = "or give --no-action-masks"


class ActionScale(NamedTuple):
    """A network's action x stands for centre + reach * x."""

    centre: np.ndarray
    reach: np.ndarray | int
    bounded: np.ndarray


def find_action_scale(space: Any, starts_at_zero: bool) -> ActionScale:
    """A number without two bounds starts at 0, or else at the bound that is nearest to 0."""
    low, high = bounds(space)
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


def mask_key_in(names: Any) -> str | None:
    return next((key for key in MASK_KEYS if key in names), None)


class ActionMap:
    """Where there is a mask, `mask_source` says in words where it comes from."""

    def __init__(self, observation_space: Any, action_space: Any, flags: Flags) -> None:
        require_supported("action", action_space)
        self.action_space = action_space
        self.low, self.high = bounds(action_space)
        is_dict = isinstance(observation_space, spaces.Dict)
        may_be_masked = flags.action_masks and is_dict and action_space.dtype.kind != "f"
        self.mask_key = mask_key_in(observation_space.keys()) if may_be_masked else None
        self.mask_source = f"observation[{self.mask_key!r}]" if self.mask_key else None

        self.action_choices: Any = None
        if isinstance(action_space, spaces.Box) and not self.mask_key:
            self.scale = find_action_scale(action_space, flags.legacy_spaces)
        else:  # Whole numbers with a mask are choices too.
            self.scale = ActionScale(centre=self.low, reach=1, bounded=np.ones(self.low.size, bool))
            self.action_choices = self.high.astype(int) - self.low + 1
        self.bounded = self.scale.bounded
        self.may_have_mask = flags.action_masks and self.action_choices is not None

        # A mask over all combinations of an action's parts makes one choice of them.
        self.joint_sizes = None
        if self.mask_key and self.is_joint(observation_space[self.mask_key].shape):
            self.joint_sizes = self.action_choices
            self.action_choices = np.prod(self.joint_sizes, keepdims=True)
        self.action_size = self.low.size if self.joint_sizes is None else 1

    def is_joint(self, mask_shape: tuple[int, ...] | None) -> bool:
        sizes = tuple(self.action_choices)
        return len(sizes) > 1 and mask_shape == sizes != (len(sizes), max(sizes))

    def decode(self, action: Any) -> Any:
        """From the networks' (batch, action_size) to actions inside the environment's space."""
        numpy = numpy_of(action)
        space = self.action_space
        if self.joint_sizes is not None:
            strides = self.action_choices // np.cumprod(self.joint_sizes)
            action = action // strides % self.joint_sizes
        action = self.scale.centre + self.scale.reach * action
        action = numpy.minimum(numpy.maximum(action, self.low), self.high)
        if space.dtype.kind != "f":
            action = action.round()
        dtype = space.dtype if numpy is np else narrow_type(space.dtype)
        return action.reshape(-1, *space.shape).astype(dtype)

    def indices_of(self, action: Any) -> np.ndarray:
        """The reverse of `decode`, for one action that is made of choices."""
        indices = np.ravel(action).astype(int) - self.low
        if self.joint_sizes is None:
            return indices
        return np.array([np.ravel_multi_index(tuple(indices), self.joint_sizes)])

    def encode_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> Any:
        """Its numbers as (*batch, actions, choices). It may have the choices of an action's parts
        one after another, or a row for each part, or be a tuple of those rows."""
        if isinstance(mask, tuple | list) and mask:
            rows = [numpy_of(row).reshape(row, (*batch, -1)) for row in mask]
            mask = numpy_of(rows[0]).concatenate(rows, axis=-1)
        mask = numpy_of(mask).asarray(mask)
        choices = self.action_choices
        possible = np.arange(choices.max()) < choices[:, None]
        shape = mask.shape[len(batch) :]
        size = math.prod(shape) if mask.dtype.kind in "biuf" else 0
        if size == possible.size and (len(choices) == 1 or shape[-1] == choices.max()):
            return mask.reshape(*batch, *possible.shape) * possible
        if size == choices.sum() and size in shape:
            places = np.cumsum(possible).reshape(possible.shape) - 1
            return mask.reshape(*batch, size)[..., places] * possible
        raise UsageError(
            f"its action mask is {mask.dtype} of shape {shape}, which does not fit "
            f"{self.action_space!s:.80}. Make it {choices.sum()} booleans, {IGNORE_MASKS}"
        )

    def find_mask(self, observation: Any, info: dict[str, Any], batch: tuple[int, ...]) -> Any:
        """That of a step, encoded. One that is missing allows nothing."""
        if self.mask_key:
            return self.encode_mask(observation[self.mask_key], batch)
        if key := mask_key_in(info):
            return self.encode_mask(info[key], batch)
        return np.zeros((*batch, self.action_size, self.action_choices.max()), bool)


def is_sound_mask(mask: Any) -> Any:
    """Whether it is of 0 and 1, and leaves each action a choice. mask: (..., actions, choices)."""
    is_binary = ((mask == 0) | (mask == 1)).all(axis=(-2, -1))
    return is_binary & mask.any(axis=-1).all(axis=-1)


def is_legal(action: Any, mask: Any) -> Any:
    """action: (..., actions), of indices. mask: (..., actions, choices)."""
    chosen = action[..., None] == np.arange(mask.shape[-1])
    return (chosen & (mask != 0)).any(axis=-1).all(axis=-1)


def random_actions(mapping: ActionMap, noise: Any, mask: Any) -> Any:
    """From noise between 0 and 1, (batch, action_size). With a mask, they are legal."""
    if mapping.action_choices is None:
        return 2 * noise - 1
    if mask is None:
        return (noise * mapping.action_choices).astype("int32")
    legal_so_far = mask.cumsum(axis=-1)
    return (legal_so_far > noise[..., None] * legal_so_far[..., -1:]).argmax(axis=-1)


# ---- spaces.py -----------------------------------------------------------------------------------
# An environment's observations, as the networks see them.


def members_of(space: Any) -> dict[Any, Any]:
    """Those of a Dict or a Tuple, in the order in which the networks see them."""
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space)}
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


def require_actor_keys(space: Any, actor_keys: tuple[str, ...]) -> None:
    require(isinstance(space, spaces.Dict), "its observation is no Dict. Change --actor-keys")
    require(
        set(actor_keys) <= set(map(str, space)),
        f"its observation has the keys {sorted(space)}. Change --actor-keys",
    )


class SpaceMap(ActionMap):
    """The vocabulary's Spaces, without a simulator. On NumPy's arrays it keeps their 64 bits."""

    has_goals = False
    devices = 1

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        flags: Flags | None = None,
        mask_source: str | None = None,
    ) -> None:
        self.flags = flags or Flags()
        super().__init__(observation_space, action_space, self.flags)
        self.mask_source = self.mask_source or (mask_source if self.may_have_mask else None)
        self.observation_space = observation_space
        for name, space, _ in parts(observation_space, observation_space):
            require_supported(name, space)
        self.frames = self.flags.frame_stack
        self.has_images = not members_of(observation_space) and self.is_image(observation_space)

        batch_of_one = gymnasium.vector.utils.create_empty_array(observation_space)
        self.blank = jax.tree.map(lambda array: array[0], batch_of_one)  # an observation of zeros
        self.blank_frame = self.encode(self.blank)
        self.has_cameras = isinstance(self.blank_frame, Senses)
        seen = self.zeros(())
        self.observation_shape: tuple[int, ...] = (seen.vector if self.has_cameras else seen).shape
        self.image_shapes = [image.shape for image in self.split(seen).images]
        if self.mask_key:
            self.encode_mask(self.blank[self.mask_key])  # which refuses a wrong shape

        self.layout: dict[Any, slice] = {}
        self.actor_inputs: Any = slice(None)
        self.actor_images = list(range(len(self.image_shapes)))
        self.lay_out()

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
        """One observation, or a batch of this shape, as a frame for the networks."""
        leaves = parts(self.observation_space, observation)
        vectors = []
        images = []
        for name, space, value in leaves:
            if value.size != math.prod(batch + space.shape):
                raise UsageError(f"its {name} has the shape {value.shape}, not {space.shape}")
            numbers = value.reshape(*batch, -1)
            if self.is_image(space):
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
        return Senses(vector, tuple(images)) if images else vector

    def split(self, observation: Any) -> Senses:
        """Any observation as a vector and images. Either may be empty."""
        if isinstance(observation, Senses):
            return observation
        if self.has_images:
            return Senses(np.zeros((*observation.shape[:-3], 0), "float32"), (observation,))
        return Senses(observation, ())

    def zeros(self, batch: tuple[int, ...]) -> Any:
        """Observations in the form that the networks get."""

        def stacked(frame: np.ndarray) -> np.ndarray:
            *sides, width = frame.shape
            return np.zeros((*batch, *sides, width * self.frames), frame.dtype)

        return jax.tree.map(stacked, self.blank_frame)

    def newest_frame(self, observation: Any) -> Any:
        def newest(stack: Any, frame: np.ndarray) -> Any:
            return stack[..., stack.shape[-1] - frame.shape[-1] :]

        return jax.tree.map(newest, observation, self.blank_frame)

    def add_frame(self, observation: Any, frame: Any, goes_on: Any) -> Any:
        """Frames lie along the last axis, the oldest first. An episode's first fills them all."""

        def shift_in(stack: Any, new: Any) -> Any:
            numpy = numpy_of(new)
            shifted = numpy.concatenate([stack[..., new.shape[-1] :], new], axis=-1)
            filled = numpy.concatenate([new] * self.frames, axis=-1)
            return numpy.where(goes_on.reshape(-1, *[1] * (new.ndim - 1)), shifted, filled)

        return frame if self.frames == 1 else jax.tree.map(shift_in, observation, frame)


# ---- stored_spaces.py ----------------------------------------------------------------------------
# Spaces as JSON, and whether a policy means the same on two of them.

SPACE_ATTRIBUTES = ("dtype", "low", "high", "bounded_below", "bounded_above", "n", "nvec", "start")


def describe_space(part: Any) -> Any:
    """A `default` for json.dumps. Numbers become text, since JSON has no infinity."""
    if not isinstance(part, spaces.Space):
        return np.array(part, str).tolist()
    if isinstance(part, spaces.Dict):  # JSON's own keys are all text, and a Dict's need not be.
        keys = [key.item() if isinstance(key, np.generic) else key for key in part]
        members = {str(key): member for key, member in part.items()}
        return {"spaces": members, "keys": [repr(key) for key in keys]}
    if isinstance(part, spaces.Tuple):
        return {"spaces": part.spaces}
    return {name: getattr(part, name) for name in SPACE_ATTRIBUTES if hasattr(part, name)}


def read_dict_keys(stored: Record) -> list[Any]:
    if "keys" in stored:
        return [ast.literal_eval(key) for key in stored["keys"]]
    keys = list(stored["spaces"])
    if all(key.lstrip("-").isdigit() for key in keys) and sorted(keys) != sorted(keys, key=int):
        raise ValueError("it does not say whether its keys are numbers or text")
    return keys


def read_box(stored: Record, dtype: np.dtype) -> spaces.Box:
    low = np.array(stored["low"])
    high = np.array(stored["high"])
    if dtype.kind == "b":
        low = low == "True"
        high = high == "True"
    box = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype.type)
    for side in {"bounded_below", "bounded_above"} & stored.keys():
        setattr(box, side, np.array(stored[side]) == "True")
    return box


def read_space(stored: Record) -> spaces.Space:
    """The reverse of `describe_space`."""
    members = stored.get("spaces")
    if isinstance(members, dict):
        pairs = zip(read_dict_keys(stored), map(read_space, members.values()), strict=True)
        return spaces.Dict(list(pairs))
    if members is not None:
        return spaces.Tuple(map(read_space, members))
    dtype = np.dtype(stored["dtype"])
    if "low" in stored:
        return read_box(stored, dtype)
    sizes = np.array(stored.get("nvec", stored.get("n"))).astype(int)
    if "start" not in stored:
        return spaces.MultiBinary(sizes.tolist())
    start = np.array(stored["start"]).astype(int)
    if "nvec" in stored:
        return spaces.MultiDiscrete(sizes, dtype.type, start=start)
    return spaces.Discrete(int(sizes), start=int(start), dtype=dtype.type)


def have_same_actions(first: SpaceMap, second: SpaceMap) -> bool:
    """Whether each output of a network stands for the same action in both."""
    if (first.action_choices is None) != (second.action_choices is None):
        return False
    if first.action_size != second.action_size or not np.array_equal(first.bounded, second.bounded):
        return False
    pairs = [(first.scale.centre, second.scale.centre), (first.scale.reach, second.scale.reach)]
    slack = 1e-5 * np.abs(first.scale.reach)  # One may have its bounds in 64 bits.
    are_close = all(np.all(np.abs(one - other) <= slack) for one, other in pairs)
    return are_close and (first.action_choices is None or np.array_equal(first.high, second.high))


def layout_of(space: Any) -> list[tuple[str, int, list[int]]]:
    """Each part's name and size, and the values at which its categories start."""
    layout = []
    for name, leaf, _ in parts(space, space):
        starts = bounds(leaf)[0].tolist() if isinstance(leaf, CATEGORY_SPACES) else []
        layout.append((name.replace("'", ""), spaces.flatdim(leaf), starts))
    return layout


def have_same_observations(first: SpaceMap, second: SpaceMap) -> bool:
    """A plain vector may stand for a space with parts, as one simulator's does for another's."""
    if first.observation_shape != second.observation_shape:
        return False
    if first.image_shapes != second.image_shapes:
        return False
    both = [first.observation_space, second.observation_space]
    if any(isinstance(space, spaces.Box) for space in both):
        return True
    return layout_of(both[0]) == layout_of(both[1])


def one_line(space: Any, width: int = 100) -> str:
    return " ".join(str(space).split())[:width]


def require_same_meaning(trained: SpaceMap, played: SpaceMap, whose: str) -> None:
    """A policy that is stretched to other bounds, or fed other keys, is another policy."""
    require(
        have_same_observations(trained, played),
        f"{whose} does not fit this task: it learned on {one_line(trained.observation_space, 300)}"
        f", and would see {one_line(played.observation_space, 300)}.",
    )
    require(
        have_same_actions(trained, played),
        f"{whose} does not fit this task: it learned to act in {one_line(trained.action_space)}, "
        f"and its actions would mean something else in {one_line(played.action_space)}. A wrapper "
        "can give the task the actions that it had.",
    )


def require_same_masks(trained: SpaceMap, played: SpaceMap, whose: str) -> None:
    """A policy that was never allowed an illegal action has not learned to avoid one."""
    require(
        played.mask_source or not (trained.mask_source and played.flags.action_masks),
        f"{whose} has a mask from {trained.mask_source}, and {played.flags.env_id} on "
        f"{played.flags.env_backend} has none. Give it one, or give --no-action-masks.",
    )


# ---- faults.py -----------------------------------------------------------------------------------
# What an environment did wrong, as a sentence that names it.

LOST_WORKER_ERRORS = (EOFError, BrokenPipeError, ConnectionResetError)  # what its pipe raises
OLD_GYM_SIGNS = r"expected 5, got 4|(reset|lambda>)\(\).* argument '(seed|options)'"
OLD_GYM_CLAUSE = (
    "it has the old Gym interface. Give it Gymnasium's: reset(seed, options) returns observation, "
    "info, and step returns observation, reward, terminated, truncated, info"
)


class EnvironmentFailed(RunError):
    """It raised, died or gave what cannot be learned from. What was learned before is sound."""


class EnvironmentMisused(UsageError):
    """It does not keep its interface, or cannot be made as asked."""


class EnvironmentFault(NamedTuple):
    """An exception as data, which can leave a worker process."""

    clause: str  # what the environment did
    trace: str | None  # None if it broke its interface, where a traceback would not help


class FaultFound(Exception):
    """Carries a fault to the place that knows which environment had it, and when."""

    def __init__(self, clause: str, trace: str | None = "") -> None:
        super().__init__(clause)
        self.fault = EnvironmentFault(clause, trace)


def describe_fault(error: BaseException) -> EnvironmentFault:
    if isinstance(error, FaultFound):
        return error.fault
    if re.search(OLD_GYM_SIGNS, str(error)):
        return EnvironmentFault(OLD_GYM_CLAUSE, trace=None)
    if isinstance(error, UsageError):
        return EnvironmentFault(str(error), trace=None)
    if isinstance(error, jax.errors.JAXTypeError):
        clause = f"it needs jax.numpy and jnp.where, for NumPy and `if` ({error!s:.150})"
        return EnvironmentFault(clause, trace=None)
    return EnvironmentFault(f"raised {error!r}", "".join(traceback.format_exception(error)))


@contextlib.contextmanager
def blaming(env_id: str, when: str, refusal: str | None = None) -> Iterator[None]:
    """Any exception is the environment's. With a `refusal`, it is a mistake in the call."""
    try:
        yield
    except (EnvironmentFailed, EnvironmentMisused):
        raise
    except LOST_WORKER_ERRORS as error:
        message = f"{env_id}: a worker process died {when}. It left {error!r}."
        raise EnvironmentFailed(message) from error
    except (Exception, SystemExit) as error:
        clause, trace = describe_fault(error)
        if refusal or trace is None:
            opening = refusal or f"Cannot use {env_id}"
            raise EnvironmentMisused(f"{opening}: {clause}.") from error
        raise EnvironmentFailed(f"{trace}The environment {env_id} {clause} {when}.") from error


# ---- steps.py ------------------------------------------------------------------------------------
# From Gymnasium's five values to a TimeStep, and the checks of what is in one.

LARGEST_VALUE = 1e19  # float32 cannot square more
# Keys of a report that are notes on a single step, and no part of an episode's record.
STRAY_NOTE = "value outside its space"
BROKEN_NOTE = "ended on a value that is not finite"
MASK_NOTE = "has an unsound mask"
MASK_CLAUSE = (
    "its action mask allowed no action in mid-episode, or was missing, or was not of 0 and 1. "
    f"End the episode where nothing is legal, {IGNORE_MASKS}"
)


class RawStep(NamedTuple):
    """What a vector of environments gives, in Gymnasium's order."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


def info_keys(flags: Flags) -> dict[str, str]:
    """The key in `info` of each value that is logged, by its name in a report."""
    last_values = {key: key for key in ["is_success", *flags.log_info]}
    return last_values | {f"{key}_sum": key for key in flags.log_info_sum}


def read_info(info: dict[str, Any], key: str, batch: tuple[int, ...] = ()) -> Any:
    """One number for each environment, or NaN where there is none. a/b is a nested key."""
    value: Any = info
    is_given = True
    for name in [key] if key in info else key.split("/"):
        if not isinstance(value, dict) or value.get(name) is None:
            return math.nan
        is_given = value.get(f"_{name}", True)  # how a vector marks the copies that gave it
        value = value[name]
    if isinstance(value, dict | str) or np.size(value) != math.prod(batch):
        found = [f"{key}/{name}" for name in value] if isinstance(value, dict) else value
        raise UsageError(f"its info {key} is no single number but {found!r:.200}. Log one part")
    numpy = jnp if isinstance(value, Array) else np
    return numpy.where(is_given, numpy.asarray(value, np.float32).reshape(batch), np.nan)


def find_strays(mapping: SpaceMap, observation: Any, size: int) -> Any:
    """For each environment, a category that is outside its space, or else minus infinity."""
    strays = None
    for _, space, value in parts(mapping.observation_space, observation):
        if isinstance(space, CATEGORY_SPACES):
            numpy = value.__array_namespace__()
            low, high = bounds(space)
            indices = value.reshape(size, -1)
            is_outside = (indices < low) | (indices > high)
            largest = numpy.where(is_outside, indices, -np.inf).max(axis=1).astype("float32")
            strays = largest if strays is None else numpy.maximum(strays, largest)
    return strays


def make_step(mapping: SpaceMap, raw: RawStep, keys: dict[str, str], mask: Any = None) -> TimeStep:
    """On NumPy's arrays or JAX's. `keys` says which info values go into the report.

    An encoded `mask` stands in for the one that the step itself has.
    """
    numpy = raw.reward.__array_namespace__()
    batch = raw.reward.shape[:1]
    require((raw.reward.size,) == batch, "its reward is no single number")
    reward = raw.reward.ravel().astype("float32")
    terminated = raw.terminated.ravel().astype(bool)
    truncated = raw.truncated.ravel().astype(bool)
    done = terminated | truncated
    observation = mapping.encode(raw.observation, batch)

    zeros = numpy.zeros(batch, "float32")
    report = {name: zeros + read_info(raw.info, key, batch) for name, key in keys.items()}
    report["return"] = reward
    # No action follows an episode's last observation, whose step counter may pass its space.
    strays = find_strays(mapping, raw.observation, *batch)
    if strays is not None:
        report[STRAY_NOTE] = numpy.where(done, -np.inf, strays).astype("float32")
    # Physics that blows up may end its episode. The value of a terminal observation is unused.
    if not mapping.has_images:
        vector, images = mapping.split(observation)
        is_broken = terminated & ~(abs(vector) < LARGEST_VALUE).all(axis=1)
        vector = numpy.where(is_broken[:, None], 0, vector)
        observation = Senses(vector, images) if images else vector
        report[BROKEN_NOTE] = is_broken.astype("float32")
    if mapping.mask_source:
        mask = mapping.find_mask(raw.observation, raw.info, batch) if mask is None else mask
        is_sound = is_sound_mask(mask)
        report[MASK_NOTE] = (~is_sound & ~done).astype("float32")
        mask = (mask != 0) | ~is_sound[:, None, None]  # An episode's last may be empty.
    return TimeStep(
        observation=observation,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        valid=numpy.ones_like(done),
        game_over=done,
        report=report,
        action_mask=mask,
    )


def first_raw_step(observation: Any, size: int, info: dict[str, Any]) -> RawStep:
    """What a reset gives, in the form of a step. Of its info, only a mask counts."""
    zeros = np.zeros(size)
    masks = {key: info[key] for key in MASK_KEYS if key in info}
    return RawStep(observation, reward=zeros, terminated=zeros, truncated=zeros, info=masks)


class Magnitudes(NamedTuple):
    """All that the host needs to know of some steps, to tell whether they were sound."""

    observation: Any
    reward: Any
    stray: Any
    unsound_masks: Any

    @staticmethod
    def of(steps: TimeStep) -> Magnitudes:
        strays = steps.report.get(STRAY_NOTE)
        masks = steps.report.get(MASK_NOTE)
        seen = steps.observation
        return Magnitudes(
            observation=abs(seen.vector if isinstance(seen, Senses) else seen).sum(),
            reward=abs(steps.reward).sum(),
            stray=-np.inf if strays is None else strays.max(),
            unsound_masks=0.0 if masks is None else masks.sum(),
        )

    def check(self, observation_space: Any) -> None:
        for name in ("observation", "reward"):
            size = float(getattr(self, name))
            if not size < LARGEST_VALUE:
                kind = "huge" if math.isfinite(size) else "non-finite"
                raise FaultFound(f"gave a {kind} {name}")
        if self.stray > -math.inf:
            raise FaultFound(f"gave the observation {self.stray:g}, outside {observation_space},")
        require(not self.unsound_masks, MASK_CLAUSE)


# ---- goals.py ------------------------------------------------------------------------------------
# A task's reward as a function of two goals, and the check that it is the reward that it gives.

GOAL_KEYS = ("achieved_goal", "desired_goal")
NUDGE = 1e-4  # of a distance, which float32 can move across a threshold
NO_HINDSIGHT = "or give --her-goals 0"

GoalFunction = Callable[[Any, Any], Any]  # of two batches of goals, which gives (batch,)
Judge = Callable[[Array, Array], tuple[Array, Array]]  # the same, for a reward and being reached


def has_goal_keys(space: Any) -> bool:
    if not isinstance(space, spaces.Dict) or not set(GOAL_KEYS) <= space.keys():
        return False
    achieved, desired = (space[key] for key in GOAL_KEYS)
    return isinstance(achieved, spaces.Box | spaces.MultiBinary) and achieved.shape == desired.shape


def make_judge(reward_of: GoalFunction, has_ended: GoalFunction | None) -> Judge:
    """Unless the task says, a goal is reached where it pays as much as a perfect match."""

    def judge(achieved: Any, goal: Any) -> tuple[Any, Any]:
        numpy = numpy_of(achieved)
        reward = numpy.asarray(reward_of(achieved, goal), "float32")
        if has_ended:
            return reward, numpy.asarray(has_ended(achieved, goal), bool)
        return reward, reward >= numpy.asarray(reward_of(goal, goal), "float32")

    return judge


def with_two_arguments(method: Callable, params: Any = None) -> Callable:
    """Gymnasium's takes an info too, and gets an empty one. A JAX task's may take its params."""
    names = list(inspect.signature(method).parameters)
    third = [] if len(names) == 2 else [params if names[2:3] == ["params"] else {}]
    return lambda achieved, goal: method(achieved, goal, *third)


class BatchedMethod:
    """Calls a method with a whole batch, once that has been seen to give what single calls give."""

    def __init__(self, method: Callable) -> None:
        self.method = with_two_arguments(method)
        self.takes_batches: bool | None = None

    def in_turn(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.array(list(map(self.method, achieved, goal))).reshape(len(goal))

    def __call__(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if self.takes_batches:
            return np.reshape(self.method(achieved, goal), len(goal))
        expected = self.in_turn(achieved, goal)
        if self.takes_batches is None and len(np.unique(expected)) > 1:  # or a constant would pass
            try:
                at_once = np.reshape(self.method(achieved, goal), len(goal))
                self.takes_batches = np.allclose(at_once, expected)
            except Exception:  # It may fail in any way, since it was never meant for batches.
                self.takes_batches = False
        return expected


def judge_on_host(judge: Judge, space: Any, note_fault: Callable[[Exception], None]) -> Judge:
    """One in NumPy, for compiled code. It gets goals in the type that their space declares."""

    def on_host(achieved: Array, goal: Array) -> tuple[Any, Any]:
        both: Any = [np.array(each, space.dtype) for each in (achieved, goal)]
        try:
            return judge(*both)
        except Exception as error:
            note_fault(error)
            return np.zeros(len(goal), "float32"), np.zeros(len(goal), bool)

    def in_compiled_code(achieved: Array, goal: Array) -> tuple[Array, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(goal.shape[:1], dtype) for dtype in ("float32", bool))
        return jax.pure_callback(on_host, shapes, achieved, goal)

    return in_compiled_code


class GoalMismatch(NamedTuple):
    """The step of a rollout at which the reward function was furthest off."""

    excess: Array  # over what rounding explains
    given: Array
    computed: Array
    unexplained_successes: Array  # which ended an episode, though the goal was not seen as reached

    @staticmethod
    def of(env: Simulator, previous: TimeStep, steps: TimeStep) -> GoalMismatch:
        """A task that moves its goal may pay for the one before the step, or the one after."""
        achieved, desired = (env.layout[key] for key in GOAL_KEYS)
        vectors = env.split(steps.observation).vector
        earlier = jnp.concatenate([env.split(previous.observation).vector[None], vectors[:-1]])
        goals = jnp.stack([vectors[..., desired], earlier[..., desired]])
        stretches = np.array([1, 1 - NUDGE, 1 + NUDGE], "float32").reshape(3, 1, 1, 1, 1)
        nudged = vectors[..., achieved] + (stretches - 1) * (vectors[..., achieved] - goals)
        rewards, reached = env.judge(nudged, jnp.broadcast_to(goals, nudged.shape))

        outside = jnp.maximum(
            rewards.min(axis=0) - steps.reward, steps.reward - rewards.max(axis=0)
        )
        excess = outside.min(axis=0) - NUDGE * (1 + abs(steps.reward))
        excess = jnp.where(steps.valid, excess, 0).ravel()
        worst = excess.argmax()
        has_won = steps.terminated & (steps.report["is_success"] > 0)
        return GoalMismatch(
            excess=excess[worst],
            given=steps.reward.ravel()[worst],
            computed=rewards[0, 0].ravel()[worst],
            unexplained_successes=jnp.sum(has_won & ~reached.any(axis=(0, 1))),
        )

    def check(self) -> None:
        require(
            self.excess <= 0,
            f"it gave the reward {self.given:g} where its compute_reward gives {self.computed:g}, "
            f"so other goals would get wrong rewards. Make the two agree, {NO_HINDSIGHT}",
        )
        require(
            not self.unexplained_successes,
            "its episodes end on a success that its reward does not show, so other goals would not "
            f"end them. Add compute_terminated(achieved_goal, desired_goal, info), {NO_HINDSIGHT}",
        )


# ---- user_code.py --------------------------------------------------------------------------------
# The modules that settings name: importing them, finding their files, and hashing them.

FROM_PYTHON = "from-python"  # in place of a module, for an object that a run can name but not store


class GivenObject(NamedTuple):
    value: Any
    digest: str  # which tells it from another of its name


GIVEN_OBJECTS: dict[str, GivenObject] = {}  # by from-python:name, while `jitrl.train` runs


def is_from_python(name: str) -> bool:
    return name.startswith(f"{FROM_PYTHON}:")


def search_working_folder() -> None:
    """Last, so that nothing in it stands in for a library."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_name(name: str, remedy: str = "Install it, or put it in this folder.") -> Any:
    """A module, or module:attribute."""
    if is_from_python(name):
        require(
            name in GIVEN_OBJECTS,
            f"{name.partition(':')[2]} was given from Python, and a run cannot store it. Give it "
            "to jitrl.train again, as env= or in env_wrappers=.",
        )
        return GIVEN_OBJECTS[name].value
    search_working_folder()
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {name} ({error}). {remedy}") from error


class WrapperCall(NamedTuple):
    path: str  # module:Class
    arguments: list[Any]
    options: dict[str, Any]


def read_wrapper(text: str) -> WrapperCall:
    """From module:Class or module.Class, and any literals in brackets. Nothing is evaluated."""
    name, bracket, rest = text.strip().partition("(")
    path = name.strip() if ":" in name else ":".join(name.strip().rsplit(".", 1))
    try:
        call: Any = ast.parse(f"wrapper({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call.func, ast.Name) or not all(each.arg for each in call.keywords):
            raise ValueError("it is no single call")
        arguments = [ast.literal_eval(each) for each in call.args]
        options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"The arguments of the wrapper {path} must be Python literals, as in "
            "'module:Class(size=4, mode=\"zero\")', with quotes around the whole."
        ) from error
    return WrapperCall(path, arguments, options)


def locate_module(module: str) -> list[Path]:
    """The file or folder of each package on the way to a module, and then its own. Nothing is run.

    The list ends early if one of them is not found.
    """
    search_working_folder()
    top, *inner = module.split(".")
    spec = None
    with contextlib.suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(top)
    places = []
    while spec:
        folders = list(spec.submodule_search_locations or [])
        places += [spec.origin] if spec.has_location and spec.origin else folders[:1]
        if not inner:
            break
        spec = importlib.machinery.PathFinder.find_spec(inner.pop(0), folders)
    return [Path(place).absolute() for place in places]


def imported_by(module: str, file: Path) -> list[str]:
    """The names in a file's import statements, any of which may be a module."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = []
    with contextlib.suppress(SyntaxError, ImportError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def is_library(module: str, file: Path) -> bool:
    top = module.partition(".")[0]
    is_installed = bool({"site-packages", "dist-packages"} & set(file.parts))
    return is_installed or top == "jitrl" or top in sys.stdlib_module_names


def hash_own_modules(modules: Iterable[str]) -> dict[str, str]:
    """By name, for those that are the user's own, and for their own that they import in turn."""
    hashes = {}
    seen = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        places = locate_module(module)
        is_found = len(places) == module.count(".") + 1 and places[-1].suffix == ".py"
        if is_found and not is_library(module, places[-1]):
            hashes[module] = hashlib.sha256(places[-1].read_bytes()).hexdigest()[:12]
            waiting += imported_by(module, places[-1])
    return dict(sorted(hashes.items()))


# ---- trust.py ------------------------------------------------------------------------------------
# A run folder is data. What its settings name is checked before it is imported or called.


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)


def classes_named(settings: Record) -> Iterator[tuple[str, str]]:
    """Each setting that names something to be called, with that name."""
    for setting in ("env_id", "eval_env_id"):
        for text in texts_in(settings.get(setting)):
            yield setting, text
    for text in texts_in(settings.get("env_wrappers")):
        yield "env_wrappers", read_wrapper(text).path


def arguments_in(settings: Record) -> Iterator[tuple[str, str]]:
    """Each text that an environment or a wrapper is handed, with its setting."""
    for setting in ("env_kwargs", "eval_env_kwargs"):
        for text in texts_in(settings.get(setting)):
            yield setting, text
    for call in map(read_wrapper, texts_in(settings.get("env_wrappers"))):
        for text in texts_in([call.arguments, call.options]):
            yield "env_wrappers", text


def modules_named(settings: Record) -> Iterator[tuple[str, str, str]]:
    """Each setting that has a module:name in it, with that text and its module."""
    arguments = arguments_in(settings)
    handed = [(name, text) for name, text in arguments if re.fullmatch(r"[\w.]+:[\w.]+", text)]
    for setting, path in [*classes_named(settings), *handed]:
        if ":" in path and not is_from_python(path):
            yield setting, path, path.partition(":")[0]


def is_run_or_grid(folder: Path) -> bool:
    is_run = {"algorithm", "settings"} <= read_json(folder / "config.json").keys()
    return is_run or (folder / ".scripts").is_dir() or (folder / ".driver.lock").exists()


def lies_in_stored_folder(path: Path) -> bool:
    return any(map(is_run_or_grid, [path, *path.parents]))


def came_with_run(module: str, run: Path) -> bool:
    """Whether a module lies in a stored folder, or in a package that also holds the run."""
    places = locate_module(module)
    if any(lies_in_stored_folder(place) for place in places):
        return True
    packages = [place.parent if place.name == "__init__.py" else place for place in places]
    return any(run.resolve().is_relative_to(package.resolve()) for package in packages)


def is_environment_class(found: Any) -> bool:
    return inspect.isclass(found) and hasattr(found, "reset") and hasattr(found, "step")


def is_of_its_kind(setting: str, path: str, is_argument: bool) -> bool:
    """A Gymnasium id is no attribute of its module, and is made by the registry."""
    if setting == "env_wrappers" and not is_argument:
        found = import_name(path)
        return inspect.isclass(found) and issubclass(found, gymnasium.Env)
    module, _, name = path.rpartition(":")
    if is_argument or not hasattr(import_name(module), name.partition(".")[0]):
        return True
    return name in gymnasium.registry or is_environment_class(import_name(path))


def require_trusted(run: Path, stored: Record, given: Record) -> None:
    """Refuse the code that stored settings would bring in, unless the user has named it too."""
    named = {module for _, _, module in modules_named(given)}
    called = list(classes_named(stored))
    for setting, path, module in modules_named(stored):
        if module in named:
            continue
        opening = f"{run} names {path}"
        remedy = f"If you trust it, give it yourself with {as_flag(setting)}."
        is_program = module.partition(".")[0] in sys.stdlib_module_names or "__main__" in module
        require(not is_program, f"{opening}, which is no environment's module. {remedy}")
        require(not came_with_run(module, run), f"{opening}, which came with it. {remedy}")
        is_right = is_of_its_kind(setting, path, is_argument=(setting, path) not in called)
        require(is_right, f"{opening}, which is no such class. {remedy}")
    for setting, text in arguments_in(stored):
        if text not in [*texts_in(given), *(each for _, each in arguments_in(given))]:
            # A simulator may unpickle the files that it is pointed to.
            is_stored_file = os.path.exists(text) and lies_in_stored_folder(Path(text).absolute())
            remedy = f"If you trust it, give it yourself with {as_flag(setting)}."
            require(not is_stored_file, f"{run} names {text}, which came with it. {remedy}")


# ---- sources/protocol.py -------------------------------------------------------------------------
# What the rest of the runtime may ask of a source of steps.


class Source(Protocol):
    """A vector of one library's environments. An episode's reset takes a step of its own."""

    name: ClassVar[str]  # as --env-backend has it
    is_pure: ClassVar[bool] = False  # all its state is arrays, so its programs serve any run
    steps_in_python: ClassVar[bool] = False  # and so can skip steps, and repeat actions itself
    takes_wrappers: ClassVar[bool] = False

    mapping: SpaceMap
    episode_limit: int | None
    frame_rate: float  # steps in a real second
    envs: Any = None  # the library's own vector, if there is one

    def __init__(self, flags: Flags, seed: int, options: Record) -> None: ...

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        """Those that it serves, as far as they could be this one."""

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**14

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        """Words that presets may name, such as ["mujoco", "dmc"]."""
        return []

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        """The flags that the task itself asks for. A preset beats them."""
        return {}

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        """Those that hold the task's code, if the id does not name them."""
        return []

    @staticmethod
    def check_new_run(flags: Flags) -> None:
        """Refuse, before anything is built, a task that this source is known to get wrong."""
        return None

    def find_mask_source(self, seed: int) -> str | None:
        """Where masks come from, in words, if there are any outside the observation."""

    def find_judge(self) -> Judge | None:
        """The task's reward as a function of two goals, if it has that."""

    def reset(self, seed: int) -> tuple[Any, RawStep]:
        """The simulator's part of an EnvState, and what the library gives, with any mask."""

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, TimeStep]:
        """Inside compiled code. Environments that are not `active` stay as they are."""

    def finish_repeats(self, simulator: Any, step: TimeStep) -> tuple[Any, TimeStep]:
        """After an action's last repeat, fill in what was too dear to make at each of them."""
        return simulator, step

    def draw(self, simulator: Any) -> Any:
        """The first environment's picture."""

    def try_out(self, seed: int) -> None:
        """Before a new run, find the mistakes that a first step shows."""
        return None

    def call(self, compiled: Callable, *inputs: Any) -> Any:
        """Run a program that steps these environments."""
        return compiled(*inputs)

    def raise_fault(self) -> None:
        """Raise what an environment raised inside compiled code, if one did."""
        return None

    def save_state(self) -> Any:
        """What should outlast a resume, such as a curriculum's level, or None."""
        return None

    def load_state(self, state: Any) -> None:
        """Take back what `save_state` gave."""
        return None

    def close(self) -> None:
        """Release the simulators."""
        return None


def tag_array(array: np.ndarray) -> Record:
    """A `default` for json.dumps."""
    return {"__array__": array.tolist(), "dtype": array.dtype.str}


def untag(entry: Record) -> Any:
    """An `object_hook` for json.loads: arrays, and the literals of Python that JSON lacks."""
    if "__array__" in entry:
        return np.array(entry["__array__"], entry["dtype"])
    if "__literal__" in entry:
        return ast.literal_eval(entry["__literal__"])
    return entry


def environment_options(flags: Flags) -> Record:
    """A copy of --env-kwargs, as the environment gets them."""
    return json.loads(json.dumps(flags.env_kwargs), object_hook=untag)


# ---- sources/envpool_source.py -------------------------------------------------------------------
# envpool: C++ simulators on CPU threads, called from compiled code.

NO_EPISODE_LIMIT = 2**31 - 1  # as envpool writes it
FAMILIES_WITHOUT_LIMIT = ("jumanji", "procgen")  # They announce one, and play on past it.
MINIGRID_CELL = (11, 6, 4)  # how many objects, colours and states
ENVPOOL_FRAME_RATES = {  # steps in a real second, by family and id. The first match counts.
    "dmc (Acrobot|Cartpole|Cheetah|Manip|Stacker)": 100,
    "dmc (Humanoid[RSW]|Walker)": 40,
    "gym (Hopper|Walker)": 125,
    "dmc Dog|gym Humanoid": 66.7,
    "dmc (Lqr|Swimmer)": 33.3,
    "dmc Fish|gym (InvertedPendulum|Swimmer)": 25,
    "dmc|box2d|gym Reacher|.* CartPole": 50,
    "gym |.* Pendulum": 20,
    "atari": 15,
    ".* Acrobot": 5,
    "": 30,
}


def import_envpool() -> Any:
    """envpool 1.2.5 exits when MuJoCo draws, unless the EGL that it is bound to is global."""
    egl: Path | str = "libEGL.so.1"
    if imported := sys.modules.get("envpool"):  # It may then be bound to the copy in its wheel.
        egl = next(Path(imported.__path__[0] + ".libs").glob("libEGL*"), egl)
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(egl), ctypes.RTLD_GLOBAL)
    return import_name("envpool", "Install it, libegl1 and libopengl0, or change --env-backend.")


def with_cells_as_categories(space: spaces.Dict) -> spaces.Dict:
    """MiniGrid declares pixels, but a key is no more like a ball for being number 5 beside 6."""
    kinds = np.broadcast_to(MINIGRID_CELL, space["image"].shape or ())
    return spaces.Dict(dict(space) | {"image": spaces.MultiDiscrete(kinds, np.uint8)})


def may_draw_late(flags: Flags, options: Record) -> bool:
    """envpool would draw each of an action's repeats, and a picture costs a hundred steps."""
    is_one_frame = options.get("frame_stack", 1) == 1
    return bool(options.get("from_pixels")) and is_one_frame and flags.action_repeat > 1


class EnvpoolState(NamedTuple):
    handle: Array  # which puts the calls in order
    overdue: Array | None  # the episodes that we have ended, where envpool would not


class EnvpoolSource(Source):
    name = "envpool"

    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        require(not options.get("batch_size"), "all must step together. Leave batch_size out")
        require("AutoReset" not in flags.env_id, "it resets too soon. Drop -AutoReset from the id")
        envpool = import_envpool()
        self.picture_space = None  # of the pictures that we ask for, in place of a step's own
        if may_draw_late(flags, options):
            self.picture_space = envpool.make_spec(flags.env_id, **options).observation_space
            _, height, width = self.picture_space.shape
            options = options | {
                "from_pixels": False,
                "render_mode": "rgb_array",
                "render_height": height,
                "render_width": width,
            }
        threads = {"num_threads": min(count_cores(), flags.num_envs)}  # It would count all cores.
        self.envs = envpool.make_gymnasium(
            flags.env_id, num_envs=flags.num_envs, seed=seed, **threads | options
        )
        players = self.envs.config["max_num_players"]
        require(players == 1, f"it is a game for {players} players, and a run trains one")
        self.family = self.family_of(flags.env_id)[-1]
        seen = self.picture_space or self.envs.observation_space
        if self.family == "minigrid" and flags.cells_as_categories:
            seen = with_cells_as_categories(seen)
        self.mapping = SpaceMap(seen, self.envs.action_space, flags)
        self.num_envs = flags.num_envs
        self.keys = info_keys(flags)

        limit = self.envs.config["max_episode_steps"]
        self.episode_limit = None if limit == NO_EPISODE_LIMIT else limit
        self.ends_episodes = bool(self.episode_limit) and self.family in FAMILIES_WITHOUT_LIMIT
        title = f"{self.family} {flags.env_id}"
        matches = (rate for ids, rate in ENVPOOL_FRAME_RATES.items() if re.match(ids, title))
        self.frame_rate = next(matches)

        is_continuous = self.mapping.action_choices is None
        self.action_type = self.mapping.action_space.dtype if is_continuous else "int32"
        with jax.enable_x64(True):  # envpool copies float64 into whatever buffer it is handed.
            self.handle, _, _, self.xla_step = self.envs.xla()

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        return import_envpool().list_all_envs()

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        module = import_envpool().registration.registry.specs[env_id][0]
        return module.split(".")[1:]

    @staticmethod
    def check_new_run(flags: Flags) -> None:
        version = importlib.metadata.version("envpool")
        is_early = [int(number) for number in re.findall(r"\d+", version)] < [1, 2, 7]
        is_finger = flags.env_id.startswith("Finger") and "dmc" in EnvpoolSource.family_of(
            flags.env_id
        )
        require(
            not (is_finger and is_early),
            f"{flags.env_id} in envpool {version} is not dm_control's task: its contacts are 64 "
            "times softer. envpool 1.2.7 has the real one, and needs Python 3.12 or later.",
        )

    def find_mask_source(self, seed: int) -> str | None:
        key = mask_key_in([name.removeprefix("info:") for name in self.envs.spec.state_array_spec])
        return f"info[{key!r}]" if key else None

    def find_judge(self) -> Judge | None:
        """envpool offers no such function. Fetch's is a distance, as its config says."""
        if not self.mapping.flags.env_id.startswith("Fetch"):
            return None
        config = self.envs.config

        def reward_of(achieved: Array, goal: Array) -> Array:
            distance = jnp.linalg.norm(achieved - goal, axis=-1)
            is_far = distance > config["distance_threshold"]
            return -1.0 * is_far if config["reward_type"] == "sparse" else -distance

        return make_judge(reward_of, has_ended=None)

    def reset(self, seed: int) -> tuple[EnvpoolState, RawStep]:
        """envpool takes its seed once, when it is made."""
        overdue: Any = np.zeros(self.num_envs, bool) if self.ends_episodes else None
        observation, info = self.envs.reset()
        if self.picture_space is not None:
            observation = self.take_pictures()
        return EnvpoolState(self.handle, overdue), first_raw_step(observation, self.num_envs, info)

    def step_all(self, handle: Array, action: Array) -> tuple[Array, RawStep]:
        with jax.enable_x64(True):
            handle, result = self.xla_step(handle, action.astype(self.action_type))
            narrowed = jax.tree.map(lambda array: array.astype(narrow_type(array.dtype)), result)
        return handle, RawStep(*narrowed)

    def step_some(
        self, handle: Array, action: Array, active: Array, overdue: Array
    ) -> tuple[Array, RawStep]:
        """XLA cannot leave an environment out or reset one, so Python does, around episode ends."""
        shapes = jax.eval_shape(self.step_all, handle, action)

        def fill(whole: Any, ids: np.ndarray, rows: Any) -> None:
            for array, part in zip(jax.tree.leaves(whole), jax.tree.leaves(rows), strict=True):
                array[ids] = part

        def on_host(handle: Array, action: Array, active: Array, overdue: Array) -> Any:
            raw = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes[1])
            stepped = np.flatnonzero(np.asarray(active) & ~np.asarray(overdue)).astype("int32")
            restarted = np.flatnonzero(np.asarray(active) & np.asarray(overdue)).astype("int32")
            if stepped.size:
                actions = np.asarray(action, self.action_type)[stepped]
                fill(raw, stepped, self.envs.step(actions, stepped))
            if restarted.size:
                fill((raw.observation, raw.info), restarted, self.envs.reset(restarted))
            return handle, raw

        return io_callback(on_host, shapes, handle, action, active, overdue)

    def step(
        self, simulator: EnvpoolState, action: Array, active: Array | None
    ) -> tuple[EnvpoolState, TimeStep]:
        action = self.mapping.decode(action)
        everyone = jnp.ones(self.num_envs, bool)
        is_plain = active is None and simulator.overdue is None
        active = everyone if active is None else active
        overdue = ~everyone if simulator.overdue is None else simulator.overdue
        if is_plain:
            handle, raw = self.step_all(simulator.handle, action)
        else:
            handle, raw = jax.lax.cond(
                (active & ~overdue).all(),
                lambda: self.step_all(simulator.handle, action),
                lambda: self.step_some(simulator.handle, action, active, overdue),
            )
        simulator = simulator._replace(handle=handle)

        if self.ends_episodes:
            is_late = raw.info["elapsed_step"] >= self.episode_limit
            is_late &= ~(raw.terminated | raw.truncated)
            raw = raw._replace(truncated=raw.truncated | is_late)
            simulator = simulator._replace(overdue=jnp.where(active, is_late, overdue))
        if self.picture_space is not None:
            raw = raw._replace(observation=self.blank_pictures())
        step = make_step(self.mapping, raw, self.keys)
        if self.family == "atari":  # Whole games are reported, with scores that are not clipped.
            step = step._replace(
                report=step.report | {"return": raw.info["reward"]},
                game_over=(raw.info["terminated"] > 0) | step.truncated,
            )
        return simulator, step

    def take_pictures(self) -> np.ndarray:
        """(envs, channels, height, width), as `from_pixels` gives them."""
        return self.envs.render(env_ids=np.arange(self.num_envs)).transpose(0, 3, 1, 2)

    def blank_pictures(self) -> Array:
        return jnp.zeros((self.num_envs, *self.mapping.observation_space.shape), "uint8")

    def finish_repeats(
        self, simulator: EnvpoolState, step: TimeStep
    ) -> tuple[EnvpoolState, TimeStep]:
        if self.picture_space is None:
            return simulator, step

        def on_host(handle: Array) -> tuple[Array, np.ndarray]:
            return handle, self.take_pictures()

        shapes = (simulator.handle, self.blank_pictures())
        handle, pictures = io_callback(on_host, shapes, simulator.handle)
        observation = self.mapping.encode(pictures, (self.num_envs,))
        return simulator._replace(handle=handle), step._replace(observation=observation)

    def draw(self, simulator: EnvpoolState) -> Any:
        return self.envs.render(env_ids=[0])[0]

    def close(self) -> None:
        self.envs.close()


# ---- sources/gymnasium_copy.py -------------------------------------------------------------------
# One copy of a Gymnasium environment, made to give exactly what its spaces declare.

FAULT_KEY = "fault in a copy"  # of an info
REWARD_SPACE = spaces.Box(0, 1, (), np.float64)  # Only its shape and type count.
PLAIN_REWARDS = {float, int, np.float64, np.float32}  # which need no tidying


def seed_global_streams(seed: int) -> None:
    """Some environments draw on these."""
    python_random.seed(seed)
    np.random.seed(seed)


def tidy_array(name: str, space: Any, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """The array that a space declares, from anything that has one reading as it."""
    shape = batch + space.shape
    array = np.array(value)
    is_numeric = array.dtype.kind in "biuf"
    has_shape = array.squeeze().shape == tuple(size for size in shape if size != 1)
    if is_numeric and has_shape:
        converted = array.astype(space.dtype)
        if space.dtype.kind == "f" or (converted == array).all():
            return converted.reshape(shape)
    raise UsageError(f"its {name} was {value!r:.80}. Give {space.dtype}, shape {shape}")


def tidy_observation(mapping: SpaceMap, observation: Any, batch: tuple[int, ...] = ()) -> Any:
    space = mapping.observation_space
    is_array = type(observation) is np.ndarray and space.shape is not None
    if is_array and observation.shape == batch + space.shape and observation.dtype == space.dtype:
        return observation
    leaves = [tidy_array(*part, batch) for part in parts(space, observation)]
    return jax.tree.unflatten(jax.tree.structure(mapping.blank), leaves)


def require_no_statistics(env: Any) -> None:
    """A wrapper's running statistics are saved nowhere, and would start anew in each evaluation."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        require(
            not {"obs_rms", "return_rms"} & vars(env).keys(),
            f"its wrapper {type(env).__name__} keeps running statistics, which a run can neither "
            "save nor hand to its evaluation. Leave it out: the learner normalises by itself",
        )
        env = env.env


class MaskInInfo(gymnasium.Wrapper):
    """Keeps a Dict's mask in sight, whatever later wrappers make of the observation."""

    def __init__(self, env: gymnasium.Env, key: str) -> None:
        super().__init__(env)
        self.key = key

    def reset(self, **arguments: Any) -> tuple[Any, Record]:
        observation, info = self.env.reset(**arguments)
        return observation, info | {MASK_KEY: observation[self.key]}

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return observation, *rest, info | {MASK_KEY: observation[self.key]}


class TidyCopy(gymnasium.Wrapper):
    """Gives only what its space declares and the info to log, and hands on a fault as data."""

    def __init__(
        self,
        spec: EnvSpec,
        wrappers: list[Callable],
        flags: Flags,
        options: Record,
        seed: int,
        parent: int,
    ) -> None:
        self.is_worker = os.getpid() != parent
        if self.is_worker:  # SIGTERM is for the run, and for this copy's own children.
            seed_global_streams(seed)
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        unchecked = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
        env = gymnasium.make(unchecked, **options)
        self.episode_limit = env.spec and env.spec.max_episode_steps
        key = mask_key_in(getattr(env.observation_space, "spaces", ()))
        if wrappers and key and flags.action_masks:
            env = MaskInInfo(env, key)
        for wrapper in wrappers:
            env = wrapper(env)
            self.episode_limit = env.spec and env.spec.max_episode_steps
        super().__init__(env)
        if not flags.resume:  # A run that began with such a wrapper may go on as it was.
            require_no_statistics(env)
        self.mapping = SpaceMap(env.observation_space, env.action_space, flags)
        self.repeats = flags.action_repeat
        self.keys = info_keys(flags)
        self.mask_source: str | None = None  # once it has given one

    def read_mask(self, observation: Any, info: Record) -> Record:
        """An info with its mask, encoded, or an empty one."""
        mapping = self.mapping
        if not mapping.may_have_mask:
            return {}
        if mapping.mask_key:
            mask = observation[mapping.mask_key]
        elif self.env.has_wrapper_attr(MASK_METHOD):
            self.mask_source = f"{MASK_METHOD}()"
            mask = self.env.get_wrapper_attr(MASK_METHOD)()
        elif (key := mask_key_in(info)) and info[key] is not None:
            self.mask_source = f"info[{key!r}]"
            mask = info[key]
        else:
            return {}
        return {MASK_KEY: mapping.encode_mask(mask).astype("float32")}

    def reset(self, **arguments: Any) -> tuple[Any, Record]:
        try:
            result = self.env.reset(**arguments)
            require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM_CLAUSE)
            observation, info = result
            return tidy_observation(self.mapping, observation), self.read_mask(observation, info)
        except BaseException as error:
            return self.mapping.blank, {FAULT_KEY: tuple(describe_fault(error))}

    def note_info(self, info: Record, numbers: Record) -> None:
        """Add one step's values to those of the same action so far."""
        for name, key in self.keys.items():
            value = float(read_info(info, key))
            if not math.isnan(value):
                is_sum = name != key
                numbers[name] = value + (numbers.get(name, 0) if is_sum else 0)

    def repeat_action(self, action: Any) -> RawStep:
        """Until the episode ends, or the action is no longer legal."""
        total = 0.0
        numbers: Record = {}
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(action.copy())
            if type(reward) not in PLAIN_REWARDS:
                reward = tidy_array("reward", REWARD_SPACE, reward)
            total += float(reward)
            if info:
                self.note_info(info, numbers)
            if terminated or truncated:
                masks = {}
                break
            masks = self.read_mask(observation, info)
            is_repeated = masks and self.repeats > 1
            if is_repeated and not is_legal(self.mapping.indices_of(action), masks[MASK_KEY]):
                break
        return RawStep(
            observation=tidy_observation(self.mapping, observation),
            reward=total,
            terminated=bool(terminated),
            truncated=bool(truncated),
            info=numbers | masks,
        )

    def step(self, action: Any) -> RawStep:
        try:
            return self.repeat_action(action)
        except BaseException as error:
            fault = {FAULT_KEY: tuple(describe_fault(error))}
            return RawStep(self.mapping.blank, 0.0, terminated=False, truncated=False, info=fault)

    def close(self) -> None:
        with surviving("Closing the environment"):
            self.env.close()
        if self.is_worker:
            end_processes(psutil.Process().children())


# ---- sources/gymnasium_making.py -----------------------------------------------------------------
# From an id and some wrappers to a vector of Gymnasium environments.


def is_environment_maker(env_id: str) -> bool:
    """Whether module:Name is a class, or was given from Python, and so is in no registry."""
    if is_from_python(env_id):
        return callable(import_name(env_id))
    module, _, name = env_id.rpartition(":")
    found: Any = getattr(import_name(module), name, None) if module else None
    is_class = inspect.isclass(found) and issubclass(found, gymnasium.Env)
    return is_class and name not in gymnasium.registry


def find_spec(env_id: str) -> EnvSpec:
    if is_environment_maker(env_id):
        return EnvSpec("Unregistered", entry_point=import_name(env_id))
    return gymnasium.spec(env_id.rpartition(":")[2])


def wrap(wrapper: Callable, arguments: list[Any], options: Record, env: Any) -> Any:
    return wrapper(env, *arguments, **options)


def makers_of_copies(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> list[Callable]:
    wrappers: list[Callable] = [
        partial(wrap, import_name(call.path), call.arguments, call.options)
        for call in map(read_wrapper, flags.env_wrappers)
    ]
    return [
        partial(TidyCopy, spec, wrappers, flags, options, seed + index, os.getpid())
        for index in range(flags.num_envs)
    ]


def make_copies(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> Any:
    makers = makers_of_copies(spec, flags, seed, options)
    if not flags.async_envs:
        return gymnasium.vector.SyncVectorEnv(makers, copy=False)
    with hiding_signals():  # They are spawned, since a fork would copy the locks of JAX's threads.
        return gymnasium.vector.AsyncVectorEnv(makers, context="spawn", daemon=False)


def make_native_vector(spec: EnvSpec, flags: Flags, options: Record) -> Any:
    if "ale_py" in str(spec.vector_entry_point):  # Its vector would clip the game's score.
        options = {"reward_clipping": False} | options
    with hiding_signals():
        return gymnasium.make_vec(spec, flags.num_envs, **options)


# ---- sources/gymnasium_source.py -----------------------------------------------------------------
# Gymnasium: a vector of environments in Python, called back from compiled code.

FAR_FROM_ZERO = 1e4  # From here on, float32 blurs the small changes in a value.
SAME_STEP_KEYS = {"final_obs", "final_observation", "terminal_observation"}
NEXT_STEP_CLAUSE = (
    "its vector must reset in the step after an episode ends (AutoresetMode.NEXT_STEP)"
)
LATE_MASK_CLAUSE = f"its step gives an action mask, but its reset none. Add one, {IGNORE_MASKS}"


def raise_fault_in(info: Any) -> None:
    require(isinstance(info, dict), "its vector must give one info, a dict of arrays")
    if FAULT_KEY in info:
        raise FaultFound(*next(filter(None, info[FAULT_KEY])))


class GymnasiumSource(Source):
    name = "gymnasium"
    steps_in_python = True
    takes_wrappers = True

    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        spec = find_spec(flags.env_id)
        needs_copies = flags.action_repeat > 1 or flags.async_envs or bool(flags.env_wrappers)
        self.is_native = spec.vector_entry_point is not None and not needs_copies
        multiprocessing.resource_tracker.ensure_running()  # It would unblock signals as it starts.
        if self.is_native:
            self.envs = make_native_vector(spec, flags, options)
            self.episode_limit = options.get("max_episode_steps", spec.max_episode_steps)
            self.keys = info_keys(flags)
            if not flags.resume:
                require_no_statistics(self.envs)
        else:
            self.envs = make_copies(spec, flags, seed, options)
            self.episode_limit = self.envs.call("episode_limit")[0]
            self.keys = {name: name for name in info_keys(flags)}  # Each copy has read its own.

        declared_mode = self.envs.metadata.get("autoreset_mode")
        mode = gymnasium.vector.AutoresetMode(declared_mode or "NextStep")
        require(mode.name == "NEXT_STEP", NEXT_STEP_CLAUSE)
        self.is_mode_unknown = declared_mode is None
        self.mapping = SpaceMap(
            self.envs.single_observation_space, self.envs.single_action_space, flags
        )
        self.num_envs = flags.num_envs
        self.frame_rate = self.envs.metadata.get("render_fps") or 30

        is_stock = str(spec.entry_point).startswith("gymnasium.") and "render_mode" not in options
        self.takes_any_thread = flags.async_envs or (is_stock and not flags.env_wrappers)
        self.is_serving = False
        self.actions: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[TimeStep] = queue.SimpleQueue()
        self.error: BaseException | None = None
        self.unused_reset: dict[int, Any] = {}  # by its seed: one that was made to look for a mask
        self.make_copy = makers_of_copies(spec, flags, seed, options)[0]
        self.judged_copy: Any = None  # in this process, where the vector's own are not

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        module = env_id.rpartition(":")[0]
        if not module:
            return gymnasium.registry
        if is_environment_maker(env_id):
            return [env_id]
        return [f"{module}:{name}" for name in gymnasium.registry]

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**10 if flags.async_envs else 2**14

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        """The presets of envpool's other families were tuned for its speed."""
        is_toy = str(find_spec(env_id).entry_point).startswith("gymnasium.envs.toy_text")
        return ["toy_text"] if is_toy else []

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        if is_from_python(env_id):
            return []
        spec = find_spec(env_id)
        makers = filter(None, [spec.entry_point, spec.vector_entry_point])
        return [
            maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
            for maker in makers
        ]

    def tidy_native(self, raw: RawStep) -> RawStep:
        """What each single copy does for itself."""
        batch = (self.num_envs,)
        info = raw.info
        if self.mapping.mask_source == f"{MASK_METHOD}()":
            info = info | {MASK_KEY: np.asarray(getattr(self.envs.unwrapped, MASK_METHOD)())}
        return RawStep(
            observation=tidy_observation(self.mapping, raw.observation, batch),
            reward=tidy_array("reward", REWARD_SPACE, raw.reward, batch),
            terminated=np.asarray(raw.terminated),
            truncated=np.asarray(raw.truncated),
            info=info,
        )

    def take(self, raw: RawStep) -> TimeStep:
        is_overlooked = self.mapping.may_have_mask and not self.mapping.mask_source
        require(not (is_overlooked and mask_key_in(raw.info)), LATE_MASK_CLAUSE)
        step = make_step(self.mapping, raw, self.keys)
        Magnitudes.of(step).check(self.mapping.observation_space)
        return step

    def reset_vector(self, seed: int) -> RawStep:
        result = self.envs.reset(seed=seed)
        require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM_CLAUSE)
        observation, info = result
        raise_fault_in(info)
        return first_raw_step(observation, self.num_envs, info)

    def find_mask_source(self, seed: int) -> str | None:
        if self.is_native and hasattr(self.envs.unwrapped, MASK_METHOD):
            return f"{MASK_METHOD}()"
        first = self.unused_reset[seed] = self.reset_vector(seed)
        if not self.is_native:
            return self.envs.call("mask_source")[0]
        key = mask_key_in(first.info)
        return f"info[{key!r}]" if key else None

    def find_judge(self) -> Judge | None:
        if self.is_native:
            task = self.envs.unwrapped
        elif self.mapping.flags.async_envs:
            task = self.judged_copy = self.make_copy()
        else:
            task = self.envs.envs[0]

        def for_batches(name: str) -> Any:
            if self.is_native:
                return BatchedMethod(getattr(task, name)) if hasattr(task, name) else None
            return (
                BatchedMethod(task.get_wrapper_attr(name)) if task.has_wrapper_attr(name) else None
            )

        def note_fault(error: Exception) -> None:
            self.error = error

        if not (reward_of := for_batches("compute_reward")):
            return None
        judge = make_judge(reward_of, for_batches("compute_terminated"))
        return judge_on_host(judge, self.mapping.observation_space["achieved_goal"], note_fault)

    def reset(self, seed: int) -> tuple[None, RawStep]:
        first = self.unused_reset.pop(seed, None) or self.reset_vector(seed)
        self.unused_reset.clear()
        if self.is_native:
            first = self.tidy_native(first)
        self.last = self.take(first)
        return None, first

    def step_vector(self, action: np.ndarray) -> TimeStep:
        observation, reward, terminated, truncated, info = self.envs.step(
            self.mapping.decode(action)
        )
        raise_fault_in(info)
        raw = RawStep(observation, reward, terminated, truncated, info)
        step = self.take(self.tidy_native(raw) if self.is_native else raw)
        if self.is_mode_unknown:  # A step that only resets pays nothing, and ends nothing.
            has_played = self.last.done & ((step.reward != 0) | step.done)
            require(not (has_played.any() or SAME_STEP_KEYS & info.keys()), NEXT_STEP_CLAUSE)
        return step

    def try_out(self, seed: int) -> None:
        """This also finds the values that are measured from an origin."""
        _, first = self.reset(seed)
        goals = [f"observation[{key!r}]" for key in GOAL_KEYS]  # They are compared with each other.
        for name, space, value in parts(self.mapping.observation_space, first.observation):
            values = value.reshape(self.num_envs, -1).astype(float)
            is_far = abs(values).min(axis=0) > FAR_FROM_ZERO
            if isinstance(space, spaces.Box) and is_far.any() and name not in goals:
                self.mapping.flags.observation_origin[name] = (is_far * values[0]).tolist()
        if not hasattr(self.envs, "state_dict"):  # What a vector remembers must be of training.
            action = np.zeros((self.num_envs, self.mapping.action_size), "int8")
            if self.mapping.mask_source:
                action = random_actions(self.mapping, action, self.last.action_mask)
            self.step_vector(action)

    def step_on_host(self, action: np.ndarray) -> TimeStep:
        """Compiled code cannot be left midway. After a fault or a signal, no step is valid."""
        is_stopping = self.is_serving and STOP_REQUEST.is_made
        if self.error is None and not is_stopping:
            try:
                self.last = self.step_vector(action)
                return self.last
            except BaseException as error:
                self.error = error
        return self.last._replace(valid=~self.last.valid)  # The last real one was valid.

    def ask_for_step(self, action: Array) -> TimeStep:
        """Called on one of XLA's threads."""
        if self.takes_any_thread or not self.is_serving:  # That saves two changes of thread.
            return self.step_on_host(np.asarray(action))
        self.actions.put(np.asarray(action))
        return self.answers.get()

    def call(self, compiled: Callable, *inputs: Any) -> Any:
        """Many simulators work only on the thread that made them, so a helper runs the program."""
        with ThreadPoolExecutor(1) as helper:
            self.is_serving = True
            future = helper.submit(lambda: jax.block_until_ready(compiled(*inputs)))
            future.add_done_callback(lambda _: self.actions.put(None))
            while (action := self.actions.get()) is not None:
                self.answers.put(self.step_on_host(action))
            self.is_serving = False
        return future.result()

    def step(self, simulator: None, action: Array, active: Array | None) -> tuple[None, TimeStep]:
        def fill(_context: Any, buffers: TimeStep, action: Array) -> None:
            values = jax.tree.leaves(self.ask_for_step(action))
            for buffer, value in zip(jax.tree.leaves(buffers), values, strict=True):
                np.asarray(buffer)[...] = value

        if jax.default_backend() == "cpu":  # It can lend its buffers. Copies outlast many steps.
            return None, buffer_callback(fill, self.last, has_side_effect=True)(action)
        return None, io_callback(self.ask_for_step, self.last, action)

    def raise_fault(self) -> None:
        if self.error:
            raise self.error

    def draw(self, simulator: None) -> Any:
        return self.envs.render()[0]

    def save_state(self) -> Any:
        return self.envs.state_dict() if hasattr(self.envs, "state_dict") else None

    def load_state(self, state: Any) -> None:
        self.envs.load_state_dict(state)
        self.unused_reset.clear()

    def close(self) -> None:
        """After losing a worker, Gymnasium's own close would raise, or wait for ever."""
        if self.judged_copy:
            self.judged_copy.close()
        vector = self.envs.unwrapped
        is_async = isinstance(vector, gymnasium.vector.AsyncVectorEnv)
        is_in_a_call = is_async and vector._state.name != "DEFAULT"
        if not is_in_a_call:
            with surviving("Closing the environment"), contextlib.suppress(*LOST_WORKER_ERRORS):
                self.envs.close()
        if is_async:
            end_processes(worker for worker in vector.processes if worker.is_alive())
        vector.closed = True  # or its finaliser would try again


# ---- sources/jax_source.py -----------------------------------------------------------------------
# JAX: an environment with gymnax's interface, vectorised on the device.

TRIAL_STEPS = 2100  # for which a user's class is played at random: two episodes of most tasks
JAX_PROTOCOL = (
    "step must return observation, state, reward, terminated, truncated, info, reset at an "
    "episode's end, and keep info['final_observation']. jitrl.envs.episodes does all that"
)
INFO_MASK_CLAUSE = (
    "its action mask is only in the info of a step, so an episode's first action would have none. "
    f"Put it in a Dict observation, or add the method {MASK_METHOD}(state), {IGNORE_MASKS}"
)


@functools.cache
def offered_jax_envs() -> dict[str, str]:
    """Installed packages offer one class under an id, or a dict of many under the start of a/b."""
    offers = importlib.metadata.entry_points(group="jitrl.jax_envs")
    return {offer.name: offer.value for offer in offers}


def offered_jax_tasks(env_id: str) -> list[str]:
    """The ids of the dict that this one points into, if it points into one."""
    offer = env_id.partition("/")[0]
    tasks = import_name(offered_jax_envs()[offer]) if offer in offered_jax_envs() else None
    return [f"{offer}/{task}" for task in tasks] if isinstance(tasks, dict) else []


def find_jax_class(env_id: str) -> Any:
    offer, _, task = env_id.partition("/")
    if offer in offered_jax_envs():
        found = import_name(offered_jax_envs()[offer])
        return found[task] if task else found
    if ":" in env_id:
        return import_name(env_id)
    env, _ = import_name("gymnax").make(env_id)
    return type(env)


def make_jax_env(kind: Any, options: Record) -> tuple[Any, Any]:
    """The environment and its parameters. Options go to the constructor if that takes them."""
    accepted = inspect.signature(kind).parameters
    takes_all = "overrides" in accepted
    arguments = {name: options[name] for name in options if takes_all or name in accepted}
    changes = {name: options[name] for name in options if name not in arguments}
    env = kind(**arguments)
    params: Any = getattr(env, "default_params", None)
    if changes:
        require(dataclasses.is_dataclass(params), f"it takes no {list(changes)}")
        params = dataclasses.replace(params, **changes)
    return env, params


def as_gymnasium_space(space: Any, params: Any) -> spaces.Space:
    if callable(space):
        space = space(params)
    if isinstance(space, spaces.Space):
        return space
    return import_name("gymnax.environments.spaces:gymnax_space_to_gym_space")(space)


def keeps_its_form(before: Any, after: Any) -> bool:
    """Whether a loop can carry it: every array has the same shape, and needs no wider type."""
    old_arrays = jax.tree.leaves(before)
    new_arrays = jax.tree.leaves(after)
    return len(old_arrays) <= len(new_arrays) and all(
        old.shape == new.shape and old.dtype == jnp.result_type(old, new)
        for old, new in zip(old_arrays, new_arrays, strict=False)
    )


def with_firm_type(array: Array) -> Array:
    """One made from a Python number would change its type in a step, which compiles all again."""
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


class JaxState(NamedTuple):
    key: Array
    task: Any  # the environments' own state
    observation: Any  # of that state, which after an episode's end is the next one's first
    has_ended: Array  # The environment has reset itself, and the next step only shows that.


class JaxSource(Source):
    name = "jax"
    is_pure = True

    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        kind = find_jax_class(flags.env_id)
        if options.pop("render_mode", None) and not hasattr(kind, "draw"):
            is_offered = flags.env_id in offered_jax_envs()
            twin = "backend envpool" if is_offered else "id with a Gymnasium twin"
            raise UsageError(f"it has no pictures. Add --eval-env-{twin}")
        self.env, self.params = make_jax_env(kind, options)
        self.mapping = SpaceMap(
            as_gymnasium_space(self.env.observation_space, self.params),
            as_gymnasium_space(self.env.action_space, self.params),
            flags,
        )
        self.num_envs = flags.num_envs
        self.keys = info_keys(flags)
        gymnax_limit = getattr(self.params, "max_steps_in_episode", None)
        self.episode_limit = getattr(self.params, "max_episode_steps", gymnax_limit)
        self.frame_rate = getattr(self.env, "frame_rate", 30)
        self.start_all = jax.jit(self.start, static_argnames="size", compiler_options=RUN_ONCE)

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        if ":" in env_id:
            import_name(env_id)
            return [env_id]
        if tasks := offered_jax_tasks(env_id):
            return tasks
        offered = list(offered_jax_envs())
        if env_id in offered:
            return offered
        remedy = f"Install it, or give module:Class or one of {offered}."
        return offered + list(import_name("gymnax", remedy).registered_envs)

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**20

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        return getattr(find_jax_class(env_id), "family", "").split()

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        return dict(getattr(find_jax_class(env_id), "default_flags", {}))

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        return [] if is_from_python(env_id) else [find_jax_class(env_id).__module__]

    def own_state(self, task: Any) -> Any:
        """The one that the user's code made, where jitrl.envs.episodes has wrapped it."""
        return self.env.own_state(task) if hasattr(self.env, "own_state") else task

    def find_mask_source(self, seed: int) -> str | None:
        if hasattr(self.env, MASK_METHOD):
            return f"{MASK_METHOD}(state)"
        start = self.start_all.eval_shape(seed, size=self.num_envs)
        name = mask_key_in(dir(self.own_state(start.task)))
        return f"state.{name}" if name else None

    def mask_of(self, observation: Any, task: Any, size: int) -> Any:
        """For the action that this state is about to get, or None."""
        if not self.mapping.mask_source:
            return None
        state = self.own_state(task)
        if self.mapping.mask_key:
            mask = observation[self.mapping.mask_key]
        elif method := getattr(self.env, MASK_METHOD, None):
            params = [self.params] if len(inspect.signature(method).parameters) > 1 else []
            mask = jax.vmap(lambda one: method(one, *params))(state)
        else:
            mask = getattr(state, str(mask_key_in(dir(state))))
        return self.mapping.encode_mask(mask, (size,))

    def find_judge(self) -> Judge | None:
        def for_batches(name: str) -> Any:
            method = getattr(self.env, name, None)
            return method and jax.vmap(with_two_arguments(method, self.params))

        reward_of = for_batches("compute_reward")
        return reward_of and make_judge(reward_of, for_batches("compute_terminated"))

    def start(self, seed: Array, size: int) -> JaxState:
        keys = jax.random.split(jax.random.PRNGKey(seed), size + 1)
        result = jax.vmap(lambda key: self.env.reset(key, self.params))(keys[1:])
        require(type(result) is tuple and len(result) == 2, "reset must return observation, state")
        observation, task = jax.tree.map(with_firm_type, result)
        return JaxState(keys[0], task, observation, has_ended=jnp.zeros(size, bool))

    def reset(self, seed: int) -> tuple[JaxState, RawStep]:
        simulator = self.start_all(seed, size=self.num_envs)
        mask = self.mask_of(simulator.observation, simulator.task, self.num_envs)
        return simulator, first_raw_step(simulator.observation, self.num_envs, {MASK_KEY: mask})

    def step(
        self, simulator: JaxState, action: Array, active: Array | None
    ) -> tuple[JaxState, TimeStep]:
        keys = jax.random.split(simulator.key, len(action) + 1)
        step_keys = keys[1:]
        if is_on_several_devices():
            step_keys = jax.random.split(own_key(keys[1]), len(action))
        step_all = jax.vmap(self.env.step, (0, 0, 0, None))
        result = step_all(step_keys, simulator.task, self.mapping.decode(action), self.params)
        require(len(result) == 6, f"its step returns {len(result)} values. {JAX_PROTOCOL}")
        observation, task, reward, terminated, truncated, info = result
        has_final = "final_observation" in (info or ())
        require(has_final, f"it gives no final_observation. {JAX_PROTOCOL}")
        held = (simulator.observation, simulator.task)
        require(keeps_its_form(held, (observation, task)), "its shapes or types change in a step")
        is_overlooked = self.mapping.may_have_mask and not self.mapping.mask_source
        require(not (is_overlooked and mask_key_in(info)), INFO_MASK_CLAUSE)

        done = jnp.logical_or(terminated, truncated).ravel()
        seen = select(done, info["final_observation"], observation)
        seen = select(simulator.has_ended, simulator.observation, seen)
        raw = RawStep(seen, reward, terminated, truncated, info)

        is_paused = jnp.zeros_like(done) if active is None else ~active
        observation, task = select(simulator.has_ended | is_paused, held, (observation, task))
        has_ended = jnp.where(is_paused, simulator.has_ended, done & ~simulator.has_ended)
        step = make_step(self.mapping, raw, self.keys, self.mask_of(observation, task, len(action)))
        return JaxState(keys[0], task, observation, has_ended), step

    def try_out(self, seed: int) -> None:
        """A user's class is played at random, to see that it resets itself."""
        if ":" not in self.mapping.flags.env_id:
            return
        noises: Any = np.random.default_rng(0).random((TRIAL_STEPS, 1, self.mapping.action_size))

        def digest(frame: Any) -> Array:
            """An image would take too much room, and counts by its rows' sums."""
            vector, images = self.mapping.split(frame)
            return jnp.hstack([vector, *(image.sum(axis=(2, 3)) for image in images)])

        def play(simulator: JaxState, noise: Array) -> tuple[JaxState, tuple[Array, Array]]:
            mask = self.mask_of(simulator.observation, simulator.task, size=1)
            action = random_actions(self.mapping, noise, mask)
            following, step = self.step(simulator, action, None)
            return following, (digest(step.observation), step.done & ~simulator.has_ended)

        start = self.start_all(0, size=1)
        seen, done = jax.device_get(jax.lax.scan(play, start, noises)[1])
        ends = np.flatnonzero(done[:-1])
        if ends.size and ends[0] > 0:
            first = digest(self.mapping.encode(jax.device_get(start.observation), (1,)))
            stays_put = (seen[ends] == seen[ends + 1]).all() and (seen[ends] != first).any()
            ends_at_once = len(ends) > 10 and np.diff(ends).max() == 2
            require(
                not (stays_put or ends_at_once), f"it does not reset itself. Its {JAX_PROTOCOL}"
            )

    def draw(self, simulator: JaxState) -> Any:
        first = jax.tree.map(lambda array: array[0], simulator.task)
        return self.env.draw(first, self.params)


# ---- sources/finding.py --------------------------------------------------------------------------
# Which source serves an id.

SOURCES: dict[str, type[Source]] = {
    EnvpoolSource.name: EnvpoolSource,
    GymnasiumSource.name: GymnasiumSource,
    JaxSource.name: JaxSource,
}


def candidate_sources(env_id: str, backend: str, has_wrappers: bool) -> list[type[Source]]:
    """In the order in which they are asked."""
    if backend != "auto":
        return [SOURCES[backend]]
    if offered_jax_tasks(env_id):
        return [JaxSource]
    if has_wrappers or ":" in env_id:
        return [GymnasiumSource]
    return [EnvpoolSource, GymnasiumSource]


def find_source(env_id: str, backend: str, has_wrappers: bool = False) -> type[Source]:
    known: list[str] = []
    for source in candidate_sources(env_id, backend, has_wrappers):
        ids = source.ids_like(env_id)
        if env_id in ids:
            return source
        known += ids
    name = env_id.rpartition(":")[2]
    nearest = nearest_names(name, (each.rpartition(":")[2] for each in known))
    where = "" if backend == "auto" else f" for {backend}"
    raise UsageError(f"Unknown environment {name!r}{where}. Nearest: {nearest}.")


# ---- environment.py ------------------------------------------------------------------------------
# Any source as the vocabulary's Simulator: one convention for episodes, repeats and reports.


class SimulatorState(NamedTuple):
    source: Any
    remainders: dict[str, Array]  # what float32 has rounded off each of the episodes' totals


class Environment(SpaceMap):
    """`num_envs` copies of a task, stepped together inside compiled code."""

    mean_over_devices = staticmethod(mean_over_devices)
    max_over_devices = staticmethod(max_over_devices)

    def __init__(self, flags: Flags, seed: int, pictures: bool = False) -> None:
        self.env_id = flags.env_id
        self.num_envs = flags.num_envs
        self.seed = seed
        self.keys = info_keys(flags)
        self.totals = ["return", "length", *(f"{key}_sum" for key in flags.log_info_sum)]
        self.global_streams = (python_random.getstate(), np.random.get_state())
        seed_global_streams(seed)

        shown = json.dumps(shareable(flags.env_kwargs))
        refusal = f"Cannot make {flags.env_id} on {flags.env_backend} with {shown}"
        with self.blaming("as it started", refusal):
            options = environment_options(flags)
            if pictures:
                options["render_mode"] = "rgb_array"
            self.source = SOURCES[flags.env_backend](flags, seed, options)
        mapping = self.source.mapping
        with contextlib.ExitStack() as unless_opened, self.blaming("during a reset"):
            unless_opened.callback(self.close)
            if mapping.may_have_mask and not mapping.mask_source:
                mapping.mask_source = self.source.find_mask_source(seed)
            # A repeat's reward is a sum, which no two goals explain.
            may_judge = has_goal_keys(mapping.observation_space) and flags.action_repeat == 1
            self.goal_judge = self.source.find_judge() if may_judge else None
            unless_opened.pop_all()
        self.has_goals = self.goal_judge is not None
        super().__init__(
            mapping.observation_space, mapping.action_space, flags, mapping.mask_source
        )

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.observation_shape))
        seen = f"an image of {shape} through the CNN" if self.has_images else f"a vector of {shape}"
        if isinstance(self.actor_inputs, np.ndarray):
            seen += f" ({len(self.actor_inputs)} for the actor)"
        for index, image in enumerate(self.image_shapes if self.has_cameras else []):
            seen += f", an image of {' x '.join(map(str, image))}"
            seen += "" if index in self.actor_images else " (not for the actor)"
        if self.frames > 1:
            seen += f" over {self.frames} frames"
        mask = f" masked by {self.mask_source}" if self.mask_source else ""
        limit = self.source.episode_limit
        ending = f"an episode limit of {limit}" if limit else "no episode limit"
        return f"{seen}, actions in {one_line(self.action_space)}{mask}, {ending}"

    def blaming(self, when: str, refusal: str | None = None) -> contextlib.AbstractContextManager:
        return blaming(self.env_id, when, refusal)

    def close(self) -> None:
        """The global random streams go on as if it had never been."""
        self.source.close()
        python_state, numpy_state = self.global_streams
        python_random.setstate(python_state)
        np.random.set_state(numpy_state)

    def check(self, magnitudes: Magnitudes, when: str) -> None:
        """Stop at a fault in the steps of a call that has returned."""
        with self.blaming(when):
            self.source.raise_fault()
            magnitudes.check(self.observation_space)

    def judge(self, achieved: Array, goal: Array) -> tuple[Array, Array]:
        """The reward, and whether the goal is reached. (..., goal size), twice -> (...), twice."""
        assert self.goal_judge is not None
        shape = (-1, *self.observation_space["achieved_goal"].shape)
        with self.blaming("as its reward was compiled"):
            reward, reached = self.goal_judge(achieved.reshape(shape), goal.reshape(shape))
        return reward.reshape(goal.shape[:-1]), reached.reshape(goal.shape[:-1])

    def first_step(self) -> RawStep:
        """Of a reset, as the environment itself gives it."""
        with self.blaming("during a reset"):
            return self.source.reset(self.seed)[1]

    def reset(self, seed: int | None = None) -> EnvState:
        with self.blaming("during a reset"):
            source, raw = self.source.reset(self.seed if seed is None else seed)
            step = make_step(self, jax.device_get(raw), self.keys)
            Magnitudes.of(step).check(self.observation_space)
        zeros: Any = np.zeros(self.num_envs, "float32")
        valid = zeros.astype(bool)
        first = step._replace(
            observation=self.add_frame(self.zeros(valid.shape), step.observation, valid),
            valid=valid,
            report=step.report | {"length": zeros},
        )
        return EnvState(SimulatorState(source, dict.fromkeys(self.totals, zeros)), first)

    def add_repeat(self, before: Record, now: Record) -> Record:
        """The report of one action after another of its repeats. NaN stands for no value."""
        merged = {}
        for name, value in now.items():
            if name in self.totals:
                value = value + jnp.nan_to_num(before[name])
            merged[name] = jnp.where(jnp.isnan(value), before[name], value)
        return merged

    def repeat_action(self, source: Any, last: TimeStep, action: Array) -> tuple[Any, TimeStep]:
        """--action-repeat steps as one. An environment waits once its episode has ended, or
        once the action is no longer legal."""

        def repeat(index: int, so_far: tuple[Any, TimeStep]) -> tuple[Any, TimeStep]:
            source, before = so_far
            goes_on = ~last.done & ~before.done
            if self.mask_source:
                goes_on &= is_legal(action, before.action_mask)
            active = (index == 0) | goes_on
            source, now = self.source.step(source, action, active)
            now = now._replace(
                reward=before.reward + now.reward,
                report=self.add_repeat(before.report, now.report),
            )
            return source, select(active, now, before)

        unknown = jnp.full_like(last.reward, jnp.nan)
        nothing_yet = last._replace(
            observation=self.newest_frame(last.observation),
            reward=jnp.zeros_like(last.reward),
            report={name: unknown for name in last.report if name != "length"},
        )
        source, step = jax.lax.fori_loop(0, self.flags.action_repeat, repeat, (source, nothing_yet))
        return self.source.finish_repeats(source, step)

    def extend_reports(self, state: EnvState, raw: TimeStep, valid: Array) -> tuple[Record, Record]:
        """Each episode's report with this step in it, and the remainders of its totals."""
        last = state.last
        news = {name: jnp.where(valid, raw.report[name], jnp.nan) for name in self.keys}
        news["return"] = jnp.where(valid, raw.report["return"], 0)
        news["length"] = valid.astype(float)
        report = dict(raw.report)
        remainders = {}
        for name, value in news.items():
            before = jnp.where(last.game_over, jnp.nan, last.report[name])
            is_missing = jnp.isnan(value)
            if name in self.totals:
                remainder = jnp.where(last.game_over, 0, state.simulator.remainders[name])
                value, remainders[name] = add_with_remainder(
                    jnp.nan_to_num(before), remainder, jnp.where(is_missing, 0, value)
                )
            report[name] = jnp.where(is_missing, before, value)
        if BROKEN_NOTE in report:
            report[BROKEN_NOTE] = report[BROKEN_NOTE] * valid
        return report, remainders

    def step(self, state: EnvState, action: Array) -> EnvState:
        # A NaN can all but hang a simulator. It still stops the run, by way of the learner.
        action = jnp.nan_to_num(action)
        source = state.simulator.source
        with self.blaming("as it was compiled"):
            if self.flags.action_repeat == 1 or self.source.steps_in_python:
                source, raw = self.source.step(source, action, None)
            else:
                source, raw = self.repeat_action(source, state.last, action)

        # Some simulators repeat the last reward and info on the step that resets.
        valid = ~state.last.done & raw.valid
        report, remainders = self.extend_reports(state, raw, valid)
        step = TimeStep(
            observation=self.add_frame(state.last.observation, raw.observation, valid),
            reward=jnp.where(valid, raw.reward, 0),
            terminated=raw.terminated & valid,
            truncated=raw.truncated & valid,
            valid=valid,
            game_over=raw.game_over & valid,
            report=report,
            action_mask=raw.action_mask,
        )
        return EnvState(SimulatorState(source, remainders), step)


# ---- screen.py -----------------------------------------------------------------------------------
# The first environment's pictures, in a window or a video file.


class Window:
    """Shows pictures at real speed, until the user closes it."""

    def __init__(self, rate: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self.pygame = import_name("pygame", "Install pygame-ce.")
        self.rate = rate
        self.clock = self.pygame.time.Clock()
        driver = None
        with contextlib.suppress(self.pygame.error):
            self.pygame.display.init()
            driver = self.pygame.display.get_driver()
        is_visible = driver not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
        require(driver and is_visible, "--render needs a display. Use --capture-video instead.")

    def append_data(self, picture: np.ndarray) -> None:
        display = self.pygame.display
        if not display.get_init():
            return
        image = self.pygame.surfarray.make_surface(picture.swapaxes(0, 1))
        surface = display.get_surface() or display.set_mode(image.get_size())
        surface.blit(image, (0, 0))
        display.flip()
        self.clock.tick(self.rate)
        if any(event.type == self.pygame.QUIT for event in self.pygame.event.get()):
            self.close()

    def close(self) -> None:
        self.pygame.display.quit()


class Screen:
    """Takes each picture to whichever of a window and a video the flags ask for."""

    def __init__(self, flags: Flags, env: Environment, video: Path | None) -> None:
        self.env = env
        self.outputs: list[Any] = []
        rate = (flags.render_fps or env.source.frame_rate) / flags.action_repeat
        if flags.render:
            self.outputs.append(Window(rate))
        if flags.capture_video and video:
            video.parent.mkdir(exist_ok=True)
            open_video = import_name("imageio.v2:get_writer", "Install imageio[ffmpeg].")
            writer = open_video(video, fps=rate, macro_block_size=2, ffmpeg_log_level="error")
            self.outputs.append(writer)

    def draw(self, state: EnvState) -> np.ndarray:
        refusal = "The environment cannot be drawn for a window or a video (MuJoCo needs EGL)"
        with self.env.blaming("while a frame was drawn", refusal):
            return np.array(self.env.source.draw(state.simulator.source), np.uint8)

    def show(self, state: EnvState) -> None:
        picture = self.draw(state)
        for output in self.outputs:
            output.append_data(picture)

    def close(self) -> None:
        for output in self.outputs:
            output.close()


# ---- episodes.py ---------------------------------------------------------------------------------
# From the reports of episodes to metrics.

CUT_NOTE = "was cut short"  # a key of an evaluation's report
COUNTED_NOTES = {CUT_NOTE: "cut_episodes", BROKEN_NOTE: "non_finite_endings"}
TRAINING_NAMES = {"return": "episode_return", "length": "episode_length"}
# What the runtime logs under train/ or eval/, and so neither an info value nor an algorithm may.
RUNTIME_METRICS = {
    "return",
    "length",
    "episode_return",
    "episode_length",
    "return_std",
    "return_worst_tenth",
    "success_rate",
    "window",
    "steps_per_second",
    "mean_reward",
    "budget_spent",
    *COUNTED_NOTES.values(),
}


def average_reports(reports: Record, side: str, counted: set[str]) -> Metrics:
    """Each value's mean over the episodes, for the side "train" or "eval".

    An episode that lacks a sum, a success, or a flag that is only ever true counts as 0 there.
    `counted` remembers which keys have shown themselves to be such.
    """
    episodes = np.sum(reports["length"] > 0)
    if not episodes:
        return {}
    names = {"is_success": "success_rate"} | (TRAINING_NAMES if side == "train" else {})
    means = {}
    for key, values in reports.items():
        known = values[np.isfinite(values)].astype(float)
        if known.size and (key.endswith(("_sum", "is_success")) or (known == 1).all()):
            counted.add(key)
        count = episodes if key in counted else known.size
        if count:
            means[f"{side}/{names.get(key, key)}"] = known.sum() / count
    return means


def announce_evaluation(episodes: list[Metrics], step: int, counted: set[str]) -> Metrics:
    """Print the mean return of these episodes, and give all their metrics."""
    reports = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    counts = {name: int(np.sum(reports.pop(note, 0))) for note, name in COUNTED_NOTES.items()}
    metrics = average_reports(reports, "eval", counted)
    for key, values in reports.items():
        if key not in {"is_success", *counted} and np.isnan(values).any():
            warn_once(f"Some episodes have no info for {key}, and its mean leaves them out.")

    returns = np.sort(reports["return"])
    metrics["eval/return_std"] = returns.std()
    metrics["eval/return_worst_tenth"] = returns[: math.ceil(len(returns) / 10)].mean()
    metrics |= {f"eval/{name}": count for name, count in counts.items() if count}

    line = f"step {step:,}: return {returns.mean():.1f} ± {returns.std():.1f}"
    line += " in one episode" if len(returns) == 1 else f" over {len(returns)} episodes"
    if counts["cut_episodes"]:
        line += f", {counts['cut_episodes']} of them cut at --eval-max-episode-steps"
    say(line)
    return metrics


# ---- acting.py -----------------------------------------------------------------------------------
# A file's policy behind one function, whichever optional parts of the contract it has.

SUPPORTED = frozenset(NAMES_ABOVE.get("SUPPORTS", ()))
HAS_MEMORY = "act_with_memory" in NAMES_ABOVE


def require_support(part: str, need: str, remedy: str) -> None:
    require(part in SUPPORTED, f'{need}, and this file\'s SUPPORTS has no "{part}". {remedy}')


def require_playable(env: SpaceMap) -> None:
    name = env.flags.env_id
    if env.mask_source:
        need = f"{name} has an action mask, in {env.mask_source}"
        require_support("masks", need, "Use ppo.py, or give --no-action-masks.")
    if env.has_cameras:
        need = f"{name} has an image inside its observation"
        require_support("cameras", need, "Use ppo.py, or --env-wrappers to keep only the image.")


def can_sample() -> bool:
    return HAS_MEMORY or len(inspect.signature(NAMES_ABOVE["act"]).parameters) > 4


def fresh_memory(flags: Flags, env: SpaceMap, size: int) -> Any:
    """For so many episodes that are about to begin. None, for a file that has none."""
    return NAMES_ABOVE["init_memory"](flags, env, size) if HAS_MEMORY else None


def choose_actions(
    flags: Flags,
    env: SpaceMap,
    agent: Any,
    memory: Any,
    observation: Any,
    action_mask: Array | None = None,
    key: Array | None = None,
) -> tuple[Array, Any]:
    """The actions, and the memory after these observations."""
    keys = [] if key is None else [key]
    masks = {} if action_mask is None else {"action_mask": action_mask}
    if HAS_MEMORY:
        act_with_memory = NAMES_ABOVE["act_with_memory"]
        return act_with_memory(flags, env, agent, memory, observation, *keys, **masks)
    return NAMES_ABOVE["act"](flags, env, agent, observation, *keys, **masks), None


def probe_actions(flags: Flags, env: SpaceMap, agent: Any, observations: Any) -> Array:
    """With no mask. A policy with memory sees the observations in turn, as one episode."""
    if not HAS_MEMORY:
        return choose_actions(flags, env, agent, None, observations)[0]

    def step(memory: Any, observation: Any) -> tuple[Any, Array]:
        batch = jax.tree.map(lambda array: array[None], observation)
        actions, memory = choose_actions(flags, env, agent, memory, batch)
        return memory, actions[0]

    return jax.lax.scan(step, fresh_memory(flags, env, 1), observations)[1]


def exact_policy(flags: Flags, env: SpaceMap) -> Callable:
    """`probe_actions`, compiled without a GPU's short cuts in products."""
    return jax.default_matmul_precision("highest")(jax.jit(partial(probe_actions, flags, env)))


# ---- evaluation.py -------------------------------------------------------------------------------
# Playing an agent for a fixed set of episodes, on environments of their own.

STEPS_IN_PURE_CALL = 20  # Where steps are cheap, the host looks at them so many at a time.
SECONDS_BETWEEN_NEWS = 10


def make_evaluation_env(flags: Flags) -> Environment:
    """The environment that a run is scored on."""
    return Environment(evaluation_flags(flags), evaluation_seed(flags), wants_pictures(flags))


class Playing(NamedTuple):
    state: EnvState
    memory: Any  # of a policy that has any


def start_playing(env: Environment, seed: int | None = None) -> Playing:
    require_playable(env)
    return Playing(env.reset(seed), fresh_memory(env.flags, env, env.num_envs))


class PlayedSteps(NamedTuple):
    """What the host is told of a call. Arrays are (time, envs)."""

    game_over: Array
    report: dict[str, Array]
    magnitudes: Magnitudes


def play_steps(
    env: Environment, agent: Any, playing: Playing, seeds: Array
) -> tuple[Playing, PlayedSteps]:
    """A step for each seed, which is for sampled actions."""
    flags = env.flags

    def step(playing: Playing, seed: Array) -> tuple[Playing, TimeStep]:
        last = playing.state.last
        key = jax.random.PRNGKey(seed) if flags.eval_sample else None
        memory = select(last.valid, playing.memory, fresh_memory(flags, env, env.num_envs))
        action, memory = choose_actions(
            flags, env, agent, memory, last.observation, last.action_mask, key
        )
        state = env.step(playing.state, action)
        return Playing(state, memory), state.last

    playing, steps = jax.lax.scan(step, playing, seeds)
    return playing, PlayedSteps(steps.game_over, steps.report, Magnitudes.of(steps))


COMPILED_PLAYS: weakref.WeakKeyDictionary[Environment, Callable] = weakref.WeakKeyDictionary()


def compiled_play(env: Environment) -> Callable:
    """`play_steps`, which is compiled once for as long as the environment is kept."""
    if env not in COMPILED_PLAYS:
        play = partial(play_steps, weakref.proxy(env))
        COMPILED_PLAYS[env] = jax.jit(play, compiler_options=options_for_loops())
    return COMPILED_PLAYS[env]


def steps_in_a_call(env: Environment) -> int:
    return STEPS_IN_PURE_CALL if env.source.is_pure and not wants_pictures(env.flags) else 1


def warmed_up_env(flags: Flags, agent: Any) -> Environment:
    """A pure environment, with all compiled that an evaluation will call."""
    env = make_evaluation_env(flags)
    seeds = np.zeros(steps_in_a_call(env), int)
    compiled_play(env)(jax.device_put(agent), start_playing(env), seeds)
    return env


class EpisodeTally:
    """Each environment plays a fixed share of the episodes, or short ones would be favoured."""

    def __init__(self, episodes: int, num_envs: int, longest: int) -> None:
        self.owed = np.bincount(np.arange(episodes) % num_envs)
        self.is_playing = np.zeros(num_envs, bool)
        self.longest = longest
        self.reports: list[Metrics] = []

    def restart(self) -> None:
        self.is_playing = self.owed > 0

    def count(self, played: PlayedSteps) -> None:
        """An environment whose episode is cut waits for the next restart."""
        is_too_long = played.report["length"] >= self.longest
        for now, index in np.argwhere(played.game_over | is_too_long):
            if not self.is_playing[index]:
                continue
            has_ended = played.game_over[now, index]
            report = {key: float(values[now, index]) for key, values in played.report.items()}
            report.pop(STRAY_NOTE, None)
            report.pop(MASK_NOTE, None)
            self.reports.append(report | {CUT_NOTE: float(not has_ended)})
            self.owed[index] -= 1
            self.is_playing[index] = has_ended and self.owed[index] > 0


def evaluate(
    flags: Flags, agent: Any, video: Path | None = None, env: Environment | None = None
) -> list[Metrics]:
    """The reports of --eval-episodes episodes, seeded alike each time, or none if a signal came."""
    env = env or make_evaluation_env(flags)
    agent = jax.device_put(agent)
    play = compiled_play(env)
    length = steps_in_a_call(env)
    tally = EpisodeTally(flags.eval_episodes, env.num_envs, flags.eval_max_episode_steps)
    noise = np.random.default_rng(flags.seed)
    next_news = time.monotonic() + SECONDS_BETWEEN_NEWS

    with contextlib.closing(env), contextlib.closing(Screen(flags, env, video)) as screen:
        while tally.owed.any():
            if STOP_REQUEST.is_made:
                return []
            if not tally.is_playing.any():
                playing = start_playing(env, evaluation_seed(flags) + len(tally.reports))
                tally.restart()
            seeds = noise.integers(2**31, size=length)
            playing, played = env.source.call(play, agent, playing, seeds)
            played = jax.tree.map(np.asarray, played)
            env.check(played.magnitudes, "during evaluation")
            if wants_pictures(flags) and tally.is_playing[0]:
                screen.show(playing.state)
            tally.count(played)
            if time.monotonic() > next_news:
                next_news = time.monotonic() + SECONDS_BETWEEN_NEWS
                say(
                    f"evaluating: {len(tally.reports)} of {flags.eval_episodes} episodes, "
                    f"{played.report['length'].max():,.0f} steps into one"
                )
    return tally.reports


# ---- clock.py ------------------------------------------------------------------------------------
# How much of its budgets a run has spent, and how many iterations its next call may take.

LONGEST_CALL = 32  # iterations in one call of compiled code
# Signals and budgets are honoured between calls.
SECONDS_IN_A_CALL = 0.25
SECONDS_PLANNED_AHEAD = 0.6


@dataclasses.dataclass
class Progress:
    """The host's part of a checkpoint, since Python's integers do not overflow."""

    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_return: float | None = None
    env_state: Any = None


def share_spent(flags: Flags, step: int, seconds: float, start: float = 0.0) -> float:
    """Of the step budget or of the time after `start`, whichever is further spent."""
    share = 0.0
    if flags.total_timesteps is not None:
        share = float(np.interp(step, (0, flags.total_timesteps), (0, 1)))
    if flags.time_budget is not None:
        share = max(share, float(np.interp(seconds, (start, flags.time_budget), (0, 1))))
    return share


class Clock:
    """Keeps a run's progress, and knows what is due."""

    def __init__(
        self,
        flags: Flags,
        progress: Progress,
        launch_time: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.flags = flags
        self.progress = progress
        self.now = now
        self.launch_time = launch_time
        self.time_zero = launch_time - progress.seconds  # Budgets add up over resumes.
        self.stride = 1  # steps in an iteration
        self.pace = 0.0  # seconds that the last iterations took, each
        self.start_up = 0.0  # seconds from the launch to the first step, where schedules begin
        self.last_tick = now()
        self.next_save = math.inf

    def begin(self, stride: int, compile_seconds: float) -> None:
        """The first call is about to be made."""
        self.stride = stride
        self.progress.compile_seconds += compile_seconds
        self.last_tick = self.now()
        self.start_up = self.last_tick - self.launch_time
        self.note_save()

    def elapsed(self) -> float:
        return self.now() - self.time_zero

    def spent(self) -> float:
        """The share of the budget that is spent now, to which the progress is brought up."""
        self.progress.seconds = self.elapsed()
        return share_spent(self.flags, self.progress.step, self.progress.seconds)

    def seconds_left(self) -> float:
        spent = self.spent()
        step = self.progress.step + self.stride
        after_one_more = share_spent(self.flags, step, self.progress.seconds + self.pace)
        return self.pace * (1 - spent) / (after_one_more - spent or 1)

    def has_just_passed(self, interval: int, step: int | None = None) -> bool:
        """Whether the iteration that ends at this step passed a multiple of the interval."""
        step = self.progress.step if step is None else step
        return interval > 0 and step % interval < self.stride

    def is_save_due(self) -> bool:
        return self.now() >= self.next_save

    def note_save(self) -> None:
        self.next_save = self.now() + self.flags.checkpoint_every_seconds

    def plan(self, ahead: int, one_at_a_time: bool) -> list[float]:
        """The `spent` of each iteration in the next call, while `ahead` are still under way.

        It ends where the host has something to do, and is empty if that is next.
        """
        now = self.now()
        shares: list[float] = []
        for index in range(ahead, ahead + LONGEST_CALL):
            step = self.progress.step + index * self.stride
            wait = index * self.pace
            share = share_spent(self.flags, step, now + wait - self.time_zero, self.start_up)
            must_pause = (
                one_at_a_time
                or self.has_just_passed(self.flags.eval_every_steps, step)
                or now + wait >= self.next_save
                or len(shares) * self.pace > SECONDS_IN_A_CALL
                or wait > SECONDS_PLANNED_AHEAD
            )
            if share >= 1 or (index > 0 and must_pause):
                break
            shares.append(share)
        return shares

    def time_call(self, iterations: int) -> None:
        """A call has returned. Its iterations are taken to have been equally long."""
        self.pace = (self.now() - self.last_tick) / iterations

    def tick(self) -> None:
        """Count one of them."""
        self.last_tick += self.pace
        self.progress.step += self.stride
        self.progress.seconds = self.last_tick - self.time_zero

    def leave_out(self, seconds: float) -> None:
        """Time that is the budget's, but that no iteration took."""
        self.last_tick += seconds


# ---- run_folder.py -------------------------------------------------------------------------------
# A run's folder: its lock, its settings, its spaces, and the paths of its checkpoints.

STEP_DIGITS = 15  # in a checkpoint's name


class WrongFile(UsageError):
    """This file cannot play the run. The one that trained it can."""


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step_"))


class RunFolder:
    def __init__(self, path: str | Path, home: str = "") -> None:
        """A relative path starts at `home`, since an environment may change the working folder."""
        self.name = str(path)
        self.path = Path(home, path)
        self.resources = contextlib.ExitStack()

    def claim(self, is_resumed: bool) -> None:
        """Lock it until `close`. From now on, `path` follows the folder if that is moved."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [path.name for path in self.path.iterdir() if path.suffix != ".partial"]
            require(
                is_resumed or set(names) <= {".lock"},
                f"{self.name} is not empty. Give --resume or a new folder.",
            )
            lock = self.resources.enter_context(
                (self.path / ".lock").open("a")
            )  # writable, for NFS
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            descriptor = os.open(self.path, os.O_RDONLY)
        except BlockingIOError as error:
            raise UsageError(f"Another process has {self.name}.") from error
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UsageError(f"Cannot use {self.name} ({error}). Change --run-dir.") from error
        self.resources.callback(os.close, descriptor)
        if sys.platform == "linux":
            self.path = Path(f"/proc/self/fd/{descriptor}")

    def close(self) -> None:
        self.resources.close()

    def wrong_file(self, reason: str) -> WrongFile:
        has_script = (self.path / "script.py").exists()
        which = f", {Path(self.name, 'script.py')}" if has_script else ""
        return WrongFile(f"{reason} Use the file that trained it{which}.")

    def write_json(self, name: str, content: Record) -> None:
        text = json.dumps(content, allow_nan=False, indent=2)
        write_atomically(self.path / name, text.encode())

    def write_config(self, config: Record) -> None:
        """Twice, since without it no checkpoint can be opened."""
        self.write_json("config.json", config)
        self.write_json("config.backup", config)

    def read_config(self) -> Record:
        config = read_json(self.path / "config.json")
        is_sound = {"algorithm", "format"} <= config.keys()
        has_backup = (self.path / "config.backup").exists()
        require(
            is_sound and isinstance(config.get("settings"), dict),
            f"{self.name} holds no run: it has no sound config.json."
            + (" Copy its config.backup to that name." if has_backup else ""),
        )
        if config["algorithm"] != ALGORITHM:
            raise self.wrong_file(f"Use {config['algorithm']}.py, or a copy, for {self.name}.")
        require(
            config["format"] == FORMAT,
            f"{self.name} has format {config['format']}. Upgrade this file.",
        )
        return config

    def read_flags(self, whole: bool = False) -> Flags:
        """Unless they are wanted `whole`, another file's own settings are passed over: the probe
        in a checkpoint then shows whether this one acts the same without them."""
        config = self.read_config()
        stored = LEGACY | RUNTIME_LEGACY | config["settings"] | {"resume": None}
        known = vars(Flags()).keys()
        unknown = stored.keys() - known
        if not whole:
            unknown -= set(config.get("own_settings", []))
        if unknown:
            raise self.wrong_file(f"{self.name} has the settings {sorted(unknown)}.")
        values: Record = {}
        for name in known & stored.keys():
            values[name] = tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        return Flags(**values)

    def read_result(self) -> Record:
        return read_json(self.path / "result.json")

    def write_spaces(self, mapping: SpaceMap) -> None:
        both = {"observation": mapping.observation_space, "action": mapping.action_space}
        text = json.dumps(both | {"action_mask": mapping.mask_source}, default=describe_space)
        write_atomically(self.path / "spaces.json", text.encode())

    def read_spaces(self, flags: Flags) -> SpaceMap | None:
        """Those that it was trained on, if spaces.json is there and says which."""
        stored = read_json(self.path / "spaces.json")
        try:
            observations = read_space(stored["observation"])
            actions = read_space(stored["action"])
            return SpaceMap(observations, actions, flags, stored.get("action_mask"))
        except (LookupError, TypeError, ValueError, AttributeError, SyntaxError):
            return None

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.npz"

    def checkpoints(self) -> list[Path]:
        """Those of single steps, the newest first."""
        pattern = "checkpoints/step_" + "[0-9]" * STEP_DIGITS + ".npz"
        return sorted(self.path.glob(pattern), reverse=True)


# ---- checkpoints.py ------------------------------------------------------------------------------
# A learner as a NumPy archive: writing it, and reading it back as the same policy.

ROWS_IN_A_PIECE = 256  # of a replay buffer, as it is read
# The LEGACY of `Moments`: a checkpoint that lacks these of its arrays behaved as with zeros there.
LATER_ARRAYS = re.compile(r"(.*/)?(resolution|rounded_off/(mean|variance|samples))")


class StoredCheckpoint(NamedTuple):
    arrays: dict[str, np.ndarray]  # by path, but for a replay buffer's
    progress: Progress


def arrays_by_path(tree: Record) -> Record:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): array
        for path, array in jax.tree.leaves_with_path(tree)
    }


def write_checkpoint(path: Path, tree: Record, progress: Progress) -> None:
    counters = json.dumps(vars(progress), default=tag_array)
    with atomic_file(path) as file:
        np.savez(file, progress=counters, **arrays_by_path(tree))


def read_checkpoint(path: Path) -> StoredCheckpoint | None:
    """None, with a warning, if it is damaged."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            if archive.zip.testzip():
                raise ValueError("a checksum differs")
            progress = Progress(**json.loads(str(archive["progress"]), object_hook=untag))
            arrays = {name: archive[name] for name in archive if name.split("/")[0] != "replay"}
    except Exception as error:  # A damaged archive raises errors of many kinds.
        warn_once(f"{path.resolve()} is damaged ({error}).")
        return None
    if "probe/actions" not in arrays:  # The first release had none, and added this at each use.
        arrays |= {name: arrays[name] + 1e-8 for name in arrays if name.endswith("/variance")}
    return StoredCheckpoint(arrays, progress)


def read_newest(folder: RunFolder, paths: list[Path]) -> StoredCheckpoint:
    for path in paths:
        if checkpoint := read_checkpoint(path):
            return checkpoint
    raise UsageError(f"{folder.name} has no older checkpoint. Restore the damaged, or delete it.")


def probe_observations(arrays: Record, env: SpaceMap) -> Any:
    """Some of those that the networks saw last, or None: the first release kept none."""
    names = list(arrays_by_path({"probe": {"observations": env.blank_frame}}))
    if names[0] not in arrays:
        return None
    return jax.tree.unflatten(jax.tree.structure(env.blank_frame), [arrays[name] for name in names])


def require_same_actions(folder: RunFolder, arrays: Record, agent: Any, env: SpaceMap) -> None:
    """A checkpoint's probe has some observations, and what its own file made of them."""
    if "probe/actions" not in arrays:
        return
    stored = arrays["probe/actions"]
    actions = exact_policy(folder.read_flags(), env)(agent, probe_observations(arrays, env))
    # Rounding moves a number a little, and can tip a rare choice that is all but level.
    slack = 2e-4 + 0.005 * abs(stored).max() if env.action_choices is None else 0
    if not np.mean(abs(actions - stored) <= slack) > 0.99:
        raise folder.wrong_file(f"This file acts differently from the run in {folder.name}.")


def restore_arrays(folder: RunFolder, arrays: Record, template: Record, env: SpaceMap) -> Record:
    """The template's tree with the stored arrays, once its agent is seen to act as the run did."""
    if trained_on := folder.read_spaces(folder.read_flags()):
        require_same_meaning(trained_on, env, folder.name)
        if env.flags.watch or env.flags.resume:
            require_same_masks(trained_on, env, folder.name)
    leaves = []
    for name, like in arrays_by_path(template).items():
        if name not in arrays and LATER_ARRAYS.fullmatch(name):
            arrays = arrays | {name: np.zeros(like.shape, like.dtype)}
        if name not in arrays or arrays[name].shape != like.shape:
            raise folder.wrong_file(
                f"{folder.name} does not fit this network on these spaces: it has no {name} of "
                f"shape {like.shape}."
            )
        leaves.append(jax.device_put(arrays[name]))
    restored = jax.tree.unflatten(jax.tree.structure(template), leaves)
    require_same_actions(folder, arrays, restored["agent"], env)
    return restored


def load_agent(folder: Path, flags: Flags, env: SpaceMap) -> tuple[Any, Progress]:
    """The agent of the checkpoint that --checkpoint chooses, and how far its run had come."""
    run = RunFolder(folder)
    paths = run.checkpoints()
    if flags.checkpoint == "best":
        paths = list(filter(Path.exists, [run.checkpoint_path("best")]))
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Train on with --resume.")
    arrays, progress = read_newest(run, paths)
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    return restore_arrays(run, arrays, {"agent": template}, env)["agent"], progress


def recent_observations(folder: Path, env: SpaceMap) -> Any:
    run = RunFolder(folder)
    return probe_observations(read_newest(run, run.checkpoints()).arrays, env)


def put_rows(buffer: Array, rows: Array, start: int) -> Array:
    whole = jax.lax.dynamic_update_slice_in_dim(jnp.atleast_1d(buffer), rows, start, axis=0)
    return whole.reshape(buffer.shape)


def refill_buffer(path: Path, name: str, buffer: Array) -> Array:
    """Piece by piece, so that memory never holds a second copy."""
    put_in_place = jax.jit(put_rows, donate_argnums=0)
    row_shape = buffer.shape[1:]
    piece_bytes = ROWS_IN_A_PIECE * math.prod(row_shape) * buffer.itemsize
    start = 0
    with np.load(path) as archive, archive.zip.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        while piece := file.read(piece_bytes):
            rows = np.frombuffer(piece, buffer.dtype).reshape(-1, *row_shape)
            buffer = put_in_place(buffer, rows, start).block_until_ready()
            start += len(rows)
    return buffer


def restore_replay(folder: RunFolder, empty: Any, step: int) -> Any:
    """A run can go on without its buffer, and so is not stopped by the loss of it."""
    path = folder.checkpoint_path("replay")
    stored = read_checkpoint(path) if path.exists() else None
    if not stored:
        warn_once("replay.npz is missing or damaged, so the replay buffer starts empty.")
        return empty
    if stored.progress.step != step:
        warn_once(f"replay.npz is from step {stored.progress.step}, the checkpoint from {step}.")
    buffers = arrays_by_path({"replay": empty})
    leaves = [refill_buffer(path, name, buffer) for name, buffer in buffers.items()]
    return jax.tree.unflatten(jax.tree.structure(empty), leaves)


def without_unfilled_rows(rows: np.ndarray) -> np.ndarray:
    if not rows.ndim:
        return rows
    filled = np.flatnonzero(rows.any(axis=tuple(range(1, rows.ndim))))
    return rows[: filled.max(initial=0) + 1]


class Checkpointer:
    """Writes a run's checkpoints on a thread of its own, while training goes on."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def write(self, tree: Record, replay: Any, progress: Progress) -> None:
        if replay is not None:
            filled = jax.tree.map(without_unfilled_rows, replay)
            write_checkpoint(self.folder.checkpoint_path("replay"), {"replay": filled}, progress)
        path = self.folder.checkpoint_path(f"step_{progress.step:0{STEP_DIGITS}d}")
        write_checkpoint(path, tree, progress)
        for old in self.folder.checkpoints()[self.keep :]:
            old.unlink()

    def save(self, tree: Record, replay: Any, progress: Progress) -> None:
        self.wait()
        on_host = jax.device_get(replay)
        self.writing = self.writer.submit(self.write, tree, on_host, copy.deepcopy(progress))
        if replay is not None and jax.default_backend() == "cpu":  # There it was not copied.
            self.wait()

    def save_if_best(self, tree: Record, progress: Progress, score: float) -> None:
        path = self.folder.checkpoint_path("best")
        best = read_checkpoint(path) if path.exists() else None
        record = best.progress.eval_return if best else None
        if record is None or score > record:
            scored = copy.copy(progress)
            scored.eval_return = score
            write_checkpoint(path, tree, scored)

    def wait(self) -> None:
        """Until the last checkpoint is written. This raises whatever stopped that."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The run has failed already, or has waited.
            self.wait()
        self.writer.shutdown()


# ---- tracking.py ---------------------------------------------------------------------------------
# Weights & Biases, which gets a run's settings and metrics and nothing else.

LOCAL_SETTINGS = ("run_dir", "resume", "watch", "init_from")  # paths on this machine
WANDB_OPTIONS = {
    "init_timeout": 10,
    "finish_timeout": 300,
    # Left to itself, it sends the command line, the output, paths, the host and the git remote.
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


def tracking_account(run_id: str) -> str:
    """Tells whether the same W&B key is at hand as when a run began, and does not reveal it."""
    key = os.environ.get("WANDB_API_KEY", "")
    if not key:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            logins = netrc.netrc(os.environ.get("NETRC")).hosts
            key = "".join(password for host, (_, _, password) in logins.items() if "wandb" in host)
    return hashlib.sha256(f"{run_id} {key}".encode()).hexdigest()[:16]


class Tracker:
    """A run goes on whatever happens to its tracking."""

    def __init__(self, flags: Flags, folder: Path, run_id: str) -> None:
        self.wandb = import_name("wandb", "Install it, or leave out --track.")
        self.run: Any = None
        settings = {
            name: value for name, value in vars(flags).items() if name not in LOCAL_SETTINGS
        }
        options = {
            "project": flags.wandb_project_name,
            "entity": flags.wandb_entity,
            "group": os.environ.get("WANDB_RUN_GROUP", f"{ALGORITHM}-{flags.env_id}"),
            "name": shareable(f"{flags.exp_name}-{flags.env_id}-{flags.seed}"),
            "id": run_id,
            "config": shareable(settings) | {"algorithm": ALGORITHM},
            "dir": folder.resolve(),
        }
        self.connect(options, mode=None)
        if self.run is None:
            with contextlib.suppress(Exception):
                self.wandb.teardown()
            self.connect(options, mode="offline")

    def connect(self, options: Record, mode: str | None) -> None:
        with surviving("W&B"):
            self.run = self.wandb.init(
                mode=mode,
                resume="allow",
                reinit="create_new",
                settings=self.wandb.Settings(**WANDB_OPTIONS),
                **options,
            )
            self.run.define_metric("*", step_metric="step")

    def log(self, row: Record, video: Path | None) -> None:
        if self.run is None:
            return
        with surviving("W&B"):
            if video:
                row = row | {"eval/video": self.wandb.Video(str(video), format="mp4")}
            self.run.log(row)

    def close(self, exit_status: int) -> None:
        if self.run is not None:
            with surviving("W&B"):
                self.run.finish(exit_code=exit_status)


# ---- logger.py -----------------------------------------------------------------------------------
# Rows of metrics, one for a step, in metrics.jsonl and for TensorBoard.


def as_line(row: Record) -> bytes:
    return json.dumps(row).encode() + b"\n"


def rewind_metrics(path: Path, step: int) -> Record:
    """Drop the rows of steps that will be taken again, and damaged ones. Returns the last left."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    last_row = {}
    with atomic_file(path) as kept:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                is_kept = row["step"] <= step
            except (ValueError, LookupError, TypeError, RecursionError):
                warn_once(f"Line {number} of metrics.jsonl is damaged, and is left out.")
                continue
            if is_kept:
                kept.write(as_line(row))
                last_row = row
    return last_row


def append_event(path: Path, event: Event) -> None:
    """tensorboardX's own writer keeps its file open, and syncs the disk at every flush."""
    content = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    with path.open("ab") as file:
        for field in (length, content):
            file.write(field + struct.pack("<I", masked_crc32c(field)))


class MetricsLogger:
    """It keeps no file open, so that hundreds of seeds can share a process."""

    def __init__(self, folder: Path, step: int, tracker: Tracker | None = None) -> None:
        self.path = folder / "metrics.jsonl"
        self.last_row = rewind_metrics(self.path, step)
        self.tracker = tracker
        self.events = folder / f"events.out.tfevents.{time.time_ns()}"
        append_event(self.events, Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = Event(step=step + 1, session_log={"status": SessionLog.START})
        append_event(self.events, restart)  # TensorBoard then drops what came after this step.

    def log(self, progress: Progress, metrics: Metrics, video: Path | None = None) -> None:
        """Metrics for a step that has a row already are added to that."""
        finite = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        row = {"step": progress.step, "time": round(progress.seconds, 3)} | finite
        with self.path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            if self.last_row.get("step") == progress.step:
                row = self.last_row | finite
                file.seek(-len(as_line(self.last_row)), os.SEEK_END)
            file.write(as_line(row))
            file.truncate()
        self.last_row = row

        values = [{"tag": key, "simple_value": value} for key, value in finite.items()]
        event = Event(wall_time=time.time(), step=progress.step, summary={"value": values})
        append_event(self.events, event)
        if self.tracker:
            self.tracker.log(row, video)

    def close(self, exit_status: int) -> None:
        if self.tracker:
            self.tracker.close(exit_status)


# ---- devices.py ----------------------------------------------------------------------------------
# Which kind of device a run uses, and how many of them.


def offer_cores(wanted: int | None) -> None:
    """Make each core a device, unless their number has been chosen, or JAX has started."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in xla_flags
    if not is_chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(count_cores(), wanted or 1))


def select_device(flags: Flags) -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of it
    offer_cores(flags.devices)
    platforms = "cpu" if flags.device == "cpu" else os.environ.get("JAX_PLATFORMS")
    if platforms:  # Callbacks need the CPU too.
        jax.config.update("jax_platforms", platforms if "cpu" in platforms else f"{platforms},cpu")
    if flags.device == "gpu" or platforms == "cuda":
        has_gpu = jax.default_backend() == "gpu"
        require(has_gpu, "JAX sees no GPU. Install jax[cuda12], or give --device cpu.")


def can_split(flags: Flags, devices: int) -> bool:
    """A file's optional `Settings.splits_over` may ask for more than equal shares of copies."""
    splits_over = getattr(flags, "splits_over", lambda _: True)
    return flags.num_envs % devices == 0 and splits_over(devices)


def check_devices(flags: Flags) -> None:
    if flags.devices is None or flags.devices == 1:
        return
    asked = f"--devices {flags.devices}"
    require(
        SOURCES[flags.env_backend].is_pure,
        f"{asked} splits a JAX environment, and {flags.env_id} runs on {flags.env_backend}. Leave "
        "it out, or give --env-backend jax.",
    )
    require_support("devices", f"{asked} needs gradients that agree", "Give --devices 1.")
    require(
        can_split(flags, flags.devices),
        f"{asked} cannot give each device an equal share of --num-envs {flags.num_envs}, and of "
        "each batch. Choose numbers that divide.",
    )
    is_cpu = jax.default_backend() == "cpu"
    remedy = "set JAX_NUM_CPU_DEVICES before JAX starts" if is_cpu else "use a larger machine"
    require(
        flags.devices <= jax.device_count(),
        f"{asked} is more than the {jax.device_count()} that JAX has. Give fewer, or {remedy}.",
    )


def count_devices(flags: Flags) -> int:
    """Unless told, one GPU, or as many cores as the file's optional `useful_cores` says."""
    if flags.devices:
        return flags.devices
    may_split = SOURCES[flags.env_backend].is_pure and "devices" in SUPPORTED
    if not (may_split and hasattr(flags, "useful_cores") and jax.default_backend() == "cpu"):
        return 1
    most = min(count_cores(), jax.device_count(), flags.useful_cores())
    return max((count for count in range(2, most + 1) if can_split(flags, count)), default=1)


# ---- presets.py ----------------------------------------------------------------------------------
# Which of a file's presets apply to a run.

TRAIT_WORDS = {"images", "goals", "coarse"}
COARSE_RATE = 20  # steps in a real second, or fewer


def traits_of(flags: Flags, known_words: set[str]) -> set[str]:
    """What only the environment itself can tell. It is opened only if a preset depends on it."""
    open_questions = [set(name.split()) - known_words for name in PRESETS]
    is_asked = any(words and words <= TRAIT_WORDS for words in open_questions)
    if not is_asked or flags.resume or flags.watch:
        return set()
    one_copy = dataclasses.replace(flags, num_envs=1, async_envs=False, frame_stack=1)
    try:
        with contextlib.closing(Environment(one_copy, seed=0)) as env:
            traits = {
                "images": bool(env.image_shapes),
                "goals": env.has_goals,
                "coarse": env.source.frame_rate <= COARSE_RATE,
            }
    except (UsageError, RunError):  # The run will open it too, and say what is wrong.
        return set()
    return {word for word, is_there in traits.items() if is_there}


def preset_for(flags: Flags) -> Record:
    source = SOURCES[flags.env_backend]
    words = {flags.env_id, *source.family_of(flags.env_id), source.name, jax.default_backend()}
    words |= traits_of(flags, words)
    preset = {"total_timesteps": 1_000_000} | source.defaults_of(flags.env_id)
    for name, values in PRESETS.items():
        if set(name.split()) <= words:
            preset |= values
    return preset


# ---- resolving.py --------------------------------------------------------------------------------
# From a command line to a run's settings.

TASK_SETTINGS = {"env_id", "env_backend", "env_kwargs", "env_wrappers"}
SCORED_TASK_SETTINGS = {"eval_env_id", "eval_env_backend", "eval_env_kwargs"}
INPUT_SETTINGS = {
    "actor_keys",
    "frame_stack",
    "legacy_spaces",
    "cells_as_categories",
    "observation_origin",
}
ORIGIN_SETTINGS = {"seed", "exp_name", "run_dir", "init_from", "checkpoint"}
VIEWING_SETTINGS = {"device", "devices", "render", "capture_video", "checkpoint"}


def require_own_names() -> None:
    """The two halves of a file share one namespace, in which the runtime has the last word."""
    taken = [name for name, value in NAMES_ABOVE.items() if globals().get(name, value) is not value]
    require(
        not taken,
        f"This file defines {', '.join(taken)} above its banner, and the runtime below needs that "
        "name for itself. Rename yours.",
    )


def names_on_resume(stored: Flags) -> tuple[set[str], set[str]]:
    """Which settings are inherited, and which cannot change."""
    fixed = {*vars(Settings()), *TASK_SETTINGS, *INPUT_SETTINGS, *ORIGIN_SETTINGS}
    return set(vars(stored)), fixed | {"action_repeat", "action_masks"}


def names_on_watch(stored: Flags) -> tuple[set[str], set[str]]:
    inherited = set(vars(stored)) - VIEWING_SETTINGS
    if not stored.eval_episodes:
        inherited.remove("eval_episodes")
    return inherited, {*stored.tied_to_weights(), *INPUT_SETTINGS}


def names_on_warm_start(stored: Flags, env_id: str) -> tuple[set[str], set[str]]:
    fixed = {*stored.tied_to_weights(), *INPUT_SETTINGS}
    inherited = {*fixed, "action_repeat"}
    if env_id == stored.env_id:
        inherited |= {*TASK_SETTINGS, *SCORED_TASK_SETTINGS, "async_envs", "action_masks"}
    if hasattr(stored, "free_to_retrain"):
        fixed -= set(stored.free_to_retrain())
    return inherited, fixed


def inherited_flags(given: Record) -> Record:
    """What the run that is resumed, watched or started from hands on."""
    opened = given.get("resume") or given.get("init_from")
    watched = given.get("watch")
    require(not (opened and watched), "Give only one of --resume, --watch and --init-from.")
    if not (opened or watched):
        return {}
    folder = RunFolder(str(opened or watched))
    stored = folder.read_flags(whole=bool(given.get("resume")))
    if given.get("resume"):
        names, fixed = names_on_resume(stored)
    elif watched:
        names, fixed = names_on_watch(stored)
    else:
        names, fixed = names_on_warm_start(stored, given.get("env_id", stored.env_id))

    for name in sorted(fixed & given.keys()):
        had = getattr(stored, name)
        value = tuple(given[name]) if isinstance(given[name], list) else given[name]
        require(
            value == had,
            f"{as_flag(name)} cannot change: {folder.name} has {shareable(had)}. Leave it out, or "
            "start anew.",
        )
    inherited = {name: getattr(stored, name) for name in names - given.keys()}
    require_trusted(folder.path, inherited, given)
    if given.get("resume") and inherited.get("track"):
        config = folder.read_config()
        if config.get("tracking_account") != tracking_account(config.get("run_id", "")):
            warn_once("This run is not known to be your W&B account's. To log it, give --track.")
            inherited["track"] = False
    return inherited


def backends_for(flags: Flags, given: Record) -> Record:
    """The sources of training, and of an evaluation on another id."""
    backend = find_source(flags.env_id, flags.env_backend, bool(flags.env_wrappers)).name
    other_id = given.get("eval_env_id")
    if not other_id or given.get("eval_env_backend"):
        return {"env_backend": backend}
    try:
        other = find_source(other_id, backend)
    except UsageError:
        other = find_source(other_id, "auto")
    return {"env_backend": backend, "eval_env_backend": other.name}


def step_budget_for(given: Record, inherited: Record, preset: Record) -> Record:
    """A time budget lifts a step budget, unless the user chose that one."""
    is_chosen = "total_timesteps" in given or inherited.get("steps_given")
    if given.get("resume") and is_chosen is None:  # The first release did not note it.
        is_preset = inherited["total_timesteps"] == preset["total_timesteps"]
        is_chosen = inherited.get("time_budget") or not is_preset
    if given.get("time_budget") and not is_chosen:
        return {"steps_given": False, "total_timesteps": None}
    return {"steps_given": bool(is_chosen)}


def hash_task(flags: Flags) -> dict[str, str]:
    modules = [module for _, _, module in modules_named(vars(flags))]
    for task in (flags, evaluation_flags(flags)):
        modules += find_source(task.env_id, task.env_backend).modules_behind(task.env_id)
    hashes = hash_own_modules(modules)
    for _, name in classes_named(vars(flags)):
        if is_from_python(name):
            import_name(name)  # which asks for it, if it has not been given
            hashes[name] = GIVEN_OBJECTS[name].digest
    return hashes


def check_flags(flags: Flags, given: Record) -> None:
    scored = evaluation_flags(flags)
    training = SOURCES[flags.env_backend]
    scoring = SOURCES[scored.env_backend]
    require_at_most(
        flags,
        num_envs=training.most_envs(flags),
        eval_num_envs=scoring.most_envs(flags),
        eval_episodes=10**6,
        action_repeat=10**4,
    )
    can_wrap = scoring.takes_wrappers and (training.takes_wrappers or flags.watch)
    require(can_wrap or not flags.env_wrappers, "--env-wrappers need the gymnasium backend.")
    is_shown = flags.watch or wants_pictures(flags)
    require(flags.eval_episodes or not is_shown, "There is nothing to show in --eval-episodes 0.")
    require(
        can_sample() or not flags.eval_sample, "This file's act takes no key, so cannot sample."
    )

    sums = {f"{key}_sum" for key in flags.log_info_sum}
    for key in given.get("log_info", ()):
        is_taken = key in RUNTIME_METRICS or key in sums
        require(
            not is_taken, f"--log-info {key} would hide a metric. Rename it in the environment."
        )
    Settings.check(flags)
    check_devices(flags)


def check_new_task(flags: Flags) -> None:
    for task in (flags, evaluation_flags(flags)):
        SOURCES[task.env_backend].check_new_run(task)


def read_command(arguments: Sequence[str]) -> Record:
    """The flags that were given, in the form in which a run stores them."""
    given = given_flags(CommandFlags, arguments, __doc__)
    if given.pop("resume_if_present", False):
        require(given.get("run_dir"), "--resume-if-present needs a --run-dir.")
        if Path(given["run_dir"], "config.json").exists():
            given["resume"] = given.pop("run_dir")
    if given.get("resume") and given.get("env_backend") == "auto":
        del given["env_backend"]
    if given.get("init_from"):
        given["init_from"] = os.path.abspath(given["init_from"])
    return given


def resolve_flags(arguments: Sequence[str]) -> Flags:
    """A given flag beats a stored run's, which beats a preset, which beats the default."""
    require_own_names()
    given = read_command(arguments)
    inherited = inherited_flags(given)
    chosen = Flags(**inherited | given)
    require_at_most(chosen, devices=1024, frame_stack=256)
    select_device(chosen)
    backends = backends_for(chosen, given)
    preset = preset_for(dataclasses.replace(chosen, **backends))
    step_budget = step_budget_for(given, inherited, preset)

    flags = Flags(**preset | inherited | given | backends | step_budget)
    check_flags(flags, given)
    flags = dataclasses.replace(flags, env_sources=hash_task(flags))
    if not (flags.resume or flags.watch):
        check_new_task(flags)
    return flags


# ---- program.py ----------------------------------------------------------------------------------
# The device's side of a run, which runs that differ only in their seeds can share.

RECENT_EPISODES = 100  # in a training return
PROBE_VECTORS = 256  # observations that a checkpoint keeps
PROBE_IMAGES = 16


class TrainingCarry(NamedTuple):
    """What one call hands to the next, but for a replay buffer, which is donated."""

    learner: Any
    state: EnvState
    recent: dict[str, Array]  # the reports of the last episodes, the newest first


class IterationSummary(NamedTuple):
    """What the host is told of an iteration."""

    magnitudes: Magnitudes
    is_finite: Array  # of the whole learner
    metrics: Metrics
    mean_reward: Array
    broken_endings: Array
    goal_mismatch: GoalMismatch | None
    recent: dict[str, Array]
    devices_disagree: Array | bool = False


class Endings(NamedTuple):
    """Of a rollout's episodes. Arrays are (time, envs)."""

    game_over: Array
    report: dict[str, Array]


class CallResult(NamedTuple):
    learner: Any
    observations: Any  # some of the last iteration's, for the probe in a checkpoint
    summaries: IterationSummary  # with a leading axis of LONGEST_CALL


def split_replay(learner: Any) -> tuple[Any, Any]:
    """The learner without its replay buffer, and the buffer or None."""
    if "replay" not in learner._fields:
        return learner, None
    return learner._replace(replay=None), learner.replay


def join_replay(learner: Any, replay: Any) -> Any:
    return learner if replay is None else learner._replace(replay=replay)


def check_metrics(flags: Flags, metrics: Metrics) -> None:
    for name, value in metrics.items():
        side, _, rest = name.partition("/")
        is_taken = side in ("train", "eval") and rest in RUNTIME_METRICS
        require(
            not is_taken and name not in ("step", "time"),
            f"The runtime logs a {name} of its own. Rename that metric.",
        )
        require(
            flags.resume or side != "train" or rest not in flags.log_info,
            f"--log-info {rest} would hide a metric. Rename it in the environment.",
        )
        is_number = np.shape(value) == () and not isinstance(value, dict)
        require(is_number, f"The metric {name} is no single number. Log a mean, or each part.")


def add_episodes(recent: dict[str, Array], steps: Endings) -> dict[str, Array]:
    """Put the reports of the episodes that ended in these steps before the earlier ones."""
    ended = steps.game_over
    later_endings = ended.sum() - ended.cumsum().reshape(ended.shape)
    places = jnp.where(ended, later_endings, RECENT_EPISODES)  # Those past the end are dropped.
    return {
        name: jnp.roll(values, ended.sum()).at[places].set(steps.report[name])
        for name, values in recent.items()
    }


def is_all_finite(tree: Any) -> Array:
    numbers = jnp.hstack([jnp.ravel(array) for array in jax.tree.leaves(tree)])
    return jnp.isfinite(numbers).all()


class Program:
    """On one device."""

    devices = 1

    def __init__(self, flags: Flags, env: Environment) -> None:
        require_playable(env)
        self.flags = flags
        self.env = env
        self.policy = exact_policy(flags, env)
        self.iterate = jax.jit(partial(iterate, flags, env))  # so that it is traced only once
        self.init = jax.jit(self.new_learner, compiler_options=RUN_ONCE)
        self.checks_goals = getattr(flags, "relabels_goals", False) and env.has_goals
        self.kept_evaluation_env: Environment | None = None
        self.prepared_evaluation: Future[Environment] | None = None

    def new_learner(self, seed: Array, agent: Any = None) -> tuple[Any, Any]:
        agent_key, learner_key = jax.random.split(jax.random.PRNGKey(seed))
        if agent is None:
            agent = init_agent(self.flags, self.env, agent_key)
        return split_replay(init_learner(self.flags, self.env, agent, learner_key))

    def first_carry(self, learner: Any, env_seed: int) -> TrainingCarry:
        state = self.env.reset(env_seed)
        names = sorted(state.last.report.keys() - {STRAY_NOTE, BROKEN_NOTE, MASK_NOTE})
        no_episodes: Any = np.full(RECENT_EPISODES, np.nan, "float32")
        return TrainingCarry(learner, state, dict.fromkeys(names, no_episodes))

    def steps_taken(self, carry: TrainingCarry, replay: Any, spent: Array) -> Array:
        learner = join_replay(carry.learner, replay)
        _, _, steps, _ = self.iterate(learner, carry.state, spent)
        return steps.valid

    def stride(self, carry: TrainingCarry, replay: Any) -> int:
        """How many steps an iteration takes."""
        return jax.eval_shape(self.steps_taken, carry, replay, np.float32(0)).size

    def sample_observations(self, steps: TimeStep) -> Any:
        most = PROBE_IMAGES if self.env.image_shapes else PROBE_VECTORS
        gap = math.ceil(steps.valid.size / most)

        def sample(array: Array) -> Array:
            return array.reshape(steps.valid.size, *array.shape[2:])[::gap]

        return jax.tree.map(sample, steps.observation)

    def merge(
        self, summary: IterationSummary, endings: Endings
    ) -> tuple[IterationSummary, Endings]:
        """Those of all devices, as one."""
        return summary, endings

    def iteration(
        self, carry: TrainingCarry, replay: Any, spent: Array
    ) -> tuple[TrainingCarry, Any, Array, IterationSummary]:
        learner = join_replay(carry.learner, replay)
        learner, state, steps, metrics = self.iterate(learner, carry.state, spent)
        check_metrics(self.flags, metrics)
        learner, replay = split_replay(learner)
        previous = carry.state.last
        summary = IterationSummary(
            magnitudes=Magnitudes.of(steps),
            is_finite=is_all_finite(learner),
            metrics=metrics,
            mean_reward=masked_mean(steps.reward, steps.valid),
            broken_endings=jnp.sum(steps.report.get(BROKEN_NOTE, 0)),
            goal_mismatch=GoalMismatch.of(self.env, previous, steps) if self.checks_goals else None,
            recent={},
        )
        summary, endings = self.merge(summary, Endings(steps.game_over, steps.report))
        recent = add_episodes(carry.recent, endings)
        carry = TrainingCarry(learner, state, recent)
        return carry, replay, self.sample_observations(steps), summary._replace(recent=recent)

    def advance(
        self, carry: TrainingCarry, replay: Any, shares: Array, count: Array
    ) -> tuple[TrainingCarry, Any, Array, IterationSummary]:
        """`count` iterations, each with its share of the budget spent. shares: (LONGEST_CALL,)."""
        iteration = jax.jit(self.iteration)

        def one_more(index: Array, so_far: tuple) -> tuple:
            carry, replay, _, summaries = so_far
            carry, replay, observations, summary = iteration(carry, replay, shares[index])
            summaries = jax.tree.map(lambda rows, row: rows.at[index].set(row), summaries, summary)
            return carry, replay, observations, summaries

        def empty_rows(like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((LONGEST_CALL, *like.shape), like.dtype)

        _, _, observations, summary = jax.eval_shape(iteration, carry, replay, shares[0])
        blank = jax.tree.map(jnp.zeros_like, observations)
        start = (carry, replay, blank, jax.tree.map(empty_rows, summary))
        return jax.lax.fori_loop(0, count, one_more, start)

    def jitted(self, carry: TrainingCarry) -> Any:
        return jax.jit(self.advance, donate_argnums=1, compiler_options=options_for_loops())

    def compile(self, carry: TrainingCarry, replay: Any) -> Callable:
        shares = np.zeros(LONGEST_CALL, "float32")
        return self.jitted(carry).lower(carry, replay, shares, 0).compile()

    def prepare_evaluation(self, agent: Any) -> None:
        """A pure one is compiled on a thread of its own, while the training runs."""
        scoring = SOURCES[evaluation_flags(self.flags).env_backend]
        is_pure = scoring.is_pure and self.env.source.is_pure
        if is_pure and self.flags.eval_episodes and not wants_pictures(self.flags):
            helper = ThreadPoolExecutor(1)
            self.prepared_evaluation = helper.submit(warmed_up_env, self.flags, agent)
            helper.shutdown(wait=False)

    def place(self, carry: TrainingCarry, replay: Any) -> tuple[TrainingCarry, Any]:
        """Where `advance` wants them."""
        return carry, replay

    def on_one_device(self, tree: Any) -> Any:
        return tree

    def evaluation_env(self, flags: Flags) -> Environment:
        """A pure one is kept, and so compiled once. Any other must start anew to repeat itself."""
        if self.prepared_evaluation:
            return self.prepared_evaluation.result()
        env = self.kept_evaluation_env or make_evaluation_env(flags)
        if env.source.is_pure:
            self.kept_evaluation_env = env
        return env


# ---- sharding.py ---------------------------------------------------------------------------------
# One run over several devices. Each runs `iterate` on an equal share of the environments.

ON_EVERY_DEVICE = PartitionSpec()
BY_ENVIRONMENT = PartitionSpec(DEVICE_AXIS)
# XLA ends a process whose cores have waited 40 s for each other, as they do after a Ctrl-Z.
PATIENT_CORES = {
    "xla_cpu_collective_call_terminate_timeout_seconds": 2_000_000,
    "xla_cpu_collective_call_warn_stuck_seconds": 2_000_000,
    "xla_cpu_collective_timeout_seconds": 2_000_000,
}


def axis_of_environments(devices: int, whole: Any, share: Any) -> PartitionSpec:
    """An array is split along the axis that shrinks with `num_envs`, if it has one."""
    pairs = list(zip(whole.shape, share.shape, strict=True))
    shrinking = [(size, part) for size, part in pairs if size != part]
    require(
        len(shrinking) <= 1 and all(size == devices * part for size, part in shrinking),
        f"An array of the learner is {whole.shape}, and for one of {devices} devices "
        f"{share.shape}, which is no equal share along one axis. Give --devices 1.",
    )
    if not shrinking:
        return ON_EVERY_DEVICE
    return PartitionSpec(*(None if size == part else DEVICE_AXIS for size, part in pairs))


def iterate_share(
    flags: Flags, env: Environment, learner: Any, state: EnvState, spent: Array
) -> Any:
    """Each device draws from a key of its own. The one that is saved is the same on all."""
    next_key, key = jax.random.split(learner.key)
    learner, *others = iterate(flags, env, learner._replace(key=own_key(key)), state, spent)
    return learner._replace(key=next_key), *others


def differs_between_devices(tree: Any) -> Array:
    numbers = jax.flatten_util.ravel_pytree(tree)[0]
    everyones = from_all_devices(numbers)
    return (abs(everyones - numbers) > 1e-6 + 1e-5 * abs(numbers)).any()


class ShardedProgram(Program):
    def __init__(self, flags: Flags, env: Environment, devices: Sequence[Any]) -> None:
        super().__init__(flags, env)
        self.devices = len(devices)
        self.mesh = Mesh(np.array(devices), DEVICE_AXIS)
        share_flags = dataclasses.replace(flags, num_envs=flags.num_envs // self.devices)
        share_env = copy.copy(env)
        share_env.devices = self.devices
        self.iterate = jax.jit(partial(iterate_share, share_flags, share_env))

        whole = self.init.eval_shape(0)
        require("key" in whole[0]._fields, "For --devices, the learner's key must be named key.")
        share = jax.eval_shape(Program(share_flags, share_env).new_learner, 0)
        axes = jax.tree.map(partial(axis_of_environments, self.devices), whole, share)
        self.learner_axes, self.replay_axes = axes
        if self.replay_axes is not None:  # No device ever holds the whole buffer.
            places = self.places(axes)
            self.init = jax.jit(self.new_learner, out_shardings=places, compiler_options=RUN_ONCE)

    def places(self, axes: Any) -> Any:
        return jax.tree.map(partial(NamedSharding, self.mesh), axes)

    def axes_of(self, carry: TrainingCarry) -> tuple[TrainingCarry, Any]:
        """Those of a carry, and of a replay buffer."""
        state = jax.tree.map(lambda _: BY_ENVIRONMENT, carry.state)
        source = state.simulator.source._replace(key=ON_EVERY_DEVICE)
        state = state._replace(simulator=state.simulator._replace(source=source))
        recent: Any = dict.fromkeys(carry.recent, ON_EVERY_DEVICE)
        return TrainingCarry(self.learner_axes, state, recent), self.replay_axes

    def on_each_device(self, function: Any, inputs: tuple, outputs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def stride(self, carry: TrainingCarry, replay: Any) -> int:
        axes = (*self.axes_of(carry), ON_EVERY_DEVICE)
        steps_taken = self.on_each_device(self.steps_taken, axes, BY_ENVIRONMENT)
        return jax.eval_shape(steps_taken, carry, replay, np.float32(0)).size

    def merge(
        self, summary: IterationSummary, endings: Endings
    ) -> tuple[IterationSummary, Endings]:
        each, endings = from_all_devices((summary, endings))
        mismatch = each.goal_mismatch
        if mismatch:
            worst = jax.tree.map(operator.itemgetter(mismatch.excess.argmax()), mismatch)
            mismatch = worst._replace(unexplained_successes=mismatch.unexplained_successes.sum())
        summary = IterationSummary(
            magnitudes=jax.tree.map(jnp.max, each.magnitudes),
            is_finite=each.is_finite.all(),
            metrics=jax.tree.map(jnp.mean, each.metrics),
            mean_reward=each.mean_reward.mean(),
            broken_endings=each.broken_endings.sum(),
            goal_mismatch=mismatch,
            recent={},
        )
        return summary, jax.tree.map(jnp.hstack, endings)

    def advance_and_compare(self, *inputs: Any) -> tuple[TrainingCarry, Any, Any, IterationSummary]:
        carry, replay, observations, summaries = self.advance(*inputs)
        disagree = jnp.full_like(summaries.is_finite, differs_between_devices(carry.learner.agent))
        return carry, replay, observations, summaries._replace(devices_disagree=disagree)

    def axes_of_call(self, carry: TrainingCarry) -> tuple:
        """Those of what `advance` takes, and of what it gives too."""
        return (*self.axes_of(carry), ON_EVERY_DEVICE, ON_EVERY_DEVICE)

    def jitted(self, carry: TrainingCarry) -> Any:
        axes = self.axes_of_call(carry)
        advance = self.on_each_device(self.advance_and_compare, axes, axes)
        places = self.places(axes)
        options = options_for_loops() | PATIENT_CORES
        return jax.jit(advance, donate_argnums=1, out_shardings=places, compiler_options=options)

    def place(self, carry: TrainingCarry, replay: Any) -> tuple[TrainingCarry, Any]:
        on_host = jax.device_get(carry)  # To cut it up on a device would compile more programs.
        return jax.device_put((on_host, replay), self.places(self.axes_of(carry)))

    def on_one_device(self, tree: Any) -> Any:
        return jax.device_get(tree)


def make_program(flags: Flags, env: Environment, may_split: bool) -> Program:
    count = count_devices(flags) if may_split else 1
    return Program(flags, env) if count == 1 else ShardedProgram(flags, env, jax.devices()[:count])


# ---- history.py ----------------------------------------------------------------------------------
# config.json: what a run is, and what it has been before each resume.

RECORDED_LIBRARIES = ("jax", "flax", "optax", "numpy", "envpool", "gymnasium")
SCORING_SETTINGS = (*SCORED_TASK_SETTINGS, "eval_episodes", "eval_max_episode_steps", "eval_sample")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def new_config(flags: Flags) -> Record:
    config: Record = {"format": FORMAT, "algorithm": ALGORITHM, "run_id": os.urandom(8).hex()}
    if flags.init_from:  # Its folder may move, and a report must still know what it was.
        parent = RunFolder(flags.init_from).read_config()
        config["parent"] = {key: parent.get(key) for key in ("run_id", "algorithm", "settings")}
    return config


def with_budgets_it_had(flags: Flags, folder: RunFolder, progress: Progress) -> Flags:
    """A budget that is spent already ends the run where it stands, and the record must say so."""
    had = folder.read_flags()
    had_ended = share_spent(had, progress.step, progress.seconds) >= 1
    return dataclasses.replace(
        flags,
        total_timesteps=had.total_timesteps if had_ended else progress.step,
        time_budget=had.time_budget,
    )


def remember(config: Record, key: str, earlier: object) -> None:
    config[key] = [*config.get(key, []), earlier]


def record_trainer(folder: RunFolder, config: Record, flags: Flags, devices: int) -> None:
    """Note who trains from here on. Whatever trained before, and was different, stays on record."""
    now = {
        "script_sha256": hashlib.sha256(SCRIPT).hexdigest(),
        "own_settings": list(vars(Settings())),
        "versions": library_versions(),
        "device": jax.devices()[0].device_kind,
        "cores": count_cores(),
        "devices": devices,
    }
    if folder.checkpoints():
        earlier_script = config["script_sha256"]
        if earlier_script != now["script_sha256"]:
            remember(config, "earlier_scripts", earlier_script)
            script = folder.path / "script.py"
            if script.exists():
                script.replace(script.with_name(f"script_{earlier_script[:8]}.py"))
        earlier_sources = config["settings"].get("env_sources", flags.env_sources)
        if earlier_sources != flags.env_sources:
            remember(config, "earlier_env_sources", earlier_sources)
        earlier_machine = {
            key: config.get(key, now[key]) for key in ("versions", "device", "cores", "devices")
        }
        if not earlier_machine.items() <= now.items():
            remember(config, "earlier_machines", earlier_machine)
    config |= now


def record_scoring(folder: RunFolder, config: Record, flags: Flags, step: int) -> None:
    """A final score outlasts its result.json, and no best policy is chosen across conditions."""
    stored = folder.read_flags()
    had = {name: getattr(stored, name) for name in sorted(SCORING_SETTINGS)}
    result = folder.read_result()
    if result.get("eval_returns"):
        kept = {key: result.get(key) for key in ("env_steps", "eval_return_mean", "eval_returns")}
        remember(config, "earlier_results", kept | had)
    has_changed = any(getattr(flags, name) != value for name, value in had.items())
    if has_changed and flags.eval_episodes:
        config["scored_anew_after_step"] = step
        best = folder.checkpoint_path("best")
        if best.exists():
            best.replace(folder.checkpoint_path(f"best_until_step_{step}"))


def write_config(
    folder: RunFolder, flags: Flags, step: int, trains: bool, seeds: int, devices: int
) -> Record:
    """For a run that starts or goes on at this step, as one of so many `seeds` in its process."""
    config = folder.read_config() if flags.resume else new_config(flags)
    if flags.resume:
        record_scoring(folder, config, flags, step)
    if trains:
        record_trainer(folder, config, flags, devices)
    if seeds > 1:
        config["seeds_in_process"] = max(seeds, config.get("seeds_in_process", 1))
    if flags.track:
        config["tracking_account"] = tracking_account(config["run_id"])
    config["settings"] = vars(flags)
    config["env_backend"] = flags.env_backend
    config["eval_env_backend"] = flags.eval_env_backend or flags.env_backend
    folder.write_config(config)
    if trains:
        write_atomically(folder.path / "script.py", SCRIPT)
    return config


# ---- run.py --------------------------------------------------------------------------------------
# The host's side of one seed: it checks each call's results, logs, evaluates and saves.

RowCallback = Callable[[Record], object]  # It gets each row of metrics, and False ends the run.


class Diverged(RunError):
    """The learner has stopped being finite, and must not be saved."""


class NothingLearned(RunError):
    """The time was up before the first update."""


class StartingPoint(NamedTuple):
    learner: Any
    replay: Any
    env_seed: int


def random_like(array: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    if array.dtype == np.uint8:
        return random.integers(256, size=array.shape, dtype=np.uint8)
    return random.standard_normal(array.shape, "float32")


def exit_status_for(error: BaseException | None) -> int:
    if error is None:
        return STOP_REQUEST.exit_status
    return 2 if isinstance(error, UsageError) else 1


class TrainingRun:
    def __init__(
        self,
        program: Program,
        folder: RunFolder,
        clock: Clock,
        logger: MetricsLogger,
        start: StartingPoint,
    ) -> None:
        self.program = program
        self.env = program.env
        self.folder = folder
        self.clock = clock
        self.flags = clock.flags
        self.progress = clock.progress
        self.logger = logger
        self.checkpointer = Checkpointer(folder, self.flags.keep_checkpoints)

        self.learner = program.on_one_device(start.learner)
        self.env_seed = start.env_seed
        replay = start.replay
        self.fetch_replay: Callable[[], Any] = lambda: replay  # Whoever holds it next sets this.
        self.observations = jax.tree.map(random_like, self.env.zeros((16,)))

        self.first_step = self.progress.step
        self.saved_step = self.progress.step if folder.checkpoints() else None
        self.logged_step = self.progress.step
        self.unlogged_seconds = 0.0
        self.summary: IterationSummary | None = None  # of the last iteration
        self.learning: Metrics = {}  # of the last iteration that updated the learner
        self.counted: set[str] = set()  # for `average_reports`
        # What training's task reports says nothing of another's, which may have no successes.
        self.counted_in_evaluation = set() if is_scored_elsewhere(self.flags) else self.counted
        self.broken_endings = int(logger.last_row.get("train/non_finite_endings", 0))
        self.final_episodes: list[Metrics] = []
        self.final_metrics: Metrics = {}
        self.status = "failed"
        self.error: Exception | None = None
        self.callback: RowCallback | None = None
        self.called_back_step = self.progress.step
        self.is_ended_by_callback = False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure in here is this seed's alone. It is kept in `error`."""
        try:
            try:
                yield
            except (EnvironmentFailed, EnvironmentMisused):
                self.save_after_fault()
                raise
        except (UsageError, RunError, OSError) as error:
            self.error = error

    def plan(self, ahead: int) -> list[float]:
        if STOP_REQUEST.is_made:
            return []
        is_warming_up = not self.learning  # Its pace says nothing of the pace to come.
        needs_host = self.env.source.steps_in_python or self.callback is not None
        return self.clock.plan(ahead, one_at_a_time=is_warming_up or needs_host)

    def check(self, summary: IterationSummary, learner: Any, step: int) -> None:
        when = f"between steps {step} and {step + self.clock.stride}"
        self.env.check(summary.magnitudes, when)
        if not summary.is_finite:
            arrays = arrays_by_path(learner._asdict())
            names = (name for name, array in arrays.items() if not np.isfinite(array).all())
            raise Diverged(f"{next(names, 'It')} diverged {when}. Try a lower --learning-rate.")
        if summary.goal_mismatch:
            with self.env.blaming(when):
                summary.goal_mismatch.check()
        require(
            not summary.devices_disagree,
            f"The devices came to different agents {when}. All that changes the agent must go "
            "through env.mean_over_devices. Mend that, or give --devices 1.",
        )

    def take(self, result: CallResult, count: int) -> None:
        """Accept a call's iterations, if all of them were sound."""
        fetched = jax.device_get(result.summaries)
        summaries = [jax.tree.map(operator.itemgetter(index), fetched) for index in range(count)]
        for index, summary in enumerate(summaries):
            self.check(summary, result.learner, self.progress.step + index * self.clock.stride)
        self.learner = result.learner
        self.observations = result.observations

        self.clock.time_call(count)
        for summary in summaries:
            self.clock.tick()
            self.unlogged_seconds += self.clock.pace
            self.summary = summary
            self.broken_endings += int(summary.broken_endings)
            if summary.metrics.pop("updated", True):
                spent = share_spent(self.flags, self.progress.step, self.progress.seconds)
                self.learning = summary.metrics | {"train/budget_spent": spent}
            if self.clock.has_just_passed(self.flags.log_every_steps):
                self.log()

    def log(self) -> None:
        """A row for the steps since the last one, if there were any."""
        steps = self.progress.step - self.logged_step
        if not steps or self.summary is None:
            return
        row = average_reports(self.summary.recent, "train", self.counted)
        row["train/steps_per_second"] = steps / self.unlogged_seconds
        row["train/mean_reward"] = self.summary.mean_reward
        row["train/window"] = np.sum(self.summary.recent["length"] > 0)
        if self.broken_endings:
            row["train/non_finite_endings"] = self.broken_endings
        self.logger.log(self.progress, self.learning | row)
        self.logged_step = self.progress.step
        self.unlogged_seconds = 0.0

    def call_back(self) -> None:
        """Once for each row, when any evaluation is in it."""
        row = self.logger.last_row
        if self.callback and row.get("step", 0) > self.called_back_step:
            self.called_back_step = row["step"]
            answer = self.callback(dict(row))
            self.is_ended_by_callback = answer is False or answer is np.False_

    def checkpoint_tree(self) -> Record:
        """By the probe, another file is known to play the same policy."""
        actions = self.program.policy(self.learner.agent, self.observations)
        probe = {"observations": self.observations, "actions": actions}
        return self.learner._asdict() | {"probe": probe}

    def save(self) -> None:
        if self.saved_step != self.progress.step:
            with self.env.blaming("during a save"):
                self.progress.env_state = self.env.source.save_state()
            self.checkpointer.save(self.checkpoint_tree(), self.fetch_replay(), self.progress)
            self.saved_step = self.progress.step
        self.clock.note_save()

    def save_after_fault(self) -> None:
        """The buffer has the faulty steps in it, unless the source could mark them as not valid."""
        if self.progress.step > (self.saved_step or 0):
            replay = self.fetch_replay() if self.env.source.steps_in_python else None
            self.checkpointer.save(self.checkpoint_tree(), replay, self.progress)
            self.saved_step = self.progress.step

    def evaluate(self) -> tuple[list[Metrics], Metrics]:
        """The episodes and their metrics, or nothing if a signal came."""
        started = time.monotonic()
        step = self.progress.step
        video = self.folder.path.resolve() / "videos" / f"step_{step}.mp4"
        env = self.program.evaluation_env(self.flags)
        episodes = evaluate(self.flags, self.learner.agent, video, env)
        metrics = {}
        if episodes:
            metrics = announce_evaluation(episodes, step, self.counted_in_evaluation)
            self.logger.log(self.progress, metrics, video if self.flags.capture_video else None)
            score = metrics["eval/return"]
            self.checkpointer.save_if_best(self.checkpoint_tree(), self.progress, score)
        self.progress.eval_seconds += time.monotonic() - started
        return episodes, metrics

    def is_evaluation_due(self) -> bool:
        is_wanted = self.flags.eval_episodes > 0
        return is_wanted and self.clock.has_just_passed(self.flags.eval_every_steps)

    def require_learning(self) -> None:
        """An untrained policy's score is no result of a time budget."""
        is_out_of_time = self.clock.spent() >= 1 > share_spent(self.flags, self.progress.step, 0)
        if is_out_of_time and self.first_step == 0 and not self.learning:
            raise NothingLearned(
                f"The --time-budget of {self.flags.time_budget:g} s was over before the first "
                f"update: starting took {self.clock.start_up or self.clock.elapsed():.0f} s, and "
                f"{self.progress.step:,} steps were taken. Give it more time."
            )

    def stop_training(self) -> None:
        self.log()
        self.require_learning()
        self.save()

    def finish(self) -> None:
        """After the last step: save, and score the final policy unless a signal has come."""
        self.stop_training()
        self.checkpointer.wait()
        if self.flags.eval_episodes and not STOP_REQUEST.is_made:
            self.final_episodes, self.final_metrics = self.evaluate()
        if self.final_episodes or not STOP_REQUEST.is_made:
            self.status = "finished"
            if not self.is_ended_by_callback:
                self.call_back()
        else:
            self.status = "interrupted"
            folder = shlex.quote(self.folder.name)
            say(f"Saved at step {self.progress.step:,}. Continue with --resume {folder}")

    def result(self) -> Record:
        returns = [episode["return"] for episode in self.final_episodes]
        failure = type(self.error).__name__ if self.error else None
        device_memory = jax.devices()[0].memory_stats() or {}
        return {
            "status": self.status,
            "failure": failure,
            "ended_by_callback": self.is_ended_by_callback and self.clock.spent() < 1,
            "env_steps": self.progress.step,
            "wall_seconds": self.clock.elapsed(),
            "compile_seconds": self.progress.compile_seconds,
            "eval_seconds": self.progress.eval_seconds,
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "peak_device_bytes": device_memory.get("peak_bytes_in_use"),
            "non_finite_endings": self.broken_endings,
            "eval_cut_episodes": self.final_metrics.get("eval/cut_episodes", 0),
            "eval_returns": returns,
            "eval_return_mean": float(np.mean(returns)) if returns else None,
        }

    def close(self) -> None:
        """However the run ended, its result says how."""
        self.checkpointer.close()
        with self.guarded():
            self.folder.write_json("result.json", self.result())
        statuses = {"finished": 0, "interrupted": STOP_REQUEST.exit_status}
        self.logger.close(statuses.get(self.status, exit_status_for(self.error) or 1))


# ---- opening.py ----------------------------------------------------------------------------------
# What comes before a run's first step: trying its environments, and opening its folder.


def try_evaluation(flags: Flags, env: Environment) -> None:
    with contextlib.closing(make_evaluation_env(flags)) as scored:
        require(
            have_same_observations(env, scored) and have_same_actions(env, scored),
            f"Evaluation has {scored}, but training {env}.",
        )
        require_same_masks(env, scored, "The training")
        if wants_pictures(flags):
            with contextlib.closing(Screen(flags, scored, video=None)) as screen:
                screen.draw(scored.reset())


def try_out(flags: Flags, env: Environment) -> None:
    """Find now what would go wrong late in the run."""
    if not (flags.resume or flags.init_from):
        with env.blaming("at its first step"):
            env.source.try_out(env.seed)
    scored = dataclasses.replace(evaluation_flags(flags), num_envs=flags.num_envs)
    # A simulator in Python may refuse to be opened twice.
    may_differ = scored != flags or env.source.steps_in_python or wants_pictures(flags)
    if flags.eval_episodes and may_differ:
        try_evaluation(flags, env)


def seed_of_environments(flags: Flags, folder: RunFolder) -> int:
    paths = folder.checkpoints() if flags.resume else []
    return environment_seed(flags, step_of(paths[0]) if paths else None)


def restore_learner(program: Program, folder: RunFolder, new: Any) -> tuple[Any, Progress]:
    """A field with a default may be missing from the checkpoint, and is then as in `new`."""
    arrays, progress = read_newest(folder, folder.checkpoints())
    optional = arrays_by_path({name: getattr(new, name) for name in new._field_defaults})
    fields = restore_arrays(folder, optional | arrays, new._asdict(), program.env)
    if progress.env_state is not None:
        with program.env.blaming("while its state was restored"):
            program.env.source.load_state(progress.env_state)
    return new._replace(**fields), progress


def find_start(program: Program, flags: Flags, folder: RunFolder) -> tuple[StartingPoint, Progress]:
    """The newest checkpoint, or else a new learner around a new or a stored agent."""
    env_seed = seed_of_environments(flags, folder)
    if flags.resume and folder.checkpoints():
        learner, replay = program.init(learner_seed(flags))
        learner, progress = restore_learner(program, folder, learner)
        if replay is not None:
            replay = restore_replay(folder, replay, progress.step)
        return StartingPoint(learner, replay, env_seed), progress

    if flags.resume:
        result = folder.read_result()
        require(
            result.get("status") not in ("finished", "interrupted") or not result.get("env_steps"),
            f"{folder.name} has trained, and its checkpoints are gone. To go on would start it "
            "from nothing, and replace its metrics. Restore them, or start a new run.",
        )
    agent = None
    if flags.init_from:
        agent, _ = load_agent(Path(flags.init_from), flags, program.env)
    learner, replay = program.init(learner_seed(flags), agent)
    return StartingPoint(learner, replay, env_seed), Progress()


def keeps_its_result(flags: Flags, folder: RunFolder, progress: Progress) -> bool:
    """Whether a run with nothing left to train has its final score too."""
    result = folder.read_result()
    is_finished = result.get("status") == "finished" and result.get("env_steps") == progress.step
    return is_finished and bool(result.get("eval_returns") or not flags.eval_episodes)


def leave_finished(flags: Flags, folder: RunFolder) -> None:
    config = folder.read_config()
    config["settings"]["total_timesteps"] = flags.total_timesteps
    folder.write_config(config)
    say(
        f"{folder.name} is finished, and its score stands. Raise --total-timesteps or "
        "--time-budget to train on, or play it under other conditions with --watch."
    )


def open_run(
    program: Program, flags: Flags, folder: RunFolder, launch_time: float, seeds: int = 1
) -> TrainingRun | None:
    """The run, ready for its first call, or None if it is finished. A refusal changes nothing."""
    start, progress = find_start(program, flags, folder)
    folder.claim(is_resumed=bool(flags.resume))
    has_checkpoint = bool(folder.checkpoints())
    is_spent = has_checkpoint and share_spent(flags, progress.step, progress.seconds) >= 1
    if is_spent:
        flags = with_budgets_it_had(flags, folder, progress)
        if keeps_its_result(flags, folder, progress):
            folder.write_spaces(program.env)
            leave_finished(flags, folder)
            return None
        warn_once("The budget is already spent. Raise --total-timesteps or --time-budget.")

    config = write_config(folder, flags, progress.step, not is_spent, seeds, program.devices)
    folder.write_spaces(program.env)
    (folder.path / "result.json").unlink(missing_ok=True)
    for path in folder.checkpoints():
        if step_of(path) > progress.step:
            path.rename(path.with_suffix(".damaged"))
    times = f"{program.devices} x " if program.devices > 1 else ""
    say(
        f"{ALGORITHM} on {flags.env_id}, with {flags.num_envs} {flags.env_backend} environments "
        f"and {times}{config['device']}: {program.env}. Writing to {folder.name}"
    )
    tracker = Tracker(flags, folder.path, config["run_id"]) if flags.track else None
    logger = MetricsLogger(folder.path, progress.step, tracker)
    return TrainingRun(program, folder, Clock(flags, progress, launch_time), logger, start)


# ---- progress_line.py ----------------------------------------------------------------------------
# What a run shows while it trains: a bar in a terminal, or else a line now and then.

SECONDS_BETWEEN_BARS = 0.2
SECONDS_BETWEEN_LINES = 10


def describe_progress(run: TrainingRun) -> str:
    clock = run.clock
    means = average_reports(run.summary.recent, "train", set()) if run.summary else {}
    score = means.get("train/episode_return")
    pieces = [
        f"step {run.progress.step:,}",
        f"{clock.stride / clock.pace:,.0f} steps/s",
        "no episode yet" if score is None else f"return {score:.1f}",
        f"{tqdm.format_interval(clock.seconds_left())} left",
    ]
    return "  ".join(pieces)


class ProgressLine:
    def __init__(self) -> None:
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None)
        self.next_time = 0.0

    def show(self, run: TrainingRun) -> None:
        spent = run.clock.spent()
        if spent < 1 and time.monotonic() < self.next_time:
            return
        if self.bar.disable:
            say(f"{spent:4.0%}  {describe_progress(run)}")
            self.next_time = time.monotonic() + SECONDS_BETWEEN_LINES
        else:
            self.bar.n = spent
            self.bar.set_description_str(describe_progress(run))
            self.next_time = time.monotonic() + SECONDS_BETWEEN_BARS

    def close(self) -> None:
        self.bar.close()


# ---- training.py ---------------------------------------------------------------------------------
# The loop that spends the budgets, of one run or of many seeds in one program.


class Dispatcher(Protocol):
    """Holds the carries of some runs on the device, and advances them together."""

    def send(self, shares: np.ndarray, count: int) -> Any:
        """Start `count` iterations, and do not wait for them. shares: (runs, LONGEST_CALL)."""

    def receive(self, sent: Any) -> Sequence[CallResult]:
        """Each run's result of what `send` returned."""

    def replay_of(self, index: int) -> Any:
        """One run's replay buffer, as the newest call leaves it."""


MakeDispatcher = Callable[[Program, list[TrainingCarry], list[Any]], Dispatcher]


class LoneDispatcher:
    """For one run."""

    def __init__(self, program: Program, carries: list[TrainingCarry], replays: list[Any]) -> None:
        self.program = program
        self.source = program.env.source
        self.carry, self.replay = program.place(carries.pop(), replays.pop())
        self.advance = program.compile(self.carry, self.replay)

    def send(self, shares: np.ndarray, count: int) -> CallResult:
        self.carry, self.replay, observations, summaries = self.source.call(
            self.advance, self.carry, self.replay, shares[0], count
        )
        return CallResult(self.carry.learner, observations, summaries)

    def receive(self, sent: CallResult) -> list[CallResult]:
        return [self.program.on_one_device(sent)]

    def replay_of(self, index: int) -> Any:
        return self.replay


class CallInFlight(NamedTuple):
    sent: Any
    iterations: int

    def is_over(self) -> bool:
        return all(array.is_ready() for array in jax.tree.leaves(self.sent))


class TrainingLoop:
    """Each call is sent off before the last one's results are read, so the device never waits."""

    def __init__(
        self, program: Program, runs: list[TrainingRun], make_dispatcher: MakeDispatcher
    ) -> None:
        self.source = program.env.source
        self.runs = runs
        self.training = dict(enumerate(runs))  # those that go on, by their place in the dispatcher
        carries = [program.first_carry(run.learner, run.env_seed) for run in runs]
        replays = [run.fetch_replay() for run in runs]
        for index, run in enumerate(runs):
            run.fetch_replay = partial(self.replay_of, index)

        started = time.monotonic()
        stride = program.stride(carries[0], replays[0])
        self.dispatcher = make_dispatcher(program, carries, replays)
        compile_seconds = time.monotonic() - started
        program.prepare_evaluation(runs[0].learner.agent)
        for run in runs:
            run.clock.begin(stride, compile_seconds)

    def replay_of(self, index: int) -> Any:
        return self.dispatcher.replay_of(index)

    def send_next(self, ahead: int) -> CallInFlight | None:
        """As many iterations as every run can take, if that is any."""
        plans = {index: run.plan(ahead) for index, run in self.training.items()}
        count = min(map(len, plans.values()))
        if not count:
            return None
        shares = np.ones((len(self.runs), LONGEST_CALL), "float32")
        for index, plan in plans.items():
            shares[index, : len(plan)] = plan
        return CallInFlight(self.dispatcher.send(shares, count), count)

    def for_each_run(self, work: Callable[[int, TrainingRun], object]) -> None:
        """A run that fails leaves the loop, and the others go on."""
        for index, run in list(self.training.items()):
            with run.guarded():
                work(index, run)
            if run.error:
                self.training.pop(index, None)

    def receive(self, call: CallInFlight) -> None:
        results = self.dispatcher.receive(call.sent)
        self.for_each_run(lambda index, run: run.take(results[index], call.iterations))

    def stop_if_over(self, index: int, run: TrainingRun) -> None:
        """It is saved at once, since the device may go on with the others."""
        if run.clock.spent() >= 1 or run.is_ended_by_callback or STOP_REQUEST.is_made:
            del self.training[index]
            run.stop_training()

    def attend(self) -> None:
        """The host's work, while no call is under way."""
        self.for_each_run(self.stop_if_over)
        started = time.monotonic()
        if due := [run for run in self.training.values() if run.is_evaluation_due()]:
            self.for_each_run(lambda _, run: run.evaluate() if run in due else None)
            for run in self.training.values():
                run.clock.leave_out(time.monotonic() - started)
        self.for_each_run(lambda _, run: run.call_back())
        self.for_each_run(self.stop_if_over)
        if any(run.clock.is_save_due() for run in self.training.values()):
            self.for_each_run(lambda _, run: run.save())

    def spend_budgets(self) -> None:
        in_flight = None
        with contextlib.closing(ProgressLine()) as line:
            while self.training:
                earlier = in_flight
                in_flight = self.send_next(ahead=earlier.iterations if earlier else 0)
                if in_flight and STOP_REQUEST.is_made and self.source.steps_in_python:
                    in_flight = None  # The source has skipped some of its steps.
                if in_flight and not earlier and in_flight.is_over():
                    # As with envpool on a CPU. Read later, it would be charged the next one's time.
                    earlier, in_flight = in_flight, None
                if earlier:
                    self.receive(earlier)
                    if self.training:
                        line.show(next(iter(self.training.values())))
                if not in_flight:
                    self.attend()


def train_and_score(
    program: Program, runs: list[TrainingRun], make_dispatcher: MakeDispatcher
) -> None:
    if unspent := [run for run in runs if run.clock.spent() < 1]:
        TrainingLoop(program, unspent, make_dispatcher).spend_budgets()
    for run in runs:
        if not run.error:
            with run.guarded():
                run.finish()
    if runs and all(run.status == "finished" for run in runs):
        STOP_REQUEST.withdraw()  # A signal that came this late has stopped nothing.


def train_seeds(
    seeds: Sequence[Flags],
    launch_time: float,
    home: str,
    make_dispatcher: MakeDispatcher = LoneDispatcher,
    sharing: int = 1,
    callback: RowCallback | None = None,
) -> None:
    """Train runs that differ only in their seeds and folders. One that fails does so alone.

    `sharing` is how many seeds the record says have shared this process.
    """
    folders = []
    for flags in seeds:
        default = default_run_dir(flags.env_id, flags.exp_name, flags.seed)
        folders.append(RunFolder(flags.resume or flags.run_dir or default, home))
    failures: dict[RunFolder, Exception] = {}
    runs = []
    with contextlib.ExitStack() as stack:
        env = Environment(seeds[0], seed_of_environments(seeds[0], folders[0]))
        stack.callback(env.close)
        try_out(seeds[0], env)
        if STOP_REQUEST.is_made:
            return
        program = make_program(seeds[0], env, may_split=make_dispatcher is LoneDispatcher)
        for flags, folder in zip(seeds, folders, strict=True):
            stack.callback(folder.close)
            try:
                if run := open_run(program, flags, folder, launch_time, sharing):
                    stack.callback(run.close)
                    run.callback = callback
                    runs.append(run)
            except (UsageError, RunError, OSError) as error:
                failures[folder] = error
        train_and_score(program, runs, make_dispatcher)

    failures |= {run.folder: run.error for run in runs if run.error}
    if failures and len(seeds) == 1:
        raise failures[folders[0]]
    for folder, failure in failures.items():
        say(f"failed: {folder.name}: {failure}", sys.stderr)
    if failures:
        raise RunError(f"{len(failures)} of {len(seeds)} seeds did not finish.")


def train_run(
    flags: Flags, launch_time: float, home: str, callback: RowCallback | None = None
) -> None:
    train_seeds([flags], launch_time, home, callback=callback)


# ---- main.py -------------------------------------------------------------------------------------
# The command: train, watch or print the settings, and end with a sentence and an exit status.

RUNTIME_VERSION = 2  # of what the runtime offers a tool, which takes no other
LEARNING_VERSION = 2  # rises when the same algorithm would learn something else on this runtime

TrainingWork = Callable[[Flags, float, str], None]  # flags, launch time and working folder


class TooLargeForMemory(UsageError):
    """Sizes that are each allowed can still be too much together."""


def watch_run(flags: Flags, folder: Path) -> None:
    env = make_evaluation_env(flags)
    with contextlib.ExitStack() as unless_loaded:
        unless_loaded.callback(env.close)
        agent, progress = load_agent(folder, flags, env)
        unless_loaded.pop_all()
    video = folder / "videos" / f"watch_{unique_stamp()}.mp4"
    film = f", video in {video}" if flags.capture_video else ""
    say(f"{ALGORITHM} on {env.env_id} ({env.source.name}): {env}{film}")

    if episodes := evaluate(flags, agent, video, env):
        metrics = announce_evaluation(episodes, progress.step, set())
        result = {
            "step": progress.step,
            "env_backend": env.source.name,
            "eval_return_mean": metrics["eval/return"],
            "eval_returns": [episode["return"] for episode in episodes],
        }
        say(json.dumps(result | metrics))


def settings_as_json(flags: Flags) -> str:
    return json.dumps(dataclasses.asdict(flags) | {"print_config": False}, indent=2)


def use_compilation_cache(flags: Flags) -> None:
    """Programs that call a simulator hold a pointer to it, and would never be found again."""
    if SOURCES[flags.env_backend].is_pure and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder("jax")
        trim_cache(folder, COMPILATION_CACHE_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def as_our_own_errors() -> Iterator[None]:
    """What the system and XLA raise, as one of the two errors that end a command."""
    try:
        yield
    except MemoryError as error:
        raise TooLargeForMemory(f"The run does not fit into memory: {error}") from error
    except jax.errors.JaxRuntimeError as error:
        is_too_large = "RESOURCE_EXHAUSTED" in str(error) or "of memory" in str(error)
        raise (TooLargeForMemory if is_too_large else RunError)(str(error)) from error
    except OSError as error:
        raise RunError(str(error)) from error


def run_command(
    arguments: Sequence[str], launch_time: float | None = None, work: TrainingWork = train_run
) -> int:
    """As `main`, but a mistake raises UsageError, and a failure RunError."""
    # Both are harmless here: envpool's float64 bounds, and the fork that at once becomes ffmpeg.
    warnings.filterwarnings("ignore", r".*precision lowered by casting|os\.fork\(\) was called")
    warn_once.cache_clear()
    home = os.getcwd()  # An environment may change the working folder.
    with catching_signals(), leaving_no_workers(), as_our_own_errors():
        flags = resolve_flags(arguments)
        if flags.print_config:
            say(settings_as_json(flags))
            return 0
        use_compilation_cache(flags)
        if flags.watch:
            watch_run(flags, Path(home, flags.watch))
        else:
            work(flags, launch_time or time.monotonic(), home)
    return STOP_REQUEST.exit_status


def main(
    arguments: Sequence[str], launch_time: float | None = None, work: TrainingWork = train_run
) -> int:
    """All that the command does. Returns its exit status."""
    try:
        return run_command(arguments, launch_time, work)
    except UsageError as error:
        say(f"error: {error}", sys.stderr)
        return exit_status_for(error)
    except RunError as error:
        say(f"failed: {error}\nEarlier checkpoints are whole, for --resume.", sys.stderr)
        return exit_status_for(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], LAUNCH_TIME))
