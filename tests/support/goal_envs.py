"""Goal tasks in the shapes that real ones take."""

from typing import ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jitrl.envs.episodes import Episodes

PLANE = spaces.Box(-1, 1, (2,))
GOALS = spaces.Dict(achieved_goal=PLANE, desired_goal=PLANE, observation=PLANE)
NEAR = 0.12


class Point(gymnasium.Env):
    """A point moves to a goal. `reads` says how its reward takes a penalty from the info."""

    observation_space, action_space = GOALS, PLANE

    def __init__(self, reward="sparse", shift=-1.0, bonus=0.0, ends=False, **options):
        self.reward, self.shift, self.bonus, self.ends = reward, shift, bonus, ends
        self.reads, self.knock_at, self.age = options.get("reads"), options.get("knock_at"), 0
        if options.get("tells_endings"):
            self.compute_terminated = self.has_ended

    def has_ended(self, achieved, goal, info):
        return self.ends & (np.linalg.norm(achieved - goal, axis=-1) < NEAR)

    def compute_reward(self, achieved, goal, info):
        distance = np.linalg.norm(achieved - goal, axis=-1)
        reward = np.exp(-3 * distance) if self.reward == "dense" else 1.0 * (distance < NEAR)
        if self.reads:
            reward -= info["knock"] if self.reads == "index" else info.get("knock", 0)
        return reward + self.shift + self.bonus * (distance < NEAR)

    def observe(self):
        return dict(achieved_goal=self.place, desired_goal=self.goal, observation=self.place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 2)).astype("float32")
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.2 * action, -1, 1)
        self.time += 1
        self.age += 1
        info = {"knock": 0, "is_success": np.linalg.norm(self.place - self.goal) < NEAR}
        reward = Point.compute_reward(self, self.place, self.goal, info)
        reward -= self.age == self.knock_at
        return self.observe(), reward, self.ends and info["is_success"], self.time == 20, info


class Maze(Point):
    """Notes which instances are stepped, and which are asked about other goals."""

    stepped: ClassVar[set] = set()
    judged: ClassVar[set] = set()

    def compute_terminated(self, achieved, goal, info):
        self.judged.add(self)
        return self.has_ended(achieved, goal, info)

    def step(self, action):
        self.stepped.add(self)
        return super().step(action)


class Pictures(Point):
    PICTURE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    observation_space = spaces.Dict(achieved_goal=PICTURE, desired_goal=PICTURE, observation=PLANE)

    def observe(self):
        dark = self.PICTURE.low
        return dict(achieved_goal=dark, desired_goal=dark, observation=self.place)


class JaxPoint(Episodes):
    observation_space, action_space, max_episode_steps = GOALS, PLANE, 20

    def compute_reward(self, achieved, goal):
        return -1.0 * (jnp.linalg.norm(achieved - goal) > NEAR)

    def observe(self, place, goal):
        return dict(achieved_goal=place, desired_goal=goal, observation=place), (place, goal)

    def begin(self, key):
        return self.observe(*jax.random.uniform(key, (2, 2), minval=-0.8, maxval=0.8))

    def advance(self, key, state, action):
        place, goal = state
        place = jnp.clip(place + 0.2 * action, -1, 1)
        return *self.observe(place, goal), self.compute_reward(place, goal), False
