import numpy as np
import pytest

import dbx_lib
from tests import formats
from tests.pictures import numbered_scene, numbers_of, write, write_image_folder, write_mask_folder

pytestmark = pytest.mark.usefixtures("in_process")


def load(source, **options):
    return dbx_lib.data.load(source, **{"image_size": 16, "global_batch_size": 4} | options)


def passes(dataset, count=1):
    return [n for x, _ in dataset.repeat(count).as_numpy_iterator() for n in numbers_of(x)]


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("name", ["folders", "tfrecord raw", "parquet paths", "arrays", "npz"])
def test_the_labels_say_which_task_it_is(tmp_path, name, masks):
    dataset = load(formats.WRITERS[name](tmp_path, [range(6)], masks))
    images, labels = map(np.concatenate, zip(*dataset.as_numpy_iterator(), strict=True))
    assert (images.dtype, labels.dtype, dataset.num_examples) == (np.float32, np.int32, 6)
    np.testing.assert_equal(labels, [formats.label_of(int(n), masks) for n in numbers_of(images)])


def test_a_later_epoch_can_be_the_first(tmp_path):
    source = dbx_lib.data.ImageFolder(path=write_image_folder(tmp_path, 13)["path"])
    assert passes(load(source, training=True), 3)[24:] == passes(
        load(source, training=True, initial_epoch=2)
    )


def test_another_split_takes_the_training_classes(tmp_path):
    train = load(write_image_folder(tmp_path / "a", 3, classes="abc") | {"label_map": {2: 0, 0: 2}})
    assert train.class_names == ["c", "b", "a"]
    test = load(write_image_folder(tmp_path / "b", 1, classes="c"), classes_from=train)
    assert [labels.tolist() for _, labels in test.as_numpy_iterator()] == [[0]]


def test_padding_has_the_ignore_label_and_tiles_cover_each_pixel(tmp_path):
    task = {"type": "segmentation", "num_classes": 2, "ignore_label": 9}
    dataset = load(
        write_mask_folder(tmp_path, 3), image_size=[10, 16], augment=["random_crop"], task=task
    )
    labels = np.concatenate([labels for _, labels in dataset.as_numpy_iterator()])
    assert np.bincount(labels.ravel())[[0, 1, 9]].tolist() == [3 * 192, 3 * 64, 3 * 64]


def test_a_skipped_example_shortens_its_batch(tmp_path):
    keys = write_mask_folder(tmp_path, 8) | {"skip_unreadable": True}
    write(tmp_path / "images/005.png", b"")
    write(tmp_path / "masks/006.png", numbered_scene(0)[1] * 0 + 255)
    for training in (True, False):
        dataset = load(keys, training=training)
        assert sorted(passes(dataset)) == [0, 1, 2, 3, 4, 6, 7] and len(dataset.skipped) == 1
    singly = passes(load(keys, training=True, global_batch_size=1))
    assert len(singly) == 8 and len(set(singly)) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": True, "global_batch_size": 9}, "4 examples, fewer than"),
        ({"task": "classification"}, "has no labels for classification"),
        ({"image_size": 0}, "image_size must be 1 or more"),
    ],
)
def test_wrong_arguments_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(dbx_lib.InputError, match=message):
        load(write_mask_folder(tmp_path, 4), **options)


def test_mixing_gives_a_probability_for_each_class(tmp_path):
    mixing = [{"name": "mixup", "alpha": 5}]
    dataset = load(write_image_folder(tmp_path, 12, classes="abc"), training=True, augment=mixing)
    labels = np.concatenate([labels for _, labels in dataset.as_numpy_iterator()])
    assert labels.shape == (12, 3) and labels.max(axis=1).min() < 0.9
    np.testing.assert_allclose(labels.sum(axis=1), 1, rtol=1e-6)
