"""On a GPU, `predict` computes in the run's precision. The CPU stands in for one."""

import csv
from pathlib import Path
from unittest import mock

import numpy as np

import dbx_lib
from dbx_lib.inference import predictor
from dbx_lib.inference.trained import find_trained
from dbx_lib.models.saving import named_weights
from tests import runs
from tests.pictures import write


def loud(input_shape, num_classes):
    """Its last layer stays in float32, and a white picture overflows float16 before that."""
    import keras

    layers = [keras.layers.GlobalMaxPooling2D()]
    layers += [keras.layers.Rescaling(301), keras.layers.Rescaling(1e-4)]
    last = keras.layers.Dense(num_classes, dtype="float32")
    return keras.Sequential([keras.Input(input_shape), *layers, last])


def explosive(input_shape, num_classes):
    import keras

    layers = [keras.layers.GlobalMaxPooling2D(), keras.layers.Rescaling(1, -9)]
    layers += [keras.layers.Activation("exponential"), keras.layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def test_only_a_gpu_predicts_in_the_runs_float16_and_an_overflow_is_that_pictures_error(
    tmp_path, in_process
):
    for number in range(4):
        write(tmp_path / f"dark/{'ab'[number % 2]}/{number}.png", np.full((16, 16, 3), 9, "B"))
    data = {"type": "image_folder", "path": str(tmp_path / "dark")}
    keys = {"task": "classification", "model": {"builder": loud}, "precision": "float16"}
    keys |= {"train_data": data, "validation_data": None, "augment": [], "epochs": 1, "eager": True}
    run = dbx_lib.train(runs.tiny_experiment(tmp_path, **keys), tmp_path / "run")
    pictures = np.uint8([101, 255])[:, None, None, None] * np.ones((16, 16, 3), np.uint8)

    def rows(name, *, gpu, **options):
        with mock.patch.object(predictor, "uses_gpu", lambda: gpu):
            table = dbx_lib.predict(run, pictures, tmp_path / name, **options).table
        return [
            row | {"file": None} for row in csv.DictReader(Path(table).read_text().splitlines())
        ]

    on_cpu, (grey, white) = rows("cpu", gpu=False), rows("gpu", gpu=True)
    assert on_cpu == rows("asked", gpu=True, overrides=["precision=float32"])
    assert 0 < abs(float(grey["probability"]) - float(on_cpu[0]["probability"])) < 1e-2
    assert "--set precision=float32" in white["error"] and not on_cpu[1]["error"]
    layers = find_trained(run.run_dir, "last").open("float16").layers
    assert [layer.compute_dtype for layer in layers[-2:]] == ["float16", "float32"]


def test_an_overflow_is_that_pictures_error_in_float32_too(tmp_path, in_process):
    for number in range(4):
        write(tmp_path / f"dark/{'ab'[number % 2]}/{number}.png", np.full((16, 16, 3), 9, "B"))
    data = {"type": "image_folder", "path": str(tmp_path / "dark")}
    keys = {"task": "classification", "model": {"builder": explosive}, "train_data": data}
    keys |= {"validation_data": None, "augment": [], "epochs": 1, "eager": True}
    run = dbx_lib.train(runs.tiny_experiment(tmp_path, **keys), tmp_path / "run")
    pictures = np.uint8([9, 255])[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    table = dbx_lib.predict(run, pictures, tmp_path / "out").table
    dark, white = csv.DictReader(Path(table).read_text().splitlines())
    assert dark["class_name"] and not white["class_name"] and "overflows" in white["error"]


def test_a_built_in_model_opens_in_any_precision(trained):
    found = find_trained(trained("segmenter")[1].run_dir, "best")
    plain, half = found.open(), found.open("bfloat16")
    computes_in = [model.get_layer("main_classifier").compute_dtype for model in (plain, half)]
    assert computes_in == ["float32", "bfloat16"]
    halves = named_weights(half)
    for name, weight in named_weights(plain).items():
        np.testing.assert_array_equal(halves[name].numpy(), weight.numpy())


def test_a_users_model_that_trained_in_float32_stays_so_with_a_warning(trained, capsys):
    model = find_trained(trained("classifier")[1].run_dir, "best").open("float16")
    assert model.outputs[0].dtype == "float32" and "float32 only" in capsys.readouterr().err
