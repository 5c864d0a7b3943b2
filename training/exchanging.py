"""A run's exchange: checking the choice against the run's other options, and building it."""

from collections.abc import Callable
from dataclasses import replace

from config.options import Options
from config.request import Request
from exchange.base import Exchange
from exchange.flat import FlatNetwork
from exchange.optimizer import OptimizerSettings
from exchange.options import ExchangeOptions
from exchange.rules import NAMES, check_method, method_flags, shares_each_step
from exchange.sync import AllReduce
from exchange.world import World
from utils.errors import UsageError


def _asked_for(request: Request) -> set[str]:
    """A run's config.toml lists every option, and flags may pick another method than it did."""
    flags, plain = request.flags.keys() & set(NAMES), ExchangeOptions()
    changed = {n for n in NAMES if request.config.get(n, getattr(plain, n)) != getattr(plain, n)}
    return flags or changed


def check_exchange(options: Options, request: Request, workers: int) -> None:
    check_method(options, workers, _asked_for(request))
    if options.fp16_allreduce and options.codec not in ("dense", "fp16"):
        raise UsageError(
            f"--fp16-allreduce is the same as --codec fp16, so it does not go with --codec "
            f"{options.codec}. Leave one out."
        )
    if options.gradient_predivide_factor != 1 and not options.plain_all_reduce:
        raise UsageError(
            f"--gradient-predivide-factor has no effect with {method_flags(options)}. Leave it out."
        )
    if options.ema and not shares_each_step(options):
        raise UsageError(
            f"--ema does not go with {method_flags(options)}: the ranks would each average other "
            "weights. Leave one out."
        )


def make_exchange(
    options: Options, world: World, flat: FlatNetwork, data_wait: Callable[[], float]
) -> Exchange:
    settings = OptimizerSettings(
        optimizer=options.optimizer,
        momentum=options.momentum,
        nesterov=options.nesterov,
        weight_decay=options.weight_decay,
        grad_clip=options.grad_clip,
    )
    scaling, predivide = options.precision == "fp16", options.gradient_predivide_factor
    half = options.fp16_allreduce or options.codec == "fp16"
    if not options.instrumented:
        return AllReduce(world, flat, settings, scaling, fp16=half, predivide=predivide)

    from exchange.methods.build import build_exchange

    return build_exchange(
        world,
        flat,
        settings,
        replace(options, codec="fp16") if half else options,
        loss_scaling=scaling,
        predivide=predivide,
        seed=options.seed,
        data_wait=data_wait,
    )
