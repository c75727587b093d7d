"""An environment's actions and their masks, as the networks have them."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, require
from .flags import Flags
from .space_parts import bounds, narrow_type, numpy_of, require_supported

MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "legal_action_mask")  # of a Dict or an info
MASK_METHOD = "action_masks"
IGNORE_MASKS = "or give --no-action-masks"
AMBIGUOUS_MASK_CLAUSE = (
    "its action mask for {} could have a row for each part, or be of their combinations. Give "
    "rows as a tuple or as {} booleans in one array, and combinations with a Discrete action"
)


class ActionScale(NamedTuple):
    """A network's action x stands for centre + reach * x."""

    centre: np.ndarray
    reach: np.ndarray | int
    bounded: np.ndarray


def find_action_scale(space: Any, starts_at_zero: bool) -> ActionScale:
    """A number without two bounds starts at 0, or else at the bound that is nearest to 0."""
    low, high = bounds(space)
    low, high = np.array([low, high], np.result_type(low, np.float32))
    bounded = (space.bounded_below & space.bounded_above).ravel()
    bounded &= np.maximum(-low, high) < np.float32(1e18)  # Some write infinity as 3e38.
    start = 0 if starts_at_zero else np.clip(0, low, high)
    low = np.where(bounded, low, -1)
    high = np.where(bounded, high, 1)
    is_whole = space.dtype.kind != "f"  # Then each integer gets equal room, those at the ends too.
    return ActionScale(
        centre=np.where(bounded, (high + low) / 2, start),
        reach=(high - low + is_whole) / 2,
        bounded=bounded,
    )


def require_supported_action(space: Any) -> None:
    require(
        not isinstance(space, spaces.Dict | spaces.Tuple),
        f"its action is a {type(space).__name__}. Make it one Box, Discrete, MultiDiscrete or "
        "MultiBinary, in the task or with an ActionWrapper in --env-wrappers",
    )
    require_supported("action", space)


def mask_key_in(names: Any) -> str | None:
    return next((key for key in MASK_KEYS if key in names), None)


def newest_of_stack(mask: Any, axis: int) -> Any:
    return jax.tree.map(lambda frames: frames[(slice(None),) * axis + (-1,)], mask)


class ActionMap:
    """Where there is a mask, `mask_source` says in words where it comes from.

    By default that is a Dict observation, if it has one.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, flags: Flags, mask_source: str | None
    ) -> None:
        require_supported_action(action_space)
        self.action_space = action_space
        self.low, self.high = bounds(action_space)
        self.refuses_ambiguity = flags.spaces_version > 1
        is_box = isinstance(action_space, spaces.Box)
        is_dict = isinstance(observation_space, spaces.Dict)
        key = mask_key_in(observation_space.keys()) if is_dict else None
        in_observation = key and f"observation[{key!r}]"
        self.may_have_mask = flags.action_masks and action_space.dtype.kind != "f"
        if is_box and not key and flags.spaces_version == 1:
            self.may_have_mask = False
        self.mask_source = (mask_source or in_observation) if self.may_have_mask else None
        self.mask_key = key if self.mask_source == in_observation else None

        self.action_choices: Any = None
        if is_box and not self.mask_source:
            self.scale = find_action_scale(action_space, flags.legacy_spaces)
        else:  # Whole numbers with a mask are choices too.
            self.scale = ActionScale(centre=self.low, reach=1, bounded=np.ones(self.low.size, bool))
            self.action_choices = self.high.astype(int) - self.low + 1
        self.bounded = self.scale.bounded

        self.joint_sizes = None
        self.is_mask_stacked = False
        if self.mask_key:
            may_be_stacked = getattr(flags, "env_backend", None) == "gymnasium"
            self.read_mask_space(observation_space[self.mask_key], may_be_stacked)
        self.action_size = self.low.size if self.joint_sizes is None else 1

    def read_mask_space(self, space: Any, may_be_stacked: bool) -> None:
        """Find the form of an observation's mask, or refuse it. Wrappers may have stacked it."""
        mask = gymnasium.vector.utils.create_empty_array(space)
        mask = jax.tree.map(lambda batch: batch[0], mask)
        has_frames = all(np.ndim(part) > 1 for part in jax.tree.leaves(mask))
        if may_be_stacked and has_frames and not self.fits(mask):
            self.is_mask_stacked = self.fits(newest_of_stack(mask, axis=0))
        if self.is_mask_stacked:
            mask = newest_of_stack(mask, axis=0)
        if self.is_joint(mask):  # A mask over all combinations makes one choice of them.
            self.joint_sizes = self.action_choices
            self.action_choices = np.prod(self.joint_sizes, keepdims=True)
        self.encode_mask(mask)

    def is_joint(self, mask: Any) -> bool:
        sizes = tuple(self.action_choices)
        has_axes = len(sizes) > 1 and getattr(mask, "shape", None) == sizes
        return has_axes and sizes != (len(sizes), max(sizes))

    def fits(self, mask: Any) -> bool:
        with contextlib.suppress(UsageError):
            return self.is_joint(mask) or self.encode_mask(mask) is not None
        return False

    @functools.cached_property
    def possible(self) -> np.ndarray:
        """Mark, as (actions, choices), the choices that each part of an action has."""
        return np.arange(self.action_choices.max()) < self.action_choices[:, None]

    def decode(self, action: Any) -> Any:
        """Map the networks' (batch, action_size) to actions inside the environment's space."""
        numpy = numpy_of(action)
        space = self.action_space
        if self.joint_sizes is not None:
            strides = self.action_choices // np.cumprod(self.joint_sizes)
            action = action // strides % self.joint_sizes
        action = self.scale.centre + self.scale.reach * action
        action = numpy.minimum(numpy.maximum(action, self.low), self.high)
        if space.dtype.kind != "f":
            action = action.round()
        dtype = space.dtype if numpy is np else narrow_type(space.dtype)
        return action.reshape(-1, *space.shape).astype(dtype)

    def indices_of(self, action: Any) -> np.ndarray:
        """Reverse `decode`, for one action that is made of choices."""
        indices = np.ravel(action).astype(int) - self.low
        if self.joint_sizes is None:
            return indices
        return np.array([np.ravel_multi_index(tuple(indices), self.joint_sizes)])

    def encode_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> Any:
        """Reshape a mask to (*batch, actions, choices).

        It may have the parts' choices one after another, a row for each part, or a tuple of rows.
        """
        if isinstance(mask, tuple | list) and mask:
            rows = [numpy_of(row).reshape(row, (*batch, -1)) for row in mask]
            mask = numpy_of(rows[0]).concatenate(rows, axis=-1)
        mask = numpy_of(mask).asarray(mask)
        choices = self.action_choices
        possible = self.possible
        shape = mask.shape[len(batch) :]
        size = math.prod(shape) if mask.dtype.kind in "biuf" else 0
        if size and self.refuses_ambiguity and shape == possible.shape == tuple(choices):
            return self.encode_ambiguous_mask(mask)
        if size == possible.size and (len(choices) == 1 or shape[-1] == choices.max()):
            return mask.reshape(*batch, *possible.shape) * possible
        if size == choices.sum() and size in shape:
            places = np.cumsum(possible).reshape(possible.shape) - 1
            return mask.reshape(*batch, size)[..., places] * possible
        raise UsageError(
            f"its action mask is {mask.dtype} of shape {shape}, which does not fit "
            f"{self.action_space!s:.80}. Make it {choices.sum()} booleans, {IGNORE_MASKS}"
        )

    def encode_ambiguous_mask(self, mask: Any) -> Any:
        """Read a mask as a row for each part, though its shape is that of their combinations too.

        Only rows are padded with zeros. Compiled code cannot raise, so there it becomes unsound.
        """
        is_padded = not self.possible.all()
        if isinstance(mask, np.ndarray):
            is_padded = is_padded and not mask[..., ~self.possible].any()
        require(is_padded, AMBIGUOUS_MASK_CLAUSE.format(self.action_space, self.possible.sum()))
        return mask * np.where(self.possible, 1, 2)

    def mask_in(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:
        mask = observation[self.mask_key]
        if self.is_mask_stacked:
            mask = newest_of_stack(mask, axis=len(batch))
        return self.encode_mask(mask, batch)

    def find_mask(self, observation: Any, info: dict[str, Any], batch: tuple[int, ...]) -> Any:
        """Find and encode a step's mask. A missing mask allows nothing."""
        if self.mask_key:
            return self.mask_in(observation, batch)
        if key := mask_key_in(info):
            return self.encode_mask(info[key], batch)
        return np.zeros((*batch, self.action_size, self.action_choices.max()), bool)


def is_sound_mask(mask: Any) -> Any:
    """Tell whether a mask, (..., actions, choices), is binary and leaves each action a choice."""
    is_binary = ((mask == 0) | (mask == 1)).all(axis=(-2, -1))
    return is_binary & mask.any(axis=-1).all(axis=-1)


def is_legal(action: Any, mask: Any) -> Any:
    """action: (..., actions), of indices. mask: (..., actions, choices)."""
    chosen = action[..., None] == np.arange(mask.shape[-1])
    return (chosen & (mask != 0)).any(axis=-1).all(axis=-1)


def random_actions(mapping: ActionMap, noise: Any, mask: Any) -> Any:
    """Turn noise from 0 to 1, (batch, action_size), into actions that any mask allows."""
    if mapping.action_choices is None:
        return 2 * noise - 1
    if mask is None:
        return (noise * mapping.action_choices).astype("int32")
    legal_so_far = mask.cumsum(axis=-1)
    return (legal_so_far > noise[..., None] * legal_so_far[..., -1:]).argmax(axis=-1)
