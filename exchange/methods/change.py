"""`--codec change`: sends only the gradient entries that have changed since they were last sent."""

import math
from collections import defaultdict, deque

import torch
from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.methods.codecs import (
    Codec,
    CodecState,
    MessageContext,
    pack_entries,
    topk_indices,
    unpack_entries,
)
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.options import value_at


class ChangeCodec(Codec):
    """A gradient compressor that sends only the entries that have changed enough.

    Each entry is compared with the value last sent for it. For an entry that is not sent, the
    receivers reuse that last value.
    """

    def __init__(self, options: ExchangeOptions, flat: FlatNetwork) -> None:
        super().__init__(options, flat)
        # For each sender, the last value that it sent for each entry.
        self.sent: dict[int, Tensor] = defaultdict(lambda: torch.zeros_like(flat.weights))
        self.unsent = self.unsent_before = torch.zeros_like(flat.weights)
        self.recent: deque[Tensor] = deque(maxlen=options.change_window)

    def threshold(self, epoch: int) -> float:
        """Return the amount by which a gradient entry must change before it is sent again.

        The amount is --change-threshold times the root mean square of the last averaged gradient.
        """
        rms = (self.previous_norm or 0) / math.sqrt(len(self.unsent))
        return value_at(self.options.change_threshold, epoch) * rms

    def encode(self, message: Tensor, context: MessageContext) -> Tensor:
        options, sent = self.options, self.sent[context.worker]
        self.recent.append(message.clone())
        smooth = torch.stack(list(self.recent)).mean(0)
        target = smooth + options.change_alpha * (self.unsent - self.unsent_before)
        if options.change_topk and self.previous_norm is not None:
            indices = topk_indices(target - sent, value_at(options.change_topk, context.epoch))
        else:
            indices = ((target - sent).abs() >= self.threshold(context.epoch)).nonzero()[:, 0]
        sent[indices] = target[indices]
        self.unsent_before = self.unsent
        self.unsent = options.change_beta * self.unsent + options.change_sign * (smooth - sent)
        self.sent_fraction = len(indices) / len(message)
        return pack_entries(target, indices)

    def decode(self, payload: Tensor, sender: int) -> Tensor:
        return self.sent[sender].index_copy_(0, *unpack_entries(payload)).clone()

    def observe(self, combined: Tensor) -> None:
        self.previous_norm = float(combined.double().norm())

    def private_state(self, worker: int) -> CodecState:
        store = self.flat.to_stored
        return {
            "previous_norm": self.previous_norm,
            "sent": store(self.sent[worker]),
            "unsent": [store(self.unsent), store(self.unsent_before)],
            "recent": list(map(store, self.recent)),
        }

    def load_private(self, states: list[CodecState], worker: int | None) -> None:
        load, self.previous_norm = self.flat.from_stored, states[0]["previous_norm"]
        self.sent.update({sender: load(state["sent"]) for sender, state in enumerate(states)})
        if worker is not None:
            self.unsent, self.unsent_before = map(load, states[worker]["unsent"])
            self.recent.extend(map(load, states[worker]["recent"]))
