"""Every pixel reaches the networks, on the scale of its space."""

import importlib.util
import json

import jax
import jitrl
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ALGORITHMS, CONTINUOUS, SMALL, kwargs, read, run, train
from helpers import jitrl as command
from jitrl.plugins.flags import PluginFlags
from jitrl.plugins.spaces import SpaceMap
from jitrl.plugins.stored_spaces import describe_space, read_space
from rich_envs import Maps

ACTION = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize(("sides", "in_dict"), [((40, 47), False), ((64, 41), True)])
def test_the_last_row_and_the_last_column_change_the_action(name, sides, in_dict):
    algorithm = ALGORITHMS[name]
    picture = spaces.Box(0, 255, (*sides, 1), np.uint8)
    flags = algorithm.seams().Flags(hidden_sizes=(8,))
    seen = spaces.Dict(camera=picture) if in_dict else picture
    mapping = SpaceMap(seen, ACTION, flags, senses=algorithm.Senses)
    images = np.full((3, *picture.shape), 100, np.uint8)
    images[1, -1] = images[2, :, -1] = 255
    observations = mapping.encode({"camera": images} if in_dict else images, (3,))

    @jax.jit
    def act(observations):
        agent = algorithm.init_agent(flags, mapping, jax.random.PRNGKey(0))
        memory = algorithm.fresh_memory(flags, mapping, 3)
        return algorithm.policy_step(flags, mapping, agent, memory, observations)[0]

    plain, *changed = np.asarray(act(observations))
    assert all(abs(action - plain).max() > 1e-6 for action in changed)


@pytest.mark.parametrize(("version", "expected"), [(2, [0, 128, 255]), (1, [3, 4, 5])])
def test_an_image_is_scaled_by_its_bounds_unless_its_run_is_older(version, expected):
    space = spaces.Box(3, 5, (36, 36), np.uint8)
    mapping = SpaceMap(space, ACTION, PluginFlags(spaces_version=version))
    image = np.resize(np.uint8([3, 4, 5]), space.shape)
    assert mapping.encode(image)[0, :3, 0].tolist() == expected


def test_a_pixel_outside_those_bounds_stops_the_run(capsys):
    assert run("ppo", f"{SMALL['ppo']} --env-id rich_envs:Maps {kwargs(top=200)}") == 1
    assert "gave the observation 200, outside" in capsys.readouterr().err


def test_stacked_cameras_alone_are_played_and_exported():
    folder = train("ppo", "--env-id rich_envs:Maps --frame-stack 2 --total-timesteps 16")
    policy, env = jitrl.load_policy(folder), Maps()
    (observation, _), memory, total = env.reset(), None, 0
    for _ in range(3):
        action, memory = policy.step(observation, memory)
        observation, reward, *_ = env.step(action)
        total += reward
    assert total == pytest.approx(read(folder / "result.json")["eval_return_mean"], rel=1e-3)
    if importlib.util.find_spec("jax2onnx"):
        assert command(f"export {folder}") == 0


def test_a_large_uniform_bound_is_stored_as_one_number():
    space = spaces.Box(0, 255, (480, 640, 3), np.uint8)
    text = json.dumps(space, default=describe_space)
    assert len(text) < 200 and read_space(json.loads(text)) == space
    uneven = spaces.Box(-np.inf, np.arange(2000.0), dtype=np.float64)
    assert read_space(json.loads(json.dumps(uneven, default=describe_space))) == uneven
