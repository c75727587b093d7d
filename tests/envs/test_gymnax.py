"""Real gymnax, which holds back other libraries and so has an environment of its own in CI."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import CONTINUOUS, jitrl, kwargs, play, read, run, train
from jitrl.algos import ppo

pytest.importorskip("gymnax")


def test_ppo_learns_cartpole():
    assert (
        run("ppo", "--env-id CartPole-v1 --env-backend jax --total-timesteps 2e5 --run-dir run")
        == 0
    )
    assert read("run/result.json")["eval_return_mean"] > 300


@pytest.mark.parametrize("name", CONTINUOUS)
def test_arguments_reach_the_parameters(name):
    flags = f"--env-id Pendulum-v1 --env-backend jax {kwargs(max_steps_in_episode=5)}"
    folder = train(name, f"{flags} --total-timesteps 64")
    assert all(-5 * 16.3 < value < 0 for value in read(folder / "result.json")["eval_returns"])


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_minatar_is_found_by_its_id_and_gets_a_convolution(name, capsys):
    train(name, "--env-id Breakout-MinAtar --total-timesteps 64")
    assert "a grid of 10 x 10 x 4" in capsys.readouterr().out


def test_a_fall_is_a_termination_that_shows_the_fallen_pole():
    env = ppo.make_env(ppo.seams().Flags(env_id="CartPole-v1", env_backend="jax", num_envs=4), 0)
    steps = play(env, np.ones((30, 4, 1), "int32"))
    assert steps.terminated.sum() >= 8 and not steps.truncated.any()
    assert (abs(steps.observation[steps.terminated][:, 2]) > np.radians(12)).all()
    assert (abs(steps.observation[~steps.valid]) <= 0.05).all()


def test_an_unknown_id_gets_the_nearest_names(capsys):
    assert run("ppo", "--env-id cartpole-v1 --env-backend jax") == 2
    assert "Nearest: CartPole-v1" in capsys.readouterr().err


@pytest.mark.parametrize("copies", [1, 2])
def test_rejax_learns_under_the_driver(copies):
    pytest.importorskip("rejax")
    flags = f"--env-ids CartPole-v1 --total-timesteps 40000 --learning-rate 1e-3 --copies {copies}"
    assert jitrl(f"run --algorithms rejax_ppo {flags} --normalise-returns --out grid") == 0
    assert read("grid/CartPole-v1/rejax_ppo/seed_1/result.json")["eval_return_mean"] > 100


def test_the_quick_measurement_of_a_device_has_many_seeds_beside_rejax():
    small = "--total-timesteps 1024 --hidden-sizes 8 --eval-max-episode-steps 5"
    command = "gpu --quick --device cpu --seeds-together 2 --duration 0.2 --time-budget 5m"
    assert jitrl(f"{command} {small}") == 0
    page = Path("runs/cpu-quick/results.md").read_text()
    assert len(re.findall(r"together \| (ppo|rejax\\_ppo) \| [\d,]+ \|", page)) == 2
    assert r"mujoco\_playground is not installed" in page
    assert "## Throughput" not in page
