"""Train a model of Stable-Baselines3, sb3-contrib or SBX under a budget."""

import dataclasses
import pkgutil
import time
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from ..literals import from_stored
from .record import PeerRecord, moving_clip
from .settings import BaselinesFlags, DQNFlags, PPOFlags

ADAPTERS = {
    "envpool": "envpool_adapter:EnvpoolVecEnv",
    "gymnasium": "gymnasium_adapter:GymnasiumVecEnv",
    "pettingzoo": "supersuit_adapter:SuperSuitVecEnv",
}
RECENT_EPISODES = 100
TORCH_ACTIVATIONS = {"tanh": "Tanh", "relu": "ReLU", "elu": "ELU", "silu": "SiLU"}
TRAINING_SEEDS = 1
EVALUATION_SEEDS = 0
FRESH_SEEDS = 3  # for the final score of a run that an evaluation has stopped


def make_env(flags: BaselinesFlags, size: int, purpose: int) -> Any:
    seed = int(np.random.SeedSequence([flags.seed, purpose]).generate_state(1)[0]) // 4
    kind = pkgutil.resolve_name(f"{__package__}.{ADAPTERS[flags.env_backend]}")
    options = from_stored(flags.env_kwargs)
    if flags.train_max_episode_steps and purpose == TRAINING_SEEDS:
        options["max_episode_steps"] = flags.train_max_episode_steps
    return kind(flags.env_id, size, seed, flags.reward_clip, **options)


def make_normaliser(flags: BaselinesFlags, env: Any) -> VecNormalize | None:
    """Of vectors, and of rewards. Images and categories are left to the policy."""
    if not (flags.normalise_observations or flags.normalise_returns):
        return None
    space = env.observation_space
    keys = None
    if isinstance(space, spaces.Dict):
        keys = [key for key, part in space.items() if np.dtype(part.dtype).kind == "f"]
    has_vectors = isinstance(space, spaces.Box | spaces.Dict) and not is_image_space(space)
    return VecNormalize(
        env,
        norm_obs=flags.normalise_observations and has_vectors,
        norm_obs_keys=keys,
        norm_reward=flags.normalise_returns,
        gamma=flags.gamma,
    )


class Training(BaseCallback):
    def __init__(self, flags: BaselinesFlags, model: str, record: PeerRecord) -> None:
        super().__init__()
        self.flags = flags
        self.record = record
        self.evaluated_step = 0
        self.logged_step = 0
        self.logged_at = time.monotonic()

        self.env = make_env(flags, flags.num_envs, TRAINING_SEEDS)
        self.normaliser = make_normaliser(flags, self.env)
        self.takes_masks = "Maskable" in model
        policy = "MultiInput" if isinstance(self.env.observation_space, spaces.Dict) else "Mlp"
        policy = "Cnn" if is_image_space(self.env.observation_space) else policy
        policy += "LstmPolicy" if "Recurrent" in model else "Policy"
        rate = self.annealed_rate if flags.anneal_lr else flags.learning_rate
        # With several agents, --num-envs counts games.
        arguments = dataclasses.replace(flags, num_envs=self.env.num_envs).model_arguments()
        if policy == "CnnPolicy":  # As in the paper and in ours, the encoder feeds the outputs.
            arguments["policy_kwargs"]["net_arch"] = []
        if isinstance(flags, PPOFlags):
            name = f"torch.nn:{TORCH_ACTIVATIONS[flags.activation]}"
            name = f"flax.linen:{flags.activation}" if model.startswith("sbx") else name
            arguments["policy_kwargs"]["activation_fn"] = pkgutil.resolve_name(name)
        self.model = pkgutil.resolve_name(model)(
            policy, self.normaliser or self.env, learning_rate=rate, **arguments
        )

    def annealed_rate(self, _progress: float) -> float:
        return self.flags.learning_rate * (1 - self.record.spent())

    def _on_training_start(self) -> None:
        self.record.begin()
        self.logged_at = time.monotonic()

    def _on_step(self) -> bool:
        self.record.step = self.num_timesteps
        return not self.record.is_over()

    def _on_rollout_start(self) -> None:
        """Rows come between iterations, so that each rate covers both collecting and learning."""
        flags = self.flags
        self.env.limit = moving_clip(
            flags.reward_clip, flags.final_reward_clip, self.record.spent()
        )
        if 0 < flags.eval_every_steps <= self.num_timesteps - self.evaluated_step:
            self.log(with_evaluation=True)
        elif self.num_timesteps - self.logged_step >= flags.log_every_steps:
            self.log(with_evaluation=False)

    def log(self, with_evaluation: bool) -> list[float]:
        """A row has the time at which its policy was ready, as ours do."""
        step = self.num_timesteps
        rate = (step - self.logged_step) / (time.monotonic() - self.logged_at)
        row = {"time": round(self.record.seconds(), 3), "train/steps_per_second": rate}
        if recent := [total for _, total in self.env.episode_returns[-RECENT_EPISODES:]]:
            row["train/episode_return"] = float(np.mean(recent))
            row["train/window"] = len(recent)
        for key, value in self.model.logger.name_to_value.items():
            if key.endswith("loss"):  # DQN's has no other name.
                row["loss/" + key.removeprefix("train/").removesuffix("_loss")] = value
        returns, earlier = self.record.timed_evaluation(self.evaluate if with_evaluation else list)
        if returns:
            row |= earlier | {"eval/return": float(np.mean(returns))}
        self.record.log(row)
        self.logged_step = step
        self.logged_at = time.monotonic()
        print(f"{self.record.spent():4.0%}  step {step:,}", flush=True)
        return returns

    def evaluate(self) -> list[float]:
        """Deterministic actions, with a fixed quota of episodes for each environment."""
        flags = self.flags
        purpose = FRESH_SEEDS if self.record.has_reached_target else EVALUATION_SEEDS
        size = min(flags.eval_num_envs, flags.eval_episodes)
        env = make_env(flags, size, purpose)
        quota = np.bincount(np.arange(flags.eval_episodes) % size)
        returns = []
        observation: Any = env.reset()
        memory = None
        has_ended = np.ones(env.num_envs, bool)
        while quota.any() and not self.record.signals:
            if self.normaliser:
                observation = self.normaliser.normalize_obs(observation)
            masks = {"action_masks": get_action_masks(env)} if self.takes_masks else {}
            action, memory = self.model.predict(
                observation, memory, has_ended, deterministic=True, **masks
            )
            observation, _, has_ended, _ = env.step(action)
            while env.episode_returns:
                index, total = env.episode_returns.pop()
                if quota[index]:
                    quota[index] -= 1
                    returns.append(total)
        self.evaluated_step = self.num_timesteps
        return [] if quota.any() else returns


def train(flags: BaselinesFlags, model: str, record: PeerRecord) -> int:
    torch.set_num_threads(flags.torch_threads)
    training = Training(flags, model, record)
    learner: Any = training.model
    # DQN's exploration follows this number. For the others, the callback keeps the budget.
    steps = flags.total_timesteps if isinstance(flags, DQNFlags) else 10**15
    learner.learn(steps, callback=training, log_interval=None)
    returns = training.log(with_evaluation=True)
    return record.finish(float(np.mean(returns)) if returns else None, returns)
