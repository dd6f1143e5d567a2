"""What an experiment can say under `model`: the table of heads. Reading it needs no TensorFlow."""

from dataclasses import dataclass
from typing import get_args, get_type_hints

from dbx_lib.config.functions import FunctionSetting
from dbx_lib.models.backbones.applications import ApplicationName
from dbx_lib.models.base import ModelSettings
from dbx_lib.models.heads.classifier import Classifier, ClassifierHead
from dbx_lib.models.heads.deeplab import DeepLabV3Plus
from dbx_lib.models.heads.detector import Detector
from dbx_lib.models.heads.pspnet import PSPNet
from dbx_lib.models.heads.unet import UNet
from dbx_lib.models.heads.upernet import UPerNet


@dataclass(frozen=True, kw_only=True)
class Application(ClassifierHead):
    """A classifier on a network of `keras.applications`, whose shape is fixed."""

    name: ApplicationName  # as Keras spells it, or with keras_ where dbx_lib has one of that name


@dataclass(frozen=True, kw_only=True)
class Custom(ModelSettings):
    """A model of your own."""

    builder: FunctionSetting  # file.py:function, from (input_shape, num_classes) to a model


# Each has `logits(features, images, num_classes)`, whose outputs after the first are auxiliary.
Segmenter = PSPNet | UNet | DeepLabV3Plus | UPerNet
BuiltIn = Segmenter | Detector | Classifier | Application
AnyModel = BuiltIn | Custom


def head_names(per_pixel: bool, per_box: bool = False) -> list[str]:
    """What `model.name` can be, for logits of each pixel, of boxes, or else of each picture."""
    heads = [
        head for head in get_args(BuiltIn) if (head.per_pixel, head.per_box) == (per_pixel, per_box)
    ]
    return [name for head in heads for name in get_args(get_type_hints(head)["name"])]
