"""The text of an algorithm file: which parts are its author's, and which are the same in all."""

import ast
import functools
import hashlib
import re
from typing import Any, NamedTuple

from ..errors import require
from .module import shipped_scripts

# Each pattern also finds the section's form in the files of earlier releases.
TYPES = re.compile(r"^# ==== (Types|Vocabulary)", re.MULTILINE)
LAST_TYPE = {"Types": "Weights", "Vocabulary": "Json"}  # the name whose assignment ends it
CORE = re.compile(
    r"^# ==== Core|^(# =+\n)?(# The contract\..*\n(#.*\n)*?)?# Runtime: the same", re.MULTILINE
)
LEARNING_VERSION = re.compile(r"^LEARNING_VERSION = (\d+)", re.MULTILINE)
# `jitrl bundle` adds these to the types of a file of the first release.
LATER_DEFINITIONS = {
    "SCRIPT": "SCRIPT = Path(__file__).read_bytes()",
    "LEGACY": "LEGACY: dict[str, Any] = {}",
}
# The fingerprints of what each release shipped, with each core's learning version.
RELEASED_TYPES = {"f98d1eb1acd6", "6fa0034b2310"}
RELEASED_CORES = {"03ee5bd97086": 0, "c3fa3336532b": 1, "29de9d22ab30": 2}


def assigned_name(statement: ast.stmt) -> str | None:
    target = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
    return getattr(target, "id", None)


def outline(node: Any) -> Any:
    """Reduce syntax to what it does, alike for every Python version and every formatter."""
    if isinstance(node, list):
        return [outline(part) for part in node if not is_idle(part)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *((name, outline(value)) for name, value in fields)]


def is_idle(node: Any) -> bool:
    """Recognise a docstring, or the empty text that some versions add to an f-string."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return isinstance(node.value.value, str)
    return isinstance(node, ast.Constant) and node.value == ""


def digest(syntax: Any) -> str:
    return hashlib.sha256(ascii(outline(syntax)).encode()).hexdigest()[:12]


@functools.lru_cache(64)
def fingerprint(section: str) -> str:
    """Hash a shared section's code, without its imports, which a formatter may sort."""
    statements = [
        statement
        for statement in ast.parse(section).body
        if not isinstance(statement, ast.Import | ast.ImportFrom)
        and assigned_name(statement) not in LATER_DEFINITIONS
    ]
    return digest(statements)


class Sections(NamedTuple):
    """Joined in this order, they are the file."""

    head: str  # the author's: the header and the settings
    types: str
    body: str  # the author's: the algorithm and the presets
    core: str

    @property
    def own_text(self) -> str:
        return self.head + self.body

    def edited_parts(self) -> dict[str, str]:
        """Find the shared sections whose code is neither today's nor a release's."""
        today = master_sections()
        known = {
            *RELEASED_TYPES,
            *RELEASED_CORES,
            fingerprint(today.types),
            fingerprint(today.core),
        }
        parts = {"types": self.types, "core": self.core}
        found = {name: fingerprint(text) for name, text in parts.items() if text}
        return {name: value for name, value in found.items() if value not in known}


def split_file(text: str) -> Sections | None:
    """Return None if it has no core. A file of the first release has no types above that."""
    core = CORE.search(text)
    if not core:
        return None
    above = text[: core.start()]
    types = TYPES.search(above)
    if not types:
        return Sections(above, "", "", text[core.start() :])
    rest = above[types.start() :]
    last = LAST_TYPE[types[1]]
    ends = [each.end_lineno for each in ast.parse(rest).body if assigned_name(each) == last]
    if not ends:
        raise ValueError(f'its types must end with the line "{last} = ..."')
    lines = rest.split("\n")
    return Sections(
        head=above[: types.start()],
        types="\n".join(lines[: ends[0]]) + "\n",
        body="\n".join(lines[ends[0] :]),
        core=text[core.start() :],
    )


def as_text(content: bytes) -> str:
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def master_sections() -> Sections:
    """Split ppo.py, which holds the master copy of the types and the core."""
    return split_master(shipped_scripts()["ppo"].read_bytes())


@functools.lru_cache(1)
def split_master(content: bytes) -> Sections:
    sections = split_file(as_text(content))
    assert sections is not None
    return sections


@functools.cache
def unfaithful_tasks() -> str:
    """Read the core's pattern of the ids that early versions of envpool have wrong."""
    statements = ast.parse(master_sections().core).body
    found: Any = next(each for each in statements if assigned_name(each) == "UNFAITHFUL_TASKS")
    return ast.literal_eval(found.value)


def core_functions(core: str) -> dict[str, str]:
    """Hash each function of a core by its name, and each method as Class.method."""
    found = {}
    for node in ast.parse(core).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = digest(node)
        elif isinstance(node, ast.ClassDef):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            found |= {f"{node.name}.{method.name}": digest(method) for method in methods}
    return found


@functools.lru_cache(64)
def edited_functions(script: bytes) -> set[str]:
    text = as_text(script)
    master = master_sections().core
    sections = None if text.endswith(master) else split_file(text)
    if not sections or "core" not in sections.edited_parts():
        return set()
    own = core_functions(sections.core)
    return {name for name, value in core_functions(master).items() if own.get(name) != value}


def require_unedited(script: bytes, names: set[str], user: str) -> None:
    """Refuse a feature that has its own version of some functions, and would ignore their edits."""
    edited = ", ".join(sorted(edited_functions(script) & names))
    require(not edited, f"This file has an edit to {edited}, which {user} would ignore.")


def own_code(text: str) -> list[Any]:
    """List the statements of a text, with each import only if the text itself uses it."""
    tree = ast.parse(text)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    imports = set()
    statements = []
    for statement in tree.body:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            statements.append(statement)
            continue
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) in {*used, "*"}:
                imports.add(f"{getattr(statement, 'module', '')} {alias.name} {alias.asname}")
    return [sorted(imports), statements]


def own_identity(content: bytes) -> str | None:
    """Hash a file alike for any unedited core. Return None for a script of any other kind."""
    try:
        sections = split_file(as_text(content))
        if not sections:
            return None
        return digest([own_code(sections.own_text), sorted(sections.edited_parts().values())])
    except (SyntaxError, ValueError, RecursionError):
        return None


def learning_identity(content: bytes) -> str | None:
    """Hash a file alike for any core with which it learns the same."""
    own = own_identity(content)
    sections = split_file(as_text(content)) if own else None
    if not sections:
        return None
    stated = LEARNING_VERSION.search(sections.core)
    version = stated[1] if stated else RELEASED_CORES.get(fingerprint(sections.core))
    return hashlib.sha256(f"{own} {version}".encode()).hexdigest()
