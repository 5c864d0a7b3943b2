"""Finding the genotype in pasted text, a Python file, JSON or a search log."""

import ast
import re
import textwrap
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ..errors import ModelError
from ..wiring import Cells
from .forms import cells_from
from .literals import Reader, is_genotype_call, parse

MOST_SOURCE, MOST_LOG, MOST_LINE = 1 << 20, 1 << 28, 1 << 20
MOST_GENOTYPE = 1 << 16
MOST_OFFERED = 12
_AS_TYPED = str.maketrans("‘’“”\xa0", "''\"\" ", "\ufeff\u200b\x1a")
_CALL = re.compile(r"\bGenotype\s{0,9}\(")
_BRACKET = re.compile(r"#[^\n]*|[()]")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_LOG:
            raise ModelError(f"it is over the limit of {MOST_LOG >> 20} MB. Give only its end.")
        raw = path.read_bytes()
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}.") from None
    # A genotype is ASCII, and a log may hold any stray byte: Latin-1 takes them all.
    return str(from_bytes(raw, threshold=99, cp_isolation=["utf_8", "utf_16", "latin_1"]).best())


def find_cells(
    text: str, pick: str | None, is_python: bool, notes: list[str]
) -> tuple[Cells, str | None]:
    """The cells, and their name if the text gives one. `pick` is a name, or a number in a log."""
    text = text.translate(_AS_TYPED).replace("\r\n", "\n").replace("\r", "\n")
    text = textwrap.dedent(text) if len(text) <= MOST_SOURCE else text
    assigns = re.search(r"(?m)^(?!genotype\b)\w+ *= *(\w+\.)?Genotype *\(", text)
    if is_python or assigns:
        return _from_python(_within_limit(text), pick, notes)
    if not _CALL.search(text) and text.lstrip().startswith(("{", "[")):
        tree = parse(_within_limit(text).strip(), "eval")
        return cells_from(Reader().value(tree.body), notes), None
    return _from_log(text, pick, notes), None


def _within_limit(text: str) -> str:
    if len(text) > MOST_SOURCE:
        raise ModelError(f"it is over the limit of {MOST_SOURCE >> 20} MB for a genotype file.")
    return text


def _from_python(text: str, pick: str | None, notes: list[str]) -> tuple[Cells, str]:
    names: dict[str, tuple[ast.expr, Any]] = {}
    genotypes: dict[str, ast.expr] = {}  # Each name, and the call that it stands for.
    for statement in parse(text, "exec").body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        value = statement.value
        call = value if is_genotype_call(value) else genotypes.get(getattr(value, "id", ""))
        used = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        seen = {name: names[name] for name in used if name in names}
        for target in (
            statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        ):
            if isinstance(target, ast.Name):
                names[target.id] = (value, seen)
                genotypes.pop(target.id, None)
                if call is not None:
                    genotypes[target.id] = call
    if not genotypes:
        raise ModelError("it has no line such as NAME = Genotype(...).")
    alike = [name for name in genotypes if pick is None or name.lower() == pick.lower()]
    matches = [pick] if pick in genotypes else alike
    if len({genotypes[name] for name in matches}) != 1:
        problem = "it holds several genotypes" if pick is None else f"it has no genotype {pick}"
        raise ModelError(f"{problem}. Add :NAME to the file name, from: {', '.join(genotypes)}.")
    return cells_from(Reader(names).value(ast.Name(matches[0])), notes), matches[0]


def _call_at(text: str, start: int) -> str | None:
    """The text up to the call's closing bracket; None if the call is cut short."""
    depth = 0
    for bracket in _BRACKET.finditer(text, start, start + MOST_GENOTYPE):
        depth += {"(": 1, ")": -1}.get(bracket[0], 0)
        if bracket[0] == ")" and depth == 0:
            return text[start : bracket.end()]
    return None


def _from_log(text: str, pick: str | None, notes: list[str]) -> Cells:
    if max(map(len, text.split("\n"))) > MOST_LINE:
        raise ModelError(f"it has a line over the limit of {MOST_LINE:,} characters.")
    starts = [found.start() for found in _CALL.finditer(text)]
    if not starts:
        raise ModelError("it holds no Genotype(...), and is not JSON.")

    def read(number: int) -> Cells:
        start = starts[number - 1]
        where = f"the genotype on line {text.count(chr(10), 0, start) + 1}"
        if (call := _call_at(text, start)) is None:
            earlier = f", or add :{number - 1} for the one before" if number > 1 else ""
            raise ModelError(f"{where} is cut short or too long. Give all of it{earlier}.")
        try:
            return cells_from(Reader().value(parse(call, "eval").body), notes)
        except ModelError as error:
            raise ModelError(f"in {where}, {error}" if len(starts) > 1 else str(error)) from None

    if pick is not None:
        if not (pick.isdecimal() and len(pick) < 10 and 1 <= int(pick) <= len(starts)):
            raise ModelError(f"after the colon, give a number from 1 to {len(starts)}.")
        return read(int(pick))
    last = read(len(starts))
    labelled = re.search(r"(?i)genotype\W*$", text[max(starts[-1] - 20, 0) : starts[-1]])
    if not labelled:  # P-DARTS ends with variants of ever fewer skip connections.
        numbers = range(max(1, len(starts) - MOST_OFFERED + 1), len(starts) + 1)
        offers = {read(number): number for number in numbers}
        if len(offers) > 1:
            listed = ", ".join(f":{n} ({_skips(cells)} skip)" for cells, n in offers.items())
            raise ModelError(
                "it ends with several candidates, as a P-DARTS log does. Add one of these to the "
                f"file name, shown with the normal cell's skip connections: {listed}."
            )
    if len(starts) > 1:
        notes.append(f"Took the last of the {len(starts)} genotypes in the log.")
    return last


def _skips(cells: Cells) -> int:
    return sum(name == "skip_connect" for name, _ in cells.normal.edges)
