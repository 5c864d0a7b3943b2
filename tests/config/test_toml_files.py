"""Tests of the limits on the TOML files that users write: configs, search spaces and studies."""

import tomllib
from pathlib import Path

import pytest

from hvdarts.config.migration import read_config
from hvdarts.nas.options import SearchOptions
from hvdarts.nas.spaces.catalog import space_options
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.rows import read_study
from hvdarts.utils.errors import UsageError
from hvdarts.utils.toml_files import load_toml

FILE = Path("f.toml")
READERS = {
    "config": lambda: read_config(SearchOptions, FILE),
    "space": lambda: space_options(str(FILE), 4),
    "study": lambda: read_study(FILE, StudyErrors(str(FILE))),
}
EXTREME = {
    "dotted key": ("nodes" + ".a" * 200_000 + " = 1", "nested too deeply"),
    "quoted parts": ("nodes" + ' . "a.\\"".\'#\'' * 2000 + " = 1", "nested too deeply"),
    "heading": ("[nodes" + ".a" * 200_000 + "]", "nested too deeply"),
    "key after a string": ('a = """#"\n""""\nnodes' + ".a" * 200_000 + " = 1", "nested too deeply"),
    "short keys in tables": ("nodes = " + "{a.a.a.a.a.a = " * 200 + "1" + "}" * 200, "too deeply"),
    "brackets": ("nodes = " + "[" * 5000, "nested too deeply"),
    "integer": ("nodes = 0x" + "f" * 5000, "64 bits"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("case", EXTREME)
def test_extreme_toml_is_refused_with_the_file_and_the_limit(reader, case):
    text, reason = EXTREME[case]
    FILE.write_text(text)
    with pytest.raises(UsageError, match=rf"f\.toml .*{reason}"):
        READERS[reader]()


@pytest.mark.parametrize(
    "line",
    [
        'note = "\\"DOTS" # DOTS',
        "note = 'DOTS'",
        'note = """a"b\nDOTS"""',
        "note = '''a'b\nDOTS'''",
        f"numbers = [{'0.5, ' * 50}]",
        'rows."A.1".search.recipe = "darts"',
    ],
)
def test_dots_in_strings_comments_and_numbers_are_not_nesting(line):
    text = line.replace("DOTS", "a." * 50)
    FILE.write_text(text)
    assert load_toml(FILE) == tomllib.loads(text)


@pytest.mark.parametrize("reader", ["config", "space"])
def test_a_list_of_over_a_thousand_candidates_is_refused(reader):
    FILE.write_text(f"candidates = {[f'op{i}' for i in range(1001)]}")
    with pytest.raises(UsageError, match=r"f\.toml .*1,001 .*limit of 1,000"):
        READERS[reader]()


def test_a_space_is_limited_in_the_names_of_all_its_edges_together():
    first, second = ([f"{letter}{i}" for i in range(600)] for letter in "ab")
    FILE.write_text(f"candidates = {first}\n[normal]\n0-2 = {second}")
    with pytest.raises(UsageError, match="names 1,200 operations"):
        READERS["space"]()
