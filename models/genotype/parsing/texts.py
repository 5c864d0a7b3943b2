"""Finds the genotype in pasted text, a Python file, JSON or a search log."""

import ast
import json
import re
import textwrap
from pathlib import Path
from typing import Any

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.parsing.benchmarks import NUMBERS_PATTERN, numbers_in
from hvdarts.models.genotype.parsing.forms import cells_from_data, is_genotype
from hvdarts.models.genotype.parsing.literals import LiteralEvaluator, is_genotype_call, parse
from hvdarts.models.genotype.parsing.logs import (
    CALL_PATTERN,
    DICT_PATTERN,
    NB201_PATTERN,
    cells_from_log,
)
from hvdarts.models.genotype.wiring import Cells

MAX_SOURCE_LENGTH, MAX_LOG_BYTES, MAX_LISTED_LENGTH = 1 << 20, 1 << 28, 2000
# Undoes what editors do to pasted text: curly quotes, non-breaking spaces, invisible characters.
_TO_PLAIN_TEXT = str.maketrans("‘’“”\xa0", "''\"\" ", "\ufeff\u200b\x1a")
_DATA_START = re.compile(r"\s*+(?:array)?[(\[{]")
_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_text(path: Path) -> str:
    """Read a genotype file or log as UTF-8, UTF-16 or UTF-32, replacing any undecodable bytes."""
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise ModelError(
                f"it is over the limit of {MAX_LOG_BYTES >> 20} MB. Give only its end."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}.") from None
    # A genotype is ASCII, and a log may hold any stray byte.
    return raw.decode(json.detect_encoding(raw), "replace")


def find_cells(
    text: str, pick: str | None, is_python: bool, notes: list[str]
) -> tuple[Cells, str | None]:
    """Parse the genotype in Python source, JSON or a log, and return (genotype, variable name).

    The name is None unless `text` assigns the genotype to a variable. If there are several
    genotypes, `pick` selects by variable name in Python source, or by number in a log.
    """
    text = (
        _ANSI_COLOUR.sub("", text)
        .translate(_TO_PLAIN_TEXT)
        .replace("\r\n", "\n")
        .replace("\r", "\n")
    )
    text = textwrap.dedent(text) if len(text) <= MAX_SOURCE_LENGTH else text
    if NUMBERS_PATTERN.fullmatch(text):
        return cells_from_data(numbers_in(text), notes), None
    if NB201_PATTERN.search(text) and not CALL_PATTERN.search(text):
        return cells_from_log(text, pick, notes), None
    assigns = re.search(r"(?m)^(?!genotype\b)\w+ *= *(\w+\.)?Genotype *\(", text)
    if is_python or assigns:
        return _from_python(_check_length(text), pick, notes)
    if not CALL_PATTERN.search(text) and _DATA_START.match(text):
        # A log may start with a bracket too, and JSON may hold genotypes further in.
        has_inner_genotype = DICT_PATTERN.search(text, len(text) - len(text.lstrip()) + 1)
        try:
            value = LiteralEvaluator().evaluate(parse(_check_length(text).strip(), "eval").body)
        except ModelError:
            if not has_inner_genotype:
                raise
        else:
            if is_genotype(value) or not has_inner_genotype:
                return cells_from_data(value, notes), None
    return cells_from_log(text, pick, notes), None


def _check_length(text: str) -> str:
    """Return `text`, or raise a ModelError if it is too long to parse as a genotype file."""
    if len(text) > MAX_SOURCE_LENGTH:
        raise ModelError(
            f"it is over the limit of {MAX_SOURCE_LENGTH >> 20} MB for a genotype file."
        )
    return text


def _from_python(text: str, pick: str | None, notes: list[str]) -> tuple[Cells, str]:
    """Find `NAME = Genotype(...)` in Python source, and return (genotype, NAME).

    If there are several such assignments, `pick` is the NAME to take. The source is parsed, not
    run.
    """
    names: dict[str, tuple[ast.expr, Any]] = {}
    genotypes: dict[str, ast.expr] = {}  # Each name, and the call that it stands for.
    for statement in parse(text, "exec").body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        value = statement.value
        call = value if is_genotype_call(value) else genotypes.get(getattr(value, "id", ""))
        used = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        visible = {name: names[name] for name in used if name in names}
        for target in (
            statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        ):
            if isinstance(target, ast.Name):
                names[target.id] = (value, visible)
                genotypes.pop(target.id, None)
                if call is not None:
                    genotypes[target.id] = call
    if not genotypes:
        raise ModelError("it has no line such as NAME = Genotype(...).")
    similar_names = [name for name in genotypes if pick is None or name.lower() == pick.lower()]
    matches = [pick] if pick in genotypes else similar_names
    if len({genotypes[name] for name in matches}) != 1:
        problem = "it holds several genotypes" if pick is None else f"it has no genotype {pick}"
        listed = textwrap.shorten(", ".join(genotypes), MAX_LISTED_LENGTH, placeholder=" …")
        raise ModelError(f"{problem}. Add :NAME to the file name, from: {listed}.")
    return cells_from_data(LiteralEvaluator(names).evaluate(ast.Name(matches[0])), notes), matches[
        0
    ]
