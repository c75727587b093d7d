"""Find the file that can play a stored run, read the run's agent, or store one as a run."""

import contextlib
import dataclasses
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import require
from ..run_folder import read_json
from ..script.module import NAME_IT, PEERS, PathLike, load_file, shipped_scripts


def script_for(folder: Path, script: PathLike | None) -> PathLike:
    """The one that the user named, or ours. A folder's own script.py is never run unasked."""
    require(folder.is_dir(), f"{folder} is not a folder.")
    algorithm = read_json(folder / "config.json").get("algorithm")
    require(isinstance(algorithm, str), f"{folder} holds no run: it has no sound config.json.")
    require(algorithm not in PEERS, f"{folder} is a run of {algorithm}, which keeps no policy.")
    is_ours = algorithm in shipped_scripts()
    require(script or is_ours, f"{folder} was trained by {algorithm}, which is not ours. {NAME_IT}")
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


def write_as_run(module: ModuleType, spaces: Any, agent: Any, path: Path) -> None:
    """With a new learner around the agent, and no score."""
    import jax  # The commands that only look for a script must not start it.

    origin = dict(exp_name=path.resolve().name, run_dir=str(path), init_from=None, track=False)
    budgets = dict(total_timesteps=0, time_budget=None, steps_given=False, checkpoint="last")
    flags = dataclasses.replace(spaces.flags, **origin, **budgets)
    require(module.is_all_finite(agent), "The agent is not finite.")

    @jax.jit
    def new_learner(agent: Any) -> Any:
        learner = module.init_learner(flags, spaces, agent, jax.random.PRNGKey(flags.seed))
        return module.split_replay(learner)[0]

    seen = jax.tree.map(module.random_like, spaces.zeros((16,)))
    probe = {"observations": seen, "actions": module.exact_policy(flags, spaces)(agent, seen)}
    tree = new_learner(agent)._asdict() | {"probe": probe}
    with contextlib.closing(module.RunFolder(path)) as folder:
        folder.claim(is_resumed=False)
        module.write_config(folder, flags, step=0, trains=True, seeds=1, devices=1)
        folder.write_spaces(spaces)
        module.Checkpointer(folder, keep=1).write(tree, None, module.Progress())
        folder.write_json("result.json", {"status": "finished", "env_steps": 0})
