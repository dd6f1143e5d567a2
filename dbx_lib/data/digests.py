"""Recognises pictures by their stored bytes, whatever their names, labels and formats.

A large file is first known by its size and a window from its middle. It is read whole only where
another picture agrees in both. Runs store these digests, so their definition must never change.
"""

import contextlib
import functools
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dbx_lib import console, storage
from dbx_lib.data.loading.fetching import cut_into_pieces, fetch_in_order, is_far
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.record import Cell, Record, fetch
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.sharded import ShardedSource
from dbx_lib.data.spark_jobs import is_large
from dbx_lib.errors import UnreadableError
from dbx_lib.storage.reading import read_middles

_WINDOW_BYTES = 4096
_CACHE_VERSION = 1
_FILES_A_PIECE, _MOST_PIECES = 32, 2000
_UINT64 = np.dtype("<u8")


@dataclass(frozen=True)
class Digests:
    """64 bits for each picture. A digest is odd if it is of a window, and not of every byte."""

    quick: np.ndarray
    exact: np.ndarray  # of all its bytes where `quick` has met its like; otherwise the same

    def __len__(self) -> int:
        return len(self.quick)

    def __getitem__(self, positions: np.ndarray) -> Self:
        return type(self)(self.quick[positions], self.exact[positions])

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        pairs = [(np.zeros(0, _UINT64),) * 2, *((part.quick, part.exact) for part in parts)]
        return cls(*map(np.concatenate, zip(*pairs, strict=True)))


@dataclass
class Identified:
    """A source's pictures with their digests, which grow more exact as doubts arise."""

    source: Source
    digests: Digests

    def settle(self, is_doubtful: np.ndarray) -> None:
        quick, exact = self.digests.quick, self.digests.exact.copy()
        if len(positions := np.flatnonzero(is_doubtful & (exact % 2 == 1))):
            found = fetch_in_order(self.source, positions, _whole_digest)
            with console.progress("Comparing similar files", len(positions), leave=False) as bar:
                for position, digest in zip(positions, found, strict=True):
                    exact[position] = digest or exact[position]
                    bar.update()
            self.source.release()
            self.digests = Digests(quick, exact)

    def among(self, others: "Identified | Digests") -> np.ndarray:
        """Which pictures are among the others. Where only a window of theirs is known, it tells."""
        if isinstance(others, Identified):
            others.settle(np.isin(others.digests.quick, self.digests.quick))
            others = others.digests
        self.settle(is_alike := np.isin(self.digests.quick, others.quick))
        alike = self.digests[is_alike]
        is_alike[is_alike] = np.isin(alike.exact, others.exact) | np.isin(alike.quick, others.exact)
        return is_alike


def identify(source: Source, workspace: Workspace, title: str) -> Identified:
    """`source` has whole pictures, not tiles. Large data is read once, until it changes."""
    is_big = is_large(count=len(source), size=source.total_bytes)
    cache = Workspace(workspace.folder)  # the user's, since each run keeps its own in its split
    for content in cache.find_index(name := _cache_name(source)) if is_big else ():
        with contextlib.suppress(ValueError, EOFError):
            return Identified(source, Digests(*np.load(io.BytesIO(content))))
    pieces, work = _cut(source), f"Looking for copies in {title}"
    read, parts = functools.partial(_quick_digests, source), [np.zeros(0, _UINT64)]
    found: Iterator[np.ndarray] = map(read, pieces)  # on a local disk, threads only take turns
    if is_far(source, LoaderSettings()):
        found = workspace.parallelizer.map(read, pieces, work, large=is_big)
    with console.progress(work, len(source), leave=False) as bar:
        for part in found:
            parts.append(part)
            bar.update(len(part))
    source.release()
    quick = np.concatenate(parts)
    pictures, partial = Identified(source, Digests(quick, quick)), np.sort(quick[quick % 2 == 1])
    pictures.settle(np.isin(quick, partial[1:][partial[1:] == partial[:-1]]))
    if is_big:
        np.save(buffer := io.BytesIO(), [quick, pictures.digests.exact])
        cache.keep_index(name, buffer.getvalue())
    return pictures


def _cache_name(source: Source) -> str:
    """The first picture stands for the column that was chosen."""
    key = hashlib.sha256(repr((_CACHE_VERSION, source.listing_digest, source.places)).encode())
    key.update(_quick_digests(source, range(min(1, len(source)))).tobytes())
    while isinstance(source, Subset):
        key.update(source.positions.tobytes())
        source = source.whole
    if isinstance(source, FileSource):
        key.update(source.images.versions())
    elif isinstance(source, ShardedSource):
        key.update(repr(source.shards.files).encode())
    return f"digests-{key.hexdigest()[:24]}.npy"


def _cut(source: Source) -> list[range]:
    if not isinstance(source, FileSource):
        return cut_into_pieces(source)
    every, length = range(len(source)), max(_FILES_A_PIECE, len(source) // _MOST_PIECES)
    return [every[start : start + length] for start in every[::length]]


def _quick_digests(source: Source, piece: range) -> np.ndarray:
    if isinstance(source, FileSource):
        files = source.images
        middles = read_middles(files.folder, files.between(piece), _WINDOW_BYTES)
    else:
        middles = (
            _middle(cell) for block in _blocks(source, piece) for cell in source.cells(block)
        )
    digests, are_windows, sha256 = [], [], hashlib.sha256
    for position, (size, middle) in zip(piece, middles, strict=True):
        if not middle:  # what cannot be read is a copy of nothing
            size, middle = 0, f"{source.listing_digest}/{position}".encode()
        are_windows.append(is_window := size > _WINDOW_BYTES)
        digests.append(sha256(b"%d/%b" % (size, middle) if is_window else middle).digest()[:8])
    return np.frombuffer(b"".join(digests), _UINT64) & ~np.uint64(1) | np.array(are_windows, bool)


def _blocks(source: Source, piece: range) -> Iterator[Sequence[int]]:
    ends = np.cumsum(source.block_sizes)
    cuts = np.unique(ends[(ends > piece.start) & (ends < piece.stop)]).tolist()
    return filter(None, map(range, [piece.start, *cuts], [*cuts, piece.stop]))


def _middle(cell: Cell) -> tuple[int, bytes]:
    if isinstance(cell, str):
        with contextlib.suppress(OSError):
            return next(read_middles("", [(cell, storage.stat(cell).size)], _WINDOW_BYTES))
    content = cell if isinstance(cell, bytes) else _bytes_of(cell)
    start = max(0, len(content) - _WINDOW_BYTES) // 2
    return len(content), content[start : start + _WINDOW_BYTES]


def _bytes_of(cell: Cell) -> bytes:
    try:
        cell = fetch(cell)
    except UnreadableError:
        return b""
    return (
        cell.tobytes() if isinstance(cell, np.ndarray) else cell if isinstance(cell, bytes) else b""
    )


def _whole_digest(_: int, record: Record) -> int:
    """0 for a picture that has gone. A scene may be too large to hold."""
    if isinstance(cell := record.image, str) and storage.exists(cell):
        with storage.open_reader(cell, storage.stat(cell).size) as file:
            digest = hashlib.file_digest(file, "sha256")
    elif content := _bytes_of(cell):
        digest = hashlib.sha256(content)
    else:
        return 0
    return int.from_bytes(digest.digest()[:8], "little") & ~1
