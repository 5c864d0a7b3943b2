"""Keeping users' text as text in the tables that we write."""

import re

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return (
        f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else cell
    )


def markdown_text(cell: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#:@]", r"\\\g<0>", " ".join(cell.split()))


def latex_text(cell: str) -> str:
    special = r"[\\~^<>|\[*&%$#_{}]"
    return re.sub(
        special, lambda found: _LATEX.get(found[0], "\\" + found[0]), " ".join(cell.split())
    )
