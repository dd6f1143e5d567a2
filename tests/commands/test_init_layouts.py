"""`init` reads the layouts of public data sets and annotation tools, or says why it cannot."""

import itertools
import json
import re
import shlex
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

import dbx_lib
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.tools.init.size import choose_size
from tests import multilabel_data
from tests.pictures import encode, numbered_scene, smooth_photo, write, write_image_folder
from tests.splits import guessed

COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [128, 0, 0]])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def mask(number, values=(0, 1)):
    """The second value is a square, and any further one a corner pixel."""
    pixels = numbered_scene(number, classes=values[:2])[1]
    pixels[-1, : len(values) - 2] = values[2:]
    return pixels


def pictures(root, pattern, numbers=range(6)):
    for number in numbers:
        path, pixels = root / pattern.format(number), numbered_scene(number)[0]
        pixels[0, :4, 2] = list(zlib.crc32(bytes(path)).to_bytes(4))  # so that none is a copy
        write(path, pixels)


def pairs(root, image, label, numbers=range(6), draw=mask):
    pictures(root, image, numbers)
    for number in numbers:
        write(root / label.format(number), draw(number))


def text(path, *lines):
    return write(path, "\n".join(lines).encode())


def sheet(path, header, row, numbers=range(6)):
    return text(path, header, *map(row, numbers))


def coco(path, name, numbers=range(6), outline=([2, 2, 9, 2, 9, 9],)):
    images = [{"id": n, "file_name": name.format(n), "height": 16, "width": 16} for n in numbers]
    shape = {"category_id": 1, "segmentation": outline, "bbox": [2, 2, 7, 7]}
    document = {"images": images, "annotations": [shape | {"image_id": n} for n in numbers]}
    text(path, json.dumps(document | {"categories": [{"id": 1, "name": "cell"}]}))


def start(data, task, **counts):
    """The experiment, once `check` has accepted it with this task and these examples."""
    path = dbx_lib.init(data)
    experiment, report = yaml.safe_load(Path(path).read_text()), dbx_lib.check(path)
    assert report.ok, report.errors
    written = experiment["task"]
    assert (written if isinstance(written, str) else written["type"]) == task
    found = {key.removesuffix("_data"): split.examples for key, split in report.splits.items()}
    assert found == counts
    return experiment


def comments():
    lines = Path("experiment.yaml").read_text().splitlines()
    return " ".join(line[2:] for line in lines if line.startswith("# "))


def test_findings_in_one_cell_are_multilabel_and_patients_stay_together(root):
    pictures(root, "images_001/images/{}.png", range(4))
    pictures(root, "images_002/images/{}.png", range(4, 8))
    findings = ["Mass|Edema", "No Finding", "Mass", "Edema"]
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,View Position"
    row = lambda n: f"{n}.png,{findings[n % 4]},{n % 2},{n // 2},50,{'AP'[n % 2]}"  # noqa: E731
    sheet(root / "Data_Entry_2017.csv", header, row, range(8))
    sheet(root / "BBox_List.csv", "Image Index,Finding Label,Bbox [x", "{0}.png,c{0},1".format)
    experiment = start(root, "multilabel", train=8)
    assert experiment["train_data"]["label_separator"] == "|"
    assert experiment["validation_groups"] == {"column": "Patient ID"}


@pytest.mark.parametrize(
    ("title", "cells", "task"),
    [
        ("tags", ["haze primary", "clear primary water"], "multilabel"),
        ("label", ["\"['a', 'b']\"", "['a']"], "multilabel"),
        ("breed", ["golden retriever", "labrador retriever"], "classification"),
        ("level", ["1", "2"], "classification"),
    ],
)
def test_a_cell_holds_one_class_or_several(title, cells, task, root):
    pictures(root, "train-jpg/{}.jpg")
    pictures(root, "test-jpg/{}.jpg")
    sheet(root / "train_v2.csv", f"name,{title}", lambda n: f"{n},{cells[n % 2]}")
    start(root, task, train=6)


@pytest.mark.parametrize("given", ["", "train.csv"])
def test_a_test_sheet_without_labels_is_left_out(given, root):
    pictures(root, "images/p{}.png", range(12))
    row = lambda n: f"p{n},{n % 2},{'ab'[n % 2]}"  # noqa: E731
    sheet(root / "train.csv", "id,class_id,class_name", row)
    sheet(root / "val.csv", "id,class_id,class_name", row, range(6, 9))
    sheet(root / "test.csv", "id", "p{}".format, range(9, 12))
    experiment = start(root / given, "classification", train=6, validation=3)
    assert experiment["train_data"]["label_column"] == "class_name"
    assert "test.csv has no labels" in comments()


def test_each_splits_folder_may_have_its_own_sheet_of_answers(root):
    for split in ("train", "valid"):
        pictures(root, split + "/{}.jpg")
        row = lambda n: f"{n}.jpg, {n % 2}.0, {1 - n % 2}.0"  # noqa: E731
        sheet(root / split / "_classes.csv", "filename, MEL, NV", row)
    start(root, "multilabel", train=6, validation=6)
    assert "exactly one class" in comments()


def test_a_column_may_name_masks_and_another_the_split(root):
    pairs(root, "scans/a{}.png", "drawn/b{}.png")
    row = lambda n: f"drawn/b{n}.png,scans/a{n}.png,{'train' if n < 4 else 'val'}"  # noqa: E731
    sheet(root / "metadata.csv", "mask_path,file,subset", row)
    start(root, "segmentation", train=4, validation=2)


def test_one_sheet_may_label_the_folders_of_all_splits(root):
    pictures(root, "train/{}.png", range(4))
    pictures(root, "val/{}.png", range(4, 6))
    sheet(root / "labels.csv", "file,label", lambda n: f"{n}.png,{n % 2}")
    start(root, "classification", train=4, validation=2)


def test_a_sheet_for_one_split_does_not_lose_the_others(root):
    write_image_folder(root / "train", 6)
    write_image_folder(root / "val", 4, unseen=True)
    sheet(root / "train/metadata.csv", "file,label", lambda n: f"{n:03}.png,{n // 3}")
    start(root, "classification", train=6, validation=4)


def test_a_sheet_may_name_dicom_files_without_their_suffix(root):
    for number in range(6):
        write(root / f"scans/1.2.{number}.dcm", b"DICM")
    sheet(root / "labels.csv", "uid,target", lambda n: f"1.2.{n},{n % 2}")
    assert guessed(root)["train"]["image_column"] == "uid"


def test_rival_label_columns_are_refused_with_sources_that_work(root):
    pictures(root, "{}.png")
    row = lambda n: f"{n}.png,{'ab'[n % 2]},{'xyz'[n % 3]}z,{n // 2}"  # noqa: E731
    sheet(root / "labels.csv", "file,colour,bird's shape,subject", row)
    with pytest.raises(dbx_lib.InputError, match="several ways") as refusal:
        dbx_lib.init(root)
    source = shlex.split(str(refusal.value).splitlines()[-1])[-1]
    experiment = start(source, "classification", train=6)
    assert experiment["train_data"]["label_column"] == "bird's shape"
    assert experiment["validation_groups"] == {"column": "subject"}


def test_a_sheet_of_credits_does_not_overrule_class_folders(root):
    write_image_folder(root, 6)
    sheet(root / "credits.csv", "file,licence", lambda n: f"{n:03}.png,cc{n % 2}")
    assert start(root, "classification", train=6)["train_data"]["type"] == "image_folder"


@pytest.mark.parametrize("format", ["parquet", "tfrecord", "npz"])
@pytest.mark.parametrize("form", ["rows", "names"])
def test_rows_and_lists_of_names_are_multilabel(format, form, root):
    labels = multilabel_data.rows(8).tolist() if form == "rows" else multilabel_data.names(8)
    if format == "npz":
        root.mkdir()
        padded = [[*row, "", "", ""][:3] for row in labels]
        np.savez(root / "all.npz", images=multilabel_data.images(8), labels=padded)
    else:
        getattr(multilabel_data, format)(root, labels)
    start(root, "multilabel", train=8)


def voc(root):
    root /= "VOCdevkit/VOC2012"
    pairs(
        root, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", draw=lambda n: mask(n, (0, 1, 255))
    )
    text(root / "Annotations/0.xml", "<bndbox>")
    text(root / "ImageSets/Segmentation/train.txt", *"0123")
    text(root / "ImageSets/Segmentation/val.txt", *"45")
    return 2, {"train": 4, "validation": 2}


def cityscapes(root):
    for split in ("train", "val", "test"):
        for kind in ("color", "instanceIds", "labelIds"):
            image = f"leftImg8bit/{split}/ulm/ulm_{{}}_leftImg8bit.png"
            label = f"gtFine/{split}/ulm/ulm_{{}}_gtFine_{kind}.png"
            pairs(root, image, label, draw=lambda n: mask(n, (7, 26, 1)))
    return 19, {"train": 6, "validation": 6}


def ade20k(root):
    for split in ("training", "validation"):
        pairs(root / "ADE", f"images/{split}/{{}}.jpg", f"annotations/{split}/{{}}.png")
    return 2, {"train": 6, "validation": 6}


def coloured(number):
    return COLOURS[mask(number, (0, 1, 2))]


def camvid_in_colour(root):
    for split in ("train", "val"):
        pairs(root, split + "/{}.png", split + "_labels/{}_L.png", draw=coloured)
    text(root / "class_dict.csv", "name,r,g,b", "Car,128,0,0", "Void,0,0,0", "Tree,0,128,0")
    return 2, {"train": 6, "validation": 6}


def colours_without_a_table(root):
    pairs(root, "images/{}.png", "masks/{}.png", draw=coloured)
    return 3, {"train": 6}


def kvasir(root):
    draw = lambda n: encode(np.dstack([mask(n, (0, 255))] * 3), "JPEG")  # noqa: E731
    pairs(root / "Kvasir-SEG", "images/{}.jpg", "masks/{}.jpg", draw=draw)
    return 2, {"train": 6}


def drive(root):
    for split in ("training", "test"):
        image, view = f"images/2{{}}_{split}.tif", f"mask/2{{}}_{split}_mask.gif"
        pairs(root / split, image, view, draw=lambda n: mask(n, (0, 1, 2)))
    pairs(root / "training", "images/2{}_training.tif", "1st_manual/2{}_manual1.gif")
    return 2, {"train": 6}


def inria(root):
    pairs(root, "train/images/a{}.tif", "train/gt/a{}.tif", draw=lambda n: mask(n, (0, 255)))
    pictures(root, "test/images/b{}.tif")
    return 2, {"train": 6}


def loveda(root):
    for region in ("Rural", "Urban"):
        for split in ("Train", "Val"):
            pairs(root / split / region, "images_png/{}.png", "masks_png/{}.png")
        pictures(root / "Test" / region, "images_png/{}.png")
    return 2, {"train": 12, "validation": 12}


def deepglobe(root):
    pairs(root, "train/{}_sat.jpg", "train/{}_mask.png", draw=coloured)
    pictures(root, "valid/{}_sat.jpg")
    text(root / "class_dict.csv", "name,r,g,b", "urban,128,0,0", "forest,0,128,0", "water,0,0,0")
    header = "image_id,split,sat_image_path,mask_path"
    sheet(root / "metadata.csv", header, "{0},train,train/{0}_sat.jpg,train/{0}_mask.png".format)
    return 3, {"train": 6}


def a_folder_for_each_example(root):
    pairs(root, "case{}/image.png", "case{}/mask.png")
    return 2, {"train": 6}


def two_folders_for_each_example(root):
    pairs(root, "case{}/images/scan.png", "case{}/masks/drawn.png")
    return 2, {"train": 6}


def roboflow(root):
    for split in ("train", "valid", "test"):
        pictures(root / split, "{}.jpg")
        coco(root / split / "_annotations.coco.json", "{}.jpg")
    return 2, {"train": 6, "validation": 6, "test": 6}


def cvat(root):
    pictures(root, "images/default/{}.png")
    coco(root / "annotations/instances_default.json", "{}.png")
    return 2, {"train": 6}


def label_studio(root):
    pictures(root, "images/{}.png")
    coco(root / "result.json", "images/{}.png")
    return 2, {"train": 6}


def coco_2017(root):
    for split in ("train2017", "val2017"):
        pictures(root / split, "{}.jpg")
        for kind in ("instances", "stuff"):
            coco(root / f"annotations/{kind}_{split}.json", "{}.jpg")
    return 2, {"train": 6, "validation": 6}


@pytest.mark.parametrize(
    "lay_out",
    [
        *(voc, cityscapes, ade20k, camvid_in_colour, colours_without_a_table, kvasir, drive),
        *(inria, loveda, deepglobe, a_folder_for_each_example, two_folders_for_each_example),
        *(roboflow, cvat, label_studio, coco_2017),
    ],
)
def test_pictures_with_masks_or_outlines_are_segmentation(lay_out, root):
    classes, counts = lay_out(root)
    task = start(root, "segmentation", **counts)["task"]
    assert (task.get("num_classes") or len(task["class_names"])) == classes


def test_validation_labels_may_be_in_tiny_imagenets_list(root):
    pictures(root, "train/n01/images/{}.JPEG")
    pictures(root, "train/n02/images/{}.JPEG")
    pictures(root, "val/images/val_{}.JPEG", range(2))
    pictures(root, "test/images/{}.JPEG")
    text(root / "val/val_annotations.txt", "val_0.JPEG\tn02\t0\t0", "val_1.JPEG\tn01\t0\t0")
    start(root, "classification", train=12, validation=2)


def test_class_folders_may_lie_in_a_folder_of_images(root):
    write_image_folder(root / "food-101/images", 6, classes=("bullet_train", "pie"))
    start(root, "classification", train=6)


def test_splits_may_have_longer_names(root):
    write_image_folder(root / "seg_train/seg_train", 6)
    write_image_folder(root / "seg_test/seg_test", 4, unseen=True)
    start(root, "classification", train=6, test=4)


YOLO = "0 0.5 0.5 0.2 0.2"


@pytest.mark.parametrize(
    ("patterns", "label", "splits"),
    [
        (["images/train/{}.png", "images/val/{}.png"], "labels/train/0.txt", 2),
        (["images/day/{}.png", "images/night/{}.png"], "labels/day/0.txt", 1),
        (["train/images/{}.png", "valid/images/{}.png"], "train/labels/0.txt", 2),
    ],
)
def test_yolos_folders_need_no_yaml(patterns, label, splits, root):
    for pattern in patterns:
        pictures(root, pattern)
    text(root / label, YOLO)
    experiment = load_experiment(dbx_lib.init(root))
    assert [source.type for source in experiment.sources.values()] == ["yolo"] * splits


MVTEC = ["train/good/{}.png", "test/crack/{}.png", "ground_truth/crack/{}_mask.png"]


@pytest.mark.parametrize(
    ("patterns", "files", "words"),
    [
        (MVTEC, {}, "MVTec AD"),
        ([f"{kind}/{p}" for kind in ("nut", "pill") for p in MVTEC], {}, "MVTec AD"),
        (["train2017/{}.png", "val2017/{}.png"], {}, "no class folders"),
        (["train_a/{}.png", "test_b/{}.png"], {}, "not classes"),
        (["images_1/{}.png", "images_2/{}.png"], {}, "not classes"),
        (["images/{}.png"], {"a.csv": "file,label\n0.png,\n1.png,"}, "a.csv would need a column"),
        (["images/{}.png"], {"a.json": '{"images": [],}'}, "a.json is not JSON"),
        (["{}.png"], {"train.csv": "id,ClassId,EncodedPixels\n0.png,1,1 2"}, "run lengths"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_by_name(patterns, files, words, root):
    for pattern in patterns:
        pictures(root, pattern)
    for name, content in files.items():
        text(root / name, content)
    with pytest.raises(dbx_lib.InputError, match=words):
        dbx_lib.init(root)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("raw/{}.png", "drawn/{}_L.png"),
        ("p{}/t1.png", "p{}/truth.png"),
        ("a/x/{}.png", "b/y/{}.png"),
    ],
)
def test_masks_under_unknown_names_are_not_taken_for_a_class(image, label, root):
    pairs(root, image, label)
    with pytest.raises(dbx_lib.InputError, match="not classes"):
        dbx_lib.init(root)


def test_a_refusal_leaves_no_sheet_behind(root):
    pairs(root, "{}/images/a.png", "{}/masks/a.png", draw=lambda n: mask(n, (0, 0)))
    with pytest.raises(dbx_lib.InputError, match="single class"):
        dbx_lib.init(root)
    assert not list(Path().glob("experiment*"))


def test_the_aspect_is_kept_and_the_keys_for_void_work(root, capsys):
    names = [f"{split}{{}}/{n}.png" for split in ("train", "val") for n in range(3)]
    for shade, name in enumerate(names):
        write(root / name.format(""), smooth_photo((360, 480), shade))
        write(root / name.format("annot"), np.uint8(np.indices((360, 480))[1] // 40))
    experiment = start(root, "segmentation", train=3, validation=3)
    assert (experiment["image_size"], experiment["task"]["num_classes"]) == ([210, 280], 12)
    (question,) = re.findall(
        "Question: Does the masks' highest value, 11.*", capsys.readouterr().err
    )
    assert question in comments()
    report = dbx_lib.check(experiment | yaml.safe_load(question.split("`")[1]), output="void")
    assert report.ok and len(report.splits["train_data"].classes) == 11


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({(360, 480): 9, (480, 360): 1}, (192, 256)),
        ({(480, 360): 1}, (256, 192)),
        ({(360, 480): 5, (480, 360): 5}, 224),
        ({(500, 510): 1}, 224),
        ({(30, 90): 1, (30, 120): 1, (30, 300): 1}, (112, 448)),
    ],
)
def test_the_size_is_a_square_unless_the_pictures_agree(sizes, expected):
    assert choose_size(Counter(sizes), 224, 16) == expected


def test_odd_names_break_neither_the_yaml_nor_a_comment(tmp_path):
    root, titles = tmp_path / "a\nepochs: 1 #\u2028b", ["no", "a: #b\x85c", "[x\x07", "1e3"]
    pictures(root, "{}.png")
    sheet(root / "labels.csv", ",".join(["file", *titles]), lambda n: f"{n}.png,{n % 2},1,0,1")
    experiment = start(root, "multilabel", train=6)
    assert (experiment["train_data"]["label_column"], experiment["epochs"]) == (titles, 40)


@pytest.mark.parametrize(
    ("header", "cells", "label"),
    [
        ("label,camera", ["T-shirt/top,a", "Bag,a", "Bag,b"], "label"),
        ("labels", ["BALD EAGLE", "GOLDEN EAGLE", "BARN OWL"], "labels"),
        ("label,country", ["a,TR", "b,TS", "a,DE"], "label"),
        ("lesion", ["mole", "scar", "scar"], "lesion"),
        ("car,train,bus", ["1,1,0", "0,1,1", "0,0,1"], ["car", "train", "bus"]),
    ],
)
def test_ordinary_labels_are_not_taken_for_paths_lists_splits_or_groups(header, cells, label, root):
    pictures(root, "{}.png")
    sheet(root / "labels.csv", f"file,{header}", lambda n: f"{n}.png,{cells[n % 3]}")
    task = "multilabel" if isinstance(label, list) else "classification"
    assert start(root, task, train=6)["train_data"]["label_column"] == label


def test_a_sheets_paths_may_start_above_it_and_repeat_their_files_names(root):
    pictures(root, "train/patient{}/view1.jpg")
    sheet(root / "train.csv", "Path,label", lambda n: f"Set-v1/train/patient{n}/view1.jpg,{n % 2}")
    start(root, "classification", train=6)


def test_illustrations_and_other_files_beside_the_data_are_no_classes(root):
    write_image_folder(root / "flowers", 6)
    pictures(root, "assets/banner.png", [0])
    text(root / "licenses/CC-BY-4.0", "words")
    assert start(root, "classification", train=6)["train_data"]["path"].endswith("flowers")


@pytest.mark.parametrize("pattern", ["{}/{}/0.png", "fold_{}/train/{}/0.png"])
def test_folders_that_all_hold_the_same_folders_are_no_classes(pattern, root):
    for outer, inner in itertools.product("123", ("benign", "malignant")):
        pictures(root, pattern.format(outer, inner), [0])
    with pytest.raises(dbx_lib.InputError, match="not classes"):
        dbx_lib.init(root)


def test_masks_beat_a_sheet_of_run_lengths_beside_many_unlabelled_pictures(root):
    pairs(root, "Task1-2_Training_Input/{}.png", "Task1_Training_GroundTruth/{}_mask.png")
    pictures(root, "test/{}.png", range(30))
    sheet(root / "train_masks.csv", "img,rle_mask", "{}.png,1 2".format)
    start(root, "segmentation", train=6)
