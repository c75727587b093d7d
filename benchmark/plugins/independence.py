"""Make Gymnasium instances independent of each other, and check that they are."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import itertools
import random
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ..errors import require
from .actions import MASK_KEY
from .env_errors import FAULT_KEY

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
OPAQUE_TYPES = (type, ModuleType, EnvSpec, *GENERATORS)  # whose contents are no instance's own
MOST_OBJECTS = 5000  # that are searched for an instance, the nearest first
TRIAL_STEPS = 5
REPEATS = 20  # of a trial that shows a dependence, before that is believed
SHARED_CLAUSE = (
    "its instances are not independent: {}. Make each instance with a task, a simulator and "
    "a state of its own, or give --async-envs"
)


def seed_global_streams(seed: int) -> None:
    """Seed the global generators, on which some environments draw."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def seeded_global_streams(seed: int) -> Iterator[None]:
    """Seed `random` and `np.random`, and afterwards let them go on as if nothing had drawn."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    seed_global_streams(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def contents_of(holder: Any) -> list[Any]:
    """List what an object holds. Of a function's globals, only environments count."""
    if isinstance(holder, OPAQUE_TYPES):
        return []
    if not isinstance(holder, FunctionType):
        return gc.get_referents(holder)
    named = map(holder.__globals__.get, holder.__code__.co_names)
    environments = [value for value in named if isinstance(value, gymnasium.Env)]
    return [holder.__closure__, holder.__defaults__, *environments]


def objects_in(env: gymnasium.Env) -> list[Any]:
    """List the objects that an instance holds, through attributes, containers and closures."""
    found = [env]
    seen = {id(env)}
    for holder in found:
        for part in contents_of(holder)[: MOST_OBJECTS - len(found)]:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def reseed_generators(env: gymnasium.Env, seed: int) -> None:
    """Mix a seed into each generator that an instance holds, which `reset(seed)` may not reach.

    Copies of one generator then part ways, and one that is shared is not wound back.
    """
    for generator in objects_in(env):
        if isinstance(generator, GENERATORS):
            entropy = [seed, int(generator.random() * 2**53)]
            words = np.random.SeedSequence(entropy).generate_state(4)
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                bits.state = type(bits)(words).state  # type: ignore[arg-type]
            else:
                generator.seed(int(words[0]))


def copy_environment(env: gymnasium.Env) -> gymnasium.Env:
    """Make a deep copy, in which closures refer to the copy's parts and not to the original's."""
    memo: dict[int, Any] = {}
    cells: list[tuple[CellType, CellType]] = []  # each closure's, with the copy's
    for function in objects_in(env):
        if isinstance(function, FunctionType) and function.__closure__:
            closure = tuple(CellType() for _ in function.__closure__)
            twin = FunctionType(function.__code__, function.__globals__, closure=closure)
            twin.__defaults__ = function.__defaults__
            twin.__kwdefaults__ = function.__kwdefaults__
            vars(twin).update(vars(function))
            memo[id(function)] = twin
            cells += zip(function.__closure__, closure, strict=True)
    copied = copy.deepcopy(env, memo)
    for cell, twin_cell in cells:
        with contextlib.suppress(ValueError):  # The cell is empty.
            twin_cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
    return copied


def trial_episode(instance: Any, seed: int, action_seed: int) -> Iterator[Any]:
    """Reset a TidyInstance and take a few random actions."""
    choices = np.random.default_rng(action_seed)
    with seeded_global_streams(seed):
        observation, info = instance.reset(seed=seed)
    yield copy.deepcopy(observation)
    for index in range(TRIAL_STEPS):
        action = instance.random_action(choices, info.get(MASK_KEY))
        with seeded_global_streams(seed + 1 + index):
            observation, reward, terminated, truncated, info = instance.step(action)
        yield copy.deepcopy(observation), reward, terminated
        if terminated or truncated or FAULT_KEY in info:
            return


def are_equal(first: Any, second: Any) -> bool:
    one, other = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def trial_beside(first: Any, second: Any, other_seed: int | None, seed: int = 0) -> list[Any]:
    """Play one instance's trial in turns with another's, if that is given a seed."""
    others: Iterator = itertools.repeat(None)
    if other_seed is not None:
        others = trial_episode(second, other_seed, action_seed=other_seed)
    return [result for _, result in zip(others, trial_episode(first, seed, 0), strict=False)]


def agree(first: list[Any], second: list[Any]) -> bool:
    return all(map(are_equal, first, second))


def depends_on(trial: Callable, one: int | None, other: int | None) -> bool:
    """Tell whether a trial always gives one result for one argument, and another for the other."""
    results = {one: trial(one), other: trial(other)}
    if agree(results[one], results[other]):
        return False
    # A task may differ by chance or by its count of episodes, but not in this irregular order.
    order = random.Random(0).choices([one, other], k=REPEATS)
    return all(agree(results[argument], trial(argument)) for argument in order)


def is_moved_by(first: Any, second: Any) -> bool:
    """Tell whether one instance's steps change another, beyond taking draws from its generator."""
    trial = functools.partial(trial_beside, first, second)
    if any(depends_on(trial, 100, other) for other in (200, 300, 400)):
        return True
    alone = trial(None)
    if agree(alone, trial(100)):
        return False
    is_random = not all(agree(alone, trial(None, seed)) for seed in range(1, REPEATS))
    return not is_random and depends_on(trial, None, 100)


def require_independent(first: Any, second: Any) -> None:
    """Refuse two TidyInstances that hold one environment, or where one's steps move the other."""
    held = {id(each) for each in objects_in(first.env) if isinstance(each, gymnasium.Env)}
    shared = [type(each).__name__ for each in objects_in(second.env) if id(each) in held]
    require(not shared, SHARED_CLAUSE.format(f"they all use the same {', '.join(shared)}"))
    require(not is_moved_by(first, second), SHARED_CLAUSE.format("stepping one changes another"))
