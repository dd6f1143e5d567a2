"""Segmentation scenes composed from the handwritten digits that scikit-learn ships.

The digits are the UCI optical recognition set, by E. Alpaydin and C. Kaynak.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dbx_lib.errors import InputError

SIZE = 96
CLASS_NAMES = ("background", *map(str, range(10)))
_CELL = SIZE // 2


def write_scenes(folder: Path, counts: dict[str, int]) -> dict[str, dict[str, Any]]:
    """A `mask_folder` source for `train` and for `validation`, which share no digit."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise InputError("The demo needs scikit-learn. Install dbx-lib[local].") from None
    digits, random = load_digits(), np.random.RandomState(0)
    pools = np.split(random.permutation(len(digits.target)), [1400])
    sources = {}
    for split, pool in zip(("train", "validation"), pools, strict=True):
        places = {kind: folder / split / kind for kind in ("images", "masks")}
        for place in places.values():
            place.mkdir(parents=True, exist_ok=True)
        for number in range(counts[split]):
            chosen = random.choice(pool, random.randint(2, 5))
            scene = _compose(digits.images[chosen], digits.target[chosen], random)
            for place, pixels in zip(places.values(), scene, strict=True):
                Image.fromarray(pixels).save(place / f"{number:04d}.png")
        sources[split] = {"type": "mask_folder", **{k: str(v) for k, v in places.items()}}
    return sources


def _compose(
    glyphs: np.ndarray, labels: np.ndarray, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Bright digits of random colours on a dark, uneven ground: only shape tells the class."""
    ground = Image.fromarray(random.randint(0, 110, (4, 4, 3)).astype(np.uint8))
    pixels = np.asarray(ground.resize((SIZE, SIZE), Image.Resampling.BICUBIC), np.float32)
    mask = np.zeros((SIZE, SIZE), np.uint8)
    for glyph, label, cell in zip(glyphs, labels, random.permutation(4), strict=False):
        side = random.randint(_CELL * 3 // 4, _CELL + 1)
        ink = Image.fromarray(glyph.astype(np.float32) / 16)
        cover = np.asarray(ink.resize((side, side), Image.Resampling.BICUBIC)).clip(0, 1)
        top, left = (_CELL * n + random.randint(_CELL - side + 1) for n in divmod(cell, 2))
        window = np.s_[top : top + side, left : left + side]
        pixels[window] += cover[..., None] * (random.randint(150, 256, 3) - pixels[window])
        mask[window][cover > 0.3] = label + 1
    return pixels.round().astype(np.uint8), mask
