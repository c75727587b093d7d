"""The text of an algorithm file: which parts are its author's, and which were generated."""

import ast
import hashlib
import re
from typing import NamedTuple

VOCABULARY = re.compile(r"^# ==== Vocabulary.*?^Json = [^\n]*\n", re.MULTILINE | re.DOTALL)
CONTRACT = re.compile(r"^(# =+\n)?(# The contract\..*\n(#.*\n)*?)?(?=# Runtime: the same)", re.M)
CHECKSUMS = re.compile(r"^# Checksums: (.*)\n", re.MULTILINE)
LEARNING_VERSION = re.compile(r"^LEARNING_VERSION = (\d+)", re.MULTILINE)

# The first two releases stated neither checksums nor a version.
RELEASED_LEARNING_VERSIONS = {"adce5d66e7d2": 0, "0045ae393966": 1}  # by runtime
RELEASED_CHECKSUMS = {*RELEASED_LEARNING_VERSIONS, "05847ebb1a25", "60a003e1dc16", "91064a6b7db7"}


def checksum(text: str) -> str:
    """Of a generated part, whatever an editor has done to the spaces at its lines' ends."""
    lines = CHECKSUMS.sub("", text).strip().splitlines()
    return hashlib.sha256("\n".join(map(str.rstrip, lines)).encode()).hexdigest()[:12]


class Sections(NamedTuple):
    """Joined in this order, they are the file."""

    head: str  # the author's: the header and the settings
    vocabulary: str
    body: str  # the author's: the algorithm and the presets
    contract: str
    runtime: str

    @property
    def own_text(self) -> str:
        return self.head + self.body

    @property
    def generated(self) -> dict[str, str]:
        return {"vocabulary": self.vocabulary, "contract": self.contract, "runtime": self.runtime}

    def edited_parts(self) -> list[str]:
        """The generated ones that are no longer as they were made."""
        stated = CHECKSUMS.search(self.runtime)
        known = RELEASED_CHECKSUMS | set(stated[1].split() if stated else [])
        parts = self.generated.items()
        return [name for name, text in parts if text and checksum(text) not in known]


def split_file(text: str) -> Sections | None:
    """None if it has no banner. A file of the first release has no vocabulary."""
    contract = CONTRACT.search(text)
    if not contract:
        return None
    above = text[: contract.start()]
    runtime = text[contract.end() :]
    vocabulary = VOCABULARY.search(above)
    if not vocabulary:
        return Sections(above, "", "", contract[0], runtime)
    head = above[: vocabulary.start()]
    body = above[vocabulary.end() :]
    return Sections(head, vocabulary[0], body, contract[0], runtime)


def code_of(text: str) -> str:
    """What it does: without comments, docstrings, layout, or imports that it never uses."""
    tree = ast.parse(text)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    kept = []
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            module = getattr(statement, "module", "")
            for alias in statement.names:
                if (alias.asname or alias.name.partition(".")[0]) in {*used, "*"}:
                    kept.append(f"{module} {ast.dump(alias)}")
        else:
            kept.append(ast.dump(statement))
    return "\n".join(kept)


def as_text(content: bytes) -> str:
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def own_identity(content: bytes) -> str | None:
    """The same for two files that differ only in an unedited runtime. None for any other script."""
    try:
        sections = split_file(as_text(content))
        if not sections:
            return None
        edits = [sections.generated[name] for name in sections.edited_parts()]
        code = "\n".join([code_of(sections.own_text), *edits])
    except (SyntaxError, ValueError, RecursionError):
        return None
    return hashlib.sha256(code.encode()).hexdigest()


def learning_identity(content: bytes) -> str | None:
    """The same for two files that learn the same."""
    own = own_identity(content)
    sections = split_file(as_text(content)) if own else None
    if not sections:
        return None
    stated = LEARNING_VERSION.search(sections.runtime)
    version = stated[1] if stated else RELEASED_LEARNING_VERSIONS.get(checksum(sections.runtime))
    return hashlib.sha256(f"{own} {version}".encode()).hexdigest()
