"""Reading a study file: which settings each row's search and training get."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdarts.config.options import Options
from hvdarts.config.request import Layer
from hvdarts.nas.options import RETIRED, SearchOptions
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import checked, flag_name, load_toml, option, spellings

COMMANDS: dict[str, type] = {"search": SearchOptions, "train": Options}
MOST_SEEDS, MOST_RUNS, LONGEST_NAME = 1000, 10_000, 60
_RESUMES = "The same command resumes the study."
# Keys that a study cannot pass on, and what to do instead.
_REFUSED = {
    "seed": "Set seeds, the number of searches for each row.",
    "name": "A row has the name in [rows.NAME].",
    "config": "Write that file's settings into this one.",
    "max_steps": "A trial gives no score. Lower epochs or train_fraction.",
    "time_limit": "A study stops cleanly at a signal, and before Slurm's limit.",
    "accept_changed_data": "A row's runs must share their data.",
    "accept_changed_code": "A row's runs must share their code.",
    **dict.fromkeys(("resume", "resume_dir", "reset_exchange_state"), _RESUMES),
    **dict.fromkeys(("save", "dry_run", "launcher", "job"), "It is a flag of hvdarts study."),
}
_TWO_MEANINGS = ("max_mult_adds", "init_from")


@dataclass(frozen=True, kw_only=True)
class Repeats:
    seeds: int = option(3, "Searches for each row.", least=1, most=MOST_SEEDS)
    retrain_seeds: int = option(1, "Trainings of each cell.", least=1, most=MOST_SEEDS)
    latency: bool = option(False, "Time each network for the table.")


@dataclass(frozen=True)
class Row:
    name: str
    repeats: Repeats
    settings: dict[str, Layer]  # By command. A row that is given its network has no "search".
    own: dict[str, Layer]  # Those that the row itself sets.

    @property
    def folder(self) -> str:
        return re.sub(r"^-|[^\w-]+", "_", unicodedata.normalize("NFC", self.name))


# What the top of the file, or a row, sets for each of these.
_TAKERS = COMMANDS | {"repeats": Repeats}
_Level = dict[str, Layer]


def _option_of(taker: str, key: str) -> str | None:
    cls = _TAKERS[taker]
    name = spellings(cls).get(key.replace("-", "_"))
    hidden = taker == "search" and flag_name(name or "") in RETIRED
    return None if hidden else name


def _unknown(key: str, where: str, takers: list[str]) -> UsageError:
    if other := next((taker for taker in _TAKERS if _option_of(taker, key)), None):
        owner = "a row or of the whole study" if other == "repeats" else f"{other}.py"
        return UsageError(f"{where} has no effect there: it is a setting of {owner}. Move it.")
    known = [n for taker in takers for n in spellings(_TAKERS[taker]) if _option_of(taker, n)]
    hint = suggestion(key.lower(), [*known, *COMMANDS, "rows"])
    return UsageError(f"{where} is unknown.{hint or ' Keys are flags of search.py and train.py.'}")


def _settings(table: Layer, prefix: str, takers: list[str], errors: StudyErrors) -> _Level:
    """Each key goes to all of `takers` that have such an option."""
    level: _Level = {taker: {} for taker in _TAKERS}
    for key, value in table.items():
        where = prefix + key[:LONGEST_NAME]
        names = {taker: name for taker in takers if (name := _option_of(taker, key))}
        if advice := _REFUSED.get(key.replace("-", "_")):
            errors.add(f"{where} cannot be set in a study file. {advice}")
            continue
        with errors.noted():
            if len(names) > 1 and names["train"] in _TWO_MEANINGS:
                raise UsageError(
                    f"{where} means one thing to search.py and another to train.py. Move it into "
                    "the search or the train table."
                )
            if not names:
                raise _unknown(key, where, takers)
            for taker, name in names.items():
                if name in level[taker]:
                    raise UsageError(f"{where} sets {name} a second time. Remove one of them.")
                level[taker][name] = checked(_TAKERS[taker], name, value, where)
    return level


def _table(value: Any, where: str, errors: StudyErrors) -> Layer:
    if isinstance(value, dict):
        return value
    errors.add(f"{where} must be a table. Write [{where}], with key = value lines below it.")
    return {}


def _level(table: Layer, prefix: str, commands: list[str], errors: StudyErrors) -> _Level:
    """Its loose keys, and above them those of its tables `search` and `train`."""
    loose = {key: value for key, value in table.items() if key not in COMMANDS}
    level = _settings(loose, prefix, [*commands, "repeats"], errors)
    for command in commands:
        own = _table(table.get(command, {}), prefix + command, errors)
        level[command] |= _settings(own, f"{prefix}{command}.", [command], errors)[command]
    return level


def _row(name: str, table: Layer, shared: _Level, errors: StudyErrors) -> Row:
    where, searches = f"rows.{name[:LONGEST_NAME]}", "search" in table
    commands = list(COMMANDS) if searches else ["train"]
    own = _level(table, f"{where}.", commands, errors)
    settings = {command: shared[command] | own[command] for command in commands}
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        errors.add(f"{where} needs a name of 1 to {LONGEST_NAME} visible characters.")
    if searches and "arch" in own["train"]:
        errors.add(f"{where} has both a search and an arch to train. Remove one of them.")
    if searches:
        settings["train"].pop("arch", None)
    elif not {"arch", "init_from"} & settings["train"].keys():
        errors.add(
            f'{where} has no network. Add search = {{ recipe = "darts" }} or '
            'train = { arch = "DARTS_V2" }.'
        )
    return Row(name, Repeats(**shared["repeats"] | own["repeats"]), settings, own)


def read_rows(path: Path, errors: StudyErrors) -> list[Row]:
    """What is noted as a mistake is left out of them."""
    top = load_toml(path)
    tables = _table(top.pop("rows", {}), "rows", errors)
    shared = _level(top, "", list(COMMANDS), errors)
    if not tables:
        errors.add("There is no row. Add [rows.NAME], with a search or an arch below it.")
    if len(tables) > MOST_RUNS:
        raise UsageError(f"{path} has over {MOST_RUNS:,} rows. Split it into several studies.")
    rows = [
        _row(name, _table(table, f"rows.{name}", errors), shared, errors)
        for name, table in tables.items()
    ]
    folders = Counter(row.folder.casefold() for row in rows)
    for row in rows:
        if folders[row.folder.casefold()] > 1:
            errors.add("these names would share a folder. Rename a row.", f"rows.{row.name}")
    if sum(row.repeats.seeds * row.repeats.retrain_seeds for row in rows) > MOST_RUNS:
        raise UsageError(f"{path} asks for over {MOST_RUNS:,} runs. Lower seeds or retrain_seeds.")
    return rows
