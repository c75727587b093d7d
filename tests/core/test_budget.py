"""Budgets and the planning of calls, on a clock that the test moves."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import metrics
from jitrl.algos import ppo
from jitrl.plugins.iteration import LONGEST_CALL, plan_call

NO_EPISODE = dict.fromkeys(["return", "length"], np.zeros(1))
TEN_STEPS = ppo.Summary(10, np.zeros(1, bool), NO_EPISODE, {}, 0.0, {"loss": 0.0}, True, None)


class Started:
    """A run whose iterations have 10 steps, and whose time passes only when it is told to."""

    def __init__(self, monkeypatch, start_up=0.0, counters=None, **settings):
        self.now = 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        task = dict(env_id="CartPole-v1", env_backend="envpool", num_envs=1, hidden_sizes=())
        flags = ppo.seams().Flags(run_dir="run", log_every_steps=20, **task | settings)
        self.run = ppo.Run(flags, self.now)
        self.run.counters = counters or ppo.Counters()
        ppo.seams().forget_runs()
        self.run.load_or_init_learner(ppo.make_env(flags, 0))
        self.now += start_up
        self.run.start()

    def iterate(self, count, seconds):
        for _ in range(count):
            self.now += seconds / count
            self.run.count(TEN_STEPS, self.now)
        return self.run.fraction_used()


@pytest.fixture
def started(monkeypatch):
    made = []
    yield lambda *given, **named: made.append(Started(monkeypatch, *given, **named)) or made[-1]
    for each in made:
        each.run.close()


def test_a_step_budget_is_rounded_up_to_whole_iterations(started):
    clock = started(total_timesteps=35)
    assert plan_call(clock.run) == [0]
    clock.iterate(1, 0.01)
    assert plan_call(clock.run) == pytest.approx([10 / 35, 20 / 35, 30 / 35])
    assert (clock.iterate(3, 0.03), clock.run.counters.step) == (1, 40)


def test_a_schedule_begins_at_the_first_step_and_the_budget_at_the_launch(started):
    clock = started(start_up=60, time_budget=100.0)
    assert clock.run.fraction_used() == 0
    assert [clock.iterate(1, 10), clock.iterate(1, 30)] == [0.25, 1]


@pytest.mark.parametrize(("iterations", "fraction"), [(1, 0.5), (90, 0.9)])
def test_of_two_budgets_the_further_spent_counts(started, iterations, fraction):
    clock = started(total_timesteps=1000, time_budget=100.0)
    assert clock.iterate(iterations, 50) == pytest.approx(fraction)


def test_budgets_add_up_over_resumes(started):
    clock = started(5, ppo.Counters(step=70, seconds=40, compile_seconds=3), time_budget=100.0)
    clock.iterate(2, 5)
    assert clock.run.counters == ppo.Counters(step=90, seconds=50, compile_seconds=8)


@pytest.mark.parametrize(("pace", "length"), [(1e-4, LONGEST_CALL), (0.06, 5), (2, 1)])
def test_a_call_is_short_enough_for_a_signal_to_be_heard(started, pace, length):
    clock = started(total_timesteps=10**6)
    clock.iterate(1, pace)
    assert len(plan_call(clock.run)) == length


def test_a_call_ends_where_an_evaluation_is_due(started):
    clock = started(total_timesteps=1000, eval_every_steps=35)
    clock.iterate(1, 0.001)
    assert len(plan_call(clock.run)) == 3 and not clock.run.is_evaluation_due()
    clock.iterate(3, 0.003)
    assert len(plan_call(clock.run)) == 3 and clock.run.is_evaluation_due()


def test_a_call_ends_where_a_save_is_due(started):
    clock = started(total_timesteps=10**6, checkpoint_every_seconds=0.055)
    clock.iterate(1, 0.01)
    assert len(plan_call(clock.run)) == 5 and not clock.run.is_checkpoint_due()
    clock.iterate(5, 0.05)
    assert clock.run.is_checkpoint_due()


def test_an_evaluation_takes_from_the_budget_and_not_from_the_rate(started, monkeypatch):
    def slow_evaluation(*_):
        clock.now += 20
        return [], {}

    monkeypatch.setattr(ppo, "evaluate", slow_evaluation)
    clock = started(time_budget=100.0)
    clock.iterate(1, 0.5)
    clock.run.evaluate(SimpleNamespace(agent=None))
    assert clock.iterate(1, 0.5) == pytest.approx(0.21)
    assert metrics("run")[0]["train/steps_per_second"] == 20
