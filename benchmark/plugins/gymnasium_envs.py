"""Gymnasium: a vector of environments in Python, called back from compiled code."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..errors import require
from ..files import Record
from .actions import LATE_MASK_CLAUSE, MASK_KEY, MASK_METHOD, mask_key_in, random_actions
from .env_errors import OLD_GYM_CLAUSE, SEVERAL_AGENTS
from .flags import Flags
from .goals import GOAL_KEYS, BatchedMethod, EmptyInfo, HostJudge, Judge
from .gymnasium_instance import (
    REWARD_SPACE,
    TidyInstance,
    require_no_statistics,
    tidy_array,
    tidy_observation,
)
from .identity import import_name, is_from_python, read_wrapper
from .independence import require_independent, seeded_global_streams
from .pettingzoo_instance import is_pettingzoo_maker
from .processes import hiding_signals
from .python_envs import PythonSource, make_vector, raise_fault_in
from .source import environment_options
from .space_parts import parts
from .spaces import SpaceMap
from .steps import RawStep, Step, check_steps, first_raw_step, info_keys, inspect_steps, make_step


def is_environment_maker(env_id: str) -> bool:
    """Tell whether module:Name is a class, or was given from Python, and so is in no registry."""
    if is_from_python(env_id):
        return callable(import_name(env_id))
    module, _, name = env_id.rpartition(":")
    found: Any = getattr(import_name(module), name, None) if module else None
    require(not is_pettingzoo_maker(name, found), f"{env_id} {SEVERAL_AGENTS}.")
    is_class = inspect.isclass(found) and issubclass(found, gymnasium.Env)
    return is_class and name not in gymnasium.registry


def find_spec(env_id: str) -> EnvSpec:
    if is_environment_maker(env_id):
        return EnvSpec("Unregistered", entry_point=import_name(env_id))
    return gymnasium.spec(env_id.rpartition(":")[2])


def wrap(wrapper: Callable, arguments: list[Any], options: Record, env: Any) -> Any:
    return wrapper(env, *arguments, **options)


def instance_makers(spec: EnvSpec, flags: Flags, seed: int, options: Record) -> list[Callable]:
    wrappers: list[Callable] = [
        partial(wrap, import_name(call.path), call.arguments, call.options)
        for call in map(read_wrapper, flags.env_wrappers)
    ]
    values = SimpleNamespace(**vars(flags), info_keys=flags.info_keys)  # A worker has no algorithm.
    return [
        partial(TidyInstance, spec, wrappers, values, options, seed + index, os.getpid())
        for index in range(flags.num_envs)
    ]


def make_native_vector(spec: EnvSpec, flags: Flags, options: Record) -> Any:
    if "ale_py" in str(spec.vector_entry_point):  # Its vector would clip the game's score.
        options = {"reward_clipping": False} | options
    with hiding_signals():
        return gymnasium.make_vec(spec, flags.num_envs, **options)


def spare_maker(spec: EnvSpec, flags: Flags, seed: int, options: Record, is_native: bool) -> Any:
    """Return a function that makes one more instance in this process, or a native vector of one."""
    flags = dataclasses.replace(flags, num_envs=1)
    if is_native:
        return partial(make_native_vector, spec, flags, options)
    return instance_makers(spec, flags, seed, options)[0]


FAMILIES = {"gymnasium.envs.toy_text": "toy_text", "minatar.": "minatar"}  # by entry point
FAR_FROM_ZERO = 1e4  # From here on, float32 blurs the small changes in a value.
SAME_STEP_KEYS = {"final_obs", "final_observation", "terminal_observation"}
NEXT_STEP_CLAUSE = (
    "its vector must reset in the step after an episode ends (AutoresetMode.NEXT_STEP)"
)


class GymnasiumSource(PythonSource):
    name = "gymnasium"
    takes_wrappers = True

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None:
        super().__init__(algorithm, flags, seed)
        options = environment_options(flags)
        spec = find_spec(flags.env_id)
        needs_instances = flags.action_repeat > 1 or flags.async_envs or bool(flags.env_wrappers)
        self.is_native = spec.vector_entry_point is not None and not needs_instances
        if self.is_native:
            self.envs = make_native_vector(spec, flags, options)
            self.episode_limit = options.get("max_episode_steps", spec.max_episode_steps)
            self.keys = info_keys(flags)
            if not flags.resume:
                require_no_statistics(self.envs)
        else:
            self.envs = make_vector(instance_makers(spec, flags, seed, options), flags)
            self.episode_limit = self.envs.call("episode_limit")[0]
            self.keys = {name: name for name in info_keys(flags)}  # Each instance has read its own.

        declared_mode = self.envs.metadata.get("autoreset_mode")
        mode = gymnasium.vector.AutoresetMode(declared_mode or "NextStep")
        require(mode.name == "NEXT_STEP", NEXT_STEP_CLAUSE)
        self.is_mode_unknown = declared_mode is None
        self.mapping = SpaceMap(
            self.envs.single_observation_space,
            self.envs.single_action_space,
            flags,
            senses=algorithm.Senses,
        )
        self.num_envs = flags.num_envs
        self.frame_rate = self.envs.metadata.get("render_fps") or 30

        is_stock = str(spec.entry_point).startswith("gymnasium.") and "render_mode" not in options
        self.takes_any_thread |= is_stock and not flags.env_wrappers
        self.unused_reset: dict[int, Any] = {}  # by its seed: one that was made to look for a mask
        self.make_instance = spare_maker(spec, flags, seed, options, self.is_native)
        self.judged_instance: Any = None

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        module = env_id.rpartition(":")[0]
        if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gymnasium.registry:
            import_name("minatar.gym:register_envs", "Run: pip install minatar")()
        if not module:
            return gymnasium.registry
        if is_environment_maker(env_id):
            return [env_id]
        return [f"{module}:{name}" for name in gymnasium.registry]

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        """The presets of envpool's other families were tuned for its speed."""
        entry_point = str(find_spec(env_id).entry_point)
        return [name for start, name in FAMILIES.items() if entry_point.startswith(start)]

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        if is_from_python(env_id):
            return []
        spec = find_spec(env_id)
        makers = filter(None, [spec.entry_point, spec.vector_entry_point])
        return [
            maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
            for maker in makers
        ]

    def tidy_native(self, raw: RawStep) -> RawStep:
        """Tidy a native vector's step, as each TidyInstance does for itself."""
        batch = (self.num_envs,)
        info = raw.info
        if self.mapping.mask_source == f"{MASK_METHOD}()":
            info = info | {MASK_KEY: np.asarray(getattr(self.envs.unwrapped, MASK_METHOD)())}
        return RawStep(
            observation=tidy_observation(self.mapping, raw.observation, batch),
            reward=tidy_array("reward", REWARD_SPACE, raw.reward, batch),
            terminated=np.asarray(raw.terminated),
            truncated=np.asarray(raw.truncated),
            info=info,
        )

    def take(self, raw: RawStep) -> Step:
        is_overlooked = self.mapping.may_have_mask and not self.mapping.mask_source
        require(not (is_overlooked and mask_key_in(raw.info)), LATE_MASK_CLAUSE)
        step = make_step(self.mapping, raw, self.keys)
        check_steps(inspect_steps(step), self.mapping.observation_space)
        return step

    def reset_vector(self, seed: int) -> RawStep:
        result = self.envs.reset(seed=seed)
        require(type(result) is tuple and isinstance(result[-1], dict), OLD_GYM_CLAUSE)
        observation, info = result
        raise_fault_in(info)
        return first_raw_step(observation, self.num_envs, info)

    def find_mask_source(self, seed: int) -> str | None:
        if self.is_native and self.mapping.mask_key:
            return None
        if self.is_native and hasattr(self.envs.unwrapped, MASK_METHOD):
            return f"{MASK_METHOD}()"
        first = self.unused_reset[seed] = self.reset_vector(seed)
        if not self.is_native:
            return self.envs.call("mask_source")[0]
        key = mask_key_in(first.info)
        return f"info[{key!r}]" if key else None

    def find_judge(self) -> Judge | None:
        """Ask an instance of its own, since a task's methods may change it, as a maze's do."""
        with seeded_global_streams(self.seed):
            task = self.judged_instance = self.make_instance()
            task.reset(seed=self.seed)
        info = EmptyInfo()

        def for_batches(name: str) -> Any:
            if self.is_native:
                method = getattr(task.unwrapped, name, None)
            else:
                method = task.has_wrapper_attr(name) and task.get_wrapper_attr(name)
            return BatchedMethod(method, info) if method else None

        def note_fault(error: Exception) -> None:
            self.error = error

        if not (reward_of := for_batches("compute_reward")):
            return None
        has_ended = for_batches("compute_terminated")
        dtype = self.mapping.observation_space["achieved_goal"].dtype
        return HostJudge(reward_of, has_ended, info, dtype=dtype, note_fault=note_fault)

    def check_independence(self) -> None:
        """Try two spare instances. Processes share nothing, and Gymnasium's tasks are known."""
        flags = self.mapping.flags
        is_the_only_one = flags.num_envs == 1 and not flags.eval_episodes
        if self.is_native or self.takes_any_thread or is_the_only_one:
            return
        with contextlib.ExitStack() as spares:
            spares.enter_context(seeded_global_streams(self.seed))
            first = spares.enter_context(self.make_instance())
            second = spares.enter_context(self.make_instance())
            require_independent(first, second)

    def reset(self, seed: int) -> tuple[None, RawStep]:
        first = self.unused_reset.pop(seed, None) or self.reset_vector(seed)
        self.unused_reset.clear()
        if self.is_native:
            first = self.tidy_native(first)
        self.last = self.take(first)
        return None, first

    def step_vector(self, action: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = self.envs.step(
            self.mapping.decode(action)
        )
        raise_fault_in(info)
        raw = RawStep(observation, reward, terminated, truncated, info)
        step = self.take(self.tidy_native(raw) if self.is_native else raw)
        if self.is_mode_unknown:  # A step that only resets pays nothing, and ends nothing.
            has_played = self.last.done & ((step.reward != 0) | step.done)
            require(not (has_played.any() or SAME_STEP_KEYS & info.keys()), NEXT_STEP_CLAUSE)
        return step

    def try_out(self, seed: int) -> None:
        """Check the instances, take a first step, and find the values that need an origin."""
        self.check_independence()
        _, first = self.reset(seed)
        goals = [f"observation[{key!r}]" for key in GOAL_KEYS]  # They are compared with each other.
        for name, space, value in parts(self.mapping.observation_space, first.observation):
            values = value.reshape(self.num_envs, -1).astype(float)
            is_far = abs(values).min(axis=0) > FAR_FROM_ZERO
            if isinstance(space, spaces.Box) and is_far.any() and name not in goals:
                self.mapping.flags.observation_origin[name] = (is_far * values[0]).tolist()
        if not hasattr(self.envs, "state_dict"):  # What a vector remembers must be of training.
            action = np.zeros((self.num_envs, self.mapping.action_size), "int8")
            if self.mapping.mask_source:
                action = random_actions(self.mapping, action, self.last.action_mask)
            self.step_vector(action)

    def save_state(self) -> Any:
        return self.envs.state_dict() if hasattr(self.envs, "state_dict") else None

    def load_state(self, state: Any) -> None:
        self.envs.load_state_dict(state)
        self.unused_reset.clear()

    def close(self) -> None:
        if self.judged_instance:
            self.judged_instance.close()
        super().close()
