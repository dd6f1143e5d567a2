"""The layers that backbones and heads share, in the style that the settings ask for."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras import KerasTensor, layers

from dbx_lib.errors import InputError
from dbx_lib.models.base import BackboneSettings, Features

Length: TypeAlias = int | tf.Tensor  # a tensor where it is known only once the graph runs
Shape = tuple[int | None, ...]
Activation = Callable[[tf.Tensor], tf.Tensor]


def side(x: tf.Tensor, axis: int) -> Length:
    """Static where it is known, so that the matrices become constants."""
    return x.shape[axis] if x.shape[axis] is not None else tf.shape(x)[axis]


def apply_to_axes(x: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Multiply the height of (batch, height, width, channels) by `rows`, its width by `columns`."""
    batch, height, width, channels = (side(x, axis) for axis in range(4))
    x = tf.matmul(tf.cast(rows, x.dtype), tf.reshape(x, [batch, height, width * channels]))
    x = tf.reshape(x, [batch, side(rows, 0), width, channels])
    return tf.matmul(tf.cast(columns, x.dtype), x)


def _find(table: ModuleType, kind: str, name: str, examples: str) -> Any:
    try:
        return table.get(name)
    except (ValueError, TypeError):
        raise InputError(f"Keras has no {kind} '{name}'. Use one such as {examples}.") from None


def find_activation(name: str) -> Activation:
    return _find(keras.activations, "activation", name, "relu, gelu or silu")


def make_initializer(name: str) -> keras.Initializer:
    """A new one for each layer: one that is used twice draws the same numbers twice."""
    if name == "he_fan_out":
        return keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    return _find(keras.initializers, "initializer", name, "he_normal, he_fan_out or glorot_uniform")


def frozen_if_asked(
    settings: BackboneSettings, images: KerasTensor, features: Features
) -> Features:
    if settings.freeze_backbone:
        source = keras.utils.get_source_inputs(images)
        for layer in keras.Model(source, [feature_map for _, feature_map in features]).layers:
            layer.trainable = False
    return features


def residual(x: KerasTensor, branch: KerasTensor, name: str, drop_rate: float) -> KerasTensor:
    """In training, each example loses the branch at `drop_rate`."""
    if drop_rate:
        shape = (None, *[1] * (len(branch.shape) - 1))
        branch = layers.Dropout(drop_rate, noise_shape=shape, name=f"{name}_drop")(branch)
    return layers.Add(name=f"{name}_add")([x, branch])


def dense(
    x: KerasTensor,
    name: str,
    units: int,
    settings: BackboneSettings,
    activation: Activation | None = None,
) -> KerasTensor:
    """As ConvNeXt and the transformers start theirs."""
    first = settings.initializer and make_initializer(settings.initializer)
    first = first or keras.initializers.TruncatedNormal(stddev=0.02)
    return layers.Dense(units, activation, kernel_initializer=first, name=name)(x)


class Style:
    def __init__(self, settings: BackboneSettings, activation: str | None) -> None:
        self.activation = find_activation(activation or "relu")
        self.initializer = settings.initializer or "he_normal"
        momentum = settings.batch_norm_momentum
        self.momentum = 0.9 if momentum is None else momentum  # Keras' 0.99 lags in short runs

    def norm(self, x: KerasTensor, name: str) -> KerasTensor:
        # PyTorch's epsilon, which the pretrained weights need.
        return layers.BatchNormalization(momentum=self.momentum, epsilon=1e-5, name=name)(x)

    def activate(self, x: KerasTensor, name: str) -> KerasTensor:
        return layers.Activation(self.activation, name=name)(x)

    def conv_norm(
        self,
        x: KerasTensor,
        name: str,
        channels: int,
        size: int,
        stride: int = 1,
        *,
        dilation: int = 1,
    ) -> KerasTensor:
        """Convolution and batch norm. `name` has a `{}` for the kind of layer."""
        if stride > 1 and size > 1:  # "same" would pad one side only, unlike the pretrained network
            x = layers.ZeroPadding2D(size // 2, name=name.format("pad"))(x)
        x = layers.Conv2D(
            channels,
            size,
            strides=stride,
            dilation_rate=dilation,
            padding="same" if stride == 1 else "valid",
            use_bias=False,
            kernel_initializer=make_initializer(self.initializer),
            name=name.format("conv"),
        )(x)
        return self.norm(x, name.format("norm"))

    def depthwise(
        self, x: KerasTensor, name: str, size: int, stride: int = 1, dilation: int = 1
    ) -> KerasTensor:
        if stride > 1:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
        return layers.DepthwiseConv2D(
            size,
            strides=stride,
            dilation_rate=dilation,
            padding="same" if stride == 1 else "valid",
            use_bias=False,
            depthwise_initializer=keras.initializers.RandomNormal(stddev=2**0.5 / size),
            name=name,
        )(x)

    def conv_norm_act(
        self, x: KerasTensor, name: str, *sizes: int, dilation: int = 1
    ) -> KerasTensor:
        return self.activate(self.conv_norm(x, name, *sizes, dilation=dilation), name.format("act"))
