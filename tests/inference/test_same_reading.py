"""Training, `predict` and both exports read one file in one way, or refuse it by name."""

import csv
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import dbx_lib
from dbx_lib.inference.exports.graph_decoding import decode
from dbx_lib.portable.scaling import Scaling
from tests import runs
from tests.data.test_decoding import STORED, oriented
from tests.deep_pictures import by_opencv, dicom, tiff
from tests.pictures import encode, raw_png, smooth_photo
from tests.splits import pixels_of

PHOTO = smooth_photo((24, 40), 0)
IMAGE, DEEP = Image.fromarray(PHOTO), PHOTO.astype(np.uint16) * 16 + 7
CLEAR = Image.fromarray(np.dstack([PHOTO, PHOTO[..., 0]]))
FILES = {
    **{f"{mode} PNG": encode(CLEAR.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    **{f"{mode} JPEG": encode(IMAGE.convert(mode), "JPEG") for mode in ("L", "RGB", "CMYK")},
    **{f"{mode} BMP": encode(IMAGE.convert(mode), "BMP") for mode in ("L", "P", "RGB", "RGBA")},
    **{f"turned {n} {kind}": oriented(PHOTO, n, kind) for n in STORED for kind in ("JPEG", "PNG")},
    "progressive": encode(IMAGE, "JPEG", progressive=True),
    "GIF": encode(IMAGE, "GIF"),
    "2 bits": raw_png(PHOTO[..., 0] // 64, 2),
    "16-bit grey": encode(DEEP[..., 0] * 16),
    "16-bit colour": by_opencv(DEEP * 16),
    "8 bits in 16": by_opencv(PHOTO.astype(np.uint16)),
}
TWELVE_BITS = {
    "pixel_range": [(0, 4095)],
    "range_types": ["uint16"],
    "clips": True,
    "dtype": "float32",
}


def in_graph(content, **scaling):
    signature = [tf.TensorSpec([], tf.string)]
    return tf.function(lambda c: decode(c, Scaling(**scaling)), signature, autograph=False)(
        content
    )[0]


@pytest.mark.short
def test_a_saved_model_reads_every_mode_as_training_does():
    signature = [tf.TensorSpec([], tf.string)]
    graph = tf.function(lambda content: decode(content, Scaling()), signature, autograph=False)
    for name, content in FILES.items():
        tolerance = 2 if "CMYK" in name else 0
        np.testing.assert_allclose(
            graph(content)[0], pixels_of(content), 0, tolerance, err_msg=name
        )
    for content, words in (
        (tiff(PHOTO), "TIFF"),
        (dicom(DEEP[..., 0]), "DICOM"),
        (by_opencv(DEEP), "pixel_range"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            graph(content)


@pytest.mark.parametrize(
    ("content", "scaling"),
    [
        (by_opencv(DEEP), TWELVE_BITS),
        (encode(PHOTO), TWELVE_BITS),
        (encode(DEEP[..., 0].copy()), TWELVE_BITS | {"bands": [1], "stored_bands": 1}),
        (encode(CLEAR), {"bands": [4, 1], "stored_bands": 4, "dtype": "float32"}),
        (encode(CLEAR.convert("LA")), {"bands": [1, 2], "stored_bands": 2, "dtype": "float32"}),
        (
            encode(PHOTO),
            TWELVE_BITS | {"pixel_range": [(9, 99), (0, 200), (5, 50)], "range_types": ["uint8"]},
        ),
        (by_opencv(DEEP), {"is_flattening": True}),
    ],
    ids=[
        "deep",
        "8 bits among deep",
        "grey",
        "fourth band",
        "two bands",
        "8-bit range",
        "older run",
    ],
)
def test_a_saved_model_applies_the_runs_bands_and_range(content, scaling):
    np.testing.assert_allclose(
        in_graph(content, **scaling), pixels_of(content, **scaling), atol=1e-3
    )


def test_numbers_come_back_as_they_were_written(tmp_path, in_process):
    images = np.stack([smooth_photo((16, 16), n % 3) for n in range(24)])
    source = {
        "type": "arrays",
        "images": images,
        "labels": [7, 30, 40] * 8,
        "label_map": {7: 1, 30: 0, 40: 0},
    }
    keys = {"task": "classification", "train_data": source, "validation_data": None, "augment": []}
    run = dbx_lib.train(runs.tiny_experiment(tmp_path, "classifier", **keys, epochs=1), "run")
    (row,) = csv.DictReader(
        Path(dbx_lib.predict(run, images[0], "out").table).read_text().splitlines()
    )
    assert {row["class_name"], row["class_name_2"]} == {"7", "30+40"}
    assert row["class_name"] == ["30+40", "7"][int(row["class_index"])]


@pytest.mark.slow
def test_floats_and_integers_score_as_the_8_bit_picture_does(
    trained, exported, tmp_path, in_process
):
    _, run = trained("classifier")
    files = [
        encode(PHOTO),
        *(tiff(v, photometric="rgb") for v in (PHOTO / np.float32(255), np.int32(PHOTO))),
    ]
    for number, content in enumerate([*files, by_opencv(DEEP)]):
        (tmp_path / f"{number}.tif").write_bytes(content)
    *rows, dark = csv.DictReader(
        Path(dbx_lib.predict(run, tmp_path, "out").table).read_text().splitlines()
    )
    model = mlflow.pyfunc.load_model(exported("classifier").mlflow_model)
    served = model.predict(pd.DataFrame({"image": [*files, by_opencv(DEEP)]}))
    np.testing.assert_allclose(
        [*(float(r["probability"]) for r in rows), *served.probability[:3]],
        float(rows[0]["probability"]),
        atol=1e-5,
    )
    assert "pixel_range: [0, 4095]" in dark["error"] and "pixel_range" in served.error[3]
    told = dbx_lib.predict(run, tmp_path / "3.tif", "told", pixel_range=(7, 4087)).table
    alone = dbx_lib.predict(run, tmp_path / "0.tif", "alone").table  # rounding follows batch size
    assert pd.read_csv(told).probability[0] == pd.read_csv(alone).probability[0]
