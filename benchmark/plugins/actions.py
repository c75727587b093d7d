"""An environment's actions and their masks, as the networks have them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from ..errors import UsageError, require
from .flags import Flags
from .space_parts import bounds, narrow_type, numpy_of, require_supported

MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "legal_action_mask")  # of a Dict or an info
MASK_METHOD = "action_masks"
IGNORE_MASKS = "or give --no-action-masks"
LATE_MASK_CLAUSE = f"its step gives an action mask, but its reset none. Add one, {IGNORE_MASKS}"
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


def is_by_member(space: Any, mask: Any) -> bool:
    """Tell whether a mask has the containers of a Dict or Tuple action."""
    if isinstance(space, spaces.Dict):
        return isinstance(mask, Mapping)
    is_sequence = isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list)
    return is_sequence and len(mask) == len(space) and not any(map(np.isscalar, mask))


def mask_key_in(names: Any) -> str | None:
    return next((key for key in MASK_KEYS if key in names), None)


def newest_of_stack(mask: Any, axis: int) -> Any:
    return jax.tree.map(lambda frames: frames[(slice(None),) * axis + (-1,)], mask)


class ActionMap:
    """A network's action is a vector: `continuous_size` numbers, and then indices.

    Where there is a mask, `mask_source` says in words where it comes from. By default that is a
    Dict observation, if it has one.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, flags: Flags, mask_source: str | None
    ) -> None:
        self.action_space = action_space
        self.refuses_ambiguity = flags.spaces_version > 1
        self.members: dict[Any, ActionMap] = {}  # of a Dict or a Tuple, in its own order
        is_box = isinstance(action_space, spaces.Box)
        is_dict = isinstance(observation_space, spaces.Dict)
        key = mask_key_in(observation_space.keys()) if is_dict else None
        if isinstance(action_space, spaces.Dict | spaces.Tuple) and len(action_space):
            self.read_members(flags)
            has_choices = self.action_choices is not None
        else:
            require_supported("action", action_space)
            has_choices = action_space.dtype.kind != "f"
        self.may_have_mask = flags.action_masks and has_choices
        if is_box and not key and flags.spaces_version == 1:
            self.may_have_mask = False
        in_observation = key and f"observation[{key!r}]"
        self.mask_source = (mask_source or in_observation) if self.may_have_mask else None
        self.mask_key = key if self.mask_source == in_observation else None
        if not self.members:
            self.read_single_space(flags)
        self.bounded = self.scale.bounded

        self.joint_sizes = None
        self.is_mask_stacked = False
        if self.mask_key:
            may_be_stacked = getattr(flags, "env_backend", None) == "gymnasium"
            self.read_mask_space(observation_space[self.mask_key], may_be_stacked)
        self.action_size = self.low.size if self.joint_sizes is None else 1

    def read_single_space(self, flags: Flags) -> None:
        self.low, self.high = bounds(self.action_space)
        size = self.low.size
        if isinstance(self.action_space, spaces.Box) and not self.mask_source:
            self.scale = find_action_scale(self.action_space, flags.legacy_spaces)
            self.action_choices: Any = None
            self.continuous_size = size
        else:  # Whole numbers with a mask are choices too.
            self.scale = ActionScale(centre=self.low, reach=1, bounded=np.ones(size, bool))
            self.action_choices = self.high.astype(int) - self.low + 1
            self.continuous_size = 0

    def read_members(self, flags: Flags) -> None:
        space = self.action_space
        for key in space if isinstance(space, spaces.Dict) else range(len(space)):
            self.members[key] = ActionMap(None, space[key], flags, mask_source=None)
        members = list(self.members.values())
        self.continuous_size = sum(member.continuous_size for member in members)
        choices = [each.action_choices for each in members if each.action_choices is not None]
        self.action_choices = np.concatenate(choices) if choices else None
        self.low = self.join_members([member.low for member in members])
        self.high = self.join_members([member.high for member in members])
        scales = [np.broadcast_arrays(*member.scale) for member in members]
        self.scale = ActionScale(*map(self.join_members, zip(*scales, strict=True)))

    def join_members(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """Join a vector for each member, with all of their numbers before all of their indices."""
        numbers = []
        indices = []
        for member, vector in zip(self.members.values(), vectors, strict=True):
            numbers.append(vector[..., : member.continuous_size])
            indices.append(vector[..., member.continuous_size :])
        return np.concatenate(numbers + indices, axis=-1)

    def split_members(self, action: Any) -> Iterator[Any]:
        """Reverse `join_members`."""
        number = 0
        index = self.continuous_size
        for member in self.members.values():
            next_number = number + member.continuous_size
            next_index = index + member.action_size - member.continuous_size
            columns = [action[:, number:next_number], action[:, index:next_index]]
            yield numpy_of(action).concatenate([each for each in columns if each.shape[1]], axis=1)
            number = next_number
            index = next_index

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
        has_axes = len(sizes) > 1 and not self.members and getattr(mask, "shape", None) == sizes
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
        if self.members:
            pairs = zip(self.members.items(), self.split_members(action), strict=True)
            decoded = {key: member.decode(part) for (key, member), part in pairs}
            return decoded if isinstance(space, spaces.Dict) else tuple(decoded.values())
        if self.joint_sizes is not None:
            strides = self.action_choices // np.cumprod(self.joint_sizes)
            action = action // strides % self.joint_sizes
        action = self.scale.centre + self.scale.reach * action
        action = numpy.minimum(numpy.maximum(action, self.low), self.high)
        if space.dtype.kind != "f":
            action = action.round()
        dtype = space.dtype if numpy is np else narrow_type(space.dtype)
        return action.reshape(-1, *space.shape).astype(dtype)

    def encode_actions(self, actions: Any, size: int) -> np.ndarray:
        """Reverse `decode`, for so many of the environment's actions."""
        if self.members:
            encoded = [
                each.encode_actions(actions[key], size) for key, each in self.members.items()
            ]
            joined = self.join_members(encoded)
            return joined.astype("float32") if self.continuous_size else joined
        rows = np.reshape(actions, (size, -1))
        if self.continuous_size:
            reach = np.where(self.scale.reach > 0, self.scale.reach, 1)
            return ((rows - self.scale.centre) / reach).astype("float32")
        indices = rows.astype(int) - self.low
        if self.joint_sizes is None:
            return indices
        return np.ravel_multi_index(tuple(indices.T), self.joint_sizes)[:, None]

    def encode_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> Any:
        """Reshape a mask to (*batch, actions, choices).

        It may have the parts' choices one after another, a row for each part, a tuple of rows, or
        the containers of a Dict or Tuple action.
        """
        if is_by_member(self.action_space, mask):
            mask = self.join_member_masks(mask, batch)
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

    def join_member_masks(self, masks: Any, batch: tuple[int, ...]) -> Any:
        """Join the members' choices. A member whose mask is missing or None allows them all."""
        masks = masks if isinstance(masks, Mapping) else dict(enumerate(masks))
        unknown = [key for key in masks if key not in self.members]
        require(not unknown, f"its action mask has the keys {unknown}, which its action lacks")
        rows = []
        for key, member in self.members.items():
            if member.action_choices is None:
                continue
            if masks.get(key) is None:
                rows.append(np.ones((*batch, member.action_choices.sum()), bool))
            else:
                rows.append(member.encode_mask(masks[key], batch)[..., member.possible])
        is_traced = any(numpy_of(row) is not np for row in rows)
        return (jnp if is_traced else np).concatenate(rows, axis=-1)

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
        return np.zeros((*batch, *self.possible.shape), bool)


def is_sound_mask(mask: Any) -> Any:
    """Tell whether a mask, (..., actions, choices), is binary and leaves each action a choice."""
    is_binary = ((mask == 0) | (mask == 1)).all(axis=(-2, -1))
    return is_binary & mask.any(axis=-1).all(axis=-1)


def is_legal(action: Any, mask: Any) -> Any:
    """Check the indices at the end of actions against their mask, (..., indices, choices)."""
    chosen = action[..., -mask.shape[-2] :, None] == np.arange(mask.shape[-1])
    return (chosen & (mask != 0)).any(axis=-1).all(axis=-1)


def random_actions(mapping: ActionMap, noise: Any, mask: Any) -> Any:
    """Turn noise from 0 to 1, (..., action_size), into actions that any mask allows."""
    numbers = 2 * noise[..., : mapping.continuous_size] - 1
    if mapping.action_choices is None:
        return numbers
    noise = noise[..., mapping.continuous_size :]
    if mask is None:
        indices = (noise * mapping.action_choices).astype("int32")
    else:
        legal_so_far = mask.cumsum(axis=-1)
        indices = (legal_so_far > noise[..., None] * legal_so_far[..., -1:]).argmax(axis=-1)
    if not mapping.continuous_size:
        return indices
    return numpy_of(indices).concatenate([numbers, indices], axis=-1)
