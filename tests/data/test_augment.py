import numpy as np
import pytest
from PIL import Image

from dbx_lib.data.augment import RandomCrop, RandomFlip, RandomRotation, RandomScale, augment
from dbx_lib.data.example import Example
from dbx_lib.data.labels import IGNORED
from tests.pictures import numbered_scene


def scene(size):
    pixels, mask = numbered_scene(255, size, classes=(0, 2))
    label = Image.fromarray(mask.astype(np.int32))
    return Example(image=Image.fromarray(pixels), label=label, size=size)


@pytest.mark.parametrize(
    ("steps", "pads"),
    [
        ([], False),
        ([RandomFlip(), RandomScale(), RandomRotation(degrees=40)], True),
        ([RandomRotation(degrees=40), RandomScale(), RandomCrop(), RandomFlip()], True),
        ([RandomCrop(), RandomScale()], True),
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
