"""What an experiment can say under `loader`, and how many cores and threads a loader gets."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from dbx_lib import storage
from dbx_lib.config.schema import Count, Location, Must, Positive, Settings, at_most
from dbx_lib.errors import InputError

Threads = Annotated[Count, at_most(65_536)]
Batches = Annotated[Count, at_most(100_000)]

_MOST_THREADS = 16
# A container sees all of its host's cores. These hold its allowance and the period, by version.
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


@dataclass(frozen=True, kw_only=True)
class LoaderSettings(Settings):
    """Only `fast_decoding` changes a pixel of what training sees."""

    fast_decoding: bool = True  # in training, decode a JPEG with only the detail that is needed
    cache: Literal["none", "memory", "disk"] | None = None  # where to keep decoded examples
    # For each host. By default it is a quarter of the free memory, or half of the free disk.
    cache_gigabytes: Annotated[Positive, at_most(1_000_000)] | None = None
    cache_dir: Location | None = None  # a folder on each host's own disk; by default `TMPDIR`
    # Helper processes that load for each worker, or 0 for none. By default, one for each core.
    processes: Annotated[int, Must("between 0 and 256", lambda n: 0 <= n <= 256)] | None = None
    threads: Threads | None = None  # that decode and augment, in all; by default the worker's cores
    read_threads: Threads | None = None  # parallel reads; by default 32 for a URL, a Volume or DBFS
    prefetch_batches: Batches = 2  # how many batches are prepared ahead
    prefetch_to_gpu: bool = False  # copy the next batch to the GPU during a step

    def check(self) -> None:
        if self.cache == "none":
            object.__setattr__(self, "cache", None)
        if self.cache_dir and not storage.is_own_disk(self.cache_dir):
            raise InputError(
                f"cache_dir is {self.cache_dir}, but a cache needs a machine's own disk. Name one, "
                "such as /local_disk0."
            )


def own_cores(neighbours: int = 1, groups: Path = Path("/sys/fs/cgroup")) -> int:
    """The share of one among a host's `neighbours`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for names in _CPU_QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(n) for name in names for n in (groups / name).read_text().split())
            limits += [math.ceil(quota / period)] * (quota > 0)
    return max(1, min(limits) // neighbours)


def thread_count(settings: LoaderSettings, neighbours: int = 1) -> int:
    # One more than the cores, since one is often waiting for Python's lock.
    return settings.threads or min(_MOST_THREADS, own_cores(neighbours) + 1)
