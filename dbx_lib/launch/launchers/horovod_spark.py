"""`horovod.spark.run`, with Horovod's sums."""

import importlib
import threading
from typing import Any, TextIO

from dbx_lib import extras
from dbx_lib.compat.horovod import cancellable, has_gloo
from dbx_lib.launch import network
from dbx_lib.launch.health import START_SECONDS
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import Rendezvous
from dbx_lib.launch.rank import serve_in_horovod


def require_horovod() -> None:
    extras.require("tensorflow")
    extras.require(
        "horovod",
        "It does not build for newer TensorFlow, and Databricks runtimes after 15.4 have none: "
        "there, the launcher spark-barrier runs the same experiment.",
    )


class HorovodSpark(Launcher):
    backend = "horovod"
    _cancelled = threading.Event()

    @classmethod
    def require(cls) -> None:
        require_horovod()
        super().require()

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        # Now, since PySpark's circular imports fail when two threads make them at once.
        importlib.import_module("horovod.spark")

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        import horovod.spark

        on_loopback = rendezvous.address[0].startswith("127.")
        interface = rendezvous.interface or (on_loopback and network.interface_of(network.LOOPBACK))
        self._cancelled = threading.Event()
        with cancellable(self._cancelled):
            horovod.spark.run(
                serve_in_horovod,
                args=(rendezvous,),
                num_proc=workers,
                start_timeout=START_SECONDS,
                use_gloo=has_gloo() or None,
                nics={interface} if interface else None,
                stdout=log,
                stderr=log,
                verbose=0,
            )

    def cancel(self) -> None:
        self._cancelled.set()
