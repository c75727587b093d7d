"""Stable-Baselines3 and SBX behind our flags. They need the peers extra."""

import importlib.util
from pathlib import Path

import envpool
import numpy as np
import pytest
from helpers import jitrl, metrics, read, summary
from jitrl.throughput.timing import after_warm_up

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sbx"), reason="no peers extra")


def test_the_adapter_resets_in_the_same_step_and_keeps_the_final_observation():
    from jitrl.peers.envpool_adapter import EnvpoolVecEnv

    adapter = EnvpoolVecEnv("Pendulum-v1", 2, seed=3, reward_clip=0.01, max_episode_steps=3)
    pool = envpool.make_gymnasium("Pendulum-v1", num_envs=2, seed=3, max_episode_steps=3)
    np.testing.assert_array_equal(adapter.reset(), pool.reset()[0])
    action, total = np.ones((2, 1), "float32"), 0
    for _ in range(3):
        observation, clipped, done, infos = adapter.step(action)
        final, reward, *_ = pool.step(action)
        total += reward
    assert done.all() and infos[1]["TimeLimit.truncated"] and clipped.min() >= -0.0101
    np.testing.assert_array_equal(infos[1]["terminal_observation"], final[1])
    np.testing.assert_array_equal(observation, pool.step(action)[0])
    np.testing.assert_allclose([value for _, value in adapter.episode_returns], total, rtol=1e-5)


@pytest.mark.parametrize("library", ["sb3", "sbx"])
@pytest.mark.parametrize(
    ("algorithm", "flags"), [("ppo", "--num-minibatches 2"), ("sac", "--updates-per-step 0.125")]
)
def test_a_peer_trains_under_the_driver(library, algorithm, flags):
    small = "--num-envs 2 --num-steps 32 --hidden-sizes 8 --log-every-steps 128 --eval-episodes 3"
    name, task = f"{library}_{algorithm}", "--env-ids Pendulum-v1 --total-timesteps 600"
    assert jitrl(f"run --algorithms {name} {task} {small} {flags} --out grid") == 0
    folder = Path("grid/Pendulum-v1", name, "seed_1")
    result, last = read(folder / "result.json"), metrics(folder)[-1]
    assert (result["env_steps"], len(result["eval_returns"])) == (600, 3)
    assert -2000 < last["train/episode_return"] < -500
    assert any(key.startswith("loss/") for row in metrics(folder) for key in row)


@pytest.mark.parametrize("name", ["sb3_dqn", "sbx_dqn"])
def test_a_peer_stops_at_a_target_as_ours_do(name):
    task = "--env-ids CartPole-v1 --total-timesteps 4000 --target-return 5"
    assert jitrl(f"run --algorithms {name} {task} --out grid") == 0
    (row,) = summary()
    assert "stopped on reaching" in row["remarks"] and row["reached_target"] == "1"
    assert read(f"grid/CartPole-v1/{name}/seed_1/result.json")["env_steps"] < 250


@pytest.mark.parametrize("name", ["sb3_dqn", "sbx_dqn"])
def test_a_dqn_s_rows_show_its_updates_so_that_it_can_be_timed(name):
    task = "--env-ids CartPole-v1 --total-timesteps 300"
    small = "--hidden-sizes 8 --learning-starts 64 --log-every-steps 64 --eval-episodes 1"
    assert jitrl(f"run --algorithms {name} {task} {small} --out grid") == 0
    assert after_warm_up(metrics(f"grid/CartPole-v1/{name}/seed_1")[:-1])


@pytest.mark.parametrize("suite", ["peers", "dqn", "masks", "cameras", "memory", "agents"])
def test_every_script_accepts_its_suite(suite, capsys):
    if suite == "memory":
        pytest.importorskip("popgym")
    assert jitrl(f"run --suite {suite} --dry-run") == 0
    assert "sb3_" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "task", "least"),
    [
        ("sb3_maskable_ppo", "Knapsack-v1", 6),  # An illegal item would end the episode at once.
        ("sb3_maskable_ppo", "Taxi-v4 --env-backend gymnasium", -200),  # or it would cost 10
        ("sb3_recurrent_ppo", "jitrl.envs.memory:CartPoleNoVel-v1 --env-backend gymnasium", 8),
        ("sb3_ppo", "jitrl.envs.reach:Reach-v0 --env-backend gymnasium", -120),
    ],
)
def test_masks_memory_and_cameras_reach_a_peer(name, task, least):
    small = "--num-envs 2 --num-steps 16 --num-minibatches 1 --normalise-observations"
    assert jitrl(f"run --algorithms {name} --env-ids {task} {small} --total-timesteps 64") == 0
    (result,) = Path("runs/grid").rglob("result.json")
    assert min(read(result)["eval_returns"]) >= least


def test_supersuit_s_vector_bootstraps_and_averages_over_agents_as_ours_does():
    from jitrl.peers.supersuit_adapter import SuperSuitVecEnv

    task = "mpe2.simple_spread_v4:parallel_env"
    adapter = SuperSuitVecEnv(task, 2, seed=3, reward_clip=None, max_cycles=2)
    adapter.reset()
    _, first, _, _ = adapter.step(np.zeros(6, int))
    _, second, done, infos = adapter.step(np.zeros(6, int))
    assert done.all() and all(info["TimeLimit.truncated"] for info in infos)
    expected = (first + second).reshape(2, 3).mean(axis=1)
    np.testing.assert_allclose([value for _, value in adapter.episode_returns], expected, 1e-5)
