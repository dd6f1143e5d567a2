"""Where the driver keeps what it derives from data: indexes, and snapshots of what has no files."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping

from dbx_lib import storage
from dbx_lib.data.formats.delta_log import Version
from dbx_lib.data.scratch import manifest
from dbx_lib.data.spark_jobs import Parallelizer
from dbx_lib.errors import InputError, StoreError

_CACHE_VARIABLE = "DBX_LIB_CACHE_DIR"
# A snapshot is a copy of rows. A pin only lists a Delta version's files, and is kept alike.
SNAPSHOT, PIN = "snapshot", "delta"
_SNAPSHOT = re.compile(rf"({SNAPSHOT}|{PIN})-[0-9a-f]{{12}}")


def _cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return storage.absolute(os.environ.get(_CACHE_VARIABLE) or f"{home}/dbx-lib")


class Workspace:
    """`folder` is one that every worker can read.

    With `keeps_indexes` they go there too, and so outlive the driver's machine. `is_driver` says
    that other processes will read the data, and that this one may not take a GPU.
    """

    def __init__(
        self,
        folder: str,
        parallelizer: Parallelizer | None = None,
        *,
        keeps_indexes: bool = False,
        is_driver: bool = True,
    ) -> None:
        self.folder, self.is_driver = folder, is_driver
        self.parallelizer = parallelizer or Parallelizer()
        self._index_home = folder if keeps_indexes else _cache_folder()
        self._new: list[str] = []
        self.has_trained = False  # if so, its data must open as it did then
        self.is_a_runs = keeps_indexes  # if so, a later call may go on with what is kept here
        self.delta_versions: dict[str, Version] = {}  # by folder, so all splits have the same

    def find_index(self, name: str) -> Iterator[bytes]:
        for folder in dict.fromkeys((self.folder, _cache_folder())):
            with contextlib.suppress(OSError):
                yield storage.read_bytes(storage.join(folder, name))

    def keep_index(self, name: str, content: bytes) -> None:
        path = storage.join(self._index_home, name)
        with contextlib.suppress(OSError):  # it can be built again
            if not storage.exists(path) or storage.read_bytes(path) != content:
                storage.remove(path)
                storage.write_bytes(path, content)

    def find_snapshot(self, name: str | None, origin: Mapping[str, object] | None) -> str | None:
        """The folder of the snapshot `name`, if it is whole, and of `origin` where one is given."""
        folder = storage.join(self.folder, name or "")
        record = manifest.read(folder) if name and _SNAPSHOT.fullmatch(name) else None
        return folder if record and origin in (None, record["origin"]) else None

    def take_snapshot(
        self, origin: Mapping[str, object], write: Callable[[str], list[str]], kind: str = SNAPSHOT
    ) -> str:
        """`write` fills the folder that it is given, and returns the files' names."""
        folder = storage.join(self.folder, f"{kind}-{secrets.token_hex(6)}")
        self._new.append(folder)
        try:
            manifest.begin(folder)
            manifest.finish(folder, write(folder), origin=origin)
        except StoreError:
            raise
        except OSError as error:
            raise InputError(
                f"Cannot write a snapshot of the data to {self.folder}: {error}. "
                "Give a folder that has room and that you may write to."
            ) from None
        return folder

    def keep_snapshots(self, names: Collection[str]) -> None:
        """Remove all others, which earlier attempts took and never saved a checkpoint on."""
        self._new.clear()
        for name in storage.list_names(self.folder):
            if _SNAPSHOT.fullmatch(name) and name not in names:
                storage.remove(storage.join(self.folder, name))

    def discard_new_snapshots(self) -> None:
        with contextlib.suppress(OSError):
            for folder in self._new:
                storage.remove(folder)
            if self._new and not storage.list_names(self.folder):
                storage.remove(self.folder)
        self._new.clear()
