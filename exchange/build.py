"""Builds the distributed optimizer that command-line flags such as --exchange select."""

from dataclasses import replace

from hvdarts.exchange.base import Exchange
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import OptimizerSettings
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import parse_stragglers
from hvdarts.exchange.sync import AllReduce
from hvdarts.exchange.world import World


def build_exchange(
    world: World,
    flat: FlatNetwork,
    settings: OptimizerSettings,
    options: ExchangeOptions,
    *,
    loss_scaling: bool = False,
    fp16: bool = False,
    predivide: float = 1.0,
    seed: int = 0,
) -> Exchange:
    """Return the distributed optimizer that `options` select, by default a plain all-reduce.

    `fp16` sends gradients in half precision. `predivide` is Horovod's `gradient_predivide_factor`.
    """
    options = replace(options, codec="fp16") if fp16 else options
    if not options.is_measured:
        fp16 = options.codec == "fp16"
        return AllReduce(world, flat, settings, loss_scaling, fp16=fp16, predivide=predivide)

    from hvdarts.exchange.methods import base, local, measured, server, stepwise
    from hvdarts.exchange.methods.profiler import ExchangeProfiler

    slowdown = parse_stragglers(options, options.count_workers(world.size)).get(world.rank, 1.0)
    profiler = ExchangeProfiler(world, flat.weights.device, slowdown)
    parts = base.ExchangeParts(world, flat, settings, loss_scaling, options, seed, profiler)
    if options.is_plain_all_reduce:
        return measured.MeasuredAllReduce(parts, predivide)
    methods: dict[str, type[base.ExchangeMethod]] = {
        "sync": stepwise.SyncExchange,
        "pull": stepwise.PullExchange,
        "local": local.LocalSGD,
        "overlap": local.OverlappedLocalSGD,
        "server": server.ParameterServer if world.is_main else server.ParameterServerWorker,
    }
    return methods[options.exchange](parts)
