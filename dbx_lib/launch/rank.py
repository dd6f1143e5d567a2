"""What every launcher runs in a fresh process: report to the driver, join the peers, do the job."""

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from types import FrameType
from typing import TYPE_CHECKING

import psutil

from dbx_lib.errors import InputError, RunError
from dbx_lib.launch import devices, membership, network, shipping
from dbx_lib.launch.heartbeat import heartbeat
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

if TYPE_CHECKING:
    from dbx_lib.launch.worker import Worker


_BEAT_SECONDS = 0.2
_CONNECT_SECONDS = 20
_PR_SET_PDEATHSIG = 1


class DriverConnection:
    """A rank's connection to its driver. The rank lives only as long as the connection does."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        try:
            connection = socket.create_connection(rendezvous.address, _CONNECT_SECONDS)
        except OSError as error:
            raise RunError(
                f"{socket.gethostname()} cannot reach the driver at {rendezvous.address[0]} "
                f"({error}). {network.INTERFACE_ADVICE}"
            ) from None
        connection.setblocking(True)
        network.enable_keepalive(connection)
        # The route to the driver is the best guess at the one that peers can use too.
        self.own_address: str = connection.getsockname()[0]
        self._connection = Connection(connection.detach())
        answer_challenge(self._connection, rendezvous.key)
        deliver_challenge(self._connection, rendezvous.key)
        self._sending = threading.RLock()
        self.may_exit = threading.Event()
        heartbeat.report = lambda message: self.send(Report(message))
        self.is_forked = False
        os.register_at_fork(after_in_child=self._close_in_child)

    def _close_in_child(self) -> None:
        """A forked child that kept the connection open would hide this rank's death."""
        self.is_forked = True
        self._connection.close()

    def send(self, message: RankMessage) -> None:
        try:
            with self._sending:
                self._connection.send(message)
        except OSError:
            if not self.may_exit.is_set():
                os._exit(1)

    def receive(self) -> Assignment | Command:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(1)

    def start_beating(self, timeout_seconds: float) -> None:
        self._watched_thread = threading.get_ident()
        heartbeat.announce = lambda: self._send_beat(wants_command=False)
        threading.Thread(target=self._keep_beating, args=(timeout_seconds,), daemon=True).start()

    def _send_beat(self, *, wants_command: bool) -> None:
        with self._sending:  # so that an older state cannot arrive after a newer
            idle = time.monotonic() - heartbeat.last_tick
            frame = _frame_of(self._watched_thread) if idle > 1 else None
            beat = Beat(
                idle_seconds=idle if heartbeat.watched or heartbeat.waiting else 0.0,
                waiting=heartbeat.waiting,
                slow_phase=heartbeat.slow_phase,
                stack="".join(traceback.format_stack(frame, limit=12)) if frame else "",
                wants_command=wants_command,
            )
            self.send(beat)

    def _keep_beating(self, timeout_seconds: float) -> None:
        while True:
            self._send_beat(wants_command=True)
            command = self.receive() if self._connection.poll(timeout_seconds) else "abort"
            if command == "abort":
                os._exit(1)  # nothing gentler ends a thread that waits in a collective
            if command == "exit":
                self.may_exit.set()
                return
            if command == "stop":
                heartbeat.stop.set()
            time.sleep(_BEAT_SECONDS)


def _frame_of(thread: int) -> FrameType | None:
    """Python 3.11 deadlocks if it collects garbage within this call (CPython's gh-106883)."""
    if collects := gc.isenabled():
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()


class _ForwardedText(io.TextIOBase):
    """Stands in for stdout or stderr, so that a rank's lines reach the user on every launcher."""

    encoding = "utf-8"

    def __init__(self, driver: DriverConnection, descriptor: int) -> None:
        self._driver, self._descriptor, self._line = driver, descriptor, ""

    def write(self, text: str) -> int:
        if self._driver.is_forked:
            os.write(self._descriptor, text.encode(errors="replace"))
            return len(text)
        *lines, rest = (self._line + text).split("\n")
        self._line = _last_drawing(rest)
        for line in lines:
            self._driver.send(Output(_last_drawing(line).rstrip("\r")))
        return len(text)

    def finish(self) -> None:
        if self._line:
            self.write("\n")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor


def _last_drawing(line: str) -> str:
    """Progress bars redraw their line; only its last state is worth sending."""
    return re.split(r"\r(?!$)", line)[-1].replace("\b", "")


def serve_in_horovod(rendezvous: Rendezvous) -> None:
    place = membership.horovod_place()
    if place is None or (socket.gethostname(), os.getpid()) == rendezvous.driver:
        raise InputError(
            "The launcher started no Horovod process: the real HorovodRunner exists only on "
            "Databricks Runtime 15.4 ML and earlier. Use the launcher spark-barrier or local."
        )
    serve(rendezvous, place[0], devices.horovod_task_gpus())


def serve(rendezvous: Rendezvous, rank: int, gpus: Sequence[str]) -> None:
    """Return only when the driver says so: a rank that left early would fail its peers too."""
    faulthandler.enable(2, all_threads=False)
    _kill_children_on_exit()
    driver = DriverConnection(rendezvous)
    streams = _ForwardedText(driver, 1), _ForwardedText(driver, 2)
    outcome: Returned | Raised
    beating = False
    try:
        assignment, port = _register(driver, rendezvous, rank, gpus)
        driver.start_beating(assignment.timeout_seconds)
        beating = True
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            gc.disable()  # TensorFlow's import would spend a second on futile collections
            with port:
                membership.enter(_join(assignment, rank, port, rendezvous.key))
            gc.freeze()
            gc.enable()
            function = shipping.unpack(assignment.payload)
            heartbeat.tick()
            outcome = Returned(shipping.pack_result(function()))
    except BaseException as error:
        outcome = Raised.of(error, rank)
    for stream in streams:
        stream.finish()
    driver.send(outcome)
    if not beating:
        driver.receive()
    driver.may_exit.wait()


def _kill_children_on_exit() -> None:
    """However this process ends, end what it started: that would hold its Spark task's slot."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    # The pipe closes when this process is gone, and the shell then kills the process group.
    reading, writing = os.pipe()
    quiet = subprocess.DEVNULL
    script = "read line; kill -9 0"
    subprocess.Popen(["/bin/sh", "-c", script], stdin=reading, stdout=quiet, stderr=quiet)
    # Onto the reading end, not closed: a grandchild would close the number again.
    os.register_at_fork(after_in_child=lambda: os.dup2(reading, writing, inheritable=False))


def _register(
    driver: DriverConnection, rendezvous: Rendezvous, rank: int, gpus: Sequence[str]
) -> tuple[Assignment, socket.socket]:
    """Also the socket that holds the port which the peers have been told of."""
    interface, host = rendezvous.interface, socket.gethostname()
    has_gloo = os.environ.get("HOROVOD_CONTROLLER") == "gloo"
    address = network.address_of(interface) if interface else driver.own_address
    port = network.reserve_port(address)
    hello = Hello(
        rank=rank,
        host=host,
        process_id=os.getpid(),
        started=psutil.Process().create_time(),
        gpu_mask=os.environ.get("CUDA_VISIBLE_DEVICES"),
        endpoint=f"{address}:{port.getsockname()[1]}",
        gpus=tuple(gpus),
        gloo_address=(network.resolve(host) or "") if has_gloo else None,
    )
    driver.send(hello)
    assignment = driver.receive()
    assert isinstance(assignment, Assignment)
    if interface:  # HorovodRunner's MPI has not heard of it, and refuses both variables at once
        os.environ.pop("OMPI_MCA_btl_tcp_if_exclude", None)
        os.environ.update(OMPI_MCA_btl_tcp_if_include=interface)
    if interface := network.interface_of(address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    os.environ.update(assignment.environment)
    sys.path += [p for p in assignment.import_paths if p not in sys.path and os.path.exists(p)]
    return assignment, port


def _join(assignment: Assignment, rank: int, port: socket.socket, key: bytes) -> "Worker":
    own = assignment.peers[rank]
    neighbours = [peer for peer in assignment.peers if peer.host == own.host]
    same_gpus = [peer for peer in neighbours if peer.gpu_mask == own.gpu_mask]
    local_rank = neighbours.index(own)
    devices.configure_process(len(neighbours))
    has_gpu = devices.pin_gpu(
        assigned=own.gpus,
        place=same_gpus.index(own),
        local_rank=local_rank,
        shared=devices.overlap([peer.gpus for peer in same_gpus]),
    )
    with heartbeat.with_peers():
        if assignment.backend == "horovod":
            from dbx_lib.launch.backends import horovod_sum

            return horovod_sum.connect()
        from dbx_lib.launch.backends import loopback_sum, tensorflow_sum
        from dbx_lib.launch.worker import Worker

        if len(assignment.peers) == 1:
            return Worker()
        peers = [peer.endpoint for peer in assignment.peers]
        if assignment.backend == "loopback" and not has_gpu:  # NCCL needs TensorFlow's server
            return loopback_sum.connect(listener=port, peers=peers, rank=rank, key=key)
        port.close()
        return tensorflow_sum.connect(
            peers=peers, rank=rank, local_rank=local_rank, local_size=len(neighbours)
        )


def main() -> None:
    """The program of a rank that we start ourselves. Its arguments, with the key, come on stdin."""
    if sys.platform == "linux":  # so that even a frozen rank ends with its Spark task
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(*pickle.load(sys.stdin.buffer))
