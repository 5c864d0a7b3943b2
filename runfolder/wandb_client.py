"""The program that talks to Weights & Biases. `tracker.py` starts it, and it imports none of ours.

It reads lines of JSON: the arguments of `wandb.init`, then figures, and last an exit code.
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
    for line in sys.stdin:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put({"exit_code": 1})  # The run was killed, unless it has sent its own.
    signal.alarm(ORPHAN_SECONDS)  # Nobody is left to end a client that hangs.


def main() -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(messages,), daemon=True).start()
    import wandb

    # The console and the command line would be this program's, not the run's.
    settings = wandb.Settings(console="off", x_disable_meta=True, save_code=False)
    run = wandb.init(**messages.get(), resume="allow", allow_val_change=True, settings=settings)
    run.define_metric("*", step_metric="step")
    first = run.step  # The server has those before it.
    while "exit_code" not in (message := messages.get()):
        if message["place"] >= first:
            run.log(message["figures"], step=message["place"], commit=True)
    run.summary.update(message.get("summary", {}))
    run.finish(message["exit_code"])


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)
    os._exit(0)  # The reader may still wait for a line.
