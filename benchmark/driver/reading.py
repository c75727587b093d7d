"""Read a TOML file that a person wrote, and name the line that is at fault."""

import re
import tomllib
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..spelling import DEEPEST_NESTING
from .flag_values import require_shallow

HINTS = {
    "[\u201c\u201d\u2018\u2019]": 'Use straight quotes: "like this".',
    "[\u00a0\u200b\u2212\u2013]": "It has a special space or dash. Type it again.",
    r"\b(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*None": 'Put it in quotes: "None".',
    r"=\s*\d+,\d": "Write numbers like 1_000_000 and 0.5, and lists like [1, 2].",
    r"^[^=]*:\s": "Write name = value.",
    r'"[^"]*\\': "Write a path with /, or in 'single quotes'.",
    r"=\s*\[?\s*(\d+\s*)?[A-Za-z](?!rue|alse|-?\d)": 'Text needs quotes, as in "10m" or ["ppo"].',
}


def explain(error: ValueError, text: str) -> str:
    """The parser's message, with the line and what people usually mean by such a one."""
    lines = text.rstrip().split("\n")
    stated = re.search(r"at line (\d+)", str(error))
    number = min(int(stated[1]), len(lines)) if stated else len(lines)
    line = lines[number - 1]
    hints = (hint for pattern, hint in HINTS.items() if re.search(pattern, line))
    return f"{error}: `{line.strip():.100}`. {next(hints, '')}".strip()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not TOML in UTF-8. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}).") from error
    # The parser takes minutes over keys with thousands of dots.
    if re.search(rf"(\.[\w-]+){{{4 * DEEPEST_NESTING}}}", text):
        raise UsageError(f"{path} is nested more than {DEEPEST_NESTING} deep.")
    try:
        content = tomllib.loads(text)
    except RecursionError as error:
        raise UsageError(f"{path} is nested more than {DEEPEST_NESTING} deep.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {explain(error, text)}") from error
    require_shallow(str(path), content)
    return content
