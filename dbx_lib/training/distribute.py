"""Makes a Keras 3 model's own `fit` train across the ranks.

Each step opens with one tiny sum, the roll call, from which every rank learns the same things:
how many examples each has, whether to stop, and rank 0's learning rate.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dbx_lib.compat import keras_private
from dbx_lib.errors import InputError
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker
from dbx_lib.launch.worker import Worker
from dbx_lib.models.saving import named_layers
from dbx_lib.training.draws import as_in_one_process, seed_generators
from dbx_lib.training.layers import StatisticsDrift, synchronise_norms
from dbx_lib.training.objective import find_summed_penalties

_Logs = dict[str, tf.Tensor]  # by metric
_Fit = Callable[..., keras.callbacks.History]


def distribute(model: keras.Model, *, per_worker: bool = False) -> keras.Model:
    """Have `fit` start from rank 0's weights, average gradients, and pool metrics.

    Every rank calls this, and then `fit` and `evaluate`, each with its own share of the data.
    The shares may differ in size. A step is that of one process on all the ranks' batches, joined
    in the order of the ranks, batch statistics and dropout included.

    Example:
        dbx_lib.distribute(model).fit(this_ranks_images, this_ranks_labels, epochs=5)

    Args:
        model: A Keras 3 model. It may have a `train_step` and optimizers of its own.
        per_worker: Let each rank take its own batch statistics and draw its own dropout. That is
            quicker, but the result then depends on the number of ranks.

    Returns:
        The same model, changed in place. With a single rank, nothing is changed.

    Raises:
        InputError: `model` is not a Keras 3 model.
    """
    if not isinstance(model, keras.Model):
        raise InputError(
            f"distribute takes a Keras 3 model, not a {type(model).__module__}."
            f"{type(model).__name__}. Build it with `import keras`."
        )
    worker = current_worker()
    if worker.size > 1 and "make_train_function" not in vars(model):
        _Distribution(model, worker, per_worker).install()
    return model


class _Distribution:
    def __init__(self, model: keras.Model, worker: Worker, per_worker: bool) -> None:
        self.model, self.worker, self.per_worker = model, worker, per_worker
        # The examples of earlier and of later ranks.
        self.others = tf.Variable([0, 0], trainable=False)
        self.share = tf.Variable(0.0, trainable=False)  # of the current step's examples
        self.is_aligned = self.pools_metrics = self.has_averaged = False
        self.summed_penalties: list[int] | None = None  # found at the first batch
        self.last_batch: object = None
        self.logs: _Logs = {}

    def install(self) -> None:
        model = self.model
        self.local_results = model.get_metrics_result
        model.fit = self._wrap_fit(model.fit)
        model.evaluate = self._pooling(True)(model.evaluate)
        model.test_step = self._pooling(False)(model.test_step)
        model.get_metrics_result = self.results
        keras_private.report_metrics_without_batches(model)  # a rank's share may be empty
        model.make_train_function = self.make_train_function
        model.train_function = model.test_function = None
        if all(self.worker.gather(model.built)):
            self.align()

    @contextlib.contextmanager
    def _pooling(self, wanted: bool) -> Iterator[None]:
        before, self.pools_metrics = self.pools_metrics, wanted
        try:
            yield
        finally:
            self.pools_metrics = before

    def _wrap_fit(self, fit: _Fit) -> _Fit:
        @functools.wraps(fit)
        def distributed_fit(*arguments: object, **options: object) -> keras.callbacks.History:
            call = inspect.signature(fit).bind(*arguments, **options)
            callbacks = call.arguments.get("callbacks")
            # Last, so that it sees what the user's callbacks have decided.
            agree = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self.roll_call(0))
            if isinstance(callbacks, keras.callbacks.CallbackList):
                callbacks.append(agree)
            else:
                call.arguments["callbacks"] = [*tf.nest.flatten(callbacks or []), agree]
            self.is_aligned = False
            with self._pooling(True):
                history = fit(*call.args, **call.kwargs)
            self.align()  # a callback may have restored the best weights on rank 0 alone
            return history

        return distributed_fit

    def optimizers(self) -> list[keras.Optimizer]:
        """A model with its own `train_step` may hold several."""
        held: list[object] = []
        for _, layer in named_layers(self.model):
            for _, value in sorted(vars(layer).items()):
                value = list(value.values()) if isinstance(value, Mapping) else value
                held += value if isinstance(value, list | tuple) else [value]
        return list({id(v): v for v in held if isinstance(v, keras.Optimizer)}.values())

    def align(self) -> None:
        """Give every rank rank 0's weights, optimizer state and random state."""
        model, optimizers = self.model, self.optimizers()
        generators = [] if self.per_worker else [one.state for _, one in seed_generators(model)]
        own = self.worker.rank == 0 and (
            model.get_weights(),
            [[v.numpy() for v in o.variables] if o.built else None for o in optimizers],
            [state.numpy() for state in generators],
        )
        weights, states, seeds = self.worker.broadcast(own)
        model.set_weights(weights)
        _assign(generators, seeds)
        for optimizer, state in zip(optimizers, states, strict=True):
            if state is not None:
                if not optimizer.built:
                    optimizer.build(model.trainable_weights)
                optimizer.set_weights(state)

    def make_train_function(self, force: bool = False) -> None:
        model = self.model
        if model.train_function is not None and not force:
            return
        for number, optimizer in enumerate(self.optimizers()):
            if "apply" not in vars(optimizer):
                optimizer.apply = functools.partial(self._apply, optimizer.apply, number)

        def step(batch: object) -> _Logs:
            drift = StatisticsDrift(model)
            with self._pooling(False), self._penalties_whole(), self._joined_draws(batch):
                logs = model.train_step(batch)
            drift.settle(self.worker.all_reduce(drift.measure(self.share), name="statistics"))
            return logs

        # Never XLA, which cannot hold the collectives.
        self.step = step if model.run_eagerly else tf.function(step, reduce_retracing=True)
        model.train_function = self.train_function

    def _joined_draws(self, batch: object) -> contextlib.AbstractContextManager[None]:
        if self.per_worker:
            return contextlib.nullcontext()
        count, (earlier, later) = _count_examples(batch), tf.unstack(self.others)
        return as_in_one_process(earlier, count, earlier + count + later)

    def _find_penalties(self, inputs: object) -> None:
        """Only for Keras' own step, since a model with another need not be callable."""
        layers = (layer for _, layer in named_layers(self.model))
        is_stock = type(self.model).train_step is keras.Model.train_step
        if (
            self.summed_penalties is None
            and is_stock
            and any(x.activity_regularizer for x in layers)
        ):
            self.summed_penalties = find_summed_penalties(self.model, inputs)

    @contextlib.contextmanager
    def _penalties_whole(self) -> Iterator[None]:
        """A sum over this rank's examples must not shrink when the gradients are averaged."""
        model, own = self.model, self.model.compute_loss

        def compute_loss(*arguments: object, **options: object) -> tf.Tensor:
            loss, more = own(*arguments, **options), tf.math.divide_no_nan(1.0, self.share) - 1
            parts = (tf.reduce_sum(model.losses[n]) for n in self.summed_penalties or ())
            return loss + sum(tf.cast(more * tf.cast(p, tf.float32), loss.dtype) for p in parts)

        model.compute_loss = compute_loss if self.summed_penalties else own
        try:
            yield
        finally:
            model.compute_loss = own

    def _apply(
        self,
        apply: Callable[..., object],
        number: int,
        gradients: Sequence[tf.Tensor | None],
        variables: Sequence[keras.Variable] | None = None,
    ) -> object:
        def weighted(
            gradient: tf.Tensor | None, variable: keras.Variable | None
        ) -> tf.Tensor | None:
            if gradient is None:
                return None
            gradient = tf.convert_to_tensor(gradient)
            if variable is not None:
                gradient = tf.ensure_shape(gradient, variable.shape)
            return gradient * tf.cast(self.share, gradient.dtype)

        self.has_averaged = True
        shares = list(map(weighted, gradients, variables or [None] * len(gradients)))
        return apply(self.worker.all_reduce(shares, name=f"gradients{number}"), variables)

    def roll_call(self, examples: int) -> int:
        """All ranks' examples for this step."""
        model = self.model
        rate = keras_private.learning_rate_variable(getattr(model, "optimizer", None))
        own_rate = float(rate.numpy()) if rate is not None and self.worker.rank == 0 else 0.0
        counts = examples * (np.arange(self.worker.size) == (rank := self.worker.rank))
        answers = np.array([*counts, getattr(model, "stop_training", False), own_rate], np.float64)
        *counts, stops, first_rate = self.worker.all_reduce(answers, name="roll_call").numpy()
        total = sum(counts)
        self.others.assign([int(sum(counts[:rank])), int(sum(counts[rank + 1 :]))])
        model.stop_training = bool(stops)
        if rate is not None:
            rate.assign(first_rate)
        self.share.assign(examples / max(total, 1))
        return int(total)

    def train_function(self, iterator: Iterator[object]) -> _Logs:
        model = self.model
        for number in range(model.steps_per_execution):
            batch = next(iterator) if number == 0 else next(iterator, None)
            if batch is None:
                break
            inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
            if not self.is_aligned:
                heartbeat.tick(slow_phase=True)  # the step may have to be traced
                if not model.built:
                    model(inputs)
                self._find_penalties(inputs)
                synchronise_norms(
                    model, self.worker, everywhere=not self.per_worker, share=self.share
                )
                self.align()
                self.is_aligned = True
            if not self.pools_metrics:  # `train_on_batch`, after a `fit` that was stopped
                model.stop_training = False
            self.roll_call(int(_count_examples(batch)))
            if model.stop_training:
                break
            with heartbeat.with_peers():
                self.logs, self.last_batch = self.step(batch), batch
            heartbeat.tick()
            if model.trainable_weights and not self.has_averaged:
                raise InputError(
                    "train_step used no optimizer that the model holds, so nothing was averaged. "
                    "Pass the optimizer to compile, or keep it in an attribute of the model."
                )
        return self.logs

    def results(self) -> _Logs:
        """Keras asks for these in each step, and at the end of an epoch or an evaluation."""
        if not self.pools_metrics:
            return self.local_results()
        if self.model.train_function is not None and self.last_batch is None:
            raise InputError(f"Rank {self.worker.rank} has no batch to train on. Give each one.")
        variables = self.model.metrics_variables
        own = [variable.numpy() for variable in variables]
        # A rank whose data has run out still joins the others' steps, with no weight.
        while self.roll_call(0):
            if not self.model.stop_training:
                with heartbeat.with_peers():
                    self.step(self.last_batch)
        # Keras' metrics keep sums, so their states add up exactly.
        _assign(variables, self.worker.all_reduce(own, name="metrics"))
        results = self.local_results()
        _assign(variables, own)
        return results


def _count_examples(batch: object) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(keras.utils.unpack_x_y_sample_weight(batch)[0])[0])[0]


def _assign(variables: list[keras.Variable], values: Sequence[np.ndarray | tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
