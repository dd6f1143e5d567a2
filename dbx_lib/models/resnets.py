"""ResNet-18 to 101 (He et al., 2016), as a classifier or a dilated backbone.

Only stock Keras layers are used. Their names are stored in checkpoints, so they must not change.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from dbx_lib.errors import InputError
from dbx_lib.models.pretrained import Weights, fetch_weights, scaled
from dbx_lib.models.settings import RESNET_LAYOUTS, OutputStride, PSPNet, ResNet, ResNetName, Stem

Shape = Sequence[int | None]

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def resnet(
    input_shape: Shape,
    num_classes: int,
    *,
    backbone: ResNetName = "resnet50",
    weights: str | None = None,
    freeze_backbone: bool = False,
    output_stride: OutputStride = 32,
    stem: Stem = "plain",
    width: float = 1.0,
) -> keras.Model:
    """A classifier. Pretrained weights keep their last layer if it has `num_classes` outputs."""
    settings = ResNet(
        name=backbone,
        weights=weights,
        freeze_backbone=freeze_backbone,
        output_stride=output_stride,
        stem=stem,
        width=width,
    )
    return build_resnet(settings, input_shape, num_classes, fetch_weights(settings))


def build_resnet(
    settings: ResNet, input_shape: Shape, num_classes: int, pretrained: Weights | None
) -> keras.Model:
    images, stages = build_backbone(settings, input_shape, pretrained)
    head = layers.Dense(num_classes, name="logits")
    logits = head(layers.GlobalAveragePooling2D(name="pool")(stages[-1]))
    if pretrained and len(pretrained.get("logits/bias", ())) == num_classes:
        _load(head, pretrained)
    return keras.Model(images, logits, name=settings.name)


def build_backbone(
    settings: ResNet | PSPNet, input_shape: Shape, pretrained: Weights | None
) -> tuple[Any, list[Any]]:
    """The input tensor and the output of each of the four stages."""
    if len(input_shape) not in (2, 3) or tuple(input_shape[2:]) not in ((), (3,)):
        raise InputError(f"input_shape must be (height, width, 3), not {tuple(input_shape)}.")
    images = keras.Input((*input_shape[:2], 3), name="images")
    x = layers.Rescaling(
        scale=[1 / (255 * deviation) for deviation in _IMAGENET_DEVIATION],
        offset=[-m / d for m, d in zip(_IMAGENET_MEAN, _IMAGENET_DEVIATION, strict=True)],
        name="scaling",
    )(images)
    x = _stem(x, settings)
    blocks, convolutions = RESNET_LAYOUTS[settings.backbone]
    stages = []
    for stage, plan in enumerate(plan_stages(blocks, settings.output_stride)):
        channels = scaled(64 * 2**stage, settings.width)
        for block, (stride, dilations) in enumerate(plan):
            name = f"stage{stage + 1}_block{block + 1}"
            x = _block(x, name, channels, stride, dilations, bottleneck=convolutions == 3)
        stages.append(x)
    for layer in keras.Model(images, x).layers:
        if pretrained:
            _load(layer, pretrained)
        if settings.freeze_backbone:
            layer.trainable = False
    return images, stages


def plan_stages(
    blocks: Sequence[int], output_stride: int
) -> list[list[tuple[int, tuple[int, int]]]]:
    """By stage and block: the stride, and the dilation of the first and later 3x3 convolutions.

    A convolution that loses its stride keeps the earlier dilation, so the dilated network computes
    the strided one's features at more places, and pretrained weights stay right.
    """
    stages, reduction, dilation = [], 4, 1
    for stage, count in enumerate(blocks):
        stride, first = (1 if stage == 0 else 2), dilation
        if reduction * stride > output_stride:
            stride, dilation = 1, dilation * 2
        reduction *= stride
        stages.append([(stride, (first, dilation))] + [(1, (dilation, dilation))] * (count - 1))
    return stages


def batch_norm(name: str) -> layers.Layer:
    # PyTorch's constants: the pretrained weights need this epsilon, and short runs this momentum.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)


def conv_norm(
    x: Any,
    name: str,
    channels: int,
    size: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    activation: str | None = "relu",
) -> Any:
    """Convolution, batch norm and activation. `name` has a `{}` for the kind of layer."""
    if stride > 1 and size > 1:  # "same" would pad one side only, unlike the pretrained network
        x = layers.ZeroPadding2D(size // 2, name=name.format("pad"))(x)
    x = layers.Conv2D(
        channels,
        size,
        strides=stride,
        dilation_rate=dilation,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer="he_normal",
        name=name.format("conv"),
    )(x)
    x = batch_norm(name.format("norm"))(x)
    return layers.Activation(activation, name=name.format("act"))(x) if activation else x


def _stem(x: Any, settings: ResNet | PSPNet) -> Any:
    shapes = [(64, 7)] if settings.stem == "plain" else [(32, 3), (32, 3), (64, 3)]
    for number, (channels, size) in enumerate(shapes, 1):
        channels = scaled(channels, settings.width)
        x = conv_norm(x, f"stem_{{}}{number}", channels, size, stride=2 if number == 1 else 1)
    x = layers.ZeroPadding2D(1, name="stem_pool_pad")(x)
    return layers.MaxPooling2D(3, strides=2, name="stem_pool")(x)


def _block(
    x: Any, name: str, channels: int, stride: int, dilations: tuple[int, int], *, bottleneck: bool
) -> Any:
    first, later = dilations
    if bottleneck:
        y = conv_norm(x, name + "_{}1", channels, 1)
        y = conv_norm(y, name + "_{}2", channels, 3, stride=stride, dilation=first)
        y = conv_norm(y, name + "_{}3", channels * 4, 1, activation=None)
    else:
        y = conv_norm(x, name + "_{}1", channels, 3, stride=stride, dilation=first)
        y = conv_norm(y, name + "_{}2", channels, 3, dilation=later, activation=None)
    if stride > 1 or x.shape[-1] != y.shape[-1]:
        x = conv_norm(x, name + "_shortcut_{}", y.shape[-1], 1, stride=stride, activation=None)
    return layers.Activation("relu", name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, y]))


def _load(layer: layers.Layer, pretrained: Weights) -> None:
    for variable in layer.weights:
        name = f"{layer.name}/{variable.name}"
        if name not in pretrained or pretrained[name].shape != tuple(variable.shape):
            raise InputError(
                f"The pretrained weights have no {name} of shape {tuple(variable.shape)}. "
                "Use the weights of a standard ResNet, such as timm/resnet50.a1_in1k."
            )
        variable.assign(pretrained[name])
