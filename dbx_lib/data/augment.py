"""Random changes to training examples. Each one moves a picture and its mask together."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from dbx_lib.config.schema import Positive, Probability, Settings
from dbx_lib.data.example import Example, Size
from dbx_lib.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RandomFlip(Settings):
    name: Literal["random_flip"] = "random_flip"
    probability: Probability = 0.5

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        return example.mirrored() if random.random() < self.probability else example


@dataclass(frozen=True, kw_only=True)
class RandomScale(Settings):
    name: Literal["random_scale"] = "random_scale"
    min: Positive = 0.5
    max: Positive = 2.0

    def check(self) -> None:
        if self.min > self.max:
            raise InputError(f"min ({self.min}) is more than max ({self.max}). Swap them.")

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        factor = random.uniform(self.min, self.max)
        height, width = (max(1, round(side * factor)) for side in example.size)
        return example.resized((height, width))


@dataclass(frozen=True, kw_only=True)
class RandomRotation(Settings):
    name: Literal["random_rotation"] = "random_rotation"
    degrees: Positive = 10.0

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        return example.rotated(random.uniform(-self.degrees, self.degrees))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(Settings):
    name: Literal["random_crop"] = "random_crop"

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        # Slack is negative where the picture is smaller: it then lands somewhere on the canvas.
        slack = [have - want for have, want in zip(example.size, image_size, strict=True)]
        top, left = (min(s, 0) + int(random.random() * (abs(s) + 1)) for s in slack)
        return example.window(top, left, image_size)


Augmentation = RandomFlip | RandomScale | RandomRotation | RandomCrop


def keeps_scale(augmentations: Sequence[Augmentation]) -> bool:
    """Whether pictures are cut to the image size at their own scale, instead of being resized."""
    return any(isinstance(step, RandomCrop) for step in augmentations)


def augment(
    example: Example, augmentations: Sequence[Augmentation], image_size: Size, key: str
) -> Example:
    """The example at `image_size`. The same `key` gives the same result in any process."""
    random = Random(key)
    if not keeps_scale(augmentations):
        example = example.resized(image_size)
    for step in augmentations:
        example = step.apply(example, image_size, random)
    if example.size != image_size:
        example = RandomCrop().apply(example, image_size, random)
    return example
