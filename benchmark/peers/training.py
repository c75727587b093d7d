"""Train a Stable-Baselines3 or SBX model under a budget, and write a run's metrics and result."""

import json
import pkgutil
import resource
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from ..run_folder import write_atomically
from .envpool_adapter import EnvpoolVecEnv
from .settings import Shared


class Training(BaseCallback):
    def __init__(self, flags: Shared, model: str, folder: Path, launch_time: float) -> None:
        super().__init__()
        self.flags, self.folder, self.launch_time = flags, folder, launch_time
        self.signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self.signals.append(number))
        self.eval_seconds, self.evaluated_step, self.start = 0.0, 0, 0.0
        self.logged_step, self.logged_at = 0, time.monotonic()
        self.rows = (folder / "metrics.jsonl").open("w", buffering=1)

        self.env = self.make_env(flags.num_envs, purpose=1)
        self.normaliser = None
        if flags.normalise_observations or flags.normalise_returns:
            switches = flags.normalise_observations, flags.normalise_returns
            self.normaliser = VecNormalize(self.env, True, *switches, gamma=flags.gamma)
        rate: Any = flags.learning_rate
        if flags.anneal_lr:
            rate = lambda _: flags.learning_rate * (1 - self.spent(self.start))  # noqa: E731
        env, arguments = self.normaliser or self.env, flags.model_arguments()
        self.model = pkgutil.resolve_name(model)("MlpPolicy", env, learning_rate=rate, **arguments)

    def make_env(self, size: int, purpose: int) -> EnvpoolVecEnv:
        flags = self.flags
        seed = int(np.random.SeedSequence([flags.seed, purpose]).generate_state(1)[0]) // 4
        options = json.loads(flags.env_kwargs)
        return EnvpoolVecEnv(flags.env_id, size, seed, flags.reward_clip, **options)

    def seconds(self) -> float:
        return time.monotonic() - self.launch_time

    def spent(self, start: float = 0.0) -> float:
        """The share of the steps, or of the time after `start`, whichever is further spent."""
        flags = self.flags
        spans = [(self.num_timesteps, 0, flags.steps), (self.seconds(), start, flags.seconds)]
        shares = [np.interp(now, (first, last), (0, 1)) for now, first, last in spans if last]
        return float(max(shares, default=1))

    def _on_training_start(self) -> None:
        self.start = self.seconds()

    def _on_step(self) -> bool:
        return self.spent() < 1 and not self.signals

    def _on_rollout_start(self) -> None:
        """Rows come between iterations, so that each rate covers both collecting and learning."""
        flags, step = self.flags, self.num_timesteps
        if 0 < flags.eval_every_steps <= step - self.evaluated_step:
            self.log(with_evaluation=True)
        elif step - self.logged_step >= flags.log_every_steps:
            self.log(with_evaluation=False)

    def log(self, with_evaluation: bool) -> list[float]:
        now, step = time.monotonic() - self.eval_seconds, self.num_timesteps
        row = {"step": step, "time": round(self.seconds(), 3)}
        row["train/steps_per_second"] = (step - self.logged_step) / (now - self.logged_at)
        if recent := [value for _, value in self.env.episode_returns[-100:]]:
            row["train/episode_return"] = float(np.mean(recent))
        if eval_returns := self.evaluate() if with_evaluation else []:
            row["eval/return"] = float(np.mean(eval_returns))
        for key, value in self.model.logger.name_to_value.items():
            if key.endswith("_loss") and np.isfinite(value):
                row["loss/" + key.removeprefix("train/").removesuffix("_loss")] = float(value)
        self.logged_step, self.logged_at = step, now
        print(json.dumps(row), file=self.rows)
        print(f"{self.spent():4.0%}  step {step:,}", flush=True)
        return eval_returns

    def evaluate(self) -> list[float]:
        """Deterministic actions, with a fixed quota of episodes for each environment."""
        started, flags = time.monotonic(), self.flags
        env = self.make_env(min(flags.eval_num_envs, flags.eval_episodes), purpose=0)
        quota, returns = np.bincount(np.arange(flags.eval_episodes) % env.num_envs), []
        observation: Any = env.reset()
        while quota.any() and not self.signals:
            if self.normaliser:
                observation = self.normaliser.normalize_obs(observation)
            observation, *_ = env.step(self.model.predict(observation, deterministic=True)[0])
            while env.episode_returns:
                index, value = env.episode_returns.pop()
                if quota[index]:
                    quota[index] -= 1
                    returns.append(value)
        self.eval_seconds += time.monotonic() - started
        self.evaluated_step = self.num_timesteps
        return [] if quota.any() else returns

    def run(self) -> int:
        status, returns = "failed", []
        try:
            self.model.learn(10**15, callback=self, log_interval=None)  # type: ignore[arg-type]
            returns = self.log(with_evaluation=True)
            status = "finished" if returns else "interrupted"
        finally:
            self.rows.close()
            result = {
                "status": status,
                "env_steps": self.num_timesteps,
                "wall_seconds": self.seconds(),
                "compile_seconds": None,
                "eval_seconds": self.eval_seconds,
                "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
                "eval_return_mean": float(np.mean(returns)) if returns else None,
                "eval_returns": returns,
            }
            write_atomically(self.folder / "result.json", json.dumps(result, indent=2).encode())
        return 0 if returns else 128 + self.signals[0]
