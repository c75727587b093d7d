"""The compilation cache and the imports that a run leaves out."""

import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import SMALL, arrays, checkpoints
from jitrl.algos import ppo

TASK = f"{SMALL['ppo']} --env-id CartPole-v1 --total-timesteps 32 --eval-episodes 0"


def start(folder, script=ppo.__file__, cache="cache"):
    """Run with the default cache, and return the log of JAX's compiler."""
    variables = {key: value for key, value in os.environ.items() if "COMPILATION_CACHE" not in key}
    variables |= {"XDG_CACHE_HOME": cache, "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, script, *shlex.split(TASK), "--run-dir", folder]
    return subprocess.run(command, env=variables, check=True, text=True, capture_output=True).stderr


@pytest.mark.slow
def test_the_update_is_cached_until_it_is_edited_and_a_bad_cache_changes_nothing():
    hit = "cache hit for 'jit_second_half'"
    assert hit not in start("cold") and hit in start("warm")
    text = Path(ppo.__file__).read_text()
    Path("mine.py").write_text(text.replace("value_loss = 0.5 *", "value_loss = 0.6 *"))
    log = start("edited", "mine.py")
    assert hit not in log and "cache hit for 'jit_init_training'" in log

    for path in Path("cache/jitrl/jax").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert "Warning" not in start("damaged")
    Path("file").touch()
    assert "Warning" not in start("unwritable", cache="file")
    for folder in ("warm", "damaged", "unwritable"):
        np.testing.assert_equal(*(arrays(checkpoints(each)[-1]) for each in ("cold", folder)))


def test_only_an_update_with_images_has_loops_that_are_shared_among_threads():
    """This fails if XLA renames the pass that `jit_update` turns off."""

    def is_shared(image_shapes):
        env = types.SimpleNamespace(image_shapes=image_shapes)
        lowered = ppo.jit_update(jax.numpy.tanh, env).lower(np.ones((2000, 2000), "float32"))
        return "outer_dimension_partitions" in lowered.compile().as_text()

    if ppo.count_cores() == 1 or jax.default_backend() != "cpu":
        pytest.skip("XLA has no second thread")
    assert is_shared([(84, 84, 4)])
    assert not is_shared([])


def test_the_cache_loses_what_was_used_longest_ago(monkeypatch):
    folder = Path("cache/jitrl/jax")
    folder.mkdir(parents=True)
    for age, name in enumerate("abcd"):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age, 1000))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "config", type("Config", (), {"update": lambda *_: None}))
        jax.config.values = {"jax_compilation_cache_dir": None}
        ppo.use_compilation_cache(most_bytes=250)
    assert sorted(path.name for path in folder.iterdir()) == ["a", "b"]


@pytest.mark.slow
def test_a_run_imports_no_library_that_it_does_not_use_and_still_finds_jumanji():
    command = [sys.executable, "-X", "importtime", ppo.__file__, *shlex.split(TASK)]
    imported = subprocess.run(command, check=True, text=True, capture_output=True).stderr.split()
    assert not {"matplotlib", "torch._C", "wandb"} & set(imported)
    subprocess.run(
        [sys.executable, ppo.__file__, "--env-id", "Knapsack-v1", "--print-config"], check=True
    )
