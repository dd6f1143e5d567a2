"""The networks of `keras.applications`, each behind the input scaling that its weights expect."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from dbx_lib.compat.keras_private import preprocess_input_of, sublayers
from dbx_lib.errors import InputError
from dbx_lib.models import base
from dbx_lib.models.base import NESTED_BACKBONE, BackboneSettings, Family, Features

if TYPE_CHECKING:
    import keras

# Listed, so that the driver can check a name without loading Keras.
ApplicationName = Literal[
    "keras_convnext_tiny", "ConvNeXtSmall", "ConvNeXtBase", "ConvNeXtLarge", "ConvNeXtXLarge",
    "DenseNet121", "DenseNet169", "DenseNet201",
    "keras_efficientnet_b0", "EfficientNetB1", "EfficientNetB2", "EfficientNetB3",
    "EfficientNetB4", "EfficientNetB5", "EfficientNetB6", "EfficientNetB7",
    "EfficientNetV2B0", "EfficientNetV2B1", "EfficientNetV2B2", "EfficientNetV2B3",
    "EfficientNetV2S", "EfficientNetV2M", "EfficientNetV2L",
    "InceptionResNetV2", "InceptionV3", "NASNetLarge", "NASNetMobile",
    "MobileNet", "MobileNetV2", "keras_mobilenetv3_large", "MobileNetV3Small",
    "keras_resnet50", "keras_resnet101", "ResNet152", "ResNet50V2", "ResNet101V2", "ResNet152V2",
    "VGG16", "VGG19", "Xception",
]  # fmt: skip
# Letter case, `_` and `-` tell no names apart, so Keras' spelling of these means our own networks.
_NAMES_IN_KERAS = {
    "keras_convnext_tiny": "ConvNeXtTiny",
    "keras_efficientnet_b0": "EfficientNetB0",
    "keras_mobilenetv3_large": "MobileNetV3Large",
    "keras_resnet50": "ResNet50",
    "keras_resnet101": "ResNet101",
}
# Keras' EfficientNets rise to this rate, and not all its versions take another.
_KERAS_STOCHASTIC_DEPTH = 0.2


def find_constructor(name: str) -> "Callable[..., keras.Model]":
    import keras

    if not hasattr(keras.applications, own := _NAMES_IN_KERAS.get(name, name)):
        raise InputError(f"Keras {keras.__version__} has no {own}. Use another model.")
    return getattr(keras.applications, own)


def make_application(name: str, **options: object) -> "keras.Model":
    constructor = find_constructor(name)
    try:
        return constructor(**options)
    except ValueError as error:
        raise InputError(f"Keras cannot build {name}: {error} Check image_size.") from None


def _features(settings: BackboneSettings, images: "keras.KerasTensor") -> Features:
    """The last feature map. The network is one nested model, so Keras' weight files fit it."""
    from keras import layers

    if (bands := images.shape[-1]) != 3:  # their first layers, and their weight files, take RGB
        to_rgb = layers.Conv2D(3, 1, use_bias=False, name="bands_to_rgb")
        to_rgb.build(images.shape)
        to_rgb.set_weights([base.colour_shares(bands).T[None, None]])
        images = to_rgb(images)
    options = {"include_top": False, "weights": None, "input_shape": tuple(images.shape[1:])}
    network = make_application(settings.name, **options)
    network.name = NESTED_BACKBONE
    _restyle(network, settings)
    for layer in network.layers:
        # Only Keras' weight files fill in EfficientNet's, so without one it would do nothing.
        if isinstance(layer, layers.Normalization) and layer.weights:
            layer.adapt_mean.assign(np.array(base.IMAGENET_MEAN))
            layer.adapt_variance.assign(np.square(base.IMAGENET_DEVIATION))
            layer.finalize_state()
    network.trainable = not settings.freeze_backbone
    return [(32, network(_scale(images, settings.name)))]


def _scale(images: "keras.KerasTensor", name: str) -> "keras.KerasTensor":
    """Every `preprocess_input` is affine, so four colours tell all that it does."""
    from keras import layers

    preprocess = preprocess_input_of(find_constructor(name))
    probes = np.array([[[[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]]]], np.float32)
    offset, *ends = np.asarray(preprocess(probes), np.float64)[0, 0]
    matrix = (np.array(ends) - offset) / 255
    if np.allclose(matrix, np.eye(3)) and not offset.any():
        return images
    if np.allclose(matrix, np.diag(np.diag(matrix))):
        return layers.Rescaling(np.diag(matrix).tolist(), offset.tolist(), name="scaling")(images)
    to_bgr = layers.Conv2D(3, 1, trainable=False, name="scaling")  # no stock layer reorders
    to_bgr.build(images.shape)
    to_bgr.set_weights([matrix[None, None], offset])
    return to_bgr(images)


def _restyle(network: "keras.Model", settings: BackboneSettings) -> None:
    """In place, since few of Keras' constructors take these settings."""
    from keras import activations, layers

    from dbx_lib.models import blocks

    parts = sublayers(network, recursive=True)

    def having(key: str, fits: "Callable[[keras.Layer], object]") -> "list[keras.Layer]":
        if not (found := list(filter(fits, parts))):
            raise InputError(f"{settings.name} has no {key} that can be set. Remove model.{key}.")
        return found

    if settings.batch_norm_momentum is not None:
        for layer in having("batch_norm_momentum", lambda layer: hasattr(layer, "momentum")):
            layer.momentum = settings.batch_norm_momentum
    if settings.stochastic_depth is not None:
        for layer in having("stochastic_depth", lambda layer: getattr(layer, "noise_shape", None)):
            layer.rate *= settings.stochastic_depth / _KERAS_STOCHASTIC_DEPTH
    if settings.initializer:
        for layer in having("initializer", lambda layer: type(layer) is layers.Conv2D):
            layer.kernel_initializer = blocks.make_initializer(settings.initializer)
            layer.kernel.assign(layer.kernel_initializer(layer.kernel.shape))
    if settings.activation:
        gates = (None, activations.linear, activations.sigmoid)
        uses = Counter(getattr(layer, "activation", None) for layer in parts)
        main = next((function for function, _ in uses.most_common() if function not in gates), ...)
        if any(isinstance(layer, layers.ReLU) for layer in parts):  # those cannot be changed
            main = ...
        for layer in having("activation", lambda layer: getattr(layer, "activation", None) is main):
            layer.activation = blocks.find_activation(settings.activation)


FAMILY = Family(names=get_args(ApplicationName), features=_features, hub_file="model.weights.h5")
