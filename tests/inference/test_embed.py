import json
from pathlib import Path

import keras
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import dbx_lib
from dbx_lib import cli
from dbx_lib.data.prepare.unlabelled import open_pictures
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.sharded import would_find
from dbx_lib.portable.scaling import Scaling
from tests import formats, runs
from tests.audit_data import random_weights, tinted
from tests.pictures import write

PICTURES = np.stack([tinted(number, number % 3) for number in range(5)])


@pytest.fixture
def photos(tmp_path):
    for number, pixels in enumerate(PICTURES):
        write(tmp_path / f"photos/猫/{number}.png", pixels)
    write(tmp_path / "photos/猫/2b.png", b"no picture")
    return tmp_path / "photos"


@pytest.fixture(scope="module")
def backbone():
    model = dbx_lib.models.resnet((32, 32, 3), 2, backbone="resnet18", weights=random_weights())
    return keras.Model(model.input, model.get_layer("pool").output)


def vectors_of(result):
    return np.array([*filter(None, pq.read_table(result.table)["embedding"].to_pylist())])


def assert_alike(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.cluster
def test_ranks_embed_files_in_order_with_a_backbone(photos, backbone):
    keys = ["--weights", random_weights(), "--image-size", 32, "--batch-size", 2, "--workers", 2]
    result = runs.command_here("embed", "resnet18", photos, "--output", "out", *keys)
    assert (result["embedded"], result["unreadable"], result["dimensions"]) == (5, 1, 512)
    rows = pq.read_table("out").to_pylist()
    assert [row["file"] for row in rows] == [f"猫/{n}.png" for n in (0, 1, 2, "2b", 3, 4)]
    broken = rows.pop(3)
    assert broken["embedding"] is None and "2b.png" in broken["error"]
    assert_alike([row["embedding"] for row in rows], backbone(PICTURES.astype("float32")))


def test_a_dataframe_gains_the_same_vectors(spark, photos, backbone):
    rows = [(file.name, file.read_bytes()) for file in sorted(photos.glob("*/*"))]
    frame = spark.createDataFrame(rows, "name string, content binary").coalesce(1)
    keys = {"weights": random_weights(), "image_size": 32, "image_column": "content"}
    found = dbx_lib.embed("resnet18", frame, batch_size=4, prefix="new_", **keys)
    assert found.dtypes[2:] == [("new_embedding", "array<float>"), ("new_error", "string")]
    rows = found.collect()
    assert (broken := rows.pop(3)).new_embedding is None and broken.new_error
    assert_alike([row.new_embedding for row in rows], backbone(PICTURES.astype("float32")))


def test_a_small_picture_is_enlarged_bicubically(in_process, backbone):
    small = np.random.RandomState(0).randint(60, 200, (8, 8, 3), np.uint8)
    found = dbx_lib.embed("resnet18", small, "out", weights=random_weights(), image_size=32)
    larger = [
        Image.fromarray(small).resize((32, 32), how) for how in (Image.BICUBIC, Image.BILINEAR)
    ]
    cubic, linear = np.linalg.norm(
        backbone(np.stack(larger).astype("f4")) - vectors_of(found), axis=1
    )
    assert cubic < linear / 2


def test_a_run_gives_its_trained_backbones_features(trained, in_process):
    _, result = trained("segmenter")
    pictures, model = PICTURES[:, :, :24], dbx_lib.load_model(result.run_dir)
    found = dbx_lib.embed(result, pictures, "out")
    last = [layer for layer in model.layers if layer.name.startswith("stage4")][-1]
    maps = keras.Model(model.input, last.output)(pictures.astype("float32"))
    assert_alike(vectors_of(found), np.mean(maps, axis=(1, 2)))


def test_a_run_on_windows_averages_them_at_the_pictures_own_scale(trained, in_process):
    _, result = trained("window segmenter")
    model, windows = dbx_lib.load_model(result.run_dir), PICTURES[:3, :, :24]
    found = dbx_lib.embed(result, np.concatenate(windows, axis=1), "out", batch_size=2)
    maps = keras.Model(model.input, model.layers[-1].input)(windows.astype("float32"))
    assert_alike(vectors_of(found), np.mean(maps, axis=(0, 1, 2))[None])


def test_a_run_folder_goes_before_a_backbone_of_its_name(trained, in_process, photos, capsys):
    Path("resnet18").symlink_to(trained("classifier")[1].run_dir)
    cli.main(["embed", "resnet18", str(photos), "--output", "out", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["model"][:5], found["dimensions"]) == ("step-", 4)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("dinov2_smal", {}, "neither a run nor a backbone. Did you mean 'dinov2_small'"),
        ("resnet18", {"output": None}, "Give an output folder"),
        ("resnet18", {"output": "taken"}, "has embeddings.parquet already"),
        ("resnet18", {"image_size": 0}, "image_size must be"),
        ("resnet18", {"overrides": ["seed=1"]}, "is a backbone, so drop"),
        ("runs/pets", {"image_size": 64}, "A run has its own"),
    ],
)
def test_refusals(model, keys, message):
    write(Path("taken/embeddings.parquet"), b"mine")
    with pytest.raises(dbx_lib.InputError, match=message):
        dbx_lib.embed(model, PICTURES, **{"output": "out"} | keys)
    assert Path("taken/embeddings.parquet").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("path", "output"), [("data", "data/features"), ("data/*.parquet", "data")]
)
def test_the_table_does_not_join_the_parquet_files_that_were_read(tmp_path, path, output):
    formats.parquet(Path("data"), [range(3)], False)
    with pytest.raises(dbx_lib.InputError, match="would become part of the data"):
        dbx_lib.embed(
            "resnet18", {"type": "parquet", "path": path}, output, weights=random_weights()
        )
    assert not would_find(f"{tmp_path}/data/part-*", f"{tmp_path}/data/embeddings.parquet")
    assert not would_find(f"{tmp_path}/data", f"{tmp_path}/data-features/embeddings.parquet")


def test_a_backbone_says_that_other_bands_need_a_run(in_process):
    tifffile.imwrite("a.tif", np.ones((8, 8, 5), np.uint8), planarconfig="contig", photometric=1)
    with pytest.raises(dbx_lib.InputError, match=r"has 5 bands.* embed with a run"):
        dbx_lib.embed("resnet18", "a.tif", "out", weights=random_weights(), image_size=32)


def test_a_sheet_is_not_taken_for_a_picture_and_the_advice_opens_it():
    sheet = formats.sheet(Path("data"), [range(3)], False)["path"]
    with pytest.raises(dbx_lib.InputError, match="is a sheet") as refusal:
        open_pictures(sheet, Workspace("work"), Scaling())
    assert len(open_pictures(str(refusal.value).split("'")[-2], Workspace("work"), Scaling())) == 3
