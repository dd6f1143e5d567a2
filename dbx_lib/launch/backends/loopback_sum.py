"""Sums between the ranks of one machine, over loopback connections that only they can make.

TensorFlow's collectives need its gRPC server, which runs any graph that it is sent, and which
listens on every interface whatever address it is given. Here nothing listens once the ranks have
met. Each element is added up in the order of the ranks, so all of them get the same bits.
"""

import contextlib
import functools
import hmac
import socket
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from dbx_lib.compat.tensorflow import peer_failure
from dbx_lib.launch.worker import Worker, sum_key

_HEADER = struct.Struct("<qq")  # a sum's key, and how many bytes follow
_GREETING_SECONDS = 20
# Up to this size a message costs more than its bytes do, so each rank adds up everything itself.
_SMALL_BYTES = 2**16


def connect(*, listener: socket.socket, peers: Sequence[str], rank: int, key: bytes) -> Worker:
    """`peers` are every rank's `address:port`, and `listener` listens on this rank's."""
    mesh = Mesh(rank, meet(listener, peers, rank, key))

    def add_up(tensor: tf.Tensor, name: str) -> tf.Tensor:
        exchange = functools.partial(mesh.add_up, sum_key(tensor, name))

        @tf.custom_gradient  # or a gradient would end here without a word
        def summed(own: tf.Tensor) -> tuple[tf.Tensor, object]:
            total = tf.numpy_function(exchange, [own], own.dtype)
            total.set_shape(own.shape)
            return total, lambda gradient: add_up(tf.convert_to_tensor(gradient), f"{name} back")

        return summed(tensor)

    size = len(peers)
    return Worker(rank=rank, size=size, local_rank=rank, local_size=size, add_up=add_up)


def meet(
    listener: socket.socket, peers: Sequence[str], rank: int, key: bytes
) -> dict[int, socket.socket]:
    """A connection to each other rank. A rank calls those below it, and shows the launch's key."""

    def greeting(caller: int, called: int) -> bytes:
        return hmac.digest(key, f"{caller} to {called}".encode(), "sha256")

    links = {}
    for peer, endpoint in enumerate(peers[:rank]):
        host, _, port = endpoint.rpartition(":")
        try:
            links[peer] = socket.create_connection((host, int(port)))
            links[peer].sendall(greeting(rank, peer))
        except OSError:
            raise peer_failure(peer) from None
    awaited = {greeting(peer, rank): peer for peer in range(rank + 1, len(peers))}
    while awaited:
        link, caller = listener.accept()[0], None
        link.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):
            caller = awaited.pop(_read(link, len(greeting(0, 0))).tobytes(), None)
        if caller is None:
            link.close()
        else:
            links[caller] = link
    for link in links.values():
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


class Mesh:
    """Messages are matched by key, since a graph may run two sums in either order, or at once."""

    def __init__(self, rank: int, links: Mapping[int, socket.socket]) -> None:
        self._rank, self._links = rank, links
        self._sending = {peer: threading.Lock() for peer in links}
        self._inbox: dict[tuple[int, int], deque[np.ndarray]] = defaultdict(deque)
        self._gone: set[int] = set()
        self._news = threading.Condition()
        for peer in links:  # always reading, so that two ranks that send at once never block
            threading.Thread(target=self._listen, args=(peer,), name="sums", daemon=True).start()

    def add_up(self, key: int, own: np.ndarray) -> np.ndarray:
        """`own` is flat. Of a large one, each rank adds up a share and sends that round."""
        size, total = len(self._links) + 1, np.empty_like(own)
        if size == 2 or own.nbytes <= _SMALL_BYTES:  # for two, shares would save no traffic
            self._add(key, [own] * size, total)
            return total
        shares = np.array_split(total, size)
        self._add(key, np.array_split(own, size), shares[self._rank])
        for peer in self._links:
            self._send(peer, key, shares[self._rank])
        for peer in self._links:
            shares[peer][:] = self._receive(peer, key).view(own.dtype)
        return total

    def _add(self, key: int, parts: Sequence[np.ndarray], total: np.ndarray) -> None:
        """Send each rank its one of `parts`, and add up what they all have for this rank."""
        for peer in self._links:
            self._send(peer, key, parts[peer])
        first, second, *rest = (
            part if peer == self._rank else self._receive(peer, key).view(total.dtype)
            for peer, part in enumerate(parts)
        )
        with np.errstate(all="ignore"):  # a loss scale overflows on purpose
            np.add(first, second, out=total)
            for term in rest:
                total += term

    def _send(self, peer: int, key: int, values: np.ndarray) -> None:
        header, content = _HEADER.pack(key, values.nbytes), values.view(np.uint8).data
        try:
            with self._sending[peer]:
                if values.nbytes <= _SMALL_BYTES:
                    self._links[peer].sendall(header + content)
                else:
                    self._links[peer].sendall(header)
                    self._links[peer].sendall(content)
        except OSError:
            raise peer_failure(peer) from None

    def _receive(self, peer: int, key: int) -> np.ndarray:
        with self._news:
            self._news.wait_for(lambda: (peer, key) in self._inbox or peer in self._gone)
            if (waiting := self._inbox.get((peer, key))) is None:
                raise peer_failure(peer)
            if len(waiting) == 1:
                del self._inbox[peer, key]
            return waiting.popleft()

    def _listen(self, peer: int) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    key, length = _HEADER.unpack(_read(self._links[peer], _HEADER.size).data)
                    content = _read(self._links[peer], length)
                    with self._news:
                        self._inbox[peer, key].append(content)
                        self._news.notify_all()
        finally:
            with self._news:
                self._gone.add(peer)
                self._news.notify_all()


def _read(link: socket.socket, length: int) -> np.ndarray:
    content = np.empty(length, np.uint8)
    rest = content.data
    while rest:
        if not (count := link.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("The peer has closed the connection.")
        rest = rest[count:]
    return content
