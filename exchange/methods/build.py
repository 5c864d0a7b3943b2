"""From options to an exchange."""

from collections.abc import Callable

from exchange.base import Exchange
from exchange.flat import FlatNetwork
from exchange.methods.base import Method, Parts
from exchange.methods.gauge import Gauge
from exchange.methods.local import Local, Overlap
from exchange.methods.measured import MeasuredAllReduce
from exchange.methods.server import Client, Server
from exchange.methods.stepwise import Pull, Sync
from exchange.optimizer import OptimizerSettings
from exchange.options import ExchangeOptions
from exchange.rules import stragglers
from exchange.world import World


def build_exchange(
    world: World,
    flat: FlatNetwork,
    settings: OptimizerSettings,
    options: ExchangeOptions,
    *,
    loss_scaling: bool = False,
    predivide: float = 1.0,
    seed: int = 0,
    data_wait: Callable[[], float] = float,
) -> Exchange:
    """`data_wait` gives the seconds spent waiting for batches so far."""
    slowdown = stragglers(options, options.workers_among(world.size)).get(world.rank, 1.0)
    gauge = Gauge(world, flat.weights.device, slowdown, data_wait)
    parts = Parts(world, flat, settings, loss_scaling, options, seed, gauge)
    if options.plain_all_reduce:
        return MeasuredAllReduce(parts, predivide)
    kinds: dict[str, type[Method]] = {
        "sync": Sync,
        "pull": Pull,
        "local": Local,
        "overlap": Overlap,
        "server": Server if world.leads else Client,
    }
    return kinds[options.exchange](parts)
