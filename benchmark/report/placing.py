"""Put a report's files in their folder: none of the user's is replaced, and no old one is left."""

import hashlib
import re
from pathlib import Path

from ..errors import require
from ..run_folder import read_json, write_atomically, write_json

MANIFEST = ".jitrl-report.json"  # the hashes that each of the report's files may have
PAGE_TITLE = b"<title>jitrl report</title>"
OLDER_FILES = re.compile(r"(sweep|aggregate)-.*\.(png|pdf)|conditions\.tex")


def hash_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def earlier_files(out: Path, new_names: set[str]) -> set[str]:
    """Those that an earlier report wrote, and that are as it left them."""
    present = [path for path in out.glob("*") if path.is_file()]
    if manifest := read_json(out / MANIFEST):
        listed = [path for path in present if path.name in manifest]
        return {path.name for path in listed if hash_of(path) in manifest[path.name]}
    page = out / "index.html"
    if not page.is_file() or PAGE_TITLE not in page.read_bytes():
        return set()
    # The first two releases kept no list.
    names = {path.name for path in present}
    return {name for name in names if name in new_names or OLDER_FILES.fullmatch(name)}


def place_files(draft: Path, out: Path) -> None:
    new = {path.name: hash_of(path) for path in draft.iterdir()}
    earlier = earlier_files(out, set(new))
    foreign = sorted(name for name in new.keys() - earlier if (out / name).exists())
    require(
        not foreign,
        f"{out} has {', '.join(foreign)}, which no report wrote as it is now. Move that away, or "
        "give another --out.",
    )
    # Both versions are listed first, so that a report that is stopped midway can be repeated.
    either = {name: [hash_of(out / name)] for name in earlier}
    for name, digest in new.items():
        either[name] = [*either.get(name, []), digest]
    write_json(out / MANIFEST, either, is_durable=False)
    for name in earlier - new.keys():
        (out / name).unlink()
    for name in new:
        write_atomically(out / name, (draft / name).read_bytes(), is_durable=False)
    write_json(out / MANIFEST, {name: [digest] for name, digest in new.items()}, is_durable=False)
