"""Finds the genotypes in a search log or other free text, and by default parses the last."""

import re

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.parsing.forms import cells_from_data
from hvdarts.models.genotype.parsing.literals import LiteralEvaluator, parse
from hvdarts.models.genotype.wiring import NB201_EXAMPLE, Cells, parse_nb201

MAX_LINE_LENGTH, MAX_GENOTYPE_LENGTH, MAX_CONTEXT_LENGTH = 1 << 20, 1 << 16, 200
MAX_CANDIDATES = 12
CALL_PATTERN = re.compile(r"\bGenotype\s{0,9}\(")
DICT_PATTERN = re.compile(
    r"""\{\s{0,99}['"](normal|reduce)(_concat|_n\d\w{1,20}|/\w{1,20})?['"]\s?:"""
)
NB201_PATTERN = re.compile(r"\|(?:\s{0,9}[\w.+-]{1,60} ?~ ?\d{1,3} ?\|(?:\s{0,99}\+\s{0,99}\|)?)++")
_BRACKET = re.compile(r"#[^\n]*|[(){}]")
# A label that ties a genotype to one part of a network: "stage 2", or a key such as "2":
_PART = re.compile(
    r"""(?<![a-z])(?:part|stage|cell|layer|block|group)[ _:#=\[(-]{0,3}(\d+)"""
    r"""|[{,]\s*['"]?(\d+)['"]?\s*:\s*['"]?$""",
    re.IGNORECASE,
)
# What a search prints just before its current cell. AutoDL and DrNAS print a NAS-Bench-201 cell as
# "Structure(4 nodes with |...|)".
_SEARCH_LABEL = re.compile(r"(?i)genotype\W*$|epoch.*$|Structure\(\d nodes with\s*$")
# The benchmark answers a query with the cell's string, followed by this line.
_NB201_ANSWER = re.compile(r"[ \t]*\n.{0,200}?\bdatasets ?: ?\[")
_NEXT_IN_LIST = re.compile(r"""['"]?\s*,\s*['"]?""")


def _genotype_end(text: str, start: int) -> int | None:
    """Return the index in `text` just after the genotype that begins at `start`.

    Return None if the genotype is cut off.
    """
    nb201_match = NB201_PATTERN.match(text, start)
    if nb201_match:
        return nb201_match.end()
    depth = 0
    for bracket in _BRACKET.finditer(text, start, start + MAX_GENOTYPE_LENGTH):
        depth += {"(": 1, "{": 1, ")": -1, "}": -1}.get(bracket[0], 0)
        if bracket[0] in ")}" and depth == 0:
            return bracket.end()
    return None


class _GenotypeLog:
    """Finds and parses the genotypes printed in a search log. They are numbered from 1."""

    def __init__(self, text: str) -> None:
        self.text = text
        pattern = next(
            (form for form in (CALL_PATTERN, NB201_PATTERN) if form.search(text)), DICT_PATTERN
        )
        self.starts = [match.start() for match in pattern.finditer(text)]

    def read(self, number: int, notes: list[str]) -> Cells:
        """Parse and return the log's `number`-th genotype, counting from 1.

        If part of the genotype is ignored, a message that says so is appended to `notes`.
        """
        text, start = self.text, self.starts[number - 1]
        where = f"the genotype on line {text.count(chr(10), 0, start) + 1}"
        end = _genotype_end(text, start)
        if end is None:
            earlier = f", or add :{number - 1} for the one before" if number > 1 else ""
            raise ModelError(f"{where} is cut short or too long. Give all of it{earlier}.")
        try:
            if text[start] == "|":
                return parse_nb201(text[start:end])
            return cells_from_data(
                LiteralEvaluator().evaluate(parse(text[start:end], "eval").body), notes
            )
        except ModelError as error:
            several = len(self.starts) > 1
            raise ModelError(f"in {where}, {error}" if several else str(error)) from None

    def preceding_text(self, number: int) -> str:
        """Return up to two non-empty lines that come just before the log's `number`-th genotype."""
        start = self.starts[number - 1]
        after = (_genotype_end(self.text, self.starts[number - 2]) or 0) if number > 1 else 0
        lines = self.text[max(after, start - MAX_CONTEXT_LENGTH) : start].split("\n")
        return "\n".join([line for line in lines if line.strip()][-2:])

    def is_search_result(self, number: int) -> bool:
        """Return whether the text around the `number`-th genotype shows it to be a search's cell.

        Otherwise it may be one of a list of alternatives.
        """
        end = _genotype_end(self.text, self.starts[number - 1])
        is_answer = end is not None and _NB201_ANSWER.match(self.text, end)
        return bool(is_answer or _SEARCH_LABEL.search(self.preceding_text(number)))

    def part_label(self, number: int) -> str | None:
        """Return the stage or block number printed just before the log's `number`-th genotype.

        Some searches print one genotype for each part of the network, under a label such as "stage
        2". Return None if there is no such label.
        """
        labels = _PART.findall(self.preceding_text(number))
        return "".join(labels[-1]) if labels else None

    def last_parts(self) -> range:
        """Return the positions in the log (counted from 1) of the final network's genotypes.

        Usually the range covers only the last genotype. It is longer if the log ends with a
        separate genotype for each stage of the network.
        """
        # Such genotypes are recognised by commas between them, or by labels such as "stage 2".
        first = last = len(self.starts)
        earliest = max(1, last - MAX_CANDIDATES + 1)
        while first > earliest and _NEXT_IN_LIST.fullmatch(self.preceding_text(first)):
            first -= 1
        labels = [self.part_label(first)]
        while first > earliest and labels[0] and self.part_label(first - 1) not in (None, *labels):
            first -= 1
            labels.append(self.part_label(first))
        return range(first, last + 1)


def cells_from_log(text: str, pick: str | None, notes: list[str]) -> Cells:
    """Return the `pick`-th genotype printed in a search log, or by default the last one.

    If `pick` is None and the log ends with several genotypes, such as one for each stage of the
    network, raise a ModelError that lists the choices.
    """
    if max(map(len, text.split("\n"))) > MAX_LINE_LENGTH:
        raise ModelError(f"it has a line over the limit of {MAX_LINE_LENGTH:,} characters.")
    log = _GenotypeLog(text)
    count = len(log.starts)
    if not count:
        raise ModelError(f"it holds no Genotype(...), no {NB201_EXAMPLE}, and is not JSON.")
    if pick is not None:
        if not (pick.isdecimal() and len(pick) < 10 and 1 <= int(pick) <= count):
            raise ModelError(f"after the colon, give a number from 1 to {count}.")
        return log.read(int(pick), notes)
    last, parts = log.read(count, notes), log.last_parts()
    if len({log.read(number, []) for number in parts}) > 1:
        raise ModelError(
            "its cells seem to be parts of one network, and hvdarts builds a whole network from "
            f"one. Add one of these to the file name: {', '.join(f':{n}' for n in parts)}."
        )
    # P-DARTS ends with variants of ever fewer skip connections, and does not label them.
    if not log.is_search_result(count):
        candidates = {
            log.read(n, []): n for n in range(max(1, count - MAX_CANDIDATES + 1), count + 1)
        }
        if len(candidates) > 1:
            listed = ", ".join(
                f":{n} ({_count_skips(cells)} skip)" for cells, n in candidates.items()
            )
            example = ", as a P-DARTS log does" if last.skeleton == "darts" else ""
            raise ModelError(
                f"it ends with several candidates{example}. Add one of these to the file name, "
                f"shown with the normal cell's skip connections: {listed}."
            )
    first_and_last_part = {log.part_label(1), log.part_label(count)}
    if len(parts) == 1 and None not in first_and_last_part and len(first_and_last_part) > 1:
        raise ModelError(
            "it has genotypes for several stages or parts, and hvdarts builds a whole network "
            f"from one. Add :N to the file name to pick the Nth, such as :{count} for the last."
        )
    if count > 1:
        notes.append(f"Took the last of the {count} genotypes in the log.")
    return last


def _count_skips(cells: Cells) -> int:
    return sum(name == "skip_connect" for name, _ in cells.normal.edges)
