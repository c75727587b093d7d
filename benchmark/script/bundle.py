"""`jitrl bundle`: give a file today's runtime and vocabulary, and leave the rest as it is."""

import argparse
import ast
import codecs
from pathlib import Path

from ..errors import UsageError, require
from ..runtime.files import unique_stamp, write_atomically
from .joining import WIDTH, Import, import_block, imports_in, read_module, tail_code
from .sections import Sections, as_text, checksum, split_file

VOCABULARY_TITLE = (
    "# ==== Vocabulary: what an algorithm is handed. It is generated, like the runtime "
)
# What the runtime takes from above, and a file of the first release does not have.
LATER_DEFINITIONS = {
    "SCRIPT": "SCRIPT = Path(__file__).read_bytes()",
    "LEGACY": "LEGACY: dict[str, Any] = {}",
}


def top_level_names(tree: ast.Module) -> dict[str, Import | None]:
    """Each name that a module binds, with the import if it is one."""
    names: dict[str, Import | None] = {each.binds: each for each in imports_in(tree)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for part in ast.walk(
                node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            ):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    names[part.id] = None
    return names


def vocabulary_for(sections: Sections) -> str:
    """With whatever it needs that the file's own header does not provide."""
    module = read_module("vocabulary")
    imported = imports_in(ast.parse(sections.head))
    own_names = top_level_names(ast.parse(sections.own_text))
    pieces = [
        VOCABULARY_TITLE.ljust(WIDTH, "="),
        import_block(module.imports - imported),
        "\n".join(line for name, line in LATER_DEFINITIONS.items() if name not in own_names),
    ]
    return "\n\n".join(filter(None, pieces)) + f"\n\n\n{module.code}\n"


def require_no_clash(path: Path, sections: Sections, code: str) -> None:
    own = top_level_names(ast.parse(sections.own_text))
    runtime = top_level_names(ast.parse(code))

    def is_same_import(name: str) -> bool:
        first, second = own[name], runtime[name]
        if not (first and second):
            return False
        are_packages = not (first.name or first.alias or second.name or second.alias)
        return are_packages or first == second

    taken = sorted(name for name in own.keys() & runtime.keys() if not is_same_import(name))
    require(
        not taken,
        f"{path} defines {', '.join(taken)} above its banner, and the runtime needs that name for "
        "itself. Rename yours.",
    )


def bundled_text(path: Path, sections: Sections) -> str:
    banner = Path(__file__).with_name("banner.txt").read_text(encoding="utf-8")
    code = tail_code()
    require_no_clash(path, sections, code)
    tail = split_file(f"{banner}\n{code}")
    assert tail is not None
    new = Sections(
        head=sections.head,
        vocabulary=vocabulary_for(sections),
        body=sections.body or "\n\n",
        contract=tail.contract,
        runtime=tail.runtime,
    )
    stated = " ".join(map(checksum, new.generated.values()))
    runtime = new.runtime.replace("\n# ====", f"\n# Checksums: {stated}\n# ====", 1)
    return "".join(new._replace(runtime=runtime))


def read_sections(path: Path) -> Sections:
    require(path.is_file(), f"{path} is not a file.")
    try:
        sections = split_file(as_text(path.read_bytes()))
        if sections:
            ast.parse(sections.own_text)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not Python in UTF-8: {error}") from error
    if not sections:
        raise UsageError(f'{path} is no algorithm file: it has no line "# Runtime: the same ...".')
    require(
        sections.vocabulary or "# ==== Vocabulary" not in sections.head,
        f'The vocabulary of {path} must end with its line "Json = ...". Put that back.',
    )
    return sections


def as_saved_before(text: str, earlier: bytes) -> bytes:
    """With the line ends and the mark at the start that the file had."""
    if b"\r\n" in earlier:
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8-sig" if earlier.startswith(codecs.BOM_UTF8) else "utf-8")


def bundle_file(path: Path, force: bool = False) -> bool:
    """Returns whether the file has changed."""
    sections = read_sections(path)
    earlier = path.read_bytes()
    content = as_saved_before(bundled_text(path, sections), earlier)
    if content == earlier:
        return False
    if edited := " and ".join(sections.edited_parts()):
        require(
            force,
            f"The {edited} of {path} has been edited, and bundling would replace that. Move your "
            "change into the algorithm, or give --force, which keeps the old file beside the new.",
        )
        backup = path.with_name(f"{path.name}.{unique_stamp()}.orig")
        write_atomically(backup, earlier)
        print(f"The edited {edited} is kept in {backup}")
    target = path.resolve()
    mode = target.stat().st_mode
    write_atomically(target, content)
    target.chmod(mode)
    return True


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="algorithm files")
    parser.add_argument(
        "--force", action="store_true", help="replace an edited runtime too, and keep a copy"
    )


def bundle(options: argparse.Namespace, _: list[str]) -> int:
    for path in options.files:
        if path.name == "__init__.py":  # as in algos/*.py
            continue
        has_changed = bundle_file(path, options.force)
        print(f"{path} {'now has' if has_changed else 'already has'} today's runtime.")
    return 0
