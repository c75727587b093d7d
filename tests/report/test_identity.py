"""Runs are pooled only if all that they loaded is the same, and a weaker score says so."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import jitrl
import pytest
from helpers import ALGORITHMS, SMALL, read, run, summary, train
from jitrl.plugins.identity import hash_own_modules
from stored_runs import store

TASK = """
import importlib
from tiny_envs import Counter
PAY = importlib.import_module("parts.pay").PAY
class Task(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, PAY, *rest
def make_env():
    return Task()
"""
TINY = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=[8])


def python(*arguments):
    subprocess.run([sys.executable, "-B", *arguments], check=True)


def write_task(pay):
    Path("parts").mkdir(exist_ok=True)
    Path("parts/__init__.py").touch()
    Path("parts/pay.py").write_text(f"PAY = {pay}")
    Path("my_task.py").write_text(TASK)


def test_packages_and_imports_by_name_are_hashed(monkeypatch):
    monkeypatch.delitem(sys.modules, "my_task", raising=False)  # Other tests have one too.
    write_task(1)
    assert hash_own_modules(["my_task"]).keys() == {"my_task", "parts", "parts.pay", "tiny_envs"}


@pytest.mark.slow
def test_a_function_whose_helper_was_edited_between_seeds_gives_two_rows():
    for seed, pay in enumerate([1, 1, 100]):
        write_task(pay)
        flags = TINY | dict(total_timesteps=0, seed=seed, run_dir=f"grid/{seed}")
        python("-c", f"import jitrl, my_task; jitrl.train('ppo', my_task.make_env, **{flags})")
    rows = {(row["finished"], row["final_return_iqm"]) for row in summary()}
    assert rows == {("2", "3.0"), ("1", "300.0")}


def test_an_edit_that_was_never_loaded_is_not_taken_for_the_code_that_ran(monkeypatch):
    Path("loaded_once.py").write_text("PAY = 1")
    monkeypatch.syspath_prepend(".")
    __import__("loaded_once")
    before = hash_own_modules(["loaded_once"])
    Path("loaded_once.py").write_text("PAY = 100")
    assert hash_own_modules(["loaded_once"]) == before
    del sys.modules["loaded_once"]
    assert hash_own_modules(["loaded_once"]) != before


@pytest.mark.slow
@pytest.mark.parametrize("blocks", ["", "sys.modules['jitrl'] = None"], ids=["installed", "alone"])
def test_a_copy_whose_helper_was_edited_gives_two_rows(blocks):
    text = Path(ALGORITHMS["ppo"].__file__).read_text()
    Path("mine.py").write_text(
        text.replace("ALGORITHM = ", f"import helper\n{blocks}\nALGORITHM = ")
    )
    for seed, weight in enumerate([1, 1, 2]):
        Path("helper.py").write_text(f"WEIGHT = {weight}")
        flags = f"--env-id CartPole-v1 --total-timesteps 0 --seed {seed} --run-dir grid/{seed}"
        python("mine.py", *shlex.split(f"{SMALL['ppo']} {flags} --eval-episodes 0"))
    assert sorted(row["finished"] for row in summary()) == ["1", "2"]


def test_the_versions_behind_a_task_are_recorded_and_compared():
    pytest.importorskip("mujoco")
    flags = "--env-id Hopper-v5 --env-backend gymnasium --total-timesteps 0 --eval-episodes 0"
    for seed in (1, 2):
        path = train("ppo", f"{flags} --seed {seed}", f"grid/{seed}") / "config.json"
    config = read(path)
    assert {name.partition("-")[0] for name in config["task_libraries"]} == {"gymnasium", "mujoco"}
    config["versions"]["numpy"] = "0.1"
    path.write_text(json.dumps(config))
    assert len(summary()) == 1
    config["versions"]["mujoco"] = "0.1"
    path.write_text(json.dumps(config))
    assert summary()[0]["algorithm"] == "ppo mujoco=0.1"


def test_a_run_that_a_callback_ended_is_marked_wherever_its_score_is_shown():
    for seed in (1, 2):
        flags = TINY | dict(total_timesteps=64, log_every_steps=16, run_dir=f"grid/{seed}")
        ends_early = {1: lambda _: False, 2: None}[seed]
        jitrl.train("ppo", "tiny_envs:Counter", ends_early, seed=seed, **flags)
    assert summary()[0]["remarks"] == "1 of 2 ended early by a callback"
    for name in ("summary.md", "summary.tex", "aggregate.csv", "runs.csv", "index.html"):
        assert "ended early by a callback" in Path("report", name).read_text()


def test_a_lost_buffer_and_an_extended_budget_are_marked():
    folder = train("sac", "--env-id tiny_envs:Counter --total-timesteps 64")
    assert summary(folder)[0]["remarks"] == ""
    (folder / "checkpoints/replay.npz").unlink()
    assert run("sac", f"--resume {folder} --total-timesteps 128") == 0
    remarks = summary(folder)[0]["remarks"]
    assert "lost its replay buffer" in remarks and "had the budget extended" in remarks


def test_an_earlier_release_s_run_that_only_warmed_up_is_no_result():
    store("a", -1200, config={"algorithm": "sac"}, result={"env_steps": 4000})
    Path("grid/a/metrics.jsonl").write_text('{"step": 4000, "time": 9, "train/mean_reward": -6}')
    assert [(row["failed"], row["final_return_iqm"]) for row in summary()] == [("1", "")]


def aggregate_means():
    summary()
    rows = Path("report/aggregate.csv").read_text().splitlines()
    column = rows[0].split(",").index("mean")
    return [float(row.split(",")[column]) for row in rows[1:]]


def test_an_untrained_policy_s_return_counts_as_zero():
    for name, walker, pole in [("first", 326, 498.6), ("second", 322, 499.9)]:
        store(f"{name} walker", walker, name, slope=-100, env_id="Walker-v0")
        store(f"{name} pole", pole, name, slope=20, env_id="Pole-v0")
    expected = [(1 + 478.6 / 479.9) / 2, (422 / 426 + 1) / 2]
    assert aggregate_means() == pytest.approx(expected)


def test_without_one_a_small_difference_stays_small():
    for name, final in [("first", -150), ("second", -151)]:
        store(name, final, name)
        Path("grid", name, "metrics.jsonl").unlink()
    assert aggregate_means() == pytest.approx([1, 0.99], abs=0.01)


def test_a_score_is_timed_on_evaluations_alone_without_the_time_of_earlier_ones():
    store("a", 90)
    rows = [
        {"step": 1, "time": 2, "train/episode_return": 99, "train/window": 100},
        {"step": 2, "time": 3, "eval/return": 10, "train/eval_seconds": 0},
        {"step": 3, "time": 9, "eval/return": 60, "train/eval_seconds": 4},
    ]
    Path("grid/a/metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert summary(flags="--target-return 50")[0]["seconds_to_target"] == "5.0"
