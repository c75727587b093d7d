"""A task for a camera beside sensors: `--env-id jitrl.envs.reach:Reach-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE = 48  # of the picture, in pixels
SPEED = 0.1  # of the hand, on a table that runs from -1 to 1
NEAR = 0.1


class Reach(gymnasium.Env):
    """Move a hand to a target. Only the camera shows the target, and only the vector the hand."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), hand=spaces.Box(-1, 1, (2,))
    )
    action_space = spaces.Box(-1, 1, (2,))

    def observe(self) -> dict[str, np.ndarray]:
        return {"camera": self.picture, "hand": self.hand.astype(np.float32)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(-0.8, 0.8, (2, 2))
        column, row = np.rint((self.target + 1) / 2 * SIDE).astype(int)
        self.picture = np.full((SIDE, SIDE, 3), 40, np.uint8)
        self.picture[row - 2 : row + 2, column - 2 : column + 2] = (255, 60, 60)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.hand = np.clip(self.hand + SPEED * action, -1, 1)
        distance = float(np.linalg.norm(self.hand - self.target))
        is_near = distance < NEAR
        return self.observe(), is_near - distance, is_near, False, {"is_success": is_near}


gymnasium.register("Reach-v0", f"{__name__}:Reach", max_episode_steps=40)
