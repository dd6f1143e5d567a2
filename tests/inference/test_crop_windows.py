"""A model that learned on crops sees the same overlapping windows wherever it is used."""

import base64
import io
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import dbx_lib
from tests import runs
from tests.pictures import write_mask_folder


@pytest.mark.slow
def test_validation_prediction_and_exports_agree(tmp_path, in_process):
    crop = {"name": "random_crop", "foreground": 0.5, "evaluation_overlap": 0.5}
    experiment = runs.tiny_experiment(tmp_path, augment=[crop], epochs=1, image_size=8)
    scored = write_mask_folder(tmp_path / "large", 1, size=(29, 43), unseen=True)
    run = dbx_lib.train(experiment | {"validation_data": scored}, "run")
    assert dbx_lib.evaluate(run).metrics == pytest.approx(run.metrics, abs=1e-6)
    beside = {"validation_data": scored, "augment": [crop | {"evaluation_overlap": 0}]}
    assert dbx_lib.train(experiment | beside, "beside").metrics != run.metrics
    assert runs.largest_difference("run", "beside") == 0

    dbx_lib.predict(run, scored["images"], "out")
    mask, truth = (
        np.asarray(Image.open(f"{at}/masks/000.png")) for at in ("out", tmp_path / "large")
    )
    assert (mask == truth).mean() == pytest.approx(run.metrics["val_accuracy"])
    export, file = dbx_lib.export(run, "export"), Path(scored["images"], "000.png").read_bytes()
    served = mlflow.pyfunc.load_model(export.mlflow_model).predict(pd.DataFrame({"image": [file]}))
    png = base64.b64decode(served.predicted_mask[0])
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), mask)
    signature = tf.saved_model.load(export.saved_model).signatures["serving_bytes"]
    png = signature(image_bytes=tf.constant([file]))["mask_bytes"].numpy()[0]
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), mask)
