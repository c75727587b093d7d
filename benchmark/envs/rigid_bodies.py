"""A planar tree of rigid bodies with motors, joint limits and frictional contact.

The coordinates are the centre of mass of the whole tree and the angle of each body, so joints
cannot come apart and need no constraints. A step goes as in Box2D: momentum is carried into the
new pose, impulses are found by projected Gauss-Seidel, positions are integrated, and what would
then overlap is pushed apart without changing any velocity.

Every array ends in an axis over environments, which is the one that a CPU or GPU vectorises.
Joints and contacts are arranged as (each limb's, limbs): the limbs are solved side by side.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import short_loop, stored, total

GRAVITY = 10.0
VELOCITY_SWEEPS = 8
POSITION_SWEEPS = 3

# Box2D's tolerances, which decide when a contact or a limit acts.
TOUCHING_GAP = 0.02
RESTING_GAP = 0.015
IMPACT_GAP = 0.005
LIMIT_SLACK = np.radians(2)

UNBOUNDED = 1e6  # a bound on speed that never acts


class Body(NamedTuple):
    """A polygon, hinged to its parent. Points are complex numbers in a body's own frame."""

    corners: Sequence[complex]  # anticlockwise
    density: float
    parent: int | None = None
    hinge_on_parent: complex = 0
    hinge: complex = 0


def mass_properties(body: Body) -> tuple[float, complex, float]:
    """The mass, its centre, and the moment of inertia about that centre."""
    start = np.array(body.corners)
    end = np.roll(start, -1)
    masses = body.density * (start.conj() * end).imag / 2  # of triangles from the origin
    centre = np.sum(masses * (start + end) / 3) / masses.sum()
    about_origin = masses * (abs(start) ** 2 + (start.conj() * end).real + abs(end) ** 2) / 6
    return masses.sum(), centre, about_origin.sum() - masses.sum() * abs(centre) ** 2


class Skeleton:
    """The constants of a tree. A point lies at the centre of mass plus one lever for each body,
    turned by that body's angle."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies = bodies
        masses, centres, inertias = zip(*map(mass_properties, bodies), strict=True)
        self.mass = float(sum(masses))
        self.inertias = np.array(inertias, np.float32)
        from_root = np.array([self.levers_from_root(*pair) for pair in enumerate(centres)])
        self.centre_levers = np.array(masses) @ from_root / self.mass
        levers = from_root - self.centre_levers
        self.coupling = np.einsum("b,bk,bl->kl", masses, levers, levers.conj()).astype("complex64")

    def levers_from_root(self, index: int, point: complex) -> np.ndarray:
        body, levers = self.bodies[index], np.zeros(len(self.bodies), complex)
        if body.parent is not None:
            levers = self.levers_from_root(body.parent, body.hinge_on_parent)
        levers[index] += point - body.hinge
        return levers

    def levers(self, index: int, point: complex) -> np.ndarray:
        """Those of a point on one body: (bodies,)."""
        return (self.levers_from_root(index, point) - self.centre_levers).astype("complex64")


class Motion(NamedTuple):
    position: Array  # (2 + bodies, envs): the centre of mass, then the angles
    velocity: Array  # (2 + bodies, envs)
    cosine: Array  # (bodies, envs), of the angles
    sine: Array
    momentum: Array  # (bodies, envs): the angular part, measured along the present pose
    impulses: Array  # (rows, limbs, envs): the last step's, as a first guess


class Joints(NamedTuple):
    """Each field broadcasts to (joints, limbs, envs), except the constant `axes`."""

    axes: np.ndarray  # (joints, 2 + bodies, limbs, 1): joint angles from positions
    lower: Any
    upper: Any
    motor_speed: Array
    motor_torque: Array


class Contacts(NamedTuple):
    """Points that may meet the ground. Each field ends in (points, limbs, envs)."""

    arm_x: Array  # (bodies, ...): the turned levers
    arm_y: Array
    gap: Array
    normal_x: Array
    normal_y: Array


class Row(NamedTuple):
    """One direction in which an impulse can act."""

    direction: Any  # (2 + bodies, limbs, envs): a row of the Jacobian
    response: Array  # (2 + bodies, limbs, envs): the change of velocity for a unit impulse
    mass: Array  # (limbs, envs): the impulse for a unit change of speed


# Picks a row's impulse, given the one that would stop it, the row's mass, and all the impulses.
Rule = Callable[..., Array]


def turn(levers: np.ndarray, motion: Motion) -> tuple[Array, Array]:
    """levers: (..., bodies) -> x and y, (bodies, ..., envs)."""
    levers = np.moveaxis(levers, -1, 0)[..., None]
    extra = tuple(range(1, levers.ndim - 1))
    cosine, sine = jnp.expand_dims(motion.cosine, extra), jnp.expand_dims(motion.sine, extra)
    return levers.real * cosine - levers.imag * sine, levers.real * sine + levers.imag * cosine


def locate(arms: tuple[Array, Array], motion: Motion) -> tuple[Array, Array]:
    return motion.position[0] + total(arms[0]), motion.position[1] + total(arms[1])


def point_velocity(arms: tuple[Array, Array], motion: Motion) -> tuple[Array, Array]:
    spin = jnp.expand_dims(motion.velocity[2:], tuple(range(1, arms[0].ndim - 1)))
    return motion.velocity[0] - total(spin * arms[1]), motion.velocity[1] + total(spin * arms[0])


def angular_mass(skeleton: Skeleton, now: Motion, before: Motion) -> Array:
    """Turns spins in one pose into momentum along another: (bodies before, bodies now, envs)."""
    cosine = now.cosine * before.cosine[:, None] + now.sine * before.sine[:, None]
    sine = now.sine * before.cosine[:, None] - now.cosine * before.sine[:, None]
    coupling = skeleton.coupling.T[..., None]
    return np.diag(skeleton.inertias)[..., None] + coupling.real * cosine - coupling.imag * sine


def invert(matrix: Array) -> Array:
    """Gauss-Jordan elimination in place, for positive definite (n, n, envs)."""

    def pivot(index: int, matrix: Array) -> Array:
        here = (jnp.arange(len(matrix)) == index)[:, None]
        row = jnp.where(here, 1, matrix[index]) / matrix[index, index]
        eliminated = jnp.where(here, 0, matrix) - matrix[:, index, None] * row
        return jnp.where(here[:, None], row, eliminated)

    return short_loop(len(matrix), pivot, matrix)


def contact_directions(contacts: Contacts, x: Array, y: Array) -> Array:
    """Jacobian rows along (x, y) at each point: (points, 2 + bodies, limbs, envs)."""
    turning = contacts.arm_x * y - contacts.arm_y * x
    return jnp.concatenate([x[None], y[None], turning]).swapaxes(0, 1)


def make_row(direction: Any, mass: float, inverse_angular_mass: Array) -> Row:
    turning = total(inverse_angular_mass[:, :, None] * direction[2:, None])
    sliding = jnp.broadcast_to(direction[:2] / mass, (2, *turning.shape[1:]))
    response = jnp.concatenate([sliding, turning])
    return Row(direction, response, 1 / total(direction * response))


def speed(row: Row, velocity: Array) -> Array:
    return total(row.direction * velocity[:, None])


def push(row: Row, velocity: Array, impulse: Array) -> Array:
    return velocity + total((row.response * impulse).swapaxes(0, 1))


def solve(
    rows: list[Row], rules: list[Rule], velocity: Array, impulses: list[Array], sweeps: int
) -> tuple[Array, list[Array]]:
    """Projected Gauss-Seidel: each row in turn takes the impulse that its rule picks."""

    def sweep(_: int, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        velocity, impulses = carry[0], list(carry[1])
        for index, (row, rule) in enumerate(zip(rows, rules, strict=True)):
            stopping = impulses[index] - row.mass * speed(row, velocity)
            impulse = rule(stopping, row.mass, impulses)
            velocity = push(row, velocity, impulse - impulses[index])
            impulses[index] = impulse
        return velocity, impulses

    return jax.lax.fori_loop(0, sweeps, sweep, (velocity, impulses))


def solve_in_one_kernel(
    rows: list[Row], rules: list[Rule], velocity: Array, impulses: list[Array], sweeps: int
) -> tuple[Array, list[Array]]:
    """`solve` for a GPU. With every value a plain vector over the environments, no step of a sweep
    reads across a thread, so that all of them fuse."""
    size, limbs = len(velocity), len(impulses[0])

    def split(packed: Array) -> tuple[list[Array], list[list[Array]]]:
        values = list(jnp.unstack(packed))
        starts = range(size, len(values), limbs)
        return values[:size], [values[start : start + limbs] for start in starts]

    def sweep(_: int, packed: Array) -> Array:
        velocity, impulses = split(packed)
        for index, (row, rule) in enumerate(zip(rows, rules, strict=True)):
            changes = []
            for limb in range(limbs):
                own = [each[limb] for each in impulses]
                moving = sum(row.direction[axis, limb] * velocity[axis] for axis in range(size))
                mass = row.mass[limb]
                impulse = rule(own[index] - mass * moving, mass, own, limb)
                changes.append(impulse - own[index])
                impulses[index][limb] = impulse
            velocity = [
                value + sum(row.response[axis, limb] * changes[limb] for limb in range(limbs))
                for axis, value in enumerate(velocity)
            ]
        return jnp.stack([*velocity, *(value for each in impulses for value in each)])

    packed = jax.lax.fori_loop(0, sweeps, sweep, jnp.concatenate([velocity, *impulses]))
    return packed[:size], jnp.split(packed[size:], len(impulses))


def drive(
    target: Any = 0.0, strength: Any = 0.0, slowest: Any = -UNBOUNDED, fastest: Any = UNBOUNDED
) -> Rule:
    """The rule that reaches for a speed with a bounded impulse, and keeps hard bounds on speed."""

    def rule(stopping: Array, mass: Array, impulses: list[Array], limb: Any = ...) -> Array:
        given = target, strength, slowest, fastest
        aim, most, low, high = (each[limb] if np.ndim(each) else each for each in given)
        impulse = jnp.clip(stopping + mass * aim, -most, most)
        return jnp.clip(impulse, stopping + mass * low, stopping + mass * high)

    return rule


def rub(friction: float, normal_row: int) -> Rule:
    """The rule of Coulomb friction."""

    def rule(stopping: Array, mass: Array, impulses: list[Array], limb: Any = ...) -> Array:
        return jnp.clip(stopping, -friction * impulses[normal_row], friction * impulses[normal_row])

    return rule


def velocity_rules(
    joints: Joints, angles: Array, touching: Array, friction: float, duration: float
) -> list[Rule]:
    """For the joints, the normals and the tangents. A limit or a contact acts once it is met."""
    slowest = jnp.where(angles <= joints.lower, 0, -UNBOUNDED)
    fastest = jnp.where(angles >= joints.upper, 0, UNBOUNDED)
    motors = map(drive, joints.motor_speed, joints.motor_torque * duration, slowest, fastest)
    supports = [drive(slowest=bound) for bound in jnp.where(touching, 0, -UNBOUNDED)]
    frictions = [rub(friction, len(angles) + index) for index in range(len(supports))]
    return [*motors, *supports, *frictions]


def position_rules(joints: Joints, angles: Array, touching: Array, gaps: Array) -> list[Rule]:
    """For the joints and the normals, with a step's displacement in place of a velocity."""
    least = jnp.where(angles <= joints.lower, joints.lower - LIMIT_SLACK - angles, -UNBOUNDED)
    most = jnp.where(angles >= joints.upper, joints.upper + LIMIT_SLACK - angles, UNBOUNDED)
    limits = [drive(slowest=low, fastest=high) for low, high in zip(least, most, strict=True)]
    least_gaps = jnp.where(touching, RESTING_GAP, IMPACT_GAP)
    supports = [drive(slowest=bound) for bound in least_gaps - gaps]
    return [*limits, *supports]


def advance(
    skeleton: Skeleton,
    motion: Motion,
    joints: Joints,
    contacts: Contacts,
    friction: float,
    duration: float,
) -> tuple[Motion, Array, Array]:
    """The motion with its new velocity, the position to `move` to, and which points landed."""
    solver = solve if jax.default_backend() == "cpu" else solve_in_one_kernel
    inverse = invert(angular_mass(skeleton, motion, motion))
    fall = np.array([[0], [-GRAVITY * duration]], np.float32)
    spin = total(inverse * motion.momentum[:, None])
    velocity = jnp.concatenate([motion.velocity[:2] + fall, spin])

    normals = contact_directions(contacts, contacts.normal_x, contacts.normal_y)
    tangents = contact_directions(contacts, contacts.normal_y, -contacts.normal_x)
    joint_rows = [make_row(direction, skeleton.mass, inverse) for direction in joints.axes]
    normal_rows = [make_row(direction, skeleton.mass, inverse) for direction in normals]
    tangent_rows = [make_row(direction, skeleton.mass, inverse) for direction in tangents]
    angles = jnp.stack([speed(row, motion.position) for row in joint_rows])
    touching = contacts.gap < TOUCHING_GAP

    rules = velocity_rules(joints, angles, touching, friction, duration)
    rows = joint_rows + normal_rows + tangent_rows
    for row, impulse in zip(rows, motion.impulses, strict=True):
        velocity = push(row, velocity, impulse)
    velocity, impulses = solver(rows, rules, velocity, list(motion.impulses), VELOCITY_SWEEPS)

    displacement = velocity * duration
    next_gaps = contacts.gap + jnp.stack([speed(row, displacement) for row in normal_rows])
    rules = position_rules(joints, angles, touching, contacts.gap)
    rows = joint_rows + normal_rows
    no_impulses = [jnp.zeros_like(impulses[0])] * len(rows)
    displacement, _ = solver(rows, rules, displacement, no_impulses, POSITION_SWEEPS)

    solved = motion._replace(velocity=velocity, impulses=jnp.stack(impulses))
    has_landed = ~touching & (next_gaps < IMPACT_GAP)
    return solved, motion.position + displacement, has_landed


def jolt(
    body: Body,
    arm: tuple[Array, Array],
    velocity: tuple[Array, Array],
    contacts: Contacts,
    friction: float,
) -> Array:
    """The change in a body's spin if it hit the ground alone, at a point `arm` from its centre.

    Box2D resolves a landing in mid-step like this, without the joints, which catch up a step later.
    """
    mass, _, inertia = mass_properties(body)
    x, y = contacts.normal_x, contacts.normal_y
    normal_arm = arm[0] * y - arm[1] * x
    tangent_arm = -arm[0] * x - arm[1] * y
    sinking = -velocity[0] * x - velocity[1] * y
    sliding = velocity[0] * y - velocity[1] * x

    # How much the point's speed changes for a unit impulse.
    normal = 1 / mass + normal_arm**2 / inertia
    tangent = 1 / mass + tangent_arm**2 / inertia
    mixed = normal_arm * tangent_arm / inertia

    # The impulse that would stop the point dead, with no more tangent part than friction allows.
    pressing = tangent * sinking + mixed * sliding
    rubbing = -mixed * sinking - normal * sliding
    grip = jnp.clip(rubbing / jnp.maximum(pressing, 1e-6), -friction, friction)
    impulse = jnp.maximum(sinking, 0) / jnp.maximum(normal + grip * mixed, 0.1 / mass)
    return impulse * (normal_arm + grip * tangent_arm) / inertia


def move(skeleton: Skeleton, motion: Motion, position: Array) -> Motion:
    """Take up a new position. Each body keeps the velocity that it had in the old one."""
    position = stored(position)
    moved = motion._replace(
        position=position, cosine=jnp.cos(position[2:]), sine=jnp.sin(position[2:])
    )
    momentum = total(angular_mass(skeleton, moved, motion) * motion.velocity[2:, None])
    return moved._replace(momentum=momentum)
