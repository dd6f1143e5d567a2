import math

import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.models.pyramid import AdaptiveAveragePooling, PyramidFusion


def noise(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape).astype(np.float32)


@pytest.mark.parametrize("bins", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(13, 17), (4, 12), (1, 5)])
def test_adaptive_pooling_averages_the_published_spans(size, bins):
    def spans(length):
        return [slice(i * length // bins, math.ceil((i + 1) * length / bins)) for i in range(bins)]

    x = noise(2, *size, 3)
    cells = [[x[:, r, c].mean(axis=(1, 2)) for c in spans(size[1])] for r in spans(size[0])]
    expected = np.transpose(cells, (2, 0, 1, 3))
    np.testing.assert_allclose(AdaptiveAveragePooling(bins)(x), expected, atol=1e-5)


@pytest.mark.parametrize("kernel_size", [1, 3, 5])
@pytest.mark.parametrize("size", [(13, 17), (4, 2)])
def test_the_factored_fusion_is_resize_join_convolve(size, kernel_size):
    maps = [noise(2, *size, 5), *(noise(2, bins, bins, 3) for bins in (1, 2, 3, 6))]
    maps = [tf.Variable(values) for values in maps]
    layer = PyramidFusion(4, kernel_size)

    def plain(inputs):
        joined = tf.concat([tf.image.resize(x, size) for x in inputs], axis=-1)
        return tf.nn.conv2d(joined, layer.kernel.value, strides=1, padding="SAME")

    def output_and_gradients(function):
        with tf.GradientTape() as tape:
            output = function([tf.identity(x) for x in maps])
        return [output, *tape.gradient(output, [layer.kernel.value, *maps], noise(2, *size, 4))]

    for ours, theirs in zip(output_and_gradients(layer), output_and_gradients(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
