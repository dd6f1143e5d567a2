"""Small trained runs and their exports, one for each way that a model may see a picture."""

import functools

import pytest

import dbx_lib
from tests import runs
from tests.pictures import write_photos

PSPNET = {"name": "pspnet", "backbone": "resnet18", "width": 0.0625}
KINDS = {
    "classifier": ("classifier", {}),
    "centre classifier": ("classifier", {"augment": ["random_resized_crop"]}),
    "window classifier": ("classifier", {"augment": ["random_crop"], "image_size": [70, 20]}),
    "segmenter": ("segmenter", {"model": PSPNET, "image_size": [32, 24], "eager": True}),
    "window segmenter": ("segmenter", {"augment": ["random_crop"], "image_size": [32, 24]}),
}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """By kind: the experiment and the result. Each validates on four JPEGs of 61 x 83 pixels."""

    @functools.cache
    def train(kind):
        (builder, keys), root = KINDS[kind], tmp_path_factory.mktemp("trained")
        experiment = runs.tiny_experiment(root, builder, augment=[], epochs=2) | keys
        for key, count in (("train_data", 8), ("validation_data", 4)):
            experiment[key] = write_photos(root / key, count, masks=builder == "segmenter")
        if builder == "classifier":
            experiment["task"] = "classification"
        with pytest.MonkeyPatch.context() as patch:
            runs.join_group_of_one(patch)
            return experiment, dbx_lib.train(experiment, root / "run")

    return train


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    """By kind: the export of that run."""

    @functools.cache
    def export(kind):
        with pytest.MonkeyPatch.context() as patch:
            runs.join_group_of_one(patch)
            return dbx_lib.export(trained(kind)[1], tmp_path_factory.mktemp("exported"))

    return export
