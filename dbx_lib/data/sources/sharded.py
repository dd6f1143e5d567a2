"""What the sources of large files share: finding the shards of a path, and reading them."""

import contextlib
import fnmatch
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.data.formats.delta_log import Version
from dbx_lib.data.formats.names import has_picture_suffix, is_clutter
from dbx_lib.data.scratch import manifest
from dbx_lib.data.scratch.staging import Stage
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.errors import InputError

_JOB_MARKER = re.compile(r"_(started|committed)_(?:vacuum)?(\d+)")
_TRANSACTION = re.compile(r"-tid-(\d+)-")


@dataclass(frozen=True, kw_only=True)
class Shards:
    folder: str
    files: Sequence[storage.FileInfo]  # by relative name
    manifest: dict[str, Any] | None = None
    is_chosen: bool = True  # by name or pattern, and not as all that a folder holds
    delta: Version | None = None  # with the same files, if they are a Delta table's
    listed: storage.Listed = field(default_factory=storage.Listed)

    def path(self, number: int) -> str:
        name, size, stamp = self.files[number]
        path = storage.join(self.folder, name)
        return storage.pin(path, size, storage.version_of(stamp), self.listed)


def _is_hidden(name: str) -> bool:
    """Spark's rule: an underscore hides a name, unless it is a partition's."""
    return is_clutter(name) or (name.startswith("_") and "=" not in name)


def find_shards(path: str) -> Shards:
    """Those that `path` means: one file, a folder or a pattern, less what is no data."""
    if (local := storage.local_path(path)) and Path(local).is_fifo():
        raise InputError(
            f"{path} is a pipe, which has no length to share out, so only `dbx-lib benchmark "
            "input` reads TFRecords from one. Give files."
        )
    folder, pattern = split_pattern(path)
    if not storage.exists(folder):
        raise InputError(f"{path} does not exist. Check the path.")
    if not pattern and not storage.is_folder(path):
        return Shards(folder=posixpath.dirname(path), files=[storage.stat(path)])
    found = _walk(folder, pattern)
    chosen = [file for file in found if _matches(file.name.split("/"), pattern)]
    _refuse_tables_and_leftovers(folder, found, chosen, is_pattern=bool(pattern))
    dropped = _uncommitted(folder, found)
    files = [
        file
        for file in chosen
        if not any(map(_is_hidden, file.name.split("/")))
        and not has_picture_suffix(file.name)
        and file.name not in dropped
    ]
    record = None if pattern else manifest.read(folder)
    sizes = {file.name: file.size for file in files}
    for name, size in record["shards"].items() if record else ():
        if sizes.get(name) != size:
            raise InputError(
                f"{folder}/{name} is {'altered' if name in sizes else 'missing'}, by the list in "
                f"{manifest.MANIFEST}. Copy the folder again, or pack the data again."
            )
    return Shards(folder=folder, files=files, manifest=record, is_chosen=bool(pattern))


def would_find(path: str, file: str) -> bool:
    """Whether `find_shards` would take a file that is yet to be written."""
    folder, pattern = split_pattern(path)
    names = file.removeprefix(start := storage.join(folder, "")).split("/")
    return file.startswith(start) and _matches(names, pattern) and not any(map(_is_hidden, names))


def _walk(folder: str, pattern: list[str]) -> list[storage.FileInfo]:
    if pattern[:1] in ([], ["**"]):
        return list(storage.walk_files(folder))
    names = [n for n in storage.list_names(folder) if n[0] == "_" or _matches([n], pattern[:1])]
    return sorted(file for name in names for file in storage.walk_files(folder, only=name))


def split_pattern(path: str) -> tuple[str, list[str]]:
    """A name that exists is taken as it is, brackets and all."""
    parts = path.split("/")
    for end, part in enumerate(parts):
        if re.search(r"[*?[]", part) and not storage.exists("/".join(parts[: end + 1])):
            return "/".join(parts[:end]) or "/", parts[end:]
    return path, []


def _matches(names: list[str], pattern: list[str]) -> bool:
    """A folder that matches brings all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[start:], pattern[1:]) for start in range(len(names)))
    fits = bool(names) and (names[0] == pattern[0] or fnmatch.fnmatchcase(names[0], pattern[0]))
    return fits and _matches(names[1:], pattern[1:])


def _refuse_tables_and_leftovers(
    folder: str,
    found: Sequence[storage.FileInfo],
    chosen: Sequence[storage.FileInfo],
    *,
    is_pattern: bool,
) -> None:
    above = folder
    while "=" in posixpath.basename(above):  # a partition's table
        above = posixpath.dirname(above)
    if above != folder and storage.exists(f"{above}/_delta_log"):
        raise _delta_refusal(above)
    names = {f"/{file.name}" for file in found}
    for name in names:
        inner, marker, _ = name.partition("/_delta_log/")
        inner, _, marker = (inner, "", marker) if marker else name.rpartition("/")
        is_marker = marker in ("/_delta_log/", manifest.MANIFEST, manifest.UNFINISHED)
        if not is_marker or not any(f"/{file.name}".startswith(f"{inner}/") for file in chosen):
            continue
        if marker == "/_delta_log/":
            raise _delta_refusal(folder + inner)
        if f"{inner}/{manifest.MANIFEST}" not in names:
            raise InputError(f"{folder}{inner} was not written to the end. Pack the data again.")
        if inner and not is_pattern:
            raise InputError(
                f"{folder} holds the packed data set {inner[1:]}, and its splits must not mix. "
                f"Name one folder, such as {folder}{inner}."
            )


def _delta_refusal(table: str) -> InputError:
    return InputError(
        f"{table} is a Delta table, whose files include rows that were deleted. Give it a "
        f"source of its own: {{type: parquet, path: {table}}}."
    )


def _uncommitted(folder: str, files: Sequence[storage.FileInfo]) -> set[str]:
    """Databricks leaves the files of failed and overwritten jobs in place, and notes which."""
    started, dropped = set(), set()
    added: dict[tuple[str, str], set[str] | None] = {}
    for file in files:
        inner, name = posixpath.split(file.name)
        if not (marker := _JOB_MARKER.fullmatch(name)):
            continue
        if marker[1] == "started":
            started.add((inner, marker[2]))
            continue
        try:
            changes = json.loads(storage.read_bytes(storage.join(folder, file.name)))
            added[inner, marker[2]] = set(changes["added"])
            dropped |= {posixpath.join(inner, old) for old in changes["removed"]}
        except (ValueError, KeyError, TypeError):
            added[inner, marker[2]] = None
    for file in files:
        inner, name = posixpath.split(file.name)
        if transaction := _TRANSACTION.search(name):
            key = inner, transaction[1]
            kept = added.get(key, set() if key in started else None)
            if kept is not None and name not in kept:
                dropped.add(file.name)
    return dropped


def vacuumed(path: str, version: Version) -> InputError:
    return InputError(
        f"Version {version.number} of the Delta table can no longer be read, because VACUUM or "
        f"someone else has removed {path}. Put the files back, or train on the table as it is now "
        "in a new run folder. The table's delta.deletedFileRetentionDuration says how long VACUUM "
        "spares a version."
    )


@contextlib.contextmanager
def reading(path: str, delta: Version | None = None) -> Iterator[None]:
    """Around each read of a large file. One that was replaced must not pass for damaged."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        if delta and isinstance(error, FileNotFoundError):
            raise vacuumed(path, delta) from None
        raise InputError(
            f"Cannot read {path}: {error.strerror or 'it is missing or forbidden'}. The data must "
            "be where every worker can read it, such as a Volume, and stay there during the run."
        ) from None
    except Exception:
        storage.check_unchanged(path)
        raise
    storage.check_unchanged(path, once_for=path)


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardedSource(Source):
    shards: Shards
    shard_starts: np.ndarray  # the first position of each, and then the length
    stage: Stage = field(default_factory=Stage)

    def locate(self, position: int) -> tuple[int, str, int]:
        """The number, path and first position of the shard that holds `position`."""
        shard = int(np.searchsorted(self.shard_starts, position, side="right")) - 1
        return shard, self.shards.path(shard), int(self.shard_starts[shard])

    def ids(self) -> Iterator[str]:
        """Each example's id, or an empty text where it has none."""
        raise TypeError(f"{type(self).__name__} does not define ids().")

    def release(self) -> None:
        self.stage.clear()


def find_ids(source: Source) -> list[str]:
    """The id of each whole picture, or an empty text where the data states none."""
    if isinstance(source, Subset):
        return [*map(find_ids(source.whole).__getitem__, source.positions)]
    return [*source.ids()] if isinstance(source, ShardedSource) else [""] * len(source)


def find_gaps(source: Source) -> tuple[str, ...]:
    """What could not be indexed, and each empty Parquet file, which is cut short at its start."""
    whole = source
    while (inner := getattr(whole, "whole", None)) is not None:
        whole = inner
    if not isinstance(whole, ShardedSource):
        return source.left_out
    paths = (whole.shards.path(n) for n, file in enumerate(whole.shards.files) if not file.size)
    empty = (path for path in paths if path.lower().endswith(".parquet") and storage.exists(path))
    return (*source.left_out, *(f"{path} is empty. Copy it again, or remove it." for path in empty))
