"""A user's environment trains as its tidy form does, or fails with an error that says why."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    ALGORITHMS,
    ROOT,
    SMALL,
    arrays,
    checkpoints,
    is_gone,
    kwargs,
    last_json,
    load,
    metrics,
    read,
    run,
    summary,
    train,
)
from jitrl.algos import ppo
from jitrl.plugins.envpool_envs import envpool_frame_rate

pytestmark = pytest.mark.slow

MANUAL = ROOT / "docs"


def odd(name, flags="", algorithm="ppo", folder="run"):
    backend = "" if name.endswith("-v0") else "--env-backend jax"
    return train(
        algorithm, f"--env-id odd_envs:{name} {backend} --total-timesteps 96 {flags}", folder
    )


def score(folder="run"):
    return read(f"{folder}/result.json")["eval_return_mean"]


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    folder = odd("Tidy-v0", "--action-repeat 2", folder=tmp_path_factory.mktemp("tidy") / "run")
    return arrays(checkpoints(folder)[-1])


@pytest.mark.parametrize(
    "name",
    [
        "BareFloat",
        "PlainList",
        "Column",
        "OneArray",
        "RewardArray",
        "InPlace",
        "RaggedInfo",
        "Widest",
    ],
)
def test_what_has_one_reading_learns_the_weights_of_its_tidy_form(name, tidy):
    learned = arrays(checkpoints(odd(f"{name}-v0", "--action-repeat 2"))[-1])
    for key, array in tidy.items():
        np.testing.assert_allclose(learned[key], array, rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("TwoRewards-v0", "its reward was array([0., 0.])"),
        ("NoReward-v0", "its reward was None"),
        ("Misshapen-v0", "was array([0., 0., 0.]). Give float32, shape (1,)"),
        ("OldReset-v0", "old Gym interface"),
        ("OldStep-v0", "old Gym interface"),
        ("Worded-v0", "observation['mission'] is Text"),
        ("Reporting-v0 --log-info parts", "['parts/fuel', 'parts/wear']"),
        ("Reporting-v0 --log-info-sum parts/wear", "parts/wear is not a single number"),
        ("Tidy-v0 --actor-keys a", "not a Dict"),
        ("Secret-v0 --actor-keys shwn", "the keys ['hidden', 'shown']"),
        ("NeverResets --env-backend jax", "does not reset itself"),
        ("FiveValues --env-backend jax", "returns 5 values"),
        ("NoFinal --env-backend jax", "no final_observation"),
        ("Growing --env-backend jax", "shapes or types change"),
        ("Branching --env-backend jax", "jnp.where"),
        ("Unlucky --env-backend jax --capture-video", "--eval-env-id"),
    ],
)
def test_what_has_none_is_refused_before_compiling(task, words, capsys):
    assert run("ppo", f"{SMALL['ppo']} --env-id odd_envs:{task} --run-dir run") == 2
    errors = capsys.readouterr().err
    assert words in errors and task.split()[0] in errors and "Traceback" not in errors
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--env-id CartPole-v1 {kwargs(batch_size=8)}", "Leave batch_size"),
        ("--env-id CartPole-v1 --env-backend envpool --env-wrappers a:B", "gymnasium backend"),
        ("--env-id CartPole-v1 --env-wrappers nowhere:B", "Cannot import nowhere"),
        ("--env-id CartPole-v1 --eval-env-id Pendulum-v1", "Evaluation has a vector of 3"),
        ("--eval-episodes 0 --capture-video", "nothing to show"),
    ],
)
def test_flags_that_cannot_work_is_refused(flags, words, capsys):
    assert run("ppo", flags) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "words"), [("Straying", "observation 77"), ("Quitting", "no fuel")]
)
def test_a_fault_in_mid_run_shows_its_own_message_and_the_run_is_saved(name, words, capsys):
    assert run("ppo", f"{SMALL['ppo']} --env-id odd_envs:{name}-v0 --run-dir run") == 1
    assert words in capsys.readouterr().err
    assert int(checkpoints("run")[-1].stem[5:]) == read("run/result.json")["env_steps"] == 32


@pytest.mark.parametrize("repeat", [1, 2])
def test_info_values_rates_and_sums_are_the_environment_s_own(repeat):
    flags = "--log-info cost parts/fuel --log-info-sum parts/fuel cost --total-timesteps 1600"
    flags += f" --eval-episodes 8 --eval-num-envs 1 --action-repeat {repeat}"
    last = metrics(odd("Reporting-v0", flags))[-1]
    for side in ("train", "eval"):
        assert last[f"{side}/success_rate"] == pytest.approx(0.25, abs=0.011)
        assert last[f"{side}/cost"] == last[f"{side}/cost_sum"] == 0.75
        assert (last[f"{side}/parts/fuel"], last[f"{side}/parts/fuel_sum"]) == (2, 10)


LEARN = "--num-envs 8 --learning-rate 0.02 --total-timesteps 6400 --gamma 0 --eval-episodes 20"


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0, 2**32], "int64"), ([0, 1e-9], "float32"), ([1e12, 1e12 + 1], "float64")],
)
def test_an_observation_of_any_size_is_seen(values, dtype, capsys):
    assert score(odd("Signal-v0", f"{LEARN} {kwargs(values=values, dtype=dtype)}")) == 1
    assert run("ppo", "--watch run") == 0
    assert last_json(capsys)["eval_return_mean"] == 1


@pytest.mark.parametrize(
    ("kind", "name"), [("from_five", "ppo"), ("whole", "dppo"), ("binary", "ppo")]
)
def test_less_common_actions_are_learned(kind, name):
    assert score(odd("Aiming-v0", f"{LEARN} {kwargs(kind=kind)}", name)) > -0.5


def test_a_jax_reward_of_shape_one_trains():
    assert score(odd("JaxRewardArray")) == 3


def test_the_global_random_streams_follow_the_seed():
    flags = {"a": "", "b": "--eval-every-steps 32", "c": "--seed 2"}
    a, b, c = (metrics(odd("Unseeded-v0", flags[n], folder=n))[-1] for n in flags)
    for key in ("train/episode_return", "eval/return"):
        assert a[key] == b[key] != c[key]


def test_a_simulator_that_is_tied_to_a_thread_and_takes_one_client_trains(tmp_path, capsys):
    odd("Fussy-v0", "--num-envs 1 --num-steps 512 --total-timesteps 8192 --eval-episodes 0")
    result = read(tmp_path / "run/result.json")
    assert (result["status"], result["eval_return_mean"]) == ("finished", None)


def test_an_environment_s_own_process_may_live_in_a_worker_and_ends_with_the_run():
    odd("Parent-v0", "--async-envs --num-envs 1 --eval-episodes 0")
    children = [int(path.name[6:]) for path in Path().glob("child_*")]
    assert children
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in children)


def test_the_first_line_says_what_is_seen_and_continuous_actions_have_no_mask(capsys):
    odd("Masked-v0")
    output = capsys.readouterr().out
    assert "masked by" not in output
    for words in ("gymnasium", "a vector of 1", "actions in Box(-1.0, 1.0", "no episode limit"):
        assert words in output.splitlines()[0]


def test_sampled_evaluation_crosses_a_corridor_that_no_fixed_action_can(capsys):
    assert -25 < score(odd("Corridor-v0", "--eval-sample --eval-episodes 50")) < -6  # 12 at random
    assert run("ppo", "--watch run --no-eval-sample") == 0
    assert last_json(capsys)["eval_return_mean"] == -200


def test_cut_episodes_do_not_shrink_the_count(capsys):
    odd("Corridor-v0", "--eval-max-episode-steps 7 --eval-episodes 5 --eval-num-envs 2")
    assert read("run/result.json")["eval_returns"] == [-7] * 5
    assert "5 of them cut" in capsys.readouterr().out
    assert summary("run")[0]["cut_episodes"] == "5"
    for name in ("index.html", "summary.md", "summary.tex"):
        assert "5 of 5 evaluation episodes cut" in Path("report", name).read_text()


def test_wrappers_go_on_in_order_and_are_stored_with_the_run(capsys):
    wrappers = "--env-wrappers odd_envs:Doubled odd_envs:PlusOne --eval-episodes 0"
    train("sac", f"--env-id tiny_envs:Counter-v0 {wrappers} --total-timesteps 48")
    assert run("sac", "--resume run --total-timesteps 64") == run("sac", "--watch run") == 0
    assert metrics("run")[-1]["train/episode_return"] == 9
    assert last_json(capsys)["eval_returns"] == [9] * 10


def test_a_jax_environment_is_scored_and_filmed_on_its_twin():
    twin = "--eval-env-id tiny_envs:Counter-v0 --capture-video"
    assert score(odd("Unlucky", twin)) == 3
    assert list(Path("run/videos").iterdir())


@pytest.mark.parametrize("name", ["ppo", "dppo", "sac"])
def test_other_keys_reach_the_critic_and_never_an_action(name):
    flags, env, agent = load(name, odd("Secret-v0", "--actor-keys shown", name))
    algorithm, seen = ALGORITHMS[name], np.float32([[-1, -1, 1], [1, 1, 1], [1, 1, -1]])
    first, second, third = algorithm.act(flags, env, agent, seen)
    assert first == second != third
    if name == "sac":
        values = algorithm.q_values(flags, agent.critics, env.split(seen), np.zeros((3, 1))).T
    else:
        values = algorithm.predict(flags, env, agent, seen, *[seen[:, 0]] * (name == "dppo"))[1]
    assert (values[0] != values[1]).all()


def test_the_manual_s_jax_environment_learns():
    page = (MANUAL / "jax-environments.md").read_text()
    Path("my_task.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert run("ppo", re.search(r"ppo.py (--env-id my_task.*)", page)[1] + " --run-dir run") == 0
    assert metrics("run")[0]["train/episode_return"] < -10 < score()


@pytest.mark.parametrize(
    ("env_id", "rate"), [("CartpoleSwingup-v1", 100), ("Hopper-v5", 125), ("WalkerWalk-v1", 40)]
)
def test_a_video_has_a_frame_for_each_of_the_simulator_s_steps_in_a_second(env_id, rate):
    assert (
        envpool_frame_rate(env_id) == rate
    )  # 1 / the control interval of dm_control and Gymnasium


def test_later_evaluations_reuse_the_first_one_s_program_and_play_their_own_instances(capsys):
    train(
        "ppo",
        "--env-id Pendulum-v1 --env-backend gymnasium --total-timesteps 48 --eval-every-steps 16",
    )
    (first,) = ppo.seams().evaluation_envs.in_python.values()
    assert first.source.envs.closed and first.source.successor.envs is not first.source.envs
    assert run("ppo", "--watch run") == 0
    assert last_json(capsys)["eval_returns"] == read("run/result.json")["eval_returns"]
