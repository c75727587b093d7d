"""`jitrl.load_policy`: a stored run as a function from observations to actions."""

import contextlib
import dataclasses
import math
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import jax
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, nearest_names, require
from ..run_folder import Record, is_finished
from ..script.module import PathLike, as_our_errors, identify, load_file
from .stored import file_for, read_agent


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


class Policy:
    """Call it with one observation as the environment gives it, or with a batch of them."""

    def __init__(self, module: ModuleType, mapping: Any, agent: Any, trained_steps: int) -> None:
        self.module = module
        self.mapping = mapping
        self.agent = agent
        self.trained_steps = trained_steps
        self.flags = mapping.flags
        self.observation_space = mapping.observation_space
        self.action_space = mapping.action_space
        self.action_repeat: int = self.flags.action_repeat  # how often to use each action
        self.act = module.exact_policy(self.flags, mapping)
        self.seen_space = self.observation_space  # the part that the actor sees
        if self.flags.actor_keys:
            members = self.observation_space.items()
            seen = [(key, space) for key, space in members if str(key) in self.flags.actor_keys]
            self.seen_space = spaces.Dict(seen)

    def __repr__(self) -> str:
        name = self.module.ALGORITHM
        return f"<Policy of {name} on {self.flags.env_id}, after {self.trained_steps:,} steps>"

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes its weights along, and needs its run's folder no more."""
        script = identify(Path(str(self.module.__file__)))
        both_spaces = (self.observation_space, self.action_space)
        weights = jax.device_get(jax.tree.leaves(self.agent))
        return rebuild_policy, (script, vars(self.flags), both_spaces, weights, self.trained_steps)

    def check_part(self, name: str, space: Any, value: np.ndarray) -> tuple[int, ...]:
        """Returns the shape of its batch."""
        batch = value.shape[: max(value.ndim - len(space.shape), 0)]
        fits = value.shape == batch + space.shape or (not value.ndim and space.shape == (1,))
        require(
            fits and value.dtype.kind in "biuf",
            f"The {name} needs numbers of shape {space.shape}, or a batch of them, not "
            f"{value.dtype} {value.shape}.",
        )
        require(np.isfinite(value).all(), f"The {name} is not finite.")
        if self.mapping.has_images or isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            low, high = (np.reshape(bound, space.shape) for bound in self.module.bounds(space))
            is_inside = (value >= low) & (value <= high) & (value % 1 == 0)
            require(is_inside.all(), f"The {name} is outside {space}.")
        return batch

    def gather(self, observation: Any) -> tuple[Any, tuple[int, ...]]:
        """What the actor sees of it, as one flat batch, and the shape that the batch had."""
        try:
            seen = as_arrays(self.seen_space, observation)
        except (LookupError, TypeError, ValueError) as error:
            message = f"The observation does not fit {self.seen_space}: {error!r}."
            raise UsageError(message) from None
        batches = {self.check_part(*part) for part in self.module.parts(self.seen_space, seen)}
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

    def __call__(self, observation: Any) -> Any:
        seen, batch = self.gather(observation)
        size = math.prod(batch)
        features = self.mapping.encode(self.whole_observation(seen, size), (size,))
        actions = self.mapping.decode(np.asarray(self.act(self.agent, features)))
        return actions.reshape((*batch, *self.action_space.shape))[()]


def rebuild_policy(
    script: str, flags: Record, both_spaces: tuple, weights: list, trained_steps: int
) -> Policy:
    module = load_file(script)
    mapping = module.SpaceMap(*both_spaces, module.Flags(**flags))
    key = jax.random.PRNGKey(0)
    template = jax.eval_shape(lambda: module.init_agent(mapping.flags, mapping, key))
    agent = jax.tree.unflatten(jax.tree.structure(template), weights)
    return Policy(module, mapping, jax.device_put(agent), trained_steps)


def spaces_of(module: ModuleType, folder: Path, flags: Any) -> Any:
    """A run whose spaces.json does not say has only its simulator to ask."""
    if mapping := module.RunFolder(folder).read_spaces(flags):
        return mapping
    for _, path, named in module.modules_named(vars(flags)):
        require(
            named in sys.modules,
            f"{folder} has no sound spaces.json, and loading a policy imports nothing. If you "
            f"trust {path}, import {named} first, or have --resume write that file.",
        )
    module.require_trusted(folder, vars(flags), {})
    one_copy = dataclasses.replace(flags, num_envs=1, async_envs=False)
    with contextlib.closing(module.Environment(one_copy, 0)) as env:
        return module.SpaceMap(env.observation_space, env.action_space, flags)


def changed_flags(module: ModuleType, folder: Path, checkpoint: str, settings: Record) -> Any:
    require(checkpoint in ("last", "best"), f'checkpoint is "last" or "best", not {checkpoint!r}.')
    stored = module.RunFolder(folder).read_flags()
    own = vars(module.Settings())
    for name, value in settings.items():
        nearest = nearest_names(name, own)
        require(name in own, f"{module.ALGORITHM} has no setting {name}. Nearest: {nearest}.")
        had = getattr(stored, name)
        is_free = name not in stored.tied_to_weights() or value == had
        require(is_free, f"{name} cannot change: {folder} has {had}.")
    flags = dataclasses.replace(stored, checkpoint=checkpoint, **settings)
    flags.check()
    return flags


def load_policy(
    folder: PathLike,
    *,
    script: PathLike | None = None,
    checkpoint: Literal["last", "best"] = "last",
    **settings: Any,
) -> Policy:
    """The deterministic policy of the run in a folder. It opens no simulator, and imports nothing.

    `script` names the file to play it with, if that is not ours. `settings` are the algorithm's own
    that trained weights allow to change, such as DPPO's `risk_level`.
    """
    folder = Path(folder).expanduser()
    module = file_for(folder, script)
    with as_our_errors(module):
        flags = changed_flags(module, folder, checkpoint, settings)
        mapping = spaces_of(module, folder, flags)
        agent, step = read_agent(module, folder, flags, mapping)
    if not is_finished(folder):
        warnings.warn(f"{folder} is unfinished: this is step {step:,}.", stacklevel=2)
    return Policy(module, mapping, agent, step)
