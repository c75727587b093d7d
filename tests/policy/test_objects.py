"""`jitrl.train` on Python objects, and with a callback."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import jitrl
import numpy as np
import pytest
from helpers import ROOT, checkpoints, read, run
from jitrl.plugins.identity import hash_object
from tiny_envs import Counter, JaxCounter

TINY = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=[8])
TINY |= dict(eval_episodes=2, log_every_steps=16, total_timesteps=32, run_dir="run")


@pytest.mark.parametrize(
    ("env", "name", "score"),
    [
        (Counter, "tiny_envs:Counter", 3),
        (lambda: Counter(length=5), "from-python:lambda", 5),
        (gymnasium.wrappers.TimeLimit(Counter(length=9), 4), "from-python:Counter", 4),
        (JaxCounter, "tiny_envs:JaxCounter", 3),
        (JaxCounter(length=6), "from-python:JaxCounter", 6),
    ],
)
def test_a_class_a_function_or_an_instance(env, name, score):
    trained = jitrl.train("ppo", env=env, **TINY)
    assert trained.result["eval_returns"] == [score, score]
    assert read("run/config.json")["settings"]["env_id"] == name
    assert jitrl.load_policy("run")([0.0]).shape == (1,)


def test_what_cannot_be_stored_is_named_and_asked_for_again(capsys):
    def make_env(length):
        return Counter(length)

    def doubled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=4)
    given = dict(env=make_env, env_wrappers=[limit, doubled])
    jitrl.train("ppo", **given, env_kwargs={"length": 9}, capture_video=True, **TINY)
    assert read("run/config.json")["settings"]["env_wrappers"] == [
        "gymnasium.wrappers.common:TimeLimit(max_episode_steps=4)",
        "from-python:doubled",
    ]
    assert list(Path("run/videos").iterdir())
    assert run("ppo", "--resume run") == 2
    assert "make_env was given from Python" in capsys.readouterr().err
    with pytest.raises(jitrl.UsageError, match="doubled was given from Python"):
        jitrl.train("ppo", resume="run", env=make_env)
    again = jitrl.train("ppo", resume="run", total_timesteps=48, **given)
    assert (again.result["env_steps"], again.result["eval_return_mean"]) == (48, 8)
    assert "earlier_env_sources" not in read("run/config.json")


def test_two_functions_of_one_name_are_told_apart_by_their_code_and_their_variables():
    def with_length(length):
        return lambda: Counter(length)

    makers = [with_length(3), with_length(3), with_length(4), lambda: Counter(5)]
    assert len(set(map(hash_object, makers))) == 3


class Rebuilt(Counter, gymnasium.utils.EzPickle):
    def __init__(self):
        Counter.__init__(self)
        gymnasium.utils.EzPickle.__init__(self)


def test_what_would_train_on_another_task_is_refused():
    edited, shared = Rebuilt(), Counter()
    edited.length = 8
    for env, words in [
        (edited, "another length"),
        (lambda: shared, "a new environment at each call"),
        (gymnasium.vector.SyncVectorEnv([Counter]), "is a vector"),
        (lambda: 3, "int is none"),
    ]:
        with pytest.raises(jitrl.UsageError, match=words):
            jitrl.train("ppo", env=env, **TINY)
    assert not Path("run").exists()


def test_a_callback_gets_each_row_and_can_end_the_run():
    rows = []

    def callback(row):
        rows.append(row)
        return row["step"] < 48

    flags = TINY | dict(total_timesteps=10**6, eval_every_steps=32)
    trained = jitrl.train("ppo", env=JaxCounter, callback=callback, **flags)
    assert [(row["step"], "eval/return" in row) for row in rows] == [(16, 0), (32, 1), (48, 0)]
    assert trained.result["ended_by_callback"] and trained.result["eval_return_mean"] == 3
    assert checkpoints("run")[-1].stem.endswith("048")


def test_a_callback_s_exception_comes_through_and_the_run_is_saved():
    with pytest.raises(KeyError, match="no such metric"):
        jitrl.train("ppo", env=JaxCounter, callback=lambda row: row["no such metric"], **TINY)
    assert checkpoints("run")[-1].stem.endswith("016")


def test_sampled_actions_have_the_policy_s_own_spread_and_repeat_with_a_seed():
    jitrl.train("ppo", env=JaxCounter, **TINY | dict(initial_log_std=-2, total_timesteps=0))
    policy, seen = jitrl.load_policy("run"), np.zeros((4000, 1))
    policy.seed(0)
    actions = policy(seen, sample=True)
    assert np.std(actions - policy(seen)) == pytest.approx(np.exp(-2), rel=0.05)
    assert (policy(seen, sample=True) != actions).all()
    policy.seed(0)
    assert (policy(seen, sample=True) == actions).all()


def test_the_manual_s_recipe_fits_a_policy_to_demonstrations():
    manual = (ROOT / "docs/policies.md").read_text().partition("## From demonstrations")[2]
    recipe = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    seen = np.random.default_rng(0).normal(0, [1, 1, 0.1, 1], (2000, 4))
    np.savez("demonstrations.npz", observations=seen, actions=1 * (5 * seen[:, 2] + seen[:, 3] > 0))
    exec(recipe, {})
    flags = "--init-from runs/cloned --total-timesteps 2048 --eval-episodes 3 --run-dir run"
    assert run("ppo", flags) == 0
    assert read("run/result.json")["eval_return_mean"] > 200  # From nothing, it is below 100.


def test_an_object_is_the_same_in_another_process_until_its_source_is_edited():
    def hashed(pay):
        Path("base.py").write_text(f"class Base:\n    pay = {pay}\n")
        return subprocess.check_output([sys.executable, "-B", "main.py"])

    Path("main.py").write_text(
        "from base import Base\n"
        "from jitrl.plugins.identity import hash_object\n"
        "class Task(Base): ...\n"
        "print(hash_object(lambda: Task()))\n"
    )
    assert hashed(1) == hashed(1) != hashed(100)


def test_a_callback_may_return_jax_s_false():
    flags = TINY | dict(total_timesteps=10**6)
    trained = jitrl.train("ppo", env=JaxCounter, callback=lambda _: jnp.array(False), **flags)
    assert trained.result["env_steps"] == 16
