"""An evaluation's report: each class's figures, the confusion matrix and the worst examples."""

import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dbx_lib.inference.evaluation_job import Evaluation
from dbx_lib.reports import drawing
from dbx_lib.reports.pictures import confusion_files, draw_samples
from dbx_lib.reports.spreadsheet import csv_rows

_MOST_DRAWN = 40


def class_figures(confusion: np.ndarray) -> dict[str, list[Any]]:
    """By class. A share of nothing is None."""
    right, true, said = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    wholes = {
        "precision": said,
        "recall": true,
        "f1": (true + said) / 2,
        "iou": true + said - right,
    }
    return {"count": true.tolist()} | {
        name: [float(a / b) if b else None for a, b in zip(right, whole, strict=True)]
        for name, whole in wholes.items()
    }


def _short(name: str) -> str:
    """The end of a file's name, or else a record's place without its file."""
    name = posixpath.basename(re.sub(r" \((record|row) \d+ of .*|(?<=\d) of /.*", "", name))
    return drawing.as_text(name if len(name) <= 24 else f"...{name[-21:]}", 24, lines=1)


def report_files(
    evaluation: Evaluation, names: Sequence[str], about: dict[str, Any], *, has_masks: bool
) -> dict[str, bytes]:
    worst, confusion = evaluation.worst, evaluation.confusion
    captions = [f"{_short(one.name)}\nloss {one.loss:.2f}" for one in worst]
    picture = draw_samples([one.sample for one in worst], names, "The highest losses", captions)
    rows: list[list[Any]] = [["file", "loss", *([] if has_masks else ["truth", "prediction"])]]
    for name, loss, sample in worst:
        rows.append([name, loss, *([] if has_masks else [names[int(n)] for n in sample[1:]])])
    files = {
        "metrics.json": json.dumps(about | {"metrics": evaluation.metrics}, indent=2).encode(),
        "worst.png": drawing.as_png(picture),
        "worst.csv": csv_rows(rows),
    }
    if confusion is None:
        return files
    figures = class_figures(confusion)
    table = [["class_name", *figures], *zip(names, *figures.values(), strict=True)]
    chart = _draw_classes(figures, names, "iou" if has_masks else "f1")
    files |= {"classes.csv": csv_rows(table), "classes.png": drawing.as_png(chart)}
    return files | confusion_files(confusion, names)


def _draw_classes(figures: dict[str, list[Any]], names: Sequence[str], chief: str) -> Figure:
    present = [number for number, value in enumerate(figures[chief]) if value is not None]
    shown = sorted(present, key=figures[chief].__getitem__)[:_MOST_DRAWN][::-1]
    figure = Figure(figsize=(11, 1.4 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    titles = {
        chief: {"iou": "IoU", "f1": "F1"}[chief],
        "precision": "Precision",
        "recall": "Recall",
    }
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        values = [figures[key][number] for number in shown]
        bars = axis.barh(range(len(shown)), [value or 0 for value in values])
        axis.bar_label(bars, ["" if value is None else f" {value:.2f}" for value in values])
        axis.set(title=title, xlim=(0, 1.15), xticks=[0, 0.5, 1])
    axes[0].set_yticks(range(len(shown)), [drawing.as_text(names[n], lines=1) for n in shown])
    if len(shown) < len(present):
        figure.suptitle(f"The weakest {len(shown)} of {len(present)} classes")
    return figure
