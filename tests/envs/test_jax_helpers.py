"""What jitrl.envs offers the author of a JAX environment."""

import importlib.util

import jax
import numpy as np
import pytest
from helpers import kwargs, play, run
from jitrl.algos import ppo
from jitrl.envs.episodes import Episodes
from tiny_envs import UNIT


class Drift(Episodes):
    """It starts at random, moves at a speed of its own, and ends when it is told to."""

    observation_space, action_space, max_episode_steps = UNIT, UNIT, 3

    def randomise(self, key):
        return jax.random.uniform(key, minval=1, maxval=2)

    def begin(self, key, speed):
        return (start := jax.random.uniform(key, (1,))), start

    def advance(self, key, place, action, speed):
        return place + speed, place + speed, speed, action[0] > 0.5


def make(env_id, **env_kwargs):
    flags = dict(env_id=env_id, env_backend="jax", num_envs=2, env_kwargs=env_kwargs)
    return ppo.make_env(ppo.seams().Flags(**flags, log_info=("shove",)), 0)


def test_episodes_end_by_the_task_or_the_limit_and_each_copy_keeps_its_parameters():
    actions = np.zeros((8, 2, 1))
    actions[0, 1] = 1
    steps = play(make("test_jax_helpers:Drift"), actions)
    assert steps.truncated.T.tolist() == [[0, 0, 1, 0, 0, 0, 1, 0], [0, 0, 0, 0, 1, 0, 0, 0]]
    assert np.argwhere(steps.terminated).tolist() == [[0, 1]]
    speeds = steps.reward[0]
    assert speeds[0] != speeds[1]
    np.testing.assert_array_equal(steps.reward, speeds * steps.valid)
    moved = np.diff(steps.observation[..., 0], axis=0)  # The last step of an episode moves too.
    np.testing.assert_allclose(moved[steps.valid[1:]], steps.reward[1:][steps.valid[1:]], rtol=1e-5)
    starts = steps.observation[~steps.valid]
    assert len(np.unique(starts)) == 4 and starts.max() < 1


def test_the_limit_is_an_argument():
    steps = play(make("test_jax_helpers:Drift", max_episode_steps=1), np.zeros((4, 2, 1)))
    assert steps.truncated[:, 0].tolist() == [1, 0, 1, 0]


def test_any_environment_s_parameters_can_be_drawn_for_each_copy():
    task = dict(env="jitrl.envs.bipedal_walker:BipedalWalker", ranges={"shove": [1, 2]})
    env = make("jitrl.envs.randomised:Randomised", **task, max_episode_steps=2)
    steps = play(env, np.zeros((6, 2, 4)))
    first, second = steps.report["shove"][steps.game_over].reshape(2, 2)
    assert first.tolist() == second.tolist() and 1 < first.min() < first.max() < 2


def test_an_unknown_parameter_is_named(capsys):
    task = kwargs(env="jitrl.envs.bipedal_walker:BipedalWalker", ranges={"shov": [1, 2]})
    assert run("ppo", f"--env-id jitrl.envs.randomised:Randomised --env-backend jax {task}") == 2
    assert "Nearest: shove" in capsys.readouterr().err


@pytest.mark.skipif(bool(importlib.util.find_spec("mujoco_playground")), reason="it is installed")
def test_playground_without_its_extra_is_refused(capsys):
    assert run("ppo", "--env-id playground/CartpoleSwingup --env-backend jax") == 2
    assert ".[playground]" in capsys.readouterr().err
