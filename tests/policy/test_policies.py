"""Training from Python, loading a policy, and evaluating under other conditions."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import helpers
import jitrl
import numpy as np
import pytest
from helpers import (
    ROOT,
    checkpoints,
    contents,
    edited,
    first_evaluation_return,
    kwargs,
    read,
    summary,
    train,
)
from jitrl.algos import ppo
from tiny_envs import Counter

SMALL = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=(8,))


def test_importing_jitrl_loads_no_library():
    program = "import jitrl, sys; assert not {'jax', 'numpy', 'gymnasium'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_two_runs_in_a_row_on_an_environment_of_this_process_and_the_policy_plays_it():
    gymnasium.register(
        "Here-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=20
    )
    flags = SMALL | dict(env_id="Here-v0", total_timesteps="1k", seed=np.int64(1), anneal_lr=False)
    first, second = jitrl.train("ppo", **flags), jitrl.train(Path(ppo.__file__), **flags)
    assert first.folder != second.folder
    assert first.result["eval_returns"] == second.result["eval_returns"]
    assert first.metrics[-1]["step"] == first.result["env_steps"] == 1008
    env = gymnasium.make("Here-v0")
    del gymnasium.registry["Here-v0"]  # The policy needs no simulator.
    policy = jitrl.load_policy(first.folder)
    assert first_evaluation_return(env, policy) == pytest.approx(
        first.result["eval_returns"][0], rel=1e-4
    )
    batch = np.random.default_rng(0).normal(size=(2, 3, 3))
    np.testing.assert_allclose(policy(batch)[1, 2], policy(batch[1, 2].tolist()), rtol=1e-5)
    for wrong, words in [(np.zeros(4), r"shape \(3,\)"), ([0, np.nan, 0], "not finite")]:
        with pytest.raises(jitrl.UsageError, match=words):
            policy(wrong)


def test_an_interrupt_saves_the_run_and_it_goes_on(monkeypatch):
    def interrupt_at_step_20(env, action):
        if env.lifetime == 20 and not Path("sent").exists():
            Path("sent").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return step(env, action)

    step, handler = Counter.step, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Counter, "step", interrupt_at_step_20)
    with pytest.raises(KeyboardInterrupt, match="resume="):
        jitrl.train(
            "ppo", env_id="tiny_envs:Counter-v0", total_timesteps=96, run_dir="run", **SMALL
        )
    assert checkpoints("run") and signal.getsignal(signal.SIGINT) == handler
    with pytest.warns(UserWarning, match="unfinished"):
        jitrl.load_policy("run")
    assert helpers.jitrl("export run") == helpers.jitrl("evaluate run") == 2
    assert jitrl.train("ppo", resume="run").result["env_steps"] == 96


@pytest.mark.parametrize(
    ("name", "flags", "error", "words"),
    [
        ("td3", {}, jitrl.UsageError, "neither a file"),
        ("ppo", dict(gama=1), jitrl.UsageError, "--gamma"),
        ("ppo", dict(gamma=2), jitrl.UsageError, "from 0 to 1"),
        ("sac", dict(env_id="CartPole-v1"), jitrl.UsageError, "^SAC squashes"),
        ("ppo", dict(env_id="odd_envs:Quitting-v0", **SMALL), jitrl.RunError, "no fuel"),
    ],
)
def test_a_mistake_raises_the_command_s_sentence(name, flags, error, words):
    with pytest.raises(error, match=words):
        jitrl.train(name, **flags)


def test_a_policy_needs_only_the_actor_s_keys_and_takes_a_risk_level():
    flags = "--env-id odd_envs:Secret-v0 --actor-keys shown --risk-measure wang --risk-range -1 1"
    folder = train("dppo", f"{flags} --total-timesteps 64")
    bold, cautious = (jitrl.load_policy(folder, risk_level=level) for level in (-1, 1))
    seen = {"shown": [1.0]}
    assert bold(seen) == bold(seen | {"hidden": [9, 9]}) != cautious(seen)
    with pytest.raises(jitrl.UsageError, match=r"from -1\.0 to 1\.0"):
        jitrl.load_policy(folder, risk_level=2)


def test_a_folder_s_script_runs_only_when_it_is_named():
    mine = edited("ppo", ("return policy.mode()", "return -policy.mode()"))
    folder = train(mine, "--env-id Pendulum-v1 --total-timesteps 64")
    with (folder / "script.py").open("a") as file:
        file.write("Path('ran').touch()\n")
    with pytest.raises(jitrl.UsageError, match=r"acts differently.*script="):
        jitrl.load_policy(folder)
    assert helpers.jitrl("evaluate run") == 2 and not Path("ran").exists()
    assert jitrl.load_policy(folder, script=folder / "script.py")(np.ones(3)).shape == (1,)
    assert Path("ran").exists()


def test_a_damaged_last_checkpoint_is_not_replaced_by_an_older_one():
    folder = train("ppo", "--env-id Pendulum-v1 --total-timesteps 64 --checkpoint-every-seconds 0")
    checkpoints(folder)[-1].write_bytes(b"half")
    with pytest.raises(jitrl.UsageError, match="damaged"):
        jitrl.load_policy(folder)


def test_a_released_run_loads_with_the_spaces_of_its_simulator():
    with zipfile.ZipFile(ROOT / "tests" / "released" / "77a3e57.zip") as archive:
        archive.extractall()
    policy = jitrl.load_policy("dict")
    assert policy(policy.observation_space.sample()) in policy.action_space


def test_conditions_get_rows_and_a_plot_and_training_s_files_stay_as_they_were(capfd):
    task = "--env-id tiny_envs:Counter-v0 --total-timesteps 16 "
    task += kwargs("--eval-env-kwargs", length=4)
    for seed in (1, 2):
        train("ppo", f"{task} --seed {seed}", f"grid/ppo{seed}")
    train("dppo", f"{task} --risk-measure cvar --risk-range 0.1 1", "grid/dppo")
    before = contents("grid")
    lengths = """--env-kwargs '{"length": 2}' '{"length": 7}'"""
    assert helpers.jitrl(f"evaluate grid {lengths} --risk-level 0.2 1") == 0
    assert helpers.jitrl("evaluate grid/ppo1 --env-wrappers odd_envs:Doubled") == 0
    assert before.items() <= contents("grid").items()
    rows = {row["algorithm"]: row for row in summary()}
    assert {name: (row["finished"], row["final_return_iqm"]) for name, row in rows.items()} == {
        "dppo": ("1", "4.0"),
        "ppo": ("2", "4.0"),
        **{
            f"dppo [length={n} risk_level={x}]": ("1", f"{n}.0") for n in (2, 7) for x in (0.2, 1.0)
        },
        **{f"ppo [length={n}]": ("2", f"{n}.0") for n in (2, 7)},
        "ppo [env_wrappers=odd_envs:Doubled]": ("1", "8.0"),
    }
    row = rows["ppo [length=7]"]
    assert (row["eval/return_worst_tenth"], row["eval/success_rate"]) == ("7.0", "1.0")
    assert len(list(Path("report").glob("sweep-*.png"))) == 2 * 3  # changes, and measures
    assert helpers.jitrl("evaluate grid/ppo1 --risk-level 0.5") == 2
    assert "--risk-range" in capfd.readouterr().err

    assert helpers.run("ppo", "--resume grid/ppo1 --total-timesteps 32") == 0
    assert not [row for row in summary("grid/ppo1") if row.get("condition")]
    assert "has trained further" in capfd.readouterr().err


def test_every_policy_plays_the_same_episodes():
    shutil.copytree(train("ppo", "--env-id Pendulum-v1 --total-timesteps 0", "grid/a"), "grid/b")
    config = Path("grid/b/config.json")
    config.write_text(config.read_text().replace('"seed": 1', '"seed": 2'))
    assert helpers.jitrl("evaluate grid --eval-episodes 3") == 0
    first, second = (read(path)["eval_returns"] for path in Path("grid").glob("*/evaluations/*"))
    assert first == second and len(set(first)) == 3
