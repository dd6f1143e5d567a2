"""Tells what is in a folder."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from dbx_lib.storage.paths import join, local_path
from dbx_lib.storage.stores import with_retries


class FileInfo(NamedTuple):
    name: str
    size: int
    stamp: str  # changes when the file is written again


def exists(path: str) -> bool:
    return bool(with_retries(path, lambda filesystem, inner: filesystem.exists(inner)))


def is_folder(path: str) -> bool:
    return bool(with_retries(path, lambda filesystem, inner: filesystem.isdir(inner)))


def list_names(folder: str) -> list[str]:
    """The sorted names directly in a folder; none if it is missing."""

    def names(filesystem: Any, inner: str) -> list[str]:
        # A folder made in a bucket's console lists itself.
        entries = {entry.rstrip("/") for entry in filesystem.ls(inner, detail=False)}
        return sorted(map(posixpath.basename, entries - {inner.rstrip("/")}))

    try:
        return with_retries(folder, names)
    except (FileNotFoundError, NotADirectoryError):
        return []


def stat(path: str) -> FileInfo:
    name = posixpath.basename(path)
    if (local := local_path(path)) is not None:
        return _local_info(name, local)
    return _remote_info(name, with_retries(path, lambda filesystem, inner: filesystem.info(inner)))


def walk_files(
    folder: str, *, skip: Callable[[str], bool] = lambda name: False, only: str = ""
) -> Iterator[FileInfo]:
    """All files below a folder, sorted by relative path, except where `skip(name)`.

    With `only`, just those in that entry of the folder.
    """
    if (local := local_path(folder)) is None:
        yield from _walk_remote(folder, skip, only)
    elif not only:
        yield from _walk(local, "", skip, frozenset())
    elif os.path.isdir(entry := join(local, only)):
        yield from _walk(entry, f"{only}/", skip, frozenset([os.path.realpath(local)]))
    else:
        yield _local_info(only, entry)


def _walk_remote(folder: str, skip: Callable[[str], bool], only: str) -> list[FileInfo]:
    def find(filesystem: Any, inner: str) -> list[FileInfo]:
        found = filesystem.find(join(inner, only) if only else inner, detail=True)
        files = (
            _remote_info(posixpath.relpath(name, inner), info)
            for name, info in found.items()
            if not name.endswith(("/", "_$folder$")) and info["type"] != "directory"
        )
        return sorted(file for file in files if not any(map(skip, file.name.split("/"))))

    return with_retries(folder, find)


def _remote_info(name: str, info: Mapping[str, Any]) -> FileInfo:
    keys = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")
    return FileInfo(name, info["size"], str(next((info[key] for key in keys if key in info), "")))


def _local_info(name: str, path: str) -> FileInfo:
    try:
        status = os.stat(path)
    except OSError:
        if not os.path.islink(path):
            raise
        return FileInfo(name, 0, "")  # a dangling link is listed, so that reading it names it
    return FileInfo(name, status.st_size, f"{status.st_mtime_ns}/{status.st_ctime_ns}")


def _walk(
    folder: str, prefix: str, skip: Callable[[str], bool], above: frozenset[str]
) -> Iterator[FileInfo]:
    # fsspec's walk does not follow links, and data sets are often assembled from them.
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as entries:
        # With the slash, folders sort as the paths inside them do.
        names = sorted(e.name + "/" * e.is_dir() for e in entries if not skip(e.name))
    for name in names:
        if name.endswith("/"):
            yield from _walk(f"{folder}/{name[:-1]}", prefix + name, skip, above | {real})
        else:
            yield _local_info(prefix + name, f"{folder}/{name}")
