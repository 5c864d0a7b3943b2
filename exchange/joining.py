"""Joining the other ranks, through the launcher that started this process."""

from hvdarts.exchange.launcher import adopt_torch_variables, under_launcher
from hvdarts.exchange.world import World
from hvdarts.utils.errors import UsageError


def join_world(stall_seconds: float = 600, start_seconds: float = 3600) -> World:
    if adopt_torch_variables():
        from hvdarts.exchange.torch_world import TorchWorld

        return TorchWorld(stall_seconds, start_seconds)
    if not under_launcher():
        return World()
    from hvdarts.exchange.horovod_world import HorovodWorld

    return HorovodWorld(stall_seconds, start_seconds)


def installed_horovod() -> str:
    """What a lone process can say of Horovod, without joining anyone."""
    try:
        from hvdarts.exchange.horovod_world import describe_build
    except UsageError:
        return "no working Horovod (python scripts/install_horovod.py builds it)"
    return describe_build()
