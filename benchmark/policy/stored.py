"""Find the file that can play a stored run, read the run's agent, or store one as a run."""

import dataclasses
import os
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import require
from ..files import write_atomically
from ..run_folder import read_json
from ..script.module import NAME_IT, PEERS, PathLike, load_file, shipped_scripts


def script_for(folder: Path, script: PathLike | None) -> PathLike:
    """The one that the user named, or ours. A folder's own script.py runs only if it is named."""
    require(folder.is_dir(), f"{folder} is not a folder.")
    algorithm = read_json(folder / "config.json").get("algorithm")
    require(isinstance(algorithm, str), f"{folder} holds no run: it has no readable config.json.")
    require(algorithm not in PEERS, f"{folder} is a run of {algorithm}, which keeps no policy.")
    is_ours = algorithm in shipped_scripts()
    require(
        script or is_ours, f"{folder} was trained by {algorithm}, which is not built in. {NAME_IT}"
    )
    return script or str(algorithm)


def file_for(folder: Path, script: PathLike | None) -> ModuleType:
    return load_file(script_for(folder, script))


def read_agent(module: ModuleType, folder: Path, flags: Any, spaces: Any) -> tuple[Any, int]:
    """The agent and its step. An older checkpoint never stands in for a finished run's last."""
    agent, progress = module.load_agent(folder, flags, spaces)
    result = read_json(folder / "result.json")
    if flags.checkpoint == "last" and result.get("status") == "finished":
        require(
            progress.step == result.get("env_steps"),
            f"The last checkpoint of {folder} is damaged or missing. Restore it, or train the rest "
            "again with --resume.",
        )
    return agent, progress.step


def random_like(array: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    if array.dtype == np.uint8:
        return random.integers(256, size=array.shape, dtype=np.uint8)
    return random.standard_normal(array.shape, "float32")


def write_as_run(module: ModuleType, spaces: Any, agent: Any, path: Path) -> None:
    """Store an agent as a run of no steps, with a new learner around it and no score."""
    import jax  # The commands that only look for a script must not start it.

    from ..plugins.stored_spaces import write_spaces

    origin = dict(exp_name=path.resolve().name, run_dir=str(path), init_from=None, track=False)
    budgets = dict(total_timesteps=0, time_budget=None, steps_given=False, checkpoint="last")
    flags = dataclasses.replace((spaces.team or spaces).flags, **origin, **budgets)
    is_finite = all(np.isfinite(array).all() for array in jax.tree.leaves(agent))
    require(is_finite, "The agent is not finite.")

    @jax.jit
    def new_learner(agent: Any) -> Any:
        return module.without_replay(module.init_training(flags, spaces, flags.seed, agent))

    seen = jax.tree.map(random_like, spaces.zeros((16,)))
    actions = jax.jit(partial(module.probe_actions, flags, spaces))(agent, seen)
    tree = new_learner(agent) | {"probe": {"observations": seen, "actions": actions}}
    config = module.describe_run(flags, spaces) | {
        "run_id": os.urandom(8).hex(),
        "needs_jitrl": True,
    }
    with module.Run(flags, launch_time=0.0) as run:
        run.lock()
        for name in ("config.json", "config.backup"):
            module.write_json(path / name, config)
        write_atomically(path / "script.py", module.SCRIPT)
        write_spaces(path, spaces)
        module.write_checkpoint(path / f"checkpoints/step_{0:015d}.npz", tree, module.Counters())
        module.write_json(path / "result.json", {"status": "finished", "env_steps": 0})
