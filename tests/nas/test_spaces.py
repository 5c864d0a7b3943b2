"""Tests of the published search spaces, and of user-defined spaces in TOML files."""

from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdarts import search
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.spaces.catalog import DARTS_CANDIDATES, space_options
from hvdarts.nas.spaces.space import possible_edges
from hvdarts.utils.errors import UsageError
from tests.nas.test_every_recipe import SPACE
from tests.nas.test_search import SMALL, options_for, search_here
from tests.support import error_message_of, read_jsonl


def test_published_spaces_have_their_papers_edges_and_candidates():
    s1 = options_for(space="S1").first_space
    assert s1.shape == (2, 14, 2) and s1.offered[0][12] == ("dil_conv_3x3", "dil_conv_5x5")
    assert s1.offered[1][6] == ("max_pool_3x3", "sep_conv_3x3")
    assert options_for(recipe="drnas", space="s4").first_space.offered[1][0] == (
        "noise",
        "sep_conv_3x3",
    )
    nb201 = options_for(space="nb201")
    assert (nb201.first_space.shape, nb201.layers) == ((1, 6, 5), 15)
    assert nb201.first_space.edges == [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
    assert options_for(nodes=6, space="s2").first_space.shape == (2, 27, 2)


def test_user_defined_space_is_searched_and_identified_by_its_content(photos, capsys):
    Path("own.toml").write_text(SPACE)
    flags = [*SMALL, "--data", photos, "--space", "own.toml", "--save", "run"]
    search_here(*flags, "--max-steps", 1)
    Path("own.toml").write_text(SPACE.replace("sep_conv_3x3", "skip_connect"))
    assert "other settings" in error_message_of(capsys, search.main, *flags)
    Path("own.toml").unlink()
    search_here("--resume", "run", "--data", photos, "--max-steps", 2)
    search_here("--config", "run/config.toml", "--save", "run", "--max-steps", 3)
    first, *_, last = read_jsonl("run")[-1]["weights"]["normal"]
    assert [x for x in first if x is not None] == [1] and sum(filter(None, last)) == pytest.approx(
        1, abs=1e-5
    )
    cell = resolve_arch("run").cells.normal
    assert len(cell.nodes) == 2 and ("sep_conv_3x3", 0) in cell.nodes[0]


# Listing them all is much faster than having Hypothesis build lists without duplicates.
NAMES = st.sampled_from(
    [list(names) for n in range(1, 5) for names in permutations(DARTS_CANDIDATES[1:], n)]
)


@given(st.data(), st.integers(1, 3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_space_file_gives_each_edge_the_candidates_that_it_lists(data, nodes, encoding):
    default, expected = data.draw(NAMES), []
    lines = [f"Nodes = {nodes}", f"candidates = {default}"]
    for kind in ("normal", "REDUCE"):
        lines += ["", f"[{kind}]"]
        for node, source in possible_edges(nodes):
            listed = data.draw(st.none() | NAMES)
            if listed:
                lines.append(f"{source}-{node + 2} = {listed}")
            expected.append(" ".join(listed or default))
    Path("s.toml").unlink(missing_ok=True)  # On ext4, rewriting a file waits for the disk.
    Path("s.toml").write_bytes("\r\n".join(lines).encode(encoding))
    assert space_options("s.toml", 4)["edges"] == tuple(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "normal edge 0-2 no candidates"),
        ("candidate = []", "Did you mean candidates"),
        ("candidates = ['none']", "no operation that a cell can keep"),
        ("candidates = [1]", "list of operations"),
        ("nodes = 400", "from 1 to 12"),
        ("[normal]\n2-2 = ['a']", "is not an edge"),
        ("[normal]\n0-2 = ['a']\n0_2 = ['b']", "twice"),
    ],
)
def test_bad_space_file_is_refused_with_its_fault(text, expected):
    Path("s.toml").write_text(text)
    with pytest.raises(UsageError, match=expected):
        space_options("s.toml", 4)
