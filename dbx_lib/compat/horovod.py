"""Horovod's private parts, as they are in its last release, 0.28.1."""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from socketserver import TCPServer
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TextIO

if TYPE_CHECKING:
    from pyspark import SparkContext

_Mapper = Callable[[int, Iterator[int]], Iterator[object]]  # runs a Spark task, by its index

_launch = threading.local()


class Job(Protocol):
    cancelled: threading.Event

    def enter(self) -> None: ...
    def cancel(self) -> None: ...


def has_gloo() -> bool:
    """The public `hvd.gloo_built` would load TensorFlow into the driver.

    Ask in the caller's thread. Horovod forks to find out, and remembers the answer by these very
    arguments. A fork in another thread closes the caller's link to Spark, with its job group.
    """
    from horovod.common.util import gloo_built

    return bool(gloo_built(verbose=False))


def has_mpi() -> bool:
    from horovod.common.util import mpi_built

    return bool(mpi_built(verbose=False))


@contextlib.contextmanager
def running_as(job: Job, context: "SparkContext", address: str = "") -> Iterator[None]:
    """Around `horovod.spark.run`, whose tasks are then `job`, and which ends when that does.

    By itself it leaves the caller's job group, keeps our signal handlers and its port, and has
    threads that wait for a lost host for ever, so that the process cannot exit. Its servers listen
    on every interface, unless the driver and all the tasks have the one `address`.
    """
    from horovod.runner.http.http_server import RendezvousServer

    _install_hooks()
    servers, failures = list[RendezvousServer](), list[Exception]()

    def make_server(*arguments: object) -> RendezvousServer:
        servers.append(RendezvousServer(*arguments))
        return servers[-1]

    def in_thread(
        target: Callable[..., object], args: tuple[object, ...] = (), **_: object
    ) -> threading.Thread:
        def work() -> None:
            _launch.parts = parts  # it may start a thread that calls on a lost host
            try:
                target(*args)
            except Exception as error:
                if not job.cancelled.is_set():  # what follows a cancellation is not the cause
                    failures.append(error)
                    job.cancel()

        (thread := threading.Thread(target=work, daemon=True)).start()
        return thread

    seen = SimpleNamespace(
        range=context.range,
        setJobGroup=lambda *_, **__: job.enter(),
        cancelJobGroup=lambda _: job.cancel(),
    )
    _launch.parts = parts = {
        "register_shutdown_event": lambda: job.cancelled,
        "RendezvousServer": make_server,
        "in_thread": in_thread,
        "safe_shell_exec": SimpleNamespace(execute=functools.partial(_run_mpirun, job.cancelled)),
        "pyspark": SimpleNamespace(SparkContext=SimpleNamespace(_active_spark_context=seen)),
    }
    if address:
        parts["find_port"] = functools.partial(_find_port, address)
        parts["_make_mapper"] = functools.partial(_make_mapper, address)
    try:
        yield
    except Exception as error:
        raise (failures or [error])[0] from None
    finally:
        del _launch.parts
        for server in servers:
            with contextlib.suppress(AttributeError):  # it was never started
                server.stop()
                server._httpd.server_close()


def _find_port(
    address: str, make_server: Callable[[tuple[str, int]], TCPServer]
) -> tuple[TCPServer, int]:
    server = make_server((address, 0))
    return server, server.socket.getsockname()[1]


def _make_mapper(address: str, *arguments: object) -> _Mapper:
    from horovod.spark import runner

    return functools.partial(_run_task, address, runner._make_mapper.usual(*arguments))


def _run_task(address: str, mapper: _Mapper, index: int, rows: Iterator[int]) -> Iterator[object]:
    """In Spark's Python worker, where each task starts a server of its own."""
    _install_hooks()
    _launch.parts = {"find_port": functools.partial(_find_port, address)}
    try:
        yield from mapper(index, rows)
    finally:
        del _launch.parts


def _run_mpirun(
    cancelled: threading.Event, command: str, env: dict[str, str], stdout: TextIO, **_: object
) -> int:
    """Horovod would go through `multiprocessing`, which runs the user's script a second time."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            shell=True,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the driver, which asks for a checkpoint
        )
        while process.poll() is None:
            if cancelled.wait(0.1):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        stdout.write(log.read())
    return process.returncode


class _Hook:
    """Our part in a thread that is within `running_as`, and Horovod's own in every other.

    It stays in place: a launch that has lost a host may end long after the next one has begun.
    """

    def __init__(self, name: str, usual: object) -> None:
        self._name, self.usual = name, usual

    def _part(self) -> Any:
        return getattr(_launch, "parts", {}).get(self._name, self.usual)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._part()(*arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self._part(), name)


@functools.cache
def _install_hooks() -> None:
    from horovod.runner import gloo_run, mpi_run
    from horovod.runner.common.util import network
    from horovod.runner.http import http_server
    from horovod.runner.util import threads
    from horovod.spark import runner

    for module, name in (
        (gloo_run, "register_shutdown_event"),
        (gloo_run, "RendezvousServer"),
        (mpi_run, "safe_shell_exec"),
        (network, "find_port"),
        (http_server, "find_port"),
        (threads, "in_thread"),
        (runner, "_make_mapper"),
        (runner, "in_thread"),
        (runner, "pyspark"),
    ):
        setattr(module, name, _Hook(name, getattr(module, name)))
