"""Many seeds as one program, and the loop that sends several iterations in one call."""

import contextlib
import shlex
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    SMALL,
    arrays,
    checkpoints,
    edited,
    is_gone,
    jitrl,
    kwargs,
    last_json,
    metrics,
    read,
    run,
    started,
    summary,
    train,
    wait_until,
)
from jitrl.plugins.gymnasium_envs import GymnasiumSource
from jitrl.plugins.supervision import Supervisor
from odd_envs import Tidy

pytestmark = pytest.mark.slow

TASK = "odd_envs:Unlucky --env-backend jax"
GRID = "run --seeds-per-process 8 --out grid --algorithms"


def folders(name):
    return sorted(Path("grid").glob(f"*/{name}/seed_?"))


def test_a_call_of_many_iterations_equals_as_many_calls_of_one(monkeypatch):
    counts, after = [], Supervisor.after_call
    monkeypatch.setattr(Supervisor, "after_call", lambda *a: counts.append(len(a[2])) or after(*a))
    flags = f"--env-id {TASK} --total-timesteps 2000 --eval-every-steps 1000"
    together = train("ppo", flags, "together")
    assert max(counts) > 1
    single = train("ppo", f"{flags} --checkpoint-every-seconds 0", "single")
    assert counts[-125:] == [1] * 125
    np.testing.assert_equal(*(arrays(checkpoints(each)[-1]) for each in (together, single)))
    for first, second in zip(metrics(together), metrics(single), strict=True):
        timeless = dict.fromkeys(["time", "train/steps_per_second", "train/eval_seconds"])
        assert first | timeless == second | timeless


def test_the_training_return_is_the_mean_of_the_last_hundred_episodes():
    flags = "--env-id odd_envs:Unseeded-v0 --total-timesteps 800"

    paid, step = [], Tidy.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GymnasiumSource, "check_independence", lambda _: None)  # It steps spares.
        patch.setattr(Tidy, "step", lambda env, a: paid.append(r := step(env, a)) or r)
        rows = metrics(train("ppo", f"{flags} --eval-episodes 0"))
    rewards = np.reshape([result[1] for result in paid[2:]], (-1, 2))  # after the trial step
    returns = rewards[: len(rewards) // 5 * 5].reshape(-1, 5, 2).sum(axis=1).ravel()
    assert rows[-1]["train/episode_return"] == pytest.approx(returns[-100:].mean(), rel=1e-5)
    assert [row["train/window"] for row in (rows[0], rows[-1])] == [2, 100]


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_each_seed_of_an_edited_copy_ends_as_it_would_alone_and_is_an_ordinary_run(name, capsys):
    mine = edited(name, ("gamma: Fraction = 0.99", "gamma: Fraction = 0.5"))
    flags = f"{TASK} {SMALL[name]} --total-timesteps 320 --eval-every-steps 160"
    assert jitrl(f"{GRID} mine.py --env-ids {flags} --seeds 1 2 3") == 0
    last = folders("mine")[-1]
    alone = arrays(checkpoints(train(mine, f"--env-id {flags} --seed 3", "alone"))[-1])
    for key, array in arrays(checkpoints(last)[-1]).items():
        np.testing.assert_allclose(array, alone[key], rtol=2e-3, atol=2e-5, err_msg=key)
    assert [row["step"] for row in metrics(last) if "eval/return" in row] == [160, 320]
    assert (
        len({read(folder / "result.json")["eval_return_mean"] for folder in folders("mine")}) == 3
    )

    assert run(mine, f"--watch {last}") == 0
    assert last_json(capsys)["eval_returns"] == read(last / "result.json")["eval_returns"]
    assert [(row["finished"], row["seeds_in_process"]) for row in summary()] == [("3", "3")]
    assert "3 sharing their time" in Path("report/summary.md").read_text()
    assert run(mine, f"--resume {last} --total-timesteps 336") == 0
    assert "warning" not in capsys.readouterr().err


def test_a_seed_that_fails_does_not_harm_the_others():
    flags = f"{TASK} {SMALL['ppo']} --total-timesteps 320 {kwargs(odds=0.3)} --eval-episodes 0"
    assert jitrl(f"{GRID} ppo --env-ids {flags} --seeds 1 2 3 4 5 6") == 1
    results = [read(folder / "result.json") for folder in folders("ppo")]
    assert {(each["status"], each["env_steps"]) for each in results} == {
        ("finished", 320),
        ("failed", 0),
    }
    assert "non-finite reward" in folders("ppo")[0].with_suffix(".log").read_text()


def test_a_killed_grid_resumes_from_each_seed_s_own_step():
    flags = f"{TASK} {SMALL['ppo']} --total-timesteps 4000 --checkpoint-every-seconds 0"
    command = f"{GRID} ppo --env-ids {flags} --seeds 1 2"
    with started("-m", "jitrl", *shlex.split(command)) as driver:
        wait_until(lambda: len(folders("ppo")) == 2 and checkpoints(folders("ppo")[1])[1:], driver)
        processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # A run dies with its guard.
                process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, processes)))
    checkpoints(folders("ppo")[1])[-1].unlink()
    assert jitrl(command) == 0
    for folder in folders("ppo"):
        assert [row["step"] for row in metrics(folder)] == list(range(16, 4001, 16))


def test_a_source_outside_compiled_code_is_refused(capsys):
    assert (
        jitrl("run --algorithms ppo --env-ids CartPole-v1 --seeds 1 2 --seeds-per-process 2") == 2
    )
    assert "needs a JAX environment" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_copy_with_an_edited_loop_is_refused_since_seeds_have_their_own(capsys):
    edited("ppo", ("np.float32(progress))", "np.float32(progress**2))"))
    assert jitrl(f"{GRID} mine.py --env-ids {TASK} --seeds 1 2") == 2
    assert "an edit to train" in capsys.readouterr().err
