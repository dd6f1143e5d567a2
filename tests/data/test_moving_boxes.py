"""After any augmentation, each box still lies on its rectangle."""

from random import Random

import numpy as np
import pytest

from dbx_lib.config.schema import convert
from dbx_lib.data.augment import Augmentation, augment
from dbx_lib.data.augment.mixing import CutMix
from dbx_lib.data.decode.example import Example
from dbx_lib.specs import Batch
from dbx_lib.targets.boxes import Boxes

TARGET, SIZE = Boxes(num_classes=2, capacity=8), (120, 160)


def example(band=0, corners=(40, 20, 100, 60)):
    left, top, right, bottom = corners
    (pixels := np.zeros((*SIZE, 3), np.uint8))[top:bottom, left:right, band] = 255
    label = np.array([[band, *np.divide(corners, SIZE[::-1] * 2), 1]], np.float32)
    return Example(image=pixels, label=label, target=TARGET, size=SIZE)


def extent(is_set):
    rows, columns = np.nonzero(is_set)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def upend(pixels, boxes, random):
    boxes[:, [2, 4]] = len(pixels) - boxes[:, [4, 2]]
    return pixels[::-1], boxes


@pytest.mark.parametrize(
    "step",
    [
        *("random_flip", "random_vertical_flip", "random_quarter_turn", "random_scale"),
        *("random_crop", "random_resized_crop"),
        {"name": "pad_and_crop", "padding": 60},
        {"name": "random_rotation", "degrees": 25},
        upend,
    ],
    ids=lambda step: getattr(step, "__name__", str(step)),
)
def test_a_box_follows_its_pixels(step):
    steps, places = [convert(step, Augmentation, "")], set()
    for key in range(40):
        moved = augment(example(), steps, size := (72, 96), str(key))
        boxes, shown = TARGET.in_pixels(moved.label, size), moved.pixels()[..., 0] > 127
        if len(boxes) and boxes[0, 5]:
            np.testing.assert_allclose(boxes[0, 1:5], extent(shown), atol=1.6)
        assert len(boxes) or not shown.any()
        places.add(tuple(boxes.round().ravel()))
    assert len(places) > 1 or step is upend


def test_a_shear_moves_a_box_too():
    for shear in ((0.3, 0), (0, -0.3)):
        moved = example().sheared(*shear)
        found = TARGET.in_pixels(moved.label, SIZE)[0, 1:5]
        np.testing.assert_allclose(found, extent(moved.pixels()[..., 0] > 127), atol=1.1)


@pytest.mark.parametrize(("left", "wanted"), [(60, [1]), (80, [0]), (100, [])])
def test_what_is_mostly_cut_away_is_neither_object_nor_background(left, wanted):
    assert example().window(0, left, (120, 60)).label[:, 5].tolist() == wanted


def test_crops_on_the_foreground_hold_the_box():
    step = convert({"name": "random_crop", "foreground": 1}, Augmentation, "")
    small = example(corners=(140, 100, 150, 110))
    assert all(len(augment(small, [step], (32, 32), str(key)).label) for key in range(30))


def test_cutmix_keeps_each_box_that_is_mostly_seen():
    own, other = (Batch(x.pixels(), x.labels()) for x in (example(), example(1, (70, 50, 130, 90))))
    outcomes = set()
    for seed in range(60):
        mixed = CutMix().mix(own, other, TARGET, Random(seed))
        objects = tuple(mixed.labels[mixed.labels[:, 5] > 0, 0])
        assert objects == tuple(n for n in (0, 1) if np.count_nonzero(mixed.images[..., n]) >= 1200)
        outcomes.add(objects)
    assert outcomes >= {(0,), (1,), (0, 1)}
