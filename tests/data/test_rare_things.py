"""Crops that lie on the foreground, and an order in which rare classes come more often."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbx_lib.data.augment.geometry import RandomCrop
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.order import TrainingOrder, share_met
from dbx_lib.errors import InputError
from dbx_lib.experiment.class_weights import with_balanced_sampling
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.specs import IGNORED
from dbx_lib.targets.masks import Mask
from dbx_lib.tasks import Multilabel
from tests.data.test_loader import Blocks
from tests.pictures import numbered_scene, numbers_of, write, write_mask_folder
from tests.splits import global_batches, open_split


def crops(mask, foreground, size=(8, 8), count=400):
    image = np.zeros((*mask.shape, 3), np.uint8)
    example = Example(image=image, label=mask, target=Mask(num_classes=3), size=mask.shape)
    step = RandomCrop(foreground=foreground)
    return [step.apply(example, size, Random(seed)).labels() for seed in range(count)]


def test_the_share_of_crops_holds_a_rare_class_and_each_as_often():
    mask = np.zeros((200, 300), np.int32)
    mask[0, 299], mask[100:110, 50:60], mask[150:] = 1, 2, IGNORED
    assert all((crop > 0).any() for crop in crops(mask, 1))
    held = Counter(int(crop.max()) for crop in crops(mask, 0.5))
    assert held[1] == pytest.approx(100, abs=25) and held[2] == pytest.approx(100, abs=25)
    assert sum((crop > 0).any() for crop in crops(mask, 0)) < 10


def test_the_rare_pixel_lies_anywhere_in_its_crop_and_no_crop_leaves_the_picture():
    (mask := np.zeros((50, 50), np.int32))[25, 25] = 1
    assert len({int(crop.argmax()) for crop in crops(mask, 1, (4, 4))}) == 16
    (mask := np.zeros((50, 50), np.int32))[0, 49] = 1
    assert all(crop.min() == 0 and crop[0, -1] == 1 for crop in crops(mask, 1, count=20))


@pytest.mark.parametrize("fill", [0, IGNORED])
def test_a_mask_without_foreground_and_a_small_one_are_cropped_too(fill):
    assert len(crops(np.full((20, 20), fill, np.int32), 1, count=3)) == 3
    (small := np.full((5, 20), fill, np.int32))[2, 3:5] = 1
    assert all(crop.shape == (8, 8) for crop in crops(small, 1, count=20))


@given(st.lists(st.floats(0.01, 50), min_size=2, max_size=60), st.integers(0, 99))
def test_each_example_comes_within_one_of_its_frequency(weights, epoch):
    frequencies = np.array(weights) / np.mean(weights)
    order = TrainingOrder(
        block_sizes=np.ones(len(weights), int),
        example_bytes=1,
        global_batch_size=1,
        seed=0,
        frequencies=frequencies,
    )
    counts = np.bincount(order.positions(epoch).ravel(), minlength=len(weights))
    assert counts.sum() == len(weights) and np.abs(counts - frequencies).max() < 1 + 1e-6


@pytest.mark.parametrize(("power", "ratio"), [(1, 9), (0.5, 3)])
def test_a_class_comes_by_the_power_of_its_rarity(power, ratio, tmp_path):
    for number in range(20):
        write(tmp_path / f"d/{'ab'[number > 1]}/{number}.png", numbered_scene(number)[0])
    split = open_split({"type": "image_folder", "path": str(tmp_path / "d")})
    frequencies = with_balanced_sampling(split, power).frequencies
    assert frequencies[0] / frequencies[-1] == pytest.approx(ratio)
    assert with_balanced_sampling(split, 0).frequencies is None


def test_pictures_without_any_label_count_as_a_class(tmp_path):
    rows = ["file,a,b", *(f"{n}.png,{int(n < 4)},{int(n < 1)}" for n in range(20))]
    for number in range(20):
        write(tmp_path / f"{number}.png", numbered_scene(number)[0])
    source = {"type": "csv", "path": str(write(tmp_path / "a.csv", "\n".join(rows).encode()))}
    source |= {"image_column": "file", "label_column": ["a", "b"]}
    split = open_split(source, task=Multilabel())
    frequencies = with_balanced_sampling(split, 1).frequencies
    assert sorted(frequencies / frequencies.min()) == pytest.approx([1] * 16 + [4] * 3 + [16])


@pytest.mark.parametrize(
    ("task", "keys", "words"),
    [
        ("regression", {"balanced_sampling": 1}, "needs classes"),
        ("classification", {"augment": [{"name": "random_crop", "foreground": 1}]}, "needs masks"),
    ],
)
def test_a_key_that_could_do_nothing_is_refused(task, keys, words):
    plain = {"model": "resnet18", "image_size": 8, "optimizer": "sgd", "epochs": 1, "task": task}
    plain |= {"train_data": {"type": "parquet", "path": "a"}, "global_batch_size": 2}
    with pytest.raises(InputError, match=words):
        load_experiment(plain | keys)


def test_masks_of_a_rare_class_come_again_with_new_draws_on_any_workers_and_after_a_pause(tmp_path):
    source = write_mask_folder(tmp_path, 50)
    for number in range(5, 50):
        write(tmp_path / f"masks/{number:03}.png", np.zeros((16, 16), np.uint8))
    split = with_balanced_sampling(open_split(source), 1)
    loader = Loader(
        split=replace(split, source=Blocks(split.source)),
        image_size=(6, 6),
        global_batch_size=5,
        augmentations=[RandomCrop()],
    )
    images, _ = whole = global_batches(loader, 1)
    rare = [one.tobytes() for batch in images for one in batch if numbers_of(one[None])[0] < 5]
    assert len(rare) == pytest.approx(50 * 50 / 95, abs=3) and len(set(rare)) > len(rare) - 4
    np.testing.assert_equal(global_batches(loader, 3), whole)
    np.testing.assert_equal(global_batches(loader, 2, first_step=3), [part[3:] for part in whole])


@pytest.mark.parametrize(("passes", "views"), [(0.4, 1), (3, 1), (1.5, 2), (5, 8)])
def test_the_share_of_views_that_are_met_is_as_in_a_simulation(passes, views):
    random, examples = np.random.RandomState(0), 4000
    drawn = np.arange(int(passes * examples)) % examples
    met = len(np.unique(drawn * views + random.randint(views, size=len(drawn))))
    assert share_met(passes, views) == pytest.approx(met / examples / views, abs=0.02)
