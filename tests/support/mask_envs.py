"""Tasks and wrappers that offer action masks in every documented place and form."""

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))
ACTIONS = [
    (spaces.Discrete(4, start=2), [4]),
    (spaces.MultiDiscrete([3, 4]), [3, 4]),
    (spaces.MultiDiscrete([2, 3]), [2, 3]),
    (spaces.MultiBinary(3), [2, 2, 2]),
    (spaces.Box(1, 4, (1,), np.int64), [4]),
]
PLACES = ["observation", "method", "action_mask", "legal_action_mask"]


class Plain(gymnasium.Env):
    observation_space = spaces.Dict(noise=UNIT)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"noise": np.float32([0])}, {}

    def step(self, action):
        self.time += 1
        return {"noise": np.float32([self.time / 6])}, 0.0, self.time == 6, False, {}


class Shield(gymnasium.Wrapper):
    """Allows one choice of each part, whatever an inner one allows. `checks` raises at another."""

    def __init__(self, env, sizes, place, form, checks):
        super().__init__(env)
        self.sizes, self.place, self.form, self.checks = sizes, place, form, checks
        self.rows = [np.ones(size, bool) for size in sizes]
        if place == "method":
            self.action_masks = self.formed
        if place == "observation":
            mask = self.formed()
            space = spaces.Tuple(map(spaces.MultiBinary, sizes))
            if form != "tuple":
                space = spaces.MultiBinary(mask.shape)
            self.observation_space = spaces.Dict(action_mask=space, noise=UNIT)

    def formed(self):
        rows = [row.astype("int8") for row in self.rows]
        if self.form == "tuple":
            return tuple(rows)
        if self.form == "rows":
            return np.array([np.pad(row, (0, max(self.sizes) - len(row))) for row in rows])
        return np.concatenate(rows)

    def offer(self, observation, info):
        self.rows = [np.arange(size) == self.np_random.integers(size) for size in self.sizes]
        if self.place == "observation":
            return observation | {"action_mask": self.formed()}, info
        if self.place == "method":
            return observation, info
        return observation, {self.place: self.formed()}

    def reset(self, **arguments):
        return self.offer(*self.env.reset(**arguments))

    def step(self, action):
        first = getattr(self.action_space, "start", getattr(self.action_space, "low", 0))
        for row, choice in zip(self.rows, np.ravel(action - first), strict=True):
            assert row[choice] or not self.checks, "an illegal action"
        observation, *result, info = self.env.step(action)
        observation, info = self.offer(observation, info)
        return observation, *result, info


def draw_task(seed):
    """Make a task inside one or two shields, and then some of Gymnasium's own wrappers."""
    random = np.random.default_rng(seed)
    action_space, sizes = ACTIONS[seed % len(ACTIONS)]
    env = Plain(action_space)
    for is_outermost in [False, True][random.integers(2) :]:
        form = random.choice(["joined", "rows", "tuple"])
        env = Shield(env, sizes, random.choice(PLACES), form, checks=is_outermost)
    if random.random() < 0.4:
        env = gymnasium.wrappers.FrameStackObservation(env, 2)
    if random.random() < 0.4:
        env = gymnasium.wrappers.FlattenObservation(env)
    if random.random() < 0.4:
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
    return env


gymnasium.register("Drawn-v0", draw_task)


class Blinding(gymnasium.Wrapper):
    """Offers a mask that allows nothing, and lets any action pass."""

    def __init__(self, env):
        super().__init__(Plain(env.action_space))

    def action_masks(self):
        return np.zeros(4, bool)


class Pairs(gymnasium.Env):
    """Its mask is of the combinations of two parts. `as_one` makes one Discrete action of them."""

    def __init__(self, sizes, as_one=False):
        self.mask = np.ones(sizes, "int8")
        self.mask[0, 0] = 0
        self.action_space = spaces.MultiDiscrete(sizes)
        if as_one:
            self.mask = self.mask.ravel()
            self.action_space = spaces.Discrete(self.mask.size)
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(self.mask.shape))

    def reset(self, *, seed=None, options=None):
        return {"action_mask": self.mask}, {}

    def step(self, action):
        assert self.mask[tuple(np.ravel(action))], "an illegal action"
        return {"action_mask": self.mask}, 0.0, True, False, {}


class Floors(gymnasium.Env):
    """Of the whole numbers from 0 to 3, only 3 is legal, and pays 1."""

    observation_space, action_space = UNIT, spaces.Box(0, 3, (1,), np.int64)

    def action_masks(self):
        return np.arange(4) == 3

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(action[0] == 3), True, False, {}


class Door(gymnasium.Env):
    """Action 1 pays 1 at even steps, and action 0 is for odd ones. An illegal one costs 100."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def action_masks(self):
        return np.arange(2) != self.time % 2

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        reward = float(action) if self.action_masks()[action] else -100.0
        self.time += 1
        return np.float32([self.time / 8]), reward, self.time == 8, False, {}
