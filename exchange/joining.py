"""Connects this process to the other ranks, using the backend that suits its launcher."""

from hvdarts.exchange.launcher import adopt_torch_variables, is_under_launcher
from hvdarts.exchange.world import World
from hvdarts.utils.errors import UsageError


def join_world(stall_seconds: float = 600, start_seconds: float = 3600) -> World:
    """Connect to the job's other ranks through torch.distributed or Horovod.

    Returns the object that runs collectives between them. A process that was started without a
    launcher such as torchrun or horovodrun is the only rank.
    """
    if adopt_torch_variables():
        from hvdarts.exchange.torch_world import TorchWorld

        return TorchWorld(stall_seconds, start_seconds)
    if not is_under_launcher():
        return World()
    from hvdarts.exchange.horovod_world import HorovodWorld

    return HorovodWorld(stall_seconds, start_seconds)


def describe_installed_horovod() -> str:
    """Describe the installed Horovod build, or say that none works. `hvd.init` is not called."""
    try:
        from hvdarts.exchange.horovod_world import describe_build
    except UsageError:
        return "no working Horovod (python scripts/install_horovod.py builds it)"
    return describe_build()
