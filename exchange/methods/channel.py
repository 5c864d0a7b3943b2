"""Compresses each rank's gradient or weight change, shares it, and merges all ranks' results."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.change import ChangeCodec
from hvdarts.exchange.methods.codecs import (
    Codec,
    Fp16Codec,
    MessageContext,
    QSGDCodec,
    TopKCodec,
    pack,
    unpack,
)
from hvdarts.exchange.methods.combiners import combine_robustly
from hvdarts.exchange.methods.faults import corrupt
from hvdarts.exchange.methods.powersgd import PowerSGD
from hvdarts.exchange.methods.profiler import ExchangeProfiler
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import PendingCollective, World

LENGTH_PREFIX_BYTES = 8  # Each payload is preceded by its length, as an int64.


class ReceivedMessages(NamedTuple):
    """The result of averaging the ranks' compressed gradients or weight changes.

    `combined` is the average. `local` is this rank's own contribution after decompression.
    """

    combined: Tensor
    local: Tensor  # This worker's message, as the others decoded it.


def make_codec(options: ExchangeOptions, flat: FlatNetwork, seed: int) -> Codec:
    if options.codec == "powersgd":
        return PowerSGD(options, flat, seed)
    codec_classes = {
        "dense": Codec,
        "fp16": Fp16Codec,
        "topk": TopKCodec,
        "change": ChangeCodec,
        "qsgd": QSGDCodec,
    }
    return codec_classes[options.codec](options, flat)


def split_payloads(joined: Tensor) -> list[Tensor]:
    """Split the result of an all-gather of bytes into one tensor for each rank.

    In `joined`, each rank's bytes are preceded by their length as an int64.
    """
    payloads = []
    while len(joined):
        end = LENGTH_PREFIX_BYTES + int(unpack(joined[:LENGTH_PREFIX_BYTES], torch.int64))
        payloads.append(joined[LENGTH_PREFIX_BYTES:end])
        joined = joined[end:]
    return payloads


class PendingTransfer:
    """A handle to a background transfer of gradients or weight changes between the ranks."""

    def __init__(
        self,
        pending: PendingCollective,
        read: Callable[[Tensor], ReceivedMessages],
        profiler: ExchangeProfiler,
    ) -> None:
        self._pending, self._read, self._profiler = pending, read, profiler
        self._started, self._seconds = time.perf_counter(), 0.0

    def is_ready(self) -> bool:
        """Return whether the background transfer between ranks has finished, without blocking.

        The first call that finds it finished also records the transfer's duration.
        """
        if not self._seconds and self._pending.is_ready():
            self._seconds = time.perf_counter() - self._started
        return bool(self._seconds)

    def finish(self, wait_field: str = "comm_s") -> ReceivedMessages:
        """Wait for all ranks' gradients or weight changes, then decode, merge and return them.

        The time spent waiting is logged under the name `wait_field`.
        """
        with self._profiler.timing(wait_field):
            result = self._pending()
        self._profiler.record(exchange_s=self._seconds or time.perf_counter() - self._started)
        with self._profiler.timing("codec_s"):
            return self._read(result)


class MessageChannel:
    """Shares compressed gradients or weight changes between the ranks, and averages them."""

    def __init__(
        self,
        world: World,
        flat: FlatNetwork,
        options: ExchangeOptions,
        seed: int,
        profiler: ExchangeProfiler,
    ) -> None:
        self.world, self.options, self.profiler = world, options, profiler
        self.codec = make_codec(options, flat, seed)
        self.overflows = 0  # The number of consecutive combined vectors that were not finite.

    def _inject_fault(self, message: Tensor, context: MessageContext) -> Tensor:
        """Return `message`, a gradient or weight change, corrupted if this rank simulates a fault.

        With `--faulty N`, the first N training ranks simulate faults.
        """
        with self.profiler.timing("comm_s" if self.options.fault == "collude" else "codec_s"):
            return corrupt(message, self.options, self.world, context)

    def encode(self, message: Tensor, context: MessageContext) -> Tensor:
        """Compress `message`, a gradient or weight change, and return the bytes to send.

        The number of bytes is added to the current step's traffic measurements.
        """
        message = self._inject_fault(message, context)
        with self.profiler.timing("codec_s"):
            payload = self.codec.encode(message, context)
        self.profiler.add(bytes_sent=len(payload))
        self.profiler.record(sent_fraction=self.codec.sent_fraction)
        return payload

    def start(self, message: Tensor, context: MessageContext) -> PendingTransfer:
        """Start sharing a gradient or weight change with all ranks, and return a handle to wait on.

        All ranks must call this. The caller may modify `message` as soon as this returns.
        """
        payload = self.encode(message, context)
        if self.options.codec in ("dense", "fp16") and self.options.combiner == "mean":
            values = payload.view(self.codec.dtype)

            def read(result: Tensor) -> ReceivedMessages:
                self.profiler.add(bytes_received=len(payload))
                return ReceivedMessages(
                    self._zero_if_overflowed(result.float() / self.world.size), values.float()
                )

            return PendingTransfer(self.world.start_sum(values), read, self.profiler)

        def read_all(result: Tensor) -> ReceivedMessages:
            payloads = split_payloads(result)
            self.profiler.add(bytes_received=sum(map(len, payloads)) - len(payload))
            messages = [self.codec.decode(packed, sender) for sender, packed in enumerate(payloads)]
            return ReceivedMessages(self.combine(messages), messages[context.worker])

        framed = pack(torch.tensor([len(payload)], device=payload.device), payload)
        return PendingTransfer(self.world.start_concatenate(framed), read_all, self.profiler)

    def exchange(self, message: Tensor, context: MessageContext) -> ReceivedMessages:
        """Share a gradient or weight change with all ranks, and wait for the combined result."""
        if not isinstance(self.codec, PowerSGD):
            return self.start(message, context).finish()
        message, started = self._inject_fault(message, context), time.perf_counter()
        with self.profiler.timing("codec_s"):
            combined, local = self.codec.average(message, self._mean)
        self.profiler.record(
            exchange_s=time.perf_counter() - started, sent_fraction=self.codec.sent_fraction
        )
        return ReceivedMessages(self._zero_if_overflowed(combined), local)

    def _mean(self, values: Tensor) -> Tensor:
        self.profiler.add(bytes_sent=values.nbytes, bytes_received=values.nbytes)
        with self.profiler.timing("comm_s"):
            return self.world.sum(values) / self.world.size

    def combine(self, messages: list[Tensor]) -> Tensor:
        """Return the mean of `messages`, the ranks' gradients or weight changes.

        If --combiner names a robust rule, such as the median, that rule replaces the mean.
        """
        options = self.options
        if options.combiner == "mean":
            combined = sum(messages[1:], messages[0]) / len(messages)
        else:
            combined, rejected = combine_robustly(options.combiner, messages, options.tolerate)
            first_rank = self.world.size - len(messages)  # 1 if rank 0 is a parameter server.
            ranks = None if rejected is None else [first_rank + worker for worker in rejected]
            self.profiler.record(rejected=ranks)
        combined = self._zero_if_overflowed(combined)
        self.codec.observe(combined)
        return combined

    def _zero_if_overflowed(self, combined: Tensor) -> Tensor:
        """Return `combined`, the ranks' averaged update, or zeros if any entry is not finite.

        The sum of the ranks' updates can overflow even if each update is finite. `self.overflows`
        counts how many times in a row that has happened.
        """
        if combined.isfinite().all():
            self.overflows = 0
            return combined
        self.overflows += 1
        self.profiler.add(nonfinite=1)
        return torch.zeros_like(combined)
