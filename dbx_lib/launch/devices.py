"""Shares a host's GPUs and cores among its ranks."""

import contextlib
import ctypes.util
import functools
import glob
import importlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from dbx_lib import extras
from dbx_lib.errors import InputError

_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


def find_gpus() -> list[str]:
    """Not through TensorFlow, which the driver does not load."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def asks_for_cpu() -> bool:
    """CUDA reads its mask up to the first entry that is neither a GPU's number nor its id."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def _expects_gpu(assigned: Sequence[str] = ()) -> bool:
    """Where NVIDIA's driver is broken, `nvidia-smi` fails too, but the device's file is there."""
    return not asks_for_cpu() and bool(assigned or find_gpus() or glob.glob("/dev/nvidia[0-9]*"))


def _unusable_gpu() -> InputError:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    also = f", and that CUDA_VISIBLE_DEVICES={mask} names a GPU of this machine" if mask else ""
    return InputError(
        f"{socket.gethostname()} has a GPU, but TensorFlow cannot use it. A plain TensorFlow has "
        'no CUDA libraries: install "tensorflow[and-cuda]", which dbx-lib[gpu] brings, on every '
        f"machine. Check also that nvidia-smi works{also}. To run on the CPU instead, which is "
        'many times slower, set CUDA_VISIBLE_DEVICES="" there (on a cluster, the Spark setting '
        "spark.executorEnv.CUDA_VISIBLE_DEVICES)."
    )


def check_own_gpu(*, thoroughly: bool = False) -> None:
    """Refuse now what a rank on this machine would refuse only once the data has been read.

    Only TensorFlow knows, and asking it takes seconds. So where cuDNN is installed, and all is
    likely to be well, it is asked only `thoroughly`.
    """
    if not _expects_gpu() or (not thoroughly and _has_cudnn()):
        return
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # a rank will say what is wrong
        probe = [sys.executable, "-P", "-c", _COUNT_GPUS]
        said = subprocess.check_output(probe, text=True, stderr=subprocess.DEVNULL, timeout=120)
        if said.split()[-1:] == ["0"]:
            raise _unusable_gpu()


def _has_cudnn() -> bool:
    wheels = (os.path.join(folder, "nvidia", "cudnn") for folder in sys.path)
    return any(map(os.path.isdir, wheels)) or ctypes.util.find_library("cudnn") is not None


def overlap(assignments: Sequence[Sequence[str]]) -> bool:
    """Whether Spark gave one GPU to several tasks, as it does when each asks for a fraction."""
    addresses = [address for assigned in assignments for address in set(assigned)]
    return len(set(addresses)) < len(addresses)


def choose_gpu(
    *, visible: int, mask: str | None, assigned: Sequence[str], place: int
) -> int | None:
    """Which of the `visible` GPUs a rank takes, or None if there are none.

    `mask` is CUDA_VISIBLE_DEVICES, `assigned` the addresses that Spark gave the task, and `place`
    the rank's number among those on its host that have the same mask.
    """
    if visible == 0:
        return None
    if assigned and mask is None:
        index = int(assigned[0]) if assigned[0].isdecimal() else place
    elif assigned and visible <= len(assigned):
        index = 0  # the platform has already narrowed the task to its own, and renumbered them
    elif assigned and assigned[0] in (mask or "").split(","):
        index = (mask or "").split(",").index(assigned[0])
    else:
        index = place
    if index >= visible:
        raise InputError(
            f"A host has at least {index + 1} workers but {visible} visible GPU(s), and each "
            "worker needs its own. Use fewer workers, set spark.task.resource.gpu.amount to 1, or "
            'set CUDA_VISIBLE_DEVICES="" for the CPU.'
        )
    return index


def share_cores(cores: int, local_size: int) -> int:
    return max(1, cores // local_size)


def configure_process(local_size: int | None) -> None:
    """Set what TensorFlow reads once, at import, where the user has not.

    Outside a group `local_size` is None: that process may yet be a driver, whose settings spread.
    """
    if "tensorflow" in sys.modules:
        return
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    if local_size is not None:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(share_cores(cores, local_size)))
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on some processors
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@functools.cache
def import_seconds() -> float:
    """Imports TensorFlow, and remembers how long that took."""
    extras.require("tensorflow")
    began = time.perf_counter()
    importlib.import_module("tensorflow")
    return time.perf_counter() - began


def pin_gpu(
    *, assigned: Sequence[str], place: int | None, local_rank: int, shared: bool = False
) -> bool:
    """Hide all GPUs but this rank's, and let its memory grow as it is needed. True if it has one.

    Where the `assigned` ones are `shared` with other ranks, each takes the one at its place.
    """
    import_seconds()
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if place is None:  # nobody has compared the ranks' masks
        place = 0 if mask is not None and len(gpus) == 1 else local_rank
    if len(visible := tf.config.get_visible_devices("GPU")) < len(gpus):
        return bool(visible)  # the user's own code has chosen
    index = choose_gpu(
        visible=len(gpus), mask=mask, assigned=() if shared else assigned, place=place
    )
    if index is None:
        if _expects_gpu(assigned):
            raise _unusable_gpu()
        return False
    try:
        tf.config.set_visible_devices(gpus[index], "GPU")
        tf.config.experimental.set_memory_growth(gpus[index], True)
    except RuntimeError:
        if index > 0:
            raise InputError(
                "TensorFlow has already started on every GPU, so this rank cannot have its own. "
                "Call dbx_lib.current_worker() before any other TensorFlow code."
            ) from None
    return True


def horovod_task_gpus() -> list[str]:
    """The GPU addresses of the Spark task that `horovod.spark.run` started this process in."""
    task = sys.modules.get("horovod.spark.task")
    return list(task.get_available_devices()) if task else []
