"""What a mask's file says counts: its no-data, its place, its palette, and a legend beside it."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

import dbx_lib
from dbx_lib.data.decode.masks import decode_mask
from dbx_lib.data.prepare import sampling
from dbx_lib.errors import InputError
from tests.deep_pictures import TRANSFORM, by_gdal
from tests.pictures import encode, smooth_photo, write
from tests.splits import examples, open_split, open_tiled

SIZE = (32, 48)
CLASSES = np.uint8(np.indices(SIZE)[1] // 16)
COLOURS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 0, 200]])


def pairs(root, masks, save=encode, suffix="png", mask_suffix=None):
    for number, mask in enumerate(masks):
        write(root / f"images/{number}.{suffix}", save(smooth_photo(SIZE, number)))
        write(root / f"masks/{number}.{mask_suffix or suffix}", mask)
    return {"type": "mask_folder", "images": f"{root}/images", "masks": f"{root}/masks"}


def scenes(root, mask):
    return pairs(root, [mask] * 4, by_gdal, "tif")


def started(root):
    """What `init` wrote, `check`'s report on the training data, and the masks as they are read."""
    written = yaml.safe_load(Path(path := dbx_lib.init(root)).read_text())
    report = dbx_lib.check(path)
    assert report.ok, str(report)
    train = report.splits["train_data"]
    split = open_split(written["train_data"], len(train.classes), masks=True)
    return written, train, [example.labels() for example in examples(split)]


@pytest.mark.parametrize(
    ("blank", "dtype", "options"),
    [
        (15, "u1", {}),
        (15, "u1", {"nbits": 4}),
        (-9999, "i2", {}),
        (np.nan, "f4", {}),
        (None, "u1", {}),
    ],
)
def test_what_a_masks_file_hides_is_ignored(blank, dtype, options, tmp_path):
    hidden = np.indices(SIZE)[0] < 5
    stored = np.where(hidden, blank or 7, CLASSES).astype(dtype)
    mask = by_gdal(stored, None if blank else ~hidden, nodata=blank, **options)
    source, expected = scenes(tmp_path / "data", mask), np.where(hidden, -1, CLASSES)
    written, train, masks = started(tmp_path / "data")
    assert (len(train.classes), train.ignored_pixels) == (3, 4 * hidden.sum())
    packed = dbx_lib.pack(written, "packed")["train_data"]
    for split in (open_split(packed, 3, masks=True), open_tiled(source, 48, 3)):
        masks.append(examples(split)[0].labels()[:32])
    np.testing.assert_array_equal(masks, [expected] * 6)


def test_a_no_data_background_is_refused_until_the_map_lists_it_as_init_does(tmp_path):
    source = scenes(tmp_path / "data", by_gdal(np.uint8(CLASSES == 1), nodata=0))
    with pytest.raises(InputError, match="no-data value is the background, list it in label_map"):
        open_split(source)
    np.testing.assert_array_equal(started(tmp_path / "data")[2][0], CLASSES == 1)


@pytest.mark.parametrize("opener", [lambda s: open_split(s, 3), lambda s: open_tiled(s, 16, 3)])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({4: 10, 5: TRANSFORM[5] - 320}, "32.0 pixels off its picture .*, and is mirrored"),
        ({2: TRANSFORM[2] + 50}, "5.0 pixels off"),
        ({0: 20}, "48.0 pixels off"),
        ({2: TRANSFORM[2] + 0.01}, None),
    ],
)
def test_a_mask_that_lies_elsewhere_is_refused(changes, message, opener, tmp_path):
    transform = [changes.get(n, own) for n, own in enumerate(TRANSFORM)]
    source = scenes(tmp_path, by_gdal(CLASSES, transform=transform))
    if message:
        with pytest.raises(InputError, match=message):
            opener(source)
    else:
        assert len(opener(source))


def indexed(order):
    (image := Image.fromarray(np.uint8(order)[CLASSES])).putpalette(COLOURS[np.argsort(order)])
    return encode(image)


def test_palettes_that_differ_are_refused_and_init_reads_them_by_colour(tmp_path):
    source = pairs(tmp_path / "data", map(indexed, [(0, 1, 2), (2, 0, 1), (1, 2, 0), (0, 1, 2)]))
    with pytest.raises(InputError, match=r"colors: \[\[0, 0, 0\], \[0, 0, 200\], \[200, 0, 0\]\]"):
        open_split(source, 3)
    np.testing.assert_array_equal(started(tmp_path / "data")[2], [np.array([0, 2, 1])[CLASSES]] * 4)
    assert len(open_split(source | {"label_map": {0: 0, 1: 1, 2: 2}}, 3)) == 4


def test_masks_outside_the_sample_and_in_other_splits_are_held_to_its_palette(
    tmp_path, experiment, monkeypatch
):
    usual, odd = indexed((0, 1, 2)), indexed((0, 2, 1))
    monkeypatch.setattr(sampling, "SAMPLE_SIZE", 2)
    with pytest.raises(InputError, match=r"3\.png shows the label 1 as \[0, 0, 200\]"):
        examples(open_split(pairs(tmp_path / "a", [usual] * 3 + [odd]), 3))
    keys = {
        "train_data": pairs(tmp_path / "b", [usual] * 9),
        "task": {"type": "segmentation", "num_classes": 3},
    }
    report = dbx_lib.check(experiment | keys | {"validation_data": pairs(tmp_path / "c", [odd])})
    assert "validation_data" in report.errors[0] and "shows the label 1" in report.errors[0]


def test_white_as_1_in_some_files_and_as_255_in_others_is_refused(tmp_path):
    source = pairs(tmp_path, [encode(CLASSES == 1), encode(np.uint8(CLASSES == 1) * 255)])
    with pytest.raises(
        InputError, match=r"stores the colour \[255, 255, 255\] as 1, and .* as 255"
    ):
        open_split(source)


@pytest.mark.parametrize("grey", [0, 255])
def test_a_masks_shape_may_be_in_its_transparency(grey):
    for shape in (np.uint8(CLASSES == 1) * 255, CLASSES * 0):
        content = encode(np.dstack([np.full((*SIZE, 3), grey, np.uint8), shape]))
        np.testing.assert_array_equal(decode_mask(content, "a"), shape)


LEGENDS = {
    "blue first": ("class_dict.csv", "name,b,g,r\nsoil,0,0,0\nroof,0,0,200\nlake,200,0,0"),
    "an index": ("class_dict.csv", ",name,r,g,b\n0,soil,0,0,0\n1,roof,200,0,0\n2,lake,0,0,200"),
    "long titles": ("classes.csv", "Red;Green;Blue;Class\n0;0;0;soil\n200;0;0;roof\n0;0;200;lake"),
    "hexadecimal": ("legend.csv", "label,color\nsoil,#000000\nroof,#C80000\nlake,#0000c8"),
    "CVAT": ("labelmap.txt", "# label:color\nsoil:0,0,0::\nroof:200,0,0::\nlake:0,0,200::"),
    "CamVid": ("label_colors.txt", "0 0 0\tsoil\n200 0 0\troof\n0 0 200\tlake"),
}
NUMBERED = {
    "Roboflow": ("masks/_classes.csv", "Pixel Value, Class\n0, soil\n1, roof\n2, lake"),
    "LabelMe": ("labels.txt", "__ignore__\nsoil\nroof\nlake"),
    "names first": ("classes.txt", "name id\nlake 2\nsoil 0\nroof 1"),
}


@pytest.mark.parametrize("kind", [*LEGENDS, *NUMBERED])
def test_a_legend_names_the_classes(kind, tmp_path):
    name, text = (LEGENDS | NUMBERED)[kind]
    mask = (
        indexed((2, 0, 1))
        if kind == "CVAT"
        else encode(COLOURS[CLASSES] if kind in LEGENDS else CLASSES)
    )
    pairs(tmp_path / "data", [mask] * 4)
    write(tmp_path / "data" / name, text.encode())
    _, train, masks = started(tmp_path / "data")
    assert list(train.classes) == ["soil", "roof", "lake"]
    np.testing.assert_array_equal(masks[0], CLASSES)


def test_nnunets_layout_is_read_with_its_names_and_its_ignored_label(tmp_path):
    root, stored = tmp_path / "Dataset001", np.where(np.indices(SIZE)[0] < 2, np.uint8(3), CLASSES)
    for number in range(6):
        part = "Tr" if number < 4 else "Ts"
        write(root / f"images{part}/a_{number}_0000.png", smooth_photo(SIZE, number))
        write(root / f"labels{part}/a_{number}.png", stored)
    labels = {"background": 0, "roof": 1, "lake": 2, "ignore": 3}
    write(root / "dataset.json", json.dumps({"labels": labels}).encode())
    written, train, _ = started(root)
    assert (list(train.classes), train.ignored_pixels) == (list(labels)[:3], 4 * 96)
    assert written["test_data"]["images"].endswith("imagesTs")
    write(root / "imagesTr/a_0_0001.png", smooth_photo(SIZE, 9))
    with pytest.raises(InputError, match="a file for each channel"):
        dbx_lib.init(root, "other.yaml")


def soft(levels, number):
    disc = np.hypot(*np.mgrid[-16:16, -24 - number : 24 - number]) < 7
    sharp = np.where(disc, levels[-1], levels[1] * (CLASSES == 0) * (len(levels) > 2))
    return cv2.GaussianBlur(np.uint8(sharp), (3, 3), 0.7)


@pytest.mark.parametrize("layout", ["beside", "sheet"])
@pytest.mark.parametrize("levels", [(0, 255), (0, 100, 200)])
def test_soft_edges_beside_their_photos_give_the_true_classes(layout, levels, tmp_path):
    names = [f"{('Free', 'Crack')[n % 2]}/Imgs/exp_{n}" for n in range(8)]
    for number, name in enumerate(names):
        write(tmp_path / f"data/{name}.jpg", encode(smooth_photo(SIZE, number), "JPEG"))
        write(tmp_path / f"data/{name}.png", soft(levels, number) * np.uint8(number % 2))
    if layout == "sheet":
        rows = "".join(f"{name}.jpg,{name}.png\n" for name in names)
        write(tmp_path / "data/all.csv", f"image,mask\n{rows}".encode())
    _, train, masks = started(tmp_path / "data")
    assert (train.examples, len(train.classes), train.ignored_pixels) == (8, len(levels), 0)
    assert masks[0][16, 25] == len(levels) - 1


def test_thin_classes_and_an_unlabelled_background_stay_classes(tmp_path):
    mask = np.uint8(CLASSES == 1) * 50
    mask[[5, 10, 15]] = [[100], [150], [200]]
    pairs(tmp_path / "data", [encode(mask)] * 4)
    legend = "0 unlabeled\n50 road\n100 left\n150 middle\n200 right"
    write(tmp_path / "data/classes.txt", legend.encode())
    _, train, _ = started(tmp_path / "data")
    assert (list(train.classes), train.ignored_pixels) == (legend.split()[1::2], 0)


def test_many_true_classes_are_not_taken_for_soft_edges(tmp_path):
    mask = np.uint8(np.indices(SIZE)[0] // 4 * 12 + np.indices(SIZE)[1] // 4)
    pairs(tmp_path / "data", [encode(mask)] * 4)
    assert len(started(tmp_path / "data")[1].classes) == 96
