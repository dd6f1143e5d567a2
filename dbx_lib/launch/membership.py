"""Which group this process belongs to: one that dbx_lib launched, the user's Horovod, or none."""

import os
import sys
from typing import TYPE_CHECKING

from dbx_lib import extras
from dbx_lib.launch import devices

if TYPE_CHECKING:
    from dbx_lib.launch.worker import Worker

# Rank, local rank and local size, as Gloo's and Open MPI's launchers announce them.
_PLACES = (
    ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_worker: "Worker | None" = None
_launched = False


def horovod_place() -> tuple[int, int, int] | None:
    """Rank, local rank and local size, if a Horovod launcher started this process."""
    for names in _PLACES:
        if names[0] in os.environ and extras.is_installed("horovod"):
            rank, local_rank, local_size = (int(os.environ.get(name, 0)) for name in names)
            return rank, local_rank, max(1, local_size)
    hvd = sys.modules.get("horovod.tensorflow")
    if hvd is not None and hvd.is_initialized() and hvd.size() > 1:
        return hvd.rank(), hvd.local_rank(), hvd.local_size()
    return None


def in_group() -> bool:
    return _launched or horovod_place() is not None


def enter(worker: "Worker") -> None:
    global _worker, _launched
    _worker, _launched = worker, True


def current_worker() -> "Worker":
    """Join the group that this process belongs to, and pin the process to its own GPU.

    Call it before any other TensorFlow code. It works under `dbx_lib.run` and under Horovod's
    own launchers. Outside any group, the process is rank 0 of 1.

    Example:
        worker = dbx_lib.current_worker()
        own_files = files[worker.rank :: worker.size]

    Returns:
        This process's `Worker`. Every call returns the same one.

    Raises:
        InputError: This rank cannot have a GPU of its own, or TensorFlow cannot use the
            machine's GPU, or is not installed.
    """
    global _worker
    if _worker is None:
        place = horovod_place()
        _, local_rank, local_size = place or (0, 0, None)
        devices.configure_process(local_size)
        devices.pin_gpu(assigned=devices.horovod_task_gpus(), place=None, local_rank=local_rank)
        if place is None:
            from dbx_lib.launch.worker import Worker

            _worker = Worker()
        else:
            from dbx_lib.launch.backends import horovod_sum

            _worker = horovod_sum.connect()
    return _worker


def leave_horovod() -> None:
    """So that the others' collectives fail, and do not wait for this rank."""
    if backend := sys.modules.get("dbx_lib.launch.backends.horovod_sum"):
        backend.leave()
