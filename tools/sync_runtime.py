"""Copy the vocabulary and the runtime of ppo.py over those of the other algorithm files.

python tools/sync_runtime.py [FOLDER]
"""

import re
import sys
from pathlib import Path

VOCABULARY = re.compile(r"^# ==== Vocabulary.*?(?=^# ==== Algorithm)", re.MULTILINE | re.DOTALL)
RUNTIME = re.compile(r"^# The contract\..*", re.MULTILINE | re.DOTALL)


def sync(folder: Path) -> list[Path]:
    """Returns the files that changed."""
    source = (folder / "ppo.py").read_text(encoding="utf-8")
    changed = []
    for path in sorted(folder.glob("[a-z]*.py")):
        text = before = path.read_text(encoding="utf-8")
        for part in (VOCABULARY, RUNTIME):
            original, copy = part.search(source), part.search(text)
            if not (original and copy):
                sys.exit(f"error: {path} and ppo.py must both have a part like {part.pattern}")
            text = text[: copy.start()] + original[0] + text[copy.end() :]
        if text != before:
            path.write_text(text, encoding="utf-8")
            changed.append(path)
    return changed


if __name__ == "__main__":
    algos = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "algos"
    for path in sync(algos):
        print(f"updated {path}")
