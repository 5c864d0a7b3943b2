"""Tests of prediction and per-class scores in infer.py, and of fine-tuning and EMA in train.py."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

from hvdarts import infer, train
from hvdarts.models import load_network
from tests.support import (
    SHARED,
    TINY,
    TRAIN,
    as_args,
    checkpoint,
    error_message_of,
    launch_command,
    needs_shared,
    read_jsonl,
    run,
    train_in_process,
    write_photos,
)

PREPARE = transforms.Compose(
    [
        transforms.Resize(37),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def logits_for(network, paths):
    """Return the network's logits for these image files, preprocessed by torchvision."""
    return network(torch.stack([PREPARE(Image.open(path)) for path in paths]))[0].detach()


def test_predictions_keep_input_order_on_one_and_two_ranks(two_ranks, trained, photos, capsys):
    shutil.copy(photos / "val/cow/00.jpg", "=1+1.jpg")
    Path("broken.jpg").write_text("no")
    listed = [photos / "val/bee/03.jpg", photos / "val/ant/01.jpg"]
    Path("list.txt").write_text("".join(f"{path}\r\n\r\n" for path in listed))
    flags = [
        "--checkpoint",
        trained,
        "=1+1.jpg",
        "broken.jpg",
        "--no-cuda",
        photos / "val/cow",
        "list.txt",
        "gone.png",
    ]
    good = ["./=1+1.jpg", *sorted((photos / "val/cow").iterdir()), *listed]
    assert (
        infer.main(as_args(*flags, "--output", "p.csv", "--top-k", 2, "--features", "f.npy")) == 0
    )

    network = load_network(trained)
    logits = logits_for(network, good)
    table = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert list(table[0]) == ["path", "label", "probability", "label_2", "probability_2", "error"]
    assert [row["path"] for row in table] == as_args(good[0], "broken.jpg", *good[1:], "gone.png")
    assert [row["error"] for row in table if not row["label"]] == [
        "not an image",
        "No such file or directory",
    ]
    table = [row for row in table if row["label"]]
    assert [row["label"] for row in table] == [("ant", "bee", "cow")[i] for i in logits.argmax(1)]
    assert [float(row["probability"]) for row in table] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=1e-4
    )
    features = np.load("f.npy")
    assert np.isnan(features).all(1).nonzero()[0].tolist() == [1, 11]
    torch.testing.assert_close(
        network.classifier(torch.from_numpy(np.delete(features, [1, 11], 0))),
        logits,
        atol=1e-4,
        rtol=1e-4,
    )

    assert infer.main(as_args(*flags, "--output", "one.jsonl")) == 0
    assert two_ranks([["infer", *flags, "--output", "two.jsonl"]])[0] == [None]
    assert read_jsonl(".", "one.jsonl") == read_jsonl(".", "two.jsonl")
    capsys.readouterr()
    assert infer.main(as_args("--checkpoint", trained, "broken.jpg")) == 1
    assert capsys.readouterr().out == "broken.jpg: error: not an image\n"


def test_per_class_score_works_on_a_subset_of_the_classes(trained, photos):
    for name, source in (("bee", "bee"), ("cow", "ant")):
        shutil.copytree(photos / "val" / source, Path("some", name))
    assert (
        infer.main(
            as_args("--checkpoint", trained, "--data", "some", "--per-class", "--output", "s.json")
        )
        == 0
    )
    score, network = json.loads(Path("s.json").read_text()), load_network(trained)
    predictions = {
        name: logits_for(network, Path("some", name).iterdir()).argmax(1).tolist()
        for name in ("bee", "cow")
    }
    assert score["per_class"] == [
        {"label": name, "top1": pytest.approx(100 * predictions[name].count(i) / 7), "images": 7}
        for i, name in ((1, "bee"), (2, "cow"))
    ]
    assert score["confused"][0] == {
        "label": "cow",
        "taken_for": "ant",
        "images": predictions["cow"].count(0),
    }


def test_score_warns_when_the_network_always_answers_the_commonest_class(trained, photos, capsys):
    content = checkpoint(trained.parent)
    content["state_dict"]["classifier.bias"][0] = 1e3
    torch.save(content, "ants.pth.tar")
    shutil.copytree(photos / "val", "some")
    for path in Path("some").glob("[bc]*/0[1-6].jpg"):  # Leaves 7 ants, a bee and a cow.
        path.unlink()
    flags = ["--checkpoint", "ants.pth.tar", "--data", "some", "--num-workers", 0, "--no-cuda"]
    assert infer.main(as_args(*flags)) == 0
    assert "always answering the commonest class scores 77.78%" in capsys.readouterr().err


def test_infer_refuses_bad_input_with_one_clear_error(trained, photos, capsys):
    for expected, flags in {
        "--checkpoint": ["--data", photos],
        "Cannot read gone.pt": ["--checkpoint", "gone.pt", "--data", photos],
        "not a checkpoint": ["--checkpoint", photos / "val/ant/00.jpg", "--data", photos],
        "Give --data": ["--checkpoint", trained],
        "must end in .json": ["--checkpoint", trained, "--data", photos, "--output", "s.txt"],
        "cannot write": ["--checkpoint", trained, "--data", photos, "--output", "/proc/s.json"],
        "does not know: x, y": [
            "--checkpoint",
            trained,
            "--data",
            write_photos(Path("other"), "xy"),
        ],
    }.items():
        assert expected in error_message_of(capsys, infer.main, *flags)


def test_1000_unnamed_classes_get_imagenet_names(photos, capsys):
    network = torchvision.models.squeezenet1_1()
    network.classifier[1].bias.data[1] = 1000
    save_file(network.state_dict(), "w.safetensors")
    assert (
        infer.main(
            as_args(
                "--checkpoint",
                "w.safetensors",
                "--arch",
                "squeezenet1_1",
                photos / "val/ant/00.jpg",
            )
        )
        == 0
    )
    assert "goldfish 100.0%" in capsys.readouterr().out


def test_first_finetune_recipe_keeps_the_backbone_and_freezes_it_at_first(trained, capsys):
    data = write_photos(Path("data"), "wxyz")
    start = shutil.copy(trained, "start.pth.tar")
    flags = ["--init-from", start, "--data", data, "--epochs", 2, "--save", "run", "--no-cuda"]
    flags += ["--recipe-version", 1]
    assert "--init-channels" in error_message_of(capsys, train.main, *flags, "--init-channels", 8)
    train_in_process(*flags, "--max-steps", 3)
    assert "the classifier is new, for 4 classes" in capsys.readouterr().out
    before, frozen = load_network(start), checkpoint("run")
    assert (frozen["options"]["recipe"], frozen["preprocessing"]["image_size"]) == ("finetune", 32)
    backbone = [name for name, _ in before.named_parameters() if "classifier" not in name]
    assert all(frozen["state_dict"][name].equal(before.get_parameter(name)) for name in backbone)
    assert frozen["optimizer"]["state"][len(backbone)]["momentum_buffer"].any()
    Path(start).unlink()
    train_in_process(*flags)
    assert not checkpoint("run")["state_dict"][backbone[0]].equal(before.get_parameter(backbone[0]))


def test_ema_weights_follow_the_formula_across_resumes(photos):
    flags = [*TINY, "--data", photos, "--save", "run", "--ema", 0.2, "--max-steps"]
    average = None
    for step in (1, 2, 3, 4):
        train_in_process(*flags, step)
        saved, decay = checkpoint("run"), min(0.2, step / (step + 9))
        for key in ("classifier.weight", "stem0.1.running_var") if average else ():
            expected = decay * average[key] + (1 - decay) * saved["training_state_dict"][key]
            torch.testing.assert_close(saved["state_dict"][key], expected)
        average = saved["state_dict"]


@needs_shared
@pytest.mark.slow
def test_pretrained_resnet_fine_tunes_to_88_percent_on_flowers():
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", cache_dir="hub")
    flags = ["--arch", "resnet18", "--init-from", weights, "--data", SHARED / "data/flowers"]
    run(launch_command(2, TRAIN, *flags, "--save", "run", "--no-cuda"), seconds=3600)
    print("fine-tuning:", [row["val_top1"] for row in read_jsonl("run")])
    assert read_jsonl("run")[-1]["val_top1"] >= 88
