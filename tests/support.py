"""Shared test helpers: tiny data sets, ways to launch the commands, and checks on run folders."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from hvdarts import train

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("HVDARTS_SHARED", ROOT.parent / "shared"))
FIXTURES = ROOT / "tests" / "fixtures"
HOROVODRUN = Path(sys.executable).with_name("horovodrun")
TORCHRUN = Path(sys.executable).with_name("torchrun")
LAUNCHERS = ("horovodrun", "torchrun")
LOOPBACK = ["--local-addr", "127.0.0.1"]
TRAIN, INFER = ROOT / "train.py", ROOT / "infer.py"
WRAPPER = [sys.executable, ROOT / "scripts" / "launch.py"]
# Flags for a network and a batch so small that an epoch on the `photos` fixture takes six steps.
TINY = [
    *("--arch", "DARTS_V2", "--init-channels", 4, "--layers", 3, "--no-auxiliary"),
    *("--image-size", 32, "--global-batch-size", 12, "--peak-lr", 0.05, "--drop-path-prob", 0.3),
    *("--val-batch-size", 4, "--num-workers", 0, "--no-cuda"),
]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} is not there")


def shared_json(name):
    """Return the content of a JSON file in the shared data folder, or {} without that folder."""
    return json.loads((SHARED / name).read_text()) if SHARED.is_dir() else {}


def write_photos(folder, classes=("ant", "bee", "cow"), counts=(21, 7)):
    """Write train/ and val/ folders of small JPEGs under `folder`, and return `folder`.

    `counts` gives the images per class in each split. They are noise with a tint for each class, so
    that there is something to learn.
    """
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        for label, name in enumerate(classes):
            (folder / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(0, 160, (40 + i % 3, 48, 3), np.uint8)
                pixels[..., label % 3] += 90
                Image.fromarray(pixels).save(folder / split / name / f"{i:02}.jpg")
    return folder


def as_args(*arguments):
    """Return the arguments as a list of strings, for use as a command line."""
    return [str(argument) for argument in arguments]


def train_in_process(*flags):
    """Run train.py in this process, and assert that it succeeds."""
    assert train.main(as_args(*flags)) == 0


def error_message_of(capsys, main, *flags, code=2):
    """Run a command's `main`, assert that it fails with one clean error, and return its stderr."""
    capsys.readouterr()
    assert main(as_args(*flags)) == code
    message = capsys.readouterr().err
    assert message.count("error: ") == 1 and "Traceback" not in message
    return message


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_command(count, *command, launcher="horovodrun"):
    """Return the command line that runs a Python script on `count` ranks under `launcher`."""
    if launcher == "torchrun":
        return as_args(TORCHRUN, "--standalone", *LOOPBACK, "--nproc-per-node", count, *command)
    return as_args(
        HOROVODRUN, "--gloo", "--start-timeout", 300, "-np", count, sys.executable, *command
    )


@contextmanager
def running_process(command, log="output.txt", **settings):
    """Start a process whose output goes to `log`. Kill it and its children when the block ends."""
    with open(log, "w") as output:
        process = psutil.Popen(
            as_args(*command), stdout=output, stderr=output, stdin=subprocess.DEVNULL, **settings
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def run(command, expect=0, seconds=1200, **settings):
    """Run a command as a subprocess, assert that it exits with `expect`, and return its output."""
    with running_process(command, **settings) as process:
        code = process.wait(seconds)
    output = Path("output.txt").read_text(errors="replace")
    assert code == expect, output
    return output


def run_many(count, commands, launcher="horovodrun", **settings):
    """Run several hvdarts commands one after another, in a single launch of `count` ranks.

    Returns each command's error message, or None if it succeeded, and the output of the launch.
    """
    Path("commands.json").write_text(json.dumps([as_args(*command) for command in commands]))
    script = ROOT / "tests/ranks/commands.py"
    output = run(launch_command(count, script, Path.cwd(), launcher=launcher), **settings)
    return _read_errors(count), output


def _read_errors(count):
    """Return each command's error message or None, after asserting that all ranks agree on them."""
    ends = [json.loads(Path(f"ends{rank}.json").read_text()) for rank in range(count)]
    assert all(rank_ends == ends[0] for rank_ends in ends), "the ranks ended differently"
    return ends[0]


class TwoRanks:
    """Runs hvdarts commands on two ranks, reusing one horovodrun launch across tests to save time.

    Calling it with a list of commands returns each one's error message, or None, and the output.
    """

    def __init__(self):
        self._stack, self._last = ExitStack(), None

    def __call__(self, commands):
        Path("commands.json").write_text(json.dumps([as_args(*command) for command in commands]))
        here, last, self._last = Path.cwd(), self._last, None
        if last:
            (last / "next").symlink_to(here)
        else:
            self.close()  # A failed test may have left the old ranks in any state.
            command = launch_command(2, ROOT / "tests/ranks/commands.py", here, "--stay")
            self._job, self._log = (
                self._stack.enter_context(running_process(command)),
                here / "output.txt",
            )
        end_marker = f"End of the commands in {here}."

        def output():
            text = self._log.read_text(errors="replace").rpartition(f"commands in {last}.")[2]
            assert self._job.poll() is None, text
            return text.count(end_marker) == 2 and Path("ends1.json").exists() and text

        text = wait_until(output, seconds=1200, every=0.1)
        wait_until(Path("ends0.json").exists)
        self._last = here
        return _read_errors(2), text

    def close(self):
        self._stack.close()
        self._last = None


def wait_until(condition, process=None, seconds=300, every=0.005):
    """Poll `condition` until it returns a true value, and return that value.

    The test fails after `seconds`, or as soon as `process` exits.
    """
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, Path("output.txt").read_text()
        assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
        time.sleep(every)
    return result


def status(folder):
    """Return the content of a run folder's status.json, or {} if it does not exist yet."""
    path = Path(folder, "status.json")
    return json.loads(path.read_text()) if path.exists() else {}


def read_jsonl(folder, name="metrics.jsonl"):
    """Return the rows of a JSON Lines file in a run folder."""
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def checkpoint(folder, name="checkpoint.pth.tar"):
    """Load a checkpoint file of a run folder as a plain dict."""
    return torch.load(Path(folder, name), weights_only=True)


def folder_contents(folder):
    """Return the bytes of each file in `folder`, by name."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _assert_same_checkpoint(folder, unbroken, name):
    actual, expected = checkpoint(folder, name), checkpoint(unbroken, name)
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0
    )


def assert_same_run(folder, unbroken):
    """Assert that a run ended with the same bits and metrics as the run in `unbroken`."""
    _assert_same_checkpoint(folder, unbroken, "checkpoint.pth.tar")
    best, expected_best = (checkpoint(run, "model_best.pth.tar") for run in (folder, unbroken))
    assert best["progress"]["step"] == expected_best["progress"]["step"], "another step is the best"
    _assert_same_checkpoint(folder, unbroken, "model_best.pth.tar")
    timing_fields = dict.fromkeys(("images_per_s", "data_wait", "time", "exchange"), 0)
    for row, expected_row in zip(read_jsonl(folder), read_jsonl(unbroken), strict=True):
        for key, value in (expected_row | timing_fields).items():
            expected = pytest.approx(value, rel=1e-9) if isinstance(value, float) else value
            assert (row | timing_fields)[key] == expected, key
    assert_each_epoch_once(folder, len(read_jsonl(unbroken)))


def assert_each_epoch_once(folder, epochs):
    """Assert that metrics.jsonl, test_acc_1.txt, log.txt and TensorBoard list each epoch once."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    numbers = list(range(1, epochs + 1))
    assert [row["epoch"] for row in read_jsonl(folder)] == numbers
    scores = [float(line) for line in Path(folder, "test_acc_1.txt").read_text().split()]
    assert scores == [row["val_top1"] for row in read_jsonl(folder)]
    lines = [line.split() for line in Path(folder, "log.txt").read_text().splitlines()]
    assert sorted(int(w[3].split("/")[0]) for w in lines if w[2:3] == ["Epoch"]) == numbers
    events = [
        e for f in Path(folder).glob("events.*") for e in LegacyEventFileLoader(str(f)).Load()
    ]
    points = [
        (e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "Val/Avg_Top1"
    ]
    assert points == [
        (n, pytest.approx(score / 100)) for n, score in zip(numbers, scores, strict=True)
    ]
