"""Gymnasium environments in Stable-Baselines3's own vector, with their returns noted."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv


class MaskFromInfo(gymnasium.Wrapper):
    """sb3-contrib asks a method for the mask."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, self.info = self.env.reset(**arguments)
        return observation, self.info

    def step(self, action: Any) -> Any:
        *result, self.info = self.env.step(action)
        return *result, self.info

    def action_masks(self) -> np.ndarray:
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        return np.asarray(self.info["action_mask"], bool)


def make_copy(env_id: str, options: dict[str, Any]) -> gymnasium.Env:
    env = gymnasium.make(env_id, disable_env_checker=True, **options)
    space = env.observation_space
    has_camera = isinstance(space, spaces.Dict) and any(map(is_image_space, space.values()))
    if isinstance(space, spaces.Dict | spaces.Tuple) and not has_camera:
        env = gymnasium.wrappers.FlattenObservation(env)
    return MaskFromInfo(env)


class GymnasiumVecEnv(DummyVecEnv):
    """`episode_returns` collects the task's own returns, whatever `reward_clip` is."""

    def __init__(
        self, env_id: str, num_envs: int, seed: int, reward_clip: float | None, **options: Any
    ) -> None:
        super().__init__([functools.partial(make_copy, env_id, options)] * num_envs)
        self.seed(seed)
        self.limit = reward_clip or np.inf
        self.totals = np.zeros(num_envs)
        self.episode_returns: list[tuple[int, float]] = []  # with the environment of each

    def step_wait(self) -> Any:
        observations, rewards, done, infos = super().step_wait()
        self.totals += rewards
        for index in np.flatnonzero(done):
            self.episode_returns.append((int(index), float(self.totals[index])))
        self.totals[done] = 0
        return observations, np.clip(rewards, -self.limit, self.limit), done, infos
