"""Gymnasium tasks that need a memory, such as `--env-id jitrl.envs.memory:CartPoleNoVel-v1`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

POSITIONS = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1], "MountainCarContinuous-v0": [0]}


class OnlyPositions(gymnasium.ObservationWrapper):
    """Keeps these places of a vector, and hides the rest."""

    def __init__(self, env: gymnasium.Env, places: list[int]) -> None:
        super().__init__(env)
        self.places = places
        whole: Any = env.observation_space
        self.observation_space = spaces.Box(whole.low[places], whole.high[places])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.places]


def without_velocities(env_id: str, **options: Any) -> gymnasium.Env:
    env = gymnasium.make(env_id, disable_env_checker=True, **options)
    return OnlyPositions(env.unwrapped, POSITIONS[env_id])


class Cue(gymnasium.Env):
    """One of some cues is shown once, and must be named `delay` steps later, which pays 1."""

    def __init__(self, delay: int = 50, cues: int = 2) -> None:
        self.delay = delay
        self.cues = cues
        self.observation_space = spaces.Box(0, 1, (cues + 1,))  # The last asks for the answer.
        self.action_space = spaces.Discrete(cues)

    def observe(self) -> np.ndarray:
        observation = np.zeros(self.cues + 1, np.float32)
        observation[self.cue] = self.time == 0
        observation[-1] = self.time == self.delay
        return observation

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(self.cues))
        self.time = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        is_asked = self.time == self.delay
        self.time += 1
        return self.observe(), float(is_asked and action == self.cue), is_asked, False, {}


gymnasium.register("Cue-v0", f"{__name__}:Cue")
for whole_id in POSITIONS:
    gymnasium.register(
        whole_id.replace("-", "NoVel-"),
        entry_point=without_velocities,  # type: ignore[arg-type]
        kwargs={"env_id": whole_id},
        max_episode_steps=gymnasium.spec(whole_id).max_episode_steps,
    )
