"""Check the exchange methods against worked examples and synchronous SGD, on 2 or 3 real ranks."""

import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import pytest
import torch

from hvdarts.exchange.base import ControlFlags, WorkerPosition
from hvdarts.exchange.joining import join_world
from hvdarts.exchange.methods.codecs import MessageContext
from hvdarts.exchange.methods.faults import corrupt
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.errors import UsageError
from tests.exchange.toys import (
    FULL_SGD,
    PLAIN_SGD,
    assert_equals_sync,
    run_epoch,
    start_exchange,
    train_small_network,
    zero_parameters,
)

world = join_world()
torch.set_num_threads(1)


def example(steps, prepare=lambda exchange: None, **options):
    """Train one weight from 0, with the gradients x - 4 on worker 0 and 2(x - 8) on worker 1.

    Returns the global weight w and the local weight x after each step.
    """
    exchange = start_exchange(zero_parameters(1), world, **options)
    prepare(exchange)
    flat = exchange.flat

    def backward(worker, step):
        flat.gradient.copy_(2 * (flat.weights - 8) if worker else flat.weights - 4)

    states = [
        (exchange.weights.item(), flat.weights.item())
        for _ in run_epoch(exchange, backward, steps, 0.25)
    ]
    exchange.close()
    return [w for w, _ in states], [x for _, x in states]


def check_worked_examples():
    assert example(2)[0] == [2.5, 4.0625]
    assert example(2, combiner="median", tolerate=0)[0] == [2.5, 4.0625]
    assert example(4, exchange="local", local_steps=2)[0] == [0, 3.875, 3.875, 5.44921875]

    w, x = example(3, exchange="overlap", local_steps=1)
    assert w[:2] == [0, 2.5] and x[:2] == [[0.5, 2.9375], [2, 4]][world.rank]
    assert example(2, exchange="overlap", local_steps=1)[0][-1] == 4.4375
    assert example(2, exchange="overlap", local_steps=1, compensation=("0",))[0][-1] == 5

    def only_worker_0_pulls(exchange):
        exchange.should_pull = lambda position: world.is_main

    w, x = example(2, only_worker_0_pulls, exchange="pull")
    assert w == [2.5, 3.6875] and x[0] == [2.5, 4][world.rank]


def check_equivalences():
    assert_equals_sync(world, replace(FULL_SGD, grad_clip=0), exchange="local", local_steps=1)
    assert_equals_sync(world, exchange="pull", pull_prob=1)
    assert_equals_sync(world, codec="topk", topk_ratio=("1",))
    assert_equals_sync(world, codec="topk", topk_ratio=("1",), loss_scaling=True)
    assert_equals_sync(world, codec="change", change_threshold=("0",))
    assert_equals_sync(world, codec="powersgd", power_rank=100)
    assert_equals_sync(world, combiner="trimmed", tolerate=0)
    assert_equals_sync(world, combiner="faba", tolerate=0)
    assert_equals_sync(world, exchange="server")
    assert_equals_sync(world, exchange="server", codec="change", change_threshold=("0",))
    assert_equals_sync(world, PLAIN_SGD, exchange="server", consistency="ssp", staleness=0)
    if world.size == 2:
        assert_equals_sync(world, combiner="median", tolerate=0)
        assert_equals_sync(world, exchange="server", consistency="asp", loss_scaling=True)
    with pytest.raises(AssertionError):
        assert_equals_sync(world, exchange="overlap", local_steps=1, compensation=("1",))


def check_all_copies_agree():
    for options in (
        {"codec": "qsgd", "quant_bits": 2, "exchange": "pull"},
        {"codec": "powersgd", "power_rank": 1, "exchange": "local"},
        {"codec": "change", "faulty": 1, "fault": "collude"},
        {"codec": "fp16", "exchange": "overlap", "adaptive_steps": True, "straggler": ("1:9",)},
        {"codec": "topk", "exchange": "server", "consistency": "asp", "straggler": ("1:9",)},
    ):
        network, _ = train_small_network(world, **options)
        states = world.gather(network.state_dict())
        torch.testing.assert_close(states, states[:1] * world.size, atol=0, rtol=0)
        assert network[1].num_batches_tracked == 7


def check_powersgd_feeds_back_its_errors():
    channel = start_exchange(
        zero_parameters((8, 9), 5), world, codec="powersgd", power_rank=2
    ).channel
    messages = torch.randn(4, 77, generator=torch.Generator().manual_seed(world.rank))
    results = [channel.exchange(message, MessageContext()) for message in messages]
    local_parts = torch.stack([result.local for result in results])
    torch.testing.assert_close(local_parts.sum(0) + channel.codec.residual, messages.sum(0))
    torch.testing.assert_close(world.sum(local_parts[-1]) / world.size, results[-1].combined)


def check_colluders_flatten_the_honest_mean():
    messages = torch.tensor([[9.0, 9, 9, 9], [6, -3, 0, 3], [2, 1, 0, 3]])
    options = ExchangeOptions(faulty=1, fault="collude")
    sent = corrupt(messages[world.rank], options, world, MessageContext(worker=world.rank))
    assert sent.tolist() == ([2, 0, 2, 2] if world.is_main else messages[world.rank].tolist())


def check_a_gradient_that_is_not_finite_counts_as_zeros():
    exchange = start_exchange(zero_parameters(1), world, codec="topk")
    for bad_ranks, failures in ((1, 0), (world.size, 1)):
        exchange.begin_step()
        exchange.flat.gradient.fill_(float("nan") if world.rank < bad_ranks else world.size)
        exchange.step(LrSetting(1), ControlFlags())
        assert exchange.weights.item() == 1 - world.size and exchange.failures == failures
    rows = world.broadcast(exchange.take_measurements())
    assert sum(row["nonfinite"] for row in rows) == 1 + world.size

    exchange = start_exchange(zero_parameters(1), world, exchange="pull", codec="fp16")
    list(run_epoch(exchange, lambda *_: exchange.flat.gradient.fill_(4e4), 3, 1))
    assert (exchange.weights.item(), exchange.failures) == (0, 3)


def check_ssp_bounds_the_lead_in_wall_clock_time():
    exchange = start_exchange(
        zero_parameters(1), world, exchange="server", consistency="ssp", staleness=2
    )
    began = {}

    def backward(worker, step):
        began[step] = time.time()
        time.sleep(0.05 * worker)

    list(run_epoch(exchange, backward, 10, 0.1))
    _, fast, slow = world.gather(began)
    assert all(fast[step] > slow[step - 3] + 0.05 for step in range(4, 11))
    rows = world.broadcast(exchange.take_measurements())
    assert max(row["lead"] or 0 for row in rows) == 2
    exchange.close()


def check_the_server_names_a_silent_worker():
    exchange = start_exchange(zero_parameters(1), world, exchange="server", server_timeout=1)
    exchange.begin_step()
    if world.is_main:
        with pytest.raises(UsageError, match=r"from rank\(s\) 2 for 1 s.*--server-timeout"):
            exchange.step(LrSetting(1), ControlFlags())
    elif world.rank == 1:
        exchange._send(ControlFlags(), WorkerPosition(), torch.zeros(4, dtype=torch.uint8))
    world.barrier()
    exchange.close()


check_equivalences()
check_all_copies_agree()
check_powersgd_feeds_back_its_errors()
check_a_gradient_that_is_not_finite_counts_as_zeros()
if world.size == 2:
    check_worked_examples()
else:
    assert example(2, exchange="server")[0] == [2.5, 4.0625]
    check_colluders_flatten_the_honest_mean()
    check_ssp_bounds_the_lead_in_wall_clock_time()
    check_the_server_names_a_silent_worker()
print("all checks ran")
