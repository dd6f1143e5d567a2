"""Pictures whose labels say which of their three bands are bright, in each format with rows."""

import numpy as np
import tensorflow as tf

from tests import formats, runs
from tests.pictures import encode

NAMES = ["blue", "green", "red"]


def rows(count):
    """Example 0 has no label, and example 7 all three."""
    return np.arange(count)[:, None] >> np.arange(3) & 1


def names(count):
    return [np.compress(row, NAMES).tolist()[::-1] for row in rows(count)]


def images(count):
    noise = np.random.RandomState(count).randint(60, size=(count, 8, 8, 3))
    return (noise + 190 * rows(count)[:, None, None, ::-1]).astype(np.uint8)


def arrays(root, labels):
    return {"type": "arrays", "images": images(len(labels)), "labels": labels}


def parquet(root, labels):
    files = list(map(encode, images(len(labels))))
    for number, part in enumerate(np.s_[:1, 1:5, 5:]):  # the first file has no label at all
        columns = {"image": files[part], "label": labels[part]}
        formats.write_rows(root / f"{number}.parquet", columns, row_group_size=3)
    return {"type": "parquet", "path": str(root)}


def tfrecord(root, labels):
    root.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(root / "all.tfrecord")) as writer:
        for image, label in zip(images(len(labels)), labels, strict=True):
            feature = {"int64_list": {"value": label}}
            if all(isinstance(value, str) for value in label):
                feature = {"bytes_list": {"value": [name.encode() for name in label]}}
            features = {"image": {"bytes_list": {"value": [encode(image)]}}, "label": feature}
            features = {key: tf.train.Feature(**value) for key, value in features.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return {"type": "tfrecord", "path": str(root)}


def experiment(root, source):
    return {
        "task": "multilabel",
        "model": {"builder": f"{runs.BUILDERS}:classifier"},
        "image_size": 8,
        "train_data": source,
        "validation_fraction": 0.25,
        "augment": ["random_flip", "cutmix"],
        "loader": {"cache": "memory"},
        "optimizer": {"name": "adam", "learning_rate": 0.1},
        "global_batch_size": 12,
        "epochs": 6,
        "monitor": "val_f1",
        "mlflow": {"experiment": "tests", "tracking_uri": runs.empty_store(root)},
    }
