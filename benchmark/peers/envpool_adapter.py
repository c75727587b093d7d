"""envpool as a Stable-Baselines3 VecEnv, which resets in the same step as an episode ends."""

from typing import Any

import envpool
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from ..driver.hardware import usable_cores

MINIGRID_CELL = (11, 6, 4)  # how many objects, colours and states
EVERY_ENVIRONMENT = slice(None)


def space_as_seen(env_id: str, space: Any) -> Any:
    """MiniGrid's cells are categories, though it declares them as pixels."""
    if not env_id.startswith(("MiniGrid", "BabyAI")):
        return space
    kinds = np.broadcast_to(MINIGRID_CELL, space["image"].shape)
    return spaces.Dict(dict(space) | {"image": spaces.MultiDiscrete(kinds)})


def as_vectors(space: Any, observations: Any) -> np.ndarray:
    """With a category as a one-hot, as our own networks get it."""
    if isinstance(space, spaces.Dict):
        return np.hstack([as_vectors(space[key], observations[key]) for key in space])
    values = observations.reshape(len(observations), -1)
    if isinstance(space, spaces.Discrete):
        values = values == space.start + np.arange(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.ravel().astype(int)
        starts = np.cumsum(sizes) - sizes
        one_hots = np.zeros((len(values), sizes.sum()), "float32")
        np.put_along_axis(one_hots, starts + values, 1, axis=1)
        return one_hots
    return values.astype("float32")


class EnvpoolVecEnv(VecEnv):
    """`episode_returns` collects the task's own returns, whatever `reward_clip` is."""

    def __init__(
        self, env_id: str, num_envs: int, seed: int, reward_clip: float | None, **options: Any
    ) -> None:
        options.setdefault("num_threads", min(len(usable_cores()), num_envs))
        self.pool = envpool.make_gymnasium(env_id, num_envs=num_envs, seed=seed, **options)
        self.limit = reward_clip or np.inf
        self.totals = np.zeros(num_envs)
        self.episode_returns: list[tuple[int, float]] = []  # with the environment of each

        space = self.pool.observation_space
        self.masks: np.ndarray | None = None
        if isinstance(space, spaces.Dict) and "action_mask" in space.spaces:
            mask_space: Any = space["action_mask"]
            self.masks = np.ones((num_envs, *mask_space.shape), bool)
        self.seen_space = space_as_seen(env_id, space)
        self.has_images = is_image_space(space)
        if not self.has_images:
            space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(self.seen_space),))
        super().__init__(num_envs, space, self.pool.action_space)

    def reset(self) -> np.ndarray:
        self.totals[:] = 0
        observations, _ = self.pool.reset()
        return self.observe(observations, EVERY_ENVIRONMENT)

    def observe(self, observations: Any, which: slice | np.ndarray) -> np.ndarray:
        """The vectors of these environments. Their masks are kept until the peer asks."""
        if self.masks is not None:
            self.masks[which] = observations["action_mask"]
        return observations if self.has_images else as_vectors(self.seen_space, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        observations = self.observe(observations, EVERY_ENVIRONMENT)
        done = terminated | truncated
        self.totals += rewards

        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        ended = np.flatnonzero(done).astype("int32")
        for index in ended:
            infos[index]["terminal_observation"] = observations[index].copy()
            infos[index]["TimeLimit.truncated"] = bool(truncated[index] and not terminated[index])
            self.episode_returns.append((int(index), float(self.totals[index])))
        if ended.size:
            first_observations, _ = self.pool.reset(ended)
            observations[ended] = self.observe(first_observations, ended)
            self.totals[ended] = 0
        return observations, np.clip(rewards, -self.limit, self.limit), done, infos

    def close(self) -> None:
        self.pool.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.pool, attr_name, None)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError("envpool has no Python object for each environment.")

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **_: Any) -> Any:
        if method_name != "action_masks" or self.masks is None:
            raise NotImplementedError(f"This task of envpool's has no {method_name}.")
        return self.masks.copy()

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs
