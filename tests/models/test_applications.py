"""Keras' own networks: their scaling, their settings and their weights."""

import sys

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

from dbx_lib.config.schema import folded
from dbx_lib.errors import InputError
from dbx_lib.models import classifier
from dbx_lib.models.backbones import applications
from dbx_lib.models.saving import named_layers, named_weights

IMAGES = np.random.RandomState(0).randint(256, size=(2, 32, 32, 3)).astype(np.float32)


def features(model, pool="pool"):
    return keras.Model(model.input, model.get_layer(pool).input)(IMAGES).numpy()


def lively(network):
    """With fresh statistics, a deep network's output fades to nothing."""
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(np.tile(IMAGES, (2, 1, 1, 1)) * np.arange(1, 5).reshape(4, 1, 1, 1) / 4, training=True)
    return network


def test_every_application_has_a_name_and_its_own_scaling():
    names = [name for name in dir(keras.applications) if name[0].isupper()]
    found = {name: applications.find_constructor(name) for name in applications.FAMILY.names}
    assert sorted(constructor.__name__ for constructor in found.values()) == sorted(names)
    for name, constructor in found.items():
        assert folded(name).removeprefix("keras") == folded(constructor.__name__)
        module = sys.modules[constructor.__module__]
        scaled = applications._scale(keras.ops.convert_to_tensor(IMAGES), name)
        np.testing.assert_allclose(scaled, module.preprocess_input(IMAGES.copy()), atol=1e-3)


def test_the_settings_reach_an_efficientnet():
    style = {"activation": "gelu", "batch_norm_momentum": 0.5, "stochastic_depth": 0.4}
    model = classifier((32, 32), 3, name="keras_efficientnet_b0", initializer="ones", **style)
    layers = {name.split("/")[-2]: layer for name, layer in list(named_layers(model))[1:]}
    assert layers["block2a_activation"].activation is layers["block2a_se_reduce"].activation
    assert layers["top_activation"].activation is keras.activations.gelu
    assert layers["block2a_se_expand"].activation is keras.activations.sigmoid
    assert (layers["top_bn"].momentum, layers["block6d_drop"].rate) == (0.5, pytest.approx(0.35))
    white = keras.Model(layers["backbone"].input, layers["stem_conv_pad"].input)(IMAGES * 0 + 255)
    np.testing.assert_allclose(white[0, 0, 0], [2.249, 2.429, 2.64], atol=1e-3)
    assert (layers["top_conv"].kernel.numpy() == 1).all()


@pytest.mark.parametrize(
    ("size", "keys", "message"),
    [
        (32, {"name": "MobileNet", "stochastic_depth": 0.1}, "has no stochastic_depth"),
        (32, {"name": "MobileNetV3Small", "activation": "gelu"}, "has no activation"),
        (16, {"name": "InceptionV3"}, "at least 75x75"),
        (32, {"name": "EfficientNetB9"}, "Did you mean 'EfficientNetB"),
        (32, {"name": "resnet18", "initializer": "nope"}, "no initializer 'nope'"),
    ],
)
def test_what_a_family_lacks_is_refused(size, keys, message):
    with pytest.raises(InputError, match=message):
        classifier((size, size), 3, **keys)


def save_legacy(network, path):
    with h5py.File(path, "w") as file:
        save_weights_to_hdf5_group(file, network)


@pytest.fixture(scope="module")
def mobilenet():
    return lively(keras.applications.MobileNet((32, 32, 3), weights=None, classes=4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.weights.h5", "a.keras", "legacy.h5"])
def test_a_keras_file_fills_the_backbone_whatever_it_is_called(tmp_path, mobilenet, name):
    savers = {"a.weights.h5": keras.Model.save_weights, "a.keras": keras.Model.save}
    savers.get(name, save_legacy)(mobilenet, tmp_path / name)
    path = (tmp_path / name).rename(tmp_path / "download")
    model = classifier((32, 32), 3, name="MobileNet", weights=path, freeze_backbone=True)
    body = keras.Model(mobilenet.input, mobilenet.get_layer("conv_pw_13_relu").output)
    np.testing.assert_allclose(features(model), body(IMAGES / 127.5 - 1), atol=1e-3)
    assert len(model.trainable_weights) == 2 and np.isfinite(model(IMAGES)).all()


@pytest.mark.slow
def test_a_file_of_the_whole_model_keeps_its_head_if_that_fits(tmp_path):
    keys = {"name": "resnet18", "width": 1 / 16}
    (saved := classifier((32, 32), 3, **keys)).save_weights(path := tmp_path / "a.weights.h5")
    np.testing.assert_array_equal(
        classifier((32, 32), 3, weights=path, **keys)(IMAGES), saved(IMAGES)
    )
    other = classifier((32, 32), 4, weights=path, **keys)
    np.testing.assert_array_equal(features(other), features(saved))
    assert np.isfinite(other(IMAGES)).all()
    with pytest.raises(InputError, match="does not hold Keras weights of resnet34"):
        classifier((32, 32), 3, weights=path, name="resnet34", width=1 / 16)


@pytest.mark.slow
def test_keras_imagenet_weights_give_keras_own_features(tmp_path, monkeypatch):
    """With a file of our own in place of the download, and the quirk of the published one."""
    make, module = (
        keras.applications.EfficientNetB0,
        sys.modules["keras.src.applications.efficientnet"],
    )
    published = make(weights=None, input_shape=(32, 32, 3))
    published.layers[2].set_weights(
        [np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225]), np.int32(0)]
    )
    save_legacy(published, tmp_path / "a.h5")
    monkeypatch.setattr(module.file_utils, "get_file", lambda *_, **__: str(tmp_path / "a.h5"))
    monkeypatch.setattr(module.imagenet_utils, "obtain_input_shape", lambda *_, **__: (32, 32, 3))
    theirs = make(weights="imagenet", classifier_activation=None)
    theirs.layers[2].finalize_state()
    ours = classifier((32, 32), 1000, name="keras_efficientnet_b0", weights="imagenet")
    tolerance = 1e-3 * np.abs(features(ours)).max()
    assert len(theirs.layers) == len(published.layers) + 1
    np.testing.assert_allclose(features(ours), features(theirs, "avg_pool"), rtol=0, atol=tolerance)
    np.testing.assert_equal(ours.layers[-1].get_weights(), theirs.layers[-1].get_weights())
    assert not np.allclose(features(ours), features(published, "avg_pool"), rtol=0, atol=tolerance)


def test_the_weights_of_a_deeper_network_are_refused(tmp_path):
    weights = named_weights(classifier((32, 32), 3, name="MobileNet"))
    arrays = {name: weight.numpy() for name, weight in weights.items()}
    safetensors.numpy.save_file(arrays | {"backbone/conv_pw_14/kernel": IMAGES}, tmp_path / "a")
    with pytest.raises(InputError, match="conv_pw_14/kernel, which this model lacks"):
        classifier((32, 32), 3, name="MobileNet", weights=tmp_path / "a")


@pytest.mark.parametrize("name", ["ResNet50", "ConvNeXtTiny"])
def test_our_network_refuses_the_weights_of_keras_namesake(name, tmp_path):
    safetensors.numpy.save_file({"backbone/conv1_conv/kernel": IMAGES}, tmp_path / "a")
    with pytest.raises(InputError, match=r"Keras' networks, .* keras_"):
        classifier((32, 32), 3, name=name, width=1 / 16, weights=tmp_path / "a")
