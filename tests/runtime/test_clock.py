"""Budgets and the planning of calls, on a clock that the test moves."""

import pytest
from jitrl.runtime.clock import LONGEST_CALL, Clock, Progress
from jitrl.runtime.flags import Flags


class Time:
    now = 1000.0

    def __call__(self):
        return self.now


def begun(start_up=0.0, progress=None, **flags):
    """A clock whose iterations have 10 steps, and its time."""
    time = Time()
    clock = Clock(Flags(**flags), progress or Progress(), time.now, time)
    time.now += start_up
    clock.begin(stride=10, compile_seconds=start_up)
    return clock, time


def run_call(clock, time, iterations, seconds):
    time.now += seconds
    clock.time_call(iterations)
    for _ in range(iterations):
        clock.tick()


def test_a_step_budget_is_rounded_up_to_whole_iterations():
    clock, time = begun(total_timesteps=25)
    assert clock.plan(0, False) == pytest.approx([0, 0.4, 0.8])
    assert clock.plan(2, False) == pytest.approx([0.8])
    run_call(clock, time, 3, 0.03)
    assert (clock.plan(0, False), clock.spent(), clock.progress.step) == ([], 1, 30)


def test_a_schedule_begins_at_the_first_step_and_the_budget_at_the_launch():
    clock, time = begun(start_up=60, time_budget=100.0)
    assert (clock.plan(0, True), clock.spent()) == ([0], 0.6)
    run_call(clock, time, 1, 10)
    assert clock.plan(0, False) == pytest.approx([0.25])
    assert clock.seconds_left() == pytest.approx(30)
    time.now += 30
    assert clock.plan(0, False) == []


@pytest.mark.parametrize(("iterations", "share"), [(1, 0.5), (90, 0.9)])
def test_of_two_budgets_the_further_spent_counts(iterations, share):
    clock, time = begun(total_timesteps=1000, time_budget=100.0)
    run_call(clock, time, iterations, 50)
    assert clock.spent() == pytest.approx(share)


def test_budgets_add_up_over_resumes():
    clock, time = begun(5, Progress(step=70, seconds=40, compile_seconds=3), time_budget=100.0)
    run_call(clock, time, 2, 5)
    assert (clock.progress.step, clock.progress.seconds) == (90, 50)
    assert (clock.spent(), clock.progress.compile_seconds) == (0.5, 8)


@pytest.mark.parametrize(("pace", "length"), [(1e-4, LONGEST_CALL), (0.06, 5), (2, 1)])
def test_a_call_is_short_enough_for_a_signal_to_be_heard(pace, length):
    clock, time = begun(total_timesteps=10**6)
    run_call(clock, time, 1, pace)
    assert len(clock.plan(0, False)) == length
    assert bool(clock.plan(length, False)) == (pace < 0.6)


def test_a_call_ends_where_an_evaluation_is_due_and_none_is_sent_past_it():
    clock, time = begun(total_timesteps=1000, eval_every_steps=35)
    assert (len(clock.plan(0, False)), clock.plan(4, False)) == (4, [])
    run_call(clock, time, 4, 0.004)
    assert clock.has_just_passed(35) and len(clock.plan(0, False)) == 3


def test_a_call_ends_where_a_save_is_due():
    clock, time = begun(total_timesteps=10**6, checkpoint_every_seconds=0.055)
    run_call(clock, time, 1, 0.01)
    assert len(clock.plan(0, False)) == 5 and not clock.is_save_due()
    run_call(clock, time, 5, 0.05)
    assert clock.is_save_due()
    clock.note_save()
    assert not clock.is_save_due()


def test_an_evaluation_takes_from_the_budget_and_not_from_the_pace():
    clock, time = begun(time_budget=100.0)
    time.now += 20
    clock.leave_out(20)
    run_call(clock, time, 2, 1)
    assert (clock.pace, clock.progress.seconds) == (0.5, 21)
