"""Regression runs, through every command. All ways to predict must give the same numbers."""

import io
import json
from pathlib import Path

import keras
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml
from mlflow.pyfunc.scoring_server import predictions_to_json
from sklearn import metrics

import dbx_lib
from dbx_lib.errors import InputError, RunError
from dbx_lib.inference.exports import conversion, onnx_file, tflite_file
from dbx_lib.inference.trained import find_trained
from dbx_lib.launch import membership
from tests import regression_data as data
from tests import runs
from tests.pictures import encode

pytestmark = pytest.mark.usefixtures("in_process")

IMAGES = data.images(24, seed=1)
TRUTH, FILES = data.values(IMAGES), list(map(encode, IMAGES))


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    keys = {"monitor": "val_mae", "reports": {"pictures": True}}
    return data.experiment(tmp_path_factory.mktemp("regression"), **keys)


@pytest.fixture(scope="module")
def run(experiment, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("run"))
        runs.join_group_of_one(patch)
        return dbx_lib.train(experiment, root / "run")


@pytest.fixture(scope="module")
def said(run):
    return dbx_lib.load_model(run.run_dir)(IMAGES.astype(np.float32)).numpy()


@pytest.fixture(scope="module")
def export(run):
    with pytest.MonkeyPatch.context() as patch:
        runs.join_group_of_one(patch)
        return dbx_lib.export(run, Path(run.run_dir).with_name("export"), format="onnx,tflite")


@pytest.mark.short
def test_it_learns_numbers_of_unlike_units_and_keeps_the_least_error(run, said, experiment):
    assert (metrics.r2_score(TRUTH, said, multioutput="raw_values") > 0.99).all()
    client, (logged,) = runs.mlflow_runs(experiment)
    errors = [point.value for point in client.get_metric_history(logged.info.run_id, "val_mae")]
    assert run.best["value"] == pytest.approx(min(errors)) and min(errors) < max(errors) / 5
    assert "mae" in logged.data.metrics and "accuracy" not in logged.data.metrics
    assert {"curves.png", "samples.png"} < {f.name for f in Path(run.run_dir, "pictures").iterdir()}


def test_the_report_has_the_scores_of_scikit_learn(run, said):
    found = dbx_lib.evaluate(run, split="test", output="report").metrics
    raw = {"multioutput": "raw_values"}
    wanted = {
        "mae": metrics.mean_absolute_error(TRUTH, said, **raw),
        "rmse": metrics.mean_squared_error(TRUTH, said, **raw) ** 0.5,
        "r2": metrics.r2_score(TRUTH, said, **raw),
    }
    table = pd.read_csv("report/values.csv", index_col="name")
    intervals = json.loads(Path("report/metrics.json").read_text())["intervals"]
    for name, own in wanted.items():
        scores = [found[f"val_{name}{end}"] for end in ("", "_0", "_1")]
        np.testing.assert_allclose(scores, [own.mean(), *own], rtol=2e-3)
        np.testing.assert_allclose(table.loc[data.TITLES, name], own, rtol=2e-3)
        assert (table[f"{name}_low"] < table[name]).all()
        assert (table[name] < table[f"{name}_high"]).all()
        assert intervals[f"val_{name}"][0] < scores[0] < intervals[f"val_{name}"][1]
    median = metrics.median_absolute_error(TRUTH, said)
    assert found["val_median_error"] == pytest.approx(median, rel=2e-3)
    assert (table["mae_of_the_training_mean"] > 10 * table["mae"]).all()
    rows = pd.read_csv("report/examples.csv")
    np.testing.assert_allclose(
        rows[["truth_mass", "prediction_share"]], np.c_[TRUTH[:, 0], said[:, 1]], 1e-5
    )
    assert "Predicted against true" in Path("report/report.html").read_text()


def test_every_way_to_predict_answers_in_the_labels_units(run, said, experiment, export):
    titles, pixels = ["value_mass", "value_share"], IMAGES.astype(np.float32)
    table = pd.read_csv(dbx_lib.predict(run, experiment["test_data"], "out").table)
    assert list(table) == ["file", *titles, "error"]
    serve = tf.saved_model.load(export.saved_model).signatures["serving_bytes"]
    served = mlflow.pyfunc.load_model(export.mlflow_model).predict(pd.DataFrame({"image": FILES}))
    for answers in (
        table[titles],
        served[titles],
        serve(image_bytes=tf.constant(FILES))["values"],
        onnx_file.load(Path(export.onnx).read_bytes())(pixels),
        tflite_file.load(Path(export.tflite).read_bytes())(pixels),
    ):
        np.testing.assert_allclose(answers, said, rtol=1e-4)
    assert dbx_lib.embed(run, IMAGES, "features").dimensions == 3


def test_each_number_has_a_column_which_is_null_for_a_bad_picture(run, said, export, spark):
    files = [*FILES[:3], b"no"]
    rows = spark.createDataFrame([(file,) for file in files], "image binary").coalesce(1)
    theirs = mlflow.pyfunc.spark_udf(spark, export.mlflow_model)("image").alias("found")
    model, reply = mlflow.pyfunc.load_model(export.mlflow_model), io.StringIO()
    predictions_to_json(model.predict(pd.DataFrame({"image": files})), reply)
    for *good, bad in (
        dbx_lib.predict(run, rows).collect(),
        rows.select(theirs).select("found.*").collect(),
        json.loads(reply.getvalue())["predictions"],
    ):
        numbers = [[row["value_mass"], row["value_share"]] for row in good]
        np.testing.assert_allclose(numbers, said[:3], rtol=1e-4)
        assert bad["value_mass"] is None and bad["value_share"] is None and bad["error"]


def test_the_run_with_the_lower_error_wins_whatever_the_columns_order(run, experiment):
    turned = {
        key: experiment[key] | {"label_column": data.TITLES[::-1]}
        for key in ("train_data", "test_data")
    }
    keys = {
        "epochs": 2,
        "optimizer": {"name": "sgd", "learning_rate": 0.01},
        "reports": {"pictures": False},
    }
    worse = dbx_lib.train(experiment | turned | keys, "worse")
    comparison = dbx_lib.compare([worse, run], split="test", output="compared")
    assert (comparison.metric, comparison.best) == ("val_mae", run.run_dir)
    assert "is lower by" in str(comparison) and "by class" not in str(comparison)
    own = dbx_lib.evaluate(run, split="test").metrics
    assert comparison.runs[1]["metrics"]["val_mae_1"] == pytest.approx(own["val_mae_0"])
    assert not dbx_lib.register(worse, name="mass", threshold=run.best["value"]).registered
    assert dbx_lib.register(run, name="mass", alias="champion", threshold=100).alias
    assert not dbx_lib.register(worse, name="mass", alias="champion").promotion.moved


@pytest.mark.cluster
def test_one_number_gives_the_same_weights_on_any_workers_and_after_a_pause(tmp_path, monkeypatch):
    experiment = data.experiment(tmp_path, "mass", epochs=2, loss="huber", augment=["mixup"])
    experiment["model"] = {"builder": f"{data.__file__}:subclassed"}
    experiment["train_data"]["skip_unreadable"] = True
    (tmp_path / "train/005.png").write_bytes(b"damaged")
    whole = dbx_lib.train(experiment, "whole")
    dbx_lib.train(experiment, "parts", max_steps=5)
    with monkeypatch.context() as patch:
        patch.setattr(membership, "_launched", False)
        patch.setattr(membership, "_worker", None)
        parts = dbx_lib.train(experiment, "parts", workers=2, launcher="local")
    assert parts.workers == 2 and runs.largest_difference("whole", "parts") < 1e-5
    assert parts.metrics == pytest.approx(whole.metrics, rel=1e-3)
    table = pd.read_csv(dbx_lib.predict(parts, IMAGES, "out").table)
    assert list(table) == ["file", "value", "error"]
    assert metrics.r2_score(TRUTH[:, 0], table["value"]) > 0.5


def test_the_units_come_from_the_training_part_alone(run, experiment):
    held = dbx_lib.evaluate(run, output="held") and pd.read_csv("held/examples.csv")["file"]
    rows = pd.read_csv(experiment["train_data"]["path"])
    trained = rows[~rows["image"].isin(held)][data.TITLES]
    weights = runs.weights_of(run.run_dir)
    np.testing.assert_allclose(weights["label_units/bias"], trained.mean(), rtol=1e-6)
    np.testing.assert_allclose(np.diag(weights["label_units/kernel"]), trained.std(ddof=0), 1e-6)


def test_check_pack_and_init_know_numbers(experiment, tmp_path):
    report = dbx_lib.check(experiment, output="check")
    assert report.ok and "share runs from 0.1" in str(report) and "by class" not in str(report)
    for format in ("parquet", "tfrecord"):
        packed = dbx_lib.pack(experiment, tmp_path / format, format=format)["test_data"]
        keys = {"image_size": 8, "global_batch_size": 24, "training": False, "task": "regression"}
        ((pixels, labels),) = dataset = dbx_lib.data.load(packed, **keys)
        np.testing.assert_allclose(labels, data.values(pixels.numpy().astype(float)), rtol=1e-6)
        assert dataset.class_names == data.TITLES
    rows = pd.read_csv(experiment["train_data"]["path"])[["image", "share"]]
    for number, (sheet, keys) in enumerate(
        [
            (rows, {}),
            (
                rows.rename(columns={"share": "defect level"}).assign(maker=["a", "b"] * 40),
                {"sep": ";", "decimal": ","},
            ),
        ]
    ):
        sheet.to_csv(
            path := Path(experiment["train_data"]["path"]).with_name(f"{number}.csv"),
            index=False,
            **keys,
        )
        dbx_lib.init(path, output=f"{number}.yaml", device="cpu")
        written = yaml.safe_load(Path(f"{number}.yaml").read_text())
        assert written["task"] == "regression"
        assert written["train_data"]["label_column"] == sheet.columns[1]
    assert dbx_lib.check("1.yaml", output="again").ok


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": "cross_entropy"}, "cross_entropy is not for regression. Use one such as mse"),
        ({"task": "multilabel", "loss": "mae"}, "mae is not for multilabel"),
        ({"monitor": "val_accuracy"}, "monitor cannot be 'val_accuracy'"),
        ({"class_weights": "balanced"}, "class_weights is for cross_entropy"),
        ({"model": {"builder": f"{data.__file__}:squashed"}}, "ends in sigmoid"),
    ],
)
def test_what_is_for_classes_is_refused(experiment, keys, message):
    with pytest.raises(InputError, match=message):
        dbx_lib.train(experiment | {"monitor": "val_loss"} | keys, "run")


def test_a_callback_and_the_monitor_minimise_one_numbers_error(run, experiment):
    """Its numbers are tiny, and one more than the other run has."""
    rows = pd.read_csv(sheet := Path(experiment["train_data"]["path"]))
    rows.assign(depth=rows["share"] * 1e-6).to_csv(
        path := sheet.with_name("three.csv"), index=False
    )
    source = {"type": "csv", "path": str(path), "label_column": ["depth", "share", "mass"]}
    keys = {"train_data": source, "test_data": None, "epochs": 3, "reports": {"pictures": False}}
    stopping = keras.callbacks.EarlyStopping("val_mae", patience=1)
    three = dbx_lib.train(
        experiment | keys | {"monitor": "val_mae_0"}, "three", callbacks=[stopping]
    )
    assert stopping.mode == "min" and 0 < three.best["value"] < 1e-6
    assert "e-0" in str(three)
    comparison = dbx_lib.compare(run, three)
    assert comparison.unshared_classes == ["depth"] and comparison.differences[0]["low"]
    assert dbx_lib.compare(run, three, metric="val_r2_1").metric == "val_r2_1"


def test_an_export_that_would_lose_the_smaller_number_is_refused(run):
    with pytest.raises(InputError, match="int8 would answer in steps of about 2"):
        dbx_lib.export(run, "export", format="tflite", int8=True)
    target, views = find_trained(run.run_dir, "best").target, [np.zeros(1)]
    right, wrong = (lambda _, share=share: np.float32([[5000, share]]) for share in (0.5, 0.6))
    with pytest.raises(RunError, match="disagrees"):
        conversion.require_close("ONNX", conversion.compare("ONNX", wrong, right, views, target))
