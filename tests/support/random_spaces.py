"""Spaces drawn at random, and an environment that has them."""

import gymnasium
import numpy as np
from gymnasium import spaces


def random_box(random):
    dtype = np.dtype(random.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u1"]))
    shape = tuple(random.integers(1, 4, random.integers(3)))
    if dtype.kind != "f":
        low = random.integers(0 if dtype.kind == "u" else -100, 20, shape)
        return spaces.Box(low, low + random.integers(0, 90, shape), shape, dtype)
    low = random.normal(size=shape) * 10.0 ** random.integers(-2, 3, shape)
    high = low + random.exponential(size=shape)
    largest = random.choice([np.inf, np.finfo(dtype).max])
    low, high = (
        np.where(random.random(shape) < 0.2, -largest, low),
        np.where(random.random(shape) < 0.2, largest, high),
    )
    return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype)


def random_space(random, depth=0):
    kind, shape = random.integers(7 if depth else 5), tuple(random.integers(1, 4, 2))
    if kind == 2:
        return spaces.Discrete(random.integers(1, 9), start=random.integers(-5, 5))
    if kind == 3:
        return spaces.MultiDiscrete(
            random.integers(1, 6, shape), start=random.integers(-5, 5, shape)
        )
    if kind == 4:
        return spaces.MultiBinary(shape)
    if kind < 2:
        return random_box(random)
    members = [random_space(random, depth - 1) for _ in range(3)]
    return (
        spaces.Tuple(members) if kind == 5 else spaces.Dict(dict(zip("abc", members, strict=True)))
    )


def modest_sample(space, random):
    """Gymnasium cannot draw between the largest floats."""
    if isinstance(space, spaces.Dict):
        return {key: modest_sample(part, random) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(modest_sample(part, random) for part in space)
    if isinstance(space, spaces.Box):
        values = (50 * random.normal(size=space.shape)).clip(space.low, space.high)
        return np.asarray(values).astype(space.dtype)
    space.seed(int(random.integers(1000)))
    return space.sample()


class AnySpaces(gymnasium.Env):
    """Its reward is a fixed mixture of the action. Choice 0 is a Dict with the keys 0 to 11."""

    def __init__(self, choice):
        random = np.random.default_rng(choice)
        self.observation_space = spaces.Tuple([random_space(random, depth=1) for _ in range(2)])
        self.action_space = random_space(random)
        if choice == 0:
            self.observation_space = spaces.Dict(
                {key: spaces.Box(-99, 99, (1,)) for key in range(12)}
            )
            self.action_space = spaces.Box(-2, 3, (2,))
        self.mixture = random.normal(size=self.action_space.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return modest_sample(self.observation_space, self.np_random), {}

    def step(self, action):
        self.time += 1
        seen = modest_sample(self.observation_space, self.np_random)
        return seen, float(np.sum(self.time * self.mixture * action)), self.time == 9, False, {}


gymnasium.register("AnySpaces-v0", AnySpaces)
