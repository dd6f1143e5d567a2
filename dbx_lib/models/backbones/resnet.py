"""ResNet-18 to 101 (He et al., 2016), which may be dilated, and PyTorch's weights for them.

Only stock Keras layers are used. Their names are stored in checkpoints, so they must not change.
"""

import re
from typing import TYPE_CHECKING, Literal

import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.models import base
from dbx_lib.models.backbones.from_torch import NORM_NAMES, is_ours
from dbx_lib.models.base import Family, Features, ShapeSettings, Weights

if TYPE_CHECKING:
    from keras import KerasTensor

ResNetName = Literal["resnet18", "resnet34", "resnet50", "resnet101"]
# Blocks in each stage, and convolutions in each block.
_LAYOUTS = {
    "resnet18": ((2, 2, 2, 2), 2),
    "resnet34": ((3, 4, 6, 3), 2),
    "resnet50": ((3, 4, 6, 3), 3),
    "resnet101": ((3, 4, 23, 3), 3),
}
# Channels and kernel size of each convolution.
_STEMS = {"plain": [(64, 7)], "deep": [(32, 3), (32, 3), (64, 3)], "small": [(64, 3)]}
# PyTorch's names for the stem's convolutions and norms, in order.
_TORCH_PLAIN_STEM = ("conv1", "bn1")
_TORCH_DEEP_STEM = ("conv1.0", "conv1.1", "conv1.3", "conv1.4", "conv1.6", "bn1")
_TORCH_SHORTCUT = {"downsample.0": "shortcut_conv", "downsample.1": "shortcut_norm"}


def _features(settings: ShapeSettings, images: "KerasTensor") -> Features:
    """The stem's output, before it is pooled, and each of the four stages'."""
    from keras import layers

    from dbx_lib.models.blocks import Style, frozen_if_asked

    # A segmentation head keeps its `activation` to itself.
    style = Style(settings, None if settings.is_spatial else settings.activation)
    x = layers.Rescaling(*base.standardisation(images.shape[-1]), name="scaling")(images)
    reduction = 1 if settings.stem == "small" else 2
    for number, (channels, size) in enumerate(_STEMS[settings.stem], 1):
        stride = reduction if number == 1 else 1
        x = style.conv_norm_act(x, f"stem_{{}}{number}", settings.scaled(channels), size, stride)
    features = [(reduction, x)]
    if reduction > 1:
        x = layers.ZeroPadding2D(1, name="stem_pool_pad")(x)
        x, reduction = layers.MaxPooling2D(3, strides=2, name="stem_pool")(x), 4

    (blocks, convolutions), dilation = _LAYOUTS[settings.backbone_name], 1
    for stage, count in enumerate(blocks):
        channels = settings.scaled(64 * 2**stage)
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            # A convolution that loses its stride keeps the earlier dilation, so the dilated network
            # computes the strided one's features at more places, and pretrained weights stay right.
            earlier = dilation
            if stride > 1 and 4 * 2**stage > settings.output_stride:
                stride, dilation = 1, dilation * 2
            name, reduction = f"stage{stage + 1}_block{block + 1}", reduction * stride
            if convolutions == 3:
                y = style.conv_norm_act(x, name + "_{}1", channels, 1)
                y = style.conv_norm_act(y, name + "_{}2", channels, 3, stride, dilation=earlier)
                y = style.conv_norm(y, name + "_{}3", channels * 4, 1)
            else:
                y = style.conv_norm_act(x, name + "_{}1", channels, 3, stride, dilation=earlier)
                y = style.conv_norm(y, name + "_{}2", channels, 3, dilation=dilation)
            depth = (sum(blocks[:stage]) + block) / (sum(blocks) - 1)
            if rate := depth * (settings.stochastic_depth or 0):
                y = layers.Dropout(rate, noise_shape=(None, 1, 1, 1), name=f"{name}_drop")(y)
            if stride > 1 or x.shape[-1] != y.shape[-1]:
                x = style.conv_norm(x, name + "_shortcut_{}", y.shape[-1], 1, stride)
            x = style.activate(layers.Add(name=f"{name}_add")([x, y]), f"{name}_out")
        features.append((reduction, x))
    return frozen_if_asked(settings, images, features)


def _from_torch(state: Weights) -> Weights:
    """Rename and transpose a timm or torchvision ResNet's state dict."""
    theirs = _TORCH_DEEP_STEM if "conv1.0.weight" in state else _TORCH_PLAIN_STEM
    ours = (f"stem_{kind}{number}" for number in (1, 2, 3) for kind in ("conv", "norm"))
    outer_layers = dict(zip(theirs, ours, strict=False), fc="logits")
    converted = {}
    for key, value in state.items():
        module, _, variable = key.removeprefix("module.").rpartition(".")
        if variable == "num_batches_tracked":
            continue
        layer = outer_layers.get(module, module)
        if block := re.fullmatch(r"layer(\d)\.(\d+)\.(.+)", module):
            part = _TORCH_SHORTCUT.get(block[3], block[3].replace("bn", "norm"))
            layer = f"stage{block[1]}_block{int(block[2]) + 1}_{part}"
        if value.ndim > 1:  # (out, in, *space) to (*space, in, out)
            variable, value = "kernel", np.moveaxis(value, (1, 0), (-2, -1))
        elif layer != "logits":
            variable = NORM_NAMES.get(variable, variable)
        converted[f"{layer}/{variable}"] = np.ascontiguousarray(value, np.float32)
    return converted


def _adapt_weights(weights: Weights, settings: ShapeSettings, origin: str) -> Weights:
    if not is_ours(weights):
        weights = _from_torch(weights)

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(f"{pattern}/kernel", name)) for name in weights)

    # A U-Net with `levels` has only the first stages, which several depths may share.
    blocks = tuple(filter(None, (count(rf"stage{n}_block\d+_conv1") for n in range(1, 5))))
    fitting = [
        name
        for name, (known, convolutions) in _LAYOUTS.items()
        if blocks
        and known[: len(blocks)] == blocks
        and convolutions == count(r"stage1_block1_conv\d")
    ]
    depth = (
        settings.backbone_name if settings.backbone_name in fitting else next(iter(fitting), None)
    )
    if depth is None:
        raise InputError(
            f"{origin} does not hold a ResNet-18, 34, 50 or 101 in timm's or torchvision's naming. "
            "Use weights such as timm/resnet50.a1_in1k. For those of Keras' "
            "networks, name the model keras_resnet50 or keras_resnet101."
        )
    stem = "deep" if count(r"stem_conv\d") > 1 else "plain"
    if stem == "plain" and len(weights.get("stem_conv1/kernel", ())) == 3:
        stem = "small"
    channels = weights["stage1_block1_conv1/kernel"].shape[-1]
    if (depth, stem, channels) != (settings.backbone_name, settings.stem, settings.scaled(64)):
        raise InputError(
            f"{origin} holds a {depth} with stem: {stem} and width: {channels / 64:g}, but the "
            f"model is a {settings.backbone_name} with stem: {settings.stem} and width: "
            f"{settings.width:g}. Make them agree."
        )
    return weights


FAMILY = Family(
    names=tuple(_LAYOUTS),
    features=_features,
    usual_hub_id="timm/{}.a1_in1k".format,
    adapt_weights=_adapt_weights,
)
