"""Tests of scripts/gpu_trial.sh, which tries a machine's GPUs before a long job."""

import json
import sys
import time
from pathlib import Path

import pytest

from hvdarts.benchmarks.gpu_trial import StageFailed, run_until
from tests.support import ROOT, run


def test_hung_stage_dumps_its_childrens_stacks_to_the_log():
    Path("child.py").write_text("import time\ndef stuck():\n    time.sleep(99)\nstuck()\n")
    command = [
        "sh",
        "-c",
        'setsid "$0" "$1"; true',
        sys.executable,
        str(Path("child.py").resolve()),
    ]
    with pytest.raises(StageFailed, match="exceeded its time limit"):
        run_until(time.monotonic() + 2, Path("log").resolve(), command)
    assert "line 3 in stuck" in Path("log").read_text()


@pytest.mark.slow
def test_gpu_trial_passes_every_stage_on_the_cpu():
    run([ROOT / "scripts/gpu_trial.sh", "--cpu", "out.json"])
    stages = json.loads(Path("out.json").read_text())["stages"]
    assert len(stages) == 5 and all(stage["ok"] and stage["seconds"] > 0 for stage in stages)
