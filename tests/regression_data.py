"""Pictures whose red tells a mass of about 5,000, and whose green tells a share."""

import csv

import numpy as np

from tests import runs
from tests.pictures import write

TITLES = ["mass", "share"]


def images(count, seed=0):
    random = np.random.default_rng(seed)
    colours = random.integers(20, 230, (count, 1, 1, 3))
    return (colours + random.integers(0, 20, (count, 8, 8, 3))).astype(np.uint8)


def values(pictures):
    means = pictures.mean(axis=(1, 2))
    return np.column_stack([4000 + 8 * means[:, 0], means[:, 1] / 255]).round(4)


def sheet(root, count, seed=0):
    pictures = images(count, seed)
    for number, picture in enumerate(pictures):
        write(root / f"{number:03d}.png", picture)
    with (root / "labels.csv").open("w", newline="") as file:
        rows = ([f"{n:03d}.png", *row] for n, row in enumerate(values(pictures)))
        csv.writer(file).writerows([["image", *TITLES], *rows])
    return {"type": "csv", "path": str(root / "labels.csv"), "label_column": TITLES}


def linear(input_shape, outputs):
    import keras

    pixels = keras.Input(input_shape)
    x = keras.layers.GlobalAveragePooling2D()(keras.layers.Rescaling(1 / 60, -2.2)(pixels))
    return keras.Model(pixels, keras.layers.Dense(outputs)(x))


def squashed(input_shape, outputs):
    import keras

    body = linear(input_shape, outputs)
    return keras.Model(body.input, keras.layers.Activation("sigmoid")(body.output))


def subclassed(input_shape, outputs):
    import keras

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = keras.layers.Dense(outputs)

        def call(self, pixels):
            return self.last(keras.ops.mean(pixels, (1, 2)) / 60 - 2.2)

    return Own()


def experiment(root, label_column=TITLES, **keys):
    return {
        "task": "regression",
        "model": {"builder": f"{__file__}:linear"},
        "image_size": 8,
        "train_data": sheet(root / "train", 80) | {"label_column": label_column},
        "validation_fraction": 0.2,
        "test_data": sheet(root / "test", 24, seed=1) | {"label_column": label_column},
        "optimizer": {"name": "adam", "learning_rate": 0.15, "schedule": "cosine"},
        "global_batch_size": 8,
        "epochs": 8,
        "reports": {"pictures": False},
        "mlflow": {"experiment": "tests", "tracking_uri": runs.empty_store(root)},
    } | keys
