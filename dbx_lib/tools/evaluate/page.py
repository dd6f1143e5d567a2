"""The page of an evaluation's report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dbx_lib.inference.records import UNKNOWN_GROUP, Evaluation, Sample
from dbx_lib.reports import charts, mask_errors
from dbx_lib.reports.bootstrap import Estimate
from dbx_lib.reports.drawing import legend_name
from dbx_lib.reports.page import Card, Key, render, thumbnail
from dbx_lib.reports.result import Scoring, describe_split, shown_name
from dbx_lib.tasks.base import Task
from dbx_lib.tasks.metrics.ranking import is_ranked, precision_recall
from dbx_lib.tools.evaluate.example_rows import Columns


class Confusion(NamedTuple):
    truth: int
    prediction: int
    times: int
    share: float  # of the true class


def frequent_confusions(evaluation: Evaluation, most: int) -> list[Confusion]:
    """Where a picture has several classes, each that is missed pairs with each that is added."""
    if "confusion" in evaluation.sums:
        pairs = sparse.coo_matrix(evaluation.sums["confusion"])
    else:
        assert evaluation.records
        right, true, said = evaluation.records.class_counts()
        pairs = ((true - right).T @ (said - right)).tocoo()
    wrong = np.flatnonzero((pairs.row != pairs.col) & (pairs.data > 0))
    order = wrong[np.lexsort((pairs.col[wrong], pairs.row[wrong], -pairs.data[wrong]))][:most]
    wholes = evaluation.sums["class_counts"][1]
    return [
        Confusion(int(truth), int(said), int(times), float(times / wholes[truth]))
        for truth, said, times in zip(
            pairs.row[order], pairs.col[order], pairs.data[order], strict=True
        )
    ]


FIGURE_TITLES = {"iou": "IoU", "f1": "F1", "precision": "Precision", "recall": "Recall"}
MOST_CLASS_ROWS = 2000
_CONFUSIONS, _NAMED_CURVES, _LONGEST_LINE = 15, 10, 200


@dataclass(frozen=True, kw_only=True)
class EvaluationPage:
    evaluation: Evaluation  # with its records and curves
    scoring: Scoring
    overall: Mapping[str, Estimate]  # by metric
    by_class: Mapping[str, Estimate]  # by figure
    columns: Columns

    @property
    def task(self) -> Task:
        return self.scoring.experiment.task

    @property
    def names(self) -> Sequence[str]:
        return self.scoring.class_names

    def render(self, run_dir: str, about: Mapping[str, Any]) -> bytes:
        found, kind = self.evaluation, self.task.label_kind
        assert found.records
        things = {"class": "examples", "mask": "pixels", "set": "labels"}[kind]
        chief = self.by_class[self.task.chief_figure].value
        weakest = np.argsort(chief, kind="stable")[: np.isfinite(chief).sum()].tolist()
        counts, claimed, held = found.sums["calibration"]
        groups, scoring = found.records.groups, self.scoring
        meanings = scoring.meanings(found.metrics)
        return render(
            "evaluate",
            run_dir=run_dir,
            about=about,
            data=describe_split(scoring.split, is_learned=scoring.is_learned),
            notes=scoring.notes(),
            kind=kind,
            names=self.names,
            examples=len(found.records),
            skipped=found.metrics.get("val_skipped"),
            groups=None if groups is None else len(np.unique(groups)),
            lacks_groups=groups is not None and UNKNOWN_GROUP in groups,
            metrics={
                shown_name(name, scoring.split): (
                    *self.overall.get(name, (value, None, None)),
                    meanings.get(name, ""),
                )
                for name, value in self.task.shown(found.metrics).items()
            },
            figures={
                FIGURE_TITLES[figure]: np.column_stack(self.by_class[figure])
                for figure in (self.task.chief_figure, "precision", "recall")
            },
            counts=found.sums["class_counts"][1],
            thresholds=scoring.thresholds(found.sums),
            weakest=weakest[:MOST_CLASS_ROWS],
            confusions=frequent_confusions(found, _CONFUSIONS),
            cards=[self._card(sample) for sample in found.samples],
            card_titles=mask_errors.TITLES if kind == "mask" else (),
            mask_keys=mask_errors.mask_legend(found.samples, self.names) if kind == "mask" else (),
            curves=self._curves(weakest),
            calibration=charts.draw_calibration(found.sums["calibration"], things),
            calibration_error=np.abs(claimed - held).sum() / counts.sum(),
            claimed=claimed.sum() / counts.sum(),
            held=held.sum() / counts.sum(),
        )

    def _card(self, sample: Sample) -> Card:
        assert self.evaluation.records
        place = np.searchsorted(self.evaluation.records.positions, sample.position)
        row = {title: cells[place] for title, cells in self.columns.items()}
        title = f"{row['file']} at {row['tile']}" if row.get("tile") else row["file"]
        loss = "All its labels are ignored." if row["loss"] is None else f"Loss {sample.loss:.2f}"
        if self.task.target.per_pixel:
            scores = row["loss"] is not None and (
                f", mIoU {row['miou']:.2f}, {1 - row['accuracy']:.0%} of the pixels wrong"
            )
            missed = [f"Most missed class: {row['most_missed']}"] if row["most_missed"] else []
            return mask_errors.mask_card(sample, title, [loss + (scores or ""), *missed])
        truth, said = (
            str(self.task.show(x, self.names)) for x in (sample.truth, sample.prediction)
        )
        sure = row.get("prediction_probability")
        lines = [f"Label: {truth}", f"Prediction: {said}"]
        lines = [x if len(x) <= _LONGEST_LINE else f"{x[:_LONGEST_LINE]}..." for x in lines]
        return Card(
            [thumbnail(sample.pixels)],
            title,
            [*lines, loss + (f", {sure:.0%} sure" if sure else "")],
        )

    def _curves(self, weakest: Sequence[int]) -> tuple[str, list[Key]] | None:
        sums = self.evaluation.sums
        if (histograms := sums.get("ranking", sums.get("curves"))) is None:
            return None
        curves = {n: precision_recall(histograms[n]) for n in weakest if is_ranked(histograms[n])}
        if not curves:
            return None
        named, keys = sorted(list(curves)[:_NAMED_CURVES]), []
        for place, number in enumerate(named):
            precision, recall = curves[number]
            average = precision @ np.diff(recall, prepend=0)
            keys.append(charts.key_of(place, legend_name(number, self.names), f"AP {average:.3f}"))
        others = list(curves.values())[_NAMED_CURVES:]
        keys += [Key(charts.GREY, "stronger classes")] if others else []
        return charts.draw_precision_recall([curves[n] for n in named], others), keys
