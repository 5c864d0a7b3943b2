"""Codecs, which turn a message (a gradient or a weight change) into bytes and back.

This module has the base class and the fp16, top-k and QSGD codecs.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.options import value_at
from hvdarts.utils.rng import Purpose, derive_seed

CodecState = dict[str, Any]


class MessageContext(NamedTuple):
    """Says which worker is sending a gradient or weight change, and at which step.

    Compressors use these values to seed random choices, such as stochastic rounding.
    """

    seed: int = 0
    worker: int = 0
    epoch: int = 0
    step: int = 0  # For a weight change that spans several steps, the last of them.

    def generator(self, purpose: Purpose, device: torch.device) -> torch.Generator:
        """Return a random generator derived from the run's seed, worker, step and `purpose`."""
        seed = derive_seed(self.seed, self.worker, self.step, purpose)
        return torch.Generator(device).manual_seed(seed)


def pack(*parts: Tensor) -> Tensor:
    """Concatenate the bytes of several tensors into one uint8 tensor."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts])


def unpack(payload: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterpret bytes as a tensor of `dtype`, copying them first since they may be unaligned."""
    return payload.clone().view(dtype)


def pack_entries(vector: Tensor, indices: Tensor) -> Tensor:
    """Pack the chosen entries of `vector` as bytes: int32 indices, then float32 values."""
    return pack(indices.int(), vector[indices])


def unpack_entries(payload: Tensor) -> tuple[Tensor, Tensor]:
    """Decode the bytes of a sparse vector, and return its indices and its values.

    The first half of `payload` holds int32 indices, and the second half holds float32 values.
    """
    half = len(payload) // 2
    return unpack(payload[:half], torch.int32).long(), unpack(payload[half:], torch.float32)


def topk_indices(vector: Tensor, ratio: float) -> Tensor:
    """Return the indices of the entries of `vector` with the largest magnitude.

    `ratio` is the fraction of the entries to choose. At least one is chosen.
    """
    # The rounding keeps 0.29 × 100 from counting as 28.
    count = max(1, math.floor(round(ratio * len(vector), 6)))
    return vector.abs().topk(count, sorted=False).indices


class Codec:
    """The base class of gradient compressors, which encode a vector as bytes and decode it.

    This class itself does not compress: it sends every value as float32 (`--codec dense`).
    """

    dtype = torch.float32

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        self.options, self.flat = options, flat
        self.sent_fraction = 1.0  # The fraction of the last message's entries that was sent.
        self.previous_norm: float | None = None  # The last combined vector's, for `change`.

    def encode(self, message: Tensor, context: MessageContext) -> Tensor:
        return pack(message.to(self.dtype))

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        return unpack(payload, self.dtype).float()

    def observe(self, combined: Tensor) -> None:
        """Let the compressor adapt to `combined`, the latest gradient averaged over all ranks.

        This base class does nothing.
        """

    def shared_state(self) -> CodecState:
        """Return, for a checkpoint, the part of the compressor's state that all workers share."""
        return {}

    def private_state(self, worker: int) -> CodecState:
        """Return, for a checkpoint, the part of the compressor's state that only `worker` has.

        An example is the compression error that the worker carries over to its next gradient.
        """
        return {}

    def load_shared(self, state: CodecState) -> None:
        """Restore, from a checkpoint, the part of the compressor's state that all workers share."""

    def load_private(self, states: list[CodecState], worker: int | None) -> None:
        """Restore the compressor's per-worker state. `states` has one saved entry per worker."""


class Fp16Codec(Codec):
    dtype = torch.float16


class ErrorFeedbackCodec(Codec):
    """Base class for gradient compressors with error feedback.

    The part of a gradient that compression drops is kept, and added to the next gradient.
    """

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        super().__init__(options, flat)
        self.residual = torch.zeros_like(flat.weights)

    def private_state(self, worker: int) -> CodecState:
        return {"residual": self.flat.to_stored(self.residual)}

    def load_private(self, states: list[CodecState], worker: int | None) -> None:
        if worker is not None:
            self.residual = self.flat.from_stored(states[worker]["residual"])


class TopKCodec(ErrorFeedbackCodec):
    """A gradient compressor that sends only the entries with the largest magnitude.

    The unsent entries are added to the next step's gradient.
    """

    def encode(self, message: Tensor, context: MessageContext) -> Tensor:
        self.residual += message
        indices = topk_indices(self.residual, value_at(self.options.topk_ratio, context.epoch))
        payload = pack_entries(self.residual, indices)
        self.residual[indices] = 0
        self.sent_fraction = len(indices) / len(message)
        return payload

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        indices, values = unpack_entries(payload)
        return torch.zeros_like(self.residual).index_copy_(0, indices, values)


class QSGDCodec(Codec):
    """QSGD gradient compression, which rounds each entry stochastically to a few bits.

    The vector is split into buckets of equal size, and each bucket is sent with its own scale.
    """

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        super().__init__(options, flat)
        self.length, self.bits = len(flat.weights), options.quant_bits
        self.bucket = min(options.quant_bucket, self.length)
        self.max_level = 2 ** (self.bits - 1) - 1
        self.shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=flat.weights.device)

    def _buckets(self, vector: Tensor) -> Tensor:
        return pad(vector, (0, -self.length % self.bucket)).view(-1, self.bucket)

    def encode(self, message: Tensor, context: MessageContext) -> Tensor:
        generator = context.generator(Purpose.QUANTISE, message.device)
        return self.quantise(message, torch.empty_like(message).uniform_(generator=generator))

    def quantise(self, message: Tensor, uniform: Tensor) -> Tensor:
        """Round each entry of `message` stochastically to a few bits, and return the bytes to send.

        `uniform` supplies the randomness: one number in [0, 1) for each entry.
        """
        magnitudes = self._buckets(message.abs())
        scales = magnitudes.amax(1, keepdim=True)
        fractions = magnitudes.div_(scales).nan_to_num_(0).flatten()[: self.length]
        levels = fractions.mul_(self.max_level).add_(uniform).clamp_(max=self.max_level).byte()
        codes = levels | (message < 0).byte() << (self.bits - 1)
        columns = pad(codes, (0, -self.length % len(self.shifts))).view(-1, len(self.shifts))
        return pack(scales.flatten(), (columns << self.shifts).sum(1, dtype=torch.uint8))

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        start = 4 * math.ceil(self.length / self.bucket)
        codes = (payload[start:, None] >> self.shifts).flatten()[: self.length]
        signs = 1 - 2 * (codes >> (self.bits - 1) & 1).to(torch.int8)
        levels = ((codes & self.max_level).to(torch.int8) * signs).float()
        steps = unpack(payload[:start], torch.float32)[:, None] / self.max_level
        return (self._buckets(levels) * steps).flatten()[: self.length]
