"""Signals, full disks and damaged files, in any process of a grid, a batch or a study."""

import contextlib
import random
import resource
import shlex
import signal
import time
from pathlib import Path

import psutil
import pytest
from helpers import SMALL, checkpoints, is_gone, jitrl, metrics, read, started, summary, wait_until

pytestmark = pytest.mark.slow

TASK = f"--env-ids odd_envs:JaxTidy --env-backend jax {SMALL['ppo']}"
GRID = f"run --algorithms ppo {TASK} --out grid"


def folders():
    return sorted(Path("grid").glob("*/ppo/seed_*/"))


def steps_logged():
    return sum(len(path.read_bytes().splitlines()) for path in Path().rglob("metrics.jsonl"))


def family_of(driver):
    process = psutil.Process(driver.pid)
    return [process, *process.children(recursive=True)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_to_every_process_saves_every_seed(number):
    command = f"{GRID} --seeds 1 2 3 --seeds-per-process 3 --total-timesteps 1e9"
    with started("-m", "jitrl", *shlex.split(command)) as driver:
        wait_until(lambda: steps_logged() > 6, driver)
        for process in family_of(driver):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
            time.sleep(0.15)  # Then the run has its guard's signal before its own.
        assert driver.wait() == 128 + number
    for folder in folders():
        assert int(checkpoints(folder)[-1].stem[5:]) == metrics(folder)[-1]["step"] > 0


def is_past(moment):
    return steps_logged() >= moment and any(map(checkpoints, folders()))


def disrupt(choose, kind, driver):
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
        if kind == "signal":
            number = choose.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
            choose.choice(family_of(driver)).send_signal(number)
        elif kind == "full disk":
            choose.choice(family_of(driver)[1:] or family_of(driver)).rlimit(
                resource.RLIMIT_FSIZE, (100, 100)
            )
        time.sleep(0.3)
        driver.kill()


@pytest.mark.parametrize(("seed", "sharing"), [(0, "--jobs 2"), (1, "--seeds-per-process 2")])
def test_whatever_befalls_a_grid_repeating_the_command_finishes_it(seed, sharing):
    choose = random.Random(seed)
    flags = "--seeds 1 2 --total-timesteps 12800 --checkpoint-every-seconds 0"
    command = f"{GRID} {flags} {sharing}"
    for kind in choose.sample(["signal", "full disk", "damage"], 3):
        moment = steps_logged() + choose.randrange(4, 40)
        with started("-m", "jitrl", *shlex.split(command)) as driver:
            while not is_past(moment) and driver.poll() is None:
                time.sleep(0.01)
            family = family_of(driver) if driver.poll() is None else []
            if family:
                disrupt(choose, kind, driver)
        wait_until(lambda: all(map(is_gone, family)))  # noqa: B023
        for folder in filter(checkpoints, folders()):  # At most the unwritten one is lost.
            rows = len((folder / "metrics.jsonl").read_bytes().splitlines())
            assert kind != "signal" or int(checkpoints(folder)[-1].stem[5:]) >= 16 * (rows - 2)
        if kind == "damage":
            names = ["config.json", "spaces.json", "checkpoints/step_*.npz"]
            for name in choose.sample(names, 2):
                max(choose.choice(list(filter(checkpoints, folders()))).glob(name)).write_bytes(
                    b"{"
                )

    assert jitrl(command) == 0 or jitrl(command) == 0  # A damaged config is mended once it fails.
    for folder in folders():
        assert [row["step"] for row in metrics(folder)] == list(range(16, 12801, 16))


def test_a_damaged_config_is_one_seed_s_loss_and_the_batch_stays_one_experiment():
    command = f"{GRID} --seeds 1 2 3 --seeds-per-process 3 --total-timesteps 32 --time-budget 1h"
    assert jitrl(command) == 0
    for folder in folders()[:2]:
        (folder / "result.json").unlink()
    (folders()[0] / "config.json").write_text("{")
    assert jitrl(command) == 1
    assert [(folder / "result.json").exists() for folder in folders()] == [False, True, True]
    assert jitrl(command) == 0
    assert [(row["finished"], row["seeds_in_process"]) for row in summary()] == [("3", "3")]


def test_many_seeds_need_few_open_files():
    def with_few_files():  # a quarter of the usual 1,024, for a quarter of the most seeds
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    seeds = " ".join(map(str, range(64)))
    command = f"{GRID} --seeds {seeds} --seeds-per-process 64 --total-timesteps 16"
    with started("-m", "jitrl", *shlex.split(command), preexec_fn=with_few_files) as driver:
        output, _ = driver.communicate()
    assert driver.returncode == 0, output
    assert {read(folder / "result.json")["env_steps"] for folder in folders()} == {16}
