import os
from pathlib import Path

import pytest

# Set before JAX starts. Tests spend their time compiling, and unoptimised code compiles sooner.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # for tiny_envs, in child processes
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
