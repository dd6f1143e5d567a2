"""Horovod's private parts, as they are in its last release, 0.28.1."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from dbx_lib.compat import patching


def has_gloo() -> bool:
    """The public `hvd.gloo_built` would load TensorFlow into the driver."""
    from horovod.common.util import gloo_built

    return bool(gloo_built())


@contextlib.contextmanager
def cancellable(cancelled: threading.Event) -> Iterator[None]:
    """Around `horovod.spark.run`, which would keep our signal handlers and its port for good."""
    from horovod.runner import gloo_run

    servers, server_class = [], gloo_run.RendezvousServer

    def make_server(*arguments: Any) -> Any:
        servers.append(server_class(*arguments))
        return servers[-1]

    def report(failure: Any, usual: Any = threading.excepthook) -> None:
        # A page of Java's traceback for the cancelled job would bury the rank's own. Spark
        # raises the same class for every failed job, so only the text tells them apart.
        if "cancelled job group horovod" not in str(failure.exc_value):
            usual(failure)

    try:
        with (
            patching.attribute(gloo_run, "register_shutdown_event", lambda: cancelled),
            patching.attribute(gloo_run, "RendezvousServer", make_server),
            patching.attribute(threading, "excepthook", report),
        ):
            yield
    finally:
        for server in servers:
            with contextlib.suppress(AttributeError):  # it was never started
                server.stop()
                server._httpd.server_close()
