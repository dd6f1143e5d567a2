"""How an epoch trains and evaluates: the whole model, or its head on a frozen backbone."""

import hashlib
import math
import socket
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dbx_lib import console
from dbx_lib.compat.keras_private import model_between, nearest_sources
from dbx_lib.data.augment.geometry import RandomFlip, RandomQuarterTurn, RandomVerticalFlip
from dbx_lib.data.loading.cache import available_memory
from dbx_lib.data.order import share_met
from dbx_lib.data.threads import in_groups
from dbx_lib.experiment.definition import Experiment
from dbx_lib.inference.compiling import as_graph
from dbx_lib.inference.evaluator import Evaluator
from dbx_lib.inference.memory import EVALUATION_ADVICE, advising_on_memory
from dbx_lib.inference.records import Evaluation
from dbx_lib.inference.tta import validation_view
from dbx_lib.launch.worker import Worker
from dbx_lib.models.saving import named_layers
from dbx_lib.training.jobs import TrainingJob
from dbx_lib.training.objective import Tensors
from dbx_lib.training.start import Trainee
from dbx_lib.training.step import TrainingStep

_MOST_SHARED_BYTES = 2**28  # in one step
_TIMED_PASSES = 64


class CutModel:
    """Both parts share the model's layers. The backbone runs as it does in evaluation."""

    def __init__(self, model: keras.Model, maps: Sequence[keras.KerasTensor]) -> None:
        images = model.inputs[0]
        sources = nearest_sources(model.outputs, [images, *maps])
        self.takes_images = sources[0] is images
        self.backbone = keras.Model(images, sources[self.takes_images :])
        self._head = model_between(sources, model.outputs)
        self._shapes = [tuple(source.shape[1:]) for source in sources]
        self.feature_bytes = 4 * sum(map(math.prod, self._shapes[self.takes_images :]))

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """A row for each picture."""
        maps = tf.nest.flatten(self.backbone(tf.cast(images, tf.float32), training=False))
        return tf.concat([_as_rows(feature_map) for feature_map in maps], axis=1)

    def joined(self, images: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        """All that `head` takes, as one tensor, so that a batch is cut up as any other is."""
        return tf.concat([_as_rows(images), features], axis=1) if self.takes_images else features

    def head(self, rows: tf.Tensor, *, training: bool = True) -> Any:
        parts = tf.split(rows, [math.prod(shape) for shape in self._shapes], axis=1)
        maps = [tf.reshape(p, [-1, *shape]) for p, shape in zip(parts, self._shapes, strict=True)]
        return self._head(maps if maps[1:] else maps[0], training=training)

    def forward(self, images: tf.Tensor) -> Any:
        return self.head(self.joined(images, tf.stop_gradient(self.features(images))))


def _as_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(values, [-1, math.prod(values.shape[1:])]), tf.float32)


class FeatureCache:
    """By a digest of the pixels, so that flips, tiles and evaluation's views need no keys."""

    def __init__(self, model: CutModel, experiment: Experiment, dtype: str) -> None:
        self._model, self._rows = model, dict[bytes, np.ndarray]()
        self._scored = 0
        self._spent, self._pass_seconds = 0.0, deque[float](maxlen=_TIMED_PASSES)
        self._shares = model.feature_bytes * experiment.global_batch_size <= _MOST_SHARED_BYTES
        # One size for every pass: XLA compiles once, and a resume rounds as the first run did.
        self._pass_size = 16 if tf.config.get_visible_devices("GPU") else 4

        def logits(rows: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.nest.flatten(model.head(rows, training=False))[0], tf.float32)

        self._features: Callable[[tf.Tensor], tf.Tensor] = model.features
        self._logits = logits
        if not experiment.eager:
            pictures = tf.TensorSpec(model.backbone.input_shape, dtype)
            self._features = as_graph(model.features, pictures, xla=experiment.xla)
            self._logits = tf.function(logits, autograph=False, reduce_retracing=True)

    def rows(self, images: tf.Tensor, worker: Worker | None = None) -> tf.Tensor:
        """What the head takes. With a `worker`, all ranks must call it, and share what is new."""
        pixels = np.ascontiguousarray(images)
        keys = [hashlib.sha256(picture.data).digest() for picture in pixels]
        new = {key: place for place, key in enumerate(keys) if key not in self._rows}
        found = dict(zip(new, self._compute(pixels, [*new.values()]), strict=True))
        # The next epoch deals the examples to other ranks.
        for own in worker.gather(found) if worker and self._shares else [found]:
            self._rows |= own
        features = np.stack([self._rows[key] for key in keys])
        return self._model.joined(tf.convert_to_tensor(images), tf.constant(features))

    def logits(self, images: np.ndarray) -> tf.Tensor:
        self._scored += len(images)
        logits, _ = self._logits(self.rows(images)), self.take_seconds()  # which are no step's
        return logits

    def _compute(self, pixels: np.ndarray, places: list[int]) -> Iterator[np.ndarray]:
        for group in in_groups(iter(places), self._pass_size):
            began, filled = time.monotonic(), pixels[np.resize(group, self._pass_size)]
            features = self._features(filled).numpy()[: len(group)].copy()
            self._pass_seconds.append(time.monotonic() - began)
            self._spent += self._pass_seconds[-1]
            yield from features

    def take_seconds(self) -> float:
        """Those spent on features since this was last asked."""
        spent, self._spent = self._spent, 0.0
        return spent

    def seconds_left(self, job: TrainingJob, steps: int, workers: int) -> float:
        """For the features that so many further steps and validation are expected to need."""
        views, examples, validated = _views(job), len(job.train), len(job.validation or ())
        drawn = steps * job.experiment.global_batch_size
        unscored = max(0, validated // workers - self._scored)
        lacking = max(0, views * examples - len(self._rows) + validated // workers - unscored)
        rows = min(drawn, lacking * share_met(drawn / examples, views)) + unscored * workers
        return statistics.median(self._pass_seconds or [0.0]) / self._pass_size * rows / workers


_OUTCOMES = {RandomFlip: 2, RandomVerticalFlip: 2, RandomQuarterTurn: 4}


class Phase(NamedTuple):
    step: TrainingStep
    evaluate: Callable[[Callable[[], bool]], Evaluation | None] | None  # an `Evaluator`
    prepare: Callable[[Tensors], Tensors]  # for `step`; every rank must call it
    is_head_first: bool
    cache: FeatureCache | None


def begin_phase(
    job: TrainingJob, trainee: Trainee, worker: Worker, slot: int, *, is_head_first: bool
) -> Phase:
    """Every rank must call it."""
    experiment, (model, objective, updater, state, maps) = job.experiment, trainee
    views = _views(job)
    if is_head_first:  # there must be epochs left to gain in
        repeats = views > 0 and experiment.head_first_epochs >= max(2, views)
    else:
        repeats = views > 0 and getattr(experiment.model, "freeze_backbone", False)
    cut = CutModel(model, maps) if is_head_first or repeats else None
    forward: Any = cut.forward if cut and is_head_first else None
    cache = None
    if cut and repeats and (is_head_first or _is_fixed(cut.backbone)) and _fits(cut, job, worker):
        forward, cache = cut.head, FeatureCache(cut, experiment, job.train.image.dtype)

    def prepare(batch: Tensors) -> Tensors:
        return batch._replace(images=cache.rows(batch.images, worker)) if cache else batch

    is_auto = job.chosen_passes is not None
    step = TrainingStep(
        model, updater, objective, worker, experiment, slot, forward, is_auto=is_auto
    )
    evaluate = None
    if job.validation:
        logits = cache.logits if cache else None
        parts = state.main, job.validation, experiment, worker, validation_view(experiment)
        evaluator = Evaluator(*parts, first_edition=experiment.edition == 1, logits=logits)
        evaluate = advising_on_memory("evaluation", EVALUATION_ADVICE)(evaluator.__call__)
    return Phase(step, evaluate, prepare, is_head_first, cache)


def _views(job: TrainingJob) -> int:
    """How many sets of features a picture can have; 0 if there is no end to them."""
    outcomes = (_OUTCOMES.get(type(step), 0) for step in job.experiment.augment)
    return 0 if job.callbacks else min(8, math.prod(outcomes))  # a callback may change weights


def _is_fixed(backbone: keras.Model) -> bool:
    layers = (layer for _, layer in named_layers(backbone))
    drops = any(isinstance(layer, keras.layers.Dropout) and layer.rate for layer in layers)
    return not (drops or backbone.trainable_weights)


def _fits(cut: CutModel, job: TrainingJob, worker: Worker) -> bool:
    """Whether each rank of a host can hold all the features, in half of its free memory."""
    needed = cut.feature_bytes * (_views(job) * len(job.train) + len(job.validation or ()))
    hosts = worker.gather((socket.gethostname(), available_memory() // 2))
    ranks = Counter(host for host, _ in hosts)
    fits = all(needed * ranks[host] <= room for host, room in hosts)
    if not fits and worker.rank == 0:
        console.say(
            f"The frozen backbone's features need {needed / 1e9:.1f} GB on each worker, which is "
            "too much to keep, so they are computed each time."
        )
    return fits
