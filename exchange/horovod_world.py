"""Collective operations between ranks, implemented with Horovod."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from hvdarts.exchange import slurm
from hvdarts.exchange.launcher import launched_tasks, single_process_advice
from hvdarts.exchange.world import PendingCollective, World
from hvdarts.utils.errors import RankLost, UsageError

try:
    import horovod.torch as hvd
    from horovod import __version__ as horovod_version
    from horovod.common.exceptions import HorovodInternalError

    hvd.init  # noqa: B018  A library built for another torch imports, but lacks this.
except Exception as error:
    raise UsageError(
        f"{launched_tasks()[0]} started this process, but Horovod cannot be loaded ({error}). "
        "Build it for this torch with: python scripts/install_horovod.py (or start the job "
        f"with torchrun, which needs no Horovod).{single_process_advice()}"
    ) from None

T = TypeVar("T")
POLL_SECONDS = 0.0001


def _as_bytes(value: object) -> Tensor:
    """Pickle `value` into a uint8 tensor, which Horovod can send to other ranks."""
    # Horovod's own helpers for objects copy byte by byte, which takes seconds for a whole network.
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _from_bytes(raw: Tensor) -> Any:
    """Unpickle a uint8 tensor. This is safe only for data that a rank of this job has sent."""
    return pickle.loads(raw.numpy().data)


@contextmanager
def translate_horovod_errors() -> Iterator[None]:
    """Catch Horovod's error about a failed collective in the block, and raise RankLost instead."""
    try:
        yield
    except (HorovodInternalError, ValueError) as error:
        if isinstance(error, ValueError) and "Horovod has" not in str(error):
            raise
        raise RankLost(str(error)) from None


def sleep_until_done(handle: int) -> None:
    """Sleep until an asynchronous Horovod operation has finished.

    `hvd.synchronize` would busy-wait instead, and take a core away from data loading and
    communication.
    """
    started = time.perf_counter()
    while not hvd.poll(handle):
        time.sleep(min(POLL_SECONDS + (time.perf_counter() - started) / 50, 0.02))


def _wait_for_result(handle: int) -> Tensor:
    with translate_horovod_errors():
        sleep_until_done(handle)
        return hvd.synchronize(handle)


def _pending(handle: int, device: torch.device) -> PendingCollective:
    return PendingCollective(lambda: _wait_for_result(handle).to(device), lambda: hvd.poll(handle))


def describe_build() -> str:
    """Return Horovod's version and the communication libraries that it was built with."""
    built = {"Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built(), "MPI": hvd.mpi_built()}
    return f"Horovod {horovod_version} built with {', '.join(n for n in built if built[n])}"


def _set_environment_defaults(stall_seconds: float, start_seconds: float) -> None:
    """Set Horovod's and NCCL's environment variables, unless the user has already set them."""
    defaults = {
        "HOROVOD_GLOO_TIMEOUT_SECONDS": round(max(stall_seconds, start_seconds)),
        "HOROVOD_STALL_CHECK_TIME_SECONDS": max(1, round(stall_seconds / 2)),
        # Fusing buffers would change the order of sums, and so the last bits, from run to run.
        "HOROVOD_FUSION_THRESHOLD": 0,
        "NCCL_DEBUG": "WARN",  # Without it, NCCL's errors say little more than "system error".
        "HOROVOD_CYCLE_TIME": 1 if torch.cuda.device_count() else 5,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))


class HorovodWorld(World):
    """Runs collectives between a job's ranks with Horovod. The constructor calls `hvd.init`."""

    launched = True

    def __init__(self, stall_seconds: float, start_seconds: float) -> None:
        _set_environment_defaults(stall_seconds, start_seconds)
        slurm.prepare_horovod_rendezvous(start_seconds)
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        launcher, tasks = launched_tasks()
        if tasks > self.size:
            raise UsageError(
                f"{launcher} started {tasks} tasks, but Horovod sees {self.size}, so each would "
                "train separately. Start the job with horovodrun or scripts/slurm.sbatch; for "
                "mpirun or PMIx, first run python scripts/install_horovod.py --mpi."
                + single_process_advice()
            )
        self.has_nccl = bool(hvd.nccl_built())
        self.backend = f"{describe_build()}, using {'MPI' if hvd.mpi_enabled() else 'Gloo'}"

    @staticmethod
    def _operation_name(operation: str, tensor: Tensor) -> str:
        """Return a name for a Horovod collective, such as "sum.cpu.torch.float32.(3,)".

        The name includes the device type, the dtype and every dimension of `tensor` but the first.
        """
        # Horovod pairs up the ranks' calls by name. So if a bug makes the ranks pass different
        # kinds of tensor, they stall, and Horovod's warning prints the differing names.
        return f"{operation}.{tensor.device.type}.{tensor.dtype}.{tuple(tensor.shape[1:])}"

    def stage(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as a contiguous tensor on a device that Horovod can use.

        Horovod built without NCCL cannot use GPUs, so in that case the result is on the CPU.
        """
        return (tensor if self.has_nccl else tensor.cpu()).contiguous()

    def start_sum(self, values: Tensor) -> PendingCollective:
        name = f"{self._operation_name('sum', values)}.{len(values)}"
        with translate_horovod_errors():
            handle = hvd.allreduce_async(self.stage(values), name=name, op=hvd.Sum)
        return _pending(handle, values.device)

    def start_concatenate(self, rows: Tensor) -> PendingCollective:
        with translate_horovod_errors():
            handle = hvd.allgather_async(self.stage(rows), name=self._operation_name("join", rows))
        return _pending(handle, rows.device)

    def broadcast(self, value: T) -> T:
        payload = _as_bytes(value) if self.is_main else torch.empty(0, dtype=torch.uint8)
        length = int(self.sum(torch.tensor([len(payload)])))
        with translate_horovod_errors():
            raw = payload if self.is_main else payload.new_empty(length)
            return _from_bytes(_wait_for_result(hvd.broadcast_async_(raw, 0, name="broadcast")))

    def collect(self, value: T) -> list[T]:
        payload = _as_bytes(value)
        splits = torch.tensor([len(payload)] + [0] * (self.size - 1), dtype=torch.int32)
        with translate_horovod_errors():
            joined, lengths = _wait_for_result(hvd.alltoall_async(payload, splits, name="collect"))
        return list(map(_from_bytes, joined.split(lengths.tolist()))) if self.is_main else []

    def gather(self, value: T) -> list[T]:
        self.barrier()
        with translate_horovod_errors():
            return hvd.allgather_object(value, name="gather")
