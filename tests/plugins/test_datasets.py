"""--dataset, and the files that `jitrl evaluate --record` writes for it."""

import shutil
from pathlib import Path

import gymnasium
import jax
import mixed_envs
import numpy as np
import pytest
from helpers import SMALL, arrays, checkpoints, jitrl, kwargs, load, read, run, summary, train
from jitrl import load_policy
from jitrl.algos import dqn
from jitrl.plugins.datasets import as_rollout, check_arrays
from jitrl.plugins.space_parts import named_leaves
from jitrl.plugins.spaces import SpaceMap
from jitrl.policy.recording import decode_observations
from random_spaces import random_space

KEYS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
CARTPOLE = "--env-id CartPole-v1 --total-timesteps 64"


def play_at_random(env, count):
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    rows = []
    for _ in range(count):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    return dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.fixture
def logged():
    logged = play_at_random(gymnasium.make("CartPole-v1", max_episode_steps=15), 120)
    np.savez("log.npz", **logged)
    return logged


def reference_transition(logged, first, n_step):
    """Follow the rows for as long as each continues the one before."""
    last = first
    while last - first + 1 < n_step and last + 1 < len(logged["rewards"]):
        has_ended = logged["terminations"][last] or logged["truncations"][last]
        if (
            has_ended
            or (logged["next_observations"][last] != logged["observations"][last + 1]).any()
        ):
            break
        last += 1
    rewards = logged["rewards"][first : last + 1]
    discount = 0 if logged["terminations"][last] else 0.5 ** len(rewards)
    return rewards @ 0.5 ** np.arange(len(rewards)), discount, logged["next_observations"][last]


@pytest.mark.parametrize("order", ["as played", "with gaps", "shuffled"])
@pytest.mark.parametrize("frames", [1, 3])
def test_every_logged_transition_is_sampled_with_its_own_future(logged, order, frames):
    random = np.random.default_rng(0)
    logged["rewards"] = random.normal(size=120)
    kept = {"as played": slice(None), "with gaps": random.random(120) < 0.8}
    rows = kept.get(order, random.permutation(120))
    logged = {key: values[rows] for key, values in logged.items()}
    flags = dqn.seams().Flags(gamma=0.5, n_step=3, frame_stack=frames, buffer_size=2000)
    task = gymnasium.make("CartPole-v1")
    env = SpaceMap(task.observation_space, task.action_space, flags, senses=dqn.Senses)

    @jax.jit
    def sample(rollout):
        learner = dqn.add_dataset(flags, env, dqn.init_training(flags, env, 0), rollout)
        return learner.replay.logged.sample(flags, frames, 3000, learner.key)

    batch = jax.device_get(sample(as_rollout(dqn, env, check_arrays("log", logged, env))))
    batch = jax.tree.map(lambda values: values[batch.valid], batch)
    firsts = (batch.observation[:, None, -4:] == logged["observations"]).all(axis=-1).argmax(axis=1)
    assert set(firsts) == set(range(len(logged["rewards"])))
    assert (batch.action[:, 0] == logged["actions"][firsts]).all()
    expected = [reference_transition(logged, first, n_step=3) for first in firsts]
    found = (batch.reward, batch.discount, batch.next_observation[:, -4:])
    for values, wanted in zip(found, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(values, np.array(wanted), atol=1e-5)


def with_row(values, value):
    values = values.astype(float)
    values[7] = value
    return values


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("truncations", None, "has no array truncations"),
        ("observations", lambda values: values[:, :3], "observations is float32 of shape (120, 3)"),
        ("actions", lambda values: values[:-1], "actions is int64 of shape (119,)"),
        ("actions", lambda values: with_row(values, 2), "row 7 of actions is outside"),
        ("actions", lambda values: with_row(values, 0.5), "row 7 of actions is outside"),
        ("rewards", lambda values: with_row(values, np.nan), "row 7 of rewards has a NaN"),
        ("next_observations", lambda values: with_row(values, np.inf), "row 7 of next_obs"),
        ("rewards", lambda values: values.astype(object), "Cannot read"),
        ("rewards", lambda values: values[:0], "has no transitions"),
    ],
)
def test_a_bad_array_is_named_before_a_run_begins(logged, key, spoil, message, capsys):
    values = logged.pop(key)
    np.savez("bad.npz", **logged, **({key: spoil(values)} if spoil else {}))
    assert run("dqn", f"{CARTPOLE} --dataset bad.npz --run-dir run") == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("ppo", "--dataset log.npz", "Use sac.py or dqn.py"),
        ("dqn", "--dataset absent.npz", "There is no file"),
        ("dqn", "--dataset log.csv", "as an .npz file"),
        ("dqn", "--dataset log.npz --action-repeat 2", "Give --action-repeat 1"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused(logged, name, flags, message, capsys):
    Path("log.csv").write_text("reward\n1\n")
    assert run(name, f"{CARTPOLE} {flags}") == 2
    assert message in capsys.readouterr().err


def test_other_types_and_extra_axes_give_the_same_run(logged):
    untidy = {key: values.astype(float) for key, values in logged.items()}
    untidy |= {key: untidy[key][:, None] for key in ("actions", "rewards", "terminations")}
    np.savez_compressed("untidy.npz", **untidy, timestamps=np.arange(120))
    for name in ("log", "untidy"):
        train("dqn", f"{CARTPOLE} --dataset {name}.npz", folder=name)
    np.testing.assert_equal(*(arrays(checkpoints(name)[-1]) for name in ("log", "untidy")))


def test_it_is_part_of_the_runs_identity_and_a_resume_finds_it(logged, capsys, monkeypatch):
    np.savez("other.npz", **logged | {"rewards": -logged["rewards"]})
    shutil.copy("log.npz", "copy.npz")
    for seed, name in enumerate(["log", "copy", "other"]):
        train("dqn", f"{CARTPOLE} --dataset {name}.npz --seed {seed}", folder=f"grid/{name}")
    assert sorted(row["seeds"] for row in summary()) == ["1", "2"]

    monkeypatch.chdir("grid")
    assert run("dqn", "--resume log --total-timesteps 80") == 0
    assert not [key for key in arrays("log/checkpoints/replay.npz") if "logged" in key]
    Path("../other.npz").replace("../log.npz")
    assert run("dqn", "--resume log --total-timesteps 96") == 2
    assert "not the dataset that this run began with" in capsys.readouterr().err
    assert run("dqn", "--resume log --total-timesteps 96 --dataset ../copy.npz") == 0
    Path("../copy.npz").unlink()
    assert run("dqn", "--watch log") == 0


def test_dqn_learns_from_logged_steps_what_its_own_never_show():
    """The log pays 5 for one action where the task pays 1 at most, and is half of each batch."""
    logged = play_at_random(mixed_envs.Grid(), 500)
    np.savez("log.npz", **logged | {"rewards": 5.0 * logged["actions"]})
    flags = "--env-id mixed_envs:Grid --dataset log.npz --no-normalise-returns --grid-channels 0"
    assert run("dqn", f"{flags} --hidden-sizes 16 --total-timesteps 1500 --run-dir run") == 0
    flags, env, agent = load("dqn", "run")
    values = dqn.q_values(flags, env, agent, env.encode(logged["observations"], (500,)))
    assert np.mean(values, axis=0) == pytest.approx([0.25, 2.75], abs=0.5)


@pytest.mark.parametrize("seed", range(20))
def test_recorded_observations_are_the_environments_own(seed):
    space = random_space(np.random.default_rng(seed))
    batched = gymnasium.vector.utils.batch_space(space, 3)
    batched.seed(seed)
    observations = batched.sample()
    mapping = SpaceMap(space, gymnasium.spaces.Discrete(2))
    decoded = decode_observations(mapping, mapping.encode(observations, (3,)))
    for name, values in named_leaves(space, observations, "").items():
        np.testing.assert_allclose(named_leaves(space, decoded, "")[name], values, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("sac", "Pendulum-v1 --action-repeat 2", ""),
        ("sac", "mixed_envs:TwoBoxes", ""),
        ("dqn", "Taxi-v4 --env-backend gymnasium --eval-max-episode-steps 7", ""),
        ("dqn", "tiny_envs:TwoRoads --env-backend jax", "--devices 2 --frame-stack 2"),
    ],
)
def test_a_recording_has_the_policys_episodes_and_trains_a_new_run(name, task, options):
    train(name, f"--env-id {task} --total-timesteps 64")
    assert jitrl("evaluate run --eval-episodes 5 --eval-num-envs 2 --record log.npz") == 0
    (evaluation,) = map(read, Path("run/evaluations").glob("*.json"))
    logged = dict(np.load("log.npz"))
    ends = np.flatnonzero(logged["terminations"] | logged["truncations"]) + 1
    returns = [rewards.sum() for rewards in np.split(logged["rewards"], ends[:-1])]
    assert sorted(returns) == pytest.approx(sorted(evaluation["eval_returns"]), rel=1e-4)
    policy = load_policy("run")
    actions = policy(logged["observations"], logged.get("action_masks"))
    for key, values in named_leaves(policy.action_space, actions, "actions").items():
        np.testing.assert_allclose(logged[key], values, atol=1e-4)

    train(name, f"--env-id {task} {options} --dataset log.npz --total-timesteps 64", folder="new")
    assert jitrl("evaluate run --record log.npz") == jitrl("evaluate . --record both.npz") == 2


@pytest.mark.slow
def test_seeds_in_one_program_share_a_dataset():
    task = "tiny_envs:TwoRoads --env-backend jax --total-timesteps 64"
    train("dqn", f"--env-id {task}")
    assert jitrl("evaluate run --record log.npz") == 0
    grid = f"--algorithms dqn --env-ids {task} {SMALL['dqn']} --dataset log.npz --out grid"
    assert jitrl(f"run {grid} --seeds 1 2 --seeds-per-process 2") == 0
    assert [row["finished"] for row in summary()] == ["2"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_gives_the_same_run_as_a_file(monkeypatch, capsys):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    collector = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=20))
    np.savez("log.npz", **play_at_random(collector, 100))
    collector.create_dataset("pendulum/random-v0")
    task = f"--env-id Pendulum-v1 {kwargs(max_episode_steps=20)} --total-timesteps 64"
    train("sac", f"{task} --dataset pendulum/random-v0", folder="by_id")
    train("sac", f"{task} --dataset log.npz", folder="by_file")
    np.testing.assert_equal(*(arrays(checkpoints(name)[-1]) for name in ("by_id", "by_file")))
    assert run("sac", f"{task} --dataset pendulum/absent-v0") == 2
    assert "minari download" in capsys.readouterr().err
