"""How the losses and targets are wired into an iteration, against NumPy on the same weights."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from gymnasium import spaces
from helpers import ALGORITHMS, CONTINUOUS, random_steps
from jitrl.algos import dppo, ppo, sac
from jitrl.plugins.spaces import SpaceMap

KEY = jax.random.PRNGKey(0)
SPACES = SpaceMap(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)), senses=sac.Senses)
COUNTER = dict(env_id="tiny_envs:JaxCounter", env_backend="jax", num_envs=2, num_steps=8)


def shaken(tree, seed):
    """Other weights of the same shapes, large enough for every input to matter."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda array: 0.7 * random.standard_normal(array.shape, "f"), tree)


def dense(layer, inputs):
    return inputs @ layer["kernel"] + layer["bias"]


def mlp(layers, inputs):
    return dense(layers["Dense_1"], np.tanh(dense(layers["Dense_0"], inputs)))


def start(name, **settings):
    """A learner on the counter, its first state, and one compiled iteration."""
    algorithm = ALGORITHMS[name]
    flags = algorithm.seams().Flags(hidden_sizes=(4,), **COUNTER | settings)
    env = algorithm.make_env(flags, 0)
    learner = algorithm.init_learner(flags, env, algorithm.init_agent(flags, env, KEY), KEY)
    return learner, env.reset(), jax.jit(partial(algorithm.iterate, flags, env))


def rollout():
    random = np.random.default_rng(0)
    observations = random.standard_normal((41, 3, 2), "f")
    steps = random_steps(random)._replace(observation=observations[1:])
    return observations, random.standard_normal((40, 3, 1), "f"), steps


def before(steps, observations):
    return jax.tree.map(lambda array: array[0], steps)._replace(observation=observations[0])


def test_a_ppo_batch_pairs_each_action_with_the_state_that_it_was_taken_in():
    settings = ppo.Settings(hidden_sizes=(4,), gamma=0.9, gae_lambda=0)
    agent, (observations, actions, steps) = ppo.init_agent(settings, SPACES, KEY), rollout()
    agent = agent._replace(weights=shaken(agent.weights, 1))

    batch = ppo.make_batch(settings, SPACES, agent, before(steps, observations), actions, steps)

    weights = agent.weights["params"]
    values = mlp(weights["critic"], observations)[..., 0]
    target = steps.reward + 0.9 * values[1:] * ~steps.terminated
    mean, deviation = mlp(weights["actor"], observations[:-1]), np.exp(weights["log_std"])
    log_probability = scipy.stats.norm.logpdf(actions, mean, deviation)
    np.testing.assert_allclose(batch.value_target, target.ravel(), atol=1e-4)
    np.testing.assert_allclose(batch.advantage, (target - values[:-1]).ravel(), atol=1e-4)
    np.testing.assert_allclose(batch.log_probability, log_probability.ravel(), atol=1e-4)
    np.testing.assert_array_equal(batch.valid, steps.valid.ravel())


def test_a_dppo_batch_takes_its_targets_and_its_advantages_at_their_own_lambdas():
    settings = dppo.Settings(
        hidden_sizes=(4,), gamma=0.9, gae_lambda=1, value_lambda=0.0, num_quantiles=3
    )
    agent, (observations, actions, steps) = dppo.init_agent(settings, SPACES, KEY), rollout()
    agent, levels = agent._replace(weights=shaken(agent.weights, 1)), np.zeros((40, 3), "f")

    previous = before(steps, observations)
    batch = dppo.make_batch(settings, SPACES, agent, previous, levels, actions, steps, KEY)

    quantiles = mlp(agent.weights["params"]["critic"], observations)
    targets = steps.reward[..., None] + 0.9 * quantiles[1:] * ~steps.terminated[..., None]
    advantages = ppo.generalised_advantages(steps, quantiles.mean(axis=-1), 0.9, 1)
    np.testing.assert_allclose(batch.target_samples, targets.reshape(-1, 3), atol=1e-4)
    np.testing.assert_allclose(batch.advantage, advantages.ravel(), atol=1e-4)
    np.testing.assert_array_equal(batch.valid, steps.valid.ravel())


def test_an_episode_keeps_its_risk_level_and_the_next_draws_another():
    flags = dppo.seams().Flags(
        hidden_sizes=(4,), risk_measure="wang", risk_range=(-1, 1), **COUNTER
    )
    env = dppo.make_env(flags, 0)
    agent = dppo.init_agent(flags, env, KEY)
    _, _, rollout = dppo.collect(flags, env, dppo.init_learner(flags, env, agent, KEY), env.reset())
    episodes = np.reshape(rollout.levels, (2, 4, 2))  # three steps and a reset each
    assert not np.ptp(episodes, axis=1).any()
    assert len(np.unique(episodes)) == 4


@pytest.mark.parametrize("name", CONTINUOUS)
def test_an_iteration_brings_the_statistics_up_to_date_and_spends_its_key(name):
    learner, state, iterate = start(name, **{} if name == "sac" else dict(num_minibatches=2))
    first, state, _, _ = iterate(learner, state, 0.0)
    second = iterate(first, state, 0.0)[0]
    moments = second.agent.observation_moments
    assert (moments.mean[0], moments.variance[0]) == pytest.approx((1, np.var([0, 1, 2])))
    assert moments.samples == 24
    assert len({tuple(each.key.tolist()) for each in (learner, first, second)}) == 3


@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_reward_s_unit_changes_nothing_that_is_learned(name):
    own, weights = dict(learning_starts=0) if name == "sac" else dict(num_minibatches=1), []
    for pay in (2.0**-20, 2.0**10):
        learner, state, iterate = start(name, env_kwargs={"pay": pay}, **own)
        for _ in range(2):
            learner, state, _, _ = iterate(learner, state, 0.0)
        weights.append(learner.agent.critics if name == "sac" else learner.agent.weights)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), *weights)


@pytest.mark.parametrize("algorithm", [ppo, dppo])
def test_a_long_gradient_is_shortened_before_adam_sees_it(algorithm):
    optimiser = algorithm.make_optimiser(algorithm.Settings(max_grad_norm=0.5))
    gradient = np.float32([30, 40])
    _, state = optimiser.update(gradient, optimiser.init(gradient))
    np.testing.assert_allclose(optax.tree.get(state, "mu"), [0.03, 0.04], rtol=1e-5)


class TestSac:
    settings = sac.Settings(hidden_sizes=(4,), num_envs=3, buffer_size=120, tau=0.25, alpha=0.5)

    def setup_method(self):
        agent = sac.init_agent(self.settings, SPACES, KEY)
        names = ("actor", "critics", "target_critics")
        agent = agent._replace(**{n: shaken(getattr(agent, n), i) for i, n in enumerate(names)})
        self.agent, self.learner = agent, sac.init_learner(self.settings, SPACES, agent, KEY)
        random = np.random.default_rng(5)
        observation, following = map(SPACES.split, random.standard_normal((2, 9, 2), "f"))
        action, self.noise = random.uniform(-1, 1, (2, 9, 1)).astype("f")
        reward, discount = random.random((2, 9), "f")
        self.batch = sac.Batch(observation, action, reward, discount, following, np.ones(9, bool))

    def draw(self, actor, observation):
        return sac.policy(self.settings, SPACES, actor, observation).sample(self.noise)

    def q(self, critics, observation, action):
        return np.asarray(sac.q_values(self.settings, critics, observation, action))

    def test_critics_chase_the_target_critics_value_of_the_next_state(self):
        agent, batch = self.agent, self.batch
        learner, metrics = sac.update_critics(
            self.settings, SPACES, 0.1, self.learner, batch, self.noise
        )
        action, log_probability = self.draw(agent.actor, batch.next_observation)
        future = self.q(agent.target_critics, batch.next_observation, action).min(axis=0)
        target = batch.reward + batch.discount * (future - 0.5 * log_probability)
        errors = self.q(agent.critics, batch.observation, batch.action) - target
        assert metrics["loss/critic"] == pytest.approx(float(np.sum(errors**2)) / 18, rel=1e-4)

        trees = learner.agent.target_critics, agent.target_critics, learner.agent.critics
        for moved, old, new in zip(*map(jax.tree.leaves, trees), strict=True):
            np.testing.assert_allclose(moved, 0.75 * old + 0.25 * new, atol=1e-6)

    def test_the_actor_follows_the_critics_slope_through_its_action(self):
        observation = self.batch.observation

        def loss(shift):
            actor = jax.tree.map(np.copy, self.agent.actor)
            actor["params"]["Dense_1"]["bias"][0] += shift
            action, log_probability = self.draw(actor, observation)
            q = self.q(self.agent.critics, observation, action).min(axis=0)
            return float(np.mean(0.5 * log_probability - q))

        learner, metrics = sac.update_actor(
            self.settings, SPACES, 0.1, self.learner, self.batch, self.noise
        )
        gradient = 10 * learner.actor_optimiser.mu["params"]["Dense_1"]["bias"][0]
        assert gradient == pytest.approx((loss(1e-3) - loss(-1e-3)) / 2e-3, abs=2e-3)
        entropy = -float(np.mean(self.draw(self.agent.actor, observation)[1]))
        assert metrics["loss/entropy"] == pytest.approx(entropy, rel=1e-4)

    def test_an_update_is_the_same_whatever_the_observations_unit_and_offset(self):
        observations, actions, steps = rollout()
        update = jax.jit(partial(sac.update, self.settings, SPACES))

        def losses(unit, offset):
            seen = observations[1:] * unit + offset
            rows = sac.Row(seen, steps.reward, steps.terminated, steps.valid, actions)
            moments = self.agent.observation_moments.update(seen, steps.valid)
            learner = self.learner._replace(
                agent=self.agent._replace(observation_moments=moments),
                replay=self.learner.replay.add(rows),
            )
            return jax.tree.map(float, update(learner, 0.0)[1])

        assert losses(100, -300) == pytest.approx(losses(1e-9, 0), rel=1e-3)
