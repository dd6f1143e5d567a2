"""Addresses and ports."""

import socket

import psutil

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


def interface_of(address: str) -> str | None:
    address = LOOPBACK if address.startswith("127.") else address
    return next((name for name, found in _interfaces().items() if address in found), None)


def check_name_for_gloo() -> None:
    """Horovod's Gloo ignores its interface for the sums, and crashes if the host has no address."""
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        raise InputError(
            f"The host name {socket.gethostname()} does not resolve, and Horovod needs it to, even "
            "with --network-interface. Add it to /etc/hosts, or use the launcher spark-barrier or "
            "local."
        ) from None


def enable_keepalive(connection: socket.socket) -> None:
    """Have the kernel close the connection some 20 s after the other machine stops answering."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    timers = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 20_000}
    for name, value in timers.items():
        if hasattr(socket, name):  # macOS lacks some
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def reserve_port() -> socket.socket:
    """A socket that holds a free port until it is closed."""
    holder = socket.socket()
    holder.bind(("", 0))
    return holder
