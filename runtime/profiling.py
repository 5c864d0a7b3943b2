"""Showing users their own bottleneck."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

SKIPPED_STEPS, TRACED_STEPS = 3, 3
HIGH_DATA_WAIT = 0.2


@contextmanager
def tracing(path: Path | None, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. With a `path`, a few steps are traced to it."""
    if path is None:
        yield lambda: None
        return

    def write(profile: torch.profiler.profile) -> None:
        profile.export_chrome_trace(str(path))
        say(
            f"Wrote a trace to {path}; open it in Perfetto or chrome://tracing. For Horovod's "
            "own timeline, add --timeline-filename FILE.json to horovodrun."
        )

    schedule = torch.profiler.schedule(
        wait=SKIPPED_STEPS - 1, warmup=1, active=TRACED_STEPS, repeat=1
    )
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profile:
        yield profile.step


def data_wait_advice(share: float) -> str:
    return (
        f"The devices wait for data: {share:.0%} of the time. Give each rank more cores or a "
        "higher --num-workers, put the data on a local disk, or store it "
        "decoded with: hvdarts pack --raw DATA OUT"
    )
