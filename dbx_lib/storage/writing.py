"""Writes a file in one sequential pass, and removes files."""

import contextlib
import errno
import io
import os
import posixpath
import shutil
from collections.abc import Iterator
from typing import IO

from fsspec import AbstractFileSystem

from dbx_lib.errors import InputError, StoreError
from dbx_lib.storage.listing import exists, is_folder, list_names
from dbx_lib.storage.paths import join, local_path
from dbx_lib.storage.stores import locate, with_retries

_CHUNK_BYTES = 8 << 20


def write_bytes(path: str, content: bytes) -> None:
    write_file(path, io.BytesIO(content))


def write_file(path: str, source: IO[bytes]) -> None:
    """Copy a seekable file to `path`, from its start."""

    def write(filesystem: AbstractFileSystem, inner: str) -> None:
        if not _is_object_store(filesystem):  # where this would make a mistyped bucket
            filesystem.makedirs(posixpath.dirname(inner), exist_ok=True)
        source.seek(0)
        with filesystem.open(inner, "wb") as file:
            while chunk := source.read(_CHUNK_BYTES):
                file.write(chunk)
            if local_path(path) is not None:
                file.flush()
                _sync(file.fileno())

    if local_path(path) is None:
        with_retries(path, write)
    else:  # not again: after a failed sync, a second one may succeed with the data lost
        write(*locate(path))


def create_file(path: str, source: IO[bytes]) -> None:
    """As `write_file`, but raise `FileExistsError` rather than replace anything.

    A write that fails leaves no file. A remote store is asked just before the write, so there a
    file that another program stores during the upload itself is not noticed.
    """
    with contextlib.ExitStack() as undo:
        if (local := local_path(path)) is None:
            if exists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
            undo.callback(discard, path)
            write_file(path, source)
        else:
            with contextlib.suppress(FileExistsError):  # `open` says better what is in the way
                os.makedirs(posixpath.dirname(local), exist_ok=True)
            with open(local, "xb") as file:
                undo.callback(discard, path)
                source.seek(0)
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
                file.flush()
                _sync(file.fileno())
        undo.pop_all()


def discard(path: str) -> None:
    """Remove what a failed command wrote, without hiding why it failed."""
    with contextlib.suppress(OSError):
        remove(path)


def refuse_file(folder: str, title: str) -> None:
    if exists(folder) and not is_folder(folder):
        raise InputError(f"{title} {folder} is a file. Give a folder, or a new name.")


@contextlib.contextmanager
def writing_to(folder: str) -> Iterator[None]:
    """`folder` is one that the user has named, as the message should call it."""
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror or error}. Give a folder that has room and "
            "that you may write to."
        ) from None


def _is_object_store(filesystem: AbstractFileSystem) -> bool:
    return bool(filesystem.async_impl) or filesystem.protocol == "s3"


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # FUSE may have none
            raise


def remove(path: str) -> None:
    """Remove a file, or a folder of files, if it is there. Links are not followed."""

    # Not `rm(recursive=True)`: that reads brackets in a name as a pattern.
    def remove_one(filesystem: AbstractFileSystem, inner: str) -> None:
        is_link = local_path(path) is not None and os.path.islink(inner)
        if is_link or not filesystem.isdir(inner):
            filesystem.rm_file(inner)
            return
        for name in list_names(path):
            remove(join(path, name))
        if not _is_object_store(filesystem) and filesystem.exists(inner):
            filesystem.rmdir(inner)

    with contextlib.suppress(FileNotFoundError):
        with_retries(path, remove_one)
