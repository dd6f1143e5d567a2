"""A class for each pixel. Masks are too large for an index, and are read with their pictures."""

import functools
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image

from dbx_lib.errors import InputError
from dbx_lib.portable.tiling import cut_window
from dbx_lib.specs import IGNORED, Size
from dbx_lib.targets.base import Label, Stored, Warp
from dbx_lib.targets.classes import ClassTarget, count_values
from dbx_lib.targets.index import Labels, list_values

FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: 1, Image.Transpose.FLIP_TOP_BOTTOM: 0}  # by axis
_MOST_JPEG_VALUES = 24  # more than a mask has classes, and fewer than one blurred edge gives


@dataclass(frozen=True, kw_only=True)
class Mask(ClassTarget):
    """An example's mask is an array or a Pillow image, whichever the last move left."""

    kind = "mask"
    per_pixel = True

    def fitted(
        self,
        labels: Labels | None,
        names: Sequence[str] | None,
        label_map: Mapping[int | str, int],
        label_offset: int,
    ) -> Self:
        """Masks have `names` where they are drawn from annotations."""
        fitted, count = super().fitted(labels, names, label_map, label_offset), len(names or ())
        if count and (strange := [n for n in fitted.label_map if n not in (*range(count), 255)]):
            raise InputError(
                f"label_map has {strange[0]}, but the annotations' classes are numbered 0 to "
                f"{count - 1}, whatever their ids. Use their names as its keys."
            )
        if count > fitted.num_classes and not (label_map or label_offset):
            raise InputError(
                f"The annotations have {count} classes with the background, but the task has "
                f"{fitted.num_classes}. Set task.num_classes to {count}, or give a label_map."
            )
        return fitted

    def code(self, stored: Stored, name: str) -> Label:
        stored = np.asarray(stored)
        if stored.dtype == np.uint8 and (mask := cv2.LUT(stored, self._table)).min() >= IGNORED:
            return mask
        values, _ = count_values(stored)
        classes = np.array(self.classes_of(values.tolist(), name), np.int32)
        return classes[np.searchsorted(values, stored)]

    @functools.cached_property
    def _table(self) -> np.ndarray:
        classes = map(self.class_of, range(256))
        return np.array([IGNORED - 1 if label is None else label for label in classes], np.int32)

    def refuse_blurred(self, stored: np.ndarray, name: str) -> None:
        """For a mask that was saved as a JPEG."""
        values = count_values(stored)[0].tolist()
        unlisted = set(values) - self.label_map.keys()
        if len(unlisted) > _MOST_JPEG_VALUES or not all(map(self.knows, values)):
            raise InputError(
                f"{name} is a JPEG, whose compression left it the values {list_values(values)}. "
                "Save the masks as PNG, or give the source snap: true and the true values, such as "
                "label_map: {0: 0, 255: 1}."
            )

    def shape(self, size: Size) -> tuple[int, ...]:
        return size

    def logits_shape(self, size: Size) -> tuple[int, ...]:
        return *size, self.num_classes

    def resized(self, label: Label, size: Size) -> Label:
        own = label.shape if isinstance(label, np.ndarray) else label.size[::-1]
        return (
            label if own == size else _as_image(label).resize(size[::-1], Image.Resampling.NEAREST)
        )

    def transposed(self, label: Label, how: Image.Transpose) -> Label:
        if isinstance(label, np.ndarray) and how in FLIPS:
            return cv2.flip(label, FLIPS[how])
        return _as_image(label).transpose(how)

    def warped(self, label: Label, warp: Warp) -> Label:
        return warp.of_image(_as_image(label), Image.Resampling.NEAREST, fillcolor=IGNORED)

    def window(self, label: Label, whole: Size, top: int, left: int, size: Size) -> Label:
        return cut_window(np.asarray(label), top, left, size, IGNORED)

    def pasted(
        self, own: np.ndarray, other: np.ndarray, box: tuple[slice, ...], size: Size
    ) -> Label | None:
        (mask := own.copy())[box] = other[box]
        return mask

    def draw_place(self, label: np.ndarray, size: Size, random: Random) -> tuple[int, int] | None:
        """Each class but the commonest is as likely as any other, however few its pixels."""
        counts = np.bincount(label.ravel() - IGNORED, minlength=2)[1:]
        counts[counts.argmax()] = 0
        if not len(classes := np.flatnonzero(counts)):
            return None
        places = np.flatnonzero(label == classes[int(random.random() * len(classes))])
        return divmod(int(places[int(random.random() * len(places))]), label.shape[1])

    def lent(self, label: np.ndarray, size: Size) -> np.ndarray:
        return label.copy()

    def taken_back(self, label: Label, moved: np.ndarray, size: Size, origin: str) -> Label:
        if moved.shape != size or moved.dtype.kind not in "iu":
            raise InputError(
                f"{origin} returned a mask of shape {moved.shape} and type {moved.dtype} for "
                f"pixels of shape {size}. Return whole numbers, moved alike."
            )
        if not IGNORED <= moved.min() <= moved.max() < self.num_classes:
            raise InputError(
                f"{origin} returned a mask with values from {moved.min()} to {moved.max()}. "
                f"Return the classes 0 to {self.num_classes - 1}, and -1 for ignored."
            )
        return moved.astype(np.int32)

    def only_where(self, label: Label, valid: np.ndarray) -> Label:
        return np.where(valid, label, np.int32(IGNORED))

    def packed(self, stored: Stored, size: Size, labels: Labels | None) -> Any:
        mask, file = _as_image(stored).resize(size[::-1], Image.Resampling.NEAREST), io.BytesIO()
        if (values := np.asarray(mask)).min() >= 0 and values.max() <= 255:
            Image.fromarray(values.astype(np.uint8)).save(file, "PNG")
        else:
            mask.save(file, "TIFF", compression="tiff_adobe_deflate")
        return file.getvalue()

    def packed_type(self) -> Any:
        import pyarrow as pa

        return pa.binary()


def _as_image(mask: Label) -> Image.Image:
    is_image = isinstance(mask, Image.Image)
    return mask if is_image else Image.fromarray(np.ascontiguousarray(mask, np.int32))
