"""Tests of the wrapper scripts/launch.py.

Set HVDARTS_HOST_PYTHON to run the wrapper with another interpreter, such as Python 3.6.
"""

import ast
import builtins
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from hvdarts.scripts import launch
from tests.support import run, running_process, status, wait_until

WRAPPER = [os.environ.get("HVDARTS_HOST_PYTHON", sys.executable), launch.__file__]
# The modules, attributes, keywords and built-ins that the wrapper uses. Add to them only after
# this file has passed with HVDARTS_HOST_PYTHON set to a Python 3.6.
SEEN_ON_3_6 = """
Any CDLL Dict Iterable List OSError Optional PIPE Path Popen SIGINT SIGTERM SIGUSR1 Thread
ValueError __doc__ __name__ absolute any append args argv bool buffer bytes contextlib count ctypes
daemon dir dumps encoding env environ exists exit file filename flush get ignore_errors indent int
join json kill len listdir loads mkdtemp name os parent pathlib platform poll prctl preexec_fn
prefix print read_text replace returncode rmtree set shutil signal sleep start start_new_session
startswith stderr str strerror subprocess suppress sys target tempfile terminate threading time
touch typing with_name write write_text
"""


def test_the_wrapper_uses_only_features_of_python_3_6():
    tree = ast.parse(Path(launch.__file__).read_text(), feature_version=(3, 6))
    used = set()
    for node in ast.walk(tree):
        match node:
            case ast.alias(name=name) | ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.ImportFrom(module=name):
                used.add(name)
            case ast.Name(id=name) if hasattr(builtins, name):
                used.add(name)
            case ast.BinOp(op=ast.BitOr()) | ast.AugAssign(op=ast.BitOr()):
                used.add("|")
            case ast.Subscript(value=ast.Name(id=name)) if hasattr(builtins, name):
                used.add(f"{name}[]")
    assert used - set(SEEN_ON_3_6.split()) == set()


def test_horovodrun_gets_gloo_unless_the_user_chose_a_controller():
    assert launch.with_launcher_defaults(["bin/horovodrun", "-np", "2"])[1:3] == [
        "--gloo",
        "--start-timeout",
    ]
    assert "--gloo" not in launch.with_launcher_defaults(["horovodrun", "--mpi"])
    assert launch.with_launcher_defaults(["python", "x"]) == ["python", "x"]


def test_the_wrapper_forwards_exit_codes_and_signals_of_other_commands():
    run([*WRAPPER, "sh", "-c", "exit 7"], expect=7)
    assert "no-such-program" in run([*WRAPPER, "no-such-program"], expect=2)
    with running_process([*WRAPPER, "sh", "-c", "touch up; exec sleep 600"]) as wrapper:
        wait_until(Path("up").exists, wrapper)
        wrapper.terminate()
        assert wrapper.wait(30) == launch.STOPPED


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_asks_a_running_job_to_save(number):
    job = """cd "$HVDARTS_CONTROL"; echo '{"state": "running"}' >status.json; touch ../up
        until [ -e STOP ]; do sleep 0.01; done
        echo '{"state": "stopped"}' >status.json"""
    env = os.environ | {"HVDARTS_CONTROL_ROOT": "."}
    with running_process([*WRAPPER, "sh", "-c", job], env=env) as wrapper:
        wait_until(Path("up").exists, wrapper)
        wrapper.send_signal(number)
        assert wrapper.wait(30) == launch.STOPPED
    assert not list(Path().glob(".launch-*"))


def test_a_killed_job_is_recorded_as_failed():
    Path("status.json").write_text(json.dumps({"state": "running", "pid": 1, "folder": "."}))
    run([*WRAPPER, "sh", "-c", 'cp status.json "$HVDARTS_CONTROL"; exit 137'], expect=1)
    assert status(".")["state"] == "failed" and "137" in status(".")["reason"]
