"""Time a simulator alone under random actions, and print the result as JSON.

    python -m jitrl.throughput.simulator_rate SETTINGS_AS_JSON SECONDS SCRIPT

The script's own core opens the simulator. This is a process of its own, so that the driver never
starts JAX.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..plugins.actions import random_actions
from ..plugins.backends import SOURCES
from ..run_folder import Settings
from ..script.module import PathLike, load_file

STEPS = 32  # of each environment, in one timed call


def draw_noise(env: Any) -> np.ndarray:
    return np.random.default_rng(0).random((STEPS, env.flags.num_envs, env.action_size), "float32")


def compiled_stepper(env: Any) -> Callable[[], None]:
    def step(state: Any, noise: jax.Array) -> Any:
        """Observations and rewards are kept, or the compiler would drop the work behind them."""
        state = env.step(state, random_actions(env, noise, state.last.action_mask))
        return state, (state.last.observation, state.last.reward)

    rollout = jax.jit(lambda state, noises: jax.lax.scan(step, state, noises))
    noises = jax.device_put(draw_noise(env))
    state = env.reset()

    def advance() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(rollout(state, noises))

    return advance


def python_stepper(env: Any) -> Callable[[], None]:
    """The call out of compiled code is the learner's cost."""
    noises = draw_noise(env)
    actions = [env.decode(random_actions(env, noise, None)) for noise in noises]
    env.reset()

    def advance_legally() -> None:
        source = env.source
        for noise in noises:
            source.last = source.step_vector(random_actions(env, noise, source.last.action_mask))

    def advance() -> None:
        for action in actions:
            env.source.envs.step(action)

    return advance_legally if env.mask_source or env.team else advance


def measure(settings: Settings, seconds: float, script: PathLike = "ppo") -> float:
    """Measure steps per second after a warm-up. A repeated action is one step, as in training."""
    module = load_file(script)
    flags = module.seams().Flags(**settings | {"action_repeat": 1})
    with contextlib.closing(module.make_env(flags, 0)) as env:
        is_in_python = SOURCES[flags.env_backend].steps_in_python
        advance = python_stepper(env) if is_in_python else compiled_stepper(env)
        for _ in range(3):
            advance()
        steps = 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds or not steps:
            advance()
            steps += STEPS * env.flags.num_envs
    return steps / settings.get("action_repeat", 1) / elapsed


def main(settings_text: str, seconds: str, script: str) -> None:
    settings = json.loads(settings_text)
    # envpool and Gymnasium step on the CPU. Copies to a GPU are the learner's cost.
    if settings.get("device") == "cpu" or settings["env_backend"] != "jax":
        jax.config.update("jax_platforms", "cpu")
    print(json.dumps({"steps_per_second": measure(settings, float(seconds), script)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
