"""Changes to a picture's pixels that leave its mask as it is, and augmentations made of them.

Floats are never rounded, and 8-bit RGB gets the levels that Pillow gives. Stored runs resume on
those levels, so the 8-bit arithmetic must not change. Saturation and hue need three bands, and
leave any other picture as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal

import cv2
import numpy as np
from PIL import Image

from dbx_lib.config.schema import Must, Probability, Settings
from dbx_lib.data.augment.geometry import Ratios, Shares, draw_box
from dbx_lib.data.decode.example import Example
from dbx_lib.specs import Size

_GREY = 128
_LEVELS = np.arange(256)
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
# In 65,536ths, and then a half for rounding. Every sum of these is exact in float32.
_WHOLE_LUMINANCE = np.array([[19595, 38470, 7471, 32768]], np.float32) / 65536
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _is_8_bit(image: np.ndarray) -> bool:
    return image.dtype == np.uint8


def _each_value(image: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For 8 bits, `change` works on the 256 levels, and the pixels are looked up."""
    if _is_8_bit(image):
        return cv2.LUT(image, change(_LEVELS).astype(np.uint8))
    return change(image)


def _away_from(base: float | np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
    result = values.astype(np.float32, order="C")
    result -= base
    result *= np.float32(factor)
    result += base
    # Several times the speed of `clip` in NumPy 1.
    cv2.threshold(rows := result.reshape(len(result), -1), 255, 0, cv2.THRESH_TRUNC, rows)
    return cv2.threshold(rows, 0, 0, cv2.THRESH_TOZERO, rows)[1].reshape(values.shape)


def _grey(image: np.ndarray) -> np.ndarray:
    if _is_8_bit(image):
        return cv2.transform(image.astype(np.float32), _WHOLE_LUMINANCE).astype(np.uint8)
    return (image @ _LUMINANCE)[..., None] if image.shape[2] == 3 else image


def _counts(image: np.ndarray) -> list[np.ndarray]:
    """Of each level, for each band."""
    return [
        cv2.calcHist([image], [band], None, [256], [0, 256]).ravel().astype(np.int64)
        for band in range(3)
    ]


def _look_up(image: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    return cv2.LUT(image, np.stack(tables, axis=-1).clip(0, 255).astype(np.uint8)[None])


def _shift(image: np.ndarray, levels: int) -> np.ndarray:
    return _each_value(image, lambda values: (values + levels).clip(0, 255))


def erase(image: np.ndarray, top: int, left: int, size: Size) -> np.ndarray:
    image = image.copy()
    image[max(top, 0) : top + size[0], max(left, 0) : left + size[1]] = _GREY
    return image


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _each_value(image, lambda values: _away_from(0, values, factor))


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    grey = _grey(image)
    mean = int(cv2.sumElems(grey)[0] / grey.size + 0.5) if _is_8_bit(image) else grey.mean((0, 1))
    return _each_value(image, lambda values: _away_from(mean, values, factor))


def saturation(image: np.ndarray, factor: float) -> np.ndarray:
    grey = _grey(image)
    if _is_8_bit(image):  # NumPy is slow to broadcast over so short an axis
        grey = cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB).astype(np.float32)
    return _away_from(grey, image, factor).astype(image.dtype, copy=False)


def sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    if not _is_8_bit(image):
        bands = [cv2.filter2D(band.copy(), -1, _SMOOTHING) for band in np.moveaxis(image, -1, 0)]
        return _away_from(np.stack(bands, axis=-1), image, factor)
    smooth = image.astype(np.float32)  # the outermost pixels stay as they are
    smooth[1:-1, 1:-1] = cv2.filter2D(image, -1, _SMOOTHING)[1:-1, 1:-1]
    return _away_from(smooth, image, factor).astype(np.uint8)


def hue(image: np.ndarray, turn: int) -> np.ndarray:
    """By `turn` of 256 parts."""
    if _is_8_bit(image):
        table = [(level + turn) % 256 for level in range(256)] + [*range(256)] * 2
        return np.asarray(Image.fromarray(image).convert("HSV").point(table).convert("RGB"))
    if image.shape[2] != 3:
        return image
    turned: np.ndarray = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2HSV)
    turned[..., 0] = (turned[..., 0] + turn * 360 / 256) % 360
    return cv2.cvtColor(turned, cv2.COLOR_HSV2RGB).clip(0, 255)


def autocontrast(image: np.ndarray) -> np.ndarray:
    if _is_8_bit(image):
        return _look_up(image, list(map(_stretching_table, _counts(image))))
    least, spread = image.min(axis=(0, 1)), np.ptp(image, axis=(0, 1))
    return np.where(spread > 0, (image - least) / np.maximum(spread, 1e-12) * 255, image)


def _stretching_table(counts: np.ndarray) -> np.ndarray:
    least, most = np.flatnonzero(counts)[[0, -1]]
    if least == most:
        return _LEVELS
    scale = 255 / (most - least)
    return _LEVELS * scale - least * scale


def equalize(image: np.ndarray) -> np.ndarray:
    if _is_8_bit(image):
        return _look_up(image, list(map(_equalizing_table, _counts(image))))
    bands = []
    for band in np.moveaxis(image, -1, 0):
        _, places, counts = np.unique(band.ravel(), return_inverse=True, return_counts=True)
        below = np.cumsum(counts) - counts
        bands.append((255 * below / below[-1])[places].reshape(band.shape) if below[-1] else band)
    return np.stack(bands, axis=-1).astype(np.float32)


def _equalizing_table(counts: np.ndarray) -> np.ndarray:
    below = np.cumsum(counts) - counts
    step = below[np.flatnonzero(counts)[-1]] // 255
    return (below + step // 2) // step if step else _LEVELS


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    return _each_value(image, lambda values: values - values % 2 ** (8 - bits))


def solarize(image: np.ndarray, threshold: int) -> np.ndarray:
    """Inverts what is at least as bright as `threshold`."""
    return _each_value(image, lambda values: np.where(values < threshold, values, 255 - values))


def lift_shadows(image: np.ndarray, levels: int) -> np.ndarray:
    return _each_value(image, lambda values: np.where(values < _GREY, values + levels, values))


@dataclass(frozen=True, kw_only=True)
class RandomBrightness(Settings):
    name: Literal["random_brightness"] = "random_brightness"  # adds one value to every pixel
    max_delta: Probability = 0.2  # the greatest change, as a share of 255

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        levels = round(255 * random.uniform(-self.max_delta, self.max_delta))
        return example.repainted(lambda image: _shift(image, levels))


@dataclass(frozen=True, kw_only=True)
class ColorJitter(Settings):
    name: Literal["color_jitter"] = "color_jitter"  # changes the colours
    brightness: Probability = 0.4  # the factor lies within this distance of 1
    contrast: Probability = 0.4  # the factor lies within this distance of 1
    saturation: Probability = 0.4  # the factor lies within this distance of 1
    # The greatest change of hue, as a share of a whole turn.
    hue: Annotated[float, Must("between 0 and 0.5", lambda value: 0 <= value <= 0.5)] = 0.0

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        def jitter(image: np.ndarray) -> np.ndarray:
            for change, most in (
                (brightness, self.brightness),
                (contrast, self.contrast),
                (saturation, self.saturation),
            ):
                if most:
                    image = change(image, 1 + random.uniform(-most, most))
            turn = round(255 * random.uniform(-self.hue, self.hue))
            return hue(image, turn) if turn else image

        return example.repainted(jitter)


@dataclass(frozen=True, kw_only=True)
class RandomErasing(Settings):
    name: Literal["random_erasing"] = "random_erasing"  # paints a box grey, but not in the mask
    probability: Probability = 0.25  # the share of examples that get a box
    area: Shares = (0.02, 0.33)  # the box's least and greatest share of the picture
    ratio: Ratios = (0.3, 3.3)  # the box's least and greatest width over height

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        is_due = random.random() < self.probability
        if box := is_due and draw_box(example.size, self.area, self.ratio, random):
            return example.repainted(lambda image: erase(image, *box))
        return example
