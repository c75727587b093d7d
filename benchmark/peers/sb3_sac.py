"""Stable-Baselines3's SAC, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import SACFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sb3_sac", "stable_baselines3:SAC", Flags))
