"""The presets as a GPU would get them, and the checks that guard a first run on one."""

import importlib.metadata
import os
import shlex
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jitrl
import numpy as np
import pytest
from helpers import ALGORITHMS, CONTINUOUS, SMALL, kwargs, metrics, read, run
from jitrl.algos import ppo, sac
from jitrl.driver.flag_values import to_arguments
from jitrl.driver.hardware import Share
from jitrl.driver.suite import make_plan
from jitrl.plugins.seeds import StackedProgram

CARD_BYTES = 16e9
TASKS = {
    "walker": "BipedalWalker-v3 --env-backend jax",
    "a user's JAX task": "rich_envs:JaxNoise --env-backend jax",
    "JAX goals": "goal_envs:JaxPoint --env-backend jax",
    "a JAX camera": "rich_envs:JaxCamera --env-backend jax",
    "classic control": "Pendulum-v1",
    "MuJoCo": "Humanoid-v4",
    "DeepMind Control": "CheetahRun-v1",
    "envpool goals": "FetchPush-v4",
    "a Gymnasium camera": "jitrl.envs.reach:Reach-v0",
}


def resolve(name, flags, device="gpu"):
    with mock.patch.object(jax, "default_backend", lambda: device):
        return ALGORITHMS[name].seams().resolve_flags(shlex.split(flags))


def count_updates(name, flags):
    steps = flags.num_envs * flags.num_steps
    iterations = -(-flags.total_timesteps // steps)
    if name not in ("sac", "dqn"):
        return iterations * flags.update_epochs * flags.num_minibatches
    warm_up = -(-flags.learning_starts // steps)
    return (iterations - warm_up) * steps * flags.updates_per_step


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_every_budget_gets_its_updates(name, task):
    own = resolve(name, f"--env-id {task}")
    assert count_updates(name, own) >= 5000
    for budget in (4000, 60_000, 1_000_000, 4_000_000, 10**9):
        flags = f"--env-id {task} --total-timesteps {budget}"
        on_gpu, on_cpu = resolve(name, flags), resolve(name, flags, "cpu")
        enough = min(count_updates(name, own), count_updates(name, on_cpu)) / 2
        assert count_updates(name, on_gpu) >= max(enough, 1)


def program_bytes(algorithm, flags):
    """Add up what XLA allots to an iteration. The learner is donated, so it counts once."""
    env = algorithm.make_env(flags, 0)
    with mock.patch.object(sac, "free_memory", lambda _: CARD_BYTES):
        learner = jax.eval_shape(partial(algorithm.init_training, flags, env), 0)
    iterate = jax.jit(partial(algorithm.iterate, flags, env), donate_argnums=0)
    memory = iterate.lower(learner, env.reset(), 0.0).compile().memory_analysis()
    env.close()
    sizes = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return sizes - memory.alias_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, f"rich_envs:JaxWide --env-backend jax {kwargs(size=400)}") for name in CONTINUOUS),
        ("dqn", "Pong-v5"),
        ("ppo", TASKS["a JAX camera"]),
        ("sac", TASKS["a JAX camera"]),
        ("ppo", "Pong-v5"),
    ],
)
def test_the_sizes_fit_a_card_of_16_gb(name, task):
    """400 numbers are more than any robot of Playground's has."""
    assert program_bytes(ALGORITHMS[name], resolve(name, f"--env-id {task}")) < 0.6 * CARD_BYTES


@pytest.mark.parametrize("task", ["JAX goals", "a JAX camera", "envpool goals"])
def test_the_preset_for_images_or_goals_beats_the_gpu_s(task):
    flags = f"--env-id {TASKS[task]}"
    assert resolve("sac", flags) == resolve("sac", flags, "cpu")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_user_s_jax_task_fills_a_gpu_as_far_as_its_budget_allows(name):
    task = "--env-id rich_envs:JaxNoise --env-backend jax"
    assert (
        resolve(name, task).num_envs == resolve(name, f"{task} --time-budget 60").num_envs == 1024
    )
    assert 16 < resolve(name, f"{task} --total-timesteps 2e6").num_envs < 1024


@pytest.mark.parametrize("suite", ["risk", "rejax"])
def test_a_published_suite_has_the_same_sizes_on_a_gpu(suite):
    plan = make_plan(suite, {"algorithms": ["ppo"], "env_ids": ["BipedalWalker-v3"]}, {})
    flags = shlex.join(plan.experiments[0].command(1)[1:])
    assert resolve("ppo", flags) == resolve("ppo", flags, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("ppo", 800_000), ("sac", 160_000)])
def test_a_gpu_s_preset_learns(name, steps):
    """PPO has its full sizes here, and SAC a budget that a CPU can afford to update on."""
    task = "--env-id rich_envs:JaxWide --env-backend jax"
    preset = resolve(name, task)
    own = {key: getattr(preset, key) for key in vars(ALGORITHMS[name].Settings())}
    own["hidden_sizes"] = list(own["hidden_sizes"])
    if name == "sac":
        own |= dict(buffer_size=100_000, learning_starts=4096, num_steps=2)
    arguments = shlex.join(to_arguments(own))
    assert run(name, f"{task} {arguments} --total-timesteps {steps} --run-dir run") == 0
    assert read("run/result.json")["eval_return_mean"] > -0.5  # An untrained policy has -3.3.


def test_sac_s_warm_up_fits_a_short_budget_and_no_update_is_no_result(capsys):
    task = "--env-id Pendulum-v1 --hidden-sizes 8 --batch-size 8 --eval-episodes 1"
    assert run("sac", f"{task} --total-timesteps 1000 --run-dir fitted") == 0
    assert metrics("fitted")[-1]["train/updates"] == 384
    assert run("sac", f"{task} --total-timesteps 1000 --learning-starts 1500 --run-dir run") == 1
    assert "Raise --total-timesteps" in capsys.readouterr().err
    assert read("run/result.json")["eval_return_mean"] is None
    assert run("sac", "--resume run --total-timesteps 1200") == 1
    assert run("sac", "--resume run --total-timesteps 2000") == 0


def test_the_first_batch_erases_the_starting_variance_though_division_is_inexact():
    values = jnp.float32([[1e-6], [-1e-6], [1e-6]])
    valid = jnp.ones(3, bool)
    exact = jnp.maximum

    def slightly_high(first, second):  # and so is the denominator of a / a
        return exact(first, second) * (1 + 2**-23)

    with mock.patch.object(jnp, "maximum", slightly_high):
        moments = ppo.Moments.empty((1,)).update(values, valid)
    assert float(moments.variance[0]) == pytest.approx(float(np.var(values)), rel=1e-4, abs=0)


def python(*arguments, **variables):
    free = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=free | variables, text=True, capture_output=True)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a GPU")
@pytest.mark.parametrize("cause", ["given a GPU", "another version's plug-in"])
def test_a_run_that_would_fall_back_to_the_cpu_stops(cause):
    variables = Share([], "0", needs_gpu=True).variables()
    if cause != "given a GPU":
        Path("jax_cuda12_plugin-99.dist-info").mkdir()
        Path("jax_cuda12_plugin-99.dist-info/METADATA").write_text(
            "Name: jax-cuda12-plugin\nVersion: 99\n"
        )
        variables = {"PYTHONPATH": os.getcwd()}
    refused = python(ppo.__file__, "--print-config", **variables)
    assert refused.returncode == 2
    assert f"jax[cuda12]=={importlib.metadata.version('jax')}" in refused.stderr
    assert not python(ppo.__file__, "--print-config", "--device", "cpu", **variables).returncode


def test_loading_a_file_takes_gpu_memory_only_as_needed():
    program = "from jitrl.script.module import *; load_file('ppo'); print(os.environ)"
    assert "'XLA_PYTHON_CLIENT_PREALLOCATE': 'false'" in python("-c", program).stdout


def test_a_user_s_physics_has_full_precision():
    flags = resolve("ppo", "--env-id rich_envs:JaxWide --env-backend jax --num-envs 16", "cpu")
    env = ppo.make_env(flags, 0)
    program = jax.jit(env.step).lower(env.reset(), np.zeros((16, 1), "float32")).as_text()
    assert program.count("dot_general") == program.count("[HIGHEST, HIGHEST]") > 0


def test_a_buffer_is_saved_in_pieces():
    """Split over two devices, it has to be copied to the host, as from a GPU."""
    mesh = jax.sharding.Mesh(jax.devices(), "envs")
    place = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "envs"))
    rows = jnp.ones((2000, 2, 10_000), device=place).at[1500:].set(0)
    tracemalloc.start()
    ppo.write_replay(Path("replay.npz"), {"rows": rows}, ppo.Counters())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert np.array_equal(np.load("replay.npz")["replay/rows"], rows[:1500])


def test_the_weights_are_saved_before_the_buffer(monkeypatch):
    monkeypatch.setattr(sac, "write_replay", mock.Mock(side_effect=OSError("No space left")))
    assert (
        run("sac", f"{SMALL['sac']} --env-id Pendulum-v1 --total-timesteps 64 --run-dir run") == 1
    )
    assert list(Path("run/checkpoints").glob("step_*.npz"))


@pytest.mark.parametrize(
    ("listing", "file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7\n3:cpu:/other", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_limit_of_a_slurm_job_or_a_container_is_found(listing, file):
    for name, text in {"proc/self/cgroup": listing, f"sys/fs/cgroup/{file}": "4000\n"}.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    assert min(sac.cgroup_limits(Path())) == 4000


def test_seeds_buffers_are_spread_over_the_devices_and_room_is_checked_for_all(monkeypatch):
    task = "--env-id rich_envs:JaxNoise --env-backend jax --buffer-size 100000"
    env = sac.make_env(resolve("sac", task, "cpu"), 0)
    program = StackedProgram(sac, env, 4)
    rewards = [replay.rows.reward for replay in program.replays]
    assert [(each.device, len(each)) for each in rewards] == [(one, 2) for one in jax.devices()]
    one_buffer = sum(each.nbytes for each in jax.tree.leaves(program.replays)) / 4
    monkeypatch.setattr(sac, "free_memory", lambda _: 3 * one_buffer)
    with pytest.raises(jitrl.UsageError, match="Lower --seeds-per-process"):
        StackedProgram(sac, env, 4)
