"""A task's reward as a function of two goals, and the check that it is the reward that it gives."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import require
from .space_parts import numpy_of

GOAL_KEYS = ("achieved_goal", "desired_goal")
NUDGE = 1e-4  # of a distance, which float32 can move across a threshold
NO_HINDSIGHT = "or give --her-goals 0"

GoalFunction = Callable[[Any, Any], Any]  # of two batches of goals, which gives (batch,)
Judge = Callable[[Array, Array], tuple[Array, Array]]  # the same, for a reward and being reached


def has_goal_keys(space: Any) -> bool:
    if not isinstance(space, spaces.Dict) or not set(GOAL_KEYS) <= space.keys():
        return False
    achieved, desired = (space[key] for key in GOAL_KEYS)
    return isinstance(achieved, spaces.Box | spaces.MultiBinary) and achieved.shape == desired.shape


def make_judge(reward_of: GoalFunction, has_ended: GoalFunction | None) -> Judge:
    """Make a judge. Unless the task says, a goal is reached if it pays as a perfect match does."""

    def judge(achieved: Any, goal: Any) -> tuple[Any, Any]:
        numpy = numpy_of(achieved)
        reward = numpy.asarray(reward_of(achieved, goal), "float32")
        if has_ended:
            return reward, numpy.asarray(has_ended(achieved, goal), bool)
        return reward, reward >= numpy.asarray(reward_of(goal, goal), "float32")

    return judge


def with_two_arguments(method: Callable, params: Any = None) -> Callable:
    """Supply a method's third argument: an empty info on Gymnasium, or a JAX task's params."""
    names = list(inspect.signature(method).parameters)
    third = [] if len(names) == 2 else [params if names[2:3] == ["params"] else {}]
    return lambda achieved, goal: method(achieved, goal, *third)


class BatchedMethod:
    """Calls a method with a whole batch, once that has been seen to give what single calls give."""

    def __init__(self, method: Callable) -> None:
        self.method = with_two_arguments(method)
        self.takes_batches: bool | None = None

    def in_turn(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.array(list(map(self.method, achieved, goal))).reshape(len(goal))

    def __call__(self, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if self.takes_batches:
            return np.reshape(self.method(achieved, goal), len(goal))
        expected = self.in_turn(achieved, goal)
        if self.takes_batches is None and len(np.unique(expected)) > 1:  # or a constant would pass
            try:
                at_once = np.reshape(self.method(achieved, goal), len(goal))
                self.takes_batches = np.allclose(at_once, expected)
            except Exception:  # It may fail in any way, since it was never meant for batches.
                self.takes_batches = False
        return expected


def judge_on_host(judge: Judge, space: Any, note_fault: Callable[[Exception], None]) -> Judge:
    """Call a NumPy judge from compiled code, with goals in the type that their space declares."""

    def on_host(achieved: Array, goal: Array) -> tuple[Any, Any]:
        both: Any = [np.array(each, space.dtype) for each in (achieved, goal)]
        try:
            return judge(*both)
        except Exception as error:
            note_fault(error)
            return np.zeros(len(goal), "float32"), np.zeros(len(goal), bool)

    def in_compiled_code(achieved: Array, goal: Array) -> tuple[Array, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(goal.shape[:1], dtype) for dtype in ("float32", bool))
        return jax.pure_callback(on_host, shapes, achieved, goal)

    return in_compiled_code


def inspect_goals(env: Any, before: Any, steps: Any) -> dict[str, Array]:
    """Find the step of a rollout at which the reward function was furthest from the real reward.

    A task that moves its goal may pay for the one before the step, or the one after.
    """
    achieved, desired = (env.layout[key] for key in GOAL_KEYS)
    vectors = env.split(steps.observation).vector
    earlier = jnp.concatenate([env.split(before.observation).vector[None], vectors[:-1]])
    goals = jnp.stack([vectors[..., desired], earlier[..., desired]])
    stretches = np.array([1, 1 - NUDGE, 1 + NUDGE], "float32").reshape(3, 1, 1, 1, 1)
    nudged = vectors[..., achieved] + (stretches - 1) * (vectors[..., achieved] - goals)
    rewards, reached = env.judge(nudged, jnp.broadcast_to(goals, nudged.shape))

    outside = jnp.maximum(rewards.min(axis=0) - steps.reward, steps.reward - rewards.max(axis=0))
    excess = outside.min(axis=0) - NUDGE * (1 + abs(steps.reward))
    excess = jnp.where(steps.valid, excess, 0).ravel()
    worst = excess.argmax()
    has_won = steps.terminated & (steps.report["is_success"] > 0)
    return {
        "excess": excess[worst],  # over what rounding explains
        "given": steps.reward.ravel()[worst],
        "computed": rewards[0, 0].ravel()[worst],
        "unexplained_successes": jnp.sum(has_won & ~reached.any(axis=(0, 1))),
    }


def check_goals(findings: dict[str, np.ndarray]) -> None:
    """Refuse a reward function that `inspect_goals` found to be wrong on any device."""
    worst = findings["excess"].argmax()
    require(
        findings["excess"].max() <= 0,
        f"it gave the reward {findings['given'].flat[worst]:g} where its compute_reward gives "
        f"{findings['computed'].flat[worst]:g}, so other goals would get wrong rewards. Make the "
        f"two agree, {NO_HINDSIGHT}",
    )
    require(
        not findings["unexplained_successes"].any(),
        "its episodes end on a success that its reward does not show, so other goals would not "
        f"end them. Add compute_terminated(achieved_goal, desired_goal, info), {NO_HINDSIGHT}",
    )
