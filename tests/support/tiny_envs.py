"""Environments whose right answers can be worked out by hand."""

import ctypes
import os
from functools import partial
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))


class Counter(gymnasium.Env):
    """The observation is the step's index, and each step pays 1."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), UNIT
    metadata = {"render_modes": ["rgb_array"], "render_fps": 200}  # noqa: RUF012

    def __init__(self, length=3, ending="truncated", fault=None, fault_at=40, render_mode=None):
        self.length, self.ending, self.render_mode = length, ending, render_mode
        self.fault, self.fault_at, self.lifetime = fault, fault_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time, self.lifetime = self.time + 1, self.lifetime + 1
        fault = self.fault if self.lifetime == self.fault_at else None
        if fault == "raise":
            raise RuntimeError("the wheels came off")
        if fault == "exit":
            os._exit(3)
        if fault == "hang":  # in C, where Python's signal handlers cannot run
            Path("hanging").touch()
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        done = self.time >= self.length
        info = {"is_success": True, "height": 7.0, "words": "not a number"} if done else {}
        reward = np.inf if fault == "infinity" else 1.0
        flags = done and self.ending == "terminated", done and self.ending == "truncated"
        return np.float32([self.time]), reward, *flags, info

    def render(self):
        return np.full((32, 48, 3), 60 * self.time % 256, np.uint8)


class Uneven(Counter):
    """Episodes last 1 step or 100, depending on the environment's place in the vector."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.length = 100 if seed % 2 else 1
        return super().reset(seed=seed)


SPACES = {
    "unit": UNIT,
    "lopsided": spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 5])),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 5], start=[0, 10]),
    "binary": spaces.MultiBinary(2),
    "text": spaces.Text(4),
    "image": spaces.Box(0, 255, (40, 40, 3), np.uint8),
    "nested": spaces.Dict(
        b=spaces.Tuple([spaces.Discrete(2), UNIT]), a=spaces.MultiDiscrete([2, 3])
    ),
    "ab": spaces.Dict([("a", UNIT), ("b", spaces.Box(2, 3, (1,)))]),
    "ba": spaces.Dict([("b", spaces.Box(2, 3, (1,))), ("a", UNIT)]),
}


class Spaces(gymnasium.Env):
    """Any spaces. It pays the sum of the action, and raises if that is out of bounds."""

    def __init__(self, observations="unit", actions="unit"):
        self.observation_space, self.action_space = SPACES[observations], SPACES[actions]

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.time == 4, {}


class Remembering(gymnasium.vector.SyncVectorEnv):
    """Counts its steps over all resumes, and reports the count as info."""

    def __init__(self, num_envs):
        super().__init__([Counter] * num_envs)
        self.count = np.zeros(1, "int64")

    def step(self, actions):
        *result, _ = super().step(actions)
        self.count += 1
        return *result, {"count": self.count.repeat(self.num_envs)}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Doomed(Counter):
    """Its process dies when the method named `dies_in` is called."""

    def __init__(self, dies_in=None):
        super().__init__()
        if dies_in:
            setattr(self, dies_in, lambda *arguments, **options: os._exit(3))

    def recall(self):
        return self.lifetime

    def restore(self):
        """There is nothing to it, unless it dies."""


class LosingAWorker(gymnasium.vector.AsyncVectorEnv):
    """Only the last worker dies, so the others have answered and are waiting."""

    def __init__(self, num_envs, dies_in, render_mode=None):
        super().__init__([Doomed] * (num_envs - 1) + [partial(Doomed, dies_in)], context="spawn")

    def state_dict(self):
        return {"lifetimes": self.call("recall")}

    def load_state_dict(self, state):
        self.call("restore")


def rescaled_pendulum(reward=1.0, unit=1.0, offset=0.0):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: reward * r)
    space = spaces.Box(-np.inf, np.inf, (3,))
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen * unit + offset, space)


gymnasium.register("RescaledPendulum-v0", rescaled_pendulum)
for env_class in (Counter, Uneven, Spaces):
    gymnasium.register(f"{env_class.__name__}-v0", env_class)
gymnasium.register("Remembering-v0", vector_entry_point=Remembering)
gymnasium.register("LosingAWorker-v0", vector_entry_point=LosingAWorker)


class JaxCounter:
    """Counter with gymnax's interface. With `blind`, the observation is always 0."""

    default_params = None

    def __init__(self, length=3, ending="truncated", blind=False, pay=1.0):
        self.length, self.ending, self.blind, self.pay = length, ending, blind, pay

    def observation_space(self, params):
        return spaces.Box(0, 1000, (1,))

    def action_space(self, params):
        return UNIT

    def reset(self, key, params):
        return jnp.zeros(1), jnp.zeros(1)

    def advance(self, key, state, action):
        """The next state, the reward, and whether the episode is over."""
        return state + 1, jnp.float32(self.pay), state[0] + 1 >= self.length

    def step(self, key, state, action, params):
        final, reward, done = self.advance(key, state, action)
        state, seen = jnp.where(done, 0, final), not self.blind
        flags = done & (self.ending == "terminated"), done & (self.ending == "truncated")
        return state * seen, state, reward, *flags, {"final_observation": final * seen}


class DiscreteJaxCounter(JaxCounter):
    def action_space(self, params):
        return spaces.Discrete(2)


class Lottery(JaxCounter):
    """One step, which pays a prize by chance, and otherwise nothing."""

    def __init__(self, chance=0.25, prize=10.0):
        super().__init__(ending="terminated")
        self.chance, self.prize = chance, float(prize)

    def advance(self, key, state, action):
        return state, self.prize * jax.random.bernoulli(key, self.chance), jnp.bool(True)


class Aim(Lottery):
    """One step, which costs the squared distance from 0.5. The less noise, the better."""

    def advance(self, key, state, action):
        return state, -((action[0] - 0.5) ** 2), jnp.bool(True)


class Arms(Lottery):
    """One step, in one of two states. All 8 arms pay `base`, and the state's own pays 1 more."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def action_space(self, params):
        return spaces.Discrete(8)

    def reset(self, key, params):
        state = jax.random.bernoulli(key, shape=(1,)).astype(float)
        return state, state

    def step(self, key, state, action, params):
        reward, ending = self.base + (action == 3 + state[0]), (jnp.bool(True), jnp.bool(False))
        return *self.reset(key, params), reward, *ending, {"final_observation": state}


class TwoRoads(Lottery):
    """Choose a road, and be paid a step later: 1 on the safe one, 8 or -4 on the risky one."""

    def observation_space(self, params):
        return spaces.Box(0, 1, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset(self, key, params):
        return jnp.zeros(2), jnp.zeros(2)

    def advance(self, key, state, action):
        gamble = jnp.where(jax.random.bernoulli(key), 8.0, -4.0)
        return jax.nn.one_hot(action, 2), state[0] + state[1] * gamble, state.any()
