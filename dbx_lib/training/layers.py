"""Batch norm's statistics and a model's other running statistics, alike on any number of ranks.

For that, `Slots` tells the layers which examples of the global batch they are looking at.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.layers import BatchNormalization

from dbx_lib.compat import patching
from dbx_lib.compat.keras_private import has_replaced_moments, replace_moments, restore_moments
from dbx_lib.experiment.passes import BatchPlan
from dbx_lib.launch.worker import Worker
from dbx_lib.models.blocks import Length
from dbx_lib.models.saving import named_layers

_Share: TypeAlias = float | tf.Tensor | tf.Variable
_Call = Callable[..., tf.Tensor]

_MOST_PIECES = 8  # each is one more call of the layer in the graph


@functools.cache
def _slots_variable() -> tf.Variable:
    """One for the process, since a layer's own `tf.function` keeps what it first saw."""
    return tf.Variable(tf.ones(4, tf.int64), trainable=False)


class Slots:
    """The step's key, and the slots of the pass that is running."""

    def __init__(self) -> None:
        self._state = _slots_variable()

    def assign(
        self,
        *,
        key: int | tf.Tensor,
        first: int | tf.Tensor,
        stride: int | tf.Tensor,
        count: Length,
    ) -> None:
        self._state.assign(tf.stack([tf.cast(v, tf.int64) for v in (key, first, stride, count)]))

    @property
    def key(self) -> tf.Tensor:
        return self._state[0]

    def of_rows(self, rows: Length) -> tuple[tf.Tensor, tf.Tensor]:
        """For each row of a tensor: its example's slot, and its number in the whole batch's tensor.

        An example has several rows where a layer folds windows or heads into the first axis.
        """
        _, first, stride, count = tf.unstack(self._state)
        numbers = tf.cast(tf.range(rows), tf.int64)
        each = tf.maximum(tf.cast(rows, tf.int64) // count, 1)
        slots = first + stride * tf.minimum(numbers // each, count - 1)
        return slots, slots * each + numbers % each


def learning_norms(model: keras.Model) -> dict[str, BatchNormalization]:
    """By name, the layers that take statistics of the batch in training."""
    layers = {id(layer): (name, layer) for name, layer in named_layers(model)}.values()
    return {n: x for n, x in layers if isinstance(x, BatchNormalization) and x.trainable}


def takes_groups(norm: BatchNormalization) -> bool:
    """The others get the whole pass's statistics: they ask for it, or do more than we know."""
    is_stock = type(norm).call is BatchNormalization.call
    return is_stock and not norm.synchronized and not getattr(norm, "renorm", False)


def synchronise_norms(
    model: keras.Model, worker: Worker, *, everywhere: bool, share: _Share = 1.0
) -> bool:
    """Keras' own `synchronized=True` does nothing outside a strategy, so it is honoured here.

    `share` is what this rank's gradients will be multiplied by. At 0, its examples do not count.
    Returns whether any layer now sums across the ranks.
    """
    has_any = False
    for name, layer in named_layers(model):
        is_norm = isinstance(layer, BatchNormalization)
        if is_norm and worker.size > 1 and (everywhere or layer.synchronized):
            replace_moments(layer, functools.partial(_pooled_moments, layer, worker, share, name))
            has_any = True
    return has_any


def _pooled_moments(
    layer: BatchNormalization,
    worker: Worker,
    share: _Share,
    name: str,
    inputs: tf.Tensor,
    mask: tf.Tensor | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Mean and variance over all ranks' examples, however many each has."""
    axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
    weight = tf.cast(share, tf.float64)
    sums = _pool(tf.sign(weight) * _power_sums(inputs, axes, mask), worker, name, weight)
    mean, variance = _moments_from(sums)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _power_sums(inputs: tf.Tensor, axes: list[int], mask: tf.Tensor | None) -> tf.Tensor:
    """The count, the sum and the sum of squares, on the axis before the channels.

    They are float64, because the variance is a difference of large numbers.
    """
    if mask is None:
        mean, variance = tf.nn.moments(inputs, axes)
        count = tf.size(inputs, tf.int64) // tf.size(mean, tf.int64)
    else:
        counts = tf.broadcast_to(tf.cast(mask, inputs.dtype)[..., None], tf.shape(inputs))
        count = tf.reduce_sum(counts, axes, keepdims=True)
        centre = tf.math.divide_no_nan(tf.reduce_sum(counts * inputs, axes, keepdims=True), count)
        mean, count = tf.reduce_sum(centre, axes), tf.reduce_sum(count, axes)
        squares = tf.reduce_sum(counts * tf.square(inputs - centre), axes)
        variance = tf.math.divide_no_nan(squares, count)
    count, mean, variance = (tf.cast(value, tf.float64) for value in (count, mean, variance))
    return tf.stack([count * x for x in (tf.ones_like(mean), mean, variance + mean * mean)], -2)


def _moments_from(sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    total, first, second = tf.unstack(sums, 3, axis=-2)
    total = tf.maximum(tf.stop_gradient(total), 1)  # a mask may leave nothing
    mean = first / total
    return mean, tf.maximum(second / total - mean * mean, 0)


def _pool(sums: tf.Tensor, worker: Worker, name: str, weight: _Share = 1.0) -> tf.Tensor:
    weight = tf.cast(weight, tf.float64)

    @tf.custom_gradient
    def pool(own: tf.Tensor) -> tuple[tf.Tensor, _Call]:
        # Every rank's loss depends on this rank's sums, so their gradients are summed too.
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            gradient = weight * tf.ensure_shape(gradient, own.shape)
            return tf.math.divide_no_nan(worker.all_reduce(gradient, name=f"{name}back"), weight)

        return worker.all_reduce(own, name=f"{name}moments"), backward

    return pool(sums)


class NormGroups:
    """Within `in_use`, batch norm takes each example's statistics from its group in the plan.

    A layer moves its averages towards the mean of its examples' statistics, which is what
    `StatisticsDrift` can pool exactly.
    """

    def __init__(self, model: keras.Model, worker: Worker, plan: BatchPlan, slots: Slots) -> None:
        self._worker, self._slots = worker, slots
        self._norms = {
            n: x for n, x in learning_norms(model).items() if not has_replaced_moments(x)
        }
        self._groups, self._spanning = plan.groups(), plan.spanning_groups()
        self._is_pass_one_group = not plan.whole_groups and self._groups.max() < plan.passes
        passes = plan.slots(worker.rank)
        sizes = [np.unique(self._groups[held], return_counts=True)[1] for held in passes]
        is_even = len({len(s) for s in sizes}) == 1 and all(s.min() == s.max() for s in sizes)
        # How many groups of one size each pass holds, if that is all there is to know.
        self._pieces = len(sizes[0]) if is_even and not self._spanning else None
        is_any_pooled = not all(map(takes_groups, self._norms.values()))
        self.has_sums = worker.size > 1 and bool(self._norms and (self._spanning or is_any_pooled))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around one forward pass, once the slots are assigned."""
        with contextlib.ExitStack() as stack:
            for name, norm in self._norms.items():
                if not self._is_pass_one_group and takes_groups(norm):
                    call = functools.partial(self._call, norm, norm.call, name)
                    stack.enter_context(patching.attribute(norm, "call", call))
                elif self._worker.size > 1:
                    moments = functools.partial(_pooled_moments, norm, self._worker, 1.0, name)
                    replace_moments(norm, moments)
                    stack.callback(restore_moments, norm)
            yield

    def _call(
        self,
        norm: BatchNormalization,
        stock: _Call,
        name: str,
        inputs: tf.Tensor,
        training: bool | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if not training or self._pieces == 1:
            return stock(inputs, training=training, mask=mask)
        if self._pieces and self._pieces <= _MOST_PIECES and mask is None:
            return _in_pieces(norm, stock, tf.split(inputs, self._pieces))
        outputs = self._by_row(norm, name, tf.cast(inputs, norm.variable_dtype), mask)
        return tf.cast(outputs, norm.compute_dtype)

    def _by_row(
        self, norm: BatchNormalization, name: str, x: tf.Tensor, mask: tf.Tensor | None
    ) -> tf.Tensor:
        """For groups of any sizes, also where they span workers."""
        rank, count = x.shape.rank, int(self._groups.max()) + 1
        axis, channels = norm.axis % rank, x.shape[norm.axis]
        slots, _ = self._slots.of_rows(x.shape[0] or tf.shape(x)[0])
        # Products with ones and zeros, since a scatter's sums on a GPU are not repeatable.
        members = tf.one_hot(tf.gather(self._groups, slots), count, dtype=tf.float64)
        by_row = _power_sums(x, [a for a in range(1, rank) if a != axis], mask)
        sums = tf.matmul(members, tf.reshape(by_row, [-1, 3 * channels]), transpose_a=True)
        if self._spanning:  # a rank that holds none of them joins the sums all the same
            picks = tf.one_hot(self._spanning, count, dtype=tf.float64)
            own = picks @ sums
            sums += tf.matmul(picks, _pool(own, self._worker, name) - own, transpose_a=True)
        moments = _moments_from(tf.reshape(sums, [count, 3, channels]))
        mean, variance = (tf.cast(members @ moment, x.dtype) for moment in moments)
        for moving, now in ((norm.moving_mean, mean), (norm.moving_variance, variance)):
            now = tf.stop_gradient(tf.reduce_mean(now, axis=0))
            moving.assign(moving * norm.momentum + now * (1 - norm.momentum))
        factor = tf.math.rsqrt(variance + norm.epsilon)
        factor *= tf.convert_to_tensor(norm.gamma) if norm.scale else 1
        offset = (tf.convert_to_tensor(norm.beta) if norm.center else 0) - mean * factor
        shape = [-1, *(channels if a == axis else 1 for a in range(1, rank))]
        return x * tf.reshape(factor, shape) + tf.reshape(offset, shape)


def _in_pieces(norm: BatchNormalization, stock: _Call, pieces: list[tf.Tensor]) -> tf.Tensor:
    """The layer's own kernel, once for each group."""
    averages = norm.moving_mean, norm.moving_variance
    before, outputs, after = [tf.identity(average.value) for average in averages], [], []
    for piece in pieces:
        for average, old in zip(averages, before, strict=True):
            average.assign(old)
        outputs.append(stock(piece, training=True))
        after.append([tf.identity(average.value) for average in averages])
    for average, values in zip(averages, zip(*after, strict=True), strict=True):
        average.assign(tf.add_n(values) / len(values))
    return tf.concat(outputs, axis=0)


@contextlib.contextmanager
def norms_at_rest(model: keras.Model) -> Iterator[None]:
    """Batch norm then works as in evaluation, so it neither mixes examples nor sums."""

    def at_rest(call: _Call, *arguments: object, **options: object) -> tf.Tensor:
        return call(
            *arguments, **options | {"training": False} if "training" in options else options
        )

    with contextlib.ExitStack() as stack:
        for norm in learning_norms(model).values():
            call = functools.partial(at_rest, norm.call)
            stack.enter_context(patching.attribute(norm, "call", call))
        yield


def running_statistics(model: keras.Model) -> list[keras.Variable]:
    """Weights that a forward pass may change by itself, such as batch norm's moving averages."""
    layers = [layer for _, layer in named_layers(model)]
    frozen = [x for x in layers if not x.trainable or isinstance(x, keras.layers.Normalization)]
    fixed = {id(weight) for layer in frozen for weight in layer.weights}
    weights = {id(w): w for w in model.non_trainable_weights if "float" in w.dtype}
    return [weight for key, weight in weights.items() if key not in fixed]


class StatisticsDrift:
    """Pools what a step does to the running statistics, by each rank's `share` of the batch.

    At every step, so that the ranks never differ and any step can be saved. Make it before the
    forward pass, and give `settle` the ranks' sum of `measure`.
    """

    def __init__(self, model: keras.Model, *, is_needed: bool = True) -> None:
        self._weights = running_statistics(model) if is_needed else []
        self._before = [tf.identity(weight.value) for weight in self._weights]

    def measure(self, share: _Share) -> list[tf.Tensor]:
        pairs = zip(self._weights, self._before, strict=True)
        return [tf.cast(share, old.dtype) * (weight.value - old) for weight, old in pairs]

    def undo(self) -> None:
        """Then a new instance can `settle`, as one in another graph must."""
        for weight, old in zip(self._weights, self._before, strict=True):
            weight.assign(old)

    def settle(self, drifts: list[tf.Tensor]) -> None:
        for weight, old, drift in zip(self._weights, self._before, drifts, strict=True):
            weight.assign(old + drift)
