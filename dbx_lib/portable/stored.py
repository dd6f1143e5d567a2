"""A picture with the values that its file or array stores, and the limits on its size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

GeoTag = tuple[int, int, int, object]  # code, type, count and value, as tifffile writes a tag

MAX_PIXELS = 178_956_970  # Pillow's own limit, kept even where a program has lifted that
MAX_BYTES, MAX_BANDS = 2**31, 1024
EXIF_ORIENTATION = 0x0112
# By orientation: whether rows and columns swap, and then the step down and the step across.
TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class PictureError(ValueError):
    """The picture cannot be used. The message goes on from its name."""


class SettingError(PictureError):
    """The picture is sound, but needs a setting or a package."""


class Units(NamedTuple):
    """What a file says its values mean: times `scale`, plus `offset`, for all bands or each."""

    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    bits: int = 0  # where all that it says is how many bits its white takes

    @classmethod
    def of_depth(cls, bits: int) -> "Units":
        return cls((1 / (2**bits - 1),), bits=bits)

    def of_bands(self, bands: Sequence[int]) -> "Units":
        pairs = list(zip(self.scale, self.offset, strict=True))
        chosen = [pairs[min(band, len(pairs)) - 1] for band in bands]
        scale, offset = zip(*(chosen if len({*chosen}) > 1 else chosen[:1]), strict=True)
        return Units(scale, offset, self.bits)

    def convert(self, values: np.ndarray, other: "Units") -> np.ndarray:
        """How a file in `other` units would store these values, whose last axis is the bands."""
        return (values * np.array(self.scale) + self.offset - other.offset) / np.array(other.scale)


@dataclass(frozen=True, eq=False)
class StoredPicture:
    # Upright, (height, width, bands). An 8-bit photo stays Pillow's, which saves two copies.
    values: np.ndarray | Image.Image
    is_photo: bool = False  # of a format in which a second or fourth band can only be alpha
    has_alpha: bool = False  # whether a TIFF calls its last band so, as some do with infrared
    is_stack: bool = False  # whether its bands are a TIFF's pages
    no_data: float | None = None  # the value of pixels that were not measured
    valid: np.ndarray | None = None  # or else, a mask of those that were
    units: Units | None = None
    georeference: tuple[GeoTag, ...] = ()
    lost: str | None = None  # what the file has beyond this; it goes on from the name

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(values := self.values, Image.Image):
            return values.height, values.width, len(values.getbands())
        return values.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(self.values, "dtype", np.uint8))

    def array(self) -> np.ndarray:
        return np.atleast_3d(np.asarray(self.values))

    def part(self, box: tuple[slice, ...]) -> "StoredPicture":
        """A copy of what the NumPy index `box` selects."""
        valid = None if self.valid is None else self.valid[box].copy()
        return replace(self, values=self.array()[box].copy(), valid=valid, georeference=())


def differs_from(values: np.ndarray, no_data: float) -> np.ndarray:
    if values.dtype.kind != "f":
        return values != no_data
    if abs(no_data) > 1e38:  # the least or greatest float, which programs print with few digits
        return values > -1e38 if no_data < 0 else values < 1e38
    return ~np.isnan(values) if no_data != no_data else values != values.dtype.type(no_data)


def too_many_pixels() -> PictureError:
    return PictureError(
        f"has more than {MAX_PIXELS:,} pixels or {MAX_BYTES >> 30} GiB of values, the limit for "
        "one picture. Scale it down, or save it as a tiled TIFF and use `tiles`."
    )


def check_size(height: int, width: int, bands: int = 1, value_bytes: int = 1) -> None:
    if height * width > MAX_PIXELS or height * width * bands * value_bytes > MAX_BYTES:
        raise too_many_pixels()
    if bands > MAX_BANDS:
        raise PictureError(f"has {bands:,} bands, and the limit is {MAX_BANDS:,}. Store fewer.")


def has_bands_first(shape: tuple[int, ...]) -> bool:
    """Of an array with three axes. Bands are few, or else they are the side that stands out."""
    first, middle, last = shape
    if last <= 4 or first in (1, 3, 4):
        return last > 4
    return first != middle and (middle == last or first < last)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation not in TURNS:
        return values
    swaps, down, across = TURNS[orientation]
    return np.ascontiguousarray((values.swapaxes(0, 1) if swaps else values)[::down, ::across])
