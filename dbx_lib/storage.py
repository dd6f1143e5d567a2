"""Paths and file systems: local, DBFS, Volumes and fsspec URLs.

A file is only ever written whole, in one sequential pass, and never renamed, because that is all
that DBFS, Volumes and object stores can be trusted to do.
"""

import contextlib
import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

import fsspec

from dbx_lib.errors import InputError

MOUNT_ROOT_VARIABLE = "DBX_LIB_MOUNT_ROOT"
_MOUNTS = ("dbfs", "Volumes")
_URL = re.compile(r"[A-Za-z][\w+.-]*://")


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "~", "dbfs:", "file:")) or bool(_URL.match(path))


def absolute(path: str | os.PathLike[str], base: str | None = None) -> str:
    """Anchor a relative path at `base` or the working folder, so that executors can use it."""
    path = os.path.expanduser(path)
    if is_absolute(path):
        return path if path.endswith(":/") else path.rstrip("/") or "/"
    if base is not None and not base.startswith("/"):
        scheme, _, rest = base.partition(":")
        slashes = "/" * max(1, len(rest) - len(rest.lstrip("/")))
        inner = posixpath.normpath(posixpath.join("/", rest.lstrip("/"), path))
        return f"{scheme}:{slashes}{inner.lstrip('/')}"
    return os.path.abspath(os.path.join(base or "", path))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def local_path(path: str) -> str | None:
    """Where the operating system has `path`, or None if it is on a remote store."""
    if path.startswith("file:"):
        return "/" + path.removeprefix("file:").lstrip("/")
    if path.startswith("dbfs:"):
        rest = path.removeprefix("dbfs:").lstrip("/")
        path = f"/{rest}" if rest.split("/")[0] == "Volumes" else f"/dbfs/{rest}"
    elif _URL.match(path):
        return None
    mount = path.split("/")[1] if path.startswith("/") else None
    if mount not in _MOUNTS:
        return path
    root = os.environ.get(MOUNT_ROOT_VARIABLE, "").rstrip("/")
    # Writing into an unmounted /dbfs would quietly put the run on a disk that is about to vanish.
    if not os.path.isdir(root or f"/{mount}"):
        raise InputError(
            f"{path} needs {root or '/' + mount}, which this machine does not have. Use another "
            f"path, or set {MOUNT_ROOT_VARIABLE} to the folder that holds {mount}/."
        )
    return root + path


def _locate(path: str) -> tuple[Any, str]:
    if (local := local_path(path)) is not None:
        return fsspec.filesystem("file"), local
    try:
        filesystem, inner = fsspec.core.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {path}: {error}") from None
    filesystem.invalidate_cache()  # other processes write here too
    return filesystem, inner


def exists(path: str) -> bool:
    filesystem, inner = _locate(path)
    return bool(filesystem.exists(inner))


def is_folder(path: str) -> bool:
    filesystem, inner = _locate(path)
    return bool(filesystem.isdir(inner))


def read_bytes(path: str) -> bytes:
    filesystem, inner = _locate(path)
    with filesystem.open(inner, "rb") as file:
        return bytes(file.read())


def write_bytes(path: str, content: bytes) -> None:
    filesystem, inner = _locate(path)
    filesystem.makedirs(posixpath.dirname(inner), exist_ok=True)
    with filesystem.open(inner, "wb") as file:
        file.write(content)
        if local_path(path) is not None:
            file.flush()
            _sync(file.fileno())


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # FUSE may have none
            raise


def remove(path: str) -> None:
    """Remove a file, or a folder of files, if it is there. Links are not followed."""
    filesystem, inner = _locate(path)
    # Not `rm(recursive=True)`: that reads brackets in a name as a pattern.
    with contextlib.suppress(FileNotFoundError):
        is_link = local_path(path) is not None and os.path.islink(inner)
        if is_link or not filesystem.isdir(inner):
            filesystem.rm_file(inner)
            return
        for name in list_names(path):
            remove(join(path, name))
        if filesystem.exists(inner):
            filesystem.rmdir(inner)


def list_names(folder: str) -> list[str]:
    """The sorted names directly in a folder; none if it is missing."""
    filesystem, inner = _locate(folder)
    try:
        entries = filesystem.ls(inner, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries)


def list_files(folder: str, *, skip: Callable[[str], bool]) -> dict[str, int]:
    """Sizes by relative path, sorted, of all files below a folder except where `skip(name)`."""
    if (local := local_path(folder)) is not None:
        return dict(sorted(_walk(local, "", skip, frozenset())))
    filesystem, inner = _locate(folder)
    found = filesystem.find(inner, detail=True)
    sizes = {posixpath.relpath(name, inner): info["size"] for name, info in found.items()}
    return {name: sizes[name] for name in sorted(sizes) if not any(map(skip, name.split("/")))}


def _walk(
    folder: str, prefix: str, skip: Callable[[str], bool], above: frozenset[str]
) -> Iterator[tuple[str, int]]:
    # fsspec's walk does not follow links, and data sets are often assembled from them.
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in list(os.scandir(folder)):
        if skip(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", skip, above | {real})
        else:
            # A dangling link is listed, so that reading it names it.
            yield prefix + entry.name, entry.stat().st_size if entry.is_file() else 0
