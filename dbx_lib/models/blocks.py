"""The layers that backbones and heads share, in the style that the settings ask for."""

from typing import Any

import keras
from keras import layers

from dbx_lib.errors import InputError
from dbx_lib.models.base import BackboneSettings


def _find(table: Any, kind: str, name: str, examples: str) -> Any:
    try:
        return table.get(name)
    except (ValueError, TypeError):
        raise InputError(f"Keras has no {kind} '{name}'. Use one such as {examples}.") from None


def find_activation(name: str) -> Any:
    return _find(keras.activations, "activation", name, "relu, gelu or silu")


def make_initializer(name: str) -> Any:
    """A new one for each layer: one that is used twice draws the same numbers twice."""
    if name == "he_fan_out":
        return keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    return _find(keras.initializers, "initializer", name, "he_normal, he_fan_out or glorot_uniform")


class Style:
    def __init__(self, settings: BackboneSettings, activation: str | None) -> None:
        self.activation = find_activation(activation or "relu")
        self.initializer = settings.initializer or "he_normal"
        momentum = settings.batch_norm_momentum
        self.momentum = 0.9 if momentum is None else momentum  # Keras' 0.99 lags in short runs

    def norm(self, x: Any, name: str) -> Any:
        # PyTorch's epsilon, which the pretrained weights need.
        return layers.BatchNormalization(momentum=self.momentum, epsilon=1e-5, name=name)(x)

    def activate(self, x: Any, name: str) -> Any:
        return layers.Activation(self.activation, name=name)(x)

    def conv_norm(
        self, x: Any, name: str, channels: int, size: int, stride: int = 1, *, dilation: int = 1
    ) -> Any:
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

    def conv_norm_act(self, x: Any, name: str, *sizes: int, dilation: int = 1) -> Any:
        return self.activate(self.conv_norm(x, name, *sizes, dilation=dilation), name.format("act"))
