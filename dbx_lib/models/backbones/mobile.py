"""MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le, 2019), with timm's weights.

Keras' own pad their strided layers on one side only, so those weights do not fit them.
"""

from typing import TYPE_CHECKING, NamedTuple

from dbx_lib.models.backbones.from_torch import convert_state, is_ours
from dbx_lib.models.base import (
    TOP,
    WHOLE,
    Family,
    Features,
    ShapeSettings,
    Weights,
    standardisation,
)

if TYPE_CHECKING:
    from keras import KerasTensor

    from dbx_lib.models.blocks import Style


class _Stage(NamedTuple):
    kernel: int
    stride: int
    channels: int
    expanded: tuple[int, ...]  # each block's inner channels
    squeezed: tuple[int, ...] = ()  # each block's in its squeeze and excitation, if it has one
    is_relu: bool = False


class _Variant(NamedTuple):
    hub_id: str
    stem: int
    activation: str
    gate: tuple[str, str]  # the two activations of a squeeze and excitation
    stages: tuple[_Stage, ...]
    last_map: int | None  # channels of a last stage of one convolution, which precedes the pooling


_TOP_CHANNELS = 1280
_VARIANTS = {
    "mobilenetv3_large": _Variant(
        "timm/mobilenetv3_large_100.ra_in1k",
        16,
        "hard_silu",
        ("relu", "hard_sigmoid"),
        (
            _Stage(3, 1, 16, (16,), is_relu=True),
            _Stage(3, 2, 24, (64, 72), is_relu=True),
            _Stage(5, 2, 40, (72, 120, 120), (24, 32, 32), is_relu=True),
            _Stage(3, 2, 80, (240, 200, 184, 184)),
            _Stage(3, 1, 112, (480, 672), (120, 168)),
            _Stage(5, 2, 160, (672, 960, 960), (168, 240, 240)),
        ),
        960,
    ),
    "efficientnet_b0": _Variant(
        "timm/efficientnet_b0.ra_in1k",
        32,
        "silu",
        ("silu", "sigmoid"),
        (
            _Stage(3, 1, 16, (32,), (8,)),
            _Stage(3, 2, 24, (96, 144), (4, 6)),
            _Stage(5, 2, 40, (144, 240), (6, 10)),
            _Stage(3, 2, 80, (240, 480, 480), (10, 20, 20)),
            _Stage(5, 1, 112, (480, 672, 672), (20, 28, 28)),
            _Stage(5, 2, 192, (672, 1152, 1152, 1152), (28, 48, 48, 48)),
            _Stage(3, 1, 320, (1152,), (48,)),
        ),
        None,
    ),
}
_BLOCK = r"blocks\.(\d)\.(\d+)\."
_TORCH_LAYERS = {
    "conv_stem": "stem_conv1",
    "bn1": "stem_norm1",
    # The first block does not expand, so its layers are numbered differently.
    r"blocks\.0\.0\.bn1": "stage1_block1_norm2",
    r"blocks\.0\.0\.conv_pw": "stage1_block1_conv3",
    r"blocks\.0\.0\.bn2": "stage1_block1_norm3",
    _BLOCK + "conv(?:_pw)?": "stage{}_block{}_conv1",
    _BLOCK + "conv_dw": "stage{}_block{}_depthwise",
    _BLOCK + "conv_pwl": "stage{}_block{}_conv3",
    **{f"{_BLOCK}bn{n}": f"stage{{}}_block{{}}_norm{n}" for n in (1, 2, 3)},
    _BLOCK + r"se\.conv_(\w+)": "stage{}_block{}_{}_conv",
    "conv_head": f"{TOP}_conv",
    "bn2": f"{TOP}_norm",
    "classifier": "logits",
}


def _excite(
    x: "KerasTensor", name: str, channels: int, activations: tuple[str, str]
) -> "KerasTensor":
    from keras import layers

    y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_squeeze")(x)
    y = layers.Conv2D(channels, 1, activation=activations[0], name=f"{name}_reduce_conv")(y)
    y = layers.Conv2D(x.shape[-1], 1, activation=activations[1], name=f"{name}_expand_conv")(y)
    return layers.Multiply(name=f"{name}_excite")([x, y])


def _features(settings: ShapeSettings, images: "KerasTensor") -> Features:
    """The last map at each of the five resolutions."""
    from keras import layers

    from dbx_lib.models.blocks import Style, frozen_if_asked, residual

    variant = _VARIANTS[settings.backbone_name]
    chosen = not settings.is_spatial and settings.activation
    usual, relu = (Style(settings, chosen or own) for own in (variant.activation, "relu"))
    x = layers.Rescaling(*standardisation(images.shape[-1]), name="scaling")(images)
    x = usual.conv_norm_act(x, "stem_{}1", settings.scaled(variant.stem), 3, 2)
    features, reduction, dilation = [], 2, 1
    done, total = 0, sum(len(stage.expanded) for stage in variant.stages)
    for number, stage in enumerate(variant.stages, 1):
        style = relu if stage.is_relu else usual
        features += [(reduction, x)] * (stage.stride > 1)
        for block, expanded in enumerate(stage.expanded):
            name = f"stage{number}_block{block + 1}"
            stride, earlier = 1 if block else stage.stride, dilation
            if stride > 1 and reduction >= settings.output_stride:  # as in the ResNets
                stride, dilation = 1, dilation * 2
            reduction *= stride
            y = x
            if number > 1:
                y = style.conv_norm_act(x, name + "_{}1", settings.scaled(expanded), 1)
            y = style.depthwise(y, f"{name}_depthwise", stage.kernel, stride, earlier)
            y = style.activate(style.norm(y, f"{name}_norm2"), f"{name}_act2")
            if stage.squeezed:
                y = _excite(y, name, settings.scaled(stage.squeezed[block]), variant.gate)
            y = style.conv_norm(y, name + "_{}3", settings.scaled(stage.channels), 1)
            if block or (number == 1 and variant.stem == stage.channels):
                y = residual(x, y, name, done / total * (settings.stochastic_depth or 0))
            x, done = y, done + 1
    if variant.last_map:
        name = f"stage{len(variant.stages) + 1}_block1_{{}}1"
        x = usual.conv_norm_act(x, name, settings.scaled(variant.last_map), 1)
    features.append((reduction, x))
    if not settings.is_spatial:
        features.append((WHOLE, _top(x, variant, usual, settings.scaled(_TOP_CHANNELS))))
    return frozen_if_asked(settings, images, features)


def _top(x: "KerasTensor", variant: _Variant, style: "Style", channels: int) -> "KerasTensor":
    from keras import layers

    pool = layers.GlobalAveragePooling2D(keepdims=True, name=f"{TOP}_pool")
    if variant.last_map:
        return style.activate(layers.Conv2D(channels, 1, name=f"{TOP}_conv")(pool(x)), f"{TOP}_act")
    return pool(style.conv_norm_act(x, TOP + "_{}", channels, 1))


def _usual_weights(name: str) -> str:
    return _VARIANTS[name].hub_id


def _adapt_weights(weights: Weights, settings: ShapeSettings, origin: str) -> Weights:
    usual = _usual_weights(settings.backbone_name)
    return weights if is_ours(weights) else convert_state(weights, _TORCH_LAYERS, origin, usual)


FAMILY = Family(
    names=tuple(_VARIANTS),
    features=_features,
    usual_hub_id=_usual_weights,
    adapt_weights=_adapt_weights,
)
