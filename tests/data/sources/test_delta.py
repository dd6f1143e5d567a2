"""Delta tables that are read in place, which needs no Spark."""

import datetime
import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from dbx_lib.data.formats import delta_log
from dbx_lib.data.sources import delta_place
from dbx_lib.errors import InputError
from tests import delta_tables as delta
from tests.delta_tables import rows
from tests.formats import encoded
from tests.splits import guessed, labels, numbers, open_split
from tests.strict_store import strict_url

SPLITS = ("train", "train", "val", "test")


def read(keys, **options):
    """By each picture's number, its class."""
    split = open_split(keys, **options)
    assert len(set(numbers(split))) == len(split)
    return {n: split.class_names()[c] for n, c in zip(numbers(split), labels(split), strict=True)}


def by_path(path):
    return {"type": "parquet", "path": str(path)}


def test_only_the_rows_of_the_newest_version_are_read(tmp_path):
    keys = delta.write(tmp_path, rows(range(90, 94)))
    delta.write(tmp_path, rows(range(4)), "overwrite")
    delta.write(tmp_path, rows(range(4, 8)))
    assert sorted(read(keys)) == list(range(8))
    DeltaTable(tmp_path).optimize.compact()
    DeltaTable(tmp_path).delete("id in (1, 6)")
    DeltaTable(tmp_path).update({"label": "0"}, predicate="id = 3")
    expected = {0: "0", 2: "0", 3: "0", 4: "0", 5: "1", 7: "1"}
    assert read(keys) == expected
    (tmp_path / "part-9.parquet").write_bytes(b"of a write that failed")
    for name in (str(tmp_path), f"file:{tmp_path}/", f"delta.`{tmp_path}`"):
        assert read({"type": "table", "name": name}) == expected
    assert open_split(keys).source.delta == {"location": str(tmp_path), "version": 5}


def test_the_log_is_read_from_its_last_checkpoint(tmp_path):
    keys, log = delta.write(tmp_path, rows([9])), tmp_path / "_delta_log"
    delta.write(tmp_path, rows([0, 1]), "overwrite")
    delta.write(tmp_path, rows([2]))
    DeltaTable(tmp_path).create_checkpoint()
    delta.write(tmp_path, rows([3]))
    (log / f"{0:020}.json").unlink()
    assert sorted(read(keys)) == [0, 1, 2, 3]
    (log / "_last_checkpoint").write_text("")
    assert sorted(read(keys)) == [0, 1, 2, 3]


def test_a_checkpoint_may_list_its_files_in_sidecars(tmp_path):
    keys, log = delta.write(tmp_path, rows([0, 1])), tmp_path / "_delta_log"
    actions = list(map(json.loads, (log / f"{0:020}.json").read_text().splitlines()))
    DeltaTable(tmp_path).create_checkpoint()
    (log / "_sidecars").mkdir()
    adds = pq.read_table(classic := log / f"{0:020}.checkpoint.parquet", columns=["add"])
    pq.write_table(adds.drop_null(), sidecar := log / "_sidecars/a.parquet")
    features = {"readerFeatures": ["v2Checkpoint"], "writerFeatures": ["v2Checkpoint"]}
    actions = [
        {"checkpointMetadata": {"version": 1}},
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        next(action for action in actions if "metaData" in action),
        {"sidecar": {"path": "a.parquet", "sizeInBytes": sidecar.stat().st_size}},
    ]
    actions[-1]["sidecar"]["modificationTime"] = 1
    delta.commit(tmp_path, actions[1])
    checkpoint = log / f"{1:020}.checkpoint.80a083e8-7026-4e79-81be-64bd76c43a11.json"
    checkpoint.write_text("\n".join(map(json.dumps, actions)))
    classic.unlink()
    (log / "_last_checkpoint").write_text('{"version": 1, "size": 4}')
    assert sorted(read(keys)) == [0, 1]


@pytest.mark.parametrize(
    "values", [("a cat/é", "100%20 = x+y"), (1, 0), ("10", "9"), (True, False)], ids=str
)
def test_a_label_means_the_same_as_a_partition_and_as_a_column(tmp_path, values):
    table = rows(range(4), label=lambda number: values[number % 2])
    plain = read(delta.write(tmp_path / "plain", table))
    delta.write(tmp_path / "written", table, partition_by=["label"])
    root = shutil.move(tmp_path / "written", tmp_path / "label=x 50%25")
    assert read(by_path(root)) == read(by_path(strict_url(root))) == plain
    assert plain[0] == plain[2] != plain[1]


@pytest.fixture
def in_splits(tmp_path):
    columns = {
        "split": lambda n: SPLITS[n % 4],
        "day": lambda n: datetime.date(2024, 1, 1 + n // 4),
    }
    delta.write(tmp_path, rows(range(8), **columns), partition_by=["day", "split"])
    DeltaTable(tmp_path).delete("id = 4")
    return tmp_path


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("split=train", [0, 1, 5]),
        ("*/split=t*/*.parquet", [0, 1, 3, 5, 7]),
        ("day=2024-01-01/split=train", [0, 1]),
        ("*", [0, 1, 2, 3, 5, 6, 7]),
    ],
)
def test_a_path_chooses_partitions(in_splits, part, expected):
    assert sorted(read(by_path(in_splits / part))) == expected


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("", "split=test and split=train and split=val, which must not mix.*/split=train"),
        ("split=dev", "no rows in version 1 of .*/split=dev"),
        ("id=1", "not partitioned by 'id', but by: day, split"),
        ("part-0*", "names say nothing of their rows"),
    ],
)
def test_a_wrong_choice_of_partitions_is_explained(in_splits, part, message):
    with pytest.raises(InputError, match=message):
        open_split(by_path(in_splits / part))


def test_a_table_of_several_splits_is_refused_and_has_its_partitions_as_columns(in_splits):
    keys = {"type": "table", "name": str(in_splits)}
    with pytest.raises(InputError, match="'split' states the splits train and validation and test"):
        open_split(keys)
    source = open_split(keys | {"where": {"split": ["train", "val", "test"]}}).source
    days = dict(zip(source.texts("id"), source.texts("day"), strict=True))
    assert (len(days), days["3"], days["5"]) == (7, "2024-01-01", "2024-01-02")


def test_init_gives_each_split_its_partition(in_splits):
    assert guessed(in_splits) == {
        key: by_path(in_splits / f"split={name}")
        for key, name in (("train", "train"), ("validation", "val"), ("test", "test"))
    }


def test_a_column_that_was_added_is_null_in_older_files(tmp_path):
    keys = delta.write(tmp_path, rows([0, 1]))
    later = rows([2, 3], breed=lambda number: "ab"[number % 2])
    delta.write(tmp_path, later, schema_mode="merge")
    source = open_split(keys).source
    assert sorted(source.texts("breed")) == ["", "", "a", "b"] and len(read(keys)) == 4
    with pytest.raises(InputError, match="has no label"):
        open_split(keys | {"label_column": "breed"})
    delta.write(tmp_path, later.drop(["label"]), "overwrite", schema_mode="overwrite")
    assert read(keys | {"label_column": "breed"}) == {2: "a", 3: "b"}
    with pytest.raises(InputError, match=r"has no 'label'. It has: breed, id, image"):
        open_split(keys)


def test_a_files_columns_may_differ_in_case(tmp_path):
    keys = delta.write(tmp_path, rows([0]))
    pq.write_table(rows([1]).rename_columns(["ID", "Image", "LABEL"]), file := tmp_path / "old")
    add = {"path": "old", "size": file.stat().st_size, "stats": None}
    delta.commit(tmp_path, {"add": delta.first_add(tmp_path) | add})
    assert read(keys) == {0: "0", 1: "1"}


def test_a_table_of_binary_files_is_read_without_their_clutter(tmp_path):
    paths = ["/p/README", "/p/cat/0.png", "/p/cat/Thumbs.db", "/p/dog/1.png", "/p/dog/notes.txt"]
    contents = [b"a", encoded(0, False)[0], b"b", encoded(1, False)[0], b"c"]
    for _ in range(2):
        keys = delta.write(tmp_path, pa.table({"path": paths, "content": contents}))
    split = open_split(keys)
    assert (numbers(split), labels(split)) == ([0, 1, 0, 1], [0, 1, 0, 1])
    assert split.class_names() == ["cat", "dog"]


def test_a_missing_or_altered_file_is_named_and_never_skipped(tmp_path):
    delta.write(tmp_path, rows([0, 1]))
    (file,) = tmp_path.glob("*.parquet")
    keys = delta.write(tmp_path, rows([2, 3])) | {"skip_unreadable": True}
    split = open_split(keys)
    file.write_bytes(b"PAR1")
    with pytest.raises(InputError, match=f"{file.name} has 4 bytes, but version 1"):
        open_split(keys)
    file.unlink()
    for use in (lambda: open_split(keys), lambda: numbers(split)):
        with pytest.raises(InputError, match=f"Version 1 .* VACUUM .* removed {file}"):
            use()


def _require(feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}


def test_what_would_make_the_files_misleading_is_found(tmp_path, monkeypatch):
    def obstacle(name, *actions, **configuration):
        delta.write(root := tmp_path / name, rows([0, 1, 2]), configuration=configuration)
        delta.commit(root, {"commitInfo": {}}, *actions)
        return delta_log.read_newest(str(root)).obstacle

    assert obstacle("vectors", **{"delta.enableDeletionVectors": "true"}) is None
    assert obstacle("switched off", _require("deletionVectors")) is None
    for root in (tmp_path / "vectors", tmp_path / "switched off"):
        delta.delete_by_vector(root, 0, 2)
        DeltaTable(root).create_checkpoint()
        assert "has deletion vectors" in delta_log.read_newest(str(root)).obstacle
    assert "column mapping" in obstacle("mapped", **{"delta.columnMapping.mode": "name"})
    assert "reader feature typeWidening" in obstacle("widened", _require("typeWidening"))
    elsewhere = delta.first_add(tmp_path / "vectors") | {"path": "s3://other/a.parquet"}
    assert "shallow clone" in obstacle("clone", {"add": elsewhere})
    with pytest.raises(delta_log.NotInPlaceError, match=r"cannot read its log.*futureFeature"):
        obstacle("newer", _require("futureFeature"))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(delta_log.NotInPlaceError, match=r"dbx-lib\[delta\]"):
        delta_log.read_newest(str(tmp_path / "vectors"))


def test_a_path_means_to_us_what_it_means_to_spark(monkeypatch):
    names = ("ml.vision.photos", "delta.`a/b`", "DELTA.`/mnt/a``b/`", "s3://bucket/a")
    assert list(map(delta_place.path_in, names)) == [None, None, "/mnt/a`b", "s3://bucket/a"]
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    assert delta_place.path_in("delta.`/mnt/a`") == "dbfs:/mnt/a"
    folders = ("/dbfs/a", "/Volumes/a", "/tmp/a", "s3://a")
    expected = ["dbfs:/a", "dbfs:/Volumes/a", "file:/tmp/a", "s3://a"]
    assert list(map(delta_place.for_spark, folders)) == expected


def test_a_table_on_s3_is_read_in_place(s3, s3_client, tmp_path):
    table = rows(range(4), label=lambda number: ("a cat", "é%")[number % 2])
    delta.write(tmp_path, table, partition_by=["label"])
    DeltaTable(tmp_path).create_checkpoint()
    DeltaTable(tmp_path).delete("id = 2")
    assert read(by_path(s3.copy_of(tmp_path))) == {0: "a cat", 1: "é%", 3: "é%"}
