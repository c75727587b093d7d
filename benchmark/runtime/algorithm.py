"""Stands for the top of an algorithm file, so that the other modules can be imported and checked.

It is REINFORCE with a linear policy, as in docs/contract.md. It is never joined into a file.
"""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .errors import require
from .vocabulary import (
    Count,
    EnvState,
    Fraction,
    Metrics,
    Positive,
    Simulator,
    Spaces,
    TimeStep,
    masked_mean,
)

LAUNCH_TIME = time.monotonic()
SCRIPT = Path(__file__).read_bytes()
ALGORITHM = "reinforce"
PRESETS: dict[str, dict[str, Any]] = {}
LEGACY: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Settings:
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 128  # steps of each in a rollout
    step_size: Positive = 0.05  # Adam's
    gamma: Fraction = 0.99  # discount factor

    def check(self) -> None:
        require(self.num_steps > 1, "--num-steps must be at least 2.")

    def tied_to_weights(self) -> list[str]:
        return []


class Learner(NamedTuple):
    agent: Array  # (observations, choices)
    optimiser: optax.OptState
    key: Array


def init_agent(settings: Settings, env: Spaces, key: Array) -> Any:
    choices = env.action_choices
    if choices is None or env.action_size != 1:
        raise ValueError("REINFORCE needs Discrete actions.")
    return jnp.zeros((*env.observation_shape, choices[0]))[env.actor_inputs]


def init_learner(settings: Settings, env: Spaces, agent: Any, key: Array) -> Any:
    return Learner(agent, optax.adam(settings.step_size).init(agent), key)


def act(settings: Settings, env: Spaces, agent: Any, observations: Array, key: Any = None) -> Array:
    logits = observations[:, env.actor_inputs] @ agent
    if key is not None:
        logits += jax.random.gumbel(key, logits.shape)
    return jnp.argmax(logits, axis=-1, keepdims=True)


def iterate(
    settings: Settings, env: Simulator, learner: Any, state: EnvState, spent: Array
) -> tuple[Any, EnvState, TimeStep, Metrics]:
    def play(state: EnvState, key: Array) -> tuple[EnvState, Any]:
        observation = state.last.observation
        action = act(settings, env, learner.agent, observation, key)
        state = env.step(state, action)
        return state, (observation, action[:, 0], state.last)

    def discount(future: Array, step: TimeStep) -> tuple[Array, Array]:
        total = step.reward + settings.gamma * jnp.where(step.done, 0, future)
        return total, total

    keys = jax.random.split(learner.key, settings.num_steps + 1)
    state, (observations, actions, steps) = jax.lax.scan(play, state, keys[1:])
    _, returns = jax.lax.scan(discount, jnp.zeros(settings.num_envs), steps, reverse=True)
    advantages = returns - masked_mean(returns, steps.valid)

    def loss(agent: Array) -> Array:
        logits = observations[..., env.actor_inputs] @ agent
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, actions)
        return masked_mean(surprise * advantages, steps.valid)

    gradient = jax.grad(loss)(learner.agent)
    change, optimiser = optax.adam(settings.step_size).update(gradient, learner.optimiser)
    return Learner(learner.agent + change, optimiser, keys[0]), state, steps, {}


NAMES_ABOVE: dict[str, Any] = {"act": act}  # In a file, this has all that is above the banner.
