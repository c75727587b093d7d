"""A user edits a copy of a file: what is accepted, what is refused, and what is kept."""

import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ALGORITHMS,
    CONTINUOUS,
    ROOT,
    SMALL,
    checkpoints,
    contents,
    edited,
    jitrl,
    last_json,
    metrics,
    read,
    run,
    train,
)
from jitrl import UsageError, load_policy
from jitrl.driver.flag_values import from_arguments
from jitrl.driver.suite import make_plan
from jitrl.script.module import import_script

PENDULUM = "--env-id Pendulum-v1 --total-timesteps 64"
COUNTER = "--env-id tiny_envs:JaxCounter --env-backend jax --total-timesteps 64"
SINE = ("getattr(nn, self.settings.activation)", "lambda x: jnp.sin(3 * x)")
SWISH = ("nn.relu(nn.Dense(size", "nn.silu(nn.Dense(size")


def setting(line):
    return "class Settings:\n", f"class Settings:\n    {line}\n"


@pytest.mark.parametrize(
    ("name", "change", "task"),
    [
        ("ppo", SINE, PENDULUM),
        ("ppo", SINE, "--env-id CartPole-v1 --total-timesteps 256 --num-steps 64"),
        ("dppo", SINE, f"{COUNTER} --risk-measure wang --risk-range -1 1 --total-timesteps 0"),
        ("sac", SWISH, COUNTER),
    ],
)
def test_a_run_of_a_copy_that_acts_differently_is_refused_and_its_script_named(
    name, change, task, capsys
):
    before = contents(train(edited(name, change), task))
    assert before[Path("run/script.py")] == Path("mine.py").read_bytes()
    for flags in (
        "--watch run",
        "--watch run --checkpoint best",
        "--resume run",
        "--init-from run",
    ):
        assert run(name, flags) == 2
        assert "acts differently" in (message := capsys.readouterr().err)
        assert "run/script.py" in message
    assert contents("run") == before and not Path("runs").exists()
    assert run(import_script(Path("run/script.py").absolute()), "--watch run") == 0
    assert last_json(capsys)["eval_returns"] == read("run/result.json")["eval_returns"]


def test_a_copy_with_another_network_is_told_which_file_fits(capsys):
    train("ppo", COUNTER)
    assert run(edited("ppo", ('name="actor"', 'name="policy"')), "--watch run") == 2
    assert "run/script.py" in capsys.readouterr().err


def test_a_new_loss_is_accepted_and_both_scripts_stay_with_the_run():
    original = Path(ALGORITHMS["ppo"].__file__).read_bytes()
    train("ppo", COUNTER)
    decay = ("return loss, metrics", "return loss + settings.decay * mean(value**2), metrics")
    mine = edited("ppo", decay, setting("decay: float = 0.1"))
    assert run(mine, "--resume run") == 0  # It trains nothing, so it is not on the record.
    assert Path("run/script.py").read_bytes() == original

    assert run(mine, "--resume run --total-timesteps 96") == 0
    config, first = read("run/config.json"), hashlib.sha256(original).hexdigest()
    assert config["script_sha256"] == hashlib.sha256(Path("run/script.py").read_bytes()).hexdigest()
    assert config["earlier_scripts"] == [first] != [config["script_sha256"]]
    assert Path(f"run/script_{first[:8]}.py").read_bytes() == original
    assert (run("ppo", "--watch run"), run("ppo", "--resume run")) == (0, 2)  # It has no --decay.


@pytest.mark.parametrize("task", [PENDULUM, "--env-id CartPole-v1 --total-timesteps 256"])
def test_another_device_s_rounding_is_accepted(task):
    path = checkpoints(train("ppo", f"{task} --num-steps 128"))[-1]
    with np.load(path) as archive:
        stored, random = dict(archive), np.random.default_rng(0)
    for name in (name for name in stored if name.startswith("agent/weights")):
        stored[name] *= np.float32(1 + random.uniform(-5e-4, 5e-4, stored[name].shape))  # as TF32
    np.savez(path, **stored)
    assert run("ppo", "--watch run") == 0


def test_the_script_that_is_kept_is_the_one_that_was_launched():
    mine, launched = edited("ppo", SINE), Path("mine.py").read_bytes()
    Path("mine.py").write_text("# edited in the meantime")
    assert (train(mine, f"{COUNTER} --total-timesteps 0") / "script.py").read_bytes() == launched


def test_a_metric_that_is_not_a_number_yet_is_left_out_of_its_row():
    late = 'metrics | {"late": jnp.where(progress < 0.4, jnp.nan, 7.0), "far": jnp.inf}'
    mine = edited("ppo", ("state, rollout.steps, metrics", f"state, rollout.steps, {late}"))
    rows = metrics(train(mine, COUNTER))
    assert [row.get("late") for row in rows] == [None, None, 7, 7]
    assert all("loss/policy" in row and "far" not in row for row in rows)


@pytest.mark.parametrize(
    ("name", "value"), [("each", "jnp.ones(3)"), ("each", "{'a': 1}"), ("step", 1)]
)
def test_a_metric_that_cannot_be_logged_is_refused(name, value, capsys):
    extra = f'metrics | {{"{name}": {value}}}'
    mine = edited("ppo", ("state, rollout.steps, metrics", f"state, rollout.steps, {extra}"))
    assert run(mine, f"{SMALL['ppo']} {COUNTER}") == 2
    assert name in (message := capsys.readouterr().err) and "metric" in message


def test_a_new_setting_is_fixed_whatever_its_name(capsys):
    names = ("log_std_min", "keep_x", "eval_bonus", "render_scale")
    mine = edited("ppo", *(setting(f"{name}: float = 1.0") for name in names))
    train(mine, f"{COUNTER} --total-timesteps 0")
    for name in names:
        assert run(mine, f"--resume run --{name} 2") == 2
        assert "cannot change" in capsys.readouterr().err


def test_a_run_that_lacks_a_setting_takes_its_legacy_value_and_a_new_run_the_default():
    train("ppo", f"{COUNTER} --total-timesteps 0")
    mine = edited("ppo", setting("depth: int = 3"))
    mine.LEGACY["depth"] = 1
    assert [mine.seams().resolve_flags(each).depth for each in (["--resume", "run"], [])] == [1, 3]


def test_the_script_says_which_of_its_flags_take_lists():
    lists = (
        setting("critic_sizes: tuple[Count, ...] = (8,)"),
        setting("span: list[int] | None = None"),
    )
    edited("ppo", *lists)
    flags = from_arguments(
        ["--critic-sizes", "256", "128", "--span", "1", "2", "--gamma", "0", "1"]
    )
    plan = make_plan(None, {"algorithms": ["mine.py"], "env_ids": ["A"]}, flags)
    assert [each.name for each in plan.experiments] == ["mine gamma=0", "mine gamma=1"]
    assert "--critic-sizes 256 128 --span 1 2" in " ".join(plan.experiments[0].arguments(1))


def test_the_manual_s_change_gives_each_state_its_own_deviation():
    manual = (ROOT / "docs" / "changing-a-file.md").read_text()
    old, new, field = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    mine = edited("ppo", (old, new), setting(field.strip()))
    folder = train(mine, f"{COUNTER} --log-std-reach 1")
    flags = mine.seams().resolve_flags(["--watch", "run"])
    env = mine.seams().make_evaluation_env(flags)
    policy, _ = mine.predict(flags, env, mine.load_agent(folder, flags, env)[0], np.eye(2)[:, :1])
    assert policy.log_std[0] != policy.log_std[1]
    assert metrics(folder)[0]["loss/entropy"] == pytest.approx(1.419 - 0.5, abs=0.05)


def test_a_flag_s_type_comes_from_the_script_and_not_from_its_name():
    own = ("anneal_fraction: float = 1.0", "shuffle: bool = True", "mode: str = ''", "gap: int = 1")
    edited("ppo", *map(setting, own))
    words = ["--anneal-fraction", "0.5", "--shuffle", "no", "--mode", "off", "--gap", "2k"]
    plan = make_plan(None, {"algorithms": ["mine.py"], "env_ids": ["A"]}, from_arguments(words))
    expected = {"anneal_fraction": "0.5", "shuffle": False, "mode": "off", "gap": 2000}
    assert plan.experiments[0].flags == expected


@pytest.mark.parametrize("task", ["Pendulum-v1", "tiny_envs:JaxCounter --env-backend jax"])
def test_an_edit_to_the_loop_is_what_a_grid_runs(task):
    edited("ppo", ("np.float32(progress))", "np.float32(progress / 2))"))
    flags = f"{SMALL['ppo']} --total-timesteps 64 --learning-rate 0.008"
    assert jitrl(f"run --algorithms mine.py --env-ids {task} {flags} --out grid") == 0
    (folder,) = Path("grid").glob("*/mine/seed_1")
    rates = [row["train/learning_rate"] for row in metrics(folder)]
    assert rates == pytest.approx([0.008, 0.007, 0.006, 0.005])


def test_the_halves_are_compiled_apart_unless_iterate_does_more(monkeypatch):
    def compiled_by(module):
        names, jit = [], module.jit
        spy = lambda function, **options: names.append(function) or jit(function, **options)  # noqa: E731
        monkeypatch.setattr(module, "jit", spy)
        folder = train(module, PENDULUM, module.__name__)
        return {getattr(each, "func", each).__name__ for each in names}, metrics(folder)

    for name in CONTINUOUS:
        assert {"collect", "second_half"} <= compiled_by(ALGORITHMS[name])[0]
    names, rows = compiled_by(
        edited("ppo", ("learner, rollout, progress)", "learner, rollout, 0.5)"))
    )
    assert "whole" in names and rows[0]["train/learning_rate"] == pytest.approx(2.5e-4)


def test_an_edit_to_envpool_is_run_and_no_plug_in_passes_over_it(capsys):
    mine = edited(
        "ppo", ("[part.reshape(len(part), -1) for", "[7 * part.reshape(len(part), -1) for")
    )
    with np.load(checkpoints(train(mine, PENDULUM))[-1]) as archive:
        cosines, sines, _ = archive["probe/observations"].T
    np.testing.assert_allclose(np.hypot(cosines, sines), 7, rtol=1e-5)
    assert run(mine, f"{PENDULUM} --frame-stack 2") == 2
    assert "an edit to EnvPool.encode" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"an edit to EnvPool\.encode"):
        load_policy("run", script="mine.py")
