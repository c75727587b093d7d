"""What comes before a run's first step: trying its environments, and opening its folder."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from .algorithm import ALGORITHM
from .checkpoints import arrays_by_path, load_agent, read_newest, restore_arrays, restore_replay
from .clock import Clock, Progress, share_spent
from .environment import Environment
from .errors import require
from .evaluation import make_evaluation_env
from .flags import Flags, environment_seed, evaluation_flags, learner_seed, wants_pictures
from .history import with_budgets_it_had, write_config
from .logger import MetricsLogger
from .process import say, warn_once
from .program import Program
from .run import StartingPoint, TrainingRun
from .run_folder import RunFolder, step_of
from .screen import Screen
from .stored_spaces import have_same_actions, have_same_observations, require_same_masks
from .tracking import Tracker


def try_evaluation(flags: Flags, env: Environment) -> None:
    with contextlib.closing(make_evaluation_env(flags)) as scored:
        require(
            have_same_observations(env, scored) and have_same_actions(env, scored),
            f"Evaluation has {scored}, but training {env}.",
        )
        require_same_masks(env, scored, "The training")
        if wants_pictures(flags):
            with contextlib.closing(Screen(flags, scored, video=None)) as screen:
                screen.draw(scored.reset())


def try_out(flags: Flags, env: Environment) -> None:
    """Find now what would go wrong late in the run."""
    if not (flags.resume or flags.init_from):
        with env.blaming("at its first step"):
            env.source.try_out(env.seed)
    scored = dataclasses.replace(evaluation_flags(flags), num_envs=flags.num_envs)
    # A simulator in Python may refuse to be opened twice.
    may_differ = scored != flags or env.source.steps_in_python or wants_pictures(flags)
    if flags.eval_episodes and may_differ:
        try_evaluation(flags, env)


def seed_of_environments(flags: Flags, folder: RunFolder) -> int:
    paths = folder.checkpoints() if flags.resume else []
    return environment_seed(flags, step_of(paths[0]) if paths else None)


def restore_learner(program: Program, folder: RunFolder, new: Any) -> tuple[Any, Progress]:
    """A field with a default may be missing from the checkpoint, and is then as in `new`."""
    arrays, progress = read_newest(folder, folder.checkpoints())
    optional = arrays_by_path({name: getattr(new, name) for name in new._field_defaults})
    fields = restore_arrays(folder, optional | arrays, new._asdict(), program.env)
    if progress.env_state is not None:
        with program.env.blaming("while its state was restored"):
            program.env.source.load_state(progress.env_state)
    return new._replace(**fields), progress


def find_start(program: Program, flags: Flags, folder: RunFolder) -> tuple[StartingPoint, Progress]:
    """The newest checkpoint, or else a new learner around a new or a stored agent."""
    env_seed = seed_of_environments(flags, folder)
    if flags.resume and folder.checkpoints():
        learner, replay = program.init(learner_seed(flags))
        learner, progress = restore_learner(program, folder, learner)
        if replay is not None:
            replay = restore_replay(folder, replay, progress.step)
        return StartingPoint(learner, replay, env_seed), progress

    if flags.resume:
        result = folder.read_result()
        require(
            result.get("status") not in ("finished", "interrupted") or not result.get("env_steps"),
            f"{folder.name} has trained, and its checkpoints are gone. To go on would start it "
            "from nothing, and replace its metrics. Restore them, or start a new run.",
        )
    agent = None
    if flags.init_from:
        agent, _ = load_agent(Path(flags.init_from), flags, program.env)
    learner, replay = program.init(learner_seed(flags), agent)
    return StartingPoint(learner, replay, env_seed), Progress()


def keeps_its_result(flags: Flags, folder: RunFolder, progress: Progress) -> bool:
    """Whether a run with nothing left to train has its final score too."""
    result = folder.read_result()
    is_finished = result.get("status") == "finished" and result.get("env_steps") == progress.step
    return is_finished and bool(result.get("eval_returns") or not flags.eval_episodes)


def leave_finished(flags: Flags, folder: RunFolder) -> None:
    config = folder.read_config()
    config["settings"]["total_timesteps"] = flags.total_timesteps
    folder.write_config(config)
    say(
        f"{folder.name} is finished, and its score stands. Raise --total-timesteps or "
        "--time-budget to train on, or play it under other conditions with --watch."
    )


def open_run(
    program: Program, flags: Flags, folder: RunFolder, launch_time: float, seeds: int = 1
) -> TrainingRun | None:
    """The run, ready for its first call, or None if it is finished. A refusal changes nothing."""
    start, progress = find_start(program, flags, folder)
    folder.claim(is_resumed=bool(flags.resume))
    has_checkpoint = bool(folder.checkpoints())
    is_spent = has_checkpoint and share_spent(flags, progress.step, progress.seconds) >= 1
    if is_spent:
        flags = with_budgets_it_had(flags, folder, progress)
        if keeps_its_result(flags, folder, progress):
            folder.write_spaces(program.env)
            leave_finished(flags, folder)
            return None
        warn_once("The budget is already spent. Raise --total-timesteps or --time-budget.")

    config = write_config(folder, flags, progress.step, not is_spent, seeds, program.devices)
    folder.write_spaces(program.env)
    (folder.path / "result.json").unlink(missing_ok=True)
    for path in folder.checkpoints():
        if step_of(path) > progress.step:
            path.rename(path.with_suffix(".damaged"))
    times = f"{program.devices} x " if program.devices > 1 else ""
    say(
        f"{ALGORITHM} on {flags.env_id}, with {flags.num_envs} {flags.env_backend} environments "
        f"and {times}{config['device']}: {program.env}. Writing to {folder.name}"
    )
    tracker = Tracker(flags, folder.path, config["run_id"]) if flags.track else None
    logger = MetricsLogger(folder.path, progress.step, tracker)
    return TrainingRun(program, folder, Clock(flags, progress, launch_time), logger, start)
