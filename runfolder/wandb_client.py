"""The child process that logs a run to Weights & Biases. `tracker.py` starts it.

It imports nothing from hvdarts. It reads JSON lines from stdin: first the arguments of
`wandb.init`, then metrics, and last an exit code.
"""

import json
import os
import queue
import signal
import sys
import threading
from typing import Any

ORPHAN_SECONDS = 60


def _read(messages: "queue.SimpleQueue[Any]") -> None:
    """Parse each line of stdin as JSON, and put the result on the queue `messages`.

    When stdin closes, start a timer that kills this process after `ORPHAN_SECONDS`, in case wandb
    hangs.
    """
    for line in sys.stdin:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put({"exit_code": 1})  # Used only if the run was killed before sending an exit code.
    signal.alarm(ORPHAN_SECONDS)  # Nobody is left to end a client that hangs.


def main() -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(messages,), daemon=True).start()
    import wandb

    # wandb would record this process's console and command line, not those of the run.
    settings = wandb.Settings(console="off", x_disable_meta=True, save_code=False)
    run = wandb.init(**messages.get(), resume="allow", allow_val_change=True, settings=settings)
    run.define_metric("*", step_metric="step")
    first_position = run.step  # The server already has the messages before this one.
    while "exit_code" not in (message := messages.get()):
        if message["position"] >= first_position:
            run.log(message["metrics"], step=message["position"], commit=True)
    run.summary.update(message.get("summary", {}))
    run.finish(message["exit_code"])


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)
    os._exit(0)  # The reader thread may still be blocked on stdin.
