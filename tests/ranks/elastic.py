"""Run train.py slowly until a file `hurry` exists, and log the samples of every micro-batch.

A step takes a second, or three on a lone rank, so that the run lasts until other nodes have joined.
"""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from hvdarts import train
from hvdarts.training.data import TrainingData
from hvdarts.training.trainer import Trainer
from tests.ranks.patches import RANK, before_each_micro_batch

real_enter = Trainer.__enter__


def enter(self):
    global trainer, attempt
    trainer, attempt = self, self.world.broadcast(time.time_ns())
    return real_enter(self)


def log_micro_batch(batch, epoch):
    row = [attempt, trainer.world.size, trainer.progress.step + 1, epoch, batch.indices.tolist()]
    with open(f"passes{RANK}.jsonl", "a") as file:
        file.write(json.dumps(row) + "\n")
    deadline = time.monotonic() + (3 if trainer.world.size == 1 else 1)
    while time.monotonic() < deadline and not (Path("hurry").exists() or trainer.stop.reason()):
        time.sleep(0.05)


Trainer.__enter__, TrainingData.feed = enter, before_each_micro_batch(log_micro_batch)
sys.exit(train.main())
