"""Models as users write them for `model.builder`."""

import os
import time


def segmenter(input_shape, num_classes, dropout=0.3, extra=None):
    import keras

    x = images = keras.Input(input_shape)
    x = keras.layers.Conv2D(4, 3, padding="same", use_bias=False)(
        keras.layers.Rescaling(1 / 255)(x)
    )
    x = keras.layers.Activation("tanh")(keras.layers.BatchNormalization(momentum=0.5)(x))
    x = keras.layers.Dropout(dropout)(x)
    x = extra(x) if extra else x
    penalty = keras.regularizers.L2(0.01)
    return keras.Model(images, keras.layers.Conv2D(num_classes, 1, kernel_regularizer=penalty)(x))


def classifier(input_shape, num_classes):
    import keras

    body = segmenter(input_shape, num_classes, dropout=0.0)
    return keras.Model(body.input, keras.layers.GlobalAveragePooling2D()(body.output))


def smooth(input_shape, num_classes):
    import keras

    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(num_classes, 3, padding="same")]
    return keras.Sequential([keras.Input(input_shape), *layers])


def steep(input_shape, num_classes):
    """Unscaled pixels, so that a bright picture's gradient is beyond float16 once scaled up."""
    import keras

    layer = keras.layers.Conv2D(num_classes, 1, kernel_initializer="zeros")
    return keras.Sequential([keras.Input(input_shape), layer])


def with_python(input_shape, num_classes):
    """XLA cannot compile a call of Python."""
    import keras
    import tensorflow as tf

    class Calling(keras.layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape)

    layers = [keras.layers.Rescaling(1 / 255), Calling(), keras.layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def without_dropout(input_shape, num_classes):
    return segmenter(input_shape, num_classes, dropout=0.0)


def with_activity_penalty(input_shape, num_classes):
    import keras

    penalties = {"activity_regularizer": keras.regularizers.L2(0.01), "kernel_regularizer": "l2"}
    hidden = keras.layers.Conv2D(4, 3, padding="same", activation="tanh", **penalties)
    layers = [keras.layers.Rescaling(1 / 255), hidden, keras.layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def squared_error(labels, logits):
    import tensorflow as tf

    return tf.reduce_sum((tf.nn.softmax(logits) - tf.one_hot(labels, logits.shape[-1])) ** 2, -1)


def held(input_shape, num_classes):
    """Each step takes a while for as long as the file that TEST_SLOW names is there."""
    import keras
    import tensorflow as tf

    def dawdle():
        if os.path.exists(os.environ.get("TEST_SLOW", "")):
            time.sleep(float(os.environ.get("TEST_SLOW_SECONDS", 0.3)))
        return 0.0

    class Dawdle(keras.layers.Layer):
        def call(self, x):
            return x + tf.ensure_shape(tf.py_function(dawdle, [], tf.float32), [])

    return segmenter(input_shape, num_classes, extra=Dawdle())


def green_is_class_one(input_shape, num_classes):
    """With a learning rate of 0 it predicts class 1 exactly where the picture is green."""
    import keras
    import numpy as np

    layer = keras.layers.Conv2D(2, 1)
    model = keras.Sequential([keras.Input(input_shape), layer])
    layer.set_weights([np.reshape([0, 0, 0, 1 / 255, 0, 0], (1, 1, 3, 2)), np.array([0.5, 0])])
    return model


def with_softmax(input_shape, num_classes):
    import keras

    last = keras.layers.Conv2D(num_classes, 1, activation="softmax")
    return keras.Sequential([keras.Input(input_shape), last])


def too_small(input_shape, num_classes):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Conv2D(num_classes, 3)])


def broken_on_rank_one(input_shape, num_classes):
    import dbx_lib

    if dbx_lib.current_worker().rank == 1:
        raise KeyError("no such layer")
    return segmenter(input_shape, num_classes)


def drifting(input_shape, num_classes):
    """A layer that sets a trainable weight by itself, differently on each rank."""
    import keras

    import dbx_lib

    class Drift(keras.layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight(shape=(), initializer="zeros")

        def call(self, x, training=False):
            if training:
                self.offset.assign(float(dbx_lib.current_worker().rank))
            return x + self.offset

    return segmenter(input_shape, num_classes, extra=Drift())


def hungry(input_shape, num_classes):
    """On the last rank, a graph that gets more pictures at once than TEST_ROOM lacks memory."""
    import keras
    import tensorflow as tf

    import dbx_lib

    worker = dbx_lib.current_worker()

    def allocate(pictures):
        if worker.rank == worker.size - 1 and pictures > int(os.environ.get("TEST_ROOM", 99)):
            raise MemoryError  # which TensorFlow raises as its ResourceExhaustedError
        return 0.0

    class Hungry(keras.layers.Layer):
        def call(self, x):
            if tf.executing_eagerly():
                return x
            return x + tf.ensure_shape(tf.py_function(allocate, [tf.shape(x)[0]], tf.float32), [])

    return segmenter(input_shape, num_classes, extra=Hungry())
