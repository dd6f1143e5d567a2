"""`horovod.spark.run` and Databricks' HorovodRunner, with Horovod's sums."""

import importlib
import os
import shlex
from typing import TYPE_CHECKING, TextIO

from dbx_lib import console, extras
from dbx_lib.compat.horovod import has_gloo, has_mpi, running_as
from dbx_lib.compat.pyspark import active_context
from dbx_lib.errors import InputError
from dbx_lib.launch import network, spark
from dbx_lib.launch.health import START_SECONDS
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import Rendezvous
from dbx_lib.launch.rank import serve_in_horovod

if TYPE_CHECKING:
    from pyspark import SparkContext


def _require_horovod() -> None:
    extras.require("tensorflow")
    extras.require(
        "horovod",
        "It does not build for newer TensorFlow, and Databricks runtimes after 15.4 have none: "
        "there, the launcher spark-barrier runs the same experiment.",
    )


def chooses_mpi(asked: str) -> bool:
    """`asked` is HOROVOD_CONTROLLER. Horovod itself would take MPI wherever it has that."""
    if asked.lower() == "mpi":
        if not has_mpi():
            raise InputError(
                "HOROVOD_CONTROLLER is mpi, but this Horovod was built without MPI. Unset it."
            )
        return True
    if not has_gloo() and has_mpi():
        console.say("Horovod uses MPI, because it was built without Gloo.")
    return not has_gloo()


class HorovodSpark(Launcher):
    backend = "horovod"

    @classmethod
    def require(cls) -> None:
        _require_horovod()
        super().require()

    def __init__(self, context: "SparkContext | None") -> None:
        super().__init__(context)
        # Now, since PySpark's circular imports fail when two threads make them at once.
        importlib.import_module("horovod.spark")
        self._uses_mpi = chooses_mpi(os.environ.get("HOROVOD_CONTROLLER", ""))

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        import horovod.spark

        assert self.context is not None
        # Horovod would take any that the tasks share: loopback too, if they are on one host.
        interface = rendezvous.interface or network.interface_of(rendezvous.address[0])
        mpi_flags = f"-mca oob_tcp_if_include {shlex.quote(interface)}" if interface else None
        only = network.LOOPBACK if network.is_loopback(rendezvous.address[0]) else ""
        with running_as(self._job, self.context, only):
            horovod.spark.run(
                serve_in_horovod,
                args=(rendezvous,),
                num_proc=workers,
                start_timeout=START_SECONDS,
                use_gloo=not self._uses_mpi,
                use_mpi=self._uses_mpi,
                nics={interface} if interface else None,
                extra_mpi_args=mpi_flags,
                stdout=log,
                stderr=log,
                verbose=0,
            )


def find_runner() -> type | None:
    try:
        return getattr(importlib.import_module("sparkdl"), "HorovodRunner", None)
    except ImportError:
        return None


class HorovodRunner(Launcher):
    backend = "horovod"

    @classmethod
    def require(cls) -> None:
        if find_runner() is None:
            raise InputError(
                "HorovodRunner exists only on Databricks Runtime 15.4 ML and earlier. Use the "
                "launcher spark-barrier, horovod-spark or local, which run the same experiment."
            )
        _require_horovod()

    @classmethod
    def uses_spark(cls) -> bool:
        return spark.on_databricks() or active_context() is not None

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        if self.context:
            self._job.enter()
        # A negative count means processes on the driver, which is all that a single node has.
        on_driver = self.context is not None and spark.is_local(self.context)
        runner_class = find_runner()
        assert runner_class is not None
        runner = runner_class(np=-workers if on_driver else workers)
        runner.run(serve_in_horovod, rendezvous=rendezvous)
