import keras
import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.training.objective import find_summed_penalties


class Penalised(keras.layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x, training=False):
        if training:
            self.add_loss(self.reduce(x * x))
        return x


@pytest.mark.parametrize("initializer", ["glorot_uniform", "zeros"])
def test_sums_over_the_batch_are_told_from_means_and_the_model_is_left_as_it_was(initializer):
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(50, kernel_initializer=initializer, kernel_regularizer="l2")
    layers = [dense, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    layers += map(Penalised, (tf.reduce_mean, tf.reduce_sum, lambda x: -tf.reduce_sum(x)))
    model = keras.Sequential([keras.Input([4]), *layers])
    before = model.get_weights()
    assert find_summed_penalties(model, tf.random.normal((5, 4))) == [1, 2]
    np.testing.assert_equal(model.get_weights(), before)
