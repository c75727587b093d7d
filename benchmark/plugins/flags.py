"""The flags that the plug-ins add to every algorithm file."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import tyro

from ..flag_types import Count, Json, Positive

Flags = Any  # a file's own flags together with these: the class is made as the file is loaded
Backend = Literal["envpool", "gymnasium", "jax", "pettingzoo"]


@dataclasses.dataclass(frozen=True)
class PluginFlags:
    """What jitrl adds: other backends, several devices, other conditions and pictures."""

    env_wrappers: tuple[str, ...] = ()  # Gymnasium's module:Class(name=value), innermost first
    async_envs: bool = False  # give each Gymnasium or PettingZoo environment its own process
    actor_keys: tuple[str, ...] = ()  # the actor sees only these keys of a Dict; critics see all
    frame_stack: Count = 1  # how many recent observations the networks see
    action_masks: bool = True  # choose only legal actions, where the environment says which are
    staggered_starts: bool = False  # start the environments at different times of an episode
    agent_indicator: Literal["agent", "type"] = "agent"  # one-hot input for each agent or type
    global_state: bool = True  # show the critic a PettingZoo environment's state()
    dataset: str | None = None  # logged transitions for SAC or DQN: an .npz file or a Minari id
    devices: Count | None = None  # number of GPUs or CPU cores to split a JAX task over
    resume_if_present: bool = False  # with --run-dir: start, continue, or find the run finished
    eval_env_id: str | None = None  # evaluate and draw on this id, such as a Gymnasium twin
    eval_env_kwargs: Json = dataclasses.field(default_factory=dict)  # laid over --env-kwargs
    eval_env_backend: Backend | None = None  # if not the training's
    opponent: str | None = None  # with --watch, a run or a checkpoint to play a game against
    log_info: tuple[str, ...] = ()  # also log these info values at episode ends; a/b is nested
    log_info_sum: tuple[str, ...] = ()  # also log each episode's sum of these info values
    render: bool = False  # show the first evaluation environment in a window
    capture_video: bool = False  # write the first evaluation environment's episodes as a video
    video_format: Literal["mp4", "gif"] = "mp4"  # a GIF is scaled down, and has fewer frames
    render_fps: Positive | None = None  # steps per second in windows and videos, if not its own

    # The rest are stored with a run, and are never given.
    # In runs of the first release, stacked images are flattened and Box(5, inf) starts at 0.
    legacy_spaces: tyro.conf.Suppress[bool] = False
    # Whether MiniGrid's cells are categories. Runs of the first two releases took them for amounts.
    cells_as_categories: tyro.conf.Suppress[bool] = True
    # In version 1, images ignore their bounds, and whole numbers in a Box ignore most masks.
    spaces_version: tyro.conf.Suppress[int] = 2
    # What is subtracted from each part of an observation in 64 bits, where float32 would blur it.
    observation_origin: tyro.conf.Suppress[dict] = dataclasses.field(default_factory=dict)
    # The hash of the content of --dataset.
    dataset_hash: tyro.conf.Suppress[str | None] = None
    # The hash of each module of the user's that the task or the algorithm file imports.
    env_sources: tyro.conf.Suppress[dict] = dataclasses.field(default_factory=dict)


HIDES_A_METRIC = "would hide a metric. Rename it in the environment."
VIEWING_SETTINGS = {
    "devices",
    "render",
    "capture_video",
    "video_format",
}  # which --watch does not inherit


def changed_plugin_flags(flags: Flags) -> set[str]:
    return {name for name, value in vars(PluginFlags()).items() if getattr(flags, name) != value}


def wants_pictures(flags: Flags) -> bool:
    return flags.render or flags.capture_video


def evaluation_flags(flags: Flags) -> Flags:
    """Make the flags of the environment that a run is scored on."""
    inherited = {} if flags.eval_env_id else flags.env_kwargs
    return dataclasses.replace(
        flags,
        env_id=flags.eval_env_id or flags.env_id,
        env_backend=flags.eval_env_backend or flags.env_backend,
        env_kwargs=inherited | flags.eval_env_kwargs,
        num_envs=min(flags.eval_num_envs, flags.eval_episodes),
        train_max_episode_steps=None,
        staggered_starts=False,
    )
