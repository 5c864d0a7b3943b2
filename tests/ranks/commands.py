"""Run under horovodrun: many train.py and infer.py commands for the price of one launch."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import cli
from training import entry

folder, rank, ends = Path(sys.argv[1]), os.environ["HOROVOD_RANK"], []


def keep_going(body):
    try:
        body()
        ends.append(None)
    except entry.SharedError as error:
        ends.append(str(error))


entry.run_command = keep_going
for command in json.loads((folder / "commands.json").read_text()):
    # A folder named rankN stands for what only that rank's machine sees.
    os.chdir(folder / f"rank{rank}" if (folder / f"rank{rank}").exists() else folder)
    cli.main(command)
(folder / f"ends{rank}.json").write_text(json.dumps(ends))
