"""The arithmetic and the files of `jitrl throughput`. No test here depends on a speed."""

import re
import sys
from pathlib import Path

import pytest
from helpers import jitrl, read
from jitrl.throughput import simulator_rate
from jitrl.throughput.measuring import take_medians
from jitrl.throughput.timing import after_warm_up, steady_rate

pytestmark = pytest.mark.slow


def test_warm_up_lasts_until_the_first_update():
    rows = [{"step": 1}, {"step": 2, "loss/critic": 0}, {"step": 3, "loss/critic": 0}]
    assert (after_warm_up(rows), after_warm_up(rows[:1])) == (rows[1:], [])
    rows = [{"step": 1, "train/mean_reward": 0, "train/cost": 0}, {"step": 2, "my_own_name": 0}]
    assert after_warm_up(rows, ["cost"]) == rows[1:]


def test_training_is_timed_once_its_rate_has_settled():
    steps = [0, 100, 200, 400, 600, 900, 1200, 1500, 1800]
    rows = [{"step": step, "time": time} for time, step in enumerate(steps)]
    assert (steady_rate(rows[:-1], 2), steady_rate(rows, 2)) == (None, 300)


@pytest.mark.parametrize(("ratio", "limit"), [(0.2, "learner"), (0.8, "simulator")])
def test_the_median_names_the_limit(ratio, limit):
    samples = [{"ratio": value} for value in (0.01, ratio, 0.99)]
    assert take_medians(samples) == {"ratio": ratio, "limit": limit}


def test_the_bare_rate_counts_the_steps_that_were_taken(monkeypatch):
    clock = iter([0.0, 1.0, 4.0])
    monkeypatch.setattr(simulator_rate.time, "perf_counter", lambda: next(clock))
    settings = dict(env_id="tiny_envs:Counter-v0", env_backend="gymnasium", env_kwargs={})
    rate = simulator_rate.measure(settings | dict(num_envs=3, action_repeat=2), seconds=2)
    assert rate == simulator_rate.STEPS * 3 / 2 / 4


@pytest.mark.parametrize(
    "source", ["Pendulum-v1", "tiny_envs:JaxCounter --env-backend jax"], ids=["envpool", "jax"]
)
def test_a_measurement_is_written_as_json_a_table_and_a_plot(source):
    flags = "--algorithms ppo --num-envs 4 --repeats 1 --duration 0.2 --hidden-sizes 8 --out out"
    assert jitrl(f"throughput --env-id {source} {flags}") == 0
    (row,) = read("out/throughput.json")["rows"]
    assert row["ratio"] == row["training_steps_per_second"] / row["simulator_steps_per_second"]
    assert row["compile_seconds"] > 0 and row["peak_memory_bytes"] > 1e8
    assert re.search(r"\d cores? of ", Path("out/throughput.md").read_text())
    assert Path("out/throughput.png").read_bytes().startswith(b"\x89PNG")


def test_a_suite_gives_the_settings_but_not_the_budget(capsys, monkeypatch):
    Path("noting.py").write_text("noted = []\nnote = noted.append\n")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.toml").write_text(
        """
        algorithms = ["ppo"]
        env_ids = ["Pendulum-v1", "CartPole-v1"]
        total_timesteps = 1
        prepare = "noting:note"
        flags = {num_envs = 3, hidden_sizes = [8], eval_every_steps = 1}
        """
    )
    command = "throughput --suite mine.toml --repeats 1 --duration 0.2 --out out"
    assert jitrl(command) == jitrl(f"{command} --env-id CartPole-v1 --time-budget 1") == 2
    errors = capsys.readouterr().err
    assert "Choose one of CartPole-v1, Pendulum-v1" in errors and "takes no budget" in errors

    assert jitrl(f"{command} --env-id CartPole-v1") == 0
    (row,) = read("out/throughput.json")["rows"]
    assert (row["algorithm"], row["num_envs"]) == ("ppo", 3)
    (settings,) = sys.modules["noting"].noted
    assert (settings["hidden_sizes"], settings["eval_every_steps"]) == ([8], 0)


@pytest.mark.slow
def test_the_speed_command_writes_its_tables_and_replaces_no_other_file():
    flags = "speed --parts training policy --only dppo gymnasium --duration 0.1"
    assert jitrl(flags) == 0
    page = Path("runs/speed.md").read_text()
    assert re.search(r"\| dppo \| gymnasium \| Pendulum-v1 \| small \| [\d,]+ \| [\d.]+ s", page)
    assert len(re.findall(r"\| 2 of \d+ \| \d+ \| \d+ us", page)) == 6
    Path("notes.md").write_text("mine")
    assert jitrl(f"{flags} --out notes.md") == jitrl("speed --only td3") == 2
