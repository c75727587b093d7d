"""A booktabs table in which each cell is a name or a number, and all else is a note below."""

import re
import textwrap
import unicodedata
from typing import NamedTuple

from pylatexenc.latexencode import unicode_to_latex

from .summary import decimals_for
from .tables import plain_text

# What pdfLaTeX can set with no package: most of Latin, Greek letters and a few signs.
SETTABLE = re.compile(r"[ -~À-ÏÑ-Ýß-ïñ-ýÿŁłŒœŠšŽžČčĆćŃńŚśŹźŻżŘřĚěŐőŰű\u03b1-ωΓΔΘΛΞΠΣΦΨΩ±°≤≥]")
NOTE_WIDTH = 70  # characters


class Number(NamedTuple):
    """With its 95% interval, which gets two columns of its own."""

    centre: float | None
    low: float | None = None
    high: float | None = None
    least_decimals: int = 1


class PaperRow(NamedTuple):
    names: dict[str, str]  # by heading
    numbers: dict[str, Number]
    remarks: list[str]


def escape(name: str) -> str:
    """Any other character is written as its code, since it would stop the compiler."""
    text = unicodedata.normalize("NFC", " ".join(plain_text(name).split()))
    text = "".join(each if SETTABLE.match(each) else f"[U+{ord(each):04X}]" for each in text)
    escaped = unicode_to_latex(text).replace("|", r"\textbar{}")
    escaped = re.sub(r"[\[*]", r"{\g<0>}", escaped)  # After a row's end, these would be arguments.
    return re.sub(r"-(?=-)", "-{}", escaped)


def number_cells(number: Number | None, has_interval: bool) -> list[str]:
    values: list[float | None] = list(number[:3]) if number else [None] * 3
    decimals = decimals_for(values, number.least_decimals) if number else 0
    cells = ["" if value is None else f"${value:.{decimals}f}$" for value in values]
    return cells if has_interval else cells[:1]


def said_once(rows: list[PaperRow]) -> list[str]:
    """The headings of the names that are the same in all of several rows. One column stays."""
    headings = list(rows[0].names)
    same = [each for each in headings if len({row.names[each] for row in rows}) == 1]
    if len(rows) == 1:
        return [each for each in same if each not in ("Environment", "Algorithm")]
    return same if len(same) < len(headings) else same[1:]


def as_sentence(remark: str) -> str:
    return f"{remark[0].upper()}{remark[1:]}."


def wrapped(note: str) -> list[str]:
    return [escape(line) for line in textwrap.wrap(note, NOTE_WIDTH)]


class PaperTable:
    def __init__(self, rows: list[PaperRow]) -> None:
        self.rows = rows
        self.constant_names = said_once(rows)
        self.name_columns = [each for each in rows[0].names if each not in self.constant_names]
        self.has_interval: dict[str, bool] = {}  # by the heading of each number
        for row in rows:
            for heading, number in row.numbers.items():
                self.has_interval[heading] = (
                    self.has_interval.get(heading) or number.low is not None
                )
        remarks = list(dict.fromkeys(remark for row in rows for remark in row.remarks))
        self.general_remarks = [
            each for each in remarks if all(each in row.remarks for row in rows)
        ]
        self.marked_remarks = [each for each in remarks if each not in self.general_remarks]

    def headings(self) -> list[str]:
        headings = [escape(each) for each in self.name_columns]
        for heading, has_interval in self.has_interval.items():
            headings += [escape(heading), "low", "high"] if has_interval else [escape(heading)]
        return headings

    def cells(self, row: PaperRow) -> list[str]:
        cells = [escape(row.names[each]) for each in self.name_columns]
        numbered = enumerate(self.marked_remarks, 1)
        if marks := ",".join(str(mark) for mark, remark in numbered if remark in row.remarks):
            place = self.name_columns.index("Algorithm") if "Algorithm" in self.name_columns else 0
            cells[place] += rf"\textsuperscript{{{marks}}}"
        for heading, has_interval in self.has_interval.items():
            cells += number_cells(row.numbers.get(heading), has_interval)
        return cells

    def notes(self, about: str) -> list[str]:
        sentences = [about]
        if any(self.has_interval.values()):
            sentences.append("Low and high are the ends of a 95% interval.")
        names = self.rows[0].names
        sentences.append(" ".join(f"{each}: {names[each]}." for each in self.constant_names))
        sentences += map(as_sentence, self.general_remarks)
        lines = [line for sentence in sentences for line in wrapped(sentence)]
        for mark, remark in enumerate(self.marked_remarks, 1):
            first, *rest = wrapped(as_sentence(remark))
            lines += [rf"\textsuperscript{{{mark}}}{first}", *rest]
        return lines


def to_latex(rows: list[PaperRow], about: str) -> str:
    """`about` says what the numbers are."""
    if not rows:
        return f"% {about} There are none.\n"
    table = PaperTable(rows)
    headings = table.headings()
    layout = ("l" * len(table.name_columns)).ljust(len(headings), "r")
    across = rf"\multicolumn{{{len(headings)}}}{{l}}"
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{layout}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
        r"\midrule",
        *(" & ".join(table.cells(row)) + r" \\" for row in rows),
        r"\bottomrule",
        *(rf"{across}{{\footnotesize {note}}} \\" for note in table.notes(about)),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
