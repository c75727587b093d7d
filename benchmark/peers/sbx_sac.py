"""SBX's SAC, behind our flags and run folder."""

import sys

from jitrl.peers.launch import main
from jitrl.peers.settings import DelayedSACFlags as Flags

if __name__ == "__main__":
    sys.exit(main("sbx_sac", "sbx:SAC", Flags))
