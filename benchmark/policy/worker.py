"""The start and the end of a subcommand's own process."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from ..errors import exit_status_of


def serve(work: Callable[..., int]) -> None:
    """The first argument is a file with the work's arguments, as JSON."""
    request = json.loads(Path(sys.argv[1]).read_text())
    sys.exit(exit_status_of(lambda: work(**request)))
