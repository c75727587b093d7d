import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jitrl
import numpy as np
import pytest
from helpers import (
    ALGORITHMS,
    ROOT,
    SMALL,
    arrays,
    checkpoints,
    kwargs,
    metrics,
    read,
    run,
    summary,
    train,
)

pytestmark = pytest.mark.slow

WITHOUT_JITRL = """
import runpy, sys
sys.modules["jitrl"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_header_lists_the_project_s_dependencies(name):
    header = Path(ALGORITHMS[name].__file__).read_text().split("# ///")[1].removeprefix(" script")
    listed = tomllib.loads(re.sub("^# ", "", header, flags=re.MULTILINE))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert listed == project[: project.index("cloudpickle")]


def alone(name, flags, status=0):
    """Run a copy in a process that cannot import jitrl, and return all that it printed."""
    shutil.copy(ALGORITHMS[name].__file__, "copy_of_it.py")
    command = [sys.executable, "-c", WITHOUT_JITRL, "copy_of_it.py", *shlex.split(flags)]
    variables = os.environ | {"PYTHONPATH": ""}
    process = subprocess.run(command, env=variables, text=True, capture_output=True)
    assert process.returncode == status, process.stderr
    return process.stderr + process.stdout


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("ppo", "Ant-v5"),
        ("ppo", "FrozenLake-v1"),
        ("dppo", "BipedalWalker-v3 --train-max-episode-steps 5"),
        ("ppo_recurrent", "CartPole-v1"),
        ("sac", "CartpoleSwingup-v1"),
        ("dqn", "Acrobot-v1"),
    ],
)
def test_a_run_is_the_same_to_the_bit_with_and_without_jitrl(name, task):
    flags = f"--env-id {task} --total-timesteps 96 --eval-max-episode-steps 30"
    alone(name, f"{SMALL[name]} {flags} --run-dir grid/alone")
    folders = ["grid/alone", train(name, flags, "grid/with")]
    np.testing.assert_equal(*(arrays(checkpoints(folder)[-1]) for folder in folders))
    timeless = dict.fromkeys(["time", "train/steps_per_second"])
    first, second = ([row | timeless for row in metrics(folder)] for folder in folders)
    assert first == second


def test_a_lone_copy_tracks_resumes_and_watches_and_jitrl_takes_its_runs():
    task = f"--env-id Pendulum-v1 {kwargs(max_episode_steps=10)}"
    alone("ppo", f"{SMALL['ppo']} {task} --total-timesteps 64 --track")
    (folder,) = Path("runs").iterdir()
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/return" in log.read_bytes() and bytes(Path.cwd()) not in log.read_bytes()
    alone("ppo", f"--resume {folder} --total-timesteps 96")
    result = read(folder / "result.json")
    watched = json.loads(alone("ppo", f"--watch {folder}").splitlines()[-1])
    assert (watched["step"], watched["eval_returns"]) == (96, result["eval_returns"])
    assert "does not fit" in alone("ppo", f"--init-from {folder} --env-id CartPole-v1", status=2)

    assert jitrl.load_policy(folder)([1, 0, 0]).shape == (1,)
    assert run("ppo", f"--watch {folder} --eval-env-backend gymnasium") == 0
    train("ppo", f"{task} --total-timesteps 96 --seed 2", "runs/with")
    assert [row["seeds"] for row in summary("runs")] == ["2"]
    alone("ppo", "--resume runs/with --total-timesteps 112")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id Knapsack-v1", "an action mask"),
        ("--env-id FetchReach-v4", "goals"),
        (f"--env-id CartpoleSwingup-v1 {kwargs(from_pixels=True)}", "a camera"),
        ("--env-id MiniGrid-Empty-5x5-v0", "irregular"),
        ("--env-id my_task:Task-v0", "envpool has no"),
        ("--env-backend jax", "plain envpool tasks"),
        ("--capture-video", "video"),
    ],
)
def test_a_lone_copy_refuses_what_it_would_get_wrong(flags, words):
    output = alone("ppo", flags, status=2)
    assert words in output and re.search("Install(ing)? jitrl", output)
    assert "Traceback" not in output and not Path("runs").exists()


def test_a_lone_copy_refuses_a_run_that_needed_a_plug_in():
    train(
        "ppo",
        "--env-id Pendulum-v1 --frame-stack 2 --total-timesteps 0",
    )
    assert "Install jitrl" in alone("ppo", "--watch run", status=2)


def test_that_block_of_jitrl_works():
    Path("needy.py").write_text("import jitrl.errors")
    assert subprocess.run([sys.executable, "-c", WITHOUT_JITRL, "needy.py"]).returncode == 1
