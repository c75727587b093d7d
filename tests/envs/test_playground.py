"""MuJoCo Playground against its raw tasks."""

import csv
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import helpers
import jax
import jitrl
import numpy as np
import optax
import pytest
from helpers import SMALL, kwargs, metrics, read, run, summary, train
from jitrl.algos import ppo

playground = pytest.importorskip("jitrl.envs.playground", exc_type=ImportError)
TASK = "playground/CartpoleSwingup --env-backend jax"
KEYS = jax.random.split(jax.random.PRNGKey(0), 3)


@pytest.mark.parametrize("family", ["dmc", "robot"])  # which keep different parts of the state
def test_each_step_equals_the_raw_task_s_and_a_new_episode_is_fresh(family):
    task = type("Task", (playground.TASKS["PendulumSwingup"],), {"family": family})(
        episode_length=4
    )
    raw = playground.registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    step, raw_step = jax.jit(jax.vmap(task.step)), jax.jit(jax.vmap(raw.step))
    (first, state), expected = (
        jax.jit(jax.vmap(task.reset))(KEYS),
        jax.jit(jax.vmap(raw.reset))(KEYS),
    )
    np.testing.assert_allclose(first, expected.obs, atol=1e-6)
    for now, action in enumerate(np.random.default_rng(0).uniform(-1, 1, (4, 3, 1)), 1):
        observation, state, reward, terminated, truncated, info = step(KEYS, state, action)
        expected = raw_step(expected, action)
        np.testing.assert_allclose(info["final_observation"], expected.obs, atol=1e-5)
        np.testing.assert_allclose(reward, expected.reward)
        assert not terminated.any() and truncated.tolist() == [now == 4] * 3
    assert not state.time.any()
    assert len(np.unique(np.concatenate([first, observation, expected.obs])[:, 0])) == 9


def heavier(model, keys):
    """A randomiser of the kind that Playground's robots have."""
    masses = jax.vmap(lambda key: model.body_mass * (1 + jax.random.uniform(key)))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


@pytest.mark.parametrize("way", [{"body_mass": [1, 2]}, "test_playground:heavier"])
def test_each_copy_keeps_a_model_of_its_own_which_its_physics_follows(way):
    task = playground.TASKS["CartpoleSwingup"](randomise=way, episode_length=1)
    _, state = jax.jit(jax.vmap(task.reset))(KEYS)
    _, after, *_, info = jax.jit(jax.vmap(task.step))(KEYS, state, np.ones((3, 1)))
    masses = np.array(state.drawn[0]["body_mass"])
    np.testing.assert_array_equal(after.drawn[0]["body_mass"], masses)
    gained = (
        info["final_observation"][:, 3] - state.task.obs[:, 3]
    )  # A push speeds a light cart more.
    assert np.argsort(gained).tolist() == np.argsort(-masses[:, 1]).tolist()
    assert gained.max() > 1.02 * gained.min()


def test_every_deepmind_control_task_keeps_the_protocol():
    tasks = [each for each in playground.TASKS.values() if each.family == "dmc"]
    assert len(tasks) == 25
    for task in (each() for each in tasks):
        _, state = jax.eval_shape(task.reset, KEYS[0])
        action = task.action_space.sample()
        observation, after, reward, *_ = jax.eval_shape(task.step, KEYS[0], state, action)
        assert (observation.shape, reward.shape) == (task.observation_space.shape, ())
        assert jax.tree.all(
            jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), state, after)
        )


def test_seeds_together_are_logged_evaluated_loaded_and_filmed():
    flags = f"{TASK} {SMALL['ppo']} {kwargs(episode_length=8)} --log-info reward/upright"
    grid = "--seeds 1 2 --seeds-per-process 2 --total-timesteps 32 --out grid"
    assert helpers.jitrl(f"run --algorithms ppo --env-ids {flags} {grid}") == 0
    folder = next(Path("grid").glob("*/ppo/seed_1"))
    assert read(folder / "config.json")["settings"]["action_repeat"] == 4  # the family's preset
    assert 0 < metrics(folder)[-1]["eval/reward/upright"] < 0.01  # It still hangs.
    assert helpers.jitrl(f"evaluate grid {kwargs(episode_length=4)} --capture-video") == 0
    assert [row["condition"] for row in summary()] == ["", "episode_length=4"]
    assert list(folder.glob("evaluations/*.mp4"))
    assert jitrl.load_policy(folder)(np.zeros(5)).shape == (1,)


@pytest.fixture
def no_download(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("Playground would download")

    monkeypatch.setattr("mujoco_playground._src.mjx_env._clone_with_progress", refuse)


@pytest.mark.parametrize("name", ["BerkeleyHumanoidJoystickFlatTerrain", "PandaPickCube"])
def test_a_humanoid_and_an_arm_load_with_no_download_and_step_as_the_raw_task(name, no_download):
    task = playground.TASKS[name]()
    action = np.full(task.action_space.shape, 0.3, "float32")
    _, state = jax.jit(task.begin)(KEYS[0])
    observation, _, reward, *_ = jax.jit(task.advance)(KEYS[1], state, action)
    expected = jax.jit(lambda key: task.raw.step(task.raw.reset(key), action))(KEYS[0])
    for ours, raw in zip(*map(jax.tree.leaves, (observation, expected.obs)), strict=True):
        np.testing.assert_allclose(ours, raw, rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(reward, expected.reward, rtol=1e-3, atol=1e-4)
    assert ("actor_keys" in task.default_flags) == isinstance(observation, dict)


def test_the_actor_is_kept_to_the_state_wherever_a_task_has_a_privileged_one():
    robots = playground.registry.locomotion._envs | playground.registry.manipulation._envs
    for name, maker in robots.items():
        raw_class = getattr(maker, "func", maker)
        source = "".join(map(inspect.getsource, raw_class.__mro__[:2]))
        is_kept = "actor_keys" in playground.TASKS[name].default_flags
        assert is_kept == ("privileged_state" in source), name


def test_go1_trains_with_a_privileged_critic_and_randomisation(no_download, capsys):
    task = f"--env-id playground/Go1JoystickFlatTerrain {kwargs(randomise=True, episode_length=4)}"
    folder = train("ppo", f"{task} --total-timesteps 16 --eval-episodes 0")
    assert "a vector of 171 (48 for the actor)" in capsys.readouterr().out
    assert metrics(folder)[-1]["train/episode_length"] == 4
    assert jitrl.load_policy(folder)({"state": np.zeros(48)}).shape == (12,)


def test_go1_does_not_deadlock_on_two_cores_with_its_preset():
    command = [sys.executable, helpers.ROOT / "algos" / "ppo.py", "--run-dir", "go1"]
    command += ["--env-id", "playground/Go1JoystickFlatTerrain", "--devices", "2"]
    command += ["--total-timesteps", "5120", "--eval-episodes", "0"]
    variables = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    subprocess.run(command, env=variables, check=True, timeout=280)
    assert read("go1/result.json")["env_steps"] == 5120


@pytest.mark.parametrize(("threads", "devices"), [(None, 1), ("6", 2)])
def test_a_user_s_mjx_task_is_split_only_with_spare_threads(threads, devices, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    if threads:
        monkeypatch.setenv("PJRT_NPROC", threads)
    monkeypatch.setattr(ppo, "count_cores", lambda: 2)
    task = "--env-id tiny_envs:JaxCounter --env-backend jax"  # This process has imported MJX.
    folder = train("ppo", f"{task} --num-envs 128 --total-timesteps 1024")
    assert read(folder / "config.json")["devices"] == devices


def test_sac_trains():
    flags = f"--env-id playground/PendulumSwingup {kwargs(episode_length=8)} --eval-episodes 0"
    assert metrics(train("sac", f"{flags} --total-timesteps 64"))[-1]["train/updates"] == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("playground/cartpoleswingup --env-backend jax", "Nearest: playground/CartpoleSwingup"),
        (f"{TASK} {kwargs(episode_len=5)}", "Nearest: episode_length"),
        (f"{TASK} {kwargs(impl='warp')}", "needs a GPU"),
        (f"{TASK} {kwargs(randomise=True)}", "no randomiser"),
    ],
)
def test_a_mistake_is_refused(flags, words, capsys):
    assert run("ppo", f"--env-id {flags}") == 2
    assert words in capsys.readouterr().err


def test_brax_s_rate_anneals_in_optax():
    from jitrl.peers.brax_training import AnnealedRate

    rate = AnnealedRate(0.4)
    rate.updates = 4
    optimiser = optax.sgd(rate)
    state = optimiser.init(0.0)
    for expected in (0.4, 0.3, 0.2, 0.1, 0):
        change, state = optimiser.update(np.float32(1), state)
        assert -change == pytest.approx(expected)


def test_brax_trains_under_the_driver():
    small = "--num-envs 4 --rollouts 1 --num-minibatches 2 --update-epochs 1 --num-steps 5"
    small += " --hidden-sizes 8 --total-timesteps 20 --eval-every-steps 20 --eval-episodes 1"
    task = "--env-ids playground/PendulumSwingup --resets-per-eval 1 --anneal-lr true"
    assert helpers.jitrl(f"run --algorithms brax_ppo {task} {small} --out grid") == 0
    (path,) = Path("grid").glob("*/*/*/metrics.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 20] and "loss/policy" in rows[-1]
    assert helpers.jitrl("report grid") == 0
    (summary,) = csv.DictReader(Path("grid/report/summary.csv").read_text().splitlines())
    assert float(summary["final_return_iqm"]) == pytest.approx(rows[-1]["eval/return"], abs=0.1)
