"""Run train.py with a fault injected into the last rank: faulty.py FAULT FIRST LAST [flags].

The fault occurs in micro-batches FIRST to LAST, counted from 1.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

from hvdarts import train
from hvdarts.exchange.joining import join_world
from hvdarts.inference import evaluation
from hvdarts.runfolder import rotation
from hvdarts.training.data import TrainingData
from tests.ranks.patches import IS_LAST, RANK, before_each_micro_batch

fault, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
count = itertools.count(1)


def inject_fault(batch, epoch):
    with open(f"seen{RANK}.txt", "a") as seen:
        seen.write("".join(f"{epoch} {index}\n" for index in batch.indices))
    if first <= next(count) <= last and IS_LAST:
        match fault:
            case "raise":
                raise ZeroDivisionError("a planted bug")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "deadlock":
                join_world().sum(torch.zeros(7))
            case "hang":
                time.sleep(600)
            case "memory":
                torch.empty(1 << 55)
            case "nan":
                batch.images.fill_(float("nan"))
            case "slow":
                time.sleep(5)


def slowly(function, seconds):
    """Wrap `function` so that it creates slow.txt and sleeps before each call."""

    def call(*arguments):
        Path("slow.txt").touch()
        time.sleep(seconds)
        return function(*arguments)

    return call


TrainingData.feed = before_each_micro_batch(inject_fault)
if fault == "slow":
    rotation.serialize = slowly(rotation.serialize, 5)
if fault == "slow-validation":
    evaluation.batch_metrics = slowly(evaluation.batch_metrics, 1)
sys.exit(train.main(sys.argv[4:]))
