"""Tests that what a study records is true of its runs, and that it loses no file of the user's."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from hvdarts import cli
from hvdarts.models.errors import ModelError
from hvdarts.models.files.migration import read_content
from hvdarts.models.files.storage import serialize
from hvdarts.tools.comparison.results import NoScore
from hvdarts.tools.study import command, launching, run
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import make_plan
from tests.support import FIXTURES, checkpoint, error_message_of, write_photos

TOP = """data = "data"
seeds = 1
init_channels = 2
layers = 3
image_size = 28
network = "cifar"
global_batch_size = 6
peak_lr = 0.05
epochs = 1
num_workers = 0
cuda = false
[train]
auxiliary = false
"""
FLAGS = ["study.toml", "--save", "study"]
CELL = (
    "Genotype(normal=[('{0}', 0), ('skip_connect', 1)], normal_concat=[2], "
    "reduce=[('{0}', 0), ('max_pool_3x3', 1)], reduce_concat=[2])"
)
GIVEN = f'train = {{ arch = "{CELL.format("avg_pool_3x3")}" }}\n'
RANDOM = 'search = { recipe = "random", nodes = 1 }\n'
METHOD = """from hvdarts.nas import Method
class Mine(Method):
    def mixing(self, alpha, draws, progress):
        return alpha.{}
"""
OPERATIONS = """from torch import nn
OPS = {{"mine": lambda C, stride, affine: nn.Conv2d(C, C, 1, stride, bias={})}}
"""


@pytest.fixture(autouse=True)
def data():
    write_photos(Path("data"), counts=(4, 2))


def write_study(rows, top=TOP):
    tables = (f"[rows.{name}]\n{text}" for name, text in rows.items())
    Path("study.toml").write_text(top + "".join(tables))


def plan(**options):
    return make_plan(Path("study.toml"), Path("study"), 1, StudyOptions(**options))


def table(folder="study"):
    return list(csv.DictReader(Path(folder, "table.csv").read_text().splitlines()))


def after_the_check(monkeypatch, change):
    """Call `change` once the study has checked its file, and before its first job."""

    def check_then_change(*arguments):
        checked = make_plan(*arguments)
        change()
        return checked

    monkeypatch.setattr(run, "make_plan", check_then_change)


@pytest.mark.parametrize(
    ("row", "file", "versions", "named"),
    [
        (
            'search = { method = "mine.py", nodes = 1, candidates = ["dil_conv_3x3", "none"] }',
            "mine.py",
            [METHOD.format("sigmoid()"), METHOD.format("softmax(-1)")],
            "method_file",
        ),
        (
            'search = { recipe = "random", space = "space.toml" }',
            "space.toml",
            [f'nodes = 1\ncandidates = ["{name}_pool_3x3"]' for name in ("max", "avg")],
            "space",
        ),
        (
            'train = { arch = "cell.txt" }',
            "cell.txt",
            [CELL.format("max_pool_3x3"), CELL.format("avg_pool_3x3")],
            "arch",
        ),
        pytest.param(
            'search = { recipe = "random", nodes = 1, candidates = ["skip_connect"] }\n'
            'train = { operations = "ops.py" }',
            "ops.py",
            [OPERATIONS.format(True), OPERATIONS.format(False)],
            "operations_file",
            marks=pytest.mark.slow,
        ),
        (f'classes = "classes.txt"\n{GIVEN}', "classes.txt", ["ant\nbee", "ant\ncow"], "data"),
    ],
    ids=["method", "space", "genotype", "operations", "classes"],
)
def test_run_refuses_a_file_that_changed_after_the_check(
    launched, monkeypatch, capsys, row, file, versions, named
):
    Path(file).write_text(versions[0])
    write_study({"A": row})
    after_the_check(monkeypatch, lambda: Path(file).write_text(versions[1]))
    message = error_message_of(capsys, command.main, *FLAGS, code=1)
    assert f"not those that the study checked: {named} (" in message
    assert not list(Path("study").rglob("*.pth.tar"))


@pytest.mark.slow
def test_run_refuses_an_image_that_changed_after_the_check(launched, monkeypatch, capsys):
    other = write_photos(Path("other"), counts=(5, 0)) / "train/ant/04.jpg"
    write_study({"A": GIVEN})
    other.write_bytes(other.read_bytes() + b"\0")
    after_the_check(monkeypatch, lambda: shutil.copy(other, "data/train/ant/00.jpg"))
    assert "study checked: pixels (" in error_message_of(capsys, command.main, *FLAGS, code=1)


@pytest.mark.slow
def test_pretrained_weights_are_needed_only_to_start_their_row(launched, monkeypatch, capsys):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3)
    fetch = "hvdarts.training.start.task_setup.fetch_pretrained_weights"

    def no_hub(spec):
        raise ModelError("The hub is out of reach.")

    rival = 'train = { arch = "timm/test_resnet.r160_in1k", pretrained = true, image_size = 32 }\n'
    top = TOP.replace('network = "cifar"\n', "")
    write_study({"Rival": rival}, top)
    monkeypatch.setattr(fetch, lambda spec: model.state_dict())
    assert command.main(FLAGS) == 0

    write_study({"Rival": rival + "seeds = 2\n", "Cell": GIVEN}, top)
    monkeypatch.setattr(fetch, no_hub)
    assert "Cell" in plan(job=2).rows and "Rival" in plan(job=1).rows
    assert "out of reach" in error_message_of(capsys, command.main, *FLAGS, "--job", 3)
    other = timm.create_model("test_resnet", num_classes=3)
    monkeypatch.setattr(fetch, lambda spec: other.state_dict())
    assert "train.weights (#" in error_message_of(capsys, command.main, *FLAGS, "--job", 3)


def test_finished_runs_are_scored_again_when_the_test_labels_change(launched):
    shutil.move(write_photos(Path("other"), counts=(9, 3)) / "val", "data/test")
    write_study({"A": RANDOM})
    assert command.main(FLAGS) == 0
    folder = Path("study/A/train-0-0")
    weights, before = (folder / "model_best.pth.tar").read_bytes(), table()
    launched.clear()
    shutil.move("data", "moved")
    write_study({"A": RANDOM}, TOP.replace('"data"', '"moved"'))
    assert command.main(FLAGS) == 0 and not launched and table() == before

    shutil.rmtree("study/A/search-0")  # Scoring needs no search.
    Path("moved/test/ant/00.jpg").rename("moved/test/bee/new.jpg")
    assert command.main(FLAGS) == 0 and launched == ["A/train-0-0"]
    assert (folder / "model_best.pth.tar").read_bytes() == weights
    scoring = ["--checkpoint", str(folder / "model_best.pth.tar"), "--data", "moved"]
    scoring += ["--split", "test", "--no-cuda", "--num-workers", "0", "--output", "now.json"]
    assert cli.main(["infer", *scoring]) == 0
    stored, now = (
        json.loads(path.read_text()) for path in (folder / "test.json", Path("now.json"))
    )
    assert (stored["top1"], stored["loss"]) == (now["top1"], pytest.approx(now["loss"]))


@pytest.mark.slow
def test_row_says_why_its_test_split_was_not_scored(launched):
    shutil.move(write_photos(Path("other"), counts=(9, 3)) / "val", "data/test")
    write_study({"A": GIVEN})
    assert command.main(FLAGS) == 0
    for name in ("checkpoint.pth.tar", "model_best.pth.tar"):  # As after --pretrained.
        path = Path("study/A/train-0-0", name)
        content = read_content(path)
        content["provenance"]["trained"]["public_sets"]["items"] = ["ImageNet"]
        path.write_bytes(serialize(content))
    Path("data/test/ant/00.jpg").rename("data/test/ant/n01440764_18.JPEG")
    assert command.main(FLAGS) == 1
    notes = table()[0]["notes"]
    assert "failed: its test split was not scored." in notes
    assert "ImageNet's training images (ant/n01440764_18.JPEG)" in notes


def test_budget_counts_the_classes_of_the_training(launched):
    write_study({"A": 'search = { recipe = "random", nodes = 1, classes = 2, max_params = "1K" }'})
    assert command.main(FLAGS) == 0
    (counted,) = json.loads(Path("study/A/search-0/genotype.json").read_text())["costs"].values()
    assert counted == checkpoint("study/A/train-0-0")["cost"]["parameters"]


@pytest.fixture
def failing(monkeypatch):
    """Make every run fail at once, and return a list of the started runs' folders."""
    folders = []

    def fail(words, *_):
        folders.append(words[-1].removeprefix("--save=study/"))
        return 1

    monkeypatch.setattr(launching, "_run_process", fail)
    monkeypatch.setattr(run, "write_results", lambda *_: None)  # They take most of the time.
    return folders


def test_job_keeps_its_number_when_rows_and_seeds_change(failing, capsys):
    write_study({"A": GIVEN + "seeds = 2\n", "B": GIVEN})  # A, B, then seed 1 of A.
    assert command.main([*FLAGS, "--job", "1"]) == 1
    write_study({"New": GIVEN, "A": GIVEN + "seeds = 3\n"})
    numbers = {str(job.trainings[0]): job.number for job in plan().jobs}
    assert numbers == {"A/train-0-0": 1, "A/train-1-0": 3, "New/train-0-0": 4, "A/train-2-0": 5}
    assert command.main([*FLAGS, "--job", "2"]) == 0 and failing == ["A/train-0-0"]
    assert "Job 2 is no longer in" in capsys.readouterr().out


def test_later_command_knows_which_runs_failed(failing):
    write_study({"A": RANDOM, "B": GIVEN})
    assert command.main([*FLAGS, "--job", "1"]) == 1
    later = plan()
    first, second = (later.why_not_done(job, job.trainings[0]) for job in later.jobs)
    assert first.kind == "failed" and first.reason.startswith("Its search failed: it ended with")
    assert second == NoScore("unfinished", "not started")


@pytest.mark.parametrize(
    "name",
    ["A/settings.json", "A/train-0-0/output.txt", "job_numbers.json", "study.log", "table.csv"],
)
def test_file_of_the_users_is_refused_unless_overwrite_is_given(failing, capsys, name):
    write_study({"A": GIVEN})
    path = Path("study", name)
    path.parent.mkdir(parents=True)
    path.write_text('{"version": 1, "lens": 50}\n')
    message = error_message_of(capsys, command.main, *FLAGS)
    assert str(path) in message and "--overwrite" in message
    assert [file for file in Path("study").rglob("*") if file.is_file()] == [path]
    assert path.read_text() == '{"version": 1, "lens": 50}\n'
    assert command.main([*FLAGS, "--overwrite"]) == 1 and failing == ["A/train-0-0"]


def test_edited_record_is_kept_when_the_study_must_replace_it(failing):
    write_study({"A": GIVEN})
    command.main(FLAGS)
    record = Path("study/A/settings.json")
    edited = json.dumps(json.loads(record.read_text()) | {"why": "my note"})
    record.write_text(edited)
    write_study({"A": GIVEN + "weight_decay = 0.1\n"})
    assert command.main(FLAGS) == 1 and "weight_decay" in record.read_text()
    assert Path("study/A/settings.old-1.json").read_text() == edited


def test_older_study_keeps_its_tables_and_its_defaults_also_for_new_rows(failing):
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    Path("study/table.csv").write_text("name,notes\nStaged,corrected by hand\n")
    with Path("study.toml").open("a") as file:
        file.write(f"[rows.New]\n{GIVEN}")
    assert command.main([*FLAGS, "--job", "2"]) == 1
    assert "corrected by hand" in Path("study/table.old-1.csv").read_text()
    runs = [run for job in plan().jobs for run in job.runs]
    assert {run.settings["group_by"] for run in runs} == {"none"}
    assert runs[0].settings["recipe_version"] == 1 and "final_classes" not in runs[0].settings


def test_older_row_that_continues_a_search_with_a_users_method_resumes():
    """The hash of the continued search then included a file of hvdarts, and is now another."""
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    shutil.copytree("user-study/Fair/search-0", "base")
    shutil.rmtree("study")
    shutil.move("user-study", "study")
    text = Path("user-study.toml").read_text()
    Path("study.toml").write_text(text.replace("nodes = 1", 'nodes = 1, init_from = "base"'))
    record = json.loads(Path("study/Fair/settings.json").read_text())
    record["search"]["settings"]["init_from"] = "base"
    record["search"]["inputs"]["weights"] = "#0123abcd"
    Path("study/Fair/settings.json").write_text(json.dumps(record))
    (job,) = plan().jobs
    assert job.search.settings["init_from"] == "base"


def test_checking_a_file_of_very_many_unknown_keys_ends_early(capsys):
    Path("study.toml").write_text("".join(f"k{number} = 1\n" for number in range(600)))
    assert "has over 500 mistakes" in error_message_of(capsys, command.main, *FLAGS)
