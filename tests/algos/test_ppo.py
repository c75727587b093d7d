import jax
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from helpers import random_steps
from jitrl.algos import dppo, ppo, ppo_recurrent, ppo_selfplay
from jitrl.plugins.spaces import SpaceMap


@pytest.mark.parametrize("lambda_", [0.0, 0.7, 1.0])
def test_advantages_equal_the_forward_sum_of_td_errors(lambda_):
    random, gamma = np.random.default_rng(0), 0.9
    steps = random_steps(random)
    values = random.normal(size=(41, 3)).astype("float32")
    expected = np.zeros((40, 3))
    for start, env in np.ndindex(40, 3):
        for now in range(start, 40):
            successor = 0 if steps.terminated[now, env] else values[now + 1, env]
            error = steps.reward[now, env] + gamma * successor - values[now, env]
            expected[start, env] += (gamma * lambda_) ** (now - start) * error
            if steps.done[now, env]:
                break
    actual = ppo.generalised_advantages(steps, values, gamma, lambda_)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_loss_equals_numpy_on_the_valid_steps_alone():
    random = np.random.default_rng(1)
    mean, action = random.normal(size=(2, 50, 3))
    log_std, valid = np.array([-2, 0, 0.3]), random.random(50) < 0.8
    value, target, advantage, shift = random.normal(size=(4, 50))
    log_probability = scipy.stats.norm.logpdf(action, mean, np.exp(log_std)).sum(axis=1)
    advantage[~valid] = target[~valid] = 1e6
    advantages = ppo.standardise_advantages(
        SpaceMap(spaces.Discrete(2), spaces.Discrete(2)), advantage, valid
    )
    batch = ppo.Batch(None, None, action, log_probability - 0.3 * shift, advantages, target, valid)
    settings = ppo.Settings(ent_coef=0.03, vf_coef=0.7, action_penalty=0.1, noise_floor=0.5)

    loss, parts = ppo.ppo_loss(settings, ppo.Gaussian(mean, log_std), value, batch)

    ratio, standard = np.exp(0.3 * shift[valid]), scipy.stats.zscore(advantage[valid])
    objective = np.minimum(ratio * standard, ratio.clip(0.8, 1.2) * standard).mean()
    squared_error = np.mean((value - target)[valid] ** 2)
    entropy = scipy.stats.norm.entropy(scale=np.exp(log_std)).sum()
    penalty = 0.1 * np.mean(np.linalg.norm(mean[valid], axis=1) ** 2)
    penalty += np.log(0.5 * np.exp(-0.5) / np.exp(-2)) ** 2  # Only the first is below the floor.
    expected = -objective + 0.35 * squared_error - 0.03 * entropy + penalty
    assert loss == pytest.approx(expected, abs=1e-4)
    assert parts["loss/clip_fraction"] == pytest.approx(np.mean(abs(ratio - 1) > 0.2))


def test_a_deviation_that_depends_on_the_state_has_one_entropy_a_sample():
    mean, log_std = np.random.default_rng(0).normal(size=(2, 5, 3))
    expected = scipy.stats.norm.entropy(scale=np.exp(log_std)).sum(axis=1)
    np.testing.assert_allclose(ppo.Gaussian(mean, log_std).entropy(), expected, rtol=1e-5)


def test_categorical_matches_scipy_and_samples_in_proportion():
    probabilities = np.array([[0.1, 0.2, 0.7], [0.5, 0.25, 0.25]])
    policy = ppo.Categorical(np.log(probabilities))
    assert policy.log_probability(np.array([2, 1])) == pytest.approx(np.log(0.7 * 0.25))
    assert policy.entropy() == pytest.approx(scipy.stats.entropy(probabilities, axis=1).sum())
    samples = policy.sample(np.random.default_rng(0).gumbel(size=(20_000, 2, 3)))
    np.testing.assert_allclose(np.bincount(samples[:, 0]) / 20_000, probabilities[0], atol=0.01)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_convolution_equals_xla_s(size, stride):
    random = np.random.default_rng(3)
    images, kernel = random.normal(size=(2, 21, 18, 3)), random.normal(size=(size, size, 3, 5))
    layout, strides = ("NHWC", "HWIO", "NHWC"), (stride, stride)
    expected = jax.lax.conv_general_dilated(images, kernel, strides, "VALID", None, None, layout)
    np.testing.assert_allclose(ppo.convolve(images, kernel, strides), expected, atol=1e-4)


def test_each_epoch_holds_every_step_once():
    settings = ppo.Settings(num_minibatches=4, update_epochs=3)
    epochs = np.reshape(ppo.minibatch_indices(settings, 64, jax.random.PRNGKey(0)), (3, 64))
    assert (np.sort(epochs) == np.arange(64)).all()
    assert len({frozenset(epoch[:16].tolist()) for epoch in epochs}) == 3


@pytest.mark.parametrize(
    ("settings", "kl", "expected"),
    [
        (dict(anneal_lr=False), 1.0, 1e-3),
        (dict(anneal_lr=True), 1.0, 7.5e-4),
        (dict(desired_kl=0.01), 0.03, 1e-3 / 1.5),
        (dict(desired_kl=0.01), 0.01, 1e-3),
        (dict(desired_kl=0.01), 0.002, 1.5e-3),
    ],
)
def test_learning_rate_schedules(settings, kl, expected):
    settings = ppo.Settings(learning_rate=1e-3, **settings)
    assert ppo.next_learning_rate(settings, 1e-3, kl, 0.25) == pytest.approx(expected)


def test_rewards_are_divided_by_the_deviation_of_discounted_returns():
    steps = random_steps(np.random.default_rng(2))
    agent = ppo.Agent(None, None, ppo.Moments.empty(()))
    learner = ppo.Learner(agent, None, None, np.zeros(3, "float32"), None)
    settings = ppo.Settings(gamma=0.9, reward_clip=0.5, final_reward_clip=8.0)  # 1 at a quarter
    returns, total = [], np.zeros(3)
    for reward, valid, done in zip(steps.reward.clip(-1, 1), steps.valid, steps.done, strict=True):
        total = 0.9 * total + reward
        returns += list(total[valid])
        total[done] = 0
    _, rewards = ppo.scale_rewards(
        settings, learner, steps._replace(valid=False), steps, progress=0.25
    )
    np.testing.assert_allclose(rewards, steps.reward.clip(-1, 1) / np.std(returns), rtol=1e-4)


def test_moments_survive_a_large_mean_and_skip_invalid_steps():
    moments = ppo.Moments.empty(())
    for value in (10_000, 10_001, 10_002):
        moments = moments.update(np.float32([value, -5]), np.array([True, False]))
    assert moments.mean == pytest.approx(10_001)
    assert moments.deviation == pytest.approx(0.816, abs=1e-3)


def test_a_constant_stays_exactly_zero_and_a_small_unit_is_not_hidden():
    values = np.float32([[8.907462, 0], [8.907462, 1e-9], [8.907462, 0], [8.907462, 1e-9]] * 37)
    moments = ppo.Moments.empty((2,))
    for _ in range(3):
        moments = moments.update(values, np.ones(len(values), bool))
    np.testing.assert_allclose(moments.standardise(values[:2]), [[0, -1], [0, 1]], rtol=1e-4)


def test_returns_far_from_zero_are_brought_near_and_keep_their_advantages():
    random = np.random.default_rng(4)
    steps, values = random_steps(random), random.normal(size=(41, 3)).astype("float32")
    history = ppo.Moments(np.float32(1000), np.float32(4), np.float32(1e15))
    learner = ppo.Learner(ppo.Agent(None, None, history), None, None, np.zeros(3, "f"), None)
    _, rewards = ppo.scale_rewards(ppo.Settings(), learner, steps._replace(valid=False), steps, 0)
    scaled = ppo.generalised_advantages(steps._replace(reward=rewards), values, 0.99, 0.9)
    raw = ppo.generalised_advantages(steps, 990 + 2 * values, 0.99, 0.9)
    np.testing.assert_allclose(2 * scaled, raw, atol=2e-3)


def test_correlated_noise_keeps_its_variance_and_fades_geometrically():
    white = np.random.default_rng(0).standard_normal((2001, 50), "f")
    noise = np.asarray(ppo.correlate_noise(white[0], white[1:], 0.6))
    covariances = [np.mean(noise[lag:] * noise[: len(noise) - lag]) for lag in range(3)]
    assert covariances == pytest.approx([1, 0.6, 0.36], abs=0.02)


@pytest.mark.parametrize("algorithm", [ppo, dppo, ppo_recurrent])
def test_actions_are_correlated_from_one_rollout_into_the_next(algorithm):
    task = dict(env_id="tiny_envs:JaxCounter", env_backend="jax", num_envs=4000, num_steps=1)
    flags = algorithm.seams().Flags(noise_correlation=0.6, hidden_sizes=(), **task)
    env = algorithm.make_env(flags, 0)
    learner, state, actions = algorithm.init_training(flags, env, 0), env.reset(), []
    collect = jax.jit(lambda *carry: algorithm.collect(flags, env, *carry))
    for _ in range(8):
        learner, state, rollout = collect(learner, state)
        actions.append(rollout.decisions.action if algorithm is ppo_recurrent else rollout.actions)
    assert np.corrcoef(np.reshape(actions[-2:], (2, -1)))[0, 1] == pytest.approx(0.6, abs=0.04)


@pytest.mark.parametrize("algorithm", [ppo, dppo, ppo_recurrent, ppo_selfplay])
@pytest.mark.parametrize("is_valid", [True, False])
def test_a_ratio_too_large_for_float32_leaves_the_gradient_finite(algorithm, is_valid):
    """The second action has become e^200 times as likely as it was in the rollout."""
    values = np.ones((2, 1) if algorithm in (dppo, ppo_selfplay) else 2, "float32")
    fields = dict(
        action=np.zeros((2, 1)),
        log_probability=np.float32([-0.7, -200]),
        advantage=np.ones(2),
        value_target=values,
        target_samples=values,
        valid=np.array([True, is_valid]),
    )
    batch = algorithm.Batch(*map(fields.get, algorithm.Batch._fields))

    def loss(logits):
        policy = algorithm.Categorical(jax.nn.log_softmax(logits))
        return algorithm.ppo_loss(algorithm.Settings(), policy, values, batch)[0]

    gradient = jax.grad(loss)(np.zeros((2, 1, 2), "float32"))[:, 0, 0]
    assert gradient[0] < 0
    assert gradient[1] == pytest.approx(0, abs=1e-7)
