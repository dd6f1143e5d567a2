"""Every head and family of backbones converts, and a file that disagrees is found out."""

from typing import get_args

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from dbx_lib import InputError, RunError
from dbx_lib.config.schema import convert
from dbx_lib.inference.exports import conversion
from dbx_lib.models.backbones import BACKBONES, FAMILIES
from dbx_lib.models.builders import build_model
from dbx_lib.models.saving import main_model, named_layers
from dbx_lib.models.settings import AnyModel, head_names

FORMATS = get_args(conversion.Format)
SHAPE = (33, 47, 3)  # 5 * float32(33 / 5) is less than 33
VIEWS = [*np.random.RandomState(0).uniform(0, 255, (4, *SHAPE)).astype(np.float32)]
# Each head on another family. benchmarks/check_exports.py converts them at their real sizes.
MODELS = {
    "pspnet": {"name": "pspnet", "backbone": "resnet18", "width": 1 / 16, "bins": [1, 3]},
    "deeplabv3plus": {"name": "deeplabv3plus", "backbone": "convnext_atto", "width": 1 / 4},
    "upernet": {"name": "upernet", "backbone": "dinov2_small", "width": 1 / 16},
    "unet": {"name": "unet", "backbone": "mobilenetv3_large", "width": 1 / 8},
    "classifier": {"name": "MobileNet", "enlarge_to": 64},
}


def build(keys):
    keras.utils.set_random_seed(0)
    model = main_model(build_model(convert(keys, AnyModel, "model"), SHAPE, 5, None))
    # As they start, a block's scale hides its faults, and batch norm lets the picture fade.
    for weight in model.weights:
        if weight.name == "gamma":
            weight.assign(np.ones(weight.shape))
    for _, layer in named_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.stack(VIEWS), training=True)
    return model


def in_litert(content):
    run = Interpreter(model_content=content).get_signature_runner()
    return lambda images: run(images=images)["logits"]


def test_no_head_or_family_goes_untested():
    assert set(head_names(True)) < set(MODELS)
    assert {BACKBONES[k.get("backbone", k["name"])] for k in MODELS.values()} == set(FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_logits_in_onnx_and_in_plain_litert(name, shallow_backbones):
    model, images = build(MODELS[name]), np.stack(VIEWS)
    function, reference = conversion.as_function(model, (None, *SHAPE))
    wanted = reference(images)
    close = {"atol": 1e-4 * np.abs(wanted).max(), "rtol": 0}
    assert np.abs(wanted[0] - wanted[1]).max() > 100 * close["atol"]

    content, run = conversion.convert("onnx", function)
    np.testing.assert_allclose(run(images), wanted, **close)
    onnx.checker.check_model(onnx.load_from_string(content), full_check=True)
    content, _ = conversion.convert("tflite", function)
    np.testing.assert_allclose(in_litert(content)(images), wanted, **close)


@pytest.mark.short
@pytest.mark.parametrize("kind", FORMATS)
def test_gelu_silu_and_a_resize_by_an_inexact_factor_convert(kind):
    def model(images, training):
        coarse = tf.image.resize(keras.activations.gelu(images / 64 - 2), (5, 6))
        return tf.image.resize(coarse, SHAPE[:2]) + keras.activations.silu(images / 255)

    function, reference = conversion.as_function(model, (None, *SHAPE))
    found = conversion.compare(kind, conversion.convert(kind, function)[1], reference, VIEWS)
    assert found.largest_difference < 1e-4


@pytest.mark.short
@pytest.mark.parametrize("kind", FORMATS)
def test_the_normalization_and_grouped_convolution_of_keras_networks_convert(kind):
    normalization = keras.layers.Normalization(mean=[100, 120, 140], variance=[9, 16, 25])
    grouped = keras.layers.Conv2D(6, 3, padding="same", groups=3)
    model = keras.Sequential([keras.Input(SHAPE), normalization, grouped])
    function, _ = conversion.as_function(model, (None, *SHAPE))
    found = conversion.compare(kind, conversion.convert(kind, function)[1], model, VIEWS)
    assert found.largest_difference < 1e-5 * found.largest_logit


@pytest.mark.short
@pytest.mark.parametrize("kind", FORMATS)
def test_an_operation_that_a_format_lacks_is_named(kind):
    function, _ = conversion.as_function(lambda x, training: tf.math.digamma(x), (None, *SHAPE))
    with pytest.raises(InputError, match=r"cannot hold this model: .* Digamma\. Nothing was"):
        conversion.convert(kind, function)


def means(images):
    return images.mean(axis=(1, 2))


@pytest.mark.parametrize(
    ("converted", "message"),
    [
        (lambda x: means(x) * 1.002, "differ from Keras' by up to 0.2"),
        (lambda x: means(x)[:1].repeat(len(x), axis=0), "differ"),  # right only without a batch
        (lambda x: means(x) * (np.nan if len(x) == 1 else 1), "by up to nan"),
        (lambda x: means(x)[:1], r"shaped \(1, 3\), not \(3, 3\)"),
    ],
)
def test_other_logits_are_refused(converted, message):
    with pytest.raises(RunError, match=f"The ONNX file disagrees .*{message}"):
        conversion.require_close("ONNX", conversion.compare("ONNX", converted, means, VIEWS))


def test_rounding_is_accepted_but_not_a_model_that_overflows():
    found = conversion.compare("ONNX", lambda x: means(x) + 0.01, means, VIEWS)
    conversion.require_close("ONNX", found)
    assert (found.examples, found.largest_difference) == (4, pytest.approx(0.01, rel=0.01))
    with pytest.raises(RunError, match="Keras model's own logits are not finite"):
        conversion.compare("ONNX", means, lambda x: means(x) * np.inf, VIEWS)
