"""Helps users find a run's bottleneck: the --profile trace, and advice on slow data loading."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

SKIPPED_STEPS, TRACED_STEPS = 3, 3
HIGH_DATA_WAIT = 0.2


@contextmanager
def trace_steps(path: Path | None, log: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Profile a few training steps and write a Chrome trace to `path`, unless `path` is None.

    Yields a function that the loop must call after each step.
    """
    if path is None:
        yield lambda: None
        return

    def write(profile: torch.profiler.profile) -> None:
        profile.export_chrome_trace(str(path))
        log(
            f"Wrote a trace to {path}; open it in Perfetto or chrome://tracing. For Horovod's "
            "own timeline, add --timeline-filename FILE.json to horovodrun."
        )

    schedule = torch.profiler.schedule(
        wait=SKIPPED_STEPS - 1, warmup=1, active=TRACED_STEPS, repeat=1
    )
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profile:
        yield profile.step


def data_wait_advice(share: float) -> str:
    """Return advice for a run that spends the fraction `share` of its time waiting for data."""
    return (
        f"The devices wait for data: {share:.0%} of the time. Give each rank more cores or a "
        "higher --num-workers, put the data on a local disk, or store it "
        "decoded with: hvdarts pack --raw DATA OUT"
    )
