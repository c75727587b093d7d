import json
import sys

import pytest
from helpers import ALGORITHMS, kwargs, metrics, run
from jitrl import spelling
from jitrl.algos import ppo


def settings(flags, capsys, name="ppo"):
    assert run(name, f"{flags} --print-config") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["ppo", "dppo", "sac"])
def test_a_flag_beats_a_preset_and_a_preset_beats_the_default(name, capsys):
    default = ALGORITHMS[name].Flags().eval_episodes
    assert settings("--env-id Hopper-v5", capsys, name)["eval_episodes"] == default
    assert settings("--env-id BipedalWalker-v3", capsys, name)["eval_episodes"] == 100
    flags = f"--env-id BipedalWalker-v3 --eval-episodes {default}"
    assert settings(flags, capsys, name)["eval_episodes"] == default


@pytest.mark.parametrize(
    ("flags", "steps", "seconds"),
    [
        ("--total-timesteps 1e6", 1_000_000, None),
        ("--total-timesteps 2_500", 2500, None),
        ("--time-budget 600", None, 600),
        ("--time-budget 90s", None, 90),
        ("--time-budget 1h30m --total-timesteps 1.5M", 1_500_000, 5400),
        ("--time-budget 2h --total-timesteps 7", 7, 7200),
    ],
)
def test_budgets(flags, steps, seconds, capsys):
    resolved = settings(flags, capsys)
    assert (resolved["total_timesteps"], resolved["time_budget"]) == (steps, seconds)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id bipedalwalker-v3", "Nearest: BipedalWalker-v3"),
        ("--env-id tiny_envs:Countr-v0", "Nearest: Counter-v0"),
        ("--env-id nowhere:Env-v0", "Cannot import nowhere"),
        ("--num-envs 0", "a whole number from 1"),
        ("--total-timesteps 1.5", "whole number"),
        ("--learning-rate nan", "above 0"),
        ("--gamma 1.5", "from 0 to 1"),
        ("--time-budget soon", "a time like"),
        ("--env-kwargs {oops}", "JSON"),
        ("--lerning-rate 1", "--learning-rate"),
        (kwargs(wings=2), "wings"),
        (kwargs("--eval-env-kwargs", wings=2), "wings"),
        ("--num-envs 1 --num-steps 65 --num-minibatches 64", "does not divide"),
        (f"--env-id tiny_envs:Spaces-v0 {kwargs(observations='text')}", "Text"),
        ("--env-id tiny_envs:JaxCounter --env-backend jax --capture-video", "no pictures"),
        ("--env-id FrozenLake-v1 --capture-video", "cannot be drawn"),
        ("--resume .", "holds no run"),
        ("--watch missing", "holds no run"),
        ("--watch a --resume b", "only one"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_folder(flags, words, capsys, tmp_path):
    assert run("ppo", flags) == 2
    message = " ".join(capsys.readouterr().err.replace("│", " ").split())
    assert words in message and "Traceback" not in message
    assert not (tmp_path / "runs").exists()


def test_asking_for_a_missing_gpu_is_an_error(capsys):
    assert run("ppo", "--device gpu") == 2
    assert "no GPU" in capsys.readouterr().err


def test_without_envpool_its_tasks_name_the_fix_and_jax_ones_still_run(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert run("ppo", "--env-id CartPole-v1") == 2
    assert "libegl1" in capsys.readouterr().err
    flags = ppo.seams().resolve_flags(["--env-id", "BipedalWalker-v3", "--env-backend", "jax"])
    assert ppo.make_env(flags, 0).observation_shape == (24,)


def test_a_module_in_the_current_folder_is_found(tmp_path, capsys):
    registration = "import gymnasium\ngymnasium.register('Mine-v0', 'tiny_envs:Counter')\n"
    (tmp_path / "my_own_task.py").write_text(registration)
    assert settings("--env-id my_own_task:Mine-v0", capsys)["env_backend"] == "gymnasium"


@pytest.mark.parametrize("name", ["ppo", "dppo"])
@pytest.mark.parametrize(("env_id", "log_std"), [("Ant-v4", -1.0), ("Hopper-v4", -0.5)])
def test_a_task_with_long_steps_begins_with_less_noise(name, env_id, log_std, capsys):
    assert settings(f"--env-id {env_id}", capsys, name)["initial_log_std"] == log_std


@pytest.mark.parametrize("name", ["ppo", "dppo"])
@pytest.mark.parametrize("env_id", ["Humanoid-v4", "HumanoidStandup-v5"])
def test_a_humanoid_takes_smaller_updates_than_a_hopper(name, env_id, capsys):
    humanoid = settings(f"--env-id {env_id}", capsys, name)
    hopper = settings("--env-id Hopper-v4", capsys, name)
    assert humanoid["learning_rate"] < hopper["learning_rate"]
    assert humanoid["update_epochs"] < hopper["update_epochs"]


@pytest.mark.parametrize(("name", "is_opened"), [("ppo", False), ("sac", True)])
def test_a_task_is_opened_only_for_a_preset_that_could_apply(name, is_opened, tmp_path, capsys):
    (tmp_path / f"watched_by_{name}.py").write_text(
        "import pathlib, gymnasium, tiny_envs\n"
        "def make(**options):\n"
        "    pathlib.Path('opened').touch()\n"
        "    return tiny_envs.Counter()\n"
        f"gymnasium.register('WatchedBy{name}-v0', make)\n"
    )
    settings(f"--env-id watched_by_{name}:WatchedBy{name}-v0", capsys, name)
    assert (tmp_path / "opened").exists() == is_opened


def test_values_are_read_by_their_types(capsys):
    flags = "--initial-log-std -1e-1 --hidden-sizes --reward_clip=None --no-anneal-lr --track"
    found = settings(f"{flags} --env-id Pendulum-v1 --checkpoint-every-seconds 2m", capsys)
    assert (found["initial_log_std"], found["hidden_sizes"], found["reward_clip"]) == (
        -0.1,
        [],
        None,
    )
    assert (found["anneal_lr"], found["track"], found["checkpoint_every_seconds"]) == (
        False,
        True,
        120,
    )


def test_each_flag_has_its_comment_as_its_help(capsys):
    assert run("dppo", "--help") == 0
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "discount factor (default: 0.99)" in text
    assert (
        text.index("algorithm options") < text.index("run options") < text.index("plugin options")
    )
    assert "lower is more cautious" in text and "legacy" not in text


WHOLE_NUMBERS = {"2500": 2500, "2_500": 2500, "2,500": 2500, "2.5e3": 2500, " 2.5K": 2500}
WHOLE_NUMBERS |= {"1.000.000": 10**6, "1 million": 10**6, "1.1m": 1_100_000, "2b": 2 * 10**9}
TIMES = {"90": 90, "90s": 90, "10 min": 600, "1h 30m": 5400, "01:30:00": 5400, "1e1m": 600}


@pytest.mark.parametrize(
    ("parsers", "values", "refused"),
    [
        (
            (ppo.parse_whole, spelling.parse_whole),
            WHOLE_NUMBERS,
            ["2.500", "1.5", "1,5", "nan", "k"],
        ),
        ((ppo.parse_time, spelling.parse_seconds), TIMES, ["1:30", "5ms", "soon", "1,5h"]),
    ],
)
def test_a_file_and_the_driver_read_values_alike(parsers, values, refused):
    for parse in parsers:
        assert {text: parse(text) for text in values} == values
        for text in refused:
            with pytest.raises(ValueError, match=r"\S"):
                parse(text)


def test_a_bad_value_is_named_by_its_own_flag(capsys):
    assert run("ppo", "--seed 0 --hidden-sizes 8 0") == 2
    assert "--hidden-sizes: expected a whole number from 1, not '0'" in capsys.readouterr().err


def test_the_user_s_episode_limit_beats_a_preset_s_shorter_training_episodes(capsys):
    assert settings("", capsys)["train_max_episode_steps"] < 1600
    assert settings(kwargs(max_episode_steps=900), capsys)["train_max_episode_steps"] is None


@pytest.mark.parametrize("task", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_a_preset_that_names_no_version_applies_to_each(task, capsys):
    assert settings(f"--env-id {task}", capsys, "sac")["train_max_episode_steps"] == 70
    assert settings("--env-id Swimmer-v5", capsys, "sac")["train_max_episode_steps"] is None


@pytest.mark.parametrize("task", ["HopperHop-v1", "HopperStand-v1"])
def test_a_hopper_has_short_episodes_only_in_training(task):
    flags = "--total-timesteps 1024 --learning-starts 256 --log-every-steps 1024 --eval-episodes 1"
    assert run("sac", f"--env-id {task} {flags} --run-dir hop") == 0
    last = metrics("hop")[-1]
    assert last["train/episode_length"] <= 50
    assert last["eval/length"] == 334  # the task's 1,000 steps, three at a time


def test_an_id_that_is_spelled_like_a_family_does_not_get_its_preset():
    plain = ppo.merge_presets({"Mine-v0"}, {})
    assert ppo.merge_presets({"robot-v0"}, {}) == plain
    assert ppo.merge_presets({"robot"}, {}) != plain
