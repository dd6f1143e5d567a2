"""Pictures whose class is their colour, and a backbone that needs no download to tell it."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.pictures import smooth_photo

COLOURS = ("=red", "<b>green", "青")


def tinted(number, band):
    pixels = smooth_photo((32, 32), number) // 2
    pixels[..., band] += 120
    return pixels


def random_weights():
    """The path of a file for `resnet18`."""
    return str(Path(_weights_folder().name, "resnet18.safetensors"))


@functools.cache
def _weights_folder():
    import keras

    from dbx_lib.models import resnet
    from dbx_lib.models.saving import named_weights

    keras.utils.set_random_seed(0)
    weights, folder = (
        named_weights(resnet((32, 32, 3), 2, backbone="resnet18")),
        tempfile.TemporaryDirectory(),
    )
    values = {name: np.array(weight.numpy()) for name, weight in weights.items()}
    safetensors.numpy.save_file(values, Path(folder.name, "resnet18.safetensors"))
    return folder


def small_backbone():
    return {"backbone": "resnet18", "weights": random_weights(), "image_size": 32}
