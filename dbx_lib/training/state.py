"""A model and its optimizer as the files of a checkpoint, and back."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from dbx_lib.experiment.changes import BUILDER, is_trusted, not_the_same
from dbx_lib.inference import stored_model
from dbx_lib.inference.stored_model import (
    ARCHITECTURE_FILE,
    Arrays,
    Variables,
    _from_description,
    _on_host,
    load_weights,
    read_values,
)
from dbx_lib.launch.worker import Worker
from dbx_lib.models import saving
from dbx_lib.runs.checkpoints import MODEL_FILE, TRAINING_FILE, Checkpoint
from dbx_lib.runs.records import RunDescription


def quick_digest(variables: Variables) -> bytes:
    """64 bits for each weight, several times quicker than SHA-256, for comparing ranks."""
    with tf.device("CPU"):
        prints = [tf.fingerprint(tf.expand_dims(t, 0)) for t in _on_host(variables).values()]
    return b"".join(part.numpy().tobytes() for part in prints)


def are_finite(variables: Variables) -> bool:
    floats = [t for t in map(tf.convert_to_tensor, variables.values()) if t.dtype.is_floating]
    # A sum is the quickest look, though one of huge values may overflow.
    return all(np.isfinite(tf.reduce_sum(t)) or np.isfinite(t).all() for t in floats)


class TrainingState:
    """The weights that users get, and apart from them, those that only a resume needs."""

    def __init__(
        self,
        model: keras.Model,
        slots: Variables,
        averages: Mapping[int, keras.Variable],
        precision: str,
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
        self._described, self._precision = described, precision

    def answers(self, description: RunDescription) -> stored_model.Answers | None:
        """Of the model that users get. A checkpoint holds no code, so these recognise it."""
        own = saving.named_weights(self.main)
        averaged = {n: w for n, w in own.items() if w is not self.main_weights[n]}
        before = {name: tf.identity(weight.value) for name, weight in averaged.items()}
        for name, weight in averaged.items():
            weight.assign(self.main_weights[name])
        try:
            return stored_model.find_answers(self.main, description)
        finally:
            for name, weight in averaged.items():
                weight.assign(before[name])

    def to_files(
        self, main: Arrays, training: Arrays, answers: stored_model.Answers | None = None
    ) -> dict[str, bytes]:
        described = self._described | ({"answers": answers} if answers else {})
        return {
            ARCHITECTURE_FILE: json.dumps(described).encode(),
            MODEL_FILE: safetensors.numpy.save(main),
            TRAINING_FILE: safetensors.numpy.save(training),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        described = json.loads(checkpoint.read(ARCHITECTURE_FILE))
        saving.check_outline(self._model, described["outline"])
        files = map(checkpoint.read, (MODEL_FILE, TRAINING_FILE))
        self.assign(*map(safetensors.numpy.load, files))
        builder = checkpoint.manifest.description.experiment["model"].get("builder")
        if builder and not is_trusted() and not self._is_stored_model(checkpoint, described):
            raise not_the_same(BUILDER, builder, checkpoint.run_dir)

    def _is_stored_model(self, checkpoint: Checkpoint, described: dict[str, Any]) -> bool:
        """For what the driver cannot see in the code, or has no digest of."""
        description, is_exact = checkpoint.manifest.description, self._precision == "float32"
        if stored := described.get("answers"):
            tolerance = stored_model.OTHER_DEVICE if is_exact else stored_model.OTHER_PRECISION
            return stored_model.agree(stored, self.answers(description), tolerance)
        if description.code or (model := _from_description(described, self._precision)) is None:
            return True
        load_weights(model, checkpoint)
        if (stored := stored_model.find_answers(model, description)) is None:
            return True
        tolerance = 10 * stored_model.ROUNDING if is_exact else stored_model.OTHER_DEVICE
        is_same = stored_model.agree(stored, self.answers(description), tolerance)
        return is_same and _penalties(model) == _penalties(self.main)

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


def _penalties(model: keras.Model) -> list[tuple[str, Any]]:
    """They change how a model learns, and none of its answers."""
    weights = saving.named_weights(model).items()
    found = [(name, getattr(weight, "regularizer", None)) for name, weight in weights]
    found += [(n, own.activity_regularizer) for n, own in saving.named_layers(model)]
    return [(name, keras.regularizers.serialize(one)) for name, one in found if one]
