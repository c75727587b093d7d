"""sb3-contrib's MaskablePPO, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import MaskableFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sb3_maskable_ppo", "sb3_contrib:MaskablePPO", Flags))
