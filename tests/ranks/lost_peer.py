"""Check that a waiting rank notices a dead peer. Run this on two ranks under torchrun.

Rank 0 waits for work that never ends, as it would under NCCL, and rank 1 exits.
"""

import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

from hvdarts.exchange import torch_world
from hvdarts.utils.errors import RankLost

torch_world.PROBE_SECONDS = 0.05
world = torch_world.TorchWorld(60, 60)
# Live peers raise no error.
world.wait_checking_peers(ThreadPoolExecutor().submit(time.sleep, 0.3))
assert world.sum(torch.ones(1)) == 2
if world.rank:
    time.sleep(0.3)
    os._exit(0)  # With another code, torchrun would end rank 0 itself.
try:
    world.wait_checking_peers(Future())
except RankLost as error:
    print(error, flush=True)
    os._exit(0)
