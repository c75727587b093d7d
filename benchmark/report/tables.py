"""Rows as CSV, Markdown, HTML or terminal output. In each, a name stays plain text."""

import csv
import html
import io
import re
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Rows = list[dict[str, Any]]
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def plain_text(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return CONTROL_CHARACTERS.sub(" ", text)


def as_cell(value: Any) -> Any:
    if value is None:
        return ""
    return plain_text(value) if isinstance(value, str) else value


def cells(rows: Rows) -> list[list[Any]]:
    """The headings, then each row, with gaps left empty."""
    keys = columns(rows)
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    return [[as_cell(value) for value in line] for line in lines]


def without_empty_columns(rows: Rows) -> Rows:
    filled = [key for key in columns(rows) if any(row.get(key) not in (None, "") for row in rows)]
    return [{key: row.get(key) for key in filled} for row in rows]


def to_csv(rows: Rows) -> str:
    def defuse(cell: Any) -> Any:  # A spreadsheet would run such a name as a formula.
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(defuse, line) for line in cells(rows))
    return text.getvalue()


def to_markdown(rows: Rows) -> str:
    def escape(cell: Any) -> str:
        return re.sub(r"([\\|*_`<>\[\]&$~])", r"\\\1", " ".join(str(cell).split()))

    headings, *lines = ([escape(cell) for cell in line] for line in cells(rows))
    lines = [headings, ["---"] * len(headings), *lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_html(rows: Rows) -> str:
    def tagged(tag: str, line: list[Any]) -> str:
        inner = "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in line)
        return f"<tr>{inner}</tr>\n"

    headings, *lines = cells(rows)
    body = "".join(tagged("td", line) for line in lines)
    return f"<table><thead>{tagged('th', headings)}</thead><tbody>{body}</tbody></table>"


def to_terminal(rows: Rows) -> Table:
    headings, *lines = ([Text(str(cell)) for cell in line] for line in cells(rows))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for line in lines:
        table.add_row(*line)
    return table


def print_table(rows: Rows) -> None:
    """Where the terminal is too narrow for whole words, each row is printed as a list instead."""
    console = Console()
    headings, *lines = cells(rows)
    words = [" ".join(map(str, column)).split() for column in zip(headings, *lines, strict=True)]
    if sum(max(map(len, column)) + 2 for column in words) <= console.width:
        console.print(to_terminal(rows), crop=False)
        return
    width = max(map(len, headings))
    for line in lines:
        for heading, cell in zip(headings, line, strict=True):
            print(f"{heading:{width}}  {cell}".rstrip())
        print()
