"""Makes some workers send corrupted gradients, to test fault-tolerant ways of merging them."""

import torch
from torch import Tensor

from hvdarts.exchange.methods.codecs import MessageContext
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.utils.rng import Purpose


def flatten_fault(message: Tensor) -> Tensor:
    """Return a corrupted copy of a gradient, to simulate a faulty worker.

    Negative entries become 0. All other entries become the mean of the gradient's non-zero entries.
    """
    level = message.sum() / message.count_nonzero().clamp(min=1)
    return torch.where(message >= 0, level, 0)


def corrupt(
    message: Tensor, options: ExchangeOptions, world: World, context: MessageContext
) -> Tensor:
    """Return the gradient `message`, corrupted if this worker is simulating a fault.

    With `--faulty N`, the first N workers simulate faults. All ranks must call this, since it may
    run an all-reduce.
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
