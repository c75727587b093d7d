"""Stable-Baselines3's DQN, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import DQNFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sb3_dqn", "stable_baselines3:DQN", Flags))
