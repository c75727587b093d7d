"""Load an algorithm file by its path. This starts JAX, so the driver's own process never does."""

import functools
import sys
import tempfile
from pathlib import Path
from types import ModuleType

KEPT = ".scripts"  # in a grid, the folder of the copies that its runs are started from
ORIGIN = "origin.txt"  # beside such a copy, the path of the file that was copied


def home_of(script: Path) -> Path:
    """The folder from which a script imports its neighbours, even if it is a grid's kept copy."""
    if script.parent.parent.name == KEPT:
        return Path(script.with_name(ORIGIN).read_text(encoding="utf-8")).parent
    return script.parent


@functools.cache
def folder_for_workers() -> tempfile.TemporaryDirectory[str]:
    """A process that a file spawns, as for --async-envs, imports it from here by its name."""
    return tempfile.TemporaryDirectory(prefix="jitrl-scripts-")


def import_script(script: Path) -> ModuleType:
    module = ModuleType(f"jitrl_script_{len(sys.modules)}")
    module.__file__ = str(script)
    sys.modules[module.__name__] = module  # Dataclasses and flags look their module up by name.
    sys.path += [
        each for each in (str(home_of(script)), folder_for_workers().name) if each not in sys.path
    ]
    Path(folder_for_workers().name, f"{module.__name__}.py").write_bytes(
        text := script.read_bytes()
    )
    exec(compile(text, script, "exec"), vars(module))
    return module
