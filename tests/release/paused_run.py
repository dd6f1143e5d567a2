"""The stored PSPNet run: two epochs of four steps, paused after the third step."""

import dbx_lib
from tests import runs
from tests.release.pinned import STORED

ARCHIVE = STORED / "paused_run.zip"
PAUSE_STEP = 3


def experiment(root, tracking_uri):
    def source(split):
        folders = {kind: str(root / split / kind) for kind in ("images", "masks")}
        return {"type": "mask_folder"} | folders

    return {
        "task": {"type": "segmentation", "num_classes": 3},
        "model": {"name": "pspnet", "backbone": "resnet18", "width": 1 / 32, "head_channels": 8},
        "image_size": [24, 32],
        "train_data": source("train"),
        "validation_data": source("validation"),
        "augment": ["random_flip", {"name": "mixup", "alpha": 2}, "cutmix"],
        "optimizer": {
            "name": "sgd",
            "learning_rate": 0.02,
            "momentum": 0.9,
            "weight_decay": 0.01,
            "schedule": {"name": "poly"},
        },
        "global_batch_size": 6,
        "epochs": 2,
        "label_smoothing": 0.1,
        "class_weights": [0.5, 1, 2],
        "ema": {"decay": 0.4},  # the warm-up gives way to this after the pause
        "seed": 11,
        "reports": {"pictures": False, "tensorboard": False},
        "mlflow": {"experiment": "release", "tracking_uri": tracking_uri},
    }


def first_weights(root, tracking_uri):
    """A step at the rate 0 changes only batch norm's statistics, which are left out."""
    still = {"optimizer": {"name": "sgd", "learning_rate": 0}, "ema": None, "eager": True}
    dbx_lib.train(experiment(root, tracking_uri) | still, root / "fresh", max_steps=1)
    return {name: w for name, w in runs.weights_of(root / "fresh").items() if "moving_" not in name}


def ending(result):
    return {key: getattr(result, key) for key in ("status", "step", "epoch", "metrics", "best")}
