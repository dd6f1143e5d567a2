"""Answers for records, a bad one among them included. Files and DataFrames both go through it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dbx_lib.config.schema import Count, Settings
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.record import Record
from dbx_lib.errors import InputError, StoreError
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.training.tta import TtaSettings

if TYPE_CHECKING:
    from dbx_lib.inference.scorer import Views


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Settings):
    tta: TtaSettings
    top_k: Count = 5
    batch_size: Count = 32


class Answer(NamedTuple):
    name: str
    error: str | None = None
    pixels: np.ndarray | None = None
    mask: np.ndarray | None = None
    ranking: tuple[tuple[int, float], ...] = ()  # classes with their probabilities


Prepared = tuple[Answer, "Views | None"]


class Predictor:
    def __init__(self, trained: TrainedModel, predict_options: PredictOptions) -> None:
        from dbx_lib.inference.scorer import Scorer

        self._scorer = Scorer(trained, predict_options.tta, predict_options.batch_size)
        self._top_k, self._has_masks = predict_options.top_k, trained.has_masks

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
        kept = pixels if self._has_masks else None
        return Answer(record.image_name, pixels=kept), self._scorer.views(pixels)

    def answers(self, prepared: Iterable[Prepared]) -> Iterator[Answer]:
        for answer, logits in self._scorer.score(prepared):
            if logits is None:
                yield answer
            elif self._has_masks:
                yield answer._replace(mask=logits.argmax(axis=-1))
            else:
                odds = np.exp(logits.astype(np.float64) - logits.max())
                best = np.argsort(-logits, kind="stable")[: self._top_k]
                ranking = zip(best.tolist(), (odds[best] / odds.sum()).tolist(), strict=True)
                yield answer._replace(ranking=tuple(ranking))
