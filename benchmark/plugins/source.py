"""What `Environment` asks of a backend's vector of environments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, ClassVar, Protocol

from jax import Array

from ..files import Record
from ..literals import from_stored
from .flags import Flags
from .goals import Judge
from .spaces import SpaceMap
from .steps import RawStep, Step


class Source(Protocol):
    """A vector of one library's environments. An episode's reset takes a step of its own."""

    name: ClassVar[str]  # as --env-backend has it
    is_pure: ClassVar[bool] = False  # all its state is arrays, so its programs serve any run
    steps_in_python: ClassVar[bool] = False  # and so can skip steps, and repeat actions itself
    takes_wrappers: ClassVar[bool] = False

    mapping: SpaceMap
    seed: int
    episode_limit: int | None
    frame_rate: float  # steps in a real second
    envs: Any = None  # the library's own vector, if there is one
    resources: contextlib.ExitStack | None = None  # to be released after `close`

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None: ...

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        """List the ids that this backend serves, as far as they could be this one."""

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**14

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        """List the words that presets may name, such as ["mujoco", "dmc"]."""
        return []

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        """Return the flags that the task itself asks for. A preset beats them."""
        return {}

    @staticmethod
    def fit_presets(algorithm: ModuleType, flags: Flags) -> Flags:
        """Adapt the presets' number of environments to the task, if the user has given none."""
        return flags

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        """List the modules that hold the task's code, if the id does not name them."""
        return []

    def find_mask_source(self, seed: int) -> str | None:
        """Say in words where masks come from, or return None for the observation's, if any."""

    def find_judge(self) -> Judge | None:
        """Find the task's reward as a function of two goals, if it has that."""

    def reset(self, seed: int) -> tuple[Any, RawStep]:
        """Return the simulator's state, and what the library gives, with any mask."""

    def step(self, simulator: Any, action: Array, active: Array | None) -> tuple[Any, Step]:
        """Step inside compiled code. Environments that are not `active` stay as they are."""

    def finish_repeats(self, simulator: Any, step: Step) -> tuple[Any, Step]:
        """After an action's last repeat, fill in what was too expensive to make at each."""
        return simulator, step

    def draw(self, simulator: Any) -> Any:
        """Draw the first environment."""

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
        """Return what should outlast a resume, such as a curriculum's level, or None."""
        return None

    def load_state(self, state: Any) -> None:
        """Take back what `save_state` gave."""
        return None

    def close(self) -> None:
        """Release the simulators."""
        return None


def environment_options(flags: Flags) -> Record:
    """Copy --env-kwargs as the environment gets them, with any limit on training episodes."""
    options = from_stored(flags.env_kwargs)
    if flags.train_max_episode_steps:
        options["max_episode_steps"] = flags.train_max_episode_steps
    return options
