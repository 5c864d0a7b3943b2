"""Tests that a command replaces only its own unchanged outputs, and never a user's file."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from hvdarts import infer, train
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.tools import describe, export, report
from hvdarts.training import trainer
from hvdarts.utils.errors import UsageError
from tests.support import (
    FIXTURES,
    TINY,
    as_args,
    error_message_of,
    folder_contents,
    status,
    train_in_process,
)

# One format with a hidden digest file, and one for each kind of comment.
each_format = pytest.mark.parametrize("name", ["t.csv", "t.tex", "t.HTML"])


def table(name):
    return OutputFile(Path(name), "report")


def assert_refused(output, message="pass --overwrite"):
    """Assert that writing `output` fails, and changes nothing in its folder."""
    before = folder_contents(output.path.parent)
    with pytest.raises(UsageError, match=message):
        output.write("new\n")
    assert folder_contents(output.path.parent) == before


@each_format
def test_only_an_unchanged_output_of_the_same_kind_is_replaced(name):
    output = table(name)
    output.path.touch()  # As mktemp leaves it.
    output.write("first\n")
    output.write("top-1 96.66\n")
    assert_refused(replace(output, kind="predictions"))
    written = output.path.read_bytes()
    for edited in (written.replace(b"96.66", b"96.67"), written + b"x", b"x" + written, b"x"):
        output.path.write_bytes(edited)
        assert_refused(output)
    replace(output, overwrite=True).write("third\n")
    output.write("fourth\n")
    assert output.path.read_text().startswith("fourth\n")


def test_digest_is_a_last_comment_or_a_hidden_file():
    record = f"hvdarts report sha256 {hashlib.sha256(b'<svg/>').hexdigest()}"
    for name in ("t.csv", "t.tex", "t.svg"):
        table(name).write("<svg/>")
    assert folder_contents(".") == {
        "t.csv": b"<svg/>",
        ".t.csv.hvdarts": f"{record}\n".encode(),
        "t.tex": f"<svg/>% {record}\n".encode(),
        "t.svg": f"<svg/>\n<!-- {record} -->\n".encode(),
    }
    assert ElementTree.parse("t.svg").getroot().tag == "svg"


@each_format
def test_output_can_be_replaced_after_a_crash_at_any_point(name, monkeypatch):
    """The folder is copied at each flush, since a crash could leave it in any of those states."""
    Path("paper").mkdir()
    table(f"paper/{name}").write("old\n")
    states = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: states.append(folder_contents("paper")))
        table(f"paper/{name}").write("new\n")
    assert {state[name][:4] for state in states} == {b"old\n", b"new\n"}
    for state in states:
        for file, content in state.items():
            Path(file).write_bytes(content)
        table(name).check()


@each_format
def test_concurrent_writers_never_refuse_each_other(name):
    with table(name).open() as slow:
        slow.write(b"slow\n")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(table(name).write, (f"{n % 5}\n" for n in range(24))))
    assert Path(name).read_text().startswith("slow\n") and table(name).is_unchanged()


def test_file_that_the_user_saves_during_the_command_is_kept():
    with pytest.raises(UsageError, match="--overwrite"), table("t.csv").open():
        Path("t.csv").write_text("mine")
    assert folder_contents(".") == {"t.csv": b"mine"}


def test_link_needs_overwrite_and_its_target_is_kept():
    table("t.tex").write("ours\n")
    Path("link.tex").symlink_to("t.tex")
    assert_refused(table("link.tex"))
    replace(table("link.tex"), overwrite=True).write("new\n")
    assert Path("t.tex").read_text().startswith("ours\n")


def test_overwrite_spares_inputs_and_the_files_of_a_data_set_or_pack():
    def forced(name, *inputs):
        return OutputFile(Path(name), "score", overwrite=True, inputs=inputs)

    Path("data/val").mkdir(parents=True)
    Path("data/val/labels.json").write_text("mine")
    assert_refused(forced("data/val/labels.json", None, "data/../data/val/labels.json"), "an input")
    assert_refused(forced("data/val/labels.json", "data"), "this command's data")
    for text in ("first", "second"):
        forced("data/val/score.json", "data").write(text)
    shutil.copytree(FIXTURES / "pack-2", "pack")
    for name in ("pack.json", "val.index.safetensors", "train-00000.tar"):
        assert_refused(forced(f"pack/{name}"), "belongs to a run or a pack")


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        *(("predict", "--output", name) for name in ("p.csv", "p.jsonl")),
        ("predict", "--features", "f.npy"),
        ("score", "--output", "s.json"),
        ("report", "--output", "r.csv"),
        ("describe", "--output", "c.svg"),
        ("export", "--output", "m.safetensors"),
        *(
            pytest.param(command, "--output", name, marks=pytest.mark.slow)
            for command, name in (("export", "m.onnx"), ("export", "m.pt2"), ("report", "r.html"))
        ),
    ],
)
def test_command_replaces_a_file_only_with_overwrite_or_a_matching_digest(
    command, flag, name, trained, photos, capsys
):
    model = ["--checkpoint", trained, "--no-cuda", "--num-workers", 0]
    main, flags = {
        "predict": (infer.main, [*model, photos / "val/ant/00.jpg"]),
        "score": (infer.main, [*model, "--data", photos]),
        "report": (report.main, [trained.parent]),
        "describe": (describe.main, ["DARTS_V2", "--layers", 1, "--init-channels", 4]),
        "export": (export.main, [trained]),
    }[command]
    flags += [flag, name]
    Path(name).write_text("name,seeds\n")
    assert "--overwrite" in error_message_of(capsys, main, *flags)
    assert folder_contents(".") == {name: b"name,seeds\n"}
    assert main(as_args(*flags, "--overwrite")) == 0
    assert main(as_args(*flags)) == 0
    assert Path(name).read_bytes() != b"name,seeds\n"


def test_checkpoint_format_may_not_collide_with_rotated_checkpoints(photos, capsys):
    flags = [*TINY, "--data", photos, "--save", "run", "--checkpoint-format"]
    for pattern in ("{exp}/checkpoint.{epoch}.pth.tar", "./run/../run/checkpoint.{epoch}.pth.tar"):
        assert "keeps a recent checkpoint" in error_message_of(capsys, train.main, *flags, pattern)
    assert not Path("run").exists()


def test_run_refuses_a_folder_that_another_job_used_during_its_start_up(
    photos, capsys, monkeypatch
):
    flags = [*TINY, "--data", photos, "--max-steps", 1]
    train_in_process(*flags, "--save", "first")
    real_init = trainer.Trainer.__init__

    def init_after_another_job(*arguments):
        shutil.copytree("first", "run")
        real_init(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "__init__", init_after_another_job)
        assert "while this one started" in error_message_of(
            capsys, train.main, *flags, "--save", "run"
        )
    assert folder_contents("run") == folder_contents("first")
    train_in_process(*flags, "--save", "run", "--max-steps", 2)
    assert status("run")["step"] == 2
