"""Rows as a booktabs table, in which a name stays plain text under pdfLaTeX."""

import unicodedata

from ..tables import Rows, cells

SPECIAL = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After a row's end, it would open an argument.
    "*": "{*}",
    "±": r"$\pm$",
}
ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma "
)
GREEK += "sigma tau upsilon phi chi psi omega"
SPECIAL |= {chr(0x3B1 + n): f"$\\{name}$" for n, name in enumerate(GREEK.split()) if name != "o"}


def escape_character(character: str) -> str:
    """One that LaTeX's own fonts lack is written as its code, since it would stop the compiler."""
    letter, *marks = list(unicodedata.normalize("NFD", character))
    is_latin = ord(character) < 0x180 and letter.isascii() and set(marks) <= set(ACCENTS)
    if (is_latin and character.isprintable()) or character in "ßøØæÆłŁ":
        return SPECIAL.get(character, character)
    return SPECIAL.get(character, f"{{[}}U+{ord(character):04X}]")


def escape(cell: object) -> str:
    text = unicodedata.normalize("NFC", " ".join(str(cell).split()))
    return "".join(map(escape_character, text)).replace("--", "-{}-").replace("--", "-{}-")


def to_latex(rows: Rows, comment: str) -> str:
    headings, *lines = (" & ".join(map(escape, line)) + r" \\" for line in cells(rows))
    layout = "l" * len(cells(rows)[0])
    table = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", headings, r"\midrule", *lines]
    opening = [f"% {comment}", r"% Needs \usepackage{booktabs}."]
    return "\n".join([*opening, *table, r"\bottomrule", r"\end{tabular}", ""])
