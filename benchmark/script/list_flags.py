"""Which of a script's flags take several values. For any other, several values make a sweep."""

import json
import subprocess
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from types import UnionType

from .module import import_script

SECONDS_TO_ANSWER = 120


def is_list_type(hint: object) -> bool:
    origin = typing.get_origin(hint) or hint
    if origin in (typing.Union, UnionType):
        return any(map(is_list_type, typing.get_args(hint)))
    return origin in (tuple, list, set, frozenset, Sequence)


def ask_for_list_flags(script: Path) -> list[str]:
    """A script that has no `Flags`, or that cannot be loaded, names none."""
    if b"Flags(" not in script.read_bytes():
        return []
    command = [sys.executable, "-P", "-m", __name__, str(script)]
    reply = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=SECONDS_TO_ANSWER
    )
    return [] if reply.returncode else json.loads(reply.stdout.splitlines()[-1])


if __name__ == "__main__":
    hints = typing.get_type_hints(import_script(Path(sys.argv[1])).Flags)
    print(json.dumps([name for name, hint in hints.items() if is_list_type(hint)]))
