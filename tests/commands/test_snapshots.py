"""Runs on data that has no files of its own, and data work as Spark jobs."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import dbx_lib
from dbx_lib.data.loading import fetching
from dbx_lib.data.sources import files, table_snapshot
from tests import formats, runs, stack
from tests.pictures import numbered_scene, write, write_image_folder
from tests.splits import examples, labels, numbers, open_split
from tests.strict_store import strict_url

pytestmark = pytest.mark.usefixtures("spark", "in_process")


def snapshots(run_dir):
    return sorted(Path(run_dir).glob("data/snapshot-*"))


def test_a_retry_resumes_after_the_table_has_grown(tmp_path, experiment, capsys):
    table = experiment["train_data"] = formats.table(tmp_path / "table", [range(22)], masks=True)
    whole = dbx_lib.train(experiment, tmp_path / "whole")
    run_dir = tmp_path / "run"
    dbx_lib.train(experiment, run_dir, max_steps=7)
    taken = snapshots(tmp_path / "run")
    formats.dataframe(None, [range(50, 70)], True).write.insertInto(table["name"])
    result = dbx_lib.train(experiment, run_dir)
    assert (result.step, result.weights_sha256) == (15, whole.weights_sha256)
    assert "Using the run's snapshot of scenes_" in capsys.readouterr().err

    experiment["train_data"] = formats.table(tmp_path / "other", [range(23)], masks=True)
    with pytest.raises(dbx_lib.InputError, match=r"train_data\.examples: 22 -> 23"):
        dbx_lib.train(experiment, run_dir, overrides=["epochs=4"])
    assert snapshots(tmp_path / "run") == taken and len(taken) == 1


@pytest.mark.parametrize("name", stack.available(["dataframe", "converter", "arrays"]))
def test_d12_a_run_on_python_objects_reopens_without_them(tmp_path, experiment, name, monkeypatch):
    train, test = (
        formats.WRITERS[name](tmp_path / "cache", [part], masks=True)
        for part in (range(22), range(30, 35))
    )
    monkeypatch.setitem(sys.modules, "petastorm", None)
    experiment |= {"train_data": train, "test_data": test, "epochs": 1}
    experiment |= {"validation_data": None, "validation_fraction": 0.2}
    result = dbx_lib.train(experiment, tmp_path / "run")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    run_dir = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert dbx_lib.evaluate(run_dir).metrics == pytest.approx(result.metrics)
    assert dbx_lib.evaluate(run_dir, split="test").metrics["val_examples"] == 5
    assert dbx_lib.train(run_dir / "experiment.yaml", run_dir, overrides=["epochs=2"]).epoch == 2
    assert dbx_lib.evaluate(run_dir, split="test").metrics["val_examples"] == 5


def test_arrays_stay_behind_and_may_not_change(tmp_path, experiment, monkeypatch):
    from dbx_lib.driver import launching
    from dbx_lib.launch.shipping import pack

    sent, run = [], launching._run
    monkeypatch.setattr(launching, "_run", lambda job, w: sent.append(pack(job)) or run(job, w))
    arrays = experiment["train_data"] = formats.arrays(None, [range(200)], masks=True)
    dbx_lib.train(experiment, strict_url(tmp_path / "run"), max_steps=1)
    assert len(sent[0]) < arrays["images"].nbytes / 5
    arrays["images"][77, 3, 3, 2] ^= 1
    with pytest.raises(dbx_lib.InputError, match="another experiment"):
        dbx_lib.train(experiment, tmp_path / "run")


def test_a_snapshot_does_not_depend_on_partitions(monkeypatch):
    monkeypatch.setattr(table_snapshot, "SHARD_BYTES", 6000)
    one, other = (
        open_split(formats.dataframe(None, parts, masks=False))
        for parts in ([range(30)], [range(20, 30), [], range(20)])
    )
    assert len(one.source.shards.files) > 2 and sorted(numbers(one)) == list(range(30))
    assert (one.fingerprint, numbers(one)) == (other.fingerprint, numbers(other))


def test_binary_files_take_their_class_from_their_folder(spark, tmp_path):
    write_image_folder(tmp_path, 4, classes=["a cat", "émeu"])
    for name in ("Thumbs.db", "notes.txt", "._000.png"):
        write(tmp_path / "a cat" / name, b"clutter")
    reader = spark.read.option("recursiveFileLookup", "true")
    split = open_split(reader.format("binaryFile").load(str(tmp_path)))
    assert split.class_names() == ["a cat", "émeu"]
    assert sorted(zip(numbers(split), labels(split), strict=True)) == [
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 1),
    ]
    write(tmp_path / "émeu/bad.png", b"<html>")
    with pytest.raises(dbx_lib.InputError, match=r"émeu/bad\.png \(row . of .* is not a picture"):
        open_split(reader.format("binaryFile").load(str(tmp_path)))


def test_sparks_own_images_are_turned_to_rgb(spark, tmp_path):
    write(tmp_path / "label=1/a.png", numbered_scene(9)[0])
    (example,) = examples(
        open_split(spark.read.format("image").load(str(tmp_path)), training=False)
    )
    np.testing.assert_equal([example.pixels(), example.label], [numbered_scene(9)[0], 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda rows: rows.toDF("photo", "label"),
            "DataFrame has no 'image'. It has: label, photo",
        ),
        (lambda rows: rows.where("label > 5"), "There are no rows in the DataFrame"),
        (lambda rows: rows.toPandas(), "takes a Spark DataFrame, not a pandas"),
        (lambda rows: {"type": "table", "name": "a; DROP TABLE b"}, "Spark cannot read the table"),
    ],
)
def test_a_wrong_table_is_explained_and_leaves_nothing(tmp_path, experiment, make, message):
    experiment["train_data"] = make(formats.dataframe(None, [range(2)], masks=False))
    with pytest.raises(dbx_lib.InputError, match=message):
        dbx_lib.train(experiment, tmp_path / "run")
    assert not any(path.is_file() for path in (tmp_path / "run").rglob("*"))


def test_large_data_is_indexed_checked_and_packed_by_spark_to_the_same_result(
    spark, tmp_path, monkeypatch
):
    experiment = runs.tiny_experiment(tmp_path, "classifier", task="classification") | {
        "train_data": formats.tfrecord(tmp_path / "a", [range(20), [], range(20, 45)], False),
        "validation_data": write_image_folder(tmp_path / "b", 9, unseen=True),
    }
    experiment["validation_data"] |= {"skip_unreadable": True, "label_map": {"cat": 0, "dog": 1}}
    write(tmp_path / "b/dog/bad.png", b"<html>")
    tracker = spark.sparkContext.statusTracker()

    def work(name):
        monkeypatch.setenv("DBX_LIB_CACHE_DIR", str(tmp_path / f"cache-{name}"))
        before = set(tracker.getJobIdsForGroup())
        report = dbx_lib.check(experiment, output=tmp_path / "check")
        dbx_lib.pack(experiment, output := tmp_path / name, shards=4)
        packed = {p.relative_to(output): p.read_bytes() for p in output.rglob("*.*")}
        return len(set(tracker.getJobIdsForGroup()) - before), report, packed

    jobs, *alone = work("alone")
    monkeypatch.setattr("dbx_lib.data.spark_jobs.LARGE_COUNT", 2)
    monkeypatch.setattr(files, "MANY_FOLDERS", 2)
    monkeypatch.setattr(fetching, "_PIECE_EXAMPLES", 7)
    spark_jobs, *by_spark = work("spark")
    assert (jobs, spark_jobs) == (0, 7) and by_spark == alone and len(alone[1]) == 10

    monkeypatch.setattr("dbx_lib.data.prepare.sampling.SAMPLE_SIZE", 1)
    experiment["validation_data"]["skip_unreadable"] = False
    with pytest.raises(dbx_lib.InputError, match=r"dog/bad\.png is not a picture"):
        dbx_lib.pack(experiment, tmp_path / "refused", shards=2)
