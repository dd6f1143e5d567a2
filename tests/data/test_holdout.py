import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dbx_lib
from dbx_lib.data.holdout import hold_out
from dbx_lib.driver import preparation
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import load_experiment
from tests import formats, runs
from tests.pictures import encode, numbered_scene, write
from tests.splits import numbers

FRACTIONS = {0.5: 2, 0.33: 3, 0.25: 4, 0.2: 5, 0.1: 10}
COUNT = 24
NAMES = [f"p{number % 6}_{number:02}.png" for number in range(COUNT)]
FILES = [encode(numbered_scene(number)[0]) for number in range(COUNT)]


@given(
    st.lists(st.integers(1, 30), min_size=10, max_size=60),
    st.sampled_from([*FRACTIONS]),
    st.booleans(),
)
def test_folds_cover_every_example_once_and_cut_no_group(sizes, fraction, is_grouped):
    groups = np.random.RandomState(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    count, given = len(groups), groups if is_grouped else None
    folds = [hold_out(count, fraction, n, given) for n in range(FRACTIONS[fraction])]
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(count))
    for kept, held in folds:
        assert len(held) and sorted([*kept, *held]) == list(range(count))
        assert abs(len(held) - count / len(folds)) <= (max(sizes) if is_grouped else 1)
        assert not is_grouped or set(groups[kept]).isdisjoint(groups[held])


def test_any_share_of_groups_can_be_held_out_and_stored_splits_do_not_move():
    assert len(hold_out(300, 0.3, groups=np.arange(300) // 3)[1]) == 90
    assert hold_out(10, 0.2)[1].tolist() == hold_out(10, 0.2, 0)[1].tolist() == [2, 8]
    assert hold_out(12, 0.25, 1, np.arange(12) // 2)[1].tolist() == [2, 3]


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
        data = preparation.open_data(load_experiment(experiment), workspace, None)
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
    source, patients = write_data(tmp_path), np.arange(COUNT) % 6
    for fold in range(3):
        found = held_patients(experiment_on(tmp_path, source, groups, validation_fold=fold))
        assert found == set(patients[hold_out(COUNT, 0.33, fold, patients)[1]])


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
