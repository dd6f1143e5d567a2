"""The Launcher seam: it starts one fresh process per rank, and does nothing else."""

import contextlib
import threading
import uuid
from typing import TYPE_CHECKING, ClassVar, TextIO

from dbx_lib import extras
from dbx_lib.compat import pyspark
from dbx_lib.launch import spark
from dbx_lib.launch.messages import Backend, Rendezvous
from dbx_lib.launch.network import LOOPBACK

if TYPE_CHECKING:
    from pyspark import SparkContext


class Launcher:
    backend: ClassVar[Backend]

    def __init__(self, context: "SparkContext | None") -> None:
        self.context = context

    @classmethod
    def require(cls) -> None:
        """Raise `InputError` if something that this launcher needs is not installed."""
        extras.require("tensorflow")
        extras.require("pyspark", spark.OR_LOCAL)

    @classmethod
    def uses_spark(cls) -> bool:
        return True

    def slots(self) -> int | None:
        """How many ranks can run now; None for any number."""
        return _rank_slots(self.context) if self.context else None

    def grows_on_demand(self) -> bool:
        """Whether Spark asks for executors only once it has tasks that wait for them."""
        if self.context is None or spark.is_local(self.context):
            return False
        return _allocates_dynamically(self.context)

    def driver_address(self) -> str:
        return spark.driver_address(self.context) if self.context else LOOPBACK

    def prepare(self) -> None:
        """Called before each `run`, in the caller's own thread."""
        if self.context:
            self._job = SparkJob(self.context)

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        """Have each rank call `rank.serve`, and return when all have ended."""
        raise TypeError(f"{type(self).__name__} does not define run().")

    def has_lost_a_rank(self) -> bool:
        """Whether a rank has ended although `run` has not noticed."""
        return False

    def cancel(self) -> None:
        """Make `run` return, from another thread."""
        if self.context:
            self._job.cancel()


class SparkJob:
    """The job whose tasks hold the ranks. It counts as the caller's, whichever thread runs it.

    Make it in the caller's thread, since Spark keeps the job group and the pool by thread.
    """

    def __init__(self, context: "SparkContext") -> None:
        self._context = context
        self._properties = pyspark.copy_local_properties(context)
        self._tag = f"dbx-lib-{uuid.uuid4().hex}"
        self.cancelled = threading.Event()

    def enter(self) -> None:
        """Make this the job that the current thread starts next."""
        pyspark.set_local_properties(self._context, self._properties)
        self._context.addJobTag(self._tag)
        self._context.setInterruptOnCancel(True)

    def cancel(self) -> None:
        """The other jobs of the caller's group go on."""
        self.cancelled.set()
        with contextlib.suppress(Exception):  # a dead JVM must not hide the rank's failure
            self._context.cancelJobsWithTag(self._tag)


def _allocates_dynamically(context: "SparkContext") -> bool:
    return context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true"


def _rank_slots(context: "SparkContext") -> int:
    """Spark may put several tasks on one GPU, but a rank needs a whole one."""
    settings, slots = context.getConf(), pyspark.task_slots(context)
    gpus = int(settings.get("spark.executor.resource.gpu.amount", "0"))
    if gpus and 0 < float(settings.get("spark.task.resource.gpu.amount", "0")) < 1:
        return min(slots, gpus * max(1, pyspark.count_executors(context)))
    return slots
