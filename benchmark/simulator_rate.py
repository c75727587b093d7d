"""Time a simulator alone under random actions, and print the result as JSON.

    python -m jitrl.simulator_rate SETTINGS_AS_JSON SECONDS

It is a process of its own, so that the driver never starts JAX.
"""

import dataclasses
import importlib.metadata
import inspect
import json
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np

from .hardware import usable_cores

Settings = dict[str, Any]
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


def envpool_stepper(settings: Settings) -> Callable[[], None]:
    import envpool

    jax.config.update("jax_enable_x64", True)  # envpool writes float64 where the task has it.
    size = settings["num_envs"]
    options = {"num_threads": min(len(usable_cores()), size)} | settings["env_kwargs"]
    envs = envpool.make_gymnasium(settings["env_id"], num_envs=size, **options)
    handle, _, _, xla_step = envs.xla()
    envs.reset()

    def step(handle: jax.Array, action: jax.Array) -> Any:
        handle, (_, reward, *_) = xla_step(handle, action)
        return handle, reward

    return scanned(step, handle, random_actions(envs.action_space, size))


def gymnasium_stepper(settings: Settings) -> Callable[[], None]:
    options = dict(settings["env_kwargs"])
    if settings.get("async_envs"):
        options |= {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
    envs = gymnasium.make_vec(settings["env_id"], settings["num_envs"], **options)
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.num_envs)

    def advance() -> None:
        for action in actions:
            envs.step(action)

    return advance


def make_jax_env(env_id: str, options: Settings) -> tuple[Any, Any]:
    offered = importlib.metadata.entry_points(group="jitrl.jax_envs")
    if env_id in offered.names:
        env_class = offered[env_id].load()
    elif ":" in env_id:
        env_class = pkgutil.resolve_name(env_id)
    else:
        env_class = type(pkgutil.resolve_name("gymnax:make")(env_id)[0])
    accepted = inspect.signature(env_class).parameters
    env = env_class(**{key: value for key, value in options.items() if key in accepted})
    changes = {key: value for key, value in options.items() if key not in accepted}
    params = dataclasses.replace(env.default_params, **changes) if changes else env.default_params
    return env, params


def jax_stepper(settings: Settings) -> Callable[[], None]:
    size = settings["num_envs"]
    env, params = make_jax_env(settings["env_id"], settings["env_kwargs"])

    def step(carry: Any, action: jax.Array) -> Any:
        keys = jax.random.split(carry[0], size + 1)
        step_all = jax.vmap(env.step, (0, 0, 0, None))
        observation, state, reward, *_ = step_all(keys[1:], carry[1], action, params)
        return (keys[0], state), (observation, reward)

    key = jax.random.PRNGKey(0)
    _, state = jax.jit(jax.vmap(lambda key: env.reset(key, params)))(jax.random.split(key, size))
    return scanned(step, (key, state), random_actions(env.action_space(params), size))


def measure(settings: Settings, seconds: float) -> float:
    """Steps a second, after a warm-up. A repeated action counts as one step, as in training."""
    steppers = {"envpool": envpool_stepper, "gymnasium": gymnasium_stepper, "jax": jax_stepper}
    advance = steppers[settings["env_backend"]](settings)
    for _ in range(3):
        advance()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds or not steps:
        advance()
        steps += STEPS * settings["num_envs"]
    return steps / settings.get("action_repeat", 1) / elapsed


if __name__ == "__main__":
    sys.path.append(os.getcwd())
    settings = json.loads(sys.argv[1])
    if settings.get("device") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    rate = measure(settings, float(sys.argv[2]))
    print(json.dumps({"steps_per_second": rate, "device": jax.devices()[0].device_kind}))
