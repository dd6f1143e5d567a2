"""Random changes to training examples, drawn from a key so that any process makes the same."""

import math
from collections.abc import Sequence
from random import Random

from dbx_lib.data.augment.colour import ColorJitter, RandomBrightness, RandomErasing
from dbx_lib.data.augment.geometry import (
    PadAndCrop,
    RandomCrop,
    RandomFlip,
    RandomQuarterTurn,
    RandomResizedCrop,
    RandomRotation,
    RandomScale,
    RandomVerticalFlip,
)
from dbx_lib.data.augment.mixing import CutMix, Mixing, Mixup
from dbx_lib.data.augment.own import OwnFunction
from dbx_lib.data.augment.policies import AutoAugment, RandAugment
from dbx_lib.data.decode.example import Example
from dbx_lib.specs import SLIDING_OVERLAP, Framing, Size
from dbx_lib.targets import Target

Augmentation = (
    RandomFlip
    | RandomVerticalFlip
    | RandomQuarterTurn
    | RandomScale
    | RandomRotation
    | RandomCrop
    | PadAndCrop
    | RandomResizedCrop
    | RandomBrightness
    | ColorJitter
    | RandomErasing
    | AutoAugment
    | RandAugment
    | Mixup
    | CutMix
    | OwnFunction
)


def find_crop(augmentations: Sequence[Augmentation]) -> RandomCrop | RandomResizedCrop | None:
    """The step that cuts pictures to the image size. Without one they are resized to it."""
    return next((s for s in augmentations if isinstance(s, RandomCrop | RandomResizedCrop)), None)


def framing_after(
    augmentations: Sequence[Augmentation], target: Target, tile_overlap: float | None = None
) -> Framing:
    """How a model that was trained so is to see a picture. Only tiles have a `tile_overlap`."""
    crop = find_crop(augmentations)
    crop_overlap = crop.evaluation_overlap if isinstance(crop, RandomCrop) else 0
    if target.spans_tiles and (tile_overlap or isinstance(crop, RandomCrop)):
        # Without an overlap, every object on a seam would be found in pieces.
        return Framing(kind="windows", overlap=max(tile_overlap or crop_overlap, SLIDING_OVERLAP))
    if overlap := tile_overlap or crop_overlap:
        return Framing(kind="windows", overlap=overlap, is_tapered=True)
    if isinstance(crop, RandomCrop):
        return Framing(kind="windows" if target.per_pixel else "centre", overlap=0.0)
    if crop and not target.is_spatial:
        return Framing(kind="resized_centre", centre_share=crop.evaluation_crop)
    return Framing()


def needed_size(augmentations: Sequence[Augmentation], image_size: Size) -> Size | None:
    """The size beyond which a picture has detail that no draw keeps. None if any may count."""
    zoom = math.prod(max(1, s.max) for s in augmentations if isinstance(s, RandomScale))
    height, width = (zoom * side for side in image_size)
    if (crop := find_crop(augmentations)) is None:
        return math.ceil(height), math.ceil(width)
    earlier = augmentations[: augmentations.index(crop)]
    blind_to_scale = RandomFlip | RandomVerticalFlip | RandomQuarterTurn | Mixing
    if isinstance(crop, RandomCrop) or not all(isinstance(s, blind_to_scale) for s in earlier):
        return None
    area = max(height**2 * crop.ratio[1], width**2 / crop.ratio[0]) / crop.area[0]
    return math.ceil(math.sqrt(area)), math.ceil(math.sqrt(area))


def starts_at_image_size(augmentations: Sequence[Augmentation]) -> bool:
    """Whether every draw begins with the same resize, which can then be done once."""
    varying = RandomCrop | RandomResizedCrop | RandomScale
    return not any(isinstance(step, varying) for step in augmentations)


def describe_colour_steps(augmentations: Sequence[Augmentation], bands: int) -> str | None:
    """What the colour augmentations do differently with other bands than three."""
    names = [
        s.name for s in augmentations if isinstance(s, ColorJitter | AutoAugment | RandAugment)
    ]
    if bands == 3 or not names:
        return None
    return (
        f"With {bands} band(s), {' and '.join(dict.fromkeys(names))} will leave saturation and hue "
        "alone. Every other change is made to each band."
    )


def with_functions_loaded(augmentations: Sequence[Augmentation]) -> tuple[Augmentation, ...]:
    """As functions they travel to ranks that lack their files."""
    return tuple(s.loaded() if isinstance(s, OwnFunction) else s for s in augmentations)


def augment(
    example: Example, augmentations: Sequence[Augmentation], image_size: Size, key: str
) -> Example:
    """The example at `image_size`. Mixing comes later, since it needs a second one."""
    if not augmentations:
        return example.resized(image_size)
    random = Random(key)
    if find_crop(augmentations) is None:
        example = example.resized(image_size)
    for step in augmentations:
        if not isinstance(step, Mixing):
            example = step.apply(example, image_size, random)
    if example.size != image_size:
        example = RandomCrop().apply(example, image_size, random)
    return example
