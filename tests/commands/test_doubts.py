"""`check` does not call data ready if an expert would doubt it at a glance."""

import json
import re

import numpy as np
import pytest

import dbx_lib
from dbx_lib.cli import main
from tests.commands.test_stated_splits import plain
from tests.data.test_depth_and_bands import source_of
from tests.data.test_stated_masks import CLASSES, SIZE, pairs, soft
from tests.deep_pictures import by_gdal, tiff
from tests.pictures import encode, smooth_photo, write, write_image_folder

PHOTOS = [smooth_photo(SIZE, number) for number in range(40)]


def masks(root, mask, classes, **keys):
    task = {"type": "segmentation", "num_classes": classes}
    return plain(pairs(root, [mask] * 4) | keys, task=task, model="unet")


def some_files_of_12_bits(root):
    files = [tiff(np.uint16(p) * (16 if n < 2 else 257)) for n, p in enumerate(PHOTOS[:20])]
    return plain(source_of(root, files)), "2 of 20 pictures, such as .*0.tif, are nearly flat"


def all_nearly_black(root):
    return plain(source_of(root, [encode(p // 20) for p in PHOTOS[:4]])), "nearly flat"


def dark_by_depth(root):
    files = [*map(encode, PHOTOS[:3]), *(tiff(np.uint16(p) * 70) for p in PHOTOS[3:6])]
    return plain(source_of(root, files)), "stored as uint16 and reach about 6. of 255"


def masks_among_photos(root):
    files = [
        encode(own) for n in range(4) for own in (PHOTOS[n], np.uint8(CLASSES == 1) * (255 - n))
    ]
    return plain(source_of(root, files)), "4 of 8 pictures, .* look like masks"


def classes_on_edges(root):
    return masks(root, encode(soft((0, 250), 0)), 251), "classes hold only pixels on edges"


def foreground_ignored(root):
    mask = np.uint8(CLASSES == 1) * 255
    mask[:2, :2] = 1
    return masks(root, encode(mask), 2), "more ignored pixels .* If 255 is a class"


def white_in_some_files(root):
    files = [encode(np.uint8(CLASSES == 1) * value) for value in (1, 1, 1, 255)]
    experiment = masks(root, files[0], 2)
    pairs(root, files)
    return experiment, "1 masks hold only 0 and 255"


def background_hidden(root):
    mask = by_gdal(CLASSES * (np.indices(SIZE)[0] < 9), nodata=0)
    return masks(root, mask, 3), "Most of the masks' pixels are no-data"


def a_list_for_a_name(root):
    return plain(write_image_folder(root, 4, classes=("['a', 'b']", "c"))), "looks like a list"


def joined_names(root):
    return plain(write_image_folder(root, 6, classes=("a", "b", "a,b"))), "'a,b' looks like a list"


def splits_for_classes(root):
    return plain(write_image_folder(root, 4, classes=("train", "val"))), "look like splits"


def a_class_for_each_picture(root):
    source = write_image_folder(root, 20, classes=[f"id{n}" for n in range(20)])
    return plain(source), "the only ones of their class"


@pytest.mark.parametrize(
    "make",
    [
        *(some_files_of_12_bits, all_nearly_black, dark_by_depth, masks_among_photos),
        *(classes_on_edges, foreground_ignored, white_in_some_files, background_hidden),
        *(a_list_for_a_name, joined_names, splits_for_classes, a_class_for_each_picture),
    ],
)
def test_what_looks_wrong_is_not_ready(make, tmp_path):
    experiment, doubt = make(tmp_path / "data")
    report = dbx_lib.check(experiment)
    assert not (report.ok or report.errors) and "is ready" not in str(report)
    assert any(re.search(doubt, text) for text in report.doubts), report.doubts


def test_doubts_fail_the_command_until_they_are_accepted(tmp_path):
    path = write(tmp_path / "a.yaml", json.dumps(all_nearly_black(tmp_path / "data")[0]).encode())
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(path)])
    main(["check", str(path), "--accept-doubts"])


def test_calm_water_among_photos_is_not_doubted(tmp_path):
    water = [encode(photo // 50 + 60) for photo in PHOTOS[:4]]
    assert dbx_lib.check(plain(source_of(tmp_path, [*water, *map(encode, PHOTOS[:8])]))).ok


def test_what_the_experiment_spells_out_is_not_doubted(tmp_path):
    experiment, _ = foreground_ignored(tmp_path / "data")
    experiment["train_data"]["label_map"] = {255: 255}
    assert dbx_lib.check(experiment).ok
