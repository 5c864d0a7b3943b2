"""Measures how slow a network link must be for each way of syncing ranks to beat fp16 all-reduce.

Two ranks train the ImageNet model on tiny inputs. With root rights, each rank runs in its own
network namespace, and `tc` limits the bandwidth between them. Without root rights, the ranks use
loopback, and the transfer time is computed from the bytes sent.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from hvdarts.benchmarks.launching import ONE_THREAD, horovodrun, python
from hvdarts.utils.errors import UsageError

MEGABITS = (10_000, 1000, 200)
METHODS: dict[str, dict[str, Any]] = {
    "fp16": {"fp16_allreduce": True},
    "dense": {},
    "topk 1%": {"codec": "topk"},
    "qsgd 4 bits": {"codec": "qsgd", "quant_bits": 4},
    "powersgd": {"codec": "powersgd"},
    "change": {"codec": "change"},
    "local 8": {"exchange": "local", "local_steps": 8},
    "overlap 8": {"exchange": "overlap", "local_steps": 8},
    "pull": {"exchange": "pull"},
}


def _print_step_times(limits: list[int], interface: str) -> None:
    """Time a training step with each way to synchronise ranks, and print the results as JSON.

    `limits` lists the bandwidths to test, in Mbit/s. Both ranks of a two-rank job must call this.
    """
    from hvdarts.benchmarks.ours import make_step, make_task
    from hvdarts.exchange.joining import join_world

    world, measured = join_world(), {}
    for name, flags in METHODS.items():
        # At 32 px, BatchNorm sees two values a channel, and the gradient overflows fp16.
        task = make_task(
            "DARTS_V2", 2, world, image_size=64, cuda=False, measure_exchange=True, **flags
        )
        step, seconds = make_step(task, 2), []
        rounds, steps = (2, 8) if "local_steps" in flags else (5, 1)
        for megabits in limits:
            if interface:  # It is "" on loopback, where no limit is set.
                limit = f"root tbf rate {megabits}mbit burst {max(megabits // 2, 256)}kb limit 32mb"
                _run_command_line(f"tc qdisc replace dev {interface} {limit}")
            times = []
            for _ in range(1 + rounds):
                started = time.perf_counter()
                for _ in range(steps):
                    step()
                times.append((time.perf_counter() - started) / steps)
            seconds.append(float(np.median(times[1:])))
        step(last=True)
        rows = world.broadcast(task.optimizer.take_measurements())
        whole_rounds = [row for row in rows if steps < row["step"] < rows[-1]["step"]]
        measured[name] = seconds, np.mean([row["bytes_sent"] for row in whole_rounds])
    if world.is_main:
        print("RESULT", json.dumps(measured))


def _run_command_line(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@contextmanager
def _network_namespaces() -> Iterator[list[str]]:
    """Create two linked Linux network namespaces, yield their names, and delete them on exit.

    Yield an empty list if they cannot be created, for example without root rights.
    """
    names, created = [f"hvdarts{os.getpid()}-{host}" for host in range(2)], []
    with suppress(OSError, subprocess.CalledProcessError):
        for name in names:
            _run_command_line(f"ip netns add {name}")
        _run_command_line(
            f"ip link add name wire netns {names[0]} type veth peer name wire netns {names[1]}"
        )
        for host, name in enumerate(names):
            _run_command_line(f"ip -n {name} address add 10.77.0.{host + 1}/24 dev wire")
            _run_command_line(f"ip -n {name} link set wire up")
            _run_command_line(f"ip -n {name} link set lo up")
            _run_command_line(
                f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 256kb limit 32mb"
            )
        created = names
    try:
        yield created
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                _run_command_line(f"ip netns del {name}")


def _run_in_namespaces(hosts: list[str]) -> str:
    """Run link.py as one rank in each network namespace in `hosts`; return rank 0's output."""
    # The ranks find each other through the environment variables that Slurm gives its tasks.
    job = {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    job["HVDARTS_RENDEZVOUS"] = "10.77.0.1:29400"
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *python(__file__, "wire")],
            env=ONE_THREAD | job | {"SLURM_NODEID": str(i), "SLURM_PROCID": str(i)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, host in enumerate(hosts)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise UsageError("The ranks failed across the namespaces; their message is above.")
    return outputs[0]


def _break_even_bandwidth(method_times: list[float], baseline_times: list[float]) -> float | str:
    """Return the bandwidth in Mbit/s below which a gradient-sync method beats the baseline.

    Both lists hold the seconds per training step at each tested bandwidth. If the answer lies
    outside the tested range, return a phrase such as "10,000 or more".
    """
    gaps = np.subtract(method_times, baseline_times)
    if gaps[-1] >= 0:
        return f"not down to {MEGABITS[-1]}"
    if gaps.max() < 0:
        return f"{MEGABITS[0]:,} or more"
    i = int(np.flatnonzero(gaps >= 0)[-1])
    # Interpolate the crossing point linearly in 1 / bandwidth.
    return float(1 / np.interp(0, gaps[[i + 1, i]], [1 / MEGABITS[i + 1], 1 / MEGABITS[i]]))


def measure_link() -> dict[str, dict[str, Any]]:
    """Compare the ways to synchronise ranks over a slow network link, and return a table.

    Each method's row has its bytes sent, its step times, and the bandwidth below which it beats an
    fp16 all-reduce.
    """
    with _network_namespaces() as hosts:
        output = _run_in_namespaces(hosts) if hosts else horovodrun(2, __file__, "")
    measured = json.loads(output.rpartition("RESULT")[2])
    times = {
        name: seconds if hosts else [seconds[0] + 8 * sent / (1e6 * limit) for limit in MEGABITS]
        for name, (seconds, sent) in measured.items()
    }
    how = "measured" if hosts else "computed from bytes"
    return {
        name: {
            "MB sent a step": measured[name][1] / 1e6,
            **{
                f"ms at {n:,} Mbit/s": 1000 * s for n, s in zip(MEGABITS, method_times, strict=True)
            },
            f"beats fp16 below, Mbit/s ({how})": (
                None if name == "fp16" else _break_even_bandwidth(method_times, times["fp16"])
            ),
        }
        for name, method_times in times.items()
    }


if __name__ == "__main__":
    network_interface = "".join(sys.argv[1:])
    _print_step_times(list(MEGABITS if network_interface else MEGABITS[:1]), network_interface)
