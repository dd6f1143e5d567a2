"""Where the windows lie that cover a large picture, and how their logits are put together."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Size = tuple[int, int]  # height, width

_STRIP_VALUES = 2**22


def count_windows(length: Any, window: int, overlap: int = 0) -> Any:
    """Along one side. An export's graph calls this with a tensor."""
    return -((overlap - length) // (window - overlap))


def window_stride(window: int, overlap: float) -> int:
    return max(1, int(window * (1 - overlap) + 1e-6))


def taper(window: int) -> np.ndarray:
    """How much each place in a window counts: the more, the further it is from the edges."""
    steps = np.arange(1, window + 1, dtype=np.float32)
    return np.minimum(steps, steps[::-1])


class Windows:
    """Along one side. `overlap` is a share of the window. With any, the last ends at the edge."""

    def __init__(self, length: int, window: int, overlap: float = 0) -> None:
        self._length, self._window = length, window
        self._stride = window_stride(window, overlap)
        self._last = max(0, length - window) if overlap else length
        self.count = max(1, count_windows(length, window, window - self._stride))

    def span(self, number: int) -> range:
        start = min(number * self._stride, self._last)
        return range(start, min(start + self._window, self._length))


def window_starts(length: int, window: int, overlap: float = 0) -> list[int]:
    windows = Windows(length, window, overlap)
    return [windows.span(number).start for number in range(windows.count)]


def window_corners(size: Size, window: Size, overlap: float = 0) -> list[tuple[int, int]]:
    """Each window's top and left, row by row."""
    tops, lefts = (window_starts(*side, overlap) for side in zip(size, window, strict=True))
    return list(itertools.product(tops, lefts))


def cut_windows(
    pixels: Any, window: Size, overlap: float, *, mirrored: bool = False
) -> Iterator[np.ndarray]:
    """Row by row, and black beyond the edge. `pixels` is only asked for its shape and for rows."""
    for top in window_starts(pixels.shape[0], window[0], overlap):
        rows = pixels[top : top + window[0]][:, :: -1 if mirrored else 1]
        for left in window_starts(pixels.shape[1], window[1], overlap):
            part = rows[:, left : left + window[1]]
            lacking = [(0, window[0] - part.shape[0]), (0, window[1] - part.shape[1]), (0, 0)]
            yield part if part.shape[:2] == window else np.pad(part, lacking)


def cut_window(values: np.ndarray, top: int, left: int, size: Size, outside: int) -> np.ndarray:
    """A view where it lies inside, and otherwise a copy that is filled with `outside`."""
    inside = values[max(top, 0) : max(top + size[0], 0), max(left, 0) : max(left + size[1], 0)]
    if inside.shape[:2] == size:
        return inside
    canvas = np.full((*size, *values.shape[2:]), outside, values.dtype)
    canvas[max(-top, 0) :, max(-left, 0) :][: len(inside), : inside.shape[1]] = inside
    return canvas


def strip_height(width: int, classes: int) -> int:
    """How many rows of logits are handled at once."""
    return max(1, _STRIP_VALUES // (width * classes))


def window_shares(
    starts: Sequence[int], length: int, window: int, tapered: bool
) -> list[np.ndarray]:
    """Each window's share of its pixels along one side. A pixel's shares add up to 1."""
    weights = taper(window) if tapered else np.ones(window, np.float32)
    total = np.zeros(length + window, np.float32)
    for start in starts:
        total[start : start + window] += weights
    return [(weights / total[start : start + window])[: length - start] for start in starts]


def stitch(
    logits: Iterator[np.ndarray], size: Size, window: Size, overlap: float, *, tapered: bool
) -> Iterator[np.ndarray]:
    """The picture's logits in strips from the top, holding only one row of windows.

    With `tapered`, a window counts less towards its edges, where it has seen the least around.
    """
    tops, lefts = (window_starts(*side, overlap) for side in zip(size, window, strict=True))
    downs = window_shares(tops, size[0], window[0], tapered)
    acrosses = window_shares(lefts, size[1], window[1], tapered)
    held: Any = None
    for top, next_top, down in zip(tops, [*tops[1:], size[0]], downs, strict=True):
        for left, across, own in zip(lefts, acrosses, logits, strict=False):
            if held is None:
                held = np.zeros((window[0], size[1], own.shape[-1]), np.float32)
            shares = np.outer(down, across)[..., None]
            held[: len(down), left : left + len(across)] += own[: len(down), : len(across)] * shares
        done, step = next_top - top, strip_height(*held.shape[1:])
        for start in range(0, done, step):
            yield held[start : min(start + step, done)].copy()
        held[:-done] = held[done:]
        held[-done:] = 0
