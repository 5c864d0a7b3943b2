"""train.py with BatchNorm frozen, which makes a step independent of how its batch is split."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

from hvdarts import train

torch.nn.BatchNorm2d.train = lambda self, mode=True: torch.nn.Module.train(self, False)
for flags in json.loads(sys.argv[1]):
    assert train.main(flags) == 0
