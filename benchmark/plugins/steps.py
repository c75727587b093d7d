"""From Gymnasium's five values to a step for the networks, and the checks of what is in one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import UsageError, require
from .actions import IGNORE_MASKS, MASK_KEYS, is_sound_mask
from .env_errors import FaultFound
from .flags import Flags
from .space_parts import CATEGORY_SPACES, bounds, parts
from .spaces import SpaceMap

LARGEST_VALUE = 1e19  # float32 cannot square more
MISSING = -math.inf  # an info value that a step lacks. A NaN would set off JAX_DEBUG_NANS.
# Keys of a report that are notes on a single step, and no part of an episode's record.
STRAY_NOTE = "value outside its space"
BROKEN_NOTE = "ended on a value that is not finite"
MASK_NOTE = "has an unsound mask"
MASK_CLAUSE = (
    "its action mask allowed no action in mid-episode, or was missing, or was not of 0 and 1, or "
    f"allowed a choice that its row lacks. End the episode where nothing is legal, {IGNORE_MASKS}"
)


class RawStep(NamedTuple):
    """What a vector of environments gives, in Gymnasium's order."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class Step(NamedTuple):
    """One step of a source, with the fields of a file's `TimeStep`."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any
    game_over: Any
    report: dict[str, Any]  # of this step alone
    action_mask: Any = None
    info: Any = None  # Here its values are in the report, under the names of `step_keys`.

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


def logged_keys(flags: Flags) -> dict[str, str]:
    """Map each logged value's name in a report to its key in `info`."""
    last_values = {key: key for key in ["is_success", *flags.log_info]}
    return last_values | {f"{key}_sum": key for key in flags.log_info_sum}


def step_keys(flags: Flags) -> dict[str, str]:
    """Do the same for the file's INFO_KEYS, whose values are summed over an action's repeats."""
    return {f"{key} of this step": key for key in flags.info_keys}


def info_keys(flags: Flags) -> dict[str, str]:
    return logged_keys(flags) | step_keys(flags)


def read_info(info: dict[str, Any], key: str, batch: tuple[int, ...] = ()) -> Any:
    """Read one number for each environment, or else MISSING. a/b is a nested key."""
    value: Any = info
    is_given = True
    for name in [key] if key in info else key.split("/"):
        if not isinstance(value, dict) or value.get(name) is None:
            return MISSING
        is_given = value.get(f"_{name}", True)  # how a vector marks the instances that gave it
        value = value[name]
    if isinstance(value, dict | str) or np.size(value) != math.prod(batch):
        found = [f"{key}/{name}" for name in value] if isinstance(value, dict) else value
        raise UsageError(f"its info {key} is not a single number: {found!r:.200}. Log one part")
    numpy = jnp if isinstance(value, Array) else np
    value = numpy.asarray(value, np.float32).reshape(batch)
    return numpy.where(is_given & (value > MISSING), value, MISSING)


def find_strays(mapping: SpaceMap, observation: Any, size: int) -> Any:
    """Find for each environment a category or a pixel outside its space, or else minus infinity."""
    strays = None
    for name, space, value in parts(mapping.observation_space, observation):
        if isinstance(space, CATEGORY_SPACES) or name in mapping.stretched_images:
            numpy = value.__array_namespace__()
            low, high = bounds(space)
            indices = value.reshape(size, -1)
            is_outside = (indices < low) | (indices > high)
            largest = numpy.where(is_outside, indices, -np.inf).max(axis=1).astype("float32")
            strays = largest if strays is None else numpy.maximum(strays, largest)
    return strays


def make_step(mapping: SpaceMap, raw: RawStep, keys: dict[str, str], mask: Any = None) -> Step:
    """Encode a step of NumPy's arrays or JAX's. `keys` names the info values to report.

    An encoded `mask` stands in for the one that the step itself has.
    """
    numpy = raw.reward.__array_namespace__()
    batch = raw.reward.shape[:1]
    require((raw.reward.size,) == batch, "its reward is not a single number")
    reward = raw.reward.ravel().astype("float32")
    terminated = raw.terminated.ravel().astype(bool)
    truncated = raw.truncated.ravel().astype(bool)
    done = terminated | truncated
    observation = mapping.encode(raw.observation, batch)

    zeros = numpy.zeros(batch, "float32")
    report = {name: zeros + read_info(raw.info, key, batch) for name, key in keys.items()}
    report["return"] = reward
    # No action follows an episode's last observation, whose step counter may pass its space.
    strays = find_strays(mapping, raw.observation, *batch)
    if strays is not None:
        report[STRAY_NOTE] = numpy.where(done, -np.inf, strays).astype("float32")
    # Physics that blows up may end its episode. The value of a terminal observation is unused.
    if not mapping.has_images:
        vector, images = mapping.split(observation)
        is_broken = terminated & ~(abs(vector) < LARGEST_VALUE).all(axis=1)
        vector = numpy.where(is_broken[:, None], 0, vector)
        observation = mapping.senses(vector, images) if images else vector
        report[BROKEN_NOTE] = is_broken.astype("float32")
    if mapping.mask_source:
        mask = mapping.find_mask(raw.observation, raw.info, batch) if mask is None else mask
        is_sound = is_sound_mask(mask)
        report[MASK_NOTE] = (~is_sound & ~done).astype("float32")
        mask = (mask != 0) | ~is_sound[:, None, None]  # An episode's last may be empty.
    return Step(
        observation=observation,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        valid=numpy.ones_like(done),
        game_over=done,
        report=report,
        action_mask=mask,
    )


def first_raw_step(observation: Any, size: int, info: dict[str, Any]) -> RawStep:
    """Put what a reset gives into the form of a step. Of its info, only a mask counts."""
    zeros = np.zeros(size)
    masks = {key: info[key] for key in MASK_KEYS if key in info}
    return RawStep(observation, reward=zeros, terminated=zeros, truncated=zeros, info=masks)


def inspect_steps(steps: Any) -> dict[str, Any]:
    """Reduce some steps to the few numbers that show whether they were sound."""
    seen = steps.observation[0] if isinstance(steps.observation, tuple) else steps.observation
    findings = {
        "observation": np.float32(0) if seen.dtype == np.uint8 else abs(seen).sum(),
        "reward": abs(steps.reward).sum(),
    }
    for note in steps.report.keys() & {STRAY_NOTE, MASK_NOTE}:
        findings[note] = steps.report[note].max()
    return findings


def largest(finding: np.ndarray) -> float:
    """Reduce over the devices, if there were several. On a scalar, `max` would only take time."""
    return float(finding.max() if finding.ndim else finding)


def check_steps(findings: dict[str, Any], observation_space: Any) -> None:
    """Raise the fault that `inspect_steps` found on any device, if it found one."""
    for name in ("observation", "reward"):
        size = largest(findings[name])
        if not size < LARGEST_VALUE:
            kind = "huge" if math.isfinite(size) else "non-finite"
            raise FaultFound(f"gave a {kind} {name}")
    if STRAY_NOTE in findings and (stray := largest(findings[STRAY_NOTE])) > -math.inf:
        raise FaultFound(f"gave the observation {stray:g}, outside {observation_space},")
    require(MASK_NOTE not in findings or not largest(findings[MASK_NOTE]), MASK_CLAUSE)
