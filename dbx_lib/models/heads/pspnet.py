"""Logits for each pixel, by pyramid pooling."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from dbx_lib.config.schema import Channels, Count, Fraction, Must, at_most
from dbx_lib.errors import InputError
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import Features, OutputStride, ShapeSettings

if TYPE_CHECKING:
    from keras import KerasTensor

    from dbx_lib.models.blocks import Style

Odd = Annotated[
    int, Must("odd and positive", lambda value: value > 0 and value % 2 == 1), at_most(255)
]
Bin = Annotated[Count, at_most(4_096)]


@dataclass(frozen=True, kw_only=True)
class PSPNet(ShapeSettings):
    """PSPNet (Zhao et al., 2017), a segmentation model on a dilated backbone."""

    per_pixel = True
    name: Literal["pspnet"] = "pspnet"  # selects this model
    backbone: BackboneName = "resnet50"  # the network that computes the features
    output_stride: OutputStride = 8  # of the last features; dilation replaces the dropped strides
    bins: tuple[Bin, ...] = (1, 2, 3, 6)  # the sizes that the features are pooled to
    head_channels: Channels = 512  # of each pyramid branch and of the fusing convolution
    kernel_size: Odd = 3  # of the fusing convolution
    activation: str = "relu"  # of the heads; any Keras name
    dropout: Fraction = 0.1  # the share of values that are dropped before each classifier
    auxiliary_head: bool = True  # a second output from the stage before the last, for training only

    def check(self) -> None:
        super().check()
        if not self.bins or len(set(self.bins)) < len(self.bins):
            raise InputError(f"bins is {list(self.bins)}. List different sizes, such as [1, 2, 3].")

    def norm_over_batch_alone(self) -> str | None:
        return "PSPNet's 1x1 pyramid branch" if 1 in self.bins else None

    def logits(
        self, features: Features, images: "KerasTensor", num_classes: int
    ) -> "KerasTensor | list[KerasTensor]":
        from dbx_lib.models.blocks import Style
        from dbx_lib.models.pyramid import pixel_logits

        style, channels = Style(self, self.activation), self.scaled(self.head_channels)
        x = pool_pyramid(features[-1][1], style, self.bins, channels, self.kernel_size)
        logits = pixel_logits(x, images, num_classes, self.dropout)
        if not self.auxiliary_head:
            return logits
        x = style.conv_norm_act(features[-2][1], "auxiliary_{}", max(1, channels // 2), 3)
        return [logits, pixel_logits(x, images, num_classes, self.dropout, "auxiliary")]


def pool_pyramid(
    x: "KerasTensor", style: "Style", sizes: tuple[int, ...], channels: int, kernel_size: int
) -> "KerasTensor":
    from dbx_lib.models.pyramid import AdaptiveAveragePooling, PyramidFusion

    maps = [x]
    for bins in sizes:
        pooled = AdaptiveAveragePooling(bins, name=f"pyramid{bins}_pool")(x)
        maps.append(style.conv_norm_act(pooled, f"pyramid{bins}_{{}}", channels, 1))
    x = PyramidFusion(channels, kernel_size, style.initializer, name="fusion_conv")(maps)
    return style.activate(style.norm(x, "fusion_norm"), "fusion_act")
