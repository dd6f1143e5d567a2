"""Parquet files, whoever wrote them. A row group is a block."""

from dataclasses import dataclass
from typing import Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import ContainerSettings, Request, Source
from dbx_lib.data.sources.columns import ColumnChoice
from dbx_lib.data.sources.shard_listing import Shards, find_shards


@dataclass(frozen=True, kw_only=True)
class ColumnSettings(ContainerSettings):
    image_column: str = "image"  # the column of files' bytes, arrays or paths
    label_column: str = "label"  # the column of labels
    root: Location | None = None  # the folder at which relative paths in the columns start

    @property
    def choice(self) -> ColumnChoice:
        return ColumnChoice(self.image_column, self.label_column, self.shape)

    def open_shards(self, shards: Shards, request: Request, root: str | None = None) -> Source:
        from dbx_lib.data.sources.row_groups import open_row_groups

        return open_row_groups(shards, self.choice, self.root or root, request)


@dataclass(frozen=True, kw_only=True)
class Parquet(ColumnSettings):
    type: Literal["parquet"] = "parquet"  # Parquet files, as Spark, PyArrow or pandas writes them
    path: Location  # a file, a folder or a pattern

    def open(self, request: Request) -> Source:
        return self.open_shards(find_shards(self.path), request)
