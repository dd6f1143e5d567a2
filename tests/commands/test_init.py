"""`init` writes an experiment that `check` accepts, for data as people lay it out."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import dbx_lib
from dbx_lib.cli import main
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.tools.init.text import number_classes
from tests import formats, toy_pets
from tests.pictures import encode, numbered_scene, write, write_image_folder, write_mask_folder


def class_folders(root):
    write_image_folder(root, 12, classes=("a: #b", "no"))
    return {"train": 12}


def splits_with_an_unlabelled_test(root):
    write_image_folder(root / "Train", 8)
    write_image_folder(root / "val", 4)
    write(root / "test/0.png", numbered_scene(0)[0])
    return {"train": 8, "validation": 4}


def pets(root):
    toy_pets.write_files(root, range(10))
    return {"train": 10, "test": 2}


def black_and_white_masks(root):
    write_mask_folder(root / "train", 6, classes=(0, 255))
    write_mask_folder(root / "valid", 3, classes=(0, 255))
    return {"train": 6, "validation": 3}


def imagenet_records(root):
    records = [
        {"image/encoded": encode(numbered_scene(n)[0]), "image/class/label": 1 + n % 2}
        for n in range(8)
    ]
    formats.write_records(root / "train-00000-of-00001", records)
    formats.write_records(root / "validation-00000-of-00001", records[:2])
    return {"train": 8, "validation": 2}


def keras_arrays(root):
    root.mkdir()
    pixels, labels = np.stack([numbered_scene(n)[0] for n in range(10)]), np.arange(10) % 2
    np.savez(root / "a.npz", x_train=pixels, y_train=labels, x_test=pixels[:3], y_test=labels[:3])
    return {"train": 10, "test": 3}


@pytest.mark.parametrize(
    "lay_out",
    [
        *(class_folders, splits_with_an_unlabelled_test, pets),
        *(black_and_white_masks, imagenet_records, keras_arrays),
    ],
)
def test_the_starter_reads_all_of_the_data(lay_out, tmp_path):
    counts = lay_out(data := tmp_path / "my données [1]")
    report = dbx_lib.check(dbx_lib.init(data))
    assert report.ok, report.errors
    found = {key.removesuffix("_data"): split.examples for key, split in report.splits.items()}
    assert found == counts


def test_the_starter_trains(tmp_path, in_process, capsys):
    source = write_mask_folder(tmp_path, 10, classes=(1, 2))
    main(["init", source["images"], "--masks", source["masks"]])
    assert "dbx-lib check" in capsys.readouterr().out
    with open("experiment.yaml") as file:
        assert yaml.safe_load(file)["train_data"]["label_offset"] == -1
    small = [
        "model.weights=null",
        "model.freeze_backbone=false",
        "model.width=0.125",
        "epochs=2",
        "steps_per_epoch=1",
    ]
    small += ["eager=true", "reports.pictures=false"]
    assert dbx_lib.train("experiment.yaml", "run", overrides=small).status == "finished"


@pytest.mark.parametrize(
    ("gpus", "flags", "is_frozen"),
    [
        ([], [], True),
        (["A10"], [], False),
        ([], ["--device=gpu"], False),
        (["A10"], ["--device=cpu"], True),
    ],
)
def test_only_a_gpu_fine_tunes_the_backbone(gpus, flags, is_frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[dbx_lib.init.__module__], "find_gpus", lambda: gpus)
    write_image_folder(tmp_path / "data", 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    main(["init", str(tmp_path / "data"), *flags])
    experiment = load_experiment("experiment.yaml")
    assert experiment.model.freeze_backbone is is_frozen
    assert bool(experiment.head_first_epochs) != is_frozen
    quick = experiment.precision, experiment.xla, experiment.accumulation_steps
    assert quick == (("float32", False, 1) if is_frozen else ("float16", True, "auto"))


@pytest.mark.parametrize(
    ("sizes", "image_size", "enlarge_to"),
    [
        ([(32, 32)], (32, 32), 224),
        ([(36, 48)], (36, 48), (210, 280)),
        ([(32, 32), (90, 90)], (224, 224), None),
        ([(300, 300)], (224, 224), None),
    ],
)
def test_the_model_enlarges_small_pictures_of_one_size(sizes, image_size, enlarge_to, tmp_path):
    for number, size in zip(range(8), itertools.cycle(sizes)):
        write(tmp_path / f"data/{'ab'[number > 3]}/{number}.png", np.full((*size, 3), number, "B"))
    experiment = load_experiment(dbx_lib.init(tmp_path / "data"))
    assert (experiment.image_size, experiment.model.enlarge_to) == (image_size, enlarge_to)


def test_pictures_that_are_too_large_to_be_enlarged_are_told_of(tmp_path):
    for number in range(8):
        write(tmp_path / f"data/{'ab'[number > 3]}/{number}.png", np.full((32, 32, 3), number, "B"))
    path = dbx_lib.init(tmp_path / "data")
    assert not any("enlarge" in warning for warning in dbx_lib.check(path).warnings)
    for number in range(8, 12):
        write(tmp_path / f"data/a/{number}.png", np.full((90, 90, 3), number, "B"))
    assert any("before the model enlarges" in warning for warning in dbx_lib.check(path).warnings)
    with pytest.raises(dbx_lib.InputError, match="no larger, or remove enlarge_to"):
        load_experiment(path, ["image_size=256"])


def test_rare_classes_come_more_often(tmp_path):
    for number in range(22):
        write(tmp_path / f"data/{'ab'[number > 1]}/{number}.png", numbered_scene(number)[0])
    assert "One class has 10 times" in Path(dbx_lib.init(tmp_path / "data")).read_text().replace(
        "\n#", ""
    )
    assert load_experiment("experiment.yaml").balanced_sampling == 0.5


@pytest.mark.parametrize(
    ("values", "has_masks", "expected"),
    [
        ({0, 1, 4}, False, (5, {})),
        ({1, 2, 3, 255}, True, (3, {"label_offset": -1})),
        ({0, 255}, True, (2, {"label_map": {0: 0, 255: 1}})),
        ({0, 128, 200}, True, (3, {"label_map": {0: 0, 128: 1, 200: 2}})),
        ({-1, 1}, False, (2, {"label_map": {-1: 0, 1: 1}})),
    ],
)
def test_stored_values_become_classes(values, has_masks, expected):
    assert number_classes(values, has_masks=has_masks) == expected


def test_refusals_lose_nothing(tmp_path):
    write_image_folder(tmp_path / "one", 4, classes=("cat",))
    mine = write(tmp_path / "mine.yaml", b"mine")
    for data, output, words in [
        (tmp_path / "one", mine, "overwrites nothing"),
        (tmp_path / "one", "new.yaml", "single class"),
        (tmp_path / "none", "new.yaml", "does not exist"),
        (tmp_path / "one/cat/000.png", "new.yaml", "is one picture"),
    ]:
        with pytest.raises(dbx_lib.InputError, match=words):
            dbx_lib.init(data, output)
    assert mine.read_bytes() == b"mine"
