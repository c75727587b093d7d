"""The real MetaDrive, on six generated scenarios. All but the first test need the driving extra."""

import contextlib
import importlib.util
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import jitrl, kwargs, last_json, metrics, read, run

DRIVING = "jitrl.envs.driving:Driving-v0"


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "metadrive.engine.base_engine", None)
    for name in ("jitrl.envs.driving", "jitrl.envs.metadrive_import"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert jitrl("scenarios") == run("ppo", f"--env-id {DRIVING}") == 2
    assert capsys.readouterr().err.count(".[driving]") == 2


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    if not importlib.util.find_spec("metadrive"):
        pytest.skip("no driving extra")
    folder = tmp_path_factory.mktemp("scenarios")
    assert jitrl(f"scenarios --count 6 --out {folder}") == 0
    return str(folder)


def make(data, workers, **settings):
    envs = gymnasium.make_vec(DRIVING, workers, data_directory=data, **settings)
    return contextlib.closing(envs)


def scenarios_played(envs, rounds):
    """By worker. Standing still, each episode runs to its horizon."""
    envs.reset(seed=12345)
    played = []
    while len(played) < rounds:
        *_, truncated, info = envs.step(np.zeros((envs.num_envs, 2), "float32"))
        if truncated.all():
            played.append(info["scenario_index"].tolist())
    return [sorted(worker) for worker in zip(*played, strict=True)]


def test_workers_share_out_their_set_and_the_two_sets_do_not_overlap(data):
    with make(data, 2, num_scenarios=4, horizon=3) as envs:
        assert scenarios_played(envs, 2) == [[0, 2], [1, 3]]
    with make(data, 1, start_scenario_index=4, num_scenarios=2, horizon=3) as envs:
        assert scenarios_played(envs, 2) == [[4, 5]]


def test_the_level_rises_on_success_and_is_restored(data):
    from metadrive.policy.replay_policy import ReplayEgoCarPolicy

    curriculum = dict(num_scenarios=4, curriculum_level=2)
    with make(data, 1, horizon=3, **curriculum) as envs:
        (easy,) = scenarios_played(envs, 6)
        assert envs.state_dict() == {"levels": [0]}
    with make(data, 1, agent_policy=ReplayEgoCarPolicy, **curriculum) as envs:
        envs.reset()
        successes = []
        while envs.state_dict() == {"levels": [0]} and len(successes) < 4:
            successes += list(envs.step(np.zeros((1, 2), "float32"))[-1].get("is_success", []))
        state = envs.state_dict()
    assert (state, successes) == ({"levels": [1]}, [1, 1])
    with make(data, 1, horizon=3, **curriculum) as envs:
        envs.load_state_dict(state)
        (hard,) = scenarios_played(envs, 2)
        assert envs.state_dict() == state
    assert len(set(easy)) == len(set(hard)) == 2


def test_the_suite_trains_reports_and_films(data, capsys):
    sets = kwargs(data_directory=data, num_scenarios=4, curriculum_level=2, horizon=20)
    sets += " " + kwargs("--eval-env-kwargs", start_scenario_index=4, num_scenarios=2)
    small = "--num-steps 32 --total-timesteps 128 --eval-episodes 2 --eval-num-envs 1"
    assert jitrl(f"run --suite driving {sets} {small}") == 0
    (folder,) = Path("runs/driving").glob("*/ppo/seed_1")
    row, keys = metrics(folder)[-1], ("success_rate", "route_completion", "curriculum_level")
    assert "INFO:" not in folder.with_suffix(".log").read_text()
    assert row["loss/approx_kl"] > 0 and abs(row["eval/route_completion"]) < 0.5
    with np.load(next(folder.glob("checkpoints/step_*.npz"))) as checkpoint:
        assert json.loads(str(checkpoint["progress"]))["env_state"] == {"levels": [0, 0]}
    assert jitrl("report runs/driving") == 0
    page = Path("runs/driving/report/index.html").read_text()
    assert all(f"{side}/{key}" in page for side in ("train", "eval") for key in keys)
    assert run("ppo", f"--watch {folder}") == 2  # The scenarios are pickles, and must be named.
    named = kwargs(**read(folder / "config.json")["settings"]["env_kwargs"])
    assert run("ppo", f"--watch {folder} {named} --capture-video") == 0
    assert last_json(capsys)["eval/route_completion"] == row["eval/route_completion"]
    assert next(folder.glob("videos/*.mp4")).stat().st_size > 2000


def test_bad_data_and_counts_are_refused_before_training(data, capsys):
    Path("empty").mkdir()
    for flags, words in [
        (kwargs(data_directory="missing"), "does not exist"),
        (kwargs(data_directory="empty"), "holds no scenarios"),
        (kwargs(data_directory=data), "holds 6 scenarios, of 64 needed"),
        (kwargs(curriculum_level=5), "do not divide into 5 levels"),
        ("--num-envs 3", "among 3 workers"),
    ]:
        assert jitrl(f"run --suite driving {flags}") == 2
        assert words in capsys.readouterr().err
    assert not list(Path("runs").rglob("config.json"))


def test_generation_fills_a_gap_and_leaves_other_folders_alone(data, capsys):
    first, second, *_ = sorted(Path(data).glob("sd_*.pkl"))
    first.unlink()
    written = second.stat().st_mtime_ns
    assert jitrl(f"scenarios --count 6 --out {data}") == 0
    assert first.exists() and second.stat().st_mtime_ns == written
    Path("mine.txt").touch()
    assert jitrl("scenarios --out .") == 2
    assert "holds other files" in capsys.readouterr().err
