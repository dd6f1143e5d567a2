"""Has Spark's executors write a DataFrame as Parquet shards.

Rows are placed and ordered by a hash of their content, so the shards, and with them the run, do
not depend on the cluster's size or on how the DataFrame was partitioned. PyArrow does the writing,
because Spark's own writer renames files, and knows no fsspec store.
"""

import functools
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import functions, types

from dbx_lib import storage
from dbx_lib.data.formats import parquet
from dbx_lib.data.parallel.spark_jobs import OnExecutor, Parallelizer, run_job
from dbx_lib.data.sources import fields, same_rows
from dbx_lib.data.sources.columns import CLUTTER_PATH, NULL_PARTITION, ColumnChoice
from dbx_lib.data.sources.delta_place import as_regex
from dbx_lib.data.sources.shard_listing import find_shards
from dbx_lib.errors import InputError

SHARD_BYTES = 64 * 2**20
GROUP_BYTES = 2**20
_HASH = "_dbx_lib_hash"


def _column(name: str) -> Any:
    return functions.col("`" + name.replace("`", "``") + "`")


def _bytes_in(column: Any, kind: Any) -> Any:
    if isinstance(kind, types.StructType):
        return sum(_bytes_in(column[field.name], field.dataType) for field in kind.fields)
    if isinstance(kind, types.ArrayType):
        if isinstance(kind.elementType, types.ArrayType):
            return _bytes_in(functions.flatten(column), kind.elementType)
        return 4 * functions.greatest(functions.size(column), functions.lit(0))
    if isinstance(kind, types.BinaryType | types.StringType):
        return functions.coalesce(functions.octet_length(column), functions.lit(0))
    return functions.lit(8)


def in_partitions(rows: Any, patterns: dict[str, str]) -> Any:
    for name, pattern in patterns.items():
        text = functions.coalesce(_column(name).cast("string"), functions.lit(NULL_PARTITION))
        rows = rows.where(text.rlike(as_regex(pattern)))
    return rows


def prepare_snapshot(
    rows: Any, choice: ColumnChoice, group_column: str | None, title: str
) -> Callable[[str], list[str]]:
    """Check the columns, and return the function that writes the shards to a folder."""
    columns = choice.find(rows.columns, title[0].upper() + title[1:] if " " in title else title)
    if columns.are_binary_files:
        rows = rows.where(~_column("path").rlike(CLUTTER_PATH))
    kept = [fields.require_name(group_column, rows.columns, title)] if group_column else []
    rows = rows.select(*map(_column, dict.fromkeys([*columns.all(), *kept])))
    for field in rows.schema.fields:
        if isinstance(field.dataType, types.UserDefinedType | types.MapType):
            raise InputError(
                f"The column '{field.name}' of {title} is a {field.dataType.simpleString()}. "
                "Make it an array, for a vector with pyspark.ml.functions.vector_to_array."
            )
    return functools.partial(_write, rows, title)


def check_same_rows(
    rows: Any, choice: ColumnChoice, folder: str, parallelizer: Parallelizer
) -> None:
    """Unlike a table's name, a DataFrame says nothing of whether it is the one that was copied."""
    if choice.find(rows.columns, "The DataFrame").are_binary_files:
        rows = rows.where(~_column("path").rlike(CLUTTER_PATH))
    columns = same_rows.columns_of(kept := find_shards(folder))
    if {*columns} <= {*rows.columns}:
        given = same_rows.sum_of_dataframe(rows.select(*map(_column, columns)))
        if given == same_rows.sum_of_shards(kept, columns, parallelizer):
            return
    raise same_rows.other_rows("DataFrame", folder)


def _write(rows: Any, title: str, folder: str) -> list[str]:
    row_bytes: Any = sum(_bytes_in(_column(f.name), f.dataType) for f in rows.schema.fields)
    try:
        count, size = rows.agg(functions.count(functions.lit(1)), functions.sum(row_bytes)).first()
    except Exception as error:  # the first time that the user's query runs
        lines = [line.strip() for line in str(error).splitlines() if not re.match(r"\s+at ", line)]
        raise InputError(f"Spark cannot compute {title}: {' '.join(lines)[:800]}") from error
    if not count:
        raise InputError(f"There are no rows in {title}. Check its filters.")
    write = functools.partial(_write_shard, folder, max(1, GROUP_BYTES * count // max(1, size)))
    hashed = rows.withColumn(_HASH, functions.xxhash64(*map(_column, rows.columns)))
    shards = hashed.repartition(max(1, -(-size // SHARD_BYTES)), _HASH)
    receipts = shards.mapInArrow(functools.partial(_task, OnExecutor.of(write)), "receipt binary")
    names = run_job(lambda: [pickle.loads(row.receipt) for row in receipts.collect()])
    return sorted(filter(None, names))


def _task(write: OnExecutor, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield pa.RecordBatch.from_pydict({"receipt": [pickle.dumps(write(list(batches)))]})


def _write_shard(folder: str, group_rows: int, batches: list[pa.RecordBatch]) -> str | None:
    from pyspark import TaskContext

    if not sum(map(len, batches)):
        return None
    table = pa.Table.from_batches(batches).sort_by(_HASH).drop([_HASH]).combine_chunks()
    task: Any = TaskContext.get()
    name = f"part-{task.partitionId():05d}.parquet"
    groups = (table.slice(start, group_rows) for start in range(0, len(table), group_rows))
    with tempfile.TemporaryFile() as file:
        parquet.write_tables(file, groups, table.schema)
        storage.remove(path := storage.join(folder, name))  # a task may be tried again
        storage.write_file(path, file)
    return name
