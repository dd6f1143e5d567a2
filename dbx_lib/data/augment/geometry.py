"""Random changes that move a picture and its mask together."""

import math
from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal

from PIL import Image

from dbx_lib.config.schema import (
    Count,
    Fraction,
    Must,
    Positive,
    Probability,
    Settings,
    Share,
    at_most,
)
from dbx_lib.data.decode.example import Example
from dbx_lib.errors import InputError
from dbx_lib.specs import Size

_ASCENDING = Must("[least, most]", lambda pair: pair[0] <= pair[1])
Shares = Annotated[tuple[Share, Share], _ASCENDING]
Ratios = Annotated[tuple[Positive, Positive], _ASCENDING]
Factor = Annotated[Positive, at_most(1_000)]
_TRIES = 10


def draw_box(
    size: Size, area: tuple[float, float], ratio: tuple[float, float], random: Random
) -> tuple[int, int, Size] | None:
    """Top, left and size of a box with a share of the `area`, and width by height in `ratio`."""
    for _ in range(_TRIES):
        pixels = size[0] * size[1] * random.uniform(*area)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            top = int(random.random() * (size[0] - height + 1))
            return top, int(random.random() * (size[1] - width + 1)), (height, width)
    return None


@dataclass(frozen=True, kw_only=True)
class RandomFlip(Settings):
    name: Literal["random_flip"] = "random_flip"  # mirrors left and right
    probability: Probability = 0.5  # the share of examples that are mirrored

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        is_due = random.random() < self.probability
        return example.transposed(Image.Transpose.FLIP_LEFT_RIGHT) if is_due else example


@dataclass(frozen=True, kw_only=True)
class RandomScale(Settings):
    name: Literal["random_scale"] = "random_scale"  # scales by a factor that is drawn uniformly
    min: Factor = 0.5  # the least factor
    max: Factor = 2.0  # the greatest factor

    def check(self) -> None:
        if self.min > self.max:
            raise InputError(f"min ({self.min}) is more than max ({self.max}). Swap them.")

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        factor = random.uniform(self.min, self.max)
        height, width = (max(1, round(side * factor)) for side in example.size)
        return example.resized((height, width))


@dataclass(frozen=True, kw_only=True)
class RandomRotation(Settings):
    name: Literal["random_rotation"] = "random_rotation"  # turns about the centre
    degrees: Positive = 10.0  # the greatest angle, either way

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        return example.rotated(random.uniform(-self.degrees, self.degrees))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(Settings):
    name: Literal["random_crop"] = "random_crop"  # cuts out `image_size` at a random place
    # The share of crops that hold a box's centre, or a pixel of any but a mask's commonest class.
    foreground: Probability = 0.0
    # For masks and boxes, the share of a side that windows have in common outside training.
    evaluation_overlap: Annotated[Fraction, at_most(0.75)] = 0.0

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        # Slack is negative where the picture is smaller: it then lands somewhere on the canvas.
        slack = [have - want for have, want in zip(example.size, image_size, strict=True)]
        ends = [(min(s, 0), max(s, 0)) for s in slack]
        is_due = self.foreground and random.random() < self.foreground
        if is_due and (place := example.target.draw_place(example.labels(), example.size, random)):
            ends = [
                (max(least, at - side + 1), min(most, at))
                for (least, most), at, side in zip(ends, place, image_size, strict=True)
            ]
        top, left = (least + int(random.random() * (most - least + 1)) for least, most in ends)
        return example.window(top, left, image_size)


@dataclass(frozen=True, kw_only=True)
class RandomVerticalFlip(Settings):
    name: Literal["random_vertical_flip"] = "random_vertical_flip"  # mirrors top and bottom
    probability: Probability = 0.5  # the share of examples that are mirrored

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        is_due = random.random() < self.probability
        return example.transposed(Image.Transpose.FLIP_TOP_BOTTOM) if is_due else example


@dataclass(frozen=True, kw_only=True)
class RandomQuarterTurn(Settings):
    name: Literal["random_quarter_turn"] = "random_quarter_turn"  # turns by a multiple of 90°

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        degrees = 90 * int(4 * random.random())
        return example.transposed(Image.Transpose[f"ROTATE_{degrees}"]) if degrees else example


@dataclass(frozen=True, kw_only=True)
class PadAndCrop(Settings):
    name: Literal["pad_and_crop"] = "pad_and_crop"  # shifts the picture
    padding: Annotated[Count, at_most(1_000_000)] = 4  # the greatest shift in pixels, each way

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        top, left = (int(random.random() * (2 * self.padding + 1)) - self.padding for _ in "yx")
        return example.window(top, left, example.size)


@dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(Settings):
    name: Literal["random_resized_crop"] = "random_resized_crop"  # cuts out a box and resizes it
    area: Shares = (0.08, 1.0)  # the box's least and greatest share of the picture
    ratio: Ratios = (3 / 4, 4 / 3)  # the box's least and greatest width over height
    evaluation_crop: Share = 0.875  # the central share of each side that a classifier is scored on

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        box = draw_box(example.size, self.area, self.ratio, random)
        return example.window(*box or centre_box(example.size, image_size, 1)).resized(image_size)


def centre_box(size: Size, image_size: Size, share: float) -> tuple[int, int, Size]:
    """The largest box of `image_size`'s proportions, with its sides shortened to `share`."""
    factor = share * min(size[0] / image_size[0], size[1] / image_size[1])
    height, width = (max(1, round(side * factor)) for side in image_size)
    return (size[0] - height) // 2, (size[1] - width) // 2, (height, width)
