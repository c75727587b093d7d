"""A planar tree of rigid bodies: its constants, its state, and where its points are.

The coordinates are the centre of mass of the whole tree, x and y, and then the angle of each body.
In these coordinates a joint cannot come apart, so it needs no constraint.

A point on a body is the centre of mass plus one *lever* for each body of the tree, rotated by that
body's angle. Levers are constants. Once rotated into the world's frame, they are called *arms*.
Constant points and levers are complex numbers, x + iy.

Every array of the state ends in an axis over environments, which a CPU or a GPU vectorises.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import stored, total

# Indices into a position or a velocity
X = 0
Y = 1
LINEAR = slice(2)
ANGULAR = slice(2, None)


class Vector(NamedTuple):
    x: Array
    y: Array


class Body(NamedTuple):
    """A polygon that is hinged to its parent. Points are in the frame of the body they are on."""

    corners: Sequence[complex]  # anticlockwise
    density: float
    parent: int | None = None
    hinge_on_parent: complex = 0
    hinge: complex = 0


class MassProperties(NamedTuple):
    mass: float
    centre: complex
    inertia: float  # about that centre


def mass_properties(body: Body) -> MassProperties:
    """Add up the triangles that each edge makes with the body's origin."""
    start = np.array(body.corners)
    end = np.roll(start, -1)
    cross_products = (start.conj() * end).imag
    dot_products = (start.conj() * end).real
    masses = body.density * cross_products / 2
    mass = masses.sum()
    centre = np.sum(masses * (start + end) / 3) / mass

    inertias_about_origin = masses * (abs(start) ** 2 + dot_products + abs(end) ** 2) / 6
    inertia = inertias_about_origin.sum() - mass * abs(centre) ** 2  # by the parallel axis theorem
    return MassProperties(mass, centre, inertia)


class Skeleton:
    """The constants of a tree of bodies."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies = bodies
        masses, centres, inertias = zip(*map(mass_properties, bodies), strict=True)
        self.mass = float(sum(masses))
        self.inertias = np.array(inertias, np.float32)

        # The levers of each body's own centre, (bodies, bodies)
        from_root = np.array([self.levers_from_root(*pair) for pair in enumerate(centres)])
        self.root_to_centre = np.array(masses) @ from_root / self.mass
        from_centre = from_root - self.root_to_centre
        # Turning one body carries others around. This is how that couples their momenta.
        coupling = np.einsum("b,bk,bl->kl", masses, from_centre, from_centre.conj())
        self.coupling = coupling.astype("complex64")

    def levers_from_root(self, index: int, point: complex) -> np.ndarray:
        """Find the levers that lead from the root's origin, over the hinges, to a body's point."""
        body = self.bodies[index]
        if body.parent is None:
            levers = np.zeros(len(self.bodies), complex)
        else:
            levers = self.levers_from_root(body.parent, body.hinge_on_parent)
        levers[index] += point - body.hinge
        return levers

    def levers(self, index: int, point: complex) -> np.ndarray:
        """Find the levers that lead from the centre of mass to a body's point, (bodies,)."""
        levers = self.levers_from_root(index, point) - self.root_to_centre
        return levers.astype("complex64")


class Motion(NamedTuple):
    """The state of a tree."""

    position: Array  # (2 + bodies, envs)
    velocity: Array  # (2 + bodies, envs)
    cosine: Array  # (bodies, envs), of the angles
    sine: Array
    momentum: Array  # (bodies, envs): the momenta that belong to the angles, in the present pose
    impulses: Array  # (constraints, limbs, envs): the last step's, as the solver's first guess


def rotate(levers: np.ndarray, motion: Motion) -> Vector:
    """Rotate the levers of some points, (..., bodies), into their arms, (bodies, ..., envs)."""
    levers = np.moveaxis(levers, -1, 0)[..., None]
    point_axes = tuple(range(1, levers.ndim - 1))
    cosine = jnp.expand_dims(motion.cosine, point_axes)
    sine = jnp.expand_dims(motion.sine, point_axes)
    return Vector(
        x=levers.real * cosine - levers.imag * sine,
        y=levers.real * sine + levers.imag * cosine,
    )


def point_position(arms: Vector, motion: Motion) -> Vector:
    return Vector(
        x=motion.position[X] + total(arms.x),
        y=motion.position[Y] + total(arms.y),
    )


def locate(levers: np.ndarray, motion: Motion) -> Vector:
    """Find where the points with these levers are."""
    return point_position(rotate(levers, motion), motion)


def point_velocity(arms: Vector, motion: Motion) -> Vector:
    """Add to the velocity of the centre of mass what each body's rotation does to its arm."""
    point_axes = tuple(range(1, arms.x.ndim - 1))
    angular_velocity = jnp.expand_dims(motion.velocity[ANGULAR], point_axes)
    return Vector(
        x=motion.velocity[X] - total(angular_velocity * arms.y),
        y=motion.velocity[Y] + total(angular_velocity * arms.x),
    )


def angular_mass(skeleton: Skeleton, now: Motion, before: Motion) -> Array:
    """Compute the matrix from angular velocities in one pose to momenta in another.

    It is (bodies before, bodies now, envs). For a single pose, it is the mass matrix of the angles.
    """
    # Of the difference between each angle now and each angle before
    cosine = now.cosine * before.cosine[:, None] + now.sine * before.sine[:, None]
    sine = now.sine * before.cosine[:, None] - now.cosine * before.sine[:, None]
    coupling = skeleton.coupling.T[..., None]
    own_inertias = np.diag(skeleton.inertias)[..., None]
    return own_inertias + coupling.real * cosine - coupling.imag * sine


def move(skeleton: Skeleton, motion: Motion, position: Array) -> Motion:
    """Take up a new position. As in Box2D, each body keeps the velocity that it had in the old one.

    Carrying momentum over in this way accounts for the centrifugal and Coriolis forces.
    """
    position = stored(position)
    angles = position[ANGULAR]
    moved = motion._replace(position=position, cosine=jnp.cos(angles), sine=jnp.sin(angles))
    angular_velocity = motion.velocity[ANGULAR, None]
    momentum = total(angular_mass(skeleton, moved, motion) * angular_velocity)
    return moved._replace(momentum=momentum)
