"""A PettingZoo parallel environment for Stable-Baselines3, through SuperSuit's vector."""

import pkgutil
from typing import Any

import numpy as np
import supersuit
from supersuit.vector.sb3_vector_wrapper import SB3VecEnvWrapper


class SuperSuitVecEnv(SB3VecEnvWrapper):
    """Adds what SuperSuit's own wrapper lacks: a seed, and a bootstrap at a time limit.

    `episode_returns` collects each game's mean return over its agents, as our runs do.
    """

    def __init__(
        self, env_id: str, games: int, seed: int, reward_clip: float | None, **options: Any
    ) -> None:
        game = supersuit.pettingzoo_env_to_vec_env_v1(pkgutil.resolve_name(env_id)(**options))
        super().__init__(supersuit.concat_vec_envs_v1(game, games))
        self.venv.reset(seed=seed)
        self.limit = reward_clip or np.inf
        self.totals = np.zeros(games)
        self.episode_returns: list[tuple[int, float]] = []  # with the game of each

    def seed(self, seed: int | None = None) -> list[None]:
        return [None] * self.num_envs  # It has been seeded already.

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, infos = self.venv.step_wait()
        for info, is_terminated, is_truncated in zip(infos, terminated, truncated, strict=True):
            info["TimeLimit.truncated"] = bool(is_truncated and not is_terminated)
        done = (terminated | truncated).astype(bool)
        games = len(self.totals)
        self.totals += rewards.reshape(games, -1).mean(axis=1)
        for index in np.flatnonzero(done.reshape(games, -1).all(axis=1)):
            self.episode_returns.append((int(index), float(self.totals[index])))
            self.totals[index] = 0
        return observations, np.clip(rewards, -self.limit, self.limit), done, infos
