"""Where the windows lie that cover a picture which is larger than the model's input."""

import itertools
from typing import Any

from dbx_lib.specs import Size


def count_windows(length: Any, window: int, overlap: int = 0) -> Any:
    """Along one side. An export's graph calls this with a tensor."""
    return -((overlap - length) // (window - overlap))


def window_starts(length: int, window: int, *, overlapping: bool) -> list[int]:
    """Overlapping windows share a third, as PSPNet's do, and the last ends at the edge."""
    stride = max(1, 2 * window // 3) if overlapping else window
    last = max(0, length - window) if overlapping else length
    count = max(1, count_windows(length, window, window - stride))
    return [min(number * stride, last) for number in range(count)]


def window_corners(size: Size, window: Size, *, overlapping: bool = False) -> list[tuple[int, int]]:
    """Each window's top and left, row by row."""
    sides = zip(size, window, strict=True)
    tops, lefts = (window_starts(*side, overlapping=overlapping) for side in sides)
    return list(itertools.product(tops, lefts))
