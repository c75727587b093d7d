"""Signals, crashes, full disks and broken environments."""

import errno
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    SMALL,
    arrays,
    checkpoints,
    is_gone,
    kwargs,
    metrics,
    read,
    run,
    started,
    wait_until,
)
from jitrl.algos import ppo, sac
from tiny_envs import Counter

pytestmark = pytest.mark.slow

COUNTER = "--env-id tiny_envs:Counter-v0 --run-dir run"


def assert_resumes(name):
    saved = int(checkpoints("run")[-1].stem[5:])
    assert run(name, f"--resume run --total-timesteps {saved + 32}") == 0
    assert [row["step"] for row in metrics("run")] == list(range(16, saved + 33, 16))


def test_ctrl_c_saves_and_leaves_no_worker():
    flags = shlex.split(f"{SMALL['ppo']} {COUNTER} --async-envs --num-envs 1 --num-steps 16")
    log = Path("run/metrics.jsonl")
    with started(ppo.__file__, *flags, "--eval-num-envs", 1) as process:
        wait_until(lambda: log.exists() and log.stat().st_size, process)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 130 and "Traceback" not in output
    result = read("run/result.json")
    assert result["status"] == "interrupted"
    assert result["env_steps"] == int(checkpoints("run")[-1].stem[5:]) > 0
    assert workers
    wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 129), (signal.SIGKILL, -9)])
def test_a_killed_run_resumes(number, status):
    flags = f"{SMALL['sac']} --env-id Pendulum-v1 --run-dir run --checkpoint-every-seconds 0"
    with started(sac.__file__, *shlex.split(flags)) as process:
        wait_until(lambda: len(checkpoints("run")) >= 3, process)
        process.send_signal(number)
        assert process.wait() == status
    assert_resumes("sac")


JAX_RUN = f"{SMALL['ppo']} --env-id tiny_envs:JaxCounter --env-backend jax --run-dir run"


@pytest.mark.parametrize(("number", "status"), [(None, 141), (signal.SIGTERM, 143)])
def test_a_run_whose_reader_has_gone_is_saved(number, status):
    """As with `| head -1`, or with a signal that ends `tee` too."""
    with started(ppo.__file__, *shlex.split(JAX_RUN)) as process:
        assert "Writing to run" in process.stdout.readline()
        if number:
            process.send_signal(number)
        process.stdout.close()
        assert process.wait() == status
    assert read("run/result.json")["env_steps"] == int(checkpoints("run")[-1].stem[5:])


@pytest.mark.parametrize("library", ["jaxlib", "envpool"])
def test_ctrl_c_during_the_imports_ends_the_run_quietly(library):
    with started(ppo.__file__) as process:
        wait_until(lambda: f"/{library}/" in Path(f"/proc/{process.pid}/maps").read_text())
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("", 130)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "number"), [("", signal.SIGINT), ("--async-envs", signal.SIGTERM)]
)
def test_a_second_signal_ends_a_run_whose_environment_hangs(flags, number):
    flags += f" {SMALL['ppo']} {COUNTER} {kwargs(fault='hang')} --num-envs 1 --eval-num-envs 1"
    with started(ppo.__file__, *shlex.split(flags)) as process:
        wait_until(Path("hanging").exists, process)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.send_signal(number)
        assert process.wait() == 128 + number
    wait_until(lambda: all(map(is_gone, workers)))


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, capsys):
    def save_until_full(file, **content):
        if checkpoints("run"):
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, **content)

    with monkeypatch.context() as patch:
        save = np.savez
        patch.setattr(np, "savez", save_until_full)
        assert run("ppo", f"{SMALL['ppo']} {COUNTER} --checkpoint-every-seconds 0") == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step_{16:015d}.npz"]
    assert_resumes("ppo")


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("ppo", kwargs(fault="infinity"), "non-finite reward between steps 96 and 112"),
        ("sac", kwargs(fault="infinity"), "non-finite reward between steps 96 and 112"),
        ("dppo", kwargs(fault="raise"), "the wheels came off"),
        ("ppo", f"{kwargs(fault='exit')} --async-envs --eval-num-envs 1", "worker process died"),
        ("sac", "--learning-rate 1e30", "diverged"),
    ],
)
def test_a_fault_stops_the_run_says_where_and_keeps_good_checkpoints(name, flags, words, capsys):
    assert run(name, f"{SMALL[name]} {COUNTER} --checkpoint-every-seconds 0 {flags}") == 1
    assert words in capsys.readouterr().err
    assert read("run/result.json")["status"] == "failed"
    assert all(np.isfinite(array).all() for array in arrays(checkpoints("run")[-1]).values())


@pytest.mark.parametrize(
    ("dies_in", "when"),
    [
        ("reset", "at its first step"),
        ("step", "between steps 0 and 16"),
        ("recall", "during a save"),
    ],
)
def test_a_lost_worker_ends_the_run_with_a_sentence_and_no_traceback(dies_in, when):
    flags = f"{SMALL['ppo']} --env-id tiny_envs:LosingAWorker-v0 {kwargs(dies_in=dies_in)}"
    flags += " --run-dir run --total-timesteps 16 --eval-num-envs 1"
    with started(ppo.__file__, *shlex.split(flags)) as process:
        output, _ = process.communicate()  # Workers share the pipe, so this waits for them too.
    assert process.returncode == 1 and f"worker process died {when}." in output
    assert "Traceback" not in output and "Warning" not in output
    assert dies_in == "reset" or read("run/result.json")["status"] == "failed"


def test_a_worker_lost_in_drawing_or_restoring_gets_the_same_sentence(capsys):
    def losing(method):
        return f"{SMALL['ppo']} --env-id tiny_envs:LosingAWorker-v0 {kwargs(dies_in=method)}"

    few = "--num-envs 1 --eval-num-envs 1 --total-timesteps 0"
    assert run("ppo", f"{losing('render')} {few} --capture-video") == 1
    assert "worker process died while a frame was drawn." in capsys.readouterr().err
    assert run("ppo", f"{losing('restore')} {few} --run-dir run") == 0
    assert run("ppo", "--resume run") == 1
    assert "worker process died while its state was restored." in capsys.readouterr().err


def test_closing_after_an_idle_worker_died_ends_the_others():
    settings = dict(env_id="tiny_envs:Counter-v0", env_backend="gymnasium", num_envs=2)
    env = ppo.make_env(ppo.seams().Flags(**settings, async_envs=True), seed=0)
    lost, other = env.source.envs.unwrapped.processes
    try:
        lost.kill()
        lost.join()
        env.close()
        assert not other.is_alive()
    finally:
        other.kill()


def test_an_environment_that_raised_is_still_closed(monkeypatch):
    closed_after = []
    monkeypatch.setattr(Counter, "close", lambda env: closed_after.append(env.lifetime))
    assert run("ppo", f"{SMALL['ppo']} {COUNTER} {kwargs(fault='raise', fault_at=5)}") == 1
    assert 5 in closed_after


def test_a_slow_start_takes_nothing_off_the_beginning_of_a_schedule():
    flags = f"{SMALL['ppo']} --env-id Pendulum-v1 --run-dir run --learning-rate 0.01"
    flags += " --time-budget 2000h --total-timesteps 16"
    assert ppo.main(flags.split(), launch_time=time.monotonic() - 1000 * 3600) == 0
    assert metrics("run")[0]["train/learning_rate"] == pytest.approx(0.01, rel=1e-3)
