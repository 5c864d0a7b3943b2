"""Times several implementations in turns, each in its own process, and summarises the timings."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from hvdarts.training.fusing.trial import wait_for_gpu

# A contender is one of the implementations being compared. Calling it sets it up, and returns a
# function that does some work and returns the number of images processed.
Contender = Callable[[], Callable[[], float]]
Samples = dict[str, list[float]]  # Each measurement's value in each round.


def images_per_second(work: Callable[[], float], seconds: float) -> float:
    """Call `work` repeatedly for at least `seconds`, and return the images processed per second.

    `work` must return the number of images that it processed.
    """
    started, images = time.perf_counter(), 0.0
    while time.perf_counter() - started < seconds:
        images += work()
    wait_for_gpu()
    return images / (time.perf_counter() - started)


def _serve(contender: Contender, threads: int, warm_ups: int, pipe: Connection) -> None:
    """Run a benchmark in a child process whenever the parent process asks through `pipe`.

    `contender()` builds the function to time. The parent sends a duration in seconds, or 0 to stop,
    and gets back the images per second.
    """
    torch.set_num_threads(threads)
    started = time.perf_counter()
    work = contender()
    for _ in range(warm_ups):
        work()
    pipe.send(time.perf_counter() - started)
    while seconds := pipe.recv():
        pipe.send(images_per_second(work, seconds))


def time_in_turns(
    contenders: Mapping[str, Contender],
    rounds: int,
    seconds: float,
    threads: int,
    warm_ups: int = 2,
) -> Samples:
    """Time several implementations in turn, `rounds` times; return their images per second by name.

    `contenders` maps each name to a set-up function, which returns the function to time. Every
    implementation runs in its own process, so that its settings do not affect the others.
    """
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for name, contender in contenders.items():
        pipes[name], other = context.Pipe()
        processes.append(
            context.Process(target=_serve, args=(contender, threads, warm_ups, other), daemon=True)
        )
        processes[-1].start()
        other.close()
        print(f"  {name}: ready after {pipes[name].recv():.1f} s", flush=True)
    samples: Samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(seconds)
            samples[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    return samples


def call_in_child(action: Callable[[], Any]) -> Any:
    """Call `action` in a forked process, and return its result.

    Any threads or CUDA context that `action` starts stay in the child, so the parent can still fork
    safely.
    """
    context = multiprocessing.get_context("fork")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=lambda: child_end.send(action()))
    process.start()
    child_end.close()
    result = parent_end.recv()
    process.join()
    return result


def median_and_range(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def ratios(samples: Samples, numerator: str, denominator: str) -> list[float]:
    """Divide the list `samples[numerator]` by `samples[denominator]`, element by element."""
    # Pairing values from the same repetition cancels out periods when the whole machine was slow.
    return [a / b for a, b in zip(samples[numerator], samples[denominator], strict=True)]
