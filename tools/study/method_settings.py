"""Gives each row of a study the values of `set` that its search method has settings for."""

from hvdarts.nas.method import Method
from hvdarts.nas.method_settings import complete_settings, declared_settings
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.keys import COMMANDS, option_of
from hvdarts.tools.study.rows import StudyFile, StudyRow
from hvdarts.utils.assignments import from_assignments, to_assignments
from hvdarts.utils.errors import UsageError, suggestion


def settings_of_row(row: StudyRow, method: type[Method], name: str) -> tuple[str, ...]:
    """Return the value of each setting of a row's method, which is called `name`.

    A setting at the top of the file applies only to the methods that have it.
    """
    declared = declared_settings(method)
    local = from_assignments(row.local_settings["search"].get("set", ()))
    for key in row.point.values if row.point else ():
        if key in declared and any(option_of(command, key) for command in COMMANDS):
            raise UsageError(
                f"the swept key {key} is both a flag and a setting of {name}. Write set.{key} for "
                f"the setting, or put search. or train. before it for the flag."
            )
    given = from_assignments(row.settings["search"].get("set", ()))
    applicable = {key: text for key, text in given.items() if key in declared or key in local}
    return complete_settings(method, to_assignments(applicable), name)


def refuse_unused_settings(study: StudyFile, rows: list[StudyRow], errors: StudyErrors) -> None:
    """Record an error for each name in the shared `set` that no row's method has."""
    assignments = (text for row in rows for text in row.settings.get("search", {}).get("set", ()))
    known = from_assignments(assignments)
    for name in study.shared_method_settings:
        if name not in known:
            errors.add(
                f"set.{name} is a setting of no row's method. Their settings are: "
                f"{', '.join(known) or 'none'}.{suggestion(name, known)}"
            )
