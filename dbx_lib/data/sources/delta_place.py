"""Which Delta table, and which of its partitions, a path or a catalog's name means."""

import fnmatch
import os
import posixpath
import re
import urllib.parse
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from dbx_lib import storage
from dbx_lib.data.formats import delta_log
from dbx_lib.data.formats.delta_log import NotInPlaceError, PartitionValue, Version
from dbx_lib.data.formats.names import find_split
from dbx_lib.data.sources.fields import NULL_PARTITION
from dbx_lib.data.sources.sharded import split_pattern
from dbx_lib.errors import InputError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_ALL_FILES = ("*", "**", "*.parquet")
_DETAILS = "# Detailed Table Information"


@dataclass(frozen=True)
class Place:
    folder: str
    partitions: dict[str, str] = field(default_factory=dict)  # by column, a value or a pattern

    def select(self, version: Version) -> Version:
        """By the log's values, since a file's folders need not be named after them."""
        if unknown := sorted(self.partitions.keys() - set(version.partition_columns)):
            raise InputError(
                f"The Delta table {self.folder} is not partitioned by '{unknown[0]}', but by: "
                f"{', '.join(version.partition_columns) or 'nothing'}. To choose rows by another "
                "column, give a view or a DataFrame."
            )
        wanted = {name: re.compile(as_regex(text)) for name, text in self.partitions.items()}
        files = [
            file
            for file in version.files
            if all(regex.match(_as_text(file.partitions[name])) for name, regex in wanted.items())
        ]
        return replace(version, files=files)


def as_regex(pattern: str) -> str:
    """That Python and Spark read alike. A value is also taken as it is, brackets and all."""
    return rf"^(?:{re.escape(pattern)}\Z|{fnmatch.translate(pattern)})"


def _as_text(value: PartitionValue) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return NULL_PARTITION if value is None else str(value)


def find_splits(version: Version) -> dict[str, str]:
    """By split, its partition, such as `split=val`. Nothing unless the files are of several."""
    for column in version.partition_columns:
        names = sorted({f"{column}={_as_text(file.partitions[column])}" for file in version.files})
        if len(found := {split[0]: name for name in names if (split := find_split(name))}) > 1:
            return found
    return {}


def find_by_path(path: str) -> Place | None:
    """None unless `path` is a table's folder, or partitions in it."""
    folder, parts = split_pattern(path)
    if storage.exists(folder) and not storage.is_folder(folder):
        return None
    while not delta_log.is_table(folder):
        if "=" not in posixpath.basename(folder):
            return None
        folder, parts = posixpath.dirname(folder), [posixpath.basename(folder), *parts]
    pairs = [part.partition("=") for part in parts if part not in _ALL_FILES]
    if not all(sign for _, sign, _ in pairs):
        raise InputError(
            f"{folder} is a Delta table, whose files' names say nothing of their rows. Give its "
            f"folder, or a partition such as {folder}/split=train."
        )
    unquote = urllib.parse.unquote
    return Place(folder, {unquote(name): unquote(text) for name, _, text in pairs})


def path_in(name: str) -> str | None:
    """The path that stands for a table's name, alone or as in delta.`/path`."""
    if quoted := re.fullmatch(r"(?i)delta\.`((?:[^`]|``)+)`", name):
        name = quoted[1].replace("``", "`")
        if name.startswith("/") and "DATABRICKS_RUNTIME_VERSION" in os.environ:
            name = f"dbfs:{name}"  # as Spark takes it there
    return storage.absolute(name) if storage.is_absolute(name) else None


def for_spark(folder: str) -> str:
    if folder.startswith(("/dbfs/", "/Volumes/")):
        return f"dbfs:{folder.removeprefix('/dbfs')}"
    return f"file:{folder}" if folder.startswith("/") else folder


def find_in_catalog(session: "SparkSession", name: str) -> Place:
    if "@" in name:
        raise NotInPlaceError("its name asks for an earlier version")
    rows = session.sql("DESCRIBE TABLE EXTENDED IDENTIFIER(:name)", args={"name": name}).collect()
    titles = [row[0] for row in rows]
    # The rows above are the table's columns, of which one may be called Location.
    details = (
        {row[0]: row[1] for row in rows[titles.index(_DETAILS) :]} if _DETAILS in titles else {}
    )
    if (kind := details.get("Type", "VIEW")) not in ("MANAGED", "EXTERNAL"):
        raise NotInPlaceError(f"it is a {kind.lower().replace('_', ' ')}")
    if details.get("Provider", "").lower() != "delta":
        raise NotInPlaceError("it is not a Delta table")
    if "Row Filter" in details or "# Column Masks" in titles:
        raise NotInPlaceError("it has a row filter or a column mask, which only Spark applies")
    location = details["Location"]
    for folder in map(storage.absolute, (location, urllib.parse.unquote(location))):
        if delta_log.is_table(folder):  # some catalogs escape the location, and others do not
            return Place(folder)
    raise NotInPlaceError(f"this machine does not see its files in {location}")
