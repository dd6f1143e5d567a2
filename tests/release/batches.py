"""Describes the first batches and the fingerprint of each stored source.

The sources are stored as files, since a fingerprint is made of their bytes and encoders change.
"""

import hashlib
import json
import tarfile

import numpy as np

import dbx_lib
from dbx_lib.config.schema import convert
from dbx_lib.experiment import first_edition
from dbx_lib.tools.datasets import DatasetRequest, open_dataset
from tests import runs
from tests.release.pinned import STORED

ARCHIVE = STORED / "sources.tar.xz"
IMAGE_SIZE = (12, 16)
CONTAINERS = ("tfrecord", "parquet", "table", "petastorm", "tfds", "arrays")
SOURCES = [
    ("image_folder", "classes"),
    ("mask_folder", "masks"),
    *((kind, labels) for kind in CONTAINERS for labels in ("classes", "masks")),
]
AUGMENTATIONS = (
    *("random_flip", "random_vertical_flip", "random_quarter_turn", "random_scale"),
    *("random_rotation", "random_crop", "pad_and_crop", "random_resized_crop"),
    *("random_brightness", "color_jitter", "random_erasing", "auto_augment", "rand_augment"),
    *("mixup", "cutmix"),
)
TASKS = {"classes": {"type": "classification"}, "masks": {"type": "segmentation", "num_classes": 3}}


def roll(pixels, mask, random):
    shift = random.integers(1, 8)
    return np.roll(pixels, shift, axis=1), None if mask is None else np.roll(mask, shift, axis=1)


TRAINING = {
    "none": [],
    **{name: [name] for name in AUGMENTATIONS},
    "color_jitter": [{"name": "color_jitter", "hue": 0.1}],
    "rand_augment": [{"name": "rand_augment", "operations": 6}],  # so that each one is drawn
    "own function": [{"function": roll}],
    # Steps share a random stream, so this shows if one of them draws once more or once less.
    "all in turn": [{"function": roll}, *AUGMENTATIONS, {"function": roll}],
}
EVALUATION = {"plain": [], **{name: [name] for name in ("random_crop", "random_resized_crop")}}


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def source_keys(root, kind, labels, spark=None):
    folder = root / labels / kind
    if kind == "table":
        rows = spark.read.parquet(str(root / labels / "parquet")).orderBy("number").coalesce(1)
        rows.createOrReplaceTempView(f"released_{labels}")
    keys = {
        "mask_folder": {"images": f"{folder}/images", "masks": f"{folder}/masks"},
        "table": {"name": f"released_{labels}"},
        "petastorm": {"url": f"file://{folder}"},
        "tfds": {"name": "released_scenes", "data_dir": str(root / "tfds")},
        "arrays": {"path": f"{folder}.npz"},
    }
    return {"type": kind} | keys.get(kind, {"path": str(folder)})


def _digest(batches):
    shapes = [(batch.dtype.name, batch.shape) for batch in batches]
    content = repr(shapes).encode() + b"".join(batch.tobytes() for batch in batches)
    return hashlib.sha256(content).hexdigest()[:16]


def first_batches(source, labels, work_dir, only=None):
    """Digests of two epochs under each augmentation of a stored run, and of an evaluation."""
    found, unset = {}, {"loader": None, "initial_epoch": 0, "bands": None, "tiles": None}
    for use, augments in (("training", TRAINING), ("evaluation", EVALUATION)):
        for name, augment in augments.items():
            if only and f"{use}, {name}" not in only:
                continue
            keys = unset | {
                "source": source,
                "image_size": IMAGE_SIZE,
                "global_batch_size": 4,
                "training": use == "training",
                "augment": augment,
                "seed": 7,
                "task": TASKS[labels],
                "work_dir": work_dir,
            }
            dataset = open_dataset(convert(first_edition.upgrade(keys), DatasetRequest, ""), None)
            passes = dataset.repeat(2) if use == "training" else dataset
            pixels, truths = zip(*passes.as_numpy_iterator(), strict=True)
            found[f"{use}, {name}"] = {"pixels": _digest(pixels), "labels": _digest(truths)}
    return found


def fingerprint(source, labels, run_dir, tracking_uri):
    """What a run records of its data, and compares when it goes on."""
    builder = {"classes": "classifier", "masks": "smooth"}[labels]
    experiment = {
        "task": TASKS[labels],
        "model": {"builder": f"{runs.BUILDERS}:{builder}"},
        "image_size": 4,
        "train_data": source,
        "optimizer": {"name": "sgd"},
        "global_batch_size": 2,
        "epochs": 1,
        "eager": True,
        "reports": {"pictures": False, "tensorboard": False},
        "mlflow": {"experiment": "release", "tracking_uri": tracking_uri},
    }
    dbx_lib.train(experiment, run_dir, max_steps=1)
    (attempt,) = run_dir.glob("attempts/*/attempt.json")
    description = json.loads(attempt.read_text())["description"]
    return description["data"]["train_data"] | {"class_names": description["class_names"]}
