"""What `train` and `evaluate` print and write, for models whose answers are known."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import dbx_lib
from dbx_lib import cli
from dbx_lib.experiment.definition import load_experiment
from tests import runs
from tests.pictures import encode, write

pytestmark = pytest.mark.usefixtures("in_process")


def by_colour(*, pooled):
    """Red, green and blue are the logits of the first three classes, and the rest are low."""

    def build(input_shape, num_classes):
        kernel = keras.initializers.Constant(np.eye(3, num_classes) / 32)
        dense = keras.layers.Dense(
            num_classes, kernel_initializer=kernel, bias_initializer=keras.initializers.Constant(-4)
        )
        pooling = [keras.layers.GlobalAveragePooling2D()] * pooled
        return keras.Sequential([keras.Input(input_shape), *pooling, dense])

    return build


def fixed_experiment(task, **keys):
    return {
        "task": task,
        "model": {"builder": by_colour(pooled=task["type"] != "segmentation")},
        "image_size": 8,
        "optimizer": {"name": "sgd", "learning_rate": 0},
        "global_batch_size": 2,
        "epochs": 1,
        "eager": True,
        "reports": {"pictures": False, "tensorboard": False},
        "mlflow": {"experiment": "tests", "tracking_uri": runs.empty_store(Path.cwd())},
    } | keys


def pictures(colours, seed):
    """Each of one colour, with a little noise, so that none is a copy of another."""
    noise = np.random.RandomState(seed).randint(8, size=(len(colours), 8, 8, 3))
    return np.uint8(240 * np.asarray(colours)[:, None, None] + noise)


def arrays(colours, labels, seed):
    return {"type": "arrays", "images": pictures(colours, seed), "labels": np.asarray(labels)}


def halves_with_a_line(folder, seed):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 32:] = 1
    for number, noise in enumerate(np.random.RandomState(seed).randint(2, size=(2, 64, 64))):
        pixels = np.uint8(np.dstack([240 * (mask == 0), 240 * (mask == 1), noise]))
        write(Path(folder, f"images/{number}.png"), pixels)
        write(Path(folder, f"masks/{number}.png"), np.where(np.arange(64) == 9, np.uint8(2), mask))
    return {"type": "mask_folder", "images": f"{folder}/images", "masks": f"{folder}/masks"}


def test_a_thin_class_counts_in_training_and_evaluation_but_an_old_run_validates_as_it_did(
    monkeypatch, capsys
):
    experiment = fixed_experiment(
        {"type": "segmentation", "class_names": ["left", "right", "line"]},
        train_data=halves_with_a_line("train", 0),
        validation_data=halves_with_a_line("validation", 1),
        monitor="val_miou",
    )
    run = dbx_lib.train(experiment, "run")
    assert run.best["value"] == run.metrics["val_miou"] == (31 / 32 + 1 + 0) / 3
    assert "on the validation data, val_loss" in (progress := capsys.readouterr().err)
    assert "val_accuracy 0.9844 of the pixels" in progress
    assert "val_miou 0.6562 in epoch 1, on the validation data" in str(run)
    assert "0.0000  the IoU of the class line" in str(run)
    for flags in ([], ["--full-resolution"]):
        cli.main(["evaluate", "run", "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        assert (found["metrics"]["val_miou"], found["notes"]) == (0.65625, [])
    assert (found["skipped_examples"], found["thresholds"]) == (0, None)
    reused = [f"test_data={json.dumps(experiment['validation_data'])}"]
    assert "also the validation data" in str(dbx_lib.evaluate(run, split="test", overrides=reused))
    resized = dbx_lib.evaluate("run", full_resolution=False)
    assert resized.metrics["val_miou"] == 1 and "resized to image_size" in str(resized)

    monkeypatch.setattr("dbx_lib.runs.checkpoints.edition_of", lambda folder: 1)
    old = dbx_lib.train(load_experiment(experiment, edition=1), "old")
    assert old.best["value"] == 1 and "resized to image_size" in str(old)
    assert dbx_lib.evaluate("old").metrics["val_miou"] == 0.65625


def test_classes_without_examples_are_in_no_mean_and_a_report_replaces_only_its_own():
    truth, said = np.repeat([0, 1], 10), np.array([0] * 7 + [1, 1, 2] + [1] * 8 + [0, 2])
    images = map(encode, pictures(np.eye(3)[said], 1))
    rows = pd.DataFrame({"id": np.arange(700, 720), "image": list(images), "label": truth})
    rows.to_parquet("test.parquet")
    experiment = fixed_experiment(
        {"type": "classification", "class_names": list("abcde")},
        train_data=arrays(np.eye(3)[[0, 1, 2, 0, 1]], range(5), 0),
        test_data={"type": "parquet", "path": "test.parquet"},
    )
    with pytest.raises(dbx_lib.InputError, match="not measured for 5 classes"):
        keys = {"monitor": "val_top5_accuracy", "validation_data": experiment["test_data"]}
        dbx_lib.train(experiment | keys, "refused")
    dbx_lib.train(experiment, "run")
    found = dbx_lib.evaluate("run", split="test", output="report")

    wanted = f1_score(truth, said, labels=[0, 1], average="macro")
    assert found.metrics["val_f1"] == pytest.approx(wanted)
    assert (found.split, found.is_training_data) == ("test", False)
    text, page = str(found), Path("report/report.html").read_text()
    assert "on the test data, 20 examples" in text and f"test_f1       {wanted:.4f}" in text
    for shown in (text, page):
        assert "no example, and are in no mean: c, d, e." in shown
        assert not any(word in shown for word in ("top5", "Finished", "Best", "val_"))
    assert page.count('<td class="class">') == 2
    low, high = json.loads(Path("report/metrics.json").read_text())["intervals"]["val_f1"]
    assert 0.5 < low < wanted < high
    classes = pd.read_csv("report/classes.csv")
    assert classes.predicted.tolist() == [8, 10, 2, 0, 0]
    assert classes.loc[2:, ["precision", "recall", "f1", "iou", "f1_high"]].isna().all(axis=None)
    every, worst = (
        [int(name.split()[0]) for name in pd.read_csv(f"report/{table}.csv").file]
        for table in ("examples", "worst")
    )
    assert every == rows.id.tolist() and set(worst[:5]) == set(rows.id[truth != said])

    Path("report/examples.csv").write_text("my notes")
    before = {file: file.read_bytes() for file in Path("report").iterdir()}
    with pytest.raises(dbx_lib.InputError, match=r"examples\.csv that was edited"):
        dbx_lib.evaluate("run", split="test", output="report")
    assert {file: file.read_bytes() for file in Path("report").iterdir()} == before


def test_multilabel_scores_count_whole_pictures_and_say_when_they_are_on_training_data(capsys):
    truth = np.tile([[1, 0, 1], [0, 1, 0]], (5, 1))
    said = truth ^ np.outer(np.arange(10) > 0, [0, 0, 1])
    np.savez("learned.npz", images=pictures(said, 0), labels=truth)
    learned = {"type": "arrays", "path": "learned.npz"}
    experiment = fixed_experiment(
        {"type": "multilabel"},
        train_data=learned,
        validation_data=learned,
        test_data=arrays(said, truth, 1),
    )
    run = dbx_lib.train(experiment, "run")
    progress = capsys.readouterr().err
    assert (run.metrics["val_exact_match"], run.metrics["val_accuracy"]) == (0.1, 0.7)
    assert "yes-or-no answers" in run.meanings["val_accuracy"]
    assert "val_exact_match 0.1000 of the pictures" in progress
    again = dbx_lib.evaluate(run)
    assert run.is_training_data and again.is_training_data and len(again.thresholds) == 3
    for text in (progress, str(run), str(again)):
        assert "on the training data" in text and "accuracy" not in text

    tested = dbx_lib.evaluate(run, split="test", output="report")
    assert not tested.is_training_data and tested.thresholds is None
    assert "best_threshold" not in pd.read_csv("report/classes.csv")
    low, high = json.loads(Path("report/metrics.json").read_text())["intervals"]["val_exact_match"]
    assert low < 0.1 < high < 0.5
