"""Turns stored values into a model's input: the run's bands, from 0 to 255. Runs store this."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from .ranges import SIXTEEN_BITS, Extent, Range
from .stored import SettingError, StoredPicture, Units, differs_from

Ranges = tuple[Range, ...]  # one for all bands, or one for each
PALE = 0.9  # of white, from where a stroke would vanish on white


class Pixels(NamedTuple):
    values: np.ndarray | Image.Image  # an array of (height, width, bands), or Pillow's RGB
    valid: np.ndarray | None = None  # None if every pixel has data


def _is_alpha(band: np.ndarray) -> bool:
    """Mostly clear or opaque, as no measured band is."""
    opaque = band.max()
    return opaque in (0, 1, 255, 65535) and ((band == 0) | (band == opaque)).mean() > 0.5


def _on_paper(stored: np.ndarray) -> np.ndarray:
    """As a viewer shows what is transparent: on white, or on black if it is mostly pale itself.

    The result keeps its last band. Alpha that is the same everywhere has no shape to show.
    """
    if stored[..., -1].min() == stored[..., -1].max():
        return stored
    white = np.iinfo(stored.dtype).max
    colours, alpha = stored[..., :-1], stored[..., -1:] / np.float32(white)
    is_pale = colours.min(axis=-1, keepdims=True) >= PALE * white
    paper = 0 if 2 * alpha[is_pale].sum() > alpha.sum() else white
    shown = np.rint(colours * alpha + paper * (1 - alpha)).astype(stored.dtype)
    return np.dstack([shown, stored[..., -1]])


@dataclass(frozen=True, kw_only=True)
class Scaling:
    bands: tuple[int, ...] | None = None  # counted from 1; None is RGB
    stored_bands: int | None = None  # how many the pictures have, where `bands` chooses
    pixel_range: Ranges = ()
    range_types: tuple[str, ...] = ()  # the stored types that it was given or found for
    # Of the files whose values `pixel_range` speaks of. For other files it is converted.
    units: Units | None = None
    clips: bool = False  # whether it was asked for; values outside a guess are refused
    # Of the result: float32, unless the training data has three bands of 256 levels.
    dtype: str = "uint8"
    # A run from before depth and bands were kept goes on rounding and dropping as it began.
    is_flattening: bool = False
    # A run from before a file's statements were applied goes on without them, in masks too.
    is_literal: bool = field(default=False, metadata={"if_absent": True})

    def __post_init__(self) -> None:  # JSON has only lists
        object.__setattr__(self, "bands", self.bands and tuple(self.bands))
        object.__setattr__(self, "pixel_range", tuple(map(tuple, self.pixel_range)))
        object.__setattr__(self, "range_types", tuple(self.range_types))
        object.__setattr__(self, "is_literal", self.is_literal or self.is_flattening)
        if self.units:
            scale, offset, bits = self.units
            object.__setattr__(self, "units", Units(tuple(scale), tuple(offset), bits))

    @property
    def count(self) -> int:
        return len(self.bands) if self.bands else 3

    @property
    def keeps_photos(self) -> bool:
        """Whether 8-bit RGB comes out as it is."""
        return self.dtype == "uint8" and not self.bands and "uint8" not in self.range_types

    @property
    def span(self) -> Range | None:
        """The range that holds every band's."""
        lows, highs = zip(*self.pixel_range, strict=True) if self.pixel_range else ((), ())
        return (min(lows), max(highs)) if lows else None

    def is_for(self, dtype: str) -> bool:
        """Whether `pixel_range` was given or found for such values. Floats are all alike."""
        return any(
            own == dtype or ("float" in own and "float" in dtype) for own in self.range_types
        )

    def units_of(self, picture: StoredPicture) -> Units | None:
        """Of the chosen bands. Floats that state nothing are what others are scaled to."""
        if self.is_literal or not (picture.units or picture.dtype.kind == "f"):
            return None
        return (picture.units or Units()).of_bands(self.bands or (1, 2, 3))

    def converts(self, units: Units | None) -> bool:
        """A depth says nothing of amounts, nor the reverse."""
        ours = self.units
        return bool(units and ours and units != ours and bool(units.bits) == bool(ours.bits))

    def for_picture(self, picture: StoredPicture) -> "Scaling":
        """With the range in that file's own values."""
        units, types = self.units_of(picture), (picture.dtype.name,)
        if units and self.units and self.pixel_range and self.converts(units):
            ends = self.units.convert(np.array(self.pixel_range).T, units)
            clips = self.clips or picture.dtype == np.uint8
            own = replace(self, pixel_range=ends.T.tolist(), clips=clips)
        elif units and 0 < units.bits < 16 and (not self.span or self.span[1] <= 1):
            own = replace(self, pixel_range=((0, 2**units.bits - 1),))
        else:
            return self
        return replace(own, units=units, range_types=types)

    def __call__(self, picture: StoredPicture) -> Pixels:
        image = picture.values
        if isinstance(image, Image.Image) and picture.is_photo and self.keeps_photos:
            if image.mode == "RGB":
                return Pixels(image)
            if image.mode == "L" or len({*image.getchannel("A").getextrema()}) == 1:
                return Pixels(image.convert("RGB"))
        values, valid = self.select(picture)
        if not (ranges := self.for_picture(picture).range_for(Pixels(values, valid))):
            return Pixels(np.ascontiguousarray(values, self.dtype), valid)
        if self.is_flattening and not self.pixel_range and values.dtype == np.uint16:
            return Pixels((values >> 8).astype(np.uint8, order="C"), valid)
        black, white = np.array(ranges, np.float64).T
        with np.errstate(over="ignore", invalid="ignore"):  # no-data is often the least float
            scaled = np.subtract(values, black.astype(np.float32), dtype=np.float32, order="C")
            scaled *= (255 / (white - black)).astype(np.float32)
        if valid is not None:
            scaled[~valid] = 0
        scaled.clip(0, 255, out=scaled)
        return Pixels(np.rint(scaled).astype(np.uint8) if self.dtype == "uint8" else scaled, valid)

    def select(self, picture: StoredPicture) -> Pixels:
        """The stored values of the chosen bands."""
        stored = picture.array()[..., : 1 if picture.is_stack and self.is_flattening else None]
        (chosen, has_alpha), last = self._places(picture, stored), stored.shape[2] - 1
        is_drawn = stored.dtype == np.uint8 or (picture.is_photo and stored.dtype == np.uint16)
        if has_alpha and is_drawn and not (picture.has_alpha or self.is_literal):
            stored = _on_paper(stored)
        values = stored if chosen == [*range(last + 1)] else stored[..., chosen]
        tests = [] if picture.valid is None else [picture.valid]
        # GDAL and tifffile call any fourth band alpha, so with `bands` that is not believed.
        if picture.has_alpha and last not in chosen and not (self.bands and last == 3):
            tests.append(stored[..., last] > 0)
        if values.dtype.kind == "f":
            tests.append(np.isfinite(values).all(axis=-1))
        if (blank := picture.no_data) is not None:
            has_data = differs_from(values, blank)
            # One band alone may well be measured as 0, or in 8 bits as any value.
            tests.append((np.any if not blank or values.itemsize == 1 else np.all)(has_data, -1))
        valid = np.logical_and.reduce(tests) if tests else None
        return Pixels(values, None if valid is None or valid.all() else valid)

    def _places(self, picture: StoredPicture, stored: np.ndarray) -> tuple[list[int], bool]:
        """Of the chosen bands, and whether the last one is alpha."""
        have = count = stored.shape[2]
        wanted = (self.stored_bands or count) if self.bands else 3
        if count != wanted and count - 1 in (wanted, 1, 3) and self._has_spare(picture, stored):
            count -= 1
        is_grey = count == 1 or (
            (count, wanted) == (3, 1) and (stored[..., :3] == stored[..., :1]).all()
        )
        places = [band - 1 for band in self.bands or (1, 2, 3)]
        if is_grey and wanted in (1, 3) and max(places) < 3:
            return [0] * len(places), count < have
        if count == wanted and max(places) < count:
            return places, count < have
        if not self.bands:
            raise SettingError(
                f"has {have} bands, and only grey or RGB is read without the experiment's key "
                "`bands`. Set bands: all, or list those to use, such as bands: [1, 2]."
            )
        if count == wanted:
            raise SettingError(f"has {have} band(s), but `bands` asks for {max(self.bands)}.")
        raise SettingError(
            f"has {have} band(s), but the training pictures have {wanted}, so it is unclear which "
            "`bands` are meant. Store the same bands in every picture."
        )

    def _has_spare(self, picture: StoredPicture, stored: np.ndarray) -> bool:
        """Whether the last band is alpha, and no measurement."""
        if picture.is_photo or self.is_flattening:
            return True
        last = stored[..., -1]
        may_vary = picture.has_alpha or stored.shape[2] == 4
        return _is_alpha(last) and (may_vary or last.min() == last.max())

    def range_for(self, selected: Pixels) -> Ranges:
        """Nothing for 8-bit values that stay as they are."""
        values, valid = selected
        is_known = self.is_for(values.dtype.name)
        if is_known and self.clips:
            return self.pixel_range
        if values.dtype == np.uint8:
            return ()
        if self.is_flattening and values.dtype == np.uint16 and not self.pixel_range:
            return (SIXTEEN_BITS,)
        extent = Extent.of(values if valid is None else values[valid])
        is_alike = (span := self.span) and (is_known or extent.is_on_scale_of(span))
        if not span or not (is_alike or self.clips):
            return (extent.usual_range(),)
        if is_alike and (self.clips or extent.lies_in(span)):
            return self.pixel_range
        raise SettingError(
            f"has {extent}, unlike the range of {span[0]:g} to {span[1]:g} that the others have. "
            "Give the values of black and white as 'pixel_range'."
        )
