"""SAC's --restarts: several short trials, of which the best goes on."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from helpers import SMALL, arrays, checkpoints, run, train
from jitrl.algos import sac

TASK = "--env-id tiny_envs:Aim --env-backend jax"
# A warm-up is 2 iterations of 16 steps. With the 4 of a trial, restarts are 80 steps apart.
RESTARTS = "--restarts 2 --trial-steps 64"


class Driver:
    """Calls advance_trials on a warm learner, with episodes of chosen returns."""

    def __init__(self, flags=RESTARTS):
        self.flags = sac.seams().resolve_flags(f"{SMALL['sac']} {TASK} {flags}".split())
        self.env = sac.make_env(self.flags, 0)
        self.learner = sac.compile_init(self.flags, self.env)(0)
        self.advance = jax.jit(partial(sac.advance_trials, self.flags, self.env))

    def iterate(self, episode_return, progress=0.0, has_ended=True):
        replay = self.learner.replay._replace(position=np.int32(99), filled=np.int32(99))
        learner = self.learner._replace(replay=replay)
        ones = np.ones((8, 2), bool)
        report = {"return": np.full((8, 2), episode_return, "f")}
        steps = sac.TimeStep(None, None, None, None, ones, ones & has_ended, report)
        self.learner = self.advance(learner, steps, progress)

    def trial(self, score, progress=0.0, has_ended=True):
        """Return the weights that were tried. Its early episodes would reverse the ranking."""
        tried = self.weights()
        for _ in range(3):
            self.iterate(-100 * score, progress, has_ended)
        assert self.weights() == tried
        self.iterate(score, progress, has_ended)
        return tried

    def weights(self):
        agent = self.learner.agent
        leaves = jax.tree.leaves((agent.actor, agent.critics, agent.target_critics))
        return b"".join(np.asarray(leaf).tobytes() for leaf in leaves)


@pytest.mark.parametrize("scores", [(3, 1, 2), (-5, -1, -2), (1, 2, 3)])
def test_the_agent_with_the_best_late_episodes_goes_on(scores):
    driver = Driver()
    tried = [driver.trial(score) for score in scores]
    assert len(set(tried)) == 3
    assert driver.weights() == tried[np.argmax(scores)]
    keeps_its_buffer = np.argmax(scores) == 2
    assert driver.learner.replay.filled == (99 if keeps_its_buffer else 0)

    driver.trial(-1000)
    assert driver.weights() == tried[np.argmax(scores)]
    assert driver.learner.replay.filled == 99


def test_a_new_trial_starts_with_an_empty_buffer():
    driver = Driver()
    driver.trial(1)
    assert (driver.learner.replay.position, driver.learner.replay.filled) == (0, 0)


def test_no_trial_starts_late_in_the_budget():
    driver = Driver()
    first = driver.trial(2, progress=0.2)
    driver.trial(1, progress=0.4)
    assert driver.weights() == first


def test_a_trial_in_which_no_episode_ends_does_not_beat_one_with_a_score():
    driver = Driver("--restarts 1 --trial-steps 64")
    first = driver.trial(-7)
    driver.trial(5, has_ended=False)
    assert driver.weights() == first


@pytest.mark.parametrize("task", [TASK, f"{TASK} --devices 2", "--env-id Pendulum-v1 --overlap"])
def test_a_run_takes_all_its_trials_and_says_so(task, capsys):
    folder = train("sac", f"{task} {RESTARTS} --total-timesteps 640")
    stored = arrays(checkpoints(folder)[-1])
    assert stored["trials/left"] == 0
    assert stored["trials/steps"] >= 640 - 3 * 80 - 32
    assert stored["trials/steps"] <= 640 - 3 * 80
    assert "up to 3 trials of 64 steps" in capsys.readouterr().out


def test_a_resumed_run_does_not_repeat_its_trials():
    folder = train("sac", f"{TASK} {RESTARTS} --total-timesteps 640")
    before = arrays(checkpoints(folder)[-1])
    assert run("sac", f"--resume {folder} --total-timesteps 3200") == 0
    after = arrays(max(checkpoints(folder), key=sac.step_of))
    assert after["trials/steps"] - before["trials/steps"] == 3200 - 640
    assert after["trials/best_score"] == before["trials/best_score"]


def test_a_budget_that_is_too_short_for_a_restart_trains_as_without_one():
    plain = train("sac", f"{TASK} --total-timesteps 160", "plain")
    offered = train("sac", f"{TASK} {RESTARTS} --total-timesteps 160", "offered")
    expected = arrays(checkpoints(plain)[-1])
    found = arrays(checkpoints(offered)[-1])
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-6)


def test_a_trained_agent_is_not_restarted():
    train("sac", f"{TASK} --total-timesteps 64", "parent")
    flags = f"{TASK} --init-from parent --total-timesteps 640"
    plain = arrays(checkpoints(train("sac", flags, "plain"))[-1])
    offered = arrays(checkpoints(train("sac", f"{flags} {RESTARTS}", "offered"))[-1])
    for name, value in plain.items():
        np.testing.assert_allclose(offered[name], value, atol=1e-5)


@pytest.mark.parametrize(("env_id", "restarts"), [("Ant-v4", 3), ("Hopper-v4", 0)])
def test_only_an_ant_restarts_by_default(env_id, restarts, capsys):
    assert run("sac", f"--env-id {env_id} --print-config") == 0
    assert json.loads(capsys.readouterr().out)["restarts"] == restarts
