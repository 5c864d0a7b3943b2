"""End-to-end tests of train.py, in one process and on several ranks."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torchvision import datasets, transforms

from hvdarts import infer, train
from hvdarts.models import load_network
from hvdarts.tools.pack import PackOptions, pack
from tests.support import (
    FIXTURES,
    INFER,
    SHARED,
    TINY,
    TRAIN,
    WRAPPER,
    as_args,
    assert_each_epoch_once,
    assert_same_run,
    checkpoint,
    error_message_of,
    folder_contents,
    launch_command,
    needs_shared,
    read_jsonl,
    run,
    status,
    train_in_process,
    write_photos,
)


def score_of(path):
    return json.loads(Path(path).read_text())


def test_run_writes_its_files_and_its_score_matches_torchvision(photos, capsys):
    pattern = "{exp}/e-{epoch:02d}.pt"
    train_in_process(
        *TINY,
        "--data",
        photos,
        "--epochs",
        3,
        "--checkpoint-format",
        pattern,
        "--keep-checkpoints",
        3,
    )
    folder, output = Path("runs/DARTS_V2-small-seed0"), capsys.readouterr().out
    for expected in (
        "Cell: DARTS_V2",
        "mult-adds",
        "3 classes, 63 training",
        "global batch 12",
        "ETA",
    ):
        assert expected in output and expected in (folder / "log.txt").read_text()
    assert_each_epoch_once(folder, 3)
    assert [checkpoint(folder, f"e-0{n}.pt")["epoch"] for n in (1, 2, 3)] == [1, 2, 3]
    assert sorted(p.name for p in folder.glob("checkpoint.*")) == [
        f"checkpoint.{n}pth.tar" for n in ("1.", "2.", "")
    ]
    assert status(folder)["state"] == "finished"
    assert checkpoint(folder, "model_best.pth.tar")["best_acc_top1"] == max(
        row["val_top1"] for row in read_jsonl(folder)
    )

    network = load_network(folder / "checkpoint.pth.tar")
    torch.optim.SGD(network.parameters()).load_state_dict(checkpoint(folder)["optimizer"])
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(37), transforms.CenterCrop(32), transforms.ToTensor(), normalise]
    images, labels = torch.utils.data.default_collate(
        list(datasets.ImageFolder(photos / "val", transforms.Compose(steps)))
    )
    logits, last = network(images)[0], read_jsonl(folder)[-1]
    assert last["val_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4
    )
    assert last["val_top1"] == pytest.approx(100 * (logits.argmax(1) == labels).sum().item() / 21)
    assert (last["val_top5"], last["val_images"], last["step"]) == (100, 21, 18)


def test_details_go_only_to_the_log_and_a_dry_run_shows_them(photos, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 2, "--max-steps", 1, "--self-test"]
    details = [
        "Batch: global batch 12 = 1 worker(s) × 1 micro-batch(es) × 12 images, fp32",
        "Learning rate: peak 0.05",
        "Length: 2 epochs × 6 steps = 12 steps",
        "Software: ",
        "Hardware: ",
        "Self-test: ",
    ]
    train_in_process(*flags, "--save", "run")
    output, log = capsys.readouterr().out, Path("run/log.txt").read_text()
    assert "2 epochs on 1 worker (CPU), global batch 12, peak learning rate 0.05" in output
    assert all(line in log for line in output.splitlines())
    train_in_process(*flags, "--save", "dry", "--dry-run")
    dry_output = capsys.readouterr().out
    for detail in details:
        assert detail in log and detail in dry_output and detail not in output


def test_two_ranks_resume_with_the_folder_on_rank_0_and_any_rank_count_scores_alike(
    two_ranks, photos
):
    for rank in (0, 1):
        Path(f"rank{rank}").mkdir()
    flags = ["train", *TINY, "--data", photos, "--epochs", 2, "--fp16-allreduce", "--ema", 0.9]
    scoring = [
        "infer",
        "--checkpoint",
        "run/checkpoint.pth.tar",
        "--data",
        photos,
        "--no-cuda",
        "--output",
    ]
    errors, output = two_ranks(
        [
            [*flags, "--save", "unbroken"],
            [*flags, "--save", "run", "--max-steps", 3],
            [*flags, "--save", "run", "--max-steps", 7],
            [*flags, "--save", "run"],
            [*scoring, "two.json"],
            ["check", "--data", photos, "--no-cuda"],
        ],
    )
    assert errors == [None] * 6 and not os.listdir("rank1")
    assert "All checks passed" in output and "[1]<stdout>" not in output
    resumed, unbroken = (checkpoint(f"rank0/{name}") for name in ("run", "unbroken"))
    for key in ("state_dict", "training_state_dict", "average_statistics"):
        torch.testing.assert_close(resumed[key], unbroken[key], rtol=0, atol=0)
    os.chdir("rank0")
    assert infer.main(as_args(*scoring[1:], "one.json")) == 0
    run(launch_command(3, INFER, *scoring[1:], "three.json"))
    last = read_jsonl("run")[-1]
    for name in ("one", "two", "three"):
        score = score_of(f"{name}.json")
        assert (score["top1"], score["images"]) == (last["val_top1"], 21)
        assert score["loss"] == pytest.approx(last["val_loss"], rel=1e-12)


def test_bad_input_stops_all_ranks_with_one_message_and_touches_nothing(two_ranks, photos):
    train_in_process(*TINY, "--data", photos, "--epochs", 2, "--save", "run")
    before = folder_contents("run")
    Path("empty").mkdir()
    shutil.copytree(photos, "extra")
    shutil.copytree("extra/val/ant", "extra/val/dog")
    shutil.copytree(photos / "val", "fewer", ignore=shutil.ignore_patterns("00.jpg"))
    cases = {
        "Did you mean DARTS_V2": ["--arch", "DRATS_V2"],
        "does not exist": ["--data", "nowhere"],
        "no labelled images": ["--data", "empty"],
        "dog": ["--data", "extra"],
        "larger than the 63": ["--global-batch-size", 64],
        "fewer than 2 images": ["--global-batch-size", 3],
        "Unknown flag --speed": ["--speed", 1],
        "no checkpoint to resume": ["--resume"],
        "cannot write in /proc": ["--save", "/proc/run"],
        "--layers (3 there, 4 here)": ["--save", "run", "--layers", 4],
        "--arch (DARTS_V2 there, PDARTS here)": ["--save", "run", "--arch", "pdarts"],
        "it may only grow": ["--save", "run", "--epochs", 1],
        "other file names": ["--save", "run", "--val-dir", "fewer"],
    }
    errors, _ = two_ranks(
        [["train", *TINY, "--data", photos, "--epochs", 2, *flags] for flags in cases.values()]
    )
    for expected, message in zip(cases, errors, strict=True):
        assert expected in message
    assert folder_contents("run") == before and not Path("runs").exists()


def test_error_under_the_launcher_is_one_line_from_rank_0(photos):
    for rank in (0, 1):
        shutil.copytree(photos, f"data{rank}/set")
    Path("data1/set/train/bee/03.jpg").unlink()
    enter = 'cd data$HOROVOD_RANK && exec "$@"'
    launcher = launch_command(2)
    output = run(
        [
            *WRAPPER,
            *launcher[:-1],
            "sh",
            "-c",
            enter,
            "sh",
            launcher[-1],
            TRAIN,
            *TINY,
            "--data",
            "set",
        ],
        expect=2,
    )
    (message,) = [line for line in output.splitlines() if "error: " in line]
    assert message.startswith("[0]<stderr>:error: set differs between ranks")
    assert "rank 1 sees 3 classes, 62 training" in message
    assert "Traceback" not in output


def test_srun_tasks_that_horovod_does_not_join_are_refused():
    output = run([sys.executable, TRAIN], expect=1, env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"})
    assert "srun started 4 tasks, but Horovod sees 1" in output


@pytest.mark.slow
def test_without_horovod_one_process_trains_and_a_multi_rank_launch_is_refused():
    Path("hidden/horovod").mkdir(parents=True)
    Path("hidden/horovod/__init__.py").write_text("raise ImportError('not installed')")
    env = os.environ | {"PYTHONPATH": "hidden"}
    lines = run([sys.executable, TRAIN, "--max-steps", 1], env=env).splitlines()
    assert "embedded Fashion-MNIST sample" in lines[0] and lines[0] == lines[-1]
    assert "install_horovod.py" in run(
        [sys.executable, TRAIN], expect=1, env=env | {"HOROVOD_SIZE": "2"}
    )


def test_finished_run_reports_it_and_can_be_extended(photos, capsys):
    flags = ["--data", photos, "--save", "run", *TINY]
    train_in_process(*flags, "--epochs", 2)
    weights = Path("run/checkpoint.pth.tar").read_bytes()
    train_in_process(*flags, "--epochs", 2)
    assert "Already finished" in capsys.readouterr().out
    assert Path("run/checkpoint.pth.tar").read_bytes() == weights
    train_in_process(
        "--data",
        shutil.copytree(photos, "moved"),
        "--resume_dir",
        "run",
        "--epochs",
        3,
        "--no-cuda",
    )
    assert "from 2 to 3 epochs. The triangular decay is stretched" in capsys.readouterr().out
    assert_each_epoch_once("run", 3)
    assert checkpoint("run")["options"]["warmup_epochs"] == pytest.approx(0.05 * 2)
    assert "--seed" in error_message_of(
        capsys, train.main, "--data", photos, "--resume", "run", "--seed", 1
    )


@pytest.mark.parametrize(
    "extras",
    [
        ["--optimizer", "adamw", "--peak-lr", 0.001, "--no-decay-norms", "--freeze-epochs", 1],
        ["--mixup", "--cutmix", "--ema", 0.9, "--cutout", 8, "--nesterov", "--auxiliary"],
        ["--precision", "fp16", "--batch-size", 5],
        ["--arch", "squeezenet1_1", "--image-size", 64, "--start-size", 0.5, "--peak-lr", 0.001],
    ],
    ids=lambda extras: extras[0],
)
def test_every_feature_resumes_exactly(photos, extras):
    common = TINY[7:13] + TINY[15:] if "--arch" in extras else TINY  # A baseline has no cells.
    flags = [*common, "--data", photos, "--epochs", 2, "--eval-steps", 4, *extras]
    train_in_process(*flags, "--save", "unbroken")
    train_in_process(*flags, "--save", "run", "--max-steps", 4)
    train_in_process(*flags, "--save", "run", "--max-steps", 8, "--num-workers", 2)
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "unbroken")
    assert checkpoint("run")["exchange"] == checkpoint("unbroken")["exchange"]
    assert [row["step"] for row in read_jsonl("run", "evaluations.jsonl")] == [4, 8]


def test_gradient_checkpointing_keeps_the_result_and_gpu_options_fall_back_on_a_cpu(photos, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 2]
    train_in_process(*flags, "--save", "plain")
    train_in_process(*flags, "--save", "run", "--grad-checkpointing", "--cuda-graphs", "--profile")
    assert_same_run("run", "plain")
    output = capsys.readouterr()
    assert "--cuda-graphs needs a GPU" in output.err and "--timeline-filename" in output.out
    assert "aten::convolution" in Path("run/trace.json").read_text()


def test_progress_bar_shows_the_main_metrics_within_80_columns(photos, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    train_in_process(*TINY, "--data", photos, "--epochs", 1, "--save", "run")
    bars = [bar[:80] for bar in capsys.readouterr().err.split("\r")]
    assert any(re.match(r"epoch 1/1 100%\|█{10}\| ETA .*top-1 .* images/s", bar) for bar in bars)


@pytest.mark.slow
def test_compile_falls_back_without_a_compiler(photos):
    flags = [*TINY, "--data", photos, "--max-steps", 2, "--layers", 1]
    train_in_process(*flags, "--save", "plain")
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path.cwd())}
    assert "--compile failed" in run(
        [sys.executable, TRAIN, *flags, "--save", "run", "--compile"], env=env
    )
    torch.testing.assert_close(
        checkpoint("run")["state_dict"], checkpoint("plain")["state_dict"], rtol=0, atol=0
    )


def test_damaged_images_are_named_once_and_left_out_on_ranks(two_ranks):
    data = write_photos(Path("data"))
    (data / "train/ant/00.jpg").write_bytes(b"")
    truncated = data / os.fsdecode(b"val/bee/\xff.jpg")
    truncated.write_bytes((data / "val/bee/00.jpg").read_bytes()[:900])
    flags = ["train", *TINY, "--data", data, "--max-damaged", 5, "--save"]
    errors, output = two_ranks(
        [
            [*flags, "run", "--epochs", 2],
            [*flags, "run", "--epochs", 3],
            [*flags, "strict", "--max-damaged", 1],
        ],
    )
    assert errors[:2] == [None, None] and "--max-damaged 1" in errors[2]
    listed = sorted(
        line.split("\t")[:2] for line in Path("run/damaged.tsv").read_text().splitlines()
    )
    assert listed == [["train", "ant/00.jpg"], ["val", "bee/\\udcff.jpg"]]
    assert Path("run/log.txt").read_text().count("ant/00.jpg: empty file") == 1
    assert "on 21 images (1 damaged left out)" in output


def test_format_1_run_folder_still_resumes_and_scores():
    shutil.copytree(FIXTURES / "format-1", "stored")
    logged = read_jsonl("stored/run")[0]
    flags = ["--data", "stored/pack", "--no-cuda"]
    assert (
        infer.main(
            as_args("--checkpoint", "stored/run/model_best.pth.tar", *flags, "--output", "s.json")
        )
        == 0
    )
    assert score_of("s.json")["loss"] == pytest.approx(logged["val_loss"], rel=1e-4)
    train_in_process("--resume-dir", "stored/run", *flags)
    assert read_jsonl("stored/run")[0] == logged
    assert_each_epoch_once("stored/run", 2)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("raw", [False, True], ids=["folders", "raw pack"])
def test_two_ranks_reach_50_percent_on_flowers(raw):
    data = SHARED / "data/flowers"
    if raw:
        pack(str(data), Path("pack"), PackOptions(raw=True))
        data = Path("pack")
    flags = (
        "--arch DARTS_V2 --init-channels 16 --layers 5 --image-size 96 --epochs 15 --batch-size 16"
    )
    flags += " --learning-rate 0.025 --save run --no-cuda"
    run(launch_command(2, TRAIN, "--data", data, *flags.split()))
    best = checkpoint("run")["best_acc_top1"]
    print("flowers:", best, read_jsonl("run")[-1])
    assert best >= 50
    for ranks in (1, 2, 3):
        scoring = ["--checkpoint", "run/model_best.pth.tar", "--data", data, "--no-cuda"]
        run(launch_command(ranks, INFER, *scoring, "--output", "s.json"))
        assert (score_of("s.json")["top1"], score_of("s.json")["images"]) == (best, 250)


@needs_shared
@pytest.mark.slow
def test_full_size_network_trains_for_three_steps():
    flags = [
        *("--recipe", "msr-darts"),
        "--batch-size",
        4,
        "--learning-rate",
        0.01,
        "--max-steps",
        3,
        "--save",
        "run",
        "--no-cuda",
    ]
    output = run(launch_command(2, TRAIN, "--data", SHARED / "data/flowers", *flags))
    assert "width 48, 14 cells, variant plain, 224 px" in output
    assert "in the auxiliary head" in output
    assert checkpoint("run")["state_dict"]["stem0.1.num_batches_tracked"] == 3
