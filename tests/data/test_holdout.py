import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dbx_lib
from dbx_lib.data.first_holdout import first_hold_out
from dbx_lib.data.holdout import group_keys, hold_out
from dbx_lib.driver import preparation
from dbx_lib.driver.training_data import open_data
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import load_experiment
from tests import formats, runs
from tests.pictures import encode, numbered_scene, write
from tests.splits import numbers

FRACTIONS = {0.5: 2, 0.33: 3, 0.25: 4, 0.2: 5, 0.1: 10}
COUNT = 24
NAMES = [f"p{number % 6}_{number:02}.png" for number in range(COUNT)]
FILES = [encode(numbered_scene(number)[0]) for number in range(COUNT)]


def keys_of(count):
    return np.random.RandomState(0).randint(2**62, size=count, dtype=np.int64)


def held_of(keys, classes, fraction=0.1, **options):
    return hold_out(keys, np.arange(len(keys)), np.asarray(classes), fraction, **options)


@given(
    st.lists(st.integers(1, 30), min_size=10, max_size=60),
    st.sampled_from([*FRACTIONS]),
    st.integers(1, 12),
)
def test_folds_cover_every_example_once_and_cut_no_group(sizes, fraction, count):
    random = np.random.RandomState(0)
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    keys, classes = keys_of(len(sizes))[groups], random.randint(count, size=len(groups))
    folds = [held_of(keys, classes, fraction, fold=n) for n in range(FRACTIONS[fraction])]
    assert (np.sum(folds, axis=0) == 1).all()
    for is_held in folds:
        assert is_held.any() and set(groups[is_held]).isdisjoint(groups[~is_held])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=20), st.floats(0.01, 0.7))
def test_each_class_gives_its_share_and_is_on_both_sides(sizes, fraction):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(classes, held_of(keys_of(len(classes)), classes, fraction))
    for size, count in zip(sizes, held, strict=True):
        assert abs(count - size * fraction) < 1 and min(1, size - 1) <= count < size


def test_classes_round_so_that_the_total_is_right():
    assert held_of(keys_of(1500), np.arange(1500) % 100).sum() == 150


def test_twenty_classes_of_ten_give_one_each():
    classes = np.arange(200) // 10
    assert sorted(classes[held_of(keys_of(200), classes)]) == list(range(20))


@given(st.integers(0, 999), st.sampled_from([None, 0, 4]))
def test_one_changed_picture_moves_hardly_any_other(position, fold):
    keys, classes = keys_of(1000), np.arange(1000) % 5
    before, others = held_of(keys, classes, fold=fold), np.arange(1000) != position
    assert before.sum() == 100
    without = held_of(keys[others], classes[others], fold=fold)
    relabelled = held_of(keys, np.where(others, classes, (classes + 1) % 5), fold=fold)
    assert np.sum(without != before[others]) <= 2
    assert np.sum((relabelled != before)[others]) <= 4


def test_a_rare_label_among_several_is_on_both_sides():
    has = np.random.RandomState(1).rand(400, 12) < [0.5] * 4 + [0.01] * 8
    is_held = hold_out(keys_of(400), *np.nonzero(has), 0.1)
    assert (has[is_held].any(axis=0) == (has.sum(axis=0) > 1)).all()
    assert (has[~is_held].any(axis=0) == has.any(axis=0)).all() and 35 <= is_held.sum() <= 50


def test_the_first_edition_holds_out_what_it_always_has():
    def held(*arguments):
        return np.flatnonzero(first_hold_out(*arguments)).tolist()

    assert len(held(300, 0.3, None, np.arange(300) // 3)) == 90
    assert held(10, 0.2) == held(10, 0.2, 0) == [2, 8]
    assert held(20, 0.2) == [1, 8, 18, 19]
    assert held(12, 0.25, 1, np.arange(12) // 2) == [2, 3]


def in_folders(root):
    for number, name in enumerate(NAMES):
        write(root / "photos" / formats.NAMES[number // 12] / name, FILES[number])
    return {"type": "image_folder", "path": str(root / "photos")}


def in_a_sheet(root):
    in_folders(root)
    rows = (f"{name},{n // 12},{n % 6}{'.0' * (n > 11)}" for n, name in enumerate(NAMES))
    return {
        "type": "csv",
        "path": write(root / "a.csv", "\n".join(["image,label,Patient", *rows]).encode()),
    }


def columns():
    numbers = range(COUNT)
    return {
        "image": FILES,
        "label": [n // 12 for n in numbers],
        "patient": [n % 6 for n in numbers],
        "file_name": NAMES,
    }


def in_parquet(root):
    return formats.write_rows(root / "a.parquet", columns(), row_group_size=5)


def in_records(root):
    table = columns() | {"file_name": [name.encode() for name in NAMES]}
    return formats.write_records(
        root / "a",
        (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)),
    )


def in_arrays(root):
    table = columns()
    images = [numbered_scene(number)[0] for number in range(COUNT)]
    np.savez(root / "a.npz", images=images, labels=table["label"], patient=table["patient"])
    return {"type": "arrays", "path": str(root / "a.npz")}


def experiment_on(root, source, groups, **keys):
    plain = runs.tiny_experiment(
        root / "other", "classifier", task="classification", epochs=1, eager=True
    )
    held = {"validation_data": None, "validation_fraction": 0.33, "validation_groups": groups}
    return plain | {"train_data": source} | held | keys


def held_patients(experiment):
    with preparation.temporary_workspace(os.path.abspath("work")) as workspace:
        data = open_data(load_experiment(experiment), workspace, None)
        kept, held = ({n % 6 for n in numbers(part)} for part in (data.train, data.validation))
    assert kept.isdisjoint(held) and len(kept | held) == 6
    return held


COLUMN, PATTERN = {"column": "patient"}, {"pattern": r"p(\d+)_"}


@pytest.mark.parametrize(
    ("write_data", "groups"),
    [(in_folders, PATTERN), (in_arrays, COLUMN)]
    + [(w, g) for w in (in_a_sheet, in_parquet, in_records) for g in (COLUMN, PATTERN)],
)
def test_every_source_holds_out_the_same_patients(write_data, groups, tmp_path):
    source, patients = write_data(tmp_path), np.argsort(group_keys("012345"))
    for fold in range(3):
        found = held_patients(experiment_on(tmp_path, source, groups, validation_fold=fold))
        assert found == set(patients[2 * fold : 2 * fold + 2])


def test_a_tables_snapshot_keeps_the_column_of_groups(spark, tmp_path):
    rows = spark.read.parquet(in_parquet(tmp_path)["path"])
    assert len(held_patients(experiment_on(tmp_path, rows, COLUMN))) == 2


def test_train_evaluate_check_and_pack_agree_on_the_held_out_part(tmp_path, in_process):
    experiment = experiment_on(tmp_path, in_a_sheet(tmp_path), COLUMN, validation_fold=2)
    result = dbx_lib.train(experiment, "run")
    assert dbx_lib.evaluate(result).metrics == pytest.approx(result.metrics)
    assert dbx_lib.check(experiment, output="check").ok
    packed = experiment | dbx_lib.pack(experiment, "packed")
    assert held_patients(packed) == held_patients(experiment)
    with pytest.raises(InputError, match="held-out part would include training examples"):
        dbx_lib.evaluate(result, overrides=["validation_fold=1"])
    sheet = experiment["train_data"]["path"]
    sheet.write_text(sheet.read_text().replace("p0_00.png,0,0", "p0_00.png,0,1"))
    with pytest.raises(InputError, match="groups"):
        dbx_lib.train(experiment | {"epochs": 2}, "run")


@pytest.mark.parametrize(
    ("write_data", "keys", "message"),
    [
        (in_folders, {}, "Folders have no columns"),
        (in_parquet, {"validation_groups": {"column": "pateint"}}, "such as patient"),
        (in_parquet, {"validation_groups": {"pattern": "q"}}, "finds nothing in 'p0_00.png'"),
        (in_parquet, {"validation_groups": {"pattern": "("}}, "no regular expression"),
        (in_arrays, {"validation_groups": PATTERN}, "has no names"),
        (in_parquet, {"validation_fraction": 0.1}, "6 groups, too few to cut into 10"),
        (in_parquet, {"validation_fraction": None}, "needs validation_fraction"),
        (in_parquet, {"validation_fold": 3}, "0 to 2"),
        (in_parquet, {"validation_fold": 0, "validation_fraction": 0.3}, "do not add up"),
    ],
)
def test_a_split_that_cannot_be_kept_is_refused(write_data, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        held_patients(experiment_on(tmp_path, write_data(tmp_path), COLUMN, **keys))
