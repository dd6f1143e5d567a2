"""Runs the user's Keras callbacks on rank 0, and has every rank follow what they decide."""

import contextlib
import numbers
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from dbx_lib.compat.keras_private import settle_direction
from dbx_lib.experiment.progress import Progress
from dbx_lib.launch.worker import Worker
from dbx_lib.runs.records import CallbackState
from dbx_lib.training.jobs import TrainingJob
from dbx_lib.training.state import TrainingState
from dbx_lib.training.updater import Updater

# What Keras' own callbacks remember from epoch to epoch.
_MEMORY = ("wait", "best", "best_epoch", "cooldown_counter")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# These come with metrics, so they see the weights that earned those.
_SCORED_HOOKS = ("on_test_end", "on_epoch_end", "on_train_end")


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    plain = keras.callbacks.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(plain, hook)
        for hook in _BATCH_HOOKS
    )


def _memory_of(callback: keras.callbacks.Callback) -> CallbackState:
    values = {key: vars(callback).get(key) for key in _MEMORY}
    plain = {k: np.asarray(v).item() for k, v in values.items() if isinstance(v, numbers.Real)}
    return {"class": type(callback).__name__, "values": plain}


class Callbacks:
    """All ranks call each method together."""

    def __init__(
        self, job: TrainingJob, state: TrainingState, updater: Updater, worker: Worker
    ) -> None:
        self._job, self._state, self._updater, self._worker = job, state, updater, worker
        self.watches_batches = any(map(_watches_batches, job.callbacks))
        self._own = job.callbacks if worker.rank == 0 else ()
        if self._own:
            state.main.optimizer, state.main.stop_training = updater.optimizer, False
            parameters = {"epochs": job.experiment.epochs, "steps": job.steps_per_epoch}
            self._list = keras.callbacks.CallbackList(
                list(self._own), model=state.main, verbose=0, **parameters
            )

    def begin(self, progress: Progress) -> Progress:
        for callback in self._own:
            settle_direction(callback, self._job.experiment.task.lower_is_better)
        begun = self.call(progress, "on_train_begin", is_repeat=progress.step > 0)
        for callback, memory in zip(self._own, progress.callback_memory, strict=False):
            if memory["class"] == type(callback).__name__:
                vars(callback).update(memory["values"])
        return begun

    def call(
        self, progress: Progress, hook: str, *arguments: object, is_repeat: bool = False
    ) -> Progress:
        """The progress, with the rate and the wish to stop as the callbacks leave them.

        A hook that a resume repeats decides nothing, since its decisions are in the checkpoint.
        """
        if not self._job.callbacks or (hook in _BATCH_HOOKS and not self.watches_batches):
            return progress
        decisions, memory = np.zeros(3), list[CallbackState]()
        if self._own:
            # Without the warm-up, which would otherwise multiply whatever rate they set.
            unscaled = replace(progress, callback_factor=1.0)
            base = unscaled.learning_rate(
                self._job.experiment, self._job.steps_per_epoch, warm=True
            )
            optimizer, factor = self._updater.optimizer, progress.callback_factor
            optimizer.learning_rate = base * factor
            has_new_weights = self._run(hook, arguments, keep_weights=is_repeat)
            if base and (wanted := optimizer.learning_rate.numpy()) != np.float32(base * factor):
                factor = float(wanted) / base
            decisions[:] = bool(self._state.main.stop_training), factor, has_new_weights
            memory = list(map(_memory_of, self._own))
        if is_repeat:
            return progress
        with tf.device("CPU"):
            decisions = self._worker.all_reduce(decisions, name="callbacks").numpy()
        stop, factor, has_new_weights = decisions.tolist()
        if has_new_weights:
            self._state.align(self._worker)
        return replace(
            progress, stopped_by_callback=bool(stop), callback_factor=factor, callback_memory=memory
        )

    def _run(self, hook: str, arguments: tuple[object, ...], *, keep_weights: bool) -> bool:
        """Whether the model has new weights. Looking at every step would cost too much."""
        model, run = self._state.main, getattr(self._list, hook)
        if hook in _BATCH_HOOKS:
            run(*arguments)
            return False
        with self._updater.averaged() if hook in _SCORED_HOOKS else contextlib.nullcontext():
            before = model.get_weights()
            run(*arguments)
            after = model.get_weights()
        if all(map(np.array_equal, before, after)):
            return False
        model.set_weights(before if keep_weights else after)
        if not keep_weights:
            self._updater.forget_earlier_weights()
        return not keep_weights
