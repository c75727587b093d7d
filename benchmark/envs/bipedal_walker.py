"""BipedalWalker-v3 in pure JAX, with gymnax's interface.

The bodies, motors, terrain, observations, reward and endings are those of Gymnasium's task, by
Oleg Klimov. The solver is not Box2D: docs/jax-environments.md says how closely the two agree.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from .batching import for_one_environment, short_loop, stored, total
from .rigid_bodies import (
    TOUCHING_GAP,
    Body,
    Contacts,
    Joints,
    Motion,
    Skeleton,
    advance,
    jolt,
    locate,
    mass_properties,
    move,
    point_velocity,
    turn,
)

PIXEL = 1 / 30  # metres: the task is drawn up in pixels
DURATION = 1 / 50  # seconds a step

# ---- The walker: a hull, and for each leg a thigh and a shin -------------------------------------

LIMB_LENGTH, THIGH_WIDTH, SHIN_WIDTH = 34 * PIXEL, 8 * PIXEL, 6.4 * PIXEL
HULL_CORNERS = PIXEL * np.array([-30 - 8j, 34 - 8j, 34 + 1j, 6 + 9j, -30 + 9j])
HIP, LIMB_TOP = -8j * PIXEL, 0.5j * LIMB_LENGTH
THIGHS, SHINS = [1, 3], [2, 4]


def limb(width: float, parent: int, hinge_on_parent: complex) -> Body:
    corners = [x * width / 2 + y * LIMB_TOP for x, y in [(-1, -1), (1, -1), (1, 1), (-1, 1)]]
    return Body(corners, 1.0, parent, hinge_on_parent, LIMB_TOP)


SKELETON = Skeleton(
    [
        Body(list(HULL_CORNERS), density=5.0),
        limb(THIGH_WIDTH, 0, HIP),
        limb(SHIN_WIDTH, 1, -LIMB_TOP),
        limb(THIGH_WIDTH, 0, HIP),
        limb(SHIN_WIDTH, 3, -LIMB_TOP),
    ]
)
HULL_ORIGIN = SKELETON.levers(0, 0)
HULL_CENTRE = SKELETON.levers(0, mass_properties(SKELETON.bodies[0])[1])
HULL_OUTLINE = np.array([SKELETON.levers(0, corner) for corner in HULL_CORNERS])
# Heel, toe and kneecap: the corners of a shin that can reach the ground.
SHIN_POINTS = np.array(
    [[SKELETON.levers(shin, SKELETON.bodies[shin].corners[i]) for shin in SHINS] for i in range(3)]
)
SHIN_ARMS = SHIN_POINTS - np.array([SKELETON.levers(shin, 0) for shin in SHINS])  # from its centre
FRICTION = (2.5 * 0.2) ** 0.5  # Box2D's blend of the ground's and a leg's

# Joints are arranged as (hip or knee, leg, 1). A joint's angle is its body's less its parent's,
# and is measured from the pose in which the walker is built, with its thighs a little apart.
ANGLES = np.eye(7, dtype=np.float32)[:, 2:, None]
AXES = np.stack([ANGLES[:, THIGHS] - ANGLES[:, [0]], ANGLES[:, SHINS] - ANGLES[:, THIGHS]])
BUILT_ANGLES = np.array([[[-0.05], [0.05]], [[0], [0]]], np.float32)
LOWER_LIMIT = BUILT_ANGLES + np.array([[[-0.8]], [[-1.6]]], np.float32)
UPPER_LIMIT = BUILT_ANGLES + np.array([[[1.1]], [[-0.1]]], np.float32)
MOTOR_SPEED = np.array([[[4]], [[6]]], np.float32)
MOTOR_TORQUE = 80.0

# ---- The ground ----------------------------------------------------------------------------------

GROUND_POINTS, FLAT_POINTS, GROUND_STEP, GROUND_LEVEL = 200, 20, 14 * PIXEL, 100 * PIXEL
FINISH_LINE = (GROUND_POINTS - 10) * GROUND_STEP
LIDAR_RANGE, LIDAR_ANGLES = 160 * PIXEL, 0.15 * np.arange(10, dtype=np.float32)
LIDAR_POINTS = 14  # enough of the ground to span the range


def make_terrains(count: int, random: np.random.Generator) -> np.ndarray:
    """Heights, (count, points): a flat start, then a random slope that is drawn back to level."""
    heights = np.full((count, GROUND_POINTS + LIDAR_POINTS), GROUND_LEVEL)
    slope, until_pause = np.zeros(count), random.integers(5, 10, count)
    for point in range(FLAT_POINTS + 1, GROUND_POINTS):
        # Where the hardcore task would place an obstacle, this one keeps its slope for a point.
        until_pause -= 1
        paused = until_pause == 0
        until_pause[paused] = random.integers(5, 10, paused.sum())
        pull = 0.01 * np.sign(GROUND_LEVEL - heights[:, point - 1])
        slope = np.where(paused, slope, 0.8 * slope + pull + random.uniform(-1, 1, count) * PIXEL)
        heights[:, point] = heights[:, point - 1] + np.where(paused, 0, slope)
    heights[:, GROUND_POINTS:] = -100  # The world ends, and the lidar sees nothing there.
    return heights.astype(np.float32)


class Ground(NamedTuple):
    """The heights of all terrains end to end, and where each environment's terrain begins."""

    heights: Array
    start: Array

    def height(self, point: Array) -> Array:
        return self.heights.at[self.start + point].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    def clearance(self, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """The distance above the ground, and the ground's normal."""
        point = stored(point_before(x))
        left = self.height(point)
        slope = (self.height(point + 1) - left) / GROUND_STEP
        upward = jax.lax.rsqrt(1 + slope**2)
        return (y - left - slope * (x - point * GROUND_STEP)) * upward, -slope * upward, upward

    def lidar(self, x: Array, y: Array) -> Array:
        """How far along each ray the ground first lies, as a share of the range: (rays, envs)."""
        points = stored(point_before(x) + np.arange(LIDAR_POINTS)[:, None])
        ahead, below = stored((points * GROUND_STEP - x, y - self.height(points)))
        forward, downward = np.sin(LIDAR_ANGLES)[:, None], np.cos(LIDAR_ANGLES)[:, None]

        def meet_segment(index: int, nearest: Array) -> Array:
            left, right = (downward * ahead[i] - forward * below[i] for i in (index, index + 1))
            area = ahead[index + 1] * below[index] - ahead[index] * below[index + 1]
            share = area / ((right - left) * LIDAR_RANGE)
            crosses = (left <= 0) & (right > 0) & (share > 0) & (share < nearest)
            return jnp.where(crosses, share, nearest)

        unseen = jnp.ones((len(LIDAR_ANGLES), len(x)))
        return short_loop(LIDAR_POINTS - 1, meet_segment, unseen)


def point_before(x: Array) -> Array:
    return jnp.clip((x / GROUND_STEP).astype(int), 0, GROUND_POINTS - 2)


# ---- The start -----------------------------------------------------------------------------------

# The task builds the walker with straight legs and its feet underground. These constants are read
# from envpool's observations: the state after a reset, and the poses after the first step.
FIRST_OBSERVATION = np.array(
    [
        *(0.0027, 0, 0, -0.016, 0.0922, 0, 0.8601, 0, 1, 0.0326, 0, 0.8537, 0, 1),
        *np.minimum(0.4408 / np.cos(LIDAR_ANGLES), 1),
    ],
    np.float32,
)
START_ANGLES = np.array([0.0027, 0.045, -0.095, 0.085, -0.061], np.float32)
START_VELOCITY = np.array([0, -0.2, 0, 0, 0, 0, 0], np.float32)
FOLDED_LEG, STRAIGHT_LEG = np.array([0.41, -0.51]), np.array([0.03, 0.1])  # thigh and shin
LARGEST_PUSH = 5.0  # newtons, for one step
VELOCITY_SCALE = 0.3 * np.array([600, 400], np.float32) * PIXEL * DURATION


def centre_of_mass(angles: np.ndarray, hull_height: float) -> complex:
    hull = complex(FLAT_POINTS * GROUND_STEP / 2, GROUND_LEVEL + hull_height)
    return hull - np.sum(HULL_ORIGIN * np.exp(1j * angles))


def untangle(position: Array, knee_actions: Array) -> Array:
    """In the first step Box2D frees each foot from the ground by snapping the leg either straight
    or folded, as the knee's motor leans. A policy must have met both to start well there."""
    legs = [
        jnp.where(knee < 0.1, FOLDED_LEG[:, None], STRAIGHT_LEG[:, None]) for knee in knee_actions
    ]
    height = centre_of_mass(np.r_[0, FOLDED_LEG, FOLDED_LEG], hull_height=2.38).imag
    return jnp.concatenate(
        [position[:1], jnp.full_like(position[:1], height), position[2:3], *legs]
    )


# ---- The task ------------------------------------------------------------------------------------

FALL = -100.0  # its reward


@dataclasses.dataclass(frozen=True)
class Params:
    max_episode_steps: int = 1600
    shove: float = 0.0  # metres per second: the deviation of a sudden change in the forward speed


class State(NamedTuple):
    motion: Motion
    touched_edges: Array  # (points, legs): the piece of ground under each point, or -1 in the air
    ground_contact: Array  # (legs,)
    terrain: Array
    time: Array


def potential(motion: Motion) -> Array:
    """The reward is the change in this: forward progress, with a level hull."""
    x, _ = locate(turn(HULL_ORIGIN, motion), motion)
    return 130 * PIXEL * x - 5 * jnp.abs(motion.position[2])


def edges_under(x: Array, edges_before: Array) -> Array:
    """A point stays on its piece of ground until it is clear of that piece's end."""
    stays = jnp.abs(x - (edges_before + 0.5) * GROUND_STEP) < GROUND_STEP / 2 + TOUCHING_GAP
    return jnp.where(stays, edges_before, point_before(x))


def landing_spins(motion: Motion, contacts: Contacts, landed: Array) -> Array:
    """What a landing adds to each knee's speed, for the one observation that follows it."""
    arm_x, arm_y = turn(SHIN_ARMS, motion)
    velocity = point_velocity((contacts.arm_x, contacts.arm_y), motion)
    shin, arm = SKELETON.bodies[SHINS[0]], (total(arm_x), total(arm_y))
    spins = jnp.where(landed, jolt(shin, arm, velocity, contacts, FRICTION), 0)
    return total(spins) / jnp.maximum(total(landed.astype(int)), 1)


def sense_contact(contact: Array, edges_before: Array, edges: Array) -> Array:
    """The task sets a leg's flag when it meets a piece of ground and clears it when it leaves one,
    even if it still stands on another. Policies come to rely on that."""

    def any_missing(edges: Array, others: Array) -> Array:
        return total((edges >= 0) & ~total(edges == others[:, None]))  # Sums of truths are "or".

    return (contact | any_missing(edges, edges_before)) & ~any_missing(edges_before, edges)


def observe(motion: Motion, contact: Array, jolts: Array, ground: Ground) -> Array:
    """(24, envs): the hull, then each leg, then the lidar."""
    angles = total((AXES * motion.position[:, None]).swapaxes(0, 1)) - BUILT_ANGLES
    speeds = total((AXES * motion.velocity[:, None]).swapaxes(0, 1)) / MOTOR_SPEED
    knee_speeds = speeds[1] + jolts / MOTOR_SPEED[1]
    legs = jnp.stack([angles[0], speeds[0], angles[1] + 1, knee_speeds, contact], axis=1)
    forward, upward = point_velocity(turn(HULL_CENTRE, motion), motion)
    spin = 2 * DURATION * motion.velocity[2]
    hull = [motion.position[2], spin, VELOCITY_SCALE[0] * forward, VELOCITY_SCALE[1] * upward]
    lidar = ground.lidar(*stored(locate(turn(HULL_ORIGIN, motion), motion)))
    return jnp.concatenate([jnp.stack(hull), legs.reshape(10, -1), lidar])


def joints_driven_by(actions: Array) -> Joints:
    """actions: (joints, legs, envs). The sign sets a motor's way, and the size its torque."""
    speeds = jnp.sign(actions) * MOTOR_SPEED
    torques = MOTOR_TORQUE * jnp.abs(actions)
    return Joints(AXES, LOWER_LIMIT, UPPER_LIMIT, speeds, torques)


def judge(before: Motion, after: Motion, action: Array, ground: Ground) -> tuple[Array, Array]:
    """The reward for a step, and whether the episode has terminated."""
    x, _ = locate(turn(HULL_ORIGIN, after), after)
    outline = stored(locate(turn(HULL_OUTLINE, after), after))
    hull_gaps, _, _ = ground.clearance(*outline)
    fell = total(hull_gaps < TOUCHING_GAP) | (x < 0)
    effort = 0.00035 * MOTOR_TORQUE * total(jnp.abs(action))
    reward = jnp.where(fell, FALL, potential(after) - potential(before) - effort)
    return reward, fell | (x > FINISH_LINE)


def simulate(heights: np.ndarray, state: State, action: Array) -> tuple[State, Array, Array, Array]:
    """One step of many environments, which lie along the last axis of every array."""
    ground = Ground(jnp.asarray(heights.ravel()), state.terrain * heights.shape[1])
    before = state.motion
    action = jnp.clip(action, -1, 1)
    by_joint = action.reshape(2, 2, -1).swapaxes(0, 1)
    joints = joints_driven_by(by_joint)
    arms = turn(SHIN_POINTS, before)
    points = stored(locate(arms, before))
    contacts = stored(Contacts(*arms, *ground.clearance(*points)))

    motion, position, landed = advance(SKELETON, before, joints, contacts, FRICTION, DURATION)
    jolts = stored(landing_spins(motion, contacts, landed))
    position = jnp.where(state.time == 0, untangle(position, by_joint[1]), position)
    motion, landed = stored((move(SKELETON, motion, position), landed))
    reward, terminated = judge(before, motion, action, ground)

    landing_x, _ = locate(turn(SHIN_POINTS, motion), motion)
    edges = edges_under(jnp.where(landed, landing_x, points[0]), state.touched_edges)
    edges = stored(jnp.where(landed | (contacts.gap < TOUCHING_GAP), edges, -1))
    contact = stored(sense_contact(state.ground_contact, state.touched_edges, edges))

    state = State(motion, edges, contact, state.terrain, state.time + 1)
    return state, observe(motion, contact, jolts, ground), reward, terminated


def shoved(state: State, size: float, key: Array) -> State:
    """About once a second, without warning. The task itself has no such disturbance."""
    when, how = jax.random.uniform(key, (2,), minval=1e-6)
    change = jnp.where(when < DURATION, size * jax.scipy.special.ndtri(how), 0)
    velocity = state.motion.velocity + change * (np.arange(7) == 0)
    return state._replace(motion=state.motion._replace(velocity=velocity))


class BipedalWalker:
    default_params = Params()

    def __init__(self, num_terrains: int = 2048, terrain_seed: int = 0) -> None:
        """Episodes draw from a bank of ready-made terrains, so a reset costs almost nothing."""
        self.terrains = make_terrains(num_terrains, np.random.default_rng(terrain_seed))
        self.simulate = for_one_environment(partial(simulate, self.terrains))

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (24,))

    def action_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-1, 1, (4,))

    def reset(self, key: Array, params: Params = default_params) -> tuple[Array, State]:
        # This runs at every step, and a key's two words are as random as any drawn from it.
        push, terrain = jax.random.key_data(key)
        shove = (push / 2.0**31 - 1) * LARGEST_PUSH * DURATION / SKELETON.mass
        centre = centre_of_mass(START_ANGLES, hull_height=2.351)
        motion = Motion(
            position=jnp.array([centre.real, centre.imag, *START_ANGLES], jnp.float32),
            velocity=START_VELOCITY + shove * (np.arange(7) == 0),
            cosine=jnp.array(np.cos(START_ANGLES)),
            sine=jnp.array(np.sin(START_ANGLES)),
            momentum=jnp.zeros(5),
            impulses=jnp.zeros((8, 2)),
        )
        observation = FIRST_OBSERVATION + VELOCITY_SCALE[0] * shove * (np.arange(24) == 2)
        state = State(
            motion=motion,
            touched_edges=jnp.full((3, 2), -1, jnp.int32),
            ground_contact=jnp.zeros(2, bool),
            terrain=(terrain % len(self.terrains)).astype(int),
            time=jnp.int32(0),
        )
        return observation, state

    def step(self, key: Array, state: State, action: Array, params: Params = default_params) -> Any:
        """At an episode's end, the observation and the state returned are the next episode's."""
        if isinstance(params.shove, Array) or params.shove:
            state = shoved(state, params.shove, jax.random.fold_in(key, 1))
        state, final_observation, reward, terminated = self.simulate(state, action)
        truncated = state.time >= params.max_episode_steps
        choose = partial(jnp.where, terminated | truncated)
        observation, state = jax.tree.map(choose, self.reset(key), (final_observation, state))
        fell = reward == FALL
        info = {
            "final_observation": final_observation,
            "fell": fell,
            "is_success": terminated & ~fell,
        }
        return observation, state, reward, terminated, truncated, info
