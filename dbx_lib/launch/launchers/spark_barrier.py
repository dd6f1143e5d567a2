"""A Spark barrier task per rank, with TensorFlow's collectives. It needs no Horovod."""

import functools
import uuid
from collections.abc import Iterator
from typing import Any, TextIO

from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import Rendezvous
from dbx_lib.launch.process import run_rank


def _task(rendezvous: Rendezvous, _: Any) -> Iterator[str]:
    from pyspark import BarrierTaskContext

    task = BarrierTaskContext.get()
    if task.stageAttemptNumber() if hasattr(task, "stageAttemptNumber") else task.attemptNumber():
        return  # relaunching is the driver's decision, not Spark's
    gpus = task.resources().get("gpu")
    yield run_rank(rendezvous, task.partitionId(), gpus.addresses if gpus else ())


class SparkBarrier(Launcher):
    backend = "tensorflow"
    _job_group = ""

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        self._job_group = f"dbx-lib-{uuid.uuid4().hex}"
        self.context.setJobGroup(self._job_group, "dbx-lib ranks", interruptOnCancel=True)
        tasks = self.context.parallelize(range(workers), workers).barrier()
        log.writelines(tasks.mapPartitions(functools.partial(_task, rendezvous)).collect())

    def cancel(self) -> None:
        self.context.cancelJobGroup(self._job_group)
