"""What an expert sees at a glance: whether a picture is flat or a mask, and a mask's edges soft."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dbx_lib.portable.stored import StoredPicture

FLAT_LEVELS = 20  # of 255; 12 bits that are taken for 16 span 16
_SAMPLED_SIDE, _FEW_LEVELS = 64, 8
SURELY_MASK, LIKELY_MASK, PHOTO = 97, 80, 60  # bounds on `Look.plainness`
_SOLID_SHARE, _LEAST_SOFT_VALUES = 0.1, 3


class Look(NamedTuple):
    storage: str  # such as `12 bits` or `float32`
    brightest: int  # of the levels that the model gets
    is_flat: bool
    plainness: int  # the percentage of it that its few commonest levels cover

    @classmethod
    def of(cls, picture: StoredPicture, pixels: np.ndarray, valid: np.ndarray | None) -> "Look":
        """`pixels` are as the model gets them. `valid` has some that are true."""
        bits = picture.units.bits if picture.units else 0
        whole = pixels if valid is None else pixels[valid][None]
        steps = (side // _SAMPLED_SIDE + 1 for side in whole.shape[:2])
        some = whole[:: next(steps), :: next(steps)]
        counts = np.bincount(some.mean(axis=-1).astype(np.uint8).ravel(), minlength=256)
        levels = [level for level in np.argsort(counts)[-_FEW_LEVELS:] if counts[level]]
        # Calm water has few levels too, but they are neighbours, and not the first few.
        is_calm = len(levels) > 1 and np.ptp(levels) < FLAT_LEVELS < max(levels)
        # The sample may have missed a thin stroke.
        is_flat = all(np.ptp(own, axis=(0, 1)).max() < FLAT_LEVELS for own in (some, whole))
        return cls(
            storage=f"{bits} bits" if bits else picture.dtype.name,
            brightest=int(some.max()),
            is_flat=is_flat,
            plainness=PHOTO if is_calm else int(100 * counts[levels].sum() / counts.sum()),
        )


def inner_values(mask: np.ndarray) -> np.ndarray:
    """The pixels whose four neighbours are the same."""
    middle = mask[1:-1, 1:-1]
    around = (mask[:-2, 1:-1], mask[2:, 1:-1], mask[1:-1, :-2], mask[1:-1, 2:])
    return middle[np.logical_and.reduce([middle == own for own in around])]


def edge_values(pixels: Mapping[int, int], inner: Mapping[int, int]) -> set[int]:
    """Values that fill no area, as smoothing leaves them. One or two may be thin classes."""
    found = {value for value, n in pixels.items() if inner.get(value, 0) < _SOLID_SHARE * n}
    return found if len(found) >= _LEAST_SOFT_VALUES else set()
