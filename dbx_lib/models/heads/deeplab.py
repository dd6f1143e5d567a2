"""Logits for each pixel, by dilated convolutions at several rates and a decoder of one step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dbx_lib.config.schema import Channels, Fraction
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import Features, OutputStride, ShapeSettings

if TYPE_CHECKING:
    from keras import KerasTensor

_RATES_AT_STRIDE_16, _FINE_STRIDE, _FINE_CHANNELS = (6, 12, 18), 4, 48


@dataclass(frozen=True, kw_only=True)
class DeepLabV3Plus(ShapeSettings):
    """DeepLabV3+ (Chen et al., 2018), a segmentation model with separable convolutions."""

    per_pixel = True
    name: Literal["deeplabv3plus"] = "deeplabv3plus"  # selects this model
    backbone: BackboneName = "resnet50"  # the network that computes the features
    output_stride: OutputStride = 16  # of the last features; dilation replaces the dropped strides
    head_channels: Channels = 256  # of each branch and of the decoder
    activation: str = "relu"  # of the head; any Keras name
    dropout: Fraction = 0.1  # the share of values that are dropped before the logits

    def norm_over_batch_alone(self) -> str | None:
        return "DeepLab's pooling branch"

    def logits(self, features: Features, images: "KerasTensor", num_classes: int) -> "KerasTensor":
        from keras import layers

        from dbx_lib.models.blocks import Style
        from dbx_lib.models.pyramid import ResizeLike, pixel_logits

        style, channels = Style(self, self.activation), self.scaled(self.head_channels)

        def separable(x: "KerasTensor", name: str, rate: int = 1) -> "KerasTensor":
            x = style.depthwise(x, f"{name}_depthwise", 3, dilation=rate)
            return style.conv_norm_act(x, name + "_{}", channels, 1)

        stride, deep = features[-1]
        pooled = layers.GlobalAveragePooling2D(keepdims=True, name="aspp_pool")(deep)
        branches = [
            style.conv_norm_act(deep, "aspp0_{}", channels, 1),
            *(
                separable(deep, f"aspp{number}", max(1, round(rate * 16 / stride)))
                for number, rate in enumerate(_RATES_AT_STRIDE_16, 1)
            ),
            ResizeLike(name="aspp_resize")(
                [style.conv_norm_act(pooled, "aspp4_{}", channels, 1), deep]
            ),
        ]
        x = style.conv_norm_act(
            layers.Concatenate(name="aspp_join")(branches), "aspp_{}", channels, 1
        )
        fine = min(features[-4:], key=lambda pair: abs(pair[0] - _FINE_STRIDE))[1]
        fine = style.conv_norm_act(fine, "decoder_fine_{}", self.scaled(_FINE_CHANNELS), 1)
        x = ResizeLike(name="decoder_resize")([separable(x, "decoder1"), fine])
        x = separable(layers.Concatenate(name="decoder_join")([x, fine]), "decoder2")
        return pixel_logits(x, images, num_classes, self.dropout)
