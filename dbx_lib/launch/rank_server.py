"""The driver's end of the ranks' lifelines. Only those who hold this launch's key are heard."""

import contextlib
import os
import queue
import secrets
import socket
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from dbx_lib.errors import InputError
from dbx_lib.launch import network
from dbx_lib.launch.messages import Assignment, Beat, Hello, Order, Raised, Ticket


class RankServer:
    def __init__(self, address: str, interface: str | None) -> None:
        try:
            # Behind a forwarded address, the name that executors dial is not one of ours.
            own = network.interface_of(socket.gethostbyname(address)) is not None
            self._listener = socket.create_server((address if own else "", 0))
        except OSError as error:
            raise InputError(
                f"The driver cannot listen on {address} ({error}). {network.INTERFACE_ADVICE}"
            ) from None
        self.ticket = Ticket(
            address=(address, self._listener.getsockname()[1]),
            key=secrets.token_bytes(32),
            interface=interface,
            driver=(socket.gethostname(), os.getpid()),
        )
        # (rank, time, message); the message is None once the rank's connection has closed.
        self.inbox: queue.SimpleQueue[tuple[int, float, Any]] = queue.SimpleQueue()
        self.order: Order = "go"
        self._assignment: Assignment | None = None
        self._decided = threading.Event()
        self._sockets: list[socket.socket] = []
        threading.Thread(target=self._accept, name="rank_server", daemon=True).start()

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._decided.set()

    def hang_up(self) -> None:
        """Close every line, which ends each rank that has not been told to exit."""
        self.order = "abort"
        self._decided.set()
        for line in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            line.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                network.keep_watch(line)
                self._sockets.append(line)
                connection = Connection(os.dup(line.fileno()))
                threading.Thread(target=self._listen, args=(connection,), daemon=True).start()

    def _listen(self, connection: Connection) -> None:
        rank = None
        with connection, contextlib.suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.ticket.key)
            answer_challenge(connection, self.ticket.key)
            while True:
                message = connection.recv()
                if isinstance(message, Hello | Raised):
                    rank = message.rank
                assert rank is not None
                self.inbox.put((rank, time.monotonic(), message))
                if isinstance(message, Beat) and message.wants_order:
                    connection.send(self.order)
                elif isinstance(message, Hello):
                    self._decided.wait()
                    if self.order == "abort":
                        break
                    connection.send(self._assignment)
        if rank is not None:
            self.inbox.put((rank, time.monotonic(), None))
