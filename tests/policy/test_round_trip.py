"""A policy that leaves its run acts as it did in it, whatever its spaces."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import helpers
import jitrl
import numpy as np
import pytest
from helpers import first_evaluation_return, kwargs, last_json, read, run, train
from jitrl.plugins.stored_spaces import describe_space, read_space
from random_spaces import AnySpaces


@pytest.mark.parametrize("seed", range(4))
def test_every_way_out_of_a_run_gives_the_run_s_own_return(seed, capsys):
    task = f"--env-id random_spaces:AnySpaces-v0 {kwargs(choice=seed)} --eval-episodes 1"
    folder = train("ppo", f"{task} --total-timesteps 64 --learning-rate 0.05")
    expected = pytest.approx(read(folder / "result.json")["eval_returns"][0], rel=1e-4, abs=1e-4)

    assert run("ppo", "--watch run") == 0
    assert last_json(capsys)["eval_return_mean"] == expected
    assert run("ppo", "--init-from run --total-timesteps 0 --eval-episodes 1 --run-dir warm") == 0
    assert read("warm/result.json")["eval_return_mean"] == expected
    policy = jitrl.load_policy(folder)
    assert first_evaluation_return(AnySpaces(seed), policy) == expected
    if seed < 2:
        assert helpers.jitrl("evaluate run --seed 1") == 0
        assert read(next(folder.glob("evaluations/*")))["eval_returns"][0] == expected

    pickled = pickle.dumps(policy)
    shutil.rmtree(folder)
    for twin in (pickle.loads(pickled), copy.deepcopy(policy)):
        assert first_evaluation_return(AnySpaces(seed), twin) == expected


@pytest.mark.parametrize("seed", range(4))
def test_so_does_onnx(seed):
    onnxruntime = pytest.importorskip("onnxruntime")
    exporting = pytest.importorskip("jitrl.policy.export")
    task = f"--env-id random_spaces:AnySpaces-v0 {kwargs(choice=seed)} --eval-episodes 1"
    train("ppo", f"{task} --total-timesteps 64 --learning-rate 0.05")
    assert exporting.export("run", "policy.onnx", {}) == 0
    session = onnxruntime.InferenceSession("policy.onnx")

    def policy(observation):
        feed = {}
        for each in session.get_inputs():
            value = observation
            for key in each.name.split("/")[not isinstance(observation, dict) :]:
                value = value[int(key) if key.isdigit() else key]
            feed[each.name] = np.asarray(value)[None]
        return session.run(None, feed)[0][0]

    expected = read("run/result.json")["eval_returns"][0]
    assert first_evaluation_return(AnySpaces(seed), policy) == pytest.approx(expected, 1e-4, 1e-4)


def test_keys_that_an_earlier_release_stored_as_text_are_not_guessed_at():
    stored = json.loads(json.dumps(AnySpaces(0).observation_space, default=describe_space))
    del stored["keys"]
    with pytest.raises(ValueError, match="numbers or text"):
        read_space(stored)


def test_no_run_s_score_depends_on_its_neighbours():
    task = f"--env-id tiny_envs:Counter-v0 {kwargs(length=9)} --total-timesteps 0"
    train("ppo", f"{task} --eval-max-episode-steps 5 --eval-episodes 3", "'my runs/cut'")
    train("ppo", task, "'my runs/whole'")
    assert helpers.jitrl("evaluate 'my runs'") == 0
    paths = sorted(Path("my runs").glob("*/evaluations/*"))
    assert [read(path)["eval_returns"] for path in paths] == [[5, 5, 5], [9, 9]]
    helpers.summary("'my runs'")
    assert "3 of 3 episodes cut short" in Path("report/summary.md").read_text()
