"""Brax's PPO on MuJoCo Playground, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import BraxFlags as Flags

if __name__ == "__main__":
    sys.exit(main("brax_ppo", "brax:PPO", Flags))
