"""Ranks as child processes, of this one or of Spark barrier tasks. They need no Horovod.

A rank gets a process of its own because TensorFlow joins a group only once, and keeps its memory.
"""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from dbx_lib import extras
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import Rendezvous

_LOG_TAIL_BYTES = 20_000


class Local(Launcher):
    """Processes on this machine. It needs no Spark."""

    backend = "tensorflow"
    _threads: tuple[threading.Thread, ...] = ()

    @classmethod
    def require(cls) -> None:
        extras.require("tensorflow")

    @classmethod
    def uses_spark(cls) -> bool:
        return False

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        def keep(rank: int) -> None:
            log.write(_run_rank(rendezvous, rank))

        threads = [threading.Thread(target=keep, args=(n,), daemon=True) for n in range(workers)]
        for thread in threads:
            thread.start()
        self._threads = tuple(threads)
        for thread in threads:
            thread.join()
        self._threads = ()

    def has_lost_a_rank(self) -> bool:
        return not all(thread.is_alive() for thread in self._threads)


class SparkBarrier(Launcher):
    """A Spark barrier task for each rank."""

    backend = "tensorflow"

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        assert self.context is not None
        self._job.enter()
        tasks = self.context.parallelize(range(workers), workers)
        # Spark refuses a barrier under dynamic allocation. The driver waits for all ranks anyway.
        stage = tasks if self.grows_on_demand() else tasks.barrier()
        failures = stage.mapPartitions(functools.partial(_run_rank_in_task, rendezvous))
        log.writelines(failures.collect())


def _run_rank_in_task(rendezvous: Rendezvous, _: Iterable[int]) -> Iterator[str]:
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task is not None
    if task.attemptNumber() or getattr(task, "stageAttemptNumber", int)():
        return  # relaunching is the driver's decision, not Spark's
    gpus = task.resources().get("gpu")
    yield _run_rank(rendezvous, task.partitionId(), gpus.addresses if gpus else ())


def _run_rank(rendezvous: Rendezvous, rank: int, gpus: Sequence[str] = ()) -> str:
    """Wait for the rank to end. If it ends badly, return how, with its last native output."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    with tempfile.TemporaryFile() as log:
        code = subprocess.run(
            [sys.executable, "-P", "-c", "from dbx_lib.launch.rank import main; main()"],
            input=pickle.dumps((rendezvous, rank, list(gpus))),
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": paths},
            start_new_session=True,  # Ctrl-C is for the driver, which asks for a checkpoint
        ).returncode
        log.seek(max(0, log.tell() - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    if code == 0:
        return ""
    ending = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return f"Rank {rank} {ending}.\n{tail}".strip() + "\n"
