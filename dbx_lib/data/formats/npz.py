"""NumPy's `.npy` and `.npz` files, read a few rows at a time from any store.

Nothing is unpickled, and the size that a file claims is not trusted.
"""

import contextlib
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from dbx_lib import storage
from dbx_lib.errors import InputError

MAGIC = b"\x93NUMPY"
_CHUNK_BYTES = 8 << 20
_LOCAL_HEADER_BYTES = 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _read_header(file: IO[bytes], kinds: str = "biuf") -> Header:
    """Leaves `file` at the first value. Raises `ValueError` unless the dtype is of `kinds`."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    try:
        if is_first_version:
            header = Header(*np.lib.format.read_array_header_1_0(file))
        else:
            header = Header(*np.lib.format.read_array_header_2_0(file))
    except (SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("its header is damaged") from None
    if header.dtype.kind not in kinds or min(header.shape, default=0) < 0:
        raise ValueError(f"it holds values of type {header.dtype}")
    return header


def _read_values(file: IO[bytes], header: Header) -> np.ndarray:
    content = file.read(header.bytes)
    if len(content) < header.bytes:
        raise ValueError("it is cut short")
    values = np.frombuffer(content, header.dtype)
    return values.reshape(header.shape, order="F" if header.is_fortran_order else "C")


def read_array(file: IO[bytes], *, limit: int) -> np.ndarray:
    """Raise `OverflowError` for an array of more than `limit` bytes."""
    header = _read_header(file)
    if header.bytes > limit:
        raise OverflowError(header.bytes)
    return _read_values(file, header)


@dataclass(frozen=True, kw_only=True)
class Member:
    """One array of an `.npz` file."""

    path: str
    file_size: int
    name: str
    header: Header
    crc: int
    offset: int | None  # of the first value in the file, if the rows can be read from there

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    @property
    def dtype(self) -> np.dtype:
        return self.header.dtype

    @property
    def can_seek(self) -> bool:
        return self.offset is not None

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read_rows(self, numbers: Sequence[int]) -> list[bytes]:
        """Ascending rows, with one request for each run of near neighbours."""
        assert self.offset is not None
        size, rows = self._row_bytes, []
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 2) + 1):
            start, stop = self.offset + int(run[0]) * size, self.offset + int(run[-1] + 1) * size
            content = storage.read_range(self.path, start, stop)
            if len(content) < stop - start:
                raise InputError(f"{self.path} has changed during the run. Restore it.")
            rows += [content[n * size : (n + 1) * size] for n in (run - run[0]).tolist()]
        return rows

    def stream_rows(self) -> Iterator[bytes]:
        try:
            archive = zipfile.ZipFile(storage.open_reader(self.path, self.file_size))
            with archive, archive.open(self.name) as file:
                header = _read_header(file, self.dtype.kind)
                if header.is_fortran_order:
                    yield from (row.tobytes() for row in _read_values(file, header)[:, None])
                    return
                for _ in range(self.shape[0]):
                    if len(row := file.read(self._row_bytes)) < self._row_bytes:
                        raise EOFError("it is cut short")
                    yield row
        except (*_ZIP_ERRORS, ValueError) as error:
            raise InputError(f"{self.path} is damaged ({error}). Save it again.") from None


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise ValueError(f"it is not a whole .npz file ({error})") from None


class Archive:
    """Raises `ValueError` for a file that is not an `.npz` of plain arrays."""

    def __init__(self, path: str) -> None:
        _, self._size, stamp = storage.stat(path)
        self._path = storage.pin(path, self._size, storage.version_of(stamp), storage.Listed())
        with _as_value_error():
            self._zip = zipfile.ZipFile(storage.open_reader(path, self._size, buffer_bytes=4096))
        self.keys = [name.removesuffix(".npy") for name in self._zip.namelist()]

    def member(self, key: str, kinds: str = "biuf") -> Member:
        info = self._zip.infolist()[self.keys.index(key)]
        with _as_value_error(), self._zip.open(info) as file:
            header = _read_header(file, kinds)
            header_bytes = file.tell()
        if header_bytes + header.bytes > info.file_size:
            raise ValueError(f"'{key}' is cut short")
        offset = None
        if info.compress_type == zipfile.ZIP_STORED and not header.is_fortran_order:
            start = info.header_offset + _LOCAL_HEADER_BYTES
            name_and_extra = struct.unpack("<2H", storage.read_range(self._path, start - 4, start))
            offset = start + sum(name_and_extra) + header_bytes
        return Member(
            path=self._path,
            file_size=self._size,
            name=info.filename,
            header=header,
            crc=info.CRC,
            offset=offset,
        )


def chunks(array: np.ndarray) -> Iterator[bytes]:
    """The values row by row, whatever their order in memory, without a copy of them all."""
    step = max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
    return (array[start : start + step].tobytes() for start in range(0, len(array), step))


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez`, but always in the order that can seek."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(chunks(array))
