"""A run says how it is doing, and stops at a target."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, jitrl, metrics, read, run, summary, train
from jitrl.algos import ppo
from jitrl.envs.episodes import Episodes

CARTPOLE = "--env-id CartPole-v1 --total-timesteps 20000"
SHORT = "--num-envs 8 --num-steps 32 --total-timesteps 2048 --eval-episodes 10"


class IgnoredActions(gymnasium.ActionWrapper):
    def action(self, action):
        return 0


class ConstantObservation(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.ones_like(observation)


class Drifting(Episodes):
    observation_space = action_space = spaces.Box(-10, 10, (1,))
    max_episode_steps = 10

    def begin(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def advance(self, key, position, action):
        return position + 1, position + 1, position[0], False


def diagnosis(capsys):
    """Return the run's remark, which must also be its last line."""
    remark = read("run/result.json")["diagnosis"]
    assert remark == capsys.readouterr().out.splitlines()[-1]
    return remark


@pytest.mark.parametrize(
    ("name", "task", "cause"),
    [
        ("ppo", f"CartPole-v1 --env-wrappers {__name__}:IgnoredActions", "ignore its actions"),
        ("sac", f"{__name__}:Drifting --env-backend jax", "ignore its actions"),
        ("dqn", f"CartPole-v1 --env-wrappers {__name__}:ConstantObservation", "never changed"),
        (
            "ppo",
            "MountainCar-v0 --eval-max-episode-steps 50 --learning-rate 1e-9",
            "Train for longer",
        ),
    ],
)
def test_a_fault_in_the_task_is_named(name, task, cause, capsys):
    train(name, f"--env-id {task} {SHORT}")
    remark = diagnosis(capsys)
    assert "not clearly better than the untrained" in remark and cause in remark


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [("ppo", CARTPOLE), ("dqn", CARTPOLE), ("sac", "--env-id Pendulum-v1 --total-timesteps 12000")],
)
def test_a_healthy_run_draws_no_remark_and_a_hundredfold_rate_does(name, task, capsys):
    assert run(name, f"{task} --eval-every-steps 4000 --run-dir healthy") == 0
    result = read("healthy/result.json")
    rows = metrics("healthy")
    best = max((row for row in rows if "eval/return" in row), key=lambda row: row["eval/return"])
    assert result["diagnosis"] is None
    assert (result["best_step"], result["best_return"]) == (best["step"], best["eval/return"])
    assert result["untrained_return"] < (-1000 if name == "sac" else 150)
    assert {"loss/explained_variance", "loss/grad_norm"} <= rows[-1].keys()
    assert f"untrained policy scored {result['untrained_return']:.1f}" in capsys.readouterr().out

    rate = 100 * read("healthy/config.json")["settings"]["learning_rate"]
    assert run(name, f"{task} --learning-rate {rate} --run-dir run") == 0
    assert "learning rate looks too high" in diagnosis(capsys)


def test_the_diagnostics_match_numpy():
    random = np.random.default_rng(0)
    values, targets = random.normal(size=(2, 50))
    actions = random.normal(size=(50, 2))
    valid = random.random(50) < 0.8
    batch = ppo.Batch(None, None, actions, None, targets - values, targets, valid)
    env = type("Spaces", (), {"continuous_size": 2, "bounded": np.array([True, False])})
    found = ppo.diagnostics(env, batch)
    explained = 1 - np.var((targets - values)[valid]) / np.var(targets[valid])
    assert found["loss/explained_variance"] == pytest.approx(explained, rel=1e-4)
    assert found["train/saturated_actions"] == pytest.approx(
        np.mean(abs(actions[valid, 0]) >= 1) / 2
    )


def test_a_run_stops_at_its_target_and_is_scored_on_other_episodes(capsys):
    flags = "--env-id Pendulum-v1 --total-timesteps 640 --eval-every-steps 32"
    train("ppo", f"{flags} --target-return -5000")
    result = read("run/result.json")
    row = metrics("run")[-1]
    assert (result["status"], result["env_steps"], result["reached_target"]) == (
        "finished",
        32,
        -5000,
    )
    assert row["eval/return"] == result["eval_return_mean"] != row["eval/return_at_target"]

    assert run("ppo", "--resume run") == 0
    assert "raise --target-return" in capsys.readouterr().out
    assert run("ppo", "--resume run --target-return None --total-timesteps 64") == 0
    result = read("run/result.json")
    assert (result["env_steps"], result["reached_target"]) == (64, None)
    assert run("ppo", f"{flags} --target-return 0 --eval-episodes 0") == 2


@pytest.mark.slow
def test_a_grid_takes_a_target_and_its_report_marks_the_runs():
    task = f"--env-ids Pendulum-v1 --total-timesteps 320 {SMALL['ppo']}"
    assert jitrl(f"run --algorithms ppo {task} --target-return -5000 0 --out grid") == 0
    stopped, unreached = sorted(summary(), key=lambda row: float(row["target_return"]))
    assert "stopped on reaching the target" in stopped["remarks"]
    assert (stopped["reached_target"], unreached["reached_target"]) == ("1", "0")
    assert not unreached["remarks"]
