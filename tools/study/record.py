"""settings.json: what a row's runs were started with, so that no other run joins them."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from hvdarts.config.options import MachineOptions, OperatingOptions
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.models.provenance import digest_of
from hvdarts.runfolder.ownership import LOCK
from hvdarts.tools.study.preflight import CheckedRow, CheckedRun
from hvdarts.tools.study.rows import COMMANDS
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.files import is_locked, write_result
from hvdarts.utils.options import shown

RECORD_FILE, RECORD_VERSION = "settings.json", 1
Record = dict[str, dict[str, dict[str, Any]]]  # By command: its "settings" and its "inputs".
# These leave the scores as they are, or name a file whose content is among the inputs.
_FREE = {field.name for group in (MachineOptions, OperatingOptions) for field in fields(group)}
_FREE -= {"precision", "fp16_allreduce", "eval_steps", "gradient_predivide_factor"}
_FREE |= {"kernels", "grad_checkpointing"}
_FREE |= {"note", "data", "train_dir", "val_dir", "val_labels", "encoding", "arch", "operations"}


def _inputs(run: CheckedRun, stand_in: bool) -> dict[str, str]:
    """Of a training on a `stand_in` cell, only the data is the real one's."""
    facts = run.provenance.facts() | {"space": f"#{digest_of([str(run.edges)])[:8]}"}
    return {k: v for k, v in facts.items() if k in ("data", "pixels", "shrunk") or not stand_in}


def record_of(own: CheckedRow) -> Record:
    record = {
        command: {
            "settings": {key: value for key, value in settings.items() if key not in _FREE},
            "inputs": _inputs(own.runs[command], command == "train" and "search" in own.runs),
        }
        for command, settings in own.row.settings.items()
    }
    return json.loads(json.dumps(record))  # As it will be read back.


def _read(home: Path) -> Record | None:
    if not (path := home / RECORD_FILE).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == RECORD_VERSION:
            return {
                command: {part: dict(stored[command][part]) for part in ("settings", "inputs")}
                for command in COMMANDS
                if command in stored
            }
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UsageError(
        f"{path} is not a study's record, or is that of a newer hvdarts. Choose another --save."
    )


def _bound(home: Path) -> list[str]:
    """The commands whose settings have left a result, or are about to."""

    def has_begun(run: Path) -> bool:
        kept = (run / GENOTYPE_FILE).exists() or any(run.glob("*.pth.tar"))
        return kept or ((run / LOCK).exists() and is_locked(run / LOCK))

    if any(map(has_begun, home.glob("train-*-*/"))) or any(map(is_locked, home.glob(".job-*"))):
        return list(COMMANDS)
    return ["search"] * any(map(has_begun, home.glob("search-*/")))


def _changes(command: str, then: Record, now: Record) -> list[str]:
    if command not in then or command not in now:
        return [f"whether it has a {command}"] * ((command in then) != (command in now))

    def text(value: object) -> str:
        return shown(tuple(value) if isinstance(value, list) else value)

    old, new = then[command], now[command]
    keys = [("settings", key) for key in old["settings"] | new["settings"]]
    keys += [("inputs", key) for key in old["inputs"] if key in new["inputs"]]
    return [
        f"{command}.{key} ({text(old[part].get(key))} then, {text(new[part].get(key))} now)"
        for part, key in keys
        if old[part].get(key) != new[part].get(key)
    ]


def require_unchanged(home: Path, now: Record) -> None:
    """Call it while this process holds no job's lock: asking would give that up."""
    then, bound = _read(home), _bound(home)
    if then is None and bound:
        raise UsageError(f"{home} holds runs that no study made. Choose another --save.")
    if changes := [text for command in bound for text in _changes(command, then or {}, now)]:
        only_training = not _changes("search", then or {}, now) and "search" in now
        raise UsageError(
            f"it has changed since its runs began: {some(changes)}. Undo that, give the row "
            f"another name, or remove {home / 'train-*' if only_training else home}."
        )


def write_record(home: Path, record: Record) -> None:
    text = json.dumps({"version": RECORD_VERSION} | record, indent=2)
    write_result(home / RECORD_FILE, text + "\n")
