"""JAX's debugging switches, and tracebacks, on each file and backend."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers import ALGORITHMS, SMALL, edited, simple_task, train

pytestmark = pytest.mark.slow

POLICY_LOSS = "    policy_loss = -mean(objective)\n"
ONE_UPDATE = "--num-minibatches 1 --total-timesteps 16 --eval-episodes 0"
TASKS = [
    "--env-id CartPole-v1",
    "--env-id CartPole-v1 --env-backend gymnasium",
    "--env-id tiny_envs:JaxCounter --env-backend jax --devices 2",
]


@pytest.fixture
def switch_on():
    """Set an option for every thread, as its environment variable does."""
    yield lambda name: jax.config.update(name, True)
    jax.config.update("jax_disable_jit", False)
    jax.config.update("jax_debug_nans", False)


@pytest.mark.parametrize("task", TASKS)
def test_without_jit_a_print_in_the_loss_shows_numbers(task, switch_on, capsys):
    printing = '    print("ratio", ratio[0], "advantage", float(batch.advantage[0]))\n'
    mine = edited("ppo", (POLICY_LOSS, POLICY_LOSS + printing))
    switch_on("jax_disable_jit")
    train(mine, f"{task} {ONE_UPDATE}")
    (ratio,) = re.findall(r"ratio \D*([\d.]+).* advantage -?\d", capsys.readouterr().out)
    assert float(ratio) == pytest.approx(1, abs=1e-5)  # The first update is on-policy.


def test_without_jit_a_breakpoint_in_the_loss_shows_numbers():
    edited("ppo", (POLICY_LOSS, POLICY_LOSS + "    breakpoint()\n"))
    command = [sys.executable, "mine.py", *shlex.split(f"{SMALL['ppo']} {TASKS[0]} {ONE_UPDATE}")]
    typed = "print('steps', batch.valid.size, 'advantage', float(batch.advantage[0]))\nc\n"
    variables = os.environ | {"JAX_DISABLE_JIT": "1"}
    output = subprocess.check_output(command, input=typed, env=variables, text=True)
    assert re.search(r"steps 16 advantage -?\d", output)


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_without_jit_only_real_updates_are_run(name, switch_on, capsys):
    line = "    key, batch_key"
    counting = '    print("count", int(learner.replay.filled))\n'
    mine = edited(name, (line, counting + line))
    switch_on("jax_disable_jit")
    train(mine, f"--env-id {simple_task(name)} --total-timesteps 48 --eval-episodes 0")
    assert re.findall(r"count (\d+)", capsys.readouterr().out) == ["24", "24"]


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "task",
    [
        "--env-backend gymnasium --log-info absent --log-info-sum absent",
        "--env-backend envpool --log-info-sum absent --action-repeat 2",
    ],
)
def test_an_unedited_file_makes_no_nan(name, task, switch_on):
    switch_on("jax_debug_nans")
    env_id = simple_task(name)
    train(name, f"--env-id {env_id} {task} --total-timesteps 64 --eval-max-episode-steps 20")


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("jnp.log(-mean(ratio))", "FloatingPointError"), ("ratio @ jnp.ones(3)", "TypeError")],
)
def test_a_traceback_goes_through_the_algorithm_to_the_users_line(mistake, error):
    edited("ppo", (POLICY_LOSS, f"{POLICY_LOSS}    policy_loss += {mistake}\n"))
    flags = shlex.split(f"{SMALL['ppo']} {TASKS[0]} {ONE_UPDATE}")
    process = subprocess.run(
        [sys.executable, "mine.py", *flags],
        env=os.environ | {"JAX_DEBUG_NANS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1 and error in process.stderr
    lines = Path("mine.py").read_text().splitlines()
    frames = [int(number) for number in re.findall(r'mine.py", line (\d+)', process.stderr)]
    assert mistake in lines[frames[-1] - 1]
    assert len(frames) <= 6 and "plugins" not in process.stderr
