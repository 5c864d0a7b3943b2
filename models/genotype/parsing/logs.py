"""Finding genotypes among other text, and picking one of them."""

import re

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.parsing.forms import cells_from
from hvdarts.models.genotype.parsing.literals import Reader, parse
from hvdarts.models.genotype.wiring import NB201_EXAMPLE, Cells, read_nb201

MOST_LINE, MOST_GENOTYPE, MOST_LEAD = 1 << 20, 1 << 16, 200
MOST_OFFERED = 12
CALL = re.compile(r"\bGenotype\s{0,9}\(")
DICT = re.compile(r"""\{\s{0,99}['"](normal|reduce)(_concat|_n\d\w{1,20}|/\w{1,20})?['"]\s?:""")
NB201 = re.compile(r"\|(?:\s{0,9}[\w.+-]{1,60} ?~ ?\d{1,3} ?\|(?:\s{0,99}\+\s{0,99}\|)?)++")
_BRACKET = re.compile(r"#[^\n]*|[(){}]")
# What stands before the cell of one part of a network: "stage 2", or a key such as "2":
_PART = re.compile(
    r"""(?<![a-z])(?:part|stage|cell|layer|block|group)[ _:#=\[(-]{0,3}(\d+)"""
    r"""|[{,]\s*['"]?(\d+)['"]?\s*:\s*['"]?$""",
    re.IGNORECASE,
)
_NEXT_IN_LIST = re.compile(r"""['"]?\s*,\s*['"]?""")


def _end_of(text: str, start: int) -> int | None:
    """Just after the genotype's closing bracket; None if it is cut short."""
    if whole := NB201.match(text, start):
        return whole.end()
    depth = 0
    for bracket in _BRACKET.finditer(text, start, start + MOST_GENOTYPE):
        depth += {"(": 1, "{": 1, ")": -1, "}": -1}.get(bracket[0], 0)
        if bracket[0] in ")}" and depth == 0:
            return bracket.end()
    return None


class _Log:
    """Genotypes are numbered from 1."""

    def __init__(self, text: str) -> None:
        self.text = text
        pattern = next((form for form in (CALL, NB201) if form.search(text)), DICT)
        self.starts = [found.start() for found in pattern.finditer(text)]

    def read(self, number: int, notes: list[str]) -> Cells:
        text, start = self.text, self.starts[number - 1]
        where = f"the genotype on line {text.count(chr(10), 0, start) + 1}"
        if (end := _end_of(text, start)) is None:
            earlier = f", or add :{number - 1} for the one before" if number > 1 else ""
            raise ModelError(f"{where} is cut short or too long. Give all of it{earlier}.")
        try:
            if text[start] == "|":
                return read_nb201(text[start:end])
            return cells_from(Reader().value(parse(text[start:end], "eval").body), notes)
        except ModelError as error:
            several = len(self.starts) > 1
            raise ModelError(f"in {where}, {error}" if several else str(error)) from None

    def lead(self, number: int) -> str:
        """What introduces a genotype, on its own line and the one before."""
        start = self.starts[number - 1]
        after = (_end_of(self.text, self.starts[number - 2]) or 0) if number > 1 else 0
        lines = self.text[max(after, start - MOST_LEAD) : start].split("\n")
        return "\n".join([line for line in lines if line.strip()][-2:])

    def part(self, number: int) -> str | None:
        marks = _PART.findall(self.lead(number))
        return "".join(marks[-1]) if marks else None

    def last_parts(self) -> range:
        """The genotypes at the end that are a list, or that each name another part."""
        first = last = len(self.starts)
        least = max(1, last - MOST_OFFERED + 1)
        while first > least and _NEXT_IN_LIST.fullmatch(self.lead(first)):
            first -= 1
        seen = [self.part(first)]
        while first > least and seen[0] and self.part(first - 1) not in (None, *seen):
            first -= 1
            seen.append(self.part(first))
        return range(first, last + 1)


def from_log(text: str, pick: str | None, notes: list[str]) -> Cells:
    if max(map(len, text.split("\n"))) > MOST_LINE:
        raise ModelError(f"it has a line over the limit of {MOST_LINE:,} characters.")
    log = _Log(text)
    if not (count := len(log.starts)):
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
    if not re.search(r"(?i)genotype\W*$|epoch.*$", log.lead(count)):
        offers = {log.read(n, []): n for n in range(max(1, count - MOST_OFFERED + 1), count + 1)}
        if len(offers) > 1:
            listed = ", ".join(f":{n} ({_skips(cells)} skip)" for cells, n in offers.items())
            raise ModelError(
                "it ends with several candidates, as a P-DARTS log does. Add one of these to the "
                f"file name, shown with the normal cell's skip connections: {listed}."
            )
    if len(parts) == 1 and None not in (ends := {log.part(1), log.part(count)}) and len(ends) > 1:
        raise ModelError(
            "it has genotypes for several stages or parts, and hvdarts builds a whole network "
            f"from one. Add :N to the file name to pick the Nth, such as :{count} for the last."
        )
    if count > 1:
        notes.append(f"Took the last of the {count} genotypes in the log.")
    return last


def _skips(cells: Cells) -> int:
    return sum(name == "skip_connect" for name, _ in cells.normal.edges)
