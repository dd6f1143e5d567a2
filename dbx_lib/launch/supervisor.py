"""Runs a function on every rank, and ends the whole group as soon as one of them fails."""

import contextlib
import io
import os
import pickle
import queue
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import psutil

from dbx_lib import console, storage
from dbx_lib.compat.pyspark import is_cancelled_group, is_missing_module
from dbx_lib.errors import ClusterShrankError, InputError, RunError, WorkerLostError
from dbx_lib.launch import health, network
from dbx_lib.launch.backends import choose_backend
from dbx_lib.launch.heartbeat import Listener, ignore
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import (
    Assignment,
    Beat,
    Command,
    Hello,
    Output,
    Raised,
    RankMessage,
    Rendezvous,
    Report,
    Returned,
)
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.redaction import is_secret_name, redact

_FORWARDED_VARIABLES = (
    *("DBX_LIB_", "TF_", "KERAS_", "HOROVOD_", "NCCL_", "OMP_", "MLFLOW_DISABLE_"),
    "OMPI_MCA_btl",
    *storage.SETTING_VARIABLES,
)
# These say which group a process belongs to, and only the rank's own launcher knows that.
_OF_THE_GROUP = re.compile(
    r"TF_CONFIG|HOROVOD_((LOCAL_|CROSS_)?(RANK|SIZE)|HOSTNAME|CONTROLLER|GLOO_RENDEZVOUS_.*)"
)
_LOG_TAIL_CHARACTERS = 4000
_LOG_NOISE = re.compile(r"Extension modules:|TF-TRT|oneDNN custom operations|Unable to register cu")


class RankServer:
    """The driver's end of the ranks' connections. It hears only those with this launch's key."""

    def __init__(self, address: str, interface: str | None) -> None:
        try:
            # Behind a forwarded address, the name that executors dial is not one of ours.
            own = network.interface_of(address) is not None
            self._listener = socket.create_server((address if own else "", 0))
        except OSError as error:
            raise InputError(
                f"The driver cannot listen on {address} ({error}). {network.INTERFACE_ADVICE}"
            ) from None
        self.rendezvous = Rendezvous(
            address=(address, self._listener.getsockname()[1]),
            key=secrets.token_bytes(32),
            interface=interface,
            driver=(socket.gethostname(), os.getpid()),
        )
        # (rank, time, message); the message is None once the rank's connection has closed.
        self.inbox: queue.SimpleQueue[tuple[int, float, RankMessage | None]] = queue.SimpleQueue()
        self.command: Command = "go"
        self._assignment: Assignment | None = None
        self._decided = threading.Event()
        self._sockets: list[socket.socket] = []
        threading.Thread(target=self._accept, name="rank_server", daemon=True).start()

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._decided.set()

    def close(self) -> None:
        """Close every connection, which ends each rank that has not been told to exit."""
        self.command = "abort"
        self._decided.set()
        for peer in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            peer.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                network.enable_keepalive(peer)
                self._sockets.append(peer)
                connection = Connection(os.dup(peer.fileno()))
                threading.Thread(target=self._listen, args=(connection,), daemon=True).start()

    def _listen(self, connection: Connection) -> None:
        rank = None
        with connection, contextlib.suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.rendezvous.key)
            answer_challenge(connection, self.rendezvous.key)
            while True:
                message = connection.recv()
                if isinstance(message, Hello | Raised):
                    rank = message.rank
                assert rank is not None
                self.inbox.put((rank, time.monotonic(), message))
                if isinstance(message, Beat) and message.wants_command:
                    connection.send(self.command)
                elif isinstance(message, Hello):
                    self._decided.wait()
                    if self.command == "abort":
                        break
                    connection.send(self._assignment)
        if rank is not None:
            self.inbox.put((rank, time.monotonic(), None))


def supervise(
    launcher: Launcher,
    payload: bytes,
    workers: int,
    options: LaunchOptions,
    *,
    on_report: Listener = ignore,
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Any]:
    """Each rank's result. Once `should_stop` says so, each rank's `heartbeat.stop` is set."""
    interface = options.interface
    address = network.address_of(interface) if interface else launcher.driver_address()
    group = _Group(launcher, RankServer(address, interface), workers, on_report)
    try:
        results = group.watch(payload, options.stall_seconds, should_stop)
    except BaseException as error:
        group.end(gently=False)
        if isinstance(error, WorkerLostError) and group.was_cancelled():
            raise RunError("Spark has cancelled the job group, and the workers with it.") from None
        if isinstance(error, WorkerLostError) and (log := group.log_tail()):
            raise type(error)(f"{error}\n{log}", error.rank) from None
        raise
    group.end(gently=True)
    return [pickle.loads(result) for result in results]


class _Group:
    def __init__(
        self, launcher: Launcher, server: RankServer, workers: int, on_report: Listener
    ) -> None:
        self._launcher, self._server, self._workers = launcher, server, workers
        self._on_report = on_report
        self._hellos: dict[int, Hello] = {}
        self._states: dict[int, health.RankState] = {}
        self._log = io.StringIO()
        self._launch_error: Exception | None = None
        launcher.prepare()
        # In the background, because a launcher that has lost a rank may never return.
        self._thread = threading.Thread(target=self._launch, name="launcher", daemon=True)
        self._thread.start()

    def _launch(self) -> None:
        try:
            self._launcher.run(self._server.rendezvous, self._workers, self._log)
        except Exception as error:
            self._launch_error = error

    def watch(
        self, payload: bytes, stall_seconds: float, should_stop: Callable[[], bool]
    ) -> list[bytes]:
        timeout = max(stall_seconds, health.START_SECONDS)
        began, assigned = time.monotonic(), False
        while True:
            launcher_ended = not self._thread.is_alive() or self._launcher.has_lost_a_rank()
            self._read_inbox()
            if should_stop():
                self._server.command = "stop"
            now, states = time.monotonic(), self._states
            if not assigned and len(self._hellos) == self._workers:
                self._server.assign(self._assignment(payload, timeout))
                assigned = True
                for state in states.values():
                    state.heard_at = now
            ranks = [states.get(n) or self._absent(now) for n in range(self._workers)]
            if all(rank.result is not None for rank in ranks):
                return [rank.result or b"" for rank in ranks]
            if error := health.diagnose(ranks, now=now, stall_seconds=stall_seconds):
                raise error
            if not assigned and (launcher_ended or now - began > timeout):
                raise self._failure_to_start(timed_out=not launcher_ended)
            if not assigned:
                self._check_slots()

    def _check_slots(self) -> None:
        """Spark goes on counting a silent machine for a minute or two, and then waits for it."""
        launcher, slots = self._launcher, None
        with contextlib.suppress(Exception):  # a dead JVM is reported by the launcher's own end
            slots = None if launcher.grows_on_demand() else launcher.slots()
        if slots is not None and slots < self._workers:
            raise ClusterShrankError(
                f"Spark has lost a machine, and has {slots} task slot(s) left for "
                f"{self._workers} workers."
            )

    @staticmethod
    def _absent(now: float) -> health.RankState:
        return health.RankState(host="an unknown host", heard_at=now)

    def _read_inbox(self) -> None:
        deadline = time.monotonic() + 0.1
        with contextlib.suppress(queue.Empty):
            # A backlog is read to its end, or the time spent here would look like silence.
            while True:
                wait = max(0.0, deadline - time.monotonic())
                rank, heard_at, message = self._server.inbox.get(timeout=wait)
                state = self._states.setdefault(rank, self._absent(heard_at))
                state.heard_at = heard_at
                match message:
                    case None:
                        state.disconnected = True
                    case Hello():
                        self._hellos[rank], state.host = message, message.host
                    case Beat():
                        state.beat = message
                    case Output():
                        console.say(f"[rank {rank}] {message.line}")
                    case Report():
                        self._on_report(message.message)
                    case Returned():
                        state.result, state.ended_at = message.content, heard_at
                    case Raised():
                        state.raised, state.ended_at = message, heard_at
                if heard_at > deadline:
                    return

    def _assignment(self, payload: bytes, timeout: float) -> Assignment:
        forwarded = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_FORWARDED_VARIABLES)
            and not (is_secret_name(name) or _OF_THE_GROUP.fullmatch(name))
        }
        peers = [self._hellos[rank] for rank in range(self._workers)]
        # Gloo's own limit of 30 s would fail a rank that is merely slow to start.
        return Assignment(
            payload=payload,
            backend=choose_backend(
                self._launcher.backend, peers, self._server.rendezvous.interface
            ),
            peers=peers,
            environment={"HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(2 * timeout))} | forwarded,
            import_paths=[os.path.abspath(path) for path in sys.path],
            timeout_seconds=timeout,
        )

    def _failure_to_start(self, *, timed_out: bool) -> Exception:
        if isinstance(self._launch_error, InputError):
            return self._launch_error
        summary = f"{len(self._hellos)} of {self._workers} ranks reported to the driver"
        cause = "the rest did not in time" if timed_out else "then the launcher gave up"
        detail = redact(str(self._launch_error or ""))[:_LOG_TAIL_CHARACTERS]
        if is_missing_module(detail + self._log.getvalue(), "dbx_lib"):
            return RunError("The executors lack dbx-lib. Install it on the whole cluster.")
        return WorkerLostError(
            f"{summary}, and {cause}. {network.INTERFACE_ADVICE}\n{detail}".rstrip()
        )

    def was_cancelled(self) -> bool:
        return is_cancelled_group(str(self._launch_error))

    def log_tail(self) -> str:
        lines = [line for line in self._log.getvalue().splitlines() if not _LOG_NOISE.search(line)]
        return redact("\n".join(lines))[-_LOG_TAIL_CHARACTERS:].strip()

    def end(self, *, gently: bool) -> None:
        if gently:
            self._server.command = "exit"
            self._thread.join(30)
        self._server.close()
        self._thread.join(0.5)
        for hello in self._hellos.values():
            _kill_if_here(hello)
        self._thread.join(0.5)
        if self._thread.is_alive():
            self._launcher.cancel()
            self._thread.join(15)


def _kill_if_here(hello: Hello) -> None:
    """A frozen rank cannot end itself. Elsewhere, it ends with its task."""
    with contextlib.suppress(psutil.Error):
        if hello.host == socket.gethostname():
            process = psutil.Process(hello.process_id)
            if process.create_time() == hello.started:
                for victim in (*process.children(recursive=True), process):
                    victim.kill()
