"""Tests of the figures, of the LaTeX table, and of the manual's examples that produce them."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.benchmark.loading import load_benchmark
from hvdarts.tools.comparison.intervals import random_mean_range
from hvdarts.tools.figures.cells import draw_cells
from hvdarts.tools.figures.charts import Chart, Point, Series, draw_chart
from hvdarts.tools.figures.style import line_style, render, to_svg
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import make_plan
from tests.support import ROOT, run
from tests.tools.test_study import table

HOSTILE = "_$\\x$ <script> 日本"
POINTS = [Point(0, 70, (60, 80), (65, 75)), Point(1, 90, (88, 92), (89, 91))]
CHART = Chart(
    "sweep", "weight", "Top-1", [Series(HOSTILE, 0, POINTS)], "", ["a", "b"], ("Mean", 50)
)


@pytest.mark.parametrize("kind", ["sweep", "scatter", "ranking"])
def test_chart_draws_its_means_intervals_and_reference(kind):
    figure = Figure()
    draw_chart(replace(CHART, kind=kind), figure)
    lines = figure.axes[0].lines
    drawn = {tuple(line.get_xdata() if kind == "ranking" else line.get_ydata()) for line in lines}
    assert drawn == {(70, 90), (60, 80), (88, 92), (65, 75), (89, 91), (50, 50)}


def test_figure_is_a_column_wide_repeatable_and_keeps_names_as_text():
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):  # A user's rc.
        pdf, svg = render(partial(draw_chart, CHART), "pdf", "svg")
    assert [pdf, svg] == render(partial(draw_chart, CHART), "pdf", "svg")
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf) and b"/Type3" not in pdf
    assert HOSTILE in [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_cell_fits_a_column():
    picture = to_svg(partial(draw_cells, "DARTS_V2", resolve_arch("DARTS_V2").cells))
    assert ElementTree.fromstring(picture).get("width") == "234pt"


def test_lines_differ_without_colour():
    looks = {(style["marker"], style["linestyle"]) for style in map(line_style, range(40))}
    assert len(looks) == 40


def test_range_of_a_random_mean_equals_that_of_all_combinations():
    population = [10.0, 54.3, 80.12, 88.0, 88.0, 90.5, 91.61]
    means = [np.mean(cells) for cells in product(population, repeat=4)]
    expected = np.quantile(means, [0.025, 0.975], method="inverted_cdf")
    assert random_mean_range(population, 4) == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 3, 10])
def test_random_cells_seem_better_than_random_one_time_in_forty(count):
    accuracies = list(load_benchmark("nb201-cifar10").accuracies.values())
    means = np.random.default_rng(0).choice(accuracies, (100_000, count)).mean(1)
    low, high = random_mean_range(accuracies, count)
    assert [np.mean(means < low), np.mean(means > high)] == pytest.approx([0.025] * 2, abs=0.003)


def test_manual_shows_the_examples_as_they_are():
    page = (ROOT / "docs/ablation.md").read_text("utf-8")
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    for block, name in zip(blocks, ("low_entropy.py", "ablation.toml"), strict=False):
        assert (ROOT / "examples" / name).read_text("utf-8").endswith(block)
    assert len(blocks) >= 2


def link_examples():
    for name in ("examples", "loaders"):
        Path(name).symlink_to(ROOT / name)


@pytest.mark.slow
def test_readme_study_is_valid():
    link_examples()
    plan = make_plan(Path("examples/nb201.toml"), Path("study"), 1, StudyOptions())
    assert all(f"| {name} |" in (ROOT / "README.md").read_text("utf-8") for name in plan.rows)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_ablation_in_the_manual_runs_and_pdflatex_compiles_all_that_it_writes():
    link_examples()
    study = Path("examples/ablation.toml").read_text().replace("epochs = 4", "epochs = 2")
    Path("ablation.toml").write_text(study.replace("seeds = 3", "seeds = 2\ntrain_fraction = 0.1"))
    run([sys.executable, ROOT / "cli.py", "study", "ablation.toml"])
    assert [row["seeds"] for row in table("runs/ablation")] == ["2"] * 3
    (paper,) = re.findall(r"```latex\n(.*?)```", (ROOT / "docs/ablation.md").read_text(), re.DOTALL)
    figures = sorted(Path("runs/ablation/figures").glob("*.pdf"))
    included = "".join(f"\\par\\noindent\\includegraphics{{{path}}}\n" for path in figures)
    Path("paper.tex").write_text(paper.replace(r"\end{document}", included + r"\end{document}"))
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, input=b"", timeout=120)
    assert len(figures) == 13 and "Overfull" not in Path("paper.log").read_text(errors="replace")
