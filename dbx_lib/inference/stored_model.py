"""Opens a checkpoint's model, and recognises it by its weights and its answers."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from dbx_lib import console
from dbx_lib.errors import InputError
from dbx_lib.experiment.changes import BUILDER, FoundBuilder, not_the_same
from dbx_lib.experiment.definition import stored_experiment
from dbx_lib.experiment.written_labels import stored_target
from dbx_lib.models import saving
from dbx_lib.models.builders import build_model
from dbx_lib.models.saving import computing_in
from dbx_lib.models.settings import AnyModel, Custom
from dbx_lib.runs.checkpoints import MODEL_FILE, Checkpoint
from dbx_lib.runs.records import RunDescription
from dbx_lib.specs import ImageSpec

Answers = list[list[float]]  # by picture, some of its logits

# Shares of a picture's largest logit: what rounding explains, and what another device or
# precision may.
ROUNDING, OTHER_DEVICE, OTHER_PRECISION = 1e-4, 2e-2, 0.25
_MOST_LOGITS = 256


def input_shape(description: RunDescription) -> tuple[int, int, int]:
    return ImageSpec.of(description.picture_scaling).shape(description.experiment["image_size"])


def _pictures(shape: Sequence[int]) -> np.ndarray:
    """Noise, patches, a dark ramp and one colour. Checkpoints hold their answers, so they stay."""
    random, (height, width, bands) = np.random.RandomState(0), shape
    rows, columns = np.ogrid[:height, :width]
    patches = (random.randint(4, size=(4, 4, bands)) * 85)[rows * 4 // height, columns * 4 // width]
    ramp = (40 * rows // height + 20 * columns // width)[..., None]
    parts = random.randint(256, size=shape), patches, ramp, random.randint(128, 256, size=bands)
    return np.stack([np.broadcast_to(part, shape) for part in parts]).astype(np.float32)


def find_answers(model: keras.Model, description: RunDescription) -> Answers | None:
    """None if they are not finite, or the model draws at random. It leaves the model as it is."""
    target = stored_target(description, stored_experiment(description).task)
    state = [(own, tf.identity(own.value)) for own in model.non_trainable_variables]

    def answer(pair: np.ndarray) -> np.ndarray:
        logits = tf.nest.flatten(model(tf.constant(pair), training=False))[0]
        logits = target.comparable(np.asarray(tf.cast(logits, tf.float32))).reshape(len(pair), -1)
        if logits.shape[1] <= _MOST_LOGITS:
            return logits
        return logits[:, np.random.RandomState(0).randint(logits.shape[1], size=_MOST_LOGITS)]

    first, second = np.split(_pictures(input_shape(description)), 2)
    found, again = np.concatenate([answer(first), answer(second)]), answer(first)
    for variable, value in state:
        variable.assign(value)
    is_usable = np.isfinite(found).all() and agree(found[:2].tolist(), again.tolist(), ROUNDING)
    return found.tolist() if is_usable else None


def agree(stored: Answers, found: Answers | None, tolerance: float) -> bool:
    if found is None or np.shape(found) != np.shape(stored):
        return False
    scales = np.abs(stored).max(axis=1, keepdims=True)
    return bool((np.abs(np.subtract(found, stored)) <= tolerance * scales + 1e-7).all())


Arrays = dict[str, np.ndarray]


Variables = Mapping[str, keras.Variable]


ARCHITECTURE_FILE = "architecture.json"


_HALVES = ("float16", "bfloat16")


def read_values(variables: Variables) -> Arrays:
    """A snapshot. On a CPU nothing is copied yet: TensorFlow copies a held value to update it."""
    return {name: np.asarray(memoryview(t)) for name, t in _on_host(variables).items()}


def _on_host(variables: Variables) -> dict[str, tf.Tensor]:
    with tf.device("CPU"):
        return {name: tf.identity(tf.convert_to_tensor(v)) for name, v in variables.items()}


def digest(values: Arrays) -> str:
    sha = hashlib.sha256()
    for name in sorted(values):
        sha.update(values[name].data)
    return sha.hexdigest()


def _cast_to_float32(node: dict[str, Any]) -> dict[str, Any]:
    """Keras 3.5 records mixed precision's casts as operations, which would round deep pictures."""
    if node.get("class_name") == "Cast" and node["config"].get("dtype") in _HALVES:
        node["config"]["dtype"] = "float32"
    return node


def _from_description(described: dict[str, Any], precision: str) -> keras.Model | None:
    architecture = described.get("keras" if precision == "float32" else precision)
    if precision == "float32" and described.keys() & set(_HALVES):
        architecture = json.loads(json.dumps(architecture), object_hook=_cast_to_float32)
    with contextlib.suppress(TypeError, ValueError):  # another version of Keras may have written it
        return saving.from_architecture(architecture)
    return None


def _build(settings: AnyModel, checkpoint: Checkpoint, precision: str) -> keras.Model:
    description = checkpoint.manifest.description
    shape, classes = input_shape(description), len(description.class_names)
    with computing_in(precision):
        model, task = (
            build_model(settings, shape, classes, None),
            stored_experiment(description).task,
        )
    return saving.main_model(task.finished(model, shape, stored_target(description, task)))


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
    stored: Answers | None,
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
        room = OTHER_DEVICE if is_exact else OTHER_PRECISION
        found = find_answers(model, description)
        is_same = agree(stored, found, room if is_same else ROUNDING)
    if not (is_same or builder.is_trusted):
        raise refusal
    return model


def load_weights(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Into a model without auxiliary outputs."""
    values = safetensors.numpy.load(checkpoint.read(MODEL_FILE))
    saving.assign_weights(saving.named_weights(model), values)
    saving.refresh_constants(model)
