"""envpool's tasks that need more than a file's own EnvPool does."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array
from jax.experimental import io_callback

from ..errors import require
from ..files import Record
from .actions import mask_key_in
from .flags import Flags, changed_plugin_flags
from .goals import Judge
from .identity import import_name
from .source import Source, environment_options
from .spaces import SpaceMap
from .steps import RawStep, Step, first_raw_step, info_keys, make_step

FAMILIES_WITHOUT_LIMIT = ("jumanji", "procgen")  # They announce one, and play on past it.
MAZE_GOAL_RADIUS = 0.45
MINIGRID_CELL = (11, 6, 4)  # how many objects, colours and states
ENVPOOL_FRAME_RATES = {  # steps in a real second, by family and id. The first match counts.
    "dmc (Acrobot|Cartpole|Cheetah|Manip|Stacker)": 100,
    "dmc (Humanoid[RSW]|Walker)": 40,
    "gym (Hopper|Walker)": 125,
    "dmc Dog|gym Humanoid": 66.7,
    "dmc (Lqr|Swimmer)": 33.3,
    "dmc Fish|gym (InvertedPendulum|Swimmer)": 25,
    "dmc|box2d|gym Reacher|.* CartPole": 50,
    "gym |.* Pendulum": 20,
    "atari": 15,
    ".* Acrobot": 5,
    "": 30,
}


@functools.cache
def share_egl() -> bool:
    """Make envpool's EGL the global one, without which 1.2.5 exits when MuJoCo draws.

    Return False if it is too late: envpool is bound to the copy in its wheel, and PyOpenGL has
    since made the system's global.
    """
    egl: Path | str = "libEGL.so.1"
    is_too_late = False
    if (imported := sys.modules.get("envpool")) and "libEGL" not in os.getenv("LD_PRELOAD", ""):
        egl = next(Path(imported.__path__[0] + ".libs").glob("libEGL*"), egl)
        names = list(sys.modules)
        is_too_late = isinstance(egl, Path) and "OpenGL.EGL" in names[names.index("envpool") :]
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(egl), ctypes.RTLD_GLOBAL)
    return not is_too_late


def import_envpool() -> Any:
    share_egl()
    return import_name("envpool", "Install it, libegl1 and libopengl0, or change --env-backend.")


def with_cells_as_categories(space: spaces.Dict) -> spaces.Dict:
    """MiniGrid declares pixels, but a key is no more like a ball for being number 5 beside 6."""
    kinds = np.broadcast_to(MINIGRID_CELL, space["image"].shape or ())
    return spaces.Dict(dict(space) | {"image": spaces.MultiDiscrete(kinds, np.uint8)})


def may_draw_late(flags: Flags, options: Record) -> bool:
    """envpool would draw each of an action's repeats, and a picture costs a hundred steps."""
    is_one_frame = options.get("frame_stack", 1) == 1
    return bool(options.get("from_pixels")) and is_one_frame and flags.action_repeat > 1


def envpool_frame_rate(env_id: str) -> float:
    title = f"{EnvpoolSource.family_of(env_id)[-1]} {env_id}"
    return next(rate for ids, rate in ENVPOOL_FRAME_RATES.items() if re.match(ids, title))


class EnvpoolState(NamedTuple):
    handle: Array  # which puts the calls in order
    overdue: Array | None  # the episodes that we have ended, where envpool would not


class EnvpoolSource(Source):
    """Extends a file's EnvPool to masks, goals, cameras, info values and irregular families."""

    name = "envpool"

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None:
        self.seed = seed
        envpool = import_envpool()
        options = environment_options(flags)
        is_drawn = options.get("render_mode") or options.get("from_pixels")
        if is_drawn and "mujoco" in self.family_of(flags.env_id):
            require(share_egl(), "this envpool cannot draw it. Import mujoco before envpool")
        self.picture_space = None  # of the pictures that we ask for, in place of a step's own
        if may_draw_late(flags, options):
            self.picture_space = envpool.make_spec(flags.env_id, **options).observation_space
            _, height, width = self.picture_space.shape
            options |= {
                "from_pixels": False,
                "render_mode": "rgb_array",
                "render_height": height,
                "render_width": width,
            }
        self.pool = algorithm.EnvPool(dataclasses.replace(flags, env_kwargs=options), seed)
        self.envs = self.pool.envs
        self.family = self.family_of(flags.env_id)[-1]
        seen = self.picture_space or self.envs.observation_space
        if self.family == "minigrid" and flags.cells_as_categories:
            seen = with_cells_as_categories(seen)
        self.mapping = SpaceMap(seen, self.envs.action_space, flags, senses=algorithm.Senses)
        self.num_envs = flags.num_envs
        self.keys = info_keys(flags)

        self.episode_limit = self.pool.episode_limit
        self.ends_episodes = bool(self.episode_limit) and self.family in FAMILIES_WITHOUT_LIMIT
        self.frame_rate = envpool_frame_rate(flags.env_id)

    def is_plain(self) -> bool:
        """Tell whether the file's own EnvPool does all that this task and its flags need."""
        changed = changed_plugin_flags(self.mapping.flags)
        needs_more = changed & {"frame_stack", "actor_keys", "log_info", "log_info_sum"}
        needs_more |= changed & {"staggered_starts"}
        return not (needs_more or self.picture_space is not None or self.pool.missing_feature())

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        envpool = import_envpool()
        if env_id not in envpool.list_all_envs():
            import_name("envpool.jumanji.registration")  # which a file leaves until it is needed
        return envpool.list_all_envs()

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        module = import_envpool().registration.registry.specs[env_id][0]
        return module.split(".")[1:]

    def find_mask_source(self, seed: int) -> str | None:
        if self.mapping.mask_key:
            return None
        key = mask_key_in([name.removeprefix("info:") for name in self.envs.spec.state_array_spec])
        return f"info[{key!r}]" if key else None

    def find_judge(self) -> Judge | None:
        """envpool offers no such function. These tasks' is of a distance, as their config says."""
        env_id = self.mapping.flags.env_id
        config = self.envs.config
        is_maze = env_id.startswith("PointMaze")
        if not (is_maze or env_id.startswith(("Fetch", "HandReach"))):
            return None
        threshold = MAZE_GOAL_RADIUS if is_maze else config["distance_threshold"]
        ends_at_goal = is_maze and not config["continuing_task"]

        def reward_of(achieved: Array, goal: Array) -> Array:
            distance = jnp.linalg.norm(achieved - goal, axis=-1)
            if config["reward_type"] == "sparse":
                return is_maze - 1.0 * (distance > threshold)  # A maze pays 1 more than the others.
            return jnp.exp(-distance) if is_maze else -distance

        def has_ended(achieved: Array, goal: Array) -> Array:
            return ends_at_goal & (jnp.linalg.norm(achieved - goal, axis=-1) <= threshold)

        return Judge(reward_of, has_ended)

    def reset(self, seed: int) -> tuple[EnvpoolState, RawStep]:
        """envpool takes its seed once, when it is made."""
        overdue: Any = np.zeros(self.num_envs, bool) if self.ends_episodes else None
        observation, info = self.envs.reset()
        if self.picture_space is not None:
            observation = self.take_pictures()
        return EnvpoolState(self.pool.handle, overdue), first_raw_step(
            observation, self.num_envs, info
        )

    def restart(self, handle: Array, raw: RawStep, overdue: Array) -> tuple[Array, RawStep]:
        """Reset the overdue environments in place of their step. XLA cannot, so Python does."""

        def on_host(handle: Array, raw: RawStep, overdue: Array) -> tuple[Array, RawStep]:
            raw = jax.tree.map(np.array, raw)
            ids = np.flatnonzero(overdue).astype("int32")
            rows = jax.tree.leaves(self.envs.reset(ids))
            for array, part in zip(jax.tree.leaves((raw.observation, raw.info)), rows, strict=True):
                array[ids] = part
            return handle, raw

        return jax.lax.cond(
            overdue.any(),
            lambda: io_callback(on_host, (handle, raw), handle, raw, overdue),
            lambda: (handle, raw),
        )

    def step(
        self, simulator: EnvpoolState, action: Array, active: Array | None
    ) -> tuple[EnvpoolState, Step]:
        handle, overdue = simulator
        stepped = active
        if overdue is not None:
            active = jnp.ones_like(overdue) if active is None else active
            stepped = active & ~overdue
        handle, result = self.pool.step_active(handle, self.mapping.decode(action), stepped)
        raw = RawStep(*result)

        if overdue is not None and active is not None:
            handle, raw = self.restart(handle, raw, active & overdue)
            is_late = raw.info["elapsed_step"] >= self.episode_limit
            is_late &= ~(raw.terminated | raw.truncated)
            raw = raw._replace(truncated=raw.truncated | is_late)
            overdue = jnp.where(active, is_late, overdue)
        if self.picture_space is not None:
            raw = raw._replace(observation=self.blank_pictures())
        step = make_step(self.mapping, raw, self.keys)
        if self.family == "atari":  # Whole games are reported, with scores that are not clipped.
            step = step._replace(
                report=step.report | {"return": raw.info["reward"]},
                game_over=(raw.info["terminated"] > 0) | step.truncated,
            )
        return EnvpoolState(handle, overdue), step

    def take_pictures(self) -> np.ndarray:
        """Render (envs, channels, height, width), as `from_pixels` would."""
        return self.envs.render(env_ids=np.arange(self.num_envs)).transpose(0, 3, 1, 2)

    def blank_pictures(self) -> Array:
        return jnp.zeros((self.num_envs, *self.mapping.observation_space.shape), "uint8")

    def finish_repeats(self, simulator: EnvpoolState, step: Step) -> tuple[EnvpoolState, Step]:
        if self.picture_space is None:
            return simulator, step

        def on_host(handle: Array) -> tuple[Array, np.ndarray]:
            return handle, self.take_pictures()

        shapes = (simulator.handle, self.blank_pictures())
        handle, pictures = io_callback(on_host, shapes, simulator.handle)
        observation = self.mapping.encode(pictures, (self.num_envs,))
        return simulator._replace(handle=handle), step._replace(observation=observation)

    def draw(self, simulator: EnvpoolState) -> Any:
        return self.envs.render(env_ids=[0])[0]

    def close(self) -> None:
        self.envs.close()
