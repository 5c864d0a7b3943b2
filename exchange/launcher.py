"""What the environment says about how this process was started. Imports no torch."""

import os
import threading

from hvdarts.utils.errors import UsageError

# Each launcher's variables for the number of tasks and this task's rank.
_LAUNCHERS = (
    ("horovodrun", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("mpiexec", "PMI_SIZE", "PMI_RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("torchrun", "LOCAL_WORLD_SIZE", "RANK"),
)
_MEETING = ("MASTER_ADDR", "MASTER_PORT")

# A job system sets torch's variables for all commands, even those that take no ranks.
_adopted = threading.Event()


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def launched_tasks() -> tuple[str, int]:
    """The launcher that started the most copies of this program, and how many."""
    return max(((name, _number(size)) for name, size, _ in _LAUNCHERS), key=lambda pair: pair[1])


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "HOROVOD_SIZE" not in os.environ


def under_launcher() -> bool:
    named = "HOROVOD_SIZE" in os.environ or under_torchrun() or launched_tasks()[1] > 1
    return named or _adopted.is_set()


def launched_rank() -> int:
    """This task's rank, for errors that come before the ranks have met.

    Ranks that only RANK tells apart each have a log of their own, so to them this is 0.
    """
    if under_torchrun():  # srun or mpirun may have started torchrun itself.
        return _number("RANK")
    return next((_number(rank) for _, size, rank in _LAUNCHERS if size in os.environ), 0)


def adopt_torch_variables() -> bool:
    """Whether the ranks meet at MASTER_ADDR. If so, RANK and WORLD_SIZE are right afterwards."""
    env = os.environ
    if under_torchrun() or "HOROVOD_SIZE" in env:
        return under_torchrun()
    tasks, rank = max((_number(size), _number(rank)) for _, size, rank in _LAUNCHERS[:-1])
    if tasks > 1 and _number("WORLD_SIZE") <= tasks:  # Each task of srun or mpirun is a rank.
        if "HVDARTS_RENDEZVOUS" in env or not all(map(env.get, _MEETING)):
            return False
        env.update(RANK=str(rank), WORLD_SIZE=str(tasks))
    if env.get("WORLD_SIZE", "") in ("", "1") and not _number("RANK"):
        return False
    _require_torch_variables()
    _adopted.set()
    return True


def _require_torch_variables() -> None:
    env, names = os.environ, ("RANK", "WORLD_SIZE", *_MEETING)
    numbers = ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if missing := [name for name in names if not env.get(name)]:
        fault = f"it lacks {' and '.join(missing)}"
    elif odd := [name for name in numbers if not env.get(name, "0").isdecimal()]:
        fault = f"{odd[0]} is no whole number"
    elif _number("RANK") >= _number("WORLD_SIZE"):
        fault = "RANK counts from 0, and must be below WORLD_SIZE"
    elif not 0 < _number("MASTER_PORT") < 65536:
        fault = "MASTER_PORT must be from 1 to 65535"
    else:
        return
    said = " ".join(f"{name}={env[name]}" for name in names if env.get(name))
    raise UsageError(
        f"The environment makes this one of several ranks ({said}), but {fault}. Correct that; "
        "for a lone process, unset RANK and WORLD_SIZE."
    )


def without_local_rank(argv: list[str]) -> list[str]:
    """torch.distributed.launch and its kin pass LOCAL_RANK as a flag."""
    for i, word in enumerate(argv if "RANK" in os.environ else ()):
        name, equals, value = word.partition("=")
        if name in ("--local-rank", "--local_rank"):
            value = value if equals else "".join(argv[i + 1 : i + 2])
            if not value.isdecimal() or os.environ.setdefault("LOCAL_RANK", value) != value:
                raise UsageError(f"{name} {value} is not this rank's LOCAL_RANK. Leave it out.")
            return argv[:i] + argv[i + (1 if equals else 2) :]
    return argv
