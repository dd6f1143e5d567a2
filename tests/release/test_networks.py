"""The layers and weights that runs of bf81887 name are still there. Never regenerate the file."""

import importlib
import inspect

import pytest

import dbx_lib
from tests.release.pinned import assert_kept, released

pytestmark = pytest.mark.short


@pytest.mark.parametrize(("name", "stored"), released("networks")["keras_layers"].items())
def test_a_stored_architecture_finds_its_layer(name, stored):
    import keras

    layer = getattr(importlib.import_module(stored["module"]), name.removeprefix("dbx_lib>"))
    assert keras.saving.get_custom_objects()[name] is layer
    keys = [key for key, about in stored["arguments"].items() if "position" in about]
    inspect.signature(layer.__init__).bind(**dict.fromkeys(keys))


def weights():
    """Each weight's shape, by layer, for every kind of stem, block and head."""
    small = {"input_shape": (32, 32, 3), "num_classes": 3, "width": 0.0625}
    models = {
        "resnet18": dbx_lib.models.resnet(**small, backbone="resnet18"),
        "resnet50, deep stem": dbx_lib.models.resnet(**small, backbone="resnet50", stem="deep"),
        "resnet18, small stem, hidden layer": dbx_lib.models.classifier(
            **small, name="resnet18", stem="small", hidden_units=5, head_batch_norm=True
        ),
        "pspnet": dbx_lib.models.pspnet(
            **small, backbone="resnet18", head_channels=8, auxiliary_head=True
        ),
    }
    return {
        name: {
            "count": len(model.weights),  # a stored run could not fill a new weight
            "layers": {
                layer.name: {weight.name: list(weight.shape) for weight in layer.weights}
                for layer in model.layers
                if layer.weights
            },
        }
        for name, model in models.items()
    }


def test_stored_weights_find_their_places():
    assert_kept(released("networks")["weights"], weights())
