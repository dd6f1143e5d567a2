"""Tells a model's own losses that are sums over a batch from those that are not.

A worker has a part of the batch. Its penalty on the weights, or its mean over its examples, counts
by that part's size, while a sum over its examples counts whole. Keras does not say which is which,
and its `activity_regularizer` is a sum in some versions and a mean in others.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

_COPIES = 3


def find_summed_penalties(model: keras.Model, inputs: Any) -> list[int]:
    """The places of those in `model.losses` that grow when `inputs` are repeated."""

    def penalties(copies: int) -> np.ndarray:
        model(tf.nest.map_structure(lambda x: tf.repeat(x[:2], copies, 0), inputs), training=True)
        return np.abs([np.sum(penalty, dtype=np.float64) for penalty in model.losses])

    before = [variable.numpy() for variable in model.variables]
    try:
        for weight in model.trainable_weights:  # those that start at 0 would hide what follows
            if not weight.numpy().any():
                weight.assign(np.random.default_rng(0).uniform(-0.1, 0.1, weight.shape))
        once = penalties(1)
        # Halfway between the two answers, since dropout makes them vary.
        return np.flatnonzero(once.size and penalties(_COPIES) > _COPIES**0.5 * once).tolist()
    finally:
        for variable, value in zip(model.variables, before, strict=True):
            variable.assign(value)
