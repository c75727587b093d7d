"""The flags that every algorithm file has, beside its own settings."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Literal

import numpy as np

from .algorithm import ALGORITHM, Settings
from .parsing import NO_FLAG
from .vocabulary import Count, Json, Positive, Seconds, Whole

Interval = Annotated[float, "a time like 0, 90s or 1h30m"]


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    """The algorithm's settings, and the run's."""

    # The task
    env_id: str = "BipedalWalker-v3"  # an envpool, Gymnasium or JAX id, or module:Id-v0
    env_backend: Literal["auto", "envpool", "gymnasium", "jax"] = "auto"  # auto prefers envpool
    env_kwargs: Json = dataclasses.field(default_factory=dict)  # arguments for the environment
    env_wrappers: tuple[str, ...] = ()  # Gymnasium's module:Class(name=value), innermost first
    action_repeat: Count = 1  # repeat each action and sum the rewards, within an episode
    actor_keys: tuple[str, ...] = ()  # the actor sees only these keys of a Dict; critics see all
    frame_stack: Count = 1  # the networks see so many of the episode's last observations
    action_masks: bool = True  # choose only legal actions, where the environment says which are
    async_envs: bool = False  # give each Gymnasium environment a process of its own

    # The run
    seed: Whole = 1  # seed of the learner and of all environments
    device: Literal["auto", "cpu", "gpu"] = "auto"  # where the learner runs
    devices: Count | None = None  # split a JAX task over so many GPUs or cores; by default, as pays
    total_timesteps: Whole | None = None  # step budget, in whole iterations; the preset's, or 1e6
    time_budget: Seconds | None = None  # from launch, such as 90s or 2h; lifts the preset's steps
    exp_name: str = ALGORITHM  # a name for the run
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    print_config: bool = False  # check the flags, print the resolved settings as JSON, and exit

    # Evaluation
    eval_every_steps: Whole = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Whole = 10  # episodes in an evaluation; 0 never evaluates
    eval_num_envs: Count = 10  # environments that share those episodes
    eval_env_id: str | None = None  # evaluate and draw on this id, such as a Gymnasium twin
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)  # laid over --env-kwargs
    eval_env_backend: Literal["envpool", "gymnasium", "jax"] | None = None  # if not the training's
    eval_max_episode_steps: Count = 100_000  # give up on an evaluation episode that never ends
    eval_sample: bool = False  # evaluate with sampled actions, not the most likely ones

    # Stored runs
    checkpoint_every_seconds: Interval = 60.0  # time between checkpoints
    keep_checkpoints: Count = 3  # how many to keep, besides the best by evaluation
    resume: str | None = None  # continue the run in this folder, with its stored settings
    init_from: str | None = None  # start a new run from the agent and the task in this folder
    watch: str | None = None  # do not train: evaluate the run in this folder
    checkpoint: Literal["last", "best"] = "last"  # which one --watch and --init-from load

    # Logging and showing
    log_every_steps: Count = 4000  # steps between rows of metrics
    log_info: tuple[str, ...] = ()  # also log these info values at episode ends; a/b is nested
    log_info_sum: tuple[str, ...] = ()  # also log each episode's sum of these info values
    render: bool = False  # show the first evaluation environment in a window
    capture_video: bool = False  # write the first evaluation environment's episodes as MP4
    render_fps: Positive | None = None  # steps a second in windows and videos, if not its own
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "jitrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team

    # In runs of the first release, stacked images are flattened and Box(5, inf) starts at 0.
    legacy_spaces: Annotated[bool, NO_FLAG] = False
    # Whether MiniGrid's cells are categories. Runs of the first two releases took them for amounts.
    cells_as_categories: Annotated[bool, NO_FLAG] = True
    # What is taken off each part of an observation in 64 bits, where float32 would blur it.
    observation_origin: Annotated[dict, NO_FLAG] = dataclasses.field(default_factory=dict)
    # Whether the user chose the step budget, which more time then never lifts.
    steps_given: Annotated[bool | None, NO_FLAG] = None
    # The hash of each module of the user's that makes the task.
    env_sources: Annotated[dict, NO_FLAG] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class CommandFlags(Flags):
    """With those that say how to start, and are not stored."""

    resume_if_present: bool = False  # with --run-dir: start, go on, or find the run finished


# As LEGACY is for the algorithm's own settings.
RUNTIME_LEGACY = {"legacy_spaces": True, "action_masks": False, "cells_as_categories": False}


def wants_pictures(flags: Flags) -> bool:
    return flags.render or flags.capture_video


def evaluation_flags(flags: Flags) -> Flags:
    """Those of the environment that a run is scored on."""
    inherited = {} if flags.eval_env_id else flags.env_kwargs
    return dataclasses.replace(
        flags,
        env_id=flags.eval_env_id or flags.env_id,
        env_backend=flags.eval_env_backend or flags.env_backend,
        env_kwargs=inherited | flags.eval_env_kwargs,
        num_envs=min(flags.eval_num_envs, flags.eval_episodes),
    )


def is_scored_elsewhere(flags: Flags) -> bool:
    scoring = evaluation_flags(flags)
    return (scoring.env_id, scoring.env_backend) != (flags.env_id, flags.env_backend)


def derive_seed(seed: int, *purpose: int) -> int:
    """Environments are seeded in a row, so seeds n and n + 1 would share most of their streams."""
    sequence = np.random.SeedSequence(seed, spawn_key=purpose)
    return int(sequence.generate_state(1)[0]) % 2_000_000_000


def evaluation_seed(flags: Flags) -> int:
    return derive_seed(flags.seed, 0)


def learner_seed(flags: Flags) -> int:
    return derive_seed(flags.seed, 1)


def environment_seed(flags: Flags, resumed_at: int | None = None) -> int:
    """A resumed run must not replay its first episodes."""
    if resumed_at is None:
        return derive_seed(flags.seed, 2)
    return derive_seed(flags.seed, 2, resumed_at)
