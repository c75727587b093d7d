"""Tasks with Dict and Tuple actions, or a small grid, whose best returns are known."""

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from jitrl.envs.episodes import Episodes


class Dispatch(gymnasium.Env):
    """Send one of three machines, at a speed. The best return is 10: 1 for each of 10 orders.

    An order suits the machine with the highest of its first three numbers. That machine's best
    speed depends on the fourth number, and another machine earns nothing.
    """

    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Dict(machine=spaces.Discrete(3, start=1), speed=spaces.Box(0, 10, (1,)))

    def draw_order(self):
        self.order = self.np_random.uniform(-1, 1, 4).astype("float32")
        return self.order

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw_order(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        machine = self.order[:3].argmax()
        best_speed = 5 + (3, -3, 1)[machine] * self.order[3]
        is_right = action["machine"] == machine + 1
        reward = is_right * max(1 - ((action["speed"][0] - best_speed) / 3) ** 2, 0)
        self.steps += 1
        return self.draw_order(), float(reward), self.steps == 10, False, {}


class Nested(gymnasium.Env):
    """Every kind of part, with keys out of order. It fails at an illegal or a malformed action."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(
        [
            ("wheel", spaces.Discrete(3, start=-1)),
            ("arm", spaces.Tuple([spaces.Box(2, 4, (2,), np.float64), spaces.MultiBinary(2)])),
            ("gears", spaces.MultiDiscrete([2, 4])),
        ]
    )

    def __init__(self, mask=None):
        self.form = mask

    def observe(self):
        self.wheel = np.ones(3, "int8")
        self.wheel[self.np_random.integers(3)] = 0
        self.gear = np.eye(4, dtype="int8")[self.np_random.integers(4)]
        masks = {
            "dict": {"wheel": self.wheel, "gears": (np.ones(2, "int8"), self.gear)},
            "flat": np.concatenate([self.wheel, np.ones(6, "int8"), self.gear]),
        }
        info = {"action_mask": masks[self.form]} if self.form else {}
        return self.np_random.uniform(-1, 1, 2).astype("float32"), info

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.form or (self.wheel[action["wheel"] + 1] and self.gear[action["gears"][1]])
        self.steps += 1
        observation, info = self.observe()
        return observation, float(action["arm"][0][0]), self.steps == 5, False, info


class TwoBoxes(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Box(-5, 5, ())])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype("float32"), {}

    def step(self, action):
        assert action[0].shape == (2,) and abs(action[1]) <= 5
        return self.reset()[0], float(action[1] - action[0].sum()), True, False, {}


class Grid(gymnasium.Env):
    """One step: say which of two planes has the marked cell."""

    observation_space = spaces.Box(0, 1, (6, 7, 2), bool)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = tuple(self.np_random.integers((6, 7, 2)))
        grid = np.zeros((6, 7, 2), bool)
        grid[self.place] = True
        return grid, {}

    def step(self, action):
        reward = float(action == self.place[2])
        return self.reset()[0], reward, True, False, {}


class JaxDispatch(Episodes):
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(machine=spaces.Discrete(2), speed=spaces.Box(0, 10, ()))
    max_episode_steps = 4

    def begin(self, key):
        order = jax.random.uniform(key, (2,), minval=-1)
        return order, order

    def advance(self, key, order, action):
        reward = (action["machine"] == (order[0] > 0)) - abs(action["speed"] - 5) / 5
        return *self.begin(key), reward, False
