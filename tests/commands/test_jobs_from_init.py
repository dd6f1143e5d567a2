"""Three kinds of data go from `init` to an export with no conversion, and serve alike."""

import base64
import csv
import io
import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tifffile
import yaml
from PIL import Image

import dbx_lib
from tests import runs
from tests.deep_pictures import by_gdal, dicom, land, write_scenes
from tests.pictures import encode, numbered_scene, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


def run_job(data, *changes, builder):
    """Returns what `init` wrote, the run, and its exports."""
    written = yaml.safe_load(Path(path := dbx_lib.init(data)).read_text())
    assert (report := dbx_lib.check(path)).ok, report.errors
    small = {
        "model": {"builder": f"{runs.BUILDERS}:{builder}"},
        "epochs": 2,
        "reports": {"pictures": True},
    }
    small["mlflow"] = {"tracking_uri": runs.empty_store(Path.cwd())}
    run = dbx_lib.train(
        written | small, "run", overrides=["optimizer.learning_rate=0.05", *changes]
    )
    best = dbx_lib.evaluate(run, checkpoint="last", output="report").metrics
    assert best["val_loss"] == pytest.approx(run.metrics["val_loss"], abs=1e-5)
    return written, run, dbx_lib.export(run, "export")


def served(export, *files):
    return mlflow.pyfunc.load_model(export.mlflow_model).predict(pd.DataFrame({"image": files}))


def rows_of(predictions):
    return list(csv.DictReader(Path(predictions.table).read_text().splitlines()))


@pytest.mark.short
def test_12_bit_scans_with_several_findings_and_patients(tmp_path):
    lines, scans = ["Image Index;Finding Labels;Patient ID"], []
    for n in range(24):
        scans.append(land(n, (48, 64), bands=1)[0][..., 0])
        write(tmp_path / f"xrays/images/{n:02}.dcm", dicom(4095 - scans[n], "MONOCHROME1"))
        lines.append(f"{n:02};{['Mass', 'Mass|Effusion', 'Nodule'][n % 3]};{n // 2}")
    (tmp_path / "xrays/findings.csv").write_text("\n".join(lines), "utf-8-sig")
    written, run, export = run_job(tmp_path / "xrays", builder="classifier")
    assert (written["task"], written["bands"]) == ("multilabel", "all")
    assert written["train_data"]["pixel_range"] == [0, 4095]
    assert written["validation_groups"] == {"column": "Patient ID"}

    row, *_ = rows_of(dbx_lib.predict(run, tmp_path / "xrays/images", "out"))
    expected = [float(row[f"probability_{name}"]) for name in ("Effusion", "Mass", "Nodule")]
    found = served(export, (tmp_path / "xrays/images/00.dcm").read_bytes(), encode(scans[0].copy()))
    np.testing.assert_allclose([*found.probabilities], [expected] * 2, atol=1e-5)
    signature = tf.saved_model.load(export.saved_model).signatures["serving_bytes"]
    found = signature(image_bytes=tf.constant([encode(scans[0].copy())]))["probabilities"]
    np.testing.assert_allclose(found[0], expected, atol=1e-5)
    assert dbx_lib.load_model(run).input_shape[-1] == 1


def test_multi_band_scenes_to_a_geotiff(tmp_path):
    write_scenes(tmp_path / "scenes", [(1030, 1100)] * 3, by_gdal, tiled=True)
    written, run, export = run_job(tmp_path / "scenes", "image_size=64", builder="smooth")
    assert (written["tiles"], written["image_size"], written["bands"]) == (True, 256, "all")
    assert run.metrics["val_miou"] > 0.9 and run.metrics["val_examples"] == 17 * 18

    values, truth = land(7, (150, 200))
    write(tmp_path / "new.tif", content := by_gdal(values))
    (row,) = rows_of(dbx_lib.predict(run, tmp_path / "new.tif", "out"))
    assert ((mask := tifffile.imread(f"out/{row['mask']}")) == truth).mean() > 0.9
    png = base64.b64decode(served(export, content).predicted_mask[0])
    assert (np.asarray(Image.open(io.BytesIO(png))) != mask).mean() < 2e-4
    about = json.loads(Path("export/export-1.json").read_text())
    assert about["format_version"] == 5 and len(about["scaling"]["pixel_range"]) == 5


def test_a_coco_export(tmp_path):
    images, annotations = [], []
    for n in range(12):
        pixels, mask = numbered_scene(n, (48, 64))
        write(tmp_path / f"coco/images/{n}.png", pixels)
        (top, left), (bottom, right) = (
            np.argwhere(mask)[0].tolist(),
            (np.argwhere(mask)[-1] + 1).tolist(),
        )
        outline = [left, top, right, top, right, bottom, left, bottom]
        images.append({"id": 10 * n, "file_name": f"{n}.png", "height": 48, "width": 64})
        annotations.append({"image_id": 10 * n, "category_id": 17, "segmentation": [outline]})
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 17, "name": "crate"}],
    }
    write(tmp_path / "coco/annotations/instances_default.json", json.dumps(document).encode())
    *_, export = run_job(tmp_path / "coco", "epochs=12", builder="smooth")
    assert json.loads(Path("export/export-1.json").read_text())["class_names"] == [
        "background",
        "crate",
    ]
    png = base64.b64decode(served(export, encode(pixels)).predicted_mask[0])
    assert (np.asarray(Image.open(io.BytesIO(png))) == mask).mean() > 0.9
