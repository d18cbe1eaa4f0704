"""The network between the nodes: the interface that gloo takes, and a watch for a node that falls silent."""

import errno
import os
import socket
import sys
import threading
from contextlib import suppress
from ipaddress import ip_address
from selectors import EVENT_READ, DefaultSelector

import psutil
from torch._C._distributed_c10d import Store

from lockstep.launch.dist_env import DistEnv

# A connection ends after 10 seconds of silence and four unanswered probes, 5 seconds apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_SILENT_SECONDS = 30
_SECONDS_TO_CONNECT = 5
_ENDED = (0, errno.ECONNRESET, errno.EPIPE)  # the process is gone and its node is there, which gloo notices by itself


def gather(store: Store, own: DistEnv, subject: str, value: str) -> list[str]:
    """Each rank's value, before there is a process group."""
    store.set(f"{subject}/{own.rank}", value)
    return [each.decode() for each in store.multi_get([f"{subject}/{rank}" for rank in range(own.size)])]


def connect_nodes(store: Store, own: DistEnv, first_node: str) -> None:
    """gloo listens where the host's name points. Debian and Ubuntu point it at loopback, which no other node reaches.

    The first node may thus know itself only by loopback, and so learns its address from the others.
    """
    from_here = _resolved(first_node)
    outside = [found for found in (from_here, *gather(store, own, "first", from_here)) if not _is_local(found)]
    if not outside:
        stay_on_loopback()
        return
    address = _own_address_towards(outside[0])
    if _is_local(_resolved(socket.gethostname())):
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    _watch_nodes(store, own, address)


def stay_on_loopback() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name[:2] == "lo"))


def _resolved(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return "127.0.0.1"  # as gloo takes it


def _is_local(address: str) -> bool:
    return ip_address(address).is_loopback or address.startswith("fe80:")  # the second needs an interface's name


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET


def _own_address_towards(address: str) -> str:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # which looks up the route, and sends nothing
        return probe.getsockname()[0]


def _watch_nodes(store: Store, own: DistEnv, address: str) -> None:
    """A node that loses power or its link closes no connection, so a collective would wait for half an hour.

    Each rank keeps an idle connection to every other node. The kernels probe it, so a rank that is busy still answers.
    """
    listener = socket.create_server((address, 0), family=_family(address), backlog=own.size)  # never accepts or reads
    places = gather(store, own, "node", f"{address} {listener.getsockname()[1]} {socket.gethostname()}")
    nodes = {host: (int(port), name) for host, port, name in (place.split(" ", 2) for place in places)}
    del nodes[address]
    connections = DefaultSelector()
    for host, (port, name) in nodes.items():
        with suppress(OSError):  # gloo may use another network. launcher.timeout still covers such a node
            connection = socket.create_connection((host, port), _SECONDS_TO_CONNECT)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in _KEEPALIVE.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
            connections.register(connection, EVENT_READ, (connection, name))
    threading.Thread(target=_end_if_one_is_lost, args=(connections, listener), daemon=True).start()


def _end_if_one_is_lost(connections: DefaultSelector, listener: socket.socket) -> None:
    with listener, connections:
        while connections.get_map():
            for key, _ in connections.select():
                connection, name = key.data
                if connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) not in _ENDED:
                    advice = "Start all nodes again with the same output_dir to resume."
                    print(f"Node {name} has not answered for {_SILENT_SECONDS} seconds. {advice}", file=sys.stderr)
                    os._exit(1)
                connections.unregister(connection)
                connection.close()
