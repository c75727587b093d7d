"""sb3-contrib's RecurrentPPO, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import RecurrentFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sb3_recurrent_ppo", "sb3_contrib:RecurrentPPO", Flags))
