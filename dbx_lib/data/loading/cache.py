"""Decoded examples in one file that a host's ranks share.

The file has no name, so it ends with the ranks however they end, and can never be older than the
data that they were launched on. It begins with each example's offset, or 0, and then the number of
bytes in use. A process locks the file only to claim room, and sets the offset once it has written.
"""

import contextlib
import fcntl
import mmap
import os
import shutil
import socket
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dbx_lib import console, storage
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError

Gather = Callable[[Any], list[Any]]

# The picture's sides, the label's number of axes and its sides, and `is_reduced`.
_HEADER = struct.Struct("<6q")
_FULL = -1  # in place of the bytes in use
_CLAIMING = threading.Lock()  # a lock on a file does not keep out the process's other threads
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ExampleCache:
    def __init__(self, descriptor: int, split: Split) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._content = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._offsets = np.frombuffer(self._content, np.int64, len(split))
        self._image, self._target = split.image, split.target
        self._label_type = split.target.compact_type
        self._used = np.frombuffer(self._content, np.int64, 1, self._offsets.nbytes)
        self._is_full = False

    def __len__(self) -> int:
        return int(np.count_nonzero(self._offsets))

    def holds(self, positions: np.ndarray) -> np.ndarray:
        """Nothing is ever dropped: in a shuffled epoch, no example is due sooner than another."""
        return self._offsets[positions] > 0

    def get(self, position: int) -> Example:
        start = int(self._offsets[position])
        height, width, axes, *sides, is_reduced = _HEADER.unpack_from(self._content, start)
        start += _HEADER.size
        shape = self._image.shape((height, width))
        image: np.ndarray = np.ndarray(shape, self._image.dtype, self._content, start)
        start += image.nbytes
        label: np.ndarray = np.ndarray(sides[:axes], self._label_type, self._content, start)
        return Example(
            image=image,
            label=label,
            target=self._target,
            size=(height, width),
            is_reduced=bool(is_reduced),
        )

    def put(self, position: int, example: Example) -> None:
        if self._is_full or self._offsets[position]:
            return
        label = np.asarray(example.label, self._label_type)
        sides = (*label.shape, 0, 0)[:2]
        header = _HEADER.pack(*example.size, label.ndim, *sides, example.is_reduced)
        content = b"".join([header, example.pixels().tobytes(), label.tobytes()])
        try:
            start = self._claim(-(-len(content) // 8) * 8)
            # Written, not mapped: a mapped page that finds no room kills the process.
            if start and os.pwrite(self.descriptor, content, start) == len(content):
                self._note(position, start)
        except OSError as error:
            with _CLAIMING:
                self._give_up(f"cannot grow ({error.strerror})")

    def _note(self, place: int, number: int) -> None:
        os.pwrite(self.descriptor, np.int64(number).tobytes(), 8 * place)

    def _claim(self, size: int) -> int | None:
        with _CLAIMING:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                if (used := int(self._used[0])) == _FULL:  # and another process has said so
                    self._is_full = True
                    return None
                start = self._offsets.nbytes + 8 + used
                fits = start + size <= len(self._content)
                self._note(len(self._offsets), used + size if fits else _FULL)
                if not fits:
                    self._give_up("is full")
                return start if fits else None
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _give_up(self, why: str) -> None:
        if not self._is_full:
            self._is_full = True
            console.say(
                f"The cache {why} at {len(self):,} of {len(self._offsets):,} examples, and the "
                "rest are read as usual. loader.cache_gigabytes sets its size."
            )


def open_cache(
    settings: LoaderSettings, split: Split, rank: int = 0, gather: Gather = lambda own: [own]
) -> ExampleCache | None:
    """All ranks call it together. A host's first rank makes the file, and the others open it."""
    if settings.cache is None:
        return None
    hosts = gather(socket.gethostname())
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    descriptor = _create(settings, len(split), 1) if rank == neighbours[0] else None
    offer = descriptor is not None and (f"/proc/{os.getpid()}/fd/{descriptor}", _id(descriptor))
    offer = gather(offer)[neighbours[0]]
    with contextlib.suppress(OSError):
        if descriptor is None and _id(offer[0]) == offer[1]:  # containers may share a host's name
            descriptor = os.open(offer[0], os.O_RDWR)
    gather(None)  # the first rank's descriptor stays open until all have theirs
    if descriptor is None:
        descriptor = _create(settings, len(split), len(neighbours))
    return ExampleCache(descriptor, split)


def _id(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _create(settings: LoaderSettings, examples: int, among: int) -> int:
    folder = storage.local_path(settings.cache_dir or tempfile.gettempdir()) or ""
    try:
        if settings.cache == "memory" and hasattr(os, "memfd_create"):
            descriptor, size = os.memfd_create("dbx-lib-cache"), available_memory() // 4
        else:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                descriptor, size = os.dup(file.fileno()), shutil.disk_usage(folder).free // 2
        if settings.cache_gigabytes:
            size = int(settings.cache_gigabytes * 1e9)
        os.write(descriptor, head := bytes(8 * examples + 8))
        os.ftruncate(descriptor, len(head) + size // among)  # it takes room only when filled
    except OSError as error:
        raise InputError(
            f"Cannot make a cache in {folder if settings.cache == 'disk' else 'memory'}: "
            f"{error.strerror}. Change loader.cache_dir or loader.cache_gigabytes."
        ) from None
    return descriptor


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
