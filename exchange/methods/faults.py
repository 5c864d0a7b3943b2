"""Makes workers corrupt their messages on purpose, for experiments with robust combiners."""

import torch
from torch import Tensor

from hvdarts.exchange.methods.codecs import MessageContext
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.utils.rng import Purpose


def flatten_fault(message: Tensor) -> Tensor:
    """Corrupt a message: negative entries become 0, and all others the mean of its non-zero
    entries.
    """
    level = message.sum() / message.count_nonzero().clamp(min=1)
    return torch.where(message >= 0, level, 0)


def corrupt(
    message: Tensor, options: ExchangeOptions, world: World, context: MessageContext
) -> Tensor:
    """Return the message that this worker sends: corrupted if it is faulty, and otherwise
    unchanged.

    With `--fault collude`, all ranks must call this.
    """
    faulty = context.worker < options.faulty
    if options.faulty and options.fault == "collude":
        honest = world.sum(torch.zeros_like(message) if faulty else message)
        return flatten_fault(honest / (world.size - options.faulty)) if faulty else message
    if not faulty:
        return message
    if options.fault == "flatten":
        return flatten_fault(message)
    generator = context.generator(Purpose.FAULT, message.device)
    return message + torch.empty_like(message).normal_(0, options.fault_scale, generator=generator)
