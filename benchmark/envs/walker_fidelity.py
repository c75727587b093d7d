"""How closely the JAX walker follows envpool's Box2D under the same open-loop actions.

python -m jitrl.envs.walker_fidelity
"""

import envpool
import jax
import numpy as np

from ..report.tables import to_markdown
from .bipedal_walker import BipedalWalker

PARTS = {
    "Hull angle": [0],
    "Hull velocity": [2, 3],
    "Joint angles": [4, 6, 9, 11],
    "Joint speeds": [5, 7, 10, 12],
    "Lidar": list(range(14, 24)),
    "Reward": [24],
}


def random_actions(steps: int, episodes: int, seed: int = 0) -> np.ndarray:
    """Each is held for five steps."""
    actions = np.random.default_rng(seed).uniform(-1, 1, (steps // 5 + 1, episodes, 4))
    return actions.repeat(5, axis=0)[:steps].astype("float32")


def trajectories(actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Box2D's and ours: observations with the reward appended, (steps, episodes, 25)."""
    episodes = actions.shape[1]
    pool = envpool.make_gymnasium("BipedalWalker-v3", num_envs=episodes, seed=0)
    pool.reset()
    walker, keys = BipedalWalker(), jax.random.split(jax.random.PRNGKey(0), episodes)
    step, state = jax.jit(jax.vmap(walker.step)), jax.jit(jax.vmap(walker.reset))(keys)[1]
    original, ours = [], []
    for action in actions:
        original.append(np.column_stack(pool.step(action)[:2]))
        observation, state, reward, *_ = step(keys, state, action)
        ours.append(np.column_stack([observation, reward]))
    return np.array(original), np.array(ours)


def median_error(first: np.ndarray, second: np.ndarray, part: str) -> float:
    return float(np.median(np.abs(first - second)[:, PARTS[part]].mean(axis=1)))


if __name__ == "__main__":
    original, ours = trajectories(random_actions(steps=20, episodes=1000))
    rows = [
        {"Median error": part}
        | {
            f"Step {n}": f"{median_error(original[n - 1], ours[n - 1], part):.3f}"
            for n in (1, 5, 10, 20)
        }
        | {"Unrelated episodes": f"{median_error(original[-1], original[-1, ::-1], part):.3f}"}
        for part in PARTS
    ]
    print(to_markdown(rows))
