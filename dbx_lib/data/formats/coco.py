"""The pixels of a COCO annotation's `segmentation`, as COCO's own tools draw them."""

from typing import Any

import numpy as np

from dbx_lib.specs import Size


def _polygons(segmentation: list[Any]) -> list[list[float]]:
    """Those with three points or more. Some tools write a single one without its outer list."""
    nested = isinstance(next(iter(segmentation), None), list)
    return [polygon for polygon in (segmentation if nested else [segmentation]) if len(polygon) > 5]


def has_area(segmentation: Any) -> bool:
    return bool(segmentation) and (isinstance(segmentation, dict) or bool(_polygons(segmentation)))


def cover(segmentation: Any, size: Size) -> np.ndarray:
    """Raises `ValueError` for what pycocotools would misread, since its C code checks nothing."""
    from pycocotools import mask as coco

    if not isinstance(segmentation, dict):
        flat = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in _polygons(segmentation)]
        if not all((np.abs(points) <= 16 * max(size)).all() for points in flat):
            raise ValueError("a polygon has a point far outside the picture")
        areas = [points.ravel().tolist() for points in flat]
        return coco.decode(coco.merge(coco.frPyObjects(areas, *size))).astype(bool)
    if tuple(segmentation["size"]) != size:
        raise ValueError(
            f"its run lengths are for the size {segmentation['size']}, not {list(size)}"
        )
    counts = segmentation["counts"]
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its run lengths do not add up to the picture's pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size, order="F")


def _unpacked(text: str) -> list[int]:
    """Each number is signed, in groups of five bits. From the fourth on, it is a difference."""
    runs: list[int] = []
    value = bits = 0
    for code in (ord(letter) - 48 for letter in text):
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= bool(code & 16) << bits
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs
