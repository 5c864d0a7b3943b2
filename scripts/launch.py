#!/usr/bin/env python3
"""Run a training command so that SIGTERM, SIGINT and SIGUSR1 end it with a clean save.

    scripts/launch.py horovodrun -np 8 python train.py --data /imagenet
    scripts/launch.py torchrun --nproc-per-node 8 train.py --data /imagenet

horovodrun kills its ranks 5 s after a signal and loses their exit codes. This wrapper keeps
signals from it, asks the ranks to stop through a file, and waits for as long as that takes.
torchrun loses them too. It gets the signal, so that an elastic job goes on without this node.

Exit code: 0 finished; 75 stopped and saved, so run it again; 2 bad input; 1 failed.

Rank 0 must see the wrapper's scratch folder, unless each node has a wrapper around its torchrun.
If it runs on another machine or in a container, set HVDARTS_CONTROL_ROOT to a folder that both see.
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
    """Only the first frame tells torchrun's own traceback from a rank's."""
    held: List[bytes] = []
    for line in lines:
        held.append(line)
        other_frame = len(held) > 1 and b'torchrun", line' not in held[1]
        if other_frame or not held[0].startswith(b"Traceback (most"):
            show(b"".join(held))
            held = []
    if not any(b"ChildFailedError" in line or b"SignalException" in line for line in held):
        show(b"".join(held))


def relay_errors(lines: Iterable[bytes]) -> None:
    """When a rank fails, horovodrun adds a traceback of its own that only buries the reason."""
    held: List[bytes] = []
    for line in lines:
        if line.startswith(b"Traceback (most") or (held and not line.startswith(b"[")):
            held.append(line)
        else:
            show(line)
    if not any(line.startswith(b"RuntimeError: Horovod detected") for line in held):
        show(b"".join(held))


def show(raw: bytes) -> None:
    with suppress(OSError):
        sys.stderr.buffer.write(raw)
        sys.stderr.buffer.flush()


def with_launcher_defaults(command: List[str]) -> List[str]:
    """A Horovod built with MPI would otherwise pick it; and a cluster needs time to start."""
    if not is_horovodrun(command):
        return command
    chosen = {"--gloo", "--mpi", "--jsrun"} & set(command)
    patience = [] if "HOROVOD_START_TIMEOUT" in os.environ else ["--start-timeout", "600"]
    return [command[0], *([] if chosen else ["--gloo"]), *patience, *command[1:]]


def end_with_wrapper() -> None:
    """If the wrapper is killed outright, the job gets SIGTERM rather than running on unseen."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, int(signal.SIGTERM))


def read_status(folder: Path) -> Dict[str, Any]:
    try:
        os.listdir(folder)  # Makes NFS forget that the file was missing.
        return json.loads((folder / "status.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def record_death(status: Dict[str, Any], code: int) -> None:
    """A rank 0 that was killed could not say so itself."""
    path = Path(status["folder"], "status.json")
    reason = f"The job ended with exit code {code} and no last word: killed, or out of memory."
    if read_status(path.parent).get("pid") == status["pid"]:
        with suppress(OSError):
            partial = path.with_name(".status.json.launch.partial")
            failed = {**status, "state": "failed", "reason": reason}
            partial.write_text(json.dumps(failed, indent=2))
            partial.replace(path)


def supervise(command: List[str], control: Path) -> int:
    received: List[int] = []
    torchrun = is_torchrun(command)
    for number in SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    job = subprocess.Popen(
        with_launcher_defaults(command),
        env={**TORCHRUN_DEFAULTS, **os.environ, "HVDARTS_CONTROL": str(control)},
        start_new_session=True,
        preexec_fn=end_with_wrapper,
        stderr=subprocess.PIPE if torchrun or is_horovodrun(command) else None,
    )
    sieve = relay_torchrun_errors if torchrun else relay_errors
    relay = threading.Thread(target=sieve, args=(job.stderr or (),), daemon=True)
    relay.start()
    answered = 0
    while job.poll() is None:
        if len(received) > answered:
            first, answered = not answered, len(received)
            impatient = received.count(signal.SIGINT) > 1  # A second Ctrl-C will not wait.
            if not torchrun:
                with suppress(OSError):
                    (control / "STOP").touch()
                if impatient or not read_status(control):  # There is nothing to save yet.
                    job.terminate()
            elif impatient:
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
        record_death(status, code)
    if status:
        return {"finished": FINISHED, "stopped": STOPPED}.get(status["state"], FAILED)
    return STOPPED if received else code if code >= 0 else FAILED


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
