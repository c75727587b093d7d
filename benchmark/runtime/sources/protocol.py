"""What the rest of the runtime may ask of a source of steps."""

from __future__ import annotations

import ast
import json
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Protocol

import numpy as np
from jax import Array

from ..files import Record
from ..flags import Flags
from ..goals import Judge
from ..spaces import SpaceMap
from ..steps import RawStep
from ..vocabulary import TimeStep


class Source(Protocol):
    """A vector of one library's environments. An episode's reset takes a step of its own."""

    name: ClassVar[str]  # as --env-backend has it
    is_pure: ClassVar[bool] = False  # all its state is arrays, so its programs serve any run
    steps_in_python: ClassVar[bool] = False  # and so can skip steps, and repeat actions itself
    takes_wrappers: ClassVar[bool] = False

    mapping: SpaceMap
    episode_limit: int | None
    frame_rate: float  # steps in a real second
    envs: Any = None  # the library's own vector, if there is one

    def __init__(self, flags: Flags, seed: int, options: Record) -> None: ...

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        """Those that it serves, as far as they could be this one."""

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**14

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        """Words that presets may name, such as ["mujoco", "dmc"]."""
        return []

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        """The flags that the task itself asks for. A preset beats them."""
        return {}

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        """Those that hold the task's code, if the id does not name them."""
        return []

    @staticmethod
    def check_new_run(flags: Flags) -> None:
        """Refuse, before anything is built, a task that this source is known to get wrong."""
        return None

    def find_mask_source(self, seed: int) -> str | None:
        """Where masks come from, in words, if there are any outside the observation."""

    def find_judge(self) -> Judge | None:
        """The task's reward as a function of two goals, if it has that."""

    def reset(self, seed: int) -> tuple[Any, RawStep]:
        """The simulator's part of an EnvState, and what the library gives, with any mask."""

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, TimeStep]:
        """Inside compiled code. Environments that are not `active` stay as they are."""

    def finish_repeats(self, simulator: Any, step: TimeStep) -> tuple[Any, TimeStep]:
        """After an action's last repeat, fill in what was too dear to make at each of them."""
        return simulator, step

    def draw(self, simulator: Any) -> Any:
        """The first environment's picture."""

    def try_out(self, seed: int) -> None:
        """Before a new run, find the mistakes that a first step shows."""
        return None

    def call(self, compiled: Callable, *inputs: Any) -> Any:
        """Run a program that steps these environments."""
        return compiled(*inputs)

    def raise_fault(self) -> None:
        """Raise what an environment raised inside compiled code, if one did."""
        return None

    def save_state(self) -> Any:
        """What should outlast a resume, such as a curriculum's level, or None."""
        return None

    def load_state(self, state: Any) -> None:
        """Take back what `save_state` gave."""
        return None

    def close(self) -> None:
        """Release the simulators."""
        return None


def tag_array(array: np.ndarray) -> Record:
    """A `default` for json.dumps."""
    return {"__array__": array.tolist(), "dtype": array.dtype.str}


def untag(entry: Record) -> Any:
    """An `object_hook` for json.loads: arrays, and the literals of Python that JSON lacks."""
    if "__array__" in entry:
        return np.array(entry["__array__"], entry["dtype"])
    if "__literal__" in entry:
        return ast.literal_eval(entry["__literal__"])
    return entry


def environment_options(flags: Flags) -> Record:
    """A copy of --env-kwargs, as the environment gets them."""
    return json.loads(json.dumps(flags.env_kwargs), object_hook=untag)
