"""Parquet through PyArrow: footers, a row group's cells as Python values, and writing."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dbx_lib import storage
from dbx_lib.errors import InputError, StoreError
from dbx_lib.targets.cells import SparkVector

MAGIC = b"PAR1"
_BATCH_BYTES, _LONGEST_VECTOR = 4 << 20, 1 << 24
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class DamagedError(Exception):
    """The bytes are there, and are not what Parquet prescribes."""


class NotParquetError(DamagedError):
    """The file does not even begin as Parquet does."""


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (InputError, StoreError, FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DamagedError(f"is damaged ({str(error).strip()})") from None


def read_footer(path: str, size: int) -> pq.FileMetaData:
    """In two exact reads. PyArrow would fetch 64 KiB, which may be the whole file."""
    tail = storage.read_range(path, max(0, size - 8), size)
    start = size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != MAGIC or start < len(MAGIC):
        began_well = storage.read_range(path, 0, min(size, len(MAGIC))) == MAGIC
        raise (
            DamagedError("is cut short") if began_well else NotParquetError("is not a Parquet file")
        )
    with _parsing():
        return _parse_footer(storage.read_range(path, start, size))


def _parse_footer(content: bytes) -> pq.FileMetaData:
    try:
        return pq.read_metadata(pa.BufferReader(content))
    except pa.ArrowInvalid:
        # A writer may note Arrow types that are newer than this PyArrow, as `deltalake` does with
        # binary views. Under another key the note is passed over, and Parquet's own types do.
        footer = pq.read_metadata(
            pa.BufferReader(content.replace(b"ARROW:schema", b"other:schema"))
        )
        if not re.fullmatch(rb"[\w+/]+=*", (footer.metadata or {}).get(b"other:schema", b"")):
            raise  # a whole note is base64
        return footer


def column_names(footer: pq.FileMetaData) -> list[str]:
    with _parsing():
        names = list(footer.schema.to_arrow_schema().names)
    if len(set(names)) < len(names):
        raise DamagedError(f"has two columns of one name, among {', '.join(names)}")
    return names


def class_names(footer: pq.FileMetaData, column: str) -> list[str] | None:
    """Those that Hugging Face's `datasets` has noted for a `ClassLabel`."""
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        noted = json.loads(footer.schema.to_arrow_schema().metadata[b"huggingface"])
        feature = noted["info"]["features"][column]
        names = [str(name) for name in _class_label(feature)["names"]]
        return names if len(set(names)) == len(names) > 0 else None
    return None


def _class_label(feature: Any) -> Any:
    """Within any lists, and within an object that has a box too."""
    if isinstance(feature, list):
        return _class_label(feature[0])
    inner = (key for key in ("feature", "category", "category_id", "label") if key in feature)
    return _class_label(feature[key]) if (key := next(inner, None)) else feature


def held_bytes(footer: pq.FileMetaData, group: int, columns: Sequence[str]) -> int:
    """About what these columns of a row group take in memory."""
    chunks = map(footer.row_group(group).column, range(footer.num_columns))
    return sum(
        max(chunk.total_uncompressed_size, 4 * chunk.num_values)
        for chunk in chunks
        if any(f"{chunk.path_in_schema}.".startswith(f"{column}.") for column in columns)
    )


def read_rows(
    path: str, size: int, footer: pq.FileMetaData, group: int, columns: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A row group's rows, with only a few megabytes in memory at a time."""
    rows = footer.row_group(group).num_rows
    batch_rows = max(1, _BATCH_BYTES * rows // max(1, held_bytes(footer, group, columns)))
    with _parsing():
        file = pq.ParquetFile(
            storage.open_reader(path, size, buffer_bytes=1),
            metadata=footer,
            buffer_size=_BATCH_BYTES,
            pre_buffer=False,
        )
        # A column of repeated pictures is small in the file however many rows it has.
        for batch in file.iter_batches(min(batch_rows, 1024), [group], columns, use_threads=False):
            cells = [cells_of(batch.column(name)) for name in columns]
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


def cells_of(column: pa.Array) -> list[Any]:
    if isinstance(column, pa.ExtensionArray):
        cells = cells_of(column.storage)
        if isinstance(column.type, pa.FixedShapeTensorType):
            return [cell if cell is None else cell.reshape(column.type.shape) for cell in cells]
        return cells
    if isinstance(column.type, _LISTS):
        return [_array(cell.values) if cell.is_valid else None for cell in column]
    cells = column.to_pylist()
    return [cell and _picture(cell) for cell in cells] if pa.types.is_struct(column.type) else cells


def _array(values: pa.Array) -> np.ndarray | list[object] | None:
    """None for rows of unequal length, and a list for anything but numbers."""
    shape = [len(values)]
    while isinstance(values.type, _LISTS):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            return None
        shape, values = shape + lengths, values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    if array.dtype == np.int8:  # Spark has no unsigned byte
        array = array.view(np.uint8)
    return array.reshape(shape) if array.dtype.kind in "biuf" else values.to_pylist()


def _picture(cell: dict[str, Any]) -> object:
    if "nChannels" in cell:  # Spark's `image` source: blue first, and -1 for what it cannot read
        shape = (cell["height"], cell["width"], cell["nChannels"])
        if min(shape) < 1 or len(cell["data"]) != np.prod(shape):
            return None
        return np.frombuffer(cell["data"], np.uint8).reshape(shape)[..., 2::-1]
    if cell.keys() == {"type", "size", "indices", "values"}:
        return _vector(cell)
    if cell.keys() == {"bytes", "path"}:  # Hugging Face's data sets
        return cell["bytes"] or cell["path"]
    return cell


def _vector(cell: dict[str, Any]) -> np.ndarray | None:
    """Spark's, dense or sparse."""
    values, places = np.array(cell["values"] or [], np.float64), cell["indices"]
    if places is not None:
        size = cell["size"] or 0
        if (
            size > _LONGEST_VECTOR
            or len(places) != len(values)
            or not all(0 <= n < size for n in places)
        ):
            return None
        values = np.bincount(np.array(places, np.int64), values, size).astype(np.float64)
    return values.view(SparkVector)


def write_tables(file: IO[bytes], tables: Iterator[pa.Table], schema: pa.Schema) -> None:
    """A row group each. Statistics and dictionaries of pictures would only bloat the footer."""
    options = {"use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(file, schema, compression="snappy", **options) as writer:
        for table in tables:
            writer.write_table(table, row_group_size=len(table))
