"""Load an algorithm file by its path. This starts JAX, so the driver's own process never does."""

import sys
from pathlib import Path
from types import ModuleType

KEPT = ".scripts"  # in a grid, the folder of the copies that its runs are started from
ORIGIN = "origin.txt"  # beside such a copy, the path of the file that was copied


def home_of(script: Path) -> Path:
    """The folder from which a script imports its neighbours, even if it is a grid's kept copy."""
    if script.parent.parent.name == KEPT:
        return Path(script.with_name(ORIGIN).read_text(encoding="utf-8")).parent
    return script.parent


def import_script(script: Path) -> ModuleType:
    module = ModuleType(f"jitrl_script_{len(sys.modules)}")
    module.__file__ = str(script)
    sys.modules[module.__name__] = module  # Dataclasses and flags look their module up by name.
    sys.path.append(str(home_of(script)))
    exec(compile(script.read_bytes(), script, "exec"), vars(module))
    return module
