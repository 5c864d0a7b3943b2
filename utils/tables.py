"""Keeping users' text as text in the tables that we write."""

import re
import unicodedata

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"`": r"\textasciigrave{}", "-": "-{}", "–": "--"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
_MATH = {"±": "pm", "×": "times", "→": "rightarrow", "≤": "leq", "≥": "geq", "λ": "lambda"}
_MATH |= {c: unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"}
_MATH |= {c: unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"} | {"Λ": "Lambda"}
_LATEX |= {sign: f"$\\{name}$" for sign, name in _MATH.items()}  # pdflatex has no text for most.


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return (
        f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
    )


def markdown_text(cell: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#:@]", r"\\\g<0>", " ".join(cell.split()))


def latex_text(cell: str) -> str:
    """A hyphen is special only before another, since two make a dash."""
    return re.sub("[^-]|-(?=-)", lambda sign: _LATEX.get(sign[0], sign[0]), " ".join(cell.split()))
