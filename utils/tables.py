"""Escapes text so that it can be put safely into a cell of a CSV, Markdown or LaTeX table."""

import re
import unicodedata

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"`": r"\textasciigrave{}", "-": "-{}", "–": "--"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
_MATH = {"±": "pm", "×": "times", "→": "rightarrow", "≤": "leq", "≥": "geq", "λ": "lambda"}
_MATH |= {c: unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"}
_MATH |= {c: unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"} | {"Λ": "Lambda"}
_LATEX |= {sign: f"$\\{name}$" for sign, name in _MATH.items()}  # pdflatex needs math mode.


def escape_formula(cell: str) -> str:
    """Prefix a CSV cell with an apostrophe if a spreadsheet would run it as a formula."""
    return (
        f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
    )


def escape_path(path: str) -> str:
    """Prefix a path in a CSV cell with ./ if a spreadsheet would run it as a formula."""
    return path if escape_formula(path) == path else f"./{path}"


def escape_markdown(cell: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#:@]", r"\\\g<0>", " ".join(cell.split()))


def escape_latex(cell: str) -> str:
    """Escape text for a cell of a LaTeX table."""
    # A hyphen is escaped only before another, since LaTeX would join the two into a dash.
    return re.sub("[^-]|-(?=-)", lambda sign: _LATEX.get(sign[0], sign[0]), " ".join(cell.split()))
