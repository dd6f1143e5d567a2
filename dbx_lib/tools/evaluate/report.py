"""An evaluation's report: the page, and files on each class and on each example."""

import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dbx_lib.inference.records import Evaluation, Sample
from dbx_lib.reports import drawing
from dbx_lib.reports.bootstrap import POOLED, Estimate, Resampled, plain
from dbx_lib.reports.drawing import drawable_names
from dbx_lib.reports.outputs import csv_rows
from dbx_lib.reports.pictures import confusion_files, draw_samples
from dbx_lib.reports.result import Scoring
from dbx_lib.tasks.base import Task
from dbx_lib.tools.evaluate.example_rows import example_columns
from dbx_lib.tools.evaluate.page import FIGURE_TITLES, EvaluationPage

_MOST_DRAWN, _WORST_DRAWN = 40, 12
_FIGURES = ("precision", "recall", "f1", "iou")


def _by_class(evaluation: Evaluation, resampled: Resampled, task: Task) -> dict[str, Estimate]:
    """A class that every label has cannot be predicted wrongly, so it has no precision."""
    figures = {figure: resampled.by_class(figure) for figure in _FIGURES}
    true = evaluation.sums["class_counts"][1]
    labels = evaluation.sums["exact_match" if task.label_kind == "set" else "accuracy"][1]
    return figures | {"precision": Estimate(*np.where(true < labels, figures["precision"], np.nan))}


def _caption(sample: Sample) -> str:
    """A file's name, or else a record's place without its file."""
    name = posixpath.basename(re.sub(r" \((record|row) \d+ of .*|(?<=\d) of /.*", "", sample.name))
    name = drawing.as_text(name, 24, lines=1)
    return f"{name}\nloss {sample.loss:.2f}\n"


def report_files(
    evaluation: Evaluation, scoring: Scoring, run_dir: str, about: dict[str, Any]
) -> dict[str, bytes]:
    """The summary is the last."""
    assert evaluation.records
    resampled = Resampled(evaluation.records)
    task, names = scoring.experiment.task, scoring.class_names
    page = EvaluationPage(
        evaluation=evaluation,
        scoring=scoring,
        overall={name: resampled.estimate(name) for name in evaluation.metrics if name in POOLED},
        by_class=_by_class(evaluation, resampled, task),
        columns=example_columns(evaluation.records, task.label_kind, names),
    )
    intervals = {name: plain(own[1:]) for name, own in page.overall.items()}
    summary = about | {"metrics": evaluation.metrics, "intervals": intervals}
    summary |= {"meanings": scoring.meanings(evaluation.metrics), "notes": scoring.notes()}
    worst = evaluation.samples[:_WORST_DRAWN]
    _, true, said = evaluation.sums["class_counts"].astype(np.int64).tolist()
    figures = {"count": true} | {name: plain(own.value) for name, own in page.by_class.items()}
    if best := scoring.thresholds(evaluation.sums):
        for place, title in enumerate(("best_threshold", "f1_at_best_threshold")):
            figures[title] = [own and own[place] for own in best]
    for figure, (_, low, high) in page.by_class.items():
        figures |= {f"{figure}_low": plain(low), f"{figure}_high": plain(high)}
    figures["predicted"], rows = said, []
    for one in worst:
        shown = (task.show(label, names) for label in (one.truth, one.prediction))
        rows.append([one.name, one.loss, *(words for words in shown if isinstance(words, str))])
    table = [["class_name", *figures], *zip(names, *figures.values(), strict=True)]
    return {
        "report.html": page.render(run_dir, about),
        "examples.csv": csv_rows([page.columns, *zip(*page.columns.values(), strict=True)]),
        "worst.png": draw_samples(worst, task, names, "The highest losses", _caption),
        "worst.csv": csv_rows([["file", "loss", "truth", "prediction"][: len(rows[0])], *rows]),
        "classes.csv": csv_rows(table),
        "classes.png": drawing.as_png(_draw_classes(figures, names, task.chief_figure)),
        **confusion_files(evaluation, names),
        "metrics.json": json.dumps(summary, indent=2).encode(),
    }


def _draw_classes(figures: dict[str, list[Any]], names: Sequence[str], chief: str) -> Figure:
    present = [number for number, value in enumerate(figures[chief]) if value is not None]
    shown = sorted(present, key=figures[chief].__getitem__)[:_MOST_DRAWN][::-1]
    figure = Figure(figsize=(11, 1.4 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    for axis, key in zip(axes, (chief, "precision", "recall"), strict=True):
        values = [figures[key][number] for number in shown]
        bars = axis.barh(range(len(shown)), [value or 0 for value in values])
        axis.bar_label(bars, ["" if value is None else f" {value:.2f}" for value in values])
        axis.set(title=FIGURE_TITLES[key], xlim=(0, 1.25), xticks=[0, 0.5, 1])
    names = drawable_names(names)
    axes[0].set_yticks(range(len(shown)), [drawing.as_text(names[n], 40, lines=1) for n in shown])
    if len(shown) < len(present):
        figure.suptitle(f"The weakest {len(shown)} of {len(present)} classes")
    return figure
