"""Ranks that torch.distributed joins: Gloo for tensors on the host, NCCL for those on a GPU."""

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
from hvdarts.exchange.launcher import under_torchrun
from hvdarts.exchange.world import Pending, World
from hvdarts.utils.errors import RankLost, UsageError, first_line

T = TypeVar("T")
POLL_SECONDS, PROBE_SECONDS, PROBE_TAG = 0.02, 2, 1

# torch matches collectives by their order, and joining rows of unknown number takes two. One
# thread runs them all in turn, so that starting one never waits for another rank.
_IN_TURN = ThreadPoolExecutor(1, "collectives")


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error)) from None


def _run(collective: Callable[..., Any], *tensors: Any, group: Any) -> None:
    """NCCL's `wait` only queues, so it raises an error only once the work has ended."""
    with _collective():
        work = collective(*tensors, group=group, async_op=True)
        while group is not None and not work.is_completed():
            time.sleep(1e-4)
        work.wait()


def _unused_keys(store: dist.Store, rank: int, size: int, seconds: float) -> dist.Store:
    """torchrun's store can outlive a restart, and still holds the addresses of the dead ranks.

    Nothing that torchrun tells the ranks numbers the restarts alike on all nodes. So each rank
    draws a ticket, and rank 0 answers it with a prefix that no earlier start has used.
    """
    if rank:
        start = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"arrived/{start}", 1)
        return dist.PrefixStore(start, store)
    start, answered, deadline = str(store.add("starts", 1)), 0, time.monotonic() + seconds
    while missing := size - 1 - store.add(f"arrived/{start}", 0):
        if time.monotonic() > deadline:
            raise RuntimeError(f"{missing} of {size} did not come in {seconds:g} s")
        for _ in range(store.add("tickets", 0) - answered):
            answered += 1
            store.set(f"answer/{answered}", start)
        time.sleep(POLL_SECONDS)
    return dist.PrefixStore(start, store)


def _meet(limit: timedelta) -> None:
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        store = _unused_keys(dist.PrefixStore("hvdarts", store), rank, size, limit.total_seconds())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"The ranks cannot meet ({first_line(error)}). Check that all are up, that "
            "MASTER_ADDR and MASTER_PORT name a free port of rank 0's machine, and that "
            "GLOO_SOCKET_IFNAME is a network interface that they share."
        ) from None
    atexit.register(dist.destroy_process_group)


class TorchWorld(World):
    launched = True

    def __init__(self, stall_seconds: float, start_seconds: float) -> None:
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        self._limit = timedelta(seconds=max(stall_seconds, start_seconds))
        if not dist.is_initialized():
            slurm.choose_interface("GLOO_SOCKET_IFNAME", start_seconds)
            _meet(self._limit)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.local_size = self._local_place()
        self.has_nccl = dist.is_nccl_available()
        on_gpus = ", and NCCL on GPUs" * (self.has_nccl and torch.cuda.is_available())
        started = "under torchrun" if under_torchrun() else "by RANK and WORLD_SIZE"
        self.backend = f"torch.distributed {started}, using Gloo{on_gpus}"

    def _local_place(self) -> tuple[int, int]:
        """Where the environment does not say, the ranks that see the same GPUs count off."""
        env = os.environ
        machines = self.gather((socket.gethostname(), env.get("CUDA_VISIBLE_DEVICES")))
        near = [rank for rank, machine in enumerate(machines) if machine == machines[self.rank]]
        places = self.gather(int(env.get("LOCAL_RANK", near.index(self.rank))))
        size = int(env.get("LOCAL_WORLD_SIZE", 1 + max(places[rank] for rank in near)))
        return places[self.rank], max(size, places[self.rank] + 1)

    @cached_property
    def _nccl(self) -> Any:
        # torchrun has NCCL's watchdog end the process at an error, before we could name it.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        with _collective():
            return dist.new_group(backend="nccl", timeout=self._limit)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """On the compute stream, a collective would hold up the work that it should overlap."""
        return torch.cuda.Stream()

    def _require_peers(self) -> None:
        """NCCL waits for a dead rank. Gloo knows of its closed connection, and refuses to send."""
        for peer in set(range(self.size)) - {self.rank}:
            try:
                dist.isend(torch.zeros(1), peer, tag=PROBE_TAG)
            except RuntimeError as error:
                raise RankLost(f"Rank {peer} is gone ({first_line(error)}).") from None

    def watched(self, future: Future[T]) -> T:
        while not wait([future], PROBE_SECONDS).done:
            self._require_peers()
        return future.result()

    def _start(self, action: Callable[[Tensor, Any], Tensor], own: Tensor) -> Pending:
        """`action` gets the group to use, and may overwrite the tensor."""
        if not (own.is_cuda and self.has_nccl):
            future = _IN_TURN.submit(action, own.cpu(), None)
            return Pending(lambda: future.result().to(own.device), future.done)
        group, stream = self._nccl, self._stream
        made = torch.cuda.current_stream().record_event()

        def act() -> Tensor:
            with torch.cuda.device(own.device), torch.cuda.stream(stream):
                stream.wait_event(made)
                result = action(own, group)
                stream.synchronize()
            return result

        def result() -> Tensor:
            found = self.watched(future)
            found.record_stream(torch.cuda.current_stream())
            return found

        future = _IN_TURN.submit(act)
        return Pending(result, future.done)

    @staticmethod
    def _add_up(values: Tensor, group: Any) -> Tensor:
        _run(dist.all_reduce, values, group=group)
        return values

    def start_sum(self, values: Tensor) -> Pending:
        copy = values.detach().clone(memory_format=torch.contiguous_format)
        return self._start(self._add_up, copy)

    def average_in_place(self, gradient: Tensor, fp16: bool, predivide: float) -> None:
        """With the roundings of Horovod's average, and with no copy unless it goes as fp16."""
        sent = gradient.half() if fp16 else gradient
        first = self.size if gradient.is_cuda and self.has_nccl else predivide
        if first != 1:
            sent.div_(first)
        total = self._start(self._add_up, sent)()
        if first != self.size:
            total.mul_(first / self.size)
        if total is not gradient:
            gradient.copy_(total)

    def _join(self, rows: Tensor, group: Any) -> Tensor:
        counts = torch.zeros(self.size, dtype=torch.int64)
        counts[self.rank] = len(rows)
        lengths = self._add_up(counts, None).tolist()
        padded = rows.new_zeros(self.size, max(*lengths, 1), *rows.shape[1:])
        padded[self.rank, : len(rows)] = rows
        _run(dist.all_gather, list(padded), padded[self.rank].clone(), group=group)
        return torch.cat([own[:length] for own, length in zip(padded, lengths, strict=True)])

    def start_concatenate(self, rows: Tensor) -> Pending:
        return self._start(self._join, rows.detach().clone())

    @staticmethod
    def _pickled(collective: Callable[..., object], *arguments: object) -> None:
        with _collective():
            _IN_TURN.submit(collective, *arguments).result()

    def broadcast(self, value: T) -> T:
        values = [value]
        self._pickled(dist.broadcast_object_list, values, 0)
        return values[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._pickled(dist.all_gather_object, values, value)
        return values

    def collect(self, value: T) -> list[T]:
        values = [value] * self.size if self.leads else None
        self._pickled(dist.gather_object, value, values, 0)
        return values or []
