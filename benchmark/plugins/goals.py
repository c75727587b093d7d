"""A task's reward as a function of two goals, and whether hindsight replay can rely on it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import UsageError, require
from .space_parts import bounds, numpy_of

GOAL_KEYS = ("achieved_goal", "desired_goal")
NUDGE = 1e-4  # of a distance, which float32 can move across a threshold
NO_HINDSIGHT = "or give --her-goals 0, which --resume takes too"
PROBE_DISTANCE = 1e-3  # from a goal, within which a sparse reward is that of a perfect match

GoalFunction = Callable[[Any, Any], Any]  # of two batches of goals, which gives (batch,)


class EmptyInfo(dict):
    """Stands in for the info of a step that never happened, and notes whether it is read."""

    was_read = False

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return False

    def __missing__(self, key: object) -> Any:
        self.was_read = True
        raise KeyError(key)

    def get(self, key: object, default: Any = None) -> Any:
        self.was_read = True
        return default


@dataclasses.dataclass
class Judge:
    """Gives the reward for any goal, and whether that goal is reached."""

    reward_of: GoalFunction
    has_ended: GoalFunction | None  # None if the task does not say when a goal ends an episode
    info: EmptyInfo = dataclasses.field(default_factory=EmptyInfo)  # which those two are given

    def __call__(self, achieved: Any, goal: Any) -> tuple[Any, Any]:
        """Unless the task says, a goal is reached if it pays as a perfect match does."""
        numpy = numpy_of(achieved)
        reward = numpy.asarray(self.reward_of(achieved, goal), "float32")
        if self.has_ended:
            return reward, numpy.asarray(self.has_ended(achieved, goal), bool)
        return reward, reward >= numpy.asarray(self.reward_of(goal, goal), "float32")

    def compiled(self, achieved: Array, goal: Array) -> tuple[Array, Array]:
        return self(achieved, goal)


@dataclasses.dataclass(kw_only=True)
class HostJudge(Judge):
    """Calls NumPy functions from compiled code, with goals in the type that their space has."""

    dtype: np.dtype
    note_fault: Callable[[Exception], None]

    def on_host(self, achieved: Array, goal: Array) -> tuple[Any, Any]:
        try:
            return self(np.array(achieved, self.dtype), np.array(goal, self.dtype))
        except Exception as error:
            clause = f"its reward for another goal raised {error!r}. Fix that, {NO_HINDSIGHT}"
            self.note_fault(UsageError(clause))
            return np.zeros(len(goal), "float32"), np.zeros(len(goal), bool)

    def compiled(self, achieved: Array, goal: Array) -> tuple[Array, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(goal.shape[:1], dtype) for dtype in ("float32", bool))
        return jax.pure_callback(self.on_host, shapes, achieved, goal)


def has_goal_keys(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and set(GOAL_KEYS) <= space.keys()


def goal_obstacle(env: Any) -> str | None:
    """Say why a task's spaces or flags leave no reward to compute for another goal, if they do."""
    if not has_goal_keys(env.observation_space):
        return "it has no goals"
    achieved, desired = (env.observation_space[key] for key in GOAL_KEYS)
    if not isinstance(achieved, spaces.Box | spaces.MultiBinary) or env.is_image(achieved):
        return "its goals are not vectors"
    if type(achieved) is not type(desired) or achieved.shape != desired.shape:
        return "its two goals have different shapes"
    return "actions are repeated" if env.flags.action_repeat > 1 else None


def is_goal_hidden(flags: Any) -> bool:
    return bool(flags.actor_keys) and "desired_goal" not in flags.actor_keys


def probe_obstacle(judge: Judge, space: Any) -> str | None:
    """Try a judge beside a goal, and say what relabelling would have to guess, if anything."""
    goal = np.clip(0.5, *bounds(space)).reshape(1, *space.shape).astype(space.dtype)
    beside = (goal + PROBE_DISTANCE).astype(space.dtype)
    try:
        _, is_reached = judge(beside, goal)
    except Exception as error:  # The task's own code may fail in any way.
        if not judge.info.was_read:
            return f"its compute_reward raised {error!r:.80}"
    if judge.info.was_read:
        return "its compute_reward reads info, which another goal would not have"
    if not (judge.has_ended or is_reached.all()):
        return "its reward is dense, and no compute_terminated says where an episode would end"
    return None


def hindsight_obstacle(env: Any) -> str | None:
    """Say why hindsight replay could make this task worse, or return None if it is safe."""
    if obstacle := goal_obstacle(env):
        return obstacle
    if is_goal_hidden(env.flags):
        return "the actor does not see desired_goal"
    if not env.has_goals:
        return "the task offers no compute_reward"
    return probe_obstacle(env.goal_judge, env.observation_space["achieved_goal"])


def describe_hindsight(env: Any) -> list[str]:
    """Say whether goals are relabelled, if the task has some and the algorithm can."""
    if not (hasattr(env.flags, "relabels_goals") and has_goal_keys(env.observation_space)):
        return []
    if env.flags.relabels_goals:
        return ["hindsight replay on"]
    obstacle = hindsight_obstacle(env)
    return [f"hindsight replay off, as {obstacle}" if obstacle else "hindsight replay off"]


def require_relabelling(env: Any) -> None:
    """Refuse a new run that was told to relabel goals, if that cannot be right."""
    is_hidden = env.has_goals and is_goal_hidden(env.flags) and not env.flags.resume
    remedy = f"Add it to --actor-keys, {NO_HINDSIGHT}."
    require(not is_hidden, f"Hindsight replay needs an actor that sees desired_goal. {remedy}")


def with_two_arguments(method: Callable, info: EmptyInfo, params: Any = None) -> Callable:
    """Supply a method's third argument: an empty info on Gymnasium, or a JAX task's params."""
    names = list(inspect.signature(method).parameters)
    third = [] if len(names) == 2 else [params if names[2:3] == ["params"] else info]
    return lambda achieved, goal: method(achieved, goal, *third)


class BatchedMethod:
    """Calls a method with a whole batch, once that has been seen to give what single calls give."""

    def __init__(self, method: Callable, info: EmptyInfo) -> None:
        self.method = with_two_arguments(method, info)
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
