"""Tests of the report's standard deviations and confidence intervals against hand arithmetic."""

import math
import shutil

import pytest
import torch

from hvdarts.tools.comparison.intervals import binomial_interval, difference_interval
from tests.support import checkpoint
from tests.tools.test_report_table import edit_test, made, report_text, runs, table  # noqa: F401


def make_scored_run(name, recipe, search, seed, top1, seconds=None):
    """Make a run folder with the given test top-1, whose cell came from a search with seed
    `search`.
    """
    folder = shutil.copytree("control0", f"{name}-{search}-{seed}")
    content = checkpoint(folder)
    content["options"] |= {"name": name, "seed": seed}
    origin = {"recipe": recipe, "seed": search} if recipe else {}
    origin |= {"device_seconds": seconds} if seconds else {}
    content["provenance"]["cell_origin"] = origin
    torch.save(content, f"{folder}/checkpoint.pth.tar")
    edit_test(folder, top1=top1, images=10)
    return folder


def test_binomial_interval_leaves_two_and_a_half_percent_in_each_tail():
    assert binomial_interval(0, 10) == pytest.approx((0, 100 - 100 * 0.025**0.1))
    low, high = (x / 100 for x in binomial_interval(80, 250))
    for p, counts in ((low, range(200, 251)), (high, range(201))):
        tail = sum(math.comb(250, k) * p**k * (1 - p) ** (250 - k) for k in counts)
        assert tail == pytest.approx(0.025)


def test_welch_interval_handles_unequal_and_zero_variances():
    # Only one side varies, so there are 2 degrees of freedom, whose t is 4.3027.
    half = 4.302653 * 2 / math.sqrt(3)
    assert difference_interval([68, 70, 72], [60, 60]) == pytest.approx((10 - half, 10 + half))
    assert difference_interval([70], [60, 61]) is difference_interval([7, 7], [6, 6]) is None


def test_row_shows_its_method_search_cost_deviations_and_difference_from_random():
    # The cells' means are 70, 72 and 74, and each pair of runs is 2 apart.
    ours = [
        make_scored_run(
            "Ours",
            "pc-darts",
            search,
            2 * search + again,
            69.0 + 2 * (search + again),
            3600.0 * search + 1800,
        )
        for search in range(3)
        for again in range(2)
    ]
    control = [
        make_scored_run("Random", "random", search, search, 60.0 + 2 * search)
        for search in range(3)
    ]
    given = [
        make_scored_run("Given", None, 0, seed, top1)
        for seed, top1 in enumerate((61.0, 63.0, 65.0))
    ]
    folders = [*ours, *control, *given, make_scored_run("Once", None, 0, 0, 80.0)]
    first, second, third, fourth = table(*folders)

    names = (
        "searches",
        "seeds",
        "test_top1",
        "search_sd",
        "retrain_sd",
        "search_hours",
        "vs_random",
    )
    assert [float(first[name]) for name in names] == pytest.approx([3, 6, 72, 2, 2**0.5, 1.5, 10])
    half = 2.776445 * math.sqrt(4 / 3 + 4 / 3)  # t at 4 degrees of freedom.
    for row, mean in ((first, 10), (third, 1)):
        bounds = float(row["vs_random_low"]), float(row["vs_random_high"])
        assert bounds == pytest.approx((mean - half, mean + half), abs=1e-5)
    assert [row["method"] for row in (first, second, third)] == ["pc-darts", "random", ""]
    assert (second["vs_random"], second["search_hours"], third["search_sd"]) == ("", "0.0", "")
    assert (
        "not significantly" not in first["notes"]
        and "not significantly different from Random (n = 3 and 3)" in third["notes"]
    )
    assert "too few seeds" in fourth["notes"] and fourth["vs_random_low"] == ""
    bounds = float(fourth["test_interval_low"]), float(fourth["test_interval_high"])
    assert bounds == pytest.approx((44.39, 97.48), abs=0.01) and first["test_interval_low"] == ""
    assert list(first).index("test_chose_epoch") < list(first).index("method")

    text = report_text("md", *folders, "--error", "--columns", "name,vs_random,test_interval")
    assert (
        "-10.00 (-14.53 to -5.47)" in text and "2.52 to 55.61" in text and "too few seeds" in text
    )
    assert report_text("md", *folders) != text  # A report with these columns may be overwritten.
