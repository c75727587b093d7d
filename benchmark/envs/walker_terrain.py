"""BipedalWalker's ground: a height at evenly spaced points, joined by straight edges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import short_loop, stored
from .rigid_bodies import Vector

PIXEL = 1 / 30  # metres: the task is defined in pixels

GROUND_POINTS = 200
FLAT_POINTS = 20  # at the start
GROUND_STEP = 14 * PIXEL  # between two points
GROUND_LEVEL = 100 * PIXEL

LIDAR_RANGE = 160 * PIXEL
LIDAR_ANGLES = 0.15 * np.arange(10, dtype=np.float32)  # forward from straight down
LIDAR_POINTS = 14  # enough of the ground to span the range


def make_terrains(count: int, random: np.random.Generator) -> np.ndarray:
    """Draw heights, (count, points): a flat start, then a random slope that tends back to level."""
    heights = np.full((count, GROUND_POINTS + LIDAR_POINTS), GROUND_LEVEL)
    slope = np.zeros(count)
    until_pause = random.integers(5, 10, count)
    for point in range(FLAT_POINTS + 1, GROUND_POINTS):
        # Where the hardcore task would place an obstacle, this one is level for one edge.
        until_pause -= 1
        is_paused = until_pause == 0
        until_pause[is_paused] = random.integers(5, 10, is_paused.sum())

        previous = heights[:, point - 1]
        pull_to_level = 0.01 * np.sign(GROUND_LEVEL - previous)
        noise = random.uniform(-1, 1, count) * PIXEL
        slope = np.where(is_paused, slope, 0.8 * slope + pull_to_level + noise)
        heights[:, point] = previous + np.where(is_paused, 0, slope)
    heights[:, GROUND_POINTS:] = -100  # The world ends, and the lidar sees nothing there.
    return heights.astype(np.float32)


def edge_under(x: Array) -> Array:
    """Find the index of the edge at x, which is that of the point at its left end."""
    return jnp.clip((x / GROUND_STEP).astype(int), 0, GROUND_POINTS - 2)


class Ground(NamedTuple):
    """The heights of all terrains end to end, and where each environment's terrain begins."""

    heights: Array
    start: Array

    def height(self, point: Array) -> Array:
        heights = self.heights.at[self.start + point]
        return heights.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def clearance(self, x: Array, y: Array) -> tuple[Array, Vector]:
        """Measure the distance of points from the edge under them, and find that edge's normal."""
        edge = stored(edge_under(x))
        left_height = self.height(edge)
        slope = (self.height(edge + 1) - left_height) / GROUND_STEP
        normal_y = jax.lax.rsqrt(1 + slope**2)
        height_above = y - left_height - slope * (x - edge * GROUND_STEP)
        return height_above * normal_y, Vector(-slope * normal_y, normal_y)

    def lidar(self, x: Array, y: Array) -> Array:
        """Find where each ray first meets the ground, as a fraction of its range: (rays, envs)."""
        points = stored(edge_under(x) + np.arange(LIDAR_POINTS)[:, None])
        # How far each point lies ahead of the sensor, and below it
        ahead, below = stored((points * GROUND_STEP - x, y - self.height(points)))
        ray_forward = np.sin(LIDAR_ANGLES)[:, None]
        ray_down = np.cos(LIDAR_ANGLES)[:, None]

        def offset_from_ray(point: int) -> Array:
            return ray_down * ahead[point] - ray_forward * below[point]

        def meet_edge(left: int, nearest: Array) -> Array:
            """A ray meets an edge whose ends lie on its two sides."""
            right = left + 1
            left_offset = offset_from_ray(left)
            right_offset = offset_from_ray(right)
            cross_product = ahead[right] * below[left] - ahead[left] * below[right]
            fraction = cross_product / ((right_offset - left_offset) * LIDAR_RANGE)
            is_met = (left_offset <= 0) & (right_offset > 0) & (fraction > 0)
            return jnp.where(is_met & (fraction < nearest), fraction, nearest)

        full_range = jnp.ones((len(LIDAR_ANGLES), len(x)))
        return short_loop(LIDAR_POINTS - 1, meet_edge, full_range)
