"""The loss of both tasks: cross-entropy for each label, be it a picture's or a pixel's."""

import tensorflow as tf


def cross_entropies(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """float32, shaped like `labels`; zero where the label is negative, which means ignored."""
    losses = tf.nn.log_softmax(tf.cast(logits, tf.float32))
    # Not the sparse op, whose GPU kernel is not deterministic.
    chosen = tf.one_hot(labels, logits.shape[-1], on_value=True, off_value=False)
    return -tf.reduce_sum(tf.where(chosen, losses, 0.0), axis=-1)
