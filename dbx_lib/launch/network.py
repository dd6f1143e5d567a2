"""Addresses and ports."""

import socket

import psutil

from dbx_lib import console
from dbx_lib.errors import InputError

LOOPBACK = "127.0.0.1"
INTERFACE_ADVICE = (
    "If the hosts have several network interfaces, or names that do not resolve, choose one with "
    "--network-interface (network_interface= in Python, or DBX_LIB_NETWORK_INTERFACE)."
)


def _interfaces() -> dict[str, list[str]]:
    return {
        name: found
        for name, entries in psutil.net_if_addrs().items()
        if (found := [entry.address for entry in entries if entry.family == socket.AF_INET])
    }


def address_of(interface: str) -> str:
    interfaces = _interfaces()
    if interface not in interfaces:
        raise InputError(
            f"{socket.gethostname()} has no network interface '{interface}' with an IPv4 address. "
            "Set --network-interface (network_interface= in Python, or DBX_LIB_NETWORK_INTERFACE) "
            f"to one of: {', '.join(interfaces)}."
        )
    return interfaces[interface][0]


def resolve(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return None


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def interface_of(host: str) -> str | None:
    """The interface that has this address or name. None for a host's own name for loopback."""
    address = resolve(host)
    if is_loopback(host) or host == "localhost":
        address = LOOPBACK
    elif address is None or is_loopback(address):
        return None
    return next((name for name, found in _interfaces().items() if address in found), None)


def check_name_for_gloo(*, several_hosts: bool) -> None:
    """Horovod's Gloo ignores its interface for the sums, and crashes if the host has no address."""
    host = socket.gethostname()
    try:
        socket.getaddrinfo(host, None)
    except socket.gaierror:
        raise InputError(
            f"The host name {host} does not resolve, and Horovod needs it to, even "
            "with --network-interface. Add it to /etc/hosts, or use the launcher spark-barrier or "
            "local."
        ) from None
    if several_hosts and is_loopback(resolve(host) or ""):
        console.warn(
            f"The host name {host} resolves to loopback, so Horovod's Gloo cannot connect to other "
            "machines. Give the name its real address in /etc/hosts, or let dbx_lib launch."
        )


def enable_keepalive(connection: socket.socket) -> None:
    """Have the kernel close the connection some 20 s after the other machine stops answering."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    timers = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 20_000}
    for name, value in timers.items():
        if hasattr(socket, name):  # macOS lacks some
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def confine_to_loopback(port: int) -> None:
    """Have Linux pass only loopback's traffic to the sockets of this process that listen on `port`.

    It is for a library that binds to every interface. Before Linux 5.7, only root may do this.
    """
    process = psutil.Process()
    list_sockets = getattr(process, "net_connections", None) or process.connections  # before 6.0
    try:
        for found in list_sockets("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
                with socket.fromfd(found.fd, found.family, found.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, psutil.Error) as error:
        console.warn(f"Other machines can reach the port {port} ({error}). Use a firewall.")


def reserve_port(address: str) -> socket.socket:
    """A socket that holds a free port until it is closed. On loopback, peers may already call."""
    if is_loopback(address):
        return socket.create_server((address, 0))
    holder = socket.socket()
    holder.bind(("", 0))
    return holder
