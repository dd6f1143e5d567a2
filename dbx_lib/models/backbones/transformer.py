"""ViT (Dosovitskiy et al., 2021) and DINOv2 (Oquab et al., 2024), with their makers' weights."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.models import base
from dbx_lib.models.backbones.from_torch import convert_state, is_ours
from dbx_lib.models.base import TOP, WHOLE, Family, Features, ShapeSettings, Weights

if TYPE_CHECKING:
    from keras import KerasTensor


class _Variant(NamedTuple):
    hub_id: str
    channels: int
    patch: int
    grid: int  # of the positions that it was pretrained with
    is_dino: bool


_VARIANTS = {
    "dinov2_small": _Variant("facebook/dinov2-small", 384, 14, 37, is_dino=True),
    "dinov2_base": _Variant("facebook/dinov2-base", 768, 14, 37, is_dino=True),
    "vit_base": _Variant("google/vit-base-patch16-224", 768, 16, 14, is_dino=False),
}
_BLOCKS, _TAPPED_EVERY, _HEAD_CHANNELS = 12, 3, 64
_BLOCK = r"encoder\.layer\.(\d+)\."
_TORCH_LAYERS = {
    r"embeddings\.patch_embeddings\.projection": "stem_conv1",
    _BLOCK + "(?:norm1|layernorm_before)": "stage1_block{}_norm1",
    _BLOCK + r"attention\.attention\.(query|key|value)": "stage1_block{}_{}",
    _BLOCK + r"attention\.output\.dense": "stage1_block{}_mix",
    _BLOCK + "layer_(scale\\d)": "stage1_block{}_{}",
    _BLOCK + "(?:norm2|layernorm_after)": "stage1_block{}_norm2",
    _BLOCK + r"(?:mlp\.fc1|intermediate\.dense)": "stage1_block{}_fc1",
    _BLOCK + r"(?:mlp\.fc2|output\.dense)": "stage1_block{}_fc2",
    "layernorm": f"stage1_block{_BLOCKS}_last_norm",
    "classifier": "logits",
}


def _features(settings: ShapeSettings, images: "KerasTensor") -> Features:
    """Every third block's patches. Only the last are normalised, as the original has them."""
    from keras import layers

    from dbx_lib.models import tokens
    from dbx_lib.models.blocks import dense, find_activation, frozen_if_asked, residual

    variant = _VARIANTS[settings.backbone_name]
    channels = settings.scaled(variant.channels)
    heads = math.gcd(channels, max(1, channels // _HEAD_CHANNELS))
    activation = find_activation((not settings.is_spatial and settings.activation) or "gelu")

    def norm(x: "KerasTensor", name: str) -> "KerasTensor":
        return layers.LayerNormalization(epsilon=1e-6 if variant.is_dino else 1e-12, name=name)(x)

    def add(x: "KerasTensor", y: "KerasTensor", block: int, half: int) -> "KerasTensor":
        if variant.is_dino:
            y = tokens.ChannelScale(1.0, name=f"stage1_block{block}_scale{half}")(y)
        rate = (block - 1) / (_BLOCKS - 1) * (settings.stochastic_depth or 0)
        return residual(x, y, f"stage1_block{block}_half{half}", rate)

    statistics = () if variant.is_dino else ([0.5] * 3,) * 2
    scaling = base.standardisation(images.shape[-1], *statistics)
    x = layers.Rescaling(*scaling, name="scaling")(images)
    x = tokens.FitPatches(variant.patch, name="stem_fit")(x)
    patches = layers.Conv2D(channels, variant.patch, variant.patch, name="stem_conv1")(x)
    x, features = tokens.ToTokens(variant.grid, name="stem_tokens")(patches), []
    for block in range(1, _BLOCKS + 1):
        name = f"stage1_block{block}"
        y = dense(norm(x, f"{name}_norm1"), f"{name}_qkv", 3 * channels, settings)
        y = tokens.SelfAttention(heads, name=f"{name}_attention")(y)
        x = add(x, dense(y, f"{name}_mix", channels, settings), block, 1)
        y = dense(norm(x, f"{name}_norm2"), f"{name}_fc1", 4 * channels, settings, activation)
        x = add(x, dense(y, f"{name}_fc2", channels, settings), block, 2)
        x = norm(x, f"stage1_block{_BLOCKS}_last_norm") if block == _BLOCKS else x
        if block % _TAPPED_EVERY == 0:
            features.append((variant.patch, tokens.ToMap(name=f"{name}_map")([x, patches])))
    if not settings.is_spatial:
        # DINOv2's own classifiers take the mean of the patches beside the first token.
        y = tokens.FirstToken(name=f"{TOP}_token")(x)
        if variant.is_dino:
            mean = layers.GlobalAveragePooling2D(keepdims=True, name=f"{TOP}_pool")(features[-1][1])
            y = layers.Concatenate(name=f"{TOP}_join")([y, mean])
        features.append((WHOLE, y))
    return frozen_if_asked(settings, images, features)


def _usual_weights(name: str) -> str:
    return _VARIANTS[name].hub_id


def _adapt_weights(weights: Weights, settings: ShapeSettings, origin: str) -> Weights:
    """From the names of Hugging Face's `transformers`."""
    if is_ours(weights):
        return weights
    usual = _usual_weights(settings.backbone_name)
    state = {key.removeprefix("vit.").removeprefix("dinov2."): v for key, v in weights.items()}
    state = {
        key: v for key, v in state.items() if not key.startswith(("pooler", "embeddings.mask"))
    }
    try:
        token, positions = (
            state.pop(f"embeddings.{key}")[0] for key in ("cls_token", "position_embeddings")
        )
        found = convert_state(state, _TORCH_LAYERS, origin, usual)
        for name in [name for name in found if "_query/" in name]:
            parts = (found.pop(name.replace("query", part)) for part in ("query", "key", "value"))
            found[name.replace("query", "qkv")] = np.concatenate([*parts], axis=-1)
    except KeyError as error:
        raise InputError(
            f"{origin} has no {error}. Use weights that are named like those of {usual}."
        ) from None
    grid = math.isqrt(len(positions) - 1)
    found["stem_tokens/token"] = (token[0] + positions[0]).astype(np.float32)
    found["stem_tokens/positions"] = (
        positions[-grid * grid :].reshape(grid, grid, -1).astype(np.float32)
    )
    return found


FAMILY = Family(
    names=tuple(_VARIANTS),
    features=_features,
    usual_hub_id=_usual_weights,
    adapt_weights=_adapt_weights,
)
