"""PSPNet (Zhao et al., 2017) on a dilated ResNet."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from dbx_lib.errors import InputError
from dbx_lib.models.pretrained import Weights, fetch_weights, scaled
from dbx_lib.models.pyramid import AdaptiveAveragePooling, PyramidFusion, ResizeLike
from dbx_lib.models.resnets import Shape, batch_norm, build_backbone, conv_norm
from dbx_lib.models.settings import OutputStride, PSPNet, ResNetName, Stem


def pspnet(
    input_shape: Shape,
    num_classes: int,
    *,
    backbone: ResNetName = "resnet50",
    weights: str | None = None,
    freeze_backbone: bool = False,
    output_stride: OutputStride = 8,
    stem: Stem = "plain",
    width: float = 1.0,
    bins: Sequence[int] = (1, 2, 3, 6),
    head_channels: int = 512,
    kernel_size: int = 3,
    activation: str = "relu",
    dropout: float = 0.1,
    auxiliary_head: bool = False,
) -> keras.Model:
    """Logits as high and wide as the input, whose sides may be None.

    With `auxiliary_head` the model returns `[logits, auxiliary logits]`.
    """
    settings = PSPNet(
        backbone=backbone,
        weights=weights,
        freeze_backbone=freeze_backbone,
        output_stride=output_stride,
        stem=stem,
        width=width,
        bins=tuple(bins),
        head_channels=head_channels,
        kernel_size=kernel_size,
        activation=activation,
        dropout=dropout,
        auxiliary_head=auxiliary_head,
    )
    return build_pspnet(settings, input_shape, num_classes, fetch_weights(settings))


def build_pspnet(
    settings: PSPNet, input_shape: Shape, num_classes: int, pretrained: Weights | None
) -> keras.Model:
    activation, channels = settings.activation, scaled(settings.head_channels, settings.width)
    try:
        keras.activations.get(activation)
    except (ValueError, TypeError):
        raise InputError(
            f"Keras has no activation '{activation}'. Use one such as relu, gelu or silu."
        ) from None
    images, stages = build_backbone(settings, input_shape, pretrained)

    def classify(x: Any, name: str) -> Any:
        x = layers.Dropout(settings.dropout, name=f"{name}_dropout")(x)
        small = keras.initializers.RandomNormal(stddev=0.01)
        x = layers.Conv2D(num_classes, 1, kernel_initializer=small, name=f"{name}_classifier")(x)
        return ResizeLike(name=f"{name}_logits")([x, images])

    branches = []
    for bins in settings.bins:
        x = AdaptiveAveragePooling(bins, name=f"pyramid{bins}_pool")(stages[3])
        branches.append(conv_norm(x, f"pyramid{bins}_{{}}", channels, 1, activation=activation))
    x = PyramidFusion(channels, settings.kernel_size, name="fusion_conv")([stages[3], *branches])
    x = layers.Activation(activation, name="fusion_act")(batch_norm("fusion_norm")(x))
    logits = classify(x, "main")
    if not settings.auxiliary_head:
        return keras.Model(images, logits, name="pspnet")
    x = conv_norm(stages[2], "auxiliary_{}", max(1, channels // 2), 3, activation=activation)
    return keras.Model(images, [logits, classify(x, "auxiliary")], name="pspnet")
