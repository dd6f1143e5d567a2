"""Indexes and reads the Parquet files of any source that is made of them."""

import contextlib
import dataclasses
import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.data.formats import parquet
from dbx_lib.data.formats.delta_log import Version
from dbx_lib.data.order import MAX_LANES, WINDOW_BYTES
from dbx_lib.data.record import MAX_RECORD_BYTES, Cell, Identity, Record, too_large
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import Request, Source, Subset
from dbx_lib.data.sources.fields import (
    CLUTTER_PATH,
    ColumnChoice,
    Columns,
    LabelColumn,
    as_name,
    is_whole_number,
    partitions_of,
)
from dbx_lib.data.sources.shard_index import ShardIndex, describe, index_shards
from dbx_lib.data.sources.sharded import ShardedSource, Shards, reading
from dbx_lib.errors import InputError
from dbx_lib.targets.index import NO_LABEL, Labels
from dbx_lib.targets.sets import ClassSet, as_numbers

_KEPT_FOOTERS = 512


class _File:
    """One file's rows, with the columns of its folders."""

    def __init__(self, path: str, size: int, choice: ColumnChoice) -> None:
        self.path, self._size = path, size
        self.footer = parquet.read_footer(path, size)
        self._own, self._choice = parquet.column_names(self.footer), choice
        self.partitions = {k: v for k, v in partitions_of(path).items() if k not in self._own}
        self.present = [*self._own, *self.partitions]
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        self.group_sizes = np.array([group.num_rows for group in groups], np.int64)

    @property
    def columns(self) -> Columns:
        return self._choice.find(self.present, self.path)

    def rows(self, group: int, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        if own := [name for name in columns if name in self._own]:
            rows = parquet.read_rows(self.path, self._size, self.footer, group, own)
            return (self.partitions | row for row in rows)
        return (self.partitions for _ in range(self.group_sizes[group]))

    def cells(self, column: str | None) -> Iterator[Any]:
        """Nulls where there is no column, and for a damaged row group: reading its rows says so."""
        for group in np.flatnonzero(self.group_sizes).tolist():
            cells: list[Any] = [None] * int(self.group_sizes[group])
            with contextlib.suppress(parquet.DamagedError):
                cells = [row[column] for row in self.rows(group, [column])] if column else cells
            yield from cells

    def column_of_paths(self) -> str | None:
        """The pictures' column, if it holds text."""
        image, stored = self.columns.image, self.footer.schema
        texts = (one.path for one in stored if one.logical_type.type == "STRING")
        return image if image in texts else None

    @property
    def stating_columns(self) -> Sequence[str]:
        """Not the partitions, which a path chooses."""
        return self._own

    def clutter(self) -> list[int]:
        return []


class _DeltaFile(_File):
    """Has the table's columns: the log gives its partitions, and one added since is null."""

    def __init__(
        self, path: str, size: int, choice: ColumnChoice, delta: Version, partitions: dict[str, Any]
    ) -> None:
        super().__init__(path, size, choice)
        self.present, self.partitions = delta.columns, partitions
        own = {name.lower(): name for name in self._own}  # Delta's names ignore case
        self._stored = {n: own[n.lower()] for n in delta.columns if n.lower() in own}

    def rows(self, group: int, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        stored = {n: self._stored[n] for n in columns if n in self._stored.keys() - self.partitions}
        given = {name: self.partitions.get(name) for name in columns}
        for row in super().rows(group, list(stored.values())):
            yield given | {name: row[own] for name, own in stored.items()}

    @property
    def stating_columns(self) -> Sequence[str]:
        return self.present

    def clutter(self) -> list[int]:
        """The numbers of the rows that a snapshot would leave out."""
        groups = np.flatnonzero(self.group_sizes).tolist() if self.columns.are_binary_files else []
        paths = (row["path"] for group in groups for row in self.rows(group, ["path"]))
        return [number for number, path in enumerate(paths) if re.search(CLUTTER_PATH, str(path))]


@dataclass(frozen=True)
class _Scan:
    choice: ColumnChoice
    label_kind: str | None

    def __call__(self, path: str, size: int) -> ShardIndex:
        try:
            file = self._open(path, size)
            return self._index(file) if file.group_sizes.sum() else ShardIndex()
        except parquet.NotParquetError as error:
            return ShardIndex.of_stranger(path, str(error))
        except parquet.DamagedError as error:
            return ShardIndex(problem=f"{path} {error}. Copy or write it again.")

    def _open(self, path: str, size: int) -> _File:
        return _File(path, size, self.choice)

    def _index(self, file: _File) -> ShardIndex:
        columns, groups = file.columns, np.flatnonzero(file.group_sizes).tolist()
        label_column = columns.labels[0]
        where = f"The column '{', '.join(columns.labels)}' of {file.path}"
        column, parents = LabelColumn(self.label_kind, where), set[str]()
        rows = (row for group in groups for row in file.rows(group, columns.labels))
        clutter = set(file.clutter())
        for number, row in enumerate(rows):
            column.add(label := None if number in clutter else columns.label_in(row))
            if column.is_complete:
                break
            if columns.labels_are_folders and label and len(parents) < 2:
                parents.add(row[label_column].rsplit("/", 2)[0])
        labels, names = column.result(), parquet.class_names(file.footer, label_column)
        if labels and names and labels.width and self.label_kind == ClassSet.kind:
            # The Hub's lists hold the classes' numbers.
            labels = as_numbers(labels, where)
        held = [parquet.held_bytes(file.footer, group, columns.all()) for group in groups]
        return ShardIndex(
            counts=file.group_sizes,
            labels=labels,
            facts={
                "bytes": sum(held),
                "largest": max(held),
                "parents": sorted(parents),
                "class_names": names,
                "is_partitioned": label_column in file.partitions,
                "clutter": sorted(clutter),
                "list_length": column.list_length,
                "stating": fields.stating_fields(file.stating_columns, columns.all()),
            },
        )


@dataclass(frozen=True)
class _DeltaScan(_Scan):
    folder: str
    delta: Version

    def __call__(self, path: str, size: int) -> ShardIndex:
        with reading(path, self.delta):
            return super().__call__(path, size)

    def _open(self, path: str, size: int) -> _File:
        name = path.removeprefix(storage.join(self.folder, ""))
        return _DeltaFile(path, size, self.choice, self.delta, self.delta.partitions_of(name))


def _with_numbered_partitions(indexes: list[ShardIndex], known: Sequence[str]) -> list[ShardIndex]:
    """Folder names are text, and Spark takes them for numbers if all of them are."""
    classes = [index.labels for index in indexes if index.facts.get("is_partitioned")]
    names = [name for part in classes if part for name in part.names or ()]
    if set(names) <= set(known) or not all(map(is_whole_number, names)):
        return indexes

    def numbered(index: ShardIndex) -> ShardIndex:
        if not (index.facts.get("is_partitioned") and index.labels and index.labels.names):
            return index
        number = int(index.labels.names[0].removesuffix(".0"))
        labels = np.where(index.labels.values == NO_LABEL, NO_LABEL, number)
        return dataclasses.replace(index, labels=Labels(labels))

    return list(map(numbered, indexes))


def _noted_names(shards: Shards, indexes: list[ShardIndex], request: Request) -> list[str] | None:
    """They are of no use where the training data or the task knows none of them."""
    noted = {tuple(names) for index in indexes if (names := index.facts.get("class_names"))}
    if len(noted) > 1:
        raise InputError(f"The files in {shards.folder} name their classes differently. Part them.")
    names, known = list(next(iter(noted), ())), request.class_names
    if not all(index.labels and not index.labels.names for index in indexes if index.counts.sum()):
        return None
    if len(names) < request.target.least_classes:  # it is the name of the pictures' folder
        return None
    is_useful = not set(names).isdisjoint(known) if known else not request.is_numbered
    return names if is_useful and not all(map(is_whole_number, names)) else None


def open_row_groups(
    shards: Shards, choice: ColumnChoice, roots: tuple[str, ...], request: Request
) -> Source:
    titles = request.check_columns(choice.label_column)
    if shards.delta:
        scan: _Scan = _DeltaScan(choice, request.label_kind, shards.folder, shards.delta)
        indexes = index_shards(shards, scan, request)
    else:
        indexes = index_shards(shards, _Scan(choice, request.label_kind), request)
        indexes = _with_numbered_partitions(indexes, request.class_names or ())
    counts = [int(index.counts.sum()) for index in indexes]
    largest = max((index.facts.get("largest", 0) for index in indexes), default=0)
    notes = []
    if is_staged := largest > WINDOW_BYTES // MAX_LANES:
        notes.append(
            f"Row groups of up to {largest >> 20} MiB are more than a worker shuffles at once, so "
            "it stages them on its local disk. `dbx-lib pack` writes small ones."
        )
    if len(parents := sorted({p for index in indexes for p in index.facts.get("parents", ())})) > 1:
        notes.append(
            f"Each file's own folder is taken for its class, in {parents[0]} and {parents[1]} "
            "alike. If the class is another folder, add a 'label' column."
        )
    names = titles if len(titles) > 1 else _noted_names(shards, indexes, request)
    source = _RowGroups(
        block_sizes=np.concatenate([np.zeros(0, np.int64), *(index.counts for index in indexes)]),
        example_bytes=sum(index.facts.get("bytes", 0) for index in indexes) // max(1, sum(counts)),
        notes=tuple(notes),
        is_staged=is_staged,
        shards=shards,
        shard_starts=np.cumsum([0, *counts]),
        choice=choice,
        roots=roots,
        **describe(shards, indexes, counts, request, names),
    )
    starts = zip(source.shard_starts.tolist(), indexes, strict=False)
    clutter = [start + row for start, index in starts for row in index.facts.get("clutter", ())]
    return Subset.of(source, np.delete(np.arange(len(source)), clutter)) if clutter else source


class _Memo(dict):
    """Arrives empty in another process."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memo, ()


@dataclass(frozen=True, kw_only=True, eq=False)
class _RowGroups(ShardedSource):
    choice: ColumnChoice
    roots: tuple[str, ...]  # where a relative path may start
    files: _Memo = dataclasses.field(default_factory=_Memo)
    found_roots: _Memo = dataclasses.field(default_factory=_Memo)

    def read(self, positions: Sequence[int]) -> list[Record]:
        shard, path, first = self.locate(positions[0])
        places = [f"row {position - first} of {path}" for position in positions]
        try:
            with reading(path, self.shards.delta):
                columns, rows = self._rows(shard, [position - first for position in positions])
        except parquet.DamagedError as error:
            problem = f"is in a row group that {error}. Copy or write the file again."
            return [Record.damaged(Identity(one), f"The {one} {problem}") for one in places]
        return [
            self._record(columns, *parts) for parts in zip(positions, places, rows, strict=True)
        ]

    def cells(self, positions: Sequence[int]) -> list[Cell]:
        shard, path, first = self.locate(positions[0])
        with contextlib.suppress(parquet.DamagedError), reading(path, self.shards.delta):
            columns, rows = self._rows(shard, [position - first for position in positions])
            if all(isinstance(row[columns.image], bytes) for row in rows):
                return [row[columns.image] for row in rows]
        return list(super().cells(positions))

    def texts(self, column: str | None) -> Iterator[str]:
        for file in self._filled_files():
            id_fields = file.columns.id_fields
            name = fields.stored_as(column, file.present) if column else id_fields.own_name
            name = fields.require_name(name or file.column_of_paths(), file.present, file.path)
            yield from map(fields.as_text, file.cells(name))

    def ids(self) -> Iterator[str]:
        for file in self._filled_files():
            yield from map(as_name, file.cells(next(iter(file.columns.id_fields.ids), None)))

    def _filled_files(self) -> Iterator[_File]:
        return map(self._open, np.flatnonzero(np.diff(self.shard_starts)).tolist())

    def _open(self, shard: int) -> _File:
        path, (name, size, _) = self.shards.path(shard), self.shards.files[shard]
        if delta := self.shards.delta:
            return _DeltaFile(path, size, self.choice, delta, delta.partitions_of(name))
        return _File(path, size, self.choice)

    def _rows(self, shard: int, numbers: list[int]) -> tuple[Columns, list[dict[str, Any]]]:
        if (file := self.files.get(shard)) is None:
            if len(self.files) >= _KEPT_FOOTERS:
                self.files.clear()
            file = self._open(shard)
            self.files[shard] = file
        ends, columns = np.cumsum(file.group_sizes), file.columns
        if ends[-1:].sum() != self.shard_starts[shard + 1] - self.shard_starts[shard]:
            raise InputError(f"{file.path} has changed during the run. Restore it.")
        group = int(np.searchsorted(ends, numbers[0], side="right"))
        size = int(file.group_sizes[group])
        if len(numbers) == size:
            return columns, list(file.rows(group, columns.with_ids()))
        rows = self.stage.read(
            (shard, group),
            lambda: map(pickle.dumps, file.rows(group, columns.with_ids())),
            [number - int(ends[group]) + size for number in numbers],
        )
        return columns, list(map(pickle.loads, rows))

    def _record(self, columns: Columns, position: int, place: str, row: dict[str, Any]) -> Record:
        identity = columns.id_fields.identify(place, row.get)
        image = self._cell(row[columns.image], columns.image, place)
        if isinstance(image, bytes) and len(image) > MAX_RECORD_BYTES:
            return Record.damaged(identity, too_large(identity.text))
        title = columns.labels[0]
        label: Any = (
            self.labels.at(position) if self.labels else self._cell(row[title], title, place)
        )
        label_name = label if isinstance(label, str) else f"'{title}' of {identity.text}"
        if isinstance(image, str):
            identity = columns.id_fields.identify(place, row.get, image)
        return Record(
            image=image,
            identity=identity,
            label=label,
            label_name=label_name,
            shape=fields.shape_of(columns.sides, image, row.get),
        )

    def _cell(self, cell: Any, column: str, place: str) -> Any:
        if isinstance(cell, str) and max(map(len, cell.split("/"))) < 256 and len(cell) < 2048:
            listed = self.shards.listed
            return storage.pin_unlisted(self._anchor(cell, column), listed) if cell else None
        if cell is not None and not isinstance(cell, bytes | np.ndarray):
            raise InputError(
                f"The column '{column}' holds {repr(cell)[:60]} in {place}. Name a column of "
                "binary data, of arrays or of paths; decode base64 text first."
            )
        return cell

    def _anchor(self, path: str, column: str) -> str:
        if storage.is_absolute(path):
            return path
        # Once a file is found, its root is the column's: a look-up each would double the requests.
        for root in () if column in self.found_roots or len(self.roots) == 1 else self.roots:
            if storage.exists(storage.absolute(path, root)):
                return storage.absolute(path, self.found_roots.setdefault(column, root))
        return storage.absolute(path, self.found_roots.get(column, self.roots[0]))
