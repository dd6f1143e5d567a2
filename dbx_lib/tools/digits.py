"""Data to try things on, composed from the handwritten digits that scikit-learn ships.

The digits are the UCI optical recognition set, by E. Alpaydin and C. Kaynak.
"""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypedDict

import numpy as np
from PIL import Image

from dbx_lib import console, extras, storage

TaskType = Literal["segmentation", "classification"]

MASK_CLASSES = ("background", *map(str, range(10)))
_CELL = 48
_DONE = "_SUCCESS"
_WRITERS = 16  # a Volume takes long over each file


class SampleData(TypedDict):
    """The keys of an experiment that read the pictures."""

    task: dict[str, str | int]
    image_size: int
    train_data: dict[str, str]
    validation_data: dict[str, str]


def write_digits(folder: str, task: TaskType, examples: int) -> SampleData:
    root = storage.join(folder, f"digits-{task}-{examples}")
    counts = {"train": max(10, examples), "validation": max(10, examples // 8)}
    if not storage.exists(storage.join(root, _DONE)):
        extras.require("sklearn")
        console.say(f"Composing pictures of handwritten digits in {root}")
        with storage.writing_to(root), ThreadPoolExecutor(_WRITERS) as pool:
            list(pool.map(lambda file: _save(root, *file), _files(task, counts)))
            storage.write_bytes(storage.join(root, _DONE), b"")
    has_classes = task == "classification"
    return SampleData(
        task={"type": task} if has_classes else {"type": task, "num_classes": len(MASK_CLASSES)},
        image_size=_CELL if has_classes else 2 * _CELL,
        train_data=_source(storage.join(root, "train"), task),
        validation_data=_source(storage.join(root, "validation"), task),
    )


def _source(folder: str, task: TaskType) -> dict[str, str]:
    if task == "classification":
        return {"type": "image_folder", "path": folder}
    return {"type": "mask_folder", "images": f"{folder}/images", "masks": f"{folder}/masks"}


def _save(root: str, name: str, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    storage.write_bytes(storage.join(root, name), buffer.getvalue())


def _files(task: TaskType, counts: dict[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    from sklearn.datasets import load_digits

    digits, random = load_digits(), np.random.RandomState(0)
    pools = np.split(random.permutation(len(digits.target)), [1400])
    for (split, count), pool in zip(counts.items(), pools, strict=True):
        for number in range(count):
            if task == "classification":
                chosen = random.choice(pool[digits.target[pool] == number % 10], 1)
                pixels, _ = _compose(digits.images[chosen], digits.target[chosen], 1, random)
                yield f"{split}/{number % 10}/{number:04d}.png", pixels
                continue
            chosen = random.choice(pool, random.randint(2, 5))
            pixels, mask = _compose(digits.images[chosen], digits.target[chosen], 2, random)
            yield f"{split}/images/{number:04d}.png", pixels
            yield f"{split}/masks/{number:04d}.png", mask


def _compose(
    glyphs: np.ndarray, labels: np.ndarray, across: int, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Bright digits of random colours on a dark, uneven ground: only shape tells the class."""
    size = (across * _CELL, across * _CELL)
    ground = Image.fromarray(random.randint(0, 110, (4, 4, 3)).astype(np.uint8))
    pixels = np.asarray(ground.resize(size, Image.Resampling.BICUBIC), np.float32)
    mask = np.zeros(size, np.uint8)
    for glyph, label, cell in zip(glyphs, labels, random.permutation(across**2), strict=False):
        side = random.randint(_CELL * 3 // 4, _CELL + 1)
        ink = Image.fromarray(glyph.astype(np.float32) / 16)
        cover = np.asarray(ink.resize((side, side), Image.Resampling.BICUBIC)).clip(0, 1)
        top, left = (_CELL * n + random.randint(_CELL - side + 1) for n in divmod(cell, across))
        window = np.s_[top : top + side, left : left + side]
        pixels[window] += cover[..., None] * (random.randint(150, 256, 3) - pixels[window])
        mask[window][cover > 0.3] = label + 1
    return pixels.round().astype(np.uint8), mask
