"""A decoded picture with its label, and the geometry that moves both alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import cv2
import numpy as np
from PIL import Image

from dbx_lib.portable.tiling import cut_window, window_corners
from dbx_lib.specs import Size
from dbx_lib.targets.base import UNLABELLED, Label, Target, Warp
from dbx_lib.targets.masks import FLIPS

# Arrays are cropped without a copy and may lie in the cache, so nothing changes one in place.
Raster: TypeAlias = Image.Image | np.ndarray

# Up to this, plain bilinear sampling still touches every pixel.
_MOST_PLAIN_SHRINKING = 2
_OPENCV_SIDE = 2**15 - 1  # it warps only what is shorter


@dataclass(frozen=True, kw_only=True)
class Example:
    image: Raster
    label: Label
    target: Target = UNLABELLED  # which knows how to move the label
    # Resizing waits until pixels are needed, so that several in a row blur only once.
    size: Size
    is_reduced: bool = False  # whether a slight resize may go without antialiasing

    def resized(self, size: Size) -> "Example":
        return self if size == self.size else self._with(self.image, self.label, size)

    def settled(self) -> "Example":
        """With the resizing done."""
        return self._with(self._sized_image(), self._sized_label(), self.size)

    def transposed(self, how: Image.Transpose) -> "Example":
        label = self.target.transposed(self.label, how)
        is_turned = how in (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270)
        size = (self.size[1], self.size[0]) if is_turned else self.size
        return self._with(_transposed(self.image, how), label, size)

    def repainted(self, paint: Callable[[np.ndarray], np.ndarray]) -> "Example":
        return self._with(paint(self.pixels()), self._sized_label(), self.size)

    def sheared(self, x: float, y: float, *, fast: bool = False) -> "Example":
        """About the centre."""
        matrix = (1, x, -x * self.size[0] / 2, y, 1, -y * self.size[1] / 2)
        affine = (self.size[::-1], Image.Transform.AFFINE, matrix)
        return self._warped(
            lambda image, *how, **fill: image.transform(*affine, *how, **fill),
            ((1, x), (y, 1)),
            fast=fast,
        )

    def rotated(self, degrees: float, *, fast: bool = False) -> "Example":
        cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        return self._warped(
            lambda image, *how, **fill: image.rotate(degrees, *how, **fill),
            ((cosine, -sine), (sine, cosine)),
            fast=fast,
        )

    def _warped(self, warp: Callable[..., Image.Image], linear: Any, *, fast: bool) -> "Example":
        """With `fast`, OpenCV applies the `linear` map to 8-bit pixels, to 1/32 of a pixel."""
        image, label = self._sized_image(), self._sized_label()
        if fast and not _is_deep(image) and max(self.size) < _OPENCV_SIDE:
            centre = (np.array(self.size[::-1]) - 1) / 2
            matrix = np.column_stack([linear, centre - np.dot(linear, centre)])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            image = cv2.warpAffine(np.asarray(image), matrix, self.size[::-1], flags=flags)
        else:
            image = _moved(image, lambda own: warp(own, Image.Resampling.BILINEAR))
        label = self.target.warped(label, Warp(self.size, linear, warp))
        return self._with(image, label, self.size)

    def window(self, top: int, left: int, size: Size) -> "Example":
        """A part of this example. What lies outside it is black, and has no label."""
        image, label = self._sized_image(), self._sized_label()
        if isinstance(image, np.ndarray):
            image = cut_window(image, top, left, size, 0)
        else:
            image = image.crop((left, top, left + size[1], top + size[0]))
        label = self.target.window(label, self.size, top, left, size)
        return self._with(image, label, size)

    def windows(self, size: Size) -> list["Example"]:
        """Side by side, so that each pixel is in one of them."""
        return [self.window(*corner, size) for corner in window_corners(self.size, size)]

    def pixels(self) -> np.ndarray:
        return np.asarray(self._sized_image())

    def labels(self) -> np.ndarray:
        return self.target.array(self._sized_label())

    def _with(self, image: Raster, label: Label, size: Size) -> "Example":
        return Example(
            image=image, label=label, target=self.target, size=size, is_reduced=self.is_reduced
        )

    def _sized_image(self) -> Raster:
        if (have := _size_of(self.image)) == self.size:
            return self.image
        shrinking = max(have[0] / self.size[0], have[1] / self.size[1])
        if self.is_reduced and shrinking < _MOST_PLAIN_SHRINKING:
            return cv2.resize(np.asarray(self.image), self.size[::-1])  # 6 times Pillow's speed
        return resize(self.image, self.size)

    def _sized_label(self) -> Label:
        return self.target.resized(self.label, self.size)


def resize(image: Raster, size: Size) -> Raster:
    return _moved(image, lambda own: own.resize(size[::-1], Image.Resampling.BILINEAR))


def _is_deep(raster: Raster) -> bool:
    return isinstance(raster, np.ndarray) and raster.dtype == np.float32


def _moved(raster: Raster, move: Callable[[Image.Image], Image.Image]) -> Raster:
    """Pillow holds floats only band by band, and moves them as it does 8-bit RGB."""
    if not _is_deep(raster):
        return move(_as_picture(raster))
    bands = np.ascontiguousarray(np.moveaxis(np.asarray(raster), -1, 0))
    return np.stack([np.asarray(move(Image.fromarray(band))) for band in bands], axis=-1)


def _size_of(raster: Raster) -> Size:
    if isinstance(raster, np.ndarray):
        return raster.shape[0], raster.shape[1]
    return raster.height, raster.width


def _as_picture(raster: Raster) -> Image.Image:
    if not isinstance(raster, np.ndarray):
        return raster
    return Image.fromarray(np.ascontiguousarray(raster, np.uint8))


def _transposed(raster: Raster, how: Image.Transpose) -> Raster:
    if isinstance(raster, np.ndarray) and how in FLIPS:
        return np.flip(raster, FLIPS[how]) if _is_deep(raster) else cv2.flip(raster, FLIPS[how])
    return _moved(raster, lambda own: own.transpose(how))
