"""COCO and LabelMe."""

import base64
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as reference

import dbx_lib
from dbx_lib.data.sources.coco import paint
from dbx_lib.errors import InputError
from dbx_lib.portable.scaling import Scaling
from tests import formats
from tests.pictures import encode, write
from tests.splits import examples, guessed, open_split

BLANK = np.zeros((4, 6, 3), np.uint8)


def box(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


def masks_of(split):
    return [example.labels().tolist() for example in examples(split)]


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
def test_both_kinds_of_run_lengths_give_the_mask_back(mask):
    packed = reference.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    plain = np.diff([0, *changes, mask.size]).tolist()
    for counts in (packed, plain):
        paint([(1, {"size": mask.shape, "counts": counts})], found := np.zeros(mask.shape, "u1"))
        np.testing.assert_array_equal(found, mask)


def write_coco(root, annotations, name="all.json", **changes):
    for picture in "ab":
        write(root / f"images/{picture}.png", BLANK)
    document = {
        "categories": [{"id": 90, "name": "ball"}, {"id": 3, "name": "dog"}],
        "images": [{"id": p, "file_name": f"{p}.png", "height": 4, "width": 6} for p in "ba"],
        "annotations": [{"image_id": "a", "category_id": 3} | one for one in annotations],
    }
    return {
        "type": "coco",
        "path": write(root / name, json.dumps(document | changes).encode("utf-8-sig")),
    }


def test_coco_paints_small_objects_over_large_ones(tmp_path):
    annotations = [
        {"category_id": 90, "area": 2, "segmentation": box(0, 0, 1, 1) + box(5, 3, 6, 4)},
        {"area": 6, "segmentation": [*box(0, 0, 3, 2), [1, 1, 2, 2]]},
        {"category_id": 90, "iscrowd": 1, "segmentation": {"size": [4, 6], "counts": [8, 4, 12]}},
    ]
    split = open_split(write_coco(tmp_path, annotations), 3, masks=True)
    first = [[2, 1, 2, 0, 0, 0], [1, 1, 2, 0, 0, 0], [0, 0, 2, 0, 0, 0], [0, 0, 2, 0, 0, 2]]
    assert masks_of(split) == [first, BLANK[..., 0].tolist()]
    assert split.class_names() == ["background", "dog", "ball"]
    assert split.source.notes == ("1 picture(s) have no annotation, so they are all background.",)


@given(st.lists(st.lists(st.floats(-9, 49), min_size=6, max_size=6), min_size=1, max_size=3))
def test_polygons_cover_what_pycocotools_says(polygons):
    paint([(1, polygons)], found := np.zeros((30, 41), "u1"))
    expected = reference.decode(reference.merge(reference.frPyObjects(polygons, 30, 41)))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("noted", [{"iscrowd": 1, "area": 1}, {"area": 0}, {}, {"area": 24}])
@pytest.mark.parametrize("step", [1, -1])
def test_the_drawing_decides_what_lies_on_top(noted, step, tmp_path):
    small = {"category_id": 90, "segmentation": box(1, 1, 2, 2)} | noted
    large = {"segmentation": box(0, 0, 3, 3)} | ({"area": 9} if noted.get("area") else {})
    split = open_split(write_coco(tmp_path, [small, large][::step]), 3, masks=True)
    assert masks_of(split)[0][1][:4] == [1, 2, 1, 0]


def test_ids_in_text_are_ordered_and_matched_as_numbers(tmp_path):
    categories = [{"id": "10", "name": "ball"}, {"id": "3", "name": "dog"}]
    keys = write_coco(tmp_path, [{"segmentation": box(0, 0, 1, 1)}], categories=categories)
    split = open_split(keys, 3, masks=True)
    assert (split.class_names(), masks_of(split)[0][0][0]) == (["background", "dog", "ball"], 1)


def test_an_older_run_keeps_the_order_of_its_objects_and_classes(tmp_path):
    small = {"category_id": "10", "segmentation": box(1, 1, 2, 2), "iscrowd": 1}
    large = {"category_id": "3", "segmentation": box(0, 0, 3, 3)}
    categories = [{"id": "3", "name": "dog"}, {"id": "10", "name": "ball"}]
    keys = write_coco(tmp_path, [small, large], categories=categories)
    split = open_split(keys, 3, masks=True, scaling=Scaling(is_literal=True))
    assert split.class_names() == ["background", "ball", "dog"]
    assert masks_of(split)[0][1][:4] == [2, 2, 2, 0]


def test_small_objects_in_a_large_picture_take_no_memory_of_its_size():
    mask = np.zeros((4000, 4000), "u1")
    shapes = [(1, box(n * 39, n * 39, n * 39 + 12, n * 39 + 12)) for n in range(100)]
    tracemalloc.start()
    paint(shapes, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.sum() == 100 * 144 and peak < mask.size / 10


def test_a_huge_number_in_json_is_refused_with_the_limit(tmp_path):
    keys = write_coco(tmp_path, [])
    keys["path"].write_text('{"images": [{"id": ' + "7" * 5000 + "}]}")
    with pytest.raises(InputError, match="over 4,300 digits, which is the limit"):
        open_split(keys, masks=True)


def test_another_split_takes_the_training_datas_numbers_by_name(tmp_path):
    keys = write_coco(
        tmp_path, [{"segmentation": box(0, 0, 1, 1)}], categories=[{"id": 3, "name": "ball"}]
    )
    split = open_split(keys, 3, masks=True, class_names=("background", "dog", "ball"))
    assert masks_of(split)[0][0][:2] == [2, 0]
    with pytest.raises(InputError, match="'ball', which the training data lacks"):
        open_split(keys, masks=True, class_names=("background", "dog"))


@pytest.mark.parametrize(
    ("annotation", "changes", "message"),
    [
        ({"bbox": [0, 0, 1, 1], "segmentation": []}, {}, "a.png, has an object with no outline"),
        ({"segmentation": {"size": [4, 6], "counts": [9, 99]}}, {}, "do not add up"),
        ({"segmentation": {"size": [6, 4], "counts": [9, 15]}}, {}, "are for the size"),
        ({"segmentation": box(0, 0, 1e9, 1)}, {}, "far outside"),
        ({"segmentation": [[0, 0, 2, 2]]}, {}, "an object with no outline"),
        (
            {"segmentation": [[0, 0, 1, 1, 2, 0, 1]]},
            {},
            "Cannot draw the annotation of images/a.png",
        ),
        ({"segmentation": [[0, 0, 1, 1] * 500_000]}, {}, "1,000,000 points, and the limit is"),
        ({"segmentation": [[0, 0, 90, 90] * 40_000]}, {}, "pixels long, and the limit is"),
        ({"segmentation": {"size": [4, 6], "counts": "o" * 10**6}}, {}, "limit of 7 letters"),
        ({"segmentation": {"size": [4, 6], "counts": "o" * 99 + "0"}}, {}, "limit of 7 letters"),
        ({"category_id": 4}, {}, "category 4, which it does not list"),
        ({"image_id": "c"}, {}, "an image that it does not list"),
        ({}, {"images": [{"id": "a"}]}, "lacks the key 'file_name'"),
        ({}, {"images": [{"id": "a", "file_name": "c.png"}]}, "'c.png', is not in"),
        ({}, {"categories": [{"id": n, "name": n} for n in range(4)]}, "num_classes to 5"),
    ],
)
def test_a_coco_file_that_would_mislead_is_refused(annotation, changes, message, tmp_path):
    keys = write_coco(tmp_path, [{"segmentation": box(0, 0, 2, 2)} | annotation], **changes)
    with pytest.raises(InputError, match=message):
        open_split(keys, 3, masks=True)


def test_labelme_paints_each_kind_of_shape_in_order(tmp_path):
    def shape(label, kind, points, **more):
        return {"label": label, "shape_type": kind, "points": points} | more

    bitmap = base64.b64encode(encode(np.eye(2, dtype=np.uint8))).decode()
    shapes = [
        shape("dog", None, [[0, 0], [19, 0], [0, 19]]),
        shape("ball", "circle", [[30, 10], [33, 14]]),
        shape("_background_", "rectangle", [[4, 4], [2, 2]]),
        shape("__ignore__", "point", [[30, 30]]),
        shape("dog", "linestrip", [[0, 35], [15, 35]]),
        shape("ball", "mask", [[20, 20], [21, 21]], mask=bitmap),
    ]
    about = {"imagePath": "..\\old name.png", "imageHeight": 40, "imageWidth": 40, "shapes": shapes}
    write(tmp_path / "day/a.json", json.dumps(about).encode())
    for name in ("day/a.png", "b.png"):
        write(tmp_path / name, np.zeros((40, 40, 3), np.uint8))
    split = open_split({"type": "labelme", "path": tmp_path}, 3, masks=True)
    assert split.class_names() == ["background", "ball", "dog"]
    (mask,) = np.array(masks_of(split))
    places = {(1, 10): 2, (15, 15): 0, (3, 3): 0, (10, 34): 1, (10, 37): 0, (30, 33): -1}
    places |= {(32, 8): 2, (28, 8): 0, (21, 21): 1, (21, 20): 0}
    assert {place: mask[place] for place in places} == places
    assert "have no JSON file" in split.source.notes[0] and "b.png" in split.source.notes[0]
    write(tmp_path / "b.json", b"{")
    with pytest.raises(InputError, match=r"b\.json is not JSON"):
        open_split({"type": "labelme", "path": tmp_path}, 3, masks=True)


@pytest.mark.parametrize("kind", formats.MASK_WRITERS)
def test_init_check_and_pack_keep_the_classes_names(kind, tmp_path):
    formats.MASK_WRITERS[kind](tmp_path / "data", [range(8)], masks=True)
    path = dbx_lib.init(tmp_path / "data", "first.yaml", task="segmentation")
    experiment = yaml.safe_load(Path(path).read_text())
    assert (experiment["train_data"]["type"], experiment["task"]["num_classes"]) == (kind, 2)
    for keys in ({}, dbx_lib.pack(experiment, "packed")):
        report = dbx_lib.check(experiment | keys, output="check")
        assert report.ok and list(report.splits["train_data"].classes) == ["background", "square"]


def test_init_finds_cocos_own_layout(tmp_path):
    for name in ("instances_train2017", "instances_val2017", "person_keypoints_train2017"):
        write_coco(tmp_path, [{"segmentation": box(0, 0, 2, 2)}], f"annotations/{name}.json")
    found = guessed(tmp_path)
    assert {key: source["path"][-12:] for key, source in found.items()} == {
        "train": "ain2017.json",
        "validation": "val2017.json",
    }
