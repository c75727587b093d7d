"""Join the runtime's modules into the text of a file's vocabulary and tail."""

import ast
import collections
import functools
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

RUNTIME_FOLDER = Path(__file__).parent.parent / "runtime"
WIDTH = 100
TAIL_MODULES = (  # Each imports only those before it, the vocabulary and the algorithm.
    "errors",
    "exchange",
    "streams",
    "files",
    "compiling",
    "sharing",
    "spelling",
    "parsing",
    "process",
    "flags",
    "space_parts",
    "actions",
    "spaces",
    "stored_spaces",
    "faults",
    "steps",
    "goals",
    "user_code",
    "trust",
    "sources/protocol",
    "sources/envpool_source",
    "sources/gymnasium_copy",
    "sources/gymnasium_making",
    "sources/gymnasium_source",
    "sources/jax_source",
    "sources/finding",
    "environment",
    "screen",
    "episodes",
    "acting",
    "evaluation",
    "clock",
    "run_folder",
    "checkpoints",
    "tracking",
    "logger",
    "devices",
    "presets",
    "resolving",
    "program",
    "sharding",
    "history",
    "run",
    "opening",
    "progress_line",
    "training",
    "main",
)


class Import(NamedTuple):
    module: str
    name: str  # empty for `import module`
    alias: str

    @property
    def binds(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]


class Module(NamedTuple):
    docstring: str
    imports: set[Import]  # from outside the runtime
    code: str


def imports_in(tree: ast.Module) -> set[Import]:
    found = set()
    for node in tree.body:
        if isinstance(node, ast.Import):
            found |= {Import(each.name, "", each.asname or "") for each in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module != "__future__":
            found |= {Import(str(node.module), each.name, each.asname or "") for each in node.names}
    return found


@functools.cache
def read_module(name: str) -> Module:
    text = (RUNTIME_FOLDER / f"{name}.py").read_text(encoding="utf-8")
    tree = ast.parse(text)
    statements = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    code = "\n".join(text.splitlines()[statements[-1].end_lineno :])
    return Module(ast.get_docstring(tree) or "", imports_in(tree), code.strip())


def from_import(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"from {module} import (", *(f"    {name}," for name in names), ")"])


def import_lines(imports: set[Import]) -> list[str]:
    plain = []
    names = collections.defaultdict(list)
    for each in sorted(imports):
        renaming = f" as {each.alias}" if each.alias else ""
        if each.name:
            names[each.module].append(each.name + renaming)
        else:
            plain.append(f"import {each.module}{renaming}")
    return plain + [from_import(module, imported) for module, imported in names.items()]


def import_block(imports: set[Import]) -> str:
    """The standard library's, and then the others."""
    standard = {each for each in imports if each.module.split(".")[0] in sys.stdlib_module_names}
    groups = [import_lines(standard), import_lines(imports - standard)]
    return "\n\n".join("\n".join(lines) for lines in groups if lines)


def as_section(name: str) -> str:
    module = read_module(name)
    title = f"# ---- {name}.py ".ljust(WIDTH, "-")
    paragraphs = [
        textwrap.fill(paragraph, WIDTH, initial_indent="# ", subsequent_indent="# ")
        for paragraph in module.docstring.split("\n\n")
    ]
    opens_with_definition = module.code.startswith(("class ", "def ", "@"))
    gap = "\n\n\n" if opens_with_definition else "\n\n"
    return "\n".join([title, *paragraphs]) + gap + module.code


def tail_code() -> str:
    imports = set().union(*(read_module(name).imports for name in TAIL_MODULES))
    sections = "\n\n\n".join(map(as_section, TAIL_MODULES))
    return f"{import_block(imports)}\n\n{sections}\n"
