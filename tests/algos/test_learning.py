"""Whole runs of each algorithm, judged by what they learn."""

import numpy as np
import pytest
from helpers import kwargs, load, metrics, read, run, train
from jitrl.algos import dppo, ppo, sac

pytestmark = pytest.mark.slow


def learned_value(name, folder):
    flags, env, agent = load(name, folder)
    zero = np.zeros((1, 1), "float32")
    if name == "sac":
        return sac.q_values(flags, agent.critics, env.split(zero), zero).mean()
    if name == "dppo":
        return dppo.predict(flags, env, agent, zero, zero[0])[1].mean()
    return ppo.predict(flags, env, agent, zero)[1].mean()


@pytest.mark.parametrize("name", ["ppo", "dppo", "sac"])  # A memory could count the steps.
@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 2.6)])
def test_a_time_limit_is_not_the_end_of_the_world(name, ending, value):
    """One state and a reward of 1. With termination, returns run from 4.1 down to 1."""
    own = "--no-normalise-returns --gae-lambda 1 --num-steps 12"  # two whole episodes
    if name == "sac":
        own = "--alpha 1e-6 --no-autotune --n-step 5 --tau 0.1 --updates-per-step 0.25"
        own += " --no-normalise-returns --weight-decay 0"
    elif name == "dppo":
        own += " --value-lambda 1 --num-quantiles 5"
    options = kwargs(length=5, ending=ending, blind=True)
    task = f"--env-id tiny_envs:JaxCounter --env-backend jax {options}"
    flags = "--gamma 0.9 --learning-rate 0.05 --total-timesteps 8000 --log-every-steps 4000"
    assert learned_value(name, train(name, f"{task} {flags} {own}")) == pytest.approx(
        value, abs=0.3
    )


@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("ppo", "--env-id CartPole-v1 --total-timesteps 40000", 200),  # 22 at random
        ("dppo", "--env-id CartPole-v1 --total-timesteps 40000 --num-quantiles 8", 200),
    ],
    ids=["ppo", "dppo"],
)
def test_a_short_run_on_envpool_learns(name, flags, least):
    assert run(name, f"{flags} --run-dir run") == 0
    assert read("run/result.json")["eval_return_mean"] > least


@pytest.mark.parametrize("units", [dict(reward=1e-3, unit=1e-6), dict(reward=1e3, offset=500)])
def test_sac_swings_the_pendulum_up_whatever_the_units(units):
    flags = f"--env-id tiny_envs:RescaledPendulum-v0 {kwargs(**units)} --total-timesteps 16000"
    flags += " --learning-starts 2000 --batch-size 64 --hidden-sizes 32 32 --learning-rate 5e-3"
    assert run("sac", f"{flags} --gamma 0.95 --tau 0.05 --run-dir run") == 0
    assert read("run/result.json")["eval_return_mean"] / units["reward"] > -400  # -1200 at random


@pytest.mark.parametrize("name", ["ppo", "dppo"])
@pytest.mark.parametrize("base", [10, -5000])
def test_the_best_arm_is_found_whatever_all_arms_pay(name, base):
    task = f"--env-id tiny_envs:Arms --env-backend jax {kwargs(base=base)} --num-envs 16"
    folder = train(name, f"{task} --learning-rate 0.02 --total-timesteps 16000 --eval-episodes 20")
    assert read(folder / "result.json")["eval_return_mean"] == base + 1


@pytest.mark.parametrize("name", ["ppo", "dppo", "ppo_recurrent"])
def test_noise_stays_near_its_floor_where_less_would_always_pay(name):
    task = "--env-id tiny_envs:Aim --env-backend jax --num-envs 16 --total-timesteps 32000"
    flags = f"{task} --learning-rate 0.02 --initial-log-std -1"

    def deviation(folder):
        return np.exp(load(name, folder)[2].weights["params"]["log_std"][0])

    assert 0.15 < deviation(train(name, flags, "floored")) / np.exp(-1) < 0.3
    if name == "ppo":
        assert deviation(train(name, f"{flags} --noise-floor 0", "free")) / np.exp(-1) < 0.1


@pytest.mark.parametrize(
    ("name", "observations", "actions", "best"),
    [
        ("ppo", "nested", "multi_discrete", 4 * 15),
        ("dppo", "discrete", "discrete", 4 * 1),
        ("sac", "nested", "lopsided", 4 * 7),
    ],
)
def test_less_common_spaces_train_and_every_action_is_inside(name, observations, actions, best):
    task = f"--env-id tiny_envs:Spaces-v0 {kwargs(observations=observations, actions=actions)}"
    own = "--num-steps 32 --ent-coef 0.1"  # or the policy can settle on the second best
    if name == "sac":
        own = "--alpha 1e-3 --no-autotune --hidden-sizes 32 --batch-size 32"
    folder = train(name, f"{task} --gamma 0 --learning-rate 0.02 --total-timesteps 4000 {own}")
    assert read(folder / "result.json")["eval_return_mean"] == pytest.approx(best, rel=0.05)


@pytest.mark.parametrize("name", ["ppo", "dppo"])
def test_images_go_through_the_convolutions(name):
    task = f"--env-id tiny_envs:Spaces-v0 {kwargs(observations='image', actions='discrete')}"
    folder = train(name, f"{task} --total-timesteps 32")
    weights = load(name, folder)[2].weights["params"]
    assert weights["ImageEncoder_0"]["Conv_0"]["kernel"].shape == (8, 8, 3, 32)
    assert metrics(folder)[-1]["train/episode_length"] == 4
