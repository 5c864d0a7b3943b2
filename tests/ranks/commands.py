"""Run many hvdarts commands in one launch of the ranks, since a launch takes several seconds.

The commands are in FOLDER/commands.json. A command may have one of these prefixes:

- `stop-at N`: the last rank gets SIGUSR1 during its Nth micro-batch.
- `as-on-a-gpu`: `--kernels auto` runs its trial, under Triton's interpreter.
- `frozen-batch-norm`: BatchNorm stays in evaluation mode.

The command `script PATH` runs a Python file instead. With --stay, the ranks then wait for a link
`next` that points to another folder of commands.
"""

import json
import os
import runpy
import signal
import sys
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from hvdarts import cli
from hvdarts.runtime import exits
from hvdarts.training.data import TrainingData
from hvdarts.training.fusing import choice
from hvdarts.utils.files import write_atomically
from tests.ranks.patches import IS_LAST, RANK, before_each_micro_batch, frozen_batch_norm

folder, rank, errors = Path(sys.argv[1]), RANK, []
real_gpu_of = choice.describe_gpu


def run_and_record(body):
    """Run a command and record its shared error, or None, instead of exiting."""
    try:
        body()
        errors.append(None)
    except exits.SharedError as error:
        errors.append(str(error))


def watch(batch, epoch):
    """Log a micro-batch's samples, and raise the signal that `stop-at` asks for."""
    global until_stop
    with open(folder / f"seen{rank}.txt", "a") as seen:
        seen.write("".join(f"{save} {epoch} {index}\n" for index in batch.indices))
    until_stop -= 1
    if until_stop == 0 and IS_LAST:
        signal.raise_signal(signal.SIGUSR1)


TrainingData.feed, exits.run_command = before_each_micro_batch(watch), run_and_record
while True:
    for command in json.loads((folder / "commands.json").read_text()):
        until_stop, patch = 0, nullcontext()
        if command[0] == "script":
            runpy.run_path(command[1])
            errors.append(None)
            continue
        if command[0] == "frozen-batch-norm":
            patch, command = frozen_batch_norm(), command[1:]
        if command[0] == "stop-at":
            until_stop, command = int(command[1]), command[2:]
        choice.describe_gpu = real_gpu_of
        if command[0] == "as-on-a-gpu":
            choice.describe_gpu, command = (
                lambda device: choice.GpuModel("Some GPU", 90),
                command[1:],
            )
        save = dict(pairwise(command)).get("--save")
        # A folder named rankN stands for what only that rank's machine sees.
        os.chdir(folder / f"rank{rank}" if (folder / f"rank{rank}").exists() else folder)
        with patch:
            cli.main(command)
    if rank == 0:
        for stream in (sys.stdout, sys.stderr):
            print(f"End of the commands in {folder}.", flush=True, file=stream)
    write_atomically(folder / f"ends{rank}.json", json.dumps(errors))
    if "--stay" not in sys.argv:
        break
    while not (folder / "next").exists():
        time.sleep(0.05)
    folder, errors = (folder / "next").readlink(), []
