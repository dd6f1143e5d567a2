"""TIFF files of any depth, bands and layout, whole or window by window, through tifffile."""

import functools
import importlib.util
import itertools
import math
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from .stored import (
    EXIF_ORIENTATION,
    PictureError,
    StoredPicture,
    Units,
    check_size,
    has_bands_first,
    turned,
)

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Scale, tie points, transformation, the three of GeoTIFF's keys, and a sensor's coefficients.
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_METADATA_TAG, NO_DATA_TAG = 42112, 42113
MAX_SCENE_PIXELS = 250_000_000_000
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_REDUCED_OR_MASK, _TEXT = 5, 2
_FAX_AND_OLD_JPEG, _JPEG, _LERC = (2, 3, 4, 6), 7, 34887
_MOST_OVERVIEWS = 32
_LARGEST_SEGMENT_BYTES, _READ_BYTES = 64 << 20, 8 << 20


@functools.cache
def has_reader() -> bool:
    """A Databricks runtime has tifffile alone, which cannot decode most compressions."""
    return all(map(importlib.util.find_spec, ("tifffile", "imagecodecs")))


class Tiff:
    """The first picture of a file. Grey pages of one size are its bands."""

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        self._file = tifffile.TiffFile(file)
        if len(self._file.series) > 1 and self._file.is_shaped:  # written one page at a time
            file.seek(0)
            self._file = tifffile.TiffFile(file, is_shaped=False)
        self._series, *rest = self._file.series
        self._has_rest = any(not other.keyframe.subfiletype & _REDUCED_OR_MASK for other in rest)
        self._page: Any = self._series.keyframe
        page, tags = self._page, self._page.tags
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise PictureError("holds complex or unusual numbers. Save it as real ones.")
        self._is_stack = page.samplesperpixel == 1 and self._series.size > page.size
        self._is_stack &= page.photometric != _PALETTE
        self._orientation = tags.valueof(EXIF_ORIENTATION, 1)
        sides, bands = (page.imagelength, page.imagewidth), page.samplesperpixel
        if self._is_stack:
            bands = self._series.size // page.size
            # Given bands last and no word on them, tifffile writes each row as a page.
            if self._series.axes[0] == "Q" and not has_bands_first((bands, *sides)):
                sides, bands = (bands, sides[0]), sides[1]
        self._shape = (*sides, bands)
        self.size = sides[::-1] if self._orientation in (5, 6, 7, 8) else sides
        others: Any = map(
            self._file.pages.get, range(1, min(_MOST_OVERVIEWS, len(self._file.pages)))
        )
        masks = (p for p in others if getattr(p, "is_mask", False) and p.shape == sides)
        self._mask = next(masks, None)
        found = (tags[code] for code in GEO_TAGS if code in tags)
        self.georeference = tuple(
            # Text stays as its bytes, since the keys point into it.
            (t.code, t.dtype, t.count, t.astuple()[3] if t.dtype == _TEXT else t.value)
            for t in found
        )
        self.is_tiled = page.is_tiled
        self.no_data = float(tags[NO_DATA_TAG].value) if NO_DATA_TAG in tags else None
        self._units = _stated_units(page, bands)

    @property
    def palette(self) -> np.ndarray | None:
        if self._page.photometric != _PALETTE:
            return None
        colours = self._page.colormap.T  # some programs store 8 bits in its 16
        return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)

    def check_whole(self) -> None:
        """Before windows are read, since a header of a few bytes can promise any number of them."""
        page = self._page
        if math.prod(self.size) > MAX_SCENE_PIXELS:
            raise PictureError(
                f"has {math.prod(self.size):,} pixels, and the limit for one scene is "
                f"{MAX_SCENE_PIXELS:,}. Cut it into several files."
            )
        lacks_parts = len(page.dataoffsets) < math.prod(page.chunked)
        if page.compression == 1 and not page.is_tiled and all(page.databytecounts):
            lacks_parts |= page.size * page.bitspersample > 8 * self._file.filehandle.size
        if lacks_parts:
            raise PictureError(
                f"declares {self.size[1]:,}x{self.size[0]:,} pixels, which is beyond the limit of "
                f"what its {self._file.filehandle.size:,} bytes hold. Copy it again."
            )

    def is_for_pillow(self, *, as_mask: bool = False) -> bool:
        """Other colour spaces, scans from a fax, and pictures of a few bits a pixel."""
        page = self._page
        is_known = page.photometric in (_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE) or (
            page.photometric == _YCBCR and page.compression == _JPEG
        )
        is_shallow = page.bitspersample in (2, 4) and not as_mask
        return is_shallow or page.compression in _FAX_AND_OLD_JPEG or not is_known

    @property
    def reads_windows(self) -> bool:
        page = self._page
        if self._is_stack or self._orientation != 1 or page.imagedepth > 1:
            return False
        segment_bytes = math.prod(page.chunks) * page.dtype.itemsize
        return page.is_final or segment_bytes <= _LARGEST_SEGMENT_BYTES

    def read(
        self, box: tuple[range, range] | None = None, *, indices: bool = False
    ) -> StoredPicture:
        """All of it, or the rows and columns of `box`. `indices` leaves a palette unapplied."""
        page = self._page
        rows, columns = box or (range(self._shape[0]), range(self._shape[1]))
        check_size(len(rows), len(columns), self._shape[2], page.dtype.itemsize)
        if self._is_stack:
            values = self._series.asarray().reshape(-1, page.imagelength, page.imagewidth)
            values = values if values.shape == self._shape else np.moveaxis(values, 0, -1)
        else:
            values = self._window(page, rows, columns)
        no_data = self.no_data
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind in "bu":
            top = (1 << page.bitspersample) - 1
            no_data = None if no_data is None else top - no_data
            values = ~values if values.dtype == bool else values.dtype.type(top) - values
        valid = self._mask and self._window(self._mask, rows, columns)[..., 0] > 0
        if (palette := self.palette) is not None and not indices:
            if no_data is not None:
                valid, no_data = values[..., 0] != no_data, None
            values = palette[values[..., 0].astype(np.intp)]
        has_more = self._has_rest or (not self._is_stack and self._series.size > page.size)
        return StoredPicture(
            turned(values, self._orientation),
            has_alpha=any(page.extrasamples[-1:]),
            is_stack=self._is_stack,
            no_data=no_data,
            valid=None if valid is None else turned(valid, self._orientation),
            units=self._units if palette is None else None,
            georeference=self.georeference if self._orientation == 1 else (),
            lost="has several pages, and only the first is used." if has_more else None,
        )

    def _window(self, page: Any, rows: range, columns: range) -> np.ndarray:
        planes, _, height, width, samples = page.shaped
        handle, shape = self._file.filehandle, (len(rows), len(columns), planes, samples)
        blank = page.nodata  # a sparse file leaves segments out
        if page.dtype.kind == "f" and self.no_data is not None:  # tifffile drops the extremes
            blank = np.clip(self.no_data, np.finfo(page.dtype).min, np.finfo(page.dtype).max)
        values = np.full(shape, blank, page.dtype)
        if page.is_final and not page.is_tiled:
            for plane in range(planes):
                skipped = (plane * height + rows.start) * width * samples * page.dtype.itemsize
                handle.seek(page.dataoffsets[0] + skipped)
                own = handle.read_array(
                    page.dtype.newbyteorder(self._file.byteorder), len(rows) * width * samples
                )
                values[:, :, plane] = own.reshape(-1, width, samples)[
                    :, columns.start : columns.stop
                ]
            return values.reshape(*shape[:2], -1)
        tall, wide = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        )
        down, across = -(-height // tall), -(-width // wide)
        places = itertools.product(
            range(planes),
            range(rows.start // tall, -(-rows.stop // tall)),
            range(columns.start // wide, -(-columns.stop // wide)),
        )
        numbers = [(plane * down + row) * across + column for plane, row, column in places]
        offsets, lengths = (
            [part[n] for n in numbers] for part in (page.dataoffsets, page.databytecounts)
        )
        for content, number in handle.read_segments(
            offsets, lengths, indices=numbers, buffersize=_READ_BYTES
        ):
            own, (plane, _, top, left, _), _ = page.decode(
                content, number, jpegtables=page.jpegtables
            )
            if own is not None:
                if page.compression == _LERC and page.dtype.kind == "f":
                    own = _with_nan(own, content)
                y, x = top - rows.start, left - columns.start
                own = own[0, max(-y, 0) : len(rows) - y, max(-x, 0) : len(columns) - x]
                values[max(y, 0) :, max(x, 0) :, plane][: len(own), : own.shape[1]] = own
        return values.reshape(*shape[:2], -1)


def _with_nan(values: np.ndarray, segment: Any) -> np.ndarray:
    """LERC keeps NaN as a mask, which tifffile drops."""
    import imagecodecs

    _, valid = imagecodecs.lerc_decode(segment, masks=True)
    if valid is None:
        return values
    valid = valid.reshape(-1, *values.shape[1:3])  # one for all bands, or one for each
    return np.where(np.moveaxis(valid, 0, -1), values, values.dtype.type("nan"))


def _stated_units(page: Any, bands: int) -> Units | None:
    """GDAL's scale and offset, or else a depth that does not fill its 16 bits."""
    text = page.tags.valueof(_METADATA_TAG, "")
    is_scaled = 'role="scale"' in text or 'role="offset"' in text
    items = list(ElementTree.fromstring(text)) if is_scaled else []
    given = {(item.get("role"), item.get("sample")): item.text for item in items}
    scale, offset = (
        tuple(float(given.get((role, str(band))) or plain) for band in range(bands))
        for role, plain in (("scale", 1), ("offset", 0))
    )
    if all(scale) and ({*scale} != {1} or any(offset)):
        return Units(scale, offset)
    is_share = page.dtype.kind == "u" and 8 < page.bitspersample < 16
    return Units.of_depth(page.bitspersample) if is_share else None
