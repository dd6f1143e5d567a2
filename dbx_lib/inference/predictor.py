"""A run's predictions: the task turns each picture's logits into its answer."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dbx_lib.config.schema import BatchSize, Count, Probability, Settings
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.scenes import Scene, open_windows
from dbx_lib.data.record import Record
from dbx_lib.errors import InputError
from dbx_lib.inference.memory import uses_gpu
from dbx_lib.inference.pipeline import (
    AHEAD_BYTES,
    Answer,
    Answerer,
    Canvas,
    describe_fault,
    describe_loss,
)
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.inference.tta import TtaSettings
from dbx_lib.portable.pictures import as_rgb, decide_mask
from dbx_lib.portable.predictions import MASK_COLUMN

if TYPE_CHECKING:
    from dbx_lib.inference.scorer import Views


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Settings):
    tta: TtaSettings
    top_k: Count = 5
    batch_size: BatchSize = 32
    min_score: Probability | None = None


Prepared = tuple[Answer, "Views | None"]


class Predictor(Answerer["Views"]):
    """On a GPU it computes in the run's `precision`. On a CPU, float32 is the quickest."""

    def __init__(
        self, trained: TrainedModel, options: PredictOptions, *, previews: bool = False
    ) -> None:
        from dbx_lib.inference.box_scorer import make_scorer
        from dbx_lib.models.kernels import use_faster_kernels

        self._precision = trained.experiment.precision if uses_gpu() else "float32"
        self.batch_size = options.batch_size
        use_faster_kernels(model := trained.open(self._precision))
        parts = trained.input, trained.task, options.tta, options.batch_size
        self._scorer = make_scorer(trained.target, model, *parts, eager=trained.experiment.eager)
        self._prediction = trained.prediction(options.top_k, options.min_score)
        self._target, self._previews = trained.task.target, previews
        self.has_large_pictures = self._target.is_spatial

    def _prepare(self, record: Record, decoder: Decoder) -> tuple[Answer, "Views"]:
        return self._scene(record, decoder) or self._whole(record, decoder)

    def _scene(self, record: Record, decoder: Decoder) -> tuple[Answer, "Views"] | None:
        name = record.image_name
        file = open_windows(record.image, name) if self._scorer.takes_scenes else None
        if not (file and self._scorer.is_large(file.size)):
            return None
        scene = Scene(file, name, decoder.scaling)
        preview = scene.preview if self._previews else None
        canvas = Canvas(file.size, scene.valid, file.georeference, preview, scene.preview_step)
        return Answer(name, canvas=canvas), self._scorer.views(scene)

    def _whole(self, record: Record, decoder: Decoder) -> tuple[Answer, "Views"]:
        stored = decoder.stored(record)
        image, valid = decoder.pixels(stored)
        name, size, placed = record.image_name, stored.size, stored.picture.georeference
        pixels = np.asarray(image)
        lost = describe_loss(pixels, stored.picture, decoder.scaling)
        del stored, image  # two more copies of what may be a large picture
        canvas = None
        if self._target.is_spatial:
            preview = as_rgb(pixels) if self._previews else None
            canvas = Canvas(
                size, lambda rows: None if valid is None else valid[rows], placed, preview
            )
        return Answer(name, canvas=canvas, lost=lost), self._scorer.views(pixels)

    def _held_bytes(self, answer: Answer, views: "Views") -> int:
        if self._scorer.is_large(views.size):  # it is scored alone, so it is a whole batch
            return AHEAD_BYTES
        held = sum(np.asarray(one.canvas).nbytes for one in views.passes if not one.is_flipped)
        if canvas := answer.canvas:  # which pixels are valid, and the preview
            held += math.prod(canvas.size) * (1 if canvas.preview is None else 4)
        return held

    def answers(self, prepared: Iterable[Prepared]) -> Iterator[Answer]:
        def is_large(one: Prepared) -> bool:
            return bool(one[1] and self._scorer.is_large(one[1].size))

        for are_large, group in itertools.groupby(prepared, is_large):
            if are_large:
                yield from (
                    a._replace(strips=self._strips(a, views)) for a, views in group if views
                )
                continue
            for answers, logits in self._scorer.score(group):
                yield from (
                    answers if logits is None else map(self._filled, answers, np.asarray(logits))
                )

    def _filled(self, answer: Answer, logits: np.ndarray) -> Answer:
        if overflow := self._describe_overflow(answer.name, logits):
            return Answer(answer.name, error=overflow)
        valid = None
        if canvas := answer.canvas:
            valid, logits = canvas.valid(slice(None)), self._target.in_pixels(logits, canvas.size)
        return answer._replace(fields=self._prediction.fields(logits, valid))

    def _strips(self, answer: Answer, views: "Views") -> Iterator[np.ndarray]:
        assert answer.canvas
        top = 0
        for logits in self._scorer.strips(views):
            if overflow := self._describe_overflow(answer.name, logits):
                raise InputError(overflow)
            yield decide_mask(logits, answer.canvas.valid(slice(top, top := top + len(logits))))

    def _describe_overflow(self, name: str, logits: np.ndarray) -> str | None:
        if np.isfinite(logits.max(initial=0)):
            return None
        advice = "Check the picture's values, and train with a lower learning rate."
        advice = "Pass --set precision=float32." if self._precision == "float16" else advice
        return f"The model overflows on {name} in {self._precision}. {advice}"

    def whole_answers(self, prepared: Iterable[Prepared]) -> Iterator[Answer]:
        for answer in self.answers(prepared):
            if answer.strips:
                try:
                    mask = np.concatenate([*answer.strips])
                    answer = answer._replace(fields={MASK_COLUMN: mask}, strips=None)
                except (InputError, OSError) as error:
                    answer = Answer(answer.name, error=describe_fault(answer.name, error))
            yield answer
