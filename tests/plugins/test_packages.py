"""The manual's commands for real packages. Each score is checked by playing the package itself."""

import re

import gymnasium
import jitrl
import numpy as np
import pytest
from helpers import ROOT, first_evaluation_return, read, run

MANUAL = (ROOT / "docs" / "environments.md").read_text()


def train_as_the_manual_says(package):
    pytest.importorskip(package)
    pattern = rf"python algos/(\w+)\.py (--env-id {package}:.*)"
    name, flags = re.search(pattern, MANUAL.replace("\\\n", "")).groups()
    assert run(name, f"{flags} --run-dir run") == 0
    return read("run/result.json")["eval_returns"], jitrl.load_policy("run")


def test_minigrid(capsys):
    returns, policy = train_as_the_manual_says("minigrid")
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gymnasium.make("MiniGrid-Empty-5x5-v0"))
    assert returns[0] == pytest.approx(first_evaluation_return(env, policy)) and returns[0] > 0.9
    assert run("ppo", "--env-id minigrid:MiniGrid-Empty-5x5-v0") == 2
    assert "observation['mission']" in capsys.readouterr().err


def test_atari_gives_the_game_s_own_score():
    returns, _ = train_as_the_manual_says("ale_py")
    assert (
        all(score % 5 == 0 for score in returns) and np.mean(returns) > 50
    )  # An invader is 5 to 30.


def test_gymnasium_robotics():
    returns, policy = train_as_the_manual_says("gymnasium_robotics")
    expected = first_evaluation_return(
        gymnasium.make(read("run/config.json")["settings"]["env_id"]), policy
    )
    assert returns[0] == pytest.approx(expected, rel=1e-3)
