"""A box and its classes' logits for each cell of a small feature pyramid, without anchors."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from dbx_lib.config.schema import Channels, Count, Whole, at_most
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import Features, ShapeSettings

if TYPE_CHECKING:
    from keras import KerasTensor

_FIRST_SCORE = 0.01  # or the background's many cells would swamp the first steps


@dataclass(frozen=True, kw_only=True)
class Detector(ShapeSettings):
    """A detector in the manner of FCOS (Tian et al., 2019), with paths both down and up."""

    per_pixel, per_box = False, True
    name: Literal["detector"] = "detector"  # selects this model
    backbone: BackboneName = "resnet50"  # the network that computes the features
    head_channels: Channels = 128  # of every level of the pyramid
    finest_stride: Literal[4, 8, 16] = 8  # a box should be at least about this many pixels wide
    pyramid_levels: Annotated[Count, at_most(6)] = 3  # each has half the side of the one before
    head_depth: Annotated[Whole, at_most(8)] = 1  # the further convolutions on each level
    activation: str = "relu"  # of the head; any Keras name

    def logits(self, features: Features, images: "KerasTensor", num_classes: int) -> "KerasTensor":
        from keras import initializers, layers

        from dbx_lib.models.blocks import Style
        from dbx_lib.models.pyramid import CellBoxes, ResizeLike

        style, channels = Style(self, self.activation), self.scaled(self.head_channels)
        by_stride = dict(features)  # of dilated stages, the last
        least = min(self.finest_stride, max(by_stride))
        maps = [x for stride, x in by_stride.items() if stride >= least]
        maps = [style.conv_norm(x, f"lateral{n}_{{}}", channels, 1) for n, x in enumerate(maps, 1)]
        while len(maps) < self.pyramid_levels:
            name = f"lateral{len(maps) + 1}_{{}}"
            maps.append(style.conv_norm_act(maps[-1], name, channels, 3, 2))
        for number in range(len(maps) - 1, 0, -1):
            name, x = f"down{number}", maps[number - 1]
            deeper = ResizeLike(name=f"{name}_resize")([maps[number], x])
            x = layers.Add(name=f"{name}_add")([x, deeper])
            maps[number - 1] = style.conv_norm_act(x, name + "_{}", channels, 3)
        maps, rows = maps[: self.pyramid_levels], []
        for number, x in enumerate(maps):
            name = f"level{number + 1}"
            if number:
                finer = style.conv_norm_act(maps[number - 1], name + "_up_{}", channels, 3, 2)
                # Patches may not halve evenly.
                finer = ResizeLike(name=f"{name}_resize")([finer, x])
                x = layers.Add(name=f"{name}_add")([x, finer])
                x = maps[number] = style.conv_norm_act(x, name + "_{}", channels, 3)
            for depth in range(1, self.head_depth + 1):
                x = style.conv_norm_act(x, f"{name}_{{}}{depth}", channels, 3)
            rows.append(layers.Reshape((-1, channels), name=f"{name}_cells")(x))
        # All levels share the last layers, so that a class that is rare at one size learns sooner.
        x = layers.Concatenate(axis=1, name="cells")(rows) if rows[1:] else rows[0]
        bias = initializers.Constant(math.log(_FIRST_SCORE / (1 - _FIRST_SCORE)))
        ends = [
            layers.Dense(
                units,
                kernel_initializer=initializers.RandomNormal(stddev=0.01),
                bias_initializer=first,
                dtype="float32",
                name=name,
            )(x)
            for name, units, first in (("reaches", 4, "zeros"), ("logits", num_classes, bias))
        ]
        return CellBoxes(dtype="float32", name="cell_boxes")([*ends, *maps])
