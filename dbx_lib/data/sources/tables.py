"""Parquet files, tables and DataFrames. A run goes on with its rows, though a table changes."""

import os
import posixpath
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from dbx_lib import console
from dbx_lib.config.schema import Location, to_plain
from dbx_lib.data.formats.delta_log import NotInPlaceError
from dbx_lib.data.scratch.workspace import SNAPSHOT
from dbx_lib.data.sources.base import ContainerSettings, Request, Source, object_is_gone
from dbx_lib.data.sources.boxed import BoxSettings
from dbx_lib.data.sources.delta import find_pin, open_in_place, or_through_spark
from dbx_lib.data.sources.delta_place import Place, find_by_path, for_spark, path_in
from dbx_lib.data.sources.fields import ColumnChoice
from dbx_lib.data.sources.row_groups import open_row_groups
from dbx_lib.data.sources.sharded import Shards, find_shards
from dbx_lib.errors import InputError, first_line
from dbx_lib.redaction import redact_setting


@dataclass(frozen=True, kw_only=True)
class TableOpener:
    name: str | None  # in a catalog, or a path; None for a DataFrame
    dataframe: Any = None
    choice: ColumnChoice
    roots: tuple[str, ...]  # where a relative path in a column may start
    request: Request
    may_mix_splits: bool = True

    @property
    def _title(self) -> str:
        return redact_setting(self.name or "the DataFrame")

    def open(self) -> Source:
        request, name = self.request, self._title if path_in(self.name or "") else self.name
        origin = {"type": "table", "name": name, **to_plain(vars(self.choice))}
        origin |= {"group_column": request.group_column} if request.group_column else {}
        origin |= {"where": sorted(request.where.given)} if request.where.given else {}
        if folder := request.workspace.find_snapshot(request.snapshot, origin):
            if self.dataframe is not None:
                from dbx_lib.data.sources.table_snapshot import check_same_rows

                check_same_rows(self.dataframe, self.choice, folder, request)
            console.say(
                f"Using the run's snapshot of {self._title}, in {folder}. Rows that have changed "
                "since need a new run folder."
            )
            return self._open_snapshot(folder)
        if self.name is None:
            if self.dataframe is None:
                raise object_is_gone("dataframe")
            return self._take_snapshot(self.dataframe, origin, "")
        place, kept = None, find_pin(request.workspace, request.snapshot)
        try:
            if (path := path_in(self.name)) and not (kept and kept.name == self.name):
                place = _find_place(path)
            if (request.snapshot or "").startswith(SNAPSHOT):  # whose rows have another order
                raise NotInPlaceError("the run began on a snapshot")
            return open_in_place(
                self.name,
                place,
                kept,
                self.choice,
                self.roots,
                request,
                may_mix_splits=self.may_mix_splits,
            )
        except NotInPlaceError as error:
            why = f" It cannot be read in place, because {error}."
        return self._take_snapshot(self._rows(self.name, place, why), origin, why)

    def _rows(self, name: str, place: Place | None, why: str) -> Any:
        try:
            session = self.request.workspace.parallelizer.find_spark(True)
        except InputError as error:
            raise InputError(f"The table {name} needs Spark.{why} {error}") from None
        if session is None:
            raise InputError(
                f"The table {name} needs Spark, which a worker does not have.{why} Call "
                "dbx_lib.train on the driver, or save the table as Parquet there."
            )
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException

        from dbx_lib.data.sources.table_snapshot import in_partitions

        path = place.folder if place else path_in(name) if not name.endswith("`") else None
        try:
            rows = session.table(f"delta.`{for_spark(path).replace('`', '``')}`" if path else name)
            return in_partitions(rows, place.partitions) if place else rows
        except (PySparkException, Py4JError) as error:
            reason = first_line(error).rstrip(".")
            # Where the name is unknown, why it is not read in place is beside the point.
            advice = f"{why} A snapshot needs a Spark that has Delta Lake." if path_in(name) else ""
            raise InputError(f"Spark cannot read the table {name}: {reason}.{advice}") from None

    def _take_snapshot(self, rows: Any, origin: dict[str, Any], why: str) -> Source:
        from dbx_lib.data.sources.table_snapshot import prepare_snapshot

        workspace = self.request.workspace
        write = prepare_snapshot(rows, self.choice, self.request, self._title)
        console.say(f"Writing a snapshot of {self._title} to {workspace.folder}.{why}")
        return self._open_snapshot(workspace.take_snapshot(origin, write))

    def _open_snapshot(self, folder: str) -> Source:
        source = open_row_groups(find_shards(folder), self.choice, self.roots, self.request)
        return replace(source, snapshot=posixpath.basename(folder))


def _find_place(path: str) -> Place:
    with or_through_spark("its files cannot be listed"):
        place = find_by_path(path)
    if place is None:
        raise NotInPlaceError(f"this machine sees no Delta table at {path}")
    return place


# Parquet files, whoever wrote them. A row group is a block.


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(BoxSettings, ContainerSettings):
    image_column: str = "image"  # the column of files' bytes, arrays or paths
    label_column: str | tuple[str, ...] = "label"  # the column of labels, or a list of several
    root: Location | None = None  # the folder at which relative paths in the columns start

    @property
    def choice(self) -> ColumnChoice:
        return ColumnChoice(self.image_column, self.label_column, self.shape)

    def roots_of(self, folder: str) -> tuple[str, ...]:
        return (self.root,) if self.root else (folder, posixpath.dirname(folder))

    def open_shards(self, shards: Shards, request: Request) -> Source:
        from dbx_lib.data.sources.row_groups import open_row_groups

        return open_row_groups(shards, self.choice, self.roots_of(shards.folder), request)


@dataclass(frozen=True, kw_only=True)
class Parquet(ColumnSettings):
    type: Literal["parquet"] = "parquet"  # Parquet files, as Spark, PyArrow or pandas writes them
    path: Location  # a file, a folder, a pattern, or a Delta table's folder

    def open(self, request: Request) -> Source:
        if (place := find_by_path(self.path)) is None:
            return self.open_shards(find_shards(self.path), request)

        return TableOpener(
            name=self.path,
            choice=self.choice,
            roots=self.roots_of(place.folder),
            request=request,
            may_mix_splits=self.path != place.folder or bool(request.where.given),
        ).open()


# A Spark DataFrame or table. A run goes on with the same rows, though the table changes.


def _is_dataframe(value: object) -> bool:
    return hasattr(type(value), "mapInArrow")


@dataclass(frozen=True, kw_only=True)
class Table(ColumnSettings):
    object_keys: ClassVar[tuple[str, ...]] = ("dataframe",)

    type: Literal["table"] = "table"  # whatever Spark reads, such as a Delta table
    name: str | None = None  # the table's name, or the absolute path of a Delta table
    dataframe: object = None  # or else, in Python, a Spark DataFrame

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        return cls(dataframe=value) if type(value).__name__ == "DataFrame" else None

    def check(self) -> None:
        super().check()
        if (self.name is None) == (self.dataframe is None):
            raise InputError("Give the table's 'name', or in Python a 'dataframe', but not both.")
        if self.objects() and not _is_dataframe(self.dataframe):
            kind = f"{type(self.dataframe).__module__}.{type(self.dataframe).__name__}"
            raise InputError(
                f"'dataframe' takes a Spark DataFrame, not a {kind}. Convert it with "
                "spark.createDataFrame, or save it as Parquet."
            )

    def open(self, request: Request) -> Source:

        return TableOpener(
            name=self.name,
            dataframe=self.objects().get("dataframe"),
            choice=self.choice,
            roots=(self.root or os.getcwd(),),
            request=request,
        ).open()
