"""Reads files, whole or in part, fetching no more than was asked for."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from fsspec import AbstractFileSystem

from dbx_lib.storage.listing import PinnedPath, check_status, check_unchanged
from dbx_lib.storage.paths import join, local_path
from dbx_lib.storage.stores import LOCAL, with_retries

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FILES_AT_ONCE = 32
_NO_FILE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def read_bytes(path: str, *, limit: int | None = None) -> bytes:
    """Raise `OverflowError` for a file of more than `limit` bytes. A pinned one is checked."""

    def read(filesystem: AbstractFileSystem, inner: str) -> bytes:
        if filesystem is not LOCAL:
            content = bytes(filesystem.cat_file(inner))
            if isinstance(path, PinnedPath):  # a look at each would double the requests
                check_unchanged(path, once_for="any file" if len(content) == path.size else None)
            return content
        with open(inner, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if isinstance(path, PinnedPath):
                check_status(path, status)
            if limit is not None and status.st_size > limit:
                raise OverflowError(path)
            return file.read()

    content = with_retries(path, read)
    if limit is not None and len(content) > limit:
        raise OverflowError(path)
    return content


def read_range(path: str, start: int, stop: int) -> bytes:
    def read(filesystem: AbstractFileSystem, inner: str) -> bytes:
        if filesystem is not LOCAL:
            return bytes(filesystem.cat_file(inner, start=start, end=stop))
        with open(inner, "rb", buffering=1 << 9) as file:
            file.seek(start)
            return file.read(stop - start)

    return with_retries(path, read) if start < stop else b""


def read_middles(
    folder: str, files: Iterable[tuple[str, int]], length: int
) -> Iterator[tuple[int, bytes]]:
    """Each file's size, and `length` bytes from its middle: none, if it is gone or forbidden."""
    local, files = local_path(folder) if folder else None, iter(files)
    while some := list(itertools.islice(files, _FILES_AT_ONCE)):
        starts = {name: max(0, size - length) // 2 for name, size in some}
        found = _read_together(local, starts, length) if local else {}
        for name, size in some:
            if name not in found:  # it is remote, or a mount had a passing fault
                path, stop = join(folder, name), min(size, starts[name] + length)
                with contextlib.suppress(*_NO_FILE):
                    found[name] = read_range(path, starts[name], stop)
            yield size, found.get(name, b"")


def _read_together(folder: str, starts: dict[str, int], length: int) -> dict[str, bytes]:
    """A disk serves many small reads five times as fast if it is told of them all first."""
    descriptors, found = {}, {}
    try:
        for name, start in starts.items():
            with contextlib.suppress(OSError):
                descriptors[name] = os.open(f"{folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)
                if hasattr(os, "posix_fadvise"):  # macOS lacks it
                    os.posix_fadvise(descriptors[name], start, length, os.POSIX_FADV_WILLNEED)
        for name, descriptor in descriptors.items():
            with contextlib.suppress(OSError):
                found[name] = os.pread(descriptor, length, starts[name])
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)
    return found


class _Ranges(io.RawIOBase):
    """Unlike fsspec's files it holds no connection, so each read can be tried again."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        room = memoryview(buffer)
        stop = min(self._position + len(room), self._size)
        content = read_range(self._path, self._position, stop)
        room[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_reader(path: str, size: int, *, buffer_bytes: int = 8 << 20) -> io.BufferedReader:
    """A seekable file. The default buffer suits reading it from start to end."""
    return io.BufferedReader(_Ranges(path, size), max(1, min(buffer_bytes, size)))
