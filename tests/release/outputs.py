"""Describes the files that `predict`, `evaluate` and `export` write, which other programs read."""

import csv
import dataclasses
import json
from pathlib import Path

import yaml

import dbx_lib
from tests import runs
from tests.pictures import write_photos

KINDS = ("classifier", "segmenter")


def _keys(value):
    return {key: _keys(item) for key, item in value.items()} if isinstance(value, dict) else {}


def _files(folder, pattern="**/*"):
    """By name, with a table's titles and a JSON file's keys."""

    def describe(path):
        if path.suffix == ".csv":
            return {"columns": next(csv.reader(path.read_text("utf-8-sig").splitlines()))}
        return _keys(json.loads(path.read_text())) if path.suffix == ".json" else {}

    return {str(path.relative_to(folder)): describe(path) for path in sorted(folder.glob(pattern))}


def _signatures(folder):
    import tensorflow as tf

    def tensors(specs):
        return {name: [spec.dtype.name, spec.shape.as_list()] for name, spec in specs.items()}

    return {
        name: {
            "inputs": tensors(inputs := function.structured_input_signature[1]),
            "required": sorted(inputs),
            "outputs": tensors(function.structured_outputs),
        }
        for name, function in tf.saved_model.load(folder).signatures.items()
    }


def _mlflow_model(folder):
    model = yaml.safe_load(Path(folder, "MLmodel").read_text())
    inputs, outputs = (json.loads(model["signature"][side]) for side in ("inputs", "outputs"))
    return {
        "loader_module": model["flavors"]["python_function"]["loader_module"],
        "inputs": {column["name"]: column for column in inputs},
        "required": [column["name"] for column in inputs if column["required"]],
        "outputs": {column["name"]: column for column in outputs},
        "columns": [column["name"] for column in outputs],
        "metadata": _keys(model["metadata"]),
    }


def describe(kind, root, tracking_uri):
    masks = kind == "segmenter"
    photos = write_photos(root / "photos", 2, masks=masks)
    experiment = {
        "task": {"type": "segmentation" if masks else "classification", "num_classes": 2},
        "model": {"builder": f"{runs.BUILDERS}:{kind}"},
        "image_size": [12, 16],
        "train_data": photos,
        "validation_data": photos,
        "optimizer": {"name": "sgd"},
        "global_batch_size": 2,
        "epochs": 1,
        "eager": True,
        "reports": {"pictures": False, "tensorboard": False},
        "mlflow": {"experiment": "release", "tracking_uri": tracking_uri},
    }
    run = dbx_lib.train(experiment, root / "run")
    pictures = photos["images" if masks else "path"]
    predictions = dbx_lib.predict(run, pictures, root / "predictions", overlay=masks)
    dbx_lib.evaluate(run, output=root / "report")
    export = dbx_lib.export(run, root / "export")
    return {
        "predict's result": _keys(dataclasses.asdict(predictions)),
        "predictions": _files(root / "predictions"),
        "report": _files(root / "report"),
        "export": _files(root / "export", "*") | _files(root / "export", "*/1"),
        "saved_model": _signatures(export.saved_model),
        "saved_model's assets": _files(Path(export.saved_model, "assets.extra")),
        "mlflow_model": _mlflow_model(export.mlflow_model),
    }
