"""Evaluation picture by picture: with several views, at full resolution, or for a report."""

import heapq
from collections.abc import Generator
from typing import Any

import numpy as np
from PIL import Image

from dbx_lib.data.decode.example import Example
from dbx_lib.data.split import Split
from dbx_lib.inference.scorer import Scorer
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.worker import Worker
from dbx_lib.tasks.loss import cross_entropies, is_in_top
from dbx_lib.training.evaluation import Evaluator, Scored
from dbx_lib.training.jobs import Mistake, Sample
from dbx_lib.training.tta import TtaSettings

WORST_EXAMPLES, _SIDE = 12, 256


class Inspector(Evaluator):
    def __init__(
        self, model: Any, trained: TrainedModel, split: Split, tta: TtaSettings, worker: Worker
    ) -> None:
        super().__init__(model, split, trained.experiment, worker)
        batch_size = -(-self._loader.global_batch_size // worker.size)
        self._scorer = Scorer(trained, tta, batch_size, model)
        self._is_full = tta.full_resolution or self._scorer.keeps_resolution
        self._worst: list[Mistake] = []

    def worst(self) -> list[Mistake]:
        """Of all ranks, so all must ask."""
        return _worst_of([one for own in self._worker.gather(self._worst) for one in own])

    def _scored(self) -> Generator[Scored, None, None]:
        def view(example: Example, name: str) -> Any:
            seen = example if self._is_full else example.resized(self._loader.image_size)
            return (name, example, seen.labels()), self._scorer.views(example.pixels(), seen.size)

        views = filter(None, self._loader.evaluated(view))
        for (name, example, labels), logits in self._scorer.score(views):
            loss = float(cross_entropies(logits, labels).numpy().sum(dtype=np.float64))
            prediction = np.asarray(logits.argmax(axis=-1), np.int32)
            top5 = not labels.ndim and bool(is_in_top(5, logits[None], labels[None])[0])
            mean = loss / max(1, np.count_nonzero(labels >= 0))
            if len(self._worst) < WORST_EXAMPLES or mean >= self._worst[-1].loss:
                sample = _small(example, labels, prediction)
                self._worst = _worst_of([*self._worst, Mistake(name, mean, sample)])
            yield Scored(labels[None], prediction[None], loss, int(top5))


def _worst_of(mistakes: list[Mistake]) -> list[Mistake]:
    return heapq.nsmallest(WORST_EXAMPLES, mistakes, key=lambda one: (-one.loss, one.name))


def _small(example: Example, labels: np.ndarray, prediction: np.ndarray) -> Sample:
    height, width = (max(1, side * _SIDE // max(example.size)) for side in example.size)
    pixels = example.resized((height, width)).pixels()
    if not labels.ndim:
        return Sample(pixels, labels, prediction)
    masks = (Image.fromarray(mask) for mask in (labels, prediction))
    nearest = Image.Resampling.NEAREST
    return Sample(pixels, *(np.asarray(mask.resize((width, height), nearest)) for mask in masks))
