"""Brax's PPO on MuJoCo Playground, through Playground's own wrapper and with its own settings."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as brax_ppo
from mujoco_playground import registry, wrapper
from mujoco_playground.config import dm_control_suite_params

from .record import Record
from .settings import BraxFlags

EPOCHS = 10**4  # Brax evaluates after each, and is stopped at the first that is past the budget.


class BudgetSpent(Exception):
    """Ends Brax's loop."""


def replicate(tree: Any, devices: Sequence[Any]) -> Any:
    mesh = jax.sharding.Mesh(devices, (brax_ppo._PMAP_AXIS_NAME,))
    place = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*mesh.axis_names))
    return jax.tree.map(
        lambda array: jax.device_put(jnp.stack([array] * len(devices)), place), tree
    )


def train(flags: BraxFlags, record: Record) -> int:
    if not hasattr(jax, "device_put_replicated"):  # JAX dropped it, and Brax 0.14 still calls it.
        jax.device_put_replicated = replicate  # type: ignore[assignment]
    task = flags.env_id.removeprefix("playground/")
    env = registry.load(task, config_overrides={"impl": "jax"} | json.loads(flags.env_kwargs))
    settings = dm_control_suite_params.brax_ppo_config(task).to_dict() | flags.model_arguments()
    if sizes := flags.hidden_sizes:
        widths = dict(policy_hidden_layer_sizes=sizes, value_hidden_layer_sizes=sizes)
        settings["network_factory"] = functools.partial(networks.make_ppo_networks, **widths)
    repeat, scores = settings["action_repeat"], []  # Brax counts the simulator's steps.
    stretch = int(flags.eval_every_steps or flags.log_every_steps) * repeat
    settings |= dict(num_timesteps=stretch * EPOCHS, num_evals=EPOCHS + 1, num_resets_per_eval=0)

    def note(step: int, metrics: dict[str, Any]) -> None:
        record.step = step // repeat
        scores.append(metrics["eval/episode_reward"])
        row = {"eval/return": scores[-1]}
        if step:
            row["train/steps_per_second"] = metrics["training/sps"] / repeat
            row["loss/policy"] = metrics["training/policy_loss"]
        record.log(row)
        if record.is_over():
            raise BudgetSpent

    evaluation = dict(num_eval_envs=flags.eval_episodes, deterministic_eval=True, progress_fn=note)
    with contextlib.suppress(BudgetSpent):
        brax_ppo.train(env, wrap_env_fn=wrapper.wrap_for_brax_training, **settings, **evaluation)
    return record.finish(scores[-1])
