"""The peers' flags. They have the names of ours, and their own libraries' defaults."""

import dataclasses
import math
from typing import Literal

from ..errors import require
from ..flag_types import Count, Delay, Json, Number, Seconds, Whole
from ..run_folder import Record


@dataclasses.dataclass(frozen=True)
class Shared:
    env_id: str = "BipedalWalker-v3"
    env_kwargs: Json = dataclasses.field(default_factory=dict)
    seed: Whole = 1
    device: Literal["auto", "cpu", "gpu"] = "auto"
    total_timesteps: Whole | None = None
    time_budget: Seconds | None = None
    target_return: Number | None = None
    eval_every_steps: Whole = 0
    eval_episodes: Count = 10
    eval_num_envs: Count = 10
    log_every_steps: Count = 4000
    checkpoint_every_seconds: Delay = 0  # accepted and unused: a peer saves no checkpoints
    exp_name: str = ""
    run_dir: str | None = None
    resume: str | None = None  # start again from zero in this folder, with the flags given now
    print_config: bool = False

    def model_arguments(self) -> Record:
        """For the library's own class or function."""
        return {"seed": self.seed}

    def cpu_devices(self, cores: int) -> int:
        """How many devices JAX should make of a CPU."""
        return 1


@dataclasses.dataclass(frozen=True)
class BaselinesFlags(Shared):
    env_backend: Literal["envpool", "gymnasium", "pettingzoo"] = "envpool"
    torch_threads: Count = 1  # as Stable-Baselines3's maintainers suggest for small networks
    train_max_episode_steps: Count | None = None  # a time limit for training, but not evaluation
    num_envs: Count = 1
    learning_rate: Number = 3e-4
    anneal_lr: bool = False
    gamma: Number = 0.99
    normalise_observations: bool = False
    normalise_returns: bool = False
    reward_clip: Number | None = None
    final_reward_clip: Number | None = None  # the clip moves geometrically to this, as ours does

    def model_arguments(self) -> Record:
        device = "cuda" if self.device == "gpu" else self.device
        return {"gamma": self.gamma, "seed": self.seed, "device": device}


@dataclasses.dataclass(frozen=True)
class PPOFlags(BaselinesFlags):
    num_steps: Count = 2048
    num_minibatches: Count = 32
    update_epochs: Count = 10
    gae_lambda: Number = 0.95
    clip_coef: Number = 0.2
    ent_coef: Number = 0.0
    vf_coef: Number = 0.5
    max_grad_norm: Number = 0.5
    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    initial_log_std: Number = 0.0

    def network(self) -> Record:
        return {"net_arch": list(self.hidden_sizes), "log_std_init": self.initial_log_std}

    def model_arguments(self) -> Record:
        batch_size, left_over = divmod(self.num_envs * self.num_steps, self.num_minibatches)
        require(not left_over, "--num-minibatches must divide --num-envs times --num-steps.")
        return super().model_arguments() | {
            "n_steps": self.num_steps,
            "batch_size": batch_size,
            "n_epochs": self.update_epochs,
            "gae_lambda": self.gae_lambda,
            "clip_range": self.clip_coef,
            "ent_coef": self.ent_coef,
            "vf_coef": self.vf_coef,
            "max_grad_norm": self.max_grad_norm,
            "policy_kwargs": self.network(),
        }


@dataclasses.dataclass(frozen=True)
class MaskableFlags(PPOFlags):
    def network(self) -> Record:
        return {"net_arch": list(self.hidden_sizes)}


@dataclasses.dataclass(frozen=True)
class RecurrentFlags(PPOFlags):
    num_steps: Count = 128
    num_minibatches: Count = 1
    memory_size: Count = 256
    shared_memory: bool = False  # the critic reads the actor's LSTM, and has none of its own
    orthogonal_init: bool = True
    sde_steps: Count | None = None  # explore by the state, with noise that is kept for so long

    def network(self) -> Record:
        return super().network() | {
            "lstm_hidden_size": self.memory_size,
            "shared_lstm": self.shared_memory,
            "enable_critic_lstm": not self.shared_memory,
            "ortho_init": self.orthogonal_init,
        }

    def model_arguments(self) -> Record:
        noise = {"use_sde": bool(self.sde_steps), "sde_sample_freq": self.sde_steps or -1}
        return super().model_arguments() | noise


def updates_in_a_burst(flags: "ReplayFlags") -> int:
    updates = flags.updates_per_step * flags.num_envs * flags.num_steps
    require(updates == round(updates) > 0, f"A burst needs whole updates, not {updates:g}.")
    return round(updates)


@dataclasses.dataclass(frozen=True)
class ReplayFlags(BaselinesFlags):
    """What SAC and DQN share. The defaults are SAC's."""

    num_steps: Count = 1
    updates_per_step: Number = 1.0
    batch_size: Count = 256
    buffer_size: Count = 1_000_000
    learning_starts: Whole = 100
    n_step: Count = 1
    tau: Number = 0.005
    hidden_sizes: tuple[Count, ...] = (256, 256)

    def model_arguments(self) -> Record:
        return super().model_arguments() | {
            "train_freq": self.num_steps,
            "gradient_steps": updates_in_a_burst(self),
            "batch_size": self.batch_size,
            "buffer_size": self.buffer_size,
            "learning_starts": self.learning_starts,
            "n_steps": self.n_step,
            "tau": self.tau,
            "policy_kwargs": {"net_arch": list(self.hidden_sizes)},
        }


@dataclasses.dataclass(frozen=True)
class SACFlags(ReplayFlags):
    alpha: Number = 1.0
    autotune: bool = True
    target_entropy: Number | None = None  # of all actions together, if not minus their number

    def model_arguments(self) -> Record:
        return super().model_arguments() | {
            "ent_coef": f"auto_{self.alpha}" if self.autotune else self.alpha,
            "target_entropy": "auto" if self.target_entropy is None else self.target_entropy,
        }


@dataclasses.dataclass(frozen=True)
class DelayedSACFlags(SACFlags):
    policy_frequency: Count = 1  # SBX can update its actor less often than its critics

    def model_arguments(self) -> Record:
        return super().model_arguments() | {"policy_delay": self.policy_frequency}


@dataclasses.dataclass(frozen=True)
class DQNFlags(ReplayFlags):
    learning_rate: Number = 1e-4
    num_steps: Count = 4
    updates_per_step: Number = 0.25
    batch_size: Count = 32
    tau: Number = 1.0
    target_every_steps: Count = 10_000
    final_epsilon: Number = 0.05
    exploration_fraction: Number = 0.1  # of --total-timesteps
    hidden_sizes: tuple[Count, ...] = (64, 64)

    def model_arguments(self) -> Record:
        require(self.total_timesteps, "DQN's exploration needs --total-timesteps.")
        return super().model_arguments() | {
            "target_update_interval": self.target_every_steps,
            "exploration_final_eps": self.final_epsilon,
            "exploration_fraction": self.exploration_fraction,
        }


@dataclasses.dataclass(frozen=True)
class RejaxFlags(Shared):
    env_backend: Literal["jax"] = "jax"
    num_envs: Count = 64
    num_steps: Count = 64
    num_minibatches: Count = 16
    update_epochs: Count = 8
    learning_rate: Number = 3e-4
    anneal_lr: bool = False
    gamma: Number = 0.99
    gae_lambda: Number = 0.95
    clip_coef: Number = 0.2
    ent_coef: Number = 0.01
    vf_coef: Number = 0.5
    max_grad_norm: Number | None = None  # of each network's whole gradient, as ours is
    hidden_sizes: tuple[Count, ...] = (64, 64)
    activation: str = "swish"
    initial_log_std: Number = 0.0
    normalise_observations: bool = False
    normalise_returns: bool = False
    reward_clip: Number | None = None
    final_reward_clip: Number | None = None  # the clip moves geometrically to this, as ours does
    copies: Count = 1  # for timing: seeds that train together on all cores; the first is recorded

    def cpu_devices(self, cores: int) -> int:
        return math.gcd(self.copies, cores)

    def model_arguments(self) -> Record:
        is_even = self.num_envs * self.num_steps % self.num_minibatches == 0
        require(is_even, "--num-minibatches must divide --num-envs times --num-steps.")
        return {
            "num_envs": self.num_envs,
            "num_steps": self.num_steps,
            "num_minibatches": self.num_minibatches,
            "num_epochs": self.update_epochs,
            "gamma": self.gamma,
            "gae_lambda": self.gae_lambda,
            "clip_eps": self.clip_coef,
            "ent_coef": self.ent_coef,
            "vf_coef": self.vf_coef,
            "normalize_observations": self.normalise_observations,
            "normalize_rewards": self.normalise_returns,
            "agent_kwargs": {
                "hidden_layer_sizes": self.hidden_sizes,
                "activation": self.activation,
            },
        }


@dataclasses.dataclass(frozen=True)
class BraxFlags(Shared):
    """What is None here is Playground's own setting for the task, or else Brax's default."""

    env_id: str = "playground/CartpoleSwingup"
    env_backend: Literal["jax"] = "jax"
    devices: Count = 1  # of a CPU's cores, over which Brax splits its environments
    num_envs: Count = 2048
    num_steps: Count | None = None
    num_minibatches: Count = 32
    rollouts: Count = 16  # of all environments, for each update
    update_epochs: Count | None = None
    learning_rate: Number | None = None
    anneal_lr: bool = False  # over --total-timesteps
    desired_kl: Number | None = None  # in place of annealing, adapt the rate to this KL
    gamma: Number | None = None
    gae_lambda: Number | None = None
    clip_coef: Number | None = None
    ent_coef: Number | None = None
    vf_coef: Number | None = None
    max_grad_norm: Number | None = None
    reward_scaling: Number | None = None
    normalise_observations: bool = True
    action_repeat: Count | None = None
    resets_per_eval: Whole | None = None  # how often all copies get new starts, between evaluations
    fresh_starts: bool = False  # every episode gets a new start, which costs a reset at each step
    hidden_sizes: tuple[Count, ...] | None = None  # of both networks

    def cpu_devices(self, cores: int) -> int:
        return self.devices

    def model_arguments(self) -> Record:
        require(self.env_id.startswith("playground/"), "brax_ppo takes playground/TASK.")
        require(self.total_timesteps or not self.anneal_lr, "--anneal-lr needs --total-timesteps.")
        require(not (self.anneal_lr and self.desired_kl), "Give --anneal-lr or --desired-kl.")
        batch_size, left_over = divmod(self.num_envs * self.rollouts, self.num_minibatches)
        require(not left_over, "--num-minibatches must divide --num-envs times --rollouts.")
        given = {
            "seed": self.seed,
            "num_envs": self.num_envs,
            "batch_size": batch_size,
            "num_minibatches": self.num_minibatches,
            "unroll_length": self.num_steps,
            "num_updates_per_batch": self.update_epochs,
            "learning_rate": self.learning_rate,
            "desired_kl": self.desired_kl,
            "learning_rate_schedule": "ADAPTIVE_KL" if self.desired_kl else None,
            "discounting": self.gamma,
            "gae_lambda": self.gae_lambda,
            "clipping_epsilon": self.clip_coef,
            "entropy_cost": self.ent_coef,
            "vf_loss_coefficient": self.vf_coef,
            "max_grad_norm": self.max_grad_norm,
            "reward_scaling": self.reward_scaling,
            "normalize_observations": self.normalise_observations,
            "action_repeat": self.action_repeat,
            "num_resets_per_eval": self.resets_per_eval,
        }
        return {name: value for name, value in given.items() if value is not None}
