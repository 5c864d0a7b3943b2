"""Workers that corrupt their messages on purpose, for experiments."""

import torch
from torch import Tensor

from hvdarts.exchange.methods.codecs import Turn
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.utils.draws import Purpose


def flatten(message: Tensor) -> Tensor:
    level = message.sum() / message.count_nonzero().clamp(min=1)
    return torch.where(message >= 0, level, 0)


def corrupt(message: Tensor, options: ExchangeOptions, world: World, turn: Turn) -> Tensor:
    """The message as this worker sends it. For `collude`, this is a collective."""
    faulty = turn.worker < options.faulty
    if options.faulty and options.fault == "collude":
        honest = world.sum(torch.zeros_like(message) if faulty else message)
        return flatten(honest / (world.size - options.faulty)) if faulty else message
    if not faulty:
        return message
    if options.fault == "flatten":
        return flatten(message)
    draws = turn.generator(Purpose.FAULT, message.device)
    return message + torch.empty_like(message).normal_(0, options.fault_scale, generator=draws)
