"""Point-to-point messages between the parameter server and its workers.

Horovod has only collectives, so these messages use a Gloo group of torch.distributed.
"""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdarts.exchange.torch_world import TorchWorld
from hvdarts.exchange.world import World
from hvdarts.utils.errors import RankLost, UsageError, first_line, join_first

HEADER, BODY = 0, 1  # torch.distributed message tags.
SETUP_SECONDS = 300


def _local_address() -> str:
    """Return this machine's IPv4 address on the interface that $GLOO_SOCKET_IFNAME names.

    Returns the host name instead if there is no such address.
    """
    import psutil  # Comes with Horovod.

    addresses = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", ""), [])
    return next(
        (entry.address for entry in addresses if entry.family == socket.AF_INET),
        socket.gethostname(),
    )


def _connect(world: World) -> Any:
    """Create and return a Gloo process group of all ranks.

    Under Horovod, the new group becomes torch.distributed's default group, and None is returned.
    """
    timeout, address = timedelta(seconds=SETUP_SECONDS), None
    if isinstance(world, TorchWorld):  # A message that times out closes its whole group.
        return dist.new_group(backend="gloo", timeout=timeout)
    interface = os.environ.get("HOROVOD_GLOO_IFACE")
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if world.is_main:
        host = _local_address()
        store = dist.TCPStore(host, 0, world.size, True, timeout, wait_for_workers=False)
        address = host, store.port
    address = world.broadcast(address)
    if address and not world.is_main:
        store = dist.TCPStore(*address, world.size, False, timeout)
    dist.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size, timeout=timeout
    )
    return None  # The default group.


class PointToPoint:
    """Sends messages between pairs of ranks. A message is a few numbers and an optional tensor."""

    def __init__(self, world: World, timeout: float) -> None:
        """Connect this rank to all the others. All ranks must call this.

        Later sends and receives fail if they take more than `timeout` seconds.
        """
        self.timeout = timeout
        try:
            self._group = _connect(world)
        except RuntimeError as error:
            raise UsageError(
                f"--exchange server cannot connect the ranks ({first_line(error)}). Set "
                "GLOO_SOCKET_IFNAME to a network interface that they share."
            ) from None

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    @contextmanager
    def _translate_errors(self, ranks: Sequence[int]) -> Iterator[timedelta]:
        """Convert the RuntimeError of a failed send or receive within a `with` block.

        A timeout becomes a UsageError that lists `ranks`. Any other failure becomes RankLost.
        Yields the timeout for the send or receive.
        """
        started = time.monotonic()
        try:
            yield timedelta(seconds=max(self.timeout, 0.001))  # Zero would mean no limit.
        except RuntimeError as error:
            if time.monotonic() - started < 0.99 * self.timeout:
                raise RankLost(str(error)) from None
            raise UsageError(
                f"No message came from rank(s) {join_first(ranks, 20)} for {self.timeout:g} s. If "
                "they were only slow, raise --server-timeout."
            ) from None

    def send(self, messages: dict[int, tuple[Sequence[float], Tensor | None]]) -> None:
        """Send one message to each of several ranks, and wait until all have been sent.

        `messages` maps each destination rank to a header (a few numbers) and an optional tensor.
        """
        with self._translate_errors(list(messages)) as timeout:
            sends = []
            for rank, (header, body) in messages.items():
                numbers = torch.tensor(header, dtype=torch.float64)
                sends.append(dist.isend(numbers, rank, self._group, HEADER))
                if body is not None and len(body):
                    sends.append(dist.isend(body, rank, self._group, BODY))
            for send in filter(None, sends):
                send.wait(timeout)

    def _receive(
        self, tensor: Tensor, rank: int | None, tag: int, awaited: Sequence[int]
    ) -> Tensor:
        with self._translate_errors(awaited) as timeout:
            work = dist.irecv(tensor, rank, self._group, tag) if len(tensor) else None
            if work:
                work.wait(timeout)
        return tensor

    def receive_header(self, length: int, awaited: Sequence[int]) -> list[float]:
        """Wait for a message from any rank in `awaited`, and return its `length` header numbers."""
        rank = awaited[0] if len(awaited) == 1 else None
        return self._receive(
            torch.empty(length, dtype=torch.float64), rank, HEADER, awaited
        ).tolist()

    def receive_body(self, length: int, dtype: torch.dtype, rank: int) -> Tensor:
        """Receive and return a tensor of `length` elements from `rank`.

        The tensor is the second part of a message. Call `receive_header` for the first part before
        this.
        """
        return self._receive(torch.empty(length, dtype=dtype), rank, BODY, [rank])
