"""Loads training and validation batches ahead of time, with one pool of persistent workers."""

import gc
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hvdarts.loaders.batches.prefetch import make_side_stream
from hvdarts.loaders.batches.worker import BatchMaker, BatchRequest, RawBatch
from hvdarts.utils.machine import die_with_parent, wait_until_fork_is_safe

PREFETCH_FACTOR = 2  # Batches in flight for each worker.
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}


def _forward_signals(rank_pid: int) -> None:
    """Forward the stop signals that a DataLoader worker receives to its parent training process.

    The worker exits only if the parent, `rank_pid`, sent the signal. If a job scheduler's signal
    killed the worker, the parent would crash before it could save a checkpoint.
    """
    while True:
        received = signal.sigwaitinfo(_SIGNALS)
        if received.si_pid == rank_pid:
            os._exit(0)
        if received.si_signo != signal.SIGINT:  # A terminal sends SIGINT to the rank too.
            os.kill(rank_pid, received.si_signo)


def _init_worker(_: int) -> None:
    """Make a new DataLoader worker exit with its parent, and forward stop signals to the parent."""
    die_with_parent()
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_forward_signals, args=(os.getppid(),), daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _identity(batch: Any) -> Any:
    return batch


class BatchLoader:
    """Loads batches of images by index, reusing the same DataLoader workers for every epoch.

    Each call of `batches` returns a new iterator, and invalidates the previous iterator.
    """

    def __init__(self, maker: BatchMaker, workers: int, device: torch.device) -> None:
        self.device = device
        self.wait_seconds = 0.0  # Seconds spent waiting for batches, so far.
        self._requests: Iterable[BatchRequest] = ()
        self._will_fork = workers > 0
        self._stream = make_side_stream(device)
        pool: dict[str, Any] = {
            "persistent_workers": True,
            "prefetch_factor": PREFETCH_FACTOR,
            "multiprocessing_context": "fork",  # Shares the index, and imports nothing again.
            "worker_init_fn": _init_worker,
        }
        with warnings.catch_warnings(action="ignore"):  # Silence torch's advice on worker counts.
            self._loader: DataLoader[RawBatch] = DataLoader(
                maker,
                batch_size=None,
                sampler=self,
                collate_fn=_identity,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # Leaves the global generator untouched.
                **(pool if workers else {}),
            )

    def __iter__(self) -> Iterator[BatchRequest]:
        """Yield the batch requests (image indices to load) from the latest call of `batches`.

        The DataLoader calls this method, because this object is its sampler.
        """
        # This must be a lazy generator: the DataLoader calls it twice when it starts its workers.
        yield from self._requests

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[RawBatch]:
        """Load the images named by each request, and yield the batches in order, on the device."""
        self._requests = requests
        started = time.perf_counter()
        if self._will_fork:
            wait_until_fork_is_safe()
            self._will_fork = False
        # Workers inherit the mask, so no signal can reach one before it is set up.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        gc.freeze()  # A forked worker must not collect our garbage, which may hold CUDA objects.
        try:
            with warnings.catch_warnings(action="ignore"):
                batches = iter(self._loader)
        finally:
            gc.unfreeze()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for batch in batches:
            self.wait_seconds += time.perf_counter() - started
            yield self._to_device(batch)
            started = time.perf_counter()

    def close(self) -> None:
        """Stop the DataLoader workers now, since leaving them to the garbage collector is slow."""
        del self._loader  # The garbage collector would take seconds to stop each worker.

    def _to_device(self, batch: RawBatch) -> RawBatch:
        if self._stream is None:
            return batch
        compute = torch.cuda.current_stream(self.device)

        def move(tensor: Tensor) -> Tensor:
            with torch.cuda.stream(self._stream):
                moved = tensor.to(self.device, non_blocking=True)
            moved.record_stream(compute)
            return moved

        batch = batch._replace(images=move(batch.images), labels=move(batch.labels))
        compute.wait_stream(self._stream)
        return batch
