"""From a plain `reset` and `step` for one environment to the protocol of the JAX backend."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Limit:
    max_episode_steps: int | None


class EpisodeState(NamedTuple):
    task: Any
    time: Array
    drawn: Any  # this copy's own parameters, which outlast its episodes


def restart_if(done: Array, restart: Callable, inputs: Any, current: Any) -> Any:
    """`restart(inputs)` where done, else `current`. Under vmap a plain choice would compute a
    reset for every copy at every step. This one does so only at steps where an episode ends."""

    def choose(done: Array, inputs: Any, current: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(done, new, old), restart(inputs), current)

    chosen = jax.custom_batching.custom_vmap(choose)

    @chosen.def_vmap
    def choose_many(size: int, is_batched: Any, *arguments: Any) -> Any:
        def with_batch(array: Array, has_batch: bool) -> Array:
            return array if has_batch else jnp.broadcast_to(array, (size, *array.shape))

        arguments = jax.tree.map(with_batch, arguments, tuple(is_batched))
        result = jax.lax.cond(arguments[0].any(), jax.vmap(choose), lambda *a: a[2], *arguments)
        return result, jax.tree.map(lambda _: True, result)

    return chosen(done, inputs, current)


class Episodes:
    """Subclass it with two spaces, `begin` and `advance`. It adds a time limit, a fresh start after
    each episode, and the final observation."""

    observation_space: Any
    action_space: Any
    max_episode_steps: int | None = 1000

    @property
    def default_params(self) -> Limit:
        return Limit(self.max_episode_steps)

    def begin(self, key: Array, *drawn: Any) -> tuple[Any, Any]:
        """Returns the observation and the state."""
        raise NotImplementedError("A subclass of Episodes needs begin(key).")

    def advance(self, key: Array, state: Any, action: Array, *drawn: Any) -> Any:
        """Returns the observation, the state, the reward, terminated, and optionally an info."""
        raise NotImplementedError("A subclass of Episodes needs advance(key, state, action).")

    def randomise(self, key: Array) -> Any:
        """Parameters for one copy. If there are any, `begin` and `advance` get them last."""
        return None

    def own_state(self, state: EpisodeState) -> Any:
        """The one that `begin` and `advance` gave, which `action_masks(state)` gets too."""
        return state.task

    def start(self, inputs: tuple[Array, Any]) -> tuple[Any, EpisodeState]:
        key, drawn = inputs
        observation, state = self.begin(key, *drawn)
        return jax.tree.map(jnp.asarray, (observation, EpisodeState(state, jnp.int32(0), drawn)))

    def reset(self, key: Array, params: Limit | None = None) -> tuple[Any, EpisodeState]:
        drawn = self.randomise(jax.random.fold_in(key, 1))
        return self.start((key, () if drawn is None else (drawn,)))

    def step(self, key: Array, state: EpisodeState, action: Array, params: Any = None) -> Any:
        step_key, reset_key = jax.random.split(key)
        result = self.advance(step_key, state.task, action, *state.drawn)
        info = result[4] if len(result) == 5 else {}
        if len(result) not in (4, 5) or not isinstance(info, dict):
            raise TypeError("advance must return observation, state, reward, terminated[, info]")
        observation, task, reward, terminated = result[:4]
        after = EpisodeState(task, state.time + 1, state.drawn)
        limit = (params or self.default_params).max_episode_steps
        terminated = jnp.asarray(terminated, bool).reshape(())
        truncated = after.time >= limit if limit else jnp.bool(False)
        current = jax.tree.map(jnp.asarray, (observation, after))
        following = restart_if(
            terminated | truncated, self.start, (reset_key, state.drawn), current
        )
        return *following, reward, terminated, truncated, info | {"final_observation": current[0]}
