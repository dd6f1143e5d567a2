"""Settles a source's bands and range from a sample, and says what the pixels lose by them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from dbx_lib.config.schema import Channels
from dbx_lib.data.decode.image_files import naming
from dbx_lib.data.prepare.units import Glance, choose_units, in_units, with_implied_units
from dbx_lib.data.sources.base import Source, SourceSettings
from dbx_lib.errors import InputError
from dbx_lib.portable.ranges import Extent, Range
from dbx_lib.portable.scaling import Ranges, Scaling
from dbx_lib.portable.stored import StoredPicture

Bands = Literal["all"] | tuple[Channels, ...]

# Stored runs keep their measured range, so these may change.
_PERCENTILES, _PIXELS_A_PICTURE = (0.1, 99.9), 1024
_DEEP_TYPES = tuple(np.dtype(code).name for code in "bhHiIqQefd")
_MOST_CLIPPED, _LEAST_CONTRAST = 0.05, 1 / 8


@dataclass(frozen=True, kw_only=True)
class PixelRequest:
    bands: Bands | None = None
    given: Ranges = ()
    given_for: tuple[int, ...] = ()  # the bands of those ranges, where packed data has kept them
    is_auto: bool = False
    trained: Scaling | None = None  # which decides the bands, and the range unless one is given

    @classmethod
    def of(
        cls, settings: SourceSettings, source: Source, bands: Bands | None, trained: Scaling | None
    ) -> "PixelRequest":
        own = cls(
            bands=bands,
            given=settings.ranges,
            is_auto=settings.pixel_range == "auto",
            trained=trained,
        )
        if settings.pixel_range or not (packed := source.packed_range):
            return own
        return replace(
            own, given=tuple(map(tuple, packed["pairs"])), given_for=tuple(packed["bands"])
        )


def describe_loss(picture: StoredPicture, scaling: Scaling) -> str | None:
    """It goes on from the picture's name."""
    if picture.is_stack and picture.shape[2] == 3 and not (scaling.bands or scaling.is_flattening):
        return "has three pages, which are taken for red, green and blue. Choose with `bands`."
    if picture.lost or scaling.bands or picture.shape[2] not in (2, 4):
        return picture.lost
    if picture.is_photo and not scaling.is_literal:  # its transparency is shown
        return None
    alpha = picture.array()[..., -1]
    is_no_data = picture.has_alpha and not ((alpha > 0) & (alpha < alpha.max())).any()
    if is_no_data or alpha.min() == alpha.max() > 0:
        return None
    return "has transparency or a further band, which is dropped. To keep it, set bands: all."


def glance_at(picture: StoredPicture, name: str, request: PixelRequest) -> Glance:
    count = picture.shape[2]
    bands = tuple(range(1, count + 1)) if request.bands == "all" else request.bands
    scaling = request.trained or Scaling(bands=bands)
    found = Glance(
        name, picture.dtype.name, count, picture.is_photo, describe_loss(picture, scaling)
    )
    is_plain = isinstance(picture.values, Image.Image) and picture.is_photo
    if is_plain and not (scaling.bands or request.given or request.is_auto):
        return found
    with naming(name):
        values, valid = scaling.select(picture)
    values = values.reshape(-1, values.shape[2]) if valid is None else values[valid]
    if not len(values):
        return found
    some = np.random.RandomState(0).randint(len(values), size=_PIXELS_A_PICTURE)
    pixels = values[some].astype(np.float32)
    return found._replace(extent=Extent.of(values), pixels=pixels, units=scaling.units_of(picture))


def fit_scaling(glances: Sequence[Glance], request: PixelRequest) -> Scaling:
    scaling = request.trained or _with_bands(glances, request.bands)
    measured = [one for one in glances if one.extent]
    is_stated = any(one.units for one in measured)
    if request.given or not scaling.pixel_range:
        given = Scaling(pixel_range=request.given).span
        scaling = replace(scaling, units=choose_units(measured, given))
    measured = in_units(measured, scaling)
    # Among deeper pictures, one of 8 bits is an export for viewing, and is black to white already.
    deep = [one for one in measured if one.dtype != "uint8"]
    if deep or (measured and not request.trained) or request.given:
        scaling = _with_range(scaling, deep or measured, request)
    if request.trained:
        return scaling
    scaling = scaling if is_stated else with_implied_units(scaling)
    is_plain = scaling.count == 3 and _has_8_bit_levels(measured, scaling)
    return replace(scaling, dtype="uint8" if is_plain else "float32")


def _has_8_bit_levels(glances: Sequence[Glance], scaling: Scaling) -> bool:
    """As photos that were divided by 255 have. They then train exactly as the photos would."""
    if not scaling.pixel_range:
        return True
    if any(one.dtype not in ("uint8", *scaling.range_types) for one in glances):
        return False
    black, white = np.array(scaling.pixel_range).T
    pixels = _pixels_of([one for one in glances if one.dtype in scaling.range_types], scaling)
    return is_whole((pixels - black) * (255 / (white - black)))


def is_whole(levels: np.ndarray) -> bool:
    return bool(np.abs(levels - np.rint(levels)).max(initial=0) < 1e-3)


def _with_bands(glances: Sequence[Glance], bands: Bands | None) -> Scaling:
    if not bands or not glances:
        return Scaling()
    counts = Counter(one.bands for one in glances)
    ((stored, _),) = counts.most_common(1)
    if len(counts) > 1 and all(one.is_photo or one.bands in (1, 3) for one in glances):
        stored = 3 if max(counts) >= 3 else 1
    elif len(counts) > 1:
        odd = next(one for one in glances if one.bands != stored)
        raise InputError(
            f"{odd.name} has {odd.bands} band(s), but most pictures have {stored}, so it is "
            "unclear which `bands` are meant. Store the same bands in every picture."
        )
    chosen = tuple(range(1, stored + 1)) if bands == "all" else bands
    return Scaling(bands=chosen, stored_bands=stored)


def _with_range(scaling: Scaling, glances: Sequence[Glance], request: PixelRequest) -> Scaling:
    types, trained = tuple(sorted({one.dtype for one in glances})), request.trained
    is_8_bit, are_photos = types == ("uint8",), all(one.is_photo for one in glances)
    if given := request.given and _for_chosen_bands(request.given, scaling, request.given_for):
        own = replace(scaling, pixel_range=given, range_types=types, clips=True)
        if is_8_bit and {*given} == {(0, 255)}:
            return replace(scaling, range_types=())
        # Only an array of 8 bits may hold 0 and 1 for black and white.
        is_for_bits = not are_photos and own.span == (0, 1)
        is_within = _is_within_8_bits(own) and not (scaling.is_flattening and are_photos)
        if is_8_bit and not (is_within or is_for_bits):
            return scaling
        _refuse_far_range(own, glances)
        return own
    extent = Extent.around(one.extent for one in glances if one.extent)
    span = scaling.span if scaling.clips else None
    if span and (all(map(scaling.is_for, types)) or extent.is_on_scale_of(span)):
        _refuse_far_range(scaling, glances)
        return replace(scaling, range_types=tuple(sorted({*scaling.range_types, *types})))
    if request.is_auto and not (trained and scaling.is_flattening):
        return replace(
            scaling, pixel_range=_measure(glances, scaling), range_types=types, clips=True
        )
    if is_8_bit or (scaling.is_flattening and not scaling.pixel_range and are_photos):
        return scaling
    # One range for a whole source: chosen picture by picture, it would brighten the dark ones.
    ((commonest, _),) = Counter(one.dtype for one in glances).most_common(1)
    alike = [one for one in glances if one.dtype == commonest]
    with naming(f"The data, as in {alike[0].name},"):
        extent = Extent.around(one.extent for one in alike if one.extent)
        found = extent.usual_range(
            None if scaling.clips else scaling.span or _depth(scaling, extent)
        )
    return replace(scaling, pixel_range=(found,), range_types=(commonest,), clips=False)


def _depth(scaling: Scaling, extent: Extent) -> Range | None:
    """What the files state, unless the pictures would be nearly black. 16 bits are often so."""
    bits = scaling.units.bits if scaling.units else 0
    return (
        (0, 2**bits - 1) if 0 < bits < 16 and extent.greatest >= _LEAST_CONTRAST * 2**bits else None
    )


def with_given_range(scaling: Scaling, given: Ranges) -> Scaling:
    """Without a look at the data: for every depth, and for 8 bits if it lies within them."""
    own = replace(scaling, pixel_range=_for_chosen_bands(given, scaling), clips=True, units=None)
    return replace(own, range_types=_DEEP_TYPES + ("uint8",) * _is_within_8_bits(own))


def _is_within_8_bits(scaling: Scaling) -> bool:
    low, high = scaling.span or (0, 255)
    return low >= 0 and 2 <= high <= 255


def _for_chosen_bands(given: Ranges, scaling: Scaling, given_for: Sequence[int] = ()) -> Ranges:
    if len(given) > 1 and given_for:
        by_band, chosen = dict(zip(given_for, given, strict=True)), scaling.bands or (1, 2, 3)
        if lacking := [band for band in chosen if band not in by_band]:
            raise InputError(
                f"The data was packed with no range for band {lacking[0]}. Give the source a "
                "pixel_range, such as auto."
            )
        return tuple(by_band[band] for band in chosen)
    if len(given) in (1, scaling.count):
        return given
    if scaling.bands and len(given) == scaling.stored_bands:
        return tuple(given[band - 1] for band in scaling.bands)
    raise InputError(
        f"pixel_range has {len(given)} pairs, but the model gets {scaling.count} band(s). Give one "
        "pair for all, or one for each of `bands` in that order."
    )


def _pixels_of(glances: Sequence[Glance], scaling: Scaling) -> np.ndarray:
    parts = (one.pixels for one in glances if one.pixels is not None)
    places = np.arange(scaling.count)
    blank = np.zeros((0, scaling.count), np.float32)
    return np.concatenate([blank, *(part[:, places % part.shape[1]] for part in parts)])


def _measure(glances: Sequence[Glance], scaling: Scaling) -> Ranges:
    pixels, ranges = _pixels_of(glances, scaling), []
    for band in pixels.T:
        low, high = map(float, np.percentile(band, _PERCENTILES))
        if low == high:  # nearly constant, as a band of flags is
            low, high = float(band.min()), float(band.max())
        ranges.append((low, high if high > low else low + 1))
    return tuple(ranges)


def _refuse_far_range(scaling: Scaling, glances: Sequence[Glance]) -> None:
    if not len(pixels := _pixels_of(glances, scaling)):
        return
    black, white = np.array(scaling.pixel_range).T
    inside, outside = (pixels > black) & (pixels < white), (pixels < black) | (pixels > white)
    if inside.mean() < 0.01 and outside.mean() > 0.1:
        extent = Extent.around(one.extent for one in glances if one.extent)
        raise InputError(
            f"The data has {extent}, nearly all at the ends of or outside {black.min():g} to "
            f"{white.max():g}. Correct 'pixel_range', which gives the stored values of black and "
            "white."
        )


def doubt_pixels(glances: Sequence[Glance], scaling: Scaling) -> tuple[str, ...]:
    """What the sample shows to be dropped, clipped or flattened."""
    doubts = [
        f"{name} {lost}" for lost, name in {g.lost: g.name for g in glances if g.lost}.items()
    ]
    if not scaling.pixel_range:
        return tuple(doubts)
    glances = in_units(glances, scaling)
    shallow = [one.name for one in glances if one.dtype == "uint8"]
    if shallow and "uint8" not in scaling.range_types:
        doubts.append(
            f"{shallow[0]} has only 8 bits, so it is taken as it is, without pixel_range."
        )
    pixels = _pixels_of([one for one in glances if one.dtype in scaling.range_types], scaling)
    if len(pixels):
        black, white = np.array(scaling.pixel_range).T
        shares = (pixels - black) / (white - black)
        clipped = ((shares < -1e-6) | (shares > 1 + 1e-6)).mean(axis=0)
        low, high = np.percentile(shares.clip(0, 1), _PERCENTILES, axis=0)
        if clipped.max() > _MOST_CLIPPED:
            doubts.append(
                f"pixel_range clips {clipped.max():.0%} of the values of band "
                f"{(scaling.bands or (1, 2, 3))[clipped.argmax()]} to black or white. Widen it, "
                "unless that is meant."
            )
        elif (high - low).max() < _LEAST_CONTRAST:
            doubts.append(
                f"The pixels fill only {(high - low).max():.1%} of the range from black to white, "
                "so the pictures are nearly flat. Narrow pixel_range, or set it to auto."
            )
    return tuple(doubts)


def describe_range(ranges: Ranges) -> str:
    if len({*ranges}) == 1:
        return f"{ranges[0][0]:g} for black and {ranges[0][1]:g} for white"
    return f"{', '.join(f'[{low:g}, {high:g}]' for low, high in ranges)} for black and white"
