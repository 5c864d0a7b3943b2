"""Tests that a network's provenance follows it everywhere, and that no training image is scored.

The provenance records what a score depends on: the data, its splits, the code and the history.
"""

import io
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hvdarts import infer, search, train
from hvdarts.inference.evaluation import Evaluator
from hvdarts.loaders.sets import hashing, leakage
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.scoring_splits import open_split
from hvdarts.models.provenance import Provenance
from hvdarts.tools import check, describe, export, pack, report
from hvdarts.training.data import TrainingData
from hvdarts.utils.errors import UsageError
from tests.support import (
    FIXTURES,
    as_args,
    checkpoint,
    error_message_of,
    read_jsonl,
    train_in_process,
)

CELL = (
    "Genotype(normal=[('dil_conv_3x3',0),('skip_connect',1)],"
    "reduce=[('max_pool_3x3',0),('skip_connect',1)])"
)
STEPS = ["--global-batch-size", 6, "--peak-lr", 0.05, "--num-workers", 0, "--no-cuda"]
SHAPE = ["--init-channels", 2, "--layers", 3, *STEPS]
SMALL = [*SHAPE, "--arch", CELL, "--no-auxiliary"]
SEARCH = [*SHAPE, "--candidates", "none", "skip_connect", "max_pool_3x3"]
OLD = FIXTURES / "no-split"


def write_noise_image(path, seed, size=(32, 32)):
    """Write an image of seeded random noise to `path`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(path)


def write_class_folders(folder, count=16, seed=0, size=(32, 32), classes=("ant", "bee")):
    """Write `count` noise images into a subfolder of `folder` per class, and return `folder`."""
    for label, name in enumerate(classes):
        for i in range(count):
            write_noise_image(f"{folder}/{name}/{i}.png", [seed, label, i], size)
    return folder


def write_split_dataset(folder, **options):
    """Write a data set with train/ and val/ folders of noise images, and return `folder`."""
    (
        write_class_folders(f"{folder}/train", 9, 0, **options),
        write_class_folders(f"{folder}/val", 3, 1, **options),
    )
    return folder


def train_one_epoch(folder, data, *flags):
    """Train a tiny network for one epoch, and return the path of its best checkpoint."""
    train_in_process(*SMALL, "--data", data, "--epochs", 1, "--save", folder, *flags)
    return f"{folder}/model_best.pth.tar"


def infer_args(file, *flags):
    """Return infer.py's arguments for scoring `file` on the CPU."""
    return as_args("--checkpoint", file, "--num-workers", 0, "--no-cuda", *flags)


def score(file, *flags):
    """Score `file` with infer.py, and return the JSON result."""
    assert infer.main(infer_args(file, "--output", "score.json", *flags)) == 0
    return json.loads(Path("score.json").read_text())


def exported(file, output="model.safetensors", *flags):
    assert export.main(as_args(file, "--output", output, *flags)) == 0
    return output


def packed(data, out, *flags):
    assert pack.main(as_args(data, out, "--workers", 1, *flags)) == 0
    return out


def report_table(capsys, *runs, columns="run,seeds,best_top1"):
    """Return the table that `hvdarts report` prints for these runs."""
    capsys.readouterr()
    assert report.main(as_args(*runs, "--columns", columns)) == 0
    return capsys.readouterr().out


def pixels_of(source):
    """Return every image's decoded pixels, which identify it independently of hvdarts's hashes."""
    payloads = map(source.read, range(len(source)))
    return {np.asarray(Image.open(io.BytesIO(payload))).tobytes() for payload in payloads}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
)
def test_random_changes_to_the_data_never_leak_a_training_image_into_a_score(seed, monkeypatch):
    rng, trained_on, scored = random.Random(seed), set(), []
    real_init, real_score = TrainingData.__init__, Evaluator.score

    def recording_init(self, dataset, *rest):
        trained_on.update(pixels_of(dataset.train), pixels_of(dataset.val) if searching else ())
        real_init(self, dataset, *rest)

    def checking_score(self, *rest):
        if not searching:
            images = pixels_of(self.ledger.sources[self.split])
            scored.append(len(images))
            assert not images & trained_on
        return real_score(self, *rest)

    def change_data():
        for _ in range(rng.randrange(1, 5)):
            file, new = rng.choice(sorted(Path("d").glob("*/*"))), f"{rng.random()}.png"
            rng.choice(
                [
                    lambda old, new: write_noise_image(new, rng.getrandbits(60)),
                    lambda old, new: old.unlink(),
                    Path.rename,
                    shutil.copy,
                ]
            )(file, file.with_name(new))
        return (
            packed("d", f"p{rng.random()}", "--original", *split_flags[:2])
            if should_pack()
            else "d"
        )

    def should_pack():
        return rng.random() < 0.4

    monkeypatch.setattr(TrainingData, "__init__", recording_init)
    monkeypatch.setattr(Evaluator, "score", checking_score)
    split_flags = ["--val-fraction", 0.3]
    if seed % 2:
        split_flags += ["--val-from-train", 0.3]
    write_class_folders("d", 24, seed)
    searching = True
    assert (
        search.main(
            as_args(*SEARCH, *split_flags, "--data", change_data(), "--epochs", 1, "--save", "s")
        )
        == 0
    )
    searching, common = False, [*split_flags, "--epochs", 1, "--data"]
    train_in_process(*SHAPE, "--no-auxiliary", "--arch", "s", "--save", "a", *common, change_data())
    tuned = ["--init-from", "a/model_best.pth.tar", "--freeze-epochs", 0, "--save", "b"]
    train_in_process(*STEPS, *tuned, *common, change_data())
    file = exported("b/model_best.pth.tar")
    for split in ["val", "test"][: 1 + seed % 2]:
        score(file, "--data", change_data(), "--split", split)
    assert len(scored) >= 3 and min(scored) > 2


def open_data(data, **flags):
    paths = DataPaths(data, **flags)
    return open_dataset(paths, paths.index())


def test_holding_out_an_image_does_not_depend_on_the_other_images():
    def held():
        val = open_data("d", val_fraction=0.3).val
        return set(map(val.name, range(len(val))))

    write_class_folders("d", 100)
    before = held()
    assert 45 < len(before) < 75
    write_noise_image("d/ant/00a.png", 1000)
    for i in range(50):
        os.remove(f"d/bee/{i}.png")
    assert held() - {"ant/00a.png"} == {name for name in before if os.path.exists(f"d/{name}")}


def test_large_data_set_is_identified_by_a_sample_of_hashes(monkeypatch):
    monkeypatch.setattr(hashing, "MAX_FULLY_HASHED", 10)
    for module in (hashing, leakage):
        monkeypatch.setattr(module, "SAMPLE_ONE_IN", 4)
    write_class_folders("d/train", 40), write_class_folders("d/val", 20, 1)
    provenance = record_dataset(Provenance(), open_data("d"))
    assert not len(provenance.trained.contents) and 5 < len(provenance.trained.sample) < 40
    for file in Path("d/train").glob("*/*"):
        Path("other", file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, f"other/{file.parent.name}/renamed-{file.name}")
    paths = DataPaths(val_dir="other")
    with pytest.raises(UsageError, match="trained this network"):
        open_split("val", paths, paths.index(), provenance)
    write_class_folders("d/train", 40, seed=2)
    assert "pixels" in record_dataset(Provenance(), open_data("d")).differences(provenance)


def test_splits_that_share_images_are_refused_and_a_stray_copy_is_left_out(capsys):
    write_split_dataset("d")
    shutil.copy("d/train/ant/0.png", "d/val/ant/copy.png")
    shutil.copytree("d/train", "d/test")
    file = train_one_epoch("r", "d")
    stderr = capsys.readouterr().err
    assert "1 of the validation images of d are left out" in stderr and "not scored" in stderr
    assert read_jsonl("r")[0]["val_images"] == score(file, "--data", "d")["images"] == 6
    assert "trained this" in error_message_of(
        capsys, infer.main, *infer_args(file, "--val-dir", "d/train")
    )
    assert check.main(as_args("--data", "d", "--no-cuda", "--no-self-test")) == 1
    assert "In both splits: train bee/3.png is test bee/3.png" in capsys.readouterr().out
    os.symlink(os.path.abspath("d/train/bee/1.png"), "d/val/bee/link.png")
    assert "share files" in error_message_of(capsys, train.main, *SMALL, "--data", "d")


def test_training_refuses_a_cell_that_was_searched_on_its_validation_images(capsys):
    assert (
        search.main(
            as_args(*SEARCH, "--data", write_split_dataset("d"), "--epochs", 1, "--save", "s")
        )
        == 0
    )
    flags = [*SHAPE, "--data", "d", "--val-from-train", 0.3, "--arch"]
    for cell in ("s", "s/genotype.json", "s/log.txt"):
        assert "to search.py too" in error_message_of(capsys, train.main, *flags, cell)


def test_checkpoint_and_exports_are_scored_and_described_alike(capsys):
    data = write_class_folders("d", classes=("ant", "bee", "cow"))
    Path("secret-list.txt").write_text("ant\ncow\n")
    file = train_one_epoch(
        "r", packed(data, "p", "--val-fraction", 0.3), "--classes", "secret-list.txt"
    )
    assert checkpoint("r")["options"]["val_fraction"] == 0.3
    write_noise_image("d/ant/new.png", 1000)
    forms = [file, exported(file), exported(file, "model.onnx")]
    assert b"secret" not in Path(forms[1]).read_bytes()
    for form in forms:
        result = score(form, "--data", data)
        assert result["images"] == read_jsonl("r")[0]["val_images"]
        assert result["loss"] == pytest.approx(read_jsonl("r")[0]["val_loss"], abs=1e-4)
    for form in ("r", *forms):
        capsys.readouterr()
        assert describe.main([form]) == 0
        assert f"Parameters: {checkpoint('r')['cost']['parameters']:,}" in capsys.readouterr().out


def test_guessed_preprocessing_stays_marked_as_guessed_in_an_export(capsys):
    state = torch.load(train_one_epoch("r", write_split_dataset("d")))["state_dict"]
    torch.save({"state_dict": state, "ema": state, "class_to_idx": {"bee": 0, "ant": 1}}, "old.pt")
    before = score("old.pt:state_dict", "--arch", CELL, "--data", "d")
    for _ in range(2):
        file = exported("old.pt:state_dict", "model.safetensors", "--arch", CELL)
    after = score(file, "--data", "d")
    assert after["loss"] == before["loss"] and "records no preprocessing" in str(after["notes"])
    exported("old.pt:state_dict", file, "--arch", CELL, "--mean", 0, 0, 0, "--std", 1, 1, 1)
    assert "records no preprocessing" not in str(score(file, "--data", "d").get("notes"))
    index = f"{packed('d', 'p')}/train.index.safetensors"
    assert "belongs to" in error_message_of(
        capsys, export.main, "r/model_best.pth.tar", "--output", index
    )


def test_report_separates_runs_with_other_pixels_or_another_resume_history(capsys):
    data = write_split_dataset("d", size=(48, 48))
    for seed in (0, 1):
        train_one_epoch(f"plain{seed}", data, "--seed", seed, "--epochs", 2)
    assert "plain0, plain1" in report_table(capsys, "plain0", "plain1")
    (
        train_one_epoch("longer", data, "--seed", 2),
        train_one_epoch("longer", data, "--seed", 2, "--epochs", 2),
    )
    train_one_epoch("shrunk", packed(data, "p", "--long-side", 32), "--seed", 3, "--epochs", 2)
    train_one_epoch("moved", data, "--seed", 4, "--epochs", 2, "--max-steps", 2)
    train_one_epoch("moved", "p", "--seed", 4, "--epochs", 2, "--batch-size", 3, "--image-size", 48)
    write_noise_image("d/train/ant/0.png", 1000, (48, 48))
    train_one_epoch("other", data, "--seed", 5, "--epochs", 2)
    text = report_table(capsys, "plain0", "longer", "shrunk", "moved", "other")
    assert [line.split("|")[2].strip() for line in text.splitlines()[2:7]] == ["1"] * 5
    for note in ("extended from 1 to 2", "shrunk to 32 px", "went from 6 to 3", "differ in their"):
        assert note in text

    flags = [*SMALL, "--data", data, "--epochs", 3, "--save", "plain0"]
    assert "has other pixels" in error_message_of(capsys, train.main, *flags)
    train_in_process(*flags, "--accept-changed-data")
    notes = score(exported("plain0/checkpoint.pth.tar"), "--data", data)["notes"]
    assert "at step 6, data changed" in str(notes)


def test_changed_code_is_refused_until_it_is_accepted_and_then_remembered(capsys):
    Path("ops.py").write_text("from blocks import conv\nOPS = {'conv': conv}\n")
    text = "from torch import nn\n"
    text += "conv = lambda C, s, a: nn.Sequential(nn.ReLU(), nn.Conv2d(C, C, 1, s))"
    Path("blocks.py").write_text(text)
    operations = ["--operations", "ops.py"]
    flags = [*SMALL, *operations, "--arch", CELL.replace("dil_conv_3x3", "conv"), "--epochs", 1]
    flags += ["--data", write_split_dataset("d"), "--save"]
    train_in_process(*flags, "a", "--max-steps", 1)
    Path("blocks.py").write_text(text.replace("ReLU", "Tanh"))
    for main, given in (
        (train.main, [*flags, "a"]),
        (infer.main, infer_args("a/checkpoint.pth.tar", "--data", "d", *operations)),
        (export.main, ["a/checkpoint.pth.tar", "--output", "m.safetensors", *operations]),
    ):
        assert "blocks.py (was #" in error_message_of(capsys, main, *given)
    train_in_process(*flags, "a", "--accept-changed-code")
    train_in_process(*flags, "b", "--seed", 1)
    text = report_table(capsys, "a", "b")
    assert "a, b" not in text and "at step 1, code changed" in text


def test_stale_damaged_or_differently_split_pack_is_detected(capsys):
    flags = [*SMALL, "--epochs", 1, "--data", packed(write_class_folders("d"), "p", "--raw")]
    assert "is fixed" in error_message_of(capsys, train.main, *flags, "--val-fraction", 0.5)
    write_noise_image("d/ant/0.png", 1000)
    assert "changed in its pixels" in error_message_of(capsys, train.main, *flags)
    os.rename("d/ant/0.png", "d/bee/was-ant.png")
    assert "names or labels" in error_message_of(capsys, train.main, *flags)
    assert check.main(as_args("--data", "p", "--no-cuda", "--no-self-test")) == 1
    shard = bytearray(Path("p/train-00000.tar").read_bytes())
    shard[1024:2048] = bytes(1024)
    Path("p/train-00000.tar").write_bytes(shard)
    train.main(as_args(*flags, "--accept-changed-data", "--save", "r"))
    assert "does not match its checksum" in Path("r/damaged.tsv").read_text()


def test_small_oblong_images_get_the_cifar_network():
    train_one_epoch("r", write_split_dataset("d", size=(23, 37)), "--max-steps", 1)
    assert checkpoint("r")["network"].items() >= {"network": "cifar", "image_size": 37}.items()


@pytest.mark.parametrize("name", ["run-83d4d58", "run-649adfb"])
def test_run_from_an_old_release_keeps_its_validation_split(name, capsys):
    """Resume an old run folder, and expect the losses that the release which wrote it gave."""
    data, folder = shutil.copytree(OLD / "photos", "photos"), shutil.copytree(OLD / name, "r")
    file, data_flags = "r/checkpoint.pth.tar", ["--data", data, "--val-fraction", 0.25]
    result = score(file, "--data", data)
    assert (result["images"], result["loss"]) == (6, pytest.approx(0.6720, abs=1e-3))
    tuned = [
        *STEPS,
        *data_flags,
        "--init-from",
        file,
        "--epochs",
        1,
        "--freeze-epochs",
        0,
        "--save",
    ]
    train_in_process(*tuned, "tuned", "--max-steps", 1)
    train_in_process(*tuned, "tuned")
    flags = [*SMALL, *data_flags, "--epochs", 2, "--keep-checkpoints", 1, "--save", folder]
    train_in_process(*flags, "--max-steps", 5)
    train_in_process(*flags)
    last = read_jsonl("r")[-1]
    assert (last["train_loss"], last["val_loss"]) == pytest.approx((0.5037, 0.6659), abs=1e-3)
    held = (checkpoint(path)["data"]["held_out"].tolist() for path in ("r", "tuned"))
    assert next(held) == next(held) and score(exported(file), "--data", data)["images"] == 6


def test_search_pack_and_export_from_an_old_release_keep_their_validation_split(capsys):
    old = shutil.copytree(OLD, "old")
    split_flags = ["--val-fraction", 0.25]
    held = checkpoint(OLD / "run-649adfb")["data"]["held_out"]
    for name, data in (("a", "old/photos"), ("b", "old/pack-649adfb")):
        train_one_epoch(name, data, *split_flags, "--arch", "old/search-649adfb")
        assert checkpoint(name)["data"]["held_out"].tolist() == held.tolist()
    flags = [*SEARCH, *split_flags, "--data", "old/photos", "--epochs", 2, "--keep-checkpoints", 1]
    assert search.main(as_args(*flags, "--save", "old/search-649adfb")) == 0
    packed("old/photos", "old/pack-649adfb", "--original", *split_flags)
    file = f"{old}/export-649adfb.safetensors"
    assert score(file, "--data", "old/pack-649adfb")["loss"] == pytest.approx(0.6720, abs=1e-3)
    assert "too old" in error_message_of(
        capsys, infer.main, *infer_args(file, "--data", "old/photos")
    )
    write_noise_image("old/photos/ant/new.png", 1000)
    flags = [*SMALL, *split_flags, "--data", "old/photos", "--arch", OLD / "search-649adfb"]
    assert "too old" in error_message_of(capsys, train.main, *flags)


def test_search_keeps_patients_apart_and_a_copy_of_its_genotype_remembers_them(capsys, monkeypatch):
    for patient in range(16):
        write_class_folders("d", 2, patient, classes=[f"{'ab'[patient % 2]}/patient{patient}"])
    parts, real_init = [], TrainingData.__init__

    def recording_init(self, dataset, *rest):
        names = map(dataset.train.name, range(len(dataset.train)))
        parts.append({name.split("/")[1] for name in names})
        real_init(self, dataset, *rest)

    monkeypatch.setattr(TrainingData, "__init__", recording_init)
    assert search.main(as_args(*SEARCH, "--data", "d", "--epochs", 1, "--save", "s")) == 0
    weights, alpha = parts
    assert not weights & alpha and len(weights | alpha) < 16
    assert (
        f"Groups: {len(weights)} for the weights and {len(alpha)} for α" in capsys.readouterr().out
    )
    shutil.copy("s/genotype.json", "cell.json")
    for file in Path("s").glob("*.pth.tar"):
        file.unlink()
    for arch in ("s", "cell.json"):
        flags = *SHAPE, "--no-auxiliary", "--arch", arch, "--data", "d", "--val-fraction", 0.7
        assert "guided its search" in error_message_of(capsys, train.main, *flags)


def test_stale_pack_is_neither_scored_nor_resumed(capsys):
    packed(write_split_dataset("d"), "p")
    file = train_one_epoch("r", "p")
    os.rename("d/val/ant/0.png", "d/val/bee/was-ant.png")
    assert "out of date" in error_message_of(capsys, infer.main, *infer_args(file, "--data", "p"))
    resume = "--resume", "r", "--data", "p", "--epochs", 2
    assert "out of date" in error_message_of(capsys, train.main, *resume)
    assert "used as it is" in score(file, "--data", "p", "--accept-changed-data")["notes"][-1]


def test_a_test_score_is_withdrawn_if_its_split_leaks_but_not_if_it_is_unreadable():
    write_split_dataset("d"), write_class_folders("d/test", 3, 2)
    train_one_epoch("r", "d")
    os.rename("d/test/ant", "d/test/unknown")
    train_one_epoch("r", "d")
    assert Path("r/test.json").exists()
    shutil.rmtree("d/test"), shutil.copytree("d/train", "d/test")
    train_one_epoch("r", "d")
    assert not Path("r/test.json").exists()
