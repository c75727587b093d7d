"""Time a simulator alone under random actions, and print the result as JSON.

    python -m jitrl.simulator_rate SETTINGS_AS_JSON SECONDS [SCRIPT]

The script's own runtime opens the simulator. This is a process of its own, so that the driver never
starts JAX.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .run_folder import Settings
from .script.module import import_script
from .suite import shipped_scripts

STEPS = 32  # of each environment, in one timed call


def random_actions(space: Any, num_envs: int) -> np.ndarray:
    random, shape = np.random.default_rng(0), (STEPS, num_envs, *space.shape)
    if hasattr(space, "low"):
        low, high = np.maximum(space.low, -1e3), np.minimum(space.high, 1e3)
        return random.uniform(low, high, shape).astype(space.dtype)
    choices = space.n if hasattr(space, "n") else space.nvec
    return (random.integers(0, choices, shape) + getattr(space, "start", 0)).astype("int32")


def scanned(step: Callable, state: Any, actions: np.ndarray) -> Callable[[], None]:
    """Observations and rewards are kept, or the compiler would drop the work behind them."""
    rollout = jax.jit(lambda state, actions: jax.lax.scan(step, state, actions))
    on_device = jax.device_put(actions)

    def advance() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(rollout(state, on_device))

    return advance


def open_environment(settings: Settings, script: Path | None = None) -> Any:
    module = import_script(script or shipped_scripts()["ppo"])
    known = {name: value for name, value in settings.items() if name in vars(module.Flags())}
    return module.Environment(module.Flags(**known | {"action_repeat": 1}), 0)


def compiled_stepper(settings: Settings, script: Path | None = None) -> Callable[[], None]:
    env = open_environment(settings, script)
    random, shape = np.random.default_rng(0), (STEPS, settings["num_envs"], env.action_size)
    choices = env.action_choices
    actions = (
        random.uniform(-1, 1, shape) if choices is None else random.integers(0, choices, shape)
    )

    def step(state: Any, action: jax.Array) -> Any:
        state = env.step(state, action)
        return state, (state.last.observation, state.last.reward)

    return scanned(step, env.reset(), actions)


def gymnasium_stepper(settings: Settings, script: Path | None = None) -> Callable[[], None]:
    """From Python, since the call out of compiled code is the learner's cost."""
    envs = open_environment(settings | {"env_backend": "gymnasium"}, script).source.envs
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.num_envs)

    def advance() -> None:
        for action in actions:
            envs.step(action)

    return advance


def envpool_stepper(settings: Settings) -> Callable[[], None]:
    return compiled_stepper(settings | {"env_backend": "envpool"})


def jax_stepper(settings: Settings) -> Callable[[], None]:
    return compiled_stepper(settings | {"env_backend": "jax"})


def make_jax_env(env_id: str, options: Settings) -> tuple[Any, Any]:
    source = open_environment(dict(env_id=env_id, env_backend="jax", env_kwargs=options)).source
    return source.env, source.params


def measure(settings: Settings, seconds: float, script: Path | None = None) -> float:
    """Steps a second, after a warm-up. A repeated action counts as one step, as in training."""
    stepper = gymnasium_stepper if settings["env_backend"] == "gymnasium" else compiled_stepper
    advance = stepper(settings, script)
    for _ in range(3):
        advance()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds or not steps:
        advance()
        steps += STEPS * settings["num_envs"]
    return steps / settings.get("action_repeat", 1) / elapsed


if __name__ == "__main__":
    sys.path.append(str(Path.cwd()))
    settings = json.loads(sys.argv[1])
    # envpool and Gymnasium step on the CPU. Copies to a GPU are the learner's cost.
    if settings.get("device") == "cpu" or settings["env_backend"] != "jax":
        jax.config.update("jax_platforms", "cpu")
    rate = measure(settings, float(sys.argv[2]), *map(Path, sys.argv[3:]))
    for worker in multiprocessing.active_children():  # They ignore the signal sent at the exit.
        worker.kill()
    print(json.dumps({"steps_per_second": rate, "device": jax.devices()[0].device_kind}))
