"""`jitrl bundle`: give a file today's types and core, and leave the rest as it is."""

import argparse
import ast
import codecs
import re
from pathlib import Path

from ..errors import UsageError, require
from ..files import unique_stamp, write_atomically
from .module import shipped_scripts
from .sections import (
    LATER_DEFINITIONS,
    Sections,
    as_text,
    assigned_name,
    master_sections,
    split_file,
)

DEPENDENCY_LIST = re.compile(r"^# dependencies = \[\n", re.MULTILINE)  # of PEP 723


def single_imports(text: str) -> dict[str, str]:
    """Write a text's imports with one name each. Map each such line to the name that it binds."""
    lines = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                line = f"{start}import {ast.unparse(alias)}"
                lines[line] = alias.asname or alias.name.partition(".")[0]
    return lines


def defined_names(text: str) -> set[str]:
    statements = ast.parse(text).body
    return {getattr(node, "name", None) or assigned_name(node) or "" for node in statements} - {""}


def types_for(sections: Sections, master: Sections) -> str:
    """Add to the types the imports and constants that the core needs and the header lacks."""
    shared = ast.parse(master.types + master.core)
    used = {node.id for node in ast.walk(shared) if isinstance(node, ast.Name)}
    present = single_imports(sections.head)
    needed = single_imports(master.head).items()
    lines = [line for line, name in needed if name in used and line not in present]
    own_names = defined_names(sections.own_text)
    lines += [line for name, line in LATER_DEFINITIONS.items() if name not in own_names]
    title, _, code = master.types.partition("\n")
    return "\n".join([title, *([""] if lines else []), *lines, code])


def with_tyro(own_text: str) -> str:
    """Add tyro to the list of dependencies that `uv run` reads, if an earlier release wrote it."""
    if '"tyro' in own_text:
        return own_text
    return DEPENDENCY_LIST.sub(r'\g<0>#     "tyro>=1.0",\n', own_text)


def bundled_text(path: Path, sections: Sections) -> str:
    master = master_sections()
    own_names = defined_names(sections.own_text) | set(single_imports(sections.own_text).values())
    replaced = sorted(own_names & defined_names(master.types + master.core))
    require(not replaced, f"The current core would replace {path}'s own {replaced}. Rename yours.")
    types = types_for(sections, master)
    return with_tyro(sections.head) + types + with_tyro(sections.body or "\n\n") + master.core


def read_sections(path: Path) -> Sections:
    require(path.is_file(), f"{path} is not a file.")
    try:
        text = as_text(path.read_bytes())
        ast.parse(text)
        sections = split_file(text)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as an algorithm file: {error}.") from error
    if not sections:
        raise UsageError(f'{path} is not an algorithm file: it has no line "# ==== Core".')
    return sections


def as_saved_before(text: str, earlier: bytes) -> bytes:
    """Encode with the line ends and the byte order mark that the file had."""
    if b"\r\n" in earlier:
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8-sig" if earlier.startswith(codecs.BOM_UTF8) else "utf-8")


def bundle_file(path: Path, force: bool = False) -> bool:
    """Return whether the file has changed."""
    sections = read_sections(path)
    earlier = path.read_bytes()
    content = as_saved_before(bundled_text(path, sections), earlier)
    if content == earlier:
        return False

    target = path.resolve()
    if target not in shipped_scripts().values():  # Ours follow ppo.py, and have their history.
        edited = " and ".join(sections.edited_parts())
        require(
            force or not edited,
            f"The {edited} of {path} has been edited, and bundling would replace that. Move your "
            "change into the algorithm, or give --force, which keeps the old file beside the new.",
        )
        backup = path.with_name(f"{path.name}.{unique_stamp()}.orig")  # for any comments, too
        write_atomically(backup, earlier)
        print(f"The earlier file is kept as {backup}")
    mode = target.stat().st_mode
    write_atomically(target, content)
    target.chmod(mode)
    return True


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="algorithm files")
    parser.add_argument(
        "--force", action="store_true", help="replace an edited core too, and keep a copy"
    )


def bundle(options: argparse.Namespace, _: list[str]) -> int:
    for path in options.files:
        if path.name == "__init__.py":  # as in algos/*.py
            continue
        has_changed = bundle_file(path, options.force)
        print(f"{path} {'now has' if has_changed else 'already has'} the current core.")
    return 0
