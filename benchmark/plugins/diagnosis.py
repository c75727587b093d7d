"""Find the faults of a task that keep every algorithm from learning on it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import jax
import numpy as np

from .actions import random_actions
from .environment import Environment
from .independence import are_equal, seeded_global_streams

TRIAL_STEPS = 64
CONSTANT_OBSERVATION = (
    "The observation never changed, so the policy cannot react to anything. Check what the "
    "environment's step and its wrappers return."
)
IGNORED_ACTIONS = (
    "The environment seems to ignore its actions: from the same seed, different actions gave the "
    "same observations and rewards. Check that its step uses the action."
)


def play_at_random(algorithm: ModuleType, env: Environment, action_seeds: list[int]) -> list[Any]:
    """Play from one start with each seed's actions. Return the actions, and what followed them."""

    def step(state: Any, noise: Any) -> tuple[Any, Any]:
        action = random_actions(env, noise, state.last.action_mask)
        state = env.step(state, action)
        return state, (action, state.last.observation, state.last.reward, state.last.done)

    play = algorithm.jit(lambda *inputs: jax.lax.scan(step, *inputs)[1], runs_once=True)
    shape = (TRIAL_STEPS, env.num_envs, env.action_size)
    trials = []
    for seed in action_seeds:
        noises = np.random.default_rng(seed).random(shape, "float32")
        with seeded_global_streams(0):
            trials.append(jax.device_get(env.source.call(play, env.reset(0), noises)))
        env.source.raise_fault()
    return trials


def ignores_actions(algorithm: ModuleType, env: Any) -> bool:
    if not isinstance(env, Environment) or env.flags.env_backend == "envpool":
        return False  # envpool's tasks are known, and cannot be seeded a second time.
    (actions, *results), (other_actions, *other_results) = play_at_random(algorithm, env, [1, 2])
    return not are_equal(actions, other_actions) and are_equal(results, other_results)


def find_task_fault(
    algorithm: ModuleType, run: Any, has_improved: bool, is_observation_constant: bool
) -> str | None:
    if not has_improved and ignores_actions(algorithm, run.env):
        return IGNORED_ACTIONS
    lengths = run.episodes["length"]
    is_bandit = lengths.size and lengths.max() == 1  # It needs no observation.
    has_trained = run.counters.step - run.first_step >= 1000
    if is_observation_constant and has_trained and not is_bandit:
        return CONSTANT_OBSERVATION
    return None
