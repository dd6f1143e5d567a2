"""A model and its optimizer as the files of a checkpoint, and back."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from dbx_lib import console
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import stored_experiment
from dbx_lib.launch.worker import Worker
from dbx_lib.models import saving
from dbx_lib.models.builders import Builder, build_model
from dbx_lib.models.settings import Custom
from dbx_lib.runs.checkpoints import TRAINING_FILE, Checkpoint
from dbx_lib.specs import ImageSpec
from dbx_lib.training.jobs import MODEL_FILE
from dbx_lib.training.precision import computing_in

Arrays = dict[str, np.ndarray]
Variables = Mapping[str, Any]

ARCHITECTURE_FILE = "architecture.json"
_HALVES = ("float16", "bfloat16")


def read_values(variables: Variables) -> Arrays:
    """A snapshot. On a CPU nothing is copied yet: TensorFlow copies a held value to update it."""
    return {name: np.asarray(memoryview(t)) for name, t in _on_host(variables).items()}


def _on_host(variables: Variables) -> dict[str, tf.Tensor]:
    with tf.device("CPU"):
        return {name: tf.identity(tf.convert_to_tensor(v)) for name, v in variables.items()}


def quick_digest(variables: Variables) -> bytes:
    """64 bits for each weight, several times quicker than SHA-256, for comparing ranks."""
    with tf.device("CPU"):
        prints = [tf.fingerprint(tf.expand_dims(t, 0)) for t in _on_host(variables).values()]
    return b"".join(part.numpy().tobytes() for part in prints)


def are_finite(variables: Variables) -> bool:
    floats = [t for t in map(tf.convert_to_tensor, variables.values()) if t.dtype.is_floating]
    # A sum is the quickest look, though one of huge values may overflow.
    return all(np.isfinite(tf.reduce_sum(t)) or np.isfinite(t).all() for t in floats)


def digest(values: Arrays) -> str:
    sha = hashlib.sha256()
    for name in sorted(values):
        sha.update(values[name].data)
    return sha.hexdigest()


class TrainingState:
    """The weights that users get, and apart from them, those that only a resume needs."""

    def __init__(
        self, model: keras.Model, slots: Variables, averages: Mapping[int, Any], precision: str
    ) -> None:
        """`averages`, by the `id` of a weight, are what users get in its place."""
        self._model, self.main = model, saving.main_model(model)
        own = saving.named_weights(self.main)
        self.main_weights = {name: averages.get(id(weight), weight) for name, weight in own.items()}
        in_main = {id(weight) for weight in own.values()}
        self.training_weights = {
            f"auxiliary/{name}": weight
            for name, weight in saving.named_weights(model).items()
            if id(weight) not in in_main
        } | dict(slots)
        self.training_weights |= {f"unaveraged/{n}": w for n, w in own.items() if id(w) in averages}
        stock = saving.architecture_of(self.main)
        described = {"keras": stock, "outline": saving.outline(model)}
        if precision != "float32":  # the weights are float32, and so run anywhere
            plain = json.loads(json.dumps(stock).replace(f'"mixed_{precision}"', '"float32"'))
            described |= {"keras": plain, precision: stock}
        self.needs_builder = stock is None
        self._architecture = json.dumps(described).encode()

    def to_files(self, main: Arrays, training: Arrays) -> dict[str, bytes]:
        return {
            ARCHITECTURE_FILE: self._architecture,
            MODEL_FILE: safetensors.numpy.save(main),
            TRAINING_FILE: safetensors.numpy.save(training),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        outline = json.loads(checkpoint.read(ARCHITECTURE_FILE))["outline"]
        saving.check_outline(self._model, outline)
        files = map(checkpoint.read, (MODEL_FILE, TRAINING_FILE))
        self.assign(*map(safetensors.numpy.load, files))

    def assign(self, main: Arrays, training: Arrays) -> None:
        saving.assign_weights(self.main_weights, main)
        saving.assign_weights(self.training_weights, training)
        saving.refresh_constants(self._model)

    def align(self, worker: Worker) -> None:
        """Give every rank rank 0's state."""
        if worker.size > 1:
            parts = self.main_weights, self.training_weights
            own = worker.rank == 0 and list(map(read_values, parts))
            self.assign(*worker.broadcast(own))


def _cast_to_float32(node: dict[str, Any]) -> dict[str, Any]:
    """Keras 3.5 records mixed precision's casts as operations, which would round deep pictures."""
    if node.get("class_name") == "Cast" and node["config"].get("dtype") in _HALVES:
        node["config"]["dtype"] = "float32"
    return node


def open_model(
    checkpoint: Checkpoint, builder: str | Builder | None, precision: str = "float32"
) -> keras.Model:
    """The model that users get, with the checkpoint's weights. `builder` is the fallback."""
    description, model = checkpoint.manifest.description, None
    described = json.loads(checkpoint.read(ARCHITECTURE_FILE))
    architecture = described.get("keras" if precision == "float32" else precision)
    if precision == "float32" and described.keys() & set(_HALVES):
        architecture = json.loads(json.dumps(architecture), object_hook=_cast_to_float32)
    with contextlib.suppress(TypeError, ValueError):  # another version of Keras may have written it
        model = saving.from_architecture(architecture)
    if model is None:
        settings = stored_experiment(description).model
        if isinstance(settings, Custom):
            if builder is None and precision != "float32":
                # Only its builder knows which layers must stay in float32.
                console.warn(f"The checkpoint has your model in float32 only, not in {precision}.")
                return open_model(checkpoint, None)
            if builder is None:
                raise InputError(
                    f"The model of {checkpoint.run_dir} has layers of your own, and a checkpoint "
                    "holds no code. Give the function that built it: load_model(..., "
                    "builder=build), or --set model.builder=file.py:build."
                )
            settings = Custom(builder=builder)
        shape = ImageSpec.of(description.picture_scaling).shape(
            description.experiment["image_size"]
        )
        with computing_in(precision):
            whole = build_model(settings, shape, len(description.class_names), None)
        model = saving.main_model(whole)
    load_weights(model, checkpoint)
    return model


def load_weights(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Into a model without auxiliary outputs."""
    values = safetensors.numpy.load(checkpoint.read(MODEL_FILE))
    saving.assign_weights(saving.named_weights(model), values)
    saving.refresh_constants(model)
