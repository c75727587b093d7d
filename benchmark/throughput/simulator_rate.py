"""Time a simulator alone under random actions, and print the result as JSON.

    python -m jitrl.throughput.simulator_rate SETTINGS_AS_JSON SECONDS SCRIPT

The script's own runtime opens the simulator. This is a process of its own, so that the driver never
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

from ..run_folder import Settings
from ..script.module import PathLike, load_file

STEPS = 32  # of each environment, in one timed call


def random_actions(env: Any) -> np.ndarray:
    """As a network gives them: (STEPS, envs, action_size)."""
    random = np.random.default_rng(0)
    shape = (STEPS, env.num_envs, env.action_size)
    if env.action_choices is None:
        return random.uniform(-1, 1, shape)
    return random.integers(0, env.action_choices, shape)


def compiled_stepper(env: Any) -> Callable[[], None]:
    def step(state: Any, action: jax.Array) -> Any:
        """Observations and rewards are kept, or the compiler would drop the work behind them."""
        state = env.step(state, action)
        return state, (state.last.observation, state.last.reward)

    rollout = jax.jit(lambda state, actions: jax.lax.scan(step, state, actions))
    actions = jax.device_put(random_actions(env))
    state = env.reset()

    def advance() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(rollout(state, actions))

    return advance


def python_stepper(env: Any) -> Callable[[], None]:
    """The call out of compiled code is the learner's cost."""
    actions = [env.decode(action) for action in random_actions(env)]
    env.reset()

    def advance() -> None:
        for action in actions:
            env.source.envs.step(action)

    return advance


def measure(settings: Settings, seconds: float, script: PathLike = "ppo") -> float:
    """Steps a second, after a warm-up. A repeated action counts as one step, as in training."""
    module = load_file(script)
    flags = module.Flags(**settings | {"action_repeat": 1})
    with contextlib.closing(module.Environment(flags, 0)) as env:
        advance = python_stepper(env) if env.source.steps_in_python else compiled_stepper(env)
        for _ in range(3):
            advance()
        steps = 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds or not steps:
            advance()
            steps += STEPS * env.num_envs
    return steps / settings.get("action_repeat", 1) / elapsed


def main(settings_text: str, seconds: str, script: str) -> None:
    settings = json.loads(settings_text)
    # envpool and Gymnasium step on the CPU. Copies to a GPU are the learner's cost.
    if settings.get("device") == "cpu" or settings["env_backend"] != "jax":
        jax.config.update("jax_platforms", "cpu")
    print(json.dumps({"steps_per_second": measure(settings, float(seconds), script)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
