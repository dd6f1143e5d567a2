"""A split or a group that the data states is used, or the command refuses."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

import dbx_lib
from dbx_lib.errors import InputError
from tests import formats
from tests.commands.test_init_layouts import comments, pairs, pictures, sheet, start, text
from tests.pictures import encode, numbered_scene
from tests.splits import numbers, open_split

COUNTS = {"train": 6, "validation": 2, "test": 2}
SIDES = [0] * 6 + [1] * 2 + [2] * 2


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def store(root, kind, **columns):
    """Ten numbered pictures of two classes. Returns the source, without a word on the columns."""
    columns = {"label": [n % 2 for n in range(10)]} | columns
    images = [numbered_scene(n)[0] for n in range(10)]
    rows = [{title: cells[n] for title, cells in columns.items()} for n in range(10)]
    if kind == "csv":
        pictures(root, "{}.png", range(10))
        lines = lambda n: ",".join(map(str, [f"{n}.png", *rows[n].values()]))  # noqa: E731
        return {
            "type": kind,
            "path": str(sheet(root / "all.csv", ",".join(["image", *columns]), lines, range(10))),
        }
    if kind == "parquet":
        formats.write_rows(root / "all.parquet", {"image": list(map(encode, images))} | columns)
    elif kind == "tfrecord":
        formats.write_records(
            root / "all.tfrecord",
            [row | {"image": encode(image)} for row, image in zip(rows, images, strict=True)],
        )
    else:
        root.mkdir()
        np.savez(root / "all.npz", images=images, labels=columns.pop("label"), **columns)
    return {"type": kind, "path": str(next(root.glob("all.*")))}


def plain(source, **keys):
    own = {"task": "classification", "model": "resnet18", "image_size": 16, "epochs": 1}
    return (
        own
        | {
            "optimizer": {"name": "sgd", "learning_rate": 1e-4},
            "global_batch_size": 2,
            "train_data": source,
        }
        | keys
    )


@pytest.mark.parametrize(
    ("kind", "title", "values"),
    [
        *(
            (kind, "split", ["train", "val", "test"])
            for kind in ("csv", "parquet", "tfrecord", "arrays")
        ),
        ("csv", "Usage", ["Training", "PublicTest", "PrivateTest"]),
        ("csv", "purpose", ["TRAIN", "Dev", "holdout"]),
        ("csv", "split", ["", "", "test_seen"]),
        ("parquet", "partition", [0, 1, 2]),
        ("parquet", "is_train", [True, True, False]),
        ("csv", "is_valid", [False, True, False]),
        ("csv", "test", [0, 0, 1]),
    ],
)
def test_a_column_of_splits_is_used_by_init_and_never_mixed(kind, title, values, root):
    source = store(root, kind, **{title: [values[side] for side in SIDES]})
    with pytest.raises(InputError, match=f"column '{title}' states the splits train and"):
        open_split(source)
    assert not dbx_lib.check(plain(source), output="plain").ok
    counts = {split: 2 for split, value in zip(COUNTS, values, strict=True) if value != values[0]}
    written = start(root, "classification", train=10 - sum(counts.values()), **counts)
    trained = [n for n in range(10) if values[SIDES[n]] == values[0]]
    assert numbers(open_split(written["train_data"])) == trained
    assert len(open_split(source | {"where": {title: values}})) == 10


@pytest.mark.cluster
def test_where_chooses_the_rows_of_a_dataframe(spark):
    rows = [(bytearray(encode(numbered_scene(n)[0])), n % 2, n < 6) for n in range(8)]
    source = {
        "type": "table",
        "dataframe": spark.createDataFrame(rows, "image binary, label int, is_train boolean"),
    }
    with pytest.raises(InputError, match="'is_train' states the splits"):
        open_split(source)
    assert sorted(numbers(open_split(source | {"where": {"is_train": True}}))) == [*range(6)]


def test_a_run_on_chosen_rows_trains_and_is_scored_on_its_own_test_rows(root, in_process):
    source = store(root, "parquet", split=[list(COUNTS)[side] for side in SIDES])
    keys = {f"{split}_data": source | {"where": {"split": split}} for split in COUNTS}
    run = dbx_lib.train(
        plain(source, eager=True, model={"name": "resnet18", "width": 0.125}) | keys, "run"
    )
    result = dbx_lib.evaluate(run, split="test")
    assert (result.metrics["val_examples"], result.is_training_data) == (2, False)
    dbx_lib.predict(run, keys["test_data"], "scored")
    assert len(Path("scored/predictions.csv").read_text().splitlines()) == 3


def test_a_where_that_fits_nothing_is_refused(root):
    source = store(root, "csv", site=["a"] * 10)
    for where, message in (
        ({"site": "b"}, "leaves no example"),
        ({"place": "a"}, "has no 'place'"),
    ):
        with pytest.raises(InputError, match=message):
            open_split(source | {"where": where})


def test_a_split_without_labels_is_left_out(root):
    store(root, "csv", label=["a", "b"] * 4 + [""] * 2, set=["train"] * 8 + ["test"] * 2)
    start(root, "classification", train=8)
    assert "The test split has no labels" in comments()


def test_a_class_called_train_is_no_split(root):
    store(root, "csv", label=["train", "test tube"] * 5)
    start(root, "classification", train=10)


def test_splits_may_lie_inside_each_classs_folder(root):
    for name in ("cat", "train"):
        pictures(root / name, "Train/{}.png", range(3))
        pictures(root / name, "test/{}.png", range(1))
    with pytest.raises(InputError, match="folders state the splits train and test"):
        open_split({"type": "image_folder", "path": root})
    start(root, "classification", train=6, test=2)


NAMES = [f"{('pie', 'soup')[n % 2]}/{n}" for n in range(8)]
LISTS = {
    "Food-101": {
        "meta/train.txt": NAMES[:6],
        "meta/test.txt": NAMES[6:],
        "meta/classes.txt": ["pie", "soup"],
    },
    "MIT Indoor": {
        "TrainImages.txt": [f"{name}.jpg" for name in NAMES[:6]],
        "TestImages.txt": [f"{name}.jpg" for name in NAMES[6:]],
    },
    "CUB": {
        "images.txt": [f"{n + 1} {name}.jpg" for n, name in enumerate(NAMES)],
        "train_test_split.txt": [f"{n + 1} {int(n < 6)}" for n in range(8)],
        "image_class_labels.txt": [f"{n + 1} {n % 2 + 1}" for n in range(8)],
    },
    "another machine's": {
        "splits/train/list.lst": [f"/home/me/images/{name}.jpg" for name in NAMES[:6]],
        "splits/test/list.lst": [f"/home/me/images/{name}.jpg" for name in NAMES[6:]],
    },
    "only for testing": {"testlist01.txt": NAMES[6:]},
    "JSON": {"split.json": [json.dumps({"train": NAMES[:6], "test": NAMES[6:]})]},
    "a sheet": {
        "splits.csv": ["file,set", *(f"{n}.jpg,{'train' if n < 6 else 'test'}" for n in range(8))]
    },
}


@pytest.mark.parametrize("layout", LISTS)
def test_lists_divide_class_folders(layout, root):
    for number, name in enumerate(NAMES):
        pictures(root / "images", f"{name}.jpg", [number])
    for name, lines in LISTS[layout].items():
        text(root / name, *lines)
    written = start(root, "classification", train=6, test=2)
    assert [name for name, _ in open_split(written["test_data"]).source.images] == [
        "pie/6.jpg",
        "soup/7.jpg",
    ]


def test_lists_divide_a_sheet_and_a_sheet_divides_masks(root, tmp_path):
    store(root, "csv", label=["a", "b"] * 5)
    text(root / "train_val_list.txt", *(f"{n}.png" for n in range(7)))
    text(root / "test_list.txt", *(f"{n}.png" for n in range(7, 10)))
    start(root, "classification", train=7, test=3)
    Path("experiment.yaml").unlink()
    pairs(other := tmp_path / "other", "images/{}.png", "masks/{}.png")
    sheet(other / "about.csv", "id,split", lambda n: f"{n},{'train' if n < 4 else 'val'}")
    start(other, "segmentation", train=4, validation=2)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_groups_that_cross_a_stated_split_are_refused(kind, root, in_process):
    patients = [1, 1, 2, 2, 3, 3, 4, 4, 3, 5]
    source = store(root, kind, split=[list(COUNTS)[side] for side in SIDES], PatientID=patients)
    written = yaml.safe_load(Path(dbx_lib.init(root)).read_text())
    assert written["validation_groups"] == {"column": "PatientID"}
    by_hand = plain(
        source | {"where": {"split": "train"}}, test_data=source | {"where": {"split": "test"}}
    )
    message = "1 group.* of 'PatientID' are in both train_data and test_data, such as '3'"
    for experiment in (written, by_hand):
        assert not dbx_lib.check(experiment).ok
        with pytest.raises(InputError, match=message):
            dbx_lib.train(experiment, "run")


def test_a_patterns_groups_that_cross_folders_are_refused(root):
    for split, numbers_ in (("train", range(4)), ("test", range(4, 6))):
        for name in ("a", "b"):
            pictures(root / split / name, "p1_{}.png", numbers_[::2])
            pictures(root / split / name, split + "_{}.png", numbers_[1::2])
    train, test = ({"type": "image_folder", "path": root / split} for split in ("train", "test"))
    report = dbx_lib.check(plain(train, test_data=test, validation_groups={"pattern": r"/(.*)_"}))
    assert "in both train_data and test_data, such as 'p1'" in report.errors[0]


def test_a_hold_out_does_not_part_patients_that_nobody_mentioned(root):
    source = store(root, "parquet", patient=[n // 5 for n in range(10)])
    (error,) = dbx_lib.check(plain(source, validation_fraction=0.2)).errors
    assert "validation_groups: {column: 'patient'}" in error
    assert dbx_lib.check(
        plain(source, validation_fraction=0.5, validation_groups={"column": "patient"})
    ).ok


def test_one_of_the_stated_folds_is_held_out(root):
    store(root, "csv", fold=[n // 2 for n in range(10)])
    written = start(root, "classification", train=10)
    assert (written["validation_groups"], written["validation_fraction"]) == (
        {"column": "fold"},
        0.2,
    )


@pytest.mark.parametrize(
    ("header", "titles"),
    [(None, ["column 2", "column 3"]), ("image,level,type", ["level", "type"])],
)
def test_two_likely_labels_are_a_question_and_no_row_is_lost(header, titles, root):
    pictures(root, "images/c{}.png", range(8))
    rows = [
        (f"images/c{n}.png", ["0.0", "0.333", "1.0"][n % 3], ["mono", "poly"][n % 2])
        for n in range(8)
    ]
    lines = [",".join(row) if header else "{}  {:12} {}".format(*row) for row in rows]
    text(root / "labels.csv", *filter(None, [header, *lines]))
    with pytest.raises(InputError, match="several ways") as refusal:
        dbx_lib.init(root)
    commands = [line for line in str(refusal.value).splitlines() if "dbx-lib init" in line]
    for command, title, task in zip(
        sorted(commands), titles, ("regression", "classification"), strict=True
    ):
        written = start(shlex.split(command)[-1], task, train=8)
        assert written["train_data"]["label_column"] == title
        Path("experiment.yaml").unlink()


def test_the_command_for_another_reading_keeps_the_splits(root):
    pictures(root, "{}.png", range(8))
    for name, own in (("train", range(6)), ("test", range(6, 8))):
        sheet(
            root / f"{name}.csv",
            "file,label,site",
            lambda n: f"{n}.png,{'ab'[n % 2]},{'xy'[n % 3 > 0]}y",
            own,
        )
    start(root, "classification", train=6, test=2)
    command = comments().split("`dbx-lib init ")[1].split("`")[0]
    Path("experiment.yaml").unlink()
    written = start(shlex.split(command)[0], "classification", train=6, test=2)
    assert written["test_data"]["label_column"] == "site"
