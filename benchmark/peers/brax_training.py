"""Brax's PPO on MuJoCo Playground, through Playground's own wrapper and with its own settings."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as brax_ppo
from mujoco_playground import dm_control_suite, locomotion, registry, wrapper
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from ..envs.playground import dotted
from ..envs.robot_meshes import use_installed_meshes
from ..errors import require
from ..run_folder import Record
from .record import PeerRecord
from .settings import BraxFlags

EPOCHS = 10**4  # Brax evaluates after each, and is stopped at the first that is past the budget.


class BudgetSpent(Exception):
    """Ends Brax's loop."""


class AnnealedRate(float):
    """A schedule for Optax. It is also a number, since Brax makes an array of it for its log."""

    updates: int

    def __call__(self, count: Any) -> Any:
        return optax.linear_schedule(float(self), 0, self.updates)(count)


def replicate(tree: Any, devices: Sequence[Any]) -> Any:
    """JAX has dropped device_put_replicated, and Brax 0.14 still calls it."""
    mesh = jax.sharding.Mesh(devices, (brax_ppo._PMAP_AXIS_NAME,))
    place = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*mesh.axis_names))
    return jax.tree.map(
        lambda array: jax.device_put(jnp.stack([array] * len(devices)), place), tree
    )


def playgrounds_settings(task: str) -> Record:
    if task in dm_control_suite.ALL_ENVS:
        return dm_control_suite_params.brax_ppo_config(task).to_dict()
    family = locomotion_params if task in locomotion.ALL_ENVS else manipulation_params
    return family.brax_ppo_config(task).to_dict()


def settings_for(flags: BraxFlags, task: str, env: Any) -> Record:
    """The arguments of Brax's `train`. It counts the simulator's steps, where we count actions."""
    settings = playgrounds_settings(task) | flags.model_arguments()
    settings["episode_length"] = env._config.episode_length
    network = settings.get("network_factory", {})
    if flags.hidden_sizes:
        network["policy_hidden_layer_sizes"] = flags.hidden_sizes
        network["value_hidden_layer_sizes"] = flags.hidden_sizes
    settings["network_factory"] = functools.partial(networks.make_ppo_networks, **network)
    if flags.anneal_lr and flags.total_timesteps:
        rollouts = flags.total_timesteps / (
            flags.num_envs * flags.rollouts * settings["unroll_length"]
        )
        updates_per_rollout = settings["num_updates_per_batch"] * flags.num_minibatches
        rate = AnnealedRate(settings["learning_rate"])
        rate.updates = math.ceil(rollouts) * updates_per_rollout
        settings["learning_rate"] = rate
    stretch = (flags.eval_every_steps or flags.log_every_steps) * settings["action_repeat"]
    return settings | {
        "num_timesteps": stretch * EPOCHS,
        "num_evals": EPOCHS + 1,
        "num_eval_envs": flags.eval_episodes,
        "deterministic_eval": True,
        "wrap_env_fn": functools.partial(
            wrapper.wrap_for_brax_training, full_reset=flags.fresh_starts
        ),
    }


class Observer:
    """Brax calls it before and after each evaluation."""

    def __init__(self, record: PeerRecord, action_repeat: int) -> None:
        self.record = record
        self.action_repeat = action_repeat
        self.ready_at = 0.0
        self.score: float | None = None

    def note_policy(self, *_: Any) -> None:
        self.ready_at = self.record.seconds()

    def note_evaluation(self, step: int, metrics: Record) -> None:
        self.record.step = step // self.action_repeat
        self.score = float(metrics["eval/episode_reward"])
        row = {"eval/return": self.score, "train/eval_seconds": self.record.eval_seconds}
        self.record.eval_seconds += float(metrics["eval/epoch_eval_time"])
        if step:
            row["time"] = round(self.ready_at, 3)  # when its policy was ready, as our rows have it
            row["train/steps_per_second"] = metrics["training/sps"] / self.action_repeat
            row["loss/policy"] = metrics["training/policy_loss"]
        self.record.log(row)
        if self.record.is_over():
            raise BudgetSpent


def train(flags: BraxFlags, _: str, record: PeerRecord) -> int:
    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = replicate  # type: ignore[assignment]
    task = flags.env_id.removeprefix("playground/")
    overrides = {"impl": "jax"} | dotted(flags.env_kwargs)
    is_randomised = overrides.pop("randomise", False)
    use_installed_meshes()
    env = registry.load(task, config_overrides=overrides)
    settings = settings_for(flags, task, env)
    if is_randomised:  # Its wrapper keeps the drawn models in the task, so each side needs its own.
        settings["randomization_fn"] = registry.get_domain_randomizer(task)
        settings["eval_env"] = registry.load(task, config_overrides=overrides)
        require(settings["randomization_fn"], f"{task} has no randomiser of its own.")
    observer = Observer(record, settings["action_repeat"])
    with contextlib.suppress(BudgetSpent):
        brax_ppo.train(
            env,
            policy_params_fn=observer.note_policy,
            progress_fn=observer.note_evaluation,
            **settings,
        )
    return record.finish(observer.score)
