"""The peers' flags. They have the names of ours, and the defaults of Stable-Baselines3."""

import dataclasses
import json
from typing import Any, Literal

from ..errors import require


@dataclasses.dataclass(frozen=True)
class Shared:
    env_id: str = "BipedalWalker-v3"
    env_backend: Literal["envpool"] = "envpool"
    env_kwargs: str = "{}"
    seed: int = 1
    device: Literal["auto", "cpu"] = "auto"
    total_timesteps: float | None = None
    time_budget: str | None = None
    eval_every_steps: float = 0
    eval_episodes: int = 10
    eval_num_envs: int = 10
    log_every_steps: int = 4000
    checkpoint_every_seconds: float = 0
    """accepted and unused: a peer saves no checkpoints"""
    exp_name: str = ""
    run_dir: str | None = None
    resume: str | None = None
    """start again from zero in this folder, with the flags given now"""
    print_config: bool = False

    num_envs: int = 1
    learning_rate: float = 3e-4
    anneal_lr: bool = False
    gamma: float = 0.99
    normalise_observations: bool = False
    normalise_returns: bool = False
    reward_clip: float | None = None

    @property
    def seconds(self) -> float | None:
        if self.time_budget is None:
            return None
        unit = {"s": 1, "m": 60, "h": 3600}.get(self.time_budget[-1:])
        return float(self.time_budget[:-1]) * unit if unit else float(self.time_budget)

    @property
    def steps(self) -> int | None:
        if self.total_timesteps is None:
            return None if self.time_budget else 1_000_000
        return int(self.total_timesteps)

    def resolved(self) -> dict[str, Any]:
        budgets = dict(time_budget=self.seconds, total_timesteps=self.steps)
        return vars(self) | budgets | dict(env_kwargs=json.loads(self.env_kwargs))

    def model_arguments(self) -> dict[str, Any]:
        return dict(gamma=self.gamma, seed=self.seed, device=self.device)


@dataclasses.dataclass(frozen=True)
class PPOFlags(Shared):
    num_steps: int = 2048
    num_minibatches: int = 32
    update_epochs: int = 10
    gae_lambda: float = 0.95
    clip_coef: float = 0.2
    ent_coef: float = 0.0
    hidden_sizes: tuple[int, ...] = (64, 64)
    initial_log_std: float = 0.0

    def model_arguments(self) -> dict[str, Any]:
        batch_size, left_over = divmod(self.num_envs * self.num_steps, self.num_minibatches)
        require(not left_over, "--num-minibatches must divide --num-envs times --num-steps.")
        return super().model_arguments() | dict(
            n_steps=self.num_steps,
            batch_size=batch_size,
            n_epochs=self.update_epochs,
            gae_lambda=self.gae_lambda,
            clip_range=self.clip_coef,
            ent_coef=self.ent_coef,
            policy_kwargs=dict(net_arch=list(self.hidden_sizes), log_std_init=self.initial_log_std),
        )


@dataclasses.dataclass(frozen=True)
class SACFlags(Shared):
    num_steps: int = 1
    updates_per_step: float = 1.0
    batch_size: int = 256
    buffer_size: int = 1_000_000
    learning_starts: int = 100
    n_step: int = 1
    tau: float = 0.005
    alpha: float = 1.0
    autotune: bool = True
    hidden_sizes: tuple[int, ...] = (256, 256)

    def model_arguments(self) -> dict[str, Any]:
        updates = self.updates_per_step * self.num_envs * self.num_steps
        require(updates == round(updates) > 0, f"A burst needs whole updates, not {updates:g}.")
        return super().model_arguments() | dict(
            train_freq=self.num_steps,
            gradient_steps=round(updates),
            batch_size=self.batch_size,
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            n_steps=self.n_step,
            tau=self.tau,
            ent_coef=f"auto_{self.alpha}" if self.autotune else self.alpha,
            policy_kwargs=dict(net_arch=list(self.hidden_sizes)),
        )


@dataclasses.dataclass(frozen=True)
class DelayedSACFlags(SACFlags):
    """SBX can update its actor less often than its critics. Stable-Baselines3 cannot."""

    policy_frequency: int = 1

    def model_arguments(self) -> dict[str, Any]:
        return super().model_arguments() | dict(policy_delay=self.policy_frequency)


@dataclasses.dataclass(frozen=True)
class RejaxFlags(Shared):
    """With rejax's defaults. It has no schedule for the learning rate."""

    env_backend: Literal["jax"] = "jax"  # type: ignore[assignment]
    num_envs: int = 64
    num_steps: int = 64
    num_minibatches: int = 16
    update_epochs: int = 8
    gae_lambda: float = 0.95
    ent_coef: float = 0.01
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: str = "swish"
    copies: int = 1
    """for timing: seeds that train together under vmap, of which the first is recorded"""

    def model_arguments(self) -> dict[str, Any]:
        require(not self.anneal_lr, "rejax cannot anneal its learning rate.")
        names = ("num_envs", "num_steps", "num_minibatches", "gamma", "gae_lambda", "ent_coef")
        return {name: getattr(self, name) for name in (*names, "learning_rate")} | dict(
            num_epochs=self.update_epochs,
            max_grad_norm=0.5,
            normalize_observations=self.normalise_observations,
            normalize_rewards=self.normalise_returns,
            agent_kwargs=dict(hidden_layer_sizes=self.hidden_sizes, activation=self.activation),
        )


@dataclasses.dataclass(frozen=True)
class BraxFlags(Shared):
    """What is not given is Playground's own setting for the task."""

    env_id: str = "playground/CartpoleSwingup"
    env_backend: Literal["jax"] = "jax"  # type: ignore[assignment]
    num_envs: int = 2048
    learning_rate: float | None = None  # type: ignore[assignment]
    gamma: float | None = None  # type: ignore[assignment]
    normalise_observations: bool = True
    num_steps: int | None = None
    num_minibatches: int = 32
    rollouts: int = 16
    """of all environments, for each update"""
    update_epochs: int | None = None
    action_repeat: int | None = None
    hidden_sizes: tuple[int, ...] | None = None
    """of both networks; by default Brax's own"""

    def model_arguments(self) -> dict[str, Any]:
        unused = self.anneal_lr or self.normalise_returns or self.reward_clip
        require(not unused, "Brax has no annealing, no scaling by returns and no reward clip.")
        require(self.env_id.startswith("playground/"), "brax_ppo takes playground/TASK.")
        batch_size, left_over = divmod(self.num_envs * self.rollouts, self.num_minibatches)
        require(not left_over, "--num-minibatches must divide --num-envs times --rollouts.")
        given = dict(
            seed=self.seed,
            num_envs=self.num_envs,
            batch_size=batch_size,
            num_minibatches=self.num_minibatches,
            unroll_length=self.num_steps,
            num_updates_per_batch=self.update_epochs,
            learning_rate=self.learning_rate,
            discounting=self.gamma,
            action_repeat=self.action_repeat,
            normalize_observations=self.normalise_observations,
        )
        return {name: value for name, value in given.items() if value is not None}
