"""A source whose examples are the tiles of another's pictures.

Tiles and blocks depend only on the pictures' sizes and bands, so every format trains alike.
"""

import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from dbx_lib import console, storage
from dbx_lib.config.schema import Must, Settings
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.image_files import photo_size
from dbx_lib.data.decode.masks import StoredMask
from dbx_lib.data.decode.scenes import OpenScenes, open_windows, read_window
from dbx_lib.data.record import Identity, Record, fetch
from dbx_lib.data.scratch.staging import Stage
from dbx_lib.data.sources.base import Source
from dbx_lib.data.spark_jobs import in_threads
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable import tiff
from dbx_lib.portable.reading import without_bits
from dbx_lib.portable.stored import GeoTag, StoredPicture
from dbx_lib.portable.tiling import Windows
from dbx_lib.specs import Size

MAX_TILES = 100_000_000
# Part of the order's definition: a block is whole rows of tiles, and at least this many.
_BLOCK_TILES = 64
# Part of the stored fingerprint's definition.
_SAMPLED_TILES, _SAMPLED_PICTURES, _DECODED_TILES = 256, 8, 4000
_LEAST_BLENDED_OVERLAP = 0.25
_PICTURES_A_READ = 16


@dataclass(frozen=True, kw_only=True)
class Tiling(Settings):
    # The share of a side that neighbouring training tiles have in common.
    overlap: Annotated[float, Must("between 0 and 0.9", lambda value: 0 <= value <= 0.9)] = 0.0

    @property
    def prediction_overlap(self) -> float:
        return min(max(self.overlap, _LEAST_BLENDED_OVERLAP), 0.5)


class Measured(NamedTuple):
    identity: Identity
    size: Size  # (0, 0) if it cannot be read
    label_name: str = ""
    windowed: tuple[str | None, str | None] = (None, None)  # the picture's path and the mask's
    problem: str | None = None
    place: tuple[GeoTag, ...] = ()  # the picture's coordinates

    @property
    def name(self) -> str:
        return self.identity.text


def _measure_one(decoder: Decoder, record: Record) -> Measured:
    try:
        if record.problem or record.image is None or record.label is None:
            record.fetched()
        paths = [cell if isinstance(cell, str) else None for cell in (record.image, record.label)]
        image = open_windows(paths[0], record.image_name)
        mask = open_windows(paths[1], record.label_name, as_mask=not decoder.masks.colors)
        place = image.georeference if image else ()
        if image:
            size = image.size
        elif isinstance(cell := fetch(record.image), bytes) and cell[:3] in (
            b"\xff\xd8\xff",
            b"\x89PN",
        ):
            size = photo_size(cell, record.image_name)
        else:
            whole = decoder.read_picture(replace(record, image=cell))
            size, place = (whole.shape[0], whole.shape[1]), whole.georeference
        if isinstance(record.label, tuple):
            decoder.read_label(record, size)
        if mask:
            decoder.check_fit(record, (size, place), (mask.size, mask.georeference))
    except UnreadableError as error:
        return Measured(record.identity, (0, 0), problem=str(error))
    windowed = (paths[0] if image else None, paths[1] if mask else None)
    return Measured(record.identity, size, record.label_name, windowed, place=place)


def measure_pictures(source: Source, decoder: Decoder) -> list[Measured]:
    """From the files' headers, where they tell."""

    def measure(positions: range) -> list[Measured]:
        return [_measure_one(decoder, record) for record in source.read(positions)]

    blocks = itertools.starmap(
        range, itertools.pairwise([0, *np.cumsum(source.block_sizes).tolist()])
    )
    reads = [
        b[n : n + _PICTURES_A_READ] for b in blocks for n in range(0, len(b), _PICTURES_A_READ)
    ]
    found: list[Measured] = []
    with console.progress("Measuring the pictures", len(source)) as bar:
        for part in in_threads(measure, reads):
            found += part
            bar.update(len(part))
    return found


def open_tiles(whole: Source, decoder: Decoder, tile_size: Size, overlap: float) -> "Tiles":
    pictures = measure_pictures(whole, decoder)
    values = {part.name: getattr(whole, part.name) for part in fields(Source)}
    values["left_out"] += tuple(one.problem for one in pictures if one.problem)
    most = _BLOCK_TILES * math.prod(tile_size)
    files = 1 if whole.labels else 2  # of a picture, with its mask
    values["is_staged"] |= any(
        math.prod(p.size) > most and not all(p.windowed[:files]) for p in pictures
    )
    tiles = Tiles(whole=whole, decoder=decoder, pictures=pictures, tile_size=tile_size, **values)
    tiles = tiles.of_pictures(np.arange(len(pictures)), overlap)
    first = tiles.read([0])[0].image if len(tiles) else None
    bands = max(3, first.shape[2]) if isinstance(first, StoredPicture) else 3
    return replace(tiles, example_bytes=tile_size[0] * tile_size[1] * (4 * bands + 1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Tiles(Source):
    """Without overlap, each pixel is in one tile. `groups` are those of the pictures."""

    whole: Source
    decoder: Decoder  # only to read stored values
    pictures: list[Measured]
    tile_size: Size
    overlap: float = 0.0
    owners: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # each tile's picture
    stage: Stage = field(default_factory=Stage)
    scenes: OpenScenes = field(default_factory=OpenScenes)

    def of_pictures(self, numbers: np.ndarray, overlap: float) -> "Tiles":
        counts, blocks, total = [], [0], 0
        for number in numbers.tolist():
            sides = zip(self.pictures[number].size, self.tile_size, strict=True)
            down, across = (Windows(*side, overlap).count if side[0] else 0 for side in sides)
            counts.append(down * across)
            if (total := total + counts[-1]) > MAX_TILES:
                raise InputError(
                    f"There would be over {total:,} tiles, and the limit is {MAX_TILES:,}. Raise "
                    "image_size, or lower tiles.overlap."
                )
            if across:
                length = -(-_BLOCK_TILES // across) * across
                blocks += [min(length, counts[-1] - n) for n in range(0, counts[-1], length)]
        owners = np.repeat(numbers, counts).astype(np.int32)
        tiles = replace(
            self, owners=owners, overlap=overlap, block_sizes=np.array(blocks), stage=Stage()
        )
        cut = (
            (n, self.pictures[n].size, (tiles._box(self.pictures[n], m) for m in range(count)))
            for n, count in zip(numbers.tolist(), counts, strict=True)
            if count
        )
        return replace(tiles, labels=self.decoder.target.of_tiles(self.whole.labels, cut))

    def sample(self) -> np.ndarray:
        """From all over a few pictures, since one without windows has to be decoded whole."""
        owners = np.unique(self.owners)
        count = min(len(owners), max(_SAMPLED_PICTURES, _DECODED_TILES * len(owners) // len(self)))
        among = np.flatnonzero(
            np.isin(self.owners, owners[np.arange(count) * len(owners) // count])
        )
        return np.sort(np.random.RandomState(0).permutation(among)[:_SAMPLED_TILES])

    def read(self, positions: Sequence[int]) -> list[Record]:
        owner = int(self.owners[positions[0]])
        # With a plain number, NumPy would first convert all the owners.
        picture, first = self.pictures[owner], int(np.searchsorted(self.owners, np.int32(owner)))
        numbers = [int(position) - first for position in positions]
        boxes = [self._box(picture, number) for number in numbers]
        corners = [(columns.start, rows.start) for rows, columns in boxes]
        if packed := picture.identity.tile:  # it was packed as a tile of a larger picture
            corners = [(packed[0] + x, packed[1] + y) for x, y in corners]
        identities = [replace(picture.identity, tile=corner) for corner in corners]
        try:
            images, labels = self._cut(owner, 0, numbers), self._labels(owner, positions, numbers)
        except UnreadableError as error:
            for name in (picture.name, picture.label_name):
                storage.check_unchanged(name)
            return [Record.damaged(identity, str(error)) for identity in identities]
        for name in (picture.name, picture.label_name):  # a file's name is its pinned path
            storage.check_unchanged(name, once_for=name)
        return [
            Record(
                image=without_bits(image),
                identity=identity,
                label=label,
                label_name=picture.label_name,
                tile_size=self.tile_size,
            )
            for image, label, identity in zip(images, labels, identities, strict=True)
        ]

    def _labels(self, owner: int, positions: Sequence[int], numbers: list[int]) -> list[Any]:
        if self.labels:
            return [*map(self.labels.at, positions)]
        return [mask.array()[..., 0] for mask in self._cut(owner, 1, numbers)]

    def _box(self, picture: Measured, number: int) -> tuple[range, range]:
        sides = zip(picture.size, self.tile_size, strict=True)
        down, across = (Windows(*side, self.overlap) for side in sides)
        return down.span(number // across.count), across.span(number % across.count)

    def _cut(self, owner: int, part: int, numbers: list[int]) -> list[StoredPicture]:
        """Part 0 is the picture, and 1 the mask. What has no windows is cut up on local disk."""
        picture, decoder = self.pictures[owner], self.decoder
        name = (picture.name, picture.label_name)[part]

        def all_tiles() -> Iterator[bytes]:
            record = self.whole.read([owner])[0]
            if part:
                label, _ = decoder.read_label(record, picture.size, picture.place)
                whole = StoredPicture(np.asarray(label))
            else:
                whole = decoder.read_picture(record)
            whole, count = replace(whole, values=whole.array()), np.sum(self.owners == owner)
            boxes = (self._box(picture, number) for number in range(count))
            return (pickle.dumps(whole.part(_index(box))) for box in boxes)

        as_mask = bool(part and not decoder.masks.colors)
        with self.scenes.borrow(picture.windowed[part], name, as_mask=as_mask) as file:
            if file:
                return list(self._windows(file, picture, part, numbers))
        return list(map(pickle.loads, self.stage.read((owner, part), all_tiles, numbers)))

    def _windows(
        self, file: tiff.Tiff, picture: Measured, part: int, numbers: list[int]
    ) -> Iterator[StoredPicture]:
        name, masks = (picture.name, picture.label_name)[part], self.decoder.masks
        boxes = {number: self._box(picture, number) for number in numbers}
        # A strip spans the picture's width, so a row of tiles costs no more than one.
        runs = itertools.groupby(
            enumerate(numbers),
            lambda pair: (boxes[pair[1]][0], file.is_tiled * (pair[1] - pair[0])),
        )
        for (rows, _), run in runs:
            spans = [boxes[number][1] for _, number in run]
            columns = range(spans[0].start, spans[-1].stop)
            band = read_window(file, name, rows, columns, indices=bool(part and not masks.colors))
            if part:
                band = StoredPicture(masks.values(StoredMask.of_tiff(band, file.palette), name))
            for span in spans:
                yield band.part(np.s_[:, span.start - columns.start : span.stop - columns.start])

    def release(self) -> None:
        self.stage.clear()
        self.scenes.clear()
        self.whole.release()


def _index(box: tuple[range, range]) -> Any:
    return tuple(slice(side.start, side.stop) for side in box)
