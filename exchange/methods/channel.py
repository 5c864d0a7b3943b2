"""One round's path: fault, encode, send, decode, combine."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.change import Change
from hvdarts.exchange.methods.codecs import Codec, Half, Quantiser, TopK, Turn, pack, unpack
from hvdarts.exchange.methods.combiners import combine_robustly
from hvdarts.exchange.methods.faults import corrupt
from hvdarts.exchange.methods.gauge import Gauge
from hvdarts.exchange.methods.powersgd import PowerSGD
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import Pending, World

PREFIX = 8  # Bytes of a payload's length.


class Received(NamedTuple):
    combined: Tensor
    own: Tensor  # This worker's message, as the others decoded it.


def make_codec(options: ExchangeOptions, flat: FlatNetwork, seed: int) -> Codec:
    if options.codec == "powersgd":
        return PowerSGD(options, flat, seed)
    kinds = {"dense": Codec, "fp16": Half, "topk": TopK, "change": Change, "qsgd": Quantiser}
    return kinds[options.codec](options, flat)


def split_payloads(joined: Tensor) -> list[Tensor]:
    payloads = []
    while len(joined):
        end = PREFIX + int(unpack(joined[:PREFIX], torch.int64))
        payloads.append(joined[PREFIX:end])
        joined = joined[end:]
    return payloads


class Transfer:
    """An exchange under way."""

    def __init__(self, pending: Pending, read: Callable[[Tensor], Received], gauge: Gauge) -> None:
        self._pending, self._read, self._gauge = pending, read, gauge
        self._started, self._seconds = time.perf_counter(), 0.0

    def ready(self) -> bool:
        if not self._seconds and self._pending.ready():
            self._seconds = time.perf_counter() - self._started
        return bool(self._seconds)

    def finish(self, blocked: str = "comm_s") -> Received:
        with self._gauge.timing(blocked):
            result = self._pending()
        self._gauge.note(exchange_s=self._seconds or time.perf_counter() - self._started)
        with self._gauge.timing("codec_s"):
            return self._read(result)


class Channel:
    def __init__(
        self, world: World, flat: FlatNetwork, options: ExchangeOptions, seed: int, gauge: Gauge
    ) -> None:
        self.world, self.options, self.gauge = world, options, gauge
        self.codec = make_codec(options, flat, seed)
        self.overflows = 0  # Combined vectors in a row that were not finite.

    def _outgoing(self, message: Tensor, turn: Turn) -> Tensor:
        with self.gauge.timing("comm_s" if self.options.fault == "collude" else "codec_s"):
            return corrupt(message, self.options, self.world, turn)

    def encode(self, message: Tensor, turn: Turn) -> Tensor:
        message = self._outgoing(message, turn)
        with self.gauge.timing("codec_s"):
            payload = self.codec.encode(message, turn)
        self.gauge.add(bytes_sent=len(payload))
        self.gauge.note(sent_fraction=self.codec.sent_fraction)
        return payload

    def start(self, message: Tensor, turn: Turn) -> Transfer:
        """A collective. `message` is free to change once this returns."""
        payload = self.encode(message, turn)
        if self.options.codec in ("dense", "fp16") and self.options.combiner == "mean":
            values = payload.view(self.codec.dtype)

            def read(result: Tensor) -> Received:
                self.gauge.add(bytes_received=len(payload))
                return Received(self._checked(result.float() / self.world.size), values.float())

            return Transfer(self.world.start_sum(values), read, self.gauge)

        def read_all(result: Tensor) -> Received:
            payloads = split_payloads(result)
            self.gauge.add(bytes_received=sum(map(len, payloads)) - len(payload))
            messages = [self.codec.decode(own, sender) for sender, own in enumerate(payloads)]
            return Received(self.combine(messages), messages[turn.worker])

        framed = pack(torch.tensor([len(payload)], device=payload.device), payload)
        return Transfer(self.world.start_concatenate(framed), read_all, self.gauge)

    def exchange(self, message: Tensor, turn: Turn) -> Received:
        if not isinstance(self.codec, PowerSGD):
            return self.start(message, turn).finish()
        message, started = self._outgoing(message, turn), time.perf_counter()
        with self.gauge.timing("codec_s"):
            combined, own = self.codec.average(message, self._mean)
        self.gauge.note(
            exchange_s=time.perf_counter() - started, sent_fraction=self.codec.sent_fraction
        )
        return Received(self._checked(combined), own)

    def _mean(self, values: Tensor) -> Tensor:
        self.gauge.add(bytes_sent=values.nbytes, bytes_received=values.nbytes)
        with self.gauge.timing("comm_s"):
            return self.world.sum(values) / self.world.size

    def combine(self, messages: list[Tensor]) -> Tensor:
        options = self.options
        if options.combiner == "mean":
            combined = sum(messages[1:], messages[0]) / len(messages)
        else:
            combined, rejected = combine_robustly(options.combiner, messages, options.tolerate)
            first = self.world.size - len(messages)  # The first worker's rank.
            self.gauge.note(rejected=rejected and [first + worker for worker in rejected])
        combined = self._checked(combined)
        self.codec.observe(combined)
        return combined

    def _checked(self, combined: Tensor) -> Tensor:
        """Finite messages can still overflow, in fp16 or in their sum."""
        if combined.isfinite().all():
            self.overflows = 0
            return combined
        self.overflows += 1
        self.gauge.add(nonfinite=1)
        return torch.zeros_like(combined)
