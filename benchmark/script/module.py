"""Find an algorithm file, and load it. Loading starts JAX, so the driver's process never does."""

import contextlib
import functools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ..errors import RunError, UsageError, require

PathLike = str | os.PathLike[str]

PACKAGE = Path(__file__).parent.parent
PEERS = (
    "sb3_ppo",
    "sb3_sac",
    "sb3_dqn",
    "sb3_maskable_ppo",
    "sb3_recurrent_ppo",
    "sbx_ppo",
    "sbx_sac",
    "sbx_dqn",
    "rejax_ppo",
    "brax_ppo",
)
CORE_VERSION = 4  # the one that the plug-ins work with, as a file states it
KEPT = ".scripts"  # in a grid, the folder of the copies that its runs are started from
ORIGIN = "origin.txt"  # beside such a copy, the path of the file that was copied
NAME_IT = "Name its file with --script, or script= in Python: the run's script.py, if you trust it."


@functools.cache
def shipped_scripts() -> dict[str, Path]:
    installed = PACKAGE / "algos"
    algos = installed if installed.is_dir() else PACKAGE.parent / "algos"
    peers = [PACKAGE / "peers" / f"{peer}.py" for peer in PEERS]
    return {path.stem: path.resolve() for path in [*algos.glob("[a-z]*.py"), *peers]}


def find_script(name: str, folder: Path) -> Path:
    """One of ours by its name, or else a file. A relative path starts at `folder`."""
    known = shipped_scripts()
    script = known.get(name, folder / os.path.expanduser(name))
    require(script.is_file(), f"{name} is neither a file nor one of {', '.join(sorted(known))}.")
    return script.resolve()


def identify(script: Path) -> str:
    """One of ours is the same script wherever jitrl is installed."""
    return script.stem if script in shipped_scripts().values() else str(script)


def home_of(script: Path) -> Path:
    """The folder from which a script imports its neighbours, even if it is a grid's kept copy."""
    origin = script.with_name(ORIGIN)
    if script.parent.parent.name == KEPT and origin.exists():
        return Path(origin.read_text(encoding="utf-8")).parent
    return script.parent


def import_script(script: Path) -> ModuleType:
    content = script.read_bytes()
    module = ModuleType(f"jitrl_script_{len(sys.modules)}")
    module.__file__ = str(script)
    sys.modules[module.__name__] = module  # Dataclasses and flags look their module up by name.
    if str(home_of(script)) not in sys.path:
        sys.path.append(str(home_of(script)))
    exec(compile(content, script, "exec"), vars(module))
    return module


def require_todays_core(script: PathLike, version: object) -> None:
    require(
        version == CORE_VERSION,
        f"{script} does not have the current core, which this needs. If it is a copy of an "
        f"algorithm file, run: jitrl bundle {shlex.quote(str(script))}",
    )


@contextlib.contextmanager
def as_our_errors(module: ModuleType) -> Iterator[None]:
    """Raise a file's errors, whose classes are its own, as the package's."""
    try:
        yield
    except (module.UsageError, UsageError) as error:
        needs_other_file = module.OTHER_FILE in str(error) and NAME_IT not in str(error)
        raise UsageError(f"{error} {NAME_IT}" if needs_other_file else str(error)) from None
    except module.RunError as error:
        raise RunError(str(error)) from None


def take_gpu_memory_as_needed() -> None:
    """Keep JAX from taking 75% of a card, unless the user has chosen a fraction."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def load_version(script: Path, content: bytes) -> ModuleType:
    take_gpu_memory_as_needed()
    module = None
    with contextlib.suppress(SystemExit):  # It is a script that cannot be loaded without running.
        module = import_script(script)
    require_todays_core(script, getattr(module, "CORE_VERSION", None))
    assert module is not None
    module.use_compilation_cache()
    return module


def load_file(name: PathLike) -> ModuleType:
    """A file with today's core: ours by its name, or a path. It is loaded anew if edited."""
    script = find_script(os.fspath(name), Path())
    return load_version(script, script.read_bytes())
