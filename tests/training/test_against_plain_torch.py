"""Tests that compare a whole training run with a plain PyTorch loop on the same batches."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from hvdarts.models import load_network
from hvdarts.models.build import initial_network
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.progress import EpochTotals, RunProgress
from hvdarts.training.data import TrainingData
from tests.ranks.patches import before_each_micro_batch
from tests.support import TINY, checkpoint, read_jsonl, train_in_process, write_photos


@pytest.mark.parametrize("clip", [0.5, 1000])  # Clipping at 0.5 would hide a wrong scale.
def test_training_matches_a_plain_pytorch_loop(tmp_path, monkeypatch, clip):
    batches = []
    monkeypatch.setattr(
        TrainingData, "feed", before_each_micro_batch(lambda *both: batches.append(both))
    )
    data = write_photos(tmp_path / "data", "abcdefg", (4, 2))
    flags = ["--epochs", 2, "--warmup-epochs", 1, "--warmup-from", 0.5, "--peak-lr", 0.002]
    flags += ["--network", "cifar", "--layers", 1, "--ema", 0.3, "--wd", 0.1, "--grad-clip", clip]
    flags += ["--recipe", "msr-darts"]
    train_in_process(*TINY, *flags, "--data", data, "--num-workers", 0, "--save", "run")
    saved = checkpoint("run")
    assert [len(batch.images) for batch, _ in batches] == [12, 12, 4] * 2
    # Drop-path is at half of 0.3 in the second of two epochs, and keeps the expected value.
    factors = torch.cat([batch.drop_path_factors for batch, _ in batches[3:]], dim=1)
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.85])
    assert (factors == 0).float().mean().item() == pytest.approx(0.15, abs=0.06)

    network = initial_network(NetworkSpec.from_content(saved), 0, {}, torch.device("cpu"))
    optimizer = torch.optim.SGD(network.parameters(), 0, momentum=0.9, weight_decay=0.1)
    average = {k: v.clone() for k, v in network.state_dict().items() if v.is_floating_point()}
    lrs, sums = [0.002 * share for share in (4 / 6, 5 / 6, 1, 0.5, 0.5, 0.5)], np.zeros((2, 3))
    for step, ((batch, epoch), lr) in enumerate(zip(batches, lrs, strict=True), 1):
        logits, _ = network(batch.images, batch.drop_path_factors)
        loss = F.cross_entropy(logits, batch.labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        decay = min(0.3, step / (step + 9))
        average = {k: decay * v + (1 - decay) * network.state_dict()[k] for k, v in average.items()}
        label_ranks = (logits > logits.gather(1, batch.labels[:, None])).sum(1)
        sums[epoch] += (
            loss.item() * len(label_ranks),
            (label_ranks < 1).sum().item(),
            (label_ranks < 5).sum().item(),
        )

    tolerance = {"atol": 1e-6, "rtol": 1e-5}
    torch.testing.assert_close(
        saved["training_state_dict"], dict(network.state_dict()), **tolerance
    )
    torch.testing.assert_close(
        {key: saved["state_dict"][key] for key in average}, average, **tolerance
    )
    moments = [state["momentum_buffer"] for state in optimizer.state.values()]
    saved_moments = [state["momentum_buffer"] for state in saved["optimizer"]["state"].values()]
    torch.testing.assert_close(saved_moments, moments, atol=1e-4, rtol=1e-3)
    logged = [
        [row[f"train_{key}"] for key in ("loss", "top1", "top5")] for row in read_jsonl("run")
    ]
    np.testing.assert_allclose(logged, sums / 28 * [1, 100, 100], rtol=1e-5)

    scored, paths = load_network("run/checkpoint.pth.tar"), sorted(data.glob("val/*/*"))
    logits, _ = scored(torch.stack([scored.preprocess(Image.open(path)) for path in paths]))
    label_ranks = (logits > logits.gather(1, torch.arange(14)[:, None] // 2)).sum(1)
    expected = [100 * (label_ranks < k).sum().item() / 14 for k in (1, 5)]
    assert [read_jsonl("run")[-1][f"val_top{k}"] for k in (1, 5)] == pytest.approx(expected)
    assert expected[0] < expected[1] < 100


def test_earliest_of_equal_scores_stays_the_best():
    progress, is_new_best = RunProgress(), []
    for progress.step, top1 in enumerate([40, 50, 50, 45], 1):
        progress.tally = EpochTotals(seconds=math.inf)
        is_new_best.append(progress.record_validation({"val_top1": top1}, ends_epoch=True))
    assert is_new_best == [True, True, False, False] and progress.best_step == 2
