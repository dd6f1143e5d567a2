"""One multilabel run, through every command. All ways to predict must give the same answers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import f1_score

import dbx_lib
from tests import multilabel_data as data
from tests import runs
from tests.pictures import encode

pytestmark = [pytest.mark.short, pytest.mark.usefixtures("in_process")]

IMAGES, TRUTH = data.images(16), data.rows(16)
FILES = list(map(encode, IMAGES))


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    root = tmp_path_factory.mktemp("multilabel")
    keys = data.experiment(root, data.parquet(root / "train", data.names(64)))
    return keys | {"test_data": data.tfrecord(root / "test", data.names(16))}


@pytest.fixture(scope="module")
def run(experiment, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("run"))
        runs.join_group_of_one(patch)
        return dbx_lib.train(experiment, root / "run")


@pytest.fixture(scope="module")
def chances(run):
    return tf.sigmoid(dbx_lib.load_model(run.run_dir)(IMAGES.astype(np.float32))).numpy()


def assert_answers(names, probabilities, chances):
    np.testing.assert_allclose(np.stack(probabilities), chances, atol=1e-5)
    assert [list(own) for own in names] == [list(np.compress(c > 0.5, data.NAMES)) for c in chances]


def test_check_counts_each_class(experiment):
    report = dbx_lib.check(experiment, output="check")
    assert report.ok and report.splits["train_data"].classes == dict.fromkeys(data.NAMES, 32)
    assert "32  50.0%" in str(report) and Path(report.contact_sheet).exists()


def test_it_learns_and_evaluates_as_scikit_learn_does(run, chances):
    assert run.best["value"] > 0.9
    for keys in ({}, {"output": "report"}):
        metrics = dbx_lib.evaluate(run, split="test", **keys).metrics
        assert metrics["val_f1"] == pytest.approx(f1_score(TRUTH, chances > 0.5, average="macro"))
        likelihoods = np.where(TRUTH, chances, 1 - chances)
        assert metrics["val_loss"] == pytest.approx(-np.log(likelihoods).mean(), rel=1e-4)
    classes, worst = (pd.read_csv(f"report/{name}.csv") for name in ("classes", "worst"))
    assert (list(classes.class_name), list(classes["count"])) == (data.NAMES, [8, 8, 8])
    assert set(worst.truth) <= {", ".join(sorted(names)) or "(none)" for names in data.names(8)}


def test_predict_writes_names_and_a_probability_for_each_class(run, chances):
    table = pd.read_csv(dbx_lib.predict(run, IMAGES, "out").table, keep_default_na=False)
    titles = [f"probability_{name}" for name in data.NAMES]
    assert list(table) == ["file", "class_names", *titles, "error"]
    names = [filter(None, cell.split("|")) for cell in table.class_names]
    assert_answers(names, table[titles].to_numpy(), chances)


@pytest.fixture(scope="module")
def export(run, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        runs.join_group_of_one(patch)
        return dbx_lib.export(run, tmp_path_factory.mktemp("export"))


def test_the_exports_answer_alike(export, chances):
    import mlflow.pyfunc

    saved = tf.saved_model.load(export.saved_model)
    for found in (
        saved.signatures["serving_default"](images=tf.constant(IMAGES, tf.float32)),
        saved.signatures["serving_bytes"](image_bytes=tf.constant(FILES)),
    ):
        names = [filter(None, cell.decode().split("|")) for cell in found["class_names"].numpy()]
        assert_answers(names, found["probabilities"], chances)
    table = mlflow.pyfunc.load_model(export.mlflow_model).predict(
        pd.DataFrame({"image": [*FILES, b"?"]})
    )
    assert_answers(table.class_names[:16], table.probabilities[:16], chances)
    assert table.iloc[16].tolist() == [[], [0, 0, 0], "The value is not a picture."]
    about = json.loads(Path(export.saved_model, "assets.extra/dbx_lib.json").read_text())
    assert (about["task"], about["class_names"]) == ("multilabel", data.NAMES)


def test_spark_reads_a_table_and_answers_alike(spark, run, export, experiment, chances):
    import mlflow.pyfunc

    cells = zip(range(16), FILES, data.names(16), strict=True)
    rows = spark.createDataFrame(cells, "n int, image binary, label array<string>")
    table = {"type": "table", "dataframe": rows}
    report = dbx_lib.check(experiment | {"train_data": table, "test_data": None}, output="check")
    assert report.splits["train_data"].classes == dict.fromkeys(data.NAMES, 8)

    served = mlflow.pyfunc.spark_udf(spark, export.mlflow_model)
    found = dbx_lib.predict(run, rows.coalesce(1), top_k=2).withColumn("served", served("image"))
    found = sorted(found.collect())
    for answers in (found, [row.served for row in found]):
        assert_answers(
            *zip(*((a.class_names, a.probabilities) for a in answers), strict=True), chances
        )
    best = [row.top_k[0].class_name for row in found]
    assert best == np.take(data.NAMES, chances.argmax(1)).tolist() and len(found[0].top_k) == 2
