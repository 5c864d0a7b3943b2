"""train.py with a fault on the last rank: faulty.py FAULT FIRST_PASS LAST_PASS [flags]."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

import train
from inference import evaluation
from runfolder import rotation
from training.classification import Passes

fault, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
rank = int(os.environ.get("HOROVOD_RANK", 0))
is_last = rank == int(os.environ.get("HOROVOD_SIZE", 1)) - 1
count, real_pass = itertools.count(1), Passes.__call__


def faulty_pass(self, batch, epoch):
    with open(f"seen{rank}.txt", "a") as seen:
        seen.write("".join(f"{epoch} {index}\n" for index in batch.indices))
    if first <= next(count) <= last and is_last:
        match fault:
            case "raise":
                raise ZeroDivisionError("a planted bug")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "deadlock":
                self.exchange.world.sum(torch.zeros(7))
            case "memory":
                torch.empty(1 << 55)
            case "nan":
                self.flat.statistics.fill_(float("nan"))
                batch.factors.fill_(float("nan"))
            case "slow":
                time.sleep(5)
    return real_pass(self, batch, epoch)


def slowly(real, seconds):
    def call(*arguments):
        Path("slow.txt").touch()
        time.sleep(seconds)
        return real(*arguments)

    return call


Passes.__call__ = faulty_pass
if fault == "slow":
    rotation.serialize = slowly(rotation.serialize, 5)
if fault == "slow-validation":
    evaluation.figures = slowly(evaluation.figures, 1)
sys.exit(train.main(sys.argv[4:]))
