"""Every format for boxes gives the same labels, and says what it cannot use."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dbx_lib
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.tasks import Detection
from tests import box_data as data
from tests.pictures import encode, write
from tests.splits import examples, open_split

NUMBERS = range(14)


def opened(keys):
    return open_split(keys, task=Detection())


def boxes_of(keys):
    """In pixels, by picture."""
    split = opened(keys)
    names = split.class_names()
    return [
        [
            (names[int(row[0])], *row[1:5].round(3))
            for row in split.target.in_pixels(one.label, one.size)
        ]
        for one in examples(split)
    ]


def labelme(root, numbers):
    data.pictures(root, numbers)
    for number in numbers:
        shapes = [  # dragged from the bottom right
            {"label": name, "shape_type": "rectangle", "points": [[right, bottom], [x, y]]}
            for name, x, y, right, bottom in data.scene(number)[1]
        ]
        about = {"imagePath": f"{number:03d}.png", "imageHeight": 48, "imageWidth": 64}
        write(root / f"{number:03d}.json", json.dumps(about | {"shapes": shapes}).encode())
    return {"type": "labelme", "path": str(root)}


def table(root, numbers, cell, metadata=None, **keys):
    scenes = [*map(data.scene, numbers)]
    rows = pa.table(
        {"image": [encode(x) for x, _ in scenes], "objects": [cell(y) for _, y in scenes]}
    )
    root.mkdir(exist_ok=True)
    pq.write_table(rows.replace_schema_metadata(metadata), root / "0.parquet", row_group_size=4)
    return {"type": "parquet", "path": str(root), "label_column": "objects"} | keys


def as_on_the_hub(root, numbers):
    def cell(boxes):
        listed = [[x, y, right - x, bottom - y] for _, x, y, right, bottom in boxes]
        return {"bbox": listed, "category": [data.NAMES.index(box[0]) for box in boxes]}

    objects = {"feature": {"category": {"names": data.NAMES}, "bbox": {"length": 4}}}
    return table(
        root,
        numbers,
        cell,
        {"huggingface": json.dumps({"info": {"features": {"objects": objects}}})},
    )


def structs(boxes):
    return [
        dict(zip(("Label", "x_min", "y_min", "x_max", "y_max"), box, strict=True)) for box in boxes
    ]


def corner_lists(boxes):
    return [{"label": name, "bbox": corners} for name, *corners in boxes]


def yolo_folder(root, numbers):
    return {
        "type": "yolo",
        "path": str(Path(data.yolo(root, numbers)["path"]).with_name("images") / "train"),
    }


FORMATS = {
    "coco": data.coco,
    "voc": data.voc,
    "voc from 0": lambda root, numbers: data.voc(root, numbers, first=0),
    "yolo": data.yolo,
    "yolo folder": yolo_folder,
    "labelme": labelme,
    "hub": as_on_the_hub,
    "structs": lambda root, numbers: table(root, numbers, structs),
    "json": lambda root, numbers: table(root, numbers, lambda own: json.dumps(structs(own))),
    "corners": lambda root, numbers: table(root, numbers, corner_lists, box_format="xyxy"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_boxes(name, tmp_path):
    keys = FORMATS[name](tmp_path / "data", NUMBERS)
    for _ in range(2):  # a table's index is kept
        assert boxes_of(keys) == [data.scene(number)[1] for number in NUMBERS]
    split = opened(keys)
    assert split.class_names() == data.NAMES
    assert "2 picture(s) have no box, so they are all background." in split.source.notes


@pytest.mark.parametrize(
    "name", ["coco", "voc", "yolo", "yolo folder", "labelme", "hub", "structs"]
)
def test_init_recognises_each_format(name, tmp_path):
    FORMATS[name](root := tmp_path / "data", NUMBERS)
    if name == "yolo folder":
        (root / "data.yaml").unlink()
    experiment = load_experiment(dbx_lib.init(root, device="cpu"))
    assert (experiment.task.type, experiment.model.name) == ("detection", "detector")
    report = dbx_lib.check(experiment, output="check")
    count = sum(len(data.scene(number)[1]) for number in NUMBERS)
    assert report.ok and sum(report.splits["train_data"].classes.values()) == count
    assert sum(own["small"] for own in report.splits["train_data"].box_sizes.values()) == count


def test_init_asks_where_objects_have_outlines(tmp_path, capsys):
    keys, document = data.coco(tmp_path / "data", NUMBERS), data.coco_document(NUMBERS)
    for one in document["annotations"]:
        x, y, width, height = one.pop("bbox")
        one["segmentation"] = [[x, y, x + width, y + 2, x + 2, y + height]]
    write(Path(keys["path"]), json.dumps(document).encode())
    assert load_experiment(dbx_lib.init(tmp_path / "data")).task.type == "segmentation"
    assert "--task detection" in "".join(capsys.readouterr())
    path = dbx_lib.init(tmp_path / "data", "boxes.yaml", task="detection")
    assert load_experiment(path).task.type == "detection"
    assert boxes_of(keys) == [data.scene(number)[1] for number in NUMBERS]


def test_init_asks_where_there_are_masks_beside_the_boxes(tmp_path, capsys):
    data.voc(root := tmp_path / "data", NUMBERS)
    for number in range(4):
        mask = data.scene(number)[0].max(axis=2) > 100
        write(root / f"SegmentationClass/{number:03d}.png", mask.astype(np.uint8))
    assert load_experiment(dbx_lib.init(root)).train_data.type == "mask_folder"
    assert "--task detection" in "".join(capsys.readouterr())
    assert (
        load_experiment(dbx_lib.init(root, "boxes.yaml", task="detection")).train_data.type == "voc"
    )


def test_init_takes_a_val_that_is_named_test_for_the_test_split(tmp_path):
    data.yolo(root := tmp_path / "data", NUMBERS)
    data.yolo(root, range(20, 26), "test")
    write(
        root / "data.yaml",
        f"train: /old/images/train\nval: /old/images/test\nnames: {data.NAMES}".encode(),
    )
    experiment = load_experiment(dbx_lib.init(root))
    assert experiment.test_data.split == "val" and experiment.validation_fraction


def test_init_loses_no_split_of_a_data_yaml_in_silence(tmp_path):
    data.yolo(root := tmp_path / "data", NUMBERS)
    data.yolo(root, range(20, 26), "val")
    about = f"train: images/train\nval: images/valid\ntest: images/test\nnames: {data.NAMES}"
    write(root / "data.yaml", about.encode())
    path = dbx_lib.init(root)
    assert load_experiment(path).validation_data.path == str(root / "images/val")
    comments = Path(path).read_text().replace("\n# ", " ")
    assert "images/test, so it is left out" in comments and "val is taken for it" in comments
    report = dbx_lib.check(path, output="check")
    assert [*report.splits["validation_data"].classes] == data.NAMES


def test_init_sees_boxes_behind_many_pictures_of_nothing(tmp_path):
    data.voc(root := tmp_path / "data", range(20))
    for number in range(14):
        write(root / f"Annotations/{number:03d}.xml", data.voc_text([]))
    assert load_experiment(dbx_lib.init(root)).train_data.type == "voc"


def test_init_refuses_a_task_that_a_table_has_no_labels_for(tmp_path):
    FORMATS["hub"](root := tmp_path / "data", NUMBERS)
    with pytest.raises(InputError, match="has no labels for segmentation"):
        dbx_lib.init(root, task="segmentation")


def test_init_finds_the_lists_of_voc_and_tiles_scenes(tmp_path):
    data.voc(root := tmp_path / "voc", NUMBERS)
    for split, numbers in (("train", range(8)), ("val", range(8, 11)), ("test", range(11, 14))):
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(f"{n:03d}" for n in numbers).encode())
    report = dbx_lib.check(dbx_lib.init(root), output="check")
    assert [own.examples for own in report.splits.values()] == [8, 3, 3]
    data.coco(tmp_path / "scenes", range(3), (1056, 1056))
    assert load_experiment(dbx_lib.init(tmp_path / "scenes", "scenes.yaml")).tiles


@pytest.mark.parametrize(
    ("stated", "box", "wanted"),
    [
        ((48, 64), (50, 40, 70, 50), (50, 40, 64, 48)),  # beyond the edge
        ((0, 0), (4, 8, 20, 30), (4, 8, 20, 30)),
        ((96, 128), (8, 16, 40, 60), (4, 8, 20, 30)),  # resized since
        ((10, 10), (4, 8, 20, 30), (4, 8, 20, 30)),
        ((64, 48), (4, 8, 60, 30), (4, 8, 60, 30)),
        ((64, 48), (4, 8, 20, 30), "without its EXIF orientation"),
        ((100, 100), (4, 8, 20, 30), "its boxes are for 100x100"),
        ((48, 64), (70, 8, 80, 30), "has a box outside it"),
    ],
)
def test_a_stated_size_is_used_or_refused(stated, box, wanted, tmp_path):
    keys = data.voc(tmp_path / "data", NUMBERS)
    write(tmp_path / "data/Annotations/000.xml", data.voc_text([("red", *box)], stated))
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=wanted):
            opened(keys)
    else:
        assert boxes_of(keys)[0] == [("red", *wanted)]


def test_boxes_are_of_the_upright_picture(tmp_path):
    keys, path = data.yolo(root := tmp_path / "data", NUMBERS), root / "images/train/000.png"
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(data.scene(0)[0])).save(path.with_suffix(".JPG"), exif=exif)
    path.unlink()
    assert boxes_of(keys)[0] == data.scene(0)[1]


def test_difficult_boxes_are_ignored_and_those_of_no_area_are_told(tmp_path):
    keys = data.voc(tmp_path / "data", NUMBERS)
    boxes = [("red", 4, 8, 20, 30), ("red", 4, 8, 5, 9)]
    write(tmp_path / "data/Annotations/000.xml", data.voc_text(boxes, difficult=1))
    split = opened(keys)
    assert examples(split)[0].label[:, 5].tolist() == [0]
    assert "1 box(es) have no area, and are not used." in split.source.notes


def test_no_split_loses_a_box_to_the_size_of_a_batch(tmp_path):
    keys, size = data.coco(tmp_path / "data", range(4), (240, 320)), (240, 320)
    ((_, labels),) = dbx_lib.data.load(
        keys, task="detection", image_size=32, global_batch_size=4, training=False
    )
    counts = [len(data.scene(number, size)[1]) for number in range(4)]
    assert np.sum(labels[..., 0] >= 0, axis=1).tolist() == counts and max(counts) > 40


@pytest.mark.parametrize(
    "text",
    [
        "1,0.5,0.5,0.25,0.5",
        "\ufeff\r\n1\t0,5\t0,5\t0,25\t0,5\r\n\r\n",
        "1.0 .5 .5 .25 .5 0.93",
        "1 .375 .25 .625 .25 .5 .75",
    ],
)
def test_a_label_file_as_people_save_it(text, tmp_path):
    keys = data.yolo(tmp_path / "data", NUMBERS)
    write(tmp_path / "data/labels/train/000.txt", text.encode())
    assert boxes_of(keys)[0] == [("red", 24, 12, 40, 36)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 32 24 16 24", "not pixels"),
        ("2 .5 .5 .2 .2", "2 is not the number"),
        ("1 .5 .5", "its centre"),
    ],
)
def test_a_wrong_line_is_named(text, words, tmp_path):
    keys = data.yolo(tmp_path / "data", NUMBERS)
    write(tmp_path / "data/labels/train/000.txt", text.encode())
    with pytest.raises(InputError, match=f"Line 1 of .*000.txt.*{words}"):
        opened(keys)
    assert len(opened(keys | {"skip_unreadable": True})) == len(NUMBERS) - 1


def test_corners_in_place_of_sides_are_refused_until_they_are_declared(tmp_path):
    keys, document = data.coco(tmp_path / "data", NUMBERS), data.coco_document(NUMBERS)
    for one in document["annotations"]:
        one["bbox"][2:] = np.add(one["bbox"][:2], one["bbox"][2:]).tolist()
    write(Path(keys["path"]), json.dumps(document).encode())
    for own in (keys, table(tmp_path / "rows", NUMBERS, corner_lists)):
        with pytest.raises(InputError, match="Give the source box_format"):
            opened(own)
    assert boxes_of(keys | {"box_format": "xyxy"})[0] == data.scene(0)[1]
    with pytest.raises(InputError, match="end before they begin"):
        opened(data.coco(tmp_path / "plain", NUMBERS) | {"box_format": "xyxy"})


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_packed_boxes_are_the_same_at_another_size(format, tmp_path):
    experiment = data.experiment(tmp_path)
    packed = dbx_lib.pack(experiment, tmp_path / "packed", format=format, shorter_side=24)[
        "test_data"
    ]
    halved = [
        [(name, *np.divide(box, 2)) for name, *box in data.scene(n)[1]] for n in range(100, 124)
    ]
    assert sorted(boxes_of(packed)) == sorted(halved)
