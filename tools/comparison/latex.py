"""Renders a report's table as LaTeX that can be pasted into a paper, with notes as footnotes."""

import re
import string
from dataclasses import dataclass, field

from tabulate import tabulate

from hvdarts.tools.comparison.table import ReportTable
from hvdarts.tools.comparison.values import IntervalEstimate, Statistic
from hvdarts.utils.tables import escape_latex

_START = r"""% Needs no package. With booktabs the rules look better, and with graphicx a wide table shrinks to fit.
\begingroup\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}%
\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
"""  # noqa: E501
_SPREAD_NOTE = "Scores are percentages, and ± is the standard deviation over a row's runs."


def _letters(index: int) -> str:
    """Return "a" for 0, "z" for 25, "aa" for 26, and so on."""
    rounds, letter = divmod(index, 26)
    return (_letters(rounds - 1) if rounds else "") + string.ascii_lowercase[letter]


def _as_sentence(note: str) -> str:
    is_setting = "=" in note.partition(" ")[0]  # As in "epochs=50", which must keep its spelling.
    start = note[0] if is_setting else note[0].upper()
    return f"{start}{note[1:].removesuffix('.')}."


@dataclass
class _Footnotes:
    """Gives each distinct note a superscript letter."""

    marks: dict[str, str] = field(default_factory=dict)  # By the note's text.

    def mark(self, note: str) -> str:
        if not note:
            return ""
        return self.marks.setdefault(note, rf"\textsuperscript{{{_letters(len(self.marks))}}}")

    def lines(self) -> list[str]:
        return [f"{mark}\\,{escape_latex(_as_sentence(note))}" for note, mark in self.marks.items()]


def _cell(value: str | Statistic) -> str:
    text = escape_latex(str(value))
    if isinstance(value, IntervalEstimate):
        return re.sub(r"[+-](?=\d)", r"$\g<0>$", text).replace(" to ", ", ")
    return text


def to_latex(table: ReportTable) -> str:
    """Return a fragment with a `tabular` and its footnotes, to put inside a `table` environment."""
    body, footnotes = table.without_notes(), _Footnotes()
    titles = [
        escape_latex(column.short_title or column.title) + footnotes.mark(body.column_note(column))
        for column in body.columns
    ]
    values = list(map(body.cells, table.rows))
    cells = [list(map(_cell, row)) for row in values]
    for row, row_cells in zip(table.rows, cells, strict=True):
        row_cells[0] += footnotes.mark(table.notes(row))
    alignments = ["right" if isinstance(value, Statistic) else "left" for value in values[0]]
    # tabulate's booktabs form would escape our escapes, so its raw form gets the rules.
    tabular = tabulate(cells, titles, "latex_raw", disable_numparse=True, colalign=alignments)
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
        tabular = tabular.replace(r"\hline", rule, 1)
    has_spread = any(getattr(v, "deviation", None) is not None for row in values for v in row)
    remarks = [*table.remarks, _SPREAD_NOTE] if has_spread else table.remarks
    lines = [*map(escape_latex, remarks), *footnotes.lines()]
    notes = "".join(f"\\noindent {line}\\par\n" for line in lines)
    below = f"\\par\\smallskip\\footnotesize\\raggedright\n{notes}" if notes else ""
    return f"{_START}{tabular}}}%\n{below}\\endgroup\n"
