"""Converts every backbone and head at its real size, and prints how far each file is from Keras.

    python benchmarks/check_exports.py FOLDER [MODEL ...]   # FOLDER has photos

A figure is the largest difference over the largest logit. The backbones that this library builds
have their pretrained weights. Keras' own networks, and the heads on a ResNet-18, have random ones.
"""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import get_args

import keras
import numpy as np
from PIL import Image

from dbx_lib import InputError, RunError
from dbx_lib.config.schema import convert
from dbx_lib.inference.exports import conversion
from dbx_lib.models import backbones, classifier
from dbx_lib.models.builders import build_model
from dbx_lib.models.saving import main_model, named_layers
from dbx_lib.models.settings import AnyModel, head_names

OWN = get_args(backbones.BackboneName)
MODELS = (*OWN, *head_names(True), *backbones.applications.FAMILY.names)
SHAPE, PHOTOS = (161, 225, 3), 4  # odd sides, at which a padding or a resize can go wrong


def measure(name: str, views: list[np.ndarray]) -> str:
    keras.utils.set_random_seed(0)
    if name in OWN:
        model = classifier(SHAPE, 10, name=name, weights="pretrained")
    else:
        keys = {"name": name} | ({"backbone": "resnet18"} if name in head_names(True) else {})
        model = main_model(build_model(convert(keys, AnyModel, "model"), SHAPE, 10, None))
        settle_statistics(model, np.stack(views))
    function, reference = conversion.as_function(model, (None, *SHAPE))
    cells = []
    for kind in get_args(conversion.Format):
        try:
            found = conversion.compare(
                kind, conversion.convert(kind, function)[1], reference, views
            )
            cells.append(f"{found.largest_difference / found.largest_logit:.0e}")
        except (InputError, RunError) as error:
            cells.append(str(error))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"| `{name}` | {' | '.join(cells)} | {peak_gb:.1f} GiB |"


def settle_statistics(model: keras.Model, images: np.ndarray) -> None:
    """With batch norm's first statistics, a deep network's features fade away or blow up."""
    for _, layer in named_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    photos = (Image.open(file) for file in sorted(arguments.folder.glob("*.jpg"))[:PHOTOS])
    views = [np.asarray(one.convert("RGB").resize(SHAPE[1::-1]), np.float32) for one in photos]
    # A process for each, since the converters do not give their memory back.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in arguments.models:
            print(pool.submit(measure, name, views).result(), flush=True)


if __name__ == "__main__":
    main()
