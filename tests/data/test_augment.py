from random import Random
from typing import get_args

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from dbx_lib.config.schema import convert
from dbx_lib.data.augment import Augmentation, augment, framing_after, with_functions_loaded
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
from dbx_lib.data.augment.mixing import CutMix, Mixing, Mixup, mix
from dbx_lib.data.augment.policies import OPERATIONS, RandAugment
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.framing import evaluation_views
from dbx_lib.errors import InputError
from dbx_lib.experiment.first_edition import FirstRandAugment
from dbx_lib.specs import IGNORED, Batch
from dbx_lib.targets.classes import OneClass
from dbx_lib.targets.masks import Mask
from tests.pictures import numbered_scene


def scene(size):
    pixels, mask = numbered_scene(255, size, classes=(0, 2))
    label = Image.fromarray(mask.astype(np.int32))
    return Example(
        image=Image.fromarray(pixels), label=label, target=Mask(num_classes=3), size=size
    )


@pytest.mark.parametrize(
    ("steps", "pads"),
    [
        ([], False),
        ([RandomFlip(), RandomScale(), RandomRotation(degrees=40)], True),
        ([RandomRotation(degrees=40), RandomScale(), RandomCrop(), RandomFlip()], True),
        ([RandomCrop(), RandomScale()], True),
        ([RandomQuarterTurn(), RandomResizedCrop(), RandomVerticalFlip()], False),
        ([RandomQuarterTurn(), PadAndCrop()], True),
    ],
)
def test_d14_a_mask_keeps_its_classes_and_stays_on_its_picture(steps, pads):
    seen = set()
    for key in range(20):
        example = augment(scene((61, 83)), steps, (48, 56), str(key))
        pixels, labels = example.pixels(), example.labels()
        assert pixels.shape == (48, 56, 3) and labels.shape == (48, 56)
        seen |= set(np.unique(labels))
        # Red is full on the picture and zero on padding; green is full on class 2. Edges blend.
        red, green = pixels[..., 0], pixels[..., 1]
        assert (labels[green == 255] == 2).all()
        assert (green[labels == 2] > 0).all()
        assert (labels[red == 0] == IGNORED).all()
        assert (red[labels == IGNORED] < 255).all()
    assert seen == ({0, 2, IGNORED} if pads else {0, 2})


def test_flips_are_left_to_right_and_as_frequent_as_asked():
    example = scene((8, 8))
    steps = [RandomFlip(probability=0.25)]
    results = [augment(example, steps, (8, 8), str(key)).pixels() for key in range(200)]
    flipped = sum(np.array_equal(pixels, example.pixels()[:, ::-1]) for pixels in results)
    same = sum(np.array_equal(pixels, example.pixels()) for pixels in results)
    assert flipped + same == 200 and 30 < flipped < 70


def test_a_crop_keeps_the_scale_and_reaches_every_corner():
    example = scene((6, 7))
    crops = {augment(example, [RandomCrop()], (5, 5), str(k)).pixels().tobytes() for k in range(80)}
    whole = example.pixels()
    assert crops == {whole[y : y + 5, x : x + 5].tobytes() for y in range(2) for x in range(3)}


def steps_of(*entries):
    return convert(entries, tuple[Augmentation, ...], "augment")


def many(entry, example, count=40, size=None):
    steps = steps_of(entry)
    return [augment(example, steps, size or example.size, str(key)) for key in range(count)]


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_the_policies_moves_the_mask_only_with_the_picture(name):
    before = scene((40, 56))
    after = OPERATIONS[name](before, 0.7, Random(0))
    pixels, labels = after.pixels(), after.labels()
    assert after.size == before.size and (
        name == "autocontrast" or (pixels != before.pixels()).any()
    )
    if name.startswith(("rotate", "shear", "shift")):
        assert (labels[pixels[..., 1] == 255] == 2).all() and (labels != before.labels()).any()
        assert (labels[pixels[..., 0] == 0] == IGNORED).all()
    else:
        np.testing.assert_array_equal(labels, before.labels())


def test_rand_augment_makes_the_draws_of_the_first_edition_and_nearly_its_pixels():
    rows, columns = np.indices((40, 56))
    ramps = np.stack([4 * rows + 50, 3 * columns + 50, rows + columns + 50], -1).astype(np.uint8)
    example, differing = Example(image=ramps, label=rows % 3, target=Mask(), size=(40, 56)), 0
    exact, fast = (many(k(operations=1), example, 200) for k in (FirstRandAugment, RandAugment))
    for one, other in zip(exact, fast, strict=True):
        np.testing.assert_array_equal(one.labels(), other.labels())
        inside = ndimage.binary_erosion(one.labels() != IGNORED, iterations=2)
        assert np.abs(one.pixels().astype(int) - other.pixels())[inside].max() <= 1
        differing += not np.array_equal(one.pixels(), other.pixels())
    assert 20 < differing < 60  # three operations in sixteen


@pytest.mark.parametrize("kind", [k for k in get_args(Augmentation) if "name" in vars(k)])
def test_each_augmentation_follows_its_key_alone(kind):
    first, again = (
        [e.pixels().tobytes() for e in many(kind(), scene((20, 24)), size=(16, 16))] for _ in "12"
    )
    assert first == again and (len(set(first)) > 1) == (kind not in get_args(Mixing))


def test_quarter_turns_are_drawn_for_each_example():
    example = scene((8, 8))
    turned = {e.pixels().tobytes() for e in many("random_quarter_turn", example)}
    assert turned == {np.rot90(example.pixels(), turns).tobytes() for turns in range(4)}


def test_padding_shifts_a_picture_by_up_to_that_much_each_way():
    padded = np.pad(scene((6, 6)).pixels(), [(1, 1), (1, 1), (0, 0)])
    crops = {
        e.pixels().tobytes()
        for e in many({"name": "pad_and_crop", "padding": 1}, scene((6, 6)), 99)
    }
    assert crops == {padded[y : y + 6, x : x + 6].tobytes() for y in range(3) for x in range(3)}


def test_colour_changes_stay_within_their_bounds():
    grey = Example(image=Image.new("RGB", (20, 20), (100, 100, 100)), label=0, size=(20, 20))
    levels = [
        e.pixels()[0, 0, 0]
        for e in many({"name": "random_brightness", "max_delta": 0.1}, grey, 200)
    ]
    assert 74 <= min(levels) < 80 and 120 < max(levels) <= 126
    erasing = {"name": "random_erasing", "probability": 1, "area": [0.2, 0.3]}
    assert all(0.15 < (e.pixels() == 128).mean() < 0.35 for e in many(erasing, grey))


def test_a_resized_crop_takes_its_share_and_evaluation_takes_the_centre():
    y, x = np.mgrid[:100, :200]
    ramp = Image.fromarray(np.stack([y, x, x], -1).astype(np.uint8))
    example = Example(image=ramp, label=0, size=(100, 200))
    crop = RandomResizedCrop(area=(0.2, 0.3), ratio=(1, 1), evaluation_crop=0.5)
    for cropped in many(crop, example, size=(50, 50)):
        height, width, _ = np.ptp(cropped.pixels(), axis=(0, 1)).tolist()
        assert abs(height - width) <= 2 and 60 <= height <= 78
    ((pixels, *_),) = evaluation_views(example, (50, 50), framing_after([crop], OneClass()))
    np.testing.assert_array_equal(pixels, example.pixels()[25:75, 75:125])


@pytest.mark.parametrize("mixing", [Mixup(alpha=1), CutMix()])
def test_a_mixed_label_has_the_share_of_its_pixels(mixing):
    black, white = (np.full((20, 30, 3), level, np.uint8) for level in (0, 255))
    for key in range(20):
        mixed = mix(
            Batch(white, np.int32(1)), Batch(black, np.int32(0)), OneClass(), [mixing], str(key)
        )
        assert (mixed.labels, mixed.partner_labels) == (1, 0)
        assert mixed.share == pytest.approx(mixed.images.mean() / 255, abs=0.003)
        masks = mix(
            Batch(white, white[..., 0]), Batch(black, black[..., 0]), Mask(), [mixing], str(key)
        )
        blend = masks.share * masks.labels + (1 - masks.share) * masks.partner_labels
        np.testing.assert_allclose(blend, masks.images[..., 0], atol=0.51)


def test_a_function_of_your_own_gets_pixels_mask_and_a_keyed_generator(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def roll(pixels, mask, random):\n"
        "    rows = (random.integers(9) + __import__('numpy').arange(9)) % 9\n"
        "    return pixels[rows] / 1.0, mask[rows]\n"
    )
    steps = with_functions_loaded(steps_of({"function": f"{tmp_path}/mine.py:roll"}))
    results = [augment(scene((9, 9)), steps, (9, 9), key) for key in "aabcd"]
    assert all(((e.pixels()[..., 1] == 255) == (e.labels() == 2)).all() for e in results)
    drawn = [(e.pixels().tobytes(), e.labels().tobytes()) for e in results]
    assert drawn[0] == drawn[1] and len(set(drawn)) > 1


@pytest.mark.parametrize(
    "function",
    [
        lambda pixels: pixels,
        lambda p, m, r: p,
        lambda p, m, r: (p[0], m),
        lambda p, m, r: (p[:2], m),
    ],
)
def test_a_function_that_breaks_the_contract_is_told_it(function):
    with pytest.raises(InputError, match=r"return \(pixels, mask\)|returned"):
        many(function, scene((9, 9)))
