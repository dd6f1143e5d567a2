"""Decides whether a DataFrame or a converter still has the rows of a run's snapshot of it.

Rows are known by the sum of their digests, which depends on neither their order nor their files.
"""

import functools
import hashlib
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dbx_lib.data.formats import parquet
from dbx_lib.data.sources.sharded import Shards
from dbx_lib.data.spark_jobs import OnExecutor, Parallelizer, is_large, run_job
from dbx_lib.errors import InputError


def _as_bytes(cell: Any) -> bytes:
    if isinstance(cell, np.ndarray):
        return repr(cell.shape).encode() + cell.tobytes()
    return cell if isinstance(cell, bytes) else str(cell).encode(errors="replace")


def _sum(rows: Iterable[Iterable[Any]]) -> int:
    cells = (b"".join(hashlib.sha256(_as_bytes(cell)).digest() for cell in row) for row in rows)
    return sum(int.from_bytes(hashlib.sha256(row).digest()) for row in cells)


def columns_of(shards: Shards) -> list[str]:
    return parquet.column_names(parquet.read_footer(shards.path(0), shards.files[0].size))


def _sum_of_shard(shards: Shards, columns: list[str], number: int) -> int:
    path, size = shards.path(number), shards.files[number].size
    footer = parquet.read_footer(path, size)
    groups = (
        parquet.read_rows(path, size, footer, n, columns) for n in range(footer.num_row_groups)
    )
    return _sum(row.values() for group in groups for row in group)


def sum_of_shards(shards: Shards, columns: list[str], parallelizer: Parallelizer) -> int:
    count = len(shards.files)
    large = is_large(count=count, size=sum(file.size for file in shards.files))
    of_one = functools.partial(_sum_of_shard, shards, columns)
    return sum(parallelizer.map(of_one, range(count), "Comparing the rows", large=large))


def _sum_of_batches(batches: Iterator[pa.RecordBatch]) -> int:
    return sum(_sum(zip(*map(parquet.cells_of, one.columns), strict=True)) for one in batches)


def _task(add: OnExecutor, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield pa.RecordBatch.from_pydict({"sum": [pickle.dumps(add(batches))]})


def sum_of_dataframe(rows: Any) -> int:
    sums = rows.mapInArrow(functools.partial(_task, OnExecutor.of(_sum_of_batches)), "sum binary")
    return sum(run_job(lambda: [pickle.loads(row.sum) for row in sums.collect()]))


def other_rows(title: str, snapshot: str) -> InputError:
    run_dir = snapshot.rsplit("/", 2)[0]
    return InputError(
        f"The {title} has other rows than the run began with, which are in {snapshot}. To train "
        "on the new rows, use a new run folder. To go on with the old ones, give "
        f"{run_dir}/experiment.yaml as the experiment."
    )
