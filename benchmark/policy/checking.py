"""How far an exported graph is from its policy, on made-up observations and on real ones."""

import contextlib
import dataclasses
import functools
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from ..errors import RunError, UsageError, warn
from ..plugins.actions import find_action_scale, is_sound_mask
from ..plugins.backends import open_source
from ..plugins.environment import Environment
from ..plugins.space_parts import parts, paths_in
from ..plugins.steps import make_step
from ..plugins.trust import require_trusted
from ..script.module import as_our_errors
from .graph import MASK_INPUT, MEMORY_INPUT, Input, assemble
from .playing import Policy, member
from .stepping import choose_actions

CHECKED_VECTORS = 257
CHECKED_IMAGES = 17
CHECKED_STEPS = 3  # in a row, of a policy with a memory
SIMULATED_INSTANCES = 4
MEMORY_SLACK = 100  # A memory's numbers may be off by so many times more than an action.

Feed = dict[str, np.ndarray]  # a batch for each of the graph's inputs


class Case(NamedTuple):
    feed: Feed
    actions: Any  # in the containers of the action space
    memory: np.ndarray | None = None


def recent_observations(policy: Policy, folder: Path) -> Any:
    """Read some that the networks saw last, or return None: the first release kept none."""
    module = policy.module
    arrays, _ = next(filter(None, map(module.read_checkpoint, module.list_checkpoints(folder))))
    blank = policy.stepper.mapping.blank_frame
    names = list(module.arrays_by_path({"probe/observations": blank}))
    if names[0] not in arrays:
        return None
    return jax.tree.unflatten(jax.tree.structure(blank), [arrays[name] for name in names])


def features_like_training(policy: Policy, folder: Path, size: int) -> np.ndarray:
    """Far from what it has seen, a policy's actions are all saturated, and show no error."""
    mapping = policy.mapping
    random = np.random.default_rng(0)
    noise = random.normal(size=(size, mapping.split(mapping.blank_frame).vector.size))
    recent = recent_observations(policy, folder)
    if recent is None:
        return noise
    shared = policy.stepper.mapping  # With several agents, its vector begins with an agent's own.
    vectors = shared.split(shared.newest_frame(recent)).vector[:, : noise.shape[1]]
    return random.choice(vectors, size) + 0.3 * vectors.std(axis=0) * noise


def columns_of(mapping: Any) -> dict[tuple | None, slice]:
    """Where each leaf that is no image lies in the networks' vector, by its path."""
    columns: dict[tuple | None, slice] = {}
    start = 0
    for path in paths_in(mapping.observation_space):
        leaf = functools.reduce(operator.getitem, path, mapping.observation_space)
        if not mapping.is_image(leaf):
            columns[path] = slice(start, start + spaces.flatdim(leaf))
            start += spaces.flatdim(leaf)
    return columns


def made_up_masks(policy: Policy, shape: tuple[int, ...]) -> np.ndarray:
    """Draw masks for the input that has the parts' choices joined."""
    masks = np.random.default_rng(0).random(shape) < 0.7
    is_sound = is_sound_mask(policy.mapping.encode_mask(masks, shape[:1]))
    masks[~is_sound] = True
    return masks


def made_up_observed_masks(policy: Policy, size: int) -> list[np.ndarray]:
    """Draw masks for an observation, in whatever form it has them, as the leaves of that."""
    mapping = policy.mapping
    random = np.random.default_rng(0)

    def draw(blank: np.ndarray) -> np.ndarray:
        mask = random.random((size, *blank.shape)) < 0.7
        mask[..., 0] = True
        if blank.shape[-2:] == mapping.possible.shape and len(mapping.possible) > 1:
            mask &= mapping.possible
        return mask

    masks = jax.tree.map(draw, mapping.blank[mapping.mask_key])
    is_sound = is_sound_mask(mapping.mask_in({mapping.mask_key: masks}, (size,)))
    for mask in jax.tree.leaves(masks):
        mask[~is_sound] = True
    return jax.tree.leaves(masks)


def made_up_feed(policy: Policy, folder: Path, inputs: list[Input]) -> Feed:
    mapping = policy.mapping
    size = CHECKED_IMAGES if mapping.image_shapes else CHECKED_VECTORS
    features = features_like_training(policy, folder, size)
    columns = columns_of(mapping)
    observed_masks = made_up_observed_masks(policy, size) if mapping.mask_key else []
    feed = {}
    for each in inputs:
        space = each.space
        shape = (size, *space.shape)
        if each.path is None and each.name == MEMORY_INPUT:
            values = np.zeros(shape)
        elif each.path is None:
            values = made_up_masks(policy, shape)
        elif mapping.mask_key and each.path[:1] == (mapping.mask_key,):
            values = observed_masks.pop(0)
        elif each.path in columns and isinstance(space, spaces.Box):
            values = (features[:, columns[each.path]] + each.origin).reshape(shape)
            if space.dtype.kind != "f":
                values = values.clip(space.low, space.high)
        else:
            space.seed(0)
            values = np.array([space.sample() for _ in range(size)])
        feed[each.name] = values.astype(space.dtype)
    return feed


def made_up_cases(policy: Policy, folder: Path, inputs: list[Input]) -> list[Case]:
    def case_of(feed: Feed) -> Case:
        return Case(feed, *policy.step(*assemble(policy, inputs, feed)))

    feed = made_up_feed(policy, folder, inputs)
    cases = [
        case_of(jax.tree.map(operator.itemgetter(rows), feed))
        for rows in (slice(1), slice(2), slice(None))
    ]
    for _ in range(CHECKED_STEPS - 1 if policy.memory_size else 0):
        feed = {name: np.roll(values, 1, axis=0) for name, values in feed.items()}
        cases.append(case_of(feed | {MEMORY_INPUT: np.asarray(cases[-1].memory)}))
    return cases


def simulated_case(policy: Policy, folder: Path, inputs: list[Input]) -> Case:
    """The environment's own first observations, and the actions that its run would take there."""
    module = policy.module
    flags = dataclasses.replace(policy.flags, num_envs=SIMULATED_INSTANCES, async_envs=False)
    require_trusted(folder, vars(flags), {})
    with contextlib.closing(Environment(module, open_source(module, flags, 0))) as env:
        raw = jax.device_get(env.first_step())
    step = make_step(env, raw, {})
    seen = env.add_frame(env.zeros(step.valid.shape), step.observation, ~step.valid)
    memory = module.fresh_memory(flags, env, env.num_envs)
    choose = jax.jit(functools.partial(choose_actions, module, env))
    with jax.default_matmul_precision("highest"):
        chosen, _ = choose(policy.agent, memory, seen, step.action_mask)
    feed = {}
    for each in inputs:
        if each.path is not None:
            values = functools.reduce(member, each.path, raw.observation)
        elif each.name == MASK_INPUT:
            values = step.action_mask[:, env.possible]
        else:
            values = np.zeros((env.num_envs, policy.memory_size))
        feed[each.name] = np.reshape(values, (-1, *each.space.shape)).astype(each.space.dtype)
    return Case(feed, env.decode(np.asarray(chosen)))


def error_between(space: Any, actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest, as a share of each action's range, or of its size where it has no bounds."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    actual = actual.reshape(len(actual), -1).astype(float)
    expected = expected.reshape(len(expected), -1).astype(float)
    if space.dtype.kind != "f":
        wrong = (actual != expected).any(axis=1).sum()  # Rounding can tip one choice that is level.
        return float(wrong > len(actual) // 100)
    scale = find_action_scale(space, starts_at_zero=False)
    span = 2 * np.where(scale.bounded, scale.reach, abs(expected).max(axis=0).clip(1))
    return float((abs(actual - expected) / np.where(span > 0, span, 1)).max())


def largest_error(policy: Policy, folder: Path, session: Any, inputs: list[Input]) -> float:
    cases = made_up_cases(policy, folder, inputs)
    try:
        with as_our_errors(policy.module):
            shared = policy.stepper.mapping
            if shared.players == 1 and not shared.team:
                cases.append(simulated_case(policy, folder, inputs))
    except (UsageError, RunError) as error:
        warn(f"The graph is checked on made-up observations alone, with no simulator. {error}")
    errors = []
    for case in cases:
        outputs = session.run(None, case.feed)
        for actual, part in zip(outputs, parts(policy.action_space, case.actions), strict=False):
            errors.append(error_between(part.space, actual, part.value))
        if case.memory is not None:
            relative = abs(outputs[-1] - case.memory) / (1 + abs(case.memory))
            errors.append(relative.max() / MEMORY_SLACK)
    return float(np.max(errors))
