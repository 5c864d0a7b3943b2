"""Codecs turn a message into packed bytes and back. Here are the simple ones."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.draws import Purpose, derive_seed
from hvdarts.utils.options import value_at

State = dict[str, Any]


class Turn(NamedTuple):
    """Whose message this is, and when. A round is known by its last step."""

    seed: int = 0
    worker: int = 0
    epoch: int = 0
    step: int = 0

    def generator(self, purpose: Purpose, device: torch.device) -> torch.Generator:
        seed = derive_seed(self.seed, self.worker, self.step, purpose)
        return torch.Generator(device).manual_seed(seed)


def pack(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts])


def unpack(payload: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a part of a payload may start at any byte."""
    return payload.clone().view(dtype)


def pack_entries(vector: Tensor, indices: Tensor) -> Tensor:
    return pack(indices.int(), vector[indices])


def unpack_entries(payload: Tensor) -> tuple[Tensor, Tensor]:
    half = len(payload) // 2
    return unpack(payload[:half], torch.int32).long(), unpack(payload[half:], torch.float32)


def largest(vector: Tensor, ratio: float) -> Tensor:
    # The rounding keeps 0.29 × 100 from counting as 28.
    count = max(1, math.floor(round(ratio * len(vector), 6)))
    return vector.abs().topk(count, sorted=False).indices


class Codec:
    """The base class is `dense`."""

    dtype = torch.float32

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        self.options, self.flat = options, flat
        self.sent_fraction = 1.0  # Of the last message.
        self.previous_norm: float | None = None  # Of the last combined vector, where it matters.

    def encode(self, message: Tensor, turn: Turn) -> Tensor:
        return pack(message.to(self.dtype))

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        return unpack(payload, self.dtype).float()

    def observe(self, combined: Tensor) -> None:
        """Learn how a round ended."""

    def shared_state(self) -> State:
        return {}

    def private_state(self, worker: int) -> State:
        return {}

    def load_shared(self, state: State) -> None:
        """Takes `shared_state`."""

    def load_private(self, states: list[State], worker: int | None) -> None:
        """Takes every worker's `private_state`."""


class Half(Codec):
    dtype = torch.float16


class WithResidual(Codec):
    """Error feedback: what a message leaves out is added to the next one."""

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        super().__init__(options, flat)
        self.residual = torch.zeros_like(flat.weights)

    def private_state(self, worker: int) -> State:
        return {"residual": self.flat.to_stored(self.residual)}

    def load_private(self, states: list[State], worker: int | None) -> None:
        if worker is not None:
            self.residual = self.flat.from_stored(states[worker]["residual"])


class TopK(WithResidual):
    def encode(self, message: Tensor, turn: Turn) -> Tensor:
        self.residual += message
        indices = largest(self.residual, value_at(self.options.topk_ratio, turn.epoch))
        payload = pack_entries(self.residual, indices)
        self.residual[indices] = 0
        self.sent_fraction = len(indices) / len(message)
        return payload

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        indices, values = unpack_entries(payload)
        return torch.zeros_like(self.residual).index_copy_(0, indices, values)


class Quantiser(Codec):
    """QSGD: a scale for each bucket, then a sign bit and a level for each entry."""

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        super().__init__(options, flat)
        self.length, self.bits = len(flat.weights), options.quant_bits
        self.bucket, self.top = min(options.quant_bucket, self.length), 2 ** (self.bits - 1) - 1
        self.shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=flat.weights.device)

    def _buckets(self, vector: Tensor) -> Tensor:
        return pad(vector, (0, -self.length % self.bucket)).view(-1, self.bucket)

    def encode(self, message: Tensor, turn: Turn) -> Tensor:
        draws = turn.generator(Purpose.QUANTISE, message.device)
        return self.quantise(message, torch.empty_like(message).uniform_(generator=draws))

    def quantise(self, message: Tensor, uniform: Tensor) -> Tensor:
        sizes = self._buckets(message.abs())
        scales = sizes.amax(1, keepdim=True)
        shares = sizes.div_(scales).nan_to_num_(0).flatten()[: self.length]
        levels = shares.mul_(self.top).add_(uniform).clamp_(max=self.top).byte()
        codes = levels | (message < 0).byte() << (self.bits - 1)
        columns = pad(codes, (0, -self.length % len(self.shifts))).view(-1, len(self.shifts))
        return pack(scales.flatten(), (columns << self.shifts).sum(1, dtype=torch.uint8))

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        start = 4 * math.ceil(self.length / self.bucket)
        codes = (payload[start:, None] >> self.shifts).flatten()[: self.length]
        signs = 1 - 2 * (codes >> (self.bits - 1) & 1).to(torch.int8)
        levels = ((codes & self.top).to(torch.int8) * signs).float()
        steps = unpack(payload[:start], torch.float32)[:, None] / self.top
        return (self._buckets(levels) * steps).flatten()[: self.length]
