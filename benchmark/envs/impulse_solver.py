"""One time step of a tree of rigid bodies with motors, joint limits and frictional contact.

A step goes as in Box2D:

1. Gravity changes the velocity.
2. Projected Gauss-Seidel finds the impulses of the motors, the joint limits and the contacts.
3. The velocity gives a displacement.
4. The same solver corrects that displacement where it would pass a limit or enter the ground.
   This changes no velocity, so it adds no energy.

Joints and contacts are arranged as (those of one limb, limbs, envs). The solver goes through those
of a limb in turn, and treats the limbs side by side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import short_loop, total
from .rigid_bodies import (
    ANGULAR,
    LINEAR,
    Body,
    Motion,
    Skeleton,
    Vector,
    angular_mass,
    mass_properties,
)

GRAVITY = 10.0
VELOCITY_SWEEPS = 8
POSITION_SWEEPS = 3

# Box2D's tolerances, which decide when a contact or a limit acts.
TOUCHING_GAP = 0.02
RESTING_GAP = 0.015
IMPACT_GAP = 0.005
LIMIT_SLACK = np.radians(2)

UNBOUNDED = 1e6  # a bound on speed that never acts


class Joints(NamedTuple):
    """Each field but `jacobian` broadcasts to (joints, limbs, envs)."""

    jacobian: np.ndarray  # (joints, 2 + bodies, limbs, 1): from a position to the joints' angles
    lower_limit: Any
    upper_limit: Any
    motor_speed: Array
    motor_torque: Array


class Contacts(NamedTuple):
    """Points that may meet the ground. Each array ends in (points, limbs, envs)."""

    arms: Vector
    gap: Array  # the distance above the ground
    normal: Vector  # of the ground


class Constraint(NamedTuple):
    """One direction in which an impulse can act."""

    jacobian: Any  # (2 + bodies, limbs, envs): from the velocity to the speed in that direction
    response: Array  # (2 + bodies, limbs, envs): the change of velocity for a unit impulse
    mass: Array  # (limbs, envs): the impulse that changes that speed by 1


# A projection chooses a constraint's impulse. It is given the impulse that would bring the speed to
# zero, the constraint's mass, all constraints' impulses, and optionally the index of a single limb.
Projection = Callable[..., Array]


# ---- Constraints ---------------------------------------------------------------------------------


def invert(matrix: Array) -> Array:
    """Invert positive definite matrices, (n, n, envs), by Gauss-Jordan elimination in place."""

    def eliminate(pivot: int, matrix: Array) -> Array:
        is_pivot = (jnp.arange(len(matrix)) == pivot)[:, None]
        pivot_row = jnp.where(is_pivot, 1, matrix[pivot]) / matrix[pivot, pivot]
        other_rows = jnp.where(is_pivot, 0, matrix) - matrix[:, pivot, None] * pivot_row
        return jnp.where(is_pivot[:, None], pivot_row, other_rows)

    return short_loop(len(matrix), eliminate, matrix)


def contact_jacobians(arms: Vector, direction: Vector) -> Array:
    """Find the Jacobian of each point along a direction, as (points, 2 + bodies, limbs, envs)."""
    angular = arms.x * direction.y - arms.y * direction.x
    jacobians = jnp.concatenate([direction.x[None], direction.y[None], angular])
    return jacobians.swapaxes(0, 1)


def make_constraint(jacobian: Any, mass: float, inverse_angular_mass: Array) -> Constraint:
    """Apply the inverse mass matrix, which has no terms between the centre and the angles."""
    angular = total(inverse_angular_mass[:, :, None] * jacobian[ANGULAR, None])
    linear = jnp.broadcast_to(jacobian[LINEAR] / mass, (2, *angular.shape[1:]))
    response = jnp.concatenate([linear, angular])
    return Constraint(jacobian, response, mass=1 / total(jacobian * response))


def speed_along(constraint: Constraint, velocity: Array) -> Array:
    return total(constraint.jacobian * velocity[:, None])


def apply_impulse(constraint: Constraint, velocity: Array, impulse: Array) -> Array:
    change_by_limb = (constraint.response * impulse).swapaxes(0, 1)
    return velocity + total(change_by_limb)


# ---- What each kind of constraint allows ---------------------------------------------------------


def motor(
    target_speed: Any = 0.0,
    max_impulse: Any = 0.0,
    min_speed: Any = -UNBOUNDED,
    max_speed: Any = UNBOUNDED,
) -> Projection:
    """Approach a speed with a limited impulse, and keep within bounds with whatever that takes.

    With no impulse of its own, it is a joint limit or a contact's normal force.
    """

    def project(stopping: Array, mass: Array, _impulses: list[Array], limb: Any = ...) -> Array:
        def of_limb(values: Any) -> Any:
            return values[limb] if np.ndim(values) else values

        wanted = stopping + mass * of_limb(target_speed)
        impulse = jnp.clip(wanted, -of_limb(max_impulse), of_limb(max_impulse))
        least = stopping + mass * of_limb(min_speed)
        most = stopping + mass * of_limb(max_speed)
        return jnp.clip(impulse, least, most)

    return project


def coulomb_friction(coefficient: float, normal_index: int) -> Projection:
    """Stop a point from sliding, with at most a multiple of its normal impulse."""

    def project(stopping: Array, _mass: Array, impulses: list[Array], _limb: Any = ...) -> Array:
        normal_impulse = impulses[normal_index]
        return jnp.clip(stopping, -coefficient * normal_impulse, coefficient * normal_impulse)

    return project


def velocity_projections(
    joints: Joints, angles: Array, is_touching: Array, friction: float, duration: float
) -> list[Projection]:
    """List those of the joints, the normals and the tangents. A limit acts once it is reached."""
    min_speeds = jnp.where(angles <= joints.lower_limit, 0, -UNBOUNDED)
    max_speeds = jnp.where(angles >= joints.upper_limit, 0, UNBOUNDED)
    max_impulses = joints.motor_torque * duration
    motors = map(motor, joints.motor_speed, max_impulses, min_speeds, max_speeds)

    min_normal_speeds = jnp.where(is_touching, 0, -UNBOUNDED)
    normals = [motor(min_speed=speed) for speed in min_normal_speeds]
    first_normal = len(angles)
    tangents = [coulomb_friction(friction, first_normal + index) for index in range(len(normals))]
    return [*motors, *normals, *tangents]


def position_projections(
    joints: Joints, angles: Array, is_touching: Array, gaps: Array
) -> list[Projection]:
    """List those of the joints and the normals, for a displacement in place of a velocity."""
    to_lower_limit = joints.lower_limit - LIMIT_SLACK - angles
    to_upper_limit = joints.upper_limit + LIMIT_SLACK - angles
    min_turns = jnp.where(angles <= joints.lower_limit, to_lower_limit, -UNBOUNDED)
    max_turns = jnp.where(angles >= joints.upper_limit, to_upper_limit, UNBOUNDED)
    limits = []
    for least, most in zip(min_turns, max_turns, strict=True):
        limits.append(motor(min_speed=least, max_speed=most))

    min_gaps = jnp.where(is_touching, RESTING_GAP, IMPACT_GAP)
    normals = [motor(min_speed=rise) for rise in min_gaps - gaps]
    return [*limits, *normals]


# ---- Projected Gauss-Seidel ----------------------------------------------------------------------


def solve(
    constraints: list[Constraint],
    projections: list[Projection],
    velocity: Array,
    impulses: list[Array],
    sweeps: int,
) -> tuple[Array, list[Array]]:
    """Let each constraint in turn correct its impulse, given those of all the others."""

    def sweep(_: int, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        velocity, impulses = carry
        impulses = list(impulses)
        for index, constraint in enumerate(constraints):
            stopping = impulses[index] - constraint.mass * speed_along(constraint, velocity)
            impulse = projections[index](stopping, constraint.mass, impulses)
            velocity = apply_impulse(constraint, velocity, impulse - impulses[index])
            impulses[index] = impulse
        return velocity, impulses

    return jax.lax.fori_loop(0, sweeps, sweep, (velocity, impulses))


def solve_in_one_kernel(
    constraints: list[Constraint],
    projections: list[Projection],
    velocity: Array,
    impulses: list[Array],
    sweeps: int,
) -> tuple[Array, list[Array]]:
    """Do what `solve` does, in a form that suits a GPU.

    Every value here is a plain vector over the environments. So no thread reads another's values,
    and XLA fuses a whole sweep into one kernel.
    """
    coordinates = range(len(velocity))
    limbs = range(len(impulses[0]))

    def sweep(_: int, packed: Array) -> Array:
        values = iter(jnp.unstack(packed))
        velocity = [next(values) for _ in coordinates]
        impulses = [[next(values) for _ in limbs] for _ in constraints]
        for index, (jacobian, response, mass) in enumerate(constraints):
            changes = []
            for limb in limbs:
                limb_impulses = [each[limb] for each in impulses]
                speed = sum(jacobian[axis, limb] * velocity[axis] for axis in coordinates)
                stopping = limb_impulses[index] - mass[limb] * speed
                impulse = projections[index](stopping, mass[limb], limb_impulses, limb)
                changes.append(impulse - limb_impulses[index])
                impulses[index][limb] = impulse
            for axis in coordinates:
                velocity[axis] += sum(response[axis, limb] * changes[limb] for limb in limbs)
        all_impulses = [impulse for each in impulses for impulse in each]
        return jnp.stack([*velocity, *all_impulses])

    packed = jnp.concatenate([velocity, *impulses])
    packed = jax.lax.fori_loop(0, sweeps, sweep, packed)
    size = len(velocity)
    return packed[:size], jnp.split(packed[size:], len(impulses))


# ---- A step --------------------------------------------------------------------------------------


class Solution(NamedTuple):
    motion: Motion  # with the new velocity and impulses, but in the old position
    position: Array  # to `move` to
    has_landed: Array  # for each contact point: whether it hit the ground within the step


def solve_step(
    skeleton: Skeleton,
    motion: Motion,
    joints: Joints,
    contacts: Contacts,
    friction: float,
    duration: float,
) -> Solution:
    solver = solve if jax.default_backend() == "cpu" else solve_in_one_kernel
    inverse_angular_mass = invert(angular_mass(skeleton, motion, motion))

    def make_constraints(jacobians: Any) -> list[Constraint]:
        return [make_constraint(each, skeleton.mass, inverse_angular_mass) for each in jacobians]

    # 1. The velocity if nothing but gravity acted
    fall = np.array([[0], [-GRAVITY * duration]], np.float32)
    angular_velocity = total(inverse_angular_mass * motion.momentum[:, None])
    velocity = jnp.concatenate([motion.velocity[LINEAR] + fall, angular_velocity])

    tangent = Vector(contacts.normal.y, -contacts.normal.x)
    hinges = make_constraints(joints.jacobian)
    normals = make_constraints(contact_jacobians(contacts.arms, contacts.normal))
    tangents = make_constraints(contact_jacobians(contacts.arms, tangent))
    angles = jnp.stack([speed_along(hinge, motion.position) for hinge in hinges])
    is_touching = contacts.gap < TOUCHING_GAP

    # 2. The impulses, starting from the last step's
    constraints = hinges + normals + tangents
    projections = velocity_projections(joints, angles, is_touching, friction, duration)
    impulses = list(motion.impulses)
    for constraint, impulse in zip(constraints, impulses, strict=True):
        velocity = apply_impulse(constraint, velocity, impulse)
    velocity, impulses = solver(constraints, projections, velocity, impulses, VELOCITY_SWEEPS)

    # 3. The displacement
    displacement = velocity * duration
    rises = jnp.stack([speed_along(normal, displacement) for normal in normals])
    has_landed = ~is_touching & (contacts.gap + rises < IMPACT_GAP)

    # 4. Its correction
    constraints = hinges + normals
    projections = position_projections(joints, angles, is_touching, contacts.gap)
    no_impulses = [jnp.zeros_like(impulses[0])] * len(constraints)
    displacement, _ = solver(constraints, projections, displacement, no_impulses, POSITION_SWEEPS)

    solved = motion._replace(velocity=velocity, impulses=jnp.stack(impulses))
    return Solution(solved, motion.position + displacement, has_landed)


def impact_spin(
    body: Body, arm: Vector, velocity: Vector, normal: Vector, friction: float
) -> Array:
    """Compute how a body's angular velocity would change if it alone hit the ground.

    The point of impact has this velocity, and lies at `arm` from the body's centre. Box2D resolves
    a landing in mid-step like this, without the joints, which catch up a step later.
    """
    mass, _, inertia = mass_properties(body)
    # The moments of unit impulses along the normal and the tangent
    normal_moment = arm.x * normal.y - arm.y * normal.x
    tangent_moment = -arm.x * normal.x - arm.y * normal.y
    sinking_speed = -velocity.x * normal.x - velocity.y * normal.y
    sliding_speed = velocity.x * normal.y - velocity.y * normal.x

    # The symmetric matrix from those two impulses to the changes in those two speeds
    normal_response = 1 / mass + normal_moment**2 / inertia
    tangent_response = 1 / mass + tangent_moment**2 / inertia
    mixed_response = normal_moment * tangent_moment / inertia

    # The direction of the impulse that would stop the point, as far as friction allows it
    normal_part = tangent_response * sinking_speed + mixed_response * sliding_speed
    tangent_part = -mixed_response * sinking_speed - normal_response * sliding_speed
    ratio = jnp.clip(tangent_part / jnp.maximum(normal_part, 1e-6), -friction, friction)

    # Its size, which ends the sinking
    response = jnp.maximum(normal_response + ratio * mixed_response, 0.1 / mass)
    normal_impulse = jnp.maximum(sinking_speed, 0) / response
    return normal_impulse * (normal_moment + ratio * tangent_moment) / inertia
