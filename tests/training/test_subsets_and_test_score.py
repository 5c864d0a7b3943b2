"""End-to-end tests of training on subsets of the data, and of the final test score."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

from hvdarts import infer, train
from hvdarts.inference.scoring import score_split
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.models import load_network
from hvdarts.runfolder.final_score import read_final_score
from hvdarts.tools import check, pack
from hvdarts.training import final_score
from tests.support import (
    ROOT,
    TINY,
    as_args,
    assert_same_run,
    checkpoint,
    error_message_of,
    launch_command,
    read_jsonl,
    run,
    run_many,
    status,
    train_in_process,
    write_photos,
)

NO_WORKERS = [*TINY, "--num-workers", 0]
ALL_DATA_FLAGS = ["--classes", 3, "--train-fraction", 0.8, "--auto-augment", "rand", "--balance"]


@pytest.fixture
def data():
    """Write a data set with classes of unequal size in train/, val/ and test/."""
    folder = write_photos(Path("data"), ("ant", "bee", "cow", "dog"), (12, 7))
    for name, count in (("ant", 1), ("bee", 2), ("cow", 4), ("dog", 5)):
        (folder / "test" / name).mkdir(parents=True)
        for i in range(count):
            (folder / f"val/{name}/{i:02}.jpg").rename(folder / f"test/{name}/{i:02}.jpg")
        for i in range(count):
            (folder / f"train/{name}/{i:02}.jpg").unlink()
    return folder


def run_infer(data, *flags, run="run"):
    """Score a run's best checkpoint with infer.py, and return the JSON result."""
    given = ["--checkpoint", f"{run}/model_best.pth.tar", "--data", data, "--num-workers", 0]
    assert infer.main(as_args(*given, "--no-cuda", "--output", "score.json", *flags)) == 0
    return json.loads(Path("score.json").read_text())


def read_test_result(folder="run"):
    return json.loads(Path(folder, "test.json").read_text())


def torchvision_metrics(folder, run="run"):
    """Return the metrics of a run's best checkpoint on `folder`, computed with torchvision."""
    classes = checkpoint(run)["classes"]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(37), transforms.CenterCrop(32), transforms.ToTensor(), normalise]
    image_folder = datasets.ImageFolder(folder, transforms.Compose(steps))
    samples = [
        (x, classes.index(image_folder.classes[y]))
        for x, y in image_folder
        if image_folder.classes[y] in classes
    ]
    images, labels = torch.utils.data.default_collate(samples)
    logits = load_network(f"{run}/model_best.pth.tar")(images)[0]
    hits = (logits.argmax(1) == labels).numpy()
    expected = {
        "images": len(samples),
        "top1": 100 * hits.mean(),
        "balanced_top1": 100 * np.mean([hits[labels == n].mean() for n in labels.unique()]),
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
    }
    return pytest.approx(expected, rel=1e-4)


def main_metrics(result):
    return {key: result[key] for key in ("images", "top1", "balanced_top1", "loss")}


def test_best_checkpoint_is_tested_once_at_the_end_on_the_runs_classes(data, capsys):
    Path("list.txt").write_text("dog\nAnt\ncow\n")
    flags = [*NO_WORKERS, "--data", data, "--classes", "list.txt", "--save", "run", "--epochs"]
    train_in_process(*flags, 2, "--max-steps", 3)
    assert read_final_score(Path("run")) is None
    Path("list.txt").write_text("ant\nbee\n")
    train_in_process(*flags, 2)
    assert "The run keeps the classes that it started with" in capsys.readouterr().err
    Path("list.txt").unlink()
    assert checkpoint("run")["classes"] == ["ant", "cow", "dog"]
    assert main_metrics(read_test_result()) == torchvision_metrics(data / "test")
    assert run_infer(data, "--split", "test").items() <= read_test_result().items()
    best = max(read_jsonl("run"), key=lambda row: row["val_top1"])
    score = read_final_score(Path("run"))
    assert (score.epoch, score.step) == (best["epoch"], best["step"])
    assert (score.origin, score.chose_epoch, score.images) == ("test", False, 10)
    assert main_metrics(run_infer(data)) == torchvision_metrics(data / "val")
    assert run_infer(data)["balanced_top1"] == best["val_balanced_top1"]
    assert main_metrics(run_infer(data, "--split", "train")) == torchvision_metrics(data / "train")

    capsys.readouterr()
    train_in_process(*flags, 2)
    assert "Test score" not in capsys.readouterr().out
    train_in_process(*flags, 3, "--max-steps", 7)
    assert not Path("run/test.json").exists()
    train_in_process(*flags, 3)
    assert main_metrics(read_test_result()) == torchvision_metrics(data / "test")


def test_run_stopped_during_the_test_completes_it_on_resume(data, monkeypatch):
    def stopping(session, *rest):
        Path("run/STOP").touch()
        return score_split(session, *rest)

    flags = [*NO_WORKERS, "--data", data, "--save", "run", "--epochs", 1]
    with monkeypatch.context() as patch:
        patch.setattr(final_score, "score_split", stopping)
        patch.setattr("hvdarts.runtime.stopping._FILE_POLL_SECONDS", -1)
        train_in_process(*flags)
    assert status("run")["state"] == "stopped" and not Path("run/test.json").exists()
    train_in_process(*flags)
    assert status("run")["state"] == "finished" and read_test_result()["images"] == 12


def test_test_images_never_affect_training_or_fail_the_run(data, capsys):
    flags = [*NO_WORKERS, *ALL_DATA_FLAGS, "--data", data, "--epochs", 2, "--save"]
    train_in_process(*flags, "unbroken")
    for path in (data / "test").glob("*/*"):
        path.write_bytes(b"no image")
    train_in_process(*flags, "run", "--max-steps", 2)
    shutil.copy(data / "val/ant/06.jpg", data / "test/ant/new.jpg")
    train_in_process(*flags, "run")
    assert_same_run("run", "unbroken")
    assert "test images cannot be read" in capsys.readouterr().err
    (data / "test/ant").rename(data / "test/unknown")
    train_in_process(*flags, "run")
    assert "The test images have classes that" in capsys.readouterr().err
    for name in ("bee", "cow", "dog"):
        shutil.rmtree(data / "test" / name)
    (data / "test/unknown").rename(data / "test/0")
    train_in_process(*flags, "run")
    assert "counts as unlabelled" in capsys.readouterr().err
    assert status("run")["state"] == "finished" and not Path("run/test.json").exists()

    shutil.rmtree(data / "test")
    shutil.copytree(data / "val", data / "test")
    train_in_process(*flags, "run")
    assert read_test_result()["chose_epoch"] is True


def test_val_from_train_keeps_the_validation_split_for_the_test(data, capsys):
    flags = [*NO_WORKERS, "--data", data, "--val-from-train", 0.25, "--epochs", 2, "--save", "run"]
    train_in_process(*flags, "--max-steps", 1)
    (data / "val/ant/06.jpg").unlink()  # A test image is not part of the run's data.
    train_in_process(*flags)
    record = checkpoint("run")["data"]
    assert (record["val_origin"], read_test_result()["origin"]) == ("held out of train", "val")
    assert record["counts"] == {"classes": 4, "train": 24, "val": 12}
    assert main_metrics(read_test_result()) == torchvision_metrics(data / "val")
    assert run_infer(data)["top1"] == checkpoint("run")["best_acc_top1"]
    shutil.copy(data / "val/ant/05.jpg", data / "train/ant/00.jpg")
    assert run_infer(data).items() >= {"images": 12, "data_changed": True}.items()
    given = ["--checkpoint", "run/model_best.pth.tar", "--data", data, "--val-from-train", 0.5]
    assert "was 0.25 in the run" in error_message_of(capsys, infer.main, *given)


def test_held_out_test_images_stay_the_same_when_the_folder_changes(data):
    folder = data / "train"
    flags = [*NO_WORKERS, "--data", folder, "--val-from-train", 0.2, "--val-fraction", 0.3]
    train_in_process(*flags, "--epochs", 1, "--save", "run")
    before = run_infer(folder, "--split", "test")
    assert (
        before.items() <= read_test_result().items()
        and read_test_result()["origin"] == "held out of train"
    )
    counts = checkpoint("run")["data"]["counts"]
    assert (before["images"], counts["train"] + counts["val"]) == (14, 22)
    shutil.copy(data / "val/ant/05.jpg", folder / "ant/00.jpg")
    assert run_infer(folder, "--split", "test") == before


def test_pack_keeps_the_test_split_and_gives_the_same_subsets(data, capsys):
    packing = as_args(data, "pack", "--original", "--workers", 1)
    (data / "test").rename("aside")
    assert pack.main(packing) == 0
    description = json.loads(Path("pack/pack.json").read_text())
    del description["val_origin"]  # As earlier releases wrote it.
    Path("pack/pack.json").write_text(json.dumps(description))
    Path("aside").rename(data / "test")
    assert pack.main(packing) == 0

    both = [DataPaths(d, classes="3", train_fraction=0.5, val_from_train=0.2) for d in packing[:2]]
    assert len({open_dataset(paths, paths.index()).fingerprint for paths in both}) == 1
    train_in_process(*NO_WORKERS, "--data", "pack", "--classes", 3, "--epochs", 1, "--save", "run")
    assert main_metrics(read_test_result()) == torchvision_metrics(data / "test")
    Path("pack/test-00000.tar").write_bytes(b"cut")
    assert check.main(as_args("--data", "pack", "--no-cuda")) == 1
    assert "test-00000.tar does not match" in capsys.readouterr().out

    (data / "test/ant").rename(data / "test/unknown")
    assert pack.main(as_args(data, "other", "--workers", 1)) == 0
    assert "The pack gets no test split" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("classes", "message"),
    [(1, "from 2 to 3"), (4, "from 2 to 3"), ("gone.txt", "no such file"), ("one", "fewer than 2")],
)
def test_invalid_classes_flag_is_refused(photos, capsys, classes, message):
    Path("one").write_text("ant\n")
    assert message in error_message_of(
        capsys, train.main, *NO_WORKERS, "--data", photos, "--classes", classes
    )


@pytest.mark.slow
def test_killed_two_rank_run_resumes_bit_identically_and_is_tested(data):
    flags = [
        *TINY,
        *ALL_DATA_FLAGS,
        "--data",
        data,
        "--epochs",
        3,
        "--checkpoint-steps",
        1,
        "--save",
    ]
    ends, _ = run_many(2, [["train", *flags, "unbroken", "--num-workers", 0]])
    faulty = launch_command(2, ROOT / "tests/ranks/faulty.py", "die", 5, 5, *flags, "run")
    run([*faulty, "--num-workers", 1], expect=1)
    assert ends == [None] and 0 < checkpoint("run")["progress"]["step"] < 5
    run(launch_command(2, ROOT / "train.py", *flags, "run", "--num-workers", 2))
    assert_same_run("run", "unbroken")
    assert read_test_result() == read_test_result("unbroken") and main_metrics(
        read_test_result()
    ) == torchvision_metrics(data / "test")

    Path("run/test.json").unlink()  # Simulate a kill between the last save and the test.
    run([sys.executable, ROOT / "train.py", *flags, "run"])
    assert main_metrics(read_test_result()) == pytest.approx(
        main_metrics(read_test_result("unbroken"))
    )
