"""Tests of a study's sweeps, shared searches, baseline and benchmark."""

import json
import re
import shutil
import statistics
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hvdarts.models.genotype.wiring import parse_nb201
from hvdarts.nas.benchmark.loading import load_benchmark
from hvdarts.tools import report
from hvdarts.tools.comparison.control import difference_from_control
from hvdarts.tools.study import command
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.figures import figure_drawings
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import make_plan
from hvdarts.tools.study.rows import read_study
from hvdarts.tools.study.tables import read_results
from hvdarts.utils.errors import UsageError
from tests.nas.test_benchmark import LARGEST
from tests.nas.test_search import search_here
from tests.support import (
    ROOT,
    as_args,
    checkpoint,
    error_message_of,
    read_jsonl,
    running_process,
)
from tests.tools.test_study import FLAGS, TOP, assert_kills_change_no_score, table

METHOD = json.dumps(str(ROOT / "examples/low_entropy.py"))
NB201_TOP = """benchmark = "nb201-cifar10"
data = "{}"
seeds = 2
network = "cifar"
num_workers = 0
cuda = false
[search]
space = "nb201"
init_channels = 4
layers = 3
image_size = 16
global_batch_size = 32
peak_lr = 0.05
arch_learning_rate = 0.05
epochs = 2
"""


def write_study(*parts):
    Path("study.toml").write_text("\n".join(parts))


def rows_of(text):
    write_study(text)
    errors = StudyErrors("study.toml")
    rows = read_study(Path("study.toml"), errors).rows
    errors.raise_if_any()
    return rows


def study_plan():
    return make_plan(Path("study.toml"), Path("study"), 1, StudyOptions())


def found_cell(folder):
    return parse_nb201(json.loads(Path("study", folder, "genotype.json").read_text())["nb201"])


def test_sweep_makes_a_row_for_each_combination_and_routes_each_key():
    rows = rows_of(
        "epochs = 9\nset = { shared = 1 }\n[rows.Ours]\nsearch = { set = { local = 2 } }\n"
        'sweep = { weight = [0, 0.1], train.epochs = [1, 2], "search.wd" = [0.5], nodes = [3] }'
    )
    assert [row.name for row in rows] == [
        f"Ours (weight={weight}, train.epochs={epochs}, search.wd=0.5, nodes=3)"
        for weight, epochs in product((0, 0.1), (1, 2))
    ]
    assert rows[-1].folder == "Ours-nodes=3-search.wd=0.5-train.epochs=2-weight=0.1"
    assignments = ("local=2", "shared=1", "weight=0.1")
    search = {"epochs": 9, "set": assignments, "weight_decay": 0.5, "nodes": 3}
    assert rows[-1].settings == {"search": search, "train": {"epochs": 2}}


def test_baseline_may_spell_a_swept_number_as_the_sweep_does():
    write_study(
        'baseline = "A (a=0.0, b=1e-3)"\n[rows.A]\nsearch = {}', "sweep.a = [0.0]\nsweep.b = [1e-3]"
    )
    study = read_study(Path("study.toml"), StudyErrors("study.toml"))
    assert study.options.baseline == study.rows[0].name == "A (a=0, b=0.001)"


def test_row_without_a_search_sweeps_its_network_and_unprefixed_options():
    rows = rows_of('[rows.A]\nsweep = { arch = ["DARTS_V1", "timm/x"], epochs = [1] }')
    assert [row.settings for row in rows] == [
        {"train": {"arch": arch, "epochs": 1}} for arch in ("DARTS_V1", "timm/x")
    ]


@given(st.lists(st.text("a/. -=$é" + "x" * 3, max_size=60), min_size=1, max_size=5, unique=True))
def test_swept_texts_get_distinct_safe_folders_that_do_not_depend_on_the_others(values):
    def folders(texts):
        sweep = f"sweep = {{ label = {json.dumps(texts)} }}"
        return [row.folder for row in rows_of(f"[rows.A]\nsearch = {{}}\n{sweep}")]

    together = folders(values)
    assert len(set(together)) == len(values) and together[-1:] == folders(values[-1:])
    assert all(name.isascii() and "/" not in name and len(name) < 100 for name in together)


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("epochs = [1, 2]", "Write search.epochs or train.epochs"),
        ("weight = 1", "must be a list of values"),
        ("weight = []", "must be a list of values"),
        ("weight = [1, 1.0]", "lists 1.0 twice"),
        ("weight = [[1]]", "cannot set 'weight'"),
        ("search.epochs = [0]", "must be at least 1"),
        ("train.unrolled = [true]", "a setting of search.py"),
        ("nodes = [1], search.nodes = [2]", "sweeps nodes a second time"),
        ("seed = [1]", "cannot be swept. Set seeds"),
        ("seeds = [1]", "cannot be swept"),
        ("test.epochs = [1]", "must start with search."),
        (", ".join(f"k{i} = [1, 2]" for i in range(200)), "over 1,000 rows"),
        (f"weight = {list(range(1001))}", "over 1,000 rows"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_sweep_is_refused(sweep, expected):
    with pytest.raises(UsageError, match=expected):
        rows_of(f"[rows.A]\nsearch = {{}}\nsweep = {{ {sweep} }}")


def test_errors_of_settings_baseline_and_benchmark_come_before_any_job(photos, launched, capsys):
    Path("both.py").write_text(
        "from hvdarts.nas import *\nclass Both(Method):\n    threshold = Setting(0.5)\n"
    )
    rows = f"""[rows.A]
search = {{ method = {METHOD} }}
sweep = {{ wieght = [1], train.epochs = [1] }}
[rows.B]
search = {{ recipe = "random", space = "s2" }}
[rows.C]
arch = "resnet18"
[rows.D]
arch = "DARTS_V2"
benchmark = "nb201-cifar100"
[rows.E]
search = {{ method = "both.py" }}
sweep = {{ threshold = [0.1] }}
"""
    write_study('baseline = "Z"', NB201_TOP.format(photos), rows)
    message = error_message_of(capsys, command.main, *FLAGS)
    for named in (
        *("Did you mean weight", "the row has no training", "this search finds DARTS cells"),
        *("rows.C: it has no cell", "the row has DARTS cells", "Put it at the top of the file"),
        *("Write set.threshold", "baseline 'Z' is not a row"),
    ):
        assert named in message
    row = f"[rows.A]\nsearch = {{ method = {METHOD} }}"
    write_study("set = { wieght = 1 }", NB201_TOP.format(photos), row)
    assert "set.wieght is a setting of no row" in error_message_of(capsys, command.main, *FLAGS)
    assert not launched and not Path("study").exists()


def test_ablation_in_a_benchmark_trains_nothing_and_a_new_value_runs_only_itself(
    photos, launched, capsys
):
    top, benchmark = NB201_TOP.format(photos), load_benchmark("nb201-cifar10")
    others = f'[rows.Largest]\narch = "{LARGEST}"\n[rows.Random]\nsearch = {{ recipe = "random" }}'
    ours = f"[rows.Ours]\nsearch = {{ method = {METHOD} }}\nsweep = {{ weight = %s }}"
    write_study(top, ours % [5], others)
    assert command.main(FLAGS) == 0 and len(launched) == 4
    assert checkpoint("study/Ours-weight=5/search-1")["options"]["set"] == ("weight=5",)
    row, largest, _ = table()
    scores = [benchmark.accuracy(found_cell(f"Ours-weight=5/search-{seed}")) for seed in (0, 1)]
    assert float(row["benchmark_top1"]) == pytest.approx(statistics.fmean(scores))
    assert float(row["benchmark_top1_std"]) == pytest.approx(statistics.stdev(scores), abs=1e-6)
    assert float(row["vs_random"]) == pytest.approx(statistics.fmean(scores) - 83.68685, abs=1e-4)
    no_higher = sum(other <= score for score in scores for other in benchmark.accuracies.values())
    assert float(row["benchmark_percentile"]) == pytest.approx(100 * no_higher / 2 / 5**6)
    assert (largest["parameters_m"], largest["vs_random_low"]) == ("1.531546", "")
    assert "Validation accuracy on CIFAR-10" in Path("study/table.tex").read_text()

    launched.clear()
    write_study('baseline = "Largest"\nset = { weight = 9 }', top, ours % [5.0, 0], others)
    assert command.main(FLAGS) == 0
    assert launched == ["Ours-weight=0/search-0", "Ours-weight=0/search-1"]
    row, _, largest, _ = table()
    interval = stats.ttest_1samp(scores, 0).confidence_interval()
    expected = [bound - float(largest["benchmark_top1"]) for bound in interval]
    assert [float(row[f"vs_baseline_{end}"]) for end in ("low", "high")] == pytest.approx(expected)
    assert largest["vs_baseline"] == "" and "weight=5" in row["notes"]

    charts = {
        stem: draw.args[0] for stem, draw in figure_drawings(read_results(study_plan())).items()
    }
    sweep = charts["sweep-Ours-weight"]
    assert sweep.categories == ["0", "5"] and list(sweep.series[0].points[1].samples) == scores
    benchmark_rows = [replace(row, is_baseline=False) for row in read_results(study_plan())]
    bar, gain = (
        charts["scores"].series[0].points[0].bounds,
        difference_from_control(benchmark_rows[0], benchmark_rows),
    )
    assert bar == pytest.approx([benchmark.mean + end for end in gain.interval])
    histories = [read_jsonl(f"study/Ours-weight=5/search-{seed}") for seed in (0, 1)]
    for epoch, rows in enumerate(zip(*histories, strict=True)):
        looked_up = [benchmark.accuracy(parse_nb201(row["genotype"])) for row in rows]
        point = charts["curve-search-benchmark_top1"].series[0].points[epoch]
        assert point[:3] == (epoch + 1, statistics.fmean(looked_up), tuple(sorted(looked_up)))
        entropy = charts["curve-method-entropy"].series[0].points[epoch].y
        assert entropy == statistics.fmean(row["method"]["entropy"] for row in rows)

    folders = map(str, sorted(Path("study").glob("Ours*/search-*")))
    flags = ["--benchmark", "nb201-cifar10", "--baseline", "study/Ours-weight=0/search-1"]
    assert report.main([*folders, *flags, "--sort", "name", "--output", "table.csv"]) == 0
    zero, five = table(".")
    gain = statistics.fmean(scores) - float(zero["benchmark_top1"])
    assert float(five["vs_baseline"]) == pytest.approx(gain, abs=1e-5)

    write_study(top, ours % [5], "set = { weight = 1 }", others.replace('random"', 'params"'))
    assert "search.recipe (random then, params now)" in error_message_of(
        capsys, command.main, *FLAGS
    )


def test_study_replaces_only_its_own_figures(launched, capsys):
    top = 'benchmark = "nb201-cifar10"\nseeds = 1'
    row = '[rows.%s]\nsearch = { recipe = "random", space = "nb201" }'
    write_study(top, row % "A")
    assert command.main(FLAGS) == 0
    Path("study/figures/cell-mine.pdf").write_text("mine")
    kept = Path(shutil.copy("study/figures/scores.svg", "study/figures/sweep-kept.svg"))
    write_study(top, row % '"β-é"')
    assert command.main(FLAGS) == 0
    names = sorted(path.name for path in Path("study/figures").glob("[!.]*.pdf"))
    assert names == ["cell-beta-e-seed-0.pdf", "cell-mine.pdf", "scores.pdf", "size.pdf"]
    assert kept.exists() and launched == ["A/search-0"]
    Path("study/figures/size.svg").write_text("edited")
    assert "figures/size.svg exists" in error_message_of(capsys, command.main, *FLAGS)
    assert command.main([*FLAGS, "--overwrite"]) == 0


def test_cell_that_a_users_table_lacks_is_named_and_its_search_is_kept(launched, capsys):
    Path("mine.csv").write_text(f"cell,accuracy\n{LARGEST},90\n")
    row = '[rows.A]\nsearch = { recipe = "random", space = "nb201" }'
    write_study('benchmark = "mine.csv"', "seeds = 1", row)
    message = error_message_of(capsys, command.main, *FLAGS, code=1)
    cell = found_cell("A/search-0").text()
    assert f"lacks the cell {cell}" in message
    Path("mine.csv").write_text(f"cell,accuracy\n{LARGEST},90\n{cell},80\n")
    assert command.main(FLAGS) == 0 and launched == ["A/search-0"]
    assert [table()[0][key] for key in ("benchmark_top1", "vs_random")] == ["80.0", "-5.0"]
    shutil.copy("mine.csv", "study/table.csv")
    write_study('benchmark = "study/table.csv"', "seeds = 1", row)
    assert "is an input" in error_message_of(capsys, command.main, *FLAGS, "--overwrite")


def test_budget_in_a_benchmark_limits_the_benchmarks_network(photos, launched):
    row = '[rows.A]\nsearch = { recipe = "params", max_params = "0.4M", samples = 5 }\nseeds = 1'
    write_study(NB201_TOP.format(photos), row)
    assert command.main(FLAGS) == 0
    costs = json.loads(Path("study/A/search-0/genotype.json").read_text())["costs"]
    assert float(table()[0]["parameters_m"]) * 1e6 == pytest.approx(costs["max_params"])
    assert costs["max_params"] <= 4e5 and "only some of the table's cells" in table()[0]["notes"]


def test_rows_that_differ_only_in_training_share_their_searches(photos, launched, capsys):
    top = TOP.format(photos).replace("seeds = 2", "seeds = 1")
    row = '[rows.A]\nsearch = { recipe = "darts" }\nsweep = { train.weight_decay = %s }'
    first, second, third = (f"A-train.weight_decay={value}" for value in (0, 0.5, 1))
    write_study(top, row % [0, 0.5])
    # The first row's search is cut short, as by a killed job. The second row's job finishes it.
    job = study_plan().jobs[0]
    Path("study", first).mkdir(parents=True)
    assert command.main([*FLAGS, "--job", "1"]) == 0
    for name in ("search-0", "train-0-0"):
        shutil.rmtree(Path("study", first, name))
    search_here(*job.search.arguments, "--max-steps", 1)
    Path("study", second, "search-0").mkdir(parents=True)
    Path("study", second, "search-0/output.txt").write_text("The launcher failed.")
    Path("study", second, ".job-0.lock").touch()
    launched.clear()
    assert command.main([*FLAGS, "--job", "2"]) == 0 == command.main(FLAGS)
    assert launched == [f"{first}/search-0", f"{second}/train-0-0", f"{first}/train-0-0"]
    trained = [checkpoint(f"study/{name}/train-0-0")["options"] for name in (first, second)]
    assert trained[0]["arch"] == trained[1]["arch"] and trained[1]["weight_decay"] == 0.5

    launched.clear()
    shutil.rmtree(Path("study", first))
    write_study(top, row % [1])  # Only a row that the file no longer lists has the search.
    assert command.main(FLAGS) == 0 and launched == [f"{third}/train-0-0"]
    assert table()[0]["name"] == "A (train.weight_decay=1)"


def test_dry_run_counts_a_shared_search_once_and_rows_that_compare_speed_share_none(
    launched, capsys
):
    top = 'benchmark = "nb201-cifar10"\nseeds = 1\n[search]\nrecipe = "random"\nspace = "nb201"'
    rows = "[rows.A]\nsearch = {}\n[rows.B]\nsearch = {}\n[rows.C]\nsearch = {}"
    write_study(top, rows, "sweep = { num_workers = [0, 1] }")
    assert command.main([*FLAGS, "--dry-run"]) == 0
    assert re.findall(r"(\S+) is copied", capsys.readouterr().out) == ["B/search-0"]


def test_benchmark_can_be_added_and_removed_without_repeating_a_run(photos, launched):
    top = NB201_TOP.format(photos).replace("seeds = 2", "seeds = 1")
    training = "[train]\nepochs = 1\nlayers = 3\ninit_channels = 4\nimage_size = 16"
    training += "\nglobal_batch_size = 32"
    rest = training, '[rows.A]\nsearch = { recipe = "random" }'
    for text in (top, top.partition("\n")[2]) * 2:
        write_study(text, *rest)
        assert command.main(FLAGS) == 0
        assert ("benchmark_top1" in table()[0]) == (text == top)
    assert launched == ["A/search-0", "A/train-0-0"]


def real_study(photos):
    """Write a sweep over a method's setting and a training option, and return its command."""
    row = f"[rows.Ours]\nsearch = {{ method = {METHOD} }}"
    sweep = "sweep = { weight = [0, 5], train.weight_decay = [0, 0.1] }"
    write_study(TOP.format(photos).replace("epochs = 1", "epochs = 6"), row, sweep)
    return as_args(sys.executable, ROOT / "cli.py", "study", "study.toml", "--save")


@pytest.mark.slow
def test_sweep_killed_at_random_moments_ends_with_the_same_table_and_figures(photos):
    assert_kills_change_no_score(real_study(photos), kills=9, delays=(0.08, 0.2))
    for name in ("sweep-Ours-weight.pdf", "curve-method-entropy.svg"):
        files = (Path(folder, "figures", name) for folder in ("study", "unbroken"))
        assert len({file.read_bytes() for file in files}) == 1


@pytest.mark.slow
def test_parallel_jobs_run_a_shared_search_once(photos):
    study = [*real_study(photos), "study", "--job"]
    with running_process([*study, 1], "1.txt") as one, running_process([*study, 2], "2.txt") as two:
        assert one.wait(600) == two.wait(600) == 0
    output = Path("1.txt").read_text() + Path("2.txt").read_text()
    assert output.count("search-0: done in") == output.count("search-0: copied from") == 1
