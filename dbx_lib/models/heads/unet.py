"""Logits for each pixel, by a decoder that joins the backbone's maps from deepest to finest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from dbx_lib.config.schema import Channels, Count, Fraction, Positive, at_most
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import Features, ShapeSettings

if TYPE_CHECKING:
    from keras import KerasTensor

_FEWEST_CHANNELS = 32  # halving stops here, or the finest stage could tell few classes apart


@dataclass(frozen=True, kw_only=True)
class UNet(ShapeSettings):
    """U-Net (Ronneberger et al., 2015), a segmentation model that keeps fine detail."""

    per_pixel = True
    name: Literal["unet"] = "unet"  # selects this model
    backbone: BackboneName = "resnet50"  # the network that computes the features
    head_channels: Channels = 256  # of the deepest decoder stage; each next has half, down to 32
    activation: str = "relu"  # of the decoder; any Keras name
    dropout: Fraction = 0.0  # the share of values that are dropped before the logits
    # How many of the backbone's maps are joined, from the finest. The stages beyond are left out.
    levels: Annotated[Count, at_most(5)] | None = None
    # A last stage at the picture's own size, which also sees its pixels, for lines of a few pixels.
    full_resolution: bool = False
    # Multiplies each pixel's distance from its input's mean, so that faint lines outweigh lighting.
    contrast: Annotated[Positive, at_most(64)] = 1.0

    def for_backbone(self, images: "KerasTensor") -> "KerasTensor":
        from keras import layers

        if self.contrast == 1:
            return images
        mean = layers.GlobalAveragePooling2D(keepdims=True, name="contrast_mean")(images)
        detail = layers.Subtract(name="contrast_detail")([images, mean])
        more = layers.Rescaling(self.contrast - 1, name="contrast_scale")(detail)
        return layers.Add(name="contrast_add")([images, more])

    def logits(self, features: Features, images: "KerasTensor", num_classes: int) -> "KerasTensor":
        from keras import layers

        from dbx_lib.models.blocks import Style
        from dbx_lib.models.pyramid import ResizeLike, pixel_logits

        style, fewest = Style(self, self.activation), min(self.head_channels, _FEWEST_CHANNELS)
        x, *skips = (feature_map for _, feature_map in reversed(features[: self.levels]))
        for number, skip in enumerate(skips):
            name = f"decoder{number + 1}"
            channels = self.scaled(max(self.head_channels // 2**number, fewest))
            # To the skip's own size, since doubling would miss an odd side or a dilated stage.
            # Bilinear, because a GPU has no deterministic gradient for the nearest neighbour.
            x = ResizeLike(name=f"{name}_resize")([x, skip])
            x = layers.Concatenate(name=f"{name}_join")([x, skip])
            x = style.conv_norm_act(x, name + "_{}1", channels, 3)
            x = style.conv_norm_act(x, name + "_{}2", channels, 3)
        if self.full_resolution:  # narrow, since it has four times the pixels of the one before
            channels = self.scaled(fewest // 2 or 1)
            own = layers.Rescaling(1 / 127.5, -1, name="pixels_scale")(images)
            own = style.conv_norm_act(own, "pixels_{}", channels, 3)
            x = layers.Conv2D(channels, 1, name="fine_narrow")(x)
            x = ResizeLike(name="fine_resize")([x, own])
            x = layers.Concatenate(name="fine_join")([x, own])
            x = style.conv_norm_act(x, "fine_{}", channels, 3)
        # With so few channels, a kernel as small as PSPNet's is slow to learn a thin or rare class.
        return pixel_logits(x, images, num_classes, self.dropout, stddev=x.shape[-1] ** -0.5)
