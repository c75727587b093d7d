"""Sizes and nesting past the manual's limits are refused with status 2."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import ALGORITHMS, SCRIPTED, jitrl, run
from jitrl.driver.suite import make_plan
from jitrl.script.check_flags import resolve_settings

DEEP = '{"a":' * 3000 + "1" + "}" * 3000


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "flags",
    [
        "--num-envs 1e7",
        "--num-envs 1e7 --env-backend jax",
        "--hidden-sizes 1e6 1e6",
        "--hidden-sizes" + " 8" * 17,
        "--num-steps 1e8",
        "--eval-episodes 1e10",
        "--eval-num-envs 1e30",
        "--action-repeat 1e9",
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(name, flags, capsys):
    assert run(name, flags) == 2
    errors = capsys.readouterr().err
    assert flags.split()[0] in errors and "at most" in errors


def test_json_may_nest_32_deep_and_no_deeper(capsys):
    for depth, status in [(32, 0), (33, 2), (3000, 2)]:
        nested = '{"a":' * depth + "1" + "}" * depth
        assert run("ppo", f"--print-config --env-kwargs '{nested}'") == status
    assert capsys.readouterr().err.count("--env-kwargs") == 2


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("flags.a = " + "[" * 3000 + "]" * 3000, "", "nested more than 32"),
        ("env_kwargs" + ".a" * 3000 + " = 1", "", "nested more than 32"),
        ("", f"--env-kwargs '{DEEP}'", "nested more than 32"),
        ("[flags]\n" + "".join(f"{n} = {[*range(100)]}\n" for n in ("a", "b", "c")), "", "100,000"),
        (f"seeds = {[*range(100_001)]}", "", "100,000 runs"),
        ("", "--jobs 99999999999", "1,048,576"),
    ],
    ids=["lists", "keys", "json", "sweep", "seeds", "jobs"],
)
def test_the_driver_has_limits_too(text, flags, words, capsys):
    Path("mine.toml").write_text(f'algorithms = ["{SCRIPTED}"]\nenv_ids = ["A"]\n{text}')
    assert jitrl(f"run --suite mine.toml {flags}") == 2
    assert words in capsys.readouterr().err


def test_a_long_sweep_is_checked_with_progress_and_as_each_command_would_be(capsys):
    flags = dict(gamma=[n / 100 for n in range(30)], anneal_lr=[True, False], time_budget="2m")
    flags |= dict(hidden_sizes=[8, 4], env_kwargs={"a": [1]}, reward_clip="None", activation="elu")
    plan = make_plan(None, dict(algorithms=["ppo"], env_ids=["CartPole-v1"]), flags)
    commands = [[str(each.script), *each.arguments(1)] for each in plan.experiments]
    settings = resolve_settings([*commands, *commands[:4]])
    assert settings[-4:] == settings[:4]
    assert run("ppo", shlex.join([*commands[-1][1:], "--print-config"])) == 0
    assert [each["gamma"] for each in settings[:60:2]] == flags["gamma"]
    output, errors = capsys.readouterr()
    assert json.loads(output) == settings[59] and "checked 64 of 64" in errors
