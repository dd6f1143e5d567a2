"""How an epoch trains and evaluates: the whole model, or its head on a frozen backbone."""

import math
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from dbx_lib import console
from dbx_lib.data.augment.geometry import RandomFlip, RandomQuarterTurn, RandomVerticalFlip
from dbx_lib.data.loading.cache import available_memory
from dbx_lib.launch.worker import Worker
from dbx_lib.models.saving import named_layers
from dbx_lib.training.evaluation import Evaluator
from dbx_lib.training.frozen import CutModel, FeatureCache
from dbx_lib.training.jobs import Evaluation, TrainingJob
from dbx_lib.training.memory import EVALUATION_ADVICE, advising_on_memory
from dbx_lib.training.objective import Tensors
from dbx_lib.training.start import Trainee
from dbx_lib.training.step import TrainingStep
from dbx_lib.training.tta import validation_view

_OUTCOMES = {RandomFlip: 2, RandomVerticalFlip: 2, RandomQuarterTurn: 4}


class Phase(NamedTuple):
    step: TrainingStep
    evaluate: Callable[[Callable[[], bool]], Evaluation | None] | None  # an `Evaluator`
    prepare: Callable[[Tensors], Tensors]  # for `step`; every rank must call it
    is_head_first: bool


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
    return Phase(step, evaluate, prepare, is_head_first)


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
