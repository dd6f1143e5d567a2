"""The training loss of one rank's examples, as its part of the global batch's mean."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dbx_lib.experiment.definition import Experiment
from dbx_lib.specs import Batch
from dbx_lib.targets import Target
from dbx_lib.tasks.losses.base import Loss, Weighting
from dbx_lib.tasks.metrics.base import Mean
from dbx_lib.tasks.scores import by_example

# Tells a model's own losses that are sums over a batch from those that are not. A worker has a part
# of the batch. Its penalty on the weights, or its mean over its examples, counts by that part's
# size, while a sum over its examples counts whole. Keras does not say which is which, and its
# `activity_regularizer` is a sum in some versions and a mean in others.

_COPIES = 3


def find_summed_penalties(model: keras.Model, inputs: tf.Tensor) -> list[int]:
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


Tensors = Batch[tf.Tensor]


def _targets(batch: Tensors) -> list[tuple[tf.Tensor, Any]]:
    """Labels, with how much each example's count."""
    if batch.share is None:
        return [(batch.labels, 1.0)]
    return [(batch.labels, batch.share), (batch.partner_labels, 1 - batch.share)]


class Objective:
    def __init__(
        self,
        experiment: Experiment,
        target: Target,
        class_weights: np.ndarray | None,
        summed_penalties: Collection[int] = (),
    ) -> None:
        self._experiment, self._summed_penalties = experiment, summed_penalties
        self._target, self._metric = target, experiment.task.step_mean()
        self._weighting = Weighting(experiment.label_smoothing, class_weights)

    def counts(self, batch: Tensors) -> tf.Tensor:
        """What each loss is a mean over, and last the metric. `__call__` takes the ranks' sum."""

        def count(loss: Loss | Mean) -> tf.Tensor:
            parts = (share * loss.counts(labels) for labels, share in _targets(batch))
            return tf.reduce_sum(tf.cast(sum(parts), tf.float64))

        return tf.stack([count(loss) for loss in (*self._experiment.losses, self._metric)])

    def __call__(
        self, outputs: list[tf.Tensor], batch: Tensors, counts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """These examples' part of the loss, and of the task's metric on the main output."""
        experiment, loss, metric = self._experiment, 0.0, 0.0
        terms: Sequence[Loss] = experiment.losses
        counts = tf.cast(tf.where(counts > 0, counts, 1), tf.float32)
        for labels, share in _targets(batch):
            main, *auxiliary = (experiment.task.scores(x, labels, self._target) for x in outputs)
            metric += tf.reduce_sum(share * by_example(self._metric.of_labels(main))) / counts[-1]
            for scores in (main, *auxiliary):
                weight = 1.0 if scores is main else experiment.model.auxiliary_weight
                for number, term in enumerate(terms):
                    summed = tf.reduce_sum(share * term.sums(scores, self._weighting))
                    loss += weight * term.weight * summed / counts[number]
        return loss, metric

    def penalty(self, penalties: Sequence[tf.Tensor], batch: Tensors) -> tf.Tensor:
        """These examples' part of the model's own losses. A sum over them is a part already."""
        examples = tf.cast(tf.shape(batch.images)[0], tf.float32)
        share, summed = examples / self._experiment.global_batch_size, self._summed_penalties
        parts = (tf.cast(tf.reduce_sum(penalty), tf.float32) for penalty in penalties)
        return sum(part if n in summed else share * part for n, part in enumerate(parts))
