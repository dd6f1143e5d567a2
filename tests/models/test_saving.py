import json

import keras
import numpy as np
import pytest
from keras import layers

from dbx_lib.errors import InputError
from dbx_lib.models import pspnet, resnet
from dbx_lib.models.saving import (
    architecture_of,
    assign_weights,
    check_outline,
    from_architecture,
    main_model,
    named_weights,
    outline,
)

PICTURES = np.random.RandomState(0).rand(2, 16, 16, 3).astype(np.float32) * 255
TINY = {"backbone": "resnet18", "width": 1 / 16}


def unnamed():
    images = keras.Input((16, 16, 3))
    left, right = layers.Conv2D(3, 1)(images), layers.Conv2D(3, 1)(images)
    return keras.Model(images, layers.BatchNormalization()(left - right))


def with_shared_layer():
    images, shared = keras.Input((16, 16, 3)), layers.Conv2D(3, 1)
    return keras.Model(images, shared(shared(images)) + images)


def with_layer_shared_by_two_parts():
    images, shared = keras.Input((16, 16, 3)), layers.Conv2D(3, 1)
    return keras.Model(images, keras.Sequential([shared])(shared(images)))


def ending_in_a_nested_model():
    images = keras.Input((16, 16, 3))
    return keras.Model(images, unnamed()(images))


def nested():
    images = keras.Input((16, 16, 3))
    head = keras.Sequential([layers.Flatten(), layers.Dense(3), layers.Dense(3)])
    return keras.Model(images, head(unnamed()(unnamed()(images))))


def unnamed_with_auxiliary_output():
    images = keras.Input((16, 16, 3))
    x = layers.Conv2D(3, 1)(images)
    auxiliary = layers.Conv2D(3, 1)(layers.Conv2D(3, 1)(x))
    return keras.Model(images, [layers.Conv2D(3, 1)(x), auxiliary])


class Gain(layers.Layer):
    def build(self, shape):
        self.first, self.second = (self.add_weight(shape=shape[-1:]) for _ in range(2))

    def call(self, x):
        return x * self.first + self.second


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.steps = [layers.Dense(3), Gain(), layers.Dropout(0.5), layers.Dense(3)]

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x


def subclassed():
    model = Subclassed()
    model(PICTURES)
    return model


def small_pspnet():
    return pspnet((None, None, 3), 3, auxiliary_head=True, **TINY)


def small_resnet():
    return resnet((16, 16, 3), 3, **TINY)


def values_of(model):
    return {name: variable.numpy() for name, variable in named_weights(model).items()}


@pytest.mark.parametrize("build", [unnamed, nested, with_shared_layer, subclassed])
def test_a_users_model_has_the_same_names_each_time_it_is_built(build):
    first, second = build(), build()
    assert len(named_weights(first)) == len(first.weights)
    check_outline(second, json.loads(json.dumps(outline(first))))
    assign_weights(named_weights(second), values_of(first))
    np.testing.assert_array_equal(second(PICTURES), first(PICTURES))


def test_names_are_frozen_because_checkpoints_store_them():
    assert list(named_weights(subclassed())) == [
        *("dense/kernel", "dense/bias", "gain/variable", "gain/variable#1"),
        *("dense#1/kernel", "dense#1/bias"),
    ]
    assert {
        "stem_conv1/kernel",
        "stage2_block1_shortcut_norm/moving_mean",
        "pyramid6_conv/kernel",
        "fusion_conv/kernel",
        "main_classifier/bias",
        "auxiliary_classifier/bias",
    } < set(named_weights(small_pspnet()))


@pytest.mark.parametrize(
    "build", [small_pspnet, small_resnet, nested, unnamed_with_auxiliary_output]
)
def test_an_architecture_and_its_weights_reopen_as_the_main_model(build):
    trained = build()
    values, outputs = values_of(trained), keras.tree.flatten(trained(PICTURES))
    reopened = from_architecture(json.loads(json.dumps(architecture_of(main_model(trained)))))
    variables = named_weights(reopened)
    assert (len(variables) < len(values)) == (len(outputs) > 1)
    assert not any("auxiliary" in name for name in variables)
    assign_weights(variables, {name: values[name] for name in variables})
    np.testing.assert_array_equal(reopened(PICTURES), outputs[0])


@pytest.mark.parametrize("make_layer", [Gain, lambda: layers.Lambda(lambda x: x * 2)])
def test_a_model_that_holds_code_has_no_architecture(make_layer):
    images = keras.Input((4,))
    model = keras.Model(images, make_layer()(images))
    assert architecture_of(model) is None
    assert from_architecture(json.loads(model.to_json())) is None


@pytest.mark.parametrize(
    "build",
    [subclassed, with_shared_layer, with_layer_shared_by_two_parts, ending_in_a_nested_model],
)
def test_a_model_that_keras_would_not_reopen_faithfully_has_no_architecture(build):
    assert architecture_of(build()) is None


@pytest.mark.parametrize(
    ("module", "name"), [("collections", "Counter"), ("keras.utils", "to_categorical")]
)
def test_an_architecture_that_names_anything_but_a_keras_class_is_not_opened(module, name):
    architecture = architecture_of(unnamed())
    architecture["config"]["layers"][1] |= {"module": module, "class_name": name}
    assert from_architecture(architecture) is None


def test_weights_that_do_not_fit_are_named_and_none_is_assigned():
    model = unnamed()
    before, other = values_of(model), values_of(unnamed()) | {"conv2d#1/bias": np.zeros(9)}
    with pytest.raises(InputError, match=r"conv2d#1/bias: \(9,\) -> \(3,\)"):
        assign_weights(named_weights(model), other)
    np.testing.assert_equal(values_of(model), before)


def test_an_edited_builder_is_noticed_although_its_weights_fit():
    def build(activation):
        return keras.Sequential([keras.Input((2,)), layers.Dense(2, activation)])

    with pytest.raises(InputError, match=r"dense\.activation: relu -> gelu"):
        check_outline(build("gelu"), outline(build("relu")))
