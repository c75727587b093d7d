"""A real Slurm. Opt in, as root, with: .ci/loopback-only pytest tests/driver/test_slurm.py -n 0"""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import SCRIPTED, SMALL, metrics, read, started, starts, wait_until
from one_node_slurm import one_node_slurm, slurm

pytestmark = pytest.mark.skipif(
    "JITRL_LOOPBACK_ONLY" not in os.environ, reason="Slurm starts only under .ci/loopback-only"
)
RUN = "run --slurm-partition small --cores-per-run 1 --out grid"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with one_node_slurm():
        yield


def driver(flags):
    return started("-m", "jitrl", *shlex.split(f"{RUN} {flags}"))


def queued(layout):
    """A field of each job, in the order of their seeds."""
    return slurm("squeue", "--noheader", "--sort=j", f"--format={layout}").split()


def test_a_cancelled_job_and_a_requeued_one_both_finish():
    go = Path("go").absolute()
    folders = [Path(f"grid/A/scripted_run/seed_{seed}") for seed in (1, 2)]
    flags = f"--algorithms {SCRIPTED} --env-ids A --seeds 1 2 --wait-for {go}"
    with driver(f"{flags} --memory-per-run 500M --slurm-time 30m") as process:
        wait_until(lambda: all(map(starts, folders)), process)
        assert queued("%c,%m,%l") == ["1,500M,30:00"] * 2
        first, second = queued("%i")
        slurm("scancel", first)
        slurm("scontrol", "requeue", second)
        wait_until(lambda: all(len(starts(folder)) == 2 for folder in folders), process)
        assert first not in queued("%i") and second in queued("%i")
        go.touch()
        assert process.wait() == 0, process.stdout.read()
    for folder in folders:
        assert [start["resumed"] for start in starts(folder)] == [False, True]


def test_a_real_run_goes_on_past_the_time_limit_and_loses_no_step():
    flags = f"--algorithms ppo --env-ids Pendulum-v1 {SMALL['ppo']} --log-every-steps 4000"
    folder = Path("grid/Pendulum-v1/ppo/seed_1")
    with driver(f"{flags} --time-budget 45s --slurm-time 1m") as process:
        assert process.wait() == 0, process.stdout.read()
    log = folder.with_suffix(".log").read_text()
    assert "Saved at step" in log and log.count("Slurm job") == 1
    steps = [row["step"] for row in metrics(folder)]
    assert steps == sorted(set(steps)) and steps[-1] == read(folder / "result.json")["env_steps"]


def test_a_killed_driver_s_job_is_taken_over_and_an_interrupt_cancels_it():
    folder = Path("grid/A/scripted_run/seed_1")
    flags = f"--algorithms {SCRIPTED} --env-ids A --wait-for never --gpus-per-run 1"
    with driver(flags) as process:
        wait_until(lambda: starts(folder), process)
        job = queued("%i")
    assert starts(folder)[0]["CUDA_VISIBLE_DEVICES"] == "0"
    with driver(flags.replace("--gpus-per-run 1", "")) as process:
        assert process.stdout.readline().startswith("running")
        assert queued("%i") == job
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not queued("%i") and len(starts(folder)) == 1


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--slurm-partition smal", 2, "Nearest: small"),
        ("--gpus-per-run 0.5", 2, "whole number"),
        ("--memory-per-run 8", 2, "a size like 500M"),
        ("--memory-per-run 1T", 1, "Slurm refused the job"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(flags, status, words):
    with driver(f"--algorithms {SCRIPTED} --env-ids A {flags}") as process:
        assert words in process.stdout.read()
        assert process.wait() == status


def test_the_account_and_the_qos_reach_sbatch_and_a_driver_s_own_job_does_not(monkeypatch):
    from jitrl.driver.slurm import outside_any_job

    for name in ("SBATCH_ACCOUNT", "SBATCH_QOS", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "7")
    with outside_any_job():
        seen = subprocess.check_output(["env"], text=True).split()
    assert {"SBATCH_ACCOUNT=7", "SBATCH_QOS=7"} <= set(seen) and "SLURM_JOB_ID=7" not in seen
