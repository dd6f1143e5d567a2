"""Ranks masks by how much a trained run disagrees with them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dbx_lib.data.leave_out import with_pictures
from dbx_lib.data.sources.base import Subset
from dbx_lib.data.split import Split, find_origins
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.inference.evaluation_job import EvaluationJob
from dbx_lib.inference.records import ExampleRecords, Sample
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.inference.tta import ONE_VIEW
from dbx_lib.launch.membership import current_worker
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.specs import IGNORED
from dbx_lib.tools.audit.examples import Examples
from dbx_lib.tools.audit.labels import Verdicts

_SPECK = 0.002  # a class that covers this share of a picture counts half


class MaskVerdicts(NamedTuple):
    labels: np.ndarray  # of each mask, the class that the run most often takes away
    verdicts: Verdicts  # which suggest the class that it most often puts in
    samples: dict[int, Sample]  # by row, of the most suspect


def disagreements(records: ExampleRecords) -> np.ndarray:
    """One less the mean IoU, so that a small object that is missing counts as a large one does."""
    right, true, said = records.class_counts()
    unions = (true + said - right).tocoo()
    rows, sizes = unions.row, unions.data
    shared = np.asarray(right[rows, unions.col]).ravel()
    weights = sizes / (sizes + _SPECK * records.totals[rows, 2])
    wrong, whole = (
        np.bincount(rows, own, len(records)) for own in (weights * (1 - shared / sizes), weights)
    )
    return np.divide(wrong, whole, out=np.full(len(records), np.nan), where=whole > 0)


class _Scored(NamedTuple):
    pictures: np.ndarray  # ascending
    records: ExampleRecords  # one for each of those
    samples: dict[int, Sample]  # by picture


@dataclass(frozen=True, kw_only=True)
class _ScoringJob:
    trained: TrainedModel
    splits: list[Split]
    shown: int

    def __call__(self) -> list[_Scored]:
        found = list(map(self._score, self.splits))
        return found if current_worker().rank == 0 else []

    def _score(self, split: Split) -> _Scored:
        """The worst are scored again to be drawn; of tiles, the one with the most errors."""
        job = EvaluationJob(trained=self.trained, split=split, tta=ONE_VIEW, keeps_records=True)
        records, origins = job()[0].records, find_origins(split.source).pictures
        assert records
        owners, errors = origins[records.positions], records.totals[:, 2] - records.totals[:, 1]
        pictures, pooled = np.unique(owners), records.pooled(owners)
        worst = pictures[np.argsort(-disagreements(pooled), kind="stable")[: self.shown]]
        places = [np.argmax(np.where(owners == one, errors, -1)) for one in worst]
        drawn = np.sort(records.positions[places])
        few = replace(split, source=Subset.of(split.source, drawn))
        samples = replace(job, split=few, worst=len(drawn), keeps_records=False)()[0].samples
        return _Scored(pictures, pooled, {int(origins[drawn[s.position]]): s for s in samples})


def judge_masks(
    examples: Examples, trained: TrainedModel, options: LaunchOptions, shown: int
) -> MaskVerdicts:
    """The `shown` most suspect masks of each source come back as samples to draw."""
    splits = [
        replace(with_pictures(part.split, part.positions, overlap=0), skip_unreadable=True)
        for part in examples.parts
    ]
    job = _ScoringJob(trained=trained, splits=splits, shown=shown)
    scores, samples = np.full(len(examples), np.nan), dict[int, Sample]()
    labels, suggested = np.full((2, len(examples)), IGNORED)
    scored = launch_unless_alone(job, options, "audit")[0]
    for part, found in zip(examples.parts, scored, strict=True):
        rows = part.first + np.searchsorted(part.positions, found.pictures)
        scores[rows] = disagreements(found.records)
        right, true, said = found.records.class_counts()
        for classes, counts in ((labels, true - right), (suggested, said - right)):
            commonest = np.asarray(counts.argmax(axis=1)).ravel()
            classes[rows] = np.where(found.records.error_shares, commonest, IGNORED)
        for picture, sample in found.samples.items():
            samples[part.first + int(np.searchsorted(part.positions, picture))] = sample
    return MaskVerdicts(labels, Verdicts(scores, suggested, np.zeros(len(examples), bool)), samples)
