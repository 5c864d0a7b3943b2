"""Collective operations between ranks, implemented with torch.distributed.

Gloo carries CPU tensors, and NCCL carries GPU tensors.
"""

import atexit
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hvdarts.exchange import slurm
from hvdarts.exchange.launcher import is_under_torchrun
from hvdarts.exchange.world import PendingCollective, World
from hvdarts.utils.errors import RankLost, UsageError, first_line

T = TypeVar("T")
POLL_SECONDS, PROBE_SECONDS, PROBE_TAG = 0.02, 2, 1

# torch matches collectives by their order, and gathering an unknown number of rows takes two of
# them. One background thread runs them all in order, so starting one never waits for another rank.
_COLLECTIVE_THREAD = ThreadPoolExecutor(1, "collectives")


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Catch the RuntimeError of a failed torch.distributed call, and raise RankLost instead."""
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error)) from None


def _run_collective(collective: Callable[..., Any], *tensors: Any, group: Any) -> None:
    """Run a collective on `group`, and block until it has finished, even on a GPU."""
    with _translate_errors():
        work = collective(*tensors, group=group, async_op=True)
        # NCCL's `wait` does not block the CPU, and reports an error only once the work has ended.
        # So poll first. Gloo, whose group is None, needs no polling.
        while group is not None and not work.is_completed():
            time.sleep(1e-4)
        work.wait()


def _fresh_prefix_store(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wrap the key-value `store` in a PrefixStore whose prefix is new and the same on all ranks.

    torchrun keeps its store when it restarts the ranks. Without a new prefix, the restarted ranks
    would read the network addresses that the dead ranks left in the store.
    """
    # torchrun gives the ranks no restart number that is the same on all nodes. So each rank takes
    # a ticket number, and rank 0 answers each ticket with the new prefix.
    if rank:
        prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"arrived/{prefix}", 1)
        return dist.PrefixStore(prefix, store)
    prefix, answered, deadline = str(store.add("starts", 1)), 0, time.monotonic() + timeout
    while missing := size - 1 - store.add(f"arrived/{prefix}", 0):
        if time.monotonic() > deadline:
            raise RuntimeError(f"{missing} of {size} ranks did not connect within {timeout:g} s")
        for _ in range(store.add("tickets", 0) - answered):
            answered += 1
            store.set(f"answer/{answered}", prefix)
        time.sleep(POLL_SECONDS)
    return dist.PrefixStore(prefix, store)


def _init_process_group(timeout: timedelta) -> None:
    """Connect to the other ranks at MASTER_ADDR, and create the default Gloo process group."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore("hvdarts", store)
        store = _fresh_prefix_store(store, rank, size, timeout.total_seconds())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"The ranks cannot connect ({first_line(error)}). Check that all are running, that "
            "MASTER_ADDR and MASTER_PORT name a free port of rank 0's machine, and that "
            "GLOO_SOCKET_IFNAME is a network interface that they share."
        ) from None
    atexit.register(dist.destroy_process_group)


class TorchWorld(World):
    """Runs collectives between a job's ranks with torch.distributed, for example under torchrun."""

    launched = True

    def __init__(self, stall_seconds: float, start_seconds: float) -> None:
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        self._timeout = timedelta(seconds=max(stall_seconds, start_seconds))
        if not dist.is_initialized():
            slurm.choose_interface("GLOO_SOCKET_IFNAME", start_seconds)
            _init_process_group(self._timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.local_size = self._local_rank_and_size()
        self.has_nccl = dist.is_nccl_available()
        on_gpus = ", and NCCL on GPUs" if self.has_nccl and torch.cuda.is_available() else ""
        started = "under torchrun" if is_under_torchrun() else "by RANK and WORLD_SIZE"
        self.backend = f"torch.distributed {started}, using Gloo{on_gpus}"

    def _local_rank_and_size(self) -> tuple[int, int]:
        """Return this rank's index among the ranks on its machine, and the number of those ranks.

        The values come from LOCAL_RANK and LOCAL_WORLD_SIZE. If those are unset, ranks count as
        being on one machine if they have the same host name and CUDA_VISIBLE_DEVICES.
        """
        env = os.environ
        machines = self.gather((socket.gethostname(), env.get("CUDA_VISIBLE_DEVICES")))
        peers = [rank for rank, machine in enumerate(machines) if machine == machines[self.rank]]
        local_ranks = self.gather(int(env.get("LOCAL_RANK", peers.index(self.rank))))
        size = int(env.get("LOCAL_WORLD_SIZE", 1 + max(local_ranks[rank] for rank in peers)))
        return local_ranks[self.rank], max(size, local_ranks[self.rank] + 1)

    @cached_property
    def _nccl_group(self) -> Any:
        # Under torchrun, NCCL's watchdog would end the process before we could report an error.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        with _translate_errors():
            return dist.new_group(backend="nccl", timeout=self._timeout)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Return a separate CUDA stream for collectives, so that they can overlap computation."""
        return torch.cuda.Stream()

    def _require_peers(self) -> None:
        """Raise RankLost if another rank has died.

        NCCL cannot detect a dead rank. So this sends every other rank a small message over Gloo,
        where sending to a dead rank raises an error.
        """
        for peer in set(range(self.size)) - {self.rank}:
            try:
                dist.isend(torch.zeros(1), peer, tag=PROBE_TAG)
            except RuntimeError as error:
                raise RankLost(f"Rank {peer} is gone ({first_line(error)}).") from None

    def wait_checking_peers(self, future: Future[T]) -> T:
        """Wait for `future` and return its result, or raise RankLost if another rank dies."""
        while not wait([future], PROBE_SECONDS).done:
            self._require_peers()
        return future.result()

    def _start(self, action: Callable[[Tensor, Any], Tensor], tensor: Tensor) -> PendingCollective:
        """Run a collective on `tensor` in a background thread, and return a handle to wait on.

        The collective is `action(tensor, process_group)`. It may overwrite `tensor`.
        """
        if not (tensor.is_cuda and self.has_nccl):
            future = _COLLECTIVE_THREAD.submit(action, tensor.cpu(), None)
            return PendingCollective(lambda: future.result().to(tensor.device), future.done)
        group, stream = self._nccl_group, self._stream
        tensor_ready = torch.cuda.current_stream().record_event()

        def run_on_stream() -> Tensor:
            with torch.cuda.device(tensor.device), torch.cuda.stream(stream):
                stream.wait_event(tensor_ready)
                result = action(tensor, group)
                stream.synchronize()
            return result

        def result() -> Tensor:
            output = self.wait_checking_peers(future)
            output.record_stream(torch.cuda.current_stream())
            return output

        future = _COLLECTIVE_THREAD.submit(run_on_stream)
        return PendingCollective(result, future.done)

    @staticmethod
    def _all_reduce(values: Tensor, group: Any) -> Tensor:
        _run_collective(dist.all_reduce, values, group=group)
        return values

    def start_sum(self, values: Tensor) -> PendingCollective:
        copy = values.detach().clone(memory_format=torch.contiguous_format)
        return self._start(self._all_reduce, copy)

    def average_in_place(self, gradient: Tensor, fp16: bool, predivide: float) -> None:
        """Replace `gradient` by its mean over the ranks, rounded exactly as Horovod would round it.

        `fp16` sends it in half precision. `predivide` is Horovod's `gradient_predivide_factor`.
        """
        sent = gradient.half() if fp16 else gradient
        divisor = self.size if gradient.is_cuda and self.has_nccl else predivide
        if divisor != 1:
            sent.div_(divisor)
        total = self._start(self._all_reduce, sent)()
        if divisor != self.size:
            total.mul_(divisor / self.size)
        if total is not gradient:
            gradient.copy_(total)

    def _all_gather_rows(self, rows: Tensor, group: Any) -> Tensor:
        """Concatenate every rank's `rows` in rank order. The ranks' row counts may differ."""
        counts = torch.zeros(self.size, dtype=torch.int64)
        counts[self.rank] = len(rows)
        lengths = self._all_reduce(counts, None).tolist()
        padded = rows.new_zeros(self.size, max(*lengths, 1), *rows.shape[1:])
        padded[self.rank, : len(rows)] = rows
        _run_collective(dist.all_gather, list(padded), padded[self.rank].clone(), group=group)
        return torch.cat(
            [rank_rows[:length] for rank_rows, length in zip(padded, lengths, strict=True)]
        )

    def start_concatenate(self, rows: Tensor) -> PendingCollective:
        return self._start(self._all_gather_rows, rows.detach().clone())

    @staticmethod
    def _run_object_collective(collective: Callable[..., object], *arguments: object) -> None:
        """Call a torch collective for Python objects, such as `gather_object`, and wait for it.

        It runs in the same background thread as the tensor collectives, to keep them all in order.
        """
        with _translate_errors():
            _COLLECTIVE_THREAD.submit(collective, *arguments).result()

    def broadcast(self, value: T) -> T:
        values = [value]
        self._run_object_collective(dist.broadcast_object_list, values, 0)
        return values[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._run_object_collective(dist.all_gather_object, values, value)
        return values

    def collect(self, value: T) -> list[T]:
        values = [value] * self.size if self.is_main else None
        self._run_object_collective(dist.gather_object, value, values, 0)
        return values or []
