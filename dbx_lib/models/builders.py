"""Builds whichever model the settings describe."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dbx_lib import extras
from dbx_lib.config.functions import find_function
from dbx_lib.config.schema import convert
from dbx_lib.errors import InputError
from dbx_lib.models.backbones import BACKBONES
from dbx_lib.models.backbones.resnet import ResNetName
from dbx_lib.models.base import OutputStride, ShapeSettings, Stem, Weights
from dbx_lib.models.heads.classifier import Classifier
from dbx_lib.models.heads.detector import Detector
from dbx_lib.models.heads.pspnet import PSPNet
from dbx_lib.models.settings import AnyModel, Application, Custom, Segmenter
from dbx_lib.models.weights.fetch import fetch_weights

if TYPE_CHECKING:
    import keras

Builder = Callable[..., "keras.Model"]
Shape = Sequence[int | None]


def find_builder(builder: str | Builder) -> Builder:
    return find_function(builder, "model.builder")


def build_model(
    settings: AnyModel, input_shape: Shape, num_classes: int, pretrained: Weights | None
) -> "keras.Model":
    """The model to train. Outputs after the first are auxiliary."""
    return build_with_maps(settings, input_shape, num_classes, pretrained)[0]


def build_with_maps(
    settings: AnyModel, input_shape: Shape, num_classes: int, pretrained: Weights | None
) -> tuple["keras.Model", list["keras.KerasTensor"]]:
    """Also returns the symbolic feature maps of its backbone, if that is known."""
    import keras

    from dbx_lib.models.pyramid import with_neck
    from dbx_lib.models.weights.transfer import load_pretrained

    if isinstance(settings, Custom):
        model = find_builder(settings.builder)(input_shape, num_classes)
        if not isinstance(model, keras.Model):
            raise InputError(
                f"model.builder returned {type(model).__module__}.{type(model).__name__}. "
                "Return a keras.Model, made with Keras 3."
            )
        if not model.built:
            model(keras.ops.zeros((1, *input_shape)))
        return model, []
    shape = (*input_shape, 3) if len(input_shape) == 2 else tuple(input_shape)
    if len(shape) != 3 or not shape[2] or (shape[0] in (1, 3) and shape[1] == shape[2] > 4):
        raise InputError(f"input_shape must be (height, width, bands), not {shape}.")
    images = keras.Input(shape, name="images")
    seen = settings.for_backbone(images)
    features = BACKBONES[settings.backbone_name].features(settings, seen)
    given = features = settings.pooled(features)
    if isinstance(settings, ShapeSettings) and settings.is_spatial:
        given = with_neck(settings, features, seen)
    model = keras.Model(images, settings.logits(given, seen, num_classes), name=settings.name)
    if pretrained is not None:
        is_cut_short = bool(getattr(settings, "levels", None))
        load_pretrained(model, pretrained, str(settings.weights), is_cut_short=is_cut_short)
    return model, [feature_map for _, feature_map in features]


def _build(hint: object, input_shape: Shape, num_classes: int, **keys: object) -> "keras.Model":
    extras.require("tensorflow")
    settings = convert(keys, hint, "")
    return build_model(settings, input_shape, num_classes, fetch_weights(settings))


def classifier(input_shape: Shape, num_classes: int, *, name: str, **keys: object) -> "keras.Model":
    """Build a classifier on any of our backbones, or on any network of `keras.applications`.

    Example:
        model = dbx_lib.models.classifier((224, 224, 3), 10, name="ResNet50V2", dropout=0.3)

    Args:
        input_shape: A picture's (height, width, bands). A side may be None.
        num_classes: How many logits a picture gets.
        name: The backbone, such as `dinov2_small`, `resnet18` or `EfficientNetV2S`.
        **keys: Any other keys that a classifier has under an experiment's `model`.

    Returns:
        A model from pictures, 0 to 255, to logits of shape (batch, num_classes).

    Raises:
        InputError: An argument is wrong, or the weights cannot be fetched or do not fit.
    """
    return _build(Classifier | Application, input_shape, num_classes, name=name, **keys)


def segmenter(input_shape: Shape, num_classes: int, *, name: str, **keys: object) -> "keras.Model":
    """Build a segmentation model from any head and any backbone.

    Example:
        model = dbx_lib.models.segmenter((None, None, 4), 3, name="unet", backbone="convnext_atto")

    Args:
        input_shape: A picture's (height, width, bands). A side may be None.
        num_classes: How many logits a pixel gets.
        name: The head: `unet`, `deeplabv3plus`, `upernet` or `pspnet`.
        **keys: Any other keys that this head has under an experiment's `model`.

    Returns:
        A model from pictures, 0 to 255, to logits of shape (batch, height, width, num_classes).

    Raises:
        InputError: An argument is wrong, or the weights cannot be fetched or do not fit.
    """
    keys = {"auxiliary_head": False} | keys if name == "pspnet" else keys
    return _build(Segmenter, input_shape, num_classes, name=name, **keys)


def detector(input_shape: Shape, num_classes: int, **keys: object) -> "keras.Model":
    """Build a detector on any backbone.

    Example:
        model = dbx_lib.models.detector((320, 320, 3), 3, backbone="resnet18", head_channels=64)

    Args:
        input_shape: A picture's (height, width, bands).
        num_classes: How many classes a box can have. The background is none.
        **keys: Any keys that `detector` has under an experiment's `model`.

    Returns:
        A model from pictures, 0 to 255, to rows of shape (batch, cells, 8 + num_classes). A row has
        a box's corners, its cell's centre and sides, and the classes' logits.

    Raises:
        InputError: An argument is wrong, or the weights cannot be fetched or do not fit.
    """
    return _build(Detector, input_shape, num_classes, **{"name": "detector"} | keys)


def resnet(
    input_shape: Shape,
    num_classes: int,
    *,
    backbone: ResNetName = "resnet50",
    weights: str | None = None,
    freeze_backbone: bool = False,
    output_stride: OutputStride = 32,
    stem: Stem = "plain",
    width: float = 1.0,
) -> "keras.Model":
    """Build a ResNet classifier (He et al., 2016).

    Example:
        model = dbx_lib.models.resnet((224, 224, 3), 10, backbone="resnet18", weights="imagenet")

    Args:
        input_shape: A picture's (height, width, bands). A side may be None.
        num_classes: How many logits a picture gets. A pretrained last layer of this size is kept.
        backbone: Which of the four ResNets.
        weights: `pretrained`, a Hugging Face id or a weights file. The default is random weights.
        freeze_backbone: Train only the last layer. This needs `weights`.
        output_stride: How many times smaller the last features are. Dilation replaces strides.
        stem: `plain` is one 7x7 convolution, `deep` three 3x3, and `small` one 3x3 with no stride.
        width: Multiplies every channel count.

    Returns:
        A model from pictures, 0 to 255, to logits of shape (batch, num_classes).

    Raises:
        InputError: An argument is wrong, or the weights cannot be fetched or do not fit.
    """
    return _build(
        Classifier,
        input_shape,
        num_classes,
        name=backbone,
        weights=weights,
        freeze_backbone=freeze_backbone,
        output_stride=output_stride,
        stem=stem,
        width=width,
    )


def pspnet(
    input_shape: Shape,
    num_classes: int,
    *,
    backbone: str = "resnet50",
    weights: str | None = None,
    freeze_backbone: bool = False,
    output_stride: OutputStride = 8,
    stem: Stem = "plain",
    width: float = 1.0,
    bins: Sequence[int] = (1, 2, 3, 6),
    head_channels: int = 512,
    kernel_size: int = 3,
    activation: str = "relu",
    dropout: float = 0.1,
    auxiliary_head: bool = False,
    initializer: str | None = None,
    batch_norm_momentum: float | None = None,
    stochastic_depth: float | None = None,
) -> "keras.Model":
    """Build PSPNet (Zhao et al., 2017), a segmentation model on a dilated backbone.

    Example:
        model = dbx_lib.models.pspnet((None, None, 3), 3, backbone="resnet18", weights="imagenet")

    Args:
        input_shape: A picture's (height, width, bands). A side may be None.
        num_classes: How many logits a pixel gets.
        backbone: The network that computes the features, such as `resnet18` or `convnext_atto`.
        weights: `pretrained`, a Hugging Face id or a weights file. The default is random weights.
        freeze_backbone: Train only the head. This needs `weights`.
        output_stride: How many times smaller the last features are. Dilation replaces strides.
        stem: `plain` is one 7x7 convolution, `deep` three 3x3, and `small` one 3x3 with no stride.
        width: Multiplies every channel count, in the head too.
        bins: The sizes that the features are pooled to.
        head_channels: The channels of each pyramid branch and of the fusing convolution.
        kernel_size: The side of the fusing convolution, an odd number.
        activation: The Keras name of the head's activation.
        dropout: The share of values that are dropped before the logits.
        auxiliary_head: Add a second output, from the third stage, to help training.
        initializer: A Keras name or `he_fan_out`, for convolutions. The default is `he_normal`.
        batch_norm_momentum: How much of the running statistics a step keeps. The default is 0.9.
        stochastic_depth: How often the last block is dropped. Earlier ones are dropped less often.

    Returns:
        A model from pictures, 0 to 255, to logits of shape (batch, height, width, num_classes).
        With `auxiliary_head`, its output is `[logits, auxiliary logits]`.

    Raises:
        InputError: An argument is wrong, or the weights cannot be fetched or do not fit.
    """
    return _build(
        PSPNet,
        input_shape,
        num_classes,
        name="pspnet",
        backbone=backbone,
        weights=weights,
        freeze_backbone=freeze_backbone,
        output_stride=output_stride,
        stem=stem,
        width=width,
        bins=tuple(bins),
        head_channels=head_channels,
        kernel_size=kernel_size,
        activation=activation,
        dropout=dropout,
        auxiliary_head=auxiliary_head,
        initializer=initializer,
        batch_norm_momentum=batch_norm_momentum,
        stochastic_depth=stochastic_depth,
    )
