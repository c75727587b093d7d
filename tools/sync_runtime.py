"""Copy the runtime part of ppo.py over that of the other algorithm files.

python tools/sync_runtime.py [FOLDER]
"""

import sys
from pathlib import Path

BANNER = "# Runtime: the same text in every algorithm file"


def sync(folder: Path) -> list[Path]:
    """Returns the files that changed."""
    _, banner, runtime = (folder / "ppo.py").read_text(encoding="utf-8").partition(BANNER)
    if not banner:
        sys.exit(f"error: {folder / 'ppo.py'} has no line that begins with {BANNER!r}.")
    changed = []
    for path in sorted(folder.glob("*.py")):
        algorithm, banner, copy = path.read_text(encoding="utf-8").partition(BANNER)
        if banner and copy != runtime:
            path.write_text(algorithm + banner + runtime, encoding="utf-8")
            changed.append(path)
    return changed


if __name__ == "__main__":
    algos = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "algos"
    for path in sync(algos):
        print(f"updated {path}")
