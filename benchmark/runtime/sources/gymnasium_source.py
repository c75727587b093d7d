"""Gymnasium: a vector of environments in Python, called back from compiled code."""

from __future__ import annotations

import contextlib
import multiprocessing.resource_tracker
import os
import queue
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from ..errors import require
from ..faults import LOST_WORKER_ERRORS, OLD_GYM_CLAUSE, FaultFound
from ..files import Record
from ..flags import Flags
from ..process import STOP_REQUEST, end_processes, hiding_signals, surviving
from ..spaces import SpaceMap, parts
from ..steps import Magnitudes, RawStep, first_raw_step, info_keys, make_step
from ..user_code import import_name
from ..vocabulary import TimeStep
from .gymnasium_copy import (
    FAULT_KEY,
    REWARD_SPACE,
    TidyCopy,
    require_no_statistics,
    tidy_array,
    tidy_observation,
)
from .protocol import Source

FAR_FROM_ZERO = 1e4  # From here on, float32 blurs the small changes in a value.
SAME_STEP_KEYS = {"final_obs", "final_observation", "terminal_observation"}
NEXT_STEP_CLAUSE = (
    "its vector must reset in the step after an episode ends (AutoresetMode.NEXT_STEP)"
)


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_name(module)
    return gymnasium.spec(name)


def make_copies(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> Any:
    makers = [
        partial(TidyCopy, spec, flags, options, seed + index, os.getpid())
        for index in range(flags.num_envs)
    ]
    if not flags.async_envs:
        return gymnasium.vector.SyncVectorEnv(makers, copy=False)
    with hiding_signals():  # They are spawned, since a fork would copy the locks of JAX's threads.
        return gymnasium.vector.AsyncVectorEnv(makers, context="spawn", daemon=False)


def make_native_vector(spec: EnvSpec, flags: Flags, options: Record) -> Any:
    if "ale_py" in str(spec.vector_entry_point):  # Its vector would clip the game's score.
        options = {"reward_clipping": False} | options
    with hiding_signals():
        return gymnasium.make_vec(spec, flags.num_envs, **options)


class GymnasiumSource(Source):
    name = "gymnasium"
    steps_in_python = True
    takes_wrappers = True

    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        spec = find_spec(flags.env_id)
        needs_copies = flags.action_repeat > 1 or flags.async_envs or bool(flags.env_wrappers)
        self.is_native = spec.vector_entry_point is not None and not needs_copies
        multiprocessing.resource_tracker.ensure_running()  # It would unblock signals as it starts.
        if self.is_native:
            self.envs = make_native_vector(spec, flags, options)
            self.episode_limit = options.get("max_episode_steps", spec.max_episode_steps)
            self.keys = info_keys(flags)
            if not flags.resume:
                require_no_statistics(self.envs)
        else:
            self.envs = make_copies(spec, flags, seed, options)
            self.episode_limit = self.envs.call("episode_limit")[0]
            self.keys = {name: name for name in info_keys(flags)}  # Each copy has read its own.

        declared_mode = self.envs.metadata.get("autoreset_mode")
        mode = gymnasium.vector.AutoresetMode(declared_mode or "NextStep")
        require(mode.name == "NEXT_STEP", NEXT_STEP_CLAUSE)
        self.is_mode_unknown = declared_mode is None
        self.mapping = SpaceMap(
            self.envs.single_observation_space, self.envs.single_action_space, flags
        )
        self.num_envs = flags.num_envs
        self.frame_rate = self.envs.metadata.get("render_fps") or 30

        is_stock = str(spec.entry_point).startswith("gymnasium.") and "render_mode" not in options
        self.takes_any_thread = flags.async_envs or (is_stock and not flags.env_wrappers)
        self.is_serving = False
        self.actions: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[TimeStep] = queue.SimpleQueue()
        self.error: BaseException | None = None

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        module = env_id.rpartition(":")[0]
        if not module:
            return gymnasium.registry
        import_name(module)
        return [f"{module}:{name}" for name in gymnasium.registry]

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**10 if flags.async_envs else 2**14

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        spec = find_spec(env_id)
        makers = filter(None, [spec.entry_point, spec.vector_entry_point])
        return [
            maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
            for maker in makers
        ]

    def tidy_native(self, raw: RawStep) -> RawStep:
        """What each single copy does for itself."""
        batch = (self.num_envs,)
        return RawStep(
            observation=tidy_observation(self.mapping, raw.observation, batch),
            reward=tidy_array("reward", REWARD_SPACE, raw.reward, batch),
            terminated=np.asarray(raw.terminated),
            truncated=np.asarray(raw.truncated),
            info=raw.info,
        )

    def take(self, raw: RawStep) -> TimeStep:
        require(isinstance(raw.info, dict), "its vector must give one info, a dict of arrays")
        if FAULT_KEY in raw.info:
            raise FaultFound(*next(filter(None, raw.info[FAULT_KEY])))
        if self.is_native:
            raw = self.tidy_native(raw)
        step = make_step(self.mapping, raw, self.keys)
        Magnitudes.of(step).check(self.mapping.observation_space)
        return step

    def reset(self, seed: int) -> tuple[None, Any]:
        result = self.envs.reset(seed=seed)
        require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM_CLAUSE)
        observation, info = result
        faults = {FAULT_KEY: info[FAULT_KEY]} if FAULT_KEY in info else {}
        self.last = self.take(first_raw_step(observation, self.num_envs, faults))
        return None, tidy_observation(self.mapping, observation, (self.num_envs,))

    def step_vector(self, action: np.ndarray) -> TimeStep:
        observation, reward, terminated, truncated, info = self.envs.step(
            self.mapping.decode(action)
        )
        step = self.take(RawStep(observation, reward, terminated, truncated, info))
        if self.is_mode_unknown:  # A step that only resets pays nothing, and ends nothing.
            has_played = self.last.done & ((step.reward != 0) | step.done)
            require(not (has_played.any() or SAME_STEP_KEYS & info.keys()), NEXT_STEP_CLAUSE)
        return step

    def try_out(self, seed: int) -> None:
        """This also finds the values that are measured from an origin."""
        _, observation = self.reset(seed)
        for name, space, value in parts(self.mapping.observation_space, observation):
            values = value.reshape(self.num_envs, -1).astype(float)
            is_far = abs(values).min(axis=0) > FAR_FROM_ZERO
            if isinstance(space, spaces.Box) and is_far.any():
                self.mapping.flags.observation_origin[name] = (is_far * values[0]).tolist()
        if not hasattr(self.envs, "state_dict"):  # What a vector remembers must be of training.
            self.step_vector(np.zeros((self.num_envs, self.mapping.action_size), "int8"))

    def step_on_host(self, action: np.ndarray) -> TimeStep:
        """Compiled code cannot be left midway. After a fault or a signal, no step is valid."""
        is_stopping = self.is_serving and STOP_REQUEST.is_made
        if self.error is None and not is_stopping:
            try:
                self.last = self.step_vector(action)
                return self.last
            except BaseException as error:
                self.error = error
        return self.last._replace(valid=~self.last.valid)  # The last real one was valid.

    def ask_for_step(self, action: Array) -> TimeStep:
        """Called on one of XLA's threads."""
        if self.takes_any_thread or not self.is_serving:  # That saves two changes of thread.
            return self.step_on_host(np.asarray(action))
        self.actions.put(np.asarray(action))
        return self.answers.get()

    def call(self, compiled: Callable, *inputs: Any) -> Any:
        """Many simulators work only on the thread that made them, so a helper runs the program."""
        with ThreadPoolExecutor(1) as helper:
            self.is_serving = True
            future = helper.submit(lambda: jax.block_until_ready(compiled(*inputs)))
            future.add_done_callback(lambda _: self.actions.put(None))
            while (action := self.actions.get()) is not None:
                self.answers.put(self.step_on_host(action))
            self.is_serving = False
        return future.result()

    def step(self, simulator: None, action: Array, active: Array | None) -> tuple[None, TimeStep]:
        def fill(_context: Any, buffers: TimeStep, action: Array) -> None:
            values = jax.tree.leaves(self.ask_for_step(action))
            for buffer, value in zip(jax.tree.leaves(buffers), values, strict=True):
                np.asarray(buffer)[...] = value

        if jax.default_backend() == "cpu":  # It can lend its buffers. Copies outlast many steps.
            return None, buffer_callback(fill, self.last, has_side_effect=True)(action)
        return None, io_callback(self.ask_for_step, self.last, action)

    def raise_fault(self) -> None:
        if self.error:
            raise self.error

    def draw(self, simulator: None) -> Any:
        return self.envs.render()[0]

    def save_state(self) -> Any:
        return self.envs.state_dict() if hasattr(self.envs, "state_dict") else None

    def load_state(self, state: Any) -> None:
        self.envs.load_state_dict(state)

    def close(self) -> None:
        """After losing a worker, Gymnasium's own close would raise, or wait for ever."""
        vector = self.envs.unwrapped
        is_async = isinstance(vector, gymnasium.vector.AsyncVectorEnv)
        is_in_a_call = is_async and vector._state.name != "DEFAULT"
        if not is_in_a_call:
            with surviving("Closing the environment"), contextlib.suppress(*LOST_WORKER_ERRORS):
                self.envs.close()
        if is_async:
            end_processes(worker for worker in vector.processes if worker.is_alive())
        vector.closed = True  # or its finaliser would try again
