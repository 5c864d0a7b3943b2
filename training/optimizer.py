"""The optimizer of a network, which shares each update among the ranks."""

from torch import Tensor, nn

from hvdarts.config.options import AidOptions, Resolved
from hvdarts.exchange.base import Exchange
from hvdarts.exchange.build import build_exchange
from hvdarts.exchange.flat import FlatNetwork, Group
from hvdarts.exchange.optimizer import OptimizerSettings
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.models.networks import Network
from hvdarts.utils.options import group


def distributed_optimizer(network: nn.Module, options: Resolved, world: World) -> Exchange:
    """By default Horovod's DistributedOptimizer, which averages gradients, perhaps as fp16."""
    exchange, freezes = group(ExchangeOptions, options), group(AidOptions, options).freeze_epochs
    heads = network.head_names() if isinstance(network, Network) and freezes else []

    def group_of(name: str, parameter: Tensor) -> Group:
        """As few groups as the options need: usually one."""
        decayed = options.decay_norms or parameter.ndim > 1
        return Group(decayed, head=name.rpartition(".")[0] in heads)

    rehearsal = options.dry_run is not None  # The other methods need their real ranks.
    optimizer = build_exchange(
        world,
        FlatNetwork(network, group_of),
        group(OptimizerSettings, options),
        ExchangeOptions() if rehearsal else exchange,
        loss_scaling=options.precision == "fp16",
        fp16=options.fp16_allreduce,
        predivide=options.gradient_predivide_factor,
        seed=options.seed,
    )
    if rehearsal:  # This rank takes its share as one of that many.
        optimizer.workers = max(exchange.workers_among(options.dry_run or world.size), world.size)
    return optimizer
