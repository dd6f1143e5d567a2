"""Tells a model's own losses that are sums over a batch from those that are not.

A worker has a part of the batch. Its penalty on the weights, or its mean over its examples, counts
by that part's size, while a sum over its examples counts whole. Keras does not say which is which,
and its `activity_regularizer` is a sum in some versions and a mean in others.
"""

import contextlib
from collections.abc import Iterator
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

    with on_trial(model):
        once = penalties(1)
        # Halfway between the two answers, since dropout makes them vary.
        return np.flatnonzero(once.size and penalties(_COPIES) > _COPIES**0.5 * once).tolist()


@contextlib.contextmanager
def on_trial(model: keras.Model) -> Iterator[None]:
    """For eager calls that must leave no mark. Weights of 0 would hide their inputs, so none is."""
    before, was_eager = [v.numpy() for v in model.variables], tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # or a layer's own `tf.function` would keep this trace
    try:
        for weight in model.trainable_weights:
            if not weight.numpy().any():
                weight.assign(np.random.default_rng(0).uniform(-0.1, 0.1, weight.shape))
        yield
    finally:
        tf.config.run_functions_eagerly(was_eager)
        for variable, value in zip(model.variables, before, strict=True):
            variable.assign(value)
