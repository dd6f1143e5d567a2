"""A file system like a Volume, only stricter: each file is written once, from start to end."""

import errno
import io
import os

import fsspec
from fsspec.implementations.local import LocalFileSystem


class _WriteOnly(io.RawIOBase):
    def __init__(self, file):
        self._file = file

    def write(self, content):
        if StrictStore.room is not None and len(content) > StrictStore.room:
            self._file.write(content[: StrictStore.room])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._file.write(content)

    def close(self):
        self._file.close()
        super().close()


class StrictStore(LocalFileSystem):
    protocol = "strict"
    room = None  # the size of the largest file that still fits

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("strict://"))

    def open(self, path, mode="rb", **options):
        if mode == "wb":
            return _WriteOnly(io.FileIO(self._strip_protocol(path), "x"))
        if mode != "rb":
            raise OSError(errno.ENOTSUP, f"no mode {mode}")
        return super().open(path, mode, **options)

    def mv(self, *paths, **options):
        raise OSError(errno.ENOTSUP, "no renaming")

    mv_file = rename = move = mv


def strict_url(path):
    fsspec.register_implementation("strict", StrictStore, clobber=True)
    return f"strict://{path}"
