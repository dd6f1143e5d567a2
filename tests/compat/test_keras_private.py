"""Each use of Keras' private parts, against the Keras that is installed."""

import keras
import numpy as np
import pytest
from keras import layers

from dbx_lib.compat import keras_private

pytestmark = pytest.mark.short

KERAS_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))


def test_a_plain_layer_lists_its_own_layers():
    outer = layers.Layer()
    outer.inner = layers.Layer()
    outer.inner.innermost = layers.Dense(1)
    assert keras_private.sublayers(outer) == [outer.inner]
    assert keras_private.sublayers(outer, recursive=True) == [outer.inner, outer.inner.innermost]


def test_a_graph_lists_a_layer_once_for_each_call():
    inputs, twice, last = keras.Input((2,)), layers.Dense(2), layers.Dense(1)
    calls = keras_private.calls_by_depth(keras.Model(inputs, last(twice(twice(inputs)))))
    assert [calls[depth] for depth in range(3)] == [[last], [twice], [twice]]


@pytest.mark.parametrize(("name", "module"), [("ResNet50", "resnet"), ("ResNet50V2", "resnet_v2")])
def test_an_application_leads_to_its_public_preprocessing(name, module):
    found = keras_private.preprocess_input_of(getattr(keras.applications, name))
    assert found is getattr(keras.applications, module).preprocess_input


def test_batch_norm_trains_with_replaced_moments():
    def moments(inputs, mask):
        assert inputs.shape == (2, 1) and mask is None
        return keras.ops.full([1], 3.0), keras.ops.full([1], 4.0)

    layer = layers.BatchNormalization(momentum=0, epsilon=0)
    assert not keras_private.has_replaced_moments(layer)
    keras_private.replace_moments(layer, moments)
    assert keras_private.has_replaced_moments(layer)
    np.testing.assert_allclose(layer(np.float32([[5], [9]]), training=True), [[1], [3]], atol=1e-5)
    assert [layer.moving_mean.numpy(), layer.moving_variance.numpy()] == [3, 4]
    keras_private.restore_moments(layer)
    np.testing.assert_allclose(layer(np.float32([[5], [9]]), training=True), [[-1], [1]], atol=1e-5)


def test_layers_and_the_public_functions_draw_through_one_module(monkeypatch):
    for name in ("dropout", "uniform"):
        monkeypatch.setattr(keras_private.random_functions(), name, lambda *_, **__: np.full(1, 7))
    assert layers.Dropout(0.5)(np.ones(1), training=True) == keras.random.uniform([1]) == 7


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_learning_rate_variable_is_the_one_that_a_step_uses(is_wrapped):
    optimizer, weight = keras.optimizers.SGD(0.1), keras.Variable(np.zeros(1, np.float32))
    if is_wrapped:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1.0)
    keras_private.learning_rate_variable(optimizer).assign(0.5)
    optimizer.apply([keras.ops.ones(1)], [weight])
    assert weight.numpy() == -0.5


def test_a_schedule_has_no_learning_rate_variable():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert keras_private.learning_rate_variable(keras.optimizers.SGD(schedule)) is None
    assert keras_private.learning_rate_variable(None) is None


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_an_evaluation_with_no_batch_returns_the_metrics():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(loss="mse")
    model.get_metrics_result = lambda: {"loss": 7.0}
    keras_private.report_metrics_without_batches(model)
    assert ("_get_metrics_result_or_logs" in vars(model)) == (KERAS_VERSION >= (3, 5))
    empty = tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])).filter(lambda *_: False)
    assert model.evaluate(empty, verbose=0, return_dict=True) == {"loss": 7.0}


@pytest.mark.parametrize(("monitor", "worse"), [("val_miou", 0.4), ("val_loss", 0.6)])
def test_a_settled_callback_needs_no_compiled_metric_and_keeps_its_best(monitor, worse):
    callback = keras.callbacks.EarlyStopping(monitor, patience=9)
    callback.set_model(keras.Sequential())
    keras_private.settle_direction(callback, lambda name: False)
    callback.on_train_begin()
    callback.best = 0.5
    callback.on_epoch_end(1, {monitor: worse})
    assert (callback.best, callback.wait) == (0.5, 1)
