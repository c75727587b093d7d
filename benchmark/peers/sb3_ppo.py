"""Stable-Baselines3's PPO, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import PPOFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sb3_ppo", "stable_baselines3:PPO", Flags))
