"""What an experiment can say under `loader`."""

from dataclasses import dataclass
from typing import Literal

from dbx_lib import storage
from dbx_lib.config.schema import Count, Location, Positive, Settings
from dbx_lib.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LoaderSettings(Settings):
    """Only `fast_decoding` changes a pixel of what training sees."""

    fast_decoding: bool = True
    cache: Literal["none", "memory", "disk"] | None = None
    cache_gigabytes: Positive | None = None  # for each host
    cache_dir: Location | None = None
    threads: Count | None = None
    read_threads: Count | None = None
    prefetch_batches: Count = 2
    prefetch_to_gpu: bool = False

    def check(self) -> None:
        if self.cache == "none":
            object.__setattr__(self, "cache", None)
        if self.cache_dir and not storage.is_own_disk(self.cache_dir):
            raise InputError(
                f"cache_dir is {self.cache_dir}, but a cache needs a machine's own disk. Name one, "
                "such as /local_disk0."
            )
