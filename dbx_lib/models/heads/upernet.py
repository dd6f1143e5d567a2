"""Logits for each pixel, by pyramid pooling and a feature pyramid."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dbx_lib.config.schema import Channels, Fraction
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import Features, ShapeSettings
from dbx_lib.models.heads.pspnet import pool_pyramid

if TYPE_CHECKING:
    from keras import KerasTensor

_BINS, _MOST_LEVELS, _FINEST_STRIDE = (1, 2, 3, 6), 4, 4


@dataclass(frozen=True, kw_only=True)
class UPerNet(ShapeSettings):
    """UPerNet (Xiao et al., 2018), the usual segmentation model for ConvNeXt and transformers."""

    per_pixel = True
    name: Literal["upernet"] = "upernet"  # selects this model
    backbone: BackboneName = "resnet50"  # the network that computes the features
    head_channels: Channels = 512  # of every level of the pyramids
    activation: str = "relu"  # of the head; any Keras name
    dropout: Fraction = 0.1  # the share of values that are dropped before the logits

    def norm_over_batch_alone(self) -> str | None:
        return "UPerNet's 1x1 pyramid branch"

    def logits(self, features: Features, images: "KerasTensor", num_classes: int) -> "KerasTensor":
        from keras import layers

        from dbx_lib.models.blocks import Style
        from dbx_lib.models.pyramid import ResizeLike, pixel_logits

        style, channels = Style(self, self.activation), self.scaled(self.head_channels)
        *finer, deepest = [x for stride, x in features if stride >= _FINEST_STRIDE][-_MOST_LEVELS:]
        levels = [x := pool_pyramid(deepest, style, _BINS, channels, 3)]
        for number, lateral in enumerate(reversed(finer), 1):
            name = f"level{number}"
            lateral = style.conv_norm_act(lateral, name + "_lateral_{}", channels, 1)
            x = layers.Add(name=f"{name}_add")(
                [lateral, ResizeLike(name=f"{name}_resize")([x, lateral])]
            )
            levels.append(style.conv_norm_act(x, name + "_{}", channels, 3))
        *coarser, finest = levels
        resized = [ResizeLike(name=f"join{n}_resize")([y, finest]) for n, y in enumerate(coarser)]
        x = layers.Concatenate(name="join")([finest, *reversed(resized)]) if resized else finest
        x = style.conv_norm_act(x, "join_{}", channels, 3)
        return pixel_logits(x, images, num_classes, self.dropout)
