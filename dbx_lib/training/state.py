"""A model and its optimizer as the files of a checkpoint, and back."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from dbx_lib.errors import InputError
from dbx_lib.models import saving
from dbx_lib.models.builders import Builder, build_model
from dbx_lib.models.settings import Custom
from dbx_lib.store.checkpoints import Checkpoint

Arrays = dict[str, np.ndarray]

MODEL_FILE, TRAINING_FILE = "model.safetensors", "training.safetensors"
ARCHITECTURE_FILE = "architecture.json"


def read_values(variables: Mapping[str, Any]) -> Arrays:
    return {name: np.array(variable.numpy(), order="C") for name, variable in variables.items()}


def digest(values: Arrays) -> str:
    sha = hashlib.sha256()
    for name in sorted(values):
        sha.update(values[name].tobytes())
    return sha.hexdigest()


class TrainingState:
    """The weights that users get, and apart from them, those that only a resume needs."""

    def __init__(self, model: keras.Model, slots: Mapping[str, keras.Variable]) -> None:
        self._model, self.main = model, saving.main_model(model)
        self.main_weights = saving.named_weights(self.main)
        in_main = {id(weight) for weight in self.main_weights.values()}
        self.training_weights = {
            f"auxiliary/{name}": weight
            for name, weight in saving.named_weights(model).items()
            if id(weight) not in in_main
        } | dict(slots)
        stock = saving.architecture_of(self.main)
        self.needs_builder = stock is None
        self._architecture = json.dumps({"keras": stock, "outline": saving.outline(model)}).encode()

    def to_files(self, main: Arrays, training: Arrays) -> dict[str, bytes]:
        return {
            ARCHITECTURE_FILE: self._architecture,
            MODEL_FILE: safetensors.numpy.save(main),
            TRAINING_FILE: safetensors.numpy.save(training),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        outline = json.loads(checkpoint.read(ARCHITECTURE_FILE))["outline"]
        saving.check_outline(self._model, outline)
        main, training = (
            safetensors.numpy.load(checkpoint.read(file)) for file in (MODEL_FILE, TRAINING_FILE)
        )
        self.assign(main, training)

    def assign(self, main: Arrays, training: Arrays) -> None:
        saving.assign_weights(self.main_weights, main)
        saving.assign_weights(self.training_weights, training)


def rebuild_model(checkpoint: Checkpoint) -> keras.Model | None:
    """From the stored architecture alone; None if the model has code of the user's own."""
    stored = json.loads(checkpoint.read(ARCHITECTURE_FILE))["keras"]
    try:
        return saving.from_architecture(stored)
    except (TypeError, ValueError):
        return None


def open_model(checkpoint: Checkpoint, builder: str | Builder | None) -> keras.Model:
    """The model that users get, with the checkpoint's weights. `builder` is the fallback."""
    description = checkpoint.manifest["description"]
    if (model := rebuild_model(checkpoint)) is None:
        if builder is None:
            raise InputError(
                f"The model of {checkpoint.run_dir} has layers of your own, and a checkpoint holds "
                "no code. Give the function that built it: load_model(..., builder=build), or "
                "--set model.builder=file.py:build."
            )
        shape = (*description["experiment"]["image_size"], 3)
        classes = len(description["class_names"])
        model = saving.main_model(build_model(Custom(builder=builder), shape, classes, None))
    values = safetensors.numpy.load(checkpoint.read(MODEL_FILE))
    saving.assign_weights(saving.named_weights(model), values)
    return model
