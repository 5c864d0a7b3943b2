"""Tests that a command whose only result is its output fails if that output cannot be written."""

import os
import subprocess
import sys

from tests.support import ROOT, as_args


def run_with_stdout(command, output):
    """Run a Python command with stdout on `output`, and return its exit code and stderr lines."""
    result = subprocess.run(
        as_args(sys.executable, *command), stdout=output, stderr=subprocess.PIPE
    )
    return result.returncode, result.stderr.decode().splitlines()


def test_a_full_disk_gives_one_error_line_and_a_closed_pipe_exits_silently(trained, photos):
    labelling = [ROOT / "infer.py", "--checkpoint", trained, photos / "val/ant", "--no-cuda"]
    describing = [ROOT / "cli.py", "describe", "DARTS_V2", "--layers", 1]
    with open("/dev/full", "w") as full:
        for command in (labelling, [ROOT / "train.py", "--help"]):
            code, lines = run_with_stdout(command, full)
            assert code == 1 and len(lines) == 1 and "No space left" in lines[0]
    reader, writer = os.pipe()
    os.close(reader)
    assert run_with_stdout(describing, writer) == (141, [])
    os.close(writer)
