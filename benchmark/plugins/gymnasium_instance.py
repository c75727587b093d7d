"""One instance of a Gymnasium environment, made to give exactly what its spaces declare."""

from __future__ import annotations

import copy
import dataclasses
import os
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
from .actions import MASK_KEY, is_legal, random_actions
from .env_errors import FAULT_KEY, OLD_GYM_CLAUSE, describe_fault
from .flags import Flags
from .independence import reseed_generators, seed_global_streams
from .masks import MaskFinder, layers_of
from .processes import end_processes
from .space_parts import parts
from .spaces import SpaceMap
from .steps import MISSING, RawStep, info_keys, read_info

REWARD_SPACE = spaces.Box(0, 1, (), np.float64)  # Only its shape and type count.
PLAIN_REWARDS = {float, int, np.float64, np.float32}  # which need no tidying
TWO_MASKS_CLAUSE = (
    "a wrapper changes its action mask in {} but not in {}, which a loaded policy would read. "
    "Change it in both"
)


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


def become_worker(seed: int) -> None:
    """Set up an instance's own process. SIGTERM is for the run, and for the instance's children."""
    seed_global_streams(seed)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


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
        if self.is_worker:
            become_worker(seed)
        unchecked = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
        env = gymnasium.make(unchecked, **options)
        self.episode_limit = env.spec and env.spec.max_episode_steps
        for wrapper in wrappers:
            env = wrapper(env)
            self.episode_limit = env.spec and env.spec.max_episode_steps
        if wrappers or not str(spec.entry_point).startswith("gymnasium."):  # Its own have no other.
            reseed_generators(env, seed)
        super().__init__(env)
        if not flags.resume:  # A run that began with such a wrapper may go on as it was.
            require_no_statistics(env)
        self.mapping = SpaceMap(env.observation_space, env.action_space, flags)
        self.repeats = flags.action_repeat
        self.keys = info_keys(flags)
        self.mask_finder = MaskFinder(env) if self.mapping.may_have_mask else None
        self.mask_source: str | None = None  # once it has given one
        stacks = gymnasium.wrappers.FrameStackObservation
        self.has_frames = any(isinstance(layer, stacks) for layer in layers_of(env))

    def read_mask(self, observation: Any, info: Record) -> Record:
        """Make an info that holds the mask, with its parts joined, or an empty one."""
        found = self.mask_finder and self.mask_finder.find(observation, info)
        if not found:
            return {}
        if not self.mask_source:
            is_gone = found.source.startswith("observation") and not self.mapping.mask_key
            self.mask_source = f"an inner {found.source}" if is_gone else found.source
            self.mapping = self.mapping.with_mask(self.mask_source)
        mapping = self.mapping
        if mapping.mask_key and found.source == self.mask_source and self.has_frames:
            mask = mapping.mask_in(observation)
        else:
            mask = mapping.encode_mask(found.value)
        if mapping.mask_key and found.source != self.mask_source:
            is_same = np.array_equal(mask, mapping.mask_in(observation))
            require(is_same, TWO_MASKS_CLAUSE.format(found.source, self.mask_source))
        return {MASK_KEY: mask[mapping.possible].astype("float32")}

    def random_action(self, random: np.random.Generator, mask: np.ndarray | None) -> Any:
        """Draw an action that a mask from `read_mask` allows."""
        mapping = self.mapping
        legal = None if mask is None else mapping.encode_mask(mask[None], (1,))
        noise = random.random((1, mapping.action_size))
        actions = mapping.decode(random_actions(mapping, noise, legal))
        return jax.tree.map(lambda batch: batch[0], actions)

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
            if value != MISSING:
                is_sum = name != key
                numbers[name] = value + (numbers.get(name, 0) if is_sum else 0)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        return is_legal(self.mapping.encode_actions(action, 1)[0], self.mapping.encode_mask(mask))

    def repeat_action(self, action: Any) -> RawStep:
        """Repeat an action until the episode ends, or the action is no longer legal."""
        total = 0.0
        numbers: Record = {}
        for _ in range(self.repeats):
            own_action = copy.deepcopy(action) if self.mapping.members else action.copy()
            observation, reward, terminated, truncated, info = self.env.step(own_action)
            if type(reward) not in PLAIN_REWARDS:
                reward = tidy_array("reward", REWARD_SPACE, reward)
            total += float(reward)
            if info:
                self.note_info(info, numbers)
            if terminated or truncated:
                masks = {}
                break
            masks = self.read_mask(observation, info)
            if masks and self.repeats > 1 and not self.allows(action, masks[MASK_KEY]):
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
