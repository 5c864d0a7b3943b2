"""Building the distributed optimizer that a run's options describe."""

from collections.abc import Callable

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


def _parameter_grouping(
    network: nn.Module, options: ResolvedOptions
) -> Callable[[str, Tensor], ParameterGroup]:
    """Return a function that gives the optimizer group of a parameter, from its name and value.

    Parameters get separate groups only if the options treat them differently.
    """
    techniques = extract_options(TechniqueOptions, options)
    heads = network.head_prefixes() if isinstance(network, Network) else ()
    layers = dict(network.named_modules())

    def group_of(name: str, parameter: Tensor) -> ParameterGroup:
        layer, _, kind = name.rpartition(".")
        is_matrix = kind == "weight" and isinstance(layers[layer], nn.Conv2d | nn.Linear)
        if options.optimizer == "muon" and is_matrix and not name.startswith(heads):
            return ParameterGroup(has_decay=False, is_matrix=True)
        return ParameterGroup(
            has_decay=options.decay_norms or parameter.ndim > 1,
            is_head=name.startswith(heads) and techniques.freeze_epochs > 0,
            is_bias=kind == "bias" and techniques.bias_lr is not None,
        )

    return group_of


def distributed_optimizer(network: nn.Module, options: ResolvedOptions, world: World) -> Exchange:
    """Return an optimizer for `network` that combines the ranks' updates as --exchange says.

    The default is Horovod's DistributedOptimizer, which averages the gradients by all-reduce.
    """
    exchange = extract_options(ExchangeOptions, options)
    # A dry run uses plain all-reduce, since the other exchange methods need all their real ranks.
    is_dry_run = options.dry_run is not None
    optimizer = build_exchange(
        world,
        FlatNetwork(network, _parameter_grouping(network, options)),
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
