"""Rewrites a source as shuffled shards of equal length. Spark and one process write the same."""

import functools
import io
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Literal, NamedTuple, cast

import cv2
import numpy as np
from PIL import Image

from dbx_lib import console, extras, storage
from dbx_lib.data.decode import rasters
from dbx_lib.data.decode.decoder import Stored
from dbx_lib.data.decode.example import resize
from dbx_lib.data.formats import tfrecord
from dbx_lib.data.loading.fetching import cut_into_pieces, fetch_in_order
from dbx_lib.data.order import share
from dbx_lib.data.prepare.sampling import sample_positions
from dbx_lib.data.record import Identity, Record
from dbx_lib.data.scratch.staging import Spool
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.fields import PACKED_FILE, PACKED_NAME
from dbx_lib.data.spark_jobs import OnExecutor, Parallelizer, as_tasks, is_large, run_job
from dbx_lib.data.split import Split, refusal
from dbx_lib.errors import UnreadableError
from dbx_lib.portable.scaling import Scaling
from dbx_lib.portable.stored import StoredPicture, Units, has_bands_first
from dbx_lib.portable.tiff import NO_DATA_TAG
from dbx_lib.redaction import redact
from dbx_lib.specs import Size
from dbx_lib.targets import Target


def encode_photo(image: Any, format: str, **options: Any) -> bytes:
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    # Without the original's metadata, whose orientation has been applied.
    image, buffer = Image.frombytes(image.mode, image.size, image.tobytes()), io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def has_gaps(picture: StoredPicture) -> bool:
    """Whether some pixels may have no data, which only a TIFF can say."""
    if picture.no_data is not None or picture.valid is not None or picture.has_alpha:
        return True
    return picture.dtype.kind == "f" and not np.isfinite(picture.array()).all()


def encode_values(picture: StoredPicture, size: Size) -> bytes:
    """As a PNG where it was a photo, and else as an `.npz` file where that cannot be misread."""
    values, valid, buffer = picture.array(), picture.valid, io.BytesIO()
    if size != values.shape[:2] and has_gaps(picture):  # blending would smear the no-data value
        nearest = np.ix_(
            *(
                (np.arange(n) * 2 + 1) * have // (2 * n)
                for n, have in zip(size, values.shape, strict=False)
            )
        )
        values, valid = values[nearest], None if valid is None else valid[nearest]
    elif size != values.shape[:2]:
        exact = np.asarray(resize(values.astype(np.float32), size))
        values = (exact if values.dtype.kind == "f" else np.rint(exact)).astype(values.dtype)
    if picture.is_photo and values.dtype == np.uint8:
        return encode_photo(values[..., 0] if values.shape[2] == 1 else values, "PNG")
    if picture.is_photo and values.shape[2] == 4:  # so that its last band stays alpha
        return cv2.imencode(".png", values[..., [2, 1, 0, 3]])[1].tobytes()
    if not has_gaps(picture) and not has_bands_first(values.shape) and values.shape[2] <= 32:
        np.savez_compressed(buffer, values)
        return buffer.getvalue()
    extras.require("tifffile")
    import tifffile

    bands, blank = values.shape[2], picture.no_data
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(
            values if bands > 1 else values[..., 0],
            photometric="minisblack",
            planarconfig="contig" if bands > 1 else None,
            extrasamples=[0] * (bands - 2) + [2 * picture.has_alpha] if bands > 1 else None,
            extratags=[] if blank is None else [(NO_DATA_TAG, "s", 0, f"{blank:.17g}", True)],
            compression="zlib",
            metadata=None,
        )
        if valid is not None:
            writer.write(
                valid, photometric="mask", subfiletype=4, compression="zlib", metadata=None
            )
    return buffer.getvalue()


def _in_units(picture: StoredPicture, scaling: Scaling) -> StoredPicture:
    """With the values that the packed `pixel_range` speaks of, since shards state no units."""
    assert scaling.units
    stored, valid = picture.array(), scaling.select(picture).valid
    factors = {
        band: scaling.units.of_bands([n]) for n, band in enumerate(scaling.bands or (1, 2, 3), 1)
    }
    own, values = picture.units or Units(), stored.astype(np.float32)
    for band in factors.keys() & range(1, stored.shape[2] + 1):
        values[..., band - 1] = own.of_bands([band]).convert(stored[..., band - 1], factors[band])
    if (dtype := np.dtype(scaling.range_types[0])).kind != "f":
        limits = np.iinfo(dtype)
        values = np.rint(np.nan_to_num(values)).clip(limits.min, limits.max).astype(dtype)
    return replace(picture, values=values, valid=valid, no_data=None, units=None)


Format = Literal["parquet", "tfrecord"]
# The example's fields, and its number under `_GROUP`; or why the example was skipped.
Row = dict[str, Any] | str
_GROUP = ""  # which is no field's title
_OWN_FIELDS = ("image", "label", "name", "id", PACKED_NAME, PACKED_FILE)

SHARD_BYTES = 128 * 2**20
GROUP_BYTES = 2**20
JPEG_QUALITY = 95


@dataclass(frozen=True, kw_only=True)
class Known:
    """What packed data must keep of its examples. Each list is by position in the split."""

    files: Sequence[str | None]  # below the source's folder, where the pictures are files
    names: Sequence[str]  # which `leave_out` and `validation_groups.pattern` go by
    ids: Sequence[str]
    groups: np.ndarray | None
    columns: Mapping[str, Sequence[str]]  # that of `validation_groups`, if it has one

    @functools.cached_property
    def titles(self) -> list[str]:
        """Of the fields that hold text."""
        own = (fields.renamed(title) if title in _OWN_FIELDS else title for title in self.columns)
        return [*_OWN_FIELDS[2:], *own]

    def texts(self, position: int, record: Record) -> dict[str, str]:
        name, file, tile = (
            record.image_name,
            self.files[position],
            record.identity.tile if record.tile_size else None,
        )
        own_id, file = (x and Identity(x, tile=tile).text for x in (self.ids[position], file or ""))
        own = (own_id, self.names[position], file or name)
        texts = [redact(text) if "://" in text else text for text in own]
        texts = [redact(name), *texts, *(cells[position] for cells in self.columns.values())]
        return dict(zip(self.titles, map(storage.storable, texts), strict=True))


class Shard(NamedTuple):
    """What became of one shard's rows."""

    groups: list[int | None]  # of those that were written
    skipped: list[str]  # why the others were not


@dataclass(frozen=True, kw_only=True)
class Packer:
    split: Split
    known: Known
    format: Format
    size: Size | None
    shorter_side: int | None
    lossless: bool

    @property
    def keeps_values(self) -> bool:
        """Whether arrays keep their depth and bands, or are plain enough to become PNG files."""
        return not self.split.decoder.scaling.keeps_photos

    def row(self, position: int, record: Record) -> Row:
        try:
            stored = self.split.decoder.stored(record)
        except UnreadableError as error:
            if not self.split.skip_unreadable:
                raise refusal(error) from None
            return str(error)
        target = self.split.target
        target.check_values(target.count(stored.label)[0].tolist(), record.label_name)
        size = self._size_for(stored.size)
        return {
            "image": self._image(stored, size),
            "label": self._label(stored, size),
            **self.known.texts(position, record),
            _GROUP: None if self.known.groups is None else int(self.known.groups[position]),
        }

    def _size_for(self, size: Size) -> Size:
        if self.shorter_side and self.shorter_side < min(size):
            height, width = (round(side * self.shorter_side / min(size)) for side in size)
            return height, width
        return self.size or size

    def _image(self, stored: Stored, size: Size) -> bytes:
        original, picture = stored.record.image, stored.picture
        is_file = isinstance(original, bytes) and (
            picture.is_photo or rasters.is_image_file(original)
        )
        scaling = self.split.decoder.scaling
        if scaling.pixel_range and scaling.converts(scaling.units_of(picture)):
            return encode_values(_in_units(picture, scaling), size)
        if is_file and size == stored.size:
            return cast(bytes, original)
        if self.keeps_values or has_gaps(picture):
            return encode_values(picture, size)
        image = resize(self.split.decoder.pixels(stored).values, size)
        if is_file and cast(bytes, original)[:2] == b"\xff\xd8" and not self.lossless:
            return encode_photo(image, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        return encode_photo(image, "PNG")

    def _label(self, stored: Stored, size: Size) -> object:
        """A mask's file stays as it is, if that gives the same values."""
        original, decoder = stored.record.label, self.split.decoder
        is_unchanged = size == stored.size and not (decoder.masks.colors or decoder.masks.snap)
        if is_unchanged and isinstance(original, bytes) and rasters.is_image_file(original):
            return original
        return self.split.target.packed(stored.label, size, self.split.source.labels)

    def count_shards(self) -> int:
        """Enough for each to be about `SHARD_BYTES`, judged from a sample."""
        source = self.split.source
        sample = sample_positions(source)
        rows = fetch_in_order(source, sample[:: max(1, len(sample) // 50)], self.row)
        sizes = [_bytes_in(row) for row in rows if not isinstance(row, str)] or [0]
        return min(len(source), max(1, round(len(source) * np.mean(sizes) / SHARD_BYTES)))

    def write_shard(self, path: str, rows: Iterable[Row]) -> Shard:
        shard = Shard([], [])

        def whole() -> Iterator[dict[str, Any]]:
            for row in rows:
                if isinstance(row, Exception):
                    raise row
                if isinstance(row, str):
                    shard.skipped.append(row)
                else:
                    shard.groups.append(row.pop(_GROUP))
                    yield row

        with tempfile.TemporaryFile() as file:
            if self.format == "tfrecord":
                file.writelines(tfrecord.frame(tfrecord.serialise(row)) for row in whole())
            else:
                _write_parquet(file, whole(), self.split.target, self.known.titles)
            storage.remove(path)  # a task may be tried again
            storage.write_file(path, file)
        return shard


def _bytes_in(row: dict[str, Any]) -> int:
    return sum(len(value) for value in row.values() if isinstance(value, bytes | str))


def _write_parquet(
    file: IO[bytes], rows: Iterable[dict[str, Any]], target: Target, texts: list[str]
) -> None:
    import pyarrow as pa

    from dbx_lib.data.formats import parquet

    schema = pa.schema(
        {"image": pa.binary(), "label": target.packed_type(), **dict.fromkeys(texts, pa.string())}
    )

    def groups() -> Iterator[pa.Table]:
        group, size = [], 0
        for row in rows:
            group.append(row)
            if (size := size + _bytes_in(row)) >= GROUP_BYTES:
                yield pa.Table.from_pylist(group, schema)
                group, size = [], 0
        if group:
            yield pa.Table.from_pylist(group, schema)

    parquet.write_tables(file, groups(), schema)


def pack_split(
    packer: Packer, paths: list[str], *, seed: int, parallelizer: Parallelizer, title: str
) -> list[Shard]:
    """Write a shard to each path."""
    source, total = packer.split.source, len(packer.split)
    slots = np.random.RandomState(seed).permutation(total)  # by position
    large = is_large(count=total, size=source.total_bytes)
    if context := parallelizer.context(f"Packing {title}", large=large):
        pieces = [(piece, slots[piece.start : piece.stop]) for piece in cut_into_pieces(source)]
        read = OnExecutor.of(functools.partial(_read_piece, packer))
        write = OnExecutor.of(lambda n, rows: packer.write_shard(paths[n], (r for _, r in rows)))
        job = (
            as_tasks(context, pieces)
            .flatMap(lambda piece: read.pairs(piece, error_key=0))
            .repartitionAndSortWithinPartitions(
                len(paths), lambda slot: ((slot + 1) * len(paths) - 1) // total
            )
            .mapPartitionsWithIndex(lambda number, rows: [write(number, rows)])
        )
        return list(run_job(job.collect))

    with console.progress(f"Packing {title}", total) as bar:

        def pickled() -> Iterator[bytes]:
            for row in fetch_in_order(source, range(total), packer.row):
                bar.update()
                yield pickle.dumps(row)

        spool, positions, shards = Spool(pickled()), np.argsort(slots), []
    source.release()
    for number, path in enumerate(paths):
        own = share(total, rank=number, world_size=len(paths))
        shards.append(packer.write_shard(path, (pickle.loads(spool[positions[s]]) for s in own)))
    return shards


def _read_piece(packer: Packer, piece: tuple[range, np.ndarray]) -> Iterator[tuple[int, Row]]:
    positions, slots = piece
    rows = fetch_in_order(packer.split.source, positions, packer.row)
    yield from zip(slots.tolist(), rows, strict=True)
