"""Puts files that state different depths or scales on one scale: that of `pixel_range`."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbx_lib.portable.ranges import Extent, Range
from dbx_lib.portable.scaling import Scaling
from dbx_lib.portable.stored import Units


class Glance(NamedTuple):
    """What one picture of the sample holds. A plain photo has no extent and no pixels."""

    name: str
    dtype: str
    bands: int
    is_photo: bool
    lost: str | None
    extent: Extent | None = None
    pixels: np.ndarray | None = None  # some with data, as (pixels, chosen bands)
    units: Units | None = None  # of those bands


def choose_units(glances: Sequence[Glance], given: Range | None) -> Units | None:
    """Those in which a `given` range is meant, or in which one is best found."""
    stated = [one for one in glances if one.units and one.extent]
    if by_depth := [one for one in stated if one.units and one.units.bits]:
        return _choose_depth(by_depth, [one for one in glances if not one.units], given)
    if not stated:
        return None
    counts = Counter(one.units for one in stated)
    ((usual, _),) = counts.most_common(1)
    is_8_bit = any(one.dtype == "uint8" for one in stated)
    as_stored, as_meant = (
        Extent.around(one.extent for one in in_units(stated, Scaling(units=units)) if one.extent)
        for units in (usual, Units())
    )
    if given:
        is_meant = _overlap(as_meant, given) > _overlap(as_stored, given)
    else:
        is_meant = len(counts) > 1 if is_8_bit else as_meant.lies_in((0, 1))
    return Units() if is_meant else usual


def _overlap(extent: Extent, other: Range) -> float:
    shared = min(extent.greatest, other[1]) - max(extent.least, other[0])
    return shared / (max(extent.greatest, other[1]) - min(extent.least, other[0]))


def _choose_depth(
    stated: Sequence[Glance], others: Sequence[Glance], given: Range | None
) -> Units | None:
    peaks: dict[int, list[float]] = {}
    for one in stated:
        assert one.units and one.extent
        peaks.setdefault(one.units.bits, []).append(max(1, one.extent.greatest))
    levels = {bits: statistics.median(peaks[bits]) for bits in sorted(peaks)}
    shares = [level / 2**bits for bits, level in levels.items()]
    if max(shares) / min(shares) > max(levels.values()) / min(levels.values()):
        return None  # they agree as they are stored: some only state the room that they have
    if any(one.extent and one.extent.greatest > 2 ** max(levels) for one in others):
        return Units.of_depth(16)
    holding = (bits for bits in levels if given and given[1] <= 2**bits)
    return Units.of_depth(next(holding, max(levels)))


def in_units(glances: Sequence[Glance], scaling: Scaling) -> list[Glance]:
    """As if each file were stored in the scaling's units."""
    alike = (one.dtype for one in glances if one.units == scaling.units and one.dtype != "uint8")
    dtype = next(alike, "uint16" if scaling.units and scaling.units.bits else "float32")

    def converted(one: Glance) -> Glance:
        if not (scaling.converts(one.units) and one.units and scaling.units and one.extent):
            return one
        assert one.pixels is not None
        ends = one.units.convert(np.array(one.extent[:2])[:, None], scaling.units)
        extent = Extent.of(ends)._replace(kind=np.dtype(dtype).kind)
        pixels = one.units.convert(one.pixels, scaling.units).astype(np.float32)
        return one._replace(dtype=dtype, extent=extent, pixels=pixels, units=scaling.units)

    return list(map(converted, glances))


def with_implied_units(scaling: Scaling) -> Scaling:
    """Where the training files state nothing, a range of whole bits stands for that depth."""
    black, white = scaling.span or (1, 1)
    bits = int(white).bit_length()
    is_depth = bits > 8 and (black, white) == (0, 2**bits - 1)
    return replace(scaling, units=Units.of_depth(bits)) if is_depth else scaling
