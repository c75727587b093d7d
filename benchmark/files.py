"""Writing a file whole, naming a run, and the folder for caches."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

Record = dict[str, Any]  # values by name
FORMAT = 1  # of the run folder and its checkpoints


@contextlib.contextmanager
def atomic_file(path: Path, is_durable: bool = True) -> Iterator[BinaryIO]:
    """The path has its old content or all of the new, always. If durable, after a power cut too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, is_durable: bool = True) -> None:
    with atomic_file(path, is_durable) as file:
        file.write(content)


def read_json(path: Path) -> Record:
    """Empty if the file is missing or is not a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def file_name(text: str) -> str:
    """Safe on any file system, and different for different texts."""
    joined = text.replace(" ", ",")
    safe = re.sub(r"^[.-]|[^\w.,=+-]", "_", joined, flags=re.ASCII)
    if safe == joined and len(safe) <= 100:
        return safe
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{safe[:100]}-{digest[:6]}"


def unique_stamp() -> str:
    return time.strftime("%Y%m%d-%H%M%S__") + os.urandom(3).hex()


def default_run_dir(env_id: str, name: str, seed: int) -> str:
    return f"runs/{file_name(env_id)}__{file_name(name)}__{seed}__{unique_stamp()}"


def cache_folder(purpose: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "jitrl", purpose)
