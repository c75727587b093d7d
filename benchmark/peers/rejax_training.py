"""rejax's PPO on any of our JAX environments, a stretch of iterations in each call."""

import dataclasses
import json
import math
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import rejax
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces

from ..policy.stored import load_file
from .record import Record
from .settings import RejaxFlags


class OlderInterface:
    """rejax expects gymnax before 1.1, which had one flag for both kinds of episode end."""

    default_params = None

    def __init__(self, source: Any, reward_clip: float | None) -> None:
        self.source, self.limit = source, reward_clip or math.inf

    def __deepcopy__(self, _: Any) -> "OlderInterface":
        return self

    def observation_space(self, _: Any) -> Any:
        return gymnax_spaces.Box(-math.inf, math.inf, self.source.observation_shape)

    def action_space(self, _: Any) -> Any:
        if isinstance(space := self.source.action_space, spaces.Discrete):
            return gymnax_spaces.Discrete(int(space.n))
        return gymnax_spaces.Box(float(space.low.min()), float(space.high.max()), space.shape)

    def reset(self, key: jax.Array, _: Any) -> Any:
        observation, state = self.source.env.reset(key, self.source.params)
        return self.source.encode(observation), state

    def step(self, key: jax.Array, state: Any, action: jax.Array, _: Any) -> Any:
        result = self.source.env.step(key, state, action, self.source.params)
        observation, state, reward, terminated, truncated, _ = result
        clipped, done = jnp.clip(reward, -self.limit, self.limit), terminated | truncated
        return self.source.encode(observation), state, clipped, done, {"reward": reward}


def episode_return(algorithm: Any, env: OlderInterface, state: Any, key: jax.Array) -> Any:
    """Of one episode with the most likely actions. rejax's own evaluation samples them."""

    def step(carry: Any) -> Any:
        key, observation, simulator, total, _ = carry
        if algorithm.normalize_observations:
            observation = algorithm.normalize_obs(state.obs_rms_state, observation)
        weights = state.actor_ts.params
        action = algorithm.actor.apply(weights, observation[None], method="_action_dist").mode()[0]
        key, step_key = jax.random.split(key)
        observation, simulator, _, done, info = env.step(step_key, simulator, action, None)
        return key, observation, simulator, total + info["reward"], done

    start: Any = key, *env.reset(jax.random.fold_in(key, 0), None), 0.0, False
    return jax.lax.while_loop(lambda carry: ~carry[-1], step, start)[3]


def train(flags: RejaxFlags, record: Record) -> int:
    ppo = load_file("ppo")
    own = ppo.Flags(env_id=flags.env_id, env_backend="jax", env_kwargs=json.loads(flags.env_kwargs))
    source = ppo.Environment(dataclasses.replace(own, num_envs=1), 0).source
    env = OlderInterface(source, flags.reward_clip)
    algorithm = rejax.PPO.create(env=env, **flags.model_arguments())
    stride = flags.num_envs * flags.num_steps
    count = math.ceil((flags.eval_every_steps or flags.log_every_steps) / stride)

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, each: algorithm.train_iteration(each), state)

    @jax.jit
    def evaluate(state: Any) -> jax.Array:
        first = state if flags.copies == 1 else jax.tree.map(lambda array: array[0], state)
        keys = jax.random.split(jax.random.PRNGKey(flags.seed + 10**6), flags.eval_episodes)
        return jax.vmap(partial(episode_return, algorithm, env, first))(keys).mean()

    keys = jax.random.split(jax.random.PRNGKey(flags.seed), flags.copies)
    mapped = jax.vmap if flags.copies > 1 else lambda function: function
    state = jax.jit(mapped(algorithm.init_state))(keys.squeeze())
    if (
        flags.normalise_returns
    ):  # Its statistics start as integers, which would cost a recompilation.
        as_floats = jax.tree.map(lambda array: array.astype(float), state.rew_rms_state)
        state = state.replace(rew_rms_state=as_floats)
    compiled = jax.jit(mapped(advance)).lower(state).compile()
    while not record.is_over():
        started, record.step = time.monotonic(), record.step + count * stride
        state = jax.block_until_ready(compiled(state))
        metrics = {"train/steps_per_second": count * stride / (time.monotonic() - started)}
        metrics["train/updates"] = float(jnp.max(state.actor_ts.step))
        record.log(metrics | ({"eval/return": evaluate(state)} if flags.eval_every_steps else {}))
    return record.finish(evaluate(state))
