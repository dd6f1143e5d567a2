"""Tells a model's layers which examples of the global batch they are looking at."""

import functools
from typing import Any

import tensorflow as tf


@functools.cache
def _state() -> tf.Variable:
    """One for the process, since a layer's own `tf.function` keeps what it first saw."""
    return tf.Variable(tf.ones(4, tf.int64), trainable=False)


class Slots:
    """The step's key, and the slots of the pass that is running."""

    def __init__(self) -> None:
        self._state = _state()

    def assign(self, *, key: Any, first: Any, stride: Any, count: Any) -> None:
        self._state.assign(tf.stack([tf.cast(v, tf.int64) for v in (key, first, stride, count)]))

    @property
    def key(self) -> tf.Tensor:
        return self._state[0]

    def of_rows(self, rows: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """For each row of a tensor: its example's slot, and its number in the whole batch's tensor.

        An example has several rows where a layer folds windows or heads into the first axis.
        """
        _, first, stride, count = tf.unstack(self._state)
        numbers = tf.cast(tf.range(rows), tf.int64)
        each = tf.maximum(tf.cast(rows, tf.int64) // count, 1)
        slots = first + stride * tf.minimum(numbers // each, count - 1)
        return slots, slots * each + numbers % each
