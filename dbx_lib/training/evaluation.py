"""Exact evaluation: each rank adds up its own share, and the sums are pooled once."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.skips import SkipLog
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.worker import Worker
from dbx_lib.tasks.loss import cross_entropies, is_in_top
from dbx_lib.training.jobs import EvaluationDetails, Sample

MAX_CONFUSION_CLASSES = 1001
_SAMPLES, _SAMPLE_SIDE = 12, 256


def make_loader(
    split: Split,
    experiment: Experiment,
    worker: Worker,
    skips: SkipLog,
    kind: type[Loader] = Loader,
) -> Loader:
    return kind(
        split=split,
        image_size=experiment.height_width,
        global_batch_size=experiment.global_batch_size,
        augmentations=experiment.augment,
        settings=experiment.loader,
        seed=experiment.seed,
        rank=worker.rank,
        world_size=worker.size,
        on_skip=skips,
    )


class Scored(NamedTuple):
    """A batch, with its summed loss, and how many of its labels are among the top five."""

    labels: np.ndarray
    predictions: np.ndarray
    loss: float
    top5: int


class Evaluator:
    def __init__(
        self, model: keras.Model, split: Split, experiment: Experiment, worker: Worker
    ) -> None:
        self._worker, self._task, self._skips = worker, experiment.task, SkipLog()
        one_pass = -(-experiment.global_batch_size // experiment.accumulation_steps)
        self._loader = replace(
            make_loader(split, experiment, worker, self._skips),
            global_batch_size=experiment.evaluation.global_batch_size or one_pass,
        )
        size, has_masks = experiment.height_width, experiment.task.has_masks
        signature = [
            tf.TensorSpec((None, *size, 3), tf.uint8),
            tf.TensorSpec((None, *size) if has_masks else (None,), tf.int32),
        ]

        def score(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
            logits = tf.nest.flatten(model(tf.cast(images, tf.float32), training=False))[0]
            loss = tf.reduce_sum(tf.cast(cross_entropies(logits, labels), tf.float64))
            top5 = tf.math.count_nonzero([] if has_masks else is_in_top(5, logits, labels))
            return loss, top5, tf.argmax(logits, axis=-1, output_type=tf.int32)

        options = {"autograph": False, "jit_compile": experiment.xla}
        self._score = score if experiment.eager else tf.function(score, signature, **options)
        self._traced = False
        self.details: EvaluationDetails | None = None  # of the latest call

    def __call__(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The same metrics on every rank; None if `give_up` came true on any of them."""
        nothing = np.zeros(0, np.int32)
        classes, has_masks = self._loader.split.coding.num_classes, self._task.has_masks
        # For masks, the task's own sums are the matrix.
        side = classes if not has_masks and classes <= MAX_CONFUSION_CLASSES else 0
        sums, confusion = self._task.sums(nothing, nothing), np.zeros((side, side), np.int64)
        loss, labelled, top5, gave_up = 0.0, 0, 0, False
        self._sampler = sampler = _Sampler(self._loader)
        heartbeat.tick(patient=not self._traced)
        self._traced = True
        with contextlib.closing(self._scored()) as batches:
            for labels, predictions, batch_loss, batch_top5 in batches:
                if gave_up := give_up():
                    break
                loss, top5 = loss + batch_loss, top5 + batch_top5
                labelled += int((labels >= 0).sum())
                sums += self._task.sums(predictions, labels)
                if side:
                    np.add.at(confusion, (labels, predictions), 1)
                heartbeat.tick()
        skipped = self._skips.take_count()
        examples = len(self._loader.evaluation_positions) - skipped
        counts = np.array([loss, labelled, top5, examples, skipped, gave_up])
        with tf.device("CPU"):
            parts = [part.astype(np.float64) for part in (counts, sums, confusion)]
            pooled = self._worker.all_reduce(parts, name="evaluation")
        counts, sums, confusion = (part.numpy() for part in pooled)
        heartbeat.tick()
        loss, labelled, top5, examples, skipped, gave_up = counts.tolist()
        if gave_up:
            return None
        if not labelled:
            raise InputError("Every label to evaluate on is ignored. Check task.ignore_label.")
        matrix = (sums if has_masks else confusion).astype(np.int64)
        samples = [sample for own in self._worker.gather(sampler.samples) for sample in own]
        self.details = EvaluationDetails(confusion=matrix if matrix.size else None, samples=samples)
        metrics = {"loss": loss / labelled, **self._task.metrics(sums)}
        if not has_masks:
            metrics["top5_accuracy"] = top5 / labelled
        metrics["examples"] = int(examples)
        if self._loader.split.skip_unreadable:
            metrics["skipped"] = int(skipped)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _scored(self) -> Generator[Scored, None, None]:
        with contextlib.closing(self._loader.evaluation_batches()) as batches:
            for images, labels in batches:
                loss, top5, predictions = self._score(images, tf.constant(labels))
                self._sampler.offer(images, labels, predictions := predictions.numpy())
                yield Scored(labels, predictions, float(loss), int(top5))


class _Sampler:
    """Keeps this rank's part of a few examples from all over the data, made small."""

    def __init__(self, loader: Loader) -> None:
        total, own = len(loader.split), loader.evaluation_positions
        wanted = {total * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES)}
        self._wanted = sorted(position - own.start for position in wanted if position in own)
        self._seen = 0
        self.samples: list[Sample] = []

    def offer(self, images: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> None:
        stride = -(-max(images.shape[1:3]) // _SAMPLE_SIDE)
        for number in (n - self._seen for n in self._wanted if 0 <= n - self._seen < len(images)):
            parts = (np.asarray(part[number]) for part in (images, labels, predictions))
            small = ((part[::stride, ::stride] if part.ndim else part).copy() for part in parts)
            self.samples.append(Sample(*small))
        self._seen += len(images)
