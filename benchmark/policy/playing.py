"""`jitrl.load_policy`: a stored run as a function from observations to actions."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import jax
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, nearest, require
from ..run_folder import is_finished, read_json
from .stored import PathLike, as_our_errors, file_for, read_agent


def read_space(stored: dict[str, Any]) -> spaces.Space:
    """From spaces.json, which writes numbers as text."""
    if isinstance(members := stored.get("spaces"), dict):
        return spaces.Dict({key: read_space(part) for key, part in members.items()})
    if members is not None:
        return spaces.Tuple([read_space(part) for part in members])
    dtype = np.dtype(stored["dtype"])
    if "low" in stored:
        low, high = (np.array(stored[key]) for key in ("low", "high"))
        low, high = (np.array(b == "True" if dtype.kind == "b" else b, dtype) for b in (low, high))
        box = spaces.Box(low, high, dtype=dtype.type)
        for side in {"bounded_below", "bounded_above"} & stored.keys():
            setattr(box, side, np.array(stored[side]) == "True")
        return box
    sizes = np.array(stored.get("nvec", stored.get("n"))).astype(int)
    if "start" not in stored:
        return spaces.MultiBinary(sizes.tolist())
    start = np.array(stored["start"]).astype(int)
    if "nvec" in stored:
        return spaces.MultiDiscrete(sizes, dtype.type, start=start)
    return spaces.Discrete(int(sizes), start=int(start), dtype=dtype.type)


def spaces_of(module: ModuleType, folder: Path, flags: Any) -> list[spaces.Space]:
    """A run from before spaces.json has only its simulator to ask."""
    if not (folder / "spaces.json").exists():
        flags = dataclasses.replace(flags, num_envs=1, async_envs=False)
        module.find_backend(flags.env_id, flags.env_backend)
        with contextlib.closing(module.Environment(flags, 0)) as env:
            return [env.observation_space, env.action_space]
    try:
        stored = read_json(folder / "spaces.json")
        return [read_space(stored["observation"]), read_space(stored["action"])]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        remedy = "Delete it, and the spaces are read from the simulator."
        raise UsageError(f"{folder / 'spaces.json'} is damaged. {remedy}") from error


class Policy:
    """Call it with one observation as the environment gives it, or with a batch of them."""

    def __init__(self, module: ModuleType, folder: Path, flags: Any) -> None:
        self.module, self.folder, self.flags = module, folder, flags
        self.observation_space, self.action_space = spaces_of(module, folder, flags)
        self.action_repeat: int = flags.action_repeat  # how often the caller should use an action
        self.map = module.SpaceMap(self.observation_space, self.action_space, flags)
        self.agent, self.step = read_agent(module, folder, flags, self.map)
        self.act = functools.partial(module.exact_policy(flags, self.map), self.agent)
        self.seen_space = self.observation_space  # the part that the actor sees
        if flags.actor_keys:
            self.seen_space = spaces.Dict({k: self.seen_space[k] for k in flags.actor_keys})  # type: ignore[index]

    def gather(self, observation: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """The leaves that the actor sees, and the shape of their batch."""
        try:
            named = self.module.parts(self.seen_space, observation)
            leaves = [np.asarray(value) for _, _, value in named]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(
                f"The observation does not fit {self.seen_space}: {error!r}."
            ) from None
        batches = set()
        for (name, space, _), leaf in zip(named, leaves, strict=True):
            batches.add(batch := leaf.shape[: max(leaf.ndim - len(space.shape), 0)])
            fits = leaf.shape == batch + space.shape or (not leaf.ndim and space.shape == (1,))
            wanted = f"The {name} needs numbers of shape {space.shape}, or a batch of them"
            require(fits and leaf.dtype.kind in "biuf", f"{wanted}, not {leaf.dtype} {leaf.shape}.")
            require(np.isfinite(leaf).all(), f"The {name} is not finite.")
            if self.map.has_images or isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                low, high = (np.reshape(b, space.shape) for b in self.module.bounds(space))
                is_inside = (leaf >= low) & (leaf <= high) & (leaf % 1 == 0)
                require(is_inside.all(), f"The {name} is outside {space}.")
        require(len(batches) == 1, f"The observation's parts have unequal batches: {batches}.")
        return leaves, batches.pop()

    def whole_observation(self, leaves: list[Any], size: int) -> Any:
        """From a batch of each leaf that the actor sees. The other keys are filled with zeros."""
        blank = self.map.blank
        seen = (
            {key: blank[key] for key in self.flags.actor_keys} if self.flags.actor_keys else blank
        )
        given = jax.tree.unflatten(jax.tree.structure(seen), leaves)
        if not isinstance(given, Mapping):
            return given
        return (
            jax.tree.map(lambda leaf: np.zeros((size, *np.shape(leaf)), leaf.dtype), blank) | given
        )

    def __call__(self, observation: Any) -> Any:
        leaves, batch = self.gather(observation)
        size = int(np.prod(batch))
        leaves = [leaf.reshape(size, *leaf.shape[len(batch) :]) for leaf in leaves]
        features = self.map.encode(self.whole_observation(leaves, size), (size,))
        actions = self.map.decode(np.asarray(self.act(features)))
        return actions.reshape((*batch, *(self.action_space.shape or ())))[()]


def load_policy(
    folder: PathLike,
    *,
    script: PathLike | None = None,
    checkpoint: Literal["last", "best"] = "last",
    **settings: Any,
) -> Policy:
    """The deterministic policy of the run in a folder. It opens no simulator.

    `script` names the file to play it with, if that is not ours. `settings` are the algorithm's own
    that trained weights allow to change, such as DPPO's `risk_level`.
    """
    module = file_for(folder := Path(folder).expanduser(), script)
    require(checkpoint in ("last", "best"), f'checkpoint is "last" or "best", not {checkpoint!r}.')
    with as_our_errors(module):
        stored, own = module.RunFolder(folder).read_flags(), vars(module.Settings())
        for name, value in settings.items():
            unknown = f"{module.ALGORITHM} has no setting {name}. Nearest: {nearest(name, own)}."
            require(name in own, unknown)
            is_free = name not in stored.tied_to_weights() or value == getattr(stored, name)
            require(is_free, f"{name} cannot change: {folder} has {getattr(stored, name)}.")
        flags = dataclasses.replace(stored, checkpoint=checkpoint, **settings)
        module.Settings.check(flags)
        policy = Policy(module, folder, flags)
    if not is_finished(folder):
        warnings.warn(f"{folder} is unfinished: this is step {policy.step:,}.", stacklevel=2)
    return policy
