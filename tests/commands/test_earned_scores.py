"""No picture that a model has learned from counts towards its score."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dbx_lib
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.driver.run_data import open_run_split, without_learned
from dbx_lib.driver.training_data import open_data
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.inference.trained import find_trained
from tests import formats, runs
from tests.pictures import encode, numbered_scene, write, write_image_folder, write_mask_folder
from tests.splits import labels, numbers

pytestmark = pytest.mark.usefixtures("in_process")
RESNET = {"name": "resnet18", "width": 1 / 16}


def photos(root, scenes, name="{}.png"):
    """Even scenes are cats."""
    for number in scenes:
        write(root / ("cat", "dog")[number % 2] / name.format(number), numbered_scene(number)[0])
    return {"type": "image_folder", "path": str(root)}


@pytest.fixture
def on(tmp_path):
    plain = runs.tiny_experiment(tmp_path / "tiny", "classifier", task="classification", eager=True)
    plain |= {"validation_data": None, "epochs": 1, "steps_per_epoch": 1, "augment": []}
    return lambda train, **keys: plain | {"train_data": train} | keys


def parts(experiment):
    data = open_data(load_experiment(experiment), Workspace("work"))
    return [sorted(numbers(part)) for part in (data.train, data.validation) if part is not None]


def scored(run_dir, split="validation", overrides=()):
    trained = find_trained(str(Path(run_dir).absolute()), "best", overrides)
    return open_run_split(trained, split, Workspace(f"{run_dir}/data"))


@pytest.mark.parametrize("kind", ["folder", "parquet", "arrays"])
def test_copies_stay_on_one_side_whatever_their_labels(kind, on, tmp_path):
    scenes = np.random.RandomState(0).permutation(np.arange(180) // 3)
    classes = np.where(np.arange(180) < 9, 0, scenes % 2)
    pixels = [numbered_scene(number)[0] for number in scenes]
    if kind == "folder":
        for place, picture in enumerate(pixels):
            write(tmp_path / f"a/{classes[place]}/{place}.png", picture)
        source = {"type": "image_folder", "path": str(tmp_path / "a")}
    elif kind == "parquet":
        rows = {"image": list(map(encode, pixels)), "label": classes}
        source = formats.write_rows(tmp_path / "a.parquet", rows)
    else:
        source = (np.stack(pixels), classes)
    trained, held = parts(on(source, validation_fraction=0.2))
    assert set(trained).isdisjoint(held) and len(trained + held) == 180 and 30 <= len(held) <= 42


def test_a_copy_in_another_group_is_not_trained_on(on, tmp_path):
    for patient in range(4):
        source = photos(
            tmp_path / "a", [0, 10 * patient + 10, 10 * patient + 11], f"p{patient}_{{}}.png"
        )
    keys = {"validation_fraction": 0.25, "validation_groups": {"pattern": r"p\d"}}
    trained, held = parts(on(source, **keys))
    assert len(held) == 3 and 0 in held and len(trained) == 6 and 0 not in trained


def test_renaming_moving_and_adding_pictures_keeps_the_others_sides(on, tmp_path):
    _, before = parts(on(photos(tmp_path / "a", range(200)), validation_fraction=0.1))
    source = photos(tmp_path / "b", range(201), "new {}.png")
    shutil.move(tmp_path / "b/cat/new 0.png", tmp_path / "b/dog/0.png")
    _, after = parts(on(source, validation_fraction=0.1))
    assert len(before) == 20 and len(set(before) ^ set(after)) <= 4


def test_a_class_that_few_masks_have_is_held_out(experiment, tmp_path):
    source = write_mask_folder(tmp_path / "a", 60)
    for number in (7, 41):
        write(tmp_path / f"a/masks/{number:03}.png", numbered_scene(number)[1] * 2)
    keys = {"train_data": source, "validation_data": None, "validation_fraction": 0.05}
    _, held = parts(experiment | keys | {"task": {"type": "segmentation", "num_classes": 3}})
    assert len({7, 41} & set(held)) == 1 and len(held) == 4


def test_training_copies_of_scored_pictures_are_left_out_and_counted(on, tmp_path, capsys):
    train = photos(tmp_path / "train", range(20))
    validation = photos(tmp_path / "validation", [0, 1, 30, 31, 40], "v{}.png")
    test = photos(tmp_path / "test", [2, 3, 4, 40, 41], "t{}.png")
    experiment = on(train, validation_data=validation, test_data=test)
    assert parts(experiment) == [list(range(5, 20)), [0, 1, 30, 31]]
    said = capsys.readouterr().err
    assert "3 picture(s) of train_data that are in test_data" in said
    assert "2 picture(s) of train_data that are in validation_data" in said
    report = dbx_lib.check(experiment)
    assert report.ok and "3 picture(s) of test_data are in train_data too, and training" in str(
        report
    )

    dbx_lib.train(experiment, "run")
    assert sorted(numbers(scored("run"))) == [0, 1, 30, 31]
    assert len(scored("run", "test")) == 5
    shutil.rmtree(tmp_path / "train")  # the run itself knows what it has learned from
    photos(tmp_path / "test", [18, 19, 50])
    assert sorted(numbers(scored("run", "test"))) == [2, 3, 4, 40, 41, 50]


def test_the_training_source_itself_may_be_scored_but_a_copy_of_it_not(on, tmp_path):
    train, copy = (photos(tmp_path / name, range(8)) for name in "ab")
    result = dbx_lib.train(on(train, validation_data=train, test_data=train), "run")
    assert result.is_training_data and "training data" in str(result)
    assert (test := scored("run", "test")).is_learned and len(test) == 8
    with pytest.raises(InputError, match="Every picture to train on is in validation_data too"):
        dbx_lib.train(on(train, validation_data=copy), "other")
    assert not dbx_lib.check(on(train, test_data=copy)).ok
    other = photos(tmp_path / "c", range(8, 12))
    (error,) = dbx_lib.check(on(train, validation_data=other, test_data=other)).errors
    assert "would choose the checkpoint" in error


def test_a_run_keeps_its_split_when_the_test_data_changes(on, tmp_path):
    test = photos(tmp_path / "test", [0, 1])
    keys = {"validation_fraction": 0.25, "test_data": test, "epochs": 2}
    experiment = on(photos(tmp_path / "a", range(16)), **keys)
    dbx_lib.train(experiment, "whole")
    dbx_lib.train(experiment, "run", max_steps=1)
    (file,) = Path("run").glob("split-*.npz")
    photos(tmp_path / "test", [2, 3])
    content = file.read_bytes()
    file.write_bytes(content[:100])
    with pytest.raises(InputError, match=f"has lost {file.name}"):
        dbx_lib.train(experiment, "run")
    file.write_bytes(content)
    dbx_lib.train(experiment, "run")
    assert runs.largest_difference("whole", "run") == 0


def test_a_run_is_not_scored_on_what_its_first_weights_learned_from(on, tmp_path):
    def after(run_dir, **keys):
        return on(source, model=RESNET | {"weights": str(Path(run_dir).absolute())}, **keys)

    source = photos(tmp_path / "a", range(40))
    first = on(source, model=RESNET, validation_fraction=0.25, validation_fold=2)
    dbx_lib.train(first, "first")
    learned, unseen = parts(first)
    assert not dbx_lib.check(after("first", validation_fraction=0.25, validation_fold=1)).ok
    with pytest.raises(InputError, match="learned from every picture of validation_data"):
        parts(after("first", validation_data=photos(tmp_path / "b", learned[:4])))

    for number in learned[:10]:
        next((tmp_path / "a").glob(f"*/{number}.png")).unlink()
    photos(tmp_path / "a", range(40, 80))
    second = after("first", validation_fraction=0.25)
    dbx_lib.train(second, "second")
    held = numbers(scored("second"))
    assert len(held) >= 5 and set(held).isdisjoint(learned) and sorted(held) == parts(second)[1]

    # Only the first run has seen the pictures that were removed since.
    other = photos(tmp_path / "c", [*learned[:10], 90, 91])
    (weights,) = Path("second").glob("checkpoints/*/model.safetensors")
    assert parts(after(weights, validation_data=other))[1] == [90, 91]
    data = open_data(load_experiment(on(source, validation_data=source)), Workspace("work"))
    both = [find_trained(str(Path(name).absolute()), "best") for name in ("first", "second")]
    assert sorted(numbers(without_learned(data.validation, both, Workspace("work")))) == sorted(
        held
    )
    assert set(held) <= {*unseen, *range(40, 80)}


def test_a_run_without_a_record_of_its_pictures_is_traced_in_a_grown_folder(on, tmp_path):
    source = photos(tmp_path / "a", range(40))
    first = on(source, model=RESNET, validation_fraction=0.25)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dbx_lib.runs.checkpoints.edition_of", lambda _: 1)
        dbx_lib.train(first, "first")
    unseen = numbers(scored("first"))
    photos(tmp_path / "a", range(40, 60))
    weights = RESNET | {"weights": str(Path("first").absolute())}
    _, held = parts(on(source, model=weights, validation_fraction=0.5))
    assert set(held) <= {*unseen, *range(40, 60)} and set(held) & set(unseen)
    (tmp_path / "a/cat/0.png").unlink()
    with pytest.raises(InputError, match="learned from every picture that could be held out"):
        parts(on(source, model=weights, validation_fraction=0.5))
    shutil.move(tmp_path / "a", tmp_path / "b")
    with pytest.raises(InputError, match="no record of the pictures that it learned from"):
        parts(on(source | {"path": str(tmp_path / "b")}, model=weights, validation_fraction=0.5))


def test_other_splits_inherit_the_training_datas_mapping(on, experiment, tmp_path):
    def classes(keys):
        return labels(open_data(load_experiment(keys), Workspace("work")).validation)

    train = photos(tmp_path / "a", range(8)) | {"label_map": {"cat": 1, "dog": 0}}
    cats = photos(tmp_path / "b", [10, 12, 13])
    assert classes(on(train, validation_data=cats)) == [1, 1, 0]
    assert classes(on(train, validation_data=cats | {"label_map": {"cat": 0}})) == [0, 0, 1]
    dbx_lib.train(on(train, test_data=cats), "run")
    assert labels(scored("run", "test")) == [1, 1, 0]

    experiment["train_data"] = write_mask_folder(tmp_path / "c", 4, classes=(1, 2))
    experiment["train_data"]["label_offset"] = -1
    for name, stored in (("d", (1, 2)), ("e", (0, 1))):  # the second is in classes already
        masks = write_mask_folder(tmp_path / name, 1, classes=stored, unseen=True)
        (mask,) = classes(experiment | {"validation_data": masks})
        np.testing.assert_array_equal(mask, numbered_scene(0)[1])


def test_names_against_numbers_are_refused_unless_something_relates_them(on, tmp_path):
    def classes(train, validation, **keys):
        experiment = load_experiment(on(train, validation_data=validation, **keys))
        return labels(open_data(experiment, Workspace("work")).validation)

    rows = {"image": [encode(numbered_scene(n)[0]) for n in range(4)], "label": [0, 0, 1, 1]}
    numbered = formats.write_rows(tmp_path / "a.parquet", rows)
    named = write_image_folder(tmp_path / "b", 2, unseen=True)
    for pair in ((numbered, named), (named, numbered)):
        with pytest.raises(InputError, match="nothing tells which is which"):
            classes(*pair)
    task = {"type": "classification", "class_names": ["dog", "cat"]}
    assert classes(numbered, named, task=task) == [1, 0]
    assert classes(numbered, named | {"label_map": {"cat": 1, "dog": 0}}) == [1, 0]
    by_number = write_image_folder(tmp_path / "c", 1, classes=["1"], unseen=True)
    assert classes(numbered, by_number) == [1]
    assert classes(numbered | {"label_map": {0: 1, 1: 0}}, by_number) == [0]
