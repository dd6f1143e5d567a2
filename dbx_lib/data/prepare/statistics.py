"""Decodes every example of a source, and counts what it finds."""

import contextlib
import functools
import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from dbx_lib import console
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.loading.fetching import cut_into_pieces, fetch_in_order
from dbx_lib.data.prepare.looks import Look, inner_values
from dbx_lib.data.prepare.pixels import describe_loss, is_whole
from dbx_lib.data.record import Record
from dbx_lib.data.sources.base import Source
from dbx_lib.data.spark_jobs import OnExecutor, Parallelizer, as_tasks, is_large, run_job
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable import reading, tiff
from dbx_lib.specs import Size
from dbx_lib.targets.base import NOTHING

_WHITE_IS_ZERO = (262, 0)  # a TIFF tag and its value


def _doubt_mask(content: object) -> str | None:
    """It goes on from the mask's name."""
    if not isinstance(content, bytes) or not content.startswith(tiff.MAGIC):
        return None
    with contextlib.suppress(ValueError), reading.decoding():  # only another reader may know it
        tags = getattr(reading.open_image(content), "tag_v2", {})
        if tags.get(_WHITE_IS_ZERO[0]) == _WHITE_IS_ZERO[1]:
            return (
                "stores white as 0, and is read as it looks: a stored 0 is its highest label. If "
                "the stored numbers are meant, swap them with label_map."
            )
    return None


NO_HASH, BLANK_HASH = 0, 1  # of what cannot be decoded, and of a tile of one colour
_ROUNDED = (
    "has more than 8 bits, but is rounded to 8, which is what the sample of the training data has. "
    "Save all pictures at one depth."
)


@dataclass(kw_only=True)
class Statistics:
    values: Counter[int] = field(default_factory=Counter)  # examples or pixels, by stored label
    holders: dict[int, str] = field(default_factory=dict)  # for each of those, an example
    sizes: Counter[Size] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    # Examples that need another setting, which skipping does not supply: the first, and how many.
    misconfigured: str | None = None
    misconfigured_count: int = 0
    hashes: bytearray = field(default_factory=bytearray)  # 8 bytes of each picture's pixels
    doubts: dict[str, str] = field(default_factory=dict)  # each with the first file that raised it
    doubt_counts: Counter[str] = field(default_factory=Counter)
    looks: Counter[Look] = field(default_factory=Counter)
    lookers: dict[Look, str] = field(default_factory=dict)  # for each of those, a picture
    pairs: Counter[tuple[int, ...]] = field(default_factory=Counter)  # masks of just two values
    inner: Counter[int] = field(default_factory=Counter)  # as `values`, of pixels off any edge
    objects: Counter[tuple[int, str]] = field(default_factory=Counter)  # by stored label and size
    no_data: int = 0  # pixels of masks that are ignored for that

    def add(self, other: "Statistics") -> None:
        self.values.update(other.values)
        self.sizes.update(other.sizes)
        for value, name in other.holders.items():
            self.holders.setdefault(value, name)
        self.unreadable += other.unreadable
        self.misconfigured, self.misconfigured_count = (
            self.misconfigured or other.misconfigured,
            self.misconfigured_count + other.misconfigured_count,
        )
        self.hashes += other.hashes
        self.doubts = other.doubts | self.doubts
        self.doubt_counts.update(other.doubt_counts)
        self.looks.update(other.looks)
        for look, name in other.lookers.items():
            self.lookers.setdefault(look, name)
        self.inner.update(other.inner)
        self.pairs.update(other.pairs)
        self.objects.update(other.objects)
        self.no_data += other.no_data

    def picture_hashes(self) -> np.ndarray:
        """By position; `NO_HASH` for what could not be decoded."""
        return np.frombuffer(self.hashes, np.uint64)


def _count_one(decoder: Decoder, position: int, record: Record) -> Statistics:
    try:
        stored = decoder.stored(record)
        image, valid = decoder.pixels(stored)
    except UnreadableError as error:
        return Statistics(unreadable=[str(error)], hashes=bytearray(8))
    except InputError as error:
        return Statistics(misconfigured=str(error), misconfigured_count=1, hashes=bytearray(8))
    label, pixels, no_data = stored.label, np.asarray(image), 0
    inner = (
        decoder.target.count(inner_values(np.asarray(label)))
        if decoder.target.per_pixel
        else NOTHING
    )
    looks = [Look.of(stored.picture, pixels, valid)] if valid is None or valid.any() else []
    if valid is not None and decoder.target.per_pixel:
        label, no_data = np.asarray(label)[valid], int(np.sum(~valid))
    values, counts = (part.tolist() for part in decoder.target.count(label))
    mask_doubt = None if decoder.masks.colors else _doubt_mask(stored.record.label)
    is_rounded = decoder.scaling.dtype == "uint8" and stored.picture.dtype != np.uint8
    if is_rounded:
        is_rounded = not is_whole(replace(decoder.scaling, dtype="float32")(stored.picture).values)
    doubts = [
        (describe_loss(stored.picture, decoder.scaling), record.image_name),
        (_ROUNDED if is_rounded else None, record.image_name),
        (mask_doubt, record.label_name),
    ]
    digest = hashlib.sha256(b"%d" % stored.size[0] + pixels.tobytes()).digest()[:8]
    is_blank = record.tile_size and (pixels == pixels[0, 0]).all()
    return Statistics(
        values=Counter(dict(zip(values, counts, strict=True))),
        holders=dict.fromkeys(values, record.label_name),
        sizes=Counter([stored.size]),
        hashes=bytearray(np.uint64(BLANK_HASH).tobytes() if is_blank else digest),
        doubts={doubt: name for doubt, name in doubts if doubt},
        doubt_counts=Counter(doubt for doubt, _ in doubts if doubt),
        pairs=Counter([tuple(values)] * (len(values) == 2)),
        looks=Counter(looks),
        lookers=dict.fromkeys(looks, record.image_name),
        inner=Counter(dict(zip(*(part.tolist() for part in inner), strict=True))),
        objects=Counter(decoder.target.sizes(label, stored.size)),
        no_data=no_data,
    )


def _count(source: Source, decoder: Decoder, piece: range) -> Statistics:
    stats = Statistics()
    for one in fetch_in_order(source, piece, functools.partial(_count_one, decoder)):
        stats.add(one)
    return stats


def collect_statistics(
    source: Source, decoder: Decoder, parallelizer: Parallelizer, title: str
) -> Statistics:
    stats, pieces = Statistics(), cut_into_pieces(source)
    count = functools.partial(_count, source, decoder)
    large = len(pieces) > 1 and is_large(count=len(source), size=source.total_bytes)
    if context := parallelizer.context(f"Reading {title}", large=large):
        for part in run_job(as_tasks(context, pieces).map(OnExecutor.of(count)).collect):
            stats.add(part)
        return stats
    with console.progress(f"Reading {title}", len(source)) as bar:
        for piece in pieces:
            stats.add(count(piece))
            bar.update(len(piece))
    source.release()
    return stats
