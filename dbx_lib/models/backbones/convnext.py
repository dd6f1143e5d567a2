"""ConvNeXt (Liu et al., 2022), which may be dilated, and timm's weights for it.

Keras' own takes a grouped convolution for the depthwise one, which is far slower on a CPU.
"""

from typing import TYPE_CHECKING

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

# The first stage's channels, the blocks in each stage, and the usual weights.
_VARIANTS = {
    "convnext_atto": (40, (2, 2, 6, 2), "timm/convnext_atto.d2_in1k"),
    "convnext_tiny": (96, (3, 3, 9, 3), "timm/convnext_tiny.fb_in22k_ft_in1k"),
}
_BLOCK = r"stages\.(\d)\.blocks\.(\d+)"
_TORCH_LAYERS = {
    r"stem\.0": "stem_conv1",
    r"stem\.1": "stem_norm1",
    r"stages\.(\d)\.downsample\.0": "stage{}_down_norm",
    r"stages\.(\d)\.downsample\.1": "stage{}_down_conv",
    _BLOCK: "stage{}_block{}_scale",
    _BLOCK + r"\.conv_dw": "stage{}_block{}_depthwise",
    _BLOCK + r"\.norm": "stage{}_block{}_norm",
    _BLOCK + r"\.mlp\.(fc\d)": "stage{}_block{}_{}",
    r"head\.norm": f"{TOP}_norm",
    r"head\.fc": "logits",
}


def _features(settings: ShapeSettings, images: "KerasTensor") -> Features:
    from keras import layers

    from dbx_lib.models.blocks import dense, find_activation, frozen_if_asked, residual
    from dbx_lib.models.tokens import ChannelScale

    def norm(x: "KerasTensor", name: str) -> "KerasTensor":
        return layers.LayerNormalization(epsilon=1e-6, name=name)(x)

    first, blocks, _ = _VARIANTS[settings.backbone_name]
    activation = find_activation((not settings.is_spatial and settings.activation) or "gelu")
    x = layers.Rescaling(*standardisation(images.shape[-1]), name="scaling")(images)
    x = layers.Conv2D(settings.scaled(first), 4, 4, "same", name="stem_conv1")(x)
    x = norm(x, "stem_norm1")
    features, reduction, dilation = [], 4, 1
    for stage, count in enumerate(blocks):
        channels, name = settings.scaled(first * 2**stage), f"stage{stage + 1}"
        if stage:
            stride = 2 if reduction < settings.output_stride else 1
            down = layers.Conv2D(
                channels, 2, stride, "same", dilation_rate=dilation, name=f"{name}_down_conv"
            )
            x = down(norm(x, f"{name}_down_norm"))
            reduction, dilation = reduction * stride, dilation * 2 // stride
        for block in range(count):
            own = f"{name}_block{block + 1}"
            y = layers.DepthwiseConv2D(
                7, padding="same", dilation_rate=dilation, name=f"{own}_depthwise"
            )(x)
            y = dense(norm(y, f"{own}_norm"), f"{own}_fc1", 4 * channels, settings, activation)
            y = ChannelScale(1e-6, name=f"{own}_scale")(dense(y, f"{own}_fc2", channels, settings))
            depth = (sum(blocks[:stage]) + block) / (sum(blocks) - 1)
            x = residual(x, y, own, depth * (settings.stochastic_depth or 0))
        features.append((reduction, x))
    if not settings.is_spatial:
        pooled = layers.GlobalAveragePooling2D(keepdims=True, name=f"{TOP}_pool")(x)
        features.append((WHOLE, norm(pooled, f"{TOP}_norm")))
    return frozen_if_asked(settings, images, features)


def _usual_weights(name: str) -> str:
    return _VARIANTS[name][2]


def _adapt_weights(weights: Weights, settings: ShapeSettings, origin: str) -> Weights:
    usual = _usual_weights(settings.backbone_name)
    return weights if is_ours(weights) else convert_state(weights, _TORCH_LAYERS, origin, usual)


FAMILY = Family(
    names=tuple(_VARIANTS),
    features=_features,
    usual_hub_id=_usual_weights,
    adapt_weights=_adapt_weights,
)
