"""Inputs that once gave a wrong number which looked right."""

import dataclasses
import importlib.metadata
import shlex
from pathlib import Path

import jax
import jitrl
import numpy as np
import pytest
from helpers import (
    SMALL,
    arrays,
    checkpoints,
    contents,
    kwargs,
    last_json,
    metrics,
    play,
    read,
    run,
    summary,
    train,
)
from jitrl.algos import ppo
from odd_envs import Noting

STEADY = "--env-id odd_envs:Steady-v0 --num-envs 8 --learning-rate 0.02 --total-timesteps 3200"
COUNTER = "--env-id tiny_envs:Counter-v0 --total-timesteps 32"
JAX_TIDY = "--env-id odd_envs:JaxTidy --env-backend jax"


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_change_in_an_input_that_never_varied_changes_no_score(name, capsys):
    returns = read(train(name, f"{STEADY} --gamma 0") / "result.json")["eval_returns"]
    assert run(name, f"--watch run {kwargs(drift=2e-6)}") == 0
    assert last_json(capsys)["eval_returns"] == pytest.approx(returns, abs=1e-6)


def test_an_input_that_varied_only_by_rounding_stays_near_zero():
    values = np.float32([24, 24.000002] * 8)
    moments = ppo.Moments.empty(()).update(values, np.ones(16, bool))
    assert abs(moments.standardise(np.float32(24.000006))) < 0.2


def test_moments_go_on_moving_after_billions_of_samples():
    def feed(moments, mean, updates):
        values = np.float32(mean + np.tile([-1, 1], 128))
        update = lambda _, each: each.update(values, np.ones(256, bool))  # noqa: E731
        return jax.lax.fori_loop(0, updates, update, moments)

    moments = feed(feed(ppo.Moments.empty(()), 1000, 2**16), 1001, 2**16)
    assert (moments.mean, moments.variance) == pytest.approx((1000.5, 1.25), abs=1e-3)
    later = feed(moments._replace(samples=np.float32(2**32)), 1000, 64)
    assert int(later.samples) == 2**32 + 2**14


def test_a_long_episode_s_return_is_not_rounded_away():
    flags = f"{JAX_TIDY} {kwargs(length=100_000, pay=0.1)} --total-timesteps 0 --eval-episodes 1"
    assert read(train("ppo", flags) / "result.json")["eval_returns"] == pytest.approx([1e4], 1e-7)


def test_a_length_passes_two_to_the_24():
    env = ppo.make_env(ppo.seams().resolve_flags(f"{JAX_TIDY} --num-envs 1".split()), 0)
    state = env.reset()
    report = state.last.report | {"length": np.float32([2**24])}
    state = state._replace(last=state.last._replace(report=report))
    for _ in range(4):
        state = jax.jit(env.step)(state, np.zeros((1, 1)))
    assert state.last.report["length"] == 2**24 + 4


def test_a_policy_is_never_stretched_to_other_bounds(capsys):
    train("ppo", "--env-id odd_envs:Steady-v0 --total-timesteps 16")
    wider = kwargs(reach=3)
    assert run("ppo", f"--watch run {wider}") == run("ppo", f"--init-from run {wider}") == 2
    assert capsys.readouterr().err.count("its actions would mean something else") == 2
    assert run("ppo", f"--env-id odd_envs:Steady-v0 {kwargs('--eval-env-kwargs', reach=3)}") == 2


def test_a_policy_is_never_fed_other_keys(capsys):
    train("ppo", f"--env-id tiny_envs:Spaces-v0 {kwargs(observations='ab')} --total-timesteps 16")
    assert run("ppo", f"--watch run {kwargs(observations='ba')}") == 0
    assert run("ppo", f"--watch run {kwargs(observations='binary')}") == 2
    assert "would see MultiBinary(2)" in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_running_statistics_is_named(wrapper, capsys):
    assert run("ppo", f"{COUNTER} --env-wrappers gymnasium.wrappers:{wrapper}") == 2
    assert f"its wrapper {wrapper} keeps running statistics" in capsys.readouterr().err


def test_a_vector_that_resets_in_the_same_step_and_does_not_say_so_is_found_out(capsys):
    task = kwargs(kind="Tidy-v0", same_step=True)
    assert run("ppo", f"{SMALL['ppo']} --env-id odd_envs:Vector-v0 {task} --run-dir run") == 2
    assert "NEXT_STEP" in capsys.readouterr().err and not metrics("run")


@pytest.mark.parametrize("name", ["episode_return", "return_std", "window", "learning_rate"])
def test_an_info_value_cannot_hide_a_metric(name, capsys):
    assert run("ppo", f"{SMALL['ppo']} {COUNTER} --log-info {name}") == 2
    assert "would hide a metric" in capsys.readouterr().err


def test_python_gives_the_environment_the_very_arguments_or_a_sentence():
    given = {"costs": {0: 1.0}, "walls": {(1, 2)}, "goal": (3, 4), "nested": [{"a": (None,)}]}
    flags = dict(env_id="odd_envs:Noting-v0", total_timesteps=0, eval_episodes=1, num_envs=1)
    run = jitrl.train("ppo", env_kwargs=given | {"map": np.eye(2, dtype="int8")}, **flags)
    assert Noting.arguments.pop("map").dtype == np.int8 and Noting.arguments == given
    Noting.arguments = None
    assert ppo.main(["--watch", str(run.folder)]) == 0 and given.items() <= Noting.arguments.items()
    with pytest.raises(jitrl.UsageError, match=r"env_kwargs\['f'\] is <built-in function abs>"):
        jitrl.train("ppo", env_kwargs={"f": abs}, **flags)


def test_finger_is_the_real_task_or_is_refused(capsys):
    is_soft = importlib.metadata.version("envpool") in ("1.2.5", "1.2.6")
    assert run("sac", "--env-id FingerSpin-v1 --print-config") == (2 if is_soft else 0)
    assert ("64 times softer" in capsys.readouterr().err) == is_soft


def test_a_time_budget_that_start_up_uses_up_finishes_no_seed(capsys):
    for start in ("--run-dir run", "--resume run"):
        assert run("ppo", f"{SMALL['ppo']} --env-id Pendulum-v1 --time-budget 0.001 {start}") == 1
        assert "over before the first update" in capsys.readouterr().err
    assert [(row["finished"], row["final_return_iqm"]) for row in summary("run")] == [("0", "")]
    assert "over before the first update" in Path("report/summary.md").read_text()


def test_a_finished_run_without_its_checkpoints_is_not_started_again(capsys):
    for path in train("ppo", COUNTER).glob("checkpoints/*"):
        path.unlink()
    before = contents("run")
    assert run("ppo", "--resume run --total-timesteps 64") == 2
    assert "checkpoints are gone" in capsys.readouterr().err and contents("run") == before


def test_old_scores_stay_and_the_best_starts_anew_under_other_conditions():
    train("ppo", f"{COUNTER} {kwargs('--eval-env-kwargs', length=9)}")
    before, shorter = contents("run"), kwargs("--eval-env-kwargs", length=2)
    assert (
        run("ppo", "--resume run --eval-episodes 0") == run("ppo", f"--resume run {shorter}") == 0
    )
    assert contents("run") == before

    assert run("ppo", f"--resume run --total-timesteps 64 {shorter}") == 0
    (earlier,) = read("run/config.json")["earlier_results"]
    assert (earlier["eval_returns"], earlier["eval_env_kwargs"]) == ([9, 9], {"length": 9})
    assert [row["eval/return"] for row in metrics("run") if "eval/return" in row] == [9, 2]
    assert jitrl.load_policy("run", checkpoint="best").trained_steps == 64
    assert summary("run", "--target-return 5")[0]["reached_target"] == "0"


UNTIDY = ["BareFloat", "PlainList", "Column", "OneArray", "RewardArray", "InPlace", "Exploding"]


def sources_of(name):
    single = f"--env-id odd_envs:{name}-v0"
    yield single
    yield f"--env-id odd_envs:Vector-v0 {kwargs(kind=f'{name}-v0')}"
    if name in ("RewardArray", "Exploding"):  # Each of the others would take as long to start.
        yield f"{single} --async-envs"
        yield f"{JAX_TIDY} {kwargs(nan_at=5 if name == 'Exploding' else None)}"


@pytest.mark.parametrize(("name", "source"), [(n, s) for n in UNTIDY for s in sources_of(n)])
def test_every_source_gives_an_untidy_environment_the_steps_of_its_tidy_form(name, source):
    env = ppo.make_env(ppo.seams().resolve_flags(shlex.split(f"{source} --num-envs 2")), 0)
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 2, 1)).astype("float32")
    steps = play(env, actions)
    env.close()
    last = 0 if name == "Exploding" else 5
    assert steps.observation[:, 1, 0].tolist() == [1, 2, 3, 4, last, 0] * 2
    assert steps.terminated[:, 0].tolist() == [0, 0, 0, 0, 1, 0] * 2
    np.testing.assert_allclose(steps.reward, actions[..., 0] * steps.valid, rtol=1e-6)
    assert steps.report["return"][4] == pytest.approx(actions[:5, :, 0].sum(axis=0), abs=1e-6)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_episode_may_end_on_nan_which_is_counted_and_nan_elsewhere_stops_the_run(name, capsys):
    folder = train(name, f"{JAX_TIDY} {kwargs(nan_at=5)} --total-timesteps 96")
    assert read(folder / "result.json")["non_finite_endings"] == 96 // 6
    assert metrics(folder)[-1]["eval/non_finite_endings"] == 2
    assert all(np.isfinite(array).all() for array in arrays(checkpoints(folder)[-1]).values())
    assert run(name, f"{SMALL[name]} {JAX_TIDY} {kwargs(nan_at=4)}") == 1
    assert "non-finite observation" in capsys.readouterr().err


FAMILIES = [
    "CartPole-v1",
    "LunarLander-v3",
    "Pong-v5",
    "Taxi-v3",
    "MiniGrid-Empty-5x5-v0",
    "HighwayFast-v0",
    "CartpoleBalance-v1",
    "Hopper-v5",
    "FetchReach-v4",
    "Snake-v1",
    "Game2048-v1",
]


@pytest.mark.parametrize("env_id", FAMILIES)
def test_an_evaluation_ends_within_the_announced_limit(env_id):
    flags = ppo.seams().resolve_flags(
        f"--env-id {env_id} --eval-episodes 2 --eval-num-envs 1".split()
    )
    flags = dataclasses.replace(flags, hidden_sizes=())
    if env_id == "Pong-v5":
        flags = dataclasses.replace(flags, env_kwargs={"max_episode_steps": 20})
    env = ppo.seams().make_evaluation_env(flags)
    agent = ppo.init_agent(flags, env, jax.random.PRNGKey(0))
    _, logged = ppo.evaluate(flags, agent, env)
    limit = getattr(env, "source", env).envs.config["max_episode_steps"]
    assert 0 < logged["eval/length"] <= limit and "eval/cut_episodes" not in logged


def test_a_game_for_two_is_refused(capsys):
    assert run("ppo", "--env-id TicTacToe-v1") == 2
    assert "game for 2 players. Use ppo_selfplay.py" in capsys.readouterr().err


def test_evaluating_on_a_jax_twin_does_not_rewind_training_s_global_random_stream():
    twin = "--eval-env-id odd_envs:JaxTidy --eval-env-backend jax --eval-every-steps 32"
    task = "--env-id odd_envs:Unseeded-v0 --total-timesteps 128"
    rewards = [
        [row["train/mean_reward"] for row in metrics(train("ppo", f"{task} {flags}", folder))]
        for folder, flags in {"twin": twin, "plain": "--eval-episodes 0"}.items()
    ]
    assert rewards[0] == rewards[1]
