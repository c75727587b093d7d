"""BipedalWalker-v3 in pure JAX, with gymnax's interface.

The bodies, motors, terrain, observations, reward and endings are those of Gymnasium's task, by
Oleg Klimov. The solver is not Box2D: docs/jax-environments.md says how closely the two agree.

`simulate` is one step. It builds on rigid_bodies.py, impulse_solver.py and walker_terrain.py.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from .batching import for_one_environment, stored, total
from .impulse_solver import TOUCHING_GAP, Contacts, Joints, impact_spin, solve_step
from .rigid_bodies import (
    ANGULAR,
    Body,
    Motion,
    Skeleton,
    Vector,
    X,
    locate,
    mass_properties,
    move,
    point_position,
    point_velocity,
    rotate,
)
from .walker_terrain import (
    FLAT_POINTS,
    GROUND_LEVEL,
    GROUND_POINTS,
    GROUND_STEP,
    LIDAR_ANGLES,
    PIXEL,
    Ground,
    edge_under,
    make_terrains,
)

DURATION = 1 / 50  # of a step, in seconds

# ---- The walker: a hull, and for each leg a thigh and a shin -------------------------------------

HULL = 0  # among the bodies
THIGHS = [1, 3]
SHINS = [2, 4]
COORDINATES = 7  # x and y, and five angles
HULL_ANGLE = 2  # among those

HULL_CORNERS = PIXEL * np.array([-30 - 8j, 34 - 8j, 34 + 1j, 6 + 9j, -30 + 9j])
HIP = -8j * PIXEL  # on the hull
LIMB_LENGTH = 34 * PIXEL
LIMB_TOP = 0.5j * LIMB_LENGTH
THIGH_WIDTH = 8 * PIXEL
SHIN_WIDTH = 6.4 * PIXEL
FRICTION = (2.5 * 0.2) ** 0.5  # Box2D's blend of the ground's and a leg's


def limb(width: float, parent: int, hinge_on_parent: complex) -> Body:
    """Make a rectangle that hangs from the middle of its top."""
    signs = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    corners = [right * width / 2 + up * LIMB_TOP for right, up in signs]
    return Body(corners, 1.0, parent, hinge_on_parent, hinge=LIMB_TOP)


SKELETON = Skeleton(
    [
        Body(list(HULL_CORNERS), density=5.0),
        limb(THIGH_WIDTH, HULL, HIP),
        limb(SHIN_WIDTH, THIGHS[0], -LIMB_TOP),
        limb(THIGH_WIDTH, HULL, HIP),
        limb(SHIN_WIDTH, THIGHS[1], -LIMB_TOP),
    ]
)
SHIN = SKELETON.bodies[SHINS[0]]


def on_both_shins(point: complex) -> np.ndarray:
    return np.array([SKELETON.levers(shin, point) for shin in SHINS])


# The levers of the points that the task needs
HULL_ORIGIN = SKELETON.levers(HULL, 0)
HULL_CENTRE = SKELETON.levers(HULL, mass_properties(SKELETON.bodies[HULL]).centre)
HULL_OUTLINE = np.array([SKELETON.levers(HULL, corner) for corner in HULL_CORNERS])
# The heel, the toe and the kneecap are the corners of a shin that can reach the ground.
SHIN_POINTS = np.array([on_both_shins(corner) for corner in SHIN.corners[:3]])
SHIN_POINTS_FROM_CENTRE = SHIN_POINTS - on_both_shins(0)

# ---- Its joints, which are arranged as (hip or knee, leg, envs) ----------------------------------

HIPS = 0
KNEES = 1


def for_each_joint(hip: float, knee: float) -> np.ndarray:
    return np.array([hip, knee], np.float32).reshape(2, 1, 1)


# A joint's angle is its body's less its parent's.
BODY_ANGLES = np.eye(COORDINATES, dtype=np.float32)[:, ANGULAR, None]
HIP_JACOBIAN = BODY_ANGLES[:, THIGHS] - BODY_ANGLES[:, [HULL]]
KNEE_JACOBIAN = BODY_ANGLES[:, SHINS] - BODY_ANGLES[:, THIGHS]
JOINT_JACOBIAN = np.stack([HIP_JACOBIAN, KNEE_JACOBIAN])

# The task measures angles from the pose in which it builds the walker, with the thighs apart.
BUILT_ANGLES = np.array([[[-0.05], [0.05]], [[0], [0]]], np.float32)
LOWER_LIMIT = BUILT_ANGLES + for_each_joint(hip=-0.8, knee=-1.6)
UPPER_LIMIT = BUILT_ANGLES + for_each_joint(hip=1.1, knee=-0.1)
MOTOR_SPEED = for_each_joint(hip=4, knee=6)
MOTOR_TORQUE = 80.0


def joint_values(coordinates: Array) -> Array:
    """Turn a position into the joints' angles, or a velocity into their speeds."""
    terms = JOINT_JACOBIAN * coordinates[:, None]
    return total(terms.swapaxes(0, 1))


def joints_driven_by(actions: Array) -> Joints:
    """An action's sign sets its motor's direction, and its size the torque."""
    speeds = jnp.sign(actions) * MOTOR_SPEED
    torques = MOTOR_TORQUE * jnp.abs(actions)
    return Joints(JOINT_JACOBIAN, LOWER_LIMIT, UPPER_LIMIT, speeds, torques)


# ---- The start -----------------------------------------------------------------------------------

# The task builds the walker with straight legs and its feet underground. These constants are read
# from envpool's observations: the state after a reset, and the poses after the first step.
FIRST_OBSERVATION = np.concatenate(
    [
        [0.0027, 0, 0, -0.016],  # the hull
        [0.0922, 0, 0.8601, 0, 1],  # one leg
        [0.0326, 0, 0.8537, 0, 1],  # the other
        np.minimum(0.4408 / np.cos(LIDAR_ANGLES), 1),
    ],
    dtype=np.float32,
)
FORWARD_SPEED = 2  # its index in an observation
START_ANGLES = np.array([0.0027, 0.045, -0.095, 0.085, -0.061], np.float32)
START_VELOCITY = np.array([0, -0.2, 0, 0, 0, 0, 0], np.float32)
FOLDED_LEG = np.array([0.41, -0.51])  # the angles of the thigh and the shin
STRAIGHT_LEG = np.array([0.03, 0.1])
LARGEST_PUSH = 5.0  # newtons, forwards or backwards, for one step
IS_FORWARD = np.arange(COORDINATES) == X


def centre_of_mass(angles: np.ndarray, hull_height: float) -> complex:
    """Find where it is if the hull is this high above the middle of the flat start."""
    hull = complex(FLAT_POINTS * GROUND_STEP / 2, GROUND_LEVEL + hull_height)
    return hull - np.sum(HULL_ORIGIN * np.exp(1j * angles))


def pose_after_first_step(position: Array, knee_actions: Array) -> Array:
    """Free the feet from the ground as Box2D does, by snapping each leg straight or folded.

    The knee's motor decides which. A policy must have met both to start well in Box2D.
    """
    legs = []
    for action in knee_actions:
        legs.append(jnp.where(action < 0.1, FOLDED_LEG[:, None], STRAIGHT_LEG[:, None]))
    folded_pose = np.concatenate([[0], FOLDED_LEG, FOLDED_LEG])
    height = centre_of_mass(folded_pose, hull_height=2.38).imag
    x = position[X, None]
    y = jnp.full_like(x, height)
    return jnp.concatenate([x, y, position[HULL_ANGLE, None], *legs])


# ---- Observations --------------------------------------------------------------------------------

IN_THE_AIR = -1  # in place of the edge of the ground that a point touches
VELOCITY_SCALE = 0.3 * np.array([600, 400], np.float32) * PIXEL * DURATION  # forward and upward


def edges_touched(x: Array, edges_before: Array) -> Array:
    """A point stays on its edge of the ground until it is clear of that edge's end."""
    middle = (edges_before + 0.5) * GROUND_STEP
    stays = jnp.abs(x - middle) < GROUND_STEP / 2 + TOUCHING_GAP
    return jnp.where(stays, edges_before, edge_under(x))


def update_contact_flags(flags: Array, edges_before: Array, edges: Array) -> Array:
    """Set a leg's flag when it meets an edge, and clear it when it leaves one.

    The task clears it even if the leg still stands on another edge. Policies come to rely on that.
    """

    def has_one_more(edges: Array, others: Array) -> Array:
        is_shared = total(edges == others[:, None])  # The total of booleans is their "or".
        return total((edges > IN_THE_AIR) & ~is_shared)

    has_met_one = has_one_more(edges, edges_before)
    has_left_one = has_one_more(edges_before, edges)
    return (flags | has_met_one) & ~has_left_one


def landing_spins(motion: Motion, contacts: Contacts, has_landed: Array) -> Array:
    """Compute what a landing adds to each knee's speed, for the one observation that follows it."""
    arms = rotate(SHIN_POINTS_FROM_CENTRE, motion)
    arm = Vector(total(arms.x), total(arms.y))
    velocity = point_velocity(contacts.arms, motion)
    spins = impact_spin(SHIN, arm, velocity, contacts.normal, FRICTION)
    landed_points = total(has_landed.astype(int))
    return total(jnp.where(has_landed, spins, 0)) / jnp.maximum(landed_points, 1)


def observe(motion: Motion, contact_flags: Array, knee_spins: Array, ground: Ground) -> Array:
    """Make the observations, (24, envs): the hull, then each leg, then the lidar."""
    velocity = point_velocity(rotate(HULL_CENTRE, motion), motion)
    hull = [
        motion.position[HULL_ANGLE],
        2 * DURATION * motion.velocity[HULL_ANGLE],
        VELOCITY_SCALE[0] * velocity.x,
        VELOCITY_SCALE[1] * velocity.y,
    ]
    angles = joint_values(motion.position) - BUILT_ANGLES
    speeds = joint_values(motion.velocity) / MOTOR_SPEED
    for_each_leg = [
        angles[HIPS],
        speeds[HIPS],
        angles[KNEES] + 1,
        speeds[KNEES] + knee_spins / MOTOR_SPEED[KNEES],
        contact_flags,
    ]
    legs = jnp.stack(for_each_leg, axis=1).reshape(10, -1)
    sensor = stored(locate(HULL_ORIGIN, motion))
    return jnp.concatenate([jnp.stack(hull), legs, ground.lidar(*sensor)])


# ---- Rewards and endings -------------------------------------------------------------------------

FALL_REWARD = -100.0
FINISH_LINE = (GROUND_POINTS - 10) * GROUND_STEP


def potential(motion: Motion) -> Array:
    """The reward is the change in this: forward progress, with a level hull."""
    progress = 130 * PIXEL * locate(HULL_ORIGIN, motion).x
    return progress - 5 * jnp.abs(motion.position[HULL_ANGLE])


def judge(before: Motion, after: Motion, action: Array, ground: Ground) -> tuple[Array, Array]:
    """Compute the reward for a step, and whether the episode has terminated."""
    x = locate(HULL_ORIGIN, after).x
    outline = stored(locate(HULL_OUTLINE, after))
    hull_gaps, _ = ground.clearance(*outline)
    has_fallen = total(hull_gaps < TOUCHING_GAP) | (x < 0)
    effort = 0.00035 * MOTOR_TORQUE * total(jnp.abs(action))
    reward = jnp.where(has_fallen, FALL_REWARD, potential(after) - potential(before) - effort)
    return reward, has_fallen | (x > FINISH_LINE)


# ---- The task ------------------------------------------------------------------------------------


@dataclasses.dataclass(frozen=True)
class Params:
    max_episode_steps: int = 1600
    shove: float = 0.0  # metres per second: the deviation of a sudden change in the forward speed


class State(NamedTuple):
    motion: Motion
    touched_edges: Array  # (points, legs): the edge of the ground that each point touches
    ground_contact: Array  # (legs,): the flags in the observation
    terrain: Array
    time: Array


def simulate(heights: np.ndarray, state: State, action: Array) -> tuple[State, Array, Array, Array]:
    """Step many environments, which lie along the last axis of every array."""
    ground = Ground(jnp.asarray(heights.ravel()), start=state.terrain * heights.shape[1])
    before = state.motion
    action = jnp.clip(action, -1, 1)
    by_joint = action.reshape(2, 2, -1).swapaxes(0, 1)  # An action has one leg after the other.
    joints = joints_driven_by(by_joint)

    # The physics
    arms = rotate(SHIN_POINTS, before)
    points = stored(point_position(arms, before))
    contacts = stored(Contacts(arms, *ground.clearance(*points)))
    solved, position, has_landed = solve_step(
        SKELETON, before, joints, contacts, FRICTION, DURATION
    )
    knee_spins = stored(landing_spins(solved, contacts, has_landed))
    first_pose = pose_after_first_step(position, by_joint[KNEES])
    position = jnp.where(state.time == 0, first_pose, position)
    after, has_landed = stored((move(SKELETON, solved, position), has_landed))
    reward, terminated = judge(before, after, action, ground)

    # The contact sensors
    touching_x = jnp.where(has_landed, locate(SHIN_POINTS, after).x, points.x)
    is_touching = has_landed | (contacts.gap < TOUCHING_GAP)
    edges = edges_touched(touching_x, state.touched_edges)
    edges = stored(jnp.where(is_touching, edges, IN_THE_AIR))
    flags = stored(update_contact_flags(state.ground_contact, state.touched_edges, edges))

    state = State(after, edges, flags, state.terrain, state.time + 1)
    return state, observe(after, flags, knee_spins, ground), reward, terminated


def shoved(state: State, size: float, key: Array) -> State:
    """Change the forward speed, about once a second. The task itself has no such disturbance."""
    chance, quantile = jax.random.uniform(key, (2,), minval=1e-6)
    normal_draw = jax.scipy.special.ndtri(quantile)
    change = jnp.where(chance < DURATION, size * normal_draw, 0)
    velocity = state.motion.velocity + change * IS_FORWARD
    return state._replace(motion=state.motion._replace(velocity=velocity))


class BipedalWalker:
    default_params = Params()

    def __init__(self, num_terrains: int = 2048, terrain_seed: int = 0) -> None:
        """Episodes draw from a bank of ready-made terrains, so a reset costs almost nothing."""
        self.terrains = make_terrains(num_terrains, np.random.default_rng(terrain_seed))
        self.simulate = for_one_environment(partial(simulate, self.terrains))

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, FIRST_OBSERVATION.shape)

    def action_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-1, 1, (4,))

    def reset(self, key: Array, params: Params = default_params) -> tuple[Array, State]:
        # This runs at every step, and a key's two words are as random as any drawn from it.
        push_word, terrain_word = jax.random.key_data(key)
        push = (push_word / 2.0**31 - 1) * LARGEST_PUSH
        speed = push * DURATION / SKELETON.mass
        centre = centre_of_mass(START_ANGLES, hull_height=2.351)
        points, legs, bodies = SHIN_POINTS.shape
        constraints = len(JOINT_JACOBIAN) + 2 * points  # A point has a normal and a tangent.
        motion = Motion(
            position=jnp.array([centre.real, centre.imag, *START_ANGLES], jnp.float32),
            velocity=START_VELOCITY + speed * IS_FORWARD,
            cosine=jnp.array(np.cos(START_ANGLES)),
            sine=jnp.array(np.sin(START_ANGLES)),
            momentum=jnp.zeros(bodies),
            impulses=jnp.zeros((constraints, legs)),
        )
        state = State(
            motion=motion,
            touched_edges=jnp.full((points, legs), IN_THE_AIR, jnp.int32),
            ground_contact=jnp.zeros(legs, bool),
            terrain=(terrain_word % len(self.terrains)).astype(int),
            time=jnp.int32(0),
        )
        is_forward_speed = np.arange(len(FIRST_OBSERVATION)) == FORWARD_SPEED
        return FIRST_OBSERVATION + VELOCITY_SCALE[0] * speed * is_forward_speed, state

    def step(self, key: Array, state: State, action: Array, params: Params = default_params) -> Any:
        """At an episode's end, the observation and the state returned are the next episode's."""
        if isinstance(params.shove, Array) or params.shove:
            state = shoved(state, params.shove, jax.random.fold_in(key, 1))
        state, final_observation, reward, terminated = self.simulate(state, action)
        truncated = state.time >= params.max_episode_steps
        first_if_over = partial(jnp.where, terminated | truncated)
        observation, state = jax.tree.map(
            first_if_over, self.reset(key), (final_observation, state)
        )
        has_fallen = reward == FALL_REWARD
        info = {
            "final_observation": final_observation,
            "fell": has_fallen,
            "is_success": terminated & ~has_fallen,
        }
        return observation, state, reward, terminated, truncated, info
