"""TFRecord files of `tf.train.Example`, compressed or not."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats import tfrecord
from dbx_lib.data.formats.tfrecord import Features
from dbx_lib.data.record import MAX_RECORD_BYTES, Cell, Identity, Record, too_large
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import ContainerSettings, Request, Source
from dbx_lib.data.sources.fields import IdFields, LabelColumn, as_name
from dbx_lib.data.sources.shard_index import ShardIndex, describe, index_shards
from dbx_lib.data.sources.sharded import ShardedSource, Shards, find_shards, reading
from dbx_lib.errors import InputError
from dbx_lib.targets.index import Labels
from dbx_lib.targets.sets import ClassSet

# Indexes and reads TFRecord files. The index has each record's place, so a read is a seek.

# Part of the order's definition, like all block sizes.
BLOCK_BYTES = 2**20
_RECORDS_TO_FIND_KEYS = 100
_id_fields = functools.lru_cache(64)(IdFields.find)  # each record has keys of its own


def _frames(path: str, size: int, *, compressed: bool) -> Iterator[bytes]:
    file = storage.open_reader(path, size)
    return tfrecord.read_frames(file, compressed=compressed, limit=MAX_RECORD_BYTES)


def _features(framed: bytes) -> Features | str:
    if (payload := tfrecord.unframe(framed)) is None:
        return "does not match its checksum"
    try:
        return Features(payload)
    except ValueError as error:
        return str(error)


@dataclass(frozen=True)
class Scan:
    image_key: str
    label_key: str
    shape: fields.Sides | None
    label_kind: str | None

    def __call__(self, path: str, size: int) -> ShardIndex:
        head = storage.read_range(path, 0, min(size, tfrecord.HEADER_BYTES))
        compression = tfrecord.compression_of(head)
        where, lengths, problem = f"'{self.label_key}' in {path}", array("q"), None
        column, keys = LabelColumn(self.label_kind, where), set[str]()
        try:
            for framed in _frames(path, size, compressed=bool(compression)):
                lengths.append(len(framed))
                is_early = len(lengths) <= _RECORDS_TO_FIND_KEYS
                if column.is_complete and not is_early:
                    continue
                label = None
                if not isinstance(features := _features(framed), str):
                    keys.update(features.by_key if is_early else ())
                    label = features.get(
                        self.label_key, [] if self.label_kind == ClassSet.kind else None
                    )
                if len(lengths) == _RECORDS_TO_FIND_KEYS:
                    self._check_keys(keys, path)
                column.add(label)
        except OverflowError:
            problem = too_large(f"Record {len(lengths)} of {path}")
        except tfrecord.FramingError as error:
            if not lengths and not isinstance(error, tfrecord.CutShortError):
                return ShardIndex.of_stranger(path, "is not a TFRecord file")
            problem = f"{path} {error} after {len(lengths)} record(s). Copy or write it again."
            if size < tfrecord.HEADER_BYTES:
                return ShardIndex.of_stranger(path, "is too short to be a TFRecord file")
        self._check_keys(keys, path)
        return ShardIndex(
            counts=np.array(lengths, np.int64),
            labels=column.result(),
            problem=problem,
            facts={
                "compression": compression,
                "list_length": column.list_length,
                "stating": fields.stating_fields(sorted(keys), (self.image_key, self.label_key)),
            },
        )

    def record(self, place: str, framed: bytes, labels: Labels | None, position: int) -> Record:
        if isinstance(features := _features(framed), str):
            return Record.damaged(
                Identity(place), f"The {place} {features}. Copy or write the file again."
            )
        keys = features.by_key
        identity = self.id_fields(features).identify(place, features.get)
        image = features.get(self.image_key)
        label = labels.at(position) if labels else features.get(self.label_key)
        if isinstance(image, list) or isinstance(label, list):
            return Record.damaged(
                identity, f"The {place} has several pictures or masks. Store one."
            )
        sides = self.shape or fields.find_sides(None, keys, place)
        return Record(
            image=image,
            identity=identity,
            label=label,
            label_name=f"'{self.label_key}' of {identity.text}",
            shape=fields.shape_of(sides, image, features.get),
        )

    def id_fields(self, features: Features) -> IdFields:
        return _id_fields(frozenset(features.by_key), (self.image_key, self.label_key))

    def check_keys_of(self, framed: bytes, path: str) -> None:
        if not isinstance(features := _features(framed), str):
            self._check_keys(set(features.by_key), path)

    def _check_keys(self, keys: set[str], path: str) -> None:
        if keys:  # else every record is damaged, and each will say so
            fields.require(self.image_key, "image_key", keys, path)
            fields.require(self.label_key, "label_key", keys, path)
            fields.find_sides(self.shape, keys, path)


def open_records(
    shards: Shards, scan: Scan, request: Request, stored_names: Sequence[str] | None = None
) -> tuple[Source, list[int]]:
    """The source, and how many records each shard has."""
    indexes = index_shards(shards, scan, request)
    compressions = [index.facts.get("compression") for index in indexes]
    blocks = [
        _blocks(index.counts, whole=bool(compression))
        for index, compression in zip(indexes, compressions, strict=True)
    ]
    counts = [len(index.counts) for index in indexes]
    offsets = np.cumsum(np.concatenate([[0], *(index.counts for index in indexes)]), dtype=np.int64)
    notes = [
        f"{kind} files cannot seek, so each worker inflates those that it reads onto its local "
        "disk. `dbx-lib pack` writes shards that need no staging."
        for kind in sorted(set(filter(None, compressions)))
    ]
    source = _Records(
        block_sizes=np.concatenate([np.zeros(0, np.int64), *blocks]),
        example_bytes=int(offsets[-1]) // max(1, sum(counts)),
        notes=tuple(notes),
        is_staged=any(compressions),
        shards=shards,
        shard_starts=np.cumsum([0, *counts]),
        offsets=offsets,
        compressed=tuple(map(bool, compressions)),
        scan=scan,
        **describe(shards, indexes, counts, request, stored_names),
    )
    return source, counts


def _blocks(lengths: np.ndarray, *, whole: bool) -> np.ndarray:
    if whole:
        return np.array([len(lengths)])
    return np.unique((np.cumsum(lengths) - lengths) // BLOCK_BYTES, return_counts=True)[1]


@dataclass(frozen=True, kw_only=True, eq=False)
class _Records(ShardedSource):
    offsets: np.ndarray  # of each record and of the end, as if the shards were one inflated file
    compressed: tuple[bool, ...]
    scan: Scan

    def _frames_at(self, positions: Sequence[int]) -> list[bytes]:
        shard, path, first = self.locate(positions[0])
        with reading(path):
            if self.compressed[shard]:
                count = int(self.shard_starts[shard + 1]) - first
                numbers = [position - first for position in positions]
                return self.stage.read(shard, lambda: self._inflate(shard, count), numbers)
            return list(self._seek(path, int(self.offsets[first]), positions))

    def cells(self, positions: Sequence[int]) -> Iterator[Cell]:
        for features in map(_features, self._frames_at(positions)):
            image = None if isinstance(features, str) else features.get(self.scan.image_key)
            yield None if isinstance(image, list) else image

    def read(self, positions: Sequence[int]) -> list[Record]:
        (_, path, first), frames = self.locate(positions[0]), self._frames_at(positions)
        records = [
            self.scan.record(f"record {position - first} of {path}", framed, self.labels, position)
            for position, framed in zip(positions, frames, strict=True)
        ]
        if any(record.problem for record in records):
            storage.check_unchanged(path)
        return records

    def texts(self, column: str | None) -> Iterator[str]:
        for path, features in self._all_features():
            if isinstance(features, str):
                raise InputError(f"A record of {path} {features}. Copy or write the file again.")
            keys = frozenset(features.by_key)
            name = fields.stored_as(column, keys) if column else _id_fields(keys, ()).own_name
            yield fields.as_text(features.get(fields.require_name(name, keys, path)))

    def ids(self) -> Iterator[str]:
        def id_of(features: Features | str) -> str | None:
            if isinstance(features, str):
                return None
            keys = self.scan.id_fields(features).ids
            return as_name(features.get(keys[0])) if keys else None

        found = (id_of(features) for _, features in self._all_features())
        first = [*itertools.islice(found, _RECORDS_TO_FIND_KEYS)]
        if all(text is None for text in first):  # which spares reading all the files
            return itertools.repeat("", len(self))
        return (text or "" for text in itertools.chain(first, found))

    def _all_features(self) -> Iterator[tuple[str, Features | str]]:
        """With the path of each record's file."""
        for shard, count in enumerate(np.diff(self.shard_starts).tolist()):
            path, size = self.shards.path(shard), self.shards.files[shard].size
            frames = _frames(path, size, compressed=self.compressed[shard])
            yield from ((path, _features(framed)) for framed in itertools.islice(frames, count))

    def _inflate(self, shard: int, count: int) -> Iterator[bytes]:
        def frames() -> Iterator[bytes]:
            with contextlib.suppress(tfrecord.FramingError, OverflowError):
                size = self.shards.files[shard].size
                yield from _frames(self.shards.path(shard), size, compressed=True)

        # What has gone missing since the index was built then fails its checksum.
        return itertools.islice(itertools.chain(frames(), itertools.repeat(b"")), count)

    def _seek(self, path: str, origin: int, positions: Sequence[int]) -> Iterator[bytes]:
        starts = self.offsets[positions] - origin
        stops = self.offsets[np.add(positions, 1)] - origin
        # One request spans a gap that is no longer than the record after it.
        cuts = np.flatnonzero(starts[1:] - stops[:-1] > (stops - starts)[1:]) + 1
        for begins, ends in zip(np.split(starts, cuts), np.split(stops, cuts), strict=True):
            base = int(begins[0])
            content = storage.read_range(path, base, int(ends[-1]))
            yield from (content[a - base : b - base] for a, b in zip(begins, ends, strict=True))


@dataclass(frozen=True, kw_only=True)
class TFRecord(ContainerSettings):
    type: Literal["tfrecord"] = "tfrecord"  # records of `tf.train.Example`: plain, GZIP or ZLIB
    path: Location  # a file, a folder or a pattern
    image_key: str = "image"  # the feature that holds the picture
    label_key: str = "label"  # the feature that holds the label

    def open(self, request: Request) -> Source:

        scan = Scan(self.image_key, self.label_key, self.shape, request.label_kind)
        return open_records(find_shards(self.path), scan, request)[0]
