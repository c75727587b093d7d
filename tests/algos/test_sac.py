import operator
import shutil
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from helpers import SMALL, arrays, checkpoints, kwargs, last_json, metrics, run, train
from jitrl.algos import sac

COUNTER = "--env-id tiny_envs:JaxCounter --env-backend jax"


def test_log_probability_equals_the_change_of_variables():
    mean, log_std, noise = 0.5 * np.random.default_rng(0).normal(size=(3, 10, 4))
    action, log_probability = sac.SquashedGaussian(mean, log_std).sample(noise)
    unsquashed = mean + np.exp(log_std) * noise
    density = scipy.stats.norm.pdf(unsquashed, mean, np.exp(log_std)) / (
        1 - np.tanh(unsquashed) ** 2
    )
    np.testing.assert_allclose(action, np.tanh(unsquashed), atol=1e-5)
    np.testing.assert_allclose(log_probability, np.log(density).sum(axis=1), atol=1e-4)


def test_a_saturated_tanh_keeps_a_finite_value_and_gradient():
    def log_probability(mean):
        return sac.SquashedGaussian(mean, np.zeros(1)).sample(np.zeros(1))[1]

    value, gradient = jax.value_and_grad(log_probability)(np.float32([20]))
    assert value == pytest.approx(scipy.stats.norm.logpdf(0) + 2 * np.log(np.cosh(20.0)), rel=1e-5)
    assert gradient[0] == pytest.approx(2)


def test_target_and_losses():
    batch = sac.Batch(None, None, np.array([1.0, 2.0]), np.array([0.5, 0.0]), None, None)
    q, log_probability = np.array([[4.0, 9.0], [6.0, 3.0]]), np.array([-2.0, 1.0])
    target = sac.td_target(batch, q, log_probability, 0.1)
    np.testing.assert_allclose(target, [1 + 0.5 * (4 + 0.2), 2])
    valid = np.array([False, True])
    assert sac.critic_loss(q, target, valid) == pytest.approx(0.5 * (7**2 + 1**2))
    assert sac.actor_loss(q, log_probability, 0.1, valid) == pytest.approx(0.1 - 3)
    assert jax.grad(sac.temperature_loss)(0.0, -3.0, -1.0) < 0  # Too little entropy raises it.


def test_noise_is_standard_normal_and_one_draw_in_k_lasts_k_steps_or_more():
    settings = sac.Settings(num_envs=1, num_steps=60_000, noise_hold=8)
    env = SimpleNamespace(action_size=1)
    fresh = sac.draw_noise(settings, env, jax.random.PRNGKey(0))
    first = sac.Noise(np.zeros((1, 1), "f"), np.zeros(1, "f"))
    used = jax.lax.scan(lambda noise, new: (noise.advance(new),) * 2, first, fresh)[1].value.ravel()
    lengths = np.diff(np.flatnonzero(np.diff(used)))
    shares = [np.mean(lengths >= k) for k in (2, 4, 8, 9)]
    np.testing.assert_allclose(shares, [1 / 2, 1 / 4, 1 / 8, 0], atol=0.01)
    np.testing.assert_allclose([used.mean(), used.std()], [0, 1], atol=0.03)


@pytest.mark.parametrize(("returns", "divisor"), [([-3, 1], 2), ([-40, -42], 8.4)])
def test_rewards_are_divided_by_the_returns_deviation_or_a_fifth_of_the_largest(returns, divisor):
    one_device = SimpleNamespace(max_over_devices=lambda value: value)
    scale = sac.RewardScale(sac.Moments.empty(()), 0)
    scale = scale.update(one_device, np.float32(returns), np.ones(2, bool))
    assert scale.apply(1.0) == pytest.approx(1 / divisor)


def test_the_reward_scale_follows_discounted_returns_across_bursts():
    flags = f"{COUNTER} {kwargs(length=20)} --gamma 0.9 --total-timesteps 96"
    stored = arrays(checkpoints(train("sac", flags))[-1])
    assert stored["agent/reward_scale/largest"] == pytest.approx((1 - 0.9**20) / 0.1)


def test_weights_decay_as_in_adamw():
    weights, gradients = np.float32([[1, -2], [0.5, 3]])
    adamw = optax.adamw(0.1, weight_decay=0.3)
    change, _ = adamw.update(gradients, adamw.init(weights), weights)
    moved, _ = sac.gradient_step(weights, gradients, sac.ADAM.init(weights), 0.1, 0.3)
    np.testing.assert_allclose(moved, weights + change, rtol=1e-5)


@pytest.mark.parametrize(("initial", "target"), [(None, -3), (0.0, -0.75), (1.5, -7.5)])
def test_target_entropy_counts_every_action_dimension_and_may_move(initial, target):
    flags = sac.seams().Flags(
        env_id="tiny_envs:Spaces-v0",
        env_backend="gymnasium",
        num_envs=1,
        env_kwargs={"actions": "matrix"},
        initial_entropy_scale=initial,
    )
    assert sac.target_entropy(flags, sac.make_env(flags, 0), progress=0.25) == target


@pytest.mark.parametrize("bias", [1, 2, 150, 10**6])
def test_the_chance_of_a_draw_grows_geometrically(bias):
    count, draws = 40, 200_000
    indices = sac.draw_indices(count, bias, draws, jax.random.PRNGKey(0))
    weights = float(bias) ** (np.arange(count) / count)
    shares = np.bincount(indices, minlength=count) / draws
    assert shares == pytest.approx(weights / weights.sum(), abs=0.003)


def test_a_bias_favours_the_newest_steps_of_a_ring_that_has_wrapped():
    """The observation is the time. Of 50 steps, those from 30 to 46 have whole windows."""
    times = jax.numpy.roll(jax.numpy.arange(30, 50), 10)[:, None].repeat(2, axis=1)
    replay = sac.Replay(sac.Row(times, times, times, times, times), position=10, filled=20)
    settings = sac.Settings(num_envs=2, n_step=3, recency_bias=100)
    windows = replay.draw(settings, 1, 100_000, jax.random.PRNGKey(0))
    drawn = np.asarray(times[windows.places[0], windows.envs])
    weights = 100.0 ** (np.arange(17) / 17)
    assert np.bincount(drawn - 30) / len(drawn) == pytest.approx(weights / weights.sum(), abs=0.005)


@pytest.mark.parametrize("length", [12, 28, 60])
def test_windows_stop_at_episode_ends_and_cross_the_wrap_around(length):
    """The observation is the time, so that a window names the steps it covers."""
    random, capacity, n_step = np.random.default_rng(length), 18, 3
    reward = random.normal(size=length).astype("float32")
    ended = np.isin(np.arange(length) % 11, [4, 9])
    terminated, valid = ended & (np.arange(length) % 11 == 4), ~np.roll(ended, 1)
    times = np.arange(length, dtype="float32")
    rows = sac.Row(*(part[:, None] for part in (times, reward, terminated, valid, -times)))
    empty = jax.tree.map(lambda part: jax.numpy.zeros((capacity, 1), part.dtype), rows)
    replay = sac.Replay(empty, 0, 0)
    for start in range(0, length, 4):
        replay = replay.add(jax.tree.map(operator.itemgetter(slice(start, start + 4)), rows))

    settings = sac.Settings(num_envs=1, n_step=n_step, gamma=0.5)
    windows = replay.draw(settings, 1, 300, jax.random.PRNGKey(0))
    batch = jax.device_get(replay.transitions(windows, 0.5, 1))

    assert set(batch.observation) == set(range(max(length - capacity, 0), length - n_step))
    for window in map(sac.Batch._make, zip(*batch, strict=True)):
        start = end = int(window.observation)
        while end < start + n_step and not ended[end]:
            end += 1
        assert window.valid == (not ended[start])
        if window.valid:
            assert (window.action, window.next_observation) == (-start, end)
            total = reward[start + 1 : end + 1] @ 0.5 ** np.arange(end - start)
            assert window.reward == pytest.approx(total, abs=1e-5)
            assert window.discount == (0 if terminated[end] else 0.5 ** (end - start))


@pytest.mark.parametrize("num_envs", [1, 4])
def test_updates_follow_steps_whatever_the_number_of_environments(num_envs):
    flags = f"--num-envs {num_envs} --updates-per-step 0.1 --policy-frequency 2 --policy-lr 0.002"
    flags += " --no-anneal-lr --no-autotune --alpha 0.3 --learning-rate 0.001 --total-timesteps 448"
    last = metrics(train("sac", f"{COUNTER} {flags}"))[-1]
    assert last["train/updates"] == 40  # 41.6 are earned after the warm-up, and they come in twos.
    assert (last["train/policy_lr"], last["train/q_lr"]) == pytest.approx((0.002, 0.001))
    assert last["train/temperature"] == pytest.approx(0.3)


def test_the_buffer_is_updated_in_place():
    flags = sac.seams().resolve_flags(f"{SMALL['sac']} {COUNTER} --buffer-size 1e6".split())
    env = sac.make_env(flags, 0)
    learner = sac.compile_init(flags, env)(0)
    state = env.reset()
    collect = jax.jit(partial(sac.collect, flags, env), donate_argnums=0).lower(learner, state)
    learn = jax.jit(partial(sac.learn, flags, env), donate_argnums=0)
    for half in (collect, learn.lower(learner, collect.out_info[-1], np.float32(0))):
        memory = half.compile().memory_analysis()
        assert memory.alias_size_in_bytes > 14e6
        assert memory.temp_size_in_bytes < 0.5e6  # less than the smallest of its arrays


def test_one_buffer_is_kept_resumed_and_not_needed_for_watching(capsys):
    folder = train("sac", f"{COUNTER} --total-timesteps 96 --checkpoint-every-seconds 0")
    replay = folder / "checkpoints" / "replay.npz"
    assert not any(name.startswith("replay") for name in arrays(checkpoints(folder)[-1]))
    before = arrays(replay)
    assert run("sac", f"--resume {folder} --total-timesteps 112") == 0
    after = arrays(replay)
    assert (before["replay/filled"], after["replay/filled"]) == (48, 56)
    assert (after["replay/rows/action"][:48] == before["replay/rows/action"][:48]).all()
    assert [row["train/updates"] for row in metrics(folder)[-2:]] == [8, 10]  # no second warm-up
    replay.unlink()
    assert run("sac", f"--watch {folder}") == 0
    assert last_json(capsys)["eval_returns"] == [3, 3]


def test_a_buffer_from_another_step_gets_a_warning_with_both_steps(capsys):
    replay = train("sac", f"{COUNTER} --total-timesteps 48") / "checkpoints" / "replay.npz"
    shutil.copy(replay, "earlier.npz")
    assert run("sac", "--resume run --total-timesteps 64") == 0
    assert "replay.npz" not in capsys.readouterr().err
    shutil.copy("earlier.npz", replay)
    assert run("sac", "--resume run") == 0
    assert "from step 48, the checkpoint from 64" in capsys.readouterr().err


def test_the_warm_up_is_random_for_a_new_agent_and_not_for_a_loaded_one():
    def actions(folder):
        return arrays(f"{folder}/checkpoints/replay.npz")["replay/rows/action"][:64]

    warm_up = f"{COUNTER} --learning-starts 256 --total-timesteps 128"
    assert run("sac", f"{SMALL['sac']} {warm_up} --run-dir run") == 1  # It made no update.
    path = checkpoints("run")[-1]
    assert actions("run").min() < -0.8 and actions("run").max() > 0.8
    hard_right = {"agent/actor/params/Dense_1/bias": np.float32([3, -9])}
    np.savez(path, progress="{}", **arrays(path) | hard_right)
    assert run("sac", f"{SMALL['sac']} {warm_up} --init-from run --run-dir warm") == 1
    assert actions("warm").min() > 0.9


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (kwargs(actions="unbounded"), "bounded Box"),
        (kwargs(actions="discrete"), "bounded Box"),
        (f"{kwargs(observations='image')} --buffer-size 1e9", "4,810.0 GB"),
        ("--her-goals 4", "achieved_goal"),
        ("--buffer-size 1e12", "14,000.0 GB"),
        ("--buffer-size 100", "at least 5008"),
    ],
)
def test_refusals_give_the_reason(flags, reason, capsys, tmp_path):
    assert run("sac", f"--env-id tiny_envs:Spaces-v0 {flags}") == 2
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
