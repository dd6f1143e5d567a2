"""AutoAugment (Cubuk et al., 2019) and RandAugment (Cubuk et al., 2020).

Operations and their strengths are those that EfficientNet was trained with. Keras 3.2 has
neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal

import numpy as np

from dbx_lib.config.schema import Count, Must, Settings, at_most
from dbx_lib.data.augment import colour
from dbx_lib.data.decode.example import Example
from dbx_lib.specs import Size

# Each takes the example, a strength from 0 to 1, and the random stream.
Operation = Callable[[Example, float, Random], Example]

_SHIFT = 100 / 224  # of a side, at full strength
_CUTOUT = 80 / 224


def _signed(most: float, strength: float, random: Random) -> float:
    return most * strength * (1 if random.random() < 0.5 else -1)


def _painting(change: Callable[[np.ndarray, float], np.ndarray]) -> Operation:
    return lambda example, strength, _: example.repainted(lambda image: change(image, strength))


def _enhancing(change: Callable[[np.ndarray, float], np.ndarray]) -> Operation:
    return _painting(lambda image, strength: change(image, 0.1 + 1.8 * strength))


def _cut_out(example: Example, strength: float, random: Random) -> Example:
    height, width = (round(side * _CUTOUT * strength) for side in example.size)
    y, x = (int(side * random.random()) for side in example.size)
    box = y - height // 2, x - width // 2, (height, width)
    return example.repainted(lambda image: colour.erase(image, *box))


def _warps(*, fast: bool) -> dict[str, Operation]:
    return {
        "rotate": lambda e, s, r: e.rotated(_signed(30, s, r), fast=fast),
        "shear_x": lambda e, s, r: e.sheared(_signed(0.3, s, r), 0, fast=fast),
        "shear_y": lambda e, s, r: e.sheared(0, _signed(0.3, s, r), fast=fast),
    }


OPERATIONS: dict[str, Operation] = {
    "autocontrast": _painting(lambda image, _: colour.autocontrast(image)),
    "equalize": _painting(lambda image, _: colour.equalize(image)),
    "invert": _painting(lambda image, _: colour.solarize(image, 0)),
    # At least one bit: the original's none gives a black picture.
    "posterize": _painting(lambda image, s: colour.posterize(image, max(1, int(4 * s)))),
    "solarize": _painting(lambda image, s: colour.solarize(image, int(256 * s))),
    "lift": _painting(lambda image, s: colour.lift_shadows(image, int(110 * s))),
    "color": _enhancing(colour.saturation),
    "contrast": _enhancing(colour.contrast),
    "brightness": _enhancing(colour.brightness),
    "sharpness": _enhancing(colour.sharpness),
    "cutout": _cut_out,
    **_warps(fast=False),
    "shift_x": lambda e, s, r: e.window(0, round(_signed(_SHIFT * e.size[1], s, r)), e.size),
    "shift_y": lambda e, s, r: e.window(round(_signed(_SHIFT * e.size[0], s, r)), 0, e.size),
}
_FAST_OPERATIONS = OPERATIONS | _warps(fast=True)

# The ImageNet policy `v0`: pairs of operation, probability and magnitude out of 10.
_POLICY_TABLE = """
    equalize .8 1  shear_y .8 4       color .4 9  equalize .6 3       color .4 1  rotate .6 8
    solarize .8 3  equalize .4 7      solarize .4 2  solarize .6 2    color .2 0  equalize .8 8
    equalize .4 8  lift .8 3          shear_x .2 9  rotate .6 8       color .6 1  equalize 1 2
    invert .4 9  rotate .6 0          equalize 1 9  shear_y .6 3      color .4 7  equalize .6 0
    posterize .4 6  autocontrast .4 7 solarize .6 8  color .6 9       solarize .2 4  rotate .8 9
    rotate 1 7  shift_y .8 9          shear_x 0 0  solarize .8 4      shear_y .8 0  color .6 4
    color 1 0  rotate .6 2            equalize .8 4  equalize 0 8     equalize 1 4 autocontrast .6 2
    shear_y .4 7  lift .6 7           posterize .8 2  solarize .6 10  solarize .6 8  equalize .6 1
    color .8 6  rotate .4 5
"""
_WORDS = _POLICY_TABLE.split()
_STEPS = [
    (OPERATIONS[name], float(probability), int(magnitude) / 10)
    for name, probability, magnitude in zip(_WORDS[::3], _WORDS[1::3], _WORDS[2::3], strict=True)
]


@dataclass(frozen=True, kw_only=True)
class AutoAugment(Settings):
    name: Literal["auto_augment"] = "auto_augment"  # applies AutoAugment's policy for ImageNet

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        first = 2 * int(random.random() * len(_STEPS) / 2)
        for operation, probability, strength in _STEPS[first : first + 2]:
            if random.random() < probability:
                example = operation(example, strength, random)
        return example


@dataclass(frozen=True, kw_only=True)
class RandAugment(Settings):
    name: Literal["rand_augment"] = "rand_augment"  # applies some of 16 operations
    operations: Annotated[Count, at_most(1_000)] = 2  # how many operations each example gets
    # how strong they are
    magnitude: Annotated[float, Must("between 0 and 10", lambda value: 0 <= value <= 10)] = 9.0

    @property
    def choices(self) -> dict[str, Operation]:
        return _FAST_OPERATIONS

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        choices = list(self.choices.values())
        for _ in range(self.operations):
            operation = choices[int(random.random() * len(choices))]
            example = operation(example, self.magnitude / 10, random)
        return example
