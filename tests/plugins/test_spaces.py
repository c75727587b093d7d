"""Properties of the mapping between an environment's values and the networks'."""

import json

import jax
import numpy as np
import pytest
from gymnasium import spaces
from jitrl.algos import ppo
from jitrl.plugins.older_runs import PLUGIN_LEGACY
from jitrl.plugins.space_parts import bounds
from jitrl.plugins.spaces import SpaceMap
from jitrl.plugins.stored_spaces import describe_space, read_space
from random_spaces import modest_sample, random_space


@pytest.mark.parametrize("seed", range(4))
def test_every_action_is_inside_its_space_and_can_reach_its_bounds(seed):
    random = np.random.default_rng(seed)
    for space in (random_space(random) for _ in range(100)):
        mapping = SpaceMap(spaces.Discrete(2), space)
        shape = (40, mapping.action_size)
        if mapping.action_choices is None:
            given = np.float32(random.normal(size=shape) * 10.0 ** random.integers(-1, 3, (40, 1)))
            given[:2] = [[-1], [1]]
        else:
            given = np.int32(random.integers(0, mapping.action_choices, shape))
            given[0], given[1] = 0, mapping.action_choices - 1
        actions = mapping.decode(given)
        assert actions.dtype == space.dtype
        assert all(space.contains(np.asarray(action)) for action in actions), space
        ends = actions[:2].reshape(2, -1)[:, mapping.bounded]
        low, high = expected = np.array(bounds(space), float)[:, mapping.bounded]
        assert (abs(ends - expected) <= 1e-6 * (high - low + abs(low))).all(), space


@pytest.mark.parametrize("seed", range(4))
def test_every_observation_arrives_as_gymnasium_would_flatten_it(seed):
    random = np.random.default_rng(seed)
    for index, space in enumerate(random_space(random, depth=2) for _ in range(60)):
        mapping, value = SpaceMap(space, spaces.Discrete(2)), modest_sample(space, random)
        expected = spaces.flatten(space, value).astype("float32")
        np.testing.assert_array_equal(mapping.encode(jax.tree.map(np.asarray, value)), expected)
        if index < 4:  # and on the device
            np.testing.assert_array_equal(jax.jit(mapping.encode)(value), expected)


def test_a_stored_space_reads_back_as_it_was():
    random = np.random.default_rng(0)
    for space in (random_space(random, depth=2) for _ in range(200)):
        stored = json.dumps(space, default=describe_space, allow_nan=False)
        assert json.dumps(read_space(json.loads(stored)), default=describe_space) == stored
        assert read_space(json.loads(stored)) == space


@pytest.mark.parametrize(
    ("shape", "dtype", "seen"),
    [
        ((4, 64, 64, 3), "u1", (64, 64, 12)),
        ((4, 84, 84), "u1", (84, 84, 4)),
        ((40, 50), "u1", (40, 50, 1)),
        ((3, 64, 64), "f4", (12288,)),
        ((7, 7, 3), "u1", (147,)),
    ],
)
def test_large_arrays_of_bytes_are_images_whose_pixels_keep_their_places(shape, dtype, seen):
    mapping = SpaceMap(spaces.Box(0, 255, shape, dtype), spaces.Discrete(2))
    assert (mapping.observation_shape, mapping.has_images) == (seen, len(seen) == 3)
    if len(shape) == 4:
        frames = np.random.default_rng(0).integers(0, 256, shape, dtype)
        np.testing.assert_array_equal(mapping.encode(frames), np.concatenate(list(frames), axis=-1))


def test_minigrid_s_cells_are_one_hots_and_in_an_earlier_run_amounts():
    flags = ppo.seams().Flags(env_id="MiniGrid-MemoryS7-v0", env_backend="envpool", num_envs=1)
    env = ppo.make_env(flags, 0)
    seen = env.first_step().observation
    cells = env.encode(seen, (1,))[0, env.layout["image"]].reshape(7, 7, 21)
    for channel, part in enumerate(np.split(cells, [11, 17], axis=-1)):
        np.testing.assert_array_equal(part, np.eye(part.shape[-1])[seen["image"][0, ..., channel]])
    earlier = ppo.seams().Flags(**vars(flags) | PLUGIN_LEGACY)
    assert ppo.make_env(earlier, 0).observation_shape == (247,)
