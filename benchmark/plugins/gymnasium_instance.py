"""One instance of a Gymnasium environment, made to give exactly what its spaces declare."""

from __future__ import annotations

import dataclasses
import math
import os
import random
import signal
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
import psutil
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..errors import UsageError, require, warn_on_error
from ..files import Record
from .actions import MASK_KEY, MASK_METHOD, is_legal, mask_key_in
from .env_errors import OLD_GYM_CLAUSE, describe_fault
from .flags import Flags
from .processes import end_processes
from .space_parts import parts
from .spaces import SpaceMap
from .steps import RawStep, info_keys, read_info

FAULT_KEY = "fault in an instance"  # of an info
REWARD_SPACE = spaces.Box(0, 1, (), np.float64)  # Only its shape and type count.
PLAIN_REWARDS = {float, int, np.float64, np.float32}  # which need no tidying


def seed_global_streams(seed: int) -> None:
    """Seed the global generators, on which some environments draw."""
    random.seed(seed)
    np.random.seed(seed)


def tidy_array(name: str, space: Any, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """Convert a value to the array that a space declares, if it has one reading as that."""
    shape = batch + space.shape
    array = np.array(value)
    is_numeric = array.dtype.kind in "biuf"
    has_shape = array.squeeze().shape == tuple(size for size in shape if size != 1)
    if is_numeric and has_shape:
        converted = array.astype(space.dtype)
        if space.dtype.kind == "f" or (converted == array).all():
            return converted.reshape(shape)
    raise UsageError(f"its {name} was {value!r:.80}. Give {space.dtype}, shape {shape}")


def tidy_observation(mapping: SpaceMap, observation: Any, batch: tuple[int, ...] = ()) -> Any:
    space = mapping.observation_space
    is_array = type(observation) is np.ndarray and space.shape is not None
    if is_array and observation.shape == batch + space.shape and observation.dtype == space.dtype:
        return observation
    leaves = [tidy_array(*part, batch) for part in parts(space, observation)]
    return jax.tree.unflatten(jax.tree.structure(mapping.blank), leaves)


def require_no_statistics(env: Any) -> None:
    """A wrapper's running statistics are saved nowhere, and would start anew in each evaluation."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        require(
            not {"obs_rms", "return_rms"} & vars(env).keys(),
            f"its wrapper {type(env).__name__} keeps running statistics, which a run can neither "
            "save nor hand to its evaluation. Leave it out: the learner normalises by itself",
        )
        env = env.env


class MaskInInfo(gymnasium.Wrapper):
    """Keeps a Dict's mask in sight, whatever later wrappers make of the observation."""

    def __init__(self, env: gymnasium.Env, key: str) -> None:
        super().__init__(env)
        self.key = key

    def reset(self, **arguments: Any) -> tuple[Any, Record]:
        observation, info = self.env.reset(**arguments)
        return observation, info | {MASK_KEY: observation[self.key]}

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return observation, *rest, info | {MASK_KEY: observation[self.key]}


class TidyInstance(gymnasium.Wrapper):
    """Gives only what its space declares and the info to log, and hands on a fault as data."""

    def __init__(
        self,
        spec: EnvSpec,
        wrappers: list[Callable],
        flags: Flags,
        options: Record,
        seed: int,
        parent: int,
    ) -> None:
        self.is_worker = os.getpid() != parent
        if self.is_worker:  # SIGTERM is for the run, and for this instance's own children.
            seed_global_streams(seed)
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        unchecked = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
        env = gymnasium.make(unchecked, **options)
        self.episode_limit = env.spec and env.spec.max_episode_steps
        key = mask_key_in(getattr(env.observation_space, "spaces", ()))
        if wrappers and key and flags.action_masks:
            env = MaskInInfo(env, key)
        for wrapper in wrappers:
            env = wrapper(env)
            self.episode_limit = env.spec and env.spec.max_episode_steps
        super().__init__(env)
        if not flags.resume:  # A run that began with such a wrapper may go on as it was.
            require_no_statistics(env)
        self.mapping = SpaceMap(env.observation_space, env.action_space, flags)
        self.repeats = flags.action_repeat
        self.keys = info_keys(flags)
        self.mask_source: str | None = None  # once it has given one

    def read_mask(self, observation: Any, info: Record) -> Record:
        """Make an info that holds the encoded mask, or an empty one."""
        mapping = self.mapping
        if not mapping.may_have_mask:
            return {}
        if mapping.mask_key:
            mask = observation[mapping.mask_key]
        elif self.env.has_wrapper_attr(MASK_METHOD):
            self.mask_source = f"{MASK_METHOD}()"
            mask = self.env.get_wrapper_attr(MASK_METHOD)()
        elif (key := mask_key_in(info)) and info[key] is not None:
            self.mask_source = f"info[{key!r}]"
            mask = info[key]
        else:
            return {}
        return {MASK_KEY: mapping.encode_mask(mask).astype("float32")}

    def reset(self, **arguments: Any) -> tuple[Any, Record]:
        try:
            result = self.env.reset(**arguments)
            require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM_CLAUSE)
            observation, info = result
            return tidy_observation(self.mapping, observation), self.read_mask(observation, info)
        except BaseException as error:
            return self.mapping.blank, {FAULT_KEY: tuple(describe_fault(error))}

    def note_info(self, info: Record, numbers: Record) -> None:
        """Add one step's values to those of the same action so far."""
        for name, key in self.keys.items():
            value = float(read_info(info, key))
            if not math.isnan(value):
                is_sum = name != key
                numbers[name] = value + (numbers.get(name, 0) if is_sum else 0)

    def repeat_action(self, action: Any) -> RawStep:
        """Repeat an action until the episode ends, or the action is no longer legal."""
        total = 0.0
        numbers: Record = {}
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(action.copy())
            if type(reward) not in PLAIN_REWARDS:
                reward = tidy_array("reward", REWARD_SPACE, reward)
            total += float(reward)
            if info:
                self.note_info(info, numbers)
            if terminated or truncated:
                masks = {}
                break
            masks = self.read_mask(observation, info)
            is_repeated = masks and self.repeats > 1
            if is_repeated and not is_legal(self.mapping.indices_of(action), masks[MASK_KEY]):
                break
        return RawStep(
            observation=tidy_observation(self.mapping, observation),
            reward=total,
            terminated=bool(terminated),
            truncated=bool(truncated),
            info=numbers | masks,
        )

    def step(self, action: Any) -> RawStep:
        try:
            return self.repeat_action(action)
        except BaseException as error:
            fault = {FAULT_KEY: tuple(describe_fault(error))}
            return RawStep(self.mapping.blank, 0.0, terminated=False, truncated=False, info=fault)

    def close(self) -> None:
        with warn_on_error("Closing the environment"):
            self.env.close()
        if self.is_worker:
            end_processes(psutil.Process().children())
