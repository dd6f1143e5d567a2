"""A cell that holds a structure is parsed or refused, and never becomes a class's name."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

import dbx_lib
from dbx_lib.errors import InputError
from dbx_lib.targets.cells import is_structure, items_of
from dbx_lib.tasks import Classification, Multilabel
from tests import formats
from tests.pictures import encode, numbered_scene, write
from tests.splits import examples, labels, numbers, open_split

LONG = [f"a rather long name number {n}" for n in range(4)]


@pytest.mark.parametrize(
    ("text", "items"),
    [
        *((text, ["1", "2"]) for text in ("[1 2]", "[ 1  2]", "[1. 2.]", "(1, 2)", "{1, 2}")),
        *((text, ["1", "2"]) for text in ("tensor([1, 2])", "[np.int64(1), np.int64(2)]")),
        (str(np.array(LONG)), LONG),
        (repr(np.array(LONG)), LONG),
        ("[\"it's\", 'a, b']", ["it's", "a, b"]),
        (json.dumps(["café", 'a "b"']), ["café", 'a "b"']),
        ("[golden retriever, cat]", ["golden retriever", "cat"]),
        *((text, ["cat", "dog"]) for text in ("(cat, dog)", 'c("cat", "dog")')),
        ("[ True False]", ["1", "0"]),
        *((text, None) for text in ("[0.9, 0.1]", "[nan]")),
        ("('cat',)", ["cat"]),
        ("[]", []),
        *((text, None) for text in ("[cat dog]", "[[1, 2], [3]]", "{'a': 1}", "[1 2 ... 8 9]")),
        ('[{"choices": ["cat"]}]', None),
    ],
)
def test_a_printed_list_gives_its_items_or_is_refused(text, items):
    assert is_structure(text)
    if items is None:
        with pytest.raises(ValueError, match="no plain list"):
            items_of(text)
    else:
        assert items_of(text) == items


@pytest.mark.parametrize("name", ["(none)", "(a) mild (early)", "grade [2]", "[old] cat [2]"])
def test_brackets_in_a_name_make_no_list(name):
    assert not is_structure(name)


def sheet(root, cells):
    rows = "".join(f'{n}.png,"{cell}"\n' for n, cell in enumerate(cells))
    for number in range(len(cells)):
        write(root / f"{number}.png", numbered_scene(number)[0])
    return {"type": "csv", "path": write(root / "labels.csv", f"image,label\n{rows}".encode())}


def table(root, cells, schema=None, rows=99):
    for start in range(0, len(cells), rows):
        own = cells[start : start + rows]
        images = [encode(numbered_scene(start + n)[0]) for n in range(len(own))]
        formats.write_rows(root / f"{start}.parquet", {"image": images, "label": own}, schema)
    return {"type": "parquet", "path": str(root)}


SETS = [[1, 0], [0, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    "store",
    [
        lambda root: sheet(root, ["[1]", "[2]", "[1 2]", "[2 1]"]),
        lambda root: sheet(root, ["[0]", "[1]", "[0, 1]", "[0, 1]"]),
        lambda root: sheet(root, ["['a']", "['b']", "['a'\n 'b']", "['a' 'b']"]),
        lambda root: sheet(root, ["[1 0]", "[0 1]", "[1. 1.]", "[1, 1]"]),
        lambda root: table(root, [[0], [1], [0, 1], [0, 1]]),
        lambda root: table(root, [[0], [1], [0, 1], [0, 1]], rows=2),
        lambda root: table(root, ["['a']", "['b']", "['a' 'b']", "['b', 'a']"]),
    ],
)
def test_a_lists_items_are_the_classes(store, tmp_path):
    source = store(tmp_path / "data")
    assert np.array_equal(labels(open_split(source, 0, task=Multilabel())), SETS)
    with pytest.raises(InputError, match="multilabel"):
        open_split(source, task=Classification())
    written = yaml.safe_load(Path(dbx_lib.init(tmp_path / "data")).read_text())
    packed = dbx_lib.pack(written | {"validation_fraction": None}, "packed")["train_data"]
    assert written["task"] == "multilabel"
    assert sorted(np.int8(labels(open_split(packed, task=Multilabel()))).tolist()) == sorted(SETS)


def test_the_hubs_note_says_that_lists_hold_class_numbers(tmp_path):
    feature = {"feature": {"names": ["cat", "dog", "owl"]}, "_type": "Sequence"}
    noted = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    schema = pa.schema({"image": pa.binary(), "label": pa.list_(pa.int64())}, noted)
    split = open_split(table(tmp_path, [[0, 1], [1, 0]], schema), task=Multilabel())
    assert split.class_names() == ["cat", "dog", "owl"]
    assert np.array_equal(labels(split), [[1, 1, 0]] * 2)


@pytest.mark.parametrize("store", [sheet, table])
def test_one_class_may_be_a_list_of_one_or_one_hot_but_no_other_structure(store, tmp_path):
    split = open_split(store(tmp_path / "a", ["['dog']", "['cat']"]))
    assert (split.class_names(), labels(split)) == (["cat", "dog"], [1, 0])
    assert labels(open_split(store(tmp_path / "b", ["[0. 1.]", "[1. 0.]"]))) == [1, 0]
    for task in (Classification(), Multilabel()):
        with pytest.raises(InputError, match="no plain list"):
            open_split(store(tmp_path / "c", ["{'a': 1}", "{'a': 2}"]), task=task)


@pytest.mark.parametrize("count", [2, 3])
def test_sparks_vectors_leave_the_last_class_out(count, tmp_path):
    def vector(label):
        places = [label] * (label < count - 1)
        return {"type": 0, "size": count - 1, "indices": places, "values": [1.0] * len(places)}

    expected = [n % count for n in range(6)]
    source = table(tmp_path / "data", list(map(vector, expected)))
    assert labels(open_split(source, count)) == expected
    assert dbx_lib.check(dbx_lib.init(tmp_path / "data")).ok


@pytest.mark.cluster
def test_a_dataframe_may_have_the_vectors_of_sparks_encoder(spark):
    from pyspark.ml.feature import OneHotEncoder

    rows = [(bytearray(encode(numbered_scene(n)[0])), float(n % 3)) for n in range(6)]
    frame = spark.createDataFrame(rows, "image binary, number double")
    frame = OneHotEncoder(inputCol="number", outputCol="label").fit(frame).transform(frame)
    split = open_split(frame, 3)
    assert labels(split) == [number % 3 for number in numbers(split)]


@pytest.mark.parametrize("has_masks", [False, True])
def test_records_may_hold_serialised_tensors(has_masks, tmp_path):
    import tensorflow as tf

    def row(number):
        pixels, mask = numbered_scene(number)
        own = {"image": pixels, "label": np.int32(mask) if has_masks else np.int64(number % 2)}
        return {key: tf.io.serialize_tensor(value).numpy() for key, value in own.items()}

    formats.write_records(path := tmp_path / "data/a.tfrecord", list(map(row, range(4))))
    found = examples(open_split({"type": "tfrecord", "path": path}, masks=has_masks))[3]
    np.testing.assert_array_equal(found.pixels(), numbered_scene(3)[0])
    np.testing.assert_array_equal(found.labels(), numbered_scene(3)[1] if has_masks else 1)
    assert dbx_lib.check(dbx_lib.init(path.parent)).ok


@pytest.mark.parametrize("third", ["0.333", "0.3333333333333333"])
def test_label_map_may_have_fractions_for_keys(third, tmp_path):
    source = sheet(tmp_path, ["0.0", third, "0.667", "1.000"])
    mapped = source | {"label_map": {0: 0, 0.333: 1, 0.667: 1, 1.0: 1}}
    assert labels(open_split(mapped)) == [0, 1, 1, 1]
