"""Messages between two ranks. Horovod has none, so this is a Gloo group of torch.distributed."""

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
from hvdarts.utils.errors import RankLost, UsageError, first_line, some

HEADER, BODY = 0, 1  # Tags.
SETUP_SECONDS = 300


def _own_address() -> str:
    """On the interface that Horovod was told to use, if it was."""
    import psutil  # Comes with Horovod.

    card = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", ""), [])
    return next((own.address for own in card if own.family == socket.AF_INET), socket.gethostname())


def _connect(world: World) -> Any:
    limit, address = timedelta(seconds=SETUP_SECONDS), None
    if isinstance(world, TorchWorld):  # A message that times out closes its whole group.
        return dist.new_group(backend="gloo", timeout=limit)
    if card := os.environ.get("HOROVOD_GLOO_IFACE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", card)
    if world.leads:
        host = _own_address()
        store = dist.TCPStore(host, 0, world.size, True, limit, wait_for_workers=False)
        address = host, store.port
    address = world.broadcast(address)
    if address and not world.leads:
        store = dist.TCPStore(*address, world.size, False, limit)
    dist.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size, timeout=limit
    )
    return None  # The default group.


class Wire:
    def __init__(self, world: World, patience: float) -> None:
        """A collective."""
        self.patience = patience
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
    def _awaiting(self, ranks: Sequence[int]) -> Iterator[timedelta]:
        started = time.monotonic()
        try:
            yield timedelta(seconds=max(self.patience, 0.001))  # Zero would mean no limit.
        except RuntimeError as error:
            if time.monotonic() - started < 0.99 * self.patience:
                raise RankLost(str(error)) from None
            raise UsageError(
                f"No message came from rank(s) {some(ranks, 20)} for {self.patience:g} s. If "
                "they were only slow, raise --server-timeout."
            ) from None

    def send(self, messages: dict[int, tuple[Sequence[float], Tensor | None]]) -> None:
        """A header, and perhaps a body, for each rank."""
        with self._awaiting(list(messages)) as limit:
            sends = []
            for rank, (header, body) in messages.items():
                numbers = torch.tensor(header, dtype=torch.float64)
                sends.append(dist.isend(numbers, rank, self._group, HEADER))
                if body is not None and len(body):
                    sends.append(dist.isend(body, rank, self._group, BODY))
            for send in filter(None, sends):
                send.wait(limit)

    def _receive(
        self, tensor: Tensor, rank: int | None, tag: int, awaited: Sequence[int]
    ) -> Tensor:
        with self._awaiting(awaited) as limit:
            if len(tensor) and (receipt := dist.irecv(tensor, rank, self._group, tag)):
                receipt.wait(limit)
        return tensor

    def header(self, length: int, awaited: Sequence[int]) -> list[float]:
        """The next header from any of the `awaited` ranks."""
        rank = awaited[0] if len(awaited) == 1 else None
        return self._receive(
            torch.empty(length, dtype=torch.float64), rank, HEADER, awaited
        ).tolist()

    def body(self, length: int, dtype: torch.dtype, rank: int) -> Tensor:
        return self._receive(torch.empty(length, dtype=dtype), rank, BODY, [rank])
