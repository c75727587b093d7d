"""What the backends share whose environments run in Python, called back from compiled code."""

from __future__ import annotations

import contextlib
import multiprocessing.resource_tracker
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from ..errors import require, warn_on_error
from .env_errors import FAULT_KEY, LOST_WORKER_ERRORS, FaultFound
from .flags import Flags
from .processes import end_processes, hiding_signals
from .source import Source
from .steps import Step


def make_vector(makers: list[Callable], flags: Flags) -> Any:
    if not flags.async_envs:
        return gymnasium.vector.SyncVectorEnv(makers, copy=False)
    with hiding_signals():  # They are spawned, since a fork would copy the locks of JAX's threads.
        return gymnasium.vector.AsyncVectorEnv(makers, context="spawn", daemon=False)


def raise_fault_in(info: Any) -> None:
    require(isinstance(info, dict), "its vector must give one info, a dict of arrays")
    if FAULT_KEY in info:
        raise FaultFound(*next(filter(None, info[FAULT_KEY])))


class PythonSource(Source):
    """Serves compiled code with the steps of `envs`, which is one of Gymnasium's vectors."""

    steps_in_python = True
    last: Step  # the newest step, from the first reset on
    successor: PythonSource | None = None  # which serves this one's programs once it is closed

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None:
        self.stop = algorithm.STOP
        self.seed = seed
        self.takes_any_thread = flags.async_envs
        self.is_serving = False
        self.actions: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Step] = queue.SimpleQueue()
        self.error: BaseException | None = None
        multiprocessing.resource_tracker.ensure_running()  # It would unblock signals as it starts.

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**10 if flags.async_envs else 2**14

    def step_vector(self, action: np.ndarray) -> Step:
        """Step every environment with the networks' actions."""
        raise NotImplementedError

    def step_on_host(self, action: np.ndarray) -> Step:
        """Compiled code cannot be left midway. After a fault or a signal, no step is valid."""
        is_stopping = self.is_serving and self.stop.requested
        if self.error is None and not is_stopping:
            try:
                self.last = self.step_vector(action)
                return self.last
            except BaseException as error:
                self.error = error
        return self.last._replace(valid=np.zeros_like(self.last.valid))

    def ask_for_step(self, action: Array) -> Step:
        """Get a step for one of XLA's threads."""
        if self.successor:
            return self.successor.ask_for_step(action)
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

    def step(self, simulator: None, action: Array, active: Array | None) -> tuple[None, Step]:
        def fill(_context: Any, buffers: Step, action: Array) -> None:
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

    def close(self) -> None:
        """After losing a worker, Gymnasium's own close would raise, or wait for ever."""
        vector = self.envs.unwrapped
        is_async = isinstance(vector, gymnasium.vector.AsyncVectorEnv)
        is_in_a_call = is_async and vector._state.name != "DEFAULT"
        if not is_in_a_call:
            with warn_on_error("Closing the environment"), contextlib.suppress(*LOST_WORKER_ERRORS):
                self.envs.close()
        if is_async:
            end_processes(worker for worker in vector.processes if worker.is_alive())
        vector.closed = True  # or its finaliser would try again
