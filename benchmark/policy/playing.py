"""A stored run as a function from observations to actions."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, require
from ..plugins.actions import is_by_member, is_sound_mask
from ..plugins.resolving import can_sample
from ..plugins.space_parts import CATEGORY_SPACES, bounds, parts
from ..plugins.stored_spaces import spaces_as_json, spaces_from_json
from ..run_folder import Record
from ..script.module import PathLike, as_our_errors, identify, load_file
from .stepping import Stepper
from .stored import write_as_run


class NoLegalAction(UsageError):
    """A mask allows nothing at all, as an agent's last one may."""


def member(observation: Any, key: Any) -> Any:
    """Runs of an earlier release stored a Dict's keys as text, whatever they were."""
    if isinstance(observation, Mapping) and key not in observation:
        return {str(each): value for each, value in observation.items()}[key]
    return observation[key]


def as_arrays(space: Any, observation: Any) -> Any:
    """In the containers of the space, with nothing that the space lacks."""
    if isinstance(space, spaces.Dict):
        return {key: as_arrays(space[key], member(observation, key)) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(as_arrays(*pair) for pair in zip(space, observation, strict=True))
    return np.asarray(observation)


def as_mask_array(mask: Any, parts: int, batch: tuple[int, ...]) -> Any:
    """A tuple stays one only if it has an array for each part of an action."""
    if not isinstance(mask, tuple | list) or len(mask) != parts:
        return np.asarray(mask)
    shapes = [np.shape(row) for row in mask]
    are_parts = all(len(shape) == len(batch) + 1 and shape[:-1] == batch for shape in shapes)
    is_ragged = len(set(shapes)) > 1
    return tuple(mask) if are_parts and (is_ragged or type(mask) is tuple) else np.asarray(mask)


class Policy:
    """Call it with one observation as the environment gives it, or with a batch of them.

    One that has a memory or stacks frames needs `step`, which serves any other too.
    """

    def __init__(
        self,
        module: ModuleType,
        mapping: Any,
        agent: Any,
        trained_steps: int,
        stepper: Stepper | None = None,
    ) -> None:
        self.module = module
        self.mapping = mapping
        self.agent = agent
        self.trained_steps = trained_steps
        self.flags = mapping.flags
        self.observation_space = mapping.observation_space
        self.action_space = mapping.action_space
        self.action_repeat: int = self.flags.action_repeat  # how often to use each action
        self.frame_stack: int = mapping.frames
        self.stepper = stepper or Stepper(module, mapping)
        self.memory_size = self.stepper.size
        self.compiled_step = jax.jit(self.step_in_full_precision)
        self.can_sample = can_sample(module)
        self.random = np.random.default_rng()
        self.seen_space = self.observation_space  # the part that the actor sees
        if self.flags.actor_keys:
            members = self.observation_space.items()
            needed = (*self.flags.actor_keys, mapping.mask_key)
            seen = [(key, space) for key, space in members if str(key) in needed]
            self.seen_space = spaces.Dict(seen)

    @property
    def agent(self) -> Any:
        return jax.tree.unflatten(self.agent_structure, self.weights)

    @agent.setter
    def agent(self, agent: Any) -> None:
        """Keep it flat, which spares each call from taking it apart."""
        self.weights, self.agent_structure = jax.tree.flatten(jax.device_put(agent))

    def step_in_full_precision(self, weights: list, *inputs: Any) -> tuple:
        with jax.default_matmul_precision("highest"):
            return self.stepper.step(jax.tree.unflatten(self.agent_structure, weights), *inputs)

    def __repr__(self) -> str:
        name = self.module.ALGORITHM
        title = f"Policy of {name} on {self.flags.env_id}, after {self.trained_steps:,} steps"
        return f"<{title}: {self.usage}>"

    @property
    def usage(self) -> str:
        """Say how to feed it, as a line of Python."""
        return f"{self.call}  # {self.repeat_advice}" if self.action_repeat > 1 else self.call

    @property
    def repeat_advice(self) -> str:
        advice = f"Use each action for {self.action_repeat} steps, as in training"
        if self.mapping.mask_source:
            return f"{advice}, but choose anew as soon as the mask forbids it."
        return f"{advice}."

    @property
    def call(self) -> str:
        mask = ", action_mask=mask" if self.needs_mask else ""
        if self.memory_size:
            return f"action, memory = policy.step(observation, memory{mask})"
        return f"action = policy(observation{mask})"

    @property
    def needs_mask(self) -> bool:
        """Beside the observation."""
        return bool(self.mapping.mask_source) and not self.mapping.mask_key

    def seed(self, seed: int) -> None:
        """Make the sampled actions repeatable."""
        self.random = np.random.default_rng(seed)

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes its weights along, and needs its run's folder no more."""
        script = identify(Path(str(self.module.__file__)))
        task = (type(self), spaces_as_json(self.mapping))
        weights = jax.device_get(self.weights)
        return rebuild_policy, (script, vars(self.flags), task, weights, self.trained_steps)

    def check_part(self, name: str, space: Any, value: np.ndarray) -> tuple[int, ...]:
        """Returns the shape of its batch."""
        batch = value.shape[: max(value.ndim - len(space.shape), 0)]
        fits = value.shape == batch + space.shape or (not value.ndim and space.shape == (1,))
        if not (fits and value.dtype.kind in "biuf"):
            raise UsageError(
                f"The {name} needs numbers of shape {space.shape}, or a batch of them, not "
                f"{value.dtype} {value.shape}."
            )
        is_float = value.dtype.kind == "f"
        if is_float and not np.isfinite(value).all():
            raise UsageError(f"The {name} is not finite.")
        if isinstance(space, CATEGORY_SPACES) or self.mapping.is_image(space):
            low, high = (np.reshape(bound, space.shape) for bound in bounds(space))
            if (value < low).any() or (value > high).any() or (is_float and (value % 1).any()):
                raise UsageError(f"The {name} is outside {space}.")
        return batch

    def gather(self, observation: Any) -> tuple[Any, tuple[int, ...]]:
        """What the actor sees of it, as one flat batch, and the shape that the batch had."""
        space = self.seen_space
        if type(observation) is np.ndarray and space.shape is not None:
            batch = self.check_part("observation", space, observation)
            return observation.reshape(math.prod(batch), *space.shape), batch
        try:
            seen = as_arrays(self.seen_space, observation)
        except (LookupError, TypeError, ValueError) as error:
            message = f"The observation does not fit {self.seen_space}: {error!r}."
            raise UsageError(message) from None
        batches = {self.check_part(*part) for part in parts(self.seen_space, seen)}
        require(len(batches) == 1, f"The observation's parts have unequal batches: {batches}.")
        batch = batches.pop()
        size = math.prod(batch)
        return jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[len(batch) :]), seen), batch

    def whole_observation(self, seen: Any, size: int) -> Any:
        """The keys that the actor does not see are filled with zeros."""
        if not self.flags.actor_keys:
            return seen

        def zeros(leaf: np.ndarray) -> np.ndarray:
            return np.zeros((size, *np.shape(leaf)), leaf.dtype)

        return jax.tree.map(zeros, self.mapping.blank) | seen

    def encode(self, observations: Any, actions: Any) -> tuple[Any, np.ndarray]:
        """A batch of the environment's observations and actions, as the networks have them."""
        mapping = self.mapping
        require(not self.memory_size, "A policy with memory or frames needs whole episodes.")
        seen, batch = self.gather(observations)
        size = math.prod(batch)
        try:
            actions = as_arrays(self.action_space, actions)
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"The actions do not fit {self.action_space}: {error!r}.") from None
        for _, space, values in parts(self.action_space, actions):
            shape = (*batch, *space.shape)
            fits = values.shape == shape
            require(fits, f"The actions have the shape {values.shape}, not {shape}.")
            low, high = bounds(space)
            rows = values.reshape(size, -1)
            require(((rows >= low) & (rows <= high)).all(), f"Some actions are outside {space}.")
        chosen = mapping.encode_actions(actions, size)
        return mapping.encode(self.whole_observation(seen, size), (size,)), chosen

    def save(self, folder: PathLike) -> None:
        """Write `agent`, as it is now, as a new run of no steps, for --init-from."""
        with as_our_errors(self.module):
            write_as_run(self.module, self.mapping, self.agent, Path(folder).expanduser())

    def read_mask(self, given: Any, seen: Any, batch: tuple[int, ...]) -> np.ndarray | None:
        """As the networks take it, for one flat batch."""
        mapping = self.mapping
        if given is None and not mapping.mask_key:
            if source := mapping.mask_source:
                raise UsageError(f"This policy needs the mask from {source}. Call {self.call}.")
            return None
        can_mask = mapping.action_choices is not None and "masks" in getattr(
            self.module, "SUPPORTS", ()
        )
        if not can_mask:
            raise UsageError(
                f"{self.module.ALGORITHM} takes no action_mask in {self.action_space}."
            )
        try:
            if given is None:
                mask = mapping.mask_in(seen, (math.prod(batch),))
            elif is_by_member(self.action_space, given):
                mask = mapping.encode_mask(given, batch)
            else:
                rows = len(mapping.action_choices)
                mask = mapping.encode_mask(as_mask_array(given, rows, batch), batch)
        except (UsageError, ValueError):
            wanted = (*batch, int(mapping.action_choices.sum()))
            raise UsageError(f"The action_mask needs booleans of shape {wanted}.") from None
        if not is_sound_mask(mask).all():
            kind = UsageError if mask.any() else NoLegalAction
            raise kind("The action mask allows no action, or is not of 0 and 1.")
        return mask.reshape(-1, *mask.shape[-2:]) != 0

    def read_memory(self, memory: Any, batch: tuple[int, ...]) -> np.ndarray | None:
        if memory is None and not self.memory_size:
            return None
        shape = (*batch, self.memory_size)
        memory = np.zeros(shape) if memory is None else np.asarray(memory)
        require(
            memory.shape == shape and memory.dtype.kind in "iuf" and np.isfinite(memory).all(),
            f"The memory must be None, or what the last step returned: numbers of shape {shape}.",
        )
        return memory.reshape(math.prod(batch), self.memory_size).astype("float32")

    def step(
        self, observation: Any, memory: Any, action_mask: Any = None, *, sample: bool = False
    ) -> tuple[Any, np.ndarray | None]:
        """The action, and the memory to give to the next step.

        `memory` is None at an episode's start. In a batch, zeros start a single row afresh.
        """
        require(self.can_sample or not sample, "This file's act has no key to sample with.")
        if action_mask is not None and self.mapping.mask_key and isinstance(observation, Mapping):
            observation = {self.mapping.mask_key: action_mask} | dict(observation)
        seen, batch = self.gather(observation)
        size = math.prod(batch)
        frame = self.mapping.encode(self.whole_observation(seen, size), (size,))
        mask = self.read_mask(action_mask, seen, batch)
        key = np.array([0, self.random.integers(2**31)], "uint32") if sample else None  # a PRNGKey
        chosen, memory = self.compiled_step(
            self.weights, frame, mask, self.read_memory(memory, batch), key
        )
        actions = self.mapping.decode(np.asarray(chosen))
        if memory is not None:
            memory = np.array(memory).reshape(*batch, -1)

        def unflatten(rows: np.ndarray) -> Any:
            return rows.reshape((*batch, *rows.shape[1:]))[()]

        if not self.mapping.members:  # That is a little faster.
            return unflatten(actions), memory
        return jax.tree.map(unflatten, actions), memory

    def __call__(self, observation: Any, action_mask: Any = None, *, sample: bool = False) -> Any:
        """The most likely action, or with `sample` a drawn one."""
        if self.memory_size:
            has_memory = hasattr(self.module, "act_with_memory")
            need = "has a memory" if has_memory else f"sees {self.frame_stack} frames"
            raise UsageError(
                f"This policy {need}. Call {self.call} with each single observation, and None as "
                "the memory at an episode's start."
            )
        return self.step(observation, None, action_mask, sample=sample)[0]


def rebuild_policy(
    script: str, flags: Record, task: tuple, weights: list, trained_steps: int
) -> Policy:
    module = load_file(script)
    kind, stored_spaces = task
    mapping = spaces_from_json(module, json.loads(stored_spaces), module.seams().Flags(**flags))
    key = jax.random.PRNGKey(0)
    template = jax.eval_shape(lambda: module.init_agent(mapping.flags, mapping, key))
    agent = jax.tree.unflatten(jax.tree.structure(template), weights)
    return kind(module, mapping, agent, trained_steps)
