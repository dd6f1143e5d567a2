"""Labels and layouts that once trained on the wrong thing without a word."""

import json

import numpy as np
import pyarrow as pa
import pytest

import dbx_lib
from dbx_lib.data.formats.names import find_split
from dbx_lib.errors import InputError
from dbx_lib.tasks import Classification
from tests import formats, runs
from tests.pictures import encode, numbered_scene, write
from tests.splits import examples, guessed, labels, numbers, open_split

DISC = np.hypot(*np.mgrid[-16:16, -16:16]) < 11


def write_pairs(root, image, mask, count=3):
    for number in range(count):
        write(root / image.format(number), numbered_scene(number)[0])
        write(root / mask.format(number), numbered_scene(number)[1])


@pytest.mark.parametrize(
    ("pixels", "keys"),
    [
        (DISC * 255, {"label_map": {0: 0, 255: 1}}),
        (DISC[..., None] * [255, 255, 255], {"label_map": {0: 0, 255: 1}}),
        (DISC[..., None] * [200, 0, 40], {"colors": [[0, 0, 0], [200, 0, 40]]}),
    ],
)
def test_masks_saved_as_jpeg_are_refused_until_they_are_snapped(pixels, keys, tmp_path, experiment):
    write(tmp_path / "images/a.png", np.zeros((32, 32, 3), np.uint8))
    write(tmp_path / "masks/a.jpg", encode(pixels.astype(np.uint8), "JPEG", subsampling=0))
    source = {
        "type": "mask_folder",
        "images": tmp_path / "images",
        "masks": tmp_path / "masks",
    } | keys
    with pytest.raises(InputError, match=r"JPEG.*snap: true"):
        open_split(source)
    if "label_map" in keys and pixels.ndim == 2:
        assert open_split(source | {"label_map": {n: int(n > 127) for n in range(256)}})
    snapped = source | {"snap": True}
    packed = dbx_lib.pack(experiment | {"train_data": snapped}, "packed")["train_data"]
    for keys in (snapped, packed):
        np.testing.assert_array_equal(examples(open_split(keys, masks=True))[0].labels(), DISC)


@pytest.mark.parametrize(
    ("lines", "missing"),
    [
        ("scan 2.png", "scan 2.png"),
        ("scan 2", "scan 2"),
        ("other\nscan 2", "scan 2"),
        ("scan\nscan 2\nother", "scan 2"),
        ("other 1\nscan 2 1", "scan 2 1"),
        ("other 1\nscan 2", None),
        ("other 1 1 1\nscan 2 1 1", None),
        ("file,label\nother,1\nscan,2", None),
        ("other masks/other.png\nscan masks/scan.png", None),
        ("/images/other.png /masks/other.png\nscan,scan mask.png", None),
    ],
)
def test_a_missing_file_in_a_list_is_not_taken_for_a_shorter_name(lines, missing, tmp_path):
    for name in ("scan", "other"):
        write_pairs(tmp_path, f"images/{name}.png", f"masks/{name}.png", 1)
    source = {"type": "mask_folder", "images": tmp_path / "images", "masks": tmp_path / "masks"}
    source["list"] = write(tmp_path / "list.txt", lines.encode())
    if not missing:
        assert len(open_split(source)) == 2
        write(tmp_path / "masks/scan 2.png", numbered_scene(0)[1])
    if missing or lines.endswith("scan 2"):
        with pytest.raises(InputError, match=f"'{missing or 'scan 2'}', names no picture"):
            open_split(source)


@pytest.mark.parametrize(
    ("image", "mask", "keys"),
    [
        ("img/a{}.png", "masks/a{}_mask.png", {"mask_suffix": "_mask"}),
        (
            "img/ulm/ulm_0{}_leftImg8bit.png",
            "masks/ulm/ulm_0{}_gtFine_labelIds.png",
            {"image_suffix": "_leftImg8bit", "mask_suffix": "_gtFine_labelIds"},
        ),
    ],
)
def test_suffixes_are_suggested_found_by_init_and_pair_the_files(image, mask, keys, tmp_path):
    write_pairs(tmp_path, image, mask)
    if "image_suffix" in keys:
        write_pairs(tmp_path, image, mask.replace("labelIds", "color"))
    source = {"type": "mask_folder", "images": f"{tmp_path}/img", "masks": f"{tmp_path}/masks"}
    with pytest.raises(InputError, match=f"mask_suffix: {keys['mask_suffix']}"):
        open_split(source)
    assert guessed(tmp_path) == {"train": source | keys}
    assert numbers(open_split(source | keys)) == [0, 1, 2]


@pytest.mark.parametrize(
    "keys", [{"mask_suffix": "_mask.png"}, {"image_suffix": "_sat", "mask_suffix": "_mask"}]
)
def test_pictures_and_masks_may_share_a_folder(keys, tmp_path):
    write_pairs(tmp_path, "{}" + keys.get("image_suffix", "") + ".png", "{}_mask.png")
    split = open_split({"type": "mask_folder", "images": tmp_path, "masks": tmp_path} | keys)
    assert numbers(split) == [0, 1, 2] and split.source.notes == ()


def test_init_takes_no_splits_or_masks_for_classes(tmp_path):
    for split in ("train", "val"):
        write_pairs(tmp_path / "a", split + "/{}.png", split + "annot/{}.png")
    found = guessed(tmp_path / "a")
    assert [source["masks"].rsplit("/")[-1] for source in found.values()] == [
        "trainannot",
        "valannot",
    ]
    write_pairs(tmp_path / "b", "val/{}.png", "test/{}.png")
    with pytest.raises(InputError, match="test, val, which are not classes"):
        dbx_lib.init(tmp_path / "b")
    write_pairs(tmp_path / "c", "train_images/{}.png", "train_masks/{}.png")
    assert guessed(tmp_path / "c")["train"]["masks"].endswith("train_masks")
    for patient in ("ann", "bob"):
        write_pairs(tmp_path / "d" / patient, "{}.png", "{}_mask.png")
        formats.labelme(tmp_path / "e" / patient, [range(2)], masks=True)
    kinds = [guessed(tmp_path / name)["train"]["type"] for name in "de"]
    assert kinds == ["mask_folder", "labelme"]


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("beans-train.parquet", "train"),
        ("split=testing/a", "test"),
        ("data/valid0", "validation"),
        ("label=train/latest-interval.parquet", None),
    ],
)
def test_a_files_split_is_a_word_of_its_path(path, split):
    assert (find_split(path) or [None])[0] == split


@pytest.fixture
def hub(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["tabby", "beagle", "owl"]}}
    picture = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    schema = pa.schema(
        {"image": picture, "label": pa.int64()},
        {"huggingface": json.dumps({"info": {"features": features}})},
    )
    numbers = iter(range(8))
    for split, values in {"train": [0, 1, 0, 1], "validation": [1, 0], "test": [-1, -1]}.items():
        images = [{"bytes": formats.encoded(next(numbers), False)[0], "path": None} for _ in values]
        path = tmp_path / f"hub/data/{split}-00000-of-00001.parquet"
        formats.write_rows(path, {"image": images, "label": values}, schema)
    write(tmp_path / "hub/README.md", b"")
    return tmp_path / "hub"


def test_the_hubs_splits_stay_apart_and_keep_their_names(hub):
    with pytest.raises(InputError, match=r"splits test and train and validation.*data/train\*"):
        open_split({"type": "parquet", "path": hub})
    report = dbx_lib.check(dbx_lib.init(hub, "first.yaml"), output="check")
    assert report.splits["train_data"].classes == {"tabby": 2, "beagle": 2, "owl": 0}
    assert report.ok and report.splits["validation_data"].examples == 2
    (warning,) = (line for line in report.warnings if line.startswith("test_data"))
    assert "unlabelled" in warning and "offset" not in warning
    renamed = Classification(class_names=["cat", "dog"])
    assert labels(open_split({"type": "parquet", "path": hub / "data/train*"}, task=renamed)) == [
        0,
        1,
        0,
        1,
    ]


def test_a_run_that_knew_neither_names_nor_splits_goes_on_as_it_began(
    hub, tmp_path, in_process, monkeypatch
):
    experiment = runs.tiny_experiment(tmp_path, "classifier", task="classification", eager=True)
    for key in ("train", "validation"):
        experiment[f"{key}_data"] = {"type": "parquet", "path": f"{hub}/data/{key}*"}
    (hub / "data/test-00000-of-00001.parquet").unlink()
    experiment["train_data"]["path"] = str(hub)
    with monkeypatch.context() as patch:
        patch.setattr("dbx_lib.data.sources.shard_index.find_split", lambda _: None)
        patch.setattr("dbx_lib.data.sources.row_groups._noted_names", lambda *_: None)
        dbx_lib.train(experiment, "run", max_steps=1)
    result = dbx_lib.train(experiment, "run")
    assert dbx_lib.load_model(result).output_shape == (None, 2)
    assert dbx_lib.evaluate(result, checkpoint="last").metrics == pytest.approx(result.metrics)
