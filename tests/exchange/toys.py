"""Tiny networks and a minimal training loop for testing exchanges."""

import torch

from hvdarts.exchange.base import ControlFlags, WorkerPosition
from hvdarts.exchange.build import build_exchange
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import LrSetting, OptimizerSettings
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World

PLAIN_SGD = OptimizerSettings(momentum=0)
FULL_SGD = OptimizerSettings(momentum=0.9, weight_decay=0.01, grad_clip=0.5)


def zero_parameters(*shapes):
    """Return a module that holds zero-filled parameters of the given shapes."""
    return torch.nn.ParameterList([torch.zeros(shape) for shape in shapes])


def start_exchange(network, world=None, settings=PLAIN_SGD, loss_scaling=False, **options):
    """Build and start an exchange for `network`, with measurements on and the given options."""
    flat, options = FlatNetwork(network), ExchangeOptions(measure_exchange=True, **options)
    exchange = build_exchange(world or World(), flat, settings, options, loss_scaling=loss_scaling)
    exchange.start({})
    return exchange


def run_epoch(exchange, backward, steps, lr):
    """Run an epoch of `steps` steps, and yield each step's number after it is taken.

    `backward(worker, step)` must fill the gradient.
    """
    step, done = 0, False
    while not done:
        if step == steps or exchange.drift.must_wait:
            done = exchange.wait(ControlFlags(), WorkerPosition(0, step, step == steps)).done
            continue
        exchange.begin_step()
        step += 1
        if exchange.worker is not None:
            backward(exchange.worker, step)
        done = exchange.step(
            LrSetting(lr), ControlFlags(), WorkerPosition(0, step, step == steps)
        ).done
        yield step


def small_network():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 6, 3), torch.nn.BatchNorm2d(6), torch.nn.Conv2d(6, 5, 2)]
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_of(network, worker, step):
    generator = torch.Generator().manual_seed(100 * worker + step)
    images = torch.randn(4, 3, 4, 4, generator=generator)
    return (network(images) - torch.randn(4, 5, 1, 1, generator=generator)).square().mean()


def reference_weights(workers, settings, steps=7, lr=0.1):
    """Return reference weights from one process that runs torch's SGD on the mean loss."""
    network = small_network()
    optimizer = torch.optim.SGD(
        network.parameters(), lr, settings.momentum, weight_decay=settings.weight_decay
    )
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (sum(loss_of(network, worker, step) for worker in range(workers)) / workers).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), settings.grad_clip or float("inf"))
        optimizer.step()
    return list(network.parameters())


def train_small_network(world=None, settings=FULL_SGD, loss_scaling=False, **options):
    """Train the small network for seven steps, and return it with its exchange."""
    network = small_network()
    exchange = start_exchange(network, world, settings, loss_scaling, **options)

    def backward(worker, step):
        exchange.scaler.scale(loss_of(network, worker, step)).backward()

    list(run_epoch(exchange, backward, 7, 0.1))
    exchange.finish_epoch()
    exchange.close()
    return network, exchange


def assert_equals_sync(world=None, settings=FULL_SGD, **options):
    """Check that an exchange with these options gives the weights of plain synchronous SGD."""
    network, exchange = train_small_network(world, settings, **options)
    expected = reference_weights(exchange.workers, settings)
    torch.testing.assert_close(list(network.parameters()), expected, atol=2e-6, rtol=1e-5)
