"""Answers for records, a bad one among them included. Files and DataFrames both go through it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dbx_lib.config.schema import Count, Settings
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.record import Record
from dbx_lib.errors import InputError, StoreError
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.training.tta import TtaSettings

if TYPE_CHECKING:
    from dbx_lib.training.scorer import Views


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Settings):
    tta: TtaSettings
    top_k: Count = 5
    batch_size: Count = 32


class Answer(NamedTuple):
    name: str
    error: str | None = None
    pixels: np.ndarray | None = None  # to lay a mask over
    fields: dict[str, Any] | None = None  # of the task's `Prediction`


Prepared = tuple[Answer, "Views | None"]


class Predictor:
    def __init__(self, trained: TrainedModel, options: PredictOptions) -> None:
        from dbx_lib.training.kernels.swaps import use_faster_kernels
        from dbx_lib.training.scorer import Scorer

        use_faster_kernels(model := trained.open())
        self._scorer = Scorer(
            model, trained.experiment, trained.image, options.tta, options.batch_size
        )
        self._prediction = trained.task.prediction(trained.class_names, options.top_k)
        self._keeps_pixels = trained.task.target.per_pixel

    def prepare(self, record: Record, decoder: Decoder) -> Prepared:
        """From any thread."""
        try:
            pixels = decoder(record).pixels()
        except InputError as error:
            return Answer(record.image_name, error=str(error)), None
        except StoreError:  # not one picture's fault
            raise
        except OSError as error:
            problem = f"Cannot read {record.image_name}: {error.strerror or error}."
            return Answer(record.image_name, error=problem), None
        kept = pixels if self._keeps_pixels else None
        return Answer(record.image_name, pixels=kept), self._scorer.views(pixels)

    def answers(self, prepared: Iterable[Prepared]) -> Iterator[Answer]:
        for answers, logits in self._scorer.score(prepared):
            if logits is None:
                yield from answers
                continue
            for answer, own in zip(answers, np.asarray(logits), strict=True):
                yield answer._replace(fields=self._prediction.fields(own))
