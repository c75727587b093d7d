"""The JAX walker, against envpool's Box2D and against physics."""

import envpool
import jax
import numpy as np
import pytest
from jitrl.envs import bipedal_walker as task
from jitrl.envs import walker_terrain
from jitrl.envs.impulse_solver import invert
from jitrl.envs.rigid_bodies import Body, mass_properties
from jitrl.envs.walker_fidelity import median_error, random_actions, trajectories

EPISODES = 64


@pytest.fixture(scope="module")
def walker():
    walker = task.BipedalWalker(num_terrains=16)
    keys = jax.random.split(jax.random.PRNGKey(0), EPISODES)
    step = jax.jit(jax.vmap(lambda *inputs: walker.step(*inputs, task.Params(150))))
    return lambda state, action: step(keys, state, action), jax.vmap(walker.reset)(keys)


def test_a_rectangle_has_the_textbook_mass_and_inertia():
    assert mass_properties(Body([0, 4, 4 + 2j, 2j], 3.0)) == pytest.approx((24, 2 + 1j, 40))


def test_inversion_agrees_with_numpy():
    factors = np.random.default_rng(0).normal(size=(3, 5, 5))
    matrices = (factors @ factors.mT + np.eye(5)).astype("float32")
    np.testing.assert_allclose(invert(matrices.T).T, np.linalg.inv(matrices), atol=1e-5)


def test_the_lidar_agrees_with_marching_along_each_ray():
    heights = walker_terrain.make_terrains(1, np.random.default_rng(0))[0]
    x, ground_x = (
        np.linspace(5, 80, 30, dtype="float32"),
        walker_terrain.GROUND_STEP * np.arange(len(heights)),
    )
    y = (np.interp(x, ground_x, heights) + 2).astype("float32")
    lidar = jax.jit(walker_terrain.Ground.lidar)(
        walker_terrain.Ground(heights, np.zeros(30, int)), x, y
    )
    shares, angles = np.linspace(0, 1, 2001)[:, None, None], walker_terrain.LIDAR_ANGLES[:, None]
    ray_x = x + shares * walker_terrain.LIDAR_RANGE * np.sin(angles)
    under = y - shares * walker_terrain.LIDAR_RANGE * np.cos(angles) < np.interp(
        ray_x, ground_x, heights
    )
    expected = np.where(under.any(axis=0), under.argmax(axis=0) / 2000, 1)
    np.testing.assert_allclose(lidar, expected, atol=2e-3)


def test_an_episode_begins_as_in_box2d(walker):
    original = envpool.make_gymnasium("BipedalWalker-v3", num_envs=EPISODES).reset()[0]
    np.testing.assert_allclose(walker[1][0].mean(axis=0), original.mean(axis=0), atol=0.005)


def test_open_loop_trajectories_stay_near_box2d_s():
    original, ours = trajectories(random_actions(steps=10, episodes=200, seed=1))
    for part in ("Hull angle", "Hull velocity", "Joint angles", "Joint speeds", "Lidar"):
        unrelated = median_error(original[-1], original[-1, ::-1], part)
        assert median_error(original[-1], ours[-1], part) < 0.5 * unrelated, part


def test_in_the_air_the_motors_cannot_change_the_fall(walker):
    step, (_, state) = walker
    lifted = state.motion._replace(position=state.motion.position.at[:, 1].add(20))
    state = state._replace(motion=lifted, time=state.time + 1)
    for action in random_actions(steps=25, episodes=EPISODES):
        state = step(state, action)[1]
    change = state.motion.velocity[:, :2] - lifted.velocity[:, :2]
    np.testing.assert_allclose(change, [[0, -10 * 25 / 50]] * EPISODES, atol=1e-3)


def test_falling_the_finish_line_and_the_time_limit_end_an_episode(walker):
    step, (first, state) = walker
    shift = np.where(np.arange(EPISODES) == 0, task.FINISH_LINE, 0)
    position = state.motion.position.at[:, 0].add(shift).at[0, 1].add(10)
    state = state._replace(motion=state.motion._replace(position=position), time=state.time + 1)
    results = []
    for action in random_actions(steps=149, episodes=EPISODES):
        observation, state, *result, _ = step(state, action)
        results.append([observation[:, 14], *result])
    lidar, reward, terminated, truncated = np.array(results).swapaxes(0, 1)
    assert terminated[0, 0] and abs(reward[0, 0]) < 1
    assert set(reward[1:][terminated[1:] > 0]) == {-100}
    never_ended = ~terminated[:-1].any(axis=0)
    assert never_ended.any() and not truncated[:-1].any()
    assert (truncated[-1] == never_ended).all()
    assert set(lidar[terminated + truncated > 0]) == {float(first[0, 14])}


def test_the_gpu_s_way_of_stepping_differs_only_by_rounding(walker, monkeypatch):
    step, (_, state) = walker
    *actions, action = random_actions(steps=30, episodes=EPISODES)
    for earlier in actions:
        state = step(state, earlier)[1]
    expected = step(state, action)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    other = task.BipedalWalker(num_terrains=16)
    actual = jax.jit(jax.vmap(other.simulate))(state, action)
    np.testing.assert_allclose(actual[1], expected[-1]["final_observation"], atol=2e-4)
    np.testing.assert_allclose(actual[2], expected[2], atol=2e-4)
    assert (state.touched_edges >= 0).any()  # so that contacts were solved


def test_a_shove_comes_once_a_second_with_its_deviation():
    state = task.BipedalWalker(1).reset(jax.random.PRNGKey(0))[1]
    keys = jax.random.split(jax.random.PRNGKey(1), 100_000)
    after = jax.vmap(lambda key: task.shoved(state, 2.0, key).motion.velocity)(keys)
    change = np.array(after - state.motion.velocity)
    assert not change[:, 1:].any()
    kicks = change[change[:, 0] != 0, 0]
    assert (len(kicks), kicks.std()) == pytest.approx((2000, 2), rel=0.07)
