"""Environments as people write them, each with one habit that has tripped a library up."""

import multiprocessing
import os
import random
import sqlite3
import sys
import time
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jitrl.envs.episodes import Episodes
from tiny_envs import UNIT, JaxCounter


class Tidy(gymnasium.Env):
    """Five steps. It sees the step's index, and pays the action."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), UNIT

    def __init__(self):
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episodes = 0, self.episodes + 1
        return self.observe(), {}

    def observe(self):
        return np.float32([self.time])

    def pay(self, action):
        return float(np.sum(action))

    def tell(self):
        return {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.pay(action), self.time == 5, False, self.tell()


def register(name, **members):
    members = type(name, (Tidy,), members)
    gymnasium.register(f"{name}-v0", lambda: members())


def scale_in_place(self, action):
    action *= 10
    return float(action[0]) / 10


def reuse_one_array(self):
    self.array = getattr(self, "array", np.zeros(1, "f"))
    self.array[0] = self.time
    return self.array


register("Tidy")
register("BareFloat", observe=lambda self: float(self.time))
register("PlainList", observe=lambda self: [self.time])
register("Column", observe=lambda self: np.array([[self.time]]))
register("OneArray", observe=reuse_one_array)
register("RewardArray", pay=lambda self, action: action.copy())
register("InPlace", pay=scale_in_place)
register("RaggedInfo", tell=lambda self: {"path": np.zeros(self.time), "who": object()})
register("Widest", observation_space=spaces.Box(-sys.float_info.max, sys.float_info.max, (1,), "d"))
register("Masked", tell=lambda self: {"action_mask": np.ones(3)})
register("Unseeded", pay=lambda self, action: np.random.rand() + random.random())
register("TwoRewards", pay=lambda self, action: np.zeros(2))
register("NoReward", pay=lambda self, action: None)
register("Misshapen", observe=lambda self: np.zeros(3))
register("OldReset", reset=lambda self: np.zeros(1))
register("OldStep", step=lambda self, action: (np.zeros(1), 0.0, False, {}))
register("Worded", observation_space=spaces.Dict(ok=UNIT, mission=spaces.Text(9)))
register(
    "Straying",
    observation_space=spaces.Discrete(6),
    observe=lambda self: 77 if self.episodes > 4 and self.time == 3 else self.time,
)
register("Quitting", pay=lambda self, action: sys.exit("no fuel") if self.episodes > 4 else 0.0)


def report(self):
    info = {"cost": 0.75 if self.time == 5 else 0, "parts": {"fuel": 2, "wear": np.zeros(3)}}
    return info | ({"is_success": True} if self.episodes % 4 == 0 and self.time == 5 else {})


register("Reporting", tell=report)


class Signal(gymnasium.Env):
    """One step: see one of two values, and be paid for saying which."""

    action_space = spaces.Discrete(2)

    def __init__(self, values, dtype):
        self.values = np.array(values, dtype)
        self.observation_space = spaces.Box(*self.values, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers(2)
        return self.values[[self.shown]], {}

    def step(self, action):
        return self.values[[self.shown]], float(action == self.shown), True, False, {}


ACTIONS = {
    "from_five": (spaces.Box(5, np.inf, (1,)), [6]),
    "whole": (spaces.Box(-3, 3, (2,), np.int64), [2, -3]),
    "binary": (spaces.MultiBinary(3), [1, 0, 1]),
}


class Aiming(Tidy):
    """It pays minus the distance of the action from a mark."""

    def __init__(self, kind):
        super().__init__()
        self.action_space, self.mark = ACTIONS[kind]

    def pay(self, action):
        assert self.action_space.contains(action), action
        return -float(abs(action - self.mark).sum())


class Corridor(gymnasium.Env):
    """Three cells that look alike, with the controls swapped in the middle one."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell = max(self.cell + (1 if (action == 1) != (self.cell == 1) else -1), 0)
        return 0, -1.0, self.cell == 3, False, {}


class Fussy(Tidy):
    """It is tied to its thread, takes one client, and changes the working folder."""

    def __init__(self):
        super().__init__()
        self.database, self.lock = sqlite3.connect(":memory:"), Path("client").absolute()
        self.lock.touch(exist_ok=False)

    def observe(self):
        os.chdir(os.path.dirname(__file__))
        return self.database.execute("select ?", [self.time]).fetchone()[0]

    def close(self):
        self.lock.unlink()


class Parent(Tidy):
    def reset(self, **arguments):
        if not self.episodes:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            Path(f"child_{child.pid}").touch()
        return super().reset(**arguments)


class Secret(gymnasium.Env):
    """One step, which pays for the sign of `hidden`. `shown` agrees with it four times in five."""

    observation_space = spaces.Dict(hidden=spaces.Box(-1, 1, (2,)), shown=UNIT)
    action_space = UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        hint = self.sign * self.np_random.choice([-1, 1], p=[0.2, 0.8])
        self.seen = {"hidden": np.full(2, self.sign, "f"), "shown": np.full(1, hint, "f")}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action[0] * self.sign), True, False, {}


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class PlusOne(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1


for env_class in (Signal, Aiming, Fussy, Parent, Secret):
    gymnasium.register(f"{env_class.__name__}-v0", env_class)
gymnasium.register("Corridor-v0", Corridor, max_episode_steps=200)


class NeverResets(JaxCounter):
    def step(self, key, state, action, params):
        return state + 1, state + 1, 1.0, state[0] >= 2, False, {"final_observation": state + 1}


class FiveValues(JaxCounter):
    def step(self, *inputs):
        *result, _, info = super().step(*inputs)
        return *result, info


class NoFinal(JaxCounter):
    def step(self, *inputs):
        return *super().step(*inputs)[:5], {}


class Growing(JaxCounter):
    def reset(self, key, params):
        return jnp.zeros(1), jnp.zeros(1, int)

    def advance(self, key, state, action):
        return state + 0.5, 1.0, state[0] > 2


class Branching(JaxCounter):
    def advance(self, key, state, action):
        return state + 1, 1.0 if action[0] > 0 else 0.0, state[0] > 2


class JaxRewardArray(JaxCounter):
    def advance(self, key, state, action):
        return state + 1, jnp.ones(1), state[0] + 1 >= self.length


class Unlucky(Episodes):
    """It pays the action. A copy is cursed with probability `odds`, and pays NaN."""

    observation_space, action_space, max_episode_steps = spaces.Box(0, 9, (1,)), UNIT, 4

    def __init__(self, odds=0.0):
        self.odds = odds

    def randomise(self, key):
        return jax.random.bernoulli(key, self.odds)

    def begin(self, key, is_cursed):
        return jnp.zeros(1), (jnp.zeros(1), jnp.zeros((0, 3)))  # MuJoCo too has empty arrays.

    def advance(self, key, state, action, is_cursed):
        time, empty = state[0] + 1, state[1]
        return time, (time, empty), jnp.where(is_cursed, jnp.nan, action[0]), False


class Steady(gymnasium.Env):
    """One step, which pays for repeating a cue. Two other inputs never vary, but by `drift`."""

    observation_space = spaces.Box(-99, 99, (3,))

    def __init__(self, drift=0.0, reach=1.0):
        self.drift, self.action_space = drift, spaces.Box(-reach, reach, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.choice([-0.5, 0.5]), 24 + self.drift, self.drift])
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(float(action[0] - self.seen[0])), True, False, {}


class Noting(Tidy):
    """It keeps the arguments that it was last made with."""

    def __init__(self, **arguments):
        super().__init__()
        Noting.arguments = arguments


class Vector(gymnasium.vector.VectorEnv):
    """Single copies behind a vector that tidies nothing, and declares no mode."""

    def __init__(self, num_envs, kind, same_step=False):
        self.copies = [gymnasium.make(kind, disable_env_checker=True) for _ in range(num_envs)]
        self.num_envs, self.same_step = num_envs, same_step
        self.single_observation_space = self.copies[0].observation_space
        self.single_action_space = self.copies[0].action_space

    def reset(self, *, seed=None, options=None):
        self.ended = [False] * self.num_envs
        return [copy.reset(seed=seed + n)[0] for n, copy in enumerate(self.copies)], {}

    def step_copy(self, index, action):
        if self.ended[index]:
            self.ended[index] = False
            return self.copies[index].reset()[0], self.no_reward, False, False
        observation, reward, terminated, truncated, _ = self.copies[index].step(action)
        self.no_reward = 0 * reward
        if terminated and self.same_step:
            observation = self.copies[index].reset()[0]
        self.ended[index] = terminated and not self.same_step
        return observation, reward, terminated, truncated

    def step(self, actions):
        return *map(list, zip(*map(self.step_copy, range(self.num_envs), actions), strict=True)), {}


register("Exploding", observe=lambda self: np.float32([np.nan if self.time == 5 else self.time]))
gymnasium.register("Vector-v0", vector_entry_point=Vector)
for env_class in (Steady, Noting):
    gymnasium.register(f"{env_class.__name__}-v0", env_class)


class JaxTidy(Episodes):
    """Tidy in JAX. Its observation is NaN at the step `nan_at`, and its state has a typed key."""

    observation_space, action_space = Tidy.observation_space, UNIT

    def __init__(self, nan_at=None, length=5, pay=None):
        self.nan_at, self.length, self.pay = nan_at or -1, length, pay
        self.max_episode_steps = None

    def begin(self, key):
        return jnp.zeros(1), (jnp.zeros(1), jax.random.key(0))

    def advance(self, key, state, action):
        time = state[0] + 1
        seen = jnp.where(time == self.nan_at, jnp.nan, time)
        return (
            seen,
            (time, jax.random.fold_in(state[1], 1)),
            self.pay or action,
            time[0] == self.length,
        )
