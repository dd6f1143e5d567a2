"""Prints each backbone's size, its speed, and how well its frozen features tell classes apart.

    python benchmarks/compare_backbones.py FOLDER   # a folder for each class

The score is that of a logistic regression, in a cross-validation of five folds.
"""

import argparse
import time
from pathlib import Path
from typing import get_args

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dbx_lib.models import classifier
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.kernels import use_faster_kernels

SIDE, BATCH_SIZE = 224, 10


def measure(name: str, pixels: np.ndarray, labels: list[str]) -> str:
    model = classifier((SIDE, SIDE, 3), 2, name=name, weights="pretrained")
    use_faster_kernels(model)
    backbone = keras.Model(model.input, model.get_layer("pool").output)
    call = tf.function(backbone, autograph=False)
    batches = np.array_split(pixels.astype(np.float32), len(pixels) // BATCH_SIZE)
    call(batches[0])
    began = time.perf_counter()
    features = np.concatenate([call(batch) for batch in batches])
    speed = len(pixels) / (time.perf_counter() - began)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    score = cross_val_score(probe, features, labels).mean()
    return f"| `{name}` | {backbone.count_params() / 1e6:.1f} | {speed:.0f} | {score:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=50, help="of each class")
    names = get_args(BackboneName)
    parser.add_argument("--backbones", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    classes = sorted(arguments.folder.iterdir())
    files = [file for own in classes for file in sorted(own.iterdir())[: arguments.images]]
    photos = (Image.open(file).convert("RGB") for file in files)
    pixels = np.stack(
        [np.asarray(p.resize((SIDE, SIDE), Image.Resampling.BICUBIC)) for p in photos]
    )
    for name in arguments.backbones:
        print(measure(name, pixels, [file.parent.name for file in files]), flush=True)


if __name__ == "__main__":
    main()
