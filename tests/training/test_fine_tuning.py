"""Rates by layer, the head first, and features that are computed once."""

import base64
import io

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import save_file

import dbx_lib
from dbx_lib.config.schema import convert
from dbx_lib.experiment.optimization import AdamW
from dbx_lib.inference.stored_model import read_values
from dbx_lib.models import segmenter
from dbx_lib.models.base import is_backbone
from dbx_lib.models.builders import build_with_maps
from dbx_lib.models.saving import named_weights
from dbx_lib.models.settings import AnyModel
from dbx_lib.training import phases
from dbx_lib.training import phases as frozen
from dbx_lib.training.updater import rate_factors
from tests import runs, shallow
from tests.pictures import encode, write_image_folder

pytestmark = pytest.mark.usefixtures("shallow_backbones")

MODEL = {"name": "unet", "backbone": "convnext_atto", "width": 1 / 8, "head_channels": 32}
MODEL |= {"activation": "silu", "dropout": 0.2}


def test_the_rate_falls_block_by_block_from_the_head_down():
    names = [
        "logits/bias",
        "stage_top_norm/gamma",
        "stage2_block10_fc1/kernel",
        "stage2_block2_fc1/kernel",
    ]
    names += [
        "stage2_block1_norm/beta",
        "stage2_down_conv/kernel",
        "stem_conv1/kernel",
        "neck_conv/kernel",
    ]
    factors = rate_factors(names, AdamW(layer_decay=0.5, backbone_rate_factor=0.1))
    assert factors == pytest.approx([1, 0.05, 0.025, 0.0125, 0.00625, 0.00625, 0.003125, 1])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    keys = {key: value for key, value in MODEL.items() if key != "head_channels"}
    with shallow.backbones():
        values = read_values(named_weights(segmenter((16, 16, 3), 2, **keys)))
    values = {n: v + np.float32("scale" in n) for n, v in values.items() if is_backbone(n)}
    top = {f"stage_top_norm/{name}": np.ones(40, np.float32) for name in ("gamma", "beta")}
    save_file(values | top, path := tmp_path_factory.mktemp("first") / "model.safetensors")
    return values, str(path)


@pytest.fixture
def experiment(tmp_path, first):
    optimizer = {"name": "sgd", "learning_rate": 0.05, "momentum": 0.9, "weight_decay": 0.1}
    optimizer |= {"head_first_epochs": 2, "layer_decay": 0.9}
    keys = {
        "model": MODEL | {"weights": first[1]},
        "augment": ["random_flip"],
        "optimizer": optimizer,
    }
    return runs.tiny_experiment(
        tmp_path, **keys, loss=["focal", "tversky", "lovasz", "ohem"], class_weights="balanced"
    )


def moved(run, first):
    weights = runs.weights_of(run)
    return [name for name, value in first[0].items() if (weights[name] != value).any()]


@pytest.mark.slow
def test_the_head_trains_first_and_a_run_resumes_exactly_on_both_sides(
    experiment, first, in_process
):
    experiment |= {
        "eager": True,
        "accumulation_steps": 2,
        "steps_per_epoch": 2,
        "optimizer": experiment["optimizer"] | {"name": "rmsprop", "learning_rate": 1e-3},
    }
    dbx_lib.train(experiment, "whole")
    dbx_lib.train(experiment, "broken", max_steps=3)
    dbx_lib.train(experiment, "broken", max_steps=4)
    assert not moved("broken", first)
    dbx_lib.train(experiment, "broken", max_steps=5)
    dbx_lib.train(experiment, "broken")
    assert len(moved("broken", first)) == len(first[0])
    assert runs.largest_difference("whole", "broken") < 1e-5


@pytest.mark.cluster
def test_fine_tuning_with_every_new_loss_is_the_same_on_two_workers(
    experiment, tmp_path, monkeypatch
):
    def train():
        with shallow.backbones():
            return dbx_lib.train(experiment, tmp_path / f"on{dbx_lib.current_worker().size}")

    two, _ = dbx_lib.run(train, workers=2, launcher="local")
    runs.join_group_of_one(monkeypatch)
    one = train()
    assert runs.largest_difference(tmp_path / "on1", tmp_path / "on2") < 1e-4
    assert two.metrics["val_dice"] == pytest.approx(one.metrics["val_dice"], abs=1e-3)


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_a_frozen_backbone_sees_each_picture_once(
    experiment, tmp_path, monkeypatch, in_process, task
):
    experiment |= {
        "augment": [],
        "optimizer": "sgd",
        "loss": "cross_entropy",
        "eager": True,
        "epochs": 2,
    }
    experiment["model"] |= {"freeze_backbone": True}
    if task == "classification":
        data = {"train_data": write_image_folder(tmp_path / "a", 20), "validation_data": None}
        kept = {key: experiment["model"][key] for key in ("weights", "width", "freeze_backbone")}
        model = {"name": "convnext_atto", "enlarge_to": 32} | kept
        experiment |= data | {"task": task, "model": model}
    seen, features = [], frozen.CutModel.features

    def counting(self, images):
        seen.extend(picture.tobytes() for picture in np.asarray(images))
        return features(self, images)

    monkeypatch.setattr(frozen.CutModel, "features", counting)
    cached = dbx_lib.train(experiment, "cached")
    assert len({*seen}) >= 20 and len(seen) < len({*seen}) + 8  # a pass may be filled up
    monkeypatch.setattr(phases, "_is_fixed", lambda backbone: False)
    plain = dbx_lib.train(experiment, "plain")
    assert runs.largest_difference("cached", "plain") < 1e-5
    assert cached.metrics == pytest.approx(plain.metrics, abs=1e-3)
    assert dbx_lib.load_model(cached.run_dir).input_shape == (None, 16, 16, 3)


@pytest.mark.parametrize("name", ["dinov2_small", "resnet18"])
def test_statistics_of_every_map_are_all_that_is_kept_of_a_classifier(name):
    keys = {"name": name, "width": 1 / 16, "pooling": "statistics", "head_batch_norm": True}
    model, maps = build_with_maps(convert(keys, AnyModel, "model"), (70, 70, 3), 2, None)
    images = np.random.RandomState(0).randint(256, size=(2, 70, 70, 3)).astype(np.float32)
    *spread, _ = map(np.asarray, keras.Model(model.inputs[0], maps)(images))
    wanted = [
        own[:, 0, 0]
        if own.shape[1] == 1
        else np.hstack([f(own, (1, 2)) for f in (np.mean, np.max, np.std)])
        for own in spread
    ]
    np.testing.assert_allclose(
        frozen.CutModel(model, maps).features(images), np.hstack(wanted), atol=2e-3
    )
    model.save("model.keras")
    np.testing.assert_array_equal(keras.models.load_model("model.keras")(images), model(images))


def test_a_model_that_was_cut_can_still_be_saved():
    settings = convert(MODEL, AnyModel, "model")
    model, maps = build_with_maps(settings, (16, 16, 3), 2, None)
    before, cut = model.to_json(), frozen.CutModel(model, maps)
    assert cut.takes_images and model.to_json() == before


@pytest.mark.slow
@pytest.mark.short
def test_a_transformer_trains_in_half_precision_and_exports(tmp_path, in_process):
    model = {"name": "deeplabv3plus", "backbone": "dinov2_small", "width": 1 / 16}
    keys = {"model": model, "precision": "bfloat16", "eager": True, "steps_per_epoch": 1}
    run = dbx_lib.train(runs.tiny_experiment(tmp_path, **keys, epochs=1, loss="lovasz"), "run")
    export, loaded = dbx_lib.export(run, "export"), dbx_lib.load_model(run.run_dir)
    pixels = np.random.RandomState(0).randint(256, size=(1, *loaded.input_shape[1:]), dtype="B")
    found = mlflow.pyfunc.load_model(export.mlflow_model).predict(
        pd.DataFrame({"image": [encode(pixels[0])]})
    )
    mask = Image.open(io.BytesIO(base64.b64decode(found["predicted_mask"][0])))
    np.testing.assert_array_equal(mask, np.argmax(loaded(pixels)[0], -1))
