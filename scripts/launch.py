#!/usr/bin/env python3
"""Run a training command so that SIGTERM, SIGINT and SIGUSR1 end it with a clean save.

    scripts/launch.py horovodrun -np 8 python train.py --data /imagenet
    scripts/launch.py torchrun --nproc-per-node 8 train.py --data /imagenet

horovodrun kills its ranks 5 s after a signal, which may be too soon to save. So this wrapper does
not forward the signal. It writes a file that asks the ranks to stop, and waits for them. torchrun
does get the signal, so that an elastic job can continue without this node.

Both launchers lose the ranks' exit codes, so the wrapper supplies its own: 0 finished; 75 stopped
and saved, so run it again; 2 bad input; 1 failed.

The wrapper and rank 0 communicate through a temporary folder. If rank 0 is on another machine or in
a container, set HVDARTS_CONTROL_ROOT to a folder that both can see. This is not needed if every
node runs its own torchrun under this wrapper.
"""

# This file runs on the host, outside any container, so it keeps to Python 3.6, as on RHEL 8.

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional

FINISHED, FAILED, REFUSED, STOPPED = 0, 1, 2, 75
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
TORCHRUN_DEFAULTS = {
    # With a store that outlives a restart, a node that joins later never learns its address.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600",  # Seconds for a save after a signal, not 30.
}


def is_horovodrun(command: List[str]) -> bool:
    return Path(command[0]).name == "horovodrun"


def is_torchrun(command: List[str]) -> bool:
    return Path(command[0]).name == "torchrun"


def relay_torchrun_errors(lines: Iterable[bytes]) -> None:
    """Copy `lines`, torchrun's stderr, to this process's stderr, without torchrun's own traceback.

    That traceback says only that a rank failed. The ranks' own tracebacks are kept.
    """
    held: List[bytes] = []
    for line in lines:
        held.append(line)
        # Only the first frame shows whether a traceback is torchrun's or a rank's.
        other_frame = len(held) > 1 and b'torchrun", line' not in held[1]
        if other_frame or not held[0].startswith(b"Traceback (most"):
            write_stderr(b"".join(held))
            held = []
    if not any(b"ChildFailedError" in line or b"SignalException" in line for line in held):
        write_stderr(b"".join(held))


def relay_horovodrun_errors(lines: Iterable[bytes]) -> None:
    """Copy `lines`, horovodrun's stderr, to this process's stderr, without horovodrun's traceback.

    horovodrun prints that traceback when a rank fails, and it would bury the rank's own message.
    """
    held: List[bytes] = []
    for line in lines:
        if line.startswith(b"Traceback (most") or (held and not line.startswith(b"[")):
            held.append(line)
        else:
            write_stderr(line)
    if not any(line.startswith(b"RuntimeError: Horovod detected") for line in held):
        write_stderr(b"".join(held))


def write_stderr(raw: bytes) -> None:
    with suppress(OSError):
        sys.stderr.buffer.write(raw)
        sys.stderr.buffer.flush()


def with_launcher_defaults(command: List[str]) -> List[str]:
    """Return a horovodrun `command` with --gloo and a 600 s start timeout added as defaults.

    Without --gloo, a Horovod built with MPI would use MPI. The timeout gives a large cluster time
    to start. Commands other than horovodrun are returned unchanged.
    """
    if not is_horovodrun(command):
        return command
    has_controller = {"--gloo", "--mpi", "--jsrun"} & set(command)
    controller = [] if has_controller else ["--gloo"]
    timeout = [] if "HOROVOD_START_TIMEOUT" in os.environ else ["--start-timeout", "600"]
    return [command[0], *controller, *timeout, *command[1:]]


def terminate_with_wrapper() -> None:
    """Ask Linux to send the calling process SIGTERM when its parent process, launch.py, dies.

    Otherwise the training job would keep running unnoticed after launch.py is killed.
    """
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, int(signal.SIGTERM))


def read_status(folder: Path) -> Dict[str, Any]:
    """Return the content of status.json in `folder`, or an empty dict if it cannot be read."""
    try:
        os.listdir(folder)  # Makes NFS forget that the file was missing.
        return json.loads((folder / "status.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def record_failure(status: Dict[str, Any], code: int) -> None:
    """Set the state in a run's status.json to "failed", for a run that was killed without warning.

    `status` is the last status that the run wrote, and `code` is the job's exit code.
    """
    path = Path(status["folder"], "status.json")
    reason = f"The job ended with exit code {code} and no message: it was killed or out of memory."
    if read_status(path.parent).get("pid") == status["pid"]:
        with suppress(OSError):
            partial = path.with_name(".status.json.launch.partial")
            failed = {**status, "state": "failed", "reason": reason}
            partial.write_text(json.dumps(failed, indent=2))
            partial.replace(path)


def supervise(command: List[str], control: Path) -> int:
    """Run the training `command`, and on a signal ask its ranks to save and stop.

    The request and the ranks' status pass through files in the folder `control`. Returns an exit
    code: 0 finished, 75 stopped early, 2 bad input, 1 failed.
    """
    received: List[int] = []
    torchrun = is_torchrun(command)
    for number in SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    job = subprocess.Popen(
        with_launcher_defaults(command),
        env={**TORCHRUN_DEFAULTS, **os.environ, "HVDARTS_CONTROL": str(control)},
        start_new_session=True,
        preexec_fn=terminate_with_wrapper,
        stderr=subprocess.PIPE if torchrun or is_horovodrun(command) else None,
    )
    relay_function = relay_torchrun_errors if torchrun else relay_horovodrun_errors
    relay = threading.Thread(target=relay_function, args=(job.stderr or (),), daemon=True)
    relay.start()
    handled = 0
    while job.poll() is None:
        if len(received) > handled:
            first, handled = not handled, len(received)
            force = received.count(signal.SIGINT) > 1  # A second Ctrl-C will not wait.
            if not torchrun:
                with suppress(OSError):
                    (control / "STOP").touch()
                if force or not read_status(control):  # There is nothing to save yet.
                    job.terminate()
            elif force:
                job.kill()
            elif first:  # Further signals would cut short its wait for the ranks.
                job.terminate()
        time.sleep(0.05)

    relay.join(5)
    status, code = read_status(control), job.returncode
    if (control / "refused").exists() and not status:
        return REFUSED
    if (control / "stopped").exists() and not status:  # Rank 0 is on another node.
        return STOPPED
    if status.get("state") == "running":
        record_failure(status, code)
    if status:
        return {"finished": FINISHED, "stopped": STOPPED}.get(status["state"], FAILED)
    if received:
        return STOPPED
    return code if code >= 0 else FAILED


def main(argv: Optional[List[str]] = None) -> int:
    command = sys.argv[1:] if argv is None else argv
    if not command or command[0] in ("-h", "--help"):
        print(__doc__)
        return FINISHED if command else REFUSED
    root = os.environ.get("HVDARTS_CONTROL_ROOT") or None
    try:
        control = tempfile.mkdtemp(prefix=".launch-", dir=root)
        try:
            return supervise(command, Path(control).absolute())
        finally:
            shutil.rmtree(control, ignore_errors=True)
    except OSError as error:
        print(
            f"error: {error.filename}: {error.strerror}. Check the command, and that "
            "HVDARTS_CONTROL_ROOT, if set, is a writable folder.",
            file=sys.stderr,
        )
        return REFUSED


if __name__ == "__main__":
    sys.exit(main())
