"""Random changes to a picture's pixels that leave its mask as it is."""

from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal

from PIL import Image, ImageEnhance

from dbx_lib.config.schema import Must, Probability, Settings
from dbx_lib.data.augment.geometry import Ratios, Shares, draw_box
from dbx_lib.data.decode.example import Example
from dbx_lib.specs import Size

GREY = (128, 128, 128)


def shifted(image: Image.Image, levels: int) -> Image.Image:
    return image.point([min(max(level + levels, 0), 255) for level in range(256)] * 3)


def erased(image: Image.Image, top: int, left: int, size: Size) -> Image.Image:
    image = image.copy()
    image.paste(GREY, (left, top, left + size[1], top + size[0]))
    return image


@dataclass(frozen=True, kw_only=True)
class RandomBrightness(Settings):
    name: Literal["random_brightness"] = "random_brightness"  # adds one value to every pixel
    max_delta: Probability = 0.2  # the greatest change, as a share of 255

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        levels = round(255 * random.uniform(-self.max_delta, self.max_delta))
        return example.repainted(lambda image: shifted(image, levels))


@dataclass(frozen=True, kw_only=True)
class ColorJitter(Settings):
    name: Literal["color_jitter"] = "color_jitter"  # changes the colours
    brightness: Probability = 0.4  # the factor lies within this distance of 1
    contrast: Probability = 0.4  # the factor lies within this distance of 1
    saturation: Probability = 0.4  # the factor lies within this distance of 1
    # The greatest change of hue, as a share of a whole turn.
    hue: Annotated[float, Must("between 0 and 0.5", lambda value: 0 <= value <= 0.5)] = 0.0

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        def jitter(image: Image.Image) -> Image.Image:
            for enhancer, most in (
                (ImageEnhance.Brightness, self.brightness),
                (ImageEnhance.Contrast, self.contrast),
                (ImageEnhance.Color, self.saturation),
            ):
                if most:
                    image = enhancer(image).enhance(1 + random.uniform(-most, most))
            if turn := round(255 * random.uniform(-self.hue, self.hue)):
                table = [(level + turn) % 256 for level in range(256)] + [*range(256)] * 2
                image = image.convert("HSV").point(table).convert("RGB")
            return image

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
            return example.repainted(lambda image: erased(image, *box))
        return example
