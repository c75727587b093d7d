"""Instances share nothing, and draw different numbers, however they were made."""

import random

import gymnasium
import jax.numpy as jnp
import jitrl
import numpy as np
import pytest
from gymnasium import spaces
from jitrl.envs.episodes import Episodes
from jitrl.plugins.independence import copy_environment
from tiny_envs import Counter

TINY = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=[8])
UNIT = spaces.Box(-1, 1, (1,))


class Lottery(gymnasium.Env):
    """One step, which pays what `draw` gives. It ignores the seed of a reset."""

    observation_space = action_space = UNIT

    def __init__(self, draw):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(self.draw()), True, False, {}


def nested_draw():
    parts = {"deep": [np.random.RandomState(0)]}
    return lambda: parts["deep"][0].rand()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lottery(np.random.default_rng().random),
        lambda: lambda: Lottery(np.random.default_rng(0).random),
        lambda: lambda: Lottery(random.Random(0).random),
        lambda: lambda: Lottery(nested_draw()),
    ],
    ids=["copied", "seeded alike", "Python's", "in a closure"],
)
def test_each_instance_and_each_seed_draws_other_numbers(make):
    env = make()
    returns = []
    for seed in (1, 2):
        flags = dict(total_timesteps=0, seed=seed, run_dir=str(seed))
        returns += jitrl.train("ppo", env=env, **flags, **TINY).result["eval_returns"]
    assert len(set(returns)) == 20


class Lamp(gymnasium.Env):
    render_mode = "rgb_array"
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = spaces.Discrete(2)
    brightness = 0

    def reset(self, *, seed=None, options=None):
        self.brightness = seed or 0
        return 0, {}

    def render(self):
        return np.full((2, 2, 3), self.brightness, np.uint8)


def test_a_copy_s_camera_shows_the_copy():
    original = gymnasium.wrappers.AddRenderObservation(Lamp())
    copies = [copy_environment(original) for _ in range(2)]
    assert [env.reset(seed=seed)[0].max() for seed, env in enumerate(copies, 5)] == [5, 6]
    assert original.render().max() == 0


class Tally(gymnasium.Env):
    """It pays the number of steps that its simulator has taken since a reset."""

    observation_space = action_space = UNIT
    simulator = [0]  # noqa: RUF012

    def __init__(self, simulator=None):
        self.simulator = simulator or self.simulator

    def reset(self, *, seed=None, options=None):
        self.simulator[0] = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.simulator[0] += 1
        self.time += 1
        return np.float32([0]), self.simulator[0], self.time == 3, False, {}


class Coin(gymnasium.Env):
    """Naming the coin that it last showed pays 1. All instances toss the same one."""

    observation_space = action_space = spaces.Discrete(2)

    def toss(self):
        Coin.side = self.np_random.integers(2)
        return Coin.side

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.toss(), {}

    def step(self, action):
        reward = float(action == Coin.side)
        return self.toss(), reward, False, False, {}


class Sampling(Lottery):
    """All instances seed, and draw from, the generator of one space."""

    def __init__(self):
        super().__init__(lambda: UNIT.sample()[0])

    def reset(self, *, seed=None, options=None):
        UNIT.seed(seed)
        return UNIT.sample(), {}


def sharing(make, shared):
    return lambda: make(shared)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (sharing(lambda task: gymnasium.wrappers.TimeLimit(task, 2), Counter()), "same Counter"),
        (sharing(Tally, [0]), "stepping one changes another"),
        (Tally, "stepping one changes another"),
        (Coin, "stepping one changes another"),
    ],
    ids=["a task", "a simulator", "a counter", "a coin"],
)
def test_instances_that_share_a_state_are_refused(env, words):
    with pytest.raises(jitrl.UsageError, match=words):
        jitrl.train("ppo", env=env, total_timesteps=0, **TINY)


def test_processes_of_their_own_do_separate_them():
    shared = sharing(lambda task: gymnasium.wrappers.TimeLimit(task, 2), Counter())
    trained = jitrl.train(
        "ppo", env=shared, async_envs=True, total_timesteps=0, eval_episodes=2, **TINY
    )
    assert trained.result["eval_returns"] == [2, 2]


def by_count():
    count = iter(range(10**6))
    return Lottery(lambda: next(count) % 2)


@pytest.mark.parametrize(
    "env",
    [
        by_count,
        Sampling,
        lambda: Lottery(np.random.random),
        lambda: Lottery(random.SystemRandom().random),
    ],
    ids=["in a cycle", "from a shared space", "from np.random", "from the system"],
)
def test_an_instance_that_differs_for_reasons_of_its_own_is_not_refused(env):
    assert jitrl.train("ppo", env=env, total_timesteps=0, **TINY).result["status"] == "finished"


def test_a_jax_task_that_draws_from_numpy_is_refused():
    class Frozen(Episodes):
        observation_space = action_space = UNIT

        def begin(self, key):
            return jnp.float32([np.random.rand()]), 0

        def advance(self, key, state, action):
            return action, state, 0.0, True

    with pytest.raises(jitrl.UsageError, match="Draw from its key"):
        jitrl.train("ppo", env=Frozen(), total_timesteps=0, **TINY)


def test_an_evaluation_on_jax_does_not_wind_numpy_s_generator_back():
    draws = []
    env = sharing(Lottery, lambda: draws.append(np.random.random()) or 0)
    twin = dict(eval_env_id="tiny_envs:JaxCounter", eval_env_backend="jax", eval_every_steps=16)
    jitrl.train("ppo", env=env, total_timesteps=64, eval_episodes=2, **twin, **TINY)
    assert len(set(draws[-32:])) == 32
