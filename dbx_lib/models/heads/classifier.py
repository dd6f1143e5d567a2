"""Logits for each picture: global pooling and dense layers."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dbx_lib.config.schema import Count, Fraction, PictureSize, at_most
from dbx_lib.errors import InputError
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.base import WHOLE, BackboneSettings, Features, ShapeSettings
from dbx_lib.specs import Size, as_size


@dataclass(frozen=True, kw_only=True)
class ClassifierHead(BackboneSettings):
    """The keys of every classifier."""

    per_pixel = False
    # The last map's mean, or the mean, maximum and deviation of every map, which keep small marks.
    pooling: Literal["mean", "statistics"] = "mean"
    # The units of a dense layer between the pooling and the logits.
    hidden_units: Annotated[Count, at_most(1_000_000)] | None = None
    head_batch_norm: bool = False  # batch norm after that layer, or after the pooling
    dropout: Fraction = 0.0  # the share of values that are dropped before the logits
    # Enlarge the pictures to this side or [height, width] inside the model, bicubically.
    enlarge_to: PictureSize | None = None

    def norm_over_batch_alone(self) -> str | None:
        return "model.head_batch_norm" if self.head_batch_norm else None

    def enlarged(self, have: Size) -> Size | None:
        """The size that an input is enlarged to, if any."""
        if self.enlarge_to is None:
            return None
        size = as_size(self.enlarge_to)
        if None in have or have[0] > size[0] or have[1] > size[1]:
            raise InputError(
                f"enlarge_to is {list(size)}, but the model's input is {list(have)}. "
                "Give an image_size that is no larger, or remove enlarge_to."
            )
        return size

    def for_backbone(self, images: Any) -> Any:
        from dbx_lib.models.tokens import Enlarge

        size = self.enlarged(images.shape[1:3])
        return Enlarge(*size, name="enlarge")(images) if size else images

    def pooled(self, features: Features) -> Features:
        """This counts as the backbone's work, so that only its result is cached."""
        from keras import layers

        from dbx_lib.models.tokens import MapStatistics

        if self.pooling == "mean":
            return features
        parts = [
            x if stride == WHOLE else MapStatistics(name=f"statistics{number}")(x)
            for number, (stride, x) in enumerate(features, 1)
        ]
        joined = layers.Concatenate(name="statistics_join")(parts) if parts[1:] else parts[0]
        return [*features, (WHOLE, joined)]

    def logits(self, features: Features, images: Any, num_classes: int) -> Any:
        from keras import initializers, layers

        from dbx_lib.models.blocks import Style

        style = Style(self, self.activation)
        x = layers.GlobalAveragePooling2D(name="pool")(features[-1][1])
        if self.hidden_units:
            x = layers.Dense(self.hidden_units, name="head_dense")(x)
        if self.head_batch_norm:
            x = style.norm(x, "head_norm")
        if self.hidden_units:
            x = style.activate(x, "head_act")
        if self.dropout:
            x = layers.Dropout(self.dropout, name="head_dropout")(x)
        # Random weights on a frozen backbone's large features would stay in the logits as noise.
        is_pooled = features[-1][0] == WHOLE
        first = initializers.RandomNormal(stddev=1e-4) if is_pooled else "glorot_uniform"
        last = layers.Dense(num_classes, kernel_initializer=first, dtype="float32", name="logits")
        return last(x)


@dataclass(frozen=True, kw_only=True)
class Classifier(ShapeSettings, ClassifierHead):
    """A classifier on a backbone that this library builds itself."""

    name: BackboneName  # the backbone
