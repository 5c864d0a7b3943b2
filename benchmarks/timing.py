"""Timing contenders in turn, each in a process of its own, and summarising the rounds."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from hvdarts.training.fusing.trial import wait_for_gpu

# Sets a contender up. Each call of the result does some work and returns the number of images.
Contender = Callable[[], Callable[[], float]]
Samples = dict[str, list[float]]


def rate(work: Callable[[], float], seconds: float) -> float:
    started, images = time.perf_counter(), 0.0
    while time.perf_counter() - started < seconds:
        images += work()
    wait_for_gpu()
    return images / (time.perf_counter() - started)


def _serve(contender: Contender, threads: int, warm_ups: int, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    started = time.perf_counter()
    work = contender()
    for _ in range(warm_ups):
        work()
    pipe.send(time.perf_counter() - started)
    while seconds := pipe.recv():
        pipe.send(rate(work, seconds))


def race(
    contenders: Mapping[str, Contender],
    rounds: int,
    seconds: float,
    threads: int,
    warm_ups: int = 2,
) -> Samples:
    """Images per second in each round. Separate processes keep their tuning apart."""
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


def in_child(action: Callable[[], Any]) -> Any:
    """The parent must stay free of threads and CUDA, or it could not fork again."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(action()))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def ratios(samples: Samples, ours: str, theirs: str) -> list[float]:
    """Round by round, so that a slow moment of the machine cancels."""
    return [a / b for a, b in zip(samples[ours], samples[theirs], strict=True)]
