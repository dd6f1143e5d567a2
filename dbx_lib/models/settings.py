"""What an experiment can say under `model`. Reading these needs no TensorFlow."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dbx_lib import storage
from dbx_lib.config.document import ShellText
from dbx_lib.config.schema import (
    Anchor,
    Count,
    Fraction,
    Must,
    NonNegative,
    Positive,
    Settings,
    anchor_path,
)
from dbx_lib.errors import InputError

ResNetName = Literal["resnet18", "resnet34", "resnet50", "resnet101"]
Stem = Literal["plain", "deep"]
OutputStride = Literal[8, 16, 32]
Odd = Annotated[int, Must("odd and positive", lambda value: value > 0 and value % 2 == 1)]

# Blocks in each stage, and convolutions in each block.
RESNET_LAYOUTS = {
    "resnet18": ((2, 2, 2, 2), 2),
    "resnet34": ((3, 4, 6, 3), 2),
    "resnet50": ((3, 4, 6, 3), 3),
    "resnet101": ((3, 4, 23, 3), 3),
}
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".h5", ".keras", ".ckpt", ".npz")


def is_hub_id(weights: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights)) and not weights.endswith(
        _FILE_SUFFIXES
    )


def _anchor_weights(weights: str, base: str | None) -> str:
    path = anchor_path(weights, base)
    on_hub = weights == "imagenet" or (is_hub_id(weights) and not storage.exists(path))
    return weights if on_hub else path


def _anchor_builder(reference: str, base: str | None) -> str:
    file, _, function = reference.rpartition(":")
    if not file.endswith(".py"):
        return reference
    return f"{anchor_path(file, base, from_shell=isinstance(reference, ShellText))}:{function}"


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    sync_batch_norm: bool = False
    auxiliary_weight: NonNegative = 0.4  # of each output after the first, in the training loss


@dataclass(frozen=True, kw_only=True)
class BackboneSettings(ModelSettings):
    weights: Annotated[str, Anchor(_anchor_weights)] | None = None
    freeze_backbone: bool = False
    stem: Stem = "plain"
    width: Positive = 1.0

    def check(self) -> None:
        if self.weights == "imagenet" and (self.stem != "plain" or self.width != 1):
            raise InputError(
                "The ImageNet weights fit only stem: plain and width: 1. "
                "Use those, or set weights: null."
            )
        if self.freeze_backbone and self.weights is None:
            raise InputError("freeze_backbone would keep random weights. Add weights: imagenet.")


@dataclass(frozen=True, kw_only=True)
class ResNet(BackboneSettings):
    name: ResNetName
    output_stride: OutputStride = 32

    @property
    def backbone(self) -> ResNetName:
        return self.name


@dataclass(frozen=True, kw_only=True)
class PSPNet(BackboneSettings):
    name: Literal["pspnet"] = "pspnet"
    backbone: ResNetName = "resnet50"
    output_stride: OutputStride = 8
    bins: tuple[Count, ...] = (1, 2, 3, 6)
    head_channels: Count = 512
    kernel_size: Odd = 3
    activation: str = "relu"
    dropout: Fraction = 0.1
    auxiliary_head: bool = True

    def check(self) -> None:
        super().check()
        if not self.bins or len(set(self.bins)) < len(self.bins):
            raise InputError(f"bins is {list(self.bins)}. List different sizes, such as [1, 2, 3].")


@dataclass(frozen=True, kw_only=True)
class Custom(ModelSettings):
    builder: Annotated[str, Anchor(_anchor_builder)] | Callable[..., Any]


AnyModel = PSPNet | ResNet | Custom
