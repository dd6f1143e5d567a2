import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

import dbx_lib
from dbx_lib import cli
from dbx_lib.data.scratch import manifest
from tests import formats, runs
from tests.pictures import encode, write, write_image_folder, write_mask_folder
from tests.splits import examples, labels, numbers, open_split
from tests.strict_store import strict_url

FROZEN = {
    "parquet": (
        {"examples": 4, "names_and_sizes": "4807331b38861b48", "content": "0ac990054fc28084"},
        184,
    ),
    "tfrecord": (
        {"examples": 4, "names_and_sizes": "3c4563d4fd13fbcf", "content": "0ac990054fc28084"},
        193,
    ),
}


@pytest.fixture
def classes(tmp_path):
    return runs.tiny_experiment(tmp_path, "classifier", task="classification") | {
        "train_data": write_image_folder(tmp_path / "pets", 22, classes=["cat", "dog", "émeu"]),
        "validation_data": write_image_folder(tmp_path / "more", 2, classes=["émeu"]),
    }


def by_number(split):
    return {int(e.pixels()[0, 0, 0]): (e.pixels(), e.labels()) for e in examples(split)}


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("name", ["folders", "tfrecord raw", "parquet paths", "arrays"])
def test_the_entry_reads_the_same_examples_shuffled(tmp_path, classes, name, masks, format):
    source = formats.WRITERS[name](tmp_path / "a", [range(20), range(20, 23)], masks)
    source |= {"label_map": {0: 1}, "label_offset": -1}
    task = {"type": "segmentation" if masks else "classification", "num_classes": 2}
    experiment = classes | {"task": task, "train_data": source, "validation_data": None}
    entry = dbx_lib.pack(experiment, strict_url(tmp_path / "out"), format=format, shards=4)
    before, after = open_split(source, masks=masks), open_split(entry["train_data"], masks=masks)
    np.testing.assert_equal(by_number(after), by_number(before))
    assert numbers(after) != numbers(before) and after.class_names() == before.class_names()
    assert np.diff(after.source.shard_starts).tolist() == [5, 6, 6, 6]


def test_the_command_prints_entries_that_evaluate_to_the_same(tmp_path, classes, capfd, in_process):
    classes |= {"validation_data": None, "validation_fraction": 0.3, "epochs": 1}
    trained = dbx_lib.train(classes, tmp_path / "run")
    capfd.readouterr()
    cli.main(["pack", str(runs.save_yaml(classes, tmp_path / "a.yaml")), "--output", "packed: #1"])
    entries = yaml.safe_load(capfd.readouterr().out)
    overrides = [f"{key}={json.dumps(value)}" for key, value in entries.items()]
    metrics = dbx_lib.evaluate(tmp_path / "run", overrides=overrides).metrics
    assert metrics == pytest.approx(trained.metrics) and metrics["val_examples"] == 7
    assert dbx_lib.train(classes | entries, tmp_path / "again").step == trained.step


def test_other_libraries_read_the_shards(tmp_path, classes):
    import tensorflow as tf

    dbx_lib.pack(classes, tmp_path / "rows")
    dbx_lib.pack(classes, tmp_path / "records", format="tfrecord")
    rows = pq.read_table(tmp_path / "rows/validation").to_pylist()
    records = tf.data.TFRecordDataset(f"{tmp_path}/records/validation/part-00000.tfrecord")
    kinds = {"image": tf.string, "label": tf.int64}
    features = {key: tf.io.FixedLenFeature([], kind) for key, kind in kinds.items()}
    for row, record in zip(rows, records, strict=True):
        parsed = tf.io.parse_single_example(record, features)
        assert parsed["image"].numpy() == row["image"] == Path(row["name"]).read_bytes()
        assert parsed["label"].numpy() == row["label"] == 2


@pytest.mark.parametrize(
    ("options", "size", "format"),
    [
        ({"resize": (6, 10)}, (6, 10), "JPEG"),
        ({"shorter_side": 8, "lossless": True}, (8, 12), "PNG"),
        ({"shorter_side": 99}, (16, 24), "JPEG"),
    ],
)
def test_resizing_keeps_photos_upright_and_masks_exact(tmp_path, experiment, options, size, format):
    colors = np.array([[0, 0, 0], [9, 9, 9], [128, 0, 0]], np.uint8)
    keys = write_mask_folder(tmp_path / "a", 1) | {"colors": colors.tolist()}
    mask = np.kron([[0, 2]], np.ones((16, 12), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    sideways = np.rot90(mask * 100).astype(np.uint8)
    write(tmp_path / "a/images/000.png", encode(sideways, "JPEG", exif=exif.tobytes()))
    write(tmp_path / "a/masks/000.png", colors[mask])
    experiment |= {"train_data": keys, "validation_data": None}
    entries = dbx_lib.pack(
        experiment, tmp_path / "out", overrides=["task.num_classes=3"], **options
    )
    split = open_split(entries["train_data"], 3, masks=True)
    (example,) = examples(split)
    assert Image.open(io.BytesIO(split.source.read([0])[0].image)).format == format
    assert example.size == size and np.unique(example.labels()).tolist() == [0, 2]
    np.testing.assert_array_equal(example.pixels()[..., 0] > 100, example.labels() == 2)


def test_mask_values_beyond_a_byte_survive(tmp_path, experiment):
    masks = np.array([[[-1, 300], [0, 70000]]])
    source = {"type": "arrays", "images": np.zeros((1, 2, 2), np.uint8), "labels": masks}
    source["label_map"] = {-1: 255, 300: 1, 70000: 0}
    entries = dbx_lib.pack(experiment | {"train_data": source}, tmp_path / "out", resize=2)
    (example,) = examples(open_split(entries["train_data"], masks=True))
    assert example.labels().tolist() == [[-1, 1], [0, 0]]


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, classes, monkeypatch):
    with pytest.raises(dbx_lib.InputError, match="train is in use"):
        dbx_lib.pack(classes, tmp_path)
    with pytest.raises(dbx_lib.InputError, match="lies in train_data"):
        dbx_lib.pack(classes, tmp_path / "pets/packed")
    monkeypatch.setattr("dbx_lib.data.prepare.sampling.SAMPLE_SIZE", 1)
    write(tmp_path / "more/émeu/bad.png", b"")
    with pytest.raises(dbx_lib.InputError, match=r"bad\.png is empty.*skip_unreadable"):
        dbx_lib.pack(classes, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
    entries = dbx_lib.pack(
        classes, tmp_path / "out", overrides=["validation_data.skip_unreadable=true"]
    )
    assert len(open_split(entries["validation_data"], 3, training=False)) == 2


def test_a_folder_that_is_not_whole_is_refused(tmp_path, classes):
    entry = dbx_lib.pack(classes, tmp_path / "out", shards=2)["train_data"]
    folder = Path(entry["path"])
    with pytest.raises(dbx_lib.InputError, match="its splits must not mix"):
        open_split(entry | {"path": folder.parent}, 3)
    (folder / "part-00001.parquet").unlink()
    with pytest.raises(dbx_lib.InputError, match=r"part-00001\.parquet is missing"):
        open_split(entry, 3)
    write(folder / manifest.MANIFEST, b'{"format_version": 3, "shards": {}}')
    with pytest.raises(dbx_lib.InputError, match="Upgrade dbx-lib"):
        open_split(entry, 3)
    (folder / manifest.MANIFEST).rename(folder / manifest.UNFINISHED)
    with pytest.raises(dbx_lib.InputError, match="was not written to the end"):
        open_split(entry, 3)
    dbx_lib.pack(classes | {"validation_data": None}, tmp_path / "out")
    assert len(open_split(entry, 3)) == 22


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_data_packed_as_format_1_still_opens(tmp_path, format):
    """The archive is what that format's release wrote. Never write it again."""
    shutil.unpack_archive(Path(__file__).with_name("packed_as_format_1.zip"), tmp_path)
    split = open_split({"type": format, "path": tmp_path / format / "train"})
    assert split.class_names() == ["cat", "émeu"]
    assert (numbers(split), labels(split)) == ([3, 2, 0, 1], [1, 1, 0, 0])
    # Runs on such data resume by these.
    assert (split.fingerprint, split.source.example_bytes) == FROZEN[format]
