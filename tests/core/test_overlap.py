"""A rollout that overlaps with an update gives the numbers that taking turns would."""

import threading

import jax
import numpy as np
import pytest
from helpers import ALGORITHMS, SMALL, arrays, checkpoints, edited, metrics, run, train
from jitrl.algos import ppo
from tiny_envs import Counter

NAMES = ["ppo", "dppo", "sac"]
WHOLE = (
    "    return learner, state, rollout.steps, metrics\n",
    "    return *[learner], state, rollout.steps, metrics\n",
)
PENDULUM = "--env-id Pendulum-v1 --overlap --total-timesteps 128 --eval-episodes 0"


def last(folder):
    return arrays(checkpoints(folder)[-1])


def assert_close(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_the_whole_iterate_and_repeats_exactly(name):
    """An edited `iterate` is compiled as one program, in which the halves take turns."""
    flags = f"{PENDULUM} --init-from start"  # SAC then acts by its policy from the first step.
    train(name, PENDULUM, "start")
    overlapped = last(train(name, flags))
    assert_close(overlapped, last(train(edited(name, WHOLE), flags, "whole")))
    np.testing.assert_equal(
        overlapped, last(train(name, f"{flags} --checkpoint-every-seconds 0", "again"))
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_halves_do_run_at_once_and_on_a_learner_s_other_device(name):
    """The second of two CPU devices stands in for a GPU."""
    algorithm = ALGORITHMS[name]
    with jax.default_device(jax.devices()[1]):
        flags = algorithm.seams().resolve_flags(f"{SMALL[name]} {PENDULUM}".split())
        env = algorithm.make_env(flags, 0)
        learner, state = algorithm.compile_init(flags, env)(0), env.reset()
        iteration = algorithm.compile_iteration(flags, env, learner, state)
        both = threading.Barrier(2, timeout=60)
        learner, state, _ = iteration(learner, state, np.float32(0))

        def meeting(half):
            return lambda *inputs: (both.wait(), half(*inputs))[1]

        iteration.learn = meeting(iteration.learn)
        iteration.compiled_collect = meeting(iteration.compiled_collect)
        learner, *_ = iteration(learner, state, np.float32(0))
    assert jax.tree.leaves(learner.agent)[0].devices() == {jax.devices()[1]}


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_resumed_run_ends_where_an_unbroken_one_does_and_no_step_is_wasted(name, monkeypatch):
    steps = []
    step = Counter.step
    monkeypatch.setattr(Counter, "step", lambda *inputs: steps.append(1) or step(*inputs))
    flags = "--env-id tiny_envs:Counter-v0 --overlap --no-anneal-lr --eval-episodes 0"
    unbroken = last(train(name, f"{flags} --total-timesteps 128", "unbroken"))
    steps.clear()
    train(name, f"{flags} --total-timesteps 64")
    steps.clear()
    assert run(name, "--resume run --total-timesteps 128") == 0
    assert len(steps) == 64 * 3 / 4  # Each fourth step is a reset.
    assert_close(unbroken, last("run"))


def test_a_copy_whose_halves_change_one_field_loses_neither_change():
    counted = "discounted_return=learner.discounted_return + 1, key=key), next_state"
    mine = edited("ppo", ("key=key), next_state", counted))
    whole = edited("ppo", ("key=key), next_state", counted), WHOLE, path="whole.py")
    assert_close(last(train(mine, PENDULUM)), last(train(whole, PENDULUM, "whole")))


def test_an_action_is_weighed_by_how_much_likelier_it_has_become():
    flags = ppo.Flags(env_id="Pendulum-v1", hidden_sizes=(), initial_log_std=0.0)
    env = ppo.make_source(flags, 0)
    earlier = ppo.init_agent(flags, env, jax.random.PRNGKey(0))
    actions = np.float32([[0], [1], [3]])
    now = ppo.Gaussian(np.ones((3, 1)), np.zeros(1)).log_probability(actions)
    batch = ppo.Batch(np.zeros((3, 3), "float32"), None, actions, now, None, None, None)
    weights = ppo.weigh_by_importance(flags, env, earlier, batch).importance
    np.testing.assert_allclose(weights, [np.exp(-0.5), np.exp(0.5), 2], rtol=1e-5)


def test_an_environment_s_fault_stops_the_run_and_what_was_learned_is_saved(monkeypatch, capsys):
    step = Counter.step
    monkeypatch.setattr(
        Counter, "step", lambda env, a: step(env, a) if env.lifetime < 30 else 1 / 0
    )
    flags = f"{SMALL['ppo']} --env-id tiny_envs:Counter-v0 --overlap --run-dir run"
    assert run("ppo", flags) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert ppo.step_of(checkpoints("run")[-1]) == metrics("run")[-1]["step"] > 0
