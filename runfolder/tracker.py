"""Sends a run's metrics to Weights & Biases for --wandb.

The wandb client runs in a separate process, so that it can never block or crash training.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from hvdarts.config.options import ResolvedOptions
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import read_final_score
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runfolder.records import step_scalars, validation_scalars

CLIENT_SCRIPT = Path(__file__).with_name("wandb_client.py")
CLOSE_TIMEOUT_SECONDS = 30.0  # The longest wait for the client, once the run is saved.


def _message(row: MetricsRow, options: ResolvedOptions) -> MetricsRow:
    """Convert the metrics of a step or a validation to a message for the wandb client process."""
    # The position increases through the run. After a resume, the client uses it to skip metrics
    # that were already uploaded.
    if "epoch" in row:
        position = 2 * row["step"] + 1
        metrics = validation_scalars(row, options) | {"epoch": row["epoch"]}
    else:
        position, metrics = 2 * row["step"], step_scalars(row)
    return {"position": position, "metrics": metrics | {"step": row["step"]}}


class WandbTracker:
    """Sends a run's metrics to Weights & Biases through a child process that runs wandb.

    If that process fails, the user gets one warning and training continues.
    """

    def __init__(self, folder: Path, experiment: Experiment, warn: Callable[[str], None]) -> None:
        self._folder, self._warn, self._output = folder, warn, folder / "wandb" / "client.log"
        self._messages: SimpleQueue[MetricsRow] = SimpleQueue()
        self._client: subprocess.Popen[bytes] | None = None
        self._position = -1
        options = self._options = experiment.options
        self._messages.put(
            {
                "project": options.wandb,
                "id": experiment.run.id,
                "name": folder.resolve().name,
                "group": options.name or None,
                "notes": options.note,
                "job_type": options.command,
                "dir": str(folder.absolute()),
                "config": asdict(options),
            }
        )
        try:
            self._output.parent.mkdir(exist_ok=True)
            with self._output.open("wb") as output:
                # In a new session the client has no terminal to prompt on, and gets no Ctrl-C.
                self._client = subprocess.Popen(
                    [sys.executable, "-P", CLIENT_SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            self._give_up(str(error))
        else:
            threading.Thread(target=self._feed, args=(self._client.stdin,), daemon=True).start()

    def _feed(self, pipe: IO[bytes]) -> None:
        """Write queued messages to `pipe`, the stdin of the wandb client process.

        This runs on a background thread, and ends once it has sent the run's exit code.
        """
        message: MetricsRow = {}
        with suppress(OSError), pipe:
            while "exit_code" not in message:
                message = self._messages.get()
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def send(self, step_rows: list[MetricsRow], progress: RunProgress | None = None) -> None:
        """Queue per-step metrics, and the validation metrics in `progress`, for upload to wandb.

        Metrics that an earlier call has queued are skipped.
        """
        if self._client and self._client.poll() is not None:
            self._give_up(self._last_output_line())
        rows = step_rows + (progress.history + progress.evaluations if progress else [])
        # An imported epoch has no step, and an uploaded row could not be taken back.
        lasting = (row for row in rows if "step" in row and not row.get("provisional"))
        messages = (_message(row, self._options) for row in lasting)
        for message in sorted(messages, key=lambda message: message["position"]):
            if self._client and message["position"] > self._position:
                self._position = message["position"]
                self._messages.put(message)

    def close(self, failed: bool) -> None:
        """Send the run's test score and exit code to the wandb client process, then let it exit.

        This waits for the process, and kills it if it takes too long.
        """
        test = read_final_score(self._folder)
        summary = {f"Test/{key}": value for key, value in (asdict(test) if test else {}).items()}
        self._messages.put({"exit_code": int(failed), "summary": summary})
        client = self._client
        if client is None:
            return
        try:
            if client.wait(CLOSE_TIMEOUT_SECONDS):
                self._give_up(self._last_output_line())
        except subprocess.TimeoutExpired:
            self._give_up(f"it did not finish in {CLOSE_TIMEOUT_SECONDS:g} s")
        finally:
            if client.poll() is None:
                os.killpg(client.pid, signal.SIGKILL)
                client.wait()

    def _last_output_line(self) -> str:
        """Return the last line that the wandb client process printed, to explain why it exited."""
        with suppress(OSError, IndexError):
            return self._output.read_text("utf-8", "replace").splitlines()[-1]
        return "it exited with no output"

    def _give_up(self, reason: str) -> None:
        """Stop sending metrics, and warn the user with the reason."""
        self._client = None
        self._warn(
            f"--wandb has stopped ({reason}); see {self._output}. The run is unharmed, and the "
            "same command sends what is missing, even after the run has finished."
        )
