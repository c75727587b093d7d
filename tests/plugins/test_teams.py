"""PettingZoo's parallel environments, with shared weights."""

import importlib.util
import pickle
from pathlib import Path

import jax
import jitrl
import numpy as np
import pytest
import team_envs
from helpers import (
    ALGORITHMS,
    SMALL,
    arrays,
    checkpoints,
    kwargs,
    last_json,
    metrics,
    play,
    read,
    run,
    summary,
    train,
)
from helpers import jitrl as command
from jitrl.algos import ppo

SHIFTS = "--env-id team_envs:parallel_env"
MEAN_WAGE = (2 * 1 + 5 * 10 + 2 * 100) / 3


def open_env(arguments):
    return ppo.make_env(ppo.seams().resolve_flags(arguments.split()), seed=0)


def test_each_agent_is_an_environment_for_as_long_as_it_takes_part():
    env = open_env(f"{SHIFTS} --num-envs 2")
    steps = play(env, np.zeros((7, 6, 1), "float32"))
    early, steady, late = np.moveaxis(steps.valid.reshape(7, 2, 3)[:, 1], 1, 0).tolist()
    assert early == [1, 1, 0, 0, 0, 0, 1]
    assert steady == [1, 1, 1, 1, 1, 0, 1]
    assert late == [0, 0, 0, 1, 1, 0, 0]
    assert np.array_equal(steps.reward, steps.valid * np.tile([1, 10, 100], 2))
    assert np.argwhere(steps.terminated[:, :3]).tolist() == [[1, 0]]
    assert np.argwhere(steps.truncated[:, :3]).tolist() == [[4, 1], [4, 2]]
    assert np.argwhere(steps.game_over).tolist() == [[4, 0], [4, 3]]
    # The time, the seat and the state: where the late one joins, and at the time limit.
    assert steps.observation[2, 2].tolist() == [3, 0, 0, 1, -3, 7]
    assert steps.observation[4, 1].tolist() == [5, 0, 1, 0, -5, 7]


def test_only_the_critic_sees_the_state():
    env = open_env(SHIFTS)
    agent = ppo.init_agent(env.flags, env, jax.random.PRNGKey(0))
    seen = np.float32([[3, 0, 0, 1, -3, 7], [3, 0, 0, 1, 2, 1]])
    policy, values = ppo.predict(env.flags, env, agent, seen)
    assert policy.mean[0] == policy.mean[1] and values[0] != values[1]
    assert open_env(f"{SHIFTS} --no-global-state").observation_shape == (4,)


def test_agents_of_one_type_can_share_their_indicator():
    seen = open_env("--env-id team_envs:Twins --num-envs 1 --agent-indicator type").reset()
    assert seen.last.observation.tolist() == [[1, 1, 0], [1, 1, 0]]
    seen = open_env(f"{SHIFTS} --num-envs 1 --agent-indicator type").reset()
    assert np.array_equal(seen.last.observation[:, 1:4], np.eye(3))


def test_the_default_number_of_games_has_about_the_preset_s_environments():
    preset = ppo.merge_presets({"pettingzoo"}, {}).num_envs
    assert preset <= open_env(SHIFTS).num_envs < preset + 3


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "dqn"])
def test_a_return_is_the_mean_over_agents_and_an_episode_is_a_game(name, capsys):
    flags = f"{SHIFTS} --total-timesteps 144 --eval-episodes 5 --eval-num-envs 2"
    train(name, f"{flags} --log-info-sum cost")
    assert "returns averaged over the agents" in capsys.readouterr().out
    assert read("run/config.json")["return_over_agents"] == "mean"
    assert read("run/result.json")["eval_returns"] == pytest.approx([MEAN_WAGE] * 5)
    row = metrics("run")[-1]
    assert row["train/episode_return"] == pytest.approx(MEAN_WAGE)
    assert (row["train/window"], row["train/episode_length"]) == (2 * 4, 5)
    assert [row[f"eval/return_of_{name}"] for name in ("early", "steady", "late")] == [2, 50, 200]
    assert row["eval/cost_sum"] == pytest.approx(2 * (2 + 5 + 2) / 3)


def test_it_resumes_is_watched_and_filmed_and_repeats_in_worker_processes(capsys):
    task = "--env-id team_envs:Trades --total-timesteps 96"
    train("ppo", task)
    train("ppo", f"{task} --async-envs", "workers")
    np.testing.assert_equal(arrays(checkpoints("run")[-1]), arrays(checkpoints("workers")[-1]))
    assert run("ppo", "--resume run --total-timesteps 192 --num-envs 2") == 0
    assert run("ppo", "--watch run") == 0
    assert last_json(capsys)["eval_returns"] == read("run/result.json")["eval_returns"]
    train("ppo", f"{SHIFTS} --total-timesteps 48 --capture-video --video-format gif", "filmed")
    assert list(Path("filmed/videos").glob("*.gif"))
    jitrl.load_policy("filmed").save("saved")
    train("ppo", "--init-from saved --total-timesteps 48", "continued")


def test_training_episodes_can_be_shortened():
    steps = play(
        open_env(f"{SHIFTS} --num-envs 1 --train-max-episode-steps 1"), np.zeros((3, 3, 1))
    )
    assert steps.truncated.tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_agents_that_see_the_same_learn_to_differ(name):
    flags = "--env-id team_envs:Twins --total-timesteps 6000 --hidden-sizes 16 --num-steps 8"
    assert run(name, f"{flags} --learning-rate 0.01 --run-dir run") == 0
    assert sorted(jitrl.load_policy("run")({0: 0, 1: 0}).values()) == [0, 1]


def play_by_hand(policy, seed):
    env = team_envs.Trades()
    observations, infos = env.reset(seed=seed)
    memory = None
    total = 0
    while env.agents:
        actions, memory = policy.step(observations, memory, infos)
        observations, rewards, _, _, infos = env.step(actions)
        total += np.mean(list(rewards.values()))
    return total


@pytest.mark.slow
def test_unequal_agents_learn_and_the_loaded_policy_plays_as_the_run_did():
    flags = dict(total_timesteps=60_000, num_steps=16, learning_rate=3e-3, gamma=0.1)
    result = jitrl.train("ppo", env=team_envs.Trades, run_dir="run", **flags).result
    assert result["eval_return_mean"] > 3.8  # of 4
    policy = pickle.loads(pickle.dumps(jitrl.load_policy("run")))
    expected = result["eval_returns"][0]
    assert play_by_hand(policy, ppo.derive_seed(1, 0)) == pytest.approx(expected, abs=1e-4)

    observations, _ = team_envs.Trades().reset(seed=0)
    assert list(policy({"picker": 5})) == ["picker"]
    assert "masked" not in policy(observations, {"masked": {"action_mask": np.zeros(4)}})
    for arguments, words in [
        ([observations], "infos"),
        ([{"nobody": 5}], "not one of"),
        ([5], "dicts"),
    ]:
        with pytest.raises(jitrl.UsageError, match=words):
            policy(*arguments)


@pytest.mark.parametrize(("name", "flags"), [("ppo", "--frame-stack 2"), ("ppo_recurrent", "")])
def test_each_agent_has_its_own_memory(name, flags):
    train(name, f"--env-id team_envs:Trades --total-timesteps 96 {flags}")
    expected = read("run/result.json")["eval_returns"][0]
    played = play_by_hand(jitrl.load_policy("run"), ppo.derive_seed(1, 0))
    assert played == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the export extra")
def test_the_export_takes_and_gives_each_agent_s_own_values():
    import onnxruntime

    train("ppo", "--env-id team_envs:Trades --total-timesteps 480 --learning-rate 0.03")
    assert command("export run") == command("export run --agent slider --out one.onnx") == 0
    assert command("export run --agent nobody --out none.onnx") == 2
    observations, infos = team_envs.Trades().reset(seed=3)
    expected = jitrl.load_policy("run")(observations, infos)
    feed = {
        "picker/obs": observations["picker"],
        "masked/cue": observations["masked"]["cue"],
        "masked/noise": observations["masked"]["noise"],
        "masked/action_mask": infos["masked"]["action_mask"],
        "slider/obs": observations["slider"],
    }
    feed = {name: np.array([value]) for name, value in feed.items()}
    session = onnxruntime.InferenceSession("policy.onnx")
    for agent, action in expected.items():
        (actual,) = session.run([f"{agent}/actions"], feed)
        np.testing.assert_allclose(actual[0], action, atol=1e-5)
    (alone,) = onnxruntime.InferenceSession("one.onnx").run(None, {"obs": feed["slider/obs"]})
    np.testing.assert_allclose(alone[0], expected["slider"], atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (f"{SHIFTS} {kwargs(fault='vanishes')}", 2, "without being terminated"),
        (f"{SHIFTS} {kwargs(fault='raises')}", 1, "the line is down"),
        (f"{SHIFTS} {kwargs(speed=2)}", 2, "speed"),
        (f"{SHIFTS} --action-repeat 2", 2, "--action-repeat"),
        (f"{SHIFTS} --env-backend gymnasium", 2, "several agents"),
        (f"{SHIFTS} --env-wrappers gymnasium.wrappers:ClipAction", 2, "gymnasium backend"),
        ("--env-id team_envs:Nim", 2, "Use ppo_selfplay.py"),
    ],
)
def test_what_cannot_be_trained_says_why(flags, status, words, capsys):
    assert run("ppo", f"{SMALL['ppo']} {flags} --total-timesteps 48") == status
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_it_runs_in_a_grid_and_is_evaluated_and_timed():
    task = f"--algorithms ppo --env-ids team_envs:parallel_env {SMALL['ppo']}"
    assert command(f"run {task} --seeds 1 --total-timesteps 96 --out grid") == 0
    assert [row["finished"] for row in summary()] == ["1"]
    assert command("evaluate grid --eval-episodes 3") == 0
    assert command("evaluate grid --record steps.npz") == 2
    timing = "--num-envs 2 --repeats 1 --duration 0.1 --out timed"
    assert command(f"throughput --algorithms ppo {SHIFTS} {timing}") == 0
    assert read("timed/throughput.json")["rows"][0]["training_steps_per_second"] > 0
