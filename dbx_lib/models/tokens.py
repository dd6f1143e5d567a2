"""The layers before and in our backbones that Keras lacks, most of them for transformers."""

import keras
import tensorflow as tf

from dbx_lib.models.blocks import Length, Shape, apply_to_axes, side

register = keras.saving.register_keras_serializable(package="dbx_lib")

_CUBIC = -0.75  # PyTorch's, with which the pretrained positions were resized


@register
class FitPatches(keras.layers.Layer):
    """Resize to the nearest whole number of patches, so that no edge of the picture is left out."""

    def __init__(self, patch: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.patch = patch

    def _fitted(self, length: Length) -> Length:
        most = max if isinstance(length, int) else tf.maximum
        return self.patch * most(1, (length + self.patch // 2) // self.patch)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        size = [self._fitted(side(x, axis)) for axis in (1, 2)]
        if x.shape[1:3].is_fully_defined() and size == x.shape[1:3].as_list():
            return x
        return tf.cast(tf.image.resize(x, size), x.dtype)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *(length and self._fitted(length) for length in shape[1:3]), shape[3])


def _cubic_matrix(have: int, length: Length) -> tf.Tensor:
    """(length, have): a bicubic resize whose corners are not aligned."""
    count = tf.cast(length, tf.float32)
    centre = (tf.range(count) + 0.5) * have / count - 0.5
    taps = tf.floor(centre)[:, None] + tf.range(-1.0, 3.0)
    d = tf.abs(centre[:, None] - taps)
    near, far = ((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1, _CUBIC * (((d - 5) * d + 8) * d - 4)
    places = tf.one_hot(tf.cast(tf.clip_by_value(taps, 0, have - 1), tf.int32), have)
    return tf.reduce_sum(tf.where(d <= 1, near, far)[..., None] * places, axis=1)


@register
class MapStatistics(keras.layers.Layer):
    """Each channel's mean, maximum and deviation, as a map of one pixel."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        values = tf.cast(x, tf.float32)  # squares overflow in 16 bits
        mean, variance = tf.nn.moments(values, [1, 2], keepdims=True)
        peak = tf.reduce_max(values, [1, 2], keepdims=True)
        return tf.cast(tf.concat([mean, peak, tf.sqrt(variance + 1e-6)], -1), x.dtype)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], 1, 1, shape[3] and 3 * shape[3])


@register
class Enlarge(keras.layers.Layer):
    """A bicubic resize as two products, which any device and XLA can run."""

    def __init__(self, height: int, width: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.height, self.width = height, width

    def call(self, x: tf.Tensor) -> tf.Tensor:
        rows = _cubic_matrix(x.shape[1], self.height)
        return apply_to_axes(x, rows, _cubic_matrix(x.shape[2], self.width))

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], self.height, self.width, shape[3])


@register
class ToTokens(keras.layers.Layer):
    """A map of patches as a sequence with their positions added, behind a token for the whole."""

    def __init__(self, grid: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.grid = grid

    def build(self, shape: Shape) -> None:
        def weight(name: str, *sides: int) -> keras.Variable:
            first = keras.initializers.TruncatedNormal(stddev=0.02)
            return self.add_weight(name=name, shape=(*sides, shape[-1]), initializer=first)

        self.positions, self.token = weight("positions", self.grid, self.grid), weight("token")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        batch, height, width, channels = (side(x, axis) for axis in range(4))
        positions, token = (
            tf.cast(tf.convert_to_tensor(w), x.dtype) for w in (self.positions, self.token)
        )
        x += apply_to_axes(positions[None], *(_cubic_matrix(self.grid, n) for n in (height, width)))
        first = tf.broadcast_to(token, [batch, 1, channels])
        return tf.concat([first, tf.reshape(x, [batch, height * width, channels])], axis=1)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[1] and shape[2] and shape[1] * shape[2] + 1, shape[3])


@register
class ToMap(keras.layers.Layer):
    """`[tokens, patches]` to the patches' tokens as a map."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        tokens, patches = inputs
        return tf.reshape(tokens[:, 1:], [side(patches, axis) for axis in range(4)])

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return shapes[1]


@register
class FirstToken(keras.layers.Layer):
    """The token for the whole picture, as a map of one pixel."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return tokens[:, :1, None]

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], 1, 1, shape[2])


@register
class SelfAttention(keras.layers.Layer):
    """Attention alone, from each token's query, key and value side by side."""

    def __init__(self, heads: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def call(self, x: tf.Tensor) -> tf.Tensor:
        batch, count, channels = side(x, 0), side(x, 1), x.shape[2] // 3
        by_head = tf.reshape(x, [batch, count, 3, self.heads, depth := channels // self.heads])
        queries, keys, values = tf.unstack(tf.transpose(by_head, [2, 0, 3, 1, 4]))
        shares = tf.nn.softmax(tf.matmul(queries * depth**-0.5, keys, transpose_b=True))
        mixed = tf.transpose(tf.matmul(shares, values), [0, 2, 1, 3])
        return tf.reshape(mixed, [batch, count, channels])

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (*shape[:2], shape[2] and shape[2] // 3)


@register
class ChannelScale(keras.layers.Layer):
    """A learned factor for each channel."""

    def __init__(self, first: float, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.first = first

    def build(self, shape: Shape) -> None:
        first = keras.initializers.Constant(self.first)
        self.gamma = self.add_weight(name="gamma", shape=shape[-1:], initializer=first)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * tf.cast(tf.convert_to_tensor(self.gamma), x.dtype)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape
