"""The one convention for episodes, on each of the three backends."""

import re

import envpool
import gymnasium
import jax
import numpy as np
import pytest
from helpers import ALGORITHMS, SMALL, kwargs, metrics, play, simple_task, train
from jitrl.algos import ppo
from jitrl.plugins.actions import random_actions
from jitrl.plugins.backends import open_source
from jitrl.plugins.environment import Environment
from jitrl.plugins.envpool_envs import envpool_frame_rate, import_envpool


def make(env_id, backend, seed=0, num_envs=2, action_repeat=1, **env_kwargs):
    flags = dict(num_envs=num_envs, action_repeat=action_repeat, env_kwargs=env_kwargs)
    return ppo.make_env(ppo.seams().Flags(env_id=env_id, env_backend=backend, **flags), seed)


COUNTERS = [("tiny_envs:Counter-v0", "gymnasium"), ("tiny_envs:JaxCounter", "jax")]


@pytest.mark.parametrize("source", COUNTERS)
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_episode_ends_on_its_true_observation_and_then_resets(source, ending):
    steps = play(make(*source, ending=ending), np.zeros((8, 2, 1)))
    assert steps.observation[:, 0, 0].tolist() == [1, 2, 3, 0] * 2
    assert steps.reward[:, 0].tolist() == steps.valid[:, 0].tolist() == [1, 1, 1, 0] * 2
    assert getattr(steps, ending)[:, 0].tolist() == [0, 0, 1, 0] * 2
    assert steps.terminated.any() != steps.truncated.any()
    assert set(steps.report["return"][steps.game_over]) == {3}
    assert set(steps.report["length"][steps.game_over]) == {3}


@pytest.mark.parametrize("source", COUNTERS)
def test_a_repeated_action_stops_at_the_end_of_its_episode(source):
    steps = play(make(*source, action_repeat=3, length=7), np.zeros((8, 2, 1)))
    assert steps.observation[:, 0, 0].tolist() == [3, 6, 7, 0] * 2
    assert steps.reward[:, 0].tolist() == [3, 3, 1, 0] * 2


@pytest.mark.parametrize(
    ("env_id", "repeat", "limit"),
    [("CartpoleBalance-v1", 1, 5), ("CheetahRun-v1", 3, 7), ("Hopper-v5", 4, 30)],
)
def test_envpool_under_xla_equals_its_python_interface(env_id, repeat, limit):
    """These are float64 tasks. DMC repeats a reward on resetting, and Hopper falls at any time."""
    env = make(env_id, "envpool", 5, 3, repeat, max_episode_steps=limit)
    actions = np.random.default_rng(0).uniform(-1, 1, (40, 3, env.action_size)).astype("float32")
    steps = play(env, actions)
    assert steps.game_over.sum() >= 9
    for index in range(3):
        alone = envpool.make_gymnasium(env_id, seed=5 + index, max_episode_steps=limit)
        alone.reset()
        done = False
        for now, action in enumerate(actions[:, index : index + 1].astype("float64")):
            resetting, total = done, 0.0
            for _ in range(1 if resetting else repeat):
                observation, reward, terminated, truncated, _ = alone.step(action)
                total, done = total + reward[0] * (not resetting), terminated[0] or truncated[0]
                if done:
                    break
            expected = np.concatenate([part.ravel() for part in jax.tree.leaves(observation)])
            np.testing.assert_allclose(steps.observation[now, index], expected, atol=1e-3)
            assert steps.reward[now, index] == pytest.approx(total, abs=1e-4)
            assert (steps.valid[now, index], steps.done[now, index]) == (not resetting, done)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Blackjack-v1"])
def test_gymnasium_under_xla_equals_its_python_interface(env_id, device, monkeypatch):
    """The callback that a GPU needs runs on a CPU too. Blackjack observes a tuple of int64."""
    monkeypatch.setattr(jax, "default_backend", lambda: device)
    env, plain = make(env_id, "gymnasium", seed=5), gymnasium.make_vec(env_id, 2)
    actions = np.random.default_rng(0).integers(0, 2, (20, 2, 1))
    steps = play(env, actions)
    plain.reset(seed=5)
    for now, action in enumerate(actions):
        observation, reward, terminated, *_ = plain.step(np.asarray(env.decode(action)))
        np.testing.assert_allclose(steps.observation[now], jax.vmap(env.encode)(observation))
        np.testing.assert_allclose(steps.reward[now], reward, rtol=1e-6)
        assert steps.terminated[now].tolist() == terminated.tolist()


def test_atari_keeps_bytes_and_reports_whole_games_unclipped():
    env = make("SpaceInvaders-v5", "envpool", 0, 1, episodic_life=True, reward_clip=True)
    steps = play(env, np.random.default_rng(0).integers(0, 6, (1100, 1, 1)))
    assert (steps.observation.dtype, steps.observation.shape[2:]) == (np.uint8, (84, 84, 4))
    end = np.flatnonzero(steps.game_over)[0]
    assert steps.terminated[: end + 1].sum() == 3  # lives
    assert steps.reward.max() == 1
    assert steps.report["return"][end, 0] >= 5 * steps.reward[: end + 1].sum() > 0


def test_actions_map_onto_the_bounds_and_stay_inside():
    env = make("tiny_envs:Spaces-v0", "gymnasium", actions="lopsided")
    actions = np.float32([[-1, -1, -1], [0, 0, 0], [9, 9, 9]])
    assert env.decode(actions).tolist() == [[-1, 0, 0], [0, 0.5, 2.5], [1, 1, 5]]


def test_the_order_of_dict_keys_does_not_matter():
    observation = {"b": np.float32([2.5]), "a": np.float32([0.5])}
    for order in ("ab", "ba"):
        env = make("tiny_envs:Spaces-v0", "gymnasium", observations=order)
        assert env.encode(observation).tolist() == [0.5, 2.5]


def test_neighbouring_seeds_and_evaluation_share_no_stream():
    envs = [make("CartPole-v1", "envpool", ppo.derive_seed(seed, 2), 8) for seed in (1, 2)]
    evaluation = ppo.seams().Flags(env_id="CartPole-v1", env_backend="envpool", eval_num_envs=8)
    envs.append(ppo.seams().make_evaluation_env(evaluation))
    assert len(np.unique([env.reset().last.observation for env in envs])) == 3 * 8 * 4


def test_evaluation_gives_each_environment_a_fixed_quota():
    folder = train(
        "ppo",
        "--env-id tiny_envs:Uneven-v0 --total-timesteps 0 --eval-episodes 10 --eval-num-envs 2",
    )
    assert metrics(folder)[-1]["eval/length"] == 50.5


def test_episodes_are_logged_only_once_they_end_with_their_info():
    flags = f"{kwargs(length=20)} {kwargs('--eval-env-kwargs', length=4)} --log-info height"
    rows = metrics(train("ppo", f"--env-id tiny_envs:Counter-v0 {flags} --total-timesteps 48"))
    assert [row.get("train/episode_return") for row in rows] == [None, None, 20]
    assert (rows[-1]["train/height"], rows[-1]["train/success_rate"]) == (7, 1)
    assert (rows[-1]["eval/return"], rows[-1]["eval/height"]) == (4, 7)


def test_a_simulator_that_reports_no_success_gets_no_rate_from_the_one_trained_on():
    task = "--env-id BipedalWalker-v3 --env-backend jax --eval-env-backend envpool"
    flags = "--total-timesteps 1600 --eval-episodes 1 --eval-max-episode-steps 5"
    last = metrics(train("ppo", f"{task} {flags}"))[-1]
    assert last["train/success_rate"] == 0  # It falls.
    assert "eval/return" in last and "eval/success_rate" not in last


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_iteration_on_a_jax_environment_never_calls_the_host(name):
    def lowered(source):
        algorithm = ALGORITHMS[name]
        flags = algorithm.seams().resolve_flags(f"{SMALL[name]} {source}".split())
        env = algorithm.make_env(flags, 0)

        def iteration(key, state):
            learner = algorithm.init_learner(flags, env, algorithm.init_agent(flags, env, key), key)
            return algorithm.iterate(flags, env, learner, state, np.float32(0))

        return jax.jit(iteration).lower(jax.random.PRNGKey(0), env.reset()).as_text()

    task = "tiny_envs:TwoRoads" if name == "dqn" else "BipedalWalker-v3"
    assert "custom_call" not in lowered(f"--env-id {task} --env-backend jax")
    assert "custom_call" in lowered(f"--env-id {simple_task(name)} --env-backend gymnasium")


def test_an_evaluation_is_traced_once_though_a_state_starts_from_python_s_numbers(monkeypatch):
    traces, play_steps = [], ppo.play_steps
    monkeypatch.setattr(ppo, "play_steps", lambda *inputs: traces.append(1) or play_steps(*inputs))
    flags = ppo.seams().Flags(env_id="rich_envs:JaxTally", env_backend="jax", hidden_sizes=())
    ppo.seams().forget_runs()
    for _ in range(2):
        env = ppo.seams().make_evaluation_env(flags)
        _, logged = ppo.evaluate(flags, ppo.init_agent(flags, env, jax.random.PRNGKey(0)), env)
    assert logged["eval/length"] == 50 and traces == [1]


def plain_tasks():
    """One id for each kind of observation and action in each family that a lone file takes."""
    kinds = {}
    for env_id, (module, *_) in import_envpool().registration.registry.specs.items():
        family = module.split(".")[1:]
        is_one_of_many = family[0] in ("atari", "gfootball") or family[-1] == "myosuite"
        if family[-1] in ppo.PLAIN_FAMILIES and not (is_one_of_many and (module,) in kinds):
            spec = envpool.make_spec(env_id)
            shapes = [
                (type(each), each.dtype) for each in (spec.observation_space, spec.action_space)
            ]
            kinds.setdefault((module,) if is_one_of_many else (module, *shapes), env_id)
    return kinds.values()


@pytest.mark.slow
def test_a_file_s_own_envpool_and_the_plug_in_s_give_the_same_steps():
    compared = 0
    for env_id in plain_tasks():
        flags = ppo.seams().Flags(env_id=env_id, env_backend="envpool", num_envs=2, action_repeat=2)
        own = ppo.EnvPool(flags, 3)
        if own.missing_feature():
            continue
        general = Environment(ppo, open_source(ppo, flags, 3))
        noise = np.random.default_rng(0).random((12, 2, own.action_size), "float32")
        first, second = (play(env, random_actions(general, noise, None)) for env in (own, general))
        np.testing.assert_equal(first[:6], second[:6], err_msg=env_id)
        np.testing.assert_allclose(first.report["return"], second.report["return"], rtol=1e-6)
        assert (own.layout, own.describe()) == (general.layout, general.describe())
        compared += 1
    assert compared >= 12


def test_a_lone_file_finds_the_same_tasks_coarse():
    for env_id, (module, *_) in import_envpool().registration.registry.specs.items():
        family = module.split(".")[1:]
        if family[-1] in ppo.PLAIN_FAMILIES:
            is_coarse = bool(re.match(ppo.COARSE_TASKS, f"{family[-1]} {env_id}"))
            assert is_coarse == (envpool_frame_rate(env_id) <= 20), env_id
