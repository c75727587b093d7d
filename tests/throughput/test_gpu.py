"""The GPU path: on a card if there is one, and otherwise as far as it can be seen without."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ALGORITHMS, CONTINUOUS, SMALL, jitrl, read
from jitrl.driver.hardware import MEMORY_FRACTIONS, PREALLOCATE, Share, usable_gpus
from jitrl.gpu.compiling import count_launches
from jitrl.script.check_flags import resolve_settings
from jitrl.throughput.card_extras import DEFAULT_GRAPHS, measure_extras
from jitrl.throughput.showing import readable_row

HAS_COMPILER = importlib.util.find_spec("jax_cuda12_plugin") is not None


def python(arguments, **variables):
    """Every other test is held to the CPU. This process is not."""
    free = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, *shlex.split(arguments)]
    return subprocess.check_output(command, env=free | variables, text=True)


@pytest.mark.skipif(not (usable_gpus() and Path("/dev/nvidiactl").exists()), reason="no GPU")
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("backend", ["jax", "envpool"])
def test_trains_on_the_gpu(name, backend):
    if backend == "envpool":
        pytest.importorskip("envpool")
    flags = f"--env-backend {backend} --device gpu --total-timesteps 640 --run-dir run"
    if name == "dqn":
        flags += " --env-id " + ("tiny_envs:TwoRoads" if backend == "jax" else "CartPole-v1")
    flags += " --eval-max-episode-steps 100"  # Processes that share a card wait at every step.
    python(f"{ALGORITHMS[name].__file__} {SMALL[name]} {flags}", XLA_FLAGS="")
    assert read("run/config.json")["device"] != "cpu"
    assert read("run/result.json")["peak_device_bytes"] > 0
    assert -250 < read("run/result.json")["eval_return_mean"] < 200  # as when untrained


@pytest.mark.skipif(not HAS_COMPILER, reason="XLA's CUDA compiler is not installed")
@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, "--env-backend jax") for name in CONTINUOUS),
        *((name, "--env-id Pendulum-v1 --action-repeat 2") for name in CONTINUOUS),
        ("dqn", "--env-id tiny_envs:TwoRoads --env-backend jax"),
    ],
)
def test_the_iteration_and_the_evaluation_compile_for_an_h100(name, task):
    found = json.loads(python(f"-m jitrl.gpu.compiling {name} {task}").splitlines()[-1])
    # The host is asked only whether a call on a JAX task has another iteration.
    unknown_lengths = [turns for turns, _ in found["iteration"]["loops"] if turns is None]
    assert len(unknown_lengths) == ("jax" in task)
    assert found["num_envs"] >= 64
    if task == "--env-backend jax":
        assert 50 < found["evaluation"]["launches"] < 343 / 2  # for a step of the walker


@pytest.mark.skipif(not HAS_COMPILER, reason="XLA's CUDA compiler is not installed")
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_one_run_compiles_for_two_h100s(name):
    found = python(f"-m jitrl.gpu.compiling {name} --env-backend jax --devices 2")
    assert json.loads(found.splitlines()[-1])["iteration"]["exchanges"] >= 2


@pytest.mark.skipif(
    not (HAS_COMPILER and importlib.util.find_spec("mujoco_playground")), reason="needs both extras"
)
def test_playground_compiles_for_an_h100():
    found = python("-m jitrl.gpu.compiling ppo --env-id playground/CartpoleSwingup")
    assert json.loads(found.splitlines()[-1])["num_envs"] == 2048


def test_launches_are_counted_through_loops():
    program = """%body (a: f32[]) -> f32[] {
  %x = f32[] fusion(%a), calls=%other
  %y = f32[] copy(%x)
}
ENTRY %main (a: f32[]) -> f32[] {
  %b = f32[] custom-call(%a)
  %c = f32[] while(%b), body=%body, backend_config={"known_trip_count":{"n":"5"}}
}"""
    assert count_launches(program) == {"launches": 11, "loops": [(5, 2)]}


@pytest.mark.parametrize("own", [None, *MEMORY_FRACTIONS])
def test_nothing_is_preallocated_and_the_user_s_fraction_stands(own, monkeypatch):
    for name in (PREALLOCATE, *MEMORY_FRACTIONS):
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv(own, "0.3")
    variables = Share([0], "0", 0.5).variables()
    assert variables[PREALLOCATE] == "false"
    assert len(variables.keys() & MEMORY_FRACTIONS) == (0 if own else 1)


def test_each_device_is_checked_in_a_process_of_its_own():
    Path("pid.py").write_text("import json, os; print(json.dumps(dict(pid=os.getpid())))")
    cpu, gpu, again = resolve_settings([["pid.py", "--device", d] for d in ("cpu", "gpu", "cpu")])
    assert cpu == again != gpu


def test_throughput_says_when_the_cpu_would_be_faster():
    row = dict(algorithm="ppo", num_envs=16, training_steps_per_second=900, limit="learner")
    assert "CPU is faster, at 1,000" in readable_row(row | {"cpu_steps_per_second": 1000})["Limit"]
    assert readable_row(row | {"cpu_steps_per_second": 800})["Limit"] == "learner"


def test_one_command_measures_a_device_and_a_refused_size_is_one_failed_row():
    Path("mine.toml").write_text('algorithms = ["ppo"]\nenv_ids = ["tiny_envs:JaxCounter"]')
    flags = "--env-backend jax --total-timesteps 64 --hidden-sizes 8 --num-steps 4 --device cpu"
    assert jitrl(f"gpu --suite mine.toml {flags} --num-envs 2 3 --repeats 1 --duration 0.1") == 1
    page = Path("runs/cpu/results.md").read_text()
    assert "| 1 of 1 |" in page and page.count("| ppo | ") == 2 and page.count("failed") == 1
    assert "does not divide" in page


def test_xla_knows_the_options_for_cuda_graphs():
    """It ends a process that is given one that it does not know."""
    program = "-c 'import jax; print(jax.numpy.ones(2).sum())'"
    options = f"{ALGORITHMS['ppo'].CUDA_GRAPHS} {DEFAULT_GRAPHS}"
    assert python(program, XLA_FLAGS=options).strip() == "2.0"


def test_nothing_is_begun_past_the_deadline_and_the_table_says_so():
    rows = measure_extras("gpu", 256, seconds=1, deadline=0, record=Path("known.json"))
    assert len(rows) == 8 and not any(row["Steps/s"] for row in rows)
    assert rows[0]["Remark"].startswith("no time was left")
