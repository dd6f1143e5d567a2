"""A model's answers on a few made-up pictures, by which it is recognised when it is built again."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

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


def find_answers(model: keras.Model, shape: Sequence[int]) -> Answers | None:
    """None if they are not finite, or the model draws at random. It leaves the model as it is."""
    state = [(own, tf.identity(own.value)) for own in model.non_trainable_variables]

    def answer(pair: np.ndarray) -> np.ndarray:
        logits = tf.nest.flatten(model(tf.constant(pair), training=False))[0]
        logits = np.asarray(tf.cast(logits, tf.float32)).reshape(len(pair), -1)
        if logits.shape[1] <= _MOST_LOGITS:
            return logits
        return logits[:, np.random.RandomState(0).randint(logits.shape[1], size=_MOST_LOGITS)]

    first, second = np.split(_pictures(shape), 2)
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
