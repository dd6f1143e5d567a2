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
from dbx_lib.experiment.own_code import BUILDER, FoundBuilder, is_trusted, not_the_same
from dbx_lib.launch.worker import Worker
from dbx_lib.models import saving
from dbx_lib.models.builders import build_model
from dbx_lib.models.settings import AnyModel, Custom
from dbx_lib.runs.checkpoints import TRAINING_FILE, Checkpoint
from dbx_lib.runs.records import RunDescription
from dbx_lib.training import probe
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
        self._described, self._precision = described, precision

    def answers(self, description: RunDescription) -> probe.Answers | None:
        """Of the model that users get. A checkpoint holds no code, so these recognise it."""
        own = saving.named_weights(self.main)
        averaged = {n: w for n, w in own.items() if w is not self.main_weights[n]}
        before = {name: tf.identity(weight.value) for name, weight in averaged.items()}
        for name, weight in averaged.items():
            weight.assign(self.main_weights[name])
        try:
            return probe.find_answers(self.main, probe.input_shape(description))
        finally:
            for name, weight in averaged.items():
                weight.assign(before[name])

    def to_files(
        self, main: Arrays, training: Arrays, answers: probe.Answers | None = None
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
            tolerance = probe.OTHER_DEVICE if is_exact else probe.OTHER_PRECISION
            return probe.agree(stored, self.answers(description), tolerance)
        if description.code or (model := _from_description(described, self._precision)) is None:
            return True
        load_weights(model, checkpoint)
        if (stored := probe.find_answers(model, probe.input_shape(description))) is None:
            return True
        tolerance = 10 * probe.ROUNDING if is_exact else probe.OTHER_DEVICE
        is_same = probe.agree(stored, self.answers(description), tolerance)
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


def _cast_to_float32(node: dict[str, Any]) -> dict[str, Any]:
    """Keras 3.5 records mixed precision's casts as operations, which would round deep pictures."""
    if node.get("class_name") == "Cast" and node["config"].get("dtype") in _HALVES:
        node["config"]["dtype"] = "float32"
    return node


def _penalties(model: keras.Model) -> list[tuple[str, Any]]:
    """They change how a model learns, and none of its answers."""
    weights = saving.named_weights(model).items()
    found = [(name, getattr(weight, "regularizer", None)) for name, weight in weights]
    found += [(n, own.activity_regularizer) for n, own in saving.named_layers(model)]
    return [(name, keras.regularizers.serialize(one)) for name, one in found if one]


def _from_description(described: dict[str, Any], precision: str) -> keras.Model | None:
    architecture = described.get("keras" if precision == "float32" else precision)
    if precision == "float32" and described.keys() & set(_HALVES):
        architecture = json.loads(json.dumps(architecture), object_hook=_cast_to_float32)
    with contextlib.suppress(TypeError, ValueError):  # another version of Keras may have written it
        return saving.from_architecture(architecture)
    return None


def _build(settings: AnyModel, checkpoint: Checkpoint, precision: str) -> keras.Model:
    description = checkpoint.manifest.description
    shape, classes = probe.input_shape(description), len(description.class_names)
    with computing_in(precision):
        return saving.main_model(build_model(settings, shape, classes, None))


def open_model(
    checkpoint: Checkpoint, builder: FoundBuilder | None, precision: str = "float32"
) -> keras.Model:
    """The model that users get, with the checkpoint's weights. `builder` is the fallback."""
    described = json.loads(checkpoint.read(ARCHITECTURE_FILE))
    if (model := _from_description(described, precision)) is None:
        settings = stored_experiment(checkpoint.manifest.description).model
        if isinstance(settings, Custom):
            return _open_by_builder(checkpoint, builder, precision, described.get("answers"))
        model = _build(settings, checkpoint, precision)
    load_weights(model, checkpoint)
    return model


def _open_by_builder(
    checkpoint: Checkpoint,
    builder: FoundBuilder | None,
    precision: str,
    stored: probe.Answers | None,
) -> keras.Model:
    """Edited code must give the stored answers to rounding. The same code gets more room."""
    if precision != "float32" and (builder is None or builder.is_edited):
        # Only its own builder knows which layers must stay in float32.
        console.warn(f"The checkpoint has your model in float32 only, not in {precision}.")
        return open_model(checkpoint, builder)
    if builder is None:
        raise InputError(
            f"The model of {checkpoint.run_dir} has layers of your own, and a checkpoint "
            "holds no code. Give the function that built it: load_model(..., "
            "builder=build), or --set model.builder=file.py:build."
        )
    description = checkpoint.manifest.description
    refusal = not_the_same(BUILDER, builder.place, checkpoint.run_dir)
    model = _build(Custom(builder=builder.function), checkpoint, precision)
    try:
        load_weights(model, checkpoint)
    except InputError as error:
        raise InputError(f"{refusal} {error}") from None
    is_same = not builder.is_edited
    if stored:
        is_exact = precision == description.experiment.get("precision", "float32") == "float32"
        room = probe.OTHER_DEVICE if is_exact else probe.OTHER_PRECISION
        found = probe.find_answers(model, probe.input_shape(description))
        is_same = probe.agree(stored, found, room if is_same else probe.ROUNDING)
    if not (is_same or builder.is_trusted):
        raise refusal
    return model


def load_weights(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Into a model without auxiliary outputs."""
    values = safetensors.numpy.load(checkpoint.read(MODEL_FILE))
    saving.assign_weights(saving.named_weights(model), values)
    saving.refresh_constants(model)
