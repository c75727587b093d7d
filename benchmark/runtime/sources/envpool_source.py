"""envpool: C++ simulators on CPU threads, called from compiled code."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array
from jax.experimental import io_callback

from ..actions import mask_key_in
from ..errors import require
from ..files import Record
from ..flags import Flags
from ..goals import Judge, make_judge
from ..process import count_cores
from ..space_parts import narrow_type
from ..spaces import SpaceMap
from ..steps import RawStep, first_raw_step, info_keys, make_step
from ..user_code import import_name
from ..vocabulary import TimeStep
from .protocol import Source

NO_EPISODE_LIMIT = 2**31 - 1  # as envpool writes it
FAMILIES_WITHOUT_LIMIT = ("jumanji", "procgen")  # They announce one, and play on past it.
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


def import_envpool() -> Any:
    """envpool 1.2.5 exits when MuJoCo draws, unless the EGL that it is bound to is global."""
    egl: Path | str = "libEGL.so.1"
    if imported := sys.modules.get("envpool"):  # It may then be bound to the copy in its wheel.
        egl = next(Path(imported.__path__[0] + ".libs").glob("libEGL*"), egl)
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(egl), ctypes.RTLD_GLOBAL)
    return import_name("envpool", "Install it, libegl1 and libopengl0, or change --env-backend.")


def with_cells_as_categories(space: spaces.Dict) -> spaces.Dict:
    """MiniGrid declares pixels, but a key is no more like a ball for being number 5 beside 6."""
    kinds = np.broadcast_to(MINIGRID_CELL, space["image"].shape or ())
    return spaces.Dict(dict(space) | {"image": spaces.MultiDiscrete(kinds, np.uint8)})


def may_draw_late(flags: Flags, options: Record) -> bool:
    """envpool would draw each of an action's repeats, and a picture costs a hundred steps."""
    is_one_frame = options.get("frame_stack", 1) == 1
    return bool(options.get("from_pixels")) and is_one_frame and flags.action_repeat > 1


class EnvpoolState(NamedTuple):
    handle: Array  # which puts the calls in order
    overdue: Array | None  # the episodes that we have ended, where envpool would not


class EnvpoolSource(Source):
    name = "envpool"

    def __init__(self, flags: Flags, seed: int, options: Record) -> None:
        require(not options.get("batch_size"), "all must step together. Leave batch_size out")
        require("AutoReset" not in flags.env_id, "it resets too soon. Drop -AutoReset from the id")
        envpool = import_envpool()
        self.picture_space = None  # of the pictures that we ask for, in place of a step's own
        if may_draw_late(flags, options):
            self.picture_space = envpool.make_spec(flags.env_id, **options).observation_space
            _, height, width = self.picture_space.shape
            options = options | {
                "from_pixels": False,
                "render_mode": "rgb_array",
                "render_height": height,
                "render_width": width,
            }
        threads = {"num_threads": min(count_cores(), flags.num_envs)}  # It would count all cores.
        self.envs = envpool.make_gymnasium(
            flags.env_id, num_envs=flags.num_envs, seed=seed, **threads | options
        )
        players = self.envs.config["max_num_players"]
        require(players == 1, f"it is a game for {players} players, and a run trains one")
        self.family = self.family_of(flags.env_id)[-1]
        seen = self.picture_space or self.envs.observation_space
        if self.family == "minigrid" and flags.cells_as_categories:
            seen = with_cells_as_categories(seen)
        self.mapping = SpaceMap(seen, self.envs.action_space, flags)
        self.num_envs = flags.num_envs
        self.keys = info_keys(flags)

        limit = self.envs.config["max_episode_steps"]
        self.episode_limit = None if limit == NO_EPISODE_LIMIT else limit
        self.ends_episodes = bool(self.episode_limit) and self.family in FAMILIES_WITHOUT_LIMIT
        title = f"{self.family} {flags.env_id}"
        matches = (rate for ids, rate in ENVPOOL_FRAME_RATES.items() if re.match(ids, title))
        self.frame_rate = next(matches)

        is_continuous = self.mapping.action_choices is None
        self.action_type = self.mapping.action_space.dtype if is_continuous else "int32"
        with jax.enable_x64(True):  # envpool copies float64 into whatever buffer it is handed.
            self.handle, _, _, self.xla_step = self.envs.xla()

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        return import_envpool().list_all_envs()

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        module = import_envpool().registration.registry.specs[env_id][0]
        return module.split(".")[1:]

    @staticmethod
    def check_new_run(flags: Flags) -> None:
        version = importlib.metadata.version("envpool")
        is_early = [int(number) for number in re.findall(r"\d+", version)] < [1, 2, 7]
        is_finger = flags.env_id.startswith("Finger") and "dmc" in EnvpoolSource.family_of(
            flags.env_id
        )
        require(
            not (is_finger and is_early),
            f"{flags.env_id} in envpool {version} is not dm_control's task: its contacts are 64 "
            "times softer. envpool 1.2.7 has the real one, and needs Python 3.12 or later.",
        )

    def find_mask_source(self, seed: int) -> str | None:
        key = mask_key_in([name.removeprefix("info:") for name in self.envs.spec.state_array_spec])
        return f"info[{key!r}]" if key else None

    def find_judge(self) -> Judge | None:
        """envpool offers no such function. Fetch's is a distance, as its config says."""
        if not self.mapping.flags.env_id.startswith("Fetch"):
            return None
        config = self.envs.config

        def reward_of(achieved: Array, goal: Array) -> Array:
            distance = jnp.linalg.norm(achieved - goal, axis=-1)
            is_far = distance > config["distance_threshold"]
            return -1.0 * is_far if config["reward_type"] == "sparse" else -distance

        return make_judge(reward_of, has_ended=None)

    def reset(self, seed: int) -> tuple[EnvpoolState, RawStep]:
        """envpool takes its seed once, when it is made."""
        overdue: Any = np.zeros(self.num_envs, bool) if self.ends_episodes else None
        observation, info = self.envs.reset()
        if self.picture_space is not None:
            observation = self.take_pictures()
        return EnvpoolState(self.handle, overdue), first_raw_step(observation, self.num_envs, info)

    def step_all(self, handle: Array, action: Array) -> tuple[Array, RawStep]:
        with jax.enable_x64(True):
            handle, result = self.xla_step(handle, action.astype(self.action_type))
            narrowed = jax.tree.map(lambda array: array.astype(narrow_type(array.dtype)), result)
        return handle, RawStep(*narrowed)

    def step_some(
        self, handle: Array, action: Array, active: Array, overdue: Array
    ) -> tuple[Array, RawStep]:
        """XLA cannot leave an environment out or reset one, so Python does, around episode ends."""
        shapes = jax.eval_shape(self.step_all, handle, action)

        def fill(whole: Any, ids: np.ndarray, rows: Any) -> None:
            for array, part in zip(jax.tree.leaves(whole), jax.tree.leaves(rows), strict=True):
                array[ids] = part

        def on_host(handle: Array, action: Array, active: Array, overdue: Array) -> Any:
            raw = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes[1])
            stepped = np.flatnonzero(np.asarray(active) & ~np.asarray(overdue)).astype("int32")
            restarted = np.flatnonzero(np.asarray(active) & np.asarray(overdue)).astype("int32")
            if stepped.size:
                actions = np.asarray(action, self.action_type)[stepped]
                fill(raw, stepped, self.envs.step(actions, stepped))
            if restarted.size:
                fill((raw.observation, raw.info), restarted, self.envs.reset(restarted))
            return handle, raw

        return io_callback(on_host, shapes, handle, action, active, overdue)

    def step(
        self, simulator: EnvpoolState, action: Array, active: Array | None
    ) -> tuple[EnvpoolState, TimeStep]:
        action = self.mapping.decode(action)
        everyone = jnp.ones(self.num_envs, bool)
        is_plain = active is None and simulator.overdue is None
        active = everyone if active is None else active
        overdue = ~everyone if simulator.overdue is None else simulator.overdue
        if is_plain:
            handle, raw = self.step_all(simulator.handle, action)
        else:
            handle, raw = jax.lax.cond(
                (active & ~overdue).all(),
                lambda: self.step_all(simulator.handle, action),
                lambda: self.step_some(simulator.handle, action, active, overdue),
            )
        simulator = simulator._replace(handle=handle)

        if self.ends_episodes:
            is_late = raw.info["elapsed_step"] >= self.episode_limit
            is_late &= ~(raw.terminated | raw.truncated)
            raw = raw._replace(truncated=raw.truncated | is_late)
            simulator = simulator._replace(overdue=jnp.where(active, is_late, overdue))
        if self.picture_space is not None:
            raw = raw._replace(observation=self.blank_pictures())
        step = make_step(self.mapping, raw, self.keys)
        if self.family == "atari":  # Whole games are reported, with scores that are not clipped.
            step = step._replace(
                report=step.report | {"return": raw.info["reward"]},
                game_over=(raw.info["terminated"] > 0) | step.truncated,
            )
        return simulator, step

    def take_pictures(self) -> np.ndarray:
        """(envs, channels, height, width), as `from_pixels` gives them."""
        return self.envs.render(env_ids=np.arange(self.num_envs)).transpose(0, 3, 1, 2)

    def blank_pictures(self) -> Array:
        return jnp.zeros((self.num_envs, *self.mapping.observation_space.shape), "uint8")

    def finish_repeats(
        self, simulator: EnvpoolState, step: TimeStep
    ) -> tuple[EnvpoolState, TimeStep]:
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
