"""What every launcher runs in a fresh process: report to the driver, join the peers, do the job."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import psutil

from dbx_lib.errors import InputError
from dbx_lib.launch import devices, membership, network, shipping
from dbx_lib.launch.driver_connection import DriverConnection, ForwardedText
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.messages import Assignment, Hello, Raised, Rendezvous, Returned

if TYPE_CHECKING:
    from dbx_lib.launch.worker import Worker

_PR_SET_PDEATHSIG = 1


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
    streams = ForwardedText(driver, 1), ForwardedText(driver, 2)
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
    assignment: Assignment = driver.receive()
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
