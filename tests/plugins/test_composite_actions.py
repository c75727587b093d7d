"""Dict and Tuple actions, and small grids."""

import gymnasium
import jax
import mixed_envs
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from helpers import SMALL, arrays, checkpoints, first_evaluation_return, kwargs, read, run, train
from jitrl import load_policy
from jitrl.algos import ppo
from jitrl.errors import UsageError
from jitrl.plugins.actions import random_actions
from jitrl.plugins.spaces import SpaceMap

NESTED = mixed_envs.Nested


def random_action_space(random, depth=2):
    kind = random.integers(0 if depth < 2 else 4, 6 if depth else 4)
    if kind < 4:
        return [
            spaces.Box(-3, random.uniform(1, 9), tuple(random.integers(1, 3, random.integers(3)))),
            spaces.Discrete(random.integers(2, 5), start=random.integers(-2, 3)),
            spaces.MultiDiscrete(random.integers(2, 5, 2)),
            spaces.MultiBinary(2),
        ][kind]
    members = [random_action_space(random, depth - 1) for _ in range(random.integers(1, 4))]
    return (
        spaces.Tuple(members) if kind == 4 else spaces.Dict(list(zip("zab", members, strict=False)))
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_action_survives_the_way_to_a_network_and_back(seed):
    space = random_action_space(np.random.default_rng(seed))
    batched = gymnasium.vector.utils.batch_space(space, 5)
    batched.seed(seed)
    actions = batched.sample()
    mapping = SpaceMap(spaces.Discrete(2), space)
    encoded = mapping.encode_actions(actions, 5)
    assert (abs(encoded[:, : mapping.continuous_size]) <= 1).all()
    for decoded in (mapping.decode(encoded), jax.jit(mapping.decode)(encoded)):
        jax.tree.map(
            lambda one, other: np.testing.assert_allclose(one, other, atol=1e-5), decoded, actions
        )
    noise = np.random.default_rng(seed).random((5, mapping.action_size))
    assert batched.contains(mapping.decode(random_actions(mapping, noise, None)))


def test_a_mixed_policy_has_the_density_and_entropy_of_its_parts():
    probabilities = np.array([[0.2, 0.8], [0.5, 0.5]])
    policy = ppo.Mixed(
        ppo.Gaussian(np.array([[0.3]]), np.log([2.0])), ppo.Categorical(np.log(probabilities)[None])
    )
    normal = scipy.stats.norm(0.3, 2)
    expected = normal.logpdf(-1.5) + np.log(0.8 * 0.5)
    assert policy.log_probability(np.array([[-1.5, 1, 0]])) == pytest.approx([expected])
    entropy = normal.entropy() + scipy.stats.entropy(probabilities, axis=1).sum()
    assert policy.entropy() == pytest.approx([entropy])


def test_a_mask_by_keys_and_a_joined_one_give_the_same_legal_run():
    for form in ("dict", "flat"):
        flags = f"--env-id mixed_envs:Nested {kwargs(mask=form)} --action-repeat 2"
        train("ppo", f"{flags} --total-timesteps 64", folder=form)
    by_keys, joined = (arrays(checkpoints(form)[-1]) for form in ("dict", "flat"))
    np.testing.assert_equal(by_keys, joined)

    policy = load_policy("dict")
    env = NESTED(mask="dict")
    observation, info = env.reset(seed=0)
    for _ in range(40):  # The environment checks each action.
        action = policy(observation, action_mask=info["action_mask"], sample=True)
        observation, *_, info = env.step(action)
    with pytest.raises(UsageError, match="action_mask"):
        policy(observation, action_mask={"wheels": np.ones(3)})


@pytest.mark.parametrize(
    ("name", "task"), [("dppo", "Nested"), ("ppo_recurrent", "Dispatch"), ("sac", "TwoBoxes")]
)
def test_a_loaded_policy_gives_the_environments_own_action(name, task):
    train(name, f"--env-id mixed_envs:{task} --total-timesteps 64")
    policy = load_policy("run")
    memory = None

    def act(observation):
        nonlocal memory
        action, memory = policy.step(observation, memory)
        return action

    played = first_evaluation_return(getattr(mixed_envs, task)(), act)
    assert np.isclose(read("run/result.json")["eval_returns"], played, atol=1e-4).any()


@pytest.mark.parametrize("task", ["JaxDispatch --env-backend jax", "Nested --async-envs"])
def test_other_backends_take_them(task):
    train("ppo", f"--env-id mixed_envs:{task} --total-timesteps 32")
    assert run("ppo", "--resume run --total-timesteps 48") == 0


def test_what_does_not_fit_is_refused(capsys):
    assert run("sac", f"{SMALL['sac']} --env-id mixed_envs:Dispatch") == 2
    assert "Use ppo.py" in capsys.readouterr().err
    train("ppo", "--env-id mixed_envs:Dispatch --total-timesteps 0")
    assert run("ppo", "--watch run --env-id mixed_envs:JaxDispatch --env-backend jax") == 2


@pytest.mark.slow
def test_ppo_learns_a_choice_and_a_number():
    flags = "--env-id mixed_envs:Dispatch --total-timesteps 100000 --eval-episodes 50"
    assert run("ppo", f"{flags} --run-dir run") == 0
    assert read("run/result.json")["eval_return_mean"] > 8.5  # of 10


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_small_grid_gets_a_convolution_over_all_its_frames(name, capsys):
    train(name, "--env-id mixed_envs:Grid --frame-stack 2 --total-timesteps 64")
    stored = arrays(checkpoints("run")[-1])
    assert stored["agent/weights/params/GridEncoder_0/Conv_0/kernel"].shape == (3, 3, 4, 16)
    assert "a grid of 6 x 7 x 2" in capsys.readouterr().out


def test_the_grid_encoder_is_a_convolution_of_the_cells():
    grids = np.random.default_rng(0).random((2, 6, 7, 2)).astype("float32")
    encoder = ppo.GridEncoder(channels=3, shape=(6, 7, 2))
    weights = encoder.init(jax.random.PRNGKey(0), grids.reshape(2, -1))
    kernel = weights["params"]["Conv_0"]["kernel"]
    windows = np.lib.stride_tricks.sliding_window_view(grids, (3, 3), axis=(1, 2))
    expected = np.einsum("byxpij,ijpc->byxc", windows, kernel).clip(0).reshape(2, -1)
    np.testing.assert_allclose(encoder.apply(weights, grids.reshape(2, -1)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_minatar_trains_by_its_usual_id(name, capsys):
    pytest.importorskip("minatar")
    train(name, "--env-id MinAtar/Breakout-v1 --total-timesteps 64")
    assert "a grid of 10 x 10 x 4" in capsys.readouterr().out
    assert run(name, "--watch run") == 0
