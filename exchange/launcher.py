"""What the environment says about how this process was started. Imports no torch."""

import os

# Each launcher's variables for the number of tasks and this task's rank.
_LAUNCHERS = (
    ("horovodrun", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("mpiexec", "PMI_SIZE", "PMI_RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("torchrun", "LOCAL_WORLD_SIZE", "RANK"),
)


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0


def launched_tasks() -> tuple[str, int]:
    """The launcher that started the most copies of this program, and how many."""
    return max(((name, _number(size)) for name, size, _ in _LAUNCHERS), key=lambda pair: pair[1])


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "HOROVOD_SIZE" not in os.environ


def under_launcher() -> bool:
    return "HOROVOD_SIZE" in os.environ or under_torchrun() or launched_tasks()[1] > 1


def launched_rank() -> int:
    """This task's rank, for errors that come before the ranks have met."""
    if under_torchrun():  # srun or mpirun may have started torchrun itself.
        return _number("RANK")
    return next((_number(rank) for _, size, rank in _LAUNCHERS if size in os.environ), 0)
