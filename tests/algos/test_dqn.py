"""DQN's targets against plain loops, its exploration, and its learning."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, kwargs, load, metrics, random_steps, read, run, train
from jitrl.algos import dqn

CHOICES = 4
GAMMA = 0.9


def random_rows(random, length, envs):
    """Each observation is its own (time, environment), so a sample shows where it came from."""
    steps = random_steps(random, length, envs)
    places = np.stack(np.indices((length, envs)), axis=-1).astype("float32")
    masks = random.random((length, envs, 1, CHOICES)) < 0.5
    masks[..., 0] |= ~masks.any(axis=-1)
    actions = random.integers(CHOICES, size=(length, envs, 1))
    return steps, dqn.Row(places, masks, steps.reward, steps.terminated, steps.valid, actions)


def reference_target(steps, masks, q, target_q, time, env, n_step):
    total = 0.0
    discount = 1.0
    for now in range(time + 1, time + 1 + n_step):
        total += discount * steps.reward[now, env]
        discount *= GAMMA
        if steps.terminated[now, env]:
            return total
        if steps.truncated[now, env]:
            break
    legal = np.flatnonzero(masks[now, env, 0])
    best = max(legal, key=lambda action: q[now, env, action])
    return total + discount * target_q[now, env, best]


@pytest.mark.parametrize(("n_step", "capacity"), [(1, 64), (3, 64), (5, 23)])
def test_targets_match_a_plain_reference_with_time_limits_and_masks(n_step, capacity):
    random = np.random.default_rng(n_step)
    steps, rows = random_rows(random, length=60, envs=3)
    empty = jax.tree.map(lambda part: jnp.zeros((capacity, *part.shape[1:]), part.dtype), rows)
    replay = dqn.Replay(empty, jnp.int32(0), jnp.int32(0))
    for start in range(0, 60, 10):
        replay = replay.add(jax.tree.map(lambda part, at=start: part[at : at + 10], rows))
    q, target_q = random.normal(size=(2, 60, 3, CHOICES))

    settings = dqn.Settings(gamma=GAMMA, n_step=n_step)
    batch = jax.device_get(replay.sample(settings, 1, 3000, jax.random.PRNGKey(0)))
    following = tuple(batch.next_observation.astype(int).T)
    targets = np.asarray(dqn.td_target(batch, q[following], target_q[following]))
    times, envs = batch.observation.astype(int).T
    assert set(times) == set(range(max(60 - capacity, 0), 60 - n_step))
    assert (batch.valid == ~steps.done[times, envs]).all()
    assert (batch.action == rows.action[times, envs]).all()
    for time, env, target in zip(
        times[batch.valid], envs[batch.valid], targets[batch.valid], strict=True
    ):
        expected = reference_target(steps, rows.action_mask, q, target_q, time, env, n_step)
        assert target == pytest.approx(expected, abs=1e-5)


def test_exploration_is_even_over_the_legal_actions_and_as_frequent_as_epsilon():
    env = types.SimpleNamespace(action_choices=np.array([CHOICES]))
    draws = dqn.draw_exploration(dqn.Settings(), env, (20_000,), jax.random.PRNGKey(0))
    q = np.tile([0.0, 9.0, 1.0, 0.5], (20_000, 1))
    mask = np.tile([True, False, True, True], (20_000, 1, 1))
    actions = dqn.epsilon_greedy(q, mask, draws, 0.3)
    assert np.bincount(actions[:, 0]) / 20_000 == pytest.approx([0.1, 0, 0.8, 0.1], abs=0.01)


def test_values_converge_to_the_true_ones_across_a_time_limit():
    """Before it falls, a pole earns 1 a step. Cut after 3 steps, that is worth 1 / (1 - gamma)."""
    task = f"--env-id CartPole-v1 {kwargs(max_episode_steps=3)} --gamma 0.5 --no-normalise-returns"
    assert run("dqn", f"{task} --total-timesteps 6000 --eval-episodes 0 --run-dir run") == 0
    flags, env, agent = load("dqn", "run")
    values = dqn.q_values(flags, env, agent, env.reset().last.observation)
    assert values == pytest.approx(np.full((flags.num_envs, 2), 2.0), abs=0.1)
    assert metrics("run")[-1]["train/value_error"] == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("task", ["Pendulum-v1", "mixed_envs:Dispatch", "mixed_envs:Nested"])
def test_other_actions_are_refused(task, capsys):
    assert run("dqn", f"{SMALL['dqn']} --env-id {task}") == 2
    assert "ppo.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    "task",
    [
        "Taxi-v4 --env-backend gymnasium --eval-max-episode-steps 9",
        "Pong-v5 --eval-max-episode-steps 9",
        "CartPole-v1 --frame-stack 3",
        "tiny_envs:TwoRoads --env-backend jax --devices 2",
    ],
)
def test_it_trains_and_resumes_with_masks_images_frames_and_devices(task):
    train("dqn", f"--env-id {task} --total-timesteps 64")
    updates = metrics("run")[-1]["train/updates"]
    assert run("dqn", "--resume run --total-timesteps 96") == 0
    assert metrics("run")[-1]["train/updates"] == updates + 4  # with no second warm-up


@pytest.mark.slow
def test_it_learns_cartpole():
    assert run("dqn", "--env-id CartPole-v1 --total-timesteps 40000 --run-dir run") == 0
    assert read("run/result.json")["eval_return_mean"] > 400
