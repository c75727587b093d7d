"""rejax's PPO on a JAX environment, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import RejaxFlags as Flags

if __name__ == "__main__":
    sys.exit(main("rejax_ppo", "rejax:PPO", Flags))
