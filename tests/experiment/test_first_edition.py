"""What the keys of a stored run mean, in its record and in the YAML file that began it."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from dbx_lib import InputError
from dbx_lib.data.augment.policies import OPERATIONS, RandAugment
from dbx_lib.experiment.definition import load_experiment, to_record
from tests import runs

KEYS = {
    "task": "classification",
    "model": "resnet18",
    "image_size": 32,
    "train_data": {"type": "image_folder", "path": "/data/pets"},
    "optimizer": "sgd",
    "global_batch_size": 4,
    "epochs": 2,
}


def stored(experiment, *overrides):
    """It must mean the same when a resume has written its record again."""
    loaded = load_experiment(experiment, overrides, edition=1)
    assert load_experiment(to_record(loaded), edition=1) == loaded
    assert load_experiment(loaded, edition=1) == loaded
    return loaded


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("ResNet50", "keras_resnet50"),
        ({"name": "ResNet101", "weights": "imagenet"}, "keras_resnet101"),
        ("RESNET50", "resnet50"),
        ("ResNet50V2", "ResNet50V2"),
        ("efficientnet_b0", "keras_efficientnet_b0"),
        ({"name": "convnext-tiny", "weights": "imagenet"}, "keras_convnext_tiny"),
        ({"name": "mobilenetv3_large", "weights": "mine.weights.h5"}, "keras_mobilenetv3_large"),
        ({"name": "efficientnet_b0", "weights": "keras_run"}, "keras_efficientnet_b0"),
        ({"name": "EfficientNetB0", "weights": "pretrained"}, "keras_efficientnet_b0"),
        ({"name": "efficientnet_b0", "weights": "pretrained"}, "efficientnet_b0"),
        ({"name": "efficientnet_b0", "weights": "timm/efficientnet_b0.ra_in1k"}, "efficientnet_b0"),
        ({"name": "efficientnet_b0", "weights": "from_timm"}, "efficientnet_b0"),
        ({"name": "convnext_tiny", "width": 1}, "convnext_tiny"),
    ],
)
def test_a_stored_run_keeps_its_network(model, expected, tmp_path):
    for folder, weight in (("keras_run/checkpoints/a", "backbone/x"), ("from_timm", "conv.weight")):
        (tmp_path / folder).mkdir(parents=True)
        save_file({weight: np.zeros(1)}, tmp_path / folder / "model.safetensors")
    file = runs.save_yaml(KEYS | {"model": model}, tmp_path / "experiment.yaml")
    assert stored(file).model.name == stored(file, "model.dropout=0.1").model.name == expected


def test_a_stored_run_without_weights_was_not_frozen():
    for weights in ("null", "pretrained"):
        model = stored(KEYS, "model.freeze_backbone=auto", f"model.weights={weights}").model
        assert model.freeze_backbone is (weights == "pretrained")


@pytest.mark.parametrize(
    ("step", "is_quick"),
    [
        ("RandAugment", False),
        ({"name": "rand_augment", "fast": False}, False),
        ({"name": "rand_augment", "fast": True}, True),
    ],
)
def test_a_stored_run_keeps_its_way_to_rotate_and_shear(step, is_quick):
    _, policy = stored(KEYS | {"augment": ["random_flip", step]}, "augment.1.magnitude=3").augment
    assert RandAugment().choices != OPERATIONS
    assert policy.choices == (RandAugment().choices if is_quick else OPERATIONS)
    assert policy.magnitude == 3


def test_a_new_run_is_told_to_delete_the_key_fast():
    with pytest.raises(InputError, match=r"Unknown key 'augment\.0\.fast'\. Delete it"):
        load_experiment(KEYS | {"augment": [{"name": "rand_augment", "fast": True}]})


@pytest.mark.parametrize(
    "keys", [{"model": 3}, {"model": {"name": []}}, {"augment": "rand_augment"}, {"augment": [3]}]
)
def test_malformed_keys_of_a_stored_run_are_named(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        load_experiment(KEYS | keys, edition=1)
