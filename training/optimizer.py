"""Building the distributed optimizer that a run's options describe."""

from torch import Tensor, nn

from hvdarts.config.options import ResolvedOptions, TechniqueOptions
from hvdarts.exchange.base import Exchange
from hvdarts.exchange.build import build_exchange
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup
from hvdarts.exchange.optimizer import OptimizerSettings
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.models.networks import Network
from hvdarts.utils.options import extract_options


def distributed_optimizer(network: nn.Module, options: ResolvedOptions, world: World) -> Exchange:
    """Return an optimizer for `network` that combines the ranks' updates as --exchange says.

    The default is Horovod's DistributedOptimizer, which averages the gradients by all-reduce.
    """
    exchange = extract_options(ExchangeOptions, options)
    freeze_epochs = extract_options(TechniqueOptions, options).freeze_epochs
    heads = network.head_names() if isinstance(network, Network) and freeze_epochs else []

    def group_of(name: str, parameter: Tensor) -> ParameterGroup:
        """Return a parameter's optimizer group, which decides its weight decay and freezing."""
        decayed = options.decay_norms or parameter.ndim > 1
        # The head gets its own groups only with --freeze-epochs, which trains it alone at first.
        return ParameterGroup(decayed, is_head=name.rpartition(".")[0] in heads)

    # A dry run uses plain all-reduce, since the other exchange methods need all their real ranks.
    is_dry_run = options.dry_run is not None
    optimizer = build_exchange(
        world,
        FlatNetwork(network, group_of),
        extract_options(OptimizerSettings, options),
        ExchangeOptions() if is_dry_run else exchange,
        loss_scaling=options.precision == "fp16",
        fp16=options.fp16_allreduce,
        predivide=options.gradient_predivide_factor,
        seed=options.seed,
    )
    if is_dry_run:  # Give this rank the share of a batch that it would have in the real run.
        optimizer.workers = max(exchange.count_workers(options.dry_run or world.size), world.size)
    return optimizer
