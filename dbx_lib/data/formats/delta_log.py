"""A Delta table's log, through `deltalake`: the newest version's files, and what they mean."""

import bisect
import contextlib
import json
import re
import tempfile
import urllib.parse
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from dbx_lib import extras, storage
from dbx_lib.data.spark_jobs import in_threads
from dbx_lib.errors import first_line

if TYPE_CHECKING:
    from deltalake import DeltaTable

PartitionValue = str | int | float | None

LOG = "_delta_log"
_ENTRY = re.compile(r"(\d{20})\..*(?:json|parquet)")
# With any other reader feature, a file's rows may not be the table's. The first two are only
# switched on by default: what counts is whether they are in use.
_KNOWN_FEATURES = {
    *("deletionVectors", "columnMapping", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("variantType", "variantType-preview"),
}


class NotInPlaceError(Exception):
    """Only Spark can read these rows correctly. The message says why, as a clause."""


class DataFile(NamedTuple):
    name: str  # relative to the table's folder
    size: int
    partitions: dict[str, PartitionValue]  # of the columns that the file itself leaves out


@dataclass(frozen=True, kw_only=True)
class Version:
    table_id: str  # the same wherever the table is moved
    number: int
    columns: list[str]
    partition_columns: list[str]
    files: list[DataFile]  # by name
    obstacle: str | None = None  # to reading the files directly, as a clause

    def partitions_of(self, name: str) -> dict[str, PartitionValue]:
        return self.files[bisect.bisect_left(self.files, name, key=lambda f: f.name)].partitions


def is_table(folder: str) -> bool:
    return bool(storage.list_names(storage.join(folder, LOG)))


def read_newest(folder: str) -> Version:
    if not extras.is_installed("deltalake"):
        raise NotInPlaceError("deltalake is not installed, which dbx-lib[delta] brings")
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    # From a copy, since `deltalake` knows no fsspec store and would look for its own credentials.
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(storage.join(folder, LOG), storage.join(copy, LOG))
        try:
            return _describe(DeltaTable(copy))
        except DeltaError as error:
            raise NotInPlaceError(f"deltalake cannot read its log ({first_line(error)})") from None


def _copy_log(log: str, copy: str) -> None:
    """From its last checkpoint on."""
    start = 0
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # only a hint
        start = int(json.loads(storage.read_bytes(f"{log}/_last_checkpoint"))["version"])
    entries = filter(None, map(_ENTRY.fullmatch, storage.list_names(log)))
    names = [entry[0] for entry in entries if int(entry[1]) >= start]
    names += [f"_sidecars/{name}" for name in storage.list_names(f"{log}/_sidecars")]

    def copy_one(name: str) -> None:
        storage.write_bytes(f"{copy}/{name}", storage.read_bytes(f"{log}/{name}"))

    list(in_threads(copy_one, names))


def _describe(table: "DeltaTable") -> Version:
    import pyarrow as pa

    actions, metadata = pa.table(table.get_add_actions()), table.metadata()
    wanted = {"path", "size_bytes", "partition", "deletion_vector"}
    rows = actions.select([name for name in actions.column_names if name in wanted]).to_pylist()
    files = (
        DataFile(
            urllib.parse.unquote(row["path"]),
            row["size_bytes"],
            {name: _plain(value) for name, value in (row.get("partition") or {}).items()},
        )
        for row in rows
    )
    return Version(
        table_id=str(metadata.id),
        number=table.version(),
        columns=[field.name for field in table.schema().fields],
        partition_columns=metadata.partition_columns,
        files=sorted(files, key=lambda file: file.name),
        obstacle=_find_obstacle(table, rows),
    )


def _plain(value: object) -> PartitionValue:
    """As JSON can hold it: a date becomes text."""
    return value if isinstance(value, int | float | None) else str(value)


def _find_obstacle(table: "DeltaTable", rows: list[dict[str, Any]]) -> str | None:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _KNOWN_FEATURES):
        return f"it has the reader feature {unknown[0]}"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        return "it uses column mapping"
    # Where `deltalake` does not tell, a file may have one.
    if "deletionVectors" in features and any(row.get("deletion_vector", True) for row in rows):
        return "it has deletion vectors, so its files hold rows that were deleted"
    if any(re.match(r"/|[A-Za-z][\w+.-]*:/|(.*/)?\.\./", row["path"]) for row in rows):
        return "it has files outside its folder, as a shallow clone does"
    return None
