"""MuJoCo Playground's tasks as JAX environments: `--env-id playground/CartpoleSwingup`.

This wraps the raw task. Playground's own wrapper returns to one cached first state, and loses the
final observation.
"""

import contextlib
import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from ..errors import nearest_names, require
from .episodes import Episodes, EpisodeState

if sys.platform == "linux" and not os.environ.get("DISPLAY"):
    os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this as it is imported.
try:
    with contextlib.redirect_stdout(io.StringIO()):
        import mujoco
        from mujoco import mjx
        from mujoco_playground import dm_control_suite, locomotion, registry

        from .robot_meshes import use_installed_meshes
except ImportError as error:
    raise ImportError(f'{error}: run pip install ".[playground]"') from error

# MuJoCo's state, from which a step derives everything else.
INTEGRATED = ("time", "qpos", "qvel", "act", "ctrl", "qacc_warmstart", "mocap_pos", "mocap_quat")
DATA_OPTIONS = ("impl", "naconmax", "naccdmax", "njmax")  # of a config, for MuJoCo's workspace
# By the start of a task's name
HUMANOIDS = ("Apollo", "Berkeley", "G1", "H1", "Op3", "T1")
WITH_PRIVILEGED_STATE = ("Aero", "Apollo", "Berkeley", "G1", "Go1", "Leap", "SpotFlat", "T1")


def dotted(table: dict[str, Any], start: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= dotted(value, f"{start}{key}.") if isinstance(value, dict) else {start + key: value}
    return flat


def as_space(shapes: Any) -> spaces.Space:
    if isinstance(shapes, dict):
        return spaces.Dict({key: as_space(part) for key, part in shapes.items()})
    return spaces.Box(-np.inf, np.inf, shapes.shape)


class Task(Episodes):
    """`overrides` go to the task's config. `randomise` draws a model for each copy: true for the
    task's own way, module:function for one of that kind, or the ranges of factors on its fields."""

    name: str
    family: str
    default_flags: dict[str, Any]

    def __init__(
        self, randomise: Any = False, max_episode_steps: int | None = None, **overrides: Any
    ) -> None:
        config = registry.get_default_config(self.name)
        overrides = dotted({"impl": "jax"} | overrides)
        known = dotted(config.to_dict())
        for key in overrides:
            require(key in known, f"its config has no {key}. Nearest: {nearest_names(key, known)}")
        can_run = overrides["impl"] == "jax" or jax.default_backend() == "gpu"
        require(can_run, f'the implementation {overrides["impl"]} needs a GPU. Leave "impl" out')
        require(
            overrides.get("action_repeat") in (None, known["action_repeat"]),
            "give --action-repeat as a flag",
        )
        use_installed_meshes()
        self.raw = registry.load(self.name, config, overrides)
        self.config = self.raw._config
        self.randomiser = self.find_randomiser(randomise)
        self.max_episode_steps = max_episode_steps or self.config.episode_length
        self.frame_rate = 1 / self.raw.dt
        self.renderer = None
        self.reset_raw = jax.jit(self.raw_reset)  # Each is then traced only once.
        self.step_raw = jax.jit(self.raw_step)
        self.observation_space = as_space(jax.eval_shape(self.reset, jax.random.PRNGKey(0))[0])
        self.action_space = spaces.Box(-1, 1, (self.raw.action_size,))

    def find_randomiser(self, choice: Any) -> Any:
        if choice is True:
            own = registry.get_domain_randomizer(self.name)
            require(own, 'it has no randomiser. Give ranges, like {"body_mass": [0.8, 1.2]}')
            return own
        if isinstance(choice, str):
            require(":" in choice, "a randomiser is named as module:function")
            randomiser = pkgutil.resolve_name(choice)
            takes = list(inspect.signature(randomiser).parameters)
            require(
                takes[:1] == ["model"], f"{choice} is not a randomiser, which takes (model, rng)"
            )
            return randomiser
        for field, ends in (choice or {}).items():
            is_field = isinstance(getattr(self.raw.mjx_model, field, None), Array)
            require(is_field, f"its model has no {field} to randomise. Try body_mass")
            require(np.shape(ends) == (2,), f"the range of {field} must be like [0.8, 1.2]")
        return choice

    def randomise(self, key: Array) -> Any:
        """The fields of the model that this copy has of its own."""
        model = self.raw.mjx_model
        if not callable(self.randomiser):
            drawn = {}
            for index, (field, (low, high)) in enumerate(sorted((self.randomiser or {}).items())):
                values, own_key = getattr(model, field), jax.random.fold_in(key, index)
                drawn[field] = values * jax.random.uniform(own_key, values.shape, float, low, high)
            return drawn or None
        models, axes = self.randomiser(model, key[None])
        varied = [field for field, axis in vars(axes).items() if type(axis) is int and axis == 0]
        arrays = [field for field in varied if isinstance(getattr(model, field), Array)]
        return {field: getattr(models, field)[0] for field in arrays}

    @contextlib.contextmanager
    def model_with(self, fields: dict[str, Array] | None = None) -> Iterator[None]:
        original = self.raw._mjx_model
        self.raw._mjx_model = original.replace(**fields or {})
        try:
            with jax.default_matmul_precision("highest"):  # as Playground advises
                yield
        finally:
            self.raw._mjx_model = original

    def lighten(self, state: Any) -> Any:
        """Only what the next step reads is kept, so the compiler drops the work behind the rest.
        The solver's workspace never is: under Warp, it has no axis for the copies."""
        fields = {name: value for name, value in vars(state.data).items() if name != "_impl"}
        kept = INTEGRATED if self.family == "dmc" else fields  # A robot reads derived values.
        return state.replace(data={name: fields[name] for name in kept})

    def raw_reset(self, key: Array, *drawn: Any) -> Any:
        with self.model_with(*drawn):
            return self.lighten(self.raw.reset(key))

    def raw_step(self, state: Any, action: Array, *drawn: Any) -> Any:
        sizes = {key: self.config.get(key) for key in DATA_OPTIONS}
        data = mjx.make_data(self.raw.mj_model, **sizes).replace(**state.data)
        with self.model_with(*drawn):
            return self.lighten(self.raw.step(state.replace(data=data), action))

    def begin(self, key: Array, *drawn: Any) -> tuple[Any, Any]:
        state = self.reset_raw(key, *drawn)
        return state.obs, state

    def advance(self, key: Array, state: Any, action: Array, *drawn: Any) -> Any:
        after = self.step_raw(state, action, *drawn)
        info = {name: jnp.asarray(value, float) for name, value in after.metrics.items()}
        # Some tasks give a metric another type, or a new one, at their first step.
        kept = after.replace(metrics={name: after.metrics[name] for name in state.metrics})
        kept = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), kept, state)
        return after.obs, kept, after.reward, after.done > 0, info

    def draw(self, state: EpisodeState, params: Any) -> np.ndarray:
        model = self.raw.mj_model
        data = mujoco.MjData(model)
        for field in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
            getattr(data, field)[...] = state.task.data[field]
        mujoco.mj_forward(model, data)
        renderer = self.renderer = self.renderer or mujoco.Renderer(model, 240, 320)
        renderer.update_scene(data, camera=0 if model.ncam else -1)
        return renderer.render()


def family_of(name: str) -> str:
    """The words that presets may name."""
    if name in dm_control_suite.ALL_ENVS:
        return "dmc"
    if name not in locomotion.ALL_ENVS:
        return "robot arm"
    return "robot humanoid" if name.startswith(HUMANOIDS) else "robot quadruped"


def task_class(name: str) -> type[Task]:
    flags = {"action_repeat": registry.get_default_config(name).get("action_repeat", 1)}
    if name.startswith(WITH_PRIVILEGED_STATE):  # No real robot has that, so only the critic may.
        flags["actor_keys"] = ("state",)
    return type(name, (Task,), {"name": name, "family": family_of(name), "default_flags": flags})


TASKS = {name: task_class(name) for name in registry.ALL_ENVS}
