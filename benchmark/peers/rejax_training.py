"""rejax's PPO on any of our JAX environments, a stretch of iterations in each call."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import rejax
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ..literals import from_stored
from ..plugins.jax_envs import as_gymnasium_space, find_jax_class, full_precision, make_jax_env
from ..plugins.spaces import SpaceMap
from .record import PeerRecord, moving_clip
from .settings import RejaxFlags

LONGEST_STRETCH = 8  # iterations between two settings of the schedules


class OlderInterface:
    """rejax expects gymnax before 1.1, which had one flag for both kinds of episode end.

    Its parameter is the limit on rewards.
    """

    default_params = math.inf

    def __init__(self, flags: RejaxFlags) -> None:
        self.env, self.params = make_jax_env(
            find_jax_class(flags.env_id), from_stored(flags.env_kwargs)
        )
        self.mapping = SpaceMap(
            as_gymnasium_space(self.env.observation_space, self.params),
            as_gymnasium_space(self.env.action_space, self.params),
        )

    def __deepcopy__(self, _: Any) -> "OlderInterface":
        return self

    def observation_space(self, _: Any) -> Any:
        return gymnax_spaces.Box(-math.inf, math.inf, self.mapping.observation_shape)

    def action_space(self, _: Any) -> Any:
        space = self.mapping.action_space
        if isinstance(space, spaces.Discrete):
            return gymnax_spaces.Discrete(int(space.n))
        return gymnax_spaces.Box(float(space.low.min()), float(space.high.max()), space.shape)

    def reset(self, key: Array, _: Any) -> Any:
        observation, state = self.env.reset(key, self.params)
        return self.mapping.encode(observation), state

    def step(self, key: Array, state: Any, action: Array, limit: Any) -> Any:
        with full_precision():
            result = self.env.step(key, state, action, self.params)
        observation, state, reward, terminated, truncated, _ = result
        features = self.mapping.encode(observation)
        clipped = jnp.clip(reward, -limit, limit)
        return features, state, clipped, terminated | truncated, {"reward": reward}


class Episode(NamedTuple):
    key: Array
    observation: Array
    simulator: Any
    total: Any
    is_over: Any


def episode_return(algorithm: Any, state: Any, key: Array) -> Array:
    """Of one episode with the most likely actions. rejax's own evaluation samples them."""

    def step(episode: Episode) -> Episode:
        seen = episode.observation
        if algorithm.normalize_observations:
            seen = algorithm.normalize_obs(state.obs_rms_state, seen)
        policy = algorithm.actor.apply(state.actor_ts.params, seen[None], method="_action_dist")
        key, step_key = jax.random.split(episode.key)
        result = algorithm.env.step(step_key, episode.simulator, policy.mode()[0], math.inf)
        observation, simulator, _, is_over, info = result
        return Episode(key, observation, simulator, episode.total + info["reward"], is_over)

    observation, simulator = algorithm.env.reset(jax.random.fold_in(key, 0), None)
    start = Episode(key, observation, simulator, total=0.0, is_over=False)
    return jax.lax.while_loop(lambda episode: ~episode.is_over, step, start).total


class Peer:
    """Its optimiser is handed our schedule and our clip, as rejax's users may hand it any."""

    def __init__(self, flags: RejaxFlags) -> None:
        self.flags = flags
        env = OlderInterface(flags)
        self.algorithm = rejax.PPO.create(env=env, **flags.model_arguments())
        clips = [optax.clip_by_global_norm(flags.max_grad_norm)] if flags.max_grad_norm else []
        self.optimiser = optax.inject_hyperparams(
            lambda rate: optax.flatten(optax.chain(*clips, optax.adam(rate)))
        )(flags.learning_rate)

    def start(self, key: Array) -> Any:
        def with_optimiser(network: Any) -> Any:
            return network.replace(tx=self.optimiser, opt_state=self.optimiser.init(network.params))

        state = self.algorithm.init_state(key)
        actor = state.actor_ts.params["params"]
        if "action_log_std" in actor:
            actor["action_log_std"] += self.flags.initial_log_std
        # Its statistics start as integers, which would cost a second compilation.
        return state.replace(
            actor_ts=with_optimiser(state.actor_ts),
            critic_ts=with_optimiser(state.critic_ts),
            rew_rms_state=jax.tree.map(lambda array: jnp.float32(array), state.rew_rms_state),
        )

    def advance(self, state: Any, iterations: Array, rate: Array, reward_limit: Array) -> Any:
        def with_rate(network: Any) -> Any:
            return network.replace(opt_state=network.opt_state._replace(hyperparams={"rate": rate}))

        algorithm = self.algorithm.replace(env_params=reward_limit)
        state = state.replace(
            actor_ts=with_rate(state.actor_ts), critic_ts=with_rate(state.critic_ts)
        )
        return jax.lax.fori_loop(
            0, iterations, lambda _, each: algorithm.train_iteration(each), state
        )

    def evaluate(self, state: Any, seed: Array) -> Array:
        if self.flags.copies > 1:
            state = jax.tree.map(lambda array: array[0], state)
        keys = jax.random.split(jax.random.PRNGKey(seed), self.flags.eval_episodes)
        return jax.vmap(partial(episode_return, self.algorithm, state))(keys)

    def schedules(self, spent: float) -> tuple[np.float32, np.float32]:
        flags = self.flags
        rate = flags.learning_rate * (1 - spent if flags.anneal_lr else 1)
        limit = moving_clip(flags.reward_clip, flags.final_reward_clip, spent)
        return np.float32(rate), np.float32(limit)


def for_each_copy(function: Callable, shared_arguments: int = 0) -> Callable:
    """Over the leading axis of its first argument, which is split over the devices."""
    mapped = jax.vmap(function, in_axes=(0, *[None] * shared_arguments))
    by_copy = PartitionSpec("copies")
    return jax.shard_map(
        mapped,
        mesh=Mesh(np.array(jax.devices()), "copies"),
        in_specs=(by_copy, *[PartitionSpec()] * shared_arguments),
        out_specs=by_copy,
        check_vma=False,
    )


def train(flags: RejaxFlags, _: str, record: PeerRecord) -> int:
    peer = Peer(flags)
    keys = jax.random.split(jax.random.PRNGKey(flags.seed), flags.copies)
    is_alone = flags.copies == 1
    start = peer.start if is_alone else for_each_copy(peer.start)
    advance = peer.advance if is_alone else for_each_copy(peer.advance, shared_arguments=3)
    unoptimised: dict[str, Any] = {"xla_backend_optimization_level": 0}  # as our start is compiled
    if jax.__version__.startswith("0.10."):
        unoptimised["xla_cpu_use_fusion_emitters"] = False
    state = jax.jit(start, compiler_options=unoptimised)(keys[0] if is_alone else keys)
    compiled = jax.jit(advance).lower(state, 1, *peer.schedules(0)).compile()
    compiled_evaluation = jax.jit(peer.evaluate)

    def evaluate(state: Any) -> Array:
        """Play the same episodes each time, but new ones once they have stopped the run."""
        return compiled_evaluation(state, flags.seed + 10**6 * (1 + record.has_reached_target))

    def mean_return(state: Any) -> float:
        return float(np.mean(evaluate(state)))

    stride = flags.num_envs * flags.num_steps
    in_a_row = math.ceil((flags.eval_every_steps or flags.log_every_steps) / stride)
    record.begin()
    while not record.is_over():
        started = time.monotonic()
        first_step = record.step
        while (left := in_a_row - (record.step - first_step) // stride) and not record.is_over():
            count = min(left, LONGEST_STRETCH)
            state = jax.block_until_ready(compiled(state, count, *peer.schedules(record.spent())))
            record.step += count * stride
        row = {
            "time": round(record.seconds(), 3),  # when its policy was ready, as our rows have it
            "train/steps_per_second": (record.step - first_step) / (time.monotonic() - started),
            "train/updates": float(np.max(state.actor_ts.step)),
        }
        if flags.eval_every_steps:
            score, earlier = record.timed_evaluation(partial(mean_return, state))
            row |= earlier | {"eval/return": score}
        record.log(row)
    ready = {"time": round(record.seconds(), 3), "train/eval_seconds": record.eval_seconds}
    returns = np.asarray(evaluate(state), float).tolist()
    if not flags.eval_every_steps:
        record.log(ready | {"eval/return": float(np.mean(returns))})
    return record.finish(float(np.mean(returns)), returns)
