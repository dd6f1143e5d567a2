"""A Spark DataFrame or table. Executors write it once to a snapshot, which a run goes on using."""

import os
import posixpath
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from dbx_lib import console
from dbx_lib.config.schema import to_plain
from dbx_lib.data.sources.base import Request, Source, object_is_gone
from dbx_lib.data.sources.parquet import ColumnSettings
from dbx_lib.data.sources.shard_listing import find_shards
from dbx_lib.errors import InputError, first_line


def _is_dataframe(value: object) -> bool:
    return hasattr(type(value), "mapInArrow")


@dataclass(frozen=True, kw_only=True)
class Table(ColumnSettings):
    object_keys: ClassVar[tuple[str, ...]] = ("dataframe",)

    type: Literal["table"] = "table"  # whatever Spark reads, such as a Delta table
    name: str | None = None  # the table's name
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
        workspace, title = request.workspace, self.name or "the DataFrame"
        origin = {"type": "table", "name": self.name, **to_plain(vars(self.choice))}
        origin |= {"group_column": request.group_column} if request.group_column else {}
        if folder := workspace.find_snapshot(request.snapshot, origin):
            console.say(
                f"Using the run's snapshot of {title}, in {folder}. Rows that have changed since "
                "need a new run folder."
            )
        else:
            from dbx_lib.data.sources.table_snapshot import prepare_snapshot

            write = prepare_snapshot(self._rows(request), self.choice, request.group_column, title)
            console.say(f"Writing a snapshot of {title} to {workspace.folder}.")
            folder = workspace.take_snapshot(origin, write)
        source = self.open_shards(find_shards(folder), request, root=os.getcwd())
        return replace(source, snapshot=posixpath.basename(folder))

    def _rows(self, request: Request) -> Any:
        if self.name is None:
            if not self.objects():
                raise object_is_gone("dataframe")
            return self.dataframe
        if (session := request.workspace.parallelizer.find_spark(True)) is None:
            raise InputError(
                f"The table {self.name} needs Spark, which a worker does not have. Call "
                "dbx_lib.train on the driver, or save the table as Parquet there."
            )
        from pyspark.errors import PySparkException

        try:
            return session.table(self.name)
        except PySparkException as error:
            reason = first_line(error)
            raise InputError(f"Spark cannot read the table {self.name}: {reason}") from None
