"""Chooses the size that pictures are resized to."""

import itertools
import math
import statistics
from collections import Counter

from dbx_lib.specs import Size, as_size

_AGREEING_SHARE, _ASPECT_TOLERANCE, _LONG = 0.8, 1.1, 2.5
# Against a miss in the number of pixels, which distorts nothing. Sides that go in coarse steps
# seldom have the exact aspect, and to insist on it would cost a quarter of the pixels.
_ASPECT_WEIGHT, _COARSE_ASPECT_WEIGHT, _COARSE_STEP = 10, 2, 32


def typical_pixels(sizes: Counter[Size]) -> int:
    return statistics.median_low(map(math.prod, sizes.elements()))


def common_aspect(sizes: Counter[Size]) -> float | None:
    """Width over height, if most pictures have about the same or a square would crush them."""
    aspects = [width / height for height, width in sizes.elements()]
    median = statistics.median_low(aspects)
    near = sum(max(aspect / median, median / aspect) <= _ASPECT_TOLERANCE for aspect in aspects)
    is_long = max(median, 1 / median) > _LONG
    return median if is_long or near >= _AGREEING_SHARE * len(aspects) else None


def choose_size(sizes: Counter[Size], side: int, step: int) -> int | Size:
    """About as many pixels as a square of `side`, in multiples of `step`."""
    aspect = common_aspect(sizes) or 1
    weight = _ASPECT_WEIGHT if step < _COARSE_STEP else _COARSE_ASPECT_WEIGHT

    def miss(size: Size) -> float:
        distortion, growth = size[1] / size[0] / aspect, size[0] * size[1] / side**2
        return weight * abs(math.log(distortion)) + abs(math.log(growth))

    sides = range(2 * step, 4 * side + 1, step)
    height, width = min(itertools.product(sides, sides), key=miss)
    return side if height == width or abs(math.log(aspect)) < 0.05 else (height, width)


def small_common_size(sizes: Counter[Size], wanted: int | Size) -> int | Size | None:
    """The one size that all pictures have, if both its sides are below those `wanted`."""
    (height, width), *others = sizes
    most = as_size(wanted)
    if others or height >= most[0] or width >= most[1]:
        return None
    return height if height == width else (height, width)
