"""Small environments with masks, cameras and goals. Each raises at an action that it forbids."""

import time
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jitrl.envs.episodes import Episodes

CAMERA = spaces.Box(0, 255, (36, 36, 1), np.uint8)
UNIT = spaces.Box(-1, 1, (1,))


class Gate(gymnasium.Env):
    """Two choices of each part of the action are legal, and others at the next step.

    `where` is "observation", "method", or a key of the info.
    """

    def __init__(self, where="action_mask", parts=(5,), fault=None):
        self.where, self.parts, self.fault = where, parts, fault
        self.action_space = spaces.MultiDiscrete(parts) if parts[1:] else spaces.Discrete(*parts)
        self.observation_space = UNIT
        if where == "observation":
            mask = spaces.MultiBinary(sum(parts))
            self.observation_space = spaces.Dict(action_mask=mask, noise=UNIT)
        if where == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        self.legal = [self.np_random.permutation(size) < 2 for size in self.parts]
        self.mask = np.concatenate(self.legal).astype("int8")
        if self.time == 5 or (self.fault == "empty" and self.time == 2):
            self.mask[:] = 0
        if self.fault == "shape":
            self.mask = self.mask[1:]
        noise = self.np_random.uniform(-1, 1, 1).astype("float32")
        if self.where == "observation":
            return {"action_mask": self.mask, "noise": noise}, {}
        return noise, {} if self.where == "method" else {self.where: self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        for legal, choice in zip(self.legal, np.ravel(action), strict=True):
            assert legal[choice], "an illegal action"
        self.time += 1
        observation, info = self.show()
        return observation, float(np.sum(action)), self.time == 5, False, info


class Board(NamedTuple):
    legal_action_mask: jax.Array


class JaxGate(Episodes):
    """A legal action pays 1. The mask is in the state, as pgx has it."""

    observation_space, action_space, max_episode_steps = UNIT, spaces.Discrete(5), 4

    def begin(self, key):
        return jnp.zeros(1), Board(jnp.arange(5) == jax.random.randint(key, (), 0, 5))

    def advance(self, key, state, action):
        return *self.begin(key), state.legal_action_mask[action].astype(float), False


class Studio(gymnasium.Env):
    """A camera, joints and a secret, which are all noise. It pays the action."""

    observation_space = spaces.Dict(camera=CAMERA, joints=spaces.Box(-1, 1, (2,)), secret=UNIT)
    action_space = UNIT

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space = spaces.Dict(dict(Studio.observation_space.items()))
            self.random = np.random.default_rng(seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        joints, secret = np.split(self.random.uniform(-1, 1, 3).astype("float32"), [2])
        camera = self.random.integers(256, size=CAMERA.shape, dtype="uint8")
        return {"camera": camera, "joints": joints, "secret": secret}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action[0]), False, self.time == 4, {}


class Line(gymnasium.Env):
    """Walk along a line to a goal. With `ends`, to reach it ends the episode."""

    observation_space = spaces.Dict(achieved_goal=UNIT, desired_goal=UNIT, observation=UNIT)
    action_space = UNIT

    def __init__(self, ends=False, tip=0.0):
        self.ends, self.tip = ends, tip

    def compute_reward(self, achieved, goal, info):
        return -1.0 * (abs(achieved - goal)[..., 0] > 0.2)

    def observe(self):
        place, goal = np.float32([[self.place], [self.goal]])
        return {"achieved_goal": place, "desired_goal": goal, "observation": place}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.time = 0.0, self.np_random.uniform(-0.6, 0.6), 0
        return self.observe(), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.3 * action[0], -1, 1)
        self.time += 1
        seen = self.observe()
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        return seen, reward + self.tip, self.ends and reward == 0, self.time == 6, {}


class JaxCue(Episodes):
    """A cue is shown once. To name it five steps later pays 1."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def begin(self, key):
        cue = jax.random.bernoulli(key)
        return jnp.where(cue, 1.0, -1.0)[None], (cue, 0)

    def advance(self, key, state, action):
        cue, time = state
        is_asked = time == 5
        return jnp.zeros(1), (cue, time + 1), 1.0 * (is_asked & (action == cue)), is_asked


class JaxNoise(Episodes):
    """Random observations. An episode terminates at random, or meets its time limit."""

    observation_space = spaces.Dict(seen=UNIT, secret=UNIT)
    action_space, max_episode_steps = UNIT, 5

    def begin(self, key):
        seen, secret = jax.random.uniform(key, (2, 1), minval=-1)
        return {"seen": seen, "secret": secret}, seen

    def advance(self, key, state, action):
        observation, seen = self.begin(key)
        return observation, seen, (state * action)[0], seen[0] > 0.8


class JaxTally(Episodes):
    """Its state starts as a Python number, as those of Playground's robots do."""

    observation_space, action_space, max_episode_steps = UNIT, UNIT, 50

    def begin(self, key):
        return jnp.zeros(1), 0.0

    def advance(self, key, total, action):
        return action, total + action[0], total, False


class DenseLine(Line):
    """The reward falls with the distance from 1 + `shift`, and no step matches a goal exactly."""

    def __init__(self, shift=0.0):
        super().__init__()
        self.shift = shift

    def compute_reward(self, achieved, goal, info):
        return np.exp(-3 * abs(achieved - goal)[..., 0]) + self.shift


class JaxWide(Episodes):
    """The best action is the first of many numbers, which a matrix product picks out."""

    action_space, max_episode_steps = UNIT, 10

    def __init__(self, size=4):
        self.observation_space = spaces.Box(-1, 1, (size,))
        self.first = np.eye(size, 1, dtype="float32")

    def begin(self, key):
        seen = jax.random.uniform(key, self.observation_space.shape, minval=-1)
        return seen, seen

    def advance(self, key, state, action):
        return *self.begin(key), -((state @ self.first - action)[0] ** 2), False


class JaxCamera(Episodes):
    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (48, 48, 3), np.uint8), joints=UNIT)
    action_space, max_episode_steps = UNIT, 10

    def begin(self, key):
        return {"camera": jax.random.bits(key, (48, 48, 3), "uint8"), "joints": jnp.zeros(1)}, 0

    def advance(self, key, state, action):
        return *self.begin(key), action[0], False


class Maps(gymnasium.Env):
    """Only cameras: a map of 0 and `top`, and a picture with its channels first."""

    observation_space = spaces.Dict(
        map=spaces.Box(0, 1, (36, 40), np.uint8), view=spaces.Box(0, 255, (3, 40, 36), np.uint8)
    )
    action_space = UNIT

    def __init__(self, top=1):
        self.top = top

    def observe(self):
        cells = self.top * np.eye(36, 40, self.time, "uint8")
        return {"map": cells, "view": np.full((3, 40, 36), 50 * self.time, "uint8")}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(action[0]), self.time == 3, False, {}


class Costly(gymnasium.Env):
    """Only its second and third of five steps have a cost, which is their number."""

    observation_space = action_space = UNIT

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {"cost": 9}

    def step(self, action):
        self.time += 1
        info = {"cost": self.time} if self.time in (2, 3) else {}
        return np.float32([0]), 0.0, self.time == 5, False, info


class JaxCostly(Episodes):
    observation_space = action_space = UNIT

    def begin(self, key):
        return jnp.zeros(1), 0

    def advance(self, key, time, action):
        time += 1
        return action, time, 0.0, time == 5, {"cost": time * ((time == 2) | (time == 3))}


class Echo(gymnasium.Env):
    """It never ends, and keeps the arguments that it was last made with."""

    observation_space = action_space = UNIT
    given = None

    def __init__(self, **arguments):
        Echo.given = self.arguments = arguments

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        time.sleep(self.arguments.get("delay", 0))
        return np.float32([0]), 1.0, False, False, {}
