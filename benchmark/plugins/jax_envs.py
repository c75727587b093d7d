"""JAX: an environment with gymnax's interface, vectorised on the device."""

from __future__ import annotations

import dataclasses
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import random
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import UsageError, require
from ..files import Record
from .actions import IGNORE_MASKS, MASK_KEY, MASK_METHOD, mask_key_in, random_actions
from .collectives import is_on_several_devices, own_key
from .env_errors import SEVERAL_AGENTS
from .flags import Flags
from .goals import EmptyInfo, Judge, with_two_arguments
from .identity import import_name, is_from_python
from .independence import are_equal, seeded_global_streams
from .source import Source, environment_options
from .spaces import SpaceMap
from .steps import RawStep, Step, first_raw_step, info_keys, make_step

TRIAL_STEPS = 2100  # for which a user's class is played at random: two episodes of most tasks
JAX_PROTOCOL = (
    "step must return observation, state, reward, terminated, truncated, info, reset at an "
    "episode's end, and keep info['final_observation']. jitrl.envs.episodes does all that"
)
GLOBAL_DRAW_CLAUSE = (
    "it draws from np.random or random, which happens only once, as it is compiled. Every episode "
    "would get the same numbers. Draw from its key, with jax.random"
)
INFO_MASK_CLAUSE = (
    "its action mask is only in the info of a step, so an episode's first action would have none. "
    f"Put it in a Dict observation, or add the method {MASK_METHOD}(state), {IGNORE_MASKS}"
)


@functools.cache
def offered_jax_envs() -> dict[str, str]:
    """Installed packages offer one class under an id, or a dict of many under the start of a/b."""
    offers = importlib.metadata.entry_points(group="jitrl.jax_envs")
    return {offer.name: offer.value for offer in offers}


def offered_jax_tasks(env_id: str) -> list[str]:
    """List the ids of the dict that this id points into, if it points into one."""
    offer = env_id.partition("/")[0]
    tasks = import_name(offered_jax_envs()[offer]) if offer in offered_jax_envs() else None
    return [f"{offer}/{task}" for task in tasks] if isinstance(tasks, dict) else []


def find_jax_class(env_id: str) -> Any:
    offer, _, task = env_id.partition("/")
    if offer in offered_jax_envs():
        found = import_name(offered_jax_envs()[offer])
        return found[task] if task else found
    if ":" in env_id:
        return import_name(env_id)
    env, _ = import_name("gymnax").make(env_id)
    return type(env)


def make_jax_env(kind: Any, options: Record) -> tuple[Any, Any]:
    """Make the environment and its parameters. Options go to the constructor if that takes them."""
    accepted = inspect.signature(kind).parameters
    takes_all = "overrides" in accepted
    arguments = {name: options[name] for name in options if takes_all or name in accepted}
    changes = {name: options[name] for name in options if name not in arguments}
    env = kind(**arguments)
    params: Any = getattr(env, "default_params", None)
    if changes:
        require(dataclasses.is_dataclass(params), f"it takes no {list(changes)}")
        params = dataclasses.replace(params, **changes)
    return env, params


def as_gymnasium_space(space: Any, params: Any) -> spaces.Space:
    if callable(space):
        space = space(params)
    if isinstance(space, spaces.Space):
        return space
    return import_name("gymnax.environments.spaces:gymnax_space_to_gym_space")(space)


def keeps_its_form(before: Any, after: Any) -> bool:
    """Tell whether a loop can carry a state: each array keeps its shape and its type."""
    old_arrays = jax.tree.leaves(before)
    new_arrays = jax.tree.leaves(after)
    return len(old_arrays) <= len(new_arrays) and all(
        old.shape == new.shape and old.dtype == jnp.result_type(old, new)
        for old, new in zip(old_arrays, new_arrays, strict=False)
    )


def with_firm_type(array: Array) -> Array:
    """Drop a weak type, which would change in a step and cause a second compilation."""
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def full_precision() -> Any:
    """Keep a GPU from rounding a simulator's matrix products to TF32."""
    return jax.default_matmul_precision("highest")


class JaxState(NamedTuple):
    key: Array
    task: Any  # the environments' own state
    observation: Any  # of that state, which after an episode's end is the next one's first
    has_ended: Array  # The environment has reset itself, and the next step only shows that.


class JaxSource(Source):
    name = "jax"
    is_pure = True

    def __init__(self, algorithm: ModuleType, flags: Flags, seed: int) -> None:
        self.select = algorithm.select
        self.seed = seed
        options = environment_options(flags)
        kind = find_jax_class(flags.env_id)
        if options.pop("render_mode", None) and not hasattr(kind, "draw"):
            is_offered = flags.env_id in offered_jax_envs()
            twin = (
                "--eval-env-backend envpool" if is_offered else "a Gymnasium twin as --eval-env-id"
            )
            raise UsageError(f"it has no pictures. Add {twin}")
        self.env, self.params = make_jax_env(kind, options)
        require(not hasattr(self.env, "possible_agents"), f"it {SEVERAL_AGENTS}")
        self.mapping = SpaceMap(
            as_gymnasium_space(self.env.observation_space, self.params),
            as_gymnasium_space(self.env.action_space, self.params),
            flags,
            senses=algorithm.Senses,
        )
        self.num_envs = flags.num_envs
        self.keys = info_keys(flags)
        gymnax_limit = getattr(self.params, "max_steps_in_episode", None)
        self.episode_limit = getattr(self.params, "max_episode_steps", gymnax_limit)
        self.frame_rate = getattr(self.env, "frame_rate", 30)
        self.start_all = algorithm.jit(self.start, runs_once=True, static_argnames="size")
        self.compiled_step = jax.jit(self.vectorised_step)

    @staticmethod
    def ids_like(env_id: str) -> Collection[str]:
        if ":" in env_id:
            import_name(env_id)
            return [env_id]
        if tasks := offered_jax_tasks(env_id):
            return tasks
        offered = list(offered_jax_envs())
        if env_id in offered:
            return offered
        remedy = f"Install it, or give module:Class or one of {offered}."
        return offered + list(import_name("gymnax", remedy).registered_envs)

    @staticmethod
    def most_envs(flags: Flags) -> int:
        return 2**20

    @staticmethod
    def family_of(env_id: str) -> list[str]:
        if env_id.endswith("-MinAtar"):
            return ["minatar"]
        return getattr(find_jax_class(env_id), "family", "").split()

    @staticmethod
    def defaults_of(env_id: str) -> Record:
        return dict(getattr(find_jax_class(env_id), "default_flags", {}))

    @staticmethod
    def modules_behind(env_id: str) -> list[str]:
        return [] if is_from_python(env_id) else [find_jax_class(env_id).__module__]

    def own_state(self, task: Any) -> Any:
        """Find the state that the user's code made, where jitrl.envs.episodes has wrapped it."""
        return self.env.own_state(task) if hasattr(self.env, "own_state") else task

    def find_mask_source(self, seed: int) -> str | None:
        if self.mapping.mask_key:
            return None
        if hasattr(self.env, MASK_METHOD):
            return f"{MASK_METHOD}(state)"
        start = self.start_all.eval_shape(seed, size=self.num_envs)
        name = mask_key_in(dir(self.own_state(start.task)))
        return f"state.{name}" if name else None

    def mask_of(self, observation: Any, task: Any, size: int) -> Any:
        """Find the mask for the action that this state is about to get, or None."""
        if not self.mapping.mask_source:
            return None
        state = self.own_state(task)
        if self.mapping.mask_key:
            mask = observation[self.mapping.mask_key]
        elif method := getattr(self.env, MASK_METHOD, None):
            params = [self.params] if len(inspect.signature(method).parameters) > 1 else []
            mask = jax.vmap(lambda one: method(one, *params))(state)
        else:
            mask = getattr(state, str(mask_key_in(dir(state))))
        return self.mapping.encode_mask(mask, (size,))

    def find_judge(self) -> Judge | None:
        info = EmptyInfo()

        def for_batches(name: str) -> Any:
            method = getattr(self.env, name, None)
            return method and jax.vmap(with_two_arguments(method, info, self.params))

        reward_of = for_batches("compute_reward")
        return reward_of and Judge(reward_of, for_batches("compute_terminated"), info)

    def start(self, seed: Array, size: int) -> JaxState:
        keys = jax.random.split(jax.random.PRNGKey(seed), size + 1)
        with full_precision():
            result = jax.vmap(lambda key: self.env.reset(key, self.params))(keys[1:])
        require(type(result) is tuple and len(result) == 2, "reset must return observation, state")
        observation, task = jax.tree.map(with_firm_type, result)
        return JaxState(keys[0], task, observation, has_ended=jnp.zeros(size, bool))

    def reset(self, seed: int) -> tuple[JaxState, RawStep]:
        simulator = self.start_all(seed, size=self.num_envs)
        mask = self.mask_of(simulator.observation, simulator.task, self.num_envs)
        return simulator, first_raw_step(simulator.observation, self.num_envs, {MASK_KEY: mask})

    def vectorised_step(self, keys: Array, task: Any, actions: Any) -> Any:
        with full_precision():
            return jax.vmap(self.env.step, (0, 0, 0, None))(keys, task, actions, self.params)

    def step_all(self, *inputs: Any) -> Any:
        """Under JAX_DISABLE_JIT, keep any simulator but the user's compiled, for its speed."""
        if ":" in self.mapping.flags.env_id or not jax.config.values["jax_disable_jit"]:
            return self.vectorised_step(*inputs)
        with jax.disable_jit(False):
            return self.compiled_step(*inputs)

    def step(
        self, simulator: JaxState, action: Array, active: Array | None
    ) -> tuple[JaxState, Step]:
        keys = jax.random.split(simulator.key, len(action) + 1)
        step_keys = keys[1:]
        if is_on_several_devices():
            step_keys = jax.random.split(own_key(keys[1]), len(action))
        result = self.step_all(step_keys, simulator.task, self.mapping.decode(action))
        require(len(result) == 6, f"its step returns {len(result)} values. {JAX_PROTOCOL}")
        observation, task, reward, terminated, truncated, info = result
        has_final = "final_observation" in (info or ())
        require(has_final, f"it gives no final_observation. {JAX_PROTOCOL}")
        held = (simulator.observation, simulator.task)
        require(keeps_its_form(held, (observation, task)), "its shapes or types change in a step")
        is_overlooked = self.mapping.may_have_mask and not self.mapping.mask_source
        require(not (is_overlooked and mask_key_in(info)), INFO_MASK_CLAUSE)

        done = jnp.logical_or(terminated, truncated).ravel()
        seen = self.select(done, info["final_observation"], observation)
        seen = self.select(simulator.has_ended, simulator.observation, seen)
        raw = RawStep(seen, reward, terminated, truncated, info)

        is_paused = jnp.zeros_like(done) if active is None else ~active
        observation, task = self.select(simulator.has_ended | is_paused, held, (observation, task))
        has_ended = jnp.where(is_paused, simulator.has_ended, done & ~simulator.has_ended)
        step = make_step(self.mapping, raw, self.keys, self.mask_of(observation, task, len(action)))
        return JaxState(keys[0], task, observation, has_ended), step

    def try_out(self, seed: int) -> None:
        """Play a user's class at random, to see that it resets itself."""
        if ":" not in self.mapping.flags.env_id:
            return
        noises: Any = np.random.default_rng(0).random((TRIAL_STEPS, 1, self.mapping.action_size))

        def digest(frame: Any) -> Array:
            """An image would take too much room, and counts by its rows' sums."""
            vector, images = self.mapping.split(frame)
            return jnp.hstack([vector, *(image.sum(axis=(2, 3)) for image in images)])

        def play(simulator: JaxState, noise: Array) -> tuple[JaxState, tuple[Array, Array]]:
            mask = self.mask_of(simulator.observation, simulator.task, size=1)
            action = random_actions(self.mapping, noise, mask)
            following, step = self.step(simulator, action, None)
            return following, (digest(step.observation), step.done & ~simulator.has_ended)

        with seeded_global_streams(0):
            untouched = (random.getstate(), np.random.get_state())
            start = self.start_all(0, size=1)
            with jax.disable_jit(False):  # So many steps would take minutes.
                seen, done = jax.device_get(jax.lax.scan(play, start, noises)[1])
            has_drawn = not are_equal(untouched, (random.getstate(), np.random.get_state()))
        require(not has_drawn, GLOBAL_DRAW_CLAUSE)
        ends = np.flatnonzero(done[:-1])
        if ends.size and ends[0] > 0:
            first = digest(self.mapping.encode(jax.device_get(start.observation), (1,)))
            stays_put = (seen[ends] == seen[ends + 1]).all() and (seen[ends] != first).any()
            ends_at_once = len(ends) > 10 and np.diff(ends).max() == 2
            require(
                not (stays_put or ends_at_once), f"it does not reset itself. Its {JAX_PROTOCOL}"
            )

    def draw(self, simulator: JaxState) -> Any:
        first = jax.tree.map(lambda array: array[0], simulator.task)
        return self.env.draw(first, self.params)
