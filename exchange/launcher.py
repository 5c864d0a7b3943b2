"""Detects which launcher (horovodrun, torchrun, srun or mpirun) started this process.

It does not import torch.
"""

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
_MASTER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")

# Set once this process has joined other ranks through RANK and WORLD_SIZE. The variables alone do
# not show that: a job system sets them for every command, even one that runs as a single process.
_uses_torch_variables = threading.Event()


def _env_int(name: str) -> int:
    """Return an environment variable as an integer, or 0 if it is unset or not a number."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _is_in_slurm_shell() -> bool:
    """Return whether this process was started by hand, in a shell from `srun --pty`.

    After `srun -n 4 --pty bash`, Slurm's variables count four tasks, but only task 0 has a
    terminal. The shells of the other tasks have exited.
    """
    if "SLURM_PTY_PORT" not in os.environ or _env_int("SLURM_PROCID"):
        return False
    task = _env_int("SLURM_TASK_PID")
    # The tasks of a further srun inherit SLURM_PTY_PORT, but only a task with a terminal leads a
    # session. An interactive shell, unlike a script, gives each command its own process group.
    try:
        return not task or (os.getsid(task) == task and os.getpgrp() != task)
    except OSError:
        return False


def _possible_launchers() -> list[tuple[str, str, str]]:
    """Return the entries of `_LAUNCHERS` whose variables can describe this process."""
    ignored = "srun" if _is_in_slurm_shell() else None
    return [launcher for launcher in _LAUNCHERS if launcher[0] != ignored]


def launched_tasks() -> tuple[str, int]:
    """Return the name of the launcher that started this program, and its number of processes.

    If the variables of several launchers are set, the launcher with the most processes is chosen.
    """
    counts = ((name, _env_int(size)) for name, size, _ in _possible_launchers())
    return max(counts, key=lambda pair: pair[1])


def single_process_advice() -> str:
    """Return advice for a process that runs alone, but has inherited a launcher's variables."""
    variables = [size for _, size, _ in _possible_launchers() if _env_int(size) > 1]
    if not variables:
        return ""
    return f" If this process is meant to run alone, first run: unset {' '.join(variables)}"


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "HOROVOD_SIZE" not in os.environ


def is_under_launcher() -> bool:
    """Return whether this process is a rank started by horovodrun, torchrun or the like."""
    has_launcher = "HOROVOD_SIZE" in os.environ or is_under_torchrun() or launched_tasks()[1] > 1
    return has_launcher or _uses_torch_variables.is_set()


def launched_rank() -> int:
    """Return this process's rank from the environment, for use before the ranks have connected.

    Returns 0 unless a known launcher, such as torchrun or srun, started the process.
    """
    if is_under_torchrun():  # srun or mpirun may have started torchrun itself.
        return _env_int("RANK")
    # The result decides who prints an early error. Ranks that a job system starts with only RANK
    # and WORLD_SIZE have separate logs, so each of them counts as rank 0 and prints it.
    ranks = (_env_int(rank) for _, size, rank in _possible_launchers() if size in os.environ)
    return next(ranks, 0)


def adopt_torch_variables() -> bool:
    """Return whether the ranks should connect through torch.distributed rather than Horovod.

    The answer depends on environment variables. If it is True under srun or mpirun, this also sets
    RANK and WORLD_SIZE, which torch.distributed needs.
    """
    env = os.environ
    if is_under_torchrun() or "HOROVOD_SIZE" in env:
        return is_under_torchrun()
    launchers = [launcher for launcher in _possible_launchers() if launcher[0] != "torchrun"]
    tasks, rank = max((_env_int(size), _env_int(rank)) for _, size, rank in launchers)
    if tasks > 1 and _env_int("WORLD_SIZE") <= tasks:  # Each task of srun or mpirun is a rank.
        if "HVDARTS_RENDEZVOUS" in env or not all(map(env.get, _MASTER_VARIABLES)):
            return False
        env.update(RANK=str(rank), WORLD_SIZE=str(tasks))
    if env.get("WORLD_SIZE", "") in ("", "1") and not _env_int("RANK"):
        return False
    _require_torch_variables()
    _uses_torch_variables.set()
    return True


def _require_torch_variables() -> None:
    """Raise a UsageError if RANK, WORLD_SIZE or a related variable is missing or invalid."""
    env, names = os.environ, ("RANK", "WORLD_SIZE", *_MASTER_VARIABLES)
    numeric_names = ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    missing = [name for name in names if not env.get(name)]
    malformed = [name for name in numeric_names if not env.get(name, "0").isdecimal()]
    if missing:
        problem = f"it lacks {' and '.join(missing)}"
    elif malformed:
        problem = f"{malformed[0]} is not a whole number"
    elif _env_int("RANK") >= _env_int("WORLD_SIZE"):
        problem = "RANK counts from 0, and must be below WORLD_SIZE"
    elif not 0 < _env_int("MASTER_PORT") < 65536:
        problem = "MASTER_PORT must be from 1 to 65535"
    else:
        return
    settings = " ".join(f"{name}={env[name]}" for name in names if env.get(name))
    raise UsageError(
        f"The environment says that this process is one of several ranks ({settings}), but "
        f"{problem}. Correct the variables, or unset RANK and WORLD_SIZE to run a single process."
    )


def strip_local_rank_flag(argv: list[str]) -> list[str]:
    """Return `argv` without a --local-rank flag, and store the flag's value in LOCAL_RANK.

    torch.distributed.launch and similar launchers pass the local rank as a flag.
    """
    for i, argument in enumerate(argv if "RANK" in os.environ else ()):
        name, equals, value = argument.partition("=")
        if name in ("--local-rank", "--local_rank"):
            value = value if equals else "".join(argv[i + 1 : i + 2])
            if not value.isdecimal() or os.environ.setdefault("LOCAL_RANK", value) != value:
                raise UsageError(f"{name} {value} is not this rank's LOCAL_RANK. Leave it out.")
            return argv[:i] + argv[i + (1 if equals else 2) :]
    return argv
