"""Lets the tasks of one `srun` connect to each other without SSH or MPI.

Task 0 runs Horovod's rendezvous server at $HVDARTS_RENDEZVOUS, and every task sets the environment
variables that horovodrun would have set.
"""

import fcntl
import ipaddress
import os
import re
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hvdarts.utils.errors import UsageError


def tasks_per_node(text: str) -> list[int]:
    """Parse Slurm's list of tasks per node: `2(x3),1` becomes [2, 2, 2, 1]."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, times in parts for _ in range(int(times or 1))]


def horovod_rank_variables(env: Mapping[str, str]) -> dict[str, int]:
    """Return Horovod's rank and size variables for this task, computed from Slurm's variables."""
    counts = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])
    node, local = int(env["SLURM_NODEID"]), int(env["SLURM_LOCALID"])
    return {
        "HOROVOD_RANK": int(env["SLURM_PROCID"]),
        "HOROVOD_SIZE": sum(counts),
        "HOROVOD_LOCAL_RANK": local,
        "HOROVOD_LOCAL_SIZE": counts[node],
        "HOROVOD_CROSS_RANK": sum(count > local for count in counts[:node]),
        "HOROVOD_CROSS_SIZE": sum(count > local for count in counts),
    }


def _start_rendezvous_server(port: int) -> None:
    """Start Horovod's rendezvous server on `port`, in a background thread."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    try:
        server = RendezvousHTTPServer(("", port), RendezvousHandler, 0)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {port}: {error.strerror}. Set HVDARTS_PORT to a free one."
        ) from None
    server.socket.listen(socket.SOMAXCONN)  # Hundreds of tasks connect at once.
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _local_address(host: str, port: int, timeout: float) -> str:
    """Connect to `host`:`port`, and return the IP address of this machine's end of the connection.

    The connection is retried for `timeout` seconds, since the server may not have started yet.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection((host, port), timeout=10) as connection:
                return connection.getsockname()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"Task 0 does not answer at {host}:{port} ({error}). Check that the nodes "
                    "can reach that port, or raise --start-timeout."
                ) from None
            time.sleep(0.5)


def _address_of(interface: str) -> str | None:
    """Return the IPv4 address of a network interface, or None if it has none."""
    get_address = 0x8915  # Linux's SIOCGIFADDR.
    with socket.socket() as probe, suppress(OSError):
        request = interface.encode().ljust(40, b"\0")
        return socket.inet_ntoa(fcntl.ioctl(probe, get_address, request)[20:24])
    return None


def _find_interface(address: str, nodes: int) -> str:
    """Return the name of the network interface that has the IP `address`.

    In a multi-node job, a loopback or unknown address gives the default route's interface instead.
    """
    matches = [name for _, name in socket.if_nameindex() if _address_of(name) == address]
    # Many hosts resolve their own name to loopback, where no other node can reach them.
    if nodes > 1 and (not matches or ipaddress.ip_address(address).is_loopback):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        if routes:
            return min(routes, key=lambda route: route[1] != "00000000")[0]
    return matches[0] if matches else "lo"


def _rendezvous_endpoint() -> tuple[str, int] | None:
    """Return the (host, port) at which the ranks meet, as given in $HVDARTS_RENDEZVOUS.

    Returns None if that variable is unset, or if srun did not start this process.
    """
    if not {"HVDARTS_RENDEZVOUS", "SLURM_STEP_TASKS_PER_NODE"} <= set(os.environ):
        return None
    host, _, port = os.environ["HVDARTS_RENDEZVOUS"].rpartition(":")
    if not (host and port.isdigit() and int(port) < 65536):
        raise UsageError("HVDARTS_RENDEZVOUS must be HOST:PORT, with the host of task 0.")
    return host, int(port)


def choose_interface(variable: str, timeout: float) -> None:
    """Under srun, make Gloo and NCCL use the network interface that leads to rank 0.

    `variable` is the name of the environment variable from which Gloo reads its interface. An
    interface that the user has already set is kept.
    """
    endpoint = _rendezvous_endpoint()
    if endpoint:
        nodes = len(tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"]))
        interface = _find_interface(_local_address(*endpoint, timeout), nodes)
        chosen = os.environ.setdefault(variable, interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", chosen)


def prepare_horovod_rendezvous(timeout: float) -> None:
    """Under srun, set up what `hvd.init` needs to find the other ranks, as horovodrun would.

    This does nothing unless $HVDARTS_RENDEZVOUS names the host and port at which the ranks meet.
    """
    env = os.environ
    endpoint = None if "HOROVOD_SIZE" in env else _rendezvous_endpoint()
    if not endpoint:
        return
    host, port = endpoint
    if env["SLURM_PROCID"] == "0":
        _start_rendezvous_server(port)
    choose_interface("HOROVOD_GLOO_IFACE", timeout)
    env.update({name: str(value) for name, value in horovod_rank_variables(env).items()})
    env.update(
        HOROVOD_HOSTNAME=f"node{env['SLURM_NODEID']}",
        HOROVOD_CONTROLLER="gloo",
        HOROVOD_CPU_OPERATIONS="gloo",
        HOROVOD_GLOO_RENDEZVOUS_ADDR=host,
        HOROVOD_GLOO_RENDEZVOUS_PORT=str(port),
    )
